"""The arguments of one call, seen as data that can be edited."""

import copy
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opstudy.calling import arrays, opening, trees
from opstudy.checking import perturbing

Place = tuple[Any, ...]  # the keys that lead to a leaf, and then a column's position if the leaf is a table

_SAMPLE_SIZE = 2**16


@dataclass(frozen=True, eq=False)
class Slot:
    """The values of an array, of a list of numbers, or of a table's column."""

    place: Place
    name: str
    values: np.ndarray
    holder: Any  # the array, list or column itself

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def limits(self) -> Any:
        """The `finfo` of a slot of floats."""
        if arrays.is_tensor(self.holder):
            return sys.modules["torch"].finfo(self.holder.dtype)
        return np.finfo(self.values.dtype)

    @cached_property
    def levels(self) -> np.ndarray:
        """The distinct values at its start."""
        return np.unique(self.values.flat[:_SAMPLE_SIZE])

    @property
    def is_constant(self) -> bool:
        return len(self.levels) == 1 and self.values.size > 1

    @property
    def is_mask(self) -> bool:
        """Whether it repeats at most two values, which then stand for something and cannot be changed freely."""
        return len(self.levels) <= 2 < self.values.size


@dataclass(frozen=True, eq=False)
class Data:
    """Only tuples, lists, dicts and dataclasses are opened. Any other object may have rules that an edit breaks."""

    arguments: tuple
    names: tuple[str, ...]  # of the arguments

    @cached_property
    def leaves(self) -> dict[Place, Any]:
        found: dict[Place, Any] = {}
        _mapped(self.arguments, found.setdefault)
        return found

    @cached_property
    def arrays(self) -> dict[Place, Any]:
        """The arrays, tables and lists of numbers. One that is given twice is here once."""
        first_places = {id(leaf): place for place, leaf in reversed(self.leaves.items()) if _is_editable(leaf)}
        return {place: leaf for place, leaf in self.leaves.items() if first_places.get(id(leaf)) == place}

    @cached_property
    def slots(self) -> dict[Place, Slot]:
        slots = {}
        for place, leaf in self.arrays.items():
            holders = {place: (self.name_of(place), leaf)}
            if is_table(leaf):
                name = self.name_of(place)
                holders = {(*place, i): (f"{name}[{key!r}]", column) for i, (key, column) in enumerate(leaf.items())}
            for slot_place, (name, holder) in holders.items():
                if _holds_plain_numbers(holder):
                    slots[slot_place] = Slot(slot_place, name, arrays.to_numpy(holder), holder)
        return slots

    @cached_property
    def size(self) -> int:
        """The number of values in all the arrays."""
        return sum(math.prod(shape_of(leaf)) for leaf in self.arrays.values())

    def name_of(self, place: Place) -> str:
        """Return a place as a user would write it, such as "batch['x']"."""
        position, *keys = place
        parts = [f".{key}" if isinstance(key, opening.Attribute) else f"[{key!r}]" for key in keys]
        return self.names[position] + "".join(parts)

    def with_leaves(self, new: Mapping[Place, Any]) -> "Data":
        """Return the data with these leaves replaced. An array that is given twice is replaced in both places."""
        by_id = {id(self.arrays[place]): leaf for place, leaf in new.items() if place in self.arrays}

        def change(place: Place, leaf: Any) -> Any:
            return new[place] if place in new else by_id.get(id(leaf), leaf)

        return replace(self, arguments=_mapped(self.arguments, change))

    def with_values(self, new: Mapping[Place, np.ndarray]) -> "Data":
        """Return the data with other values, of the same shapes, in these slots."""
        leaves: dict[Place, Any] = {}
        for place, values in new.items():
            holder = _holder_with(self.slots[place].holder, values)
            if place in self.arrays:
                leaves[place] = holder
            else:
                table = leaves.setdefault(place[:-1], self.arrays[place[:-1]].copy())
                table.isetitem(place[-1], holder)
        return self.with_leaves(leaves)

    def copied(self) -> "Data":
        """Return the data with arrays of its own, so that what one call does to them reaches no other."""
        return self.with_leaves(dict(zip(self.arrays, trees.copied(tuple(self.arrays.values())), strict=True)))


def is_table(leaf: Any) -> bool:
    return arrays.is_instance(leaf, "pandas", "DataFrame")


def is_strided(leaf: Any) -> bool:
    """Return whether it is a plain array of NumPy or torch. A parameter is none, since an optimizer may hold it."""
    if arrays.is_tensor(leaf):
        return type(leaf) is sys.modules["torch"].Tensor and arrays.is_dense(leaf) and not leaf.is_quantized
    return type(leaf) in (np.ndarray, np.memmap)


def shape_of(leaf: Any) -> tuple[int, ...]:
    return (len(leaf),) if isinstance(leaf, list) else tuple(leaf.shape)


def _is_editable(leaf: Any) -> bool:
    is_pandas = arrays.is_instance(leaf, "pandas", "Series", "DataFrame")
    return (is_strided(leaf) or is_pandas or type(leaf) is list) and 0 not in shape_of(leaf)


def _holds_plain_numbers(holder: Any) -> bool:
    """Return whether it holds real numbers, booleans or times, of one dtype that NumPy can edit."""
    if isinstance(holder, list):
        return set(map(type, holder)) in ({float}, {int}, {bool}) and np.asarray(holder).dtype.kind in "fib"
    if arrays.is_tensor(holder):
        is_float = holder.is_floating_point()
        return holder.itemsize > 1 if is_float else arrays.dtype_name(holder).startswith(("int", "uint8", "bool"))
    return isinstance(holder.dtype, np.dtype) and holder.dtype.kind in "fiubM"


def _holder_with(holder: Any, values: np.ndarray) -> Any:
    if isinstance(holder, list):
        return values.astype(type(holder[0])).tolist()
    if arrays.is_pandas(holder):
        return type(holder)(values.astype(holder.dtype), index=holder.index, name=holder.name)
    return perturbing.copy_with_values(holder, np.array(values, arrays.to_numpy(holder).dtype))


def _mapped(tree: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Return a tree with `change` applied to each leaf. Containers in which nothing changes are not copied."""
    items = _items_of(tree)
    if items is None:
        return change(place, tree)
    new_items = {key: _mapped(item, change, (*place, key)) for key, item in items.items()}
    if all(new_items[key] is item for key, item in items.items()):
        return tree
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(new_items.values())
    duplicate = copy.copy(tree)
    for key, item in new_items.items():
        if isinstance(key, opening.Attribute):
            object.__setattr__(duplicate, key, item)
        else:
            duplicate[key] = item
    return duplicate


def _items_of(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, tuple) or (type(tree) is list and opening.children(tree) is not None):
        return dict(enumerate(tree))
    if callable(tree):
        return None
    if isinstance(tree, MutableMapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree):
        return {opening.Attribute(name): value for name, value in opening.children(tree) or ()}
    return None
