"""Turn the rows of a text file or a sheet into a table, and refuse a row that is not data."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables import _columns, _totals
from opstudy.tables._cells import LITERAL, Cells, Row, first_true
from opstudy.tables._layout import Layout
from opstudy.tables._options import Options
from opstudy.tables._table import Locator, Table, as_frame
from opstudy.tables._wording import counted, quoted

_BLOCK_CELLS = 200_000
_ROWS_TO_LOOK_AHEAD = 20


def to_table(rows: Iterator[Row], layout: Layout, options: Options, usual_decimal: str = "") -> Table:
    """Return the rows of data as a table.

    `usual_decimal` is the decimal mark to assume where a cell such as 1.234 is the only evidence.
    """
    lines, columns = _as_columns(_of_full_width(rows, layout, options), layout.width)
    names, columns = _name_columns(columns, lines, layout)
    locator = Locator(names, options, lines)
    converted, column_errors = _columns.convert(columns, locator, usual_decimal)
    if not options.keep_totals:
        _totals.refuse(converted, locator, lines)
    return Table(as_frame(names, converted), locator, column_errors)


def _of_full_width(rows: Iterator[Row], layout: Layout, options: Options) -> Iterator[Row]:
    """Yield rows of the table's width. A sheet's short rows are padded, and any other width is refused."""
    for row in rows:
        lacking = layout.width - len(row.cells)
        if lacking == 0:
            yield row
        elif lacking > 0 and layout.is_sheet:
            yield Row(row.line, row.cells + [""] * lacking)
        else:
            # The row may be the title of a second table. If so, reading on raises that more helpful error.
            list(itertools.islice(rows, _ROWS_TO_LOOK_AHEAD))
            raise _wrong_width_error(row, layout, options)


def _wrong_width_error(row: Row, layout: Layout, options: Options) -> UsageError:
    message = (
        f"line {row.line} has {counted(len(row.cells), 'field')} where the table has {layout.width}: "
        f"{quoted(' | '.join(row.cells))}; fix the line, or set {options.setting_with('skip_lines', row.line)}"
    )
    if not layout.is_sheet:
        message += ", or set header_line or delimiter if they were detected wrongly"
    return UsageError(message)


def _as_columns(rows: Iterator[Row], width: int) -> tuple[np.ndarray, list[Cells]]:
    """Return the line of each row, and the columns.

    Python's strings are large, so only one block of rows is held in that form at a time.
    """
    rows_per_block = max(_BLOCK_CELLS // width, 100)
    lines = []
    blocks = []
    while block := list(itertools.islice(rows, rows_per_block)):
        lines.append(np.array([row.line for row in block]))
        cells = pa.array([row.cells for row in block], pa.list_(pa.string())).flatten()
        cells = pc.utf8_trim_whitespace(cells)
        blocks.append([cells.take(np.arange(column, len(cells), width)) for column in range(width)])
    columns = [pa.chunked_array(chunks) for chunks in zip(*blocks, strict=True)]
    return np.concatenate(lines), columns


def _name_columns(columns: list[Cells], lines: np.ndarray, layout: Layout) -> tuple[list[str], list[Cells]]:
    """Return the names and the columns that hold data. A column without a name is called by its position."""
    header = [" ".join(name.replace(LITERAL, "").split()) for name in layout.names]
    names: list[str] = []
    data_columns = []
    for position, column in enumerate(columns):
        is_beyond_header = position >= len(header)
        name = "" if is_beyond_header else header[position]
        if not name and _is_filler(column, may_number_rows=position == 0 and bool(header)):
            continue
        if header and is_beyond_header and not layout.is_sheet:
            line = lines[first_true(pc.not_equal(column, ""))]
            raise UsageError(
                f"line {line} has {layout.width} fields where the header has {len(header)}; name every column, quote "
                "values that hold the delimiter, or set delimiter"
            )
        names.append(name or str(len(names)))
        data_columns.append(column)
    return names, data_columns


def _is_filler(column: Cells, may_number_rows: bool) -> bool:
    """Return whether an unnamed column is empty, or holds the row numbers that pandas and R write."""
    first_cell = column[0].as_py()
    if may_number_rows and first_cell in ("0", "1"):
        row_numbers = pa.array(np.arange(len(column)) + int(first_cell)).cast(pa.string())
        return pc.all(pc.equal(column, row_numbers)).as_py()
    return pc.all(pc.equal(column, "")).as_py()
