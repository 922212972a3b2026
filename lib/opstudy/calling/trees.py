"""Treat any object as a tree, whose leaves are arrays, plain values, and whatever cannot be opened.

>>> flatten({"weights": (w1, w2), "rate": 0.1})
{("rate",): 0.1, ("weights", 0): w1, ("weights", 1): w2}

Most functions here take `closed`, which says what to treat as a leaf though it could be opened. By default that is
functions. `closed=callable` leaves modules shut as well, so that only data is seen, and no weights.
"""

import contextlib
import copy
import inspect
import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from opstudy.calling import arrays, opening, plain_data
from opstudy.sending.pickling import strided_array

Path = tuple[opening.Key, ...]  # the keys that lead from the root to a node
Predicate = Callable[[Any], bool]
Change = Callable[[Any], Any]  # takes a leaf, and returns it or its replacement

MODULE_KEYS = ("_modules", "_parameters", "_buffers")  # the dicts in which a torch module keeps what it holds

_HIDDEN_KEYS = (*MODULE_KEYS, "_orig_mod", "__self__")
_SCALAR_TYPES = frozenset(opening.SCALARS)
_LEAF_TYPES = _SCALAR_TYPES | {np.ndarray}
_MAX_DEPTH = 60

# By a hash of the addresses of an object array's items: the hash of their values, and the items, to keep the addresses.
_known_items: dict[int, tuple[bytes, np.ndarray]] = {}


class Node(NamedTuple):
    path: Path
    value: Any
    is_leaf: bool


def walk(tree: Any, closed: Predicate = inspect.isroutine, records_under: Path | None = None) -> list[Node]:
    """Return all of a tree's nodes, parents first.

    An object that comes twice is opened once, except that a tuple, list or dict is opened wherever it comes.
    Under the path `records_under`, large data without arrays is not opened: a `plain_data.Record` is its one leaf.
    """
    nodes: list[Node] = []
    _visit((), tree, closed, records_under, nodes, {})
    return nodes


def _visit(
    path: Path, value: Any, closed: Predicate, records_under: Path | None, nodes: list[Node], opened: dict[int, Any]
) -> None:
    """Add a value and all that it holds to `nodes`.

    As a closure in `walk` this would be a reference cycle, and keep each output alive until the next collection.
    """
    if id(value) in opened:
        return
    if type(value) in _LEAF_TYPES or arrays.is_tensor(value) or closed(value) or len(path) > _MAX_DEPTH:
        nodes.append(Node(path, value, True))
        return
    may_record = records_under is not None and path[: len(records_under)] == records_under
    if may_record and (record := plain_data.record_of(value)):
        nodes.append(Node(path, record, True))
        return
    children = opening.children(value)
    nodes.append(Node(path, value, children is None))
    if children is None:
        return
    opened[id(value)] = value
    for key, child in children:
        _visit((*path, key), child, closed, records_under, nodes, opened)
    if isinstance(value, (tuple, list, dict)):
        del opened[id(value)]


def flatten(tree: Any, closed: Predicate = inspect.isroutine) -> dict[Path, Any]:
    """Return the leaves by their paths."""
    return {node.path: node.value for node in walk(tree, closed) if node.is_leaf}


def leaves(tree: Any, closed: Predicate = inspect.isroutine) -> list[Any]:
    return [node.value for node in walk(tree, closed) if node.is_leaf]


def held_by(function: Any) -> dict[Path, Any]:
    """Return the leaves that a function or a module holds, closes over or names."""
    return flatten(function, closed=inspect.isbuiltin)


def arrays_held_by(function: Any) -> dict[Path, Any]:
    """Return the native arrays among the leaves of `held_by`, without opening the large data that holds none."""
    nodes = walk(function, inspect.isbuiltin, records_under=())
    return {node.path: node.value for node in nodes if arrays.is_native(node.value)}


def distinct(objects: Iterable[Any]) -> list[Any]:
    """Return each object once. They are told apart by identity, since arrays have no plain equality."""
    return list({id(value): value for value in objects}.values())


def name(path: Path) -> str:
    """Return a path as a user would write it, without the levels that torch adds: "layers.0.weight"."""
    return ".".join(str(key) for key in path if key not in _HIDDEN_KEYS)


def rebuilt(tree: Any, change: Change, closed: Predicate = inspect.isroutine) -> Any:
    """Return the tree with `change` applied to each leaf. What was shared stays shared.

    If no leaf changes, this is the tree itself. Otherwise the containers are copied, and unchanged leaves are not.
    """
    old_leaves = distinct(leaves(tree, closed))
    replacements = {id(leaf): _changed_leaf(leaf, change) for leaf in old_leaves}
    if all(replacements[id(leaf)] is leaf for leaf in old_leaves):
        return tree
    return copy.deepcopy(tree, memo=replacements)


def _changed_leaf(leaf: Any, change: Change) -> Any:
    """Apply a change to a leaf. A parameter stays a parameter, and its gradient changes with it."""
    changed = change(leaf)
    if changed is leaf or not arrays.is_parameter(leaf):
        return changed
    parameter = type(leaf)(changed.detach(), leaf.requires_grad)
    parameter.grad = None if leaf.grad is None else change(leaf.grad)
    return parameter


def on_host(tree: Any) -> Any:
    """Return the tree with its tensors on the CPU, and detached from the graph."""
    return rebuilt(tree, lambda leaf: leaf.detach().cpu() if arrays.is_tensor(leaf) else leaf)


def copied(tree: Any) -> Any:
    """Return a deep copy with the same strides and gradients, and without what a table has cached about itself."""
    old_leaves = leaves(tree)
    copies = _copies_that_need_care(old_leaves)
    duplicate = copy.deepcopy(tree, memo=copies)  # which adds its own copies to these
    for parameter in filter(arrays.is_parameter, old_leaves):
        if parameter.grad is not None and id(parameter) in copies:  # deepcopy leaves the gradient behind
            copies[id(parameter)].grad = parameter.grad.clone()
    return duplicate


