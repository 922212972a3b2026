"""Convert a column of text to dates, with one order of day and month for the whole column."""

import contextlib
import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables._cells import mostly_match, with_gaps_as_null
from opstudy.tables._options import Options
from opstudy.tables._table import Table

_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_NUMBERS = {name: str(number) for number, name in enumerate(_MONTH_NAMES, 1)}
_MONTH = f"(?:{'|'.join(_MONTH_NAMES)})[a-z]*"
_WEEKDAY = "(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_SEPARATOR = "(?:st|nd|rd|th)?(?:[-/]|[.,] ?| )"
# A date has three parts, whose order is not yet known, and perhaps a time.
PATTERN = (
    f"(?i)^(?:{_WEEKDAY},? )?"
    f"(?P<first>[0-9]{{4}}|[0-9]{{1,2}}|{_MONTH}){_SEPARATOR}"
    f"(?P<second>[0-9]{{1,2}}|{_MONTH}){_SEPARATOR}"
    "(?P<third>[0-9]{4}|[0-9]{1,2})"
    "(?:(?:T|,? +)(?P<time>[0-9]{1,2}:[0-9]{2}.*))?$"
)
_ISO = "^[0-9]{4}-[0-9]{2}-[0-9]{2}"
_UTC_OFFSET = "(?P<clock>:[0-9.]+(?: ?[AaPp][Mm])?) ?(?:UTC|GMT)?(?P<hours>[-+][01]?[0-9]):?(?P<minutes>[0-5][0-9])?$"
_RESPELLINGS = {
    f"(?i)^({_MONTH}[- ][0-9]{{4}})$": r"1 \1",  # Jan 2024
    "^([0-9]{4}-(?:0[1-9]|1[0-2]))$": r"\1-01",  # 2024-01
    " (?:UTC|GMT)$": "Z",
    _UTC_OFFSET: r"\1",  # `_with_offsets` puts it back
}

# The earliest year that two digits mean to strptime, and to spreadsheets.
_STRPTIME_FIRST_YEAR = 1969
_SPREADSHEET_FIRST_YEAR = 1930


def convert(table: Table, position: int) -> pd.Series | None:
    """Return a column as dates, or None if it holds something else."""
    column = table.frame.iloc[:, position]
    if column.dtype.kind == "M":
        return column
    if pd.api.types.infer_dtype(column) != "string" or position in table.locator.text_columns():
        return None
    written = pa.table({"cells": pa.array(column, pa.large_string())})["cells"]
    written = with_gaps_as_null(written, table.locator.options)
    if written.null_count == len(written):
        return None
    with contextlib.suppress(pa.ArrowInvalid):  # plain ISO dates need none of the slower steps below
        return written.cast(pa.timestamp("us")).to_pandas()

    cells = written
    for pattern, replacement in _RESPELLINGS.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    if not mostly_match(cells, pc.match_substring_regex(cells, PATTERN)):
        return None
    dates = _parse_column(cells.to_pandas(), table, position)
    if dates is None:
        return None
    return _with_offsets(dates, written.to_pandas())


def _parse_column(cells: pd.Series, table: Table, position: int) -> pd.Series | None:
    """Return the dates in the one order of day, month and year, and the one century, that fit every cell.

    A reading is the whole column parsed in one order. It raises if no reading fits, or if two fit and differ.
    """
    options = table.locator.options
    if cells.dropna().str.match(_ISO).all():
        parts = None
        readings = {"ymd": _timestamps(cells, "ISO8601")}
    else:
        parts = cells.str.extract(PATTERN).fillna("")
        readings = _plausible_readings(parts, options)

    is_filled = cells.notna()
    failures = {order: is_filled & dates.isna() for order, dates in readings.items()}
    best_order = min(failures, key=lambda order: failures[order].sum())
    if failures[best_order][is_filled].all() and not _is_meant_as_dates(cells, options):
        return None
    if failures[best_order].any():
        row = int(failures[best_order].argmax())
        expected = f"a date that fits the column with date_order={best_order!r}"
        raise table.locator.stray_cell_error(row, position, table.frame.iloc[row, position], expected)

    dates = readings[best_order]
    possible_orders = [order for order in readings if not failures[order].any()]
    remedy = "set " + " or ".join(f"date_order={order!r}" for order in possible_orders)
    for order in possible_orders:
        _require_same_dates(dates, readings[order], table, position, remedy)
    if parts is None or options.first_year:
        return dates
    return _choose_century(dates, _read_in_order(parts, best_order, _SPREADSHEET_FIRST_YEAR), table, position)


def _is_meant_as_dates(cells: pd.Series, options: Options) -> bool:
    """Return whether a column of invalid dates is a mistake. Without a year or a time, 1.2.30 may be a version."""
    return bool(options.date_order or cells.str.contains("[0-9]{4}|:").any())


