"""A figure as a notebook stores it, and a stored image as a page shows it. Importing this loads no plotting library."""

import base64
import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from opstudy.show import wording
from opstudy.system.privacy import scrub, scrub_markup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SVG = "image/svg+xml"
IMAGE_TYPES = (SVG, "image/png", "image/jpeg")
_MOST_LABELS = 12
_CAPTIONED_FIGURE = Markup('<figure style="margin: 0; max-width: 720px">{}<figcaption>{}</figcaption></figure>')

Bundle = tuple[dict[str, Any], dict[str, Any]]  # the data and the metadata of a notebook output, by MIME type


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
    from opstudy.show import restyling

    return Captioned(restyling.house_figure(drawn), caption)


def bundle(figure: "Figure", caption: str = "", below: str = "") -> Bundle:
    """Return a notebook output that shows the figure, with some HTML `below` it."""
    from opstudy.show import drawing

    alt_text = scrub(getattr(figure, "alt", "") or caption)
    data = {SVG: drawing.svg(figure), "text/plain": alt_text}
    metadata = {SVG: {"alt": alt_text, "caption": scrub(caption)}}
    if caption or below:  # JupyterLab shows no metadata, so a caption needs HTML
        figure_html = _CAPTIONED_FIGURE.format(picture(data, metadata), scrub(caption))
        data["text/html"] = str(figure_html) + scrub_markup(below)
    return data, metadata


def picture(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Markup:
    """Return an <img> of the image in a notebook output, without its caption, or nothing if it has no image."""
    image_type = next((image_type for image_type in IMAGE_TYPES if image_type in data), None)
    if image_type is None:
        return Markup()
    content = "".join(data[image_type])  # a notebook's file holds it as a list of lines
    description = metadata.get(image_type, {})
    alt_text = description.get("alt") or "A plot"
    if image_type == SVG:
        encoded = base64.b64encode(content.encode()).decode()
        if alt_text == description.get("caption"):  # a caption need not say what is drawn
            alt_text = f"{alt_text.strip()} {_describe_labels(content)}".strip()
    else:
        encoded = "".join(content.split())  # it is stored in base 64 already
    return Markup('<img src="data:{};base64,{}" alt="{}">').format(image_type, encoded, alt_text)


def _describe_labels(svg: str) -> str:
    """Return a sentence that lists the words in a drawing, for a reader who cannot see it."""
    texts = [html.unescape(text).strip() for text in re.findall(r"<text\b[^>]*>([^<]+)</text>", svg)]
    labels = wording.distinct(text for text in texts if re.search(r"[^\W\d_]{2}", text))  # two letters, so no number
    if not labels:
        return ""
    return f"Its labels are: {'; '.join(labels[:_MOST_LABELS])}."
