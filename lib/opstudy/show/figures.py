"""A figure as a notebook stores it, and a stored image as a page shows it. Importing this loads no plotting library."""

import base64
import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from opstudy.system.privacy import scrub, scrub_markup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SVG = "image/svg+xml"
IMAGE_TYPES = (SVG, "image/png", "image/jpeg")
_MOST_LABELS = 12

Bundle = tuple[dict[str, Any], dict[str, Any]]


@dataclass(frozen=True, repr=False)
class Captioned:
    """A figure that shows itself in a notebook, above its caption."""

    figure: "Figure"
    caption: str

    def __repr__(self) -> str:
        return self.caption

    def _repr_mimebundle_(self, **_: Any) -> Bundle:
        return bundle(self.figure, self.caption)


def captioned(drawn: Any, caption: str) -> Captioned:
    """Give a seaborn Plot or grid, or a matplotlib figure or axes, the house style and a caption."""
    from opstudy.show import drawing

    return Captioned(drawing.house_figure(drawn), caption)


def bundle(figure: "Figure", caption: str = "", below: str = "") -> Bundle:
    """The data and the metadata of a notebook output that shows the figure, with some HTML `below` it."""
    from opstudy.show import drawing

    metadata = {SVG: {"alt": scrub(getattr(figure, "alt", "") or caption), "caption": scrub(caption)}}
    data = {SVG: drawing.svg(figure), "text/plain": metadata[SVG]["alt"]}
    if caption or below:  # JupyterLab shows no metadata, so a caption needs HTML
        layout = Markup('<figure style="margin: 0; max-width: 720px">{}<figcaption>{}</figcaption></figure>')
        data["text/html"] = str(layout.format(picture(data, metadata), scrub(caption))) + scrub_markup(below)
    return data, metadata


def picture(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Markup:
    """HTML for the image in a notebook output, without its caption. It is empty if the output has no image."""
    kind = next((kind for kind in IMAGE_TYPES if kind in data), None)
    if kind is None:
        return Markup()
    text = "".join(data[kind])  # a notebook's file holds it as a list of lines
    encoded = base64.b64encode(text.encode()).decode() if kind == SVG else "".join(text.split())
    alt = metadata.get(kind, {}).get("alt") or "A plot"
    if kind == SVG and alt == metadata.get(kind, {}).get("caption"):  # a caption need not say what is drawn
        alt = f"{alt.strip()} {_labels(text)}".strip()
    return Markup('<img src="data:{};base64,{}" alt="{}">').format(kind, encoded, alt)


def _labels(svg: str) -> str:
    """The words in a drawing, for a reader who cannot see it."""
    texts = (html.unescape(text).strip() for text in re.findall(r"<text\b[^>]*>([^<]+)</text>", svg))
    words = list(dict.fromkeys(text for text in texts if re.search(r"[^\W\d_]{2}", text)))
    return f"Its labels are: {'; '.join(words[:_MOST_LABELS])}." if words else ""
