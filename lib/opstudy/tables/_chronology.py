"""Put the rows of a user's series in order of time, by its dates if it has any."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables import _dates
from opstudy.tables._table import Table, holds_numbers, normalised
from opstudy.tables._wording import any_of, listed

_DATE_NAME = re.compile("(?:(?:trade|trading|unix|open)?(?:date|time|datetime|timestamp|day)|datum|fecha|year)$")
_KEEP_FILE_ORDER = "newest_first=true or false to keep the file's order"


@dataclass(frozen=True)
class DateColumn:
    position: int
    name: str
    values: pd.Series  # dates, or numbers that stand for them
    written: pd.Series  # as the file has them


@dataclass(frozen=True)
class RowOrder:
    rows: np.ndarray  # the table's rows, oldest first
    explanation: str  # sentences for the report
    dates: DateColumn | None = None

    def when(self, step: int) -> str:
        """Return the date of a step in the ordered series, or its row if there are no dates."""
        row = self.rows[step]
        if self.dates is None:
            return f"row {row}"
        # A time in UTC may fall on another day than the one in the file.
        has_zone = isinstance(self.dates.values.dtype, pd.DatetimeTZDtype)
        shown = self.dates.written if has_zone else self.dates.values
        return str(shown.iloc[row]).removesuffix(" 00:00:00")


def names_a_date(name: str) -> bool:
    return bool(_DATE_NAME.match(normalised(name)))


def order_rows(table: Table, date_column: str, newest_first: bool | None, prices_position: int) -> RowOrder:
    """Return the order that `newest_first` states, or else that of the dates, or else that of the file."""
    file_order = np.arange(len(table.frame))
    if newest_first:
        return RowOrder(file_order[::-1], "The rows are taken as newest first.")
    if newest_first is not None:
        return RowOrder(file_order, "The rows are taken as oldest first.")
    dates = _find_dates(table, date_column, prices_position)
    if dates is None:
        _refuse_unread_times(table, prices_position)
        advice = "No column holds dates to confirm that; if it is not so, set newest_first=true."
        return RowOrder(file_order, f"The rows are taken as oldest first. {advice}")

    _require_distinct_dates(table, dates)
    rows = dates.values.argsort().to_numpy()
    if np.array_equal(rows, file_order):
        return RowOrder(rows, "The rows are in order of date.", dates)
    if np.array_equal(rows, file_order[::-1]):
        return RowOrder(rows, "The rows were newest first, and are sorted by date.", dates)
    if holds_numbers(dates.values) and not date_column:  # numbers such as 31012024 do not sort by date
        remedy = any_of([f"date_column={dates.name!r} to sort by them", _KEEP_FILE_ORDER])
        raise UsageError(f"the numbers in {dates.name!r} neither rise nor fall; {remedy}")
    return RowOrder(rows, "The rows were out of order, and are sorted by date.", dates)


def _find_dates(table: Table, date_column: str, prices_position: int) -> DateColumn | None:
    """Return the column that orders the rows, or None. Raise if several could.

    If no column holds dates, one that the user chose or that is named like a date is taken as it is. It may hold
    numbers, such as a spreadsheet's serial days.
    """
    if date_column:
        positions = [table.locator.find_column("date_column", date_column)]
        fallbacks = positions
    else:
        positions = [position for position in range(len(table.names)) if position != prices_position]
        fallbacks = [position for position in positions if names_a_date(table.names[position])]

    candidates = {}
    for position in positions:
        dates = _dates.convert(table, position)
        if dates is not None:
            candidates[position] = dates
    if not candidates:
        candidates = {position: table.column(position) for position in fallbacks}
    if not candidates:
        return None
    if len(candidates) > 1:
        names = [table.names[position] for position in candidates]
        raise UsageError(f"set date_column to the one that orders the rows: {listed(names)}")
    position, values = candidates.popitem()
    return DateColumn(position, table.names[position], values, written=table.frame.iloc[:, position])


def _refuse_unread_times(table: Table, prices_position: int) -> None:
    """Raise if a column that was not read as dates may show that the rows are not oldest first.

    Times have no end of names and spellings, so every column counts unless its values rule it out.
    """
    others = [column for position, (_, column) in enumerate(table.frame.items()) if position != prices_position]
    doubtful = [column for column in others + table.row_labels if _may_contradict_file_order(column.dropna())]
    if not doubtful:
        return
    names = [str(column.name) for column in doubtful]
    raise UsageError(
        f"the order of the rows is unknown, since no column holds dates that opstudy knows, and {listed(names)} may "
        "hold times in another form; set newest_first=true if the first row is the newest, or newest_first=false if it "
        "is the oldest, or date_column if a column of numbers gives the order"
    )


def _may_contradict_file_order(values: pd.Series) -> bool:
    """Return whether a column's values may be times that do not rise from row to row."""
    if not holds_numbers(values):
        return values.astype(str).nunique() > 1
    if values.dtype.kind == "b" or values.is_monotonic_increasing:
        return False
    # Whole numbers such as 31012024 are times even if they jump about. Fractions that do so are measurements.
    return values.is_monotonic_decreasing or values.round().equals(values)


def _require_distinct_dates(table: Table, dates: DateColumn) -> None:
    """Raise unless every row has a date, and no two have the same."""
    if dates.values.dtype.kind not in "iufMm":
        raise _bad_date_error(table, dates, 0, "is not a date that opstudy knows")
    is_gap = dates.values.isna().to_numpy()
    if is_gap.any():
        raise _bad_date_error(table, dates, int(is_gap.argmax()), "is a gap where a date belongs")
    is_repeat = dates.values.duplicated().to_numpy()
    if is_repeat.any():
        problem = "repeats an earlier date, as if the file held several series"
        raise _bad_date_error(table, dates, int(is_repeat.argmax()), problem)


def _bad_date_error(table: Table, dates: DateColumn, row: int, problem: str) -> UsageError:
    cell = table.locator.describe_cell(row, dates.position, dates.written.iloc[row])
    remedy = any_of([*table.locator.ways_to_skip(row), _KEEP_FILE_ORDER])
    return UsageError(f"{cell} {problem}; {remedy}")
