"""The calls under test, each with its reference and its check.

A case hands its `Call` to the variant and to the reference, as their first argument. If they looked it up in `CALLS`,
opstudy would search that whole table for tensors in every check, which nearly doubles the study's time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance_support import references

Function = Callable[..., Any]


def safe_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.ops.aten._safe_softmax.default(x, dim)  # dynamo cannot trace torch._safe_softmax


def sort(x: Tensor, dim: int, descending: bool = False, stable: bool = False) -> tuple[Tensor, ...]:
    return torch.sort(x, dim=dim, descending=descending, stable=stable)


def argsort(x: Tensor, dim: int, descending: bool = False, stable: bool = False) -> Tensor:
    return torch.argsort(x, dim=dim, descending=descending, stable=stable)


def topk(x: Tensor, dim: int, k: int, largest: bool = True) -> tuple[Tensor, ...]:
    return torch.topk(x, k, dim, largest)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


def draw(like: Tensor, name: str, *parameters: Any) -> Tensor:
    """Return numbers from one of torch's random operations, in the shape and dtype of `like`."""
    count = like.numel()
    options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    if name.endswith("_"):  # it fills a tensor, whose strides matter
        return getattr(torch.empty_strided(like.shape, like.stride(), **options).zero_(), name)(*parameters)
    if name in ("rand", "randn", "randint"):
        return getattr(torch, name)(*parameters, like.shape, **options)
    if name == "randperm":  # the sixteenth of the range in which each of the first numbers lies
        return torch.randperm(16 * count, **options)[:count].reshape(like.shape) // count
    if name == "multinomial":  # with replacement, one row gives every number; without, each row gives one
        (replacement,) = parameters
        rows, draws_per_row = (1, count) if replacement else (count, 1)
        weights = torch.arange(1, 5, **options).repeat(rows, 1)
        return torch.multinomial(weights, draws_per_row, replacement).reshape(like.shape)
    if name == "_sample_dirichlet":
        return torch._sample_dirichlet(torch.full((*like.shape, 2), 2, **options))[..., 0]
    if name == "dropout":
        return torch.dropout(torch.ones_like(like), parameters[0], train=True)
    return getattr(torch, name)(*(torch.full_like(like, parameter) for parameter in parameters))


def once(function: Function, *arguments: Any) -> Any:
    return function(*arguments)


def twice_from_one_seed(function: Function, *arguments: Any) -> tuple:
    """Return two draws, and two more after the same seed was set again."""
    seed = torch.initial_seed()
    draws = []
    for _ in range(2):
        torch.manual_seed(seed)
        draws += [function(*arguments), function(*arguments)]
    return tuple(draws)


@dataclass(frozen=True, repr=False)
class Call:
    """A function under test, and how it is judged."""

    operation: str  # its row in the matrix
    function: Function
    reference: Function
    check: str | Function  # the name of one of opstudy's checks, or a function
    drive: Function = once  # what happens around the function, and is never compiled
    fixed: tuple = ()  # arguments that follow those of every case

    def __call__(self, *arguments: Any) -> Any:
        return self.drive(self.function, *arguments)

    def __repr__(self) -> str:
        """Return the operation's name, which stands for this call in the stored description of an input."""
        return repr(self.operation)


# For each random call: the name of torch's operation, and then its parameters.
# An operation that changes its method with its parameters is listed twice.
DRAWS: dict[str, tuple] = {
    "rand": ("rand",),
    "randn": ("randn",),
    "randint": ("randint", 10),
    "randperm": ("randperm",),
    "fill_uniform": ("uniform_", 1, 2),
    "fill_normal": ("normal_", 0, 1),
    "fill_bernoulli": ("bernoulli_", 0.25),
    "fill_exponential": ("exponential_", 2),
    "fill_geometric": ("geometric_", 0.25),
    "fill_log_normal": ("log_normal_", 0.5, 0.75),
    "fill_cauchy": ("cauchy_", 1, 0.5),
    "fill_random": ("random_", 10),
    "normal": ("normal", 1, 2),
    "bernoulli": ("bernoulli", 0.25),
    "dropout": ("dropout", 0.75),
    "multinomial": ("multinomial", False),
    "multinomial_with_replacement": ("multinomial", True),
    "poisson": ("poisson", 3),
    "poisson_large": ("poisson", 16),
    "binomial": ("binomial", 10, 0.25),
    "binomial_large": ("binomial", 40, 0.5),
    "gamma": ("_standard_gamma", 2),
    "gamma_small": ("_standard_gamma", 0.5),
    "dirichlet": ("_sample_dirichlet",),
}
CALLS = {
    "softmax": Call("softmax", torch.softmax, references.expected_softmax, "relative"),
    "safe_softmax": Call("safe softmax", safe_softmax, references.expected_safe_softmax, "relative"),
    "log_softmax": Call("log_softmax", torch.log_softmax, references.expected_log_softmax, "scaled"),
    "cummax": Call("cummax", torch.cummax, references.expected_cummax, "exact"),
    "cummin": Call("cummin", torch.cummin, references.expected_cummin, "exact"),
    "cumsum": Call("cumsum", torch.cumsum, references.expected_cumsum, "scaled"),
    "sort": Call("sort", sort, references.expected_sort, "exact"),
    "argsort": Call("argsort", argsort, references.expected_argsort, "exact"),
    "topk": Call("topk", topk, references.expected_topk, "exact"),
    "index_select": Call("index_select", torch.index_select, references.expected_index_select, "exact"),
    "bmm": Call("bmm", torch.bmm, references.expected_bmm, "scaled"),
    "attention": Call("attention", attention, references.expected_attention, "scaled"),
}
CALLS |= {
    name: Call("random numbers", draw, references.expected_draws, references.check_draws, twice_from_one_seed, fixed)
    for name, fixed in DRAWS.items()
}
OPERATIONS = list(dict.fromkeys(call.operation for call in CALLS.values()))


def reference(call: Call, *arguments: Any) -> Any:
    return call.reference(*arguments)
