"""Let a Triton kernel read a broadcast mask where it lies, without expanding it."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._routing import dense

_AXES = 3  # beside `dim`; attention has the batch, the head and the query


def with_layout(mask: Tensor, shape: torch.Size, dim: int) -> tuple[Tensor, tuple[int, ...]]:
    """Return the mask, copied only if it has to be, and the strides and sizes that `load_mask` takes."""
    if mask.is_neg() or not mask.data_ptr():
        mask = dense(mask)
    layout = _layout(shape, mask.expand(shape).stride(), dim % len(shape))
    if layout is None:
        return with_layout(mask.expand(shape).contiguous(), shape, dim)
    return mask, layout


@functools.lru_cache(maxsize=1024)
def _layout(shape: torch.Size, all_strides: tuple[int, ...], dim: int) -> tuple[int, ...] | None:
    """Return the layout for `load_mask`, or None if over _AXES axes remain after merging those that step evenly."""
    sizes: list[int] = []
    strides: list[int] = []
    for axis in reversed(range(len(shape))):
        if axis == dim or shape[axis] == 1:
            continue
        if sizes and all_strides[axis] == sizes[-1] * strides[-1]:
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            strides.append(all_strides[axis])
    if len(sizes) > _AXES:
        return None
    missing = _AXES - len(sizes)
    sizes += [1] * missing
    strides += [0] * missing
    return all_strides[dim], *strides, *sizes[:-1]


@triton.jit
def load_mask(mask: tl.tensor, layout: tl.tuple, line: tl.tensor, step: tl.tensor, inside: tl.tensor) -> tl.tensor:
    step_stride, inner_stride, middle_stride, outer_stride, inner_size, middle_size = layout
    rest = line // inner_size
    start = line % inner_size * inner_stride + rest % middle_size * middle_stride + rest // middle_size * outer_stride
    return tl.load(mask + start + step * step_stride, inside, other=0)
