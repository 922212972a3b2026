"""Run the user's reference on one input, in the precisions that the checks need."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from opstudy.calling import arrays, calls, effects, gradients, trees
from opstudy.calling.effects import Result
from opstudy.calling.inputs import Style
from opstudy.calling.trees import Change
from opstudy.checking import answers
from opstudy.checking.answers import Answer
from opstudy.checking.perturbing import with_changed_weights
from opstudy.job import Job
from opstudy.sending import pickling
from opstudy.spec import EdgeCase, Function
from opstudy.system.devices import Device


class Reference:
    def __init__(
        self, job: Job, edge_case: EdgeCase | None, device: Device, arguments: tuple, seed: int, check: str | Function
    ) -> None:
        self._job = job
        self._edge_case = edge_case
        self._device = device
        self._arguments = arguments
        self._seed = seed
        self._check = check
        self._function = self._load()

    def in_float64(self) -> Answer:
        """Return the answer for inputs and weights that are widened to float64."""
        weights = [leaf for leaf in trees.arrays_held_by(self._function).values() if arrays.is_tensor(leaf)]
        return answers.from_reference(self.call, [*trees.leaves(self._arguments), *weights], self._check)

    @functools.cached_property
    def in_input_precision(self) -> Answer | None:
        """The answer for the inputs as they are. It is None if the reference takes nothing but float64."""
        with contextlib.suppress(Exception):
            return Answer(self.call(_unchanged), self._check)
        return None

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether another seed gives another answer."""
        if not self.in_input_precision or (self._edge_case and callable(self._check)):
            return False
        under_other_seed = self._run(self._function, self._arguments, _unchanged, self._seed ^ 1)
        return bool(replace(self.in_input_precision, check="scaled").findings(under_other_seed).problem)

    def repeatable_in_input_precision(self) -> Answer | None:
        """Return `in_input_precision`, unless it is random: it then differs from the answer by more than rounding."""
        return None if self.is_random else self.in_input_precision

    @functools.cached_property
    def on_device(self) -> Answer:
        """The answer as computed on the variants' device, where a seed gives other draws than on the CPU."""
        function = self._load()
        calls.move_module(function, self._device)
        arguments = calls.on_device(self._arguments, self._device)
        return Answer(self._run(function, arguments, _unchanged, self._seed), self._check)

    def call(self, change: Change) -> Result:
        """Call the reference with `change` applied to each array among its inputs and weights."""
        return self._run(self._function, self._arguments, change, self._seed)

    def _load(self) -> Function:
        return pickling.unpack(self._job.reference or b"")

    def _run(self, reference: Function, arguments: tuple, change: Change, seed: int) -> Result:
        """Call it as the variants are called. If one of them works in place, the reference may too."""
        style = Style.of(self._job, self._edge_case)
        arguments = trees.rebuilt(arguments, change)
        function = gradients.Backward(reference, style.upstream, reference) if style.backward else reference
        mutates = any(variant.mutates for variant in self._job.variants.values())
        fresh = style.copy_arguments if mutates else None
        call = calls.Call(function, [arguments], fresh, style.mode, reference, mutates)

        def run_seeded(arguments: tuple) -> Any:
            calls.seed(seed, self._device)
            return call.run(arguments)

        with with_changed_weights(reference, change):
            result = effects.observe(call, arguments, run_seeded)
        return replace(frozen_result(result), mutates=False)


def frozen_result(result: Result) -> Result:
    """Return a copy of a result that later calls cannot overwrite."""
    output, of_inputs, of_parameters = effects.host_copy((result.output, result.gradients, result.parameters))
    unchanged = dict.fromkeys(result.unchanged)  # only their places matter, and they may be a model's weights
    return replace(result, output=output, gradients=of_inputs, parameters=of_parameters, unchanged=unchanged)


def _unchanged(leaf: Any) -> Any:
    return leaf
