"""Safe softmax: the public function, its custom op, and its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _gpu, _numba_softmax, _stock
from ._numba_softmax import PlainRows, plain_rows
from ._routing import FLOATS, is_axis, needs_gradient, needs_stock_gradient, needs_stock_ops, ready_address, suits_numba

_SMALL_FOR_AUTOGRAD = 4096  # below this many elements, a gradient written in Python costs more than the kernels save


def safe_softmax(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, *, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Return softmax(x * scale + mask) along `dim`, with zeros for a row that is entirely -inf.

    Without `mask` and `scale` it is `torch.ops.aten._safe_softmax`. `dtype` converts `x` first.
    A boolean `mask` is True where an element is kept; a float one is added. It must broadcast to `x`.

    >>> keep = torch.tensor([[True, True, False], [False, False, False]])
    >>> safe_softmax(torch.ones(2, 3), -1, mask=keep, scale=0.125)
    tensor([[0.5000, 0.5000, 0.0000],
            [0.0000, 0.0000, 0.0000]])
    """
    if dtype is not None:
        x = x.to(dtype)
    if mask is not None:
        _check_mask(mask, x)
    elif scale is None and type(dim) is int and (address := ready_address(x)):
        # The shortcut for the commonest call: contiguous rows, with no mask and no scale.
        rows = plain_rows(x.shape, x.dtype, dim)
        if rows is not None and not (x.requires_grad and torch.is_grad_enabled()):
            return rows.forward(address)
        if rows is not None and rows.elements >= _SMALL_FOR_AUTOGRAD:
            return _apply_plain(x, address, rows)

    can_use_numba = (
        suits_numba(x)
        and x.dtype in FLOATS
        and is_axis(dim, x)
        and (mask is None or suits_numba(mask))
        and (scale is None or not isinstance(scale, Tensor))
        and not needs_stock_ops()
    )
    if not can_use_numba:
        return _softmax_without_numba(x, dim, mask, scale)
    if is_compiling():
        return _softmax_op(x, dim, mask, scale)
    if not needs_gradient(x, mask):
        return _numba_softmax.forward(x, dim, mask, scale)
    if x.numel() >= _SMALL_FOR_AUTOGRAD:
        return _Softmax.apply(x, dim, mask, scale)
    return _stock.safe_softmax(x, dim, mask, scale)


def _softmax_without_numba(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    """Return the softmax from Triton's kernels if they apply, and otherwise from stock ops."""
    if not _gpu.suits_softmax(x, dim, mask, scale):
        return _stock.safe_softmax(x, dim, mask, scale)
    if needs_gradient(x, mask):
        return _Softmax.apply(x, dim, mask, scale)
    return _kernels(x).forward(x, dim, mask, scale)


def _check_mask(mask: Tensor, x: Tensor) -> None:
    """Raise unless the mask is a boolean or floating-point tensor that broadcasts to `x`."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"mask must be boolean (True where kept) or floating point (added), not {mask.dtype}")
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if mask.ndim > x.ndim or any(size != wanted and size != 1 for size, wanted in sizes):
        raise RuntimeError(f"a mask of shape {tuple(mask.shape)} does not broadcast to x of shape {tuple(x.shape)}")


def _kernels(x: Tensor) -> Any:
    """Return the module with `forward` and `backward` for x's device."""
    if not x.is_cuda:
        return _numba_softmax
    from . import _triton_softmax

    return _triton_softmax


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.dim, mask, ctx.scale = inputs
    ctx.bias_shape = None  # the shape of an added mask that needs a gradient too
    keep = None
    if mask is not None:
        if mask.dtype == torch.bool:
            keep = mask
        elif mask.requires_grad:
            ctx.bias_shape = mask.shape
    ctx.save_for_backward(output, keep)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
    """Return the gradients of the four arguments. Only `x` and an added mask can have one."""
    output, keep = ctx.saved_tensors
    backward = _stock.softmax_backward if needs_stock_gradient(grad) else _kernels(output).backward
    if ctx.bias_shape is None:
        return backward(output, grad, ctx.dim, keep, ctx.scale), None, None, None
    logits_grad = backward(output, grad, ctx.dim, None, None)
    x_grad = logits_grad if ctx.scale is None else logits_grad * ctx.scale
    return x_grad, None, logits_grad.sum_to_size(ctx.bias_shape), None


class _Softmax(torch.autograd.Function):
    """The gradient for eager code, where this costs far less to call than the custom op."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
        output = _kernels(x).forward(x, dim, mask, scale)
        _save_output(ctx, (x, dim, mask, scale), output)
        return output

    backward = staticmethod(_backward)


class _PlainSoftmax(torch.autograd.Function):
    """`_Softmax` for plain rows, in as little Python as possible: a kernel pushes the interpreter out of the cache."""

    @staticmethod
    def forward(ctx: Any, _x: Tensor, address: int, rows: PlainRows) -> Tensor:
        output = rows.forward(address)
        ctx.rows = rows
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (output,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            grad_address = ready_address(grad)
            if grad_address and (address := ready_address(output)):
                return ctx.rows.backward(address, grad_address), None, None
        backward = _stock.softmax_backward if needs_stock_gradient(grad) else _numba_softmax.backward
        return backward(output, grad, -1, None, None), None, None


# This skips `Function.apply`, which only adds support for torch.func. `ready_address` has ruled that out.
_apply_plain = super(torch.autograd.Function, _PlainSoftmax).apply

_softmax_op = torch.library.custom_op(
    "opstudy::safe_softmax", _numba_softmax.forward, mutates_args=(), device_types="cpu"
)
_softmax_op.register_autograd(_backward, setup_context=_save_output)


@_softmax_op.register_fake
def _fake_softmax(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    return x.new_empty(x.shape)
