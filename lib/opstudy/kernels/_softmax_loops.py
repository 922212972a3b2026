"""The compiled loops of safe softmax. Each finds the peak, sums the exponentials, then normalises.

The peak ignores NaN, which spreads through the sum instead. A `row` is (x, scale, keep, bias): pointers to the
input, the scale, a boolean mask and an added mask, the last three None when they are not used.

The tasks for rows take the arguments x, out, the row length, scale, mask, the number of the mask's other axes,
and an array with a size and a stride for each of those axes, innermost first.
"""

import functools
from math import inf
from typing import Any

from ._compile import compile_task, inlined
from ._exp import scaled_exp
from ._halves import round_for, widen, working_dtype
from ._pointer import advance, filled, is_half, pad, pointer_to, prefetch, span, span_until, stack_array
from ._target import VECTOR_BITS
from ._threads import Task
from ._vector import (
    any_lane,
    full_like,
    join,
    lane_max,
    lane_numbers,
    lane_sum,
    maximum,
    quarter,
    quarter_maxima,
    quarter_sums,
    stretch,
    where,
)

LANES = VECTOR_BITS // 32
SHORT_ROW = 1024  # the terms of four such rows fit in the first-level cache
MAX_TILE = 1024

BLOCK = 4 * LANES  # four independent vectors hide the latency of the polynomial
_SCRATCH = 4 * SHORT_ROW
SUM_RUN = 32 * BLOCK  # rounding errors grow over this many terms only; the runs are added in float64
_PREFETCHED = BLOCK * 3 // 2  # more than a block, to keep up when the masked end of a row is skipped


@inlined
def _logits(x: Any, scale: Any, keep: Any, bias: Any, at: Any) -> Any:
    z = widen(x[at])
    if scale is not None:
        z = z * scale[0]
    if keep is not None:
        z = where(keep[at] != 0, z, -inf)
    if bias is not None:
        z = z + widen(bias[at])
    return pad(z, at, -inf)


@inlined
def _shifts(peaks: Any) -> Any:
    """What to subtract from the logits. In a fully masked row, -inf - -inf would be NaN."""
    return where(peaks == -inf, 0.0, peaks)


@inlined
def _factors(totals: Any) -> Any:
    return where(totals == 0.0, 0.0, full_like(totals, 1.0) / totals)


@inlined
def nth_row(first: Any, number: int, length: int, mask_axes: int, mask_layout: Any) -> Any:
    x, scale, keep, bias = first
    offset, rest = 0, number
    if mask_layout is not None:
        for axis in range(mask_axes):
            offset += rest % mask_layout[2 * axis] * mask_layout[2 * axis + 1]
            rest //= mask_layout[2 * axis]
    return advance(x, number * length), scale, advance(keep, offset), advance(bias, offset)


@inlined
def _prefetch_block(x: Any, out: Any, start: int) -> None:
    for line in range(0, BLOCK, 16):
        prefetch(x, start + line)
        prefetch(out, start + line)


@inlined
def _four_logits(rows: Any, at: Any) -> Any:
    return join(_logits(*rows[0], at), _logits(*rows[1], at), _logits(*rows[2], at), _logits(*rows[3], at))


@inlined
def _store_four(outs: Any, at: Any, block: Any) -> None:
    rounded = round_for(outs[0], block)
    outs[0][at], outs[1][at] = quarter(rounded, 0), quarter(rounded, 1)
    outs[2][at], outs[3][at] = quarter(rounded, 2), quarter(rounded, 3)


@inlined
def _four_short_rows(rows: Any, outs: Any, length: int, terms: Any) -> None:
    """Four rows in step share their loops and reductions, which would outweigh the work on a short row alone."""
    # The last vector overlaps the one before it, unless the row is shorter than a vector.
    last_start = max(length - LANES, 0)
    last = span_until(last_start, LANES, length)
    ending = _four_logits(rows, last)
    ragged = live = (length - 1) & -LANES
    ends_masked = not any_lane(ending != -inf)
    if ends_masked:  # as padding and causal masks do; that end needs no arithmetic
        while live > 0 and not any_lane(_four_logits(rows, span(live - LANES, LANES)) != -inf):
            live -= LANES
    peaks = maximum(ending, filled(terms, BLOCK, -inf))
    for i in range(0, live, LANES):
        logits = _four_logits(rows, span(i, LANES))
        terms[span(4 * i, BLOCK)] = logits
        peaks = maximum(logits, peaks)
    shifts = stretch(_shifts(quarter_maxima(peaks)), LANES)

    sums = filled(terms, BLOCK, 0.0)
    if ends_masked:
        ending = sums
    else:
        ending = scaled_exp(ending - shifts)
        columns = lane_numbers(quarter(ending, 0)) + last_start
        sums = where(join(columns, columns, columns, columns) >= ragged, ending, 0.0)
    for i in range(0, live, LANES):
        _prefetch_block(rows[0][0], outs[0], 4 * (length + i))
        block = scaled_exp(terms[span(4 * i, BLOCK)] - shifts)
        terms[span(4 * i, BLOCK)] = block
        sums = sums + block
    factors = stretch(_factors(quarter_sums(sums)), LANES)

    for i in range(0, live, LANES):
        _store_four(outs, span(i, LANES), terms[span(4 * i, BLOCK)] * factors)
    ending = ending * factors  # when masked, zeros; but NaN in a row of NaN
    for i in range(live, last_start, LANES):
        _prefetch_block(rows[0][0], outs[0], 4 * (length + i))
        _store_four(outs, span(i, LANES), ending)
    _store_four(outs, last, ending)


