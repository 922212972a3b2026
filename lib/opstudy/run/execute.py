"""The process that runs one notebook through papermill. It prints why it failed.

Its arguments are NOTEBOOK FOLDER VALUES TURN. The last is the descriptor of a socket, on which it waits for its turn.
"""

import ast
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

from opstudy.run import startup

if __name__ == "__main__":
    startup.skip_imports("pyarrow")  # papermill would use it only for HDFS
    startup.collect_less_often()

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from opstudy.run import notebooks
from opstudy.run.kernel import KERNEL_ARGUMENT
from opstudy.run.sharing import INJECTED_TAG, make_shareable


class ThisInterpreter(AsyncKernelManager):
    """With no folders to search, the only kernel is the running interpreter's, whatever the user has registered."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def execute(path: Path, folder: Path, values: dict[str, str], turn: socket.socket) -> str:
    """Leave the executed notebook in `folder`, or return why not. Each value is Python source."""
    found = notebooks.find(str(path))
    given = _with_values(found, values | {"run_dir": repr(str(folder / "results"))}, folder / notebooks.USED)
    first_to_work = next(index for index, cell in enumerate(given.cells) if not _only_prepares(cell))

    def wait_for_turn(cell: Any, cell_index: int) -> None:
        if cell_index == first_to_work:
            turn.send(b".")
            turn.recv(1)

    try:
        notebook = papermill.execute_notebook(
            given,
            None,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            kernel_manager_class=ThisInterpreter,
            extra_arguments=[KERNEL_ARGUMENT],
            on_cell_start=wait_for_turn,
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
    nbformat.write(notebook, folder / notebooks.EXECUTED)
    return ""


def _only_prepares(cell: Any) -> bool:
    """Whether a cell does nothing but import modules and set constants, and so cannot be timing anything."""
    if cell.cell_type != "code":
        return True
    try:
        for statement in ast.parse(cell.source).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                ast.literal_eval(statement.value)
            elif not isinstance(statement, ast.Import | ast.ImportFrom):
                return False
    except (SyntaxError, ValueError, TypeError):
        return False
    return True


def _with_values(found: notebooks.Notebook, values: dict[str, str], used: Path) -> Any:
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
    last = f"import opstudy.run.kernel\nopstudy.run.kernel.write_used({str(used)!r})"
    notebook.cells = [*cells, nbformat.v4.new_code_cell(last)]
    return notebook


def main(path: str, folder: str, values: str, turn: str) -> int:
    # The kernel inherits standard output, so the reason goes through a copy that it does not get.
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as out:
        os.dup2(2, 1)
        out.write(reason := execute(Path(path), Path(folder), json.loads(values), socket.socket(fileno=int(turn))))
    return bool(reason)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
