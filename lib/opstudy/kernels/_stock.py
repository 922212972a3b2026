"""The kernels' behaviour composed of stock operations, for the inputs and contexts that they leave to PyTorch."""

import torch
from torch import Tensor


def logits(x: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Return x * scale + mask. As in the kernel, half-precision logits are formed in float32 and never rounded."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if scale is not None:
        x = x * scale
    if mask is None:
        return x
    if mask.dtype == torch.bool:
        return torch.where(mask, x, -torch.inf)
    return x + mask.to(x.dtype)


def safe_softmax(x: Tensor, dim: int, mask: Tensor | None = None, scale: float | None = None) -> Tensor:
    if (mask is None and scale is None) or not x.is_floating_point():
        return torch.ops.aten._safe_softmax.default(x, dim)
    return torch.ops.aten._safe_softmax.default(logits(x, mask, scale), dim).to(x.dtype)


def softmax_backward(output: Tensor, grad: Tensor, dim: int, keep: Tensor | None, scale: float | None) -> Tensor:
    logits_grad = torch.ops.aten._softmax_backward_data(grad, output, dim, output.dtype)
    if keep is not None:
        logits_grad = torch.where(keep, logits_grad, 0)
    return logits_grad if scale is None else logits_grad * scale


def truncated_softmax(x: Tensor, scale: float, top_k: int, droppable_share: float, least_gap: float) -> Tensor:
    """Return the softmax of x * scale, without the tokens that top-k, top-p and min-p drop.

    `scale` is 1 / temperature, and a `top_k` of 0 is no limit. Top-p may drop `droppable_share` of the probability.
    Min-p drops each token whose logit, minus the largest, is below `least_gap`.
    """
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    peak = x.detach().amax(-1, keepdim=True)
    shifted = x - peak.masked_fill(peak == -torch.inf, 0)
    scaled = shifted * scale
    if top_k:
        scaled = scaled.masked_fill(x < x.topk(top_k).values[..., -1:], -torch.inf)
    if droppable_share:
        ascending = x.argsort(dim=-1, stable=True)
        running_sums = scaled.detach().gather(-1, ascending).exp().cumsum(-1)
        is_dropped = running_sums <= droppable_share * running_sums[..., -1:]
        is_dropped[..., -1] = False  # the likeliest token always stays
        scaled = scaled.masked_fill(is_dropped.scatter(-1, ascending, is_dropped), -torch.inf)
    return safe_softmax(scaled.masked_fill(shifted < least_gap, -torch.inf), -1)


def cummax(x: Tensor, dim: int, reverse: bool, skip_nan: bool) -> torch.return_types.cummax:
    if x.ndim == 0 or x.numel() == 0:
        return torch.cummax(x, dim)
    source = x.flip(dim) if reverse else x
    if skip_nan and x.is_floating_point():
        is_nan = source.isnan()
        indices = source.detach().masked_fill(is_nan, -torch.inf).cummax(dim).indices
        # A NaN won only by a tie with -inf. The last number before it is the true winner, if there is one.
        last_number = (~is_nan).cummax(dim).indices
        indices = torch.where(is_nan.gather(dim, indices), last_number, indices)
        values = source.gather(dim, indices)
    else:
        values, indices = source.cummax(dim)
    if reverse:
        values = values.flip(dim)
        indices = x.shape[dim] - 1 - indices.flip(dim)
    return torch.return_types.cummax((values, indices))


def cummax_backward(indices: Tensor, grad: Tensor, dim: int) -> Tensor:
    return grad.new_zeros(grad.shape).scatter_add_(dim, indices, grad)
