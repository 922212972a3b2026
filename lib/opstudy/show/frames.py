"""A DataFrame as a reader should see it: three significant digits, units, and each interval beside its figure."""

import html
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from opstudy.show import markup, wording

Format = Callable[[float], str]

_HEADINGS = {"label": "case", "seconds": "time", "speedup": "speed-up", "peak_bytes": "peak memory"}


def table(frame: pd.DataFrame, caption: str, formats: Mapping[str, str | Format]) -> markup.Shown:
    ends = {f"{column}_{end}" for column in frame.columns for end in ("low", "high")}
    cells = pd.DataFrame(index=frame.index)
    for column in frame.columns.difference(ends, sort=False):
        cells[_heading(column)] = _cells(frame, column, _format(column, formats))
    has_labels = any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)
    styler = cells.style.format(escape="html").set_caption(html.escape(caption)).set_uuid("")
    for axis in ("index", "columns"):
        styler.format_index(escape="html", axis=axis)
    styler.data.index = cells.index.set_names([name and html.escape(_heading(name)) for name in cells.index.names])
    if not has_labels:
        styler.hide(axis="index")
    text = cells.to_string(index=has_labels) if len(cells) else "There are no rows."
    return markup.Shown(f"{caption}\n{text}".strip(), styler.to_html(exclude_styles=True))


def _cells(frame: pd.DataFrame, column: Any, show: Format) -> list[str]:
    def text(value: Any) -> str:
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
        f"{figure} ({text(low)} to {text(high)})" if low < high else figure
        for figure, (low, high) in zip(figures, ends, strict=True)
    ]


def _format(column: Any, formats: Mapping[str, str | Format]) -> Format:
    if column in formats:
        given = formats[column]
        return given.format if isinstance(given, str) else given
    by_ending: dict[str, Format] = {
        "bytes_per_second": wording.rate,
        "peak_bytes": wording.peak,
        "seconds": wording.seconds,
        "bytes": wording.size,
        "speedup": lambda value: f"{wording.number(value)}×",
        "share": lambda value: f"{wording.number(100 * value)}%",
    }
    return next((show for ending, show in by_ending.items() if str(column).endswith(ending)), wording.number)


def _heading(column: Any) -> str:
    name = str(column)
    if name in _HEADINGS:
        return _HEADINGS[name]
    if not name.isidentifier():  # a variant's name, or a heading that the notebook chose
        return name
    return name.removeprefix("case_").removeprefix("probe_").replace("_seconds", " time").replace("_", " ")
