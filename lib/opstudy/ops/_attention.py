"""Attention's softmax: scale the scores, mask the padding, and take the safe softmax."""

from math import inf

import torch
from torch import Tensor, tensor

from opstudy.ops import _softmax
from opstudy.ops._common import footprint, parse_dtype, parse_shape
from opstudy.ops._from_softmax import attention_variants
from opstudy.spec import Op, grid


def reference(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    logits = (scores.double() * scale).masked_fill(~mask, -inf)
    return _softmax.reference(logits, -1).to(scores.dtype)


def setup(shape: str, dtype: str = "float32") -> tuple[Tensor, Tensor, float]:
    """Return scores, a mask and a scale. The last quarter of the tokens is padding, and all heads share the mask."""
    if "x" not in shape:
        shape = f"1x{shape}"  # one query
    sizes = parse_shape(shape)
    queries, keys = sizes[-2:]
    is_real_query = torch.arange(queries) < queries - queries // 4
    is_real_key = torch.arange(keys) < keys - keys // 4
    scores = (8 * torch.randn(sizes)).to(parse_dtype(dtype))
    return scores, is_real_query[:, None] & is_real_key, 0.125


OP = Op(
    name="scale, mask and softmax",
    variants=attention_variants(),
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
