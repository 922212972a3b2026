"""Choose and launch cummax's compiled loops on the CPU."""

import math
import struct

import torch
from torch import Tensor

from . import _stock
from ._cummax_gradient_loops import MAX_TILE, gradient_task
from ._cummax_loops import LANES, PIECES, carry_task, reduce_task, scan_task
from ._outputs import new_output
from ._routing import FLOATS, dense
from ._threads import even_tiles

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
DTYPES = FLOATS | {getattr(torch, name): name for name in _INTEGERS}

_SMALLEST_PART = 65536  # elements; a smaller part does not repay being read twice
_WIDEST_TILE = 4096  # columns; a row of a tile stays in the cache until the next row needs it

_pack = struct.Struct("7q").pack


def scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    """Fill `values` and `indices` with the cumulative maximum. All three tensors are contiguous."""
    shape, elements = x.shape, x.numel()
    length, inner = shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    outer = elements // (length * inner)
    tiles, parts = _share(outer, length, inner)
    lanes = LANES if inner >= LANES else 4 if inner >= 4 else 2 if inner >= 2 else 1
    kind = DTYPES[x.dtype], None if indices is None else "int64", lanes, reverse, skip_nan and x.is_floating_point()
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


def backward(indices: Tensor, grad: Tensor, dim: int, reverse: bool) -> Tensor:
    shape, elements = grad.shape, grad.numel()
    length, inner = shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    if elements == 0 or 1 < inner < LANES:  # so few columns would not fill a vector
        return _stock.cummax_backward(indices, grad, dim)
    indices, grad, outer = dense(indices), dense(grad), elements // (length * inner)
    out, tiles, threads = new_output(grad), -(-inner // MAX_TILE), torch.get_num_threads()
    if outer < threads:
        tiles = even_tiles(tiles, outer, threads)
    tile = -(-inner // (tiles * 64)) * 64  # tiles meet at the edge of a cache line
    arguments = _pack(indices.data_ptr(), grad.data_ptr(), out.data_ptr(), length, inner, tile, reverse)
    gradient_task(FLOATS[grad.dtype]).run(outer * -(-inner // tile), elements, arguments)
    return out
