"""Attention's softmax: scale the scores, mask the padding, and take the safe softmax."""

from math import inf

import torch
from torch import Tensor, tensor

from opstudy.ops import _softmax
from opstudy.ops._common import footprint, parse_dtype, parse_shape
from opstudy.ops._from_softmax import attention_variants, stock_steps
from opstudy.spec import Op, grid
from opstudy.system.compiling import compiled


def reference(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _softmax.reference((scores * scale).masked_fill(~mask, -inf), -1)


def setup(shape: str, dtype: str = "float32") -> tuple[Tensor, Tensor, float]:
    """The last quarter of the tokens is padding. All heads share the mask."""
    sizes = parse_shape(shape if "x" in shape else f"1x{shape}")
    queries, keys = sizes[-2:]
    mask = (torch.arange(queries) < queries - queries // 4)[:, None] & (torch.arange(keys) < keys - keys // 4)
    return (8 * torch.randn(sizes)).to(parse_dtype(dtype)), mask, 0.125


OP = Op(
    name="scale, mask and softmax",
    variants=attention_variants(),
    compiled={"torch.compile": compiled(stock_steps, fullgraph=True)},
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
