"""A notebook's cells as the blocks of a page: prose, code, figures and outputs, none of them huge."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bs4 import BeautifulSoup
from markupsafe import Markup

from opstudy.show import figures

# The most that a page shows of one cell's outputs.
_MOST_OUTPUTS = 50
_MOST_LINES = 100
_MOST_TEXT = 10_000
_MOST_HTML = 1_000_000
_MOST_IN_ALL = 5_000_000
_SHORT_CELL = 12  # lines
_WHERE_WHOLE = "The stored run’s notebook.ipynb has all of it."


@dataclass(frozen=True)
class Block:
    kind: str  # "html", "figure", "text", "note", "code" (folded) or "example" (code in view)
    content: str
    caption: str = ""


def blocks(cells: Iterable[Mapping[str, Any]]) -> list[Block]:
    """Code stays in its place, beside its prose. Neighbouring cells of code share one fold."""
    found = (block for cell in cells for block in _cell(cell))
    merged = []
    for kind, group in itertools.groupby(found, key=lambda block: block.kind):
        if kind == "code":
            code = "\n\n".join(block.content for block in group)
            merged.append(Block("code", code, ", ".join(re.findall(r"^(?:def|class) (\w+)", code, re.MULTILINE))))
        else:
            merged += group
    return merged


def figure(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Block | None:
    picture = figures.picture(data, metadata)
    captions = [metadata.get(kind, {}).get("caption") for kind in figures.IMAGE_TYPES]
    return Block("figure", picture, next(filter(None, captions), "")) if picture else None


def markdown(text: str, attachments: dict[str, dict[str, str]] | None = None) -> Markup:
    # nbconvert takes up to two seconds to import, and results that are shown in a notebook do not need it.
    from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

    class Renderer(IPythonRenderer):
        def heading(self, text: str, level: int, **_: Any) -> str:
            """One level down, under the study's title, and without ids, which would clash between studies."""
            return f"<h{min(level + 1, 6)}>{text}</h{min(level + 1, 6)}>\n"

    return Markup(MarkdownWithMath(renderer=Renderer(escape=True, attachments=attachments)).render(text))


def _cell(cell: Mapping[str, Any]) -> Iterator[Block]:
    if cell["cell_type"] == "markdown":
        yield Block("html", markdown(cell["source"], cell.get("attachments")))
    elif cell["cell_type"] == "code" and cell["source"].strip():
        outputs = list(_limited(_outputs(cell.get("outputs", []))))
        # A bare value, such as a small tensor, means nothing without the line that gave it.
        is_example = any(block.kind == "text" for block in outputs) and cell["source"].count("\n") < _SHORT_CELL
        yield Block("example" if is_example else "code", cell["source"])
        yield from outputs


def _limited(outputs: Iterator[Block]) -> Iterator[Block]:
    size = 0
    for count, block in enumerate(outputs, 1):
        size += len(block.content)
        if count > _MOST_OUTPUTS or size > _MOST_IN_ALL:
            yield Block("note", f"The rest of this cell’s output is too large to show. {_WHERE_WHOLE}")
            return
        yield block


def _outputs(outputs: Iterable[Mapping[str, Any]]) -> Iterator[Block]:
    for is_printed, group in itertools.groupby(outputs, key=lambda output: "text" in output):
        if is_printed:
            yield from _text("".join(output["text"] for output in group))
        else:
            for output in group:
                yield from _displayed(output.get("data", {}), output.get("metadata", {}))


def _displayed(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Iterator[Block]:
    if block := figure(data, metadata):
        yield block
    elif len(data.get("text/html") or data.get("text/markdown", "")) > _MOST_HTML:
        yield Block("note", f"This output is too large to show. {_WHERE_WHOLE}")
    elif "text/html" in data:
        yield Block("html", _contained(data["text/html"]))
    elif "text/markdown" in data:
        yield Block("html", markdown(data["text/markdown"]))
    else:
        yield from _text(data.get("text/plain", ""))


def _text(text: str) -> Iterator[Block]:
    from nbconvert.filters import strip_ansi

    shown = "".join(text[:_MOST_TEXT].splitlines(keepends=True)[:_MOST_LINES])
    if shown.strip():
        yield Block("text", strip_ansi(shown))
    if len(shown) < len(text):
        yield Block("note", f"This output is cut after {len(shown):,} of its {len(text):,} characters. {_WHERE_WHOLE}")


def _contained(html: str) -> Markup:
    """With its tags balanced, so that it cannot swallow the rest of the page."""
    soup = BeautifulSoup(html, "html.parser")
    # The page's policy stops scripts and requests, but not a redirect or an early connection.
    for tag in soup(["script", "meta", "link", "base", "iframe", "plaintext"]):
        tag.extract()
    for fold in soup("details"):  # in view in JupyterLab, and folded away in a report
        del fold["open"]
    return Markup(str(soup))
