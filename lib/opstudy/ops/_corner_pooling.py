"""Corner pooling: the running maximum down or up a feature map, without indices."""

from math import inf, nan

import numpy as np
import torch
from torch import Tensor, tensor

import opstudy
from opstudy.ops._common import awkward, footprint, kernel, parse_shape, pasted_whole
from opstudy.spec import Op, Variant, grid


def torch_cummax(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return torch.cummax(x.flip(dim), dim).values.flip(dim) if reverse else torch.cummax(x, dim).values


def log_step_maximum(x: Tensor, dim: int, reverse: bool) -> Tensor:
    peaks, n, step = x.clone(), x.shape[dim], 1
    while step < n:
        earlier, later = peaks.narrow(dim, 0, n - step), peaks.narrow(dim, step, n - step)
        (earlier if reverse else later).copy_(torch.maximum(earlier, later))
        step *= 2
    return peaks


def our_kernel(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return opstudy.kernels.cummax(x, dim, reverse=reverse).values


def our_values_only(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return opstudy.kernels.cummax_values(x, dim, reverse=reverse)


def reference(x: Tensor, dim: int, reverse: bool) -> Tensor:
    flipped = (dim,) if reverse else ()
    return torch.from_numpy(np.flip(np.maximum.accumulate(np.flip(x.numpy(), flipped), dim), flipped).copy())


def setup(shape: str, dim: int = -2, direction: str = "forward") -> tuple[Tensor, int, bool]:
    return torch.randn(parse_shape(shape)), dim, direction == "reversed"


OP = Op(
    name="corner pooling",
    variants={
        "torch.cummax": Variant(torch_cummax, paste="torch.cummax(x.flip(dim), dim).values.flip(dim)  # reversed"),
        "log-step scan": pasted_whole(log_step_maximum),
        "opstudy": kernel(our_kernel, "cummax", "cummax(x, dim, reverse=True).values"),
        "opstudy, values only": kernel(our_values_only, "cummax_values", "cummax_values(x, dim, reverse=True)"),
    },
    reference=reference,
    check="exact",
    setup=setup,
    cases=grid(shape="1x128x256x256", direction=["forward", "reversed"]),
    footprint=lambda shape, dim=-2, **_: footprint(56)(shape, dim=dim),
    edge_cases={
        "negative values": (tensor([[-3.0], [-1], [-2]]), -2, True),
        "NaN": (tensor([[1], [nan], [3], [2]]), -2, True),
        "leading -inf": (tensor([[-inf], [-3], [-5]]), -2, False),
        "many awkward columns": (awkward(17, 4099), -2, True),
    },
)
