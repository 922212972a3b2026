"""Inside a worker: turn an exception into a row."""

import os
import re
import sys
import traceback
from collections.abc import Callable

from opstudy.job import Row
from opstudy.system import modules

# How Python, NumPy and torch refuse a call that has too few or too many arguments.
_WRONG_COUNT = re.compile(
    r"missing .*required|takes .*arguments?|expected .*arguments?, got|invalid combination of arguments"
)


class Mismatch(Exception):
    """Two results differ in more than their values."""


class OverBudgetError(Exception):
    """A variant's estimate of its memory is over the budget."""


def failure(error: BaseException, context: str = "") -> Row:
    if isinstance(error, OverBudgetError):
        return {"status": "skipped", "message": str(error)}
    if isinstance(error, NotImplementedError):
        return {"status": "unsupported", "message": str(error) or "NotImplementedError"}
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in _users_frames(error)]
    return {
        "status": "error",
        "message": f"{context}{type(error).__name__}: {error}",
        "error_type": f"{context}{type(error).__name__}",
        "frames": frames,  # the parent adds their text, since only it has a notebook's cells
        "import_failed": isinstance(error, ImportError | SyntaxError) or any(f[2] == "<module>" for f in frames),
    }


def is_wrong_argument_count(error: BaseException) -> bool:
    """Such a TypeError is a mistake in the study, and not an operation's answer to an input."""
    return isinstance(error, TypeError) and bool(_WRONG_COUNT.search(str(error)))


def exit_if_device_is_lost(synchronize: Callable[[], object], error: BaseException, code: int = 1) -> None:
    """After some errors, such as CUDA's device-side assert, all later work fails too. Only a new process helps."""
    try:
        synchronize()
    except Exception:
        print(f"the device was lost after {type(error).__name__}: {error}"[:500], file=sys.stderr, flush=True)
        os._exit(code)


def _users_frames(error: BaseException) -> list:
    def is_users(file: str) -> bool:
        return not modules.is_installed(file) and not file.startswith("<frozen")

    return [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0].f_code.co_filename)]
