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
    """A function as a module, which is what torch.export takes."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def prepare(way: Way, op: str, *tensors: Tensor) -> Function:
    """Return the function to time. Decline if the variant bears zentorch's name and ZenDNN's code does not run."""
    function = way.bmm if op == "bmm" else way.attention
    if not callable(function):
        raise NotImplementedError(f"not measured: it has no function for {op}")
    if way.is_zentorch:
        proof.require_cpu(tensors[0].dtype, _fallback_without_avx512(way, op))
    ready = partial(function, causal=True) if op == "causal attention" else function
    if way.mode != "eager":
        layouts = [(x.dtype, *x.shape, *x.stride()) for x in tensors[:2]]
        ready = ways.made_ready(way, partial(_Module, ready), tensors, f"{op} {layouts}")
    if way.is_zentorch:
        proof.require_zentorch_ops(probe(ready, *tensors))
    return lambda _, *tensors: ready(*tensors)


def _fallback_without_avx512(way: Way, op: str) -> str:
    if way.compile:
        return proof.BACK_END_FALLBACK
    if op != "bmm":
        return proof.ATTENTION_FALLBACK
    return ""


def probe(function: Function, *arguments: Any) -> dict[str, Any]:
    """Return how often one call ran each of zentorch's ops."""
    return {"zentorch_ops": proof.profiled(function, *arguments)["zentorch_ops"]}


def setup(op: str, shape: str, layout: str, dtype: str) -> tuple:
    """Return the op's name and its tensors.

    Strided inputs are as a transformer makes them: keys transposed, and heads interleaved in memory.
    """
    ways.start_case()
    noise = partial(torch.randn, dtype=getattr(torch, dtype))
    if op == "bmm":
        batch, rows, inner, cols = _sizes(op, shape)
        if layout == "strided":
            return op, noise(rows, batch, inner).transpose(0, 1), noise(batch, cols, inner).mT
        return op, noise(batch, rows, inner), noise(batch, inner, cols)

    batch, heads, tokens, width = _sizes(op, shape)
    if layout == "strided":
        query, key, value = (noise(batch, tokens, heads, width).transpose(1, 2) for _ in range(3))
    else:
        query, key, value = (noise(batch, heads, tokens, width) for _ in range(3))
    return op, query, key, value


def reference(op: str, *tensors: Tensor) -> Tensor:
    if op == "bmm":
        return torch.bmm(*tensors)
    query, key, value = tensors
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if op == "causal attention":
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ value


def cases(bmm_shapes: list[str], attention_shapes: list[str], *, varied: bool) -> list[dict[str, Any]]:
    """Return every shape in both dtypes. `varied` adds the first of each kind strided, and causal attention."""
    shaped = grid(op="bmm", shape=bmm_shapes, layout="contiguous")
    if varied:
        shaped += grid(op="bmm", shape=bmm_shapes[:1], layout="strided")
    shaped += grid(op="attention", shape=attention_shapes, layout="contiguous")
    if varied:
        shaped += grid(op=["attention", "causal attention"], shape=attention_shapes[:1], layout="strided")
    return [case | {"dtype": dtype} for case in shaped for dtype in DTYPES]


def _sizes(op: str, shape: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*){3}", shape):
        parts = "batch, rows, inner and columns" if op == "bmm" else "batch, heads, tokens and width"
        raise UsageError(f"a shape for {op} is four sizes ({parts}) joined by x, such as 2x8x64x32, not {shape!r}")
    return [int(size) for size in re.split("[x×]", shape)]


def _footprint(op: str, shape: str, **_: Any) -> float:
    """Return the bytes that a case needs. Raise UsageError if its shape is not valid."""
    if op == "bmm":
        batch, rows, inner, cols = _sizes(op, shape)
        elements = batch * (rows * inner + inner * cols + rows * cols)
    else:
        batch, heads, tokens, width = _sizes(op, shape)
        elements = batch * heads * tokens * (tokens + 4 * width)
    return 32 * elements


OP = Op("bmm and attention", reference=reference, setup=setup, footprint=_footprint)
