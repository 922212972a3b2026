"""A figure as a notebook cell shows it: SVG, with a caption that is also its alt text."""

import io
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Captioned:
    figure: Figure
    caption: str

    def __repr__(self) -> str:
        return self.caption

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict, dict]:
        about = {"alt": getattr(self.figure, "alt", "") or self.caption, "caption": self.caption}
        return {"image/svg+xml": svg(self.figure), "text/plain": self.caption}, {"image/svg+xml": about}


def captioned(drawing: Any, caption: str) -> Captioned:
    """`drawing` is a seaborn Plot or grid, or a matplotlib figure or axes."""
    if hasattr(drawing, "on"):
        figure = Figure(figsize=(7, 4), layout="constrained")
        drawing.on(figure).plot()
        return Captioned(figure, caption)
    return Captioned(drawing.figure, caption)


def svg(figure: Figure) -> str:
    text = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opstudy"}):
        metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=metadata, bbox_inches="tight")
    return text.getvalue()
