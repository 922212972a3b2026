"""Run the cells in which a study refuses the values that it cannot use, before any study measures anything."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError
from opstudy.run.notebooks import MORE_PARAMETERS, Notebook, tagged
from opstudy.system.progress import say


def check(notebook: Notebook, values: dict[str, Any]) -> None:
    cells = _planning_cells(notebook)
    if any(map(_has_ipython_syntax, cells)):
        say(f"The plan of {notebook.name} has IPython's syntax in it, so it is checked only when the notebook runs.")
        return
    namespace: dict[str, Any] = {"__name__": "__plan__", "display": lambda *_, **__: None}
    with _as_in_its_kernel(notebook), contextlib.redirect_stdout(io.StringIO()):
        for cell in cells:
            try:
                exec(compile(cell.source, notebook.path.name, "exec"), namespace)
            except UsageError:
                raise
            except (Exception, SystemExit) as error:
                position = notebook.cells.index(cell) + 1
                raise UsageError(f"cell {position} of {notebook.path.name} raises {error!r}") from error
            if tagged(cell, "parameters") or tagged(cell, MORE_PARAMETERS):
                namespace |= notebook.given_to(cell, values)


def _planning_cells(notebook: Notebook) -> list[Any]:
    """Every cell up to the last one tagged `plan`. A later section's plan skips the experiments that lie between."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    section = next((position for position, cell in enumerate(code) if tagged(cell, MORE_PARAMETERS)), len(code))
    last = max((position for position, cell in enumerate(code[:section]) if tagged(cell, "plan")), default=-1)
    later = [cell for cell in code[section:] if tagged(cell, "plan") or tagged(cell, MORE_PARAMETERS)]
    return code[: last + 1] + later if last >= 0 else []


def _has_ipython_syntax(cell: Any) -> bool:
    from IPython.core.inputtransformer2 import TransformerManager

    return "get_ipython()" in TransformerManager().transform_cell(cell.source)


@contextlib.contextmanager
def _as_in_its_kernel(notebook: Notebook) -> Iterator[None]:
    """In its working folder, and with its import path."""
    search_path, folder = sys.path.copy(), Path.cwd()
    sys.path[:] = notebook.search_path
    try:
        os.chdir(notebook.folder)
        yield
    finally:
        sys.path[:] = search_path
        os.chdir(folder)
