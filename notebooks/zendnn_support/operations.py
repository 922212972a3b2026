"""The inputs and the reference of bmm and attention, and how a worker prepares a variant of them."""

import math
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opstudy import Op, UsageError, grid
from zendnn_support import proof, ways
from zendnn_support.ways import Function, Way

DTYPES = ("bfloat16", "float32")
KINDS = {"bmm": ["bmm"], "attention": ["attention", "causal attention"]}


class _Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def prepare(way: Way, op: str, *tensors: Tensor) -> Function:
    """The function to time. It declines if the variant bears zentorch's name and ZenDNN's code does not run."""
    function = way.bmm if op == "bmm" else way.attention
    if not callable(function):
        raise NotImplementedError(f"not measured: it has no function for {op}")
    if way.is_zentorch:
        fallback = "" if op == "bmm" else proof.ATTENTION_FALLBACK
        proof.require_cpu(tensors[0].dtype, proof.BACK_END_FALLBACK if way.compile else fallback)
    ready = partial(function, causal=True) if op == "causal attention" else function
    if way.mode != "eager":
        layouts = [(x.dtype, *x.shape, *x.stride()) for x in tensors[:2]]
        ready = ways.made_ready(way, partial(_Module, ready), tensors, f"{op} {layouts}")
    if way.is_zentorch:
        proof.require_zentorch_ops(probe(ready, *tensors))
    return lambda _, *tensors: ready(*tensors)


def probe(function: Function, *arguments: Any) -> dict[str, Any]:
    return {"zentorch_ops": proof.profiled(function, *arguments)["zentorch_ops"]}


def setup(op: str, shape: str, layout: str, dtype: str) -> tuple:
    """Strided inputs are as a transformer makes them: keys transposed, and heads interleaved in memory."""
    ways.start_case()
    strided, noise = layout == "strided", partial(torch.randn, dtype=getattr(torch, dtype))
    if op == "bmm":
        batch, rows, inner, cols = _sizes(op, shape)
        if strided:
            return op, noise(rows, batch, inner).transpose(0, 1), noise(batch, cols, inner).mT
        return op, noise(batch, rows, inner), noise(batch, inner, cols)
    batch, heads, tokens, width = sizes = _sizes(op, shape)
    return op, *(noise(batch, tokens, heads, width).transpose(1, 2) if strided else noise(sizes) for _ in "qkv")


def reference(op: str, *tensors: Tensor) -> Tensor:
    if op == "bmm":
        return torch.bmm(*tensors)
    query, key, value = tensors
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if op == "causal attention":
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ value


def cases(bmm_shapes: list[str], attention_shapes: list[str], *, varied: bool) -> list[dict[str, Any]]:
    """Every shape in both dtypes. `varied` adds the first of each kind strided, and causal attention."""
    chosen = grid(op="bmm", shape=bmm_shapes, layout="contiguous")
    chosen += grid(op="bmm", shape=bmm_shapes[:varied], layout="strided")
    chosen += grid(op="attention", shape=attention_shapes, layout="contiguous")
    chosen += grid(op=["attention", "causal attention"], shape=attention_shapes[:varied], layout="strided")
    return [case | {"dtype": dtype} for case in chosen for dtype in DTYPES]


def _sizes(op: str, shape: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*){3}", shape):
        parts = "batch, rows, inner and columns" if op == "bmm" else "batch, heads, tokens and width"
        raise UsageError(f"a shape for {op} is four sizes ({parts}) joined by x, such as 2x8x64x32, not {shape!r}")
    return [int(size) for size in re.split("[x×]", shape)]


def _footprint(op: str, shape: str, **_: Any) -> float:
    a, b, c, d = _sizes(op, shape)
    return 32 * (a * (b * c + c * d + b * d) if op == "bmm" else a * b * c * (c + 4 * d))


OP = Op("bmm and attention", reference=reference, setup=setup, footprint=_footprint)
