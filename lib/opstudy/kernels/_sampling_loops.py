"""The compiled loops of `truncated_softmax` and `sample`. They sort nothing, and store no probabilities.

A `row` is (pointer, length, peak, scale), and a token's weight is exp((logit - peak) * scale). Tokens rank by their
logits, and tied ones by their indices. A bound (value, first) lies below every greater logit, and below the logits
that equal `value` from the index `first` on. The tokens that a truncation keeps are those above one bound.
"""

import functools
import math
from math import inf, nan
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ._compile import compile_task, inlined, shared
from ._exp import EXP_SCALE, scaled_exp
from ._halves import normalised, widen, working_dtype
from ._launch import allocate
from ._pointer import advance, filled, free, pad, pointer_to, prefetch, span, span_until
from ._softmax_loops import BLOCK, LANES
from ._threads import Task
from ._vector import (
    add_folded,
    any_lane,
    full_like,
    lane_bits,
    lane_max,
    lane_numbers,
    lane_sum,
    maximum,
    where,
)

_RUN = 16 * BLOCK  # tokens whose weights are summed in the working precision; the runs are added in float64
_NO_TIES = np.int64(1 << 62)  # a `first` beyond every index; Numba would compile anew for a literal
_BOTTOM, _TOP = (-inf, _NO_TIES), (inf, _NO_TIES)
_FEWEST_GROUPS = 256
_STEPS_BEFORE_GATHERING = 6
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)  # Knuth's MMIX generator


@inlined
def _read(x: Any, start: int, stop: int) -> Any:
    if start + BLOCK <= stop:
        return widen(x[span(start, BLOCK)])
    at = span_until(start, BLOCK, stop)
    return pad(widen(x[at]), at, -inf)


@inlined
def _is_above(logits: Any, start: int, bound: Any) -> Any:
    value, first = bound
    if first <= start:
        return logits >= value
    if first >= start + BLOCK:
        return logits > value
    return where(lane_numbers(logits) >= first - start, logits >= value, logits > value)


@inlined
def _weights(row: Any, logits: Any) -> Any:
    return scaled_exp((logits - row[2]) * row[3])


@shared
def _mass(row: Any, start: int, stop: int, low: Any, high: Any) -> float:
    """The weight of the tokens from `start` to `stop` that rank between two bounds."""
    sums = filled(row[0], LANES, 0.0)
    is_every_token = low[0] == -inf and high[0] == inf and row[3] > 0  # at a scale of 0, -inf would weigh NaN
    for i in range(start, stop, BLOCK):
        logits = _read(row[0], i, stop)
        if is_every_token:
            sums = add_folded(_weights(row, logits), sums)
            continue
        inside = _is_above(logits, i, low)
        if high[0] < inf:
            inside = inside != _is_above(logits, i, high)
        if any_lane(inside):
            sums = add_folded(where(inside, _weights(row, logits), 0.0), sums)
    return np.float64(lane_sum(sums))


