"""Decide which CUDA calls go to Triton. The first such call imports Triton."""

import functools
import os
import warnings

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _stock
from ._routing import FLOATS, is_axis, is_plain, needs_stock_ops

IS_ENABLED = os.environ.get("OPSTUDY_TRITON") == "1"

_OLDEST_TRITON = (3, 6)
_OLDEST_CARD = (8, 0)


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Return whether Triton works on this device, and warn once if it does not."""
    try:
        _start_triton(device)
    except Exception as error:
        warnings.warn(f"opstudy.kernels uses stock ops on {device}, as Triton cannot run there: {error}", stacklevel=2)
        return False
    return True


def _start_triton(device: torch.device) -> None:
    """Import Triton and start its driver, or raise an error that says why it cannot run."""
    if torch.version.cuda is None or torch.cuda.get_device_capability(device) < _OLDEST_CARD:
        raise RuntimeError("the kernels need an NVIDIA card of sm_80 or later")
    import triton

    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    if version < _OLDEST_TRITON:
        raise RuntimeError(f"the kernels need Triton 3.6 or later, not {triton.__version__}")
    triton.runtime.driver.active.get_current_target()  # it builds a C module, and many images have no compiler


def suits_softmax(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> bool:
    """Return whether this call of `safe_softmax` should go to Triton."""
    # torch.compile fuses the stock ops with their neighbours, which it could not do with a kernel.
    if is_compiling() or not _is_covered(x, dim) or x.dtype not in FLOATS or isinstance(scale, Tensor):
        return False
    if mask is not None and not (is_plain(mask) and mask.device == x.device):
        return False
    if mask is None and scale is None and x.itemsize == 2 and torch.is_autocast_enabled():
        return False  # autocast makes the stock op's result float32
    return runs_triton(x.device)


def suits_cummax(x: Tensor, dim: int) -> bool:
    """Return whether this call of `cummax` should go to `scan`."""
    # torch.compile cannot trace `runs_triton`, so `scan` asks when the graph runs.
    return _is_covered(x, dim) and (is_compiling() or runs_triton(x.device))


def _is_covered(x: Tensor, dim: int) -> bool:
    """Return whether Triton is switched on, and its kernels can read this input."""
    return IS_ENABLED and is_plain(x) and x.is_cuda and is_axis(dim, x) and x.numel() > 0 and not needs_stock_ops()


def scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    """Fill `values` and `indices` with the cumulative maximum. All three tensors are contiguous."""
    if IS_ENABLED and runs_triton(x.device):
        from . import _triton_cummax

        _triton_cummax.scan(x, values, indices, dim, reverse, skip_nan)
        return
    result = _stock.cummax(x, dim, reverse, skip_nan)
    values.copy_(result.values)
    if indices is not None:
        indices.copy_(result.indices)
