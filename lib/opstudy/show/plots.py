"""The plot of one experiment. It is drawn by matplotlib alone, since seaborn would double the time."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle

from opstudy.analysis import frame
from opstudy.analysis.experiment import Experiment
from opstudy.errors import UsageError, require_choice
from opstudy.show import drawing, faults, figures, plot_text, theme, wording
from opstudy.show.drawing import LETTER, LINE, MARGIN, PANEL_HEIGHT, WIDTH

Styles = dict[str, dict[str, Any]]

_COPY = "(plain copy)"
_COPY_STYLE = {"color": "#888888", "marker": MarkerStyle("d"), "linestyle": ":"}
_GUIDE_STYLE: dict[str, Any] = {"color": "#d0d0d0", "linewidth": 4, "solid_capstyle": "butt", "zorder": 1}
_NOTE_STYLE: dict[str, Any] = {"color": theme.FAINT_INK, "linespacing": 1.35}
_MOST_ROWS, _MOST_PANELS, _MOST_CASE_TICKS = 90, 9, 20
_QUANTITIES = {"speedup": "speed-up", "scaling": "speed-up", "seconds": "time of one call"}
_QUANTITIES |= {"peak_bytes": "peak memory of one call", "bytes_per_second": "throughput"}
_RATIOS = ("speedup", "scaling")
_DRAWN = ["value", "low", "high"]


class Plot(Figure):
    """A figure that shows itself in a notebook, with alt text and what failed. Pyplot does not know of it."""

    alt = ""
    failures = ""  # as HTML

    def svg(self) -> str:
        return drawing.svg(self)

    def _repr_mimebundle_(self, **_: Any) -> figures.Bundle:
        return figures.bundle(self, below=self.failures)


def styles(experiments: Sequence[Experiment]) -> Styles:
    """One look for each variant throughout a study. "take, C" and "take, Fortran" share a colour and a shape."""
    families: dict[str, tuple[str, str]] = {}
    looks: Styles = {}
    for variant in (variant for experiment in experiments for variant in experiment.provenance.variants.values()):
        name = variant.name
        family = name.partition(", ")[0]
        if family not in families:
            taken = [colour for colour, _ in families.values()]
            next_colour = theme.PALETTE[(len(taken) - (theme.OURS in taken)) % len(theme.PALETTE)]
            ours = variant.needs_opstudy and theme.OURS not in taken
            families[family] = theme.OURS if ours else next_colour, "os^Dv<>pXh"[len(taken) % 10]
        if name not in looks:
            colour, shape = families[family]
            sibling = sum(other.partition(", ")[0] == family for other in looks) % 4
            fill: Any = ["full", "none", "left", "top"][sibling]
            dashes = ["-", "--", ":", "-."][sibling]
            looks[name] = {"color": colour, "marker": MarkerStyle(shape, fill), "linestyle": dashes}
    return looks


def colors(experiments: Sequence[Experiment]) -> dict[str, str]:
    return {name: look["color"] for name, look in styles(experiments).items()}


def plot(
    experiment: Experiment,
    looks: Styles,
    cases: Sequence[str],
    variants: Sequence[str],
    *,
    x: str | None = None,
    y: str = "speedup",
    title: str | None = None,
    col: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """See `Results.plot`."""
    if col and ax:
        raise UsageError("col= needs a figure of its own, so it cannot be used with ax=")
    if col:
        require_choice("case key", col, experiment.case_keys)
    require_choice("y", y, _QUANTITIES)
    variants, baseline, notes = list(dict.fromkeys(variants)), experiment.variants[0], []
    if y == "speedup" and cases and experiment.rows.verdict[experiment.rows["case"].isin(cases)].isna().all():
        y, title, variants = "seconds", None, list(dict.fromkeys([baseline, *variants]))
        notes.append("The baseline gave no right answer, so this shows times, and not speed-ups.")
    label = _QUANTITIES[y] + (f" over {plot_text.short(baseline, 40)}" if y == "speedup" else "")
    if y == "scaling":
        if not isinstance(experiment.provenance.threads, list):
            raise UsageError(f"{experiment.name} does not sweep the number of threads: measure it with threads=[1, 2]")
        label += f" over {wording.threads([min(experiment.provenance.threads)])}"
    accuracy = x if x == "max_error" or str(x).startswith("metric_") else None
    if accuracy:
        require_choice("x", accuracy, [name for name in experiment.rows if name.startswith(("max_error", "metric_"))])
    over_threads = x == "threads" and isinstance(experiment.provenance.threads, list)
    has_own_limits = bool(over_threads or accuracy) and y not in _RATIOS  # or inputs of many sizes flatten every line
    title = title or f"{experiment.name}: {label}{', by number of threads' * (has_own_limits and over_threads)}"

    if accuracy or (over_threads and not col and not ax):  # a panel for each input
        parted_by = [key for key in experiment.case_keys if key != x]
    else:
        parted_by = [col] if col else []
    drawn = cases if x else _thinned(cases, len(variants) + (y == "bytes_per_second"))
    panels = _panels(drawn, parted_by, most=1 if ax else _MOST_PANELS)
    shown = [case for own in panels.values() for case in own]
    rows = _rows(experiment, shown, variants, y)
    notes += plot_text.notes(experiment, rows, y, x)
    if len(shown) < len(cases):
        notes.append(f"Only {len(shown)} of {len(cases):,} cases are drawn. The table of results has them all.")
    explained = list(dict.fromkeys([baseline, *variants])) if y == "speedup" else variants
    notes = list(filter(None, [" ".join(notes), *plot_text.failure_notes(experiment, cases, explained)]))
    names = plot_text.variant_labels(experiment, rows, mark_untimed=bool(x))
    looks = {name: looks.get(name, _COPY_STYLE) for name in names}
    higher_is_better, has_lines = y not in ("seconds", "peak_bytes"), bool(x and not accuracy and len(rows))
    better = f"({'higher' if higher_is_better else 'lower'} is better)"

    with theme.applied():
        figure: Any = ax.figure if ax else Plot()
        grid = [ax] if ax else _grid(figure, len(panels), side_by_side=has_lines, share_y=not has_own_limits)
        heights, legend = [], {names[name]: look for name, look in looks.items()} if has_lines else {}
        for axes, (heading, own) in zip(grid, panels.items(), strict=True):
            own_rows, guide = rows[rows["case"].isin(own)], {}
            axes.set_title(drawing.wrapped(title if ax else heading, 0.8 * axes.bbox.width / figure.dpi))
            if has_lines:
                _draw_lines(axes, own_rows, looks, str(x))
                if guide := _perfect_scaling(experiment, own_rows, y) if over_threads else {}:
                    axes.plot(list(guide), list(guide.values()), **_GUIDE_STYLE)
                    legend["perfect scaling"] = _GUIDE_STYLE
            elif not accuracy:
                heights.append(_draw_rows(axes, own_rows, looks, names, has_neighbours=bool(ax)))
            in_view = [*(own_rows if has_own_limits else rows)[_DRAWN].stack().dropna(), *guide.values()]
            axis_label = f"{drawing.wrapped(label, 2.4)}\n{better}" if x else f"{label} {better}"
            _finish_value_axis(axes, "y" if x else "x", in_view, y, axis_label)
            if accuracy:
                _draw_accuracy(axes, own_rows, looks, names, accuracy)
        entries = [Line2D([], [], **look) for look in legend.values()], list(legend)
        if ax:
            ax.legend(*entries, frameon=False).set_visible(bool(legend))
            below: Any = {"xycoords": ("axes fraction", ax.xaxis.label), "textcoords": "offset points", "va": "top"}
            note = drawing.wrapped("\n".join(notes), ax.bbox.width / figure.dpi)
            ax.annotate(note, (0, 0), (0, -6), **_NOTE_STYLE, **below)
        else:
            _stack(figure, title, heights, entries, "\n".join(notes))
            best = plot_text.leaders(rows[rows.variant != _COPY], higher_is_better=higher_is_better)
            figure.alt = " ".join([f"{title}. Plot of {label}.", best, *notes])
            failed = [each for each in faults.faults([experiment]) if each.is_failure and each.variants[0] in explained]
            figure.failures = faults.as_html(failed)
        drawing.take_literally(ax or figure)
    return figure


def _thinned(cases: Sequence[str], rows_per_case: int) -> list[str]:
    """No more of them than a reader can take in, evenly spread."""
    count = min(len(cases), max(1, int(_MOST_ROWS / (rows_per_case + 1.5))))
    return [cases[round(position)] for position in np.linspace(0, len(cases) - 1, count)]


def _panels(cases: Sequence[str], keys: list[str], most: int) -> dict[str, list[str]]:
    """The cases of each panel, by its title. They agree on these keys."""
    groups: dict[str, list[str]] = {}
    for case in cases:
        groups.setdefault(json.dumps({k: v for k, v in json.loads(case).items() if k in keys}), []).append(case)
    labels = wording.case_labels(groups, brief=False) | {"{}": ""}
    return {labels[name]: groups[name] for name in list(groups)[:most]} or {"": []}


def _grid(figure: Figure, count: int, *, side_by_side: bool, share_y: bool) -> list[Axes]:
    columns = (2 if count == 4 else min(count, 3)) if side_by_side else 1
    figure.set_figwidth(WIDTH)
    grid = figure.subplots(math.ceil(count / columns), columns, sharey=side_by_side and share_y, squeeze=False)
    for spare in grid.flat[count:]:
        spare.remove()
    for axes in grid[:, 1:].flat:
        axes.yaxis.label.set_visible(False)
    return figure.axes


def _stack(figure: Figure, title: str, heights: list[float], entries: tuple[list, list[str]], note: str) -> None:
    """From the bottom up: the note, the legend, the panels and the title. `heights` are those of panels of rows."""
    grid: Any = figure.axes[0].get_gridspec()
    heights = heights or [PANEL_HEIGHT / (1.3 if grid.nrows * grid.ncols > 1 else 1)] * grid.nrows
    grid.set_height_ratios(heights)
    inches, note, title = figure.dpi_scale_trans, drawing.wrapped(note, WIDTH), drawing.wrapped(title, 0.75 * WIDTH)
    figure.text(MARGIN, MARGIN, note, transform=inches, va="bottom", **_NOTE_STYLE)
    bottom = MARGIN + 0.95 * LINE * len(note.splitlines())
    if labels := entries[1]:
        widest = 0.75 + LETTER * max(len(line) for label in labels for line in label.split("\n"))
        place: Any = {"loc": "lower left", "bbox_to_anchor": (0, bottom), "bbox_transform": inches}
        legend = figure.legend(*entries, ncols=max(1, int(WIDTH / widest)), frameon=False, **place)
        drawing.take_literally(figure)  # before it is measured
        bottom += legend.get_window_extent().height / figure.dpi + MARGIN
    figure.suptitle(title, x=MARGIN / WIDTH, ha="left", fontsize=theme.FONT_SIZE + 2, fontweight="bold")
    height = bottom + sum(heights) + 0.75 * len(heights) + 1.3 * LINE * len(title.splitlines())
    figure.set_figheight(height)
    figure.set_layout_engine("constrained", rect=(0, bottom / height, 1, 1 - bottom / height), w_pad=MARGIN)


def _rows(experiment: Experiment, cases: list[str], variants: list[str], y: str) -> pd.DataFrame:
    """The frame's rows for these cases and variants, with the `value` to draw, its `low` and `high`, and its `text`."""
    rows = frame.with_scaling(experiment.rows) if y == "scaling" else experiment.rows
    wanted = pd.MultiIndex.from_product([cases, variants], names=["case", "variant"])
    rows = rows.set_index(["case", "variant"]).reindex(wanted).reset_index()
    rows = rows.assign(value=rows[y].where(rows.seconds > 0), low=rows.get(f"{y}_low"), high=rows.get(f"{y}_high"))
    if y == "bytes_per_second":
        copies = rows.groupby("case", sort=False).copy_bytes_per_second.median().dropna()
        rows = pd.concat([rows, copies.reset_index(name="value").assign(variant=_COPY, status="ok")], ignore_index=True)
    rows, show = rows.astype(dict.fromkeys(_DRAWN, float)), wording.unit("speedup" if y in _RATIOS else y)

    def text(row: Any) -> str:
        parts = [plot_text.marked_status(row.status) if row.status != "ok" else ""]
        parts += [show(row.value) if row.value >= 0 else "", wording.seconds(row.seconds) * (y in _RATIOS)]
        return ", ".join(part for part in parts if part and part != wording.MISSING)

    rows = rows.assign(
        text=[text(row) for row in rows.itertuples()], label=rows["case"].map(wording.case_labels(cases))
    )
    floored = rows.value.clip(lower=wording.SMALLEST_PEAK) if y == "peak_bytes" else rows.value
    return rows.assign(value=floored.where(floored > 0))


