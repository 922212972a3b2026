"""What a user asked `compare` or `check` for, once it has been validated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from opstudy.job import Task
from opstudy.spec import EdgeCase, Function, Op, Variant


@dataclass(frozen=True)
class Options:
    """The arguments that are plain values. docs/api.md explains them. Those with defaults apply only to timing."""

    backward: bool
    inference: bool
    device: str
    hpu_mode: str
    threads: int | Sequence[int] | None
    seed: int
    timeout: float
    memory_gib: float | None
    private: bool
    vary: bool | str | Sequence[str]
    study: str
    experiment: str | None
    preset: str = "quick"
    budget: float | None = None
    cache: str = "warm"
    profile: bool = False

    @property
    def sweeps_threads(self) -> bool:
        return isinstance(self.threads, list | tuple | range)


@dataclass(frozen=True)
class Request:
    """An operation's rivals, inputs and defaults have been filled in, and every name is fit to be stored."""

    experiment: str
    variants: dict[str, Variant]  # the first is the baseline
    setup: Function
    cases: list[Task]  # one for each case and thread count
    edge_cases: dict[str, EdgeCase]
    reference: Function | None
    check: str | Function | Literal[False]
    metrics: dict[str, Function]
    op: Op | None
    options: Options
    thread_counts: list[int]
    memory_budget: float
    variations: tuple[str, ...]  # the kinds to try
    is_private: bool
