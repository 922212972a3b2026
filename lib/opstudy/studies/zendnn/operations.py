"""bmm and scaled dot-product attention, from PyTorch and from zentorch."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opstudy.errors import UsageError, require_choice
from opstudy.ops._common import parse_shape
from opstudy.spec import Case, Function, Op, grid
from opstudy.studies.zendnn import modes, proof

DTYPES = ("bfloat16", "float32")


def stock_bmm(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b)


def zentorch_bmm(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.zentorch.zentorch_bmm(a, b)


def stock_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    return scaled_dot_product_attention(query, key, value, is_causal=causal)


def zentorch_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    return torch.ops.zentorch.zentorch_sdpa(query, key, value, 0.0, causal)[0]


_FUNCTIONS: dict[str, dict[str, Function]] = {
    "bmm": {"stock": stock_bmm, "zentorch": zentorch_bmm},
    "attention": {"stock": stock_attention, "zentorch": zentorch_attention},
    "causal attention": {
        "stock": partial(stock_attention, causal=True),
        "zentorch": partial(zentorch_attention, causal=True),
    },
}


class _Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def prepare(way: modes.Way, folder: Path, op: str, *tensors: Tensor) -> Function:
    if way.library == "zentorch":
        fallback = "" if op == "bmm" else modes.ATTENTION_FALLBACK
        proof.require_cpu(tensors[0].dtype, modes.BACK_END_FALLBACK if way.mode == "compile" else fallback)
    # zentorch's back end is given stock code to rewrite. Its export pass leaves these two ops alone, so an exported
    # program calls them by name, as eager code must.
    ready = function = _FUNCTIONS[op]["stock" if way.mode == "compile" else way.library]
    if way.mode == "compile":
        ready = modes.compiled(_Module(function), tensors, way.library)
    elif way.mode == "export":
        layouts = [(x.dtype, *x.shape, *x.stride()) for x in tensors[:2]]
        ready = modes.exported(partial(_Module, function), tensors, folder / f"{way.name} {op} {layouts}.pt2")
    if way.library == "zentorch":
        proof.require_zentorch_ops(probe(ready, *tensors))
    return lambda _, *tensors: ready(*tensors)


def probe(function: Function, *arguments: Any) -> dict[str, Any]:
    return {"zentorch_ops": proof.profiled(function, *arguments)[1]["zentorch_ops"]}


def setup(op: str, shape: str, layout: str, dtype: str) -> tuple:
    """Strided inputs are as a transformer makes them: keys transposed, and heads interleaved in memory."""
    modes.start_case()
    strided, noise = layout == "strided", partial(torch.randn, dtype=getattr(torch, dtype))
    if op == "bmm":
        batch, rows, inner, cols = parse_shape(shape)
        if strided:
            return op, noise(rows, batch, inner).transpose(0, 1), noise(batch, cols, inner).mT
        return op, noise(batch, rows, inner), noise(batch, inner, cols)
    batch, heads, tokens, width = sizes = parse_shape(shape)
    return op, *(noise(batch, tokens, heads, width).transpose(1, 2) if strided else noise(sizes) for _ in "qkv")


def reference(op: str, *tensors: Tensor) -> Tensor:
    if op == "bmm":
        return torch.bmm(*tensors)
    query, key, value = tensors
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if op == "causal attention":
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ value


def cases(bmm_shapes: list[str], attention_shapes: list[str], *, varied: bool) -> list[Case]:
    """Every shape in both dtypes. `varied` adds the first of each kind strided, and causal attention."""
    chosen = grid(op="bmm", shape=bmm_shapes, layout="contiguous")
    chosen += grid(op="bmm", shape=bmm_shapes[:varied], layout="strided")
    chosen += grid(op="attention", shape=attention_shapes, layout="contiguous")
    chosen += grid(op=["attention", "causal attention"], shape=attention_shapes[:varied], layout="strided")
    return [case | {"dtype": dtype} for case in chosen for dtype in DTYPES]


def _footprint(op: str, shape: str, **_: Any) -> float:
    require_choice("op", op, _FUNCTIONS)
    if len(sizes := parse_shape(shape)) != 4:
        parts = "batch, rows, inner and columns" if op == "bmm" else "batch, heads, tokens and width"
        raise UsageError(f"a shape for {op} has four sizes ({parts}), not {shape!r}")
    a, b, c, d = sizes
    return 32 * (a * (b * c + c * d + b * d) if op == "bmm" else a * b * c * (c + 4 * d))


OP = Op("bmm and attention", reference=reference, setup=setup, footprint=_footprint)
