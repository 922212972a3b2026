"""How every figure looks: its colours, its font, its log ticks and its dark theme."""

import colorsys
import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator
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
OURS = "#D55E00"  # for opstudy's kernels
PALETTE = ["#000000", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#332288", "#999933", "#882255"]
INK = "#222222"
FAINT_INK = "#555555"
RULE = "#999999"
GRID = "#e6e6e6"
FONT_SIZE = 10
# An artist whose id starts with this keeps its colours in the dark theme.
KEEPS_COLOUR = "keeps-colour"

_DARK_PAPER = "#14171a"
_DARK_INK = "#f0f2f4"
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
    """Draw in the house style. The user's style is back afterwards."""
    with style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser draws the text, with its own fonts
        yield


def style_sheet(svg: str) -> str:
    """Return CSS for the font, and for a dark counterpart of each colour in the SVG."""
    # Matplotlib leaves black fills unsaid, so these two rules set the default.
    dark_rules = [f"svg{{fill:{_DARK_INK}}}", f"[id^={KEEPS_COLOUR}]{{fill:#000}}"]
    for attribute, colour in sorted(set(re.findall(r"(fill|stroke): (#[0-9a-f]{6})", svg))):
        counterpart = _dark_counterpart(colour)
        if counterpart != colour:
            selector = f'[style*="{attribute}: {colour}"]:not([id^={KEEPS_COLOUR}] *)'
            dark_rules.append(f"{selector}{{{attribute}:{counterpart}!important}}")
    font_rule = f"text{{font-family:{','.join(_FONTS)},sans-serif}}"
    return f"{font_rule}@media screen and (prefers-color-scheme:dark){{{''.join(dark_rules)}}}"


def _dark_counterpart(colour: str) -> str:
    """Return what a colour becomes in the dark theme. Greys are reversed, and dark colours are made lighter."""
    red, green, blue = to_rgb(colour)
    hue, lightness, saturation = colorsys.rgb_to_hls(red, green, blue)
    is_grey = max(red, green, blue) - min(red, green, blue) < 0.06
    if is_grey:
        paper, ink = np.array(to_rgb(_DARK_PAPER)), np.array(to_rgb(_DARK_INK))
        return to_hex(tuple(lightness * paper + (1 - lightness) * ink))
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    if luminance < 0.4:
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
        most_ticks = _most_ticks(axis)
        if high / low < 4 or low <= 0:  # so narrow a range is almost linear
            return list(MaxNLocator(min(most_ticks, 6) - 1, steps=[1, 2, 5, 10]).tick_values(low, high))

        exponents = range(math.floor(math.log(low, self.base)), math.ceil(math.log(high, self.base)) + 1)
        for multiples in self._multiples_to_try(high / low):
            ticks = [multiple * float(self.base) ** exponent for exponent in exponents for multiple in multiples]
            visible_count = sum(low <= tick <= high for tick in ticks)
            if visible_count <= most_ticks:
                return ticks
        # Even the powers alone are too many, so some are skipped.
        stride = math.ceil(visible_count / most_ticks)
        return [float(self.base) ** exponent for exponent in exponents if exponent % stride == 0]

    def _multiples_to_try(self, range_ratio: float) -> list[tuple[int, ...]]:
        """Return the choices of which multiples of each power get a tick, from the most ticks to the fewest."""
        if self.base != 10:
            return [(1,)]
        finest = (1, 2, 3, 5) if range_ratio < 15 else (1, 2, 5)
        return [finest, (1, 3), (1,)]


def _most_ticks(axis: Any) -> int:
    width, height = axis.axes.bbox.size / axis.figure.dpi  # in inches
    return max(3, int(width / 0.7 if axis.axis_name == "x" else height / 0.3))


def label_log_axis(axis: Axis, column: str) -> None:
    """Give a log axis plain tick labels, in the unit that the end of the column's name gives, as in `Study.table`."""
    write = _tick_writer(column)
    if isinstance(axis.get_major_locator(), LogLocator):
        axis.set_major_locator(LogTicks(2 if write is wording.size else 10))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _without_trailing_zeros(write(value))))
    axis.set_minor_locator(NullLocator())


def _tick_writer(column: str) -> Callable[[float], str]:
    write = wording.unit(column)
    if write is wording.number:
        return _plain_number
    if write is wording.peak:  # a tick is exact, and never "under 256 KiB"
        return wording.size
    return write


def _plain_number(value: float) -> str:
    if 1e-5 <= value < 1e10:
        return f"{value:,.8f}".rstrip("0").rstrip(".")
    return f"{value:g}"


def _without_trailing_zeros(text: str) -> str:
    """Turn "2.50 ms" into "2.5 ms", and "1.00×" into "1×"."""
    return re.sub(r"(\.\d*[1-9])0+\b|\.0+\b", r"\1", text)
