"""A notebook's Markdown as HTML. Import this only where it is needed: nbconvert takes up to two seconds to import."""

from typing import Any

from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath


class _Renderer(IPythonRenderer):
    def heading(self, text: str, level: int, **_: Any) -> str:
        """Write a heading one level down, under the study's title. It has no id, which could clash between studies."""
        tag = f"h{min(level + 1, 6)}"
        return f"<{tag}>{text}</{tag}>\n"


def as_html(markdown: str, attachments: dict[str, dict[str, str]] | None = None) -> Markup:
    renderer = _Renderer(escape=True, attachments=attachments)
    return Markup(MarkdownWithMath(renderer=renderer).render(markdown))