@shared
def _tally(row: Any, low: Any, high: Any, enough: float, sums: Any) -> float:
    """`_mass` of a whole row, leaving each run's in `sums`. It stops once there is more than `enough`."""
    total = 0.0
    for start in range(0, row[1], _RUN):
        sums[start // _RUN] = mass = _mass(row, start, min(start + _RUN, row[1]), low, high)
        total += mass
        if total > enough:
            break
    return total


@shared
def _gather(row: Any, low: Any, high: Any, most: int, found: Any) -> tuple[int, int]:
    """Copy at most `most` of the logits between two bounds. Returns their count, and the index after the last."""
    count = after = 0
    for i in range(0, row[1], BLOCK):
        logits = _read(row[0], i, row[1])
        lanes = lane_bits(_is_above(logits, i, low) != _is_above(logits, i, high))
        while lanes and count < most:
            lane: int = trailing_zeros(lanes)  # type: ignore[call-arg]
            after = i + lane + 1
            found[span(count, 1)] = widen(row[0][span(after - 1, 1)])
            count, lanes = count + 1, lanes ^ (1 << lane)
    return count, after


@inlined
def _bisect(row: Any, low: Any, high: Any, pivot: float, budget: float, sums: Any) -> Any:
    """The side of `pivot` on which the weight from `low` up first exceeds `budget`, and what is left of that."""
    middle = pivot, _NO_TIES
    mass = _tally(row, low, middle, budget, sums)
    return (low, middle, budget) if mass > budget else (middle, high, budget - mass)


@shared
def _select(found: Any, count: int, peak: float, scale: float, budget: float, sums: Any) -> tuple[float, int]:
    """Drop the lowest of the logits `found` while they weigh at most `budget`, but not the last one.

    Returns the lowest that is left, and how many of its ties were dropped.
    """
    while True:
        least = most = found[0]
        for i in range(count):
            least, most = min(least, found[i]), max(most, found[i])
        row = found, count, peak, scale
        if least == most:
            return np.float64(least), int(min(budget / _mass(row, count - 1, count, _BOTTOM, _TOP), count - 1))
        pivot = filled(found, 1, least / 2 + most / 2)
        pivot = where(pivot >= most, least, pivot)  # no float lies between them
        low, high, budget = _bisect(row, _BOTTOM, _TOP, np.float64(lane_max(pivot)), budget, sums)
        count = _gather(row, low, high, count, found)[0]


@inlined
def _find_peak(x: Any, length: int, groups: int, peaks: Any) -> float:
    """The greatest logit, or NaN if there is one. Token i is in group i % groups, whose greatest goes to `peaks`."""
    has_nan = False
    for start in range(0, length, groups):
        for j in range(0, min(groups, length - start), BLOCK):
            logits = _read(x, start + j, length)
            peaks[span(j, BLOCK)] = maximum(logits, peaks[span(j, BLOCK)]) if start else logits
            has_nan |= any_lane(logits != logits)
            for line in range(0, BLOCK, 16):
                prefetch(x, start + j + line + _RUN)
    greatest = peaks[span(0, BLOCK)]
    for j in range(BLOCK, groups, BLOCK):
        greatest = maximum(greatest, peaks[span(j, BLOCK)])
    return nan if has_nan else np.float64(lane_max(greatest))


@shared
def _kth_greatest(row: Any, low: Any, k: int, found: Any, sums: Any) -> Any:
    """The bound just under the k greatest logits above `low`, and under their ties."""
    count = _gather(row, low, _TOP, row[1], found)[0]
    if count < k:
        return low
    return _select(found, count, 0.0, 0.0, (count - k) * EXP_SCALE, sums)[0], 0  # at a scale of 0, weight is a count


@inlined
def _prepare(x: Any, length: int, options: Any, found: Any, sums: Any) -> Any:
    """The row, the bound that top-k sets, and the higher of that and the bound that min-p sets."""
    k = int(options[1])
    groups = (min(max(4 * k, _FEWEST_GROUPS), length) + BLOCK - 1) & -BLOCK
    peak = _find_peak(x, length, groups, found)
    row, top_k = (x, length, peak, options[0]), _BOTTOM
    if k and math.isfinite(peak):
        # At least k tokens reach the kth greatest of the groups' peaks, and seldom many more.
        top_k = _kth_greatest((found, groups, peak, 0.0), _BOTTOM, k, found, sums)
        top_k = _kth_greatest(row, top_k, k, found, sums)
    rounded = np.float64(lane_max(filled(found, 1, peak + options[3])))
    min_p = rounded, 0 if rounded - peak >= options[3] and rounded > -inf else _NO_TIES
    return row, top_k, min_p if min_p > top_k else top_k


@inlined
def _top_p(row: Any, low: Any, share: float, is_dense: bool, found: Any, sums: Any) -> Any:
    """The bound under which the tokens above `low` have at most `share` of their weight."""
    _, length, peak, scale = row
    budget, high = share * _tally(row, low, _TOP, inf, sums), _TOP
    negligible = peak + min(math.log(budget / EXP_SCALE / length), 0.0) / scale  # a whole row of these is in budget
    for _ in range(_STEPS_BEFORE_GATHERING if is_dense else 0):
        pivot = np.float64(lane_max(filled(found, 1, max(low[0], negligible) / 2 + min(high[0], peak) / 2)))
        if low[0] < pivot < min(high[0], peak):
            low, high, budget = _bisect(row, low, high, pivot, budget, sums)
    count = _gather(row, low, high, length, found)[0]
    if count == 0:  # rounding put the budget between two tokens
        return low
    value, dropped = _select(found, count, peak, scale, budget, sums)
    return value, _gather(row, (value, 0), (value, _NO_TIES), dropped, found)[1] if dropped else 0


@inlined
def _write_probabilities(row: Any, kept: Any, out: Any, sums: Any) -> None:
    x, length, peak, _ = row
    is_valid = math.isfinite(peak)
    factor = 1 / _tally(row, kept, _TOP, inf, sums) if is_valid else 0.0 if peak < inf else nan
    for i in range(0, length, BLOCK):
        logits = _read(x, i, length)
        is_kept, weights = _is_above(logits, i, kept), full_like(logits, 0.0)
        if is_valid and any_lane(is_kept):
            weights = where(is_kept, _weights(row, logits), 0.0)
        out[span_until(i, BLOCK, length)] = normalised(out, weights, full_like(logits, factor))


@inlined
def _find_token(row: Any, low: Any, target: float, sums: Any) -> int:
    """The token at which the running weight passes `target`. Despite rounding, it is one that has some weight."""
    start, rest = np.int64(0), target
    for run in range(0, row[1], _RUN):
        if sums[run // _RUN] > 0 and target >= 0:
            start, rest, target = run, target, target - sums[run // _RUN]
    stop = min(start + _RUN, row[1])
    while stop - start > 1:
        middle = (start + stop) // 2
        left = _mass(row, start, middle, low, _TOP)
        if rest < left or _mass(row, middle, stop, low, _TOP) == 0:
            stop = middle
        else:
            start, rest = middle, rest - left
    return start


@inlined
def _draw(row: Any, top_k: Any, low: Any, share: float, seed: int, sums: Any) -> int:
    """Draw from the tokens above `low`. If top-p would drop the one drawn, draw again from those that outrank it.

    Most first draws stand, and to see that takes only part of a pass. The bound of top-p is never found.
    """
    whole = _tally(row, top_k, _TOP, inf, sums) if share else 0.0
    total = whole if share and low == top_k else _tally(row, low, _TOP, inf, sums)
    state, budget, token = np.uint64(seed), share * whole, -1
    while total > 0:
        state = state * _MULTIPLIER + _INCREMENT
        token = _find_token(row, low, total * (state >> np.uint64(11)) / 2.0**53, sums)
        low = np.float64(lane_max(widen(row[0][span(token, 1)]))), token + 1
        if not share or _tally(row, top_k, low, budget, sums) > budget:
            break
        total = _tally(row, low, _TOP, inf, sums)
    return token


@functools.cache
def sampling_task(dtype: str, draws: bool) -> Task:
    """An item is a row. Arguments: x, out, the row length, the distance between rows, and the options.

    The options are float64: 1 / temperature, top_k or 0, the share of weight that top-p may drop, and the least that
    min-p allows of logit - peak. If it `draws`, `out` holds a seed for each row, and gets a token in its place, or -1
    if the row has none.
    """
    working = working_dtype(dtype)

    def truncate_rows(begin: int, end: int, arguments: Any) -> None:
        length, options = arguments[2], pointer_to("float64", arguments[4])
        runs, share = (length // _RUN + 8) & -8, options[2]
        memory = allocate(arguments, 8 * (runs + length + BLOCK))  # few of its pages are ever touched
        if memory == 0:
            return
        sums, found = pointer_to("float64", (memory + 63) & -64), pointer_to(working, ((memory + 63) & -64) + 8 * runs)
        for number in range(begin, end):
            x = advance(pointer_to(dtype, arguments[0]), number * arguments[3])
            row, top_k, low = _prepare(x, length, options, found, sums)
            if draws:
                tokens = pointer_to("int64", arguments[1])
                tokens[number] = _draw(row, top_k, low, share, tokens[number], sums) if math.isfinite(row[2]) else -1
                continue
            if share and math.isfinite(row[2]):
                top_p = _top_p(row, top_k, share, not 0 < options[1] < length / 16, found, sums)
                low = top_p if top_p > low else low
            _write_probabilities(row, low, advance(pointer_to(dtype, arguments[1]), number * length), sums)
        free(memory)

    return Task(compile_task(truncate_rows, dtype, draws))
