"""Make an executed notebook fit to store and share."""

import re
from collections.abc import Collection
from typing import Any

from opstudy.system import privacy, private_marks
from opstudy.system.privacy import scrub, scrub_markup

INJECTED_TAG = "injected-parameters"
_LAYOUT_NUMBERS = ("execution_count", "width", "height")  # the keys of an output's numbers that are not data
_MARKUP_KEYS = ("text/html", "image/svg+xml")
_BINARY_TYPES = ("image/", "application/pdf")


def make_shareable(notebook: Any) -> None:
    """Remove private parameters, folders, logins, secrets, warnings and widgets from a notebook, in place."""
    _drop_metadata(notebook)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    sources = [cell.source for cell in code_cells]
    for position, cell in enumerate(code_cells):
        with privacy.after_cells(sources[: position + 1]):  # no output can hold a value that is set later
            cell.outputs = _shareable_outputs(cell.outputs)
    private_names = private_marks.private_names(sources)
    with privacy.after_cells(sources):
        for cell in notebook.cells:
            cell.source = _shareable_source(cell, private_names)


def _drop_metadata(notebook: Any) -> None:
    """Remove all metadata but the notebook's kernel and the cells' tags."""
    notebook.metadata = {key: value for key, value in notebook.metadata.items() if key == "kernelspec"}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.get("tags", [])}


def _shareable_source(cell: Any, private_names: Collection[str]) -> str:
    source = cell.source
    if cell.cell_type == "code":
        source = privacy.without_marked_values(source, private_names)
    if INJECTED_TAG in cell.metadata["tags"]:
        source = re.sub(r"(?m)^run_dir = .*\n?", "", source).strip()  # it is a temporary folder
    return privacy.scrub_source(source)


def _shareable_outputs(outputs: list[Any]) -> list[Any]:
    shareable: list[Any] = []
    for output in outputs:
        if output.get("name") == "stderr" or _is_widget(output):
            continue
        if shareable and output.output_type == shareable[-1].output_type == "stream":
            shareable[-1].text += output.text  # a path may have been printed in two pieces
        else:
            shareable.append(output)
    for output in shareable:
        output.update({key: _scrubbed(output[key]) for key in output.keys() - {"output_type", "name"}})
    return shareable


def _is_widget(output: Any) -> bool:
    return any("widget" in media_type for media_type in output.get("data", {}))


def _scrubbed(value: Any, key: str = "") -> Any:
    """Scrub any part of an output. `key` is the part's name in the output, which for data is its media type."""
    if isinstance(value, dict):
        return {name: _scrubbed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, key) for item in value]
    if isinstance(value, int | float) and key not in _LAYOUT_NUMBERS:
        return privacy.hidden(value)
    if not isinstance(value, str):
        return value
    if key in _MARKUP_KEYS:
        return scrub_markup(value)
    if key.startswith(_BINARY_TYPES):
        return value
    return scrub(value)
