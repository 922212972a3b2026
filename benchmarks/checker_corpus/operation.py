"""What the corpus knows about one operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .inputs import Draw


@dataclass(frozen=True)
class Operation:
    rewrite: Callable[..., Any]
    baseline: Callable[..., Any]
    setup: Callable[..., tuple]  # what the author would write; opstudy sees only this
    case: dict[str, int]
    draw: Callable[[Draw], tuple]  # any valid input; only the oracle sees this
    helpers: tuple[type, ...] = ()  # the rewrite's classes, which get faults too
    backward: bool = False
    mutates: bool = False

    @property
    def name(self) -> str:
        return self.rewrite.__name__


def operation(**fields: Any) -> Callable[[Callable[..., Any]], Operation]:
    """Make an `Operation` whose rewrite is the decorated function."""
    return lambda rewrite: Operation(rewrite, **fields)
