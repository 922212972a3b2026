"""The sizes of a figure, its text, and its SVG. It is drawn at one size, and scrolls in its own box on a phone."""

import io
import re
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from opstudy.show import theme
from opstudy.system.privacy import scrub, scrub_markup

# In inches.
WIDTH = 7.2
PANEL_HEIGHT = 3.0
MARGIN = 0.08
LINE_HEIGHT = 0.2
LETTER_WIDTH = 0.078

_NO_METADATA = dict.fromkeys(["Date", "Creator", "Format", "Type"])


def wrapped(text: str, inches: float) -> str:
    """Wrap text to this width. It is scrubbed first, since a private path that is broken would not be recognised."""
    letters = max(8, int(inches / LETTER_WIDTH))
    return "\n".join(textwrap.fill(line, letters) for line in scrub(text).split("\n"))


def width_in_inches(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def take_literally(part: Figure | Axes) -> None:
    """Stop matplotlib from reading what stands between two dollar signs in a name as mathematics."""
    for axes in part.findobj(Axes):  # ticks are made when they are first asked for
        axes.get_xticklabels()
        axes.get_yticklabels()
    for text in part.findobj(Text):
        text.set_parse_math(False)


def svg(figure: Figure) -> str:
    """Return the figure as SVG, with a dark theme built in. Its background is opaque, so it can be read on any page."""
    # Our plots, which have alt text, are laid out to fit. Seaborn puts its legend outside the figure, and a user's
    # layout may leave labels there.
    crop = None if hasattr(figure, "alt") else "tight"
    file = io.StringIO()
    with theme.applied():
        figure.savefig(file, format="svg", dpi=150, facecolor="white", metadata=_NO_METADATA, bbox_inches=crop)
    text = _minified(scrub_markup(file.getvalue()))
    return text.replace("</style>", f"{theme.style_sheet(text)}</style>", 1)


def _minified(svg: str) -> str:
    """Drop what matplotlib repeats and nobody sees: fonts, ids, rotations by zero, decimals and white space."""
    svg = re.sub(r"""; font-family: [^;"]*| id="\w+_\d+"| transform="rotate\(-?0 [^)]*\)\"""", "", svg)
    svg = re.sub(r"<[^>]+>", _minified_tag, svg)
    return re.sub(r">\s*\n\s*<", "><", svg[svg.index("<svg") :])


def _minified_tag(tag: re.Match[str]) -> str:
    on_one_line = " ".join(tag[0].split())
    return re.sub(r"(\.\d{3})\d+", r"\1", on_one_line)
