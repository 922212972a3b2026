"""Decide whether a call may go straight to a kernel, needs its custom op, or is left to stock PyTorch."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

FLOATS = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # older releases lack it


def is_ordinary(x: Tensor) -> bool:
    """A dense tensor on the CPU, and no subclass."""
    return type(x) in _ORDINARY_TYPES and x.is_cpu and x.layout is torch.strided and not x.is_nested


def is_axis(dim: int, x: Tensor) -> bool:
    return type(dim) is int and -x.ndim <= dim < x.ndim


def needs_stock_ops() -> bool:
    """Under vmap, forward-mode AD, a tracer, an exporter or a dispatch mode, which know stock ops only."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return _is_exporting() if is_compiling() else bool(_len_torch_dispatch_stack() or _get_tracing_state())


def dense(x: Tensor) -> Tensor:
    """`x` with its values laid out in row-major order in real memory."""
    if x.is_contiguous() and not x.is_neg() and x.data_ptr():
        return x
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
