"""Convert each column of cells to numbers, booleans or text."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._cells import GAPS_AMONG_TEXT, LITERAL, Cells, first_true, with_gaps_as_null
from opstudy.tables._options import Options
from opstudy.tables._table import Locator


def convert(
    columns: list[Cells], locator: Locator, usual_decimal: str
) -> tuple[list[pd.Series], dict[int, UsageError]]:
    """Return the converted columns, and an error for each one that a stray cell kept from becoming numbers.

    It empties `columns` as it goes, to save memory.
    """
    options = locator.options
    text_columns = locator.text_columns()
    numeric = _numeric_columns(columns, options, text_columns)
    decimal = options.decimal or _numbers.find_decimal_mark(numeric, locator, usual_decimal)

    converted = []
    errors = {}
    for position in range(len(columns)):
        written = columns.pop(0)
        numbers = None
        if position in numeric:
            column = numeric.pop(position)
            error = _unlike_cell_error(column, decimal, written, position, locator)
            if error is None:
                numbers = _numbers.parse(column.cells, decimal)
            else:
                errors[position] = error

        if numbers is not None:
            converted.append(numbers)
        elif position in text_columns:
            converted.append(_as_written(written, options))
        else:
            converted.append(_as_booleans_or_text(written, options))
    return converted, errors


def _numeric_columns(
    columns: list[Cells], options: Options, text_columns: set[int]
) -> dict[int, _numbers.NumericColumn]:
    """Return the columns that are mostly numbers, by position."""
    numeric = {}
    for position, written in enumerate(columns):
        if position in text_columns:
            continue
        column = _numbers.recognise(written, options)
        if column is not None:
            numeric[position] = column
    return numeric


def _unlike_cell_error(
    column: _numbers.NumericColumn, decimal: str, written: Cells, position: int, locator: Locator
) -> UsageError | None:
    """Return the error for a cell that is no number, or that is on another scale than the rest. Else return None."""
    stray_row = first_true(pc.invert(column.fits[decimal]))
    if stray_row is not None:
        return locator.stray_cell_error(stray_row, position, written[stray_row].as_py(), "a number like the others")

    is_percentage = pc.ends_with(column.cells, "%")
    percentage_row = first_true(is_percentage)
    if percentage_row is None:
        return None
    is_nonzero = pc.match_substring_regex(column.cells, "[1-9]")  # zero is the same on both scales
    plain_row = first_true(pc.and_not(is_nonzero, is_percentage))
    if plain_row is None:
        return None
    plain = locator.describe_cell(plain_row, position, written[plain_row].as_py())
    percentage = locator.describe_cell(percentage_row, position, written[percentage_row].as_py())
    as_text = locator.options.setting_with("text_columns", locator.names[position])
    return UsageError(
        f"{plain} has no percent sign, but {percentage} has one; write all of the column's numbers in one way, or set "
        f"{as_text} to keep them as text"
    )


def _as_written(cells: Cells, options: Options) -> pd.Series:
    """Return the cells as text in which a mark such as N/A is no gap, unless the user said so."""
    return with_gaps_as_null(pc.utf8_ltrim(cells, LITERAL), options, marks=[""]).to_pandas()


def _as_booleans_or_text(cells: Cells, options: Options) -> pd.Series:
    cells = pc.utf8_ltrim(cells, LITERAL)
    lower_case = pc.ascii_lower(with_gaps_as_null(cells, options))
    is_boolean = pc.is_in(lower_case.drop_null(), pa.array(["true", "false"]))
    if not pc.all(is_boolean).as_py():
        return with_gaps_as_null(cells, options, GAPS_AMONG_TEXT).to_pandas()
    dtype = "boolean" if lower_case.null_count else "bool"
    return pc.equal(lower_case, "true").to_pandas().astype(dtype)
