"""The errors for bad input, which the command prints as one line, and for a test that cannot tell."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Something that the user can put right; the message says what."""


class Inconclusive(Exception):
    """The run shows neither that an assertion holds nor that it fails. It is no AssertionError.

    >>> try:
    ...     results.assert_not_slower("mine")
    ... except Inconclusive as reason:
    ...     pytest.skip(str(reason))
    """


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        close = difflib.get_close_matches(str(value), names, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise UsageError(f"unknown {what} {value!r}{hint}; choose from: {', '.join(names)}")


def require_flag(what: str, value: object) -> None:
    if value not in (True, False, None):
        raise UsageError(f"{what} must be True or False, not {value!r}")


def require_whole_number(what: str, value: object, least: int = 1, most: int = 2**62) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise UsageError(f"{what} must be at most {most}, not {value}")
