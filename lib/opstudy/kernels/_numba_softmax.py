"""Choose and launch safe softmax's compiled loops on the CPU.

The loops see a tensor as (outer, length, inner), where `length` is the size of `dim`. If `inner` is 1, they work along
contiguous rows. Otherwise they work along columns, a tile of neighbouring columns at a time.
"""

import functools
import math
from array import array

import torch
from torch import Tensor

from . import _stock
from ._outputs import new_output, output_maker
from ._routing import FLOATS, dense
from ._softmax_gradient_loops import columns_gradient_task, rows_gradient_task
from ._softmax_loops import LANES, MAX_TILE, SHORT_ROW, columns_task, rows_task
from ._threads import Task, even_tiles

_NARROWEST_TILE = 64
_STACKED_ROWS = MAX_TILE // _NARROWEST_TILE
_LONGEST_STORED = 1 << 20  # the most terms of a half-precision row that a thread sets memory aside for


def _suits_rows(length: int, dtype: torch.dtype) -> bool:
    """Return whether the loop for rows can take this length. If not, the row is taken as a column.

    That loop keeps the terms of a half-precision row in separate memory, which limits its length.
    """
    return length <= _LONGEST_STORED or dtype.itemsize > 2


class PlainRows:
    """Softmax along the last dim of one shape, with no mask and no scale.

    It keeps all that the functions `forward` and `backward` would work out on each call.
    """

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.elements = shape.numel()
        self._length = shape[-1]
        self._dtype = FLOATS[dtype]
        self._rows = self.elements // self._length
        self._new_output = output_maker(shape, dtype)
        self._task = rows_task(self._dtype, self._length <= SHORT_ROW, False, None)

    def forward(self, address: int) -> Tensor:
        out = self._new_output()
        self._task.run(self._rows, self.elements, (address, out.data_ptr(), self._length, 0, 0, 0, 0, 0))
        return out

    def backward(self, address: int, grad_address: int) -> Tensor:
        out = self._new_output()
        task = rows_gradient_task(self._dtype, False, None)
        task.run(self._rows, self.elements, (address, out.data_ptr(), self._length, 0, 0, 0, 0, grad_address))
        return out


@functools.lru_cache(maxsize=1024)
def plain_rows(shape: torch.Size, dtype: torch.dtype, dim: int) -> PlainRows | None:
    """Return the `PlainRows` for this input, or None if it needs the general `forward`."""
    is_last_dim = len(shape) > 0 and dim in (-1, len(shape) - 1)
    if is_last_dim and dtype in FLOATS and shape.numel() > 0 and _suits_rows(shape[-1], dtype):
        return PlainRows(shape, dtype)
    return None


