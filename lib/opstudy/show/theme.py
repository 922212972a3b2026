"""How every figure looks: its colours, its font, its log ticks and its dark theme."""

import colorsys
import contextlib
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axis import Axis
from matplotlib.colors import to_hex, to_rgb
from matplotlib.font_manager import get_font_names
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from opstudy.show import wording

# Okabe and Ito's colour-blind-safe palette, with some of Paul Tol's in place of its faint yellow.
OURS = "#D55E00"
PALETTE = ["#000000", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#332288", "#999933", "#882255"]
INK, FAINT_INK, RULE, GRID = "#222222", "#555555", "#999999", "#e6e6e6"
FONT_SIZE = 10
# An artist whose id starts with this keeps its colours in the dark theme.
KEEPS_COLOUR = "keeps-colour"

_DARK_PAPER, _DARK_INK = "#14171a", "#f0f2f4"
# The first three have the same widths, so text fits wherever the SVG is read. Matplotlib ships the last, wider one.
_FONTS = ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"]
FONT = [name for name in _FONTS if name in get_font_names()]

_SETTINGS: dict[Any, Any] = {
    "font.family": FONT,
    "font.size": FONT_SIZE,
    "axes.facecolor": "white",
    "axes.edgecolor": RULE,
    "axes.prop_cycle": cycler(color=[*PALETTE[1:], PALETTE[0]]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": FONT_SIZE,
    "axes.titleweight": "bold",
    "grid.color": GRID,
    "svg.fonttype": "none",
    "svg.hashsalt": "opstudy",
}


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Draw in the house style. The user's own style is back afterwards."""
    with style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser draws the text, with its own fonts
        yield


def style_sheet(svg: str) -> str:
    """CSS for the font, and for a dark counterpart of each colour in the SVG."""
    rules = [f"svg{{fill:{_DARK_INK}}}", f"[id^={KEEPS_COLOUR}]{{fill:#000}}"]  # matplotlib leaves black fills unsaid
    for part, colour in sorted(set(re.findall(r"(fill|stroke): (#[0-9a-f]{6})", svg))):
        if (dark := _in_the_dark(colour)) != colour:
            rules.append(f'[style*="{part}: {colour}"]:not([id^={KEEPS_COLOUR}] *){{{part}:{dark}!important}}')
    font = f"text{{font-family:{','.join(_FONTS)},sans-serif}}"
    return f"{font}@media screen and (prefers-color-scheme:dark){{{''.join(rules)}}}"


def _in_the_dark(colour: str) -> str:
    """Greys are reversed, and dark colours are made lighter."""
    red, green, blue = to_rgb(colour)
    hue, lightness, saturation = colorsys.rgb_to_hls(red, green, blue)
    if max(red, green, blue) - min(red, green, blue) < 0.06:
        return to_hex(tuple(lightness * np.array(to_rgb(_DARK_PAPER)) + (1 - lightness) * np.array(to_rgb(_DARK_INK))))
    if 0.2126 * red + 0.7152 * green + 0.0722 * blue < 0.4:
        return to_hex(colorsys.hls_to_rgb(hue, 0.45 + lightness / 3, 0.7 * saturation))
    return colour


class LogTicks(LogLocator):
    """Round values on a log axis, as many as its length has room for."""

    def __init__(self, base: int = 10) -> None:
        super().__init__(base)
        self.base = base

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        width, height = axis.axes.bbox.size / axis.figure.dpi
        room = max(3, int(width / 0.7 if axis.axis_name == "x" else height / 0.3))
        if high / low < 4 or low <= 0:
            return list(MaxNLocator(min(room, 6) - 1, steps=[1, 2, 5, 10]).tick_values(low, high))
        exponents = range(math.floor(math.log(low, self.base)), math.ceil(math.log(high, self.base)) + 1)
        finest = (1, 2, 3, 5) if high / low < 15 else (1, 2, 5)
        for steps in [finest, (1, 3), (1,)] if self.base == 10 else [(1,)]:
            ticks = [step * float(self.base) ** exponent for exponent in exponents for step in steps]
            if (inside := sum(low <= tick <= high for tick in ticks)) <= room:
                return ticks
        return [float(self.base) ** exponent for exponent in exponents if exponent % math.ceil(inside / room) == 0]


def label_log_axis(axis: Axis, column: str) -> None:
    """Plain tick labels, in the unit that the end of the column's name gives, as in `Study.table`."""
    unit = wording.unit(column)
    show = _plain if unit is wording.number else wording.size if unit is wording.peak else unit
    if isinstance(axis.get_major_locator(), LogLocator):
        axis.set_major_locator(LogTicks(2 if show is wording.size else 10))
    axis.set_major_formatter(FuncFormatter(lambda value, _: re.sub(r"(\.\d*[1-9])0+\b|\.0+\b", r"\1", show(value))))
    axis.set_minor_locator(NullLocator())


def _plain(value: float) -> str:
    return f"{value:,.8f}".rstrip("0").rstrip(".") if 1e-5 <= value < 1e10 else f"{value:g}"
