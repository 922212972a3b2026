"""The part of a repro script that runs a case and judges it. It is copied into the script, and uses torch alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Tolerance = tuple[float, float, float]  # of the value, of the output's typical size, and absolute


def on_device(x: Tensor, device: str) -> Tensor:
    """Keep the strides: `to` alone closes up gaps."""
    moved = x.to(device)
    if moved.stride() == x.stride() or not x.numel():
        return moved
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).to(device).as_strided(x.shape, x.stride())


def run(function: Callable, arguments: list, backward: bool) -> tuple[list, list]:
    """The outputs, and the gradients if they are wanted."""
    if backward:
        arguments = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments]
    result = function(*arguments)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not backward:
        return outputs, []
    noise = torch.randint(-128, 129, outputs[0].shape, generator=torch.Generator().manual_seed(0)) / 64
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return outputs, list(torch.autograd.grad(outputs[0], leaves, noise.to(outputs[0].dtype).to(outputs[0].device)))


def difference(actual: Tensor, expected: Tensor, dtype: torch.dtype, tolerance: Tolerance) -> str:
    actual, expected = actual.detach().cpu(), expected.detach()
    due = dtype if expected.is_floating_point() else expected.dtype
    if (actual.shape, actual.dtype) != (expected.shape, due):
        return f"got {actual.dtype} {tuple(actual.shape)}, expected {due} {tuple(expected.shape)}"
    right = actual == expected
    if expected.is_floating_point():
        relative, scaled, floor = tolerance
        typical = expected[expected.isfinite() & (expected != 0)].square().mean().sqrt().nan_to_num()
        allowed = relative * expected.abs() + scaled * typical + floor * ((expected != 0) | (scaled > 0))
        right |= ((actual - expected).abs() <= allowed) & expected.isfinite() | (actual.isnan() & expected.isnan())
    if right.all():
        return ""
    return (
        f"{int((~right).sum())} of {right.numel()} values differ, the first at {(~right).nonzero()[0].tolist()}\n"
        f"  expected {expected[~right][:6].tolist()}\n  actual   {actual[~right][:6].tolist()}"
    )


def refuses_index(message: str) -> bool:
    """A kernel cannot raise IndexError. Every CUDA error mentions device-side assertions, so the word is not enough."""
    return any(words in message.lower() for words in ("out of bounds", "out of range", "device-side assert triggered"))


def problem_with(function: Callable, reference: Callable, check: Any, given: tuple, backward: bool, device: str) -> str:
    """`check` is a function, or the tolerances of outputs and of gradients."""
    for x in filter(torch.is_tensor, given):
        print(f"  input {x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}", x.tolist() if x.numel() <= 20 else "")
    placed = [on_device(x, device) if torch.is_tensor(x) else x for x in given]
    before = [x.cpu().clone() for x in placed if torch.is_tensor(x)]
    widened = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in given]
    try:
        expected_outputs, expected_gradients = run(reference, widened, backward)
    except IndexError:
        try:
            return f"returned {function(*placed).tolist()}, expected IndexError"
        except Exception as error:
            if isinstance(error, IndexError) or refuses_index(str(error)):
                return ""
            raise
    outputs, gradients = run(function, placed, backward)
    if any(x.device.type != device for x in outputs):
        return f"an output is not on {device}"
    for x, original in zip(filter(torch.is_tensor, placed), before, strict=True):
        if not torch.allclose(x.cpu().double(), original.double(), 0, 0, equal_nan=True):
            return "the call changed its input"
    if callable(check):
        try:
            check([x.cpu() for x in outputs], expected_outputs)
        except AssertionError as error:
            return str(error)
        return ""
    pairs = {"output": (outputs, expected_outputs, check[0]), "gradient": (gradients, expected_gradients, check[1])}
    for kind, (found, wanted, tolerance) in pairs.items():
        for position, (actual, expected) in enumerate(zip(found, wanted, strict=True)):
            if problem := difference(actual, expected, given[0].dtype, tolerance):
                return f"{kind} {position}: {problem}"
    return ""