def forward(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    """Return the safe softmax of x * scale + mask."""
    x = dense(x)
    if x.numel() == 0:
        return new_output(x)
    shape = x.shape
    length = shape[dim]
    inner = 1 if dim == -1 else math.prod(shape[dim % len(shape) + 1 :])
    if inner == 1 and _suits_rows(length, x.dtype):
        mask_dtype = None
        if mask is not None:
            mask, mask_dtype = _readable_mask(mask, x, dim)
        task = rows_task(FLOATS[x.dtype], length <= SHORT_ROW, scale is not None, mask_dtype)
        return _along_rows(task, x, 0, dim, length, mask, scale)
    if mask is None and scale is None:
        return _along_columns(columns_task(FLOATS[x.dtype]), x, 0, length, inner)
    # The loop for columns takes no mask and no scale, so stock ops apply them first.
    return forward(_stock.logits(x, mask, scale), dim, None, None).to(x.dtype)


def backward(output: Tensor, grad: Tensor, dim: int, keep: Tensor | None, scale: float | None) -> Tensor:
    """Return the gradient of `x`. `keep` is the mask if that was boolean; an added mask does not change it."""
    output, grad = dense(output), dense(grad)
    if output.numel() == 0:
        return new_output(output)
    dtype, shape = FLOATS[output.dtype], output.shape
    length = shape[dim]
    inner = math.prod(shape[dim % len(shape) + 1 :])
    if inner == 1:
        mask_dtype = None
        if keep is not None:
            keep, mask_dtype = _readable_mask(keep, output, dim)
        task = rows_gradient_task(dtype, scale is not None, mask_dtype)
        return _along_rows(task, output, grad.data_ptr(), dim, length, keep, scale)
    x_grad = _along_columns(columns_gradient_task(dtype), output, grad.data_ptr(), length, inner)
    if keep is not None:
        x_grad.masked_fill_(~keep, 0)
    if scale is not None:
        x_grad.mul_(scale)
    return x_grad


def _along_rows(
    task: Task, x: Tensor, grad_address: int, dim: int, length: int, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Run a forward or a backward task on each row. For a forward one, `grad_address` is 0."""
    out, elements = new_output(x), x.numel()
    # A task takes only integers, so the scale and the mask's layout go by address. The locals keep them alive.
    scale_address = 0
    if scale is not None:
        boxed_scale = array("d", [scale])
        scale_address = boxed_scale.buffer_info()[0]
    mask_arguments = 0, 0, 0
    if mask is not None:
        layout = _mask_layout(mask, dim)
        mask_arguments = mask.data_ptr(), len(layout) // 2, layout.buffer_info()[0]
    arguments = x.data_ptr(), out.data_ptr(), length, scale_address, *mask_arguments, grad_address
    task.run(elements // length, elements, arguments)
    return out


def _readable_mask(mask: Tensor, x: Tensor, dim: int) -> tuple[Tensor, str]:
    """Return the mask as a view of x's shape that is contiguous along `dim`, and the name of its dtype."""
    mask = mask.expand(x.shape)
    dtype = mask.dtype
    if dtype not in (torch.bool, x.dtype):
        dtype = torch.promote_types(x.dtype, torch.float32)  # the precision that the loop works in
    if dtype == mask.dtype and mask.stride(dim) == 1 and not mask.is_neg() and mask.data_ptr():
        return mask, FLOATS.get(dtype, "bool")

    # The mask must be copied. Every broadcast axis but `dim` stays broadcast, so that the copy is small.
    is_broadcast = [stride == 0 for stride in mask.stride()]
    is_broadcast[dim] = False
    distinct = mask[tuple(slice(1) if broadcast else slice(None) for broadcast in is_broadcast)]
    copy = torch.empty(distinct.shape, dtype=dtype, device="cpu").copy_(distinct)
    return copy.expand(x.shape), FLOATS.get(dtype, "bool")


def _mask_layout(mask: Tensor, dim: int) -> "array[int]":
    """Return a size and a stride for each axis before `dim`, innermost first."""
    layout = array("q")
    for size, stride in zip(mask.shape[:dim][::-1], mask.stride()[:dim][::-1], strict=True):
        if layout and stride == layout[-2] * layout[-1]:
            layout[-2] *= size  # it continues the previous axis, and merging them saves a division for each row
        elif size > 1:
            layout.extend((size, stride))
    return layout


def _along_columns(task: Task, x: Tensor, grad_address: int, length: int, inner: int) -> Tensor:
    """Run a forward or a backward task on each tile of columns. For a forward one, `grad_address` is 0."""
    out, elements = new_output(x), x.numel()
    outer = elements // (length * inner)
    stacked_rows = 1
    if inner <= _NARROWEST_TILE:
        tile_width, tiles = inner, 1
        if inner < LANES // 2 or length >= 4 * _STACKED_ROWS:  # several narrow rows are taken as one, to fill vectors
            stacked_rows = min(length, _STACKED_ROWS)
    else:
        tiles = (inner + MAX_TILE - 1) // MAX_TILE
        threads = torch.get_num_threads()
        if outer < threads:
            tiles = even_tiles(tiles, outer, threads)
        tile_width = (inner + tiles - 1) // tiles
        tile_width += -tile_width % _NARROWEST_TILE  # rounded up to a multiple of that
        tiles = (inner + tile_width - 1) // tile_width
    arguments = x.data_ptr(), out.data_ptr(), length, inner, tile_width, stacked_rows, grad_address, 0
    task.run(outer * tiles, elements, arguments)
    return out
