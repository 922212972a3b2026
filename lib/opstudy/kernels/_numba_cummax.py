"""Choose and launch cummax's compiled loops on the CPU."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import _stock
from ._cummax_gradient_loops import MAX_TILE, gradient_task
from ._cummax_loops import LANES, PIECES, carry_task, reduce_task, scan_task
from ._outputs import new_output, output_maker
from ._routing import FLOATS, dense
from ._threads import even_tiles, stall_guard

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
DTYPES = FLOATS | {getattr(torch, name): name for name in _INTEGERS}

_SMALLEST_PART = 65536  # elements; a smaller part does not repay being read twice
_WIDEST_TILE = 4096  # columns; a row of a tile stays in the cache until the next row needs it

_Result = torch.return_types.cummax


def scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    """Fill `values` and `indices` with the cumulative maximum. All three tensors are contiguous."""
    shape, elements = x.shape, x.numel()
    length, inner = shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    outer = elements // (length * inner)
    tiles, parts = _share(outer, length, inner)
    lanes = _lanes(inner)
    kind = DTYPES[x.dtype], None if indices is None else "int64", lanes, reverse, skip_nan and x.is_floating_point()
    addresses = x.data_ptr(), values.data_ptr(), 0 if indices is None else indices.data_ptr()
    arguments = *addresses, length, inner, tiles, parts, 0
    if parts > 1:
        stall_guard.run(reduce_task(*kind), outer * (parts - 1) * PIECES, elements, arguments)
        carry_task(*kind).run(outer, 0, arguments)
    stall_guard.run(scan_task(*kind), outer * tiles * parts, elements, arguments)


@functools.lru_cache(maxsize=1024)
def small_scan(shape: torch.Size, dtype: torch.dtype, dim: int) -> Callable[[int], torch.return_types.cummax] | None:
    """`torch.cummax` on one thread, as a function of a contiguous input's address. None if PyTorch's is as quick."""
    if dtype not in DTYPES or not -len(shape) <= dim < len(shape) or shape.numel() == 0:
        return None
    length, inner = shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    if inner == 1 and length < 2 * LANES:  # the lines barely fill a vector
        return None
    run, outer = scan_task(DTYPES[dtype], "int64", _lanes(inner), False, False).run, shape.numel() // (length * inner)
    new_values, new_indices = output_maker(shape, dtype), output_maker(shape, torch.int64)

    def scan_at(address: int) -> torch.return_types.cummax:
        values, indices = new_values(), new_indices()
        run(outer, 0, (address, values.data_ptr(), indices.data_ptr(), length, inner, 1, 1, 0))
        return _Result((values, indices))

    return scan_at


def _lanes(inner: int) -> int:
    return LANES if inner >= LANES else 4 if inner >= 4 else 2 if inner >= 2 else 1


def _share(outer: int, length: int, inner: int) -> tuple[int, int]:
    """How many tiles to cut each slab's columns into, and how many parts to cut its length into."""
    tiles, threads = -(-inner // _WIDEST_TILE), stall_guard.threads()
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
    out, tiles, threads = new_output(grad), -(-inner // MAX_TILE), stall_guard.threads()
    if outer < threads:
        tiles = even_tiles(tiles, outer, threads)
    tile = -(-inner // (tiles * 64)) * 64  # tiles meet at the edge of a cache line
    arguments = indices.data_ptr(), grad.data_ptr(), out.data_ptr(), length, inner, tile, reverse, 0
    stall_guard.run(gradient_task(FLOATS[grad.dtype]), outer * -(-inner // tile), elements, arguments)
    return out
