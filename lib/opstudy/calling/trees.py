"""One walk that opens any object, by what pickling sees of it. Arrays and plain values are its leaves."""

import contextlib
import copy
import dataclasses
import inspect
import io
import pickle
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from opstudy.calling import arrays
from opstudy.sending.pickling import strided_array
from opstudy.system import modules

Path = tuple[int | str, ...]  # positions, and the names of keys and attributes
MODULE_KEYS = ("_modules", "_parameters", "_buffers")

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_DEEPEST = 60


class Attribute(str):
    """A key that names an attribute, and not an item."""


class Node(NamedTuple):
    path: Path
    value: Any
    is_leaf: bool


def walk(tree: Any, closed: Callable[[Any], bool] = inspect.isroutine) -> list[Node]:
    """Everything in it, parents first. What is `closed` is a leaf, and an object that comes twice is opened once."""
    nodes: list[Node] = []
    _visit((), tree, closed, nodes, {})
    return nodes


def _visit(path: Path, value: Any, closed: Callable[[Any], bool], nodes: list[Node], opened: dict[int, Any]) -> None:
    """As a closure it would be a reference cycle, and keep each output alive until the next collection."""
    if id(value) in opened:
        return
    is_leaf = type(value) in _SCALARS or arrays.is_tensor(value) or closed(value) or len(path) > _DEEPEST
    children = None if is_leaf else _children(value)
    nodes.append(Node(path, value, children is None))
    if children is not None:
        opened[id(value)] = value
        for key, child in children:
            _visit((*path, key), child, closed, nodes, opened)
        if isinstance(value, tuple | list | dict):
            del opened[id(value)]


def flatten(tree: Any, closed: Callable[[Any], bool] = inspect.isroutine) -> dict[Path, Any]:
    return {node.path: node.value for node in walk(tree, closed) if node.is_leaf}


def leaves(tree: Any, closed: Callable[[Any], bool] = inspect.isroutine) -> list[Any]:
    return [node.value for node in walk(tree, closed) if node.is_leaf]


def held_by(function: Any) -> dict[Path, Any]:
    """The leaves that a function or a module holds, closes over or names."""
    return flatten(function, closed=inspect.isbuiltin)


def name(path: Path) -> str:
    """As a user would write it, without the levels that torch adds."""
    return ".".join(str(key) for key in path if key not in (*MODULE_KEYS, "_orig_mod", "__self__"))


def is_plain(leaf: Any) -> bool:
    """Whether a leaf can be read. The others could not be opened."""
    has_equality = type(leaf).__eq__ is not object.__eq__ and not inspect.isroutine(leaf)
    return has_equality or isinstance(leaf, (*_SCALARS, type)) or arrays.is_array(leaf)


def has_parts(value: Any) -> bool:
    return not isinstance(value, (*_SCALARS, np.generic)) and (arrays.is_array(value) or _children(value) is not None)


def _children(value: Any) -> Iterable[tuple[int | str, Any]] | None:
    if isinstance(value, (*_SCALARS, set, frozenset, bytearray, type, ModuleType, Iterator)) or arrays.is_array(value):
        return None
    if isinstance(value, list):  # a million numbers are one leaf, since walking them would take seconds
        kinds = set(map(type, value))
        return None if kinds <= {bool, int, float, complex} or kinds in ({str}, {bytes}) else enumerate(value)
    if isinstance(value, tuple | deque):
        return enumerate(value)
    if isinstance(value, Mapping) or arrays.is_instance(value, "torch.jit._script", "OrderedDictWrapper"):
        items = [(str(k) if isinstance(k, (*_SCALARS, tuple)) else i, v) for i, (k, v) in enumerate(value.items())]
        return _in_order(items)
    if isinstance(value, FunctionType | MethodType):
        return _named_by(value).items()
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if hasattr(value, f.name)]
    found = state(value)
    is_one_value = is_plain(value) and isinstance(value, Hashable) and not hasattr(value, "__dict__")  # such as a date
    return None if found is None or (is_one_value and not any(map(arrays.is_array, found.values()))) else found.items()


