"""Walk nested arguments and outputs.

torch's pytree cannot do it alone: a worker may have no torch, and pytree opens only the classes registered with it.
"""

import copy
import dataclasses
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

SCALARS = (bool, int, float, complex, str, bytes)
Path = tuple[int | str, ...]  # positions, and the names of keys and fields


def leaves(tree: Any) -> Iterator[Any]:
    kind = _kind(tree)
    if kind is None:
        yield tree
        return
    for child in tree if kind == "sequence" else (child for _, child in _children(tree, kind)):
        yield from leaves(child)


def paths(tree: Any) -> list[Path]:
    """Where each leaf is, in the order of `leaves`."""
    kind = _kind(tree)
    return [(key, *path) for key, child in _children(tree, kind) for path in paths(child)] if kind else [()]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """The leaves are changed in the order of `leaves`."""
    kind = _kind(tree)
    if kind is None:
        return change(tree)
    children = list(_children(tree, kind))
    items = [map_leaves(change, child) for _, child in children]
    if kind == "sequence":
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if kind == "mapping":
        changed = dict(zip(sorted(tree, key=str), items, strict=True))
        ordered = {key: changed[key] for key in tree}
        return type(tree)(**ordered) if dataclasses.is_dataclass(type(tree)) else ordered  # as transformers' outputs
    if kind == "registered":
        return _open_registered(tree)[1].unflatten(items)
    rebuilt = copy.copy(tree)
    for (name, _), item in zip(children, items, strict=True):
        object.__setattr__(rebuilt, str(name), item)  # it may be frozen
    return rebuilt


def _kind(value: Any) -> str | None:
    """A list of plain numbers is one leaf, since walking a million of them would take seconds."""
    if isinstance(value, list) and all(isinstance(item, SCALARS) for item in value):
        return None
    return _kind_of_class(value.__class__)


@functools.cache
def _kind_of_class(cls: Any) -> str | None:
    if issubclass(cls, tuple | list | deque):
        return "sequence"
    if issubclass(cls, Mapping):
        return "mapping"
    if hasattr(cls, "__array__") or hasattr(cls, "named_parameters"):
        return None
    if dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace):
        return "fields"
    pytree = sys.modules.get("torch.utils._pytree")
    return "registered" if pytree and cls in pytree.SUPPORTED_NODES else None


def _children(tree: Any, kind: str) -> Iterable[tuple[int | str, Any]]:
    if kind == "mapping":
        return [(str(key), tree[key]) for key in sorted(tree, key=str)]
    if kind == "fields":
        is_namespace = isinstance(tree, SimpleNamespace)
        names = list(vars(tree)) if is_namespace else [field.name for field in dataclasses.fields(tree)]
        return [(name, getattr(tree, name)) for name in names if hasattr(tree, name)]
    return enumerate(tree if kind == "sequence" else _open_registered(tree)[0])


def _open_registered(tree: Any) -> tuple[list, Any]:
    return sys.modules["torch.utils._pytree"].tree_flatten(tree, is_leaf=lambda child: child is not tree)
