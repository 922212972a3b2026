"""The cells that this notebook has run, and the parameters that they set."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setting:
    name: str
    value: Any  # Ellipsis if it is not a literal
    node: ast.expr
    annotation: ast.expr | None
    is_private: bool


def shell() -> Any:
    """IPython's, if this process runs a notebook or a console."""
    return sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None


def executed() -> list[str]:
    """The source of each, in the order that they ran."""
    return shell().history_manager.input_hist_raw if shell() else []


def running() -> tuple[str | None, int]:
    """The cell that is running, where the front end names it, as JupyterLab and VS Code do; and how many ran before."""
    request = shell().get_parent() if hasattr(shell(), "get_parent") else {}
    return request.get("metadata", {}).get("cellId"), len(executed())


@functools.cache
def settings(source: str) -> list[Setting] | None:
    """What a cell of parameters sets. None for a cell that does anything but assign to names."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    found, lines = [], source.encode().splitlines()  # `ast` counts columns in bytes
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, ast.expr() as node):
                value: Any = ...
                with contextlib.suppress(ValueError, TypeError):
                    value = ast.literal_eval(node)
                comment = lines[(statement.end_lineno or 1) - 1][statement.end_col_offset :].strip()
                annotation = getattr(statement, "annotation", None)
                found.append(Setting(name, value, node, annotation, comment.startswith(b"# private")))
            case _:
                return None
    return found


def parts(value: Any) -> Iterator[Any]:
    """The texts and numbers in a parameter's value. Empty ones and booleans say too little to count."""
    if isinstance(value, dict | list | tuple | set):
        for item in value.items() if isinstance(value, dict) else value:
            yield from parts(item)
    elif value and isinstance(value, str | int | float) and value is not True:
        yield value
