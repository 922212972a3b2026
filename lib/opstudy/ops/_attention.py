"""Attention's softmax: scale the scores, mask the padding, and take the safe softmax."""

from math import inf

import torch
from torch import Tensor, tensor

import opstudy
from opstudy.ops import _softmax
from opstudy.ops._common import compiled, footprint, kernel, parse_shape
from opstudy.spec import Op, Variant, grid


def stock_steps(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return torch.ops.aten._safe_softmax.default((scores * scale).masked_fill_(~mask, -inf), -1)


def added_mask(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    bias = torch.where(mask, 0.0, -inf).to(scores.dtype)
    return torch.ops.aten._safe_softmax.default(torch.add(bias, scores, alpha=scale), -1)


def our_kernel(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return opstudy.kernels.safe_softmax(scores, -1, mask=mask, scale=scale)


def reference(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _softmax.reference((scores * scale).masked_fill(~mask, -inf), -1)


def setup(shape: str, dtype: str = "float32") -> tuple[Tensor, Tensor, float]:
    """The last quarter of the tokens is padding. All heads share the mask."""
    sizes = parse_shape(shape if "x" in shape else f"1x{shape}")
    queries, keys = sizes[-2:]
    mask = (torch.arange(queries) < queries - queries // 4)[:, None] & (torch.arange(keys) < keys - keys // 4)
    return (8 * torch.randn(sizes)).to(getattr(torch, dtype)), mask, 0.125


_PASTE = "torch.ops.aten._safe_softmax((scores * scale).masked_fill(~mask, -inf), -1)"

OP = Op(
    name="scale, mask and softmax",
    variants={
        "aten._safe_softmax": Variant(stock_steps, paste=_PASTE),
        "aten._safe_softmax, mask added": Variant(
            added_mask,
            paste="bias = torch.where(mask, 0.0, -inf).to(scores.dtype)\n"
            "torch.ops.aten._safe_softmax(torch.add(bias, scores, alpha=scale), -1)",
        ),
        "opstudy": kernel(our_kernel, "safe_softmax", "safe_softmax(scores, -1, mask=mask, scale=scale)"),
    },
    compiled=compiled(stock_steps, f"softmax = torch.compile(lambda scores, mask: {_PASTE})"),
    reference=reference,
    check="relative",
    setup=setup,
    cases=grid(shape=["1x12x128x128", "1x12x512x512"]),
    footprint=footprint(64),
    edge_cases={
        "fully masked row": (tensor([[1.0, 2], [3, 4]]), tensor([[False, False], [True, True]]), 0.5),
        "masked maximum": (tensor([[1000.0, 1, 2]]), tensor([[False, True, True]]), 1.0),
        "negative scale": (tensor([[1.0, 2, 3]]), tensor([[True, True, False]]), -2.0),
    },
)
