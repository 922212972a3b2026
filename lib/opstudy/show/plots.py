"""Plots of one experiment. They are drawn without pyplot, so they leave the user's own figures and style alone."""

import io
import json
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from opstudy.analysis.experiment import Experiment
from opstudy.errors import UsageError, require_choice
from opstudy.show import wording
from opstudy.show.recommend import is_ours

Styles = dict[str, dict[str, Any]]

# Okabe and Ito's colour-blind-safe palette, with two of Paul Tol's in place of its faint yellow.
OURS = "#D55E00"
PALETTE = ["#000000", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#332288", "#999933", "#882255"]
_MARKERS = "os^Dv<>pX"
_WIDTH = 7.0
_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}  # keeps grid lines out of text
_UNSOUND = " ✗"
_QUANTITIES: dict[str, tuple[str, Callable[[float], str]]] = {
    "speedup": ("speed-up", lambda value: f"{wording.number(value)}×"),
    "seconds": ("time of one call", wording.seconds),
    "peak_bytes": ("peak memory of one call", wording.size),
}


@dataclass(frozen=True)
class Rate:
    """A quantity to plot: work done in a second."""

    unit: str
    work: Callable[..., float]  # case -> the work of one call

    def added_to(self, rows: pd.DataFrame) -> pd.DataFrame:
        work = pd.Series([self.work(**json.loads(case)) for case in rows["case"]], rows.index, float)
        return rows.assign(
            rate=work / rows.seconds, rate_low=work / rows.seconds_high, rate_high=work / rows.seconds_low
        )


class Plot(Figure):
    """A figure that shows itself in a notebook, with alt text."""

    alt = ""

    def svg(self) -> str:
        text = io.StringIO()
        with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opstudy"}):
            self.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        return text.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict, dict]:
        return {"image/svg+xml": self.svg(), "text/plain": self.alt}, {"image/svg+xml": {"alt": self.alt}}


def canvas(title: str, alt: str, height: float = 4.2) -> tuple[Plot, Axes]:
    figure = Plot(figsize=(_WIDTH, height), layout="constrained")
    figure.alt = alt
    figure.suptitle(_literal(textwrap.fill(title, 68)), x=0.01, ha="left", fontsize=12, fontweight="bold")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return figure, axes


def styles(experiments: Sequence[Experiment]) -> Styles:
    """One look for each variant throughout a study. "take, C" and "take, Fortran" share a colour."""
    colours: dict[str, tuple[str, str]] = {}
    looks: Styles = {}
    for variant in (variant for experiment in experiments for variant in experiment.facts["variants"]):
        name = variant["name"]
        family = name.partition(", ")[0]
        if family not in colours:
            taken = [colour for colour, _ in colours.values()]
            place = len(taken) - (OURS in taken)
            ours = is_ours(variant["paste"]) and OURS not in taken
            colours[family] = OURS if ours else PALETTE[place % len(PALETTE)], _MARKERS[len(taken) % len(_MARKERS)]
        if name not in looks:
            colour, marker = colours[family]
            sibling = sum(other.partition(", ")[0] == family for other in looks)
            looks[name] = {"color": colour, "marker": marker, "linestyle": ["-", "--", ":", "-."][sibling % 4]}
            looks[name] |= {"fillstyle": ["full", "none", "left", "top"][sibling % 4], "markersize": 6}
    return looks


def colors(experiments: Sequence[Experiment]) -> dict[str, str]:
    return {name: look["color"] for name, look in styles(experiments).items()}


