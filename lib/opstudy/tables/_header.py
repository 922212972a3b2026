"""Find the names of the columns among the first rows of a text file or a sheet.

The header is a row above the data that has words where the data has values.
"""

import re
from typing import NamedTuple

from opstudy.errors import UsageError
from opstudy.tables import _levels
from opstudy.tables._cells import Row
from opstudy.tables._levels import Header
from opstudy.tables._options import Options
from opstudy.tables._profiles import Profile, UsualRow, profile, usual_row
from opstudy.tables._wording import quoted

_UNIT = re.compile(
    r"[(\[].*[)\]]$|[^/]{1,4}/[^/]{1,4}$|\w{0,3}[%‰°²³µμ$€£¥₹]\w{0,3}$"  # [kg], m/s, °C, US$
    r"|[kMGTmncdh]?(m|g|s|l|L|V|A|W|Wh|J|N|K|Pa|bar|Hz|i?B|mol)$"
    r"|(in |[kMm])?(USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL)$"
    r"|(?i:units?|pcs|pieces|shares|percent|pct|bps|ppm|rpm|deg ?[cf]?|rad|h|sec|seconds|minutes|hours|days|years"
    r"|lbs?|ft|mph|psi|db|utc|yyyy.mm.dd|dd.mm.yyyy|mm.dd.yyyy)$"
)


class _Merit(NamedTuple):
    """How much a row looks like the header. Each field only breaks the ties of those before it."""

    is_not_units: bool
    name_count: int
    is_not_comment: bool
    follows_blank: bool


def find(sample: list[Row], options: Options) -> Header:
    """Return the header of a table that starts with the rows of `sample`, or raise if it seems to have none."""
    if options.header_line == 0:
        return Header(names=[], data_start=0)
    rows = [profile(row) for row in sample]
    usual = usual_row(rows[len(rows) // 2 :])  # the lower half of the sample is taken to be data
    first_data_row = _first_data_row(rows, usual)

    if first_data_row is not None:
        header = _levels.as_pandas_writes(sample[:first_data_row], usual, options)
        if header is not None:
            return header
    if options.header_line:
        index = 0
    elif first_data_row is None:  # the table holds only words, so nothing sets the names apart
        index = _wide_rows(rows, usual)[0]
    else:
        index = _likeliest_header(rows, first_data_row, usual, options)
    return _levels.around(rows, index, usual, options)


def _first_data_row(rows: list[Profile], usual: UsualRow) -> int | None:
    """Return the position of the first row that looks like data, other than a level of years above the names."""
    for index, row in enumerate(rows):
        if usual.resembles(row) and not _levels.groups_the_next_row(rows, index, usual):
            return index
    return None


def _named_columns(row: Profile) -> set[int]:
    """Return the columns that a header would name. The first always counts, since pandas and R leave it unnamed."""
    return row.filled | {0}


def _wide_rows(rows: list[Profile], usual: UsualRow) -> list[int]:
    """Return the positions of the rows that are over half as wide as the data, and so are no titles."""
    return [index for index, row in enumerate(rows) if 2 * len(_named_columns(row)) > usual.filled_count]


def _likeliest_header(rows: list[Profile], first_data_row: int, usual: UsualRow, options: Options) -> int:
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


def _merit(rows: list[Profile], index: int, usual: UsualRow, options: Options) -> _Merit:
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


def _is_blank_between(upper: Profile, lower: Profile, usual: UsualRow, options: Options) -> bool:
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
