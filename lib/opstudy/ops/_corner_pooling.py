"""Corner pooling: the running maximum down or up a feature map, without indices."""

from math import inf, nan

import numpy as np
import torch
from torch import Tensor, tensor

from opstudy.errors import require_choice
from opstudy.ops._common import awkward, footprint, parse_shape
from opstudy.ops._from_cummax import pooling_variants
from opstudy.spec import Op, grid

_DIRECTIONS = ["forward", "reversed"]


def reference(x: Tensor, dim: int, reverse: bool) -> Tensor:
    flipped_axes = (dim,) if reverse else ()
    maxima = np.maximum.accumulate(np.flip(x.numpy(), flipped_axes), dim)
    return torch.from_numpy(np.flip(maxima, flipped_axes).copy())


def setup(shape: str, dim: int = -2, direction: str = "forward") -> tuple[Tensor, int, bool]:
    require_choice("direction", direction, _DIRECTIONS)
    return torch.randn(parse_shape(shape)), dim, direction == "reversed"


OP = Op(
    name="corner pooling",
    variants=pooling_variants(),
    reference=reference,
    check="exact",
    setup=setup,
    cases=grid(shape="1x128x256x256", direction=["forward", "reversed"]),
    footprint=footprint(56, default_dim=-2, direction=_DIRECTIONS),
    edge_cases={
        "negative values": (tensor([[-3.0], [-1], [-2]]), -2, True),
        "NaN": (tensor([[1], [nan], [3], [2]]), -2, True),
        "leading -inf": (tensor([[-inf], [-3], [-5]]), -2, False),
        "many awkward columns": (awkward(17, 4099), -2, True),
    },
)
