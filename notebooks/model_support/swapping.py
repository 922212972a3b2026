"""Reroute a model's calls of softmax and cummax, without editing the model.

Four names in torch are replaced for the length of a step. A TorchFunctionMode would slow every other operator, and
turn off the fused paths of nn.MultiheadAttention, so it would change the step that is being measured.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

OPERATIONS = ("softmax", "cummax")

Function = Callable[..., Any]


class Call(NamedTuple):
    """What sets one kind of call apart from the others in a step."""

    operation: str
    shape: str
    dtype: str
    dim: int  # counted from the end
    backward: bool  # whether a gradient flows through it


@contextlib.contextmanager
def rerouted(choose: Callable[[Call, Function], Function]) -> Iterator[None]:
    """Give each call to the function of (x, dim) that `choose` returns for it. `choose` is offered torch's own.

    >>> with rerouted(lambda call, stock: print(call) or stock):
    ...     torch.ones(2).softmax(0)
    """
    inside: list[Call] = []  # a variant may call torch's own function

    def replacement(operation: str, stock: Function) -> Function:
        def routed(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or inside or not (bound := _bind(*arguments, **keywords)):
                return stock(*arguments, **keywords)
            x, dim = bound
            dtype, needs_gradient = str(x.dtype).removeprefix("torch."), x.requires_grad and torch.is_grad_enabled()
            inside.append(Call(operation, "x".join(map(str, x.shape)), dtype, dim % x.ndim - x.ndim, needs_gradient))
            try:
                result = choose(inside[0], stock)(x, dim)
            finally:
                inside.clear()
            return torch.return_types.cummax(result) if operation == "cummax" else result

        return routed

    originals = {(owner, name): getattr(owner, name) for owner in (torch, Tensor) for name in OPERATIONS}
    try:
        for (owner, name), stock in originals.items():
            setattr(owner, name, replacement(name, stock))
        yield
    finally:
        for (owner, name), stock in originals.items():
            setattr(owner, name, stock)


def swapped(step: Function, swaps: Mapping[Call, Function]) -> Function:
    """The step, with these calls given to these functions. Every other call is left to torch."""

    def swapped_step(*arguments: Any) -> Any:
        with rerouted(swaps.get):
            return step(*arguments)

    return swapped_step


def _bind(input: Any = None, dim: Any = None, dtype: Any = None, **others: Any) -> tuple[Tensor, int] | None:
    """A call's tensor and dim, or None for a call that no variant could take, such as one with out=."""
    if others or not isinstance(input, Tensor) or input.is_nested or input.layout != torch.strided:
        return None
    if type(dim) is not int or not -input.ndim <= dim < input.ndim or not input.numel():
        return None
    return input if dtype is None else input.to(dtype), dim
