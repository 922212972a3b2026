"""What a notebook cell shows, and the one renderer of tables: as text, as HTML and as Markdown."""

import functools
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import jinja2
from markupsafe import Markup, escape

from opstudy.show import wording
from opstudy.system.privacy import scrub

LINE_WIDTH = 100
_PHONE_WIDTH = 44  # characters
_NARROWEST_COLUMN = 8


@dataclass(frozen=True, repr=False)
class Shown:
    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # "status", "strong", "code", or "name" for the user's own words
    detail: str = ""  # small print below the text

    def __str__(self) -> str:
        return " ".join(f"{self.text} {self.detail}".split())


Row = Mapping[str, Cell | str]


class Table:
    """Rows of cells by heading. A column that is empty throughout is left out."""

    def __init__(self, rows: Sequence[Row], caption: str = "") -> None:
        self.caption = caption
        self.headings = [heading for heading in (rows[0] if rows else []) if any(str(row[heading]) for row in rows)]
        cells = ((row[heading] for heading in self.headings) for row in rows)
        self.rows = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in cells]

    def text(self, width: int = LINE_WIDTH, most: int | None = None) -> str:
        """The widest columns wrap until the table fits. A private path that is broken would not be recognised."""
        widths, lines = [min(each, width) for each in self._widths()], []
        while sum(widths) + 2 * (len(widths) - 1) > width and max(widths) > _NARROWEST_COLUMN:
            widths[widths.index(max(widths))] -= 1
        for row in [[*map(Cell, self.headings)], *self.rows[:most]] if self.rows else []:
            parts = [textwrap.wrap(scrub(str(cell)), room) for cell, room in zip(row, widths, strict=True)]
            lines += ["  ".join(map(str.ljust, texts, widths)).rstrip() for texts in zip_longest(*parts, fillvalue="")]
        if most and self.rows[most:]:
            lines.append(f"There are {len(self.rows) - most} more.")
        return "\n".join([*textwrap.wrap(scrub(self.caption), width), *(lines or ["There are no rows."])])

    def markdown(self) -> str:
        lines = [map(literal, self.headings), ["---"] * len(self.headings), *(map(_as_markdown, r) for r in self.rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{literal(self.caption)}".rstrip()

    def __html__(self) -> str:
        """Each cell carries its heading, so that a phone can wrap a wide row."""
        headings = "\n".join(f"<th>{escape(heading)}</th>" for heading in self.headings)
        rows = "\n".join(f"<tr>{''.join(map(_as_html, self.headings, row))}</tr>" for row in self.rows)
        caption = f"<caption>{escape(self.caption)}</caption>" if self.caption else ""
        kind = "frame wide" if sum(2 + each for each in self._widths()) > _PHONE_WIDTH else "frame"
        table = f"<table>{caption}<thead><tr>{headings}</tr></thead>\n<tbody>\n{rows}\n</tbody></table>"
        return f'<div class="{kind}">{table}</div>'

    def shown(self) -> Shown:
        return Shown(self.text(), self.__html__())

    def _widths(self) -> list[int]:
        return [max(1, *(len(str(cell)) for cell in column)) for column in zip(self.headings, *self.rows, strict=True)]


def _as_html(heading: str, cell: Cell) -> str:
    tags = {"strong": Markup("<b>{}</b>"), "code": Markup("<code>{}</code>")}
    html = status(cell.text) if cell.style == "status" else tags.get(cell.style, Markup("{}")).format(cell.text)
    html += Markup(" <small>{}</small>").format(cell.detail) if cell.detail else ""
    labelled = f'<span data-label="{escape(heading)}">{html}</span>' if str(cell) else ""
    return f"<td>{labelled}</td>\n"  # the break keeps two cells' words apart when a row is copied


def _as_markdown(cell: Cell) -> str:
    is_plain_name = cell.style in ("name", "strong") and not re.search(r"[`|\\]|^$", str(cell))
    return f"`{cell}`" if is_plain_name else literal(str(cell))


def literal(text: str) -> str:
    """Markdown that shows the text as it is. On GitHub, the empty comment stops a mention, a link or an emoji."""
    escaped = re.sub(r"[\\`*_\[\]<>|~&$]|^[#+-]|(?<=^\d)[.)](?!\d)", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"[@#:](?=[\w/])", r"\g<0><!-- -->", escaped)


def status(name: str) -> Markup:
    return Markup('<span class="status {}">{}</span>').format(name.replace(" ", "-"), name)


def unbroken(text: str) -> str:
    """A line never ends between a time and its unit."""
    return re.sub(r"(?<=\d) (?=[nµm]?s\b)", "\N{NO-BREAK SPACE}", text)


def bullets(sentences: Sequence[str]) -> Shown:
    items = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
    return Shown("\n".join(sentences), f'<ul class="findings">{items}</ul>')


def source_code(code: str) -> Shown:
    return Shown(code, f"<details open><summary>The variants’ source</summary><pre>{escape(code)}</pre></details>")


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("opstudy.show")
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    templates = jinja2.Environment(loader=loader, autoescape=True, **options)
    templates.globals |= {"wording": wording, "status": status}
    templates.filters["unbroken"] = unbroken
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)
