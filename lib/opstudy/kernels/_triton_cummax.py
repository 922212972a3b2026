"""Cumulative maximum in Triton. A step counts along the scan, so under `reverse` step 0 is a line's last element."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._triton_tiles import (
    HUGE,
    Tile,
    Tuning,
    along,
    launch,
    load_widened,
    plan,
    power_of_two,
    program_blocks,
    program_lines,
)

# Tuned on an H200. A long column is scanned fastest by a single warp.
ROWS = Tuning(1024, Tile(1024, 8), Tile(1024, 8), enough_programs=512, programs_when_cut=4096)
COLUMNS = Tuning(32, Tile(1024, 8, 32), Tile(256, 8, 32), enough_programs=1024, programs_when_cut=2048)


def scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    """Fill `values` and `indices` with the cumulative maximum. All three tensors are contiguous."""
    tiling = plan(x.shape, dim, ROWS, COLUMNS, x.numel() >= HUGE)
    options = {"REVERSE": reverse, "SKIP_NAN": skip_nan and x.is_floating_point()}
    if tiling.is_whole:
        launch(scan_whole, tiling, 1, x, values, indices, **options)
        return
    winners = None
    if tiling.parts > 1:  # nothing comes after the last part, so it needs no summary
        winners = x.new_empty((tiling.parts - 1, tiling.lines), dtype=torch.int64)
        launch(find_winners, tiling, tiling.parts - 1, x, winners, tiling.blocks, **options)
    arguments = x, winners, values, indices, tiling.blocks, power_of_two(tiling.parts)
    launch(scan_looped, tiling, tiling.parts, *arguments, **options)


@triton.jit
def scan_whole(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor, length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
    REVERSE: tl.constexpr, SKIP_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """For lines that fit in one block."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    step = along(BLOCK, AXIS, INDEX)
    offset, inside = start + _index(step, length, REVERSE) * inner, (line < lines) & (step < length)
    best, best_step = _scan_block(load_widened(x + offset, inside), step, AXIS, SKIP_NAN)
    tl.store(values + offset, best, inside)
    if indices is not None:
        tl.store(indices + offset, _index(best_step, length, REVERSE), inside)


@triton.jit(do_not_specialize=["blocks"])
def find_winners(
    x: tl.tensor, winners: tl.tensor, blocks: tl.tensor, length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
    REVERSE: tl.constexpr, SKIP_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """Store the step that wins each part. The last part is left out, so every block is full."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    begin, end = program_blocks(length, blocks, BLOCK, INDEX)
    step = begin * BLOCK + along(BLOCK, AXIS, INDEX)
    best = load_widened(x + start + _index(step, length, REVERSE) * inner, line < lines)
    best_step = tl.broadcast_to(step, best.shape)
    for block in range(begin + 1, end):
        step = block * BLOCK + along(BLOCK, AXIS, INDEX)
        value = load_widened(x + start + _index(step, length, REVERSE) * inner, line < lines)
        best, best_step = _combine(best, best_step, value, step, SKIP_NAN)
    tl.store(winners + tl.program_id(1) * lines + line, _winning_step(best, best_step, AXIS, SKIP_NAN), line < lines)


@triton.jit(do_not_specialize=["blocks"])
def scan_looped(
    x: tl.tensor, winners: tl.tensor, values: tl.tensor, indices: tl.tensor,
    blocks: tl.tensor, PARTS: tl.constexpr, length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
    REVERSE: tl.constexpr, SKIP_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """For longer lines. `winners` is None unless they are cut into parts."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)

    # Step 0 stands in where nothing came before: meeting an element twice changes no maximum.
    carried_step = tl.zeros(line.shape, INDEX)
    if winners is not None:
        part = along(PARTS, AXIS, INDEX)
        is_earlier = (line < lines) & (part < tl.program_id(1))
        steps = tl.load(winners + part * lines + line, is_earlier, other=0).to(INDEX)
        candidates = load_widened(x + start + _index(steps, length, REVERSE) * inner, line < lines)
        carried_step = _winning_step(candidates, steps, AXIS, SKIP_NAN)
    carried = load_widened(x + start + _index(carried_step, length, REVERSE) * inner, line < lines)

    begin, end = program_blocks(length, blocks, BLOCK, INDEX)
    for block in range(begin, end):
        step = block * BLOCK + along(BLOCK, AXIS, INDEX)
        offset, inside = start + _index(step, length, REVERSE) * inner, (line < lines) & (step < length)
        best, best_step = _scan_block(load_widened(x + offset, inside), step, AXIS, SKIP_NAN)
        best, best_step = _combine(carried, carried_step, best, best_step, SKIP_NAN)
        tl.store(values + offset, best, inside)
        if indices is not None:
            tl.store(indices + offset, _index(best_step, length, REVERSE), inside)
        carried, carried_step = tl.reduce((best, best_step), AXIS, _latest, keep_dims=True)


@triton.jit
def _index(step: tl.tensor, length: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    return length - 1 - step if REVERSE else step


@triton.jit
def _scan_block(values: tl.tensor, step: tl.tensor, AXIS: tl.constexpr, SKIP_NAN: tl.constexpr) -> tl.tuple:
    pairs = values, tl.broadcast_to(step, values.shape)
    if SKIP_NAN:
        best, best_step = tl.associative_scan(pairs, AXIS, _skipping_nan)
    else:
        best, best_step = tl.associative_scan(pairs, AXIS, _keeping_nan)
    return best, best_step


@triton.jit
def _combine(
    value: tl.tensor, step: tl.tensor, later: tl.tensor, later_step: tl.tensor, SKIP_NAN: tl.constexpr
) -> tl.tuple:
    return _skipping_nan(value, step, later, later_step) if SKIP_NAN else _keeping_nan(value, step, later, later_step)


@triton.jit
def _keeping_nan(value: tl.tensor, step: tl.tensor, later: tl.tensor, later_step: tl.tensor) -> tl.tuple:
    later_wins = (later >= value) | (later != later)
    return tl.where(later_wins, later, value), tl.where(later_wins, later_step, step)


@triton.jit
def _skipping_nan(value: tl.tensor, step: tl.tensor, later: tl.tensor, later_step: tl.tensor) -> tl.tuple:
    later_wins = (later >= value) | (value != value)
    return tl.where(later_wins, later, value), tl.where(later_wins, later_step, step)


@triton.jit
def _latest(value: tl.tensor, step: tl.tensor, other: tl.tensor, other_step: tl.tensor) -> tl.tuple:
    return tl.where(other_step > step, other, value), tl.maximum(step, other_step)


@triton.jit
def _winning_step(values: tl.tensor, steps: tl.tensor, AXIS: tl.constexpr, SKIP_NAN: tl.constexpr) -> tl.tensor:
    """The step that a scan would end on. The elements may be in any order, and may repeat."""
    is_nan, numbers = values != values, values
    if values.dtype.is_floating():
        numbers = tl.where(is_nan, -float("inf"), values)
    is_peak = values == tl.max(numbers, AXIS, keep_dims=True)
    last_peak = tl.max(tl.where(is_peak, steps, -1), AXIS, keep_dims=True)
    last_nan = tl.max(tl.where(is_nan, steps, -1), AXIS, keep_dims=True)
    nan_wins = last_peak < 0 if SKIP_NAN else last_nan >= 0
    return tl.where(nan_wins, last_nan, last_peak)
