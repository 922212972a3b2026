"""A column of text to dates, with one order of day and month for the whole column."""

import contextlib
import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._table import Cells, Table

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTH = f"(?:{_MONTHS.replace(' ', '|')})[a-z]*"
_BETWEEN = "(?:st|nd|rd|th)?(?:[-/]|[.,] ?| )"
PATTERN = (
    f"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<first>[0-9]{{4}}|[0-9]{{1,2}}|{_MONTH}){_BETWEEN}"
    f"(?P<second>[0-9]{{1,2}}|{_MONTH}){_BETWEEN}(?P<third>[0-9]{{4}}|[0-9]{{1,2}})"
    "(?:(?:T|,? +)(?P<time>[0-9]{1,2}:[0-9]{2}.*))?$"
)
_ISO = "^[0-9]{4}-[0-9]{2}-[0-9]{2}"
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
    if not _numbers.may_hold(written, places.options, lambda sample: _is_date(_respelled(sample))):
        return None
    written = _numbers.without_gaps(written, places.options)
    if written.null_count == len(written):
        return None
    with contextlib.suppress(pa.ArrowInvalid):  # plain ISO dates need none of the slower steps below
        return _numbers.cast(written, pa.timestamp("us")).to_pandas()
    cells = _respelled(written)
    if not _numbers.is_mostly(cells, _is_date(cells)):
        return None
    dates = _in_one_order(cells, table, position)
    return None if dates is None else _with_offsets(dates, written)


def _respelled(cells: Cells) -> Cells:
    for pattern, replacement in _RESPELLINGS.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _is_date(cells: Cells) -> Cells:
    return pc.match_substring_regex(cells, PATTERN)


def _in_one_order(cells: Cells, table: Table, position: int) -> pd.Series | None:
    """The dates in the one order of day, month and year that fits every cell."""
    column, places = table.frame.iloc[:, position], table.places
    date_order = places.options.date_order
    if pc.all(pc.match_substring_regex(cells, _ISO)).as_py():
        readings = {"ymd": _timestamps(cells.to_pandas(), "ISO8601")}
    else:
        parts = _extract(cells, PATTERN)
        readings = {order: _read(parts, order) for order in ([date_order] if date_order else ["dmy", "mdy", "ymd"])}
    given = cells.is_valid().to_numpy()
    failures = {order: given & dates.isna().to_numpy() for order, dates in readings.items()}
    best = min(failures, key=lambda order: failures[order].sum())
    meant_as_dates = date_order or pc.any(pc.match_substring_regex(cells, "[0-9]{4}|:")).as_py()
    if failures[best].all(where=given) and not meant_as_dates:  # such as version numbers
        return None
    if failures[best].any():
        row = int(failures[best].argmax())
        raise places.stray(row, position, column.iloc[row], "a date that fits the column")
    possible = [order for order in readings if not failures[order].any()]
    for order in possible:
        if (differs := given & (readings[order] != readings[best]).to_numpy()).any():
            row = int(differs.argmax())
            raise UsageError(
                f"{places.cell(row, position, column.iloc[row])} may be {readings[best][row]:%d %B %Y} or "
                f"{readings[order][row]:%d %B %Y}; set {' or '.join(f'date_order={each!r}' for each in possible)}"
            )
    return readings[best]


def _read(parts: pd.DataFrame, order: str) -> pd.Series:
    """A year in front, or a month's name, fixes a cell's order. The other cells take `order`."""
    first, second, third, time = (parts[name].fillna("") for name in parts)
    orders = pd.Series(order, parts.index).mask(second.str.isalpha(), "dmy").mask(first.str.isalpha(), "mdy")
    orders = orders.mask(first.str.fullmatch("[0-9]{4}"), "ymd")
    year = first.where(orders == "ymd", third)
    month = first.where(orders == "mdy", second)
    day = first.where(orders == "dmy", second.where(orders == "mdy", third))
    numbers = {name: str(number) for number, name in enumerate(_MONTHS.split(), 1)}
    texts = year + "/" + month.str[:3].str.lower().map(numbers).fillna(month) + "/" + day
    days = _timestamps(texts, "%Y/%m/%d").where(year.str.len() == 4, _timestamps(texts, "%y/%m/%d"))
    return days + (_timestamps("2000-01-01 " + time, "mixed") - pd.Timestamp("2000-01-01"))


def _with_offsets(as_written: pd.Series, cells: Cells) -> pd.Series:
    """Whole days stay the days that were written. Times keep their offset, or go to UTC if they have several."""
    if as_written.dt.normalize().equals(as_written):
        return as_written
    parts = _extract(cells, _OFFSET)[as_written.notna()].fillna("").replace("", "0")
    sign = 1 - 2 * parts.hours.str.startswith("-")
    offsets = pd.to_timedelta(60 * parts.hours.astype(int) + sign * parts.minutes.astype(int), unit="min")
    if offsets.nunique() > 1:
        return (as_written - offsets).dt.tz_localize("UTC")
    return as_written.dt.tz_localize(datetime.timezone(offsets.iloc[0])) if offsets.iloc[0] else as_written


def _extract(cells: Cells, pattern: str) -> pd.DataFrame:
    parts = pc.extract_regex(cells, pattern)
    return pd.DataFrame({field.name: pc.struct_field(parts, field.name).to_pandas() for field in parts.type})


def _timestamps(texts: pd.Series, form: str) -> pd.Series:
    return pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.tz_localize(None)
