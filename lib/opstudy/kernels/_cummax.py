"""Cumulative maximum: the public functions, their custom ops, and the choice of loop."""

import math
import struct
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _stock
from ._cummax_loops import LANES, PIECES, carry_task, reduce_task, scan_task
from ._outputs import new_output
from ._routing import FLOATS, dense, is_axis, is_ordinary, needs_stock_ops
from ._threads import even_tiles

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
_DTYPES = FLOATS | {getattr(torch, name): name for name in _INTEGERS}

_SMALL = 32768  # below this many elements, starting a kernel can cost more than it saves
_SMALLEST_PART = 65536  # elements; a smaller part does not repay being read twice
_WIDEST_TILE = 4096  # columns; a row of a tile stays in the cache until the next row needs it

_pack = struct.Struct("7q").pack


def cummax(x: Tensor, dim: int, *, reverse: bool = False, skip_nan: bool = False) -> torch.return_types.cummax:
    """Like `torch.cummax`: the running maximum along `dim`, and the index in `x` that each value came from.

    A tie takes the later element. A NaN holds to the end of the line, unless `skip_nan` passes over it;
    NaNs before the first number then stay NaN. `reverse` scans from the end towards the start.
    """
    if not _suits_kernel(x, dim, reverse or skip_nan):
        return _stock.cummax(x, dim, reverse, skip_nan) if reverse or skip_nan else torch.cummax(x, dim)
    if is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
        return torch.return_types.cummax(_cummax_op(x, dim, reverse, skip_nan))
    return torch.return_types.cummax(_values_and_indices(x, dim, reverse, skip_nan))


def cummax_values(x: Tensor, dim: int, *, reverse: bool = False, skip_nan: bool = False) -> Tensor:
    """`cummax(...).values`, without the time and memory that the indices take, unless a gradient needs them."""
    if not _suits_kernel(x, dim, reverse or skip_nan):
        return (_stock.cummax(x, dim, reverse, skip_nan) if reverse or skip_nan else torch.cummax(x, dim))[0]
    if x.requires_grad and torch.is_grad_enabled():
        return _cummax_op(x, dim, reverse, skip_nan)[0]
    return (_values_op if is_compiling() else _values)(x, dim, reverse, skip_nan)


def _suits_kernel(x: Tensor, dim: int, has_options: bool) -> bool:
    if not isinstance(x, Tensor):
        return False
    if not has_options and not is_compiling() and x.numel() < _SMALL:
        return False
    return is_ordinary(x) and x.dtype in _DTYPES and is_axis(dim, x) and not needs_stock_ops()


def _values_and_indices(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    x = dense(x)
    values, indices = new_output(x), new_output(x, torch.int64)
    _scan(x, values, indices, dim, bool(reverse), bool(skip_nan))
    return values, indices


def _values(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> Tensor:
    x = dense(x)
    values = new_output(x)
    _scan(x, values, None, dim, bool(reverse), bool(skip_nan))
    return values


def _scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    elements = x.numel()
    if elements == 0:
        return
    length, inner = x.shape[dim], math.prod(x.shape[dim % x.ndim + 1 :])
    outer = elements // (length * inner)
    tiles, parts = _share(outer, length, inner)
    lanes = LANES if inner >= LANES else 4 if inner >= 4 else 2 if inner >= 2 else 1
    kind = _DTYPES[x.dtype], None if indices is None else "int64", lanes, reverse, skip_nan and x.is_floating_point()
    addresses = x.data_ptr(), values.data_ptr(), 0 if indices is None else indices.data_ptr()
    arguments = _pack(*addresses, length, inner, tiles, parts)
    if parts > 1:
        reduce_task(*kind).run(outer * (parts - 1) * PIECES, elements, arguments)
        carry_task(*kind).run(outer, 0, arguments)
    scan_task(*kind).run(outer * tiles * parts, elements, arguments)


def _share(outer: int, length: int, inner: int) -> tuple[int, int]:
    """How many tiles to cut each slab's columns into, and how many parts to cut its length into."""
    tiles, threads = -(-inner // _WIDEST_TILE), torch.get_num_threads()
    if outer >= threads:
        return tiles, 1
    if outer * tiles >= threads:
        return even_tiles(tiles, outer, threads), 1
    # Threads on neighbouring narrow tiles would pull each other's cache lines, so they take parts instead.
    parts = min(threads // outer, length * inner // _SMALLEST_PART, length // (2 * PIECES))
    return (1, parts) if parts > 1 else (tiles, 1)


_cummax_op = torch.library.custom_op("opstudy::cummax", _values_and_indices, mutates_args=(), device_types="cpu")
_values_op = torch.library.custom_op("opstudy::cummax_values", _values, mutates_args=(), device_types="cpu")


@_cummax_op.register_fake
def _fake_cummax(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


@_values_op.register_fake
def _fake_values(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> Tensor:
    return x.new_empty(x.shape)


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dim = inputs[1]
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills an int64 tensor with zeros for the indices


def _backward(ctx: Any, grad: Tensor | None, _index_grad: None) -> tuple[Tensor | None, None, None, None]:
    (indices,) = ctx.saved_tensors
    return None if grad is None else grad.new_zeros(grad.shape).scatter_add_(ctx.dim, indices, grad), None, None, None


_cummax_op.register_autograd(_backward, setup_context=_save_indices)