def _perfect_scaling(experiment: Experiment, rows: pd.DataFrame, y: str) -> dict[int, float]:
    """A guide to the eye, for each count of threads. Among times, it starts from the fastest variant."""
    rows = rows.assign(x=[json.loads(case)["threads"] for case in rows["case"]])
    timed, counts = rows[rows.status == "ok"].dropna(subset="value"), sorted(set(rows.x))
    if timed.empty or len(counts) < 2 or y not in ("seconds", "scaling"):
        return {}
    if y == "scaling":
        return {count: count / min(experiment.provenance.thread_counts) for count in counts}
    first, seconds = min(zip(timed.x, timed.value, strict=True))
    return {count: seconds * first / count for count in counts if count >= first}


def _draw_lines(axes: Axes, rows: pd.DataFrame, looks: Styles, x: str) -> None:
    """A line for each variant, with a gap wherever it was not right."""
    values = [json.loads(case).get(x) for case in rows["case"]]
    are_shapes = all(isinstance(value, str) and wording.SHAPE.fullmatch(value) for value in values)
    if not are_shapes and not all(isinstance(value, int | float) for value in values):
        raise UsageError(f"x must be a case key whose values are numbers or shapes, and {x!r} is not")
    rows = rows.assign(place=[math.prod(map(int, value.split("x"))) for value in values] if are_shapes else values)
    if rows.duplicated(["variant", "place"]).any():
        raise UsageError(f"several cases share a value of {x}: pick among them with where=, or part them with col=")
    is_log = rows.place.min() > 0
    line = {"linewidth": 1.4, "markersize": 6 if rows.place.nunique() < 30 else 2}
    _draw(axes, rows.sort_values("place"), looks, line, values_along="y")
    label = "number of threads" if x == "threads" else x + ", placed by its number of elements" * are_shapes
    inches = axes.bbox.width / axes.figure.dpi
    axes.set(xscale="log" if is_log else "linear", xlabel=drawing.wrapped(label, inches))
    if are_shapes or rows.place.nunique() <= _MOST_CASE_TICKS:
        labels = [value.replace("x", "×") if are_shapes else f"{value:,}" for value in values]
        _tick_cases(axes, dict(zip(rows.place, labels, strict=True)), inches, is_log=is_log)
    elif is_log:
        theme.label_log_axis(axes.xaxis, x)


