"""In the rows of a text file or a sheet: the names of the columns, and where the data starts and ends."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from opstudy.errors import UsageError
from opstudy.tables import _dates, _numbers
from opstudy.tables._options import Options
from opstudy.tables._table import TYPED, Row, quoted

SAMPLE_ROWS = 200
MOST_COLUMNS = 100_000
_SAMPLE_CELLS = 1_000_000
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
class Layout:
    names: list[str]  # none if there is no header; an unnamed column has ""
    width: int
    is_sheet: bool


def split(rows: Iterator[Row], options: Options, is_sheet: bool = False) -> tuple[Layout, Iterator[Row]]:
    """The layout, and the rows of data."""
    sample = _sample(rows)
    if not sample:
        raise UsageError("it is empty" + (f" from line {options.header_line} on" if options.header_line else ""))
    if options.header_line and sample[0][0] != options.header_line:
        raise UsageError(f"header_line is {options.header_line}, but no row starts on that line")
    names, start = ([], 0) if options.header_line == 0 else _names(sample, options)
    above, data = sample[:start], sample[start:]
    data_above = [line for line, row in above[:-1] if 2 * sum(map(is_value, row)) > max(2, sum(map(bool, row)))]
    if len(data_above) >= 3:  # more than the details that go with a title
        raise _second_table(above[-1], data_above[-1])
    if names and data and set("".join(data[0][1])) <= set("-– "):  # a rule, or a row of units that has none
        del data[0]
    if not data:
        raise UsageError("it has a header, and no rows of data")
    lengths = [len(cells) for _, cells in data]
    if is_sheet:
        width = max(len(names), *lengths)
    else:  # the header or the rows may end in a separator that the other lacks
        width = statistics.mode(lengths)
        if names and (any(names[width:]) or width > len(names) + 1):
            width = len(names)
    return Layout(names, width, is_sheet), _of_one_table(data, rows, names, options)


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a boolean."""
    return bool(_DIGITS_OR_BOOLEAN.match(cell)) or any(pattern.match(cell) for pattern in _NUMBER_OR_DATE)


def _of_one_table(sample: list[Row], rest: Iterator[Row], names: list[str], options: Options) -> Iterator[Row]:
    """A second table has the same names again, or other names after an empty line or a title, and then its data."""
    counts = collections.Counter(at for _, cells in sample for at, cell in enumerate(cells) if is_value(cell))
    value_columns = {at for at, count in counts.items() if 2 * count > len(sample) and not options.text_columns}
    gaps = {*_numbers.GAPS_AMONG_VALUES, *map(str.lower, options.missing)}
    can_repeat = len(names) > 1 and not all(map(is_value, filter(None, names)))
    header: Row | None = None
    previous = end = 0  # the lines of the row before, and of the last row of data
    for line, cells in itertools.chain(sample, rest):
        if header and any(map(is_value, cells)):
            raise _second_table(header, end)
        if end and can_repeat and cells[-1].strip() == names[-1] and [*map(str.strip, cells)] == names:
            raise _second_table((line, cells), end, options if end == previous else None)
        if value_columns and 0 < end < line - 1 and not any(map(is_value, cells)):
            words = {at for at, cell in enumerate(cells) if cell.strip().lower() not in gaps}
            header = (line, cells) if len(words) > 1 and words & value_columns else header
        elif len(cells) - cells.count("") > 1 or any(map(is_value, cells)):
            end = line
        previous = line
        yield line, cells


def _second_table(header: Row, end_of_first: int, may_go_on: Options | None = None) -> UsageError:
    line, cells = header
    return UsageError(
        f"line {line} has the names of a second table: {quoted(', '.join(cells))}; set last_line={end_of_first} to "
        f"read the first, or header_line={line} to read the second"
        + (f", or {may_go_on.adding('skip_lines', line)} if it only continues the first" if may_go_on else "")
    )


def _sample(rows: Iterator[Row]) -> list[Row]:
    sample = []
    for line, cells in rows:
        if len(cells) > MOST_COLUMNS:
            raise UsageError(f"line {line} has {len(cells):,} fields, and the limit is {MOST_COLUMNS:,} columns")
        sample.append((line, [cell.strip() for cell in cells]))
        if len(sample) == SAMPLE_ROWS or len(sample) * len(cells) > _SAMPLE_CELLS:
            break
    return sample


