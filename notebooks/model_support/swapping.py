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
    """Give each call to the function of (x, dim) that `choose` returns for it. `choose` also gets torch's.

    >>> with rerouted(lambda call, stock: print(call) or stock):
    ...     torch.ones(2).softmax(0)
    """
    running: list[Call] = []  # holds a call while its variant runs, since the variant may call torch's function

    def replacement(operation: str, stock: Function) -> Function:
        def routed(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or running:
                return stock(*arguments, **keywords)
            tensor_and_dim = _tensor_and_dim(*arguments, **keywords)
            if tensor_and_dim is None:
                return stock(*arguments, **keywords)

            call = _describe_call(operation, *tensor_and_dim)
            running.append(call)
            try:
                result = choose(call, stock)(*tensor_and_dim)
            finally:
                running.clear()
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
    """Return the step, with these calls given to these functions. Every other call is left to torch."""

    def swapped_step(*arguments: Any) -> Any:
        with rerouted(swaps.get):
            return step(*arguments)

    return swapped_step


def _tensor_and_dim(input: Any = None, dim: Any = None, dtype: Any = None, **others: Any) -> tuple[Tensor, int] | None:
    """Return a call's tensor and dim, or None for a call that no variant could take, such as one with out=.

    The parameters have torch's names, since a model may give them as keywords.
    """
    if others or not isinstance(input, Tensor) or input.is_nested or input.layout != torch.strided:
        return None
    if type(dim) is not int or not -input.ndim <= dim < input.ndim or not input.numel():
        return None
    if dtype is not None:
        input = input.to(dtype)
    return input, dim


def _describe_call(operation: str, x: Tensor, dim: int) -> Call:
    return Call(
        operation,
        shape="x".join(map(str, x.shape)),
        dtype=str(x.dtype).removeprefix("torch."),
        dim=dim % x.ndim - x.ndim,
        backward=x.requires_grad and torch.is_grad_enabled(),
    )
