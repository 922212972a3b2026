"""Measure what rounding can do to each element of a result, to tell a sensitive computation from a wrong one.

Right code can miss the tolerance: in a deep model, in `x - x.mean()` for values near a million, or where a sum happens
to come out near zero. Further calls of the right function show which elements those are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from opstudy.calling.effects import Result
from opstudy.calling.trees import Change
from opstudy.checking import perturbing
from opstudy.checking.answers import Answer
from opstudy.checking.tolerances import Leeway, Pair

_MULTIPLE_OF_STOCK_ERROR = 2
_MULTIPLE_OF_USUAL_SIZE = 4  # a few draws may all fall short of an element's usual size
# The factors on the inputs with which the usual sizes are found. Small ones lead out of a function's flat tails.
_FACTORS = (1, -1, 1 / 4, -1 / 16, 1, -1 / 64)

_MULTIPLE_OF_NOISE = 32  # right code was seen up to 11 times its noise off, and wrong code from 200
_MULTIPLE_OF_COARSE_NOISE = 4  # in half precision, where 32 times the noise could excuse anything
_LARGEST_COARSE_ERROR = 1 / 8  # of the result's scale: how far the full multiple applies in half precision
_COARSE_TOLERANCE = 2.0**-10
_LARGEST_REPEAT_ERROR = 2.0**-10  # of the result's scale, between two calls of a function that is not random


@dataclass(frozen=True)
class _Nudge:
    """One call of the right function with its floats moved."""

    steps: int  # how far each float moves
    seed: int  # chooses which floats move up, and which down
    weight: float = 1  # of the distance that the result then moves


# Rounding can also flip a ReLU, which only longer moves, made in both directions, are sure to do.
_NUDGES = (
    *(_Nudge(1, seed) for seed in range(3)),
    *(_Nudge(steps, seed, weight=1 / 8) for seed in (3, 4) for steps in (16, -16)),
    *(_Nudge(1, seed) for seed in range(5, 9)),
)
_NUDGES_FOR_ANY_FAILURE = 7  # the rest are for a few elements that, by chance, have hardly moved so far
_FEW = 0.01  # of the elements

ByLabel = dict[str, np.ndarray]  # for each pair, a figure for each of its elements


class Rounding:
    """The errors that rounding explains on one input. They are measured only as far as needed, for all the variants.

    `stock` gives the right function's answer in the inputs' own precision, or None. `run` repeats that call with a
    change to its arrays.
    """

    def __init__(self, answer: Answer, stock: Callable[[], Answer | None], run: Callable[[Change], Result]) -> None:
        self._answer = answer
        self._stock = stock
        self._run = run
        self._sizes: ByLabel = {}
        self._unused_factors = list(enumerate(_FACTORS, start=1))
        self._noise: ByLabel = {}
        self._nudge_count = 0

    def beyond_own_size(self, pair: Pair, positions: np.ndarray) -> np.ndarray:
        """Return the positions whose error is over the tolerance for the size that this element usually has."""
        excess = pair.excess_at(positions, scale=0)
        while positions.size:
            sizes = _at(self._sizes, pair, positions)
            is_beyond = excess > pair.tolerance * _MULTIPLE_OF_USUAL_SIZE * sizes
            positions, excess = positions[is_beyond], excess[is_beyond]
            if positions.size and not self._measure_sizes():
                # An element that no input moves has no size of its own, so that of the whole output applies.
                return positions[sizes[is_beyond] > 0]
        return positions

    def unexplained(self, pair: Pair, positions: np.ndarray, excess: np.ndarray, leeway: Leeway) -> np.ndarray:
        """Return the positions whose `excess` over the tolerance is more than the stock code's error and the noise."""
        if not positions.size or not pair.is_numeric or not np.isfinite(excess).all() or not self._stock():
            return positions
        if not pair.tolerance:
            return self._inexact(pair, positions, leeway)
        excess = excess - _MULTIPLE_OF_STOCK_ERROR * _at(self._stock_errors, pair, positions)
        while True:
            is_beyond = excess > self._allowance_for_noise(pair, positions, leeway)
            positions, excess = positions[is_beyond], excess[is_beyond]
            if not positions.size or not _noise_counts(pair, leeway) or not self._measure_noise(pair, positions):
                return positions

    def _inexact(self, pair: Pair, positions: np.ndarray, leeway: Leeway) -> np.ndarray:
        """Judge what must match exactly. On a variation, an index or a count may hang on a tie within rounding."""
        if not leeway.is_variation or pair.expected.dtype.kind in "fc":
            return positions
        positions = positions[_at(self._stock_errors, pair, positions) == 0]
        while positions.size:
            positions = positions[_at(self._noise, pair, positions) == 0]
            if positions.size and not self._measure_noise(pair, positions):
                break
        return positions

    def _allowance_for_noise(self, pair: Pair, positions: np.ndarray, leeway: Leeway) -> np.ndarray | float:
        if pair.label not in self._noise or not _noise_counts(pair, leeway):
            return 0.0
        noise = _at(self._noise, pair, positions)
        if pair.tolerance <= _COARSE_TOLERANCE and not leeway.is_approximate:
            return _MULTIPLE_OF_NOISE * noise
        limit = _LARGEST_COARSE_ERROR * self._scale
        if leeway.is_approximate and _MULTIPLE_OF_NOISE * self._noise[pair.label].mean() > 2 * pair.scale:
            return limit  # it is all noise in any precision, like a gradient that is truly zero
        allowance = np.minimum(_MULTIPLE_OF_NOISE * noise, limit)
        return np.maximum(allowance, _MULTIPLE_OF_COARSE_NOISE * noise) if leeway.is_variation else allowance

    @functools.cached_property
    def _scale(self) -> float:
        return max((pair.scale for pair in self._answer.pairs(self._answer.result)), default=0.0)

    @functools.cached_property
    def _stock_errors(self) -> ByLabel:
        errors: ByLabel = {}
        stock = self._stock()
        if stock and stock is not self._answer:
            with contextlib.suppress(Exception):  # their shapes may differ
                for pair in self._answer.pairs(stock.result):
                    errors[pair.label] = np.nan_to_num(pair.errors(), posinf=0)
        return errors

    @functools.cached_property
    def _is_random(self) -> bool:
        """Whether the same call gives another result, which is no rounding noise."""
        pairs = self._pairs_after(lambda leaf: leaf)
        return any(pair.largest_error() > _LARGEST_REPEAT_ERROR * self._scale for pair in pairs)

    def _measure_sizes(self) -> bool:
        """See how large each element is on one more input like this one. Return False if there are no more."""
        if not self._unused_factors:
            return False
        seed, factor = self._unused_factors.pop(0)
        for pair in self._pairs_after(perturbing.rearranging(seed, factor)):
            actual, expected = pair.actual.reshape(-1), pair.expected.reshape(-1)
            sizes = np.where(actual == expected, 0, np.maximum(np.abs(actual), np.abs(expected)))
            _keep_largest(self._sizes, pair, np.nan_to_num(sizes, nan=np.inf))
        return True

    def _measure_noise(self, failed: Pair, positions: np.ndarray) -> bool:
        """See how far each element moves with one more nudge. Return False if no more can help."""
        are_few = positions.size <= max(_FEW * failed.actual.size, 3)
        if self._nudge_count >= (len(_NUDGES) if are_few else _NUDGES_FOR_ANY_FAILURE) or self._is_random:
            return False
        nudge = _NUDGES[self._nudge_count]
        self._nudge_count += 1
        for pair in self._pairs_after(perturbing.nudging(nudge.steps, nudge.seed)):
            _keep_largest(self._noise, pair, nudge.weight * np.nan_to_num(pair.errors(), posinf=0))
        return True

    def _pairs_after(self, change: Change) -> Iterator[Pair]:
        """Pair the result of a changed call with the stock answer."""
        stock = self._stock()
        if stock:
            with contextlib.suppress(Exception):  # the function need not take other values
                yield from stock.pairs(self._run(change))


def _noise_counts(pair: Pair, leeway: Leeway) -> bool:
    """In half precision, one step of an input moves a result by more than the relative rule allows."""
    return leeway.is_variation or not (pair.rule == "relative" and pair.tolerance > _COARSE_TOLERANCE)


def _at(figures: ByLabel, pair: Pair, positions: np.ndarray) -> np.ndarray:
    """Return the figures for some of a pair's elements, or zeros if there are none for that pair."""
    if pair.label in figures and figures[pair.label].size == pair.actual.size:
        return figures[pair.label][positions].astype(np.float64)
    return np.zeros(positions.size)


@np.errstate(over="ignore")
def _keep_largest(figures: ByLabel, pair: Pair, new: np.ndarray) -> None:
    new = new.astype(np.float64 if pair.expected.itemsize > 4 else np.float32)
    old = figures.get(pair.label)
    figures[pair.label] = new if old is None or old.size != new.size else np.maximum(old, new)
