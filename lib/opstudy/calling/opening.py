"""Open one object: list what it holds directly. `trees` repeats this until it reaches the leaves."""

import contextlib
import dataclasses
import inspect
import sys
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opstudy.calling import arrays
from opstudy.system import modules

Key = int | str  # a position, or the name of an item or an attribute
Children = Iterable[tuple[Key, Any]]

SCALARS = (bool, int, float, complex, str, bytes, type(None))

_NEVER_OPENED = (*SCALARS, set, frozenset, bytearray, type, ModuleType, Iterator)
_NUMBER_TYPES = frozenset({bool, int, float, complex})
_KEYS_THAT_ARE_NAMES = (*SCALARS, tuple)


class Attribute(str):
    """A key that names an attribute or a variable, and not an item."""


def children(value: Any) -> Children | None:
    """Return the keys and values of what an object holds, or None if it is a leaf."""
    # Most objects are of these exact types, and ruling out every kind of array would cost more than opening them.
    kind = type(value)
    if kind is tuple:
        return enumerate(value)
    if kind is list:
        return _children_of_list(value)
    if kind is dict or kind is OrderedDict:
        return _children_of_mapping(value)
    if kind is FunctionType:
        return _children_of_function(value)
    if isinstance(value, _NEVER_OPENED) or arrays.is_array(value):
        return None
    return _children_of_other(value)


def has_parts(value: Any) -> bool:
    """Return whether it is an array or can be opened, as against a single value."""
    if isinstance(value, (*SCALARS, np.generic)):
        return False
    return arrays.is_array(value) or children(value) is not None


def is_readable(leaf: Any) -> bool:
    """Return whether a leaf has a value that can be compared. Any other leaf is an object that could not be opened."""
    if isinstance(leaf, (*SCALARS, type)):
        return True
    has_equality = type(leaf).__eq__ is not object.__eq__ and not inspect.isroutine(leaf)
    return has_equality or arrays.is_array(leaf)


def _children_of_other(value: Any) -> Children | None:
    if isinstance(value, list):
        return _children_of_list(value)
    if isinstance(value, tuple | deque):
        return enumerate(value)
    if isinstance(value, Mapping) or arrays.is_instance(value, "torch.jit._script", "OrderedDictWrapper"):
        return _children_of_mapping(value)
    if isinstance(value, MethodType):
        return [("__self__", value.__self__), ("__func__", value.__func__)]
    if isinstance(value, FunctionType):  # a proxy for one
        return _children_of_function(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    state = pickled_state(value)
    if state is None or _is_single_value(value, state):
        return None
    return state.items()


def _children_of_list(items: list) -> Children | None:
    """Treat a list of numbers or of texts as one leaf, since walking a million of them would take seconds."""
    kinds = set(map(type, items))
    if kinds <= _NUMBER_TYPES or kinds in ({str}, {bytes}):
        return None
    return enumerate(items)


def _children_of_mapping(mapping: Any) -> Children:
    """Return the items sorted by key, so that two equal dicts give their leaves in one order.

    A module's layers and parameters keep their order, by which they are paired when their names differ.
    """
    items: list[tuple[Key, Any]] = []
    if not len(mapping):  # as a dozen of each module's are
        return items
    for position, (key, item) in enumerate(mapping.items()):
        name = str(key) if isinstance(key, _KEYS_THAT_ARE_NAMES) else position
        items.append((name, item))
    if any(arrays.is_module(item) or arrays.is_parameter(item) for _, item in items):
        return items
    return sorted(items, key=lambda named_item: str(named_item[0]))


def _children_of_function(function: FunctionType) -> Children:
    """Return its defaults and closure. For the user's own code, add the globals and module members that it names."""
    code = function.__code__
    variables = _defaults(function) | _closure(function)
    if not modules.is_installed(code.co_filename):
        names = names_in(code)
        variables |= _look_up(names, function.__globals__)
        variables |= _members_of_users_modules(names, variables)
    return [(Attribute(name), value) for name, value in variables.items()]


def _defaults(function: FunctionType) -> dict[str, Any]:
    defaults = dict(function.__kwdefaults__ or {})
    if function.__defaults__:
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount]
        defaults.update(zip(reversed(parameters), reversed(function.__defaults__), strict=False))
    return defaults


def _closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not set yet
            variables[name] = cell.cell_contents
    return variables


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that the code names, including in its inner functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return names


def _look_up(names: list[str], namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _members_of_users_modules(names: list[str], variables: dict[str, Any]) -> dict[str, Any]:
    """Return what a function reaches through a module of the user's, such as `helpers.TABLE`."""
    members = {}
    for variable, value in variables.items():
        if _is_users_module(value):
            for name, member in _look_up(names, vars(value)).items():
                members[f"{variable}.{name}"] = member
    return members


def _is_users_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    file = vars(value).get("__file__")
    return bool(file) and not modules.is_installed(file)


def pickled_state(value: Any) -> dict[Key, Any] | None:
    """Return what pickling sees of an object, or None if it sees nothing.

    That is its constructor's arguments, its attributes and its items, without those that are None, dtypes or devices.
    """
    try:
        reduced: Any = (None, (), vars(value)) if arrays.is_module(value) else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):  # it is pickled by its name
        return None
    arguments = [argument for argument in reduced[1] if not isinstance(argument, type)]
    state: dict[Key, Any] = dict(enumerate(arguments))
    saved_state = None
    if len(reduced) > 2:  # an object without a state may leave it out
        saved_state = reduced[2]
    for name, attribute in _attributes(saved_state).items():
        state[Attribute(name)] = attribute
    for position, items in enumerate(reduced[3:5]):  # those of a list, and those of a dict
        if items is not None:
            state[f"items {position}"] = list(items)
    return {key: part for key, part in state.items() if not _is_left_out(part)}


def _attributes(state: Any) -> dict[str, Any]:
    """Return the attributes in what `__getstate__` gave."""
    has_slots = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
    if has_slots:
        return {**(state[0] or {}), **state[1]}
    if isinstance(state, dict):
        return state
    return {"state": state}


def _is_left_out(part: Any) -> bool:
    torch = sys.modules.get("torch")
    return part is None or (torch is not None and type(part) in (torch.dtype, torch.device))


def _is_single_value(value: Any, state: dict[Key, Any]) -> bool:
    """Return whether it is an immutable value, such as a date, which is compared whole."""
    # Asking for `__dict__` comes last, since it gives a `functools.partial` one, and so changes what pickling sees.
    if not is_readable(value) or not isinstance(value, Hashable) or hasattr(value, "__dict__"):
        return False
    return not any(map(arrays.is_array, state.values()))
