"""The compiled loops of softmax's gradient: output * (grad - mean), where a line's mean is its sum of output * grad.

The tasks take the arguments of their forward tasks, with softmax's output in place of x, and then `grad`.
"""

import functools
from typing import Any

from ._compile import compile_task, inlined
from ._halves import round_for, widen, working_dtype
from ._pointer import advance, filled, pointer_to, prefetch, span, span_until, stack_array
from ._softmax_loops import BLOCK, LANES, MAX_TILE, SUM_RUN, merge_stacked, nth_row, option_dtypes
from ._threads import Task
from ._vector import lane_sum, quarter, where

_AHEAD = 1024  # elements


@inlined
def _mean(output: Any, grad: Any, length: int, zeros: Any) -> float:
    """`zeros` is a block in the working precision."""
    ragged, mean = length & -BLOCK, 0.0
    for start in range(0, length, SUM_RUN):
        sums = zeros
        for i in range(start, min(start + SUM_RUN, ragged), BLOCK):
            sums = sums + widen(output[span(i, BLOCK)]) * widen(grad[span(i, BLOCK)])
        total = (quarter(sums, 0) + quarter(sums, 1)) + (quarter(sums, 2) + quarter(sums, 3))
        for i in range(max(start, ragged), min(start + SUM_RUN, length), LANES):
            at = span_until(i, LANES, length)
            total = total + widen(output[at]) * widen(grad[at])
        mean += lane_sum(total)
    return mean


@inlined
def _x_grad(output: Any, scale: Any, keep: Any, grad: Any, at: Any, mean: Any) -> Any:
    result = widen(output[at]) * (widen(grad[at]) - mean)
    if keep is not None:  # a dropped element has no gradient, even in a line of NaN
        result = where(keep[at] != 0, result, 0.0)
    if scale is not None:
        result = result * scale[0]
    return result


@functools.cache
def rows_gradient_task(dtype: str, scaled: bool, mask_dtype: str | None) -> Task:
    """Along a last axis. An item is a row, and a mask is boolean."""
    working = working_dtype(dtype)
    scale_dtype, keep_dtype, _, layout = option_dtypes(scaled, mask_dtype)

    def softmax_rows_gradient(begin: int, end: int, arguments: Any) -> None:
        length, zeros = arguments[2], filled(pointer_to(working, 0), BLOCK, 0.0)
        outputs, grads = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[7])
        first = outputs, pointer_to(scale_dtype, arguments[3]), pointer_to(keep_dtype, arguments[4]), None
        for number in range(begin, end):
            output, scale, keep, _ = nth_row(first, number, length, arguments[5], pointer_to(layout, arguments[6]))
            grad, out = advance(grads, number * length), advance(pointer_to(dtype, arguments[1]), number * length)
            mean = _mean(output, grad, length, zeros)
            ahead = max(length, _AHEAD)
            for i in range(0, length - LANES, LANES):
                prefetch(output, i + ahead)  # this row is in the cache by now, so memory is free to fetch the next
                prefetch(grad, i + ahead)
                prefetch(out, i + _AHEAD)
                out[span(i, LANES)] = round_for(out, _x_grad(output, scale, keep, grad, span(i, LANES), mean))
            last = span_until(max(length - LANES, 0), LANES, length)  # it overlaps the vector before it
            out[last] = round_for(out, _x_grad(output, scale, keep, grad, last, mean))

    return Task(compile_task(softmax_rows_gradient, dtype, scaled, mask_dtype))


@inlined
def _column_means(output: Any, grad: Any, size: int, stride: int, width: int, means: Any, errors: Any) -> None:
    for start in range(0, size, stride):
        stop = start + min(width, size - start)
        for i in range(start, stop, LANES):
            prefetch(output, i + stride)
            prefetch(grad, i + stride)
            at, columns = span_until(i, LANES, stop), span(i - start, LANES)
            # Kahan's sum: a plain one drifts down a long column. Its error is NaN once the sum is infinite.
            terms = widen(output[at]) * widen(grad[at]) - errors[columns]
            total = means[columns] + terms
            error = (total - means[columns]) - terms
            means[columns], errors[columns] = total, where(total - total == 0.0, error, 0.0)


@inlined
def _column_gradients(output: Any, grad: Any, out: Any, size: int, stride: int, width: int, means: Any) -> None:
    for start in range(0, size, stride):
        stop = start + min(width, size - start)
        for i in range(start, stop, LANES):
            prefetch(output, i + stride)
            prefetch(grad, i + stride)
            prefetch(out, i + stride)
            at = span_until(i, LANES, stop)
            out[at] = round_for(out, _x_grad(output, None, None, grad, at, means[span(i - start, LANES)]))


@functools.cache
def columns_gradient_task(dtype: str) -> Task:
    """Along the middle axis of (outer, length, inner). An item is a tile of neighbouring columns."""
    working = working_dtype(dtype)

    def softmax_columns_gradient(begin: int, end: int, arguments: Any) -> None:
        length, inner, tile, stacked = arguments[2], arguments[3], arguments[4], arguments[5]
        outputs, grads = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[6])
        tiles = (inner + tile - 1) // tile
        means, errors = stack_array(working, MAX_TILE), stack_array(working, MAX_TILE)
        for item in range(begin, end):
            left = item % tiles * tile
            corner, width = item // tiles * length * inner + left, min(tile, inner - left) * stacked
            output, grad = advance(outputs, corner), advance(grads, corner)
            size, stride = length * inner - left, inner * stacked
            for j in range(0, width, LANES):
                means[span(j, LANES)], errors[span(j, LANES)] = 0.0, 0.0
            _column_means(output, grad, size, stride, width, means, errors)
            if stacked > 1:
                merge_stacked(means, width, inner, True)
            _column_gradients(
                output, grad, advance(pointer_to(dtype, arguments[1]), corner), size, stride, width, means
            )

    return Task(compile_task(softmax_columns_gradient, dtype))
