"""The plot of one experiment. It is drawn by matplotlib alone, since seaborn would double the time.

`plot_plan` decides what it shows, `plot_panels` draws each panel, and this file puts the figure together.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle

from opstudy.analysis.experiment import Experiment
from opstudy.show import drawing, faults, figures, plot_panels, plot_plan, theme, wording
from opstudy.show.drawing import LETTER_WIDTH, LINE_HEIGHT, MARGIN, PANEL_HEIGHT, WIDTH
from opstudy.show.plot_panels import Styles
from opstudy.show.plot_plan import Plan, Request

_SHAPES = "os^Dv<>pXh"
_FILLS: list[Any] = ["full", "none", "left", "top"]
_DASHES = ["-", "--", ":", "-."]
_PLAIN_COPY_STYLE = {"color": "#888888", "marker": MarkerStyle("d"), "linestyle": ":"}
_GUIDE_STYLE: dict[str, Any] = {"color": "#d0d0d0", "linewidth": 4, "solid_capstyle": "butt", "zorder": 1}
_NOTE_STYLE: dict[str, Any] = {"color": theme.FAINT_INK, "linespacing": 1.35}


class Plot(Figure):
    """A figure that shows itself in a notebook, with alt text and what failed. Pyplot does not know of it."""

    alt = ""
    failures = ""  # as HTML

    def svg(self) -> str:
        return drawing.svg(self)

    def _repr_mimebundle_(self, **_: Any) -> figures.Bundle:
        return figures.bundle(self, below=self.failures)


def styles(experiments: Sequence[Experiment]) -> Styles:
    """Return one style for each variant, to use throughout a study.

    Variants whose names agree up to the first comma, as "take, C" and "take, Fortran" do, are a family. They share a
    colour and a shape, and differ in the marker's fill and the line's dashes.
    """
    family_colours: dict[str, str] = {}
    family_shapes: dict[str, str] = {}
    family_sizes: Counter[str] = Counter()
    variant_styles: Styles = {}
    for experiment in experiments:
        for variant in experiment.provenance.variants.values():
            if variant.name in variant_styles:
                continue
            family, _, _ = variant.name.partition(", ")
            if family not in family_colours:
                family_colours[family] = _next_colour(list(family_colours.values()), is_ours=variant.needs_opstudy)
                family_shapes[family] = _SHAPES[len(family_shapes) % len(_SHAPES)]
            member = family_sizes[family] % len(_DASHES)
            family_sizes[family] += 1
            variant_styles[variant.name] = {
                "color": family_colours[family],
                "marker": MarkerStyle(family_shapes[family], _FILLS[member]),
                "linestyle": _DASHES[member],
            }
    return variant_styles


def _next_colour(taken: list[str], *, is_ours: bool) -> str:
    if is_ours and theme.OURS not in taken:
        return theme.OURS
    taken_from_palette = len(taken) - taken.count(theme.OURS)
    return theme.PALETTE[taken_from_palette % len(theme.PALETTE)]


def colors(experiments: Sequence[Experiment]) -> dict[str, str]:
    return {variant: style["color"] for variant, style in styles(experiments).items()}


def plot(
    experiment: Experiment,
    variant_styles: Styles,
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
    request = Request(experiment, cases, wording.distinct(variants), x, y, title, col, uses_callers_axes=ax is not None)
    plan = plot_plan.plan(request)
    drawn_styles = {variant: variant_styles.get(variant, _PLAIN_COPY_STYLE) for variant in plan.labels}
    with theme.applied():
        if ax is None:
            return _new_figure(plan, drawn_styles)
        return _draw_on_callers_axes(ax, plan, drawn_styles)


def _new_figure(plan: Plan, variant_styles: Styles) -> Plot:
    figure = Plot()
    row_heights = []
    for axes, (heading, cases) in zip(_add_panels(figure, plan), plan.panels.items(), strict=True):
        height = _draw_panel(axes, plan, variant_styles, heading, cases)
        if height is not None:
            row_heights.append(height)
    _lay_out(figure, plan, row_heights, _legend_styles(plan, variant_styles))
    figure.alt = plan.alt_text
    figure.failures = faults.as_html(plan.failures)
    drawing.take_literally(figure)
    return figure


def _draw_on_callers_axes(axes: Axes, plan: Plan, variant_styles: Styles) -> Any:
    """Draw the one panel with its title, legend and notes, and return the figure that the axes belong to."""
    (cases,) = plan.panels.values()
    _draw_panel(axes, plan, variant_styles, plan.title, cases)
    legend_styles = _legend_styles(plan, variant_styles)
    legend = axes.legend(_legend_lines(legend_styles), list(legend_styles), frameon=False)
    legend.set_visible(bool(legend_styles))
    notes = drawing.wrapped("\n".join(plan.notes), drawing.width_in_inches(axes))
    below_x_label: Any = ("axes fraction", axes.xaxis.label)
    axes.annotate(notes, (0, 0), (0, -6), xycoords=below_x_label, textcoords="offset points", va="top", **_NOTE_STYLE)
    drawing.take_literally(axes)
    return axes.figure


def _draw_panel(axes: Axes, plan: Plan, variant_styles: Styles, heading: str, cases: list[str]) -> float | None:
    """Draw these cases. Return the height in inches that a panel of rows needs, and None for any other panel."""
    request = plan.request
    rows = plan.rows[plan.rows["case"].isin(cases)]
    guide = _perfect_scaling(plan, cases)
    limiting_rows = plan.rows if request.panels_share_limits else rows
    values_in_view = [*limiting_rows[plot_plan.DRAWN_COLUMNS].stack().dropna(), *guide.values()]
    axes.set_title(drawing.wrapped(heading, 0.8 * drawing.width_in_inches(axes)))

    if request.is_over_accuracy:
        _set_up_value_axis(axes, plan, values_in_view)  # first, since the points' labels are placed by its limits
        plot_panels.draw_accuracy(axes, rows, variant_styles, plan.labels, str(request.x))
        return None
    if plan.has_lines:
        plot_panels.draw_lines(axes, rows, variant_styles, str(request.x))
        if guide:
            axes.plot(list(guide), list(guide.values()), **_GUIDE_STYLE)
        _set_up_value_axis(axes, plan, values_in_view)
        return None
    height = plot_panels.draw_rows(axes, rows, variant_styles, plan.labels, has_neighbours=request.uses_callers_axes)
    _set_up_value_axis(axes, plan, values_in_view)
    return height


def _set_up_value_axis(axes: Axes, plan: Plan, values: list[float]) -> None:
    """Put the values on the y axis if the plot has an `x`, and otherwise along the rows."""
    request = plan.request
    hint = f"({'higher' if request.higher_is_better else 'lower'} is better)"
    if request.x:
        plot_panels.set_up_value_axis(axes, "y", values, request.unit, f"{drawing.wrapped(plan.quantity, 2.4)}\n{hint}")
    else:
        plot_panels.set_up_value_axis(axes, "x", values, request.unit, f"{plan.quantity} {hint}")


def _perfect_scaling(plan: Plan, cases: list[str]) -> dict[int, float]:
    """Return a panel's guide to the eye, as a value for each count of threads. It is empty if the panel has none.

    Among times, it starts from the fastest variant.
    """
    request = plan.request
    if not request.is_over_threads or request.y not in ("seconds", "scaling"):
        return {}
    rows = plan.rows[plan.rows["case"].isin(cases)]
    rows = rows.assign(thread_count=[json.loads(case)["threads"] for case in rows["case"]])
    counts = sorted(set(rows.thread_count))
    timed = rows[rows.status == "ok"].dropna(subset="value")
    if timed.empty or len(counts) < 2:
        return {}
    if request.y == "scaling":
        return {count: count / min(request.experiment.provenance.thread_counts) for count in counts}
    fewest_threads, seconds = min(zip(timed.thread_count, timed.value, strict=True))
    return {count: seconds * fewest_threads / count for count in counts if count >= fewest_threads}


def _legend_styles(plan: Plan, variant_styles: Styles) -> Styles:
    """Return the legend's entries by label. Only lines need one: rows and points have their names beside them."""
    if not plan.has_lines:
        return {}
    entries = {plan.labels[variant]: style for variant, style in variant_styles.items()}
    if any(_perfect_scaling(plan, cases) for cases in plan.panels.values()):
        entries["perfect scaling"] = _GUIDE_STYLE
    return entries