@inlined
def _exponentiate(row: Any, out: Any, at: Any, shift: Any) -> Any:
    terms = scaled_exp(_logits(*row, at) - shift)
    if not is_half(out):
        out[at] = round_for(out, terms)
    return terms


@inlined
def _normalise(row: Any, out: Any, at: Any, shift: Any, factor: Any) -> None:
    # A half-precision output cannot hold the terms between passes, so they are computed again.
    terms = scaled_exp(_logits(*row, at) - shift) if is_half(out) else widen(out[at])
    out[at] = round_for(out, terms * factor)


@inlined
def _long_row(row: Any, out: Any, length: int) -> None:
    live = ragged = (length - 1) & -BLOCK
    last_start = length - BLOCK
    ending = span(last_start, BLOCK)  # it overlaps the block before it
    peaks = _logits(*row, ending)
    if not any_lane(peaks != -inf):  # a masked end needs no arithmetic
        while live > 0 and not any_lane(_logits(*row, span(live - BLOCK, BLOCK)) != -inf):
            live -= BLOCK
    peaks = maximum(peaks, full_like(peaks, -inf))
    for i in range(0, live, BLOCK):
        peaks = maximum(_logits(*row, span(i, BLOCK)), peaks)
    peak = lane_max(peaks)
    shift = full_like(peaks, 0.0 if peak == -inf else peak)

    last_terms = scaled_exp(_logits(*row, ending) - shift)
    total = 0.0 + lane_sum(where(lane_numbers(last_terms) >= ragged - last_start, last_terms, 0.0))
    ahead, pace = 0, min(_PREFETCHED, BLOCK * length // max(live, 1))
    for start in range(0, live, SUM_RUN):
        sums = full_like(peaks, 0.0)
        for i in range(start, min(start + SUM_RUN, live), BLOCK):
            for line in range(0, _PREFETCHED, 16):
                prefetch(row[0], length + ahead + line)
                prefetch(out, SUM_RUN + ahead + line)
            ahead += pace
            sums = sums + _exponentiate(row, out, span(i, BLOCK), shift)
        total += lane_sum(sums)
    factor = 0.0 if total == 0 else 1 / total

    for i in range(0, live, BLOCK):
        _normalise(row, out, span(i, BLOCK), shift, factor)
    masked = round_for(out, full_like(peaks, 0.0) * factor)  # zeros; but NaN in a row of NaN
    for i in range(live, last_start, BLOCK):
        out[span(i, BLOCK)] = masked
    out[ending] = round_for(out, last_terms * factor)


def option_dtypes(scaled: bool, mask_dtype: str | None) -> tuple[str | None, ...]:
    """The elements of scale, keep, bias and the mask's layout; None for each that is not used."""
    keep, bias = (mask_dtype, None) if mask_dtype == "bool" else (None, mask_dtype)
    return "float64" if scaled else None, keep, bias, "int64" if mask_dtype else None


@functools.cache
def short_rows_task(dtype: str, scaled: bool, mask_dtype: str | None) -> Task:
    """Softmax along a last axis of at most SHORT_ROW. An item is a row."""
    working = working_dtype(dtype)
    scale, keep, bias, layout = option_dtypes(scaled, mask_dtype)

    def softmax_short_rows(begin: int, end: int, arguments: Any) -> None:
        x, out, length = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[1]), arguments[2]
        first = x, pointer_to(scale, arguments[3]), pointer_to(keep, arguments[4]), pointer_to(bias, arguments[4])
        shape = length, arguments[5], pointer_to(layout, arguments[6])
        terms = stack_array(working, _SCRATCH)
        for a in range(begin, end, 4):
            b, c, d = min(a + 1, end - 1), min(a + 2, end - 1), min(a + 3, end - 1)  # the last row may repeat
            rows = (
                nth_row(first, a, *shape),
                nth_row(first, b, *shape),
                nth_row(first, c, *shape),
                nth_row(first, d, *shape),
            )
            outs = (
                advance(out, a * length),
                advance(out, b * length),
                advance(out, c * length),
                advance(out, d * length),
            )
            _four_short_rows(rows, outs, length, terms)

    return Task(compile_task(softmax_short_rows, dtype, scaled, mask_dtype))


