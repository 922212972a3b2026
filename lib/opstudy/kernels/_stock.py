"""The kernels' behaviour, composed of stock operations."""

import numpy as np
import torch
from torch import Tensor


def safe_softmax(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, *, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    if scale is not None:
        x = x * scale
    if mask is not None:
        x = x.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else x + mask.to(x.dtype)
    return torch.ops.aten._safe_softmax(x, dim)


def cummax(x: Tensor, dim: int, *, reverse: bool = False, skip_nan: bool = False) -> torch.return_types.cummax:
    if x.ndim == 0:
        return torch.cummax(x, dim)
    source = x.flip(dim) if reverse else x
    if skip_nan and x.is_floating_point():
        indices = source.masked_fill(source.isnan(), -torch.inf).cummax(dim).indices
        last_number = (~source.isnan()).cummax(dim).indices
        indices = torch.where(source.gather(dim, indices).isnan(), last_number, indices)
        values = source.gather(dim, indices)
    else:
        values, indices = source.cummax(dim)
    if reverse:
        values, indices = values.flip(dim), x.shape[dim] - 1 - indices.flip(dim)
    return torch.return_types.cummax((values, indices))


def cummax_values(x: Tensor, dim: int, *, reverse: bool = False, skip_nan: bool = False) -> Tensor:
    return cummax(x, dim, reverse=reverse, skip_nan=skip_nan).values


def take_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return table[indices]
