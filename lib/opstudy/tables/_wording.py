"""Put counts, cells and lists of names into the words of a message."""

from collections.abc import Sequence

import pandas as pd

from opstudy.tables._cells import LITERAL

LONGEST_QUOTE = 60  # characters
_MOST_LISTED = 30


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,000 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def quoted(value: object) -> str:
    """Return a cell in quotes, cut short if it is long. A gap is shown as empty text."""
    if pd.isna(value) is True:  # for a cell that holds a list, it gives an array
        return "''"
    text = str(value).replace(LITERAL, "")
    if len(text) > LONGEST_QUOTE:
        text = text[:LONGEST_QUOTE] + "…"
    return repr(text)


def listed(names: Sequence[str]) -> str:
    """Return the first names in quotes, and how many more there are."""
    text = ", ".join(quoted(name) for name in names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        text += f" and {len(names) - _MOST_LISTED:,} more"
    return text


def any_of(settings: Sequence[str]) -> str:
    """Return the advice to use one of these settings."""
    return "set " + ", or ".join(settings)
