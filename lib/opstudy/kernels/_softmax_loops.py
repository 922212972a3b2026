"""The compiled loops of safe softmax. Each finds the peak, sums the exponentials, then normalises.

The peak ignores NaN, which spreads through the sum instead. A `row` is (x, scale, keep, bias): pointers to the
input, the scale, a boolean mask and an added mask, the last three None when they are not used. A `group` is four of
those, and gives a block of four vectors at each step.

The tasks for rows take the arguments x, out, the row length, scale, mask, the number of the mask's other axes,
and an array with a size and a stride for each of those axes, innermost first.
"""

import functools
from math import inf
from typing import Any

from ._compile import compile_task, inlined
from ._exp import scaled_exp
from ._halves import normalised, round_for, widen, widen_pairs, working_dtype
from ._launch import allocate
from ._pointer import advance, filled, free, is_half, pad, pointer_to, prefetch, span, span_until, stack_array
from ._target import VECTOR_BITS
from ._threads import Task
from ._vector import (
    add_folded,
    any_lane,
    full_like,
    join,
    lane_max,
    lane_numbers,
    lane_sum,
    maximum,
    maximum_folded,
    quarter,
    quarter_maxima,
    quarter_sums,
    repeat_last,
    stretch,
    where,
)

LANES = VECTOR_BITS // 32
SHORT_ROW = 384  # up to this length, rows are taken four at a time
MAX_TILE = 1024

BLOCK = 4 * LANES  # four independent vectors hide the latency of the polynomial
SUM_RUN = 32 * BLOCK  # rounding errors grow over this many terms only; the runs are added in float64
_SCRATCH = 4 * SHORT_ROW
_AHEAD = 1024  # elements that a long row is prefetched by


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
def _moved(row: Any, elements: int) -> Any:
    return advance(row[0], elements), row[1], advance(row[2], elements), advance(row[3], elements)


@inlined
def _group(first: Any, number: int, end: int, shape: Any, is_short: bool) -> Any:
    """Where the four vectors of a block come from: four short rows, or neighbouring places in a long one."""
    row = nth_row(first, min(number, end - 1), *shape)
    if not is_short:
        return row, _moved(row, LANES), _moved(row, 2 * LANES), _moved(row, 3 * LANES)
    b, c, d = min(number + 1, end - 1), min(number + 2, end - 1), min(number + 3, end - 1)  # the last row may repeat
    return row, nth_row(first, b, *shape), nth_row(first, c, *shape), nth_row(first, d, *shape)


@inlined
def _block(group: Any, at: Any) -> Any:
    return join(_logits(*group[0], at), _logits(*group[1], at), _logits(*group[2], at), _logits(*group[3], at))


@inlined
def _read(group: Any, start: int, pairs: Any) -> Any:
    """A block. A long row of bfloat16 with no mask or scale is read in `pairs`, which changes the lanes' order."""
    if pairs is None:
        return _block(group, span(start, LANES))
    return widen_pairs(group[0][0][span(start, BLOCK)])


@inlined
def _store_block(outs: Any, start: int, stop: Any, block: Any, is_short: bool) -> None:
    if is_short:
        at = span_until(start, LANES, stop)
        outs[0][0][at], outs[1][0][at] = quarter(block, 0), quarter(block, 1)
        outs[2][0][at], outs[3][0][at] = quarter(block, 2), quarter(block, 3)
    else:
        outs[0][0][span(start, BLOCK)] = block


@inlined
def _live_length(group: Any, ragged: int, step: int) -> int:
    """Where the masked end of a group begins. Padding and causal masks leave one, and it needs no arithmetic."""
    live = ragged
    while live > 0 and not any_lane(_block(group, span(live - step, LANES)) != -inf):
        live -= step
    return live


@inlined
def _spread(for_each_row: Any, is_short: bool) -> Any:
    return stretch(for_each_row, LANES) if is_short else repeat_last(for_each_row, BLOCK)


