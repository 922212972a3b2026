"""The running maximum and its indices. Ties take the last index, and a NaN stays."""

from math import inf, nan

import numpy as np
import torch
from torch import Tensor, tensor

from opstudy.errors import require_choice
from opstudy.ops._common import FLOATS, awkward, footprint, parse_dtype, parse_shape
from opstudy.ops._from_cummax import cummax_variants
from opstudy.spec import EdgeCase, Op, grid

_VALUES = ["prices", "signed", "falling"]


def reference(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the running maximum and its indices. It uses NumPy, so that it shares no fault with torch.cummax."""
    if x.numel() <= 1:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows = x.detach().movedim(dim, -1).numpy()
    is_record = (rows == np.maximum.accumulate(rows, -1)) | np.isnan(rows)
    latest_record = np.maximum.accumulate(np.where(is_record, np.arange(rows.shape[-1]), 0), -1)
    indices = torch.from_numpy(latest_record).movedim(-1, dim)
    return x.gather(dim, indices), indices


def setup(shape: str, dim: int = -1, dtype: str = "float32", values: str = "prices") -> tuple[Tensor, int]:
    """Return an input and the dim to scan.

    For `values`, "prices" is a positive random walk, "signed" is noise, and "falling" counts down to 0 as on the forum.
    """
    require_choice("values", values, _VALUES)
    sizes = parse_shape(shape)
    if values == "falling":
        x = (sizes[dim] - torch.ones(sizes).cumsum(dim)).contiguous()
    elif values == "signed":
        x = 100 * torch.randn(sizes)
    else:
        x = 100 * (torch.randn(sizes).cumsum(dim) / sizes[dim] ** 0.5).exp()
    return x.to(parse_dtype(dtype)), dim


OP = Op(
    name="cummax",
    variants=cummax_variants(),
    reference=reference,
    check="exact",
    setup=setup,
    cases=grid(shape=["64x64", "1024x1024"], dim=[0, 1]),
    footprint=footprint(96, (*FLOATS, "int64", "int32"), values=_VALUES),
    edge_cases={
        "negative values": (tensor([-3.0, -1, -2]), -1),
        "ties": (tensor([1.0, 1, 1]), -1),
        "infinity": (tensor([1, 2, inf]), -1),
        "NaN": (tensor([1, 3, nan, 5, nan, 4]), -1),
        "leading -inf": (tensor([-inf, -inf, -3, -5]), -1),
        "signed zeros": (tensor([0.0, -0.0, -1]), -1),
        "integers past 2^24": (tensor([2**24 + 1, 0]), -1),
        "integers past 2^53": (tensor([2**53, 2**53 + 1, 2**53]), -1),
        "the forum's check": (tensor([[1.0, 3, 2], [2, 1, 3]]), 1),
        "transposed": (tensor([[1.0, 5, 2], [4, 3, 6]]).T, -1),
        "empty axis": (torch.zeros(3, 0), -1),
        "0-d": (tensor(2.0), -1),
        "many awkward rows": (awkward(4099, 17), 1),
        "many awkward columns": (awkward(17, 4099), 0),
    },
    gradient_cases={
        "gradient accumulates": EdgeCase((tensor([2.0, 1, 2, 3, 0]), -1), backward=True, upstream=torch.ones(5)),
    },
)
