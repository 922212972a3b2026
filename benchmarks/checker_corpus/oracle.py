"""Decides, without opstudy, whether some valid input shows a fault.

It errs towards "harmless": a fault must be far beyond rounding, and it must show on one of the inputs drawn here.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from .inputs import Draw
from .operation import Operation

DRAWS = 144  # four for each kind of value in each layout
# As shares of an output's largest value: how close a right rewrite must be, and how far off a fault.
CLOSE = {"float64": 1e-9, "float32": 1e-4, "bfloat16": 2e-2}
FAR = {"float64": 1e-6, "float32": 1e-3, "bfloat16": 1e-1}
MARGIN = 20  # a fault's error must also be this many times that of right code


@dataclass(frozen=True)
class Output:
    values: np.ndarray
    dtype: str


@dataclass(frozen=True)
class Trial:
    """An input on which the right rewrite agrees with the baseline."""

    number: int | None  # None is the author's own input
    truth: list[Output]
    dtypes: list[str]
    limits: list[float]


def arguments_of(operation: Operation, number: int | None) -> tuple:
    """Build the input anew for each call, since a copy would lose its strides."""
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    return operation.setup(**operation.case) if number is None else operation.draw(Draw(number))


def describe(operation: Operation, number: int | None) -> str:
    if number is None:
        return "the ordinary input"
    draw = Draw(number)
    shapes = [tuple(value.shape) if hasattr(value, "shape") else value for value in arguments_of(operation, number)]
    return f"draw {number}: {draw.kind}, {draw.layout}, {shapes}"


def widen(value: Any) -> Any:
    if isinstance(value, torch.nn.Module) or (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value.double()
    return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value


def flatten(value: Any) -> Iterator[Output]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from flatten(item)
    elif isinstance(value, torch.nn.Module):
        yield from flatten(list(value.state_dict().values()))
    elif isinstance(value, torch.Tensor):
        yield Output(value.detach().double().numpy(), str(value.dtype).removeprefix("torch."))
    elif isinstance(value, pd.DataFrame):
        yield from flatten([column for _, column in value.items()])
    elif isinstance(value, pd.Series):
        yield from flatten([value.index.to_numpy(), value.to_numpy()])
    else:
        yield Output(np.asarray(value, np.float64), str(np.asarray(value).dtype))


def differentiate(function: Callable[..., Any], arguments: tuple) -> list[torch.Tensor]:
    inputs = []
    for value in arguments:
        if isinstance(value, torch.nn.Module):
            inputs += value.parameters()
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            inputs.append(value.requires_grad_())
    output = function(*arguments)
    # Every dtype holds these values exactly, so the baseline in float64 gets the same gradient.
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    return [output, *torch.autograd.grad(output, inputs, upstream, materialize_grads=True)]


def observe(operation: Operation, function: Callable[..., Any], arguments: tuple) -> list[Output]:
    """Return the result, the gradients, and the arguments, which a call may have changed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = differentiate(function, arguments) if operation.backward else function(*arguments)
    return list(flatten([[] if result is None else result, arguments]))


def error(actual: Output, truth: Output) -> float:
    finite = np.isfinite(truth.values)
    if actual.values.shape != truth.values.shape or (np.isfinite(actual.values) != finite).any():
        return np.inf
    return np.abs(actual.values[finite] - truth.values[finite]).max(initial=0)


def limit(right: Output, stock: Output, truth: Output) -> float | None:
    """Return the error beyond which a fault is clear, or None if the right rewrite itself is off."""
    scale = np.abs(truth.values[np.isfinite(truth.values)]).max(initial=0) or 1
    if right.dtype != stock.dtype or error(right, truth) > CLOSE.get(right.dtype, 0) * scale:
        return None
    return max(FAR.get(right.dtype, 0) * scale, MARGIN * error(right, truth), MARGIN * error(stock, truth))


class Oracle:
    def __init__(self, operation: Operation, rewrite: Callable[..., Any]) -> None:
        self.operation = operation
        self.trials: list[Trial] = []
        self.doubts: list[str] = []  # inputs on which the rewrite is off, although the stock code is not
        for number in [None, *range(DRAWS)]:
            self.add_trial(rewrite, number)

    def run(self, function: Callable[..., Any], number: int | None) -> list[Output]:
        return observe(self.operation, function, arguments_of(self.operation, number))

    def add_trial(self, rewrite: Callable[..., Any], number: int | None) -> None:
        wide = tuple(map(widen, arguments_of(self.operation, number)))
        truth = observe(self.operation, self.operation.baseline, wide)
        right, stock = self.run(rewrite, number), self.run(self.operation.baseline, number)
        outputs = list(zip(right, stock, truth, strict=True))
        limits = [limit(*output) for output in outputs]
        if None not in limits:
            self.trials.append(Trial(number, truth, [output.dtype for output in right], limits))
        elif any(
            bound is None and (ours.dtype != theirs.dtype or error(ours, true) > MARGIN * error(theirs, true))
            for bound, (ours, theirs, true) in zip(limits, outputs, strict=True)
        ):
            self.doubts.append(describe(self.operation, number))

    def witness(self, function: Callable[..., Any]) -> str | None:
        """Describe the first input that shows the fault, or return None."""
        for trial in self.trials:
            try:
                actual = self.run(function, trial.number)
            except Exception:
                if trial.number is None:
                    return "it raises on the ordinary input"
                continue  # to refuse an input is not to be wrong on it
            if [output.dtype for output in actual] != trial.dtypes or any(
                error(output, truth) > bound
                for output, truth, bound in zip(actual, trial.truth, trial.limits, strict=True)
            ):
                return describe(self.operation, trial.number)
        return None
