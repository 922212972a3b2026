"""The cells that this notebook has run, and the parameters that they set."""

import ast
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opstudy.system import private_marks


@dataclass(frozen=True)
class Setting:
    """One assignment in a cell of parameters, such as `rows: int = 8  # private`."""

    name: str
    value: Any  # Ellipsis if it is not a literal
    annotation: ast.expr | None
    is_private: bool


def shell() -> Any:
    """Return IPython's shell, or None if this process runs no notebook or console. IPython is never imported here."""
    ipython: Any = sys.modules.get("IPython")
    if not hasattr(ipython, "get_ipython"):
        return None
    return ipython.get_ipython()


def executed() -> list[str]:
    """Return the source of each cell that has run, in order."""
    ipython = shell()
    if not ipython:
        return []
    return ipython.history_manager.input_hist_raw


def running() -> tuple[str | None, int]:
    """Return the id of the cell that is running, and the number of cells in the history.

    The id is None unless the front end sends one, as JupyterLab, VS Code and Colab do.
    """
    ipython = shell()
    request = ipython.get_parent() if hasattr(ipython, "get_parent") else {}
    metadata = request.get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id"), len(executed())


@functools.cache
def settings(source: str) -> list[Setting] | None:
    """Return what a cell of parameters sets, or None for a cell that does anything but assign to names."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    private_names = private_marks.private_names([source])
    assignments = []
    for statement in statements:
        annotation: ast.expr | None
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=node):
                annotation = None
            case ast.AnnAssign(target=ast.Name(name), value=ast.expr() as node):
                annotation = statement.annotation
            case _:
                return None
        assignments.append(Setting(name, _literal(node), annotation, name in private_names))
    return assignments


def settings_if_any(source: str) -> list[Setting]:
    """Return what a cell of parameters sets, or an empty list for any other cell."""
    assignments = settings(source)
    if assignments is None:
        return []
    return assignments


def texts_and_numbers(value: Any) -> Iterator[Any]:
    """Yield the texts and numbers in a parameter's value. Empty texts, zeros and booleans say too little to count."""
    if isinstance(value, dict):
        yield from texts_and_numbers(list(value.items()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from texts_and_numbers(item)
    elif value and isinstance(value, str | int | float) and not isinstance(value, bool):
        yield value


def _literal(node: ast.expr) -> Any:
    """Return the value of a literal, or Ellipsis for any other expression."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ...
