"""Give the house style to a figure that a notebook drew itself, with seaborn or matplotlib."""

import warnings
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import seaborn.objects as so
from matplotlib.axes import Axes
from matplotlib.category import StrCategoryLocator
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

from opstudy.errors import UsageError
from opstudy.show import drawing, theme
from opstudy.system.privacy import scrub

# In inches.
_LEGEND_WIDTH = 1.2
_ROW_NAME_WIDTH = 2.8


def house_figure(drawn: Any) -> Figure:
    """Return a seaborn Plot or grid, or a matplotlib figure or axes, as a figure in the house style."""
    with theme.applied():
        figure = _figure_of(drawn)
        for number, axes in enumerate(figure.axes):
            _restyle(axes)
            _protect_mapped_colours(axes, number)
        for text in figure.findobj(Text):
            text.set(text=scrub(text.get_text()), fontsize=theme.FONT_SIZE, fontfamily=theme.FONT)
    return figure


def _figure_of(drawn: Any) -> Figure:
    if isinstance(drawn, so.Plot):
        return _draw_seaborn_plot(drawn)
    if not isinstance(getattr(drawn, "figure", None), Figure):
        kinds = "a seaborn Plot or grid, or a matplotlib figure or axes"
        raise UsageError(f"a caption needs {kinds}, not a {type(drawn).__name__}")
    plt.close(drawn.figure)  # or pyplot would show it again at the end of the cell
    return drawn.figure


def _restyle(axes: Axes) -> None:
    axes.set_facecolor("white")
    axes.tick_params(which="both", color=theme.RULE, labelcolor=theme.INK, grid_color=theme.GRID)
    axes.tick_params(which="both", labelsize=theme.FONT_SIZE)
    axes.spines[:].set_color(theme.RULE)
    axes.title.set_fontweight("bold")
    for axis in (axes.xaxis, axes.yaxis):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            theme.label_log_axis(axis, axis.get_label_text())


def _protect_mapped_colours(axes: Axes, axes_number: int) -> None:
    """Keep the dark theme from changing colours that a colour bar explains, and the text on them."""
    mapped = [artist for artist in [*axes.collections, *axes.images] if artist.get_array() is not None]
    if mapped:
        for number, artist in enumerate([*mapped, *axes.texts]):
            artist.set_gid(f"{theme.KEEPS_COLOUR}-{axes_number}-{number}")


def _draw_seaborn_plot(plot: so.Plot) -> Figure:
    """Draw a Plot on a new figure. Its columns and scales can be read only from its private attributes."""
    warnings.filterwarnings("ignore", "The copy keyword is deprecated")  # seaborn passes it to pandas
    deferred_scales = _scales_to_defer(plot)
    figure = Figure()
    style = {**mpl.rcParams, "axes.grid": True, **plot._theme}
    plot.scale(**dict.fromkeys(deferred_scales, so.Continuous())).theme(style).on(figure).plot()
    for axes in figure.axes:
        axes.set(**{f"{name}scale": scale for name, scale in deferred_scales.items()})
    for axes in figure.axes:  # in a second loop, since a shared axis has its scale only when all have
        for name, axis in [("x", axes.xaxis), ("y", axes.yaxis)]:
            if isinstance(axis.get_major_formatter(), LogFormatter):
                theme.label_log_axis(axis, plot._data.names.get(name) or "")
    for legend in figure.legends:
        legend.set_frame_on(False)
    _lay_out(figure)
    drawing.take_literally(figure)
    return figure


def _scales_to_defer(plot: so.Plot) -> dict[str, Any]:
    """Return matplotlib's scale for each axis that has to be drawn linear, and to get its scale afterwards.

    Seaborn 0.13 misplaces a given `ymin` and `ymax` on a log axis: it undoes a logarithm that it never took.
    """
    scales = {}
    for name in ("x", "y"):
        has_interval = f"{name}min" in plot._variables or f"{name}max" in plot._variables
        scale = plot._scales.get(name)
        if has_interval and isinstance(scale, str | so.Continuous):
            sample = so.Plot(x=[0.5]).scale(x=scale).on(Figure()).plot()
            scales[name] = sample._scales["x"]._matplotlib_scale
    return scales


def _lay_out(figure: Figure) -> None:
    """Size the figure so that each row of panels is as high as its highest needs."""
    usual_height = drawing.PANEL_HEIGHT / 1.4 if len(figure.axes) > 1 else drawing.PANEL_HEIGHT
    row_heights: dict[int, float] = {}
    for axes in figure.axes:
        has_named_rows = isinstance(axes.yaxis.get_major_locator(), StrCategoryLocator)
        height = _wrap_row_names(axes) if has_named_rows else usual_height
        row = axes.get_subplotspec().rowspan.start  # type: ignore[union-attr]
        row_heights[row] = max(row_heights.get(row, 0), height)
    width = drawing.WIDTH - _LEGEND_WIDTH if figure.legends else drawing.WIDTH
    figure.set_size_inches(width, sum(row_heights.values()) + 0.3 * len(row_heights) + 0.4)
    figure.set_layout_engine("constrained")


def _wrap_row_names(axes: Axes) -> float:
    """Wrap the names on the y axis, and return the height in inches that the panel then needs."""
    ticks = list(axes.get_yticks())
    names = [drawing.wrapped(name, _ROW_NAME_WIDTH) for name in axes.yaxis.get_major_formatter().format_ticks(ticks)]
    names_by_tick = dict(zip(ticks, names, strict=True))
    axes.yaxis.set_major_formatter(lambda tick, _: names_by_tick.get(tick, ""))
    most_extra_lines = max((name.count("\n") for name in names), default=0)
    return max(0.7, len(names) * drawing.LINE_HEIGHT * (1.2 + 0.7 * most_extra_lines))
