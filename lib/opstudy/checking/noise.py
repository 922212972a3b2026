"""Measure how far rounding alone moves a result, to tell a sensitive computation from a wrong one.

Right code can miss the tolerance, as in a deep model, or in `x - x.mean()` for values near a million. If moving each
input by one step of its dtype moves the right result about as far, the error is rounding noise.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.calling import arrays
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch
from opstudy.calling.trees import Change
from opstudy.checking.answers import Answer
from opstudy.checking.perturbing import RANDOM_TABLE_SIZE
from opstudy.checking.tolerances import NO_LEEWAY, Leeway, Pair


@dataclass(frozen=True)
class _Nudge:
    """One call of the right function with its floats moved."""

    steps: int  # how far each float moves
    seed: int  # chooses which floats move up, and which down
    allowed_multiple: int  # of the distance that the result then moves


# Right code was seen up to 11 times its noise off, and wrong code from 200.
_SHORT_NUDGES = (_Nudge(1, 0, 32), _Nudge(1, 1, 32), _Nudge(1, 2, 32))
# Rounding can also flip a ReLU, which only longer moves, made in both directions, are sure to do.
_LONG_NUDGES = (_Nudge(16, 3, 2), _Nudge(-16, 3, 2), _Nudge(16, 4, 2), _Nudge(-16, 4, 2))

_COARSE_TOLERANCE = 2.0**-10  # beyond this, the noise is so large that it could excuse anything
_LARGEST_COARSE_ERROR = 1 / 8  # of the result's scale, which limits what such noise excuses
_LARGEST_REPEAT_ERROR = 2.0**-10  # of the result's scale, between two calls of a function that is not random


class Noise:
    """How far each part of a result moves when every float that it comes from moves by a step.

    `native` is the answer in the inputs' own precision, and `run` repeats its call with a change to the floats. The
    noise is measured only as far as it is needed, and then serves every variant.
    """

    def __init__(self, native: Answer, run: Callable[[Change], Result]) -> None:
        self._native = native
        self._run = run
        self._remaining_nudges: list[tuple[_Nudge, ...]] = [_SHORT_NUDGES, _LONG_NUDGES]
        # By a pair's label: the largest error and the mean error that are allowed, as multiples of its tolerance.
        self._limits: dict[str, np.ndarray] = {}

    def explains(self, failed: list[Pair], results: list[Result], leeway: Leeway) -> bool:
        """Return whether, in the parts that failed, each of the results is within a small multiple of the noise."""
        if not all(_may_be_noise(pair, leeway) for pair in failed):
            return False
        try:
            return self._are_within_noise(failed, results, leeway)
        except (Mismatch, RuntimeError, ValueError, TypeError, KeyError):  # the function need not take other values
            return False

    def _are_within_noise(self, failed: list[Pair], results: list[Result], leeway: Leeway) -> bool:
        failed_labels = {pair.label for pair in failed}
        pairs = [pair for result in results for pair in self._native.pairs(result)]
        scale = max(pair.scale for pair in pairs)
        suspects = [(pair, pair.errors_in_tolerances()) for pair in pairs if pair.label in failed_labels]
        if any(_is_coarse(pair, leeway) and pair.largest_error() > _LARGEST_COARSE_ERROR * scale for pair in failed):
            return False

        are_errors_finite = all(np.isfinite(errors).all() for _, errors in suspects)
        while not all(self._allows(pair, errors, leeway) for pair, errors in suspects):
            if not are_errors_finite or not self._measure_further(scale):
                return False
        # A part that failed must not pass merely because it has no numbers to compare here.
        return failed_labels == {pair.label for pair, _ in suspects}

    def _allows(self, pair: Pair, errors: np.ndarray, leeway: Leeway) -> bool:
        """Return whether the noise that has been measured so far covers a pair's errors.

        Both the largest error and the mean one count, or one value that jumps would excuse all the rest.
        """
        limits = self._limits.get(pair.label, np.zeros(2))
        if (errors <= limits).all():
            return True
        _, mean_limit = limits
        is_all_noise = mean_limit * pair.tolerance > 1  # such as a gradient that is truly zero, in any precision
        return bool(is_all_noise) and leeway != NO_LEEWAY

    def _measure_further(self, scale: float) -> bool:
        """Widen the limits by the next set of nudges. Return False if there is no more to measure."""
        if not self._remaining_nudges:
            return False
        if not self._limits and self._is_random(scale):  # what it gives next is no rounding noise
            self._remaining_nudges.clear()
            return False
        for nudge in self._remaining_nudges.pop(0):
            self._measure(nudge)
        return True

    def _is_random(self, scale: float) -> bool:
        pairs = self._native.pairs(self._run(lambda leaf: leaf))
        return not all(pair.largest_error() <= _LARGEST_REPEAT_ERROR * scale for pair in pairs)

    def _measure(self, nudge: _Nudge) -> None:
        for pair in self._native.pairs(self._run(_nudging(nudge))):
            limits = np.zeros(2)
            if pair.tolerance:
                limits = np.nan_to_num(nudge.allowed_multiple * pair.errors_in_tolerances(), posinf=0)
            self._limits[pair.label] = np.maximum(self._limits.get(pair.label, 0), limits)


def _may_be_noise(pair: Pair, leeway: Leeway) -> bool:
    """Return whether a pair's failure is of a kind that noise can excuse."""
    if not pair.tolerance:  # it must match exactly
        return False
    if pair.actual_dtype != pair.expected_dtype and leeway == NO_LEEWAY:
        return False
    # In half precision, one step of an input moves a result by more than the relative rule allows.
    return not (pair.rule == "relative" and pair.tolerance > _COARSE_TOLERANCE)


def _is_coarse(pair: Pair, leeway: Leeway) -> bool:
    return pair.tolerance > _COARSE_TOLERANCE or leeway != NO_LEEWAY


def _nudging(nudge: _Nudge) -> Change:
    """Return a change that moves each float up or down by some steps.

    Whole numbers and halves stay, since they are exact, and often mark a tie or an edge.
    """
    signs = np.random.default_rng(nudge.seed).choice([-1.0, 1.0], RANDOM_TABLE_SIZE)

    def nudged(leaf: Any) -> Any:
        if not arrays.is_dense(leaf) or not arrays.is_floating(leaf):
            return leaf
        values = arrays.to_numpy(leaf)
        factors = 1 + nudge.steps * _epsilon(leaf) * signs
        factors = np.resize(factors.astype(values.real.dtype), values.shape)
        doubled = 2 * values
        is_whole_or_half = doubled == doubled.round()
        return _copy_with_values(leaf, np.where(is_whole_or_half, values, values * factors))

    return nudged


def _epsilon(leaf: Any) -> float:
    library = sys.modules["torch"] if arrays.is_tensor(leaf) else np
    return float(library.finfo(leaf.dtype).eps)


def _copy_with_values(leaf: Any, values: np.ndarray) -> Any:
    """Return an array of the leaf's type, dtype and layout that holds other values."""
    if arrays.is_tensor(leaf):
        tensor = leaf.detach().clone()
        arrays.fill(tensor, values)
        return tensor.requires_grad_(leaf.requires_grad)
    array = leaf.copy(order="K")
    arrays.fill(array, values)
    return array
