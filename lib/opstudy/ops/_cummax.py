"""The running maximum and its indices. Ties take the last index, and a NaN stays."""

from collections.abc import Callable
from math import inf, nan

import numpy as np
import torch
from torch import Tensor, tensor

import opstudy
from opstudy.errors import require_choice
from opstudy.ops._common import FLOATS, awkward, footprint, kernel, parse_shape, pasted_whole
from opstudy.spec import EdgeCase, Op, Variant, grid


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
    seen, tiled = positions <= positions[:, None], rows.unsqueeze(-2)
    # What lies ahead is replaced by the row's first value, which cannot change a maximum, in any dtype.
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


def our_kernel(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return opstudy.kernels.cummax(x, dim)


def reference(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """In NumPy, so that it shares no fault with torch.cummax."""
    if x.numel() <= 1:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows = x.detach().movedim(dim, -1).numpy()
    is_record = (rows == np.maximum.accumulate(rows, -1)) | (rows != rows)
    latest = np.maximum.accumulate(np.where(is_record, np.arange(rows.shape[-1]), 0), -1)
    indices = torch.from_numpy(latest).movedim(-1, dim)
    return x.gather(dim, indices), indices


def setup(shape: str, dim: int = -1, dtype: str = "float32", values: str = "prices") -> tuple[Tensor, int]:
    """`prices` is a positive random walk, `signed` is noise, and `falling` counts down to 0, as on the forum."""
    require_choice("values", values, ["prices", "signed", "falling"])
    sizes = parse_shape(shape)
    if values == "falling":
        x = (sizes[dim] - torch.ones(sizes).cumsum(dim)).contiguous()
    elif values == "signed":
        x = 100 * torch.randn(sizes)
    else:
        x = 100 * (torch.randn(sizes).cumsum(dim) / sizes[dim] ** 0.5).exp()
    return x.to(getattr(torch, dtype)), dim


def _squared(bytes_per_pair: int) -> Callable[[Tensor, int], float]:
    """The tiled rows, and the n × n mask itself."""
    return lambda x, dim: (x.numel() + x.shape[dim]) * x.shape[dim] * bytes_per_pair if x.ndim else 0


OP = Op(
    name="cummax",
    variants={
        "torch.cummax": Variant(torch_cummax, paste="torch.cummax(x, dim)"),
        "CPU round trip": Variant(cpu_round_trip, paste="[t.to(x.device) for t in torch.cummax(x.cpu(), dim)]"),
        "mask as posted": Variant(mask_as_posted, memory=_squared(8)),
        "mask corrected": pasted_whole(mask_corrected, memory=_squared(12)),
        "log-step scan": pasted_whole(log_step_scan),
        "opstudy": kernel(our_kernel, "cummax", "values, indices = cummax(x, dim)"),
    },
    reference=reference,
    check="exact",
    setup=setup,
    cases=grid(shape=["64x64", "1024x1024"], dim=[0, 1]),
    footprint=footprint(96, (*FLOATS, "int64", "int32")),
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
