"""Drawdown: how far each day's price lies below the highest so far. A gap stays a gap, and leaves the peak alone."""

from math import inf, nan
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, tensor

import opstudy
from opstudy.ops._common import footprint, kernel, parse_shape
from opstudy.spec import Op, Variant, grid
from opstudy.system import devices


def torch_cummax(prices: Tensor) -> Tensor:
    return prices / torch.cummax(prices.nan_to_num(nan=-inf), 0).values - 1


def ignoring_gaps(prices: Tensor) -> Tensor:
    return prices / torch.cummax(prices, 0).values - 1


def numpy_fmax(prices: Tensor) -> Tensor:
    return prices / torch.from_numpy(np.fmax.accumulate(prices.numpy(), 0)) - 1


def our_values_only(prices: Tensor) -> Tensor:
    return prices / opstudy.kernels.cummax_values(prices, 0, skip_nan=True) - 1


def reference(prices: Tensor) -> Tensor:
    """Day by day, so that it shares no fault with a library's scan."""
    days = prices.numpy()
    peaks = days.copy()
    for day in range(1, len(days)):
        peaks[day] = np.fmax(peaks[day - 1], days[day])
    return torch.from_numpy(days / peaks - 1)


def setup(shape: str) -> tuple[Tensor]:
    """Random walks, as (days, assets), with 2% of the prices missing."""
    sizes = parse_shape(shape)
    prices = 100 * (0.02 * torch.randn(sizes)).cumsum(0).exp()
    return (prices.masked_fill(torch.rand(sizes) < 0.02, nan),)


def load(folder: str) -> tuple[Tensor]:
    """A user's prices, in float32 like the others."""
    return (torch.from_numpy(np.load(Path(folder) / "prices.npy")).float(),)


def reference_as_rounded(prices: Tensor) -> Tensor:
    """In float32, whose rounding of price / peak is no fault, but exceeds the tolerance if a series hardly falls."""
    return reference(prices.float())


OP = Op(
    name="drawdown",
    variants={
        "torch.cummax": Variant(torch_cummax, paste="prices / torch.cummax(prices.nan_to_num(nan=-inf), 0).values - 1"),
        "torch.cummax, gaps ignored": Variant(ignoring_gaps),
        "numpy.fmax": Variant(numpy_fmax, devices=[devices.HOST], paste="prices / np.fmax.accumulate(prices, 0) - 1"),
        "opstudy, values only": kernel(
            our_values_only, "cummax_values", "prices / cummax_values(prices, 0, skip_nan=True) - 1"
        ),
    },
    reference=reference,
    check="scaled",
    setup=setup,
    cases=grid(shape="2520x500"),
    footprint=footprint(56),
    edge_cases={"a gap": (tensor([4, nan, 2, 8]),), "leading gaps": (tensor([nan, nan, 4, 2]),)},
)
