"""Prepare a user's series for the drawdown: one column of positive prices, oldest first."""

from pathlib import Path

import numpy as np

from opstudy.errors import UsageError
from opstudy.tables import _chronology, _read
from opstudy.tables._handover import Prepared, prepare_once
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table, holds_numbers
from opstudy.tables._wording import any_of, counted, listed

_BYTES_PER_PRICE = 56  # for the reference and the variants' temporaries


def prices(
    path: str, column: str, date_column: str, newest_first: bool | None, options: Options, budget: float
) -> Prepared | None:
    """Save one column of a user's prices, oldest first, for workers to load. Return None if `path` is empty.

    The result's `folder` holds prices.npy, in float64, with NaN for a gap. `findings` are sentences that are safe to
    share, and `private` are those that name the file, its columns and its dates. `budget` is in bytes.

    >>> mine = prices("prices.csv", "close", "", None, Options(), budget=2**30)
    >>> len(np.load(mine.folder / "prices.npy")) == mine.rows
    True
    """
    if not path:
        if column or date_column:
            raise UsageError("column and date_column name columns of your series, so they need series=FILE")
        return None
    if date_column and newest_first is not None:
        raise UsageError("date_column and newest_first each set the order of the rows; give one of them")

    def prepare(file: Path, folder: Path) -> Prepared:
        table = _read.read(file, options, Budget(budget))
        Budget(budget, _BYTES_PER_PRICE).require(values=len(table.frame))
        return _prepare(table, column, date_column, newest_first, folder)

    return prepare_once(path, (column, date_column, newest_first, options, budget), "series", prepare)


def _prepare(table: Table, column: str, date_column: str, newest_first: bool | None, folder: Path) -> Prepared:
    position = _find_prices(table, column, date_column)
    values = _positive_prices(table, position)
    order = _chronology.order_rows(table, date_column, newest_first, prices_position=position)
    values = values[order.rows]
    np.save(folder / "prices.npy", values)

    dropped_count = len(table.names) - 1
    if order.dates is None:
        about_dates = order.explanation
    else:
        about_dates = f"The dates are {order.dates.name!r}."
        dropped_count -= 1
    gap_count = int(np.isnan(values).sum())
    findings = [
        f"Your series has {counted(len(values), 'row')}, in one contiguous float32 array. {order.explanation}",
        f"{counted(dropped_count, 'other column')} dropped. {counted(gap_count, 'gap')}, and none filled: a gap stays "
        "a gap, and leaves the peak alone.",
    ]
    private = [f"The prices are {table.names[position]!r}. {about_dates}", _describe_drawdown(values, order)]
    return Prepared(folder, rows=len(values), findings=findings, private=private)


def _find_prices(table: Table, column: str, date_column: str) -> int:
    """Return the position of the column that the user named, or else of the only one that may hold prices."""
    if column:
        return table.locator.find_column("column", column)
    date_position = table.locator.find_column("date_column", date_column) if date_column else None
    candidates = []
    for position, name in enumerate(table.names):
        is_numeric = position in table.column_errors or holds_numbers(table.column(position))
        if is_numeric and position != date_position and not _chronology.names_a_date(name):
            candidates.append(position)
    if len(candidates) == 1:
        return candidates[0]
    choices = [table.names[position] for position in candidates] if candidates else table.names
    raise UsageError(f"set column to the one that holds the prices: {listed(choices)}")


def _positive_prices(table: Table, position: int) -> np.ndarray:
    """Return a column as floats, or raise unless each is a gap or a positive number that float32 can hold."""
    column = table.column(position)
    locator = table.locator
    if column.isna().all():
        raise UsageError(f"column {table.names[position]!r} is empty; set column to one that holds prices")
    if column.dtype.kind not in "iuf":
        row = int(column.notna().argmax())
        cell = locator.describe_cell(row, position, column.iloc[row])
        raise UsageError(f"{cell} is not a price; set column to one that holds numbers")

    values = column.to_numpy(float, na_value=np.nan)
    limits = np.finfo(np.float32)
    is_unusable = (values < limits.tiny) | (values > limits.max)
    if is_unusable.any():
        row = int(is_unusable.argmax())
        cell = locator.describe_cell(row, position, column.iloc[row])
        as_gap = locator.options.setting_with("missing", str(column.iloc[row]))
        remedy = any_of([f"{as_gap} if it marks a gap", *locator.ways_to_skip(row)])
        raise UsageError(f"{cell} is not a positive, finite price, and a drawdown needs prices, not returns; {remedy}")
    return values


def _describe_drawdown(values: np.ndarray, order: _chronology.RowOrder) -> str:
    drawdowns = values / np.fmax.accumulate(values) - 1
    trough = int(np.nanargmin(drawdowns))
    peak = trough - int(np.nanargmax(values[trough::-1]))  # the latest of the highest prices up to the trough
    return f"The largest drawdown is {drawdowns[trough]:.4%}, from {order.when(peak)} to {order.when(trough)}."
