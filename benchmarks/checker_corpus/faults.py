"""Fixed rules that each make one change to a rewrite's source."""

import ast
import copy
import inspect
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .operation import Operation

MOST_FAULTS = 12  # for one operation
COMPARISONS = {
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
}
DROPPED_CALLS = {"abs", "astype", "clamp", "clip", "clone", "contiguous", "copy", "detach", "double", "float", "to"}
MAXIMA = {"max": "min", "amax": "amin", "argmax": "argmin", "maximum": "minimum", "cummax": "cummin"}
OPPOSITES = MAXIMA | {low: high for high, low in MAXIMA.items()}

Change = tuple[str, ast.AST, ast.AST]  # the rule, a node, and what replaces it


@dataclass(frozen=True)
class Fault:
    change: str
    function: Callable[..., Any]


def number(node: ast.AST | None) -> float | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = number(node.operand)
        return None if value is None else -value
    return node.value if isinstance(node, ast.Constant) and type(node.value) in (int, float) else None


def edited(node: ast.AST, **fields: Any) -> ast.AST:
    return type(node)(**dict(ast.iter_fields(node)) | fields)


def moved(bound: ast.expr, step: type[ast.operator]) -> ast.expr:
    return ast.BinOp(bound, step(), ast.Constant(1))


def dim_of(node: ast.AST) -> ast.expr | None:
    """Return the literal in `dim=1`, `axis=1` or `x.shape[1]`."""
    if isinstance(node, ast.keyword) and node.arg in ("dim", "axis"):
        dim = node.value
    elif isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") == "shape":
        dim = node.slice
    else:
        return None
    return None if number(dim) is None else dim


def bound_changes(node: ast.AST) -> Iterator[Change]:
    if isinstance(node, ast.Slice):
        if node.lower:
            yield "bound", node, edited(node, lower=moved(node.lower, ast.Add))
        if node.upper:
            yield "bound", node, edited(node, upper=moved(node.upper, ast.Sub))
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range":
        steps = [ast.Sub] if len(node.args) == 1 else [ast.Add, ast.Sub]
        for place, step in enumerate(steps):
            bounds = [moved(bound, step) if i == place else bound for i, bound in enumerate(node.args)]
            yield "bound", node, edited(node, args=bounds)


def operator_changes(node: ast.AST) -> Iterator[Change]:
    if isinstance(node, ast.Compare):
        for other in COMPARISONS.get(type(node.ops[0]), []):
            yield "comparison", node, edited(node, ops=[other(), *node.ops[1:]])
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.Div):
        yield "dropped term", node, node.left
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in DROPPED_CALLS:
        is_function = getattr(node.func.value, "id", "") in ("np", "torch")
        yield "dropped call", node, node.args[0] if is_function else node.func.value
    elif isinstance(node, ast.Attribute) and node.attr in OPPOSITES:
        yield "max and min", node, edited(node, attr=OPPOSITES[node.attr])
    elif isinstance(node, ast.Name) and node.id in OPPOSITES:
        yield "max and min", node, edited(node, id=OPPOSITES[node.id])


def changes(node: ast.AST) -> Iterator[Change]:
    value = number(node)
    if value is not None:
        yield "constant", node, ast.Constant(value + 1 if isinstance(value, int) or not value else value * 2)
        return
    yield from bound_changes(node)
    yield from operator_changes(node)
    dim = dim_of(node)
    if dim:
        other = ast.Constant({-1: -2, -2: -1, 0: 1}.get(number(dim), 0))
        yield "dim", node, edited(node, **{"value" if isinstance(node, ast.keyword) else "slice": other})
    for child in ast.iter_child_nodes(node):
        if child is not dim:
            yield from changes(child)


def parse(operation: Operation) -> ast.Module:
    tree = ast.parse("\n".join(inspect.getsource(part) for part in (*operation.helpers, operation.rewrite)))
    tree.body[-1].decorator_list = []  # the decorator holds the baseline and the setup
    return tree


def build(operation: Operation, source: str) -> Callable[..., Any]:
    # No module has this name, so cloudpickle sends the code itself to the workers.
    namespace = operation.rewrite.__globals__ | {"__name__": "checker_rewrite", "__package__": None}
    exec(source, namespace)
    return namespace[operation.name]


def right_rewrite(operation: Operation) -> Callable[..., Any]:
    """Build the rewrite as its faults are built, so that only the change sets them apart."""
    return build(operation, ast.unparse(parse(operation)))


def faults(operation: Operation) -> list[Fault]:
    tree = parse(operation)
    lines = ast.unparse(tree).splitlines()
    sources: dict[str, str] = {}  # two rules can give the same source, which counts once
    for rule, old, new in changes(tree):
        source = ast.unparse(copy.deepcopy(tree, {id(old): new}))  # the memo puts the new node in the old one's place
        before, after = next(pair for pair in zip(lines, source.splitlines(), strict=True) if pair[0] != pair[1])
        sources.setdefault(source, f"{rule}: `{before.strip()}` to `{after.strip()}`")
    chosen = random.Random(operation.name).sample(list(sources), min(MOST_FAULTS, len(sources)))
    return [Fault(change, build(operation, source)) for source, change in sources.items() if source in chosen]
