"""Written by `make export` from notebooks/softmax.ipynb. Edit the notebook, and not this file."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

import opstudy
from opstudy import Variant


def naive(x: Tensor, dim: int) -> Tensor:
    exp = x.exp()
    return exp / exp.sum(dim, keepdim=True)


def max_subtracted(x: Tensor, dim: int) -> Tensor:
    exp = (x - x.amax(dim, keepdim=True)).exp()
    return exp / exp.sum(dim, keepdim=True)


def plain_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.softmax(x, dim)


def nan_to_num(x: Tensor, dim: int) -> Tensor:
    return torch.softmax(x, dim).nan_to_num()


def decomposition(x: Tensor, dim: int) -> Tensor:
    return torch._decomp.decompositions.safe_softmax(x, dim)


def aten_safe_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.ops.aten._safe_softmax.default(x, dim)


def opstudy_softmax(x: Tensor, dim: int) -> Tensor:
    return opstudy.kernels.safe_softmax(x, dim)


def kernel(function: Callable) -> Variant:
    return Variant(function, needs=["numba"], devices=["cpu"], advice="Use opstudy's kernel")


def softmax_variants() -> dict[str, Variant]:
    """Add your own here. The first is the baseline."""
    return {
        "decomposition": Variant(decomposition),
        "aten._safe_softmax": Variant(aten_safe_softmax),
        "torch.softmax": Variant(plain_softmax),
        "naive exp/sum": Variant(naive),
        "max subtracted": Variant(max_subtracted),
        "nan_to_num": Variant(nan_to_num),
        "opstudy": kernel(opstudy_softmax),
    }


def stock_steps(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return torch.ops.aten._safe_softmax.default((scores * scale).masked_fill_(~mask, -inf), -1)


def added_mask(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    bias = torch.where(mask, 0.0, -inf).to(scores.dtype)
    return torch.ops.aten._safe_softmax.default(torch.add(bias, scores, alpha=scale), -1)


def opstudy_attention(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return opstudy.kernels.safe_softmax(scores, -1, mask=mask, scale=scale)


def attention_variants() -> dict[str, Variant]:
    return {
        "aten._safe_softmax": Variant(stock_steps),
        "aten._safe_softmax, mask added": Variant(added_mask),
        "opstudy": kernel(opstudy_attention),
    }
