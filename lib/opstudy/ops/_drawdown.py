"""Drawdown: how far each day's price lies below the highest so far. A gap stays a gap, and leaves the peak alone."""

from math import nan

import numpy as np
import torch
from torch import Tensor, tensor

from opstudy.ops._common import footprint, parse_shape
from opstudy.ops._from_cummax import drawdown_variants
from opstudy.spec import Op, grid


def reference(prices: Tensor) -> Tensor:
    """Return the drawdown. It goes day by day, so that it shares no fault with a library's scan."""
    days = prices.numpy()
    peaks = days.copy()
    for day in range(1, len(days)):
        peaks[day] = np.fmax(peaks[day - 1], days[day])
    return torch.from_numpy(days / peaks - 1)


def setup(shape: str) -> tuple[Tensor]:
    """Return random walks, as (days, assets), with 2% of the prices missing."""
    sizes = parse_shape(shape)
    prices = 100 * (0.02 * torch.randn(sizes)).cumsum(0).exp()
    return (prices.masked_fill(torch.rand(sizes) < 0.02, nan),)


OP = Op(
    name="drawdown",
    variants=drawdown_variants(),
    reference=reference,
    check="scaled",
    setup=setup,
    cases=grid(shape="2520x500"),
    footprint=footprint(56),
    edge_cases={"a gap": (tensor([4, nan, 2, 8]),), "leading gaps": (tensor([nan, nan, 4, 2]),)},
)