def _tick_cases(axes: Axes, labels: dict[float, str], inches: float, *, is_log: bool) -> None:
    """Give each case a tick, unless its label would touch the one before."""
    places = {at: math.log(at) if is_log else at for at in sorted(labels)}
    span, ticks = max(places.values()) - min(places.values()), [min(places)]
    for at, place in places.items():
        needed = 1.2 * LETTER * ((len(labels[at]) + len(labels[ticks[-1]])) / 2 + 1)
        if (place - places[ticks[-1]]) * inches / 1.12 > needed * span:
            ticks.append(at)
    axes.set_xticks(ticks, [labels[at] for at in ticks])
    axes.set_xticks([], minor=True)
    ends = np.array([min(places.values()), max(places.values())]) + np.array([-0.06, 0.06]) * (span or 1)
    axes.set_xlim(*(np.exp(ends) if is_log else ends))


def _draw_rows(axes: Axes, rows: pd.DataFrame, looks: Styles, names: dict[str, str], *, has_neighbours: bool) -> float:
    """A row for each variant under a heading for each case, with figures on the right. Returns the height needed."""
    if rows.empty:
        axes.set_axis_off()
        axes.text(0, 0.5, "Nothing was timed here.")
        return LINE
    rows, place = rows.assign(place=0.0), 0.0
    # Headings start where the names do. Asking for that place is slow, so the figure's margin is used if it can be.
    left, origin = (0.0, axes.yaxis.get_tightbbox) if has_neighbours else (MARGIN, axes.figure.dpi_scale_trans)
    style: Any = {"xycoords": (origin, "data"), "va": "top", "weight": "bold", "in_layout": False}
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # keeps grid lines out of the text
    for _, group in rows.groupby("case", sort=False):
        heading = drawing.wrapped(plot_text.short(group.label.iloc[0], 150), 4.5)
        axes.annotate(heading, (left, place + 0.1), bbox=backing, **style)
        lines = np.array([0.25 + 0.75 * len(text.splitlines()) for text in [heading, *group.variant.map(names)]])
        rows.loc[group.index, "place"] = (place + lines.cumsum() - lines / 2)[1:]
        place += lines.sum() + 0.5
    for row in rows.itertuples():
        axes.text(1.02, row.place, row.text, transform=axes.get_yaxis_transform(), va="center")
    _draw(axes, rows, looks, {"linestyle": "none", "markersize": 6}, values_along="x")
    axes.set_yticks(rows.place, rows.variant.map(names))
    axes.set(ylim=(place - 0.3, -0.1), ylabel="")
    axes.yaxis.set_label_coords(0, 0.5)  # or every name is measured, to place a label that is empty
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", linestyle=":", color=theme.GRID)
    axes.spines["left"].set_visible(False)
    return 1.1 * LINE * place


