"""What passes between `compare` and the processes that measure."""

import functools
import json
import os
import time
from dataclasses import dataclass, field
from typing import Any

from opstudy.errors import UsageError
from opstudy.spec import NOT_CHECKED, Case, Preset

Row = dict[str, Any]
Todo = dict[tuple[int, int], list[str]]  # (pass, task) -> variants

SETUP_FAILED = "setup failed: "
REFERENCE_FAILED = "the reference, given float64 inputs, failed: "
REFUSED_INDEX = 86  # the exit code of a process whose device was right to assert, and is lost by it
_BEAT_BYTES = 128
_monotonic = functools.partial(time.monotonic)  # out of the reach of a variant that replaces the clocks


def is_timed(row: Row) -> bool:
    """A variant whose values are merely off is timed too, to show what its error buys."""
    return row["status"] in ("ok", NOT_CHECKED) or (row["status"] == "wrong" and bool(row.get("is_off")))


@dataclass(frozen=True)
class PackedVariant:
    """Each part is pickled alone, so that a part which cannot load costs only its own variant."""

    function: bytes
    prepare: bytes | None  # variants with equal steps share the result
    memory: bytes | None
    probe: bytes | None
    needs: tuple[str, ...]
    devices: tuple[str, ...]
    isolated: bool
    env: dict[str, str | None]
    python: str  # empty for the caller's own
    mutates: bool = False
    autocast: str = ""
    tolerance: float = 0.0
    compiles: bool = False
    changes: str = ""  # the process-wide state that it was seen to change
    repository: str = ""
    revision: str = ""  # the commit that its function comes from

    @property
    def process(self) -> tuple:
        """Variants that agree on this can share a process."""
        return self.python, frozenset(self.env.items())


@dataclass(frozen=True)
class Task:
    """A case to check and time, or an edge case to check."""

    name: str
    threads: int
    case: Case | None = None
    edge_case: bytes | None = None


@dataclass(frozen=True)
class Job:
    variants: dict[str, PackedVariant]  # all of them; the first is the baseline
    tasks: list[Task]
    setup: bytes
    reference: bytes | None
    check: bytes
    backward: bool
    reads_all_input: bool
    preset: Preset
    device: str
    environment: dict[str, str]
    seed: int
    timeout: float
    memory_budget: float
    metrics: dict[str, bytes] = field(default_factory=dict)
    modes: dict[str, Any] = field(default_factory=dict)  # the caller's grad mode, autocast and default dtype
    budget: float | None = None  # seconds for which to go on adding workers
    cache: str = "warm"
    inference: bool = False
    profile: bool = False
    shared_data: tuple[int, ...] = ()  # the places of the large arrays that more than one pickle holds
    named: tuple[str, ...] = ()  # the paths that its functions and cases hold
    scratch: str = ""  # a folder for revisions, and for the baseline's outputs where other processes need them
    # One process's share:
    threads: int = 0
    worker: int = 0
    is_forked: bool = False
    only_profiles: bool = False
    todo: Todo = field(default_factory=dict)
    failed: dict[int, set[str]] = field(default_factory=dict)  # task -> variants not to call again
    checked: dict[tuple[int, str], Row] = field(default_factory=dict)  # (task, variant) -> its output that passed

    def __post_init__(self) -> None:
        if self.backward and self.modes.get("no_grad"):
            raise UsageError("backward=True needs gradients, but they are turned off here, as by torch.no_grad()")

    @property
    def in_inference(self) -> bool:
        return self.inference or "inference_mode" in self.modes

    @property
    def needs_answers(self) -> bool:
        return not self.reference and len(set(map(self.group_of, self.variants))) > 1

    def autocast_of(self, name: str) -> str:
        """The variant's own dtype, or else the caller's."""
        return self.variants[name].autocast or self.modes.get("autocast", {}).get(self.device.partition(":")[0], "")

    @property
    def baseline(self) -> str:
        return next(iter(self.variants))

    @property
    def is_first(self) -> bool:
        """Whether this process makes the first worker's first pass, which is the thorough one."""
        return self.worker == 0 and next(iter(self.todo))[0] == 0 and not self.only_profiles

    def group_of(self, name: str) -> object:
        """Variants of one group take turns in one process."""
        return name if self.variants[name].isolated else self.variants[name].process


class Heartbeat:
    """A file that says what a process is doing, so that a crash or a hang is laid at the right door.

    The parent reads it ten times a second. A pipe would wake the parent in the middle of timed blocks.
    """

    def __init__(self, descriptor: int, variants: list[str]) -> None:
        self._descriptor = descriptor
        self._variants = variants
        self._process = os.getpid()

    def __call__(self, stage: str, variant: str | None = None) -> None:
        if os.getpid() != self._process:  # a child that the user's code forked has returned into ours
            os._exit(0)
        position = None if variant is None else self._variants.index(variant)
        os.pwrite(self._descriptor, json.dumps([stage, position, _monotonic()]).ljust(_BEAT_BYTES).encode(), 0)

    def read(self) -> tuple[str, str | None, float]:
        """The stage, its variant if it has one, and how many seconds it has lasted."""
        while (text := os.pread(self._descriptor, _BEAT_BYTES, 0)) != os.pread(self._descriptor, _BEAT_BYTES, 0):
            pass  # caught in the middle of a write
        stage, position, since = json.loads(text)
        return stage, None if position is None else self._variants[position], _monotonic() - since
