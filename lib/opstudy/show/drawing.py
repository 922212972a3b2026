"""Give a figure the house style, and turn it into SVG. It is drawn once, and scrolls in its own box on a phone."""

import io
import re
import textwrap
import warnings
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.category import StrCategoryLocator
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

from opstudy.errors import UsageError
from opstudy.show import theme
from opstudy.system.privacy import scrub, scrub_markup

if TYPE_CHECKING:
    import seaborn.objects as so

# In inches.
WIDTH, PANEL_HEIGHT, MARGIN, LINE, LETTER = 7.2, 3.0, 0.08, 0.2, 0.078
_NO_METADATA = dict.fromkeys(["Date", "Creator", "Format", "Type"])


def wrapped(text: str, inches: float) -> str:
    """It is scrubbed first, since a private path that is broken would no longer be recognised."""
    return "\n".join(textwrap.fill(line, max(8, int(inches / LETTER))) for line in scrub(text).split("\n"))


def take_literally(part: Figure | Axes) -> None:
    """Matplotlib would read what stands between two dollar signs in a name as mathematics."""
    for axes in part.findobj(Axes):
        axes.get_xticklabels(), axes.get_yticklabels()  # ticks are made when first asked for
    for text in part.findobj(Text):
        text.set_parse_math(False)


def svg(figure: Figure) -> str:
    """The figure with a dark theme of its own. Its background is opaque, so it can be read on any page."""
    file = io.StringIO()
    with theme.applied():
        # Seaborn puts its legend outside the figure, and a user's own layout may leave labels there.
        crop = None if hasattr(figure, "alt") else "tight"
        figure.savefig(file, format="svg", dpi=150, facecolor="white", metadata=_NO_METADATA, bbox_inches=crop)
    text = scrub_markup(file.getvalue())
    # Drop what matplotlib repeats and nobody sees.
    text = re.sub(r"""; font-family: [^;"]*| id="\w+_\d+"| transform="rotate\(-?0 [^)]*\)\"""", "", text)
    text = re.sub(r"<[^>]+>", lambda tag: re.sub(r"(\.\d{3})\d+", r"\1", " ".join(tag[0].split())), text)
    text = re.sub(r">\s*\n\s*<", "><", text[text.index("<svg") :])
    return text.replace("</style>", f"{theme.style_sheet(text)}</style>", 1)


def house_figure(drawn: Any) -> Figure:
    """A notebook's own seaborn Plot or grid, or matplotlib figure or axes, whatever style it was drawn in."""
    import matplotlib.pyplot as plt
    import seaborn.objects as so

    with theme.applied():
        if isinstance(drawn, so.Plot):
            figure = _from_seaborn(drawn)
        elif isinstance(getattr(drawn, "figure", None), Figure):
            figure = drawn.figure
            plt.close(figure)  # or pyplot would show it again at the end of the cell
        else:
            kinds = "a seaborn Plot or grid, or a matplotlib figure or axes"
            raise UsageError(f"a caption needs {kinds}, not a {type(drawn).__name__}")
        for number, axes in enumerate(figure.axes):
            axes.set_facecolor("white")
            axes.tick_params(which="both", color=theme.RULE, labelcolor=theme.INK, grid_color=theme.GRID)
            axes.tick_params(which="both", labelsize=theme.FONT_SIZE)
            axes.spines[:].set_color(theme.RULE)
            axes.title.set_fontweight("bold")
            for axis in (axes.xaxis, axes.yaxis):
                if isinstance(axis.get_major_formatter(), LogFormatter):
                    theme.label_log_axis(axis, axis.get_label_text())
            # Colours that a colour bar explains, and the text on them, must not change in the dark theme.
            mapped = [each for each in [*axes.collections, *axes.images] if each.get_array() is not None]
            for place, artist in enumerate([*mapped, *axes.texts] if mapped else []):
                artist.set_gid(f"{theme.KEEPS_COLOUR}-{number}-{place}")
        for text in figure.findobj(Text):
            text.set(text=scrub(text.get_text()), fontsize=theme.FONT_SIZE, fontfamily=theme.FONT)
    return figure


def _from_seaborn(plot: "so.Plot") -> Figure:
    """Seaborn has no public way to ask a Plot for its columns or its scales, so this reads its private ones."""
    import seaborn.objects as so

    warnings.filterwarnings("ignore", "The copy keyword is deprecated")  # seaborn passes it to pandas
    # Seaborn 0.13 misplaces a given `ymin` and `ymax` on a log axis: it undoes a logarithm that it never took.
    # Such an axis is therefore drawn linear, and gets its scale afterwards.
    deferred = {
        name: so.Plot(x=[0.5]).scale(x=scale).on(Figure()).plot()._scales["x"]._matplotlib_scale
        for name in "xy"
        if {f"{name}min", f"{name}max"} & set(plot._variables)
        and isinstance(scale := plot._scales.get(name), str | so.Continuous)
    }
    figure = Figure()
    style = {**mpl.rcParams, "axes.grid": True, **plot._theme}
    plot.scale(**dict.fromkeys(deferred, so.Continuous())).theme(style).on(figure).plot()
    heights: dict[int, float] = {}
    for axes in figure.axes:
        axes.set(**{f"{name}scale": scale for name, scale in deferred.items()})
        row = axes.get_subplotspec().rowspan.start  # type: ignore[union-attr]
        heights[row] = max(heights.get(row, 0), _height(axes) or PANEL_HEIGHT / (1.4 if figure.axes[1:] else 1))
    for axes in figure.axes:  # a shared axis has its scale only now
        for name, axis in [("x", axes.xaxis), ("y", axes.yaxis)]:
            if isinstance(axis.get_major_formatter(), LogFormatter):
                theme.label_log_axis(axis, plot._data.names.get(name) or "")
    for legend in figure.legends:
        legend.set_frame_on(False)
    figure.set_size_inches(WIDTH - 1.2 * bool(figure.legends), sum(heights.values()) + 0.3 * len(heights) + 0.4)
    figure.set_layout_engine("constrained")
    take_literally(figure)
    return figure


def _height(axes: Axes) -> float:
    """What a panel's named rows need, once their names are wrapped. It is zero if it has none."""
    if not isinstance(axes.yaxis.get_major_locator(), StrCategoryLocator):
        return 0
    ticks = list(axes.get_yticks())
    names = [wrapped(name, 2.8) for name in axes.yaxis.get_major_formatter().format_ticks(ticks)]
    axes.yaxis.set_major_formatter(lambda tick, _: dict(zip(ticks, names, strict=True)).get(tick, ""))
    return max(0.7, len(names) * LINE * (1.2 + 0.7 * max((name.count("\n") for name in names), default=0)))
