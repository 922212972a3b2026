"""How and where something was measured, as typed records. A default stands for a key that a run lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict


class Machine(TypedDict, total=False):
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
    name: str
    paste: str = ""
    advice: str = ""
    tolerance: float | None = None

    @property
    def needs_opstudy(self) -> bool:
        return "opstudy.kernels" in self.paste


@dataclass(frozen=True)
class Provenance:
    """Of an experiment. docs/format.md explains the keys."""

    variants: dict[str, VariantRecord]  # the baseline first
    cases: list[str]
    operation: str = ""
    has_reference: bool = False
    backward: bool = False
    timed: bool = True  # False for the results of `opstudy.check`
    preset: str = ""
    workers: int = 0  # of the first stage
    more_workers: int = 0  # that a second stage could add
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
    modules: dict[str, str] = field(default_factory=dict)
    reused_from: str = ""
    measured_again: str = ""  # why, if an earlier run was offered

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "Provenance":
        variants = {each["name"]: _record(VariantRecord, each) for each in facts["variants"]}
        return _record(cls, {**facts, "variants": variants})

    @property
    def is_smoke(self) -> bool:
        return self.workers == 1

    @property
    def thread_counts(self) -> list[int]:
        return self.threads if isinstance(self.threads, list) else [self.threads]


@dataclass(frozen=True)
class Claim:
    claim: str
    published: str
    measured: str = ""
    outcome: str = "not measured"
    note: str = ""


@dataclass(frozen=True)
class StudyProvenance:
    claims: list[Claim]
    conclusion: str = ""
    explanatory: list[str] = field(default_factory=list)  # the experiments that recommend nothing
    parameters: dict[str, Any] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    notebook_digest: str = ""
    library_digest: str = ""
    private_digest: str = ""

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> "StudyProvenance":
        return _record(cls, {**facts, "claims": [_record(Claim, each) for each in facts.get("claims", [])]})


def _record(kind: Any, facts: Mapping[str, Any]) -> Any:
    return kind(**{each.name: facts[each.name] for each in fields(kind) if facts.get(each.name) is not None})
