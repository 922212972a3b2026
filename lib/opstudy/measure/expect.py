"""Compute what a variant should return, gradients included."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opstudy.measure import arrays
from opstudy.measure.checks import Expected, on_host
from opstudy.spec import Function


class WithGradients(NamedTuple):
    output: Any
    gradients: tuple


@dataclass(frozen=True)
class Answer:
    """The right result of one call: an output and perhaps its gradients, or an exception."""

    source: str  # "reference", or the variant that stands in for one
    output: Expected | None = None
    gradients: Expected | None = None
    raises: type[BaseException] | None = None
    alternative: Callable[[], "Answer | None"] | None = None  # a second answer that is also right

    def mismatch(self, result: Any) -> str:
        problem = self._own_mismatch(result)
        if problem and self.alternative and (other := self.alternative()) and not other.mismatch(result):
            return ""
        return problem

    def side_by_side(self, result: Any) -> dict[str, str]:
        """What was expected and what came, as text. The gradients are shown if the output was right."""
        expected, actual = self.output, result.output if isinstance(result, WithGradients) else result
        if expected and self.gradients and not expected.mismatch(actual):
            expected, actual = self.gradients, result.gradients
        shown = arrays.describe((expected.rounded,)) if expected else getattr(self.raises, "__name__", "")
        return {"expected": shown, "actual": arrays.describe((actual,))}

    def _own_mismatch(self, result: Any) -> str:
        if self.raises:
            return f"returned a result, expected {self.raises.__name__}"
        assert self.output
        if not self.gradients:
            return self.output.mismatch(result)
        if problem := self.output.mismatch(result.output):
            return problem
        problem = self.gradients.mismatch(result.gradients)
        return problem and f"gradient: {problem}"


def from_reference(reference: Function, arguments: tuple, check: str | Function) -> Answer:
    """Run the reference in float64 on the inputs as they were rounded. Outputs are due in the inputs' precision."""
    floats = [leaf for leaf in arrays.leaves(arguments) if _is_floating_array(leaf)]
    given = list(dict.fromkeys(arrays.dtype_name(leaf) for leaf in floats))
    result = on_host(reference(*arrays.map_leaves(_widen, arguments)))
    # With inputs of several precisions, only the reference knows which one comes out.
    native = reference(*arguments) if len(given) > 1 else result

    def due(leaf: Any) -> str:
        dtype = arrays.dtype_name(leaf)
        if not _is_floating_array(leaf) or not given or dtype in given or dtype not in ("float64", "complex128"):
            return dtype
        if dtype == "complex128":
            return dtype if "float64" in given else "complex64"
        return {"complex64": "float32", "complex128": "float64"}.get(given[0], given[0])

    @functools.cache
    def unwidened() -> Answer | None:
        """x * 0.1 rounds 0.1 first, so no float32 result can equal the float64 one exactly."""
        try:
            answer = from_variant("reference", reference(*arguments), check)
        except Exception:  # a reference need not take anything but float64
            return None
        return replace(answer, gradients=gradients)

    alternative = unwidened if check == "exact" and set(given) - {"float64", "complex128"} else None
    output, native_output, gradients = result, native, None
    if isinstance(result, WithGradients):
        output, native_output = result.output, native.output
        gradients = Expected(result.gradients, _gradient_check(check), [due(leaf) for leaf in native.gradients])
    expected = Expected(output, check, [due(leaf) for leaf in arrays.leaves(native_output)])
    return Answer("reference", expected, gradients, alternative=alternative)


def from_variant(name: str, result: Any, check: str | Function) -> Answer:
    # A copy, because variants may share an output buffer, and would then agree with anything.
    result = arrays.map_leaves(
        lambda leaf: leaf.clone() if arrays.is_tensor(leaf) else copy.copy(leaf), on_host(result)
    )
    if isinstance(result, WithGradients):
        return Answer(name, Expected(result.output, check), Expected(result.gradients, _gradient_check(check)))
    return Answer(name, Expected(result, check))


def require_gradients(arguments: tuple) -> tuple:
    return arrays.map_tensors(lambda x: x.detach().requires_grad_() if x.is_floating_point() else x, arguments)


def with_backward(function: Function, upstream: Any = None) -> Function:
    """The forward pass and then the backward one, from the same upstream gradient for every variant."""
    import torch

    flowing_in: list[Any] = []

    def forward_and_backward(*arguments: Any) -> WithGradients:
        output = function(*arguments)
        outputs = [leaf for leaf in arrays.leaves(output) if getattr(leaf, "requires_grad", False)]
        if not outputs:
            raise NotImplementedError("its output has no gradient")
        if not flowing_in:
            generator = torch.Generator().manual_seed(0)
            for leaf in outputs:
                # Values that every floating type holds exactly, so that the reference gets the same ones.
                noise = torch.randint(-128, 129, leaf.shape, generator=generator) / 64
                flowing_in.append((noise if upstream is None else upstream).to(leaf.dtype).to(leaf.device))
        inputs = [leaf for leaf in arrays.leaves(arguments) if getattr(leaf, "requires_grad", False)]
        return WithGradients(output, torch.autograd.grad(outputs, inputs, flowing_in, materialize_grads=True))

    return forward_and_backward


def _gradient_check(check: str | Function) -> str | Function:
    """Gradients are sums with cancellation, even where the output is exact."""
    return check if callable(check) else "scaled"


def _is_floating_array(leaf: Any) -> bool:
    has_dtype = arrays.is_tensor(leaf) or isinstance(leaf, np.ndarray | np.generic)
    return has_dtype and arrays.is_floating(arrays.dtype_name(leaf))


def _widen(leaf: Any) -> Any:
    if arrays.is_module(leaf):
        return copy.deepcopy(leaf).double()
    if not _is_floating_array(leaf):
        return leaf
    return arrays.cast(leaf, "complex128" if arrays.dtype_name(leaf).startswith("complex") else "float64")
