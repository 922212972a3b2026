"""Draw one panel of a plot: as lines over a case key, as a row for each case and variant, or against accuracy.

Each function takes rows of a `plot_plan.Plan`. A row's `value` goes along one axis, and the `place` that it is given
here goes along the other.
"""

import json
import math
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from opstudy.errors import UsageError
from opstudy.show import drawing, plot_text, theme, wording
from opstudy.show.drawing import LETTER_WIDTH, LINE_HEIGHT, MARGIN

Styles = dict[str, dict[str, Any]]  # each variant's keyword arguments for `Axes.plot`

_MOST_CASE_TICKS = 20
_AXIS_MARGIN = 0.06  # at each end, as a share of the range of the data


def draw_lines(axes: Axes, rows: pd.DataFrame, styles: Styles, x: str) -> None:
    """Draw a line for each variant over the case key `x`, with a gap wherever the variant was not right."""
    settings = [json.loads(case).get(x) for case in rows["case"]]
    are_shapes = all(isinstance(setting, str) and wording.SHAPE.fullmatch(setting) for setting in settings)
    if are_shapes:
        rows = rows.assign(place=[math.prod(map(int, shape.split("x"))) for shape in settings])
    elif all(isinstance(setting, int | float) for setting in settings):
        rows = rows.assign(place=settings)
    else:
        raise UsageError(f"x must be a case key whose values are numbers or shapes, and {x!r} is not")
    if rows.duplicated(["variant", "place"]).any():
        raise UsageError(
            f"several cases share a value of {x}: select some with where=, or give them separate panels with col="
        )

    place_count = rows.place.nunique()
    line_style = {"linewidth": 1.4, "markersize": 6 if place_count < 30 else 2}
    _draw_values(axes, rows.sort_values("place"), styles, line_style, value_axis="y")

    is_log = rows.place.min() > 0
    label = drawing.wrapped(_case_axis_label(x, are_shapes=are_shapes), drawing.width_in_inches(axes))
    axes.set(xscale="log" if is_log else "linear", xlabel=label)
    if are_shapes or place_count <= _MOST_CASE_TICKS:
        tick_labels = [setting.replace("x", "×") if are_shapes else f"{setting:,}" for setting in settings]
        _tick_cases(axes, dict(zip(rows.place, tick_labels, strict=True)), is_log=is_log)
    elif is_log:
        theme.label_log_axis(axes.xaxis, x)


def _case_axis_label(x: str, *, are_shapes: bool) -> str:
    if x == "threads":
        return "number of threads"
    if are_shapes:
        return f"{x}, placed by its number of elements"
    return x


def _tick_cases(axes: Axes, labels: dict[float, str], *, is_log: bool) -> None:
    """Give each case a tick on the x axis, unless its label would touch the one before. `labels` are by place."""
    positions = {place: math.log(place) if is_log else place for place in sorted(labels)}  # as the eye sees them
    first, last = min(positions.values()), max(positions.values())
    span = last - first
    span_inches = drawing.width_in_inches(axes) / (1 + 2 * _AXIS_MARGIN)
    first_place, *later_places = positions
    ticks = [first_place]
    for place in later_places:
        previous = ticks[-1]
        gap_inches = (positions[place] - positions[previous]) / span * span_inches
        letters_between = (len(labels[place]) + len(labels[previous])) / 2 + 1
        if gap_inches > 1.2 * LETTER_WIDTH * letters_between:
            ticks.append(place)
    axes.set_xticks(ticks, [labels[place] for place in ticks])
    axes.set_xticks([], minor=True)
    margin = _AXIS_MARGIN * (span or 1)
    limits = np.array([first - margin, last + margin])
    axes.set_xlim(*(np.exp(limits) if is_log else limits))


def draw_rows(axes: Axes, rows: pd.DataFrame, styles: Styles, labels: dict[str, str], *, has_neighbours: bool) -> float:
    """Draw a row for each variant under a heading for each case, with figures on the right.

    Return the height that the panel needs, in inches. `has_neighbours` says that other axes may lie to its left.
    """
    if rows.empty:
        axes.set_axis_off()
        axes.text(0, 0.5, "Nothing was timed here.")
        return LINE_HEIGHT

    rows = rows.assign(place=0.0)
    depth = 0.0  # of what is laid out so far, in rows from the top
    for _, case_rows in rows.groupby("case", sort=False):
        heading = drawing.wrapped(plot_text.short(case_rows.label.iloc[0], 150), 4.5)
        _draw_heading(axes, heading, depth, has_neighbours=has_neighbours)
        texts = [heading, *case_rows.variant.map(labels)]
        heights = np.array([0.25 + 0.75 * len(text.splitlines()) for text in texts])
        centres = depth + heights.cumsum() - heights / 2
        rows.loc[case_rows.index, "place"] = centres[1:]
        depth += heights.sum() + 0.5

    for row in rows.itertuples():
        axes.text(1.02, row.place, row.text, transform=axes.get_yaxis_transform(), va="center")
    _draw_values(axes, rows, styles, {"linestyle": "none", "markersize": 6}, value_axis="x")
    axes.set_yticks(rows.place, rows.variant.map(labels))
    axes.set(ylim=(depth - 0.3, -0.1), ylabel="")
    axes.yaxis.set_label_coords(0, 0.5)  # or every name is measured, to place a label that is empty
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", linestyle=":", color=theme.GRID)
    axes.spines["left"].set_visible(False)
    return 1.1 * LINE_HEIGHT * depth


