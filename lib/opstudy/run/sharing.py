"""An executed notebook, made fit to store and share."""

from typing import Any

from opstudy.system.privacy import scrub


def make_shareable(notebook: Any, values: dict[str, Any]) -> None:
    """Take out paths, warnings, progress bars and widgets."""
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec",) if key in notebook.metadata}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.get("tags", [])}
        if "injected-parameters" in cell.metadata["tags"]:
            cell.source = scrub("\n".join(["# Parameters", *(f"{name} = {value!r}" for name, value in values.items())]))
        if cell.cell_type != "code":
            continue
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("name") != "stderr" and not any("widget" in kind for kind in output.get("data", {}))
        ]
        for output in cell.outputs:
            if "text" in output:
                output.text = scrub(output.text)
            for kind in output.get("data", {}):
                if kind.startswith("text/"):
                    output.data[kind] = scrub(output.data[kind])
