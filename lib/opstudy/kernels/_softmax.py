"""Safe softmax: the public function, its custom op, and the choice of loop."""

import math
import struct
from array import array
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _stock
from ._outputs import new_output
from ._routing import FLOATS, dense, is_axis, is_ordinary, needs_stock_ops
from ._softmax_loops import LANES, MAX_TILE, SHORT_ROW, columns_task, long_rows_task, short_rows_task
from ._threads import even_tiles

_SMALL_FOR_AUTOGRAD = 32768  # below this many elements, a custom op's wrapper costs more than the kernel saves
_NARROWEST_TILE = 64
_STACKED_ROWS = MAX_TILE // _NARROWEST_TILE

_pack_rows = struct.Struct("7q").pack
_pack_columns = struct.Struct("6q").pack


def safe_softmax(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, *, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """softmax(x * scale + mask) along `dim`, with zeros for a row that is entirely -inf.

    Without `mask` and `scale` it is `torch.ops.aten._safe_softmax`. `dtype` converts `x` first.
    A boolean `mask` is True where an element is kept; a float one is added. It must broadcast to `x`.
    """
    if dtype is not None:
        x = x.to(dtype)
    if mask is not None:
        _check_mask(mask, x)
    if (
        not (is_ordinary(x) and x.dtype in FLOATS and is_axis(dim, x))
        or (mask is not None and not is_ordinary(mask))
        or isinstance(scale, Tensor)
        or needs_stock_ops()
    ):
        return _stock.safe_softmax(x, dim, mask, scale)
    if is_compiling():
        return _softmax_op(x, dim, mask, scale)
    if (x.requires_grad or (mask is not None and mask.requires_grad)) and torch.is_grad_enabled():
        return (_stock.safe_softmax if x.numel() < _SMALL_FOR_AUTOGRAD else _softmax_op)(x, dim, mask, scale)
    return _softmax(x, dim, mask, scale)


def _check_mask(mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"mask must be boolean (True where kept) or floating point (added), not {mask.dtype}")
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if mask.ndim > x.ndim or any(size != wanted and size != 1 for size, wanted in sizes):
        raise RuntimeError(f"a mask of shape {tuple(mask.shape)} does not broadcast to x of shape {tuple(x.shape)}")


def _softmax(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    x, shape, elements = dense(x), x.shape, x.numel()
    if elements == 0:
        return new_output(x)
    inner = 1 if dim == -1 else math.prod(shape[dim % len(shape) + 1 :])
    if inner == 1:
        return _along_rows(x, dim, shape[dim], elements, mask, scale)
    if mask is None and scale is None:
        return _along_columns(x, shape[dim], inner, elements)
    return _along_columns(dense(_stock.logits(x, mask, scale)), shape[dim], inner, elements).to(x.dtype)


def _along_rows(x: Tensor, dim: int, length: int, elements: int, mask: Tensor | None, scale: float | None) -> Tensor:
    out = new_output(x)
    scale_address, mask_arguments, mask_dtype = 0, (0, 0, 0), None
    if scale is not None:
        boxed_scale = array("d", [scale])
        scale_address = boxed_scale.buffer_info()[0]
    if mask is not None:
        mask = _readable_mask(mask, x, dim)
        layout = _mask_layout(mask, dim)
        mask_arguments = mask.data_ptr(), len(layout) // 2, layout.buffer_info()[0]
        mask_dtype = FLOATS.get(mask.dtype, "bool")
    task = (short_rows_task if length <= SHORT_ROW else long_rows_task)(FLOATS[x.dtype], scale is not None, mask_dtype)
    arguments = _pack_rows(x.data_ptr(), out.data_ptr(), length, scale_address, *mask_arguments)
    task.run(elements // length, elements, arguments)
    return out


def _readable_mask(mask: Tensor, x: Tensor, dim: int) -> Tensor:
    """The mask as a view of x's shape, contiguous along `dim`. Its other broadcast axes are never copied."""
    mask, working = mask.expand(x.shape), torch.promote_types(x.dtype, torch.float32)
    dtype = mask.dtype if mask.dtype in (torch.bool, x.dtype) else working
    if dtype == mask.dtype and mask.stride(dim) == 1 and not mask.is_neg() and mask.data_ptr():
        return mask
    repeats = [stride == 0 for stride in mask.stride()]
    repeats[dim] = False
    distinct = mask[tuple(slice(1 if repeated else None) for repeated in repeats)]
    return torch.empty(distinct.shape, dtype=dtype, device="cpu").copy_(distinct).expand(x.shape)


def _mask_layout(mask: Tensor, dim: int) -> "array[int]":
    """A size and a stride for each axis before `dim`, innermost first."""
    layout = array("q")
    for size, stride in zip(mask.shape[:dim][::-1], mask.stride()[:dim][::-1], strict=True):
        if layout and stride == layout[-2] * layout[-1]:
            layout[-2] *= size  # an axis fewer is a division fewer for each row
        elif size > 1:
            layout.extend((size, stride))
    return layout


def _along_columns(x: Tensor, length: int, inner: int, elements: int) -> Tensor:
    out, outer = new_output(x), elements // (length * inner)
    if inner <= _NARROWEST_TILE:
        worth_stacking = inner < LANES // 2 or length >= 4 * _STACKED_ROWS
        tile, stacked = inner, min(length, _STACKED_ROWS) if worth_stacking else 1
    else:
        tiles, threads = -(-inner // MAX_TILE), torch.get_num_threads()
        if outer < threads:
            tiles = even_tiles(tiles, outer, threads)
        tile, stacked = -(-inner // (tiles * _NARROWEST_TILE)) * _NARROWEST_TILE, 1
    arguments = _pack_columns(x.data_ptr(), out.data_ptr(), length, inner, tile, stacked)
    columns_task(FLOATS[x.dtype]).run(outer * -(-inner // tile), elements, arguments)
    return out


_softmax_op = torch.library.custom_op("opstudy::safe_softmax", _softmax, mutates_args=(), device_types="cpu")


@_softmax_op.register_fake
def _fake_softmax(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    return x.new_empty(x.shape)


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.dim, mask, ctx.scale = inputs
    keeps = mask is not None and mask.dtype == torch.bool
    ctx.bias_shape = mask.shape if mask is not None and mask.requires_grad else None
    ctx.save_for_backward(output, mask if keeps else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
    output, keep = ctx.saved_tensors
    logits_grad = torch.ops.aten._softmax_backward_data(grad, output, ctx.dim, output.dtype)
    if keep is not None:
        logits_grad = torch.where(keep, logits_grad, 0)
    bias_grad = logits_grad.sum_to_size(ctx.bias_shape) if ctx.bias_shape is not None else None
    return logits_grad if ctx.scale is None else logits_grad * ctx.scale, None, bias_grad, None


_softmax_op.register_autograd(_backward, setup_context=_save_output)