def _legend_lines(legend_styles: Styles) -> list[Line2D]:
    return [Line2D([], [], **style) for style in legend_styles.values()]


def _add_panels(figure: Figure, plan: Plan) -> list[Axes]:
    """Add axes for each panel. Panels of lines stand side by side, and others one below another."""
    count = len(plan.panels)
    if not plan.has_lines:
        columns = 1
    elif count == 4:
        columns = 2
    else:
        columns = min(count, 3)
    figure.set_figwidth(WIDTH)
    share_y = plan.has_lines and plan.request.panels_share_limits
    grid = figure.subplots(math.ceil(count / columns), columns, sharey=share_y, squeeze=False)
    for spare in grid.flat[count:]:
        spare.remove()
    for axes in grid[:, 1:].flat:
        axes.yaxis.label.set_visible(False)
    return figure.axes


def _lay_out(figure: Figure, plan: Plan, row_heights: list[float], legend_styles: Styles) -> None:
    """Stack the notes, the legend, the panels and the title from the bottom up, and size the figure to hold them.

    `row_heights` are those of the rows of panels, in inches. Without them, every row has the usual height.
    """
    grid: Any = figure.axes[0].get_gridspec()
    if not row_heights:
        usual_height = PANEL_HEIGHT / 1.3 if grid.nrows * grid.ncols > 1 else PANEL_HEIGHT
        row_heights = [usual_height] * grid.nrows
    grid.set_height_ratios(row_heights)

    notes = drawing.wrapped("\n".join(plan.notes), WIDTH)
    figure.text(MARGIN, MARGIN, notes, transform=figure.dpi_scale_trans, va="bottom", **_NOTE_STYLE)
    footer_height = MARGIN + 0.95 * LINE_HEIGHT * len(notes.splitlines())
    if legend_styles:
        footer_height += _add_legend(figure, legend_styles, bottom=footer_height) + MARGIN

    title = drawing.wrapped(plan.title, 0.75 * WIDTH)
    figure.suptitle(title, x=MARGIN / WIDTH, ha="left", fontsize=theme.FONT_SIZE + 2, fontweight="bold")
    title_height = 1.3 * LINE_HEIGHT * len(title.splitlines())
    height = footer_height + sum(row_heights) + 0.75 * len(row_heights) + title_height
    figure.set_figheight(height)
    footer_share = footer_height / height
    figure.set_layout_engine("constrained", rect=(0, footer_share, 1, 1 - footer_share), w_pad=MARGIN)


def _add_legend(figure: Figure, legend_styles: Styles, *, bottom: float) -> float:
    """Add a legend, in as many columns as fit, `bottom` inches above the figure's edge. Return its height in inches."""
    longest_line = max(len(line) for label in legend_styles for line in label.split("\n"))
    column_width = 0.75 + LETTER_WIDTH * longest_line
    legend = figure.legend(
        _legend_lines(legend_styles),
        list(legend_styles),
        ncols=max(1, int(WIDTH / column_width)),
        frameon=False,
        loc="lower left",
        bbox_to_anchor=(0, bottom),
        bbox_transform=figure.dpi_scale_trans,
    )
    drawing.take_literally(figure)  # before it is measured
    return legend.get_window_extent().height / figure.dpi
