"""A notebook's cells as the blocks of a page: prose, code, figures and outputs, none of them huge.

nbconvert is imported inside the functions that use it. It is slow to import, and results that are shown in a notebook
do not need it.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bs4 import BeautifulSoup
from markupsafe import Markup

from opstudy.show import figures

# The most that a page shows of one cell's outputs.
_MOST_OUTPUTS = 50
_MOST_LINES = 100
_MOST_TEXT_CHARACTERS = 10_000
_MOST_HTML_CHARACTERS = 1_000_000
_MOST_CHARACTERS_IN_ALL = 5_000_000

_MOST_EXAMPLE_LINES = 12
_SEE_THE_NOTEBOOK = "The stored run’s notebook.ipynb has all of it."


@dataclass(frozen=True)
class Block:
    kind: Literal["html", "figure", "text", "note", "code", "example"]  # code is folded, and an example is in view
    content: str
    caption: str = ""


def blocks(cells: Iterable[Mapping[str, Any]]) -> list[Block]:
    """Return the cells' blocks. Code stays in its place beside its prose, and neighbouring code shares one fold."""
    unmerged = (block for cell in cells for block in _cell_blocks(cell))
    merged = []
    for kind, neighbours in itertools.groupby(unmerged, key=lambda block: block.kind):
        if kind == "code":
            code = "\n\n".join(block.content for block in neighbours)
            defined_names = re.findall(r"^(?:def|class) (\w+)", code, re.MULTILINE)
            merged.append(Block("code", code, ", ".join(defined_names)))
        else:
            merged.extend(neighbours)
    return merged


def figure(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Block | None:
    """Return the image in a notebook output, or None if it has none."""
    picture = figures.picture(data, metadata)
    if not picture:
        return None
    for image_type in figures.IMAGE_TYPES:
        if caption := metadata.get(image_type, {}).get("caption"):
            return Block("figure", picture, caption)
    return Block("figure", picture)


def _cell_blocks(cell: Mapping[str, Any]) -> Iterator[Block]:
    if cell["cell_type"] == "markdown":
        yield _prose_block(cell["source"], cell.get("attachments"))
    elif cell["cell_type"] == "code" and cell["source"].strip():
        outputs = list(_within_limits(_output_blocks(cell.get("outputs", []))))
        # A bare value, such as a small tensor, means nothing without the line that gave it.
        has_bare_value = any(block.kind == "text" for block in outputs)
        is_short = cell["source"].count("\n") < _MOST_EXAMPLE_LINES
        yield Block("example" if has_bare_value and is_short else "code", cell["source"])
        yield from outputs


def _within_limits(outputs: Iterator[Block]) -> Iterator[Block]:
    """Yield a cell's outputs until they are too many or too large, and then a note that says so."""
    characters = 0
    for count, block in enumerate(outputs, 1):
        characters += len(block.content)
        if count > _MOST_OUTPUTS or characters > _MOST_CHARACTERS_IN_ALL:
            yield Block("note", f"The rest of this cell’s output is too large to show. {_SEE_THE_NOTEBOOK}")
            return
        yield block


def _output_blocks(outputs: Iterable[Mapping[str, Any]]) -> Iterator[Block]:
    """Yield the blocks of a cell's outputs. What was printed in several pieces becomes one text."""
    for is_printed, neighbours in itertools.groupby(outputs, key=lambda output: "text" in output):
        if is_printed:
            yield from _text_blocks("".join(output["text"] for output in neighbours))
        else:
            for output in neighbours:
                yield from _displayed_blocks(output.get("data", {}), output.get("metadata", {}))


def _displayed_blocks(data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Iterator[Block]:
    """Yield the richest form of a displayed value."""
    if image := figure(data, metadata):
        yield image
    elif len(data.get("text/html") or data.get("text/markdown", "")) > _MOST_HTML_CHARACTERS:
        yield Block("note", f"This output is too large to show. {_SEE_THE_NOTEBOOK}")
    elif "text/html" in data:
        yield Block("html", _contained(data["text/html"]))
    elif "text/markdown" in data:
        yield _prose_block(data["text/markdown"])
    else:
        yield from _text_blocks(data.get("text/plain", ""))


def _prose_block(markdown: str, attachments: dict[str, dict[str, str]] | None = None) -> Block:
    from opstudy.show import prose

    return Block("html", prose.as_html(markdown, attachments))


def _text_blocks(text: str) -> Iterator[Block]:
    """Yield as much of the text as a page shows, and a note if that is not all."""
    from nbconvert.filters import strip_ansi

    lines = text[:_MOST_TEXT_CHARACTERS].splitlines(keepends=True)
    shown = "".join(lines[:_MOST_LINES])
    if shown.strip():
        yield Block("text", strip_ansi(shown))
    if len(shown) < len(text):
        note = f"This output is cut after {len(shown):,} of its {len(text):,} characters. {_SEE_THE_NOTEBOOK}"
        yield Block("note", note)


def _contained(html: str) -> Markup:
    """Return the HTML without active tags, and with the rest balanced so that it cannot swallow the page."""
    soup = BeautifulSoup(html, "html.parser")
    # The page's policy stops scripts and requests, but not a redirect or an early connection.
    for tag in soup.find_all(["script", "meta", "link", "base", "iframe", "plaintext"]):
        tag.extract()
    for fold in soup.find_all("details"):  # in view in JupyterLab, and folded away in a report
        del fold["open"]
    return Markup(str(soup))