def _choose_century(later: pd.Series, earlier: pd.Series, table: Table, position: int) -> pd.Series:
    """Return the steadier of two readings of two-digit years, or raise if they differ and neither is steadier."""
    if _is_steadier(earlier, later):
        return earlier
    if not _is_steadier(later, earlier):
        remedy = (
            "set first_year to the earliest year that the file may hold, as in "
            f"first_year={_STRPTIME_FIRST_YEAR} or first_year={_SPREADSHEET_FIRST_YEAR}"
        )
        _require_same_dates(later, earlier, table, position, remedy)
    return later


def _require_same_dates(dates: pd.Series, other_dates: pd.Series, table: Table, position: int, remedy: str) -> None:
    """Raise at the first cell on which two readings of a column differ."""
    differs = dates.notna() & (other_dates != dates)
    if differs.any():
        row = int(differs.argmax())
        cell = table.locator.describe_cell(row, position, table.frame.iloc[row, position])
        raise UsageError(f"{cell} may be {dates[row]:%d %B %Y} or {other_dates[row]:%d %B %Y}; {remedy}")


def _plausible_readings(parts: pd.DataFrame, options: Options) -> dict[str, pd.Series]:
    """Return the column's dates for each order that it may have."""
    first_year = options.first_year or _STRPTIME_FIRST_YEAR
    if options.date_order:
        return {options.date_order: _read_in_order(parts, options.date_order, first_year)}

    readings = {order: _read_in_order(parts, order, first_year) for order in ("dmy", "mdy", "ymd")}
    day_first = readings["dmy"]
    if parts["second"].str.isalpha().any() and day_first.notna().any():
        # 23-Nov-01 has its day first, unless the rows run more steadily with the year first. A column of the last days
        # of months has its day first even then.
        are_month_ends = day_first.dropna().dt.is_month_end.all()
        if are_month_ends or not _is_steadier(readings["ymd"], day_first):
            del readings["ymd"]
    return readings


def _is_steadier(dates: pd.Series, other_dates: pd.Series) -> bool:
    """Return whether one reading moves clearly less from row to row than another. A wrong reading jumps about."""
    return bool(_days_moved(dates) < 0.8 * _days_moved(other_dates))


def _days_moved(dates: pd.Series) -> float:
    return dates.dropna().diff().abs().dt.days.sum()


def _read_in_order(parts: pd.DataFrame, order: str, first_year: int) -> pd.Series:
    """Return the dates, with NaT for each cell that is no date in this order.

    A year of four digits, or a month's name, may fix a cell's order. Only the other cells take `order`.
    """
    first, second, third = parts["first"], parts["second"], parts["third"]
    is_day_first = second.str.isalpha()
    if order == "ymd":
        is_day_first &= third.str.len() == 4
    orders = pd.Series(order, parts.index)
    orders = orders.mask(is_day_first, "dmy")
    orders = orders.mask(first.str.isalpha(), "mdy")
    orders = orders.mask(first.str.fullmatch("[0-9]{4}"), "ymd")

    year = first.where(orders == "ymd", third)
    month = first.where(orders == "mdy", second)
    day = first.where(orders == "dmy", second.where(orders == "mdy", third))
    full_years = {f"{number % 100:02}": str(number) for number in range(first_year, first_year + 100)}
    year = year.map(full_years).fillna(year)
    month = month.str[:3].str.lower().map(_MONTH_NUMBERS).fillna(month)

    midnights = _timestamps(year + "/" + month + "/" + day, "%Y/%m/%d")
    times_of_day = _timestamps("2000-01-01 " + parts["time"], "mixed") - pd.Timestamp("2000-01-01")
    return midnights + times_of_day


def _with_offsets(local_times: pd.Series, cells: pd.Series) -> pd.Series:
    """Return the times with the UTC offset that their cells give, or in UTC if they give several.

    Whole days get no offset, so that they stay the days that were written.
    """
    if local_times.dt.normalize().equals(local_times):
        return local_times
    parts = cells.str.extract(_UTC_OFFSET)[local_times.notna()].fillna("").replace("", "0")
    hours = parts["hours"].astype(int)
    minutes = parts["minutes"].astype(int)
    minutes = minutes.mask(parts["hours"].str.startswith("-"), -minutes)
    offsets = pd.to_timedelta(60 * hours + minutes, unit="min")
    if offsets.nunique() > 1:
        return (local_times - offsets).dt.tz_localize("UTC")
    offset = offsets.iloc[0]
    if not offset:
        return local_times
    return local_times.dt.tz_localize(datetime.timezone(offset))


def _timestamps(texts: pd.Series, date_format: str) -> pd.Series:
    return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True).dt.tz_localize(None)
