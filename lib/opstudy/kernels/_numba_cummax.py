"""Choose and launch cummax's compiled loops on the CPU.

The loops see a tensor as (outer, length, inner), where `length` is the size of the scanned dim. That is `outer` slabs,
each with `inner` columns. To share a slab among threads, its columns are cut into tiles or its length into parts.
"""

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

_TILE_MULTIPLE = 64  # elements; this many fill whole cache lines of 64 bytes, whatever the dtype

_Result = torch.return_types.cummax


def scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    """Fill `values` and `indices` with the cumulative maximum. All three tensors are contiguous."""
    shape, elements = x.shape, x.numel()
    length = shape[dim]
    inner = math.prod(shape[dim % len(shape) + 1 :])
    outer = elements // (length * inner)
    tiles, parts = _tiles_and_parts(outer, length, inner)
    if indices is None:
        index_dtype, indices_address = None, 0
    else:
        index_dtype, indices_address = "int64", indices.data_ptr()
    specialisation = DTYPES[x.dtype], index_dtype, _lanes(inner), reverse, skip_nan and x.is_floating_point()
    arguments = x.data_ptr(), values.data_ptr(), indices_address, length, inner, tiles, parts, 0
    if parts > 1:  # each part must first learn the maximum of all that comes before it
        stall_guard.run(reduce_task(*specialisation), outer * (parts - 1) * PIECES, elements, arguments)
        carry_task(*specialisation).run(outer, 0, arguments)
    stall_guard.run(scan_task(*specialisation), outer * tiles * parts, elements, arguments)


@functools.lru_cache(maxsize=1024)
def small_scan(shape: torch.Size, dtype: torch.dtype, dim: int) -> Callable[[int], torch.return_types.cummax] | None:
    """Return a function that scans the contiguous input at an address, on one thread.

    It returns None where the loops do not apply, or where PyTorch's op is as quick.
    """
    if dtype not in DTYPES or not -len(shape) <= dim < len(shape) or shape.numel() == 0:
        return None
    length = shape[dim]
    inner = math.prod(shape[dim % len(shape) + 1 :])
    outer = shape.numel() // (length * inner)
    if inner == 1 and length < 2 * LANES:  # the lines barely fill a vector
        return None
    run = scan_task(DTYPES[dtype], "int64", _lanes(inner), False, False).run
    new_values = output_maker(shape, dtype)
    new_indices = output_maker(shape, torch.int64)

    def scan_at(address: int) -> torch.return_types.cummax:
        values, indices = new_values(), new_indices()
        run(outer, 0, (address, values.data_ptr(), indices.data_ptr(), length, inner, 1, 1, 0))
        return _Result((values, indices))

    return scan_at


def _lanes(inner: int) -> int:
    """Return how many columns the loop takes at once."""
    if inner >= LANES:
        return LANES
    if inner >= 4:
        return 4
    if inner >= 2:
        return 2
    return 1


def _tiles_and_parts(outer: int, length: int, inner: int) -> tuple[int, int]:
    """Return how many tiles to cut each slab's columns into, and how many parts to cut its length into."""
    tiles = (inner + _WIDEST_TILE - 1) // _WIDEST_TILE
    threads = stall_guard.threads()
    if outer >= threads:
        return tiles, 1
    if outer * tiles >= threads:
        return even_tiles(tiles, outer, threads), 1
    # Threads on neighbouring narrow tiles would pull each other's cache lines, so they take parts instead.
    parts = min(threads // outer, length * inner // _SMALLEST_PART, length // (2 * PIECES))
    if parts > 1:
        return 1, parts
    return tiles, 1


def backward(indices: Tensor, grad: Tensor, dim: int, reverse: bool) -> Tensor:
    """Return the gradient of the input: each element of `grad`, added at the index that its maximum came from."""
    shape, elements = grad.shape, grad.numel()
    length = shape[dim]
    inner = math.prod(shape[dim % len(shape) + 1 :])
    if elements == 0 or 1 < inner < LANES:  # so few columns would not fill a vector
        return _stock.cummax_backward(indices, grad, dim)
    outer = elements // (length * inner)
    indices, grad = dense(indices), dense(grad)
    out = new_output(grad)

    tiles = (inner + MAX_TILE - 1) // MAX_TILE
    threads = stall_guard.threads()
    if outer < threads:
        tiles = even_tiles(tiles, outer, threads)
    tile_width = (inner + tiles - 1) // tiles
    tile_width += -tile_width % _TILE_MULTIPLE  # rounded up, so that tiles meet at the edge of a cache line
    tiles = (inner + tile_width - 1) // tile_width

    arguments = indices.data_ptr(), grad.data_ptr(), out.data_ptr(), length, inner, tile_width, reverse, 0
    stall_guard.run(gradient_task(FLOATS[grad.dtype]), outer * tiles, elements, arguments)
    return out