@inlined
def _softmax_rows(
    first: Any, out: Any, shape: Any, begin: int, end: int, is_short: bool, pairs: Any, store: Any, no_sums: Any
) -> None:
    """One loop finds the peaks of the `later` group, exponentiates the `current` one, and writes the `earlier` one.

    So reading, arithmetic and writing overlap. `store` says where terms wait for their factor: a pointer, and the
    distance from one row's terms to the next row's.
    `no_sums` is zeros, with as many lanes as the running peaks and sums have.
    """
    length, (terms, pitch) = shape[0], store
    rows, step = (4, LANES) if is_short else (1, BLOCK)
    # The last step overlaps the one before it, unless a row is shorter than a vector.
    ragged, last_start = (length - 1) & -step, max(length - step, 0)
    last, zeros = span_until(last_start, LANES, length), filled(terms, BLOCK, 0.0)
    lanes = lane_numbers(quarter(zeros, 0))
    is_new = (join(lanes, lanes, lanes, lanes) if is_short else lane_numbers(zeros)) >= ragged - last_start

    current = _group(first, begin, end, shape, is_short)
    shifts = factors = filled(terms, 4, 0.0)
    ending = earlier_ending = zeros
    live = earlier_live = 0
    ends_live = False
    for number in range(begin - rows, end + rows, rows):
        has_later, has_earlier = number + rows < end, number > begin
        later = _group(first, number + rows, end, shape, is_short)
        outs = _group((out, None, None, None), number - rows, end, (length, 0, None), is_short)
        shift, factor = _spread(shifts, is_short), _spread(factors, is_short)
        masked = _spread(round_for(out, factors * 0.0), is_short)  # zeros; but NaN in a row of NaN
        ending = scaled_exp(ending - shift, out) if ends_live else zeros
        peaks, sums, total = full_like(no_sums, -inf), add_folded(where(is_new, ending, 0.0), no_sums), 0.0
        for start in range(0, 1 if is_short else ragged, SUM_RUN):
            if start > 0:
                total, sums = total + lane_sum(sums), no_sums
            for i in range(start, min(start + SUM_RUN, ragged), step):
                if has_later:
                    ahead = rows * i + (4 * length if is_short else _AHEAD)
                    for line in range(0, BLOCK, 32 if is_half(out) else 16):
                        prefetch(later[0][0], ahead + line)
                        prefetch(outs[0][0], ahead + line + pitch)
                    peaks = maximum_folded(_read(later, i, pairs), peaks)
                if i < earlier_live:
                    block = terms[span((number - 1) * pitch + rows * i, BLOCK)]
                    _store_block(outs, i, i + LANES, normalised(out, block, factor, pairs), is_short)
                elif has_earlier:
                    _store_block(outs, i, i + LANES, masked, is_short)
                if i < live:
                    block = scaled_exp(_read(current, i, pairs) - shift, out)
                    terms[span(number * pitch + rows * i, BLOCK)], sums = block, add_folded(block, sums)
        if has_earlier:
            _store_block(outs, last_start, length, normalised(out, earlier_ending, factor), is_short)

        earlier_ending, earlier_live = ending, live
        current, ending = later, _block(later, last)
        ends_live = has_later and any_lane(ending != -inf)
        live = ragged if ends_live else _live_length(later, ragged, step) if has_later else 0
        peaks = maximum_folded(ending, peaks)
        if is_short:
            shifts, factors = _shifts(quarter_maxima(peaks)), _factors(quarter_sums(sums))
        else:
            peak, total = lane_max(peaks), total + lane_sum(sums)
            shifts = full_like(shifts, 0.0 if peak == -inf else peak)
            factors = full_like(factors, 0.0 if total == 0 else 1 / total)


def option_dtypes(scaled: bool, mask_dtype: str | None) -> tuple[str | None, ...]:
    """The elements of scale, keep, bias and the mask's layout; None for each that is not used."""
    keep, bias = (mask_dtype, None) if mask_dtype == "bool" else (None, mask_dtype)
    return "float64" if scaled else None, keep, bias, "int64" if mask_dtype else None


@functools.cache
def rows_task(dtype: str, is_short: bool, scaled: bool, mask_dtype: str | None) -> Task:
    """Softmax along a last axis, which `is_short` if it has at most SHORT_ROW elements. An item is a row."""
    working = working_dtype(dtype)
    scale, keep, bias, layout = option_dtypes(scaled, mask_dtype)
    pairs = True if dtype == "bfloat16" and not (is_short or scaled or mask_dtype) else None
    running_lanes = BLOCK if is_short else LANES  # of the peaks and sums; fewer leave registers for the polynomial

    def softmax_rows(begin: int, end: int, arguments: Any) -> None:
        x, out, length = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[1]), arguments[2]
        first = x, pointer_to(scale, arguments[3]), pointer_to(keep, arguments[4]), pointer_to(bias, arguments[4])
        shape, memory = (length, arguments[5], pointer_to(layout, arguments[6])), 0
        if is_short:
            store = stack_array(working, _SCRATCH), 0
        elif is_half(out):  # the output cannot hold the terms
            memory = allocate(arguments, 4 * length)
            if memory == 0:
                return
            store = pointer_to(working, (memory + 63) & -64), 0
        else:
            store = pointer_to(working, arguments[1]), length
        _softmax_rows(first, out, shape, begin, end, is_short, pairs, store, filled(out, running_lanes, 0.0))
        free(memory)

    return Task(compile_task(softmax_rows, dtype, is_short, scaled, mask_dtype))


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
    out[at] = normalised(out, terms, factor)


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
