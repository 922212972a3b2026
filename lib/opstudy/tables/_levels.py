"""Join a header of several rows, its levels, into one name for each column."""

from dataclasses import dataclass

from opstudy.tables._cells import Row
from opstudy.tables._options import Options
from opstudy.tables._profiles import UsualRow, is_value


@dataclass(frozen=True)
class Header:
    names: list[str]  # empty if there is no header; an unnamed column has ""
    data_start: int  # the position in the sample of the row that follows the names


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
