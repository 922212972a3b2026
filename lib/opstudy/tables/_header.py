"""Find the names of the columns among the first rows of a text file or a sheet.

A filled cell is a value if it looks like a number, a date or a boolean. It is a word if it is neither a value nor a
mark for a gap. The header is a row above the data that has words where the data has values.
"""

import re
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from opstudy.errors import UsageError
from opstudy.tables import _dates, _numbers
from opstudy.tables._cells import GAPS_AMONG_VALUES, LITERAL, Row
from opstudy.tables._options import Options
from opstudy.tables._wording import quoted

_DIGITS_OR_BOOLEAN = re.compile(r"\W*\d[\W\d]*$|(?i:true|false)$")
_NUMBER_OR_DATE = [re.compile(pattern) for pattern in (*_numbers.PATTERNS.values(), _dates.PATTERN)]
_UNIT = re.compile(
    r"[(\[].*[)\]]$|[^/]{1,4}/[^/]{1,4}$|\w{0,3}[%‰°²³µμ$€£¥₹]\w{0,3}$"  # [kg], m/s, °C, US$
    r"|[kMGTmncdh]?(m|g|s|l|L|V|A|W|Wh|J|N|K|Pa|bar|Hz|i?B|mol)$"
    r"|(in |[kMm])?(USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL)$"
    r"|(?i:units?|pcs|pieces|shares|percent|pct|bps|ppm|rpm|deg ?[cf]?|rad|h|sec|seconds|minutes|hours|days|years"
    r"|lbs?|ft|mph|psi|db|utc|yyyy.mm.dd|dd.mm.yyyy|mm.dd.yyyy)$"
)


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty if there is no header; an unnamed column has ""
    data_start: int  # the position in the sample of the row that follows the names


@dataclass(frozen=True)
class _Profile:
    """A row, and the columns in which it has each kind of cell."""

    line: int
    cells: list[str]
    filled: set[int]
    values: set[int]
    words: set[int]


@dataclass(frozen=True)
class _UsualRow:
    """What a row of data looks like."""

    value_columns: set[int]
    filled_count: int

    def resembles(self, row: _Profile) -> bool:
        has_enough_cells = len(row.filled) >= self.filled_count
        return has_enough_cells and len(row.values & self.value_columns) > len(row.words & self.value_columns)


class _Merit(NamedTuple):
    """How much a row looks like the header. Each field only breaks the ties of those before it."""

    is_not_units: bool
    name_count: int
    is_not_comment: bool
    follows_blank: bool


def is_value(cell: str) -> bool:
    """Return whether a cell looks like a number, a date or a boolean."""
    return bool(_DIGITS_OR_BOOLEAN.match(cell)) or any(pattern.match(cell) for pattern in _NUMBER_OR_DATE)