def plot(
    experiment: Experiment,
    looks: Styles,
    cases: Sequence[str],
    chosen: Sequence[str],
    *,
    x: str | None = None,
    y: str | Rate = "speedup",
    title: str | None = None,
    col: str | None = None,
    ax: Axes | None = None,
) -> Plot:
    rows = experiment.rows[experiment.rows["case"].isin(cases) & experiment.rows.variant.isin(chosen)]
    if isinstance(y, Rate):
        rows, quantity, y = y.added_to(rows), y.unit, "rate"
        show: Callable[[float], str] = wording.number
    else:
        require_choice("y", y, _QUANTITIES)
        if y == "speedup" and rows.speedup.isna().all():  # the baseline failed; the others' times still stand
            y = "seconds"
        quantity, show = _QUANTITIES[y]
    better = "higher" if y in ("speedup", "rate") else "lower"
    rows = rows[rows[y].notna()] if y in rows else rows.iloc[:0]
    if y == "peak_bytes" and len(rows):
        rows = rows.assign(peak_bytes=rows.peak_bytes.clip(lower=wording.SMALLEST_PEAK))
    label = f"{quantity} over {experiment.variants[0]}" if y == "speedup" else quantity
    title = title or f"{experiment.name}: {label}"
    if rows.empty:
        figure, axes = canvas(title, f"{title}. Nothing was timed.", height=1.2)
        axes.set_axis_off()
        axes.text(0, 0.5, "Nothing was timed here.")
        return figure

    labels = wording.case_labels(cases)
    leaders = rows.loc[rows.groupby("case", sort=False)[y].agg("idxmax" if better == "higher" else "idxmin")]
    alt = f"{title}. Plot of {label}; the best in each case: "
    alt += "; ".join(f"{row.variant} at {labels[row.case]}, {show(getattr(row, y))}" for row in leaders.itertuples())
    marked = experiment.failed_variants & set(rows.variant)
    names = {name: _axis_name(name) + _UNSOUND * (name in marked) for name in chosen if name in set(rows.variant)}
    # What a probe noted of a variant's process belongs to each of its figures.
    notes = {row.variant: experiment.note(row.case, row.variant) for row in rows.itertuples()}
    names = {name: f"{shown}\n{_literal(notes[name])}" if notes[name] else shown for name, shown in names.items()}
    spacing = 0.3 if any(notes.values()) else 0.165
    if x:
        figure, axes = canvas(title, alt, height=4.2 + 0.6 * spacing * len(names))
        handles = _lines(axes, rows, names, looks, x, y)
    else:
        figure, axes = canvas(title, alt, height=1.2 + spacing * (len(rows) + 1.5 * len(labels)))
        handles = _bars(axes, rows, names, looks, labels, y, show)
    axis = axes.yaxis if x else axes.xaxis
    _log_ticks(axis, y)
    intervals = f"\nfloor: {show(wording.SMALLEST_PEAK)}" if y == "peak_bytes" else "\nbars: 95% intervals"
    intervals = "\nsmoke run: not evidence" if experiment.facts["workers"] == 1 else intervals
    if marked:
        intervals += f";{_UNSOUND}: fails on some inputs"
    axis.set_label_text(_literal(f"{label} ({better} is better){intervals}"), fontsize=9)
    axis.grid(color="#e4e4e4")
    if y == "speedup":
        (axes.axhline if x else axes.axvline)(1, color="#888888", linewidth=0.8, zorder=1)
    if handles:
        columns = 2 if any(notes.values()) else 3
        figure.legend(handles, names.values(), loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    return figure


def _lines(axes: Axes, rows: pd.DataFrame, names: dict[str, str], looks: Styles, x: str, y: str) -> list[Any]:
    values = [json.loads(case).get(x) for case in rows["case"]]
    shapes = all(isinstance(value, str) and wording.SHAPE.fullmatch(value) for value in values)
    if not shapes and not all(isinstance(value, int | float) for value in values):
        raise UsageError(f"x must be a case key whose values are numbers or shapes, and {x!r} is not")
    rows = rows.assign(x=[math.prod(map(int, value.split("x"))) for value in values] if shapes else values)
    if rows.duplicated(["variant", "x"]).any():
        raise UsageError(f"several cases share a value of {x}: pick among them with where=")
    handles = []
    for name in names:
        own = rows[rows.variant == name].sort_values("x")
        handles.append(axes.errorbar(own.x, own[y], _error_bars(own, y), linewidth=1.4, **looks[name])[0])
    axes.set(xscale="log" if rows.x.min() > 0 else "linear", yscale="log")
    axes.set_xlabel(_literal(x) + ", placed by its number of elements" * shapes)
    ticks = {
        at: str(value).replace("x", "×") if shapes else f"{value:,}" for at, value in zip(rows.x, values, strict=True)
    }
    slanted: dict[str, Any] = {"rotation": 40, "ha": "right"} if len(ticks) > 5 else {}
    axes.set_xticks(list(ticks), list(ticks.values()), **slanted)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(x=0.08)
    return handles


def _bars(
    axes: Axes,
    rows: pd.DataFrame,
    names: dict[str, str],
    looks: Styles,
    labels: dict[str, str],
    y: str,
    show: Callable[[float], str],
) -> list[Any]:
    """A line for each variant under a heading for each case. Names stand on the axis, so it needs no legend."""
    ticks, height = {}, 0.0
    for case, group in rows.groupby("case", sort=False):
        axes.annotate(
            _literal(textwrap.shorten(labels[case], 80)),
            (0.01, height),
            xycoords=("figure fraction", "data"),
            va="center",
            fontsize=9,
            fontweight="bold",
            bbox=_BACKING,
        ).set_in_layout(False)
        for name in names:
            if (own := group[group.variant == name]).empty:
                continue
            height += 1
            ticks[height] = names[name]
            value = own[y].iloc[0]
            axes.errorbar(own[y], [height], xerr=_error_bars(own, y), **looks[name])
            text = show(value) + (f", {wording.seconds(own.seconds.iloc[0])}" if y == "speedup" else "")
            edge = max(value, own.get(f"{y}_high", own[y]).fillna(value).iloc[0])
            axes.annotate(
                text, (edge, height), (7, 0), textcoords="offset points", va="center", fontsize=8, bbox=_BACKING
            )
        height += 1.5
    axes.set(xscale="log", ylim=(height - 0.7, -0.8))
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=8.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.05, high * max(high / low, 1.5) ** 0.25)  # room for the figures
    return []


def _error_bars(rows: pd.DataFrame, y: str) -> Any:
    if f"{y}_low" not in rows:
        return None
    return [(rows[y] - rows[f"{y}_low"]).fillna(0), (rows[f"{y}_high"] - rows[y]).fillna(0)]


def _log_ticks(axis: Axis, y: str) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 200 else (1, 2, 5) if high / low > 5 else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 7, 8, 9)
    axis.set_major_locator(LogLocator(base=4, numticks=12) if y == "peak_bytes" else LogLocator(subs=steps))

    def label(value: float, _: int) -> str:
        if y in ("speedup", "rate"):
            return (f"{value:,.4g}" if value < 1000 else f"{value:,.0f}") + "×" * (y == "speedup")
        digits, unit = _QUANTITIES[y][1](value).split()
        return f"{float(digits.replace(',', '')):g} {unit}"

    axis.set_major_formatter(FuncFormatter(label))
    axis.set_minor_locator(NullLocator())


def _axis_name(name: str) -> str:
    return _literal(name if len(name) <= 32 else f"{name[:31]}…")


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as mathematics."""
    return text.replace("$", r"\$")
