"""The process that runs one notebook through papermill. If the notebook fails, it prints why.

Its arguments are NOTEBOOK SCRATCH TEMPORARY VALUES TURN. TEMPORARY is a folder that the command removes, however
it ends. TURN is the descriptor of a socket, on which it waits for its turn.
"""

import ast
import json
import os
import socket
import sys
import tempfile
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
from opstudy.run.kernel import KERNEL_ARGUMENT, SECRETS_PAYLOAD
from opstudy.run.sharing import INJECTED_TAG, make_shareable
from opstudy.system import privacy


class ThisInterpreter(AsyncKernelManager):
    """Starts a kernel on the running interpreter. It searches no folders, and so ignores a user's other kernels."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def execute(path: Path, scratch: Path, values: dict[str, str], turn: socket.socket) -> str:
    """Run a notebook, and leave it in `scratch` with its outputs. Return why it failed, or "" if it did not.

    Each of the `values` for its parameters is Python source.
    """
    values = values | {"run_dir": repr(str(scratch / notebooks.RUN_DIR))}
    document = _with_values(notebooks.find(str(path)), values)
    working_cells = (position for position, cell in enumerate(document.cells) if not _only_prepares(cell))
    first_to_work = next(working_cells, None)

    def wait_for_turn(cell: Any, cell_index: int) -> None:
        if cell_index == first_to_work:
            turn.send(b".")
            turn.recv(1)

    try:
        executed = papermill.execute_notebook(
            document,
            None,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            kernel_manager_class=ThisInterpreter,
            extra_arguments=[KERNEL_ARGUMENT],
            on_cell_start=wait_for_turn,
            on_cell_executed=_adopt_secrets,
        )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename}: {error.evalue}\n\nin the cell:\n{error.source}"
    except DeadKernelError:
        return "The notebook's kernel died."
    if failure := _early_exit(executed):
        return failure
    make_shareable(executed)
    nbformat.write(executed, scratch / notebooks.EXECUTED)
    return ""


def _adopt_secrets(execute_reply: dict[str, Any], **_: object) -> None:
    for payload in execute_reply["content"].get("payload", []):
        if payload["source"] == SECRETS_PAYLOAD:
            os.environ.update(payload["variables"])


def _with_values(notebook: notebooks.Notebook, values: dict[str, str]) -> Any:
    """Return the notebook's document, with a cell that sets the values after each cell of parameters.

    papermill would add one after the first alone, and a later cell of parameters would undo it.
    """
    document = notebooks.read(notebook.path)
    first_parameters = next(cell for cell in document.cells if notebooks.tagged(cell, "parameters"))
    cells = []
    for cell in document.cells:
        if not notebooks.tagged(cell, INJECTED_TAG):
            cells.append(cell)
        if cell is first_parameters or notebooks.tagged(cell, notebooks.MORE_PARAMETERS):
            given = notebook.given_to(cell, values)
            if given:
                cells.append(nbformat.v4.new_code_cell(privacy.injected_cell(given), metadata={"tags": [INJECTED_TAG]}))
    document.cells = cells
    return document


def _only_prepares(cell: Any) -> bool:
    """Return whether a cell does nothing but import modules and set constants, and so cannot be timing anything."""
    if cell.cell_type != "code":
        return True
    try:
        for statement in ast.parse(cell.source).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                ast.literal_eval(statement.value)  # it raises for anything but a constant
            elif not isinstance(statement, ast.Import | ast.ImportFrom):
                return False
    except (SyntaxError, ValueError, TypeError):
        return False
    return True


def _early_exit(executed: Any) -> str:
    """Describe the cell that ended the notebook, if one did. papermill takes sys.exit(0) for success."""
    for cell in executed.cells:
        for output in cell.get("outputs", []):
            if output.output_type == "error":
                return f"The notebook ended early, with {output.ename}, in the cell:\n{cell.source}"
    return ""


def main(path: str, scratch: str, temporary: str, values: str, turn: str) -> int:
    tempfile.tempdir = temporary  # for the kernel's connection file, which a killed process would leave behind
    # The kernel inherits standard output, so a failure goes through a copy that the kernel does not get.
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace") as to_command:
        os.dup2(2, 1)
        failure = execute(Path(path), Path(scratch), json.loads(values), socket.socket(fileno=int(turn)))
        to_command.write(privacy.without_secrets(failure))
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