def find(sample: list[Row], options: Options) -> Header:
    """Return the header of a table that starts with the rows of `sample`, or raise if it seems to have none."""
    if options.header_line == 0:
        return Header(names=[], data_start=0)
    rows = [_profile(row) for row in sample]
    usual = _usual_row(rows[len(rows) // 2 :])  # the lower half of the sample is taken to be data
    first_data_row = next((index for index, row in enumerate(rows) if usual.resembles(row)), None)

    if first_data_row is not None:
        header = _header_with_levels(sample[:first_data_row], usual, options)
        if header is not None:
            return header
    if options.header_line:
        index = 0
    elif first_data_row is None:  # the table holds only words, so nothing sets the names apart
        index = _wide_rows(rows, usual)[0]
    else:
        index = _likeliest_header(rows, first_data_row, usual, options)
    return Header(sample[index].cells, data_start=index + 1)


def _profile(row: Row) -> _Profile:
    filled = {column for column, cell in enumerate(row.cells) if cell not in ("", LITERAL)}
    values = {column for column in filled if is_value(row.cells[column])}
    words = {column for column in filled - values if row.cells[column].lower() not in GAPS_AMONG_VALUES}
    return _Profile(row.line, row.cells, filled, values, words)


def _usual_row(data: list[_Profile]) -> _UsualRow:
    columns_with_a_value = {column for row in data for column in row.values}
    value_columns = set()
    for column in columns_with_a_value:
        value_count = sum(column in row.values for row in data)
        word_count = sum(column in row.words for row in data)
        if value_count >= word_count:
            value_columns.add(column)
    return _UsualRow(value_columns, statistics.median_low(len(row.filled) for row in data))


def _named_columns(row: _Profile) -> set[int]:
    """Return the columns that a header would name. The first always counts, since pandas and R leave it unnamed."""
    return row.filled | {0}


def _wide_rows(rows: list[_Profile], usual: _UsualRow) -> list[int]:
    """Return the positions of the rows that are over half as wide as the data, and so are no titles."""
    return [index for index, row in enumerate(rows) if 2 * len(_named_columns(row)) > usual.filled_count]


def _likeliest_header(rows: list[_Profile], first_data_row: int, usual: _UsualRow, options: Options) -> int:
    """Return the position of the row above the data that looks most like names, or raise if none does."""
    wide_rows = _wide_rows(rows[:first_data_row], usual)
    candidates = [index for index in wide_rows if rows[index].words & usual.value_columns]
    if candidates:
        return max(candidates, key=lambda index: _merit(rows, index, usual, options))

    first_with_values = next((index for index in wide_rows if rows[index].values), first_data_row)
    row = rows[first_with_values]
    raise UsageError(
        f"line {row.line} looks like data, with no column names above it: {quoted(', '.join(row.cells))}; set "
        f"header_line=0 if the file has no header, or give the header's line, as in header_line={row.line}"
    )


def _merit(rows: list[_Profile], index: int, usual: _UsualRow, options: Options) -> _Merit:
    row = rows[index]
    follows_blank = index > 0 and _is_blank_between(rows[index - 1], row, usual, options)
    is_units = False
    if follows_blank and len(rows[index - 1].filled) >= len(row.filled):
        is_units = _are_units([row.cells[column] for column in row.words & usual.value_columns])
    return _Merit(
        is_not_units=not is_units,
        name_count=len(_named_columns(row) - row.values),
        is_not_comment=not row.cells[0].startswith("#"),
        follows_blank=follows_blank,
    )


def _is_blank_between(upper: _Profile, lower: _Profile, usual: _UsualRow, options: Options) -> bool:
    """Return whether a blank line comes before `lower`, as one does between a title and the names."""
    if not upper.filled:
        return True
    lines_between = range(upper.line + 1, lower.line)
    # A skipped line is no sign of a title above, unless a single column leaves no other sign.
    if usual.filled_count > 1:
        return any(line not in options.skip_lines for line in lines_between)
    return len(lines_between) > 0


def _are_units(words: list[str]) -> bool:
    """Return whether the words of a row are units, and not names."""
    if len(set(words)) < len(words):  # units may repeat, and names do not
        return True
    units = [word for word in words if _UNIT.match(word)]
    if len(words) > 1 and len(units) == len(words):
        return True
    clear_units = [unit for unit in units if len(unit) > 1 or not unit.isalpha()]  # a lone m is as likely a name
    return 2 * len(clear_units) >= len(words)


def _header_with_levels(above_data: list[Row], usual: _UsualRow, options: Options) -> Header | None:
    """Return the header if it has several levels, and otherwise None.

    pandas writes a line for each level of the columns, and then a line with only the names of the index.
    """
    for index, row in enumerate(above_data):
        levels = _levels_above(row, above_data[:index])
        if len(levels) < 2:
            continue
        if options.header_line and len(levels) != index:  # the levels do not start on the line that the user named
            continue
        has_repeats = any(len(set(level)) < len(level) for level in levels)
        if has_repeats or 0 in usual.value_columns:
            index_names = [name for name in row.cells if name]
            return Header(index_names + _join_levels(levels), data_start=index + 1)
    return None


def _levels_above(index_row: Row, earlier_rows: list[Row]) -> list[list[str]]:
    """Return the labels on the lines just above a row that may hold the names of the index, from the top down."""
    index_width = _index_width(index_row.cells)
    if index_width == 0:
        return []
    levels: list[list[str]] = []
    for line, cells in reversed(earlier_rows):
        labels = cells[index_width:]
        is_adjacent = line == index_row.line - len(levels) - 1
        if not is_adjacent or is_value(cells[0]) or not labels or not labels[0]:
            break
        levels.insert(0, labels)
    return levels


def _index_width(cells: list[str]) -> int:
    """Return how many names a row has, if it has nothing else and they come first. Otherwise return 0."""
    filled_count = sum(map(bool, cells))
    leading = cells[:filled_count]
    if all(leading) and not any(map(is_value, leading)):
        return filled_count
    return 0


def _join_levels(levels: list[list[str]]) -> list[str]:
    """Return one name for each column, joined from the levels that tell the columns apart."""
    width = max(map(len, levels))
    levels = [_with_merged_labels(level, width) for level in levels]
    varying_levels = [level for level in levels if len(set(level)) > 1]
    if not varying_levels:
        varying_levels = levels
    return [" ".join(labels) for labels in zip(*varying_levels, strict=True)]


def _with_merged_labels(level: list[str], width: int) -> list[str]:
    """Return `width` labels, with each empty one taken from its left. A sheet merges the cells of a repeated label."""
    labels = level + [""] * (width - len(level))
    for column in range(1, width):
        if not labels[column]:
            labels[column] = labels[column - 1]
    return labels
