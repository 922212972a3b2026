"""The library's errors, and the checks of arguments that raise them."""

import difflib
import sys
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input that the user can put right. The message says how, and the command prints it as one line."""


class Inconclusive(Exception):
    """The run shows neither that an assertion holds nor that it fails. It is not an AssertionError.

    >>> try:
    ...     results.assert_not_slower("mine")
    ... except Inconclusive as reason:
    ...     pytest.skip(str(reason))
    """


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Raise unless `value` is one of the choices. The message suggests the closest one."""
    names = list(choices)
    if value in names:
        return
    message = f"unknown {what} {value!r}"
    close_names = difflib.get_close_matches(str(value), names, n=1)
    if close_names:
        message += f" (did you mean {close_names[0]}?)"
    raise UsageError(f"{message}; choose from: {', '.join(names)}")


def require_flag(what: str, value: object) -> None:
    """Raise unless `value` is True, False or None."""
    if value not in (True, False, None):
        raise UsageError(f"{what} must be True or False, not {value!r}")


def require_whole_number(what: str, value: object, least: int = 1, most: int = 2**62) -> None:
    """Raise unless `value` is an int from `least` to `most`. A bool does not count."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise UsageError(f"{what} must be at most {most}, not {value}")


def refuse_windows() -> None:
    """Raise UsageError on Windows. A package calls this before its modules import what Windows lacks."""
    if sys.platform == "win32":
        raise UsageError("opstudy cannot measure on Windows itself: run it in WSL")
