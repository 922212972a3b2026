"""Tell which kinds of cell a row has, and what a row of data looks like.

A filled cell is a value if it looks like a number, a date or a boolean. It is a word if it is neither a value nor a
mark for a gap.
"""

import re
import statistics
from dataclasses import dataclass

from opstudy.tables import _dates, _numbers
from opstudy.tables._cells import GAPS_AMONG_VALUES, LITERAL, Row

_DIGITS_OR_BOOLEAN = re.compile(r"\W*\d[\W\d]*$|(?i:true|false)$")
_NUMBER_OR_DATE = [re.compile(pattern) for pattern in (*_numbers.PATTERNS.values(), _dates.PATTERN)]


@dataclass(frozen=True)
class Profile:
    """A row, and the columns in which it has each kind of cell."""

    line: int
    cells: list[str]
    filled: set[int]
    values: set[int]
    words: set[int]

    def cell(self, column: int) -> str:
        """Return a cell, which is empty beyond the row's end."""
        return self.cells[column] if column in self.filled else ""


@dataclass(frozen=True)
class UsualRow:
    """What a row of data looks like."""

    columns: list[int]  # those that hold anything, from left to right
    value_columns: set[int]
    filled_count: int

    def resembles(self, row: Profile) -> bool:
        has_enough_cells = len(row.filled) >= self.filled_count
        return has_enough_cells and len(row.values & self.value_columns) > len(row.words & self.value_columns)


def is_value(cell: str) -> bool:
    """Return whether a cell looks like a number, a date or a boolean."""
    return bool(_DIGITS_OR_BOOLEAN.match(cell)) or any(pattern.match(cell) for pattern in _NUMBER_OR_DATE)


def profile(row: Row) -> Profile:
    filled = {column for column, cell in enumerate(row.cells) if cell not in ("", LITERAL)}
    values = {column for column in filled if is_value(row.cells[column])}
    words = {column for column in filled - values if row.cells[column].lower() not in GAPS_AMONG_VALUES}
    return Profile(row.line, row.cells, filled, values, words)


def usual_row(data: list[Profile]) -> UsualRow:
    columns_with_a_value = {column for row in data for column in row.values}
    value_columns = set()
    for column in columns_with_a_value:
        value_count = sum(column in row.values for row in data)
        word_count = sum(column in row.words for row in data)
        if value_count >= word_count:
            value_columns.add(column)
    columns = sorted({column for row in data for column in row.filled})
    return UsualRow(columns, value_columns, statistics.median_low(len(row.filled) for row in data))
