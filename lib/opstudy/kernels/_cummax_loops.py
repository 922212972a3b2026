"""The compiled loops of cummax, on `outer` slabs of (length, inner) that are scanned along `length`.

A "step" counts along the scan. A "position" is an index into x, and runs the other way when reversed.
`arrays` is (x, values, indices), with None for an output that is not written.

To share a slab among threads, its length is cut into parts, and each part into PIECES:
`reduce_task` leaves each piece's maxima in its last row, `carry_task` makes those rows final,
and `scan_task` goes on from them. Every task takes x, values, indices, length, inner, tiles and parts.
"""

import functools
from typing import Any

from ._compile import compile_task, inlined
from ._halves import widen
from ._pointer import advance, pointer_to, prefetch, span
from ._threads import Task
from ._vector import (
    any_lane,
    flip,
    lane_numbers,
    lower_neighbour,
    maximum,
    positions_like,
    repeat_last,
    to_int64,
    where,
)

LANES = 8
PIECES = 2  # so that both of two threads can reduce the first of two parts

_BAND_ELEMENTS = 512  # a band of rows is finished, one strip of columns after another, before the next begins
_REDUCED_ROWS = 8
_LINE_AHEAD = 512


@inlined
def _beats(later: Any, earlier: Any, skip_nan: bool) -> Any:
    """PyTorch's rule: a tie goes to the later element, and so does a NaN unless they are skipped."""
    later, earlier = widen(later), widen(earlier)
    suspect = where(skip_nan, earlier, later)
    return (later >= earlier) | (suspect != suspect)


@inlined
def _winner(later: Any, earlier: Any, skip_nan: bool) -> Any:
    return where(_beats(later, earlier, skip_nan), later, earlier)


@inlined
def _store(out: Any, at: Any, vector: Any) -> None:
    if out is not None:
        out[at] = vector


@inlined
def _prefetch(array: Any, index: int) -> None:
    if array is not None:
        prefetch(array, index)


@inlined
def _moved(arrays: Any, elements: int) -> Any:
    return advance(arrays[0], elements), advance(arrays[1], elements), advance(arrays[2], elements)


@inlined
def _read(_x: Any, values: Any, indices: Any, at: Any) -> Any:
    """The maxima stored at `at`, and their positions (zeros, if there are no indices)."""
    best = values[at]
    if indices is None:
        return best, positions_like(best, 0)
    return best, indices[at]


@inlined
def _write(arrays: Any, at: Any, best: Any, leaders: Any) -> None:
    _store(arrays[1], at, best)
    _store(arrays[2], at, leaders)


@inlined
def _scan_strip(
    arrays: Any, at: Any, best: Any, leaders: Any, position: int, steps: int, inner: int, reverse: bool, skip_nan: bool
) -> Any:
    """Carry the columns `at` through `steps` rows from `position`. Returns their maxima and positions."""
    direction = -1 if reverse else 1
    row, wide_best = _moved(arrays, position * inner), widen(best)
    for _ in range(steps):
        block = row[0][at]
        wins = _beats(block, wide_best, skip_nan)
        best, wide_best = where(wins, block, best), where(wins, widen(block), wide_best)
        leaders = where(wins, position, leaders)
        _write(row, at, best, leaders)
        row, position = _moved(row, direction * inner), position + direction
    return best, leaders


@inlined
def _scan_vector(block: Any, best: Any, skip_nan: bool) -> Any:
    """The running maxima of eight lanes that follow `best`, and the lane that each came from, or -1."""
    maxima = _winner(block, lower_neighbour(block, 1), skip_nan)
    maxima = _winner(maxima, lower_neighbour(maxima, 2), skip_nan)
    maxima = _winner(maxima, lower_neighbour(maxima, 4), skip_nan)
    maxima = _winner(maxima, best, skip_nan)
    lanes = where(_beats(block, maxima, skip_nan), lane_numbers(block), -1)
    lanes = maximum(lanes, lower_neighbour(lanes, 1))
    lanes = maximum(lanes, lower_neighbour(lanes, 2))
    return maxima, maximum(lanes, lower_neighbour(lanes, 4))


@inlined
def _scan_line(arrays: Any, best: Any, leader: Any, position: int, steps: int, reverse: bool, skip_nan: bool) -> Any:
    """As `_scan_strip`, for a contiguous line. `best` and `leader` have one lane."""
    direction = -1 if reverse else 1
    bests, leaders = repeat_last(best, LANES), repeat_last(leader, LANES)
    while steps >= LANES:
        at = span(position - (LANES - 1) if reverse else position, LANES)
        block = arrays[0][at]
        prefetch(arrays[0], position + direction * _LINE_AHEAD)
        if any_lane(_beats(block, bests, skip_nan)):
            maxima, lanes = _scan_vector(flip(block) if reverse else block, bests, skip_nan)
            positions = where(lanes >= 0, to_int64(lanes * direction) + position, leaders)
            _write(arrays, at, flip(maxima) if reverse else maxima, flip(positions) if reverse else positions)
            bests, leaders = repeat_last(maxima, LANES), repeat_last(positions, LANES)
        else:  # new maxima are rare in most data, so most blocks only repeat the last one
            _write(arrays, at, bests, leaders)
        position, steps = position + direction * LANES, steps - LANES
    best, leader = repeat_last(bests, 1), repeat_last(leaders, 1)
    return _scan_strip(arrays, span(0, 1), best, leader, position, steps, 1, reverse, skip_nan)


@inlined
def _position(step: int, length: int, reverse: bool) -> int:
    return length - 1 - step if reverse else step


@inlined
def _first_step(piece: int, parts: int, length: int) -> int:
    return length * piece // (parts * PIECES)


