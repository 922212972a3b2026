"""Build the inputs on the CPU. Repro scripts carry these functions, so they use torch alone."""

import torch
from torch import Tensor


def noise(*shape: int, dtype: torch.dtype, spread: float = 2.0) -> Tensor:
    """Return uniform noise within ±spread. It is made from integers, which a seed gives alike on every machine."""
    if not dtype.is_floating_point:
        return torch.randint(-1000, 1001, shape).to(dtype)
    return (torch.randint(-(2**50), 2**50, shape).double() * (spread / 2**50)).to(dtype)


def drifting(rows: int, length: int, *, dtype: torch.dtype, slope: int) -> Tensor:
    """Return noise on a slope, so that a running extreme keeps changing, with ties, to the end of each row."""
    steps = slope * (torch.arange(length) - length // 2) + torch.randint(-4, 5, (rows, length))
    return (steps.double() / 3).to(dtype) if dtype.is_floating_point else steps.to(dtype)


def tied(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randint(-3, 4, shape).to(dtype)


def distinct(rows: int, length: int, *, dtype: torch.dtype) -> Tensor:
    """Return rows that repeat no value, even in half precision, so that only one order of indices is right."""
    ranks = torch.stack([torch.randperm(length) for _ in range(rows)])
    if not dtype.is_floating_point:
        return (ranks - length // 2).to(dtype)
    # Each rank is spread over a sign, the 7 bits of a bfloat16's fraction, and an exponent.
    sign = 1 - 2 * (ranks % 2)
    fraction = ranks // 2 % 128
    exponent = ranks // 256 - 8
    return (sign * (128 + fraction) / 128 * 2.0**exponent).to(dtype)


def padded(x: Tensor) -> Tensor:
    """Mask the first row throughout, and the last quarter of the others."""
    length = x.shape[1]
    x[0] = -torch.inf
    x[:, length - length // 4 :] = -torch.inf
    return x


def transposed(x: Tensor) -> Tensor:
    """Return the same values, stored column by column."""
    return x.mT.contiguous().mT


def spaced(x: Tensor) -> Tensor:
    """Return the same values, with a zero between each two in memory."""
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]


def broadcast(x: Tensor) -> Tensor:
    """Return the last row in place of every row, with a stride of 0."""
    return x[..., -1:, :].expand_as(x)


def far_apart(x: Tensor) -> Tensor:
    """Return the same two rows, the second at an offset that 32 bits cannot hold."""
    return torch.empty_strided(x.shape, (2**31 + x.shape[1], 1), dtype=x.dtype).copy_(x)