def _draw_accuracy(axes: Axes, rows: pd.DataFrame, looks: Styles, names: dict[str, str], x: str) -> None:
    """A point for each variant. The labels stand apart on the right, since points often coincide."""
    rows = rows.assign(place=rows[x])[np.isfinite(rows[x]) & rows.value.notna()].sort_values("value")
    _draw(axes, rows, looks, {"linestyle": "none", "markersize": 8}, values_along="y")
    if x == "max_error":  # logarithmic, but linear below the least error, so that zero has a place
        powers = np.log10(rows.place[rows.place > 0]) if rows.place.gt(0).any() else np.zeros(1)
        least, most = math.floor(powers.min()), math.floor(powers.max()) + 1
        axes.set_xscale("symlog", linthresh=10.0**least, linscale=max(1, (most - least) / 5))
        ticks = [0, *(10.0**power for power in range(least, most + 1, math.ceil((most - least) / 5)))]
        axes.set_xticks(ticks, [f"{tick:g}".replace("e-0", "e-") for tick in ticks])
        axes.set(xlim=(-0.3 * 10.0**least, 10.0**most), xlabel="largest error (lower is better)")
    else:
        axes.set_xlabel(x.removeprefix("metric_"))
        axes.locator_params(axis="x", nbins=4)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:.10g}")
    step = min(0.1, 1 / max(len(rows), 1))
    low, high = np.log(axes.get_ylim())
    steps = step * np.arange(len(rows))
    levels = np.minimum(np.maximum.accumulate((np.log(rows.value) - low) / (high - low) - steps), 1 - step * len(rows))
    leader = {"arrowstyle": "-", "linestyle": ":", "color": theme.RULE, "relpos": (0, 0.5), "shrinkB": 6}
    for row, level in zip(rows.itertuples(), levels + steps, strict=True):
        text = f"{names[row.variant].splitlines()[0].removesuffix(' ✗' * (row.status == 'wrong'))}: {row.text}"
        point = row.place, row.value
        axes.annotate(text, point, (1.03, level), textcoords="axes fraction", va="center", arrowprops=leader)


