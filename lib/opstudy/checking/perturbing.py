"""Give a call other values of the same shapes: in its arguments, or in the tensors that its function holds."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.calling.trees import Change

# Random numbers repeat along an array that is larger than this. It is a prime, so that no two rows get the same ones.
RANDOM_TABLE_SIZE = 65_521
_SORTED_PREFIX = 1000  # integers count as sorted if this many at their start are


def made_up(arguments: Any, largest_share: float, seed: int, rotate: bool = False) -> Any:
    """Return a copy of the arguments with other values, which are likely to be as valid.

    Each float shrinks by a random share of up to `largest_share`, and with `rotate` also moves along the longest axis.
    Integers may be indices, so they only move along that axis. Sorted ones, such as offsets, stay as they are.
    """
    copy = trees.copied(arguments)
    factors = 1 - largest_share * np.random.default_rng(seed).random(RANDOM_TABLE_SIZE)
    for leaf in trees.distinct(trees.leaves(copy, closed=callable)):
        if arrays.is_dense(leaf) or type(leaf) is list:
            with contextlib.suppress(Exception):  # such as for an array whose elements overlap
                _overwrite(leaf, factors, integer_shift=seed, rotate_floats=rotate)
    return copy


def _overwrite(leaf: Any, factors: np.ndarray, integer_shift: int, rotate_floats: bool) -> None:
    values = arrays.to_numpy(leaf)
    longest_axis = int(np.argmax(values.shape or [0]))
    if values.dtype.kind in "fc":
        if rotate_floats and values.ndim:
            values = np.roll(values, 1, longest_axis)
        arrays.fill(leaf, values * np.resize(factors.astype(values.real.dtype), values.shape))
    elif values.dtype.kind in "iu" and not _looks_sorted(values):
        arrays.fill(leaf, np.roll(values, integer_shift, longest_axis))


def _looks_sorted(values: np.ndarray) -> bool:
    start = values.flat[:_SORTED_PREFIX]
    return not (start[1:] < start[:-1]).any()


@contextlib.contextmanager
def with_changed_weights(function: Any, change: Change) -> Iterator[None]:
    """Apply a change to the floating tensors that a function holds, and to their gradients, and undo it on exit."""
    tensors = trees.distinct(filter(_is_swappable, trees.held_by(function).values()))
    originals = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
    try:
        for tensor, data, gradient in originals:
            _replace_contents(tensor, change(data), None if gradient is None else change(gradient))
        yield
    finally:
        for tensor, data, gradient in originals:
            _replace_contents(tensor, data, gradient)


def _is_swappable(leaf: Any) -> bool:
    return arrays.is_tensor(leaf) and arrays.is_floating(leaf) and leaf.is_leaf


def _replace_contents(tensor: Any, data: Any, gradient: Any) -> None:
    tensor.grad = None  # first, since a gradient must have its tensor's dtype
    tensor.data = data
    tensor.grad = gradient
