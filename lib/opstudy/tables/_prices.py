"""A user's series for the drawdown: one column of positive prices, oldest first."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables import _dates, _handover, _read
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table, counted, holds_numbers, loosely, some

_BYTES_PER_PRICE = 56  # the reference and the variants' temporaries
_NAMES_A_DATE = re.compile("(?:(?:trade|trading|unix|open)?(?:date|time|datetime|timestamp|day)|datum|fecha|year)$")


def prices(
    path: str, column: str, date_column: str, newest_first: bool | None, options: Options, budget: float
) -> _handover.Prepared | None:
    """One column of a user's prices, oldest first, for workers to load. It is None if `path` is empty.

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

    def prepare(file: Path, folder: Path) -> dict[str, Any]:
        table = _read.read(file, options, Budget(budget))
        Budget(budget, _BYTES_PER_PRICE).require(len(table.frame), 0)
        return _prepare(table, column, date_column, newest_first, folder)

    return _handover.once(path, (column, date_column, newest_first, options, budget), "series", prepare)


def _prepare(table: Table, column: str, date_column: str, newest_first: bool | None, folder: Path) -> dict[str, Any]:
    names, count = table.places.names, len(table.frame)
    at = table.places.find("column", column) if column else _only_numbers(table, date_column)
    values = _positive(table, at)
    dated = None if newest_first is not None else _find_dates(table, date_column, at)
    if dated:
        rows, labels = _by_date(table, *dated), dated[1]
        steps = set(np.unique(np.diff(rows)).tolist())
        if holds_numbers(labels) and not date_column and not (steps <= {1} or steps == {-1}):  # such as 31012024
            raise UsageError(
                f"the numbers in {names[dated[0]]!r} neither rise nor fall; set date_column={names[dated[0]]!r} to "
                "sort by them, or newest_first=true or false to take the rows as they stand"
            )
        found = "newest first" if steps == {-1} else "out of order"
        order = "The rows are in order of date." if steps <= {1} else f"The rows were {found}, and are sorted by date."
    else:
        rows = np.arange(count)[:: -1 if newest_first else 1]
        order = f"The rows are taken as {'newest' if newest_first else 'oldest'} first."
        if newest_first is None:
            order += " No column holds dates to confirm that; if it is not so, set newest_first=true."
    np.save(folder / "prices.npy", values := values[rows])

    def when(position: int) -> str:
        if not dated:
            return f"row {rows[position]}"
        # A time in UTC may fall on another day than the one in the file.
        shown = table.frame.iloc[:, dated[0]] if isinstance(labels.dtype, pd.DatetimeTZDtype) else labels
        return str(shown.iloc[rows[position]]).removesuffix(" 00:00:00")

    falls = values / np.fmax.accumulate(values) - 1
    trough = int(np.nanargmin(falls))
    peak = trough - int(np.nanargmax(values[trough::-1]))
    others, gaps = len(names) - 1 - bool(dated), int(np.isnan(values).sum())
    findings = [
        f"Your series has {counted(count, 'row')}, in one contiguous float32 array. {order}",
        f"{counted(others, 'other column')} dropped. {counted(gaps, 'gap')}, and none filled: a gap stays a gap, and "
        "leaves the peak alone.",
    ]
    private = [
        f"The prices are {names[at]!r}. " + (f"The dates are {names[dated[0]]!r}." if dated else order),
        f"The largest drawdown is {falls[trough]:.4%}, from {when(peak)} to {when(trough)}.",
    ]
    return {"rows": count, "findings": findings, "private": private}


def _only_numbers(table: Table, date_column: str) -> int:
    names = table.places.names
    dates = table.places.find("date_column", date_column) if date_column else None
    found = [
        at
        for at, name in enumerate(names)
        if (at in table.faults or holds_numbers(table.column(at))) and at != dates and not _names_a_date(name)
    ]
    if len(found) != 1:
        raise UsageError(f"set column to the one that holds the prices: {some([names[at] for at in found] or names)}")
    return found[0]


def _positive(table: Table, at: int) -> np.ndarray:
    column = table.column(at)
    if column.isna().all():
        raise UsageError(f"column {table.places.names[at]!r} is empty")
    if column.dtype.kind not in "iuf":
        row = int(column.notna().argmax())
        raise UsageError(f"{table.places.cell(row, at, column.iloc[row])} is not a price; set column to one of numbers")
    values, limits = column.to_numpy(float, na_value=np.nan), np.finfo(np.float32)
    if (unusable := (values < limits.tiny) | (values > limits.max)).any():
        row = int(unusable.argmax())
        as_gap = table.places.options.adding("missing", str(column.iloc[row]))
        remedies = [f"{as_gap} if it marks a gap", *table.places.how_to_skip(row)]
        raise UsageError(
            f"{table.places.cell(row, at, column.iloc[row])} is not a positive, finite price, and a drawdown needs "
            f"prices, not returns; set {', or '.join(remedies)}"
        )
    return values


def _names_a_date(name: str) -> bool:
    return bool(_NAMES_A_DATE.match(loosely(name)))


def _find_dates(table: Table, date_column: str, prices: int) -> tuple[int, pd.Series] | None:
    """A column of numbers counts, such as a spreadsheet's serial days, if it is asked for or named like a date."""
    names = table.places.names
    named = [table.places.find("date_column", date_column)] if date_column else []
    found = {at: _dates.convert(table, at) for at in named or range(len(names)) if at != prices}
    dates = {at: column for at, column in found.items() if column is not None}
    if not dates:
        dates = {at: table.column(at) for at in named or found if named or _names_a_date(names[at])}
    if len(dates) > 1:
        raise UsageError(f"set date_column to the one that orders the rows: {some([names[at] for at in dates])}")
    return next(iter(dates.items()), None)


def _by_date(table: Table, at: int, dates: pd.Series) -> np.ndarray:
    written = table.frame.iloc[:, at]
    problems = {
        "is not a date that opstudy knows": np.full(len(dates), dates.dtype.kind not in "iufMm"),
        "is a gap where a date belongs": dates.isna().to_numpy(),
        "repeats an earlier date, as if the file held several series": dates.duplicated().to_numpy(),
    }
    for problem, rows in problems.items():
        if rows.any():
            row = int(rows.argmax())
            remedies = [*table.places.how_to_skip(row), "newest_first=true or false to take the rows as they stand"]
            raise UsageError(f"{table.places.cell(row, at, written.iloc[row])} {problem}; set {', or '.join(remedies)}")
    return dates.argsort().to_numpy()
