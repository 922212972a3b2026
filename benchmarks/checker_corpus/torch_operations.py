"""Rewrites of torch operations. Dims are given by keyword, which is how the fault rules know them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from .inputs import Draw
from .operation import operation

MATRIX = {"rows": 64, "cols": 256}


def matrix(rows: int, cols: int) -> tuple:
    return (torch.randn(rows, cols),)


def two_matrices(rows: int, cols: int) -> tuple:
    return torch.randn(rows, cols), torch.randn(rows, cols)


def draw_rows(draw: Draw) -> tuple:
    return (draw.tensor(*draw.batch(), draw.size()),)


def draw_pair(draw: Draw) -> tuple:
    return draw.tensors(2, *draw.batch(), draw.size())


def call(layer: nn.Module, *inputs: Tensor) -> Tensor:
    return layer(*inputs)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        exp = (x - x.amax(dim=-1, keepdim=True)).exp()
        y = exp / exp.sum(dim=-1, keepdim=True)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).sum(dim=-1, keepdim=True))


@operation(
    baseline=lambda x: torch.softmax(x, -1),
    setup=matrix,
    case=MATRIX,
    draw=draw_rows,
    helpers=(Softmax,),
    backward=True,
)
def softmax(x: Tensor) -> Tensor:
    return Softmax.apply(x)


@operation(baseline=lambda x: torch.logsumexp(x, -1), setup=matrix, case=MATRIX, draw=draw_rows)
def logsumexp(x: Tensor) -> Tensor:
    block = 64
    peak = x.new_full(x.shape[:-1], -math.inf)
    total = torch.zeros_like(peak)
    for start in range(0, x.shape[-1], block):
        part = x[..., start : start + block]
        new_peak = torch.maximum(peak, part.amax(dim=-1))
        total = total * (peak - new_peak).exp() + (part - new_peak[..., None]).exp().sum(dim=-1)
        peak = new_peak
    return peak + total.log()


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clamp(min=0.0) + (-x.abs()).exp().log1p()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        exp = (-x.abs()).exp()
        return grad * torch.where(x >= 0.0, 1.0, exp) / (exp + 1.0)


@operation(
    baseline=lambda x: F.softplus(x), setup=matrix, case=MATRIX, draw=draw_rows, helpers=(Softplus,), backward=True
)
def softplus(x: Tensor) -> Tensor:
    return Softplus.apply(x)


@operation(baseline=lambda x: F.gelu(x, approximate="tanh"), setup=matrix, case=MATRIX, draw=draw_rows, backward=True)
def gelu(x: Tensor) -> Tensor:
    inner = x.clamp(-10.0, 10.0)  # tanh is flat beyond this, and the cube cannot overflow
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (inner + 0.044715 * inner**3)))


def draw_layer_norm(draw: Draw) -> tuple:
    cols = draw.size()
    return draw.trained(nn.LayerNorm(cols)), draw.tensor(*draw.batch(), cols)


@operation(
    baseline=call,
    setup=lambda rows, cols: (nn.LayerNorm(cols), torch.randn(rows, cols)),
    case=MATRIX,
    draw=draw_layer_norm,
    backward=True,
)
def layer_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    centred = x - x.mean(dim=-1, keepdim=True)
    variance = (centred * centred).mean(dim=-1, keepdim=True)
    return centred * torch.rsqrt(variance + layer.eps) * layer.weight + layer.bias


def draw_rms_norm(draw: Draw) -> tuple:
    cols = draw.size()
    layer = draw.trained(nn.RMSNorm(cols, eps=1e-6).bfloat16())
    return layer, draw.tensor(*draw.batch(), cols, dtype=torch.bfloat16)


@operation(
    baseline=call,
    setup=lambda rows, cols: (nn.RMSNorm(cols, eps=1e-6).bfloat16(), torch.randn(rows, cols).bfloat16()),
    case=MATRIX,
    draw=draw_rms_norm,
)
def rms_norm(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.pow(2).sum(dim=-1, keepdim=True) / x.shape[-1] + 1e-6)
    return (wide * scale * layer.weight.float()).to(x.dtype)


def draw_cross_entropy(draw: Draw) -> tuple:
    rows, classes = draw.size(), draw.size()
    return draw.tensor(rows, classes), draw.indices(classes, rows)


@operation(
    baseline=lambda logits, target: F.cross_entropy(logits, target),
    setup=lambda rows, cols: (torch.randn(rows, cols), torch.randint(cols, (rows,))),
    case=MATRIX,
    draw=draw_cross_entropy,
    backward=True,
)
def chunked_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    rows, _ = logits.shape
    chunk = 32
    total = logits.new_zeros(())
    for start in range(0, rows, chunk):
        part = logits[start : start + chunk]
        shifted = part - part.amax(dim=1, keepdim=True).detach()
        picked = shifted.gather(dim=1, index=target[start : start + chunk, None]).squeeze(dim=1)
        total = total + (shifted.exp().sum(dim=1).log() - picked).sum()
    return total / rows


def draw_matmul(draw: Draw) -> tuple:
    inner = draw.size()
    return draw.tensor(draw.size(), inner), draw.tensor(inner, draw.size())


@operation(
    baseline=lambda a, b: a @ b,
    setup=lambda m, k, n: (torch.randn(m, k), torch.randn(k, n)),
    case={"m": 128, "k": 128, "n": 128},
    draw=draw_matmul,
)
def tiled_matmul(a: Tensor, b: Tensor) -> Tensor:
    (rows, _), (_, cols) = a.shape, b.shape
    tile = 64
    out = a.new_zeros(rows, cols)
    for i in range(0, a.shape[0], tile):
        for j in range(0, b.shape[1], tile):
            for k in range(0, a.shape[1], tile):
                out[i : i + tile, j : j + tile] += a[i : i + tile, k : k + tile] @ b[k : k + tile, j : j + tile]
    return out


@operation(
    baseline=lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    setup=lambda heads, length, width: tuple(torch.randn(heads, length, width) for _ in range(3)),
    case={"heads": 4, "length": 64, "width": 32},
    draw=lambda draw: draw.tensors(3, draw.small(), draw.size(), draw.small()),
)
def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    block = 32
    queries, keys = torch.arange(q.shape[-2]), torch.arange(k.shape[-2])
    peak = torch.full_like(q[..., :1], -math.inf)
    total, out = 0.0, 0.0
    for start in range(0, k.shape[-2], block):
        scores = q @ k[..., start : start + block, :].mT / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(keys[start : start + block] > queries[:, None], -math.inf)
        new_peak = torch.maximum(peak, scores.amax(dim=-1, keepdim=True))
        weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        total = total * decay + weights.sum(dim=-1, keepdim=True)
        out = out * decay + weights @ v[..., start : start + block, :]
        peak = new_peak
    return out / total


def complex_rotary(x: Tensor, angles: Tensor) -> Tensor:
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def draw_rotary(draw: Draw) -> tuple:
    length, half = draw.size(), draw.small()
    return draw.tensor(draw.small(), length, 2 * half), draw.tensor(length, half)


@operation(
    baseline=complex_rotary,
    setup=lambda heads, length, half: (torch.randn(heads, length, 2 * half), torch.rand(length, half)),
    case={"heads": 4, "length": 64, "half": 32},
    draw=draw_rotary,
    backward=True,
)
def rotary_embedding(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


@operation(baseline=lambda a, b: F.cosine_similarity(a, b, -1), setup=two_matrices, case=MATRIX, draw=draw_pair)
def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    a = a / a.norm(dim=-1, keepdim=True).clamp(min=1e-8)
    b = b / b.norm(dim=-1, keepdim=True).clamp(min=1e-8)
    return (a * b).sum(dim=-1)


def draw_points(draw: Draw) -> tuple:
    width = draw.small()
    return draw.tensor(draw.size(), width), draw.tensor(draw.size(), width)


@operation(
    baseline=lambda a, b: torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist"),
    setup=two_matrices,
    case={"rows": 64, "cols": 32},
    draw=draw_points,
)
def pairwise_distances(a: Tensor, b: Tensor) -> Tensor:
    block = 32
    parts = []
    for start in range(0, a.shape[-2], block):
        difference = a[..., start : start + block, None, :] - b[..., None, :, :]
        parts.append(difference.pow(2).sum(dim=-1).sqrt())
    return torch.cat(parts, dim=-2)


@operation(
    baseline=lambda x: x.var(-1),
    setup=matrix,
    case=MATRIX,
    draw=lambda draw: (draw.tensor(*draw.batch(), draw.size(least=2)),),
)
def variance(x: Tensor) -> Tensor:
    block = 64
    count, mean, squares = 0, 0.0, 0.0
    for start in range(0, x.shape[-1], block):
        part = x[..., start : start + block].double()
        size = part.shape[-1]
        part_mean = part.mean(dim=-1)
        delta = part_mean - mean
        squares = squares + (part - part_mean[..., None]).pow(2).sum(dim=-1) + delta**2 * count * size / (count + size)
        mean = mean + delta * size / (count + size)
        count = count + size
    return (squares / (count - 1)).to(x.dtype)


@operation(baseline=lambda x: x.cumsum(-1), setup=matrix, case=MATRIX, draw=draw_rows, backward=True)
def cumsum(x: Tensor) -> Tensor:
    block = 64
    carry = 0.0
    parts = []
    for start in range(0, x.shape[-1], block):
        part = x[..., start : start + block].double().cumsum(dim=-1) + carry
        carry = part[..., -1:]
        parts.append(part)
    return torch.cat(parts, dim=-1).to(x.dtype)


@operation(baseline=lambda x: tuple(x.cummax(-1)), setup=matrix, case=MATRIX, draw=draw_rows)
def cummax(x: Tensor) -> tuple[Tensor, Tensor]:
    values = x.clone()
    indices = torch.arange(x.shape[-1]).expand_as(x).clone()
    for power in range((x.shape[-1] - 1).bit_length()):
        step = 1 << power
        earlier = values[..., :-step] > values[..., step:]
        indices[..., step:] = torch.where(earlier, indices[..., :-step], indices[..., step:])
        values[..., step:] = torch.maximum(values[..., :-step], values[..., step:])
    return values, indices


def draw_top_k(draw: Draw) -> tuple:
    cols = draw.size()
    return draw.tensor(*draw.batch(), cols), min(cols, draw.small())


@operation(
    baseline=lambda x, k: x.topk(k).values,
    setup=lambda rows, cols, k: (torch.randn(rows, cols), k),
    case=MATRIX | {"k": 8},
    draw=draw_top_k,
)
def top_k(x: Tensor, k: int) -> Tensor:
    block = 64
    best = []
    for start in range(0, x.shape[-1], block):
        part = x[..., start : start + block]
        best.append(part.topk(min(k, part.shape[-1]), dim=-1).values)
    return torch.cat(best, dim=-1).sort(dim=-1, descending=True).values[..., :k]


def draw_scatter(draw: Draw) -> tuple:
    rows, cols, slots = draw.size(), draw.small(), draw.size()
    return draw.tensor(slots, cols), draw.indices(slots, rows), draw.tensor(rows, cols)


@operation(
    baseline=lambda base, index, source: base.index_add(0, index, source),
    setup=lambda slots, rows, cols: (torch.zeros(slots, cols), torch.randint(slots, (rows,)), torch.randn(rows, cols)),
    case={"slots": 32, "rows": 128, "cols": 64},
    draw=draw_scatter,
    backward=True,
)
def scatter_add(base: Tensor, index: Tensor, source: Tensor) -> Tensor:
    block = 64
    slots, _ = base.shape
    out = base
    for start in range(0, source.shape[0], block):
        hits = torch.arange(slots)[:, None] == index[start : start + block]
        out = out + hits.to(source.dtype) @ source[start : start + block]
    return out


def draw_embedding_bag(draw: Draw) -> tuple:
    words = draw.size(least=2)
    layer = draw.trained(nn.EmbeddingBag(words, draw.small(), padding_idx=0))
    return layer, draw.indices(words, draw.size(), draw.small())


@operation(
    baseline=call,
    setup=lambda words, width, bags, length: (
        nn.EmbeddingBag(words, width, padding_idx=0),
        torch.randint(words, (bags, length)),
    ),
    case={"words": 1000, "width": 32, "bags": 64, "length": 8},
    draw=draw_embedding_bag,
    backward=True,
)
def embedding_bag(layer: nn.EmbeddingBag, tokens: Tensor) -> Tensor:
    real = (tokens != 0)[..., None]
    return (layer.weight[tokens] * real).sum(dim=1) / real.sum(dim=1).clamp(min=1)


@operation(
    baseline=lambda x, target: F.huber_loss(x, target, delta=1.5),
    setup=two_matrices,
    case=MATRIX,
    draw=draw_pair,
    backward=True,
)
def huber_loss(x: Tensor, target: Tensor) -> Tensor:
    delta = 1.5
    distance = (x - target).abs()
    return torch.where(distance < delta, 0.5 * distance**2, delta * (distance - 0.5 * delta)).mean()


class BinaryCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(x, target)
        return (x.clamp(min=0.0) - x * target + (-x.abs()).exp().log1p()).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, target = ctx.saved_tensors
        share = grad / x.numel()
        return (x.sigmoid() - target) * share, -x * share


def draw_binary(draw: Draw) -> tuple:
    x, target = draw_pair(draw)
    return x, target.sigmoid()


@operation(
    baseline=lambda x, target: F.binary_cross_entropy_with_logits(x, target),
    setup=lambda rows, cols: (torch.randn(rows, cols), torch.rand(rows, cols)),
    case=MATRIX,
    draw=draw_binary,
    helpers=(BinaryCrossEntropy,),
    backward=True,
)
def bce_with_logits(x: Tensor, target: Tensor) -> Tensor:
    return BinaryCrossEntropy.apply(x, target)


def draw_divergence(draw: Draw) -> tuple:
    logits, target = draw_pair(draw)
    return logits, target.softmax(-1)


@operation(
    baseline=lambda logits, target: F.kl_div(logits.log_softmax(-1), target, reduction="batchmean"),
    setup=lambda rows, cols: (torch.randn(rows, cols), torch.randn(rows, cols).softmax(-1)),
    case=MATRIX,
    draw=draw_divergence,
)
def kl_divergence(logits: Tensor, target: Tensor) -> Tensor:
    shifted = logits - logits.amax(dim=-1, keepdim=True)
    log_q = shifted - shifted.exp().sum(dim=-1, keepdim=True).log()
    return torch.where(target > 0.0, target * (target.log() - log_q), 0.0).sum() / logits.shape[0]


def stock_adam(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: Tensor) -> None:
    options = {"beta1": 0.9, "beta2": 0.999, "lr": 0.01, "weight_decay": 0.1, "eps": 1e-8}
    adam([weight], [grad], [mean], [square], [], [step], amsgrad=False, maximize=False, foreach=False, **options)


def draw_adam(draw: Draw) -> tuple:
    weight, grad, mean, root = draw.tensors(4, draw.small(), draw.size())
    return weight, grad, mean, root**2, torch.tensor(draw.choice([0, 1, 5, 1000]))


@operation(
    baseline=stock_adam,
    setup=lambda rows, cols: (
        *two_matrices(rows, cols),
        torch.zeros(rows, cols),
        torch.zeros(rows, cols),
        torch.tensor(0),
    ),
    case=MATRIX,
    draw=draw_adam,
    mutates=True,
)
def adam_step(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: Tensor) -> None:
    beta1, beta2 = 0.9, 0.999
    step += 1
    grad = grad + 0.1 * weight
    mean.copy_(beta1 * mean + (1.0 - beta1) * grad)
    square.copy_(beta2 * square + (1.0 - beta2) * grad * grad)
    denominator = (square / (1.0 - beta2 ** step.item())).sqrt() + 1e-8
    weight -= 0.01 * mean / (1.0 - beta1 ** step.item()) / denominator


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        wide = gate.float()
        return (wide * wide.sigmoid() * up).to(gate.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        wide = gate.float()
        sigmoid = wide.sigmoid()
        slope = sigmoid * (1.0 + wide * (1.0 - sigmoid))
        return (slope * up * grad).to(gate.dtype), (wide * sigmoid * grad).to(up.dtype)


@operation(
    baseline=lambda gate, up: F.silu(gate) * up,
    setup=lambda rows, cols: (torch.randn(rows, cols).bfloat16(), torch.randn(rows, cols).bfloat16()),
    case=MATRIX,
    draw=lambda draw: draw.tensors(2, *draw.batch(), draw.size(), dtype=torch.bfloat16),
    helpers=(SwiGLU,),
    backward=True,
)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return SwiGLU.apply(gate, up)


def draw_batch_norm(draw: Draw) -> tuple:
    cols = draw.small()
    return draw.trained(nn.BatchNorm1d(cols)), draw.tensor(draw.size(least=2), cols)


@operation(
    baseline=call,
    setup=lambda rows, cols: (nn.BatchNorm1d(cols), torch.randn(rows, cols)),
    case=MATRIX,
    draw=draw_batch_norm,
    mutates=True,
)
def batch_norm(layer: nn.BatchNorm1d, x: Tensor) -> Tensor:
    rows, _ = x.shape
    momentum = 0.1
    mean = x.mean(dim=0)
    spread = (x - mean).pow(2).mean(dim=0)
    layer.running_mean.copy_((1.0 - momentum) * layer.running_mean + momentum * mean)
    layer.running_var.copy_((1.0 - momentum) * layer.running_var + momentum * spread * rows / (rows - 1))
    layer.num_batches_tracked += 1
    return (x - mean) / (spread + 1e-5).sqrt() * layer.weight + layer.bias


def draw_convolution(draw: Draw) -> tuple:
    channels = draw.small()
    layer = draw.trained(nn.Conv1d(channels, channels, 4, groups=channels, padding=3))
    return layer, draw.tensor(draw.small(), channels, draw.size())


@operation(
    baseline=lambda layer, x: layer(x)[..., : x.shape[-1]],
    setup=lambda batch, channels, length: (
        nn.Conv1d(channels, channels, 4, groups=channels, padding=3),
        torch.randn(batch, channels, length),
    ),
    case={"batch": 4, "channels": 32, "length": 64},
    draw=draw_convolution,
    backward=True,
)
def causal_convolution(layer: nn.Conv1d, x: Tensor) -> Tensor:
    taps, length = layer.weight.shape[-1], x.shape[-1]
    padded = F.pad(x, (taps - 1, 0))
    out = layer.bias[:, None]
    for tap in range(taps):
        out = out + padded[..., tap : tap + length] * layer.weight[..., tap]
    return out


def draw_group_norm(draw: Draw) -> tuple:
    groups = draw.small()
    channels = groups * draw.small()
    return draw.trained(nn.GroupNorm(groups, channels)), draw.tensor(draw.small(), channels, draw.size(least=2))


@operation(
    baseline=call,
    setup=lambda batch, channels, length: (nn.GroupNorm(4, channels), torch.randn(batch, channels, length)),
    case={"batch": 4, "channels": 32, "length": 64},
    draw=draw_group_norm,
)
def group_norm(layer: nn.GroupNorm, x: Tensor) -> Tensor:
    batch, channels, length = x.shape
    grouped = x.contiguous().view(batch, layer.num_groups, -1)
    centred = grouped - grouped.mean(dim=-1, keepdim=True)
    normal = centred * torch.rsqrt(centred.pow(2).mean(dim=-1, keepdim=True) + 1e-5)
    return normal.view(batch, channels, length) * layer.weight[:, None] + layer.bias[:, None]


@operation(
    baseline=lambda x: F.max_pool1d(x, 3, stride=2, padding=1),
    setup=matrix,
    case=MATRIX,
    draw=draw_rows,
)
def max_pool(x: Tensor) -> Tensor:
    length = x.shape[-1]
    padded = F.pad(x, (1, 1), value=-math.inf)
    out = padded[..., :length:2]
    for offset in range(1, 3):
        out = torch.maximum(out, padded[..., offset : offset + length : 2])
    return out


def stock_capped_log_softmax(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.log_softmax(30 * torch.tanh(wide / 30), -1).to(x.dtype)


@operation(
    baseline=stock_capped_log_softmax,
    setup=lambda rows, cols: (torch.randn(rows, cols).bfloat16(),),
    case=MATRIX,
    draw=lambda draw: (draw.tensor(*draw.batch(), draw.size(), dtype=torch.bfloat16),),
)
def capped_log_softmax(x: Tensor) -> Tensor:
    cap = 30.0
    capped = cap * torch.tanh(x.float() / cap)
    shifted = capped - capped.amax(dim=-1, keepdim=True)
    return (shifted - shifted.exp().sum(dim=-1, keepdim=True).log()).to(x.dtype)
