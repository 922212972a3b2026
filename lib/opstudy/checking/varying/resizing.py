"""Cut or extend the arrays of an input together, so that they still fit each other."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opstudy.calling import arrays
from opstudy.checking.varying.data import Data, Place, is_strided, is_table, shape_of
from opstudy.checking.varying.properties import Properties

Axis = tuple[Place, int]
Group = tuple[Axis, ...]  # axes that keep one length

LEAST_SIZE = 8  # a smaller integer is more likely to be a dim or a count that equals a length by chance
_MOST_SEARCHED = 2**24  # integers, for the largest of them


def lengths(data: Data) -> dict[Axis, int]:
    """Return the length of each axis, the last axes first. A table has only its rows."""
    found: dict[Axis, int] = {}
    for place, leaf in data.arrays.items():
        shape = shape_of(leaf)[:1] if is_table(leaf) else shape_of(leaf)
        found |= {(place, axis): shape[axis] for axis in reversed(range(len(shape)))}
    return found


def groups(data: Data) -> dict[int, Group]:
    """Group the axes by their length. Those of length one may be meant to broadcast, and are left out.

    There are none if some integers end at a length, as offsets do. Cutting would make those invalid.
    """
    by_length: dict[int, list[Axis]] = {}
    for axis, length in lengths(data).items():
        if length > 1:
            by_length.setdefault(length, []).append(axis)
    if any(largest >= LEAST_SIZE and largest in by_length for largest in _largest_integers(data).values()):
        return {}
    return {length: tuple(axes) for length, axes in by_length.items()}


def size_with(data: Data, new_lengths: Mapping[Axis, int]) -> int:
    """Return how many values the data would have."""
    return sum(
        math.prod(new_lengths.get((place, axis), length) for axis, length in enumerate(shape_of(leaf)))
        for place, leaf in data.arrays.items()
    )


def resized(data: Data, properties: Properties, windows: Mapping[Axis, range]) -> Data | None:
    """Return the data with these positions along these axes, or None if it would then lose a property.

    Positions beyond the end wrap around. Indices and sizes among the arguments are made to fit.
    """
    old_lengths = lengths(data)
    windows = {axis: window for axis, window in windows.items() if window != range(old_lengths[axis])}
    leaves: dict[Place, Any] = {}
    for (place, axis), window in windows.items():
        leaf = leaves.get(place, data.arrays[place])
        if arrays.is_pandas(leaf) and window.stop > len(leaf):  # its index would repeat
            return None
        leaves[place] = _taken(leaf, axis, window)
    changes = {(old_lengths[axis], len(window)) for axis, window in windows.items()}
    cut = data.with_leaves(leaves | _sizes_that_follow(data, leaves, changes))

    new_values = {}
    index_bounds = _index_bounds(data, changes)
    for place, slot in cut.slots.items():
        values = _below(slot.values, index_bounds.get(place))
        if slot.is_float and slot.values.size > data.slots[place].values.size and not data.slots[place].is_mask:
            values = _without_repeats(values)
        restored = properties.restored(slot, values)
        if restored is None:
            return None
        if restored is not slot.values:
            new_values[place] = restored
    return cut.with_values(new_values)


def _taken(leaf: Any, axis: int, window: range) -> Any:
    positions = np.asarray(window) % shape_of(leaf)[axis]
    if isinstance(leaf, list):
        return [leaf[position] for position in positions]
    if not is_strided(leaf):
        return leaf.iloc[window.start : window.stop].copy()
    if arrays.is_tensor(leaf):
        return leaf.detach()[(slice(None),) * axis + (positions,)].contiguous()
    return np.asarray(leaf.take(positions, axis))


def _sizes_that_follow(data: Data, new_leaves: Mapping[Place, Any], changes: set[tuple[int, int]]) -> dict[Place, int]:
    """Return new values for the plain integers that give a length, or an array's number of values."""
    counts = {math.prod(shape_of(data.arrays[place])): math.prod(shape_of(leaf)) for place, leaf in new_leaves.items()}
    new_sizes = {old: new for old, new in (counts | dict(changes)).items() if old >= LEAST_SIZE}
    return {place: new_sizes[leaf] for place, leaf in data.leaves.items() if type(leaf) is int and leaf in new_sizes}


def _largest_integers(data: Data) -> dict[Place, int]:
    integers = {place: slot.values for place, slot in data.slots.items() if slot.values.dtype.kind in "iu"}
    return {place: int(np.atleast_1d(values)[-_MOST_SEARCHED:].max()) for place, values in integers.items()}


def _index_bounds(data: Data, changes: set[tuple[int, int]]) -> dict[Place, int]:
    """For the integers that may be indices into an axis that changes, return the least new length of such an axis."""
    bounds = {}
    for place, largest in _largest_integers(data).items():
        new_lengths = [new for old, new in changes if old > largest]
        if new_lengths and largest > 1:  # zeros and ones are a mask, which must not become all zeros
            bounds[place] = min(new_lengths)
    return bounds


def _below(indices: np.ndarray, bound: int | None) -> np.ndarray:
    """Scale indices down, which keeps their order. Negative ones may be markers, and stay."""
    if bound is None or indices.max() < bound:
        return indices
    scaled = indices.astype(np.int64) * bound // (int(indices.max()) + 1)
    return np.where(indices < 0, indices, scaled).astype(indices.dtype)


def _without_repeats(values: np.ndarray) -> np.ndarray:
    """Move the values a little, since those that wrapped around would make ties."""
    return values * np.random.default_rng(0).uniform(0.9, 1, values.shape)
