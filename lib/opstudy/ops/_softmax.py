"""Safe softmax: it neither overflows, nor gives NaN for a row that is masked throughout."""

from math import inf, nan

import torch
from torch import Tensor, tensor

from opstudy.errors import require_choice
from opstudy.ops._common import footprint, parse_dtype, parse_shape
from opstudy.ops._from_softmax import softmax_variants
from opstudy.spec import EdgeCase, Op, grid

_MASKS = ["no mask", "padded"]


def reference(x: Tensor, dim: int) -> Tensor:
    """Return the safe softmax. It uses only exp and sum, so that it shares no fault with torch.softmax."""
    if not x.numel():
        return x.clone()
    is_fully_masked = (x == -inf).all(dim, keepdim=True)
    logits = x.double().masked_fill(is_fully_masked, 0)  # a variant may be as far off as the reference is in x's dtype
    exp = (logits - logits.detach().amax(dim, keepdim=True)).exp()
    return (exp / exp.sum(dim, keepdim=True)).masked_fill(is_fully_masked, 0).to(x.dtype)


def setup(shape: str, dtype: str = "float32", dim: int = -1, mask: str = "no mask") -> tuple[Tensor, int]:
    """Return logits and their dim. The shape 2×3 gives the input of the published test.

    "padded" masks the last quarter of the keys and of the queries, so some rows are masked throughout.
    """
    require_choice("mask", mask, _MASKS)
    sizes = parse_shape(shape)
    x = tensor([[1, 2, -inf], [3, 4, 5]]) if sizes == (2, 3) else torch.randn(sizes)
    if mask == "padded":
        rows = x.movedim(dim, -1)  # a view, so writing to it changes x
        keys = rows.shape[-1]
        rows[..., keys - keys // 4 :] = -inf
        if rows.ndim > 1:
            queries = rows.shape[-2]
            rows[..., queries - queries // 4 :, :] = -inf
    return x.to(parse_dtype(dtype)), dim


OP = Op(
    name="safe softmax",
    variants=softmax_variants(),
    reference=reference,
    check="relative",
    setup=setup,
    cases=grid(shape=["2x3", "1536x128", "6144x512", "64x50257"]),
    footprint=footprint(56, mask=_MASKS),
    edge_cases={
        "large values": (tensor([1000.0, 1001.0]), -1),
        "NaN in a masked row": (tensor([-inf, nan, -inf]), -1),
        "fully masked row": (tensor([[-inf, -inf], [0, 1]]), -1),
        "positive infinity": (tensor([inf, 1, 2]), -1),
        "long float16 sum": (torch.zeros(1, 4096, dtype=torch.float16), -1),
        "long bfloat16 sum": (torch.zeros(1, 512, dtype=torch.bfloat16), -1),
        "large bfloat16 along dim 0": (torch.full((64, 64), 200, dtype=torch.bfloat16), 0),
        "odd width": (torch.zeros(2, 513, dtype=torch.float64), -1),
        "transposed": (torch.arange(12.0).reshape(3, 4).T, -1),
        "exact zeros": (tensor([0, 0, -1e30, -inf]), -1),
        "empty axis": (torch.zeros(3, 0), -1),
        "0-d": (tensor(2.0), -1),
    },
    gradient_cases={
        "gradient of a masked row": EdgeCase(
            (tensor([[-inf, -inf], [0, 0]]), -1), backward=True, upstream=tensor([[1.0, 0], [1, 0]])
        ),
        "gradient of many padded rows": EdgeCase(lambda: setup("256x257", mask="padded"), backward=True),
    },
)
