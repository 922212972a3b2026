"""A DataFrame as a reader should see it: three significant digits, units, and each interval beside its figure."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import pandas as pd

from opstudy.errors import UsageError
from opstudy.show import markup, wording
from opstudy.system.privacy import hidden

Format = Callable[[float], str]

_MOST_ROWS = 200
_HEADINGS = {"label": "case", "seconds": "time", "speedup": "speed-up", "peak_bytes": "peak memory"}


def table(frame: pd.DataFrame, caption: str, formats: Mapping[str, str | Format]) -> markup.Shown:
    """See `Study.table`."""
    shown = _flattened(frame.head(_MOST_ROWS))
    interval_ends = {f"{column}_{end}" for column in shown if _has_interval(shown, column) for end in ("low", "high")}
    texts_by_heading: dict[str, list[str]] = {}
    for column in shown:
        if column not in interval_ends:
            heading = _unused_heading(column, texts_by_heading)
            texts_by_heading[heading] = _column_texts(shown, column, _format(column, formats))
    if len(frame) > _MOST_ROWS:
        caption = f"{caption} The first {_MOST_ROWS} of {len(frame):,} rows are shown.".strip()
    rows = [dict(zip(texts_by_heading, texts, strict=True)) for texts in zip(*texts_by_heading.values(), strict=True)]
    return markup.Table(rows, caption).shown()


def _flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with one level of headings, and with its index as columns unless that only counts rows."""
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([wording.joined(", ", map(str, levels)) for levels in frame.columns], axis="columns")
    if frame.columns.has_duplicates:
        raise UsageError(f"the table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}")
    if not any(frame.index.names) and pd.api.types.is_integer_dtype(frame.index):
        return frame
    # A level that has no name gets one of spaces, which shows as a blank heading.
    level_names = [name or " " * (level + 1) for level, name in enumerate(frame.index.names)]
    index_columns = frame.index.set_names(level_names).to_frame(index=False)
    index_columns = index_columns.drop(columns=frame.columns, errors="ignore")
    return pd.concat([index_columns, frame.reset_index(drop=True)], axis="columns")


def _has_interval(frame: pd.DataFrame, column: Any) -> bool:
    return f"{column}_low" in frame and f"{column}_high" in frame


def _column_texts(frame: pd.DataFrame, column: Any, write: Format) -> list[str]:
    """Return a column's values as text, each followed by its interval if it has one."""
    texts = [_value_text(value, write) for value in frame[column].tolist()]
    if _has_interval(frame, column):
        for position, (low, high) in enumerate(zip(frame[f"{column}_low"], frame[f"{column}_high"], strict=True)):
            if pd.notna(low) and pd.notna(high) and low < high:
                texts[position] += f" ({_value_text(low, write)} to {_value_text(high, write)})"
    return texts


def _value_text(value: Any, write: Format) -> str:
    if pd.api.types.is_number(value):
        value = hidden(value)  # a private number would not be recognised once it is rounded
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return wording.MISSING
    if isinstance(value, bool) or not pd.api.types.is_number(value):
        return str(value)
    if isinstance(value, int) and write is wording.number:
        return f"{value:,}"
    return write(value)


def _format(column: Any, formats: Mapping[str, str | Format]) -> Format:
    if column not in formats:
        return wording.unit(str(column))
    requested = formats[column]
    return requested.format if isinstance(requested, str) else requested


def _unused_heading(column: Any, taken: Collection[str]) -> str:
    """Return the column's heading, or its full name if that is taken, as it is with both `case_n` and `probe_n`."""
    heading = _heading(str(column))
    if heading in taken:
        heading = str(column)
    while heading in taken:
        heading += " "
    return heading


def _heading(column: str) -> str:
    if column in _HEADINGS:
        return _HEADINGS[column]
    if not column.isidentifier():  # a variant's name, or a heading that the notebook chose
        return column
    return column.removeprefix("case_").removeprefix("probe_").replace("_seconds", " time").replace("_", " ")