def _copies_that_need_care(old_leaves: list[Any]) -> dict[int, Any]:
    """Return copies of the leaves that `deepcopy` would get wrong, by the id of each original."""
    copies = {}
    for leaf in old_leaves:
        if arrays.is_tensor(leaf) and (not leaf.is_leaf or arrays.is_sparse(leaf)):  # deepcopy refuses these
            copies[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad)
        elif type(leaf) is np.ndarray and not (leaf.flags.forc or leaf.dtype.hasobject):  # deepcopy closes its gaps
            copies[id(leaf)] = strided_array(leaf, leaf.strides)
        elif not (isinstance(leaf, (*opening.SCALARS, list)) or arrays.is_native(leaf) or arrays.is_module(leaf)):
            copies[id(leaf)] = _pickled_copy(leaf)
    return copies


def _pickled_copy(leaf: Any) -> Any:
    """Return a copy without the leaf's caches, or the leaf itself if it cannot be pickled."""
    try:
        return pickle.loads(pickle.dumps(leaf, 5))
    except Exception:
        return leaf


def fingerprint(tree: Any) -> int:
    """Return a hash of all of a tree's leaves."""
    marks = [leaf_hash(leaf) for leaf in leaves(tree)]
    return xxhash.xxh3_64_intdigest(repr(marks).encode())


def leaf_hash(leaf: Any, *, is_portable: bool = False) -> int:
    """Return a hash that changes when a leaf's values, shape, strides, dtype or labels do. It spares a second copy.

    A portable one is slower for columns of texts, and is the same however a version of pandas stores those.
    """
    if type(leaf) in _SCALAR_TYPES:
        return xxhash.xxh3_64_intdigest(ascii(leaf).encode())
    digest = xxhash.xxh3_64()
    if (values := arrays.plain_values(leaf)) is not None:
        _hash_values(digest, values)
    elif isinstance(leaf, np.memmap) and not leaf.flags.writeable:  # it may be larger than the memory
        digest.update(ascii((leaf.filename, leaf.offset, leaf.shape)).encode())
    elif arrays.is_array(leaf):
        _hash_array(digest, leaf, is_portable)
    elif isinstance(leaf, Iterator):
        with contextlib.suppress(Exception):
            digest.update(pickle.dumps(_progress_of(leaf)))
    elif type(leaf) is list:
        digest.update(_scalars_as_bytes(leaf) or ascii(leaf).encode())
    elif opening.is_readable(leaf):
        value = sorted(map(ascii, leaf)) if isinstance(leaf, set | frozenset) else leaf
        digest.update(ascii(value).encode())
    return digest.intdigest()


def _hash_array(digest: xxhash.xxh3_64, leaf: Any, is_portable: bool) -> None:
    column_names = [key for key, _ in arrays.pieces(leaf) or []]
    digest.update(ascii(column_names).encode())
    parts = list(arrays.dense_parts(leaf))
    if hasattr(leaf, "axes") and arrays.is_pandas(leaf):
        parts += leaf.axes
    for part in parts:
        stored = [arrays.to_numpy(part)] if is_portable else arrays.stored_values(part)
        for values in stored:
            _hash_values(digest, values)


def _hash_values(digest: xxhash.xxh3_64, values: np.ndarray) -> None:
    digest.update(f"{values.shape}{values.strides}{values.dtype.str}{values.dtype.char}".encode())
    flat = (values if type(values) is np.ndarray else np.ma.filled(values)).ravel(order="K")
    if flat.dtype.hasobject:
        digest.update(hash_of_scalars(values) or ascii(flat.tolist()).encode())
    else:
        digest.update(flat.view(np.uint8).data)


def hash_of_scalars(values: np.ndarray) -> bytes | None:
    """Hash the items of a plain object array, or return None unless all are texts, numbers or None.

    Those cannot change, so an array that still has the same objects is not read again.
    """
    if type(values) is not np.ndarray or values.dtype != object:
        return None
    flat = values.ravel(order="K")
    addresses = xxhash.xxh3_128_intdigest(flat.tobytes())
    if known := _known_items.get(addresses):
        return known[0]
    scalars = _scalars_as_bytes(flat.tolist())
    hashed = scalars and xxhash.xxh3_64_digest(scalars)
    if hashed and flat.size >= plain_data.LEAST_ITEMS:
        _known_items[addresses] = hashed, flat.copy()
        owner = values.base if type(values.base) is np.ndarray else values  # a table makes a new view for each reader
        weakref.finalize(owner, _known_items.pop, addresses, None)
    return hashed


def _scalars_as_bytes(items: list) -> bytes | None:
    if set(map(type, items)) <= _SCALAR_TYPES:
        return marshal.dumps(items, 2)  # later versions also write which of the items are one object
    return None


def _progress_of(iterator: Iterator) -> Any:
    """Return something whose pickle shows whether an iterator has been read, without reading it."""
    if isinstance(iterator, io.IOBase):
        return iterator.tell()
    if inspect.isgenerator(iterator):
        return inspect.getgeneratorstate(iterator)
    return iterator


def byte_count(tree: Any) -> int:
    """Return the size of a tree's data. A module's weights are left out."""
    total = 0
    for leaf in filter(arrays.is_array, leaves(tree, closed=callable)):
        for part in arrays.dense_parts(leaf):
            total += arrays.byte_count(part)
    return total


def describe(tree: Any) -> str:
    """Return a text that shows a tree's data. A module's weights are left out."""
    return "; ".join(map(arrays.describe, leaves(tree, closed=callable)))