@functools.cache
def scan_task(dtype: str, index_dtype: str | None, lanes: int, reverse: bool, skip_nan: bool) -> Task:
    """An item is one part of one tile of columns. A tile is at least `lanes` wide; one lane means a line."""
    is_line = lanes == 1

    def cummax_scan(begin: int, end: int, arguments: Any) -> None:
        whole = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[1]), pointer_to(index_dtype, arguments[2])
        length, inner, tiles, parts = arguments[3], arguments[4], arguments[5], arguments[6]
        first, back = _position(0, length, reverse), inner if reverse else -inner
        band = 1 if inner >= 4 * LANES else _BAND_ELEMENTS // inner
        for item in range(begin, end):
            slab, left, right, start, stop = item, 0, inner, 0, length
            if tiles > 1:
                slab, tile = item // tiles, item % tiles
                left = (inner * tile // tiles) & -64  # tiles meet at the edge of a cache line
                right = inner if tile == tiles - 1 else (inner * (tile + 1) // tiles) & -64
            elif parts > 1:
                slab, part = item // parts, item % parts
                start = _first_step(part * PIECES, parts, length)
                stop = length if part == parts - 1 else _first_step((part + 1) * PIECES, parts, length) - 1
            arrays = _moved(whole, slab * length * inner)

            if is_line:
                position = _position(start, length, reverse)
                best = arrays[0][span(first, 1)]
                leader = positions_like(best, first)
                if start > 0:
                    best, leader = _read(*arrays, span(position + back, 1))
                _scan_line(arrays, best, leader, position, stop - start, reverse, skip_nan)
                continue

            if start == 0:
                for column in range(left, right, lanes):
                    at = span(first * inner + min(column, right - lanes), lanes)
                    _write(arrays, at, arrays[0][at], first)
                start = 1
            for step in range(start, stop, band):
                position, steps = _position(step, length, reverse), min(band, stop - step)
                for column in range(left, right, lanes):
                    j = min(column, right - lanes)  # the last strip overlaps the one before it
                    here = position * inner + j
                    _prefetch(arrays[0], here - band * back)
                    _prefetch(arrays[1], here - band * back)
                    _prefetch(arrays[2], here - band * back)
                    bests, leaders = _read(*arrays, span(here + back, lanes))
                    if band == 1:  # a constant step count compiles to no loop at all
                        _scan_strip(arrays, span(j, lanes), bests, leaders, position, 1, inner, reverse, skip_nan)
                    else:
                        _scan_strip(arrays, span(j, lanes), bests, leaders, position, steps, inner, reverse, skip_nan)

    return Task(compile_task(cummax_scan, dtype, index_dtype, lanes, reverse, skip_nan))


@functools.cache
def reduce_task(dtype: str, index_dtype: str | None, lanes: int, reverse: bool, skip_nan: bool) -> Task:
    """An item is a piece that lies before its slab's last part."""
    is_line = lanes == 1

    def cummax_reduce(begin: int, end: int, arguments: Any) -> None:
        whole = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[1]), pointer_to(index_dtype, arguments[2])
        length, inner, parts = arguments[3], arguments[4], arguments[6]
        pieces, band = (parts - 1) * PIECES, max(_REDUCED_ROWS, _BAND_ELEMENTS // inner)
        for item in range(begin, end):
            arrays = _moved(whole, item // pieces * length * inner)
            start, stop = _first_step(item % pieces, parts, length), _first_step(item % pieces + 1, parts, length)
            first, last = _position(start, length, reverse), _position(stop - 1, length, reverse)
            source, result = (arrays[0], None, None), _moved(arrays, last * inner)
            for column in range(0, inner, lanes):
                j = min(column, inner - lanes)
                _write(result, span(j, lanes), arrays[0][span(first * inner + j, lanes)], first)

            if is_line:
                best, leader = _read(*result, span(0, 1))
                best, leader = _scan_line(source, best, leader, first, stop - start, reverse, skip_nan)
                _write(result, span(0, 1), best, leader)
                continue

            for step in range(start, stop, band):
                position, steps = _position(step, length, reverse), min(band, stop - step)
                for column in range(0, inner, lanes):
                    at = span(min(column, inner - lanes), lanes)
                    bests, leaders = _read(*result, at)
                    bests, leaders = _scan_strip(source, at, bests, leaders, position, steps, inner, reverse, skip_nan)
                    _write(result, at, bests, leaders)

    return Task(compile_task(cummax_reduce, dtype, index_dtype, lanes, reverse, skip_nan))


@functools.cache
def carry_task(dtype: str, index_dtype: str | None, lanes: int, reverse: bool, skip_nan: bool) -> Task:
    """An item is a slab."""

    def cummax_carry(begin: int, end: int, arguments: Any) -> None:
        whole = pointer_to(dtype, arguments[0]), pointer_to(dtype, arguments[1]), pointer_to(index_dtype, arguments[2])
        length, inner, parts = arguments[3], arguments[4], arguments[6]
        for slab in range(begin, end):
            arrays = _moved(whole, slab * length * inner)
            for piece in range(1, (parts - 1) * PIECES):
                before = _position(_first_step(piece, parts, length) - 1, length, reverse) * inner
                last = _position(_first_step(piece + 1, parts, length) - 1, length, reverse) * inner
                for column in range(0, inner, lanes):
                    j = min(column, inner - lanes)
                    earlier, earlier_leaders = _read(*arrays, span(before + j, lanes))
                    later, leaders = _read(*arrays, span(last + j, lanes))
                    wins = _beats(later, earlier, skip_nan)
                    leaders = where(wins, leaders, earlier_leaders)
                    _write(arrays, span(last + j, lanes), where(wins, later, earlier), leaders)

    return Task(compile_task(cummax_carry, dtype, index_dtype, lanes, reverse, skip_nan))
