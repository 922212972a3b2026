"""The compiled loops of cummax's gradient, on `outer` slabs of (length, inner).

An element that takes the lead keeps it for one unbroken run of steps, and its gradient is the sum over that run.
The loops walk against the scan and sum as they go, so they write each element once and in order, where a scatter
would not. The task takes indices, grad, out, length, inner, the columns in a tile, and whether the scan was reversed.
"""

import functools
from typing import Any

from ._compile import compile_task, inlined
from ._halves import round_for, widen, working_dtype
from ._pointer import advance, filled, pointer_to, prefetch, span, span_until, stack_array
from ._threads import Task
from ._vector import full_like, lane_numbers, lane_sum, repeat_last, where

LANES = 8
MAX_TILE = 2048


@inlined
def _hand_over(indices: Any, grad: Any, out: Any, at: Any, position: int, sums: Any) -> Any:
    """Add this step's gradients to `sums`. The lines whose leader is here get their sum, and start a new one."""
    sums, leads = sums + widen(grad[at]), indices[at] == position
    out[at] = round_for(out, where(leads, sums, 0.0))
    return where(leads, 0.0, sums)


@inlined
def _line(indices: Any, grad: Any, out: Any, length: int, reverse: int, zeros: Any) -> None:
    direction, position = (1, 0) if reverse else (-1, length - 1)
    sums, left = zeros, length
    while left > 0:
        # New maxima are rare in most data, so most vectors lie inside one run.
        if left >= LANES and (indices[position] - position) * direction >= LANES:
            at = span(position if reverse else position - (LANES - 1), LANES)
            sums = sums + widen(grad[at])
            out[at] = round_for(out, zeros)
            position, left = position + direction * LANES, left - LANES
            continue
        total = full_like(repeat_last(zeros, 1), lane_sum(sums))
        for _ in range(min(left, LANES)):
            total = _hand_over(indices, grad, out, span(position, 1), position, total)
            position, left = position + direction, left - 1
        sums = where(lane_numbers(zeros) == 0, repeat_last(total, LANES), 0.0)


@functools.cache
def gradient_task(dtype: str) -> Task:
    """An item is a tile of columns, or a line where `inner` is 1."""
    working = working_dtype(dtype)

    def cummax_gradient(begin: int, end: int, arguments: Any) -> None:
        length, inner, tile, reverse = arguments[3], arguments[4], arguments[5], arguments[6]
        tiles, onward = (inner + tile - 1) // tile, inner if reverse else -inner
        sums = stack_array(working, MAX_TILE)
        for item in range(begin, end):
            left = item % tiles * tile
            corner, width = item // tiles * length * inner + left, min(tile, inner - left)
            indices = advance(pointer_to("int64", arguments[0]), corner)
            grad = advance(pointer_to(dtype, arguments[1]), corner)
            out = advance(pointer_to(dtype, arguments[2]), corner)
            if inner == 1:
                _line(indices, grad, out, length, reverse, filled(sums, LANES, 0.0))
                continue
            for j in range(0, width, LANES):
                sums[span(j, LANES)] = 0.0
            for step in range(length):
                position = step if reverse else length - 1 - step
                start = position * inner
                for j in range(0, width, LANES):
                    prefetch(indices, start + j + onward)
                    prefetch(grad, start + j + onward)
                    prefetch(out, start + j + onward)
                    at, columns = span_until(start + j, LANES, start + width), span(j, LANES)
                    sums[columns] = _hand_over(indices, grad, out, at, position, sums[columns])

    return Task(compile_task(cummax_gradient, dtype))
