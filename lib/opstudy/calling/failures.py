"""Turn an exception from the user's code into an `Outcome`."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator

from opstudy.records import Frame, Outcome
from opstudy.system import modules

ON_A_LATER_CALL = "on a later call: "
REFUSED_INDEX = 86  # the exit code of a process whose device was right to assert, and is lost by it
# How Python, NumPy and torch refuse a call that has too few or too many arguments.
_WRONG_COUNT = re.compile(
    r"missing .*required|takes .*arguments?|expected .*arguments?, got|invalid combination of arguments"
)


class Mismatch(Exception):
    """Two results differ in more than their values."""


class OverBudgetError(Exception):
    """A variant's estimate of its memory is over the budget."""


class CaseFailed(Exception):
    """A case could not be built, so every variant gets this outcome on it."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@contextlib.contextmanager
def failing_the_case(prefix: str) -> Iterator[None]:
    """Turn any exception inside, even SystemExit, into `CaseFailed`. Its message starts with `prefix`."""
    try:
        yield
    except BaseException as error:
        raise CaseFailed(outcome_of(error, prefix)) from None


def outcome_of(error: BaseException, prefix: str = "") -> Outcome:
    if isinstance(error, OverBudgetError):
        return Outcome("skipped", str(error))
    if isinstance(error, NotImplementedError):
        return Outcome("unsupported", str(error) or "NotImplementedError")
    error_type = prefix + type(error).__name__
    return Outcome("error", f"{error_type}: {error}", error_type=error_type, frames=_users_frames(error))


def is_wrong_argument_count(error: BaseException) -> bool:
    """Return whether a call had too few or too many arguments. That is never an operation's answer to an input."""
    return isinstance(error, TypeError) and bool(_WRONG_COUNT.search(str(error)))


def exit_if_device_is_lost(synchronize: Callable[[], object], error: BaseException, code: int = 1) -> None:
    """End this process if its device no longer works, as after CUDA's device-side assert. Only a new one helps."""
    try:
        synchronize()
    except Exception:
        print(f"the device was lost after {type(error).__name__}: {error}"[:500], file=sys.stderr, flush=True)
        os._exit(code)


def _users_frames(error: BaseException) -> tuple[Frame, ...]:
    frames = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if not modules.is_installed(file) and not file.startswith("<frozen"):
            frames.append(Frame(file, line, frame.f_code.co_name))
    return tuple(frames)
