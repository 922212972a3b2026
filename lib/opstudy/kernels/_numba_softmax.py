"""Choose and launch safe softmax's compiled loops on the CPU."""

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
    """A half-precision row keeps its terms apart. If it is too long for that, it is taken as a column."""
    return length <= _LONGEST_STORED or dtype.itemsize > 2


class PlainRows:
    """What `forward` and `backward` work out on each call, kept for one shape: no mask, no scale, and the last dim."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.elements, self._length, self._dtype = shape.numel(), shape[-1], FLOATS[dtype]
        self._rows = self.elements // self._length
        self._new_output = output_maker(shape, dtype)
        self._task = rows_task(self._dtype, self._length <= SHORT_ROW, False, None)

    def forward(self, address: int) -> Tensor:
        out = self._new_output()
        self._task.run(self._rows, self.elements, (address, out.data_ptr(), self._length, 0, 0, 0, 0, 0))
        return out

    def backward(self, address: int, grad_address: int) -> Tensor:
        out, task = self._new_output(), rows_gradient_task(self._dtype, False, None)
        task.run(self._rows, self.elements, (address, out.data_ptr(), self._length, 0, 0, 0, 0, grad_address))
        return out


@functools.lru_cache(maxsize=1024)
def plain_rows(shape: torch.Size, dtype: torch.dtype, dim: int) -> PlainRows | None:
    is_last_dim = len(shape) > 0 and dim in (-1, len(shape) - 1)
    is_plain = is_last_dim and dtype in FLOATS and shape.numel() > 0 and _suits_rows(shape[-1], dtype)
    return PlainRows(shape, dtype) if is_plain else None


def forward(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    x, shape, elements = dense(x), x.shape, x.numel()
    if elements == 0:
        return new_output(x)
    length, inner = shape[dim], 1 if dim == -1 else math.prod(shape[dim % len(shape) + 1 :])
    if inner == 1 and _suits_rows(length, x.dtype):
        mask, mask_dtype = (None, None) if mask is None else _readable_mask(mask, x, dim)
        task = rows_task(FLOATS[x.dtype], length <= SHORT_ROW, scale is not None, mask_dtype)
        return _along_rows(task, x, 0, dim, length, mask, scale)
    if mask is None and scale is None:
        return _along_columns(columns_task(FLOATS[x.dtype]), x, 0, length, inner)
    return forward(_stock.logits(x, mask, scale), dim, None, None).to(x.dtype)


def backward(output: Tensor, grad: Tensor, dim: int, keep: Tensor | None, scale: float | None) -> Tensor:
    """The gradient of `x`. Of the two kinds of mask, only a boolean one changes it."""
    output, grad, shape = dense(output), dense(grad), output.shape
    if output.numel() == 0:
        return new_output(output)
    dtype, length, inner = FLOATS[output.dtype], shape[dim], math.prod(shape[dim % len(shape) + 1 :])
    if inner == 1:
        keep, mask_dtype = (None, None) if keep is None else _readable_mask(keep, output, dim)
        task = rows_gradient_task(dtype, scale is not None, mask_dtype)
        return _along_rows(task, output, grad.data_ptr(), dim, length, keep, scale)
    logits_grad = _along_columns(columns_gradient_task(dtype), output, grad.data_ptr(), length, inner)
    if keep is not None:
        logits_grad.masked_fill_(~keep, 0)
    return logits_grad if scale is None else logits_grad.mul_(scale)


def _along_rows(
    task: Task, x: Tensor, grad_address: int, dim: int, length: int, mask: Tensor | None, scale: float | None
) -> Tensor:
    out, elements = new_output(x), x.numel()
    scale_address, mask_arguments = 0, (0, 0, 0)
    if scale is not None:
        boxed_scale = array("d", [scale])
        scale_address = boxed_scale.buffer_info()[0]
    if mask is not None:
        layout = _mask_layout(mask, dim)
        mask_arguments = mask.data_ptr(), len(layout) // 2, layout.buffer_info()[0]
    arguments = x.data_ptr(), out.data_ptr(), length, scale_address, *mask_arguments, grad_address
    task.run(elements // length, elements, arguments)
    return out


def _readable_mask(mask: Tensor, x: Tensor, dim: int) -> tuple[Tensor, str]:
    """The mask as a view of x's shape that is contiguous along `dim`, and the name of its dtype."""
    mask, working = mask.expand(x.shape), torch.promote_types(x.dtype, torch.float32)
    dtype = mask.dtype if mask.dtype in (torch.bool, x.dtype) else working
    if dtype == mask.dtype and mask.stride(dim) == 1 and not mask.is_neg() and mask.data_ptr():
        return mask, FLOATS.get(dtype, "bool")
    repeats = [stride == 0 for stride in mask.stride()]
    repeats[dim] = False
    distinct = mask[tuple(slice(1 if repeated else None) for repeated in repeats)]  # no other axis is expanded
    copied = torch.empty(distinct.shape, dtype=dtype, device="cpu").copy_(distinct)
    return copied.expand(x.shape), FLOATS.get(dtype, "bool")


def _mask_layout(mask: Tensor, dim: int) -> "array[int]":
    """A size and a stride for each axis before `dim`, innermost first."""
    layout = array("q")
    for size, stride in zip(mask.shape[:dim][::-1], mask.stride()[:dim][::-1], strict=True):
        if layout and stride == layout[-2] * layout[-1]:
            layout[-2] *= size  # an axis fewer is a division fewer for each row
        elif size > 1:
            layout.extend((size, stride))
    return layout


def _along_columns(task: Task, x: Tensor, grad_address: int, length: int, inner: int) -> Tensor:
    out, elements = new_output(x), x.numel()
    outer = elements // (length * inner)
    if inner <= _NARROWEST_TILE:
        worth_stacking = inner < LANES // 2 or length >= 4 * _STACKED_ROWS
        tile, stacked = inner, min(length, _STACKED_ROWS) if worth_stacking else 1
    else:
        tiles, threads = -(-inner // MAX_TILE), torch.get_num_threads()
        if outer < threads:
            tiles = even_tiles(tiles, outer, threads)
        tile, stacked = -(-inner // (tiles * _NARROWEST_TILE)) * _NARROWEST_TILE, 1
    arguments = x.data_ptr(), out.data_ptr(), length, inner, tile, stacked, grad_address, 0
    task.run(outer * -(-inner // tile), elements, arguments)
    return out