def _draw_heading(axes: Axes, heading: str, depth: float, *, has_neighbours: bool) -> None:
    """Write a case's heading so that it starts where the variants' names do."""
    x_coordinates: Any
    if has_neighbours:
        left, x_coordinates = 0.0, axes.yaxis.get_tightbbox
    else:  # asking where the names start is slow, and here that is the figure's margin
        left, x_coordinates = MARGIN, axes.figure.dpi_scale_trans
    axes.annotate(
        heading,
        (left, depth + 0.1),
        xycoords=(x_coordinates, "data"),
        va="top",
        weight="bold",
        in_layout=False,
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},  # keeps grid lines out of the text
    )


def draw_accuracy(axes: Axes, rows: pd.DataFrame, styles: Styles, labels: dict[str, str], x: str) -> None:
    """Draw a point for each variant at its error or metric. The y axis must have its limits already."""
    rows = rows.assign(place=rows[x])
    rows = rows[np.isfinite(rows.place) & rows.value.notna()].sort_values("value")
    _draw_values(axes, rows, styles, {"linestyle": "none", "markersize": 8}, value_axis="y")
    if x == "max_error":
        _set_up_error_axis(axes, rows.place)
    else:
        axes.set_xlabel(x.removeprefix("metric_"))
        axes.locator_params(axis="x", nbins=4)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:.10g}")
    _label_points(axes, rows, labels)


def _set_up_error_axis(axes: Axes, errors: pd.Series) -> None:
    """Make the x axis logarithmic, but linear below the least error, so that zero has a place."""
    positive = errors[errors > 0]
    powers = np.zeros(1) if positive.empty else np.log10(positive)
    lowest_power, highest_power = math.floor(powers.min()), math.floor(powers.max()) + 1
    decades_per_tick = (highest_power - lowest_power) / 5
    axes.set_xscale("symlog", linthresh=10.0**lowest_power, linscale=max(1, decades_per_tick))
    ticks = [0, *(10.0**power for power in range(lowest_power, highest_power + 1, math.ceil(decades_per_tick)))]
    axes.set_xticks(ticks, [f"{tick:g}".replace("e-0", "e-") for tick in ticks])
    axes.set(xlim=(-0.3 * 10.0**lowest_power, 10.0**highest_power), xlabel="largest error (lower is better)")


def _label_points(axes: Axes, rows: pd.DataFrame, labels: dict[str, str]) -> None:
    """Label the points in a column on the right, since they often coincide. The rows are sorted by value."""
    bottom, top = np.log(axes.get_ylim())
    point_heights = (np.log(rows.value) - bottom) / (top - bottom)  # as shares of the panel's height
    # Each label is level with its point if it can be. It is at least `spacing` above the last, and within the panel.
    spacing = min(0.1, 1 / max(len(rows), 1))
    room_below = spacing * np.arange(len(rows))
    slack = np.minimum(np.maximum.accumulate(point_heights - room_below), 1 - spacing * len(rows))
    leader = {"arrowstyle": "-", "linestyle": ":", "color": theme.RULE, "relpos": (0, 0.5), "shrinkB": 6}
    for row, height in zip(rows.itertuples(), slack + room_below, strict=True):
        name = labels[row.variant].splitlines()[0]
        if row.status == "wrong":  # its text has the mark too
            name = name.removesuffix(f" {plot_text.FAILED_MARK}")
        text, point = f"{name}: {row.text}", (row.place, row.value)
        axes.annotate(text, point, (1.03, height), textcoords="axes fraction", va="center", arrowprops=leader)


def _draw_values(
    axes: Axes, rows: pd.DataFrame, styles: Styles, line_style: dict[str, Any], *, value_axis: Literal["x", "y"]
) -> None:
    """Draw each `value` at its `place`, on a bar from `low` to `high`. A wrong one is a cross, and on no line."""

    def as_x_and_y(place: Any, value: Any) -> tuple[Any, Any]:
        return (place, value) if value_axis == "y" else (value, place)

    bars = rows.dropna(subset=["low", "high"])
    segments = [[as_x_and_y(bar.place, bar.low), as_x_and_y(bar.place, bar.high)] for bar in bars.itertuples()]
    axes.add_collection(LineCollection(segments, colors=[styles[variant]["color"] for variant in bars.variant]))
    for variant, variant_rows in rows.groupby("variant", sort=False):
        style = styles[variant]
        places, values = variant_rows.place.to_numpy(), variant_rows.value.to_numpy()
        is_wrong = variant_rows.status.eq("wrong").to_numpy()
        axes.plot(*as_x_and_y(places, np.where(is_wrong, np.nan, values)), **(style | line_style))
        if is_wrong.any():
            axes.scatter(*as_x_and_y(places[is_wrong], values[is_wrong]), marker="x", color=style["color"])


def set_up_value_axis(axes: Axes, name: Literal["x", "y"], values: list[float], unit: str, label: str) -> None:
    """Make this a log axis with all the `values` in view. If the `unit` is "speedup", a line marks 1×."""
    axis = axes.xaxis if name == "x" else axes.yaxis
    is_ratio = unit == "speedup"
    if is_ratio:
        values = [*values, 1.0]
    if not values:
        axis.set_ticks([])
        axis.set_label_text("no value was measured")
        return
    margin = max(max(values) / min(values), 2) ** _AXIS_MARGIN
    axes.set(**{f"{name}scale": "log", f"{name}lim": (min(values) / margin, max(values) * margin)})
    theme.label_log_axis(axis, unit)
    axis.grid(True, color=theme.GRID)
    axis.set_label_text(label)
    if is_ratio:
        draw_line = axes.axvline if name == "x" else axes.axhline
        draw_line(1, color=theme.RULE, linewidth=1, zorder=1)
