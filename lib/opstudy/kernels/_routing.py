"""Decide whether a call may go straight to a kernel, needs its custom op, or is left to stock PyTorch."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from ._target import CAN_COMPILE

FLOATS = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(x: Tensor) -> bool:
    """Return whether `x` is an ordinary strided tensor: not sparse, not nested, and no subclass but Parameter."""
    return type(x) in _PLAIN_TYPES and x.layout is torch.strided and not x.is_nested


def suits_numba(x: Tensor) -> bool:
    """Return whether the compiled loops can read `x`, once it is `dense`."""
    return CAN_COMPILE and is_plain(x) and x.is_cpu


def is_axis(dim: int, x: Tensor) -> bool:
    return type(dim) is int and -x.ndim <= dim < x.ndim


def needs_gradient(x: Tensor, mask: Tensor | None = None) -> bool:
    return (x.requires_grad or (mask is not None and mask.requires_grad)) and torch.is_grad_enabled()


def needs_stock_ops() -> bool:
    """Return whether vmap, forward-mode AD, a tracer, an exporter or a dispatch mode is on. They need stock ops."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    if is_compiling():
        # Not is_exporting(): older releases of PyTorch lack it, and some answer True under torch.compile too.
        return getattr(torch.compiler, "_is_exporting_flag", False)
    return _len_torch_dispatch_stack() > 0 or _is_tracing()


def ready_address(x: Tensor) -> int:
    """Return the address of x's values if a loop may read them as they are, and otherwise 0.

    It makes the tests of `suits_numba`, `needs_stock_ops` and `dense` in one function, because each call adds
    noticeably to the time of a small input.
    """
    if type(x) is not Tensor or is_dynamo_compiling() or forward_ad._current_level >= 0 or not CAN_COMPILE:
        return 0
    if _are_functorch_transforms_active() or _len_torch_dispatch_stack() or _is_tracing():
        return 0
    try:
        if x.is_cpu and not x.is_nested and x.is_contiguous() and not x.is_neg():
            return x.data_ptr()
        return 0
    except RuntimeError:  # it has no storage, like a sparse tensor or a batch of gradients
        return 0


def needs_stock_gradient(grad: Tensor) -> bool:
    """Return whether a backward pass must use stock ops.

    Only they can be differentiated again, traced, or given a batch of gradients, which has no storage.
    """
    if torch.is_grad_enabled() or is_compiling() or needs_stock_ops():
        return True
    return not (is_plain(grad) and torch._C._has_storage(grad))


def dense(x: Tensor) -> Tensor:
    """Return `x` with its values in row-major order in real memory. It is copied only if they are not."""
    if x.is_contiguous() and not x.is_neg() and x.data_ptr():
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
