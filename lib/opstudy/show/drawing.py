"""Turn what seaborn or matplotlib drew into a figure in the house style, and that into SVG."""

import copy
import io
import re
from typing import Any

import matplotlib.pyplot as plt
import seaborn.objects as so
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.scale import ScaleBase
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

from opstudy.errors import UsageError
from opstudy.show import layout, theme
from opstudy.system.privacy import scrub_markup


def house_figure(drawing: Any, *, literal: bool = False) -> Figure:
    """`drawing` is a seaborn Plot or grid, or a matplotlib figure or axes."""
    with theme.applied():
        if isinstance(drawing, so.Plot):
            figure = _drawn(drawing)
        elif isinstance(getattr(drawing, "figure", None), Figure):
            figure = drawing.figure
            plt.close(figure)  # or pyplot would show it again at the end of the cell
        else:
            kinds = "a seaborn Plot or grid, or a matplotlib figure or axes"
            raise UsageError(f"a caption needs {kinds}, not a {type(drawing).__name__}")
        layout.restyle(figure)
        if literal or isinstance(drawing, so.Plot):
            take_literally(figure)
        layout.fit(figure, layout.WIDE)
    return figure


def take_literally(part: Figure | Axes) -> None:
    """Matplotlib would read what stands between two dollar signs in a name as mathematics."""
    for axes in part.findobj(Axes):
        axes.get_xticklabels(), axes.get_yticklabels()  # ticks are made when first asked for
    for text in part.findobj(Text):
        text.set_parse_math(False)


def svg(figure: Figure, *, narrow: bool = False) -> str:
    """The figure with a dark theme of its own. Its background is opaque, so it can be read on any page."""
    file = io.StringIO()
    with theme.applied():
        if narrow:
            figure = copy.deepcopy(figure)
            layout.fit(figure, layout.NARROW)
        figure.savefig(file, format="svg", dpi=150, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    text = _compact(scrub_markup(file.getvalue()))
    return text.replace("</style>", f"{theme.style_sheet(text)}</style>", 1)


def _drawn(plot: so.Plot) -> Figure:
    """Seaborn has no public way to ask a Plot for its columns or its scales, so this reads its private ones."""
    # Seaborn 0.13 misplaces a given `ymin` and `ymax` on a log axis: it undoes a logarithm that it never took.
    # Such an axis is therefore drawn linear, and gets its scale afterwards.
    deferred = {
        name: scale
        for name in "xy"
        if {f"{name}min", f"{name}max"} & set(plot._variables)
        and isinstance(scale := plot._scales.get(name), str | so.Continuous)
    }
    figure = Figure()
    plot.scale(**dict.fromkeys(deferred, so.Continuous())).on(figure).plot()
    for axes in figure.axes:
        for name, scale in deferred.items():
            axes.set(**{f"{name}scale": _matplotlib_scale(scale)})
    for axes in figure.axes:
        for name, axis in [("x", axes.xaxis), ("y", axes.yaxis)]:
            if isinstance(axis.get_major_formatter(), LogFormatter):
                theme.label_log_axis(axis, plot._data.names.get(name) or "")
    return figure


def _matplotlib_scale(scale: str | so.Continuous) -> ScaleBase:
    return so.Plot(x=[0.5]).scale(x=scale).on(Figure()).plot()._scales["x"]._matplotlib_scale


def _compact(text: str) -> str:
    """Drop what matplotlib repeats and nobody sees. A page holds two SVGs for each of its plots."""
    text = re.sub(r"""; font-family: [^;"]*| id="\w+_\d+"| transform="rotate\(-?0 [^)]*\)\"""", "", text)
    text = re.sub(r"<[^>]+>", lambda tag: re.sub(r"(\.\d{3})\d+", r"\1", " ".join(tag[0].split())), text)
    return re.sub(r">\s*\n\s*<", "><", text[text.index("<svg") :])