def _draw(axes: Axes, rows: pd.DataFrame, looks: Styles, line: dict[str, Any], *, values_along: str) -> None:
    """A point for each `value` at its `place`, on a bar from `low` to `high`. A wrong one is a cross, on no line."""
    order = 1 if values_along == "y" else -1
    bars = rows.dropna(subset=["low", "high"])
    ends = [[(bar.place, end)[::order] for end in (bar.low, bar.high)] for bar in bars.itertuples()]
    axes.add_collection(LineCollection(ends, colors=[looks[name]["color"] for name in bars.variant]))
    for name, own in rows.groupby("variant", sort=False):
        is_wrong, places, values = own.status.eq("wrong").to_numpy(), own.place.to_numpy(), own.value.to_numpy()
        axes.plot(*(places, np.where(is_wrong, np.nan, values))[::order], **looks[name] | line)
        if is_wrong.any():
            axes.scatter(*(places[is_wrong], values[is_wrong])[::order], marker="x", color=looks[name]["color"])


def _finish_value_axis(axes: Axes, name: str, values: list[float], y: str, label: str) -> None:
    """A log axis that has all the `values` in view."""
    axis = axes.xaxis if name == "x" else axes.yaxis
    values = [*values, *[1.0] * (y in _RATIOS)]
    if not values:
        axis.set_ticks([])
        axis.set_label_text("no value was measured")
        return
    margin = max(max(values) / min(values), 2) ** 0.06
    axes.set(**{f"{name}scale": "log", f"{name}lim": (min(values) / margin, max(values) * margin)})
    theme.label_log_axis(axis, "speedup" if y in _RATIOS else y)
    axis.grid(True, color=theme.GRID)
    axis.set_label_text(label)
    if y in _RATIOS:
        (axes.axvline if name == "x" else axes.axhline)(1, color=theme.RULE, linewidth=1, zorder=1)
