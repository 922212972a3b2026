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
            stray_row = first_true(pc.invert(column.fits[decimal]))
            if stray_row is None:
                numbers = _numbers.parse(column.cells, decimal)
            else:
                value = written[stray_row].as_py()
                errors[position] = locator.stray_cell_error(stray_row, position, value, "a number like the others")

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
