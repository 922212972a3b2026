"""What a notebook cell shows, and the one renderer of tables: as text, as HTML and as Markdown."""

import functools
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import jinja2
from markupsafe import Markup, escape

from opstudy.show import wording
from opstudy.system.privacy import scrub

# In characters.
LINE_WIDTH = 100
_PHONE_WIDTH = 44
_NARROWEST_COLUMN = 8
_COLUMN_GAP = "  "

_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*_\[\]<>|~&$]       # special anywhere
    | ^[#+-]                # starts a heading or a list
    | (?<=^\d)[.)](?!\d)    # makes a leading digit start a numbered list
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, repr=False)
class Shown:
    """Something that shows itself as HTML in a notebook, and as text anywhere else."""

    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # "status", "strong", "code", or "name" for the user's words
    detail: str = ""  # small print below the text

    def __str__(self) -> str:
        return " ".join(f"{self.text} {self.detail}".split())


Row = Mapping[str, Cell | str]


class Table:
    """Rows of cells by heading. A column that is empty throughout is left out."""

    def __init__(self, rows: Sequence[Row], caption: str = "") -> None:
        self.caption = caption
        all_headings = list(rows[0]) if rows else []
        self.headings = [heading for heading in all_headings if any(str(row[heading]) for row in rows)]
        self.rows = [[_as_cell(row[heading]) for heading in self.headings] for row in rows]

    def text(self, width: int = LINE_WIDTH, most: int | None = None) -> str:
        """Return at most `most` rows as plain text, in lines of `width` characters."""
        # Texts are scrubbed before they are wrapped, since a private path that is broken would not be recognised.
        lines = textwrap.wrap(scrub(self.caption), width)
        widths = self._widths_within(width)
        body = []
        for row in [[Cell(heading) for heading in self.headings], *self.rows[:most]]:
            body += _text_lines(row, widths)
        if most and len(self.rows) > most:
            body.append(f"There are {len(self.rows) - most} more.")
        return "\n".join(lines + (body or ["There are no rows."]))

    def markdown(self) -> str:
        lines = [_markdown_line(map(literal, self.headings)), _markdown_line("---" for _ in self.headings)]
        lines += [_markdown_line(map(_cell_as_markdown, row)) for row in self.rows]
        if caption := literal(self.caption):
            lines += ["", caption]
        return "\n".join(lines)

    def __html__(self) -> str:
        headings = "\n".join(f"<th>{escape(heading)}</th>" for heading in self.headings)
        rows = "\n".join(f"<tr>{''.join(map(_cell_as_html, self.headings, row))}</tr>" for row in self.rows)
        caption = f"<caption>{escape(self.caption)}</caption>" if self.caption else ""
        table = f"<table>{caption}<thead><tr>{headings}</tr></thead>\n<tbody>\n{rows}\n</tbody></table>"
        is_wide = sum(width + len(_COLUMN_GAP) for width in self._widths()) > _PHONE_WIDTH
        return f'<div class="{"frame wide" if is_wide else "frame"}">{table}</div>'

    def shown(self) -> Shown:
        return Shown(self.text(), self.__html__())

    def _widths(self) -> list[int]:
        """Return the width that each column needs if nothing is wrapped."""
        columns = zip(self.headings, *self.rows, strict=True)
        return [max(1, *(len(str(cell)) for cell in column)) for column in columns]

    def _widths_within(self, line_width: int) -> list[int]:
        """Return the columns' widths, after narrowing the widest until the table fits."""
        widths = [min(width, line_width) for width in self._widths()]
        room = line_width - len(_COLUMN_GAP) * (len(widths) - 1)
        while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
            widths[widths.index(max(widths))] -= 1
        return widths


def _as_cell(value: Cell | str) -> Cell:
    return value if isinstance(value, Cell) else Cell(value)


def _text_lines(row: Sequence[Cell], widths: Sequence[int]) -> list[str]:
    """Return a row as text. It takes as many lines as its longest cell does once that is wrapped."""
    wrapped_cells = [textwrap.wrap(scrub(str(cell)), width) for cell, width in zip(row, widths, strict=True)]
    lines = []
    for texts in zip_longest(*wrapped_cells, fillvalue=""):
        padded = (text.ljust(width) for text, width in zip(texts, widths, strict=True))
        lines.append(_COLUMN_GAP.join(padded).rstrip())
    return lines


def _cell_as_html(heading: str, cell: Cell) -> str:
    """Return a <td> that carries its heading, so that a phone can wrap a wide row.

    It ends with a line break, which keeps two cells' words apart when a row is copied.
    """
    if not str(cell):
        return "<td></td>\n"
    if cell.style == "status":
        html = status(cell.text)
    elif cell.style == "strong":
        html = Markup("<b>{}</b>").format(cell.text)
    elif cell.style == "code":
        html = Markup("<code>{}</code>").format(cell.text)
    else:
        html = escape(cell.text)
    if cell.detail:
        html += Markup(" <small>{}</small>").format(cell.detail)
    return f'<td><span data-label="{escape(heading)}">{html}</span></td>\n'


def _markdown_line(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _cell_as_markdown(cell: Cell) -> str:
    text = str(cell)
    fits_in_backticks = text != "" and not re.search(r"[`|\\]", text)
    if cell.style in ("name", "strong") and fits_in_backticks:
        return f"`{text}`"
    return literal(text)


def literal(text: str) -> str:
    """Return Markdown that shows the text as it is, on one line."""
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))
    # On GitHub, the empty comment stops a mention, a link or an emoji.
    return re.sub(r"[@#:](?=[\w/])", r"\g<0><!-- -->", escaped)


def status(name: str) -> Markup:
    """Return a status as a coloured badge."""
    return Markup('<span class="status {}">{}</span>').format(name.replace(" ", "-"), name)


def unbroken(text: str) -> str:
    """Keep a line from ending between a time and its unit."""
    return re.sub(r"(?<=\d) (?=[nµm]?s\b)", "\N{NO-BREAK SPACE}", text)


def bullets(sentences: Sequence[str]) -> Shown:
    items = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
    return Shown("\n".join(sentences), f'<ul class="findings">{items}</ul>')


def source_code(code: str) -> Shown:
    return Shown(code, f"<details open><summary>The variants’ source</summary><pre>{escape(code)}</pre></details>")


@functools.cache
def _templates(package: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("opstudy.show")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(wording=wording, status=status)
    templates.filters["unbroken"] = unbroken
    return templates


def render(template: str, package: str = "opstudy.show", /, **values: Any) -> str:
    """Fill a template. One in another `package` may extend those of this one."""
    return _templates(package).get_template(template).render(values)
