"""Written by `make export` from notebooks/cummax.ipynb. Edit the notebook, and not this file."""

from collections.abc import Callable
from math import inf

import numpy as np
import torch
from torch import Tensor

import opstudy
from opstudy import Variant


def torch_cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return torch.cummax(x, dim)


def cpu_round_trip(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values, indices = torch.cummax(x.cpu(), dim)
    return values.to(x.device), indices.to(x.device)


def mask_as_posted(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    rows = x.movedim(dim, -1)
    n = rows.shape[-1]
    tiled = rows.unsqueeze(-2).expand(*rows.shape, n)
    values, indices = torch.max(tiled * torch.ones(n, n, device=x.device).tril(), -1)
    return values.movedim(-1, dim), indices.movedim(-1, dim)


def mask_corrected(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if x.numel() <= 1:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows = x.movedim(dim, -1)
    positions = torch.arange(rows.shape[-1], device=x.device)
    seen = positions <= positions[:, None]
    tiled = rows.unsqueeze(-2)
    peaks = torch.where(seen, tiled, tiled[..., :1]).amax(-1, keepdim=True)
    indices = torch.where(seen & ((tiled == peaks) | tiled.isnan()), positions, 0).amax(-1)
    return rows.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)


def log_step_scan(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if x.numel() <= 1:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    n, step = x.shape[dim], 1
    positions = torch.arange(n, device=x.device).reshape(n, *[1] * (x.ndim - 1 - dim % x.ndim))
    scan = x.clone(), positions.expand_as(x).clone()
    while step < n:
        earlier, later = scan[0].narrow(dim, 0, n - step), scan[0].narrow(dim, step, n - step)
        wins = (later >= earlier) | later.isnan()
        tails = [torch.where(wins, t.narrow(dim, step, n - step), t.narrow(dim, 0, n - step)) for t in scan]
        values, indices = (torch.cat([t.narrow(dim, 0, step), tail], dim) for t, tail in zip(scan, tails, strict=True))
        scan, step = (values, indices), 2 * step
    return scan


def opstudy_cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return opstudy.kernels.cummax(x, dim)


def kernel(function: Callable) -> Variant:
    return Variant(function, needs=["numba"], devices=["cpu"], advice="Use opstudy's kernel")


def pair_count(x: Tensor, dim: int) -> int:
    """The values in the tiled rows, and in the mask itself."""
    return (x.numel() + x.shape[dim]) * x.shape[dim] if x.ndim else 0


def cummax_variants() -> dict[str, Variant]:
    """Add your own here. The first is the baseline."""
    return {
        "torch.cummax": Variant(torch_cummax),
        "CPU round trip": Variant(cpu_round_trip),
        "mask as posted": Variant(mask_as_posted, memory=lambda x, dim: 8 * pair_count(x, dim)),
        "mask corrected": Variant(mask_corrected, memory=lambda x, dim: 12 * pair_count(x, dim)),
        "log-step scan": Variant(log_step_scan),
        "opstudy": kernel(opstudy_cummax),
    }


def pool_by_cummax(x: Tensor, dim: int, reverse: bool) -> Tensor:
    if reverse:
        return torch.cummax(x.flip(dim), dim).values.flip(dim)
    return torch.cummax(x, dim).values


def pool_by_log_steps(x: Tensor, dim: int, reverse: bool) -> Tensor:
    peaks, n, step = x.clone(), x.shape[dim], 1
    while step < n:
        earlier, later = peaks.narrow(dim, 0, n - step), peaks.narrow(dim, step, n - step)
        (earlier if reverse else later).copy_(torch.maximum(earlier, later))
        step *= 2
    return peaks


def pool_by_opstudy(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return opstudy.kernels.cummax(x, dim, reverse=reverse).values


def pool_without_indices(x: Tensor, dim: int, reverse: bool) -> Tensor:
    return opstudy.kernels.cummax_values(x, dim, reverse=reverse)


def pooling_variants() -> dict[str, Variant]:
    return {
        "torch.cummax": Variant(pool_by_cummax),
        "log-step scan": Variant(pool_by_log_steps),
        "opstudy": kernel(pool_by_opstudy),
        "opstudy, values only": kernel(pool_without_indices),
    }


def drawdown_by_cummax(prices: Tensor) -> Tensor:
    return prices / torch.cummax(prices.nan_to_num(nan=-inf), 0).values - 1


def drawdown_ignoring_gaps(prices: Tensor) -> Tensor:
    return prices / torch.cummax(prices, 0).values - 1


def drawdown_by_numpy(prices: Tensor) -> Tensor:
    return prices / torch.from_numpy(np.fmax.accumulate(prices.numpy(), 0)) - 1


def drawdown_by_opstudy(prices: Tensor) -> Tensor:
    return prices / opstudy.kernels.cummax_values(prices, 0, skip_nan=True) - 1


def drawdown_variants() -> dict[str, Variant]:
    return {
        "torch.cummax": Variant(drawdown_by_cummax),
        "torch.cummax, gaps ignored": Variant(drawdown_ignoring_gaps),
        "numpy.fmax": Variant(drawdown_by_numpy, devices=["cpu"]),
        "opstudy, values only": kernel(drawdown_by_opstudy),
    }
