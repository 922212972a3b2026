"""The calls under test, each with its reference and its check. A case's first argument names its call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance_support import references as right

Function = Callable[..., Any]


def softmax(x: Tensor, dim: int) -> Tensor:
    return torch.softmax(x, dim)


def safe_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.ops.aten._safe_softmax.default(x, dim)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.log_softmax(x, dim)


def cummax(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return tuple(torch.cummax(x, dim))


def cummin(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return tuple(torch.cummin(x, dim))


def cumsum(x: Tensor, dim: int) -> Tensor:
    return torch.cumsum(x, dim)


def sort(x: Tensor, dim: int, descending: bool = False, stable: bool = False) -> tuple[Tensor, ...]:
    return tuple(torch.sort(x, dim=dim, descending=descending, stable=stable))


def argsort(x: Tensor, dim: int, descending: bool = False, stable: bool = False) -> Tensor:
    return torch.argsort(x, dim=dim, descending=descending, stable=stable)


def topk(x: Tensor, dim: int, k: int, largest: bool = True) -> tuple[Tensor, ...]:
    return tuple(torch.topk(x, k, dim, largest))


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.index_select(x, dim, index)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


def rand(like: Tensor) -> Tensor:
    return torch.rand(like.shape, dtype=like.dtype, device=like.device)


def randn(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device)


def randint(like: Tensor) -> Tensor:
    return torch.randint(10, like.shape, dtype=like.dtype, device=like.device)


def zeros_with_strides(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).zero_()


def fill_uniform(like: Tensor) -> Tensor:
    return zeros_with_strides(like).uniform_(1, 2)


def fill_normal(like: Tensor) -> Tensor:
    return zeros_with_strides(like).normal_()


def fill_bernoulli(like: Tensor) -> Tensor:
    return zeros_with_strides(like).bernoulli_(0.25)


def once(function: Function, *arguments: Any) -> Any:
    return function(*arguments)


def twice_from_one_seed(function: Function, *arguments: Any) -> tuple:
    seed, draws = torch.initial_seed(), []
    for _ in range(2):
        torch.manual_seed(seed)
        draws += [function(*arguments), function(*arguments)]
    return tuple(draws)


@dataclass(frozen=True)
class Call:
    operation: str  # its row in the matrix
    function: Function
    reference: Function
    check: str | Function
    drive: Function = once  # what happens around the function, and is never compiled


def _random(function: Function, reference: Function) -> Call:
    return Call("random numbers", function, reference, right.check_draws, twice_from_one_seed)


CALLS = {
    call.function.__name__: call
    for call in [
        Call("softmax", softmax, right.expected_softmax, "relative"),
        Call("safe softmax", safe_softmax, right.expected_safe_softmax, "relative"),
        Call("log_softmax", log_softmax, right.expected_log_softmax, "scaled"),
        Call("cummax", cummax, right.expected_cummax, "exact"),
        Call("cummin", cummin, right.expected_cummin, "exact"),
        Call("cumsum", cumsum, right.expected_cumsum, "scaled"),
        Call("sort", sort, right.expected_sort, "exact"),
        Call("argsort", argsort, right.expected_argsort, "exact"),
        Call("topk", topk, right.expected_topk, "exact"),
        Call("index_select", index_select, right.expected_index_select, "exact"),
        Call("bmm", bmm, right.expected_bmm, "scaled"),
        Call("attention", attention, right.expected_attention, "scaled"),
        _random(rand, right.expected_rand),
        _random(randn, right.expected_normal),
        _random(randint, right.expected_randint),
        _random(fill_uniform, right.expected_fill_uniform),
        _random(fill_normal, right.expected_normal),
        _random(fill_bernoulli, right.expected_fill_bernoulli),
    ]
}
OPERATIONS = list(dict.fromkeys(call.operation for call in CALLS.values()))


def reference(name: str, *arguments: Any) -> Any:
    return CALLS[name].reference(*arguments)
