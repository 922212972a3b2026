"""Launch safe softmax's Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from ._routing import dense
from ._triton_mask import with_layout
from ._triton_softmax_backward import backward_looped, backward_whole, summarize_gradient
from ._triton_softmax_forward import softmax_looped, softmax_whole, summarize_logits
from ._triton_tiles import HUGE, Tile, Tiling, Tuning, launch, plan, power_of_two

# Tuned on an H200. Holding longer rows whole is about twice as slow, unless their length is a multiple of 16.
ROWS = Tuning(16384, Tile(2048, 16), Tile(4096, 8), enough_programs=512, programs_when_cut=1024)
COLUMNS = Tuning(512, Tile(2048, 16, 32), Tile(2048, 16, 32), enough_programs=512, programs_when_cut=1024)


def forward(x: Tensor, dim: int, mask: Tensor | None, scale: float | None) -> Tensor:
    """Return the safe softmax of x * scale + mask."""
    x = dense(x)
    tiling, mask_and_scale = _prepare(x, dim, mask, scale, ROWS, COLUMNS)
    out = torch.empty_like(x)
    if tiling.is_whole:
        launch(softmax_whole, tiling, 1, x, *mask_and_scale, out)
        return out
    summaries = None
    if tiling.parts > 1:
        summaries = x.new_empty((2, tiling.parts, tiling.lines), dtype=torch.float64)
        arguments = x, *mask_and_scale, summaries, tiling.blocks
        launch(summarize_logits, tiling, tiling.parts, *arguments)
    arguments = x, *mask_and_scale, summaries, out, tiling.blocks, power_of_two(tiling.parts)
    launch(softmax_looped, tiling, tiling.parts, *arguments)
    return out


def backward(output: Tensor, grad: Tensor, dim: int, keep: Tensor | None, scale: float | None) -> Tensor:
    """Return the gradient of `x`. `keep` is the mask if that was boolean; an added mask does not change it."""
    output, grad = dense(output), dense(grad)
    tiling, mask_and_scale = _prepare(output, dim, keep, scale, ROWS, COLUMNS)
    out = torch.empty_like(output)
    if tiling.is_whole:
        launch(backward_whole, tiling, 1, output, grad, *mask_and_scale, out)
        return out
    summaries = None
    if tiling.parts > 1:
        summaries = output.new_empty((tiling.parts, tiling.lines), dtype=torch.float64)
        launch(summarize_gradient, tiling, tiling.parts, output, grad, summaries, tiling.blocks)
    arguments = output, grad, *mask_and_scale, summaries, out, tiling.blocks, power_of_two(tiling.parts)
    launch(backward_looped, tiling, tiling.parts, *arguments)
    return out


def _prepare(
    x: Tensor, dim: int, mask: Tensor | None, scale: float | None, for_rows: Tuning, for_columns: Tuning
) -> tuple[Tiling, tuple[Any, ...]]:
    """Return the tiling, and the kernels' arguments `mask`, `layout` and `scale`."""
    is_huge = x.numel() >= HUGE
    layout = None
    if mask is not None:
        mask, layout = with_layout(mask, x.shape, dim)
        if mask.untyped_storage().nbytes() >= HUGE:  # a small view can reach far into its storage
            is_huge = True
    tiling = plan(x.shape, dim, for_rows, for_columns, is_huge)
    scale = 1.0 if scale is None else float(scale)
    return tiling, (mask, layout, scale)
