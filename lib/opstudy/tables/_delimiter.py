"""Tell from the first lines of a text file which character separates its fields."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._profiles import is_value
from opstudy.tables._wording import quoted

SINGLE_COLUMN = "\x1f"  # the csv module needs a delimiter, so a file of one column gets one that no text holds

# The earliest wins a tie. The comma is last, since it also occurs in numbers.
_CANDIDATES = ("\t", ";", "|", ",")


def detect(lines: dict[int, str]) -> str:
    """Return the delimiter that gives the most rows the same width. `lines` are the filled lines, by number."""
    scores = {delimiter: _score(lines.values(), delimiter) for delimiter in _CANDIDATES}
    best = max(scores, key=lambda delimiter: scores[delimiter])
    if scores[best] == 0:
        # Spaces separate numbers and dates, but not the words of a sentence.
        if not _is_mostly_values(lines.values()) or _score(lines.values(), " ") == 0:
            return SINGLE_COLUMN
        best = " "
    if best in (",", " ") and _is_part_of_numbers(best, lines):
        return SINGLE_COLUMN
    return best


def _score(lines: Iterable[str], delimiter: str) -> int:
    """Return how many rows have the commonest width, plus their longest run. It is 0 if too few rows agree."""
    try:
        widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error:
        return 0
    width_counts = collections.Counter(width for width in widths if width > 1)
    if not width_counts:
        return 0
    commonest_width, count = width_counts.most_common(1)[0]
    if 3 * count <= len(widths):
        return 0
    run_lengths = [len(list(run)) for width, run in itertools.groupby(widths) if width == commonest_width]
    return count + max(run_lengths)


def _is_mostly_values(lines: Iterable[str]) -> bool:
    """Return whether at least half of what lies between the spaces looks like numbers, dates or booleans."""
    starts = (line[:10_000] for line in lines)
    rows = csv.reader(starts, delimiter=" ", skipinitialspace=True)
    are_values = [is_value(cell) for cells in rows for cell in cells]
    return 2 * sum(are_values) >= len(are_values)


def _is_part_of_numbers(character: str, lines: dict[int, str]) -> bool:
    """Return whether a comma or a space occurs only inside the numbers of a single column.

    It raises if every line can be read both ways, as 1,5 can.
    """
    texts = [line.strip() for line in lines.values()]
    not_numbers = [text for text in texts if not _is_number(text)]
    if any(character in text for text in not_numbers):
        return False
    if not_numbers or any(character not in text for text in texts):
        return True
    raise UsageError(
        f"line {min(lines)}: {quoted(texts[0])} may be one number or several; set delimiter=';' if it is one, or "
        f"delimiter={character!r} if it is several"
    )


def _is_number(text: str) -> bool:
    return any(re.match(pattern, text) for pattern in _numbers.PATTERNS.values())
