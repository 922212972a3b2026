"""Join a header of several rows, its levels, into one name for each column.

A level that repeats a label, as a merged cell does, says which columns form a group, and is joined with the next. A
level that leaves cells empty does not say how far a label reaches, so it is refused.
"""

import itertools
import re
from dataclasses import dataclass

from opstudy.errors import UsageError
from opstudy.tables._cells import Row
from opstudy.tables._options import Options
from opstudy.tables._profiles import Profile, UsualRow, is_value
from opstudy.tables._wording import quoted

_YEAR = re.compile("(?:19|20)[0-9]{2}")


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty if there is no header; an unnamed column has ""
    data_start: int  # the position in the sample of the row that follows the names


def around(rows: list[Profile], index: int, usual: UsualRow, options: Options) -> Header:
    """Return the header that a row of names forms with the levels above and below it.

    It raises if a further row may be a level, unless the user has said where the header is.
    """
    top = bottom = index
    while top > 0 and groups_the_next_row(rows, top - 1, usual):
        top -= 1
    while groups_the_next_row(rows, bottom, usual):
        bottom += 1
    names = _join_levels([row.cells for row in rows[top : bottom + 1]])
    if not options.header_line:
        _refuse_level_above(rows, top, names, usual)
        _refuse_level_below(rows, top, bottom, usual)
    return Header(names, data_start=bottom + 1)


def groups_the_next_row(rows: list[Profile], index: int, usual: UsualRow) -> bool:
    """Return whether a row repeats labels over a further row of names."""
    if not _is_next_line_filled(rows, index):
        return False
    upper, lower = rows[index], rows[index + 1]
    if not _completes(lower, upper, _repeated_pairs(upper, usual), usual):
        return False
    has_names = len(lower.words & usual.value_columns) > len(lower.values & usual.value_columns)
    has_name_merged_down = any(lower.cell(column) == upper.cell(column) for column in upper.words)
    return has_names or has_name_merged_down or _holds_years(rows, index + 1)


def _is_next_line_filled(rows: list[Profile], index: int) -> bool:
    return index + 1 < len(rows) and rows[index + 1].line == rows[index].line + 1


def _repeated_pairs(row: Profile, usual: UsualRow) -> list[tuple[int, int]]:
    """Return the pairs of neighbouring columns to which a row gives the same label."""
    pairs = itertools.pairwise(usual.columns)
    return [(left, right) for left, right in pairs if left in row.filled and row.cell(left) == row.cell(right)]


def _completes(lower: Profile, upper: Profile, pairs: list[tuple[int, int]], usual: UsualRow) -> bool:
    """Return whether `lower` tells apart a pair of columns that `upper` does not, and starts as a header would.

    A header labels its first column outside the pairs once. Data, or a detail of a title, has a label of its own there.
    """
    if not any({left, right} <= lower.filled and lower.cell(left) != lower.cell(right) for left, right in pairs):
        return False
    paired = set(itertools.chain(*pairs))
    first_other = next((column for column in usual.columns if column not in paired), None)
    return first_other is None or len({upper.cell(first_other), lower.cell(first_other)} - {""}) <= 1


def _holds_years(rows: list[Profile], index: int) -> bool:
    """Return whether all of a row's values are years, and most later rows have something else in those columns."""

    def has_years(row: Profile) -> bool:
        return all(_YEAR.fullmatch(row.cell(column)) for column in rows[index].values)

    if not rows[index].values or not has_years(rows[index]):
        return False
    later_rows = rows[index + 1 :]
    return 2 * sum(map(has_years, later_rows)) < len(later_rows)


def _refuse_level_above(rows: list[Profile], top: int, names: list[str], usual: UsualRow) -> None:
    """Raise if the names repeat or are missing, and the line above has more than a title in the first column."""
    if top == 0 or not _is_next_line_filled(rows, top - 1):
        return
    distinct_names = {names[column] for column in usual.columns if column < len(names)} - {""}
    upper = rows[top - 1]
    if len(distinct_names) < len(usual.columns) and upper.filled.intersection(usual.columns[1:]):
        raise _two_rows_error(upper, f"header_line={rows[top].line} to take the names below it alone")


def _refuse_level_below(rows: list[Profile], top: int, bottom: int, usual: UsualRow) -> None:
    """Raise if the row under the names holds years, or tells apart columns that the names do not."""
    if bottom + 1 == len(rows):
        return
    upper, lower = rows[bottom], rows[bottom + 1]
    unnamed_pairs = [(left, right) for left, right in itertools.pairwise(usual.columns) if right not in upper.filled]
    is_completion = _completes(lower, upper, _repeated_pairs(upper, usual) + unnamed_pairs, usual)
    # One number that could be a year is chance, unless its row also lacks a label.
    has_own_label = any(lower.cell(column) not in ("", upper.cell(column)) for column in usual.columns[:1])
    is_years = _holds_years(rows, bottom + 1) and (len(lower.values) > 1 or not has_own_label)
    if is_completion or is_years:
        remedy = f"header_line={lower.line} to take its names alone, or header_line={rows[top].line} if it is data"
        raise _two_rows_error(lower, remedy)


def _two_rows_error(row: Profile, remedy: str) -> UsageError:
    return UsageError(
        f"line {row.line} may be part of a header of several rows: {quoted(', '.join(row.cells))}; write each "
        f"column's whole name in one row, or set {remedy}"
    )


def as_pandas_writes(above_data: list[Row], usual: UsualRow, options: Options) -> Header | None:
    """Return the header if it has several levels as pandas writes them, and otherwise None.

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
            width = max(map(len, levels))
            names = _join_levels([_with_merged_labels(level, width) for level in levels])
            return Header(index_names + names, data_start=index + 1)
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
    columns = list(itertools.zip_longest(*levels, fillvalue=""))
    named_columns = [labels for labels in columns if any(labels)]
    varies = [len(set(level)) > 1 for level in zip(*named_columns, strict=True)]
    if any(varies):
        columns = [tuple(itertools.compress(labels, varies)) for labels in columns]
    # A label that is merged down over several levels is written once.
    return [" ".join(label for label, _ in itertools.groupby(labels) if label) for labels in columns]


def _with_merged_labels(level: list[str], width: int) -> list[str]:
    """Return `width` labels, with each empty one taken from its left. An empty one here was a merged cell."""
    labels = level + [""] * (width - len(level))
    for column in range(1, width):
        if not labels[column]:
            labels[column] = labels[column - 1]
    return labels
