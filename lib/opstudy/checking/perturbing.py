"""Other values of the same shapes, and how far rounding alone moves a result."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch
from opstudy.checking.answers import Answer
from opstudy.checking.tolerances import Leeway, Pair

Change = Callable[[Any], Any]

# Steps that each float moves, and the multiple of the result's movement that is allowed. Right code was seen up to 11
# times its noise off, and wrong code from 200. Rounding can also flip a ReLU, which only longer moves are sure to do.
_TRIALS = (((1, 32), (1, 32), (1, 32)), ((16, 2), (-16, 2), (16, 2), (-16, 2)))
_TABLE = 65_521  # random numbers, which repeat along a larger array. A prime, so that no two rows get the same ones
_COARSE = 2.0**-10  # a tolerance so wide that its noise could excuse anything


class Noise:
    """How far each part of a result moves when every float that it comes from moves by a step."""

    def __init__(self, native: Answer, run: Callable[[Change], Result]) -> None:
        self._native, self._run = native, run
        self._limits: dict[str, np.ndarray] = {}
        self._stages = list(_TRIALS)

    def explains(self, failed: list[Pair], results: list[Result], leeway: Leeway) -> bool:
        """Whether, in the parts that failed, each result is within a small multiple of the noise."""
        if not all(pair.tolerance and (pair.own_dtype == pair.dtype or leeway != Leeway()) for pair in failed):
            return False
        if any(pair.rule == "relative" and pair.tolerance > _COARSE for pair in failed):
            return False  # one step of such an input moves a result by more than the rule allows
        labels = {pair.label for pair in failed}
        try:
            pairs = [pair for result in results for pair in self._native.pairs(result)]
            largest_scale = max(pair.scale for pair in pairs)
            errors = [(pair, pair.excess()) for pair in pairs if pair.label in labels]
            if any(pair.largest_error() > largest_scale / 8 for pair in failed if _is_coarse(pair, leeway)):
                return False
            while not all(self._allows(pair, excess, leeway) for pair, excess in errors):
                if not self._stages or not all(np.isfinite(excess).all() for _, excess in errors):
                    return False
                if not self._limits and not self._repeats(within=_COARSE * largest_scale):
                    self._stages.clear()
                    return False
                self._measure(self._stages.pop(0))
        except (Mismatch, RuntimeError, ValueError, TypeError, KeyError):  # it need not take other values
            return False
        return labels == {pair.label for pair, _ in errors}

    def _repeats(self, within: float) -> bool:
        """What a random function gives next is no rounding noise."""
        return all(pair.largest_error() <= within for pair in self._native.pairs(self._run(lambda leaf: leaf)))

    def _allows(self, pair: Pair, excess: np.ndarray, leeway: Leeway) -> bool:
        """Both the largest error and the mean one count, or one value that jumps would excuse all the rest."""
        limits = self._limits.get(pair.label, np.zeros(2))
        is_all_noise = limits[1] * pair.tolerance > 1  # such as a gradient that is truly zero, in any precision
        return bool((excess <= limits).all() or (is_all_noise and leeway != Leeway()))

    def _measure(self, trials: tuple[tuple[int, int], ...]) -> None:
        for number, (steps, multiple) in enumerate(trials):
            draw = number if abs(steps) == 1 else 3 + number // 2  # two that move apart share their directions
            for pair in self._native.pairs(self._run(nudging(steps, draw))):
                moved = np.nan_to_num(multiple * pair.excess(), posinf=0) if pair.tolerance else np.zeros(2)
                self._limits[pair.label] = np.maximum(self._limits.get(pair.label, 0), moved)


def _is_coarse(pair: Pair, leeway: Leeway) -> bool:
    return pair.tolerance > _COARSE or leeway != Leeway()


def nudging(steps: int, seed: int) -> Change:
    """Each float moves up or down. Whole numbers and halves stay: they are exact, and often mark a tie or an edge."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], _TABLE)

    def nudged(leaf: Any) -> Any:
        if not _is_dense(leaf) or not arrays.is_floating(leaf):
            return leaf
        library = sys.modules["torch"] if arrays.is_tensor(leaf) else np
        values, eps = arrays.to_numpy(leaf), float(library.finfo(leaf.dtype).eps)
        factors = np.resize((1 + steps * eps * signs).astype(values.real.dtype), values.shape)
        doubled = 2 * values
        return _like(leaf, np.where(doubled == doubled.round(), values, values * factors))

    return nudged


def made_up(arguments: Any, size: float, seed: int, rotate: bool = False) -> Any:
    """A copy in which each float shrinks by up to this share, and may rotate. Integers rotate unless sorted."""
    copy, factors = trees.copied(arguments), 1 - size * np.random.default_rng(seed).random(_TABLE)
    for leaf in {
        id(leaf): leaf for leaf in trees.leaves(copy, callable) if _is_dense(leaf) or type(leaf) is list
    }.values():
        with contextlib.suppress(Exception):  # such as one whose elements overlap
            values = arrays.to_numpy(leaf)
            axis = int(np.argmax(values.shape or [0]))
            if values.dtype.kind in "fc":
                values = np.roll(values, 1, axis) if rotate and values.ndim else values
                _fill(leaf, values * np.resize(factors.astype(values.real.dtype), values.shape))
            elif values.dtype.kind in "iu" and (values.flat[1:1000] < values.flat[: min(values.size, 1000) - 1]).any():
                _fill(leaf, np.roll(values, seed, axis))
    return copy


@contextlib.contextmanager
def swapped(function: Any, change: Change) -> Iterator[None]:
    """For a while, the floating tensors that a function holds have other values."""
    held = [leaf for leaf in trees.held_by(function).values() if arrays.is_tensor(leaf) and arrays.is_floating(leaf)]
    saved = {id(leaf): (leaf, leaf.data, leaf.grad) for leaf in held if leaf.is_leaf}.values()
    try:
        for leaf, data, gradient in saved:
            _set(leaf, change(data), None if gradient is None else change(gradient))
        yield
    finally:
        for leaf, data, gradient in saved:
            _set(leaf, data, gradient)


def _set(tensor: Any, data: Any, gradient: Any) -> None:
    tensor.grad = None
    tensor.data = data
    tensor.grad = gradient


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or (arrays.is_tensor(leaf) and not (arrays.is_sparse(leaf) or leaf.is_nested))


def _like(leaf: Any, values: np.ndarray) -> Any:
    copy = leaf.detach().clone() if arrays.is_tensor(leaf) else leaf.copy(order="K")
    _fill(copy, values)
    return copy.requires_grad_(leaf.requires_grad) if arrays.is_tensor(leaf) else copy


def _fill(leaf: Any, values: np.ndarray) -> None:
    if arrays.is_tensor(leaf):
        leaf.detach().copy_(sys.modules["torch"].as_tensor(values))
    elif isinstance(leaf, list):
        leaf[:] = values.tolist()
    else:
        np.copyto(leaf, values)