def _in_order(items: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Keys are sorted, so that two equal dicts give their leaves in one order. Those of a module keep theirs."""
    is_module = any(arrays.is_module(item) or arrays.is_parameter(item) for _, item in items)
    return items if is_module else sorted(items, key=lambda item: str(item[0]))


def state(value: Any) -> dict[int | str, Any] | None:
    """What pickling sees of an object; None if it sees nothing. Blank attributes, dtypes and devices are left out."""
    try:
        reduced: Any = (None, (), vars(value)) if arrays.is_module(value) else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):
        return None
    arguments, own, items = reduced[1], reduced[2] if len(reduced) > 2 else None, reduced[3:5]
    if isinstance(own, tuple) and len(own) == 2 and isinstance(own[1], dict):  # it has slots
        own = {**(own[0] or {}), **own[1]}
    attributes = own if isinstance(own, dict) else {"state": own}
    found: dict[int | str, Any] = dict(enumerate(each for each in arguments if not isinstance(each, type)))
    found |= {Attribute(key): each for key, each in attributes.items()}
    found |= {f"items {place}": list(each) for place, each in enumerate(items) if each is not None}
    return {k: v for k, v in found.items() if v is not None and not arrays.is_instance(v, "torch", "dtype", "device")}


def _named_by(function: FunctionType | MethodType) -> dict[int | str, Any]:
    """Its closure and defaults. In a user's own code, also the globals that it names, and those of their modules."""
    if isinstance(function, MethodType):
        return {"__self__": function.__self__, "__func__": function.__func__}
    code, found = function.__code__, dict(function.__kwdefaults__ or {})
    found |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not set yet
            found[variable] = cell.cell_contents
    names = [] if modules.is_installed(code.co_filename) else names_in(code)
    found |= {each: function.__globals__[each] for each in names if each in function.__globals__}
    for owner, module in list(found.items()):
        if isinstance(module, ModuleType) and not modules.is_installed(vars(module).get("__file__") or __file__):
            found |= {f"{owner}.{each}": vars(module)[each] for each in names if each in vars(module)}
    return {Attribute(key): each for key, each in found.items()}


def names_in(code: CodeType) -> list[str]:
    inner = [each for const in code.co_consts if isinstance(const, CodeType) for each in names_in(const)]
    return [*code.co_names, *inner]


def rebuilt(tree: Any, change: Callable[[Any], Any], closed: Callable[[Any], bool] = inspect.isroutine) -> Any:
    """The tree with each leaf changed. Only what holds a changed leaf is copied, and what was shared stays shared."""
    nodes = walk(tree, closed)
    memo = {id(leaf): _changed(leaf, change) for leaf in {id(n.value): n.value for n in nodes if n.is_leaf}.values()}
    if all(memo[id(node.value)] is node.value for node in nodes if node.is_leaf):
        return tree
    return copy.deepcopy(tree, memo)


def _changed(leaf: Any, change: Callable[[Any], Any]) -> Any:
    if (new := change(leaf)) is leaf or not arrays.is_parameter(leaf):
        return new
    parameter = type(leaf)(new.detach(), leaf.requires_grad)
    parameter.grad = None if leaf.grad is None else change(leaf.grad)
    return parameter


def copied(tree: Any) -> Any:
    """A deep copy with the same strides and gradients, and without what a table has cached about itself."""
    memo, found = {}, leaves(tree)
    for leaf in found:
        if arrays.is_tensor(leaf) and (not leaf.is_leaf or arrays.is_sparse(leaf)):  # deepcopy refuses these
            memo[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad)
        elif type(leaf) is np.ndarray and not (leaf.flags.forc or leaf.dtype.hasobject):  # deepcopy closes its gaps
            memo[id(leaf)] = strided_array(leaf, leaf.strides)
        elif not arrays.is_native(leaf) and not isinstance(leaf, (*_SCALARS, list)) and not arrays.is_module(leaf):
            memo[id(leaf)] = leaf  # unless it can be pickled
            with contextlib.suppress(Exception):
                memo[id(leaf)] = pickle.loads(pickle.dumps(leaf, 5))
    duplicate = copy.deepcopy(tree, memo)
    for parameter in filter(arrays.is_parameter, found):
        if parameter.grad is not None and id(parameter) in memo:  # deepcopy leaves it behind
            memo[id(parameter)].grad = parameter.grad.clone()
    return duplicate


def mark(leaf: Any) -> int:
    """A number that changes when the leaf's values, shape, strides, type or labels do. It spares a second copy."""
    digest = xxhash.xxh3_64()
    if isinstance(leaf, np.memmap) and not leaf.flags.writeable:  # it may be larger than the memory
        digest.update(ascii((leaf.filename, leaf.offset, leaf.shape)).encode())
    elif arrays.is_array(leaf):
        labels = leaf.axes if hasattr(leaf, "axes") and arrays.is_pandas(leaf) else []
        digest.update(ascii([key for key, _ in arrays.pieces(leaf) or []]).encode())
        for values in map(arrays.to_numpy, [*arrays.dense_parts(leaf), *labels]):
            digest.update(repr((values.shape, values.strides, values.dtype)).encode())
            flat = np.ma.filled(values).ravel(order="K")
            digest.update(ascii(flat.tolist()).encode() if flat.dtype.hasobject else flat.view(np.uint8).data)
    elif isinstance(leaf, Iterator):
        with contextlib.suppress(Exception):
            place = inspect.getgeneratorstate(leaf) if inspect.isgenerator(leaf) else None
            digest.update(pickle.dumps(leaf.tell() if isinstance(leaf, io.IOBase) else place or leaf))
    elif is_plain(leaf):
        digest.update(ascii(sorted(map(ascii, leaf)) if isinstance(leaf, set | frozenset) else leaf).encode())
    return digest.intdigest()


def fingerprint(tree: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr([mark(leaf) for leaf in leaves(tree)]).encode())


def byte_count(tree: Any) -> int:
    """Of its data. A module's weights are left out."""
    parts = (part for leaf in filter(arrays.is_array, leaves(tree, callable)) for part in arrays.dense_parts(leaf))
    return sum((part if arrays.is_tensor(part) else arrays.to_numpy(part)).nbytes for part in parts)


def describe(tree: Any) -> str:
    return "; ".join(map(arrays.describe, leaves(tree, callable)))


def on_host(tree: Any) -> Any:
    return rebuilt(tree, lambda leaf: leaf.detach().cpu() if arrays.is_tensor(leaf) else leaf)
