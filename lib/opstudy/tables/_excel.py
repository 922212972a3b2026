"""One sheet of an xlsx workbook, as rows of text."""

import datetime
import re
import warnings
import zipfile
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from opstudy.errors import UsageError
from opstudy.tables import _grid, _header
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import TYPED, Row, Table, loosely, some

_XML_BYTES_PER_CELL = 45
_BYTES_PER_EMPTY_CELL = 32


def read(path: Path, options: Options, budget: Budget) -> Table:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no data
        if "[Content_Types].xml" not in archive.namelist():
            raise UsageError("it is a zip archive, not an xlsx workbook; unpack it, or save the table as xlsx or CSV")
        xml_bytes = sum(item.file_size for item in archive.infolist() if item.filename.endswith(".xml"))
        budget.require(xml_bytes / _XML_BYTES_PER_CELL, xml_bytes)
        # openpyxl takes this flag as set in every workbook that leaves it out.
        settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        awaits_calculation = bool(re.search(rb"fullCalcOnLoad=.(1|true)", settings))
        formulas, values = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (False, True))
        for sheet in (*formulas.worksheets, *values.worksheets):
            sheet.reset_dimensions()  # some programs state too few rows, and the rest would go unread
        title = _choose_sheet(formulas.worksheets, options.sheet).title
        rows, results = _read_sheet(formulas[title], values[title], options, budget)
    _refuse_uncalculated(results, awaits_calculation, options)
    layout, data = _header.split(iter(rows), options, is_sheet=True)
    budget.require(len(rows) * layout.width, 0)
    return _grid.to_table(data, layout, options)


def _read_sheet(formulas: Any, values: Any, options: Options, budget: Budget) -> tuple[list[Row], list[Any]]:
    """The rows that are not empty, and the cells that hold the results of formulas."""
    rows, results, width, skipped = [], [], 0, set(options.skip_lines)
    for line, (written, cells) in enumerate(islice(zip(formulas.rows, values.rows, strict=True), options.last_line), 1):
        if line < (options.header_line or 1) or line in skipped:
            continue
        results += [cell for formula, cell in zip(written, cells, strict=True) if formula.data_type == "f"]
        texts = [_as_text(cell) for cell in cells]
        while texts and not texts[-1].strip():
            texts.pop()
        if texts:
            rows.append((line, texts))
            width = max(width, len(texts))
            if _BYTES_PER_EMPTY_CELL * line * width > budget.limit:
                raise UsageError(
                    f"its cells reach to row {line:,} and column {width:,}, which is over the memory budget; clear "
                    "those that lie outside the table, or raise memory_gib"
                )
    return rows, results


def _refuse_uncalculated(results: list[Any], awaits_calculation: bool, options: Options) -> None:
    """A library that writes a formula stores no result, or else stores 0 and asks for the workbook to be calculated."""
    calculated_columns = {cell.column for cell in results if cell.value != 0}
    for cell in results:
        has_no_result = cell.value is None and cell.data_type == "n"  # empty text is a result
        if has_no_result or (awaits_calculation and cell.column not in calculated_columns):
            raise UsageError(
                f"cell {cell.coordinate} has a formula that was never calculated; recalculate the workbook in a "
                f"spreadsheet program and save it, or set {options.adding('skip_lines', cell.row)}"
            )


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    if name:
        found = [sheet for sheet in sheets if sheet.title == name]
        found = found or [sheet for sheet in sheets if loosely(sheet.title) == loosely(str(name))]
        if len(found) != 1:
            raise UsageError(f"no one sheet matches sheet={name!r}; choose from: {some([s.title for s in sheets])}")
        return found[0]
    tops = {
        sheet: [[_as_text(cell) for cell in row if cell.value is not None] for row in islice(sheet.rows, 1000)]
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


def _as_text(cell: Any) -> str:
    value: Any = "#N/A" if cell.data_type == "e" else "" if cell.value is None else cell.value
    if type(value) in (int, float):
        return str(int(value)) if abs(value) < 2**63 and value == int(value) else f"{TYPED}{float(value)!r}"
    return value.isoformat() if isinstance(value, datetime.date) else str(value)
