"""What a notebook cell shows: HTML, with plain text for a terminal."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import pandas as pd


@dataclass(frozen=True, repr=False)
class Shown:
    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def bullets(sentences: Sequence[str]) -> Shown:
    items = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in sentences)
    return Shown("\n".join(sentences), f'<ul class="findings">{items}</ul>')


def table(caption: str, rows: list[dict[str, str]]) -> Shown:
    frame = pd.DataFrame(rows)
    return Shown(
        f"{caption}\n{frame.to_string(index=False)}",
        frame.to_html(index=False, border=0, justify="left") + f"<p><small>{html.escape(caption)}</small></p>",
    )


def source_code(code: str) -> Shown:
    return Shown(code, f"<details open><summary>The variants’ source</summary><pre>{html.escape(code)}</pre></details>")


def templates(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
