"""How and where something was measured, as typed records. A default stands for a key that a run lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict


class Machine(TypedDict, total=False):
    """The machine and its software, as the calling process saw them."""

    cpu: str
    cpu_flags: list[str]
    cpus: int
    memory_gib: int
    system: str
    huge_pages: str
    versions: dict[str, str]
    variables: dict[str, str]


class Process(TypedDict, total=False):
    """What was read inside a worker. It is empty if the worker died first."""

    thread_pools: list[dict[str, Any]]
    variables: dict[str, str]
    versions: dict[str, str]
    device_name: str
    gpu: dict[str, Any]
    tf32: dict[str, bool]


class Reading(TypedDict):
    """What a probe returned."""

    case: str
    variant: str
    worker: int
    values: dict[str, Any]


@dataclass(frozen=True)
class VariantRecord:
    """What is stored about a variant."""

    name: str
    paste: str = ""
    advice: str = ""
    tolerance: float | None = None

    @property
    def needs_opstudy(self) -> bool:
        """Whether a reader who pastes the variant must install opstudy's kernels."""
        return "opstudy.kernels" in self.paste


@dataclass(frozen=True)
class Provenance:
    """How and where an experiment was measured. docs/format.md explains the keys."""

    variants: dict[str, VariantRecord]  # the baseline first
    cases: list[str]
    operation: str = ""
    has_reference: bool = False
    backward: bool = False
    timed: bool = True  # False for the results of `opstudy.check`
    preset: str = ""
    workers: int = 0  # that time every case
    more_workers: int = 0  # the extra workers that could be added for cases without a verdict
    device: str = "cpu"
    threads: int | list[int] = 1
    seed: int | str = 0
    started: str = ""
    elapsed_seconds: float = 0
    machine: Machine = field(default_factory=Machine)
    processes: dict[str, Process] = field(default_factory=dict)  # by group
    isolated_for_thread_pools: bool = False
    check: str = ""
    inference: bool = False
    cache: str = "warm"
    modes: dict[str, Any] = field(default_factory=dict)
    virtual_machine: bool = False
    git_commit: str = ""
    readings: list[Reading] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)  # a digest of each of the user's modules
    digest_key: str = ""  # names the machine's secret with which the digests were keyed
    reused_from: str = ""
    measured_again: str = ""  # why, if an earlier run was offered

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "Provenance":
        variants = {variant["name"]: _record(VariantRecord, variant) for variant in facts["variants"]}
        return _record(cls, {**facts, "variants": variants})

    @property
    def is_smoke(self) -> bool:
        return self.workers == 1

    @property
    def thread_counts(self) -> list[int]:
        return self.threads if isinstance(self.threads, list) else [self.threads]


@dataclass(frozen=True)
class Claim:
    """A published claim, and what a study found when it tested that."""

    claim: str
    published: str
    measured: str = ""
    outcome: str = "not measured"
    note: str = ""


@dataclass(frozen=True)
class StudyProvenance:
    """How a study as a whole was run, and what it concluded."""

    claims: list[Claim]
    conclusion: str = ""
    explanatory: list[str] = field(default_factory=list)  # the experiments that recommend nothing
    parameters: dict[str, Any] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    notebook_digest: str = ""
    library_digest: str = ""
    private_digest: str = ""
    digest_key: str = ""  # names the machine's secret with which the digests were keyed

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "StudyProvenance":
        claims = [_record(Claim, claim) for claim in facts.get("claims", [])]
        return _record(cls, {**facts, "claims": claims})


def _record(record_class: Any, facts: Mapping[str, Any]) -> Any:
    """Build a record from the stored keys that it has a field for. A key that is absent or null gets the default."""
    names = [declared.name for declared in fields(record_class)]
    return record_class(**{name: facts[name] for name in names if facts.get(name) is not None})
