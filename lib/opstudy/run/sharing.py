"""An executed notebook, made fit to store and share."""

import re
from collections.abc import Collection
from typing import Any

from opstudy.system import cells, privacy
from opstudy.system.privacy import scrub, scrub_markup

INJECTED_TAG = "injected-parameters"


def make_shareable(notebook: Any) -> None:
    """Take out private parameters, folders, logins, secrets, warnings and widgets."""
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec",) if key in notebook.metadata}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.get("tags", [])}
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    sources = [cell.source for cell in code]
    for position, cell in enumerate(code):
        with privacy.after_cells(sources[: position + 1]):  # no output can hold a value that is set later
            cell.outputs = _shareable_outputs(cell.outputs)
    private = {setting.name for source in sources for setting in cells.settings(source) or [] if setting.is_private}
    with privacy.after_cells(sources):
        for cell in notebook.cells:
            cell.source = _with_hidden_values(cell.source, private) if cell.cell_type == "code" else cell.source
            if INJECTED_TAG in cell.metadata["tags"]:  # run_dir is a temporary folder
                cell.source = scrub(re.sub(r"(?m)^run_dir = .*\n?", "", cell.source)).strip()
            cell.source = privacy.scrub_source(cell.source)


def _with_hidden_values(source: str, private: Collection[str]) -> str:
    """An empty value stays, since it says only that nothing was given."""
    lines = source.encode().splitlines(keepends=True)  # `ast` counts columns in bytes
    for setting in reversed(cells.settings(source) or []):
        if setting.name in private and setting.value not in ("", [], None):
            node, last = setting.node, setting.node.end_lineno or 1
            before, after = lines[node.lineno - 1][: node.col_offset], lines[last - 1][node.end_col_offset :]
            lines[node.lineno - 1 : last] = [before + f'"{privacy.HIDDEN}"'.encode() + after]
    return b"".join(lines).decode()


def _shareable_outputs(outputs: list[Any]) -> list[Any]:
    kept: list[Any] = []
    for output in outputs:
        if output.get("name") == "stderr" or any("widget" in kind for kind in output.get("data", {})):
            continue
        if kept and output.output_type == kept[-1].output_type == "stream":
            kept[-1].text += output.text  # a path may have been printed in two pieces
        else:
            kept.append(output)
    for output in kept:
        output.update({key: _scrubbed(output[key]) for key in output.keys() - {"output_type", "name"}})
    return kept


def _scrubbed(value: Any, key: str = "") -> Any:
    """Any part of an output. `key` is its name there, which for data is its media type."""
    if isinstance(value, dict):
        return {name: _scrubbed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, key) for item in value]
    if not isinstance(value, str):
        is_data = isinstance(value, int | float) and key not in ("execution_count", "width", "height")
        return privacy.label(value) if is_data else value
    if key in ("text/html", "image/svg+xml", "narrow"):
        return scrub_markup(value)
    return value if key.startswith(("image/", "application/pdf")) else scrub(value)
