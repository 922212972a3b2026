"""Give a call other values of the same shapes: in its arguments, or in the tensors that its function holds."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.calling.trees import Change

# Random numbers repeat along an array that is larger than this. It is a prime, so that no two rows get the same ones.
_RANDOM_TABLE_SIZE = 65_521
_LEAST_FOR_A_MAGNITUDE = 4  # values in a row or a column
_SORTED_PREFIX = 1000  # integers count as sorted if this many at their start are


def made_up(arguments: Any, largest_share: float, seed: int, rotate: bool = False) -> Any:
    """Return a copy of the arguments with other values, which are likely to be as valid.

    Each float shrinks by a random share of up to `largest_share`, and with `rotate` also moves along the longest axis.
    Integers may be indices, so they only move along that axis. Sorted ones, such as offsets, stay as they are.
    """
    copy = trees.copied(arguments)
    factors = _factors(largest_share, seed)
    for leaf in trees.distinct(trees.leaves(copy, closed=callable)):
        if arrays.is_dense(leaf) or type(leaf) is list:
            with contextlib.suppress(Exception):  # such as for an array whose elements overlap
                _overwrite(leaf, factors, integer_shift=seed, rotate_floats=rotate)
    return copy


def with_halved_integers(arguments: Any) -> Any:
    """Return the arguments with other integers, which are still valid as indices, and in the same order."""

    def halved(leaf: Any) -> Any:
        if arrays.is_dense(leaf) and arrays.to_numpy(leaf).dtype.kind in "iu":
            return copy_with_values(leaf, arrays.to_numpy(leaf) // 2)
        return leaf

    return trees.rebuilt(arguments, halved, closed=callable)


def nudging(steps: int, seed: int) -> Change:
    """Return a change that moves each float up or down by some steps of its dtype.

    Equal values move alike, and small whole numbers and halves stay, since they often mark a tie or an edge.
    """
    multiplier = np.random.default_rng(seed).integers(2**63, dtype=np.uint64) * np.uint64(2) + np.uint64(1)

    @np.errstate(all="ignore")
    def nudged(leaf: Any) -> Any:
        if not arrays.is_dense(leaf) or not arrays.is_floating(leaf):
            return leaf
        values = arrays.to_numpy(leaf)
        bits = np.asarray(values.real, np.float64).view(np.uint64)
        moves_up = (bits ^ (bits >> np.uint64(32))) * multiplier >= 2**63
        step = values * (steps * epsilon(leaf))
        doubled = 2 * values
        stays = (doubled == doubled.round()) & (np.abs(values) < 1 / (8 * epsilon(leaf))) | ~np.isfinite(values)
        return copy_with_values(leaf, np.where(stays, values, np.where(moves_up, values + step, values - step)))

    return nudged


def rearranging(seed: int, factor: float) -> Change:
    """Return a change that gives the data other values of the same kind, in which a small row or column stays small.

    The floats are also multiplied by `factor`, whose sign applies only to an array that has both signs.
    """
    factors = _factors(0.5, seed)

    @np.errstate(all="ignore")
    def rearranged(leaf: Any) -> Any:
        if not arrays.is_dense(leaf) or arrays.is_parameter(leaf) or not leaf.ndim:
            return leaf
        values = arrays.to_numpy(leaf)
        longest_axis = int(np.argmax(values.shape))
        if values.dtype.kind in "iu" and not _looks_sorted(values):
            return copy_with_values(leaf, np.roll(values, seed, longest_axis))
        if not arrays.is_floating(leaf):
            return leaf
        magnitudes = _magnitudes(values)
        has_both_signs = (values.real < 0).any() and (values.real > 0).any()
        moved = np.roll(values / magnitudes, seed, longest_axis) * magnitudes * np.resize(factors, values.shape)
        moved *= factor if has_both_signs else abs(factor)
        return copy_with_values(leaf, np.where(np.isfinite(values) & np.isfinite(moved), moved, values))

    return rearranged


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """Return how large each value is expected to be, by the mean sizes of its row and its column."""
    sizes = np.nan_to_num(np.abs(values), posinf=0)
    magnitudes = np.ones([1] * values.ndim)
    for axis, length in enumerate(values.shape):
        if values.size >= _LEAST_FOR_A_MAGNITUDE * length > 0:
            other_axes = tuple(other for other in range(values.ndim) if other != axis)
            magnitudes = magnitudes * sizes.mean(other_axes, np.float64, keepdims=True)
    return magnitudes


def epsilon(leaf: Any) -> float:
    """Return the step from 1 to the next value of a floating array's dtype."""
    library = sys.modules["torch"] if arrays.is_tensor(leaf) else np
    return float(library.finfo(leaf.dtype).eps)


def copy_with_values(leaf: Any, values: np.ndarray) -> Any:
    """Return an array of the leaf's type, dtype and layout that holds other values."""
    if arrays.is_tensor(leaf):
        tensor = leaf.detach().clone()
        arrays.fill(tensor, values)
        return tensor.requires_grad_(leaf.requires_grad)
    array = leaf.copy(order="K")
    arrays.fill(array, values)
    return array


def _factors(largest_share: float, seed: int) -> np.ndarray:
    return 1 - largest_share * np.random.default_rng(seed).random(_RANDOM_TABLE_SIZE)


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
    tensors = trees.distinct(filter(_is_swappable, trees.arrays_held_by(function).values()))
    originals = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
    try:
        for tensor, _, gradient in originals:
            _replace_contents(tensor, change(tensor).detach(), None if gradient is None else change(gradient))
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
