"""One sheet of an xlsx workbook, as rows of text."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from itertools import compress, islice
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables import _grid, _header
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import TYPED, Row, Table, loosely, some

_XML_BYTES_PER_CELL = 45
_BYTES_PER_EMPTY_CELL = 32


def read(path: Path, options: Options, budget: Budget) -> Table:
    with zipfile.ZipFile(path) as archive:
        if "[Content_Types].xml" not in archive.namelist():
            raise UsageError("it is a zip archive, not an xlsx workbook; unpack it, or save the table as xlsx or CSV")
        xml_bytes = sum(item.file_size for item in archive.infolist() if item.filename.endswith(".xml"))
    budget.require(xml_bytes / _XML_BYTES_PER_CELL, xml_bytes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no data
        frame = _read_sheet(path, options, budget)
    layout = _header.find(_rows(frame, options.header_line or 1, options), options, is_sheet=True)
    blocks = _grid.as_blocks(_rows(frame, layout.first_line, options), layout, options)
    return _grid.to_table(blocks, layout, options, budget)


def _read_sheet(path: Path, options: Options, budget: Budget) -> pd.DataFrame:
    """A formula gives the value that it last had. Only a sheet with formulas is read twice."""
    with pd.ExcelFile(path, "openpyxl", engine_kwargs={"data_only": False}) as file:
        stated_cells = {sheet: (sheet.max_row or inf) * (sheet.max_column or inf) for sheet in file.book.worksheets}
        for sheet in stated_cells:
            sheet.reset_dimensions()  # some programs state too few rows, and the rest would go unread
        sheet = _choose_sheet(file.book.worksheets, options.sheet)
        if _BYTES_PER_EMPTY_CELL * stated_cells[sheet] > budget.limit:
            _refuse_distant_cells(sheet, budget)
        written = pd.read_excel(file, sheet.title, header=None, dtype=object, na_filter=False)
    is_formula = written.map(lambda value: str(value).startswith("=") or hasattr(value, "ref")).to_numpy(bool)
    if not is_formula.any():
        return written
    with pd.ExcelFile(path, "openpyxl") as file:
        values = pd.read_excel(file, sheet.title, header=None, dtype=object, na_filter=False)
        values = values.reindex(index=written.index, columns=written.columns, fill_value="")
        if (is_empty := is_formula & (values == "").to_numpy()).any():
            _refuse_uncalculated(file.book[sheet.title], is_empty, options)
    return values


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    if name:
        found = [sheet for sheet in sheets if sheet.title == name]
        found = found or [sheet for sheet in sheets if loosely(sheet.title) == loosely(str(name))]
        if len(found) != 1:
            raise UsageError(f"no one sheet matches sheet={name!r}; choose from: {some([s.title for s in sheets])}")
        return found[0]
    tops = {
        sheet: [[_as_text(value) for value in row if value is not None] for row in islice(sheet.values, 1000)]
        for sheet in sheets
        if sheet.sheet_state == "visible"
    }
    found = [sheet for sheet, rows in tops.items() if any(rows)]
    found = [sheet for sheet in found if not _is_notes(tops[sheet])] or found
    if not found:
        raise UsageError("it is empty")
    if len(found) > 1:
        titles = [sheet.title for sheet in found]
        raise UsageError(f"it has the sheets {some(titles)}; choose one, as in sheet={titles[0]!r}")
    return found[0]


def _is_notes(rows: list[list[str]]) -> bool:
    return all(len(row) <= 2 and not any(cell[:1] == "=" or _header.is_value(cell) for cell in row) for row in rows)


def _refuse_distant_cells(sheet: Any, budget: Budget) -> None:
    """pandas fills the whole rectangle up to the last cell that holds something."""
    rows = columns = 0
    for cell in (cell for row in sheet.rows for cell in row if cell.value is not None):
        rows, columns = cell.row, max(columns, cell.column)
    if _BYTES_PER_EMPTY_CELL * rows * columns > budget.limit:
        raise UsageError(
            f"its cells reach to row {rows:,} and column {columns:,}, which is over the memory budget; clear those "
            "that lie outside the table, or raise memory_gib"
        )


def _refuse_uncalculated(sheet: Any, is_empty: np.ndarray, options: Options) -> None:
    """pandas gives the same for a formula whose result is empty text, and for one that has no result yet."""
    sheet.reset_dimensions()
    for line, (cells, empty) in enumerate(zip(sheet.rows, is_empty, strict=False), 1):
        for cell in compress(cells, empty):
            if cell.data_type == "n" and line >= (options.header_line or 1) and line not in options.skip_lines:
                raise UsageError(
                    f"cell {cell.coordinate} has a formula that was never calculated; open the workbook in a "
                    f"spreadsheet program and save it, or set {options.adding('skip_lines', line)}"
                )


def _rows(frame: pd.DataFrame, first_line: int, options: Options) -> Iterator[Row]:
    """The rows that are not empty."""
    for line, values in enumerate(frame.to_numpy(), 1):
        texts = [_as_text(value) for value in values]
        while texts and not texts[-1].strip():
            texts.pop()
        if texts and line >= first_line and line not in options.skip_lines:
            yield line, texts


def _as_text(value: object) -> str:
    if pd.isna(value):  # an error, such as #DIV/0!
        return "#N/A"
    if isinstance(value, float) or (isinstance(value, int) and abs(value) >= 2**63):
        return f"{TYPED}{float(value)!r}"
    return value.isoformat() if isinstance(value, datetime.date) else str(value)
