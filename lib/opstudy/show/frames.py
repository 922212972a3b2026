"""A DataFrame as a reader should see it: three significant digits, units, and each interval beside its figure."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from opstudy.errors import UsageError
from opstudy.show import markup, wording
from opstudy.system.privacy import label

Format = Callable[[float], str]

_MOST_ROWS = 200
_HEADINGS = {"label": "case", "seconds": "time", "speedup": "speed-up", "peak_bytes": "peak memory"}


def table(frame: pd.DataFrame, caption: str, formats: Mapping[str, str | Format]) -> markup.Shown:
    shown = _flat(frame.head(_MOST_ROWS))
    joined = [column for column in shown if f"{column}_low" in shown and f"{column}_high" in shown]
    ends = {f"{column}_{end}" for column in joined for end in ("low", "high")}
    cells: dict[str, list[str]] = {}
    for column in (column for column in shown if column not in ends):
        heading = _heading(column)
        while heading in cells:  # as `case_n` and `probe_n` would be
            heading = str(column) if heading != str(column) else f"{heading} "
        cells[heading] = _cells(shown, column, _format(column, formats))
    if len(frame) > _MOST_ROWS:
        caption = f"{caption} The first {_MOST_ROWS} of {len(frame):,} rows are shown.".strip()
    rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    return markup.Table(rows, caption).shown()


def _flat(frame: pd.DataFrame) -> pd.DataFrame:
    """With one level of headings, and with the index as the first columns unless it only counts rows."""
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis([", ".join(filter(None, map(str, parts))) for parts in frame.columns], axis="columns")
    if frame.columns.has_duplicates:
        raise UsageError(f"the table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}")
    if not any(frame.index.names) and pd.api.types.is_integer_dtype(frame.index):
        return frame
    # A space is the name of a level that has none.
    labels = frame.index.set_names([name or " " * (level + 1) for level, name in enumerate(frame.index.names)])
    columns = labels.to_frame(index=False).drop(columns=frame.columns, errors="ignore")
    return pd.concat([columns, frame.reset_index(drop=True)], axis="columns")


def _cells(frame: pd.DataFrame, column: Any, show: Format) -> list[str]:
    def text(value: Any) -> str:
        value = label(value) if pd.api.types.is_number(value) else value  # rounded, it would not be recognised
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return wording.MISSING
        if isinstance(value, int) and not isinstance(value, bool) and show is wording.number:
            return f"{value:,}"
        return show(value) if pd.api.types.is_number(value) and not isinstance(value, bool) else str(value)

    figures = [text(value) for value in frame[column].tolist()]
    if f"{column}_low" not in frame or f"{column}_high" not in frame:
        return figures
    ends = zip(frame[f"{column}_low"], frame[f"{column}_high"], strict=True)
    return [
        f"{figure} ({text(low)} to {text(high)})" if pd.notna(low) and pd.notna(high) and low < high else figure
        for figure, (low, high) in zip(figures, ends, strict=True)
    ]


def _format(column: Any, formats: Mapping[str, str | Format]) -> Format:
    if column in formats:
        given = formats[column]
        return given.format if isinstance(given, str) else given
    return wording.unit(str(column))


def _heading(column: Any) -> str:
    name = str(column)
    if name in _HEADINGS:
        return _HEADINGS[name]
    if not name.isidentifier():  # a variant's name, or a heading that the notebook chose
        return name
    return name.removeprefix("case_").removeprefix("probe_").replace("_seconds", " time").replace("_", " ")
