"""Give the value of a sheet's merged cell to the cells that it covers."""

import re
from typing import Any

from openpyxl.worksheet.cell_range import CellRange

from opstudy.tables._cells import Row

_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z0-9:]+)""")


def find_ranges(sheet: Any) -> list[CellRange]:
    """Return the merged ranges. This reads the XML itself, because openpyxl gives none for a read-only sheet."""
    with sheet._get_source() as xml:
        return [CellRange(reference.decode()) for reference in _MERGED_RANGE.findall(xml.read())]


def spread(ranges: list[CellRange], top_rows: dict[int, list[str]], rows: list[Row]) -> None:
    """Write each range's value into `rows`. `top_rows` has the lines on which ranges start, even skipped ones.

    A row or a column that holds nothing else stays empty, since there the merge only makes a cell larger.
    """
    if not ranges or not rows:
        return
    cells_by_line = dict(rows)
    filled_columns = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    # Ranges that start higher go first, so that a row has its labels from above before it is taken for a title.
    for merged in sorted(ranges, key=lambda merged: merged.min_row):
        top_row = top_rows.get(merged.min_row, [])
        left = merged.min_col - 1
        if left >= len(top_row):  # the merged cell is empty
            continue
        columns = {left}
        is_title = sum(map(bool, top_row)) == 1  # or a footnote; neither belongs to the columns that it crosses
        if not is_title:
            columns |= filled_columns.intersection(range(left, merged.max_col))
        for line in range(merged.min_row, min(merged.max_row, rows[-1].line) + 1):
            if line in cells_by_line:
                _fill(cells_by_line[line], columns, top_row[left])


def _fill(cells: list[str], columns: set[int], value: str) -> None:
    cells += [""] * (max(columns) + 1 - len(cells))
    for column in columns:
        cells[column] = value
