"""Sample tokens from truncated logits: the public functions."""

import math
from array import array
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _stock
from ._outputs import output_maker
from ._routing import FLOATS, dense, needs_gradient, needs_stock_ops, suits_numba
from ._sampling_loops import sampling_task

_SLACK = 8  # a probability that misses a limit by this many roundings counts as lying on it
_NO_TOKEN = -1  # what the loop draws from a row that has no valid distribution

# The arguments as the loop and `_stock.truncated_softmax` take them: scale, top_k, droppable_share and least_gap.
_Limits = tuple[float, int, float, float]


def truncated_softmax(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Tensor:
    """Return the probabilities along the last dim after Hugging Face's warpers, in their order. Dropped tokens get 0.

    `top_k` and `min_p` keep every token that ties with one that they keep. `top_p` keeps as many of the tied tokens
    as it needs, the last ones first. As in `safe_softmax`, a row of -inf gives zeros, and one with NaN or +inf NaN.
    A `top_k` of 0 is no limit, as None is.

    >>> truncated_softmax(torch.tensor([0.1, 0.6, 0.1, 0.2]).log(), top_p=0.7)
    tensor([0.0000, 0.7500, 0.0000, 0.2500])
    """
    limits = _as_limits(logits, temperature, top_k, top_p, min_p)
    if not _suits_kernel(logits) or needs_gradient(logits):
        return _stock.truncated_softmax(logits, *limits).to(logits.dtype)
    out = output_maker(logits.shape, logits.dtype)()
    return _run(logits, out, limits, draws=False)


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw a token for each row from `truncated_softmax`, as int64 of the shape `logits.shape[:-1]`.

    A row with NaN or +inf, or with no finite logit, raises ValueError.

    >>> sample(torch.tensor([[0.1, 0.9], [0.8, 0.2]]).log(), top_p=0.7)
    tensor([1, 0])
    """
    limits = _as_limits(logits, temperature, top_k, top_p, min_p)
    if _suits_kernel(logits):
        # The loop reads a seed for each row from its output, and writes the token over it.
        seeds = output_maker(logits.shape[:-1], torch.int64)().random_(generator=generator)
        tokens = _run(logits, seeds, limits, draws=True)
        _require_tokens(tokens.view(-1).tolist())
        return tokens
    rows = _stock.truncated_softmax(logits.detach().reshape(-1, logits.shape[-1]), *limits)
    can_read_values = not (is_compiling() or needs_stock_ops() or logits.is_meta)
    if can_read_values:  # on a bad row, `multinomial` would leave a GPU unusable
        _require_tokens(torch.where(rows.sum(-1) > 0, 0, _NO_TOKEN).tolist())
    return torch.multinomial(rows, 1, generator=generator).view(logits.shape[:-1])


def _as_limits(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> _Limits:
    """Validate the arguments, and return them in the form that `_stock.truncated_softmax` describes."""
    if not isinstance(logits, Tensor) or logits.dtype not in FLOATS:
        raise TypeError(f"logits must be a tensor of floats, not {getattr(logits, 'dtype', type(logits).__name__)}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits need a last dim with at least one token, but have the shape {tuple(logits.shape)}")
    if not (_is_number(temperature) and 0 < temperature < math.inf):
        raise ValueError(f"temperature must be a finite number above 0, not {temperature!r}; top_k=1 is greedy")
    if top_k is not None and not (_is_number(top_k) and isinstance(top_k, int | Integral) and int(top_k) >= 0):
        raise ValueError(f"top_k must be a whole number above 0, or 0 or None for no limit, not {top_k!r}")
    for name, value in ("top_p", top_p), ("min_p", min_p):
        if value is not None and not (_is_number(value) and 0 <= value <= 1):
            raise ValueError(f"{name} must be a number from 0 to 1, or None for no limit, not {value!r}")

    rounding_error = 2.0**-52 if logits.dtype == torch.float64 else 2.0**-23
    slack = _SLACK * rounding_error
    temperature = min(max(float(temperature), 1e-37), 1e37)  # so that its inverse is a normal float32
    top_k = int(top_k) if top_k is not None and top_k < logits.shape[-1] else 0
    droppable_share = 0.0 if top_p is None else (1 - float(top_p)) * (1 + slack)
    least_gap = (math.log(min_p) - slack) * temperature if min_p else -math.inf
    return 1 / temperature, top_k, droppable_share, least_gap


def _is_number(value: Any) -> bool:
    """Return whether `value` is a real number and no bool. The usual types go first, as the test for Real is slow."""
    return type(value) in (float, int) or (isinstance(value, Real) and not isinstance(value, bool))


def _suits_kernel(logits: Tensor) -> bool:
    return not is_compiling() and suits_numba(logits) and not needs_stock_ops() and logits.numel() > 0


def _run(logits: Tensor, out: Tensor, limits: _Limits, draws: bool) -> Tensor:
    """Fill `out` with a token for each row if `draws`, and otherwise with the probabilities."""
    rows = logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[-1])
    if rows.stride(1) != 1 or rows.is_neg() or not rows.data_ptr():
        rows = dense(rows)
    count, length = rows.shape
    boxed_limits = array("d", limits)  # a task takes only integers, so they go by address
    arguments = rows.data_ptr(), out.data_ptr(), length, rows.stride(0), boxed_limits.buffer_info()[0], 0, 0, 0
    sampling_task(FLOATS[rows.dtype], draws).run(count, count * length, arguments)
    return out


def _require_tokens(tokens: list[int]) -> None:
    if _NO_TOKEN in tokens:
        raise ValueError(f"cannot sample from row {tokens.index(_NO_TOKEN)}: it holds NaN or +inf, or no finite logit")
