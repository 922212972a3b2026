"""A figure as a notebook stores it, and a stored image as a page shows it. Importing this loads no plotting library."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SVG = "image/svg+xml"
IMAGE_TYPES = (SVG, "image/png", "image/jpeg")
_PHONE = "screen and (max-width: 40rem)"

Bundle = tuple[dict[str, Any], dict[str, Any]]


@dataclass(frozen=True, repr=False)
class Captioned:
    figure: "Figure"
    caption: str

    def __repr__(self) -> str:
        return self.caption

    def _repr_mimebundle_(self, **_: Any) -> Bundle:
        return bundle(self.figure, self.caption)


def captioned(drawing: Any, caption: str) -> Captioned:
    """`drawing` is a seaborn Plot or grid, or a matplotlib figure or axes."""
    from matplotlib.figure import Figure

    if hasattr(drawing, "on"):
        figure = Figure(figsize=(7, 4), layout="constrained")
        drawing.on(figure).plot()
        return Captioned(figure, caption)
    return Captioned(drawing.figure, caption)


def bundle(figure: "Figure", caption: str = "") -> Bundle:
    """The data and the metadata of a notebook output that shows the figure."""
    alt = getattr(figure, "alt", "") or caption
    return {SVG: svg(figure), "text/plain": alt}, {SVG: {"alt": alt, "caption": caption}}


def picture(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Markup:
    """HTML for the image in a notebook output, without its caption. It is empty if the output has no image."""
    kind = next((kind for kind in IMAGE_TYPES if kind in data), None)
    if kind is None:
        return Markup()
    about = metadata.get(kind, {})
    image = Markup('<img src="{}" alt="{}">').format(_data_uri(kind, data[kind]), about.get("alt") or "A plot")
    if "narrow" not in about:
        return image
    source = Markup('<source media="{}" srcset="{}">').format(_PHONE, _data_uri(SVG, about["narrow"]))
    return Markup("<picture>{}{}</picture>").format(source, image)


def _data_uri(kind: str, content: str | list[str]) -> str:
    text = "".join(content)  # a notebook's file holds it as a list of lines
    encoded = base64.b64encode(text.encode()).decode() if kind == SVG else "".join(text.split())
    return f"data:{kind};base64,{encoded}"


def svg(figure: "Figure") -> str:
    import matplotlib as mpl

    text = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opstudy"}):
        metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=metadata, bbox_inches="tight")
    return text.getvalue()
