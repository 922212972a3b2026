"""A column of text to dates, with one order of day and month for the whole column."""

import contextlib
import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._options import Options
from opstudy.tables._table import Table

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTH = f"(?:{_MONTHS.replace(' ', '|')})[a-z]*"
_BETWEEN = "(?:st|nd|rd|th)?(?:[-/]|[.,] ?| )"
PATTERN = (
    f"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<first>[0-9]{{4}}|[0-9]{{1,2}}|{_MONTH}){_BETWEEN}"
    f"(?P<second>[0-9]{{1,2}}|{_MONTH}){_BETWEEN}(?P<third>[0-9]{{4}}|[0-9]{{1,2}})"
    "(?:(?:T|,? +)(?P<time>[0-9]{1,2}:[0-9]{2}.*))?$"
)
_ISO = "^[0-9]{4}-[0-9]{2}-[0-9]{2}"
# Years of two digits start at 1969 for strptime, and at 1930 for spreadsheets.
_FIRST_YEAR, _EARLIER_FIRST_YEAR = 1969, 1930
_OFFSET = "(?P<clock>:[0-9.]+(?: ?[AaPp][Mm])?) ?(?:UTC|GMT)?(?P<hours>[-+][01]?[0-9]):?(?P<minutes>[0-5][0-9])?$"
_RESPELLINGS = {
    f"(?i)^({_MONTH}[- ][0-9]{{4}})$": r"1 \1",
    "^([0-9]{4}-(?:0[1-9]|1[0-2]))$": r"\1-01",
    " (?:UTC|GMT)$": "Z",
    _OFFSET: r"\1",
}


def convert(table: Table, position: int) -> pd.Series | None:
    """The column as dates, or None if it holds something else."""
    column, places = table.frame.iloc[:, position], table.places
    if column.dtype.kind == "M":
        return column
    if pd.api.types.infer_dtype(column) != "string" or position in places.text_columns():
        return None
    written = pa.table({"cells": pa.array(column, pa.large_string())})["cells"]
    written = _numbers.without_gaps(written, places.options)
    if written.null_count == len(written):
        return None
    with contextlib.suppress(pa.ArrowInvalid):  # plain ISO dates need none of the slower steps below
        return written.cast(pa.timestamp("us")).to_pandas()
    cells = written
    for pattern, replacement in _RESPELLINGS.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    if not _numbers.is_mostly(cells, pc.match_substring_regex(cells, PATTERN)):
        return None
    dates = _in_one_order(cells.to_pandas(), table, position)
    return None if dates is None else _with_offsets(dates, written.to_pandas())


def _in_one_order(cells: pd.Series, table: Table, position: int) -> pd.Series | None:
    """The dates in the one order of day, month and year, and the one century, that fit every cell."""
    column, places, options = table.frame.iloc[:, position], table.places, table.places.options
    parts = None if cells.dropna().str.match(_ISO).all() else cells.str.extract(PATTERN).fillna("")
    readings = {"ymd": _timestamps(cells, "ISO8601")} if parts is None else _readings(parts, options)
    given = cells.notna()
    failures = {order: given & dates.isna() for order, dates in readings.items()}
    best = min(failures, key=lambda order: failures[order].sum())
    if failures[best][given].all() and not (options.date_order or cells.str.contains("[0-9]{4}|:").any()):
        return None  # such as version numbers
    if failures[best].any():
        row = int(failures[best].argmax())
        raise places.stray(row, position, column.iloc[row], f"a date that fits the column with date_order={best!r}")

    def refuse_if_different(rival: pd.Series, remedy: str) -> None:
        if (differs := given & (rival != dates)).any():
            row = int(differs.argmax())
            cell = places.cell(row, position, column.iloc[row])
            raise UsageError(f"{cell} may be {dates[row]:%d %B %Y} or {rival[row]:%d %B %Y}; {remedy}")

    dates, possible = readings[best], [order for order in readings if not failures[order].any()]
    for order in possible:
        refuse_if_different(readings[order], "set " + " or ".join(f"date_order={each!r}" for each in possible))
    if parts is not None and not options.first_year:
        earlier = _read(parts, best, _EARLIER_FIRST_YEAR)
        if _is_steadier(earlier, dates):
            return earlier
        if not _is_steadier(dates, earlier):
            example = f"first_year={_FIRST_YEAR} or first_year={_EARLIER_FIRST_YEAR}"
            refuse_if_different(earlier, f"give the century by the earliest year that the file may hold: {example}")
    return dates


def _readings(parts: pd.DataFrame, options: Options) -> dict[str, pd.Series]:
    orders = [options.date_order] if options.date_order else ["dmy", "mdy", "ymd"]
    readings = {order: _read(parts, order, options.first_year or _FIRST_YEAR) for order in orders}
    if options.date_order or not parts.second.str.isalpha().any() or readings["dmy"].isna().all():
        return readings
    # 23-Nov-01 has its day first, unless the rows speak against that. The ends of months never do.
    if readings["dmy"].dropna().dt.is_month_end.all() or not _is_steadier(readings["ymd"], readings["dmy"]):
        del readings["ymd"]
    return readings


def _is_steadier(dates: pd.Series, others: pd.Series) -> bool:
    """Whether one reading of a column moves clearly less from row to row than another. A wrong reading jumps about."""
    days, other_days = (each.dropna().diff().abs().dt.days.sum() for each in (dates, others))
    return bool(days < 0.8 * other_days)


def _read(parts: pd.DataFrame, order: str, first_year: int) -> pd.Series:
    """A year of four digits, or a month's name, may fix a cell's order. The other cells take `order`."""
    first, second, third, time = (parts[name] for name in parts)
    is_day_first = second.str.isalpha() & ((order != "ymd") | (third.str.len() == 4))
    orders = pd.Series(order, parts.index).mask(is_day_first, "dmy").mask(first.str.isalpha(), "mdy")
    orders = orders.mask(first.str.fullmatch("[0-9]{4}"), "ymd")
    year = first.where(orders == "ymd", third)
    month = first.where(orders == "mdy", second)
    day = first.where(orders == "dmy", second.where(orders == "mdy", third))
    years = {f"{each % 100:02}": str(each) for each in range(first_year, first_year + 100)}
    months = {name: str(number) for number, name in enumerate(_MONTHS.split(), 1)}
    year, month = year.map(years).fillna(year), month.str[:3].str.lower().map(months).fillna(month)
    days = _timestamps(year + "/" + month + "/" + day, "%Y/%m/%d")
    return days + (_timestamps("2000-01-01 " + time, "mixed") - pd.Timestamp("2000-01-01"))


def _with_offsets(as_written: pd.Series, cells: pd.Series) -> pd.Series:
    """Whole days stay the days that were written. Times keep their offset, or go to UTC if they have several."""
    if as_written.dt.normalize().equals(as_written):
        return as_written
    parts = cells.str.extract(_OFFSET)[as_written.notna()].fillna("").replace("", "0")
    sign = 1 - 2 * parts.hours.str.startswith("-")
    offsets = pd.to_timedelta(60 * parts.hours.astype(int) + sign * parts.minutes.astype(int), unit="min")
    if offsets.nunique() > 1:
        return (as_written - offsets).dt.tz_localize("UTC")
    return as_written.dt.tz_localize(datetime.timezone(offsets.iloc[0])) if offsets.iloc[0] else as_written


def _timestamps(texts: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.tz_localize(None)
