"""The process that runs one notebook through papermill. Arguments: NOTEBOOK FOLDER VALUES. It prints why it failed."""

import json
import os
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    # jsonschema spends over a second importing this optional URI checker, which notebooks do not need.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from opstudy import store
from opstudy.run import notebooks
from opstudy.run.sharing import INJECTED_TAG, KERNEL_ARGUMENT, make_shareable


class ThisInterpreter(AsyncKernelManager):
    """With no folders to search, the only kernel is the running interpreter's, whatever the user has registered."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def execute(path: Path, folder: Path, values: dict[str, str]) -> str:
    """Leave the executed notebook in `folder`, or return why not. Each value is Python source."""
    found = notebooks.find(str(path))
    try:
        notebook = papermill.execute_notebook(
            _with_values(found, values | {"run_dir": repr(str(folder / "results"))}, folder / notebooks.IMPORTED),
            None,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            kernel_manager_class=ThisInterpreter,
            extra_arguments=[KERNEL_ARGUMENT],
        )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename}: {error.evalue}\n\nin the cell:\n{error.source}"
    except DeadKernelError:
        return "The notebook's kernel died."
    for cell in notebook.cells:
        # papermill takes sys.exit(0) for success, and skips the remaining cells.
        if errors := [output for output in cell.get("outputs", []) if output.output_type == "error"]:
            return f"The notebook ended early, with {errors[0].ename}, in the cell:\n{cell.source}"
    notebook.cells.pop()
    make_shareable(notebook)
    nbformat.write(notebook, folder / store.NOTEBOOK)
    return ""


def _with_values(found: notebooks.Notebook, values: dict[str, str], imported: Path) -> Any:
    """papermill injects values after one cell only, and a later cell of parameters would undo them."""
    notebook, cells = notebooks.read(found.path), []
    first = next(cell for cell in notebook.cells if notebooks.tagged(cell, "parameters"))
    for cell in notebook.cells:
        if not notebooks.tagged(cell, INJECTED_TAG):
            cells.append(cell)
        has_parameters = cell is first or notebooks.tagged(cell, notebooks.MORE_PARAMETERS)
        if has_parameters and (given := found.given_to(cell, values)):
            source = "# Parameters\n" + "".join(f"{name} = {value}\n" for name, value in given.items())
            cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": [INJECTED_TAG]}))
    last = f"import opstudy.system.modules\nopstudy.system.modules.write_loaded({str(imported)!r})"
    notebook.cells = [*cells, nbformat.v4.new_code_cell(last)]
    return notebook


def main(path: str, folder: str, values: str) -> int:
    # The kernel inherits standard output, so the reason goes through a copy that it does not get.
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as out:
        os.dup2(2, 1)
        out.write(reason := execute(Path(path), Path(folder), json.loads(values)))
    return bool(reason)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
