"""The part of a repro script that runs a case and judges it. It is copied into the script, and uses torch alone.

Each function that looks for a problem returns a description of it, or "" if there is none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The error that is allowed: as a share of the value, as a share of the output's typical size, and absolute.
Tolerance = tuple[float, float, float]


def problem_with(
    function: Callable, reference: Callable, check: Any, arguments: tuple, backward: bool, device: str
) -> str:
    """Run one case, and return what went wrong. `check` is a function, or the tolerances of outputs and gradients."""
    print_inputs(arguments)
    placed = [on_device(x, device) for x in arguments]
    inputs_before = [x.cpu().clone() for x in tensors_in(placed)]
    try:
        expected_outputs, expected_gradients = run(reference, [in_float64(x) for x in arguments], backward)
    except IndexError:
        return missing_refusal(function, placed)

    outputs, gradients = run(function, placed, backward)
    if any(x.device.type != device for x in outputs):
        return f"an output is not on {device}"
    for x, before in zip(tensors_in(placed), inputs_before, strict=True):
        if not torch.allclose(x.cpu().double(), before.double(), rtol=0, atol=0, equal_nan=True):
            return "the call changed its input"
    if callable(check):
        return failed_assertion(check, outputs, expected_outputs)

    output_tolerance, gradient_tolerance = check
    dtype = arguments[0].dtype
    problem = first_difference("output", outputs, expected_outputs, dtype, output_tolerance)
    if problem:
        return problem
    return first_difference("gradient", gradients, expected_gradients, dtype, gradient_tolerance)


def tensors_in(arguments: Sequence) -> list[Tensor]:
    return [x for x in arguments if torch.is_tensor(x)]


def print_inputs(arguments: Sequence) -> None:
    for x in tensors_in(arguments):
        values = x.tolist() if x.numel() <= 20 else ""
        print(f"  input {x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}", values)


def on_device(x: Any, device: str) -> Any:
    """Move a tensor and keep its strides. `to` alone would close up its gaps."""
    if not torch.is_tensor(x):
        return x
    moved = x.to(device)
    if moved.stride() == x.stride() or not x.numel():
        return moved
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).to(device).as_strided(x.shape, x.stride())


def in_float64(x: Any) -> Any:
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


def run(function: Callable, arguments: list, backward: bool) -> tuple[list, list]:
    """Return the outputs, and the gradients if they are wanted."""
    if backward:
        arguments = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments]
    result = function(*arguments)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not backward:
        return outputs, []
    first = outputs[0]
    upstream = torch.randint(-128, 129, first.shape, generator=torch.Generator().manual_seed(0)) / 64
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    return outputs, list(torch.autograd.grad(first, leaves, upstream.to(first.dtype).to(first.device)))


def missing_refusal(function: Callable, arguments: list) -> str:
    """Make a call that has an index out of range. Return a problem unless the call refuses it."""
    try:
        return f"returned {function(*arguments).tolist()}, expected IndexError"
    except Exception as error:
        if isinstance(error, IndexError) or refuses_index(str(error)):
            return ""
        raise


def refuses_index(message: str) -> bool:
    """Return whether an error's message refuses an index. A device's kernel cannot raise IndexError."""
    # Every CUDA error mentions device-side assertions, so those words alone are not enough.
    return any(words in message.lower() for words in ("out of bounds", "out of range", "device-side assert triggered"))


def failed_assertion(check: Callable, outputs: list, expected: list) -> str:
    try:
        check([x.cpu() for x in outputs], expected)
    except AssertionError as error:
        return str(error)
    return ""


def first_difference(kind: str, tensors: list, references: list, dtype: torch.dtype, tolerance: Tolerance) -> str:
    for position, (actual, expected) in enumerate(zip(tensors, references, strict=True)):
        problem = difference(actual.detach().cpu(), expected.detach(), dtype, tolerance)
        if problem:
            return f"{kind} {position}: {problem}"
    return ""


def difference(actual: Tensor, expected: Tensor, dtype: torch.dtype, tolerance: Tolerance) -> str:
    expected_dtype = dtype if expected.is_floating_point() else expected.dtype
    if (actual.shape, actual.dtype) != (expected.shape, expected_dtype):
        return f"got {actual.dtype} {tuple(actual.shape)}, expected {expected_dtype} {tuple(expected.shape)}"
    is_right = actual == expected
    if expected.is_floating_point():
        is_close = (actual - expected).abs() <= allowed_error(expected, tolerance)
        is_right |= is_close & expected.isfinite()
        is_right |= actual.isnan() & expected.isnan()
    if is_right.all():
        return ""
    is_wrong = ~is_right
    return (
        f"{int(is_wrong.sum())} of {is_wrong.numel()} values differ, the first at {is_wrong.nonzero()[0].tolist()}\n"
        f"  expected {expected[is_wrong][:6].tolist()}\n  actual   {actual[is_wrong][:6].tolist()}"
    )


def allowed_error(expected: Tensor, tolerance: Tolerance) -> Tensor:
    relative, scaled, floor = tolerance
    typical = expected[expected.isfinite() & (expected != 0)].square().mean().sqrt().nan_to_num()
    allowed = relative * expected.abs() + scaled * typical + floor
    if scaled == 0:  # under a purely relative check, a zero must be exact
        allowed = allowed.masked_fill(expected == 0, 0)
    return allowed