@functools.cache
def long_rows_task(dtype: str, scaled: bool, mask_dtype: str | None) -> Task:
    """Softmax along a last axis. An item is a row."""
    scale, keep, bias, layout = option_dtypes(scaled, mask_dtype)

    def softmax_long_rows(begin: int, end: int, arguments: Any) -> None:
        x, out, length = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[1]), arguments[2]
        first = x, pointer_to(scale, arguments[3]), pointer_to(keep, arguments[4]), pointer_to(bias, arguments[4])
        shape = length, arguments[5], pointer_to(layout, arguments[6])
        for number in range(begin, end):
            _long_row(nth_row(first, number, *shape), advance(out, number * length), length)

    return Task(compile_task(softmax_long_rows, dtype, scaled, mask_dtype))


@inlined
def _column_peaks(x: Any, size: int, stride: int, width: int, peaks: Any) -> None:
    for start in range(0, size, stride):
        row, stop = advance(x, start), min(width, size - start)
        for j in range(0, stop, LANES):
            prefetch(row, j + stride)
            at = span(j, LANES)
            peaks[at] = maximum(_logits(row, None, None, None, span_until(j, LANES, stop)), peaks[at])


@inlined
def _column_totals(x: Any, out: Any, size: int, stride: int, width: int, shifts: Any, totals: Any, errors: Any) -> None:
    for start in range(0, size, stride):
        row, out_row, stop = (advance(x, start), None, None, None), advance(out, start), min(width, size - start)
        for j in range(0, stop, LANES):
            prefetch(row[0], j + stride)
            prefetch(out_row, j + stride)
            at = span(j, LANES)
            # Kahan's sum: a plain one drifts down a long column.
            terms = _exponentiate(row, out_row, span_until(j, LANES, stop), shifts[at]) - errors[at]
            total = totals[at] + terms
            totals[at], errors[at] = total, (total - totals[at]) - terms


@inlined
def _normalise_columns(x: Any, out: Any, size: int, stride: int, width: int, shifts: Any, factors: Any) -> None:
    for start in range(0, size, stride):
        row, out_row, stop = (advance(x, start), None, None, None), advance(out, start), min(width, size - start)
        for j in range(0, stop, LANES):
            prefetch(out_row, j + stride)
            _normalise(row, out_row, span_until(j, LANES, stop), shifts[span(j, LANES)], factors[span(j, LANES)])


@inlined
def merge_stacked(results: Any, width: int, columns: int, add: bool) -> None:
    """Give each repeat of a column the sum, or the maximum, of them all."""
    for column in range(columns):
        merged = results[column]
        for j in range(column + columns, width, columns):
            merged = merged + results[j] if add else max(merged, results[j])
        for j in range(column, width, columns):
            results[j] = merged


@functools.cache
def columns_task(dtype: str) -> Task:
    """Softmax along the middle axis of (outer, length, inner). An item is a tile of neighbouring columns.

    Arguments: x, out, length, inner, the columns in a tile, and how many rows to stack side by side.
    Stacking fills the vectors when there are few columns; the tile must then hold all of them.
    """
    working = working_dtype(dtype)

    def softmax_columns(begin: int, end: int, arguments: Any) -> None:
        length, inner, tile, stacked = arguments[2], arguments[3], arguments[4], arguments[5]
        tiles = (inner + tile - 1) // tile
        peaks, totals = stack_array(working, MAX_TILE), stack_array(working, MAX_TILE)
        errors = stack_array(working, MAX_TILE)
        for item in range(begin, end):
            left = item % tiles * tile
            corner, width = item // tiles * length * inner + left, min(tile, inner - left) * stacked
            x, out = advance(pointer_to(dtype, arguments[0]), corner), advance(pointer_to(dtype, arguments[1]), corner)
            size, stride = length * inner - left, inner * stacked
            for j in range(0, width, LANES):
                peaks[span(j, LANES)], totals[span(j, LANES)], errors[span(j, LANES)] = -inf, 0.0, 0.0
            _column_peaks(x, size, stride, width, peaks)
            if stacked > 1:
                merge_stacked(peaks, width, inner, False)
            shifts, factors = peaks, totals
            for j in range(0, width, LANES):
                shifts[span(j, LANES)] = _shifts(peaks[span(j, LANES)])
            _column_totals(x, out, size, stride, width, shifts, totals, errors)
            if stacked > 1:
                merge_stacked(totals, width, inner, True)
            for j in range(0, width, LANES):
                factors[span(j, LANES)] = _factors(totals[span(j, LANES)])
            _normalise_columns(x, out, size, stride, width, shifts, factors)

    return Task(compile_task(softmax_columns, dtype))
