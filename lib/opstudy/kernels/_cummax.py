"""Cumulative maximum: the public functions, their custom ops, and their gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _gpu, _numba_cummax, _stock
from ._numba_cummax import DTYPES, small_scan
from ._outputs import new_output
from ._routing import dense, is_axis, needs_gradient, needs_stock_gradient, needs_stock_ops, ready_address, suits_numba

_DEVICES = ("cpu", "cuda")

_SMALL = 2048  # below this many elements, starting a kernel on the CPU costs more than it saves
_MEDIUM = 32768  # the same limit where the input must be copied, or a gradient recorded


def cummax(x: Tensor, dim: int, *, reverse: bool = False, skip_nan: bool = False) -> torch.return_types.cummax:
    """Return the running maximum along `dim`, and the index in `x` that each value came from, like `torch.cummax`.

    A tie takes the later element. A NaN holds to the end of the line, unless `skip_nan` passes over it;
    NaNs before the first number then stay NaN. `reverse` scans from the end towards the start.

    >>> values, indices = cummax(torch.tensor([1.0, 3.0, 3.0, 2.0]), 0)
    >>> values, indices
    (tensor([1., 3., 3., 3.]), tensor([0, 1, 2, 2]))
    """
    # The shortcut for a plain call on a small or medium input.
    if type(x) is Tensor and not (reverse or skip_nan or is_dynamo_compiling() or (_gpu.IS_ENABLED and x.is_cuda)):
        elements = x.numel()
        if elements < _SMALL:
            return x.cummax(dim)
        if elements < _MEDIUM and type(dim) is int and not x.requires_grad and (address := ready_address(x)):
            scan = small_scan(x.shape, x.dtype, dim)
            return x.cummax(dim) if scan is None else scan(address)

    has_options = reverse or skip_nan
    if not _suits_kernel(x, dim, has_options):
        if has_options:
            return _stock.cummax(x, dim, reverse, skip_nan)
        return torch.cummax(x, dim)
    if is_compiling():
        result = _cummax_op(x, dim, reverse, skip_nan)
    elif needs_gradient(x):
        result = _Cummax.apply(x, dim, reverse, skip_nan)
    else:
        result = _values_and_indices(x, dim, reverse, skip_nan)
    return torch.return_types.cummax(result)


def cummax_values(x: Tensor, dim: int, *, reverse: bool = False, skip_nan: bool = False) -> Tensor:
    """Return `cummax(...).values`, without the time and memory that the indices take, unless a gradient needs them.

    >>> prices = torch.tensor([100.0, torch.nan, 80.0, 120.0])
    >>> cummax_values(prices, 0, skip_nan=True)
    tensor([100., 100., 100., 120.])
    """
    if not _suits_kernel(x, dim, reverse or skip_nan):
        return cummax(x, dim, reverse=reverse, skip_nan=skip_nan)[0]
    if needs_gradient(x):
        scan_with_indices = _cummax_op if is_compiling() else _Cummax.apply
        return scan_with_indices(x, dim, reverse, skip_nan)[0]
    if is_compiling():
        return _values_op(x, dim, reverse, skip_nan)
    return _values(x, dim, reverse, skip_nan)


def _suits_kernel(x: Tensor, dim: int, has_options: bool) -> bool:
    """Return whether a kernel can take this call, and would be worth starting."""
    if not isinstance(x, Tensor):
        return False
    if _gpu.IS_ENABLED and x.is_cuda:
        return x.dtype in DTYPES and _gpu.suits_cummax(x, dim)
    if not has_options and not is_compiling() and x.numel() < _MEDIUM:
        return False
    return suits_numba(x) and x.dtype in DTYPES and is_axis(dim, x) and not needs_stock_ops()


def _values_and_indices(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    x = dense(x)
    values, indices = new_output(x), new_output(x, torch.int64)
    _scan(x, values, indices, dim, bool(reverse), bool(skip_nan))
    return values, indices


def _values(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> Tensor:
    x = dense(x)
    values = new_output(x)
    _scan(x, values, None, dim, bool(reverse), bool(skip_nan))
    return values


def _scan(x: Tensor, values: Tensor, indices: Tensor | None, dim: int, reverse: bool, skip_nan: bool) -> None:
    if x.numel() == 0:
        return
    if x.is_cuda:
        _gpu.scan(x, values, indices, dim, reverse, skip_nan)
    else:
        _numba_cummax.scan(x, values, indices, dim, reverse, skip_nan)


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, ctx.dim, ctx.reverse, _ = inputs
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills an int64 tensor with zeros for the indices


def _backward(ctx: Any, grad: Tensor | None, _index_grad: None) -> tuple[Tensor | None, None, None, None]:
    (indices,) = ctx.saved_tensors
    if grad is None:
        return None, None, None, None
    if needs_stock_gradient(grad) or not suits_numba(grad):
        return _stock.cummax_backward(indices, grad, ctx.dim), None, None, None
    return _numba_cummax.backward(indices, grad, ctx.dim, bool(ctx.reverse)), None, None, None


class _Cummax(torch.autograd.Function):
    """The gradient for eager code, where this costs far less to call than the custom op."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
        output = _values_and_indices(x, dim, reverse, skip_nan)
        _save_indices(ctx, (x, dim, reverse, skip_nan), output)
        return output

    backward = staticmethod(_backward)


_cummax_op = torch.library.custom_op("opstudy::cummax", _values_and_indices, mutates_args=(), device_types=_DEVICES)
_values_op = torch.library.custom_op("opstudy::cummax_values", _values, mutates_args=(), device_types=_DEVICES)
_cummax_op.register_autograd(_backward, setup_context=_save_indices)


@_cummax_op.register_fake
def _fake_cummax(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


@_values_op.register_fake
def _fake_values(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> Tensor:
    return x.new_empty(x.shape)
