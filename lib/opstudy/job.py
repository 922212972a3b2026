"""What the checking and timing processes are sent. `records.py` has what they report."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from opstudy.spec import Case, Preset, Variant

# How a message begins when a case could not be built, so that every variant fails on it.
SETUP_FAILED = "setup failed: "
REFERENCE_FAILED = "the reference, given float64 inputs, failed: "

Activity = Literal["start", "setup", "reference", "prepare", "call", "check", "copy", "probe", "profile", "report"]


class Announce(Protocol):
    """Says what a process is about to do, so that a crash or a hang is blamed on the right code."""

    def __call__(self, activity: Activity, variant: str | None = None) -> None: ...


class SourceTree(Protocol):
    """The user's repository as it stood at a commit. `revisions/old_tree.py` explains the methods."""

    commit: str

    def enter(self) -> None: ...

    def visiting(self) -> AbstractContextManager[None]: ...

    def watch(self) -> Callable[[], str]: ...

    def defines(self, module_name: str) -> bool: ...


@dataclass(frozen=True)
class Revision:
    """The variants that run against one commit, before they are pickled."""

    tree: SourceTree
    variants: dict[str, Variant]
    reduce: Callable[[Any], tuple | None]  # says how to pickle a value for that tree, if not in the usual way


@dataclass(frozen=True)
class PackedVariant:
    """A variant, ready to be sent. Each function is pickled alone, so one that cannot load fails only its variant."""

    function: bytes
    prepare: bytes | None = None  # variants with equal steps share the result
    memory: bytes | None = None
    probe: bytes | None = None
    needs: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    isolated: bool = False
    env: dict[str, str | None] = field(default_factory=dict)
    python: str = ""  # empty for the caller's interpreter
    mutates: bool = False
    autocast: str = ""
    tolerance: float = 0.0
    compiles: bool = False
    changed_state: str = ""  # the process-wide state that it was seen to change, in words
    revision: str = ""  # the commit that its processes run against
    check: bytes | None = None  # its own

    @property
    def environment(self) -> tuple[str, frozenset, str]:
        """Its interpreter, variables and commit. Variants can share a process only if these are equal."""
        return self.python, frozenset(self.env.items()), self.revision


@dataclass(frozen=True)
class Task:
    """A case to check and time, or an edge case to check."""

    name: str
    threads: int
    case: Case | None = None
    edge_case: bytes | None = None


@dataclass(frozen=True)
class Step:
    """One item of a process's work: build a task once, and check or time these variants on it."""

    task: int  # its position in `Job.tasks`
    variants: tuple[str, ...]
    pass_number: int = 0  # in timing, which of the worker's passes over the cases this belongs to


@dataclass(frozen=True)
class PackedRevision:
    """A commit's files, and the fields of `Job` that hold the user's code, pickled for those files."""

    tree: SourceTree
    shared_code: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One comparison, with the user's functions pickled."""

    variants: dict[str, PackedVariant]  # the first is the baseline
    tasks: list[Task]
    setup: bytes
    reference: bytes | None
    check: bytes
    backward: bool
    reads_all_input: bool
    preset: Preset
    device: str
    device_variables: dict[str, str]
    seed: int
    timeout: float
    memory_budget: float
    metrics: dict[str, bytes] = field(default_factory=dict)
    modes: dict[str, Any] = field(default_factory=dict)  # the caller's grad mode, autocast and default dtype
    budget: float | None = None  # seconds for which to go on adding workers
    cache: str = "warm"
    inference: bool = False
    profile: bool = False
    shared_data: tuple[int, ...] = ()  # the offsets of the large arrays that more than one pickle holds
    vary: tuple[str, ...] = ()  # the kinds of variation to try
    answers_folder: str = ""  # where the baseline leaves its results, if `needs_answers_folder`
    revisions: dict[str, PackedRevision] = field(default_factory=dict)  # by commit

    @property
    def baseline(self) -> str:
        return next(iter(self.variants))

    @property
    def in_inference(self) -> bool:
        return self.inference or "inference_mode" in self.modes

    @property
    def needs_answers_folder(self) -> bool:
        """Whether variants must be checked against a baseline that runs in another process."""
        return not self.reference and len(set(map(self.group_of, self.variants))) > 1

    def tree_of(self, name: str) -> SourceTree | None:
        """Return the files that a variant runs against, unless they are today's."""
        revision = self.revisions.get(self.variants[name].revision)
        return revision.tree if revision else None

    def seen_by(self, name: str) -> "Job":
        """Return the job with the setup, reference and checks of a variant's revision, if it has one."""
        revision = self.revisions.get(self.variants[name].revision)
        return replace(self, **revision.shared_code) if revision else self

    def autocast_of(self, name: str) -> str:
        """Return the dtype that a variant runs under: the one that it asks for, or else the caller's."""
        device_kind = self.device.partition(":")[0]
        return self.variants[name].autocast or self.modes.get("autocast", {}).get(device_kind, "")

    def group_of(self, name: str) -> object:
        """Return a key that is equal for the variants that take turns in one process."""
        variant = self.variants[name]
        return name if variant.isolated else variant.environment

    def runs_alone(self, name: str) -> bool:
        return [self.group_of(other) for other in self.variants].count(self.group_of(name)) == 1

    def isolating(self, changed_state: dict[str, str]) -> "Job":
        """Return the job with these variants isolated. Each comes with the state that it changes, if any."""
        variants = dict(self.variants)
        for name, state in changed_state.items():
            variants[name] = replace(variants[name], isolated=True, changed_state=state or variants[name].changed_state)
        return replace(self, variants=variants)
