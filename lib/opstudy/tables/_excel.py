"""Read one sheet of an xlsx workbook, as rows of text."""

import datetime
import re
import warnings
import zipfile
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import openpyxl

from opstudy.errors import UsageError
from opstudy.tables import _grid, _layout, _merged
from opstudy.tables._cells import LITERAL, Row
from opstudy.tables._options import Budget, Options
from opstudy.tables._profiles import is_value
from opstudy.tables._table import Table, matching_positions
from opstudy.tables._wording import listed

_XML_BYTES_PER_CELL = 45
_BYTES_PER_EMPTY_CELL = 32
_ROWS_TO_JUDGE_A_SHEET_BY = 1000
_PERCENT_FORMAT = re.compile(r'(?:"[^"]*"|\\.|[^"\\])*%')  # a sign that is quoted or escaped scales nothing

# openpyxl's letters for the type of a cell.
_FORMULA, _ERROR, _NUMBER_OR_EMPTY = "f", "e", "n"


def read(path: Path, options: Options, budget: Budget) -> Table:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which hold no data
        _require_workbook(archive, budget)
        awaits_calculation = _awaits_calculation(archive)
        # openpyxl gives either the formulas or their results, so the workbook is opened once for each.
        formulas = _open_workbook(file, with_results=False)
        values = _open_workbook(file, with_results=True)
        title = _choose_sheet(formulas.worksheets, options.sheet).title
        rows, formula_results = _read_sheet(formulas[title], values[title], options, budget)
    _refuse_uncalculated(formula_results, awaits_calculation, options)
    layout, data = _layout.split(iter(rows), options, is_sheet=True)
    budget.require(values=len(rows) * layout.width)
    return _grid.to_table(data, layout, options)


def _require_workbook(archive: zipfile.ZipFile, budget: Budget) -> None:
    """Raise unless the archive is a workbook that fits the budget."""
    if "[Content_Types].xml" not in archive.namelist():
        raise UsageError("it is a zip archive, not an xlsx workbook; unpack it, or save the table as xlsx or CSV")
    xml_bytes = sum(item.file_size for item in archive.infolist() if item.filename.endswith(".xml"))
    budget.require(values=xml_bytes / _XML_BYTES_PER_CELL, bytes_to_read=xml_bytes)


def _awaits_calculation(archive: zipfile.ZipFile) -> bool:
    """Return whether the workbook asks to be calculated when it is opened.

    This reads the XML itself, because openpyxl takes the flag as set in every workbook that leaves it out.
    """
    settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
    return bool(re.search(rb"fullCalcOnLoad=.(1|true)", settings))


def _open_workbook(file: BinaryIO, with_results: bool) -> Any:
    workbook = openpyxl.load_workbook(file, read_only=True, data_only=with_results)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs state too few rows, and the rest would go unread
    return workbook


def _choose_sheet(sheets: list[Any], name: str) -> Any:
    """Return the sheet that the user named, or else the only one that holds a table."""
    if name:
        titles = [sheet.title for sheet in sheets]
        matches = matching_positions(str(name), titles)
        if len(matches) != 1:
            raise UsageError(f"sheet={name!r} does not match exactly one sheet; choose from: {listed(titles)}")
        return sheets[matches[0]]

    candidates = _sheets_with_data(sheets)
    if not candidates:
        raise UsageError("it is empty")
    if len(candidates) > 1:
        titles = [sheet.title for sheet in candidates]
        raise UsageError(f"the workbook has the sheets {listed(titles)}; choose one, as in sheet={titles[0]!r}")
    return candidates[0]


def _sheets_with_data(sheets: list[Any]) -> list[Any]:
    """Return the visible sheets that hold more than notes. If there are none, return those that hold notes."""
    tables, notes = [], []
    for sheet in sheets:
        if sheet.sheet_state != "visible":
            continue
        rows = [_filled_cells(row) for row in islice(sheet.rows, _ROWS_TO_JUDGE_A_SHEET_BY)]
        if not any(rows):
            continue
        if all(map(_is_note, rows)):
            notes.append(sheet)
        else:
            tables.append(sheet)
    return tables or notes


def _filled_cells(row: tuple[Any, ...]) -> list[str]:
    return [_as_text(cell) for cell in row if cell.value is not None]


def _is_note(cells: list[str]) -> bool:
    """Return whether a row has at most two cells, and neither a formula nor a value."""
    return len(cells) <= 2 and not any(cell.startswith("=") or is_value(cell) for cell in cells)


def _read_sheet(formulas: Any, values: Any, options: Options, budget: Budget) -> tuple[list[Row], list[Any]]:
    """Return the rows that are not empty, and the cells that hold the results of formulas."""
    rows = []
    formula_results = []
    width = 0
    skipped = set(options.skip_lines)
    merged_ranges = _merged.find_ranges(values)
    top_lines = {merged.min_row for merged in merged_ranges}
    top_rows = {}
    row_pairs = islice(zip(formulas.rows, values.rows, strict=True), options.last_line)
    for line, (formula_cells, value_cells) in enumerate(row_pairs, 1):
        texts = _row_as_text(value_cells)
        if line in top_lines:
            top_rows[line] = texts
        if line < options.first_line or line in skipped:
            continue
        for formula_cell, value_cell in zip(formula_cells, value_cells, strict=True):
            if formula_cell.data_type == _FORMULA:
                formula_results.append(value_cell)
        if not texts:
            continue
        rows.append(Row(line, texts))
        width = max(width, len(texts))
        if _BYTES_PER_EMPTY_CELL * line * width > budget.limit:
            raise UsageError(
                f"the sheet's cells reach to row {line:,} and column {width:,}, which is over the memory budget; clear "
                "those that lie outside the table, or raise memory_gib"
            )
    _merged.spread(merged_ranges, top_rows, rows)
    return rows, formula_results


def _row_as_text(cells: tuple[Any, ...]) -> list[str]:
    """Return a row up to its last filled cell."""
    texts = [_as_text(cell) for cell in cells]
    while texts and not texts[-1].strip():
        texts.pop()
    return texts


def _refuse_uncalculated(formula_results: list[Any], awaits_calculation: bool, options: Options) -> None:
    """Raise if a formula has no real result.

    A library that writes a formula stores no result, or else stores 0 and asks for the workbook to be calculated.
    """
    calculated_columns = {cell.column for cell in formula_results if cell.value != 0}
    for cell in formula_results:
        has_no_result = cell.value is None and cell.data_type == _NUMBER_OR_EMPTY  # empty text is a result
        has_placeholder = awaits_calculation and cell.column not in calculated_columns
        if has_no_result or has_placeholder:
            raise UsageError(
                f"cell {cell.coordinate} has a formula that was never calculated; recalculate the workbook in a "
                f"spreadsheet program and save it, or set {options.setting_with('skip_lines', cell.row)}"
            )


def _as_text(cell: Any) -> str:
    """Return a cell's value as text that the later steps read back exactly."""
    if cell.data_type == _ERROR:
        return "#N/A"
    value = cell.value
    if value is None:
        return ""
    if type(value) in (int, float):  # and not bool
        if _PERCENT_FORMAT.match(cell.number_format):
            return f"{LITERAL}{Decimal(repr(value)).scaleb(2):f}%"
        if abs(value) < 2**63 and value == int(value):
            return str(int(value))
        return f"{LITERAL}{float(value)!r}"
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(value)