def _names(sample: list[Row], options: Options) -> tuple[list[str], int]:
    """The names, and the position in `sample` of the row that follows them."""
    # For each row, the columns in which it has a cell, a value, and a word.
    filled = [{at for at, cell in enumerate(cells) if cell not in ("", TYPED)} for _, cells in sample]
    values = [{at for at in held if is_value(cells[at])} for (_, cells), held in zip(sample, filled, strict=True)]
    words = [
        {at for at in filled[row] - values[row] if cells[at].lower() not in _numbers.GAPS_AMONG_VALUES}
        for row, (_, cells) in enumerate(sample)
    ]
    # The lower half of the sample shows what a row of data looks like.
    lower = range(len(sample) // 2, len(sample))
    value_columns = {
        at
        for at in set().union(*values[lower.start :])
        if sum(at in values[row] for row in lower) >= sum(at in words[row] for row in lower)
    }
    usual_count = statistics.median_low(len(filled[row]) for row in lower)
    data_rows = [
        row
        for row in range(len(sample))
        if len(filled[row]) >= usual_count and len(values[row] & value_columns) > len(words[row] & value_columns)
    ]
    above = range(min(data_rows, default=len(sample)))

    for row in above if data_rows else []:
        levels = _levels_above(sample, row)
        has_repeats = any(len(set(level)) < len(level) for level in levels)
        if len(levels) > 1 and (0 in value_columns or has_repeats) and (len(levels) == row or not options.header_line):
            return _joined(sample[row][1], levels), row + 1

    def merit(row: int) -> tuple[bool, int, bool, bool]:
        line, cells = sample[row]
        is_comment = cells[0].startswith("#")
        # A skipped line is no sign of a title above, unless a single column leaves no other sign.
        skipped = options.skip_lines if usual_count > 1 else ()
        blank_lines = [at for at in range(sample[row - 1][0] + 1, line) if at not in skipped]
        follows_blank = row > 0 and (bool(blank_lines) or not filled[row - 1])
        count = len((filled[row] | {0}) - values[row])  # pandas and R leave the first column unnamed
        is_units = follows_blank and _are_units([cells[at] for at in words[row] & value_columns])
        return not (is_units and len(filled[row - 1]) >= len(filled[row])), count, not is_comment, follows_blank

    wide = [row for row in above if 2 * len(filled[row] | {0}) > usual_count]
    if options.header_line:
        best = 0
    elif wide and not data_rows:
        best = wide[0]
    elif candidates := [row for row in wide if words[row] & value_columns]:
        best = max(candidates, key=merit)
    else:
        line, cells = sample[next((row for row in wide if values[row]), len(above))]
        raise UsageError(
            f"line {line} looks like data, with no names above it: {quoted(', '.join(cells))}; set header_line=0 if "
            f"the file has no header, or give the header's line, as in header_line={line}"
        )
    return sample[best][1], best + 1


def _are_units(cells: list[str]) -> bool:
    """Units may repeat, as names do not. A single letter, such as m, is as likely a name."""
    units = [cell for cell in cells if _UNIT.match(cell)]
    clear = [cell for cell in units if len(cell) > 1 or not cell.isalpha()]
    return len(set(cells)) < len(cells) or 2 * len(clear) >= len(cells) or len(units) == len(cells) > 1


def _index_width(cells: list[str]) -> int:
    """How many names a row has, if it has nothing else and they come first. Otherwise 0."""
    count = sum(map(bool, cells))
    return count if all(cells[:count]) and not any(map(is_value, cells[:count])) else 0


def _levels_above(sample: list[Row], row: int) -> list[list[str]]:
    """pandas writes a line for each level of the columns, and then a line with only the names of the index."""
    line, cells = sample[row]
    levels: list[list[str]] = []
    if start := _index_width(cells):
        for above, level in reversed(sample[:row]):
            if above != line - len(levels) - 1 or is_value(level[0]) or not any(level[start : start + 1]):
                break
            levels.insert(0, level[start:])
    return levels


def _joined(index_names: list[str], levels: list[list[str]]) -> list[str]:
    """One name for each column, from the levels that tell the columns apart."""
    width = max(map(len, levels))
    for level in levels:
        level += [""] * (width - len(level))
        for at in range(1, width):
            level[at] = level[at] or level[at - 1]  # a sheet merges the cells of a label that repeats
    telling = [level for level in levels if len(set(level)) > 1] or levels
    return [*filter(None, index_names), *map(" ".join, zip(*telling, strict=True))]
