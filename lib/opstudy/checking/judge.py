"""Inside a worker: give each result on one input its status, and say what explains a wrong one."""

import contextlib
import functools
import json
import math
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opstudy.calling import arrays, calls, effects, gradients, trees
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch, is_wrong_argument_count
from opstudy.checking import answers
from opstudy.checking.answers import Answer, Findings
from opstudy.checking.perturbing import Change, Noise, swapped
from opstudy.checking.tolerances import Leeway
from opstudy.job import Job, Row
from opstudy.spec import NOT_CHECKED, EdgeCase
from opstudy.system.devices import Device

CallAgain = Callable[[str, int, Change | None], Result]  # takes a variant, a seed, and a change to its floats

REFERENCE = "reference"
_TF32 = "It is right with TF32 off: turn that off in setup, or give it a tolerance"
_WIDENING = (
    "It matches the reference in the inputs' own precision, so widening them to float64 explains this. "
    "State any default that follows the dtype, such as eps"
)
_TIME_IT = "To time it, give check= a function that tests what every draw must satisfy"
_RANDOM = f"Its output is random, and one seed does not give it the same draws. {_TIME_IT}"
_UNSEEDED = f"Its output is random, or follows a state that it keeps: equal inputs gave two results. {_TIME_IT}"


class Judge:
    """It holds the right answer for one input: the reference's, or else that of the first variant to give one."""

    def __init__(self, job: Job, edge: EdgeCase | None, device: Device, arguments: tuple, seed: int) -> None:
        self._job, self._edge, self._device, self._arguments, self.seed = job, edge, device, arguments, seed
        self._check = (edge and edge.check) or pickle.loads(job.check)
        self._parameters: tuple[str, Answer] | None = None  # for when the answer has no parameters of its own
        self._noise: Noise | None = None
        self.source, self.answer = "", None  # type: str, Answer | None
        self.raises: type[BaseException] | None = None

    def run_reference(self) -> None:
        self.source, self._reference = REFERENCE, pickle.loads(self._job.reference or b"")
        given = [*trees.leaves(self._arguments), *filter(arrays.is_tensor, trees.held_by(self._reference).values())]
        try:
            self.answer = answers.from_reference(self._call_reference, given, self._check)
        except (IndexError, ValueError, TypeError) as error:
            if not self._edge or is_wrong_argument_count(error):
                raise
            self.raises = type(error)
        except effects.InputChanged as change:
            raise RuntimeError(f"it {str(change).partition('. If')[0]}") from None

    def accept(self, name: str, result: Result) -> None:
        """Take a variant's result as the answer."""
        self.source, self.answer = name, self._as_answer(result)

    def verdict(self, name: str, result: Result, call_again: CallAgain) -> Row:
        """A row whose values are merely off has `is_off`, and may be timed."""
        if self._check is False:
            return {"status": NOT_CHECKED, "message": "not checked: check=False asks for times alone"}
        if not self.answer:
            row = {"status": "wrong", "message": f"returned a result, expected {getattr(self.raises, '__name__', '')}"}
            return row | {"checked_against": self.source, **self._side_by_side(result)}
        leeway, source = self._leeway(name), self.source
        found = self._findings(result, leeway, call_again)
        if not found.problem and result.parameters and not self.answer.result.parameters:
            source, found = self._judge_parameters(name, result, found)
        if problem := self._misplaced(result) or found.problem:
            is_off = bool(found.failed or callable(self._check)) and problem == found.problem
            explanation = self._explain(name, result, call_again) if is_off else ""
            against = "" if source == REFERENCE else f"disagrees with {source}: "
            row = {"status": "wrong", "message": against + problem + (explanation and f". {explanation}")}
            is_off = is_off and explanation != _UNSEEDED and math.isfinite(self.largest_error(result))
            return row | {"checked_against": source, "is_off": is_off, **self._side_by_side(result)}
        is_nothing = self.answer.result.output is None and not self.answer.result.changed
        if is_nothing or (not self._edge and self.answer.is_blank):
            found.unchecked.append(
                "it returns nothing and changes nothing" if is_nothing else "the answer is empty or NaN"
            )
        if found.unchecked:
            return {"status": NOT_CHECKED, "message": f"not checked: {found.unchecked[0]}"}
        notes = [self._agreement(name), *found.notes]
        if leeway.tolerance:
            notes.append(f"to its own tolerance of {leeway.tolerance:g}")
        elif leeway.autocast and not callable(self._check):
            notes.append(f"to {leeway.autocast}'s tolerance, for autocast")
        if unreached := [f"`{each}`" for each, gradient in result.parameters.items() if gradient is None]:
            notes.append(f"no gradient reaches {', '.join(unreached[:3])}{' and others' * (len(unreached) > 3)}")
        return {"status": "ok", "message": "; ".join(notes), "checked_against": self.source}

    def largest_error(self, result: Result) -> float:
        """Over the output and the inputs' gradients, or else over all that changed. NaN if it has no numbers."""
        with contextlib.suppress(Mismatch, ValueError, TypeError, RuntimeError):
            if self.answer:
                pairs = self.answer.pairs(result, outputs_only=not result.returns_nothing)
                return max((pair.largest_error() for pair in pairs), default=math.nan)
        return math.nan

    def metrics(self, result: Result) -> tuple[str, str]:
        """The values as JSON, and a note on each metric that raised."""
        values, notes = {}, []
        for name, metric in self._job.metrics.items() if self.answer else []:
            try:
                values[name] = float(pickle.loads(metric)(trees.on_host(result.output), self.answer.rounded))  # type: ignore[union-attr]
            except Exception as error:
                notes.append(f"; the metric {name} raised {type(error).__name__}: {error}")
        return json.dumps(values) if values else "", "".join(notes)

    def _findings(self, result: Result, leeway: Leeway, call_again: CallAgain) -> Findings:
        """The plain tolerance comes first, so that ordinary runs pay for nothing else."""
        assert self.answer
        answer, found = self.answer, self.answer.findings(result, leeway)
        if not found.problem or not (native := self._native):
            return found
        # x * 0.1 rounds 0.1 first, so no float32 result equals the float64 one. And draws follow the dtype.
        if self.source == REFERENCE and (self._check == "exact" or self._reference_is_random):
            answer = self._on_device if self._reference_is_random else native
            if not (other := answer.findings(result, leeway)).problem:
                return replace(other, notes=[*other.notes, *["under the same seed"] * self._reference_is_random])
            found = other if self._reference_is_random else found
        if found.failed and not callable(self._check):
            run = (
                self._call_reference
                if self.source == REFERENCE
                else functools.partial(call_again, self.source, self.seed)
            )
            self._noise = self._noise or Noise(native, run)
            if self._noise.explains(found.failed, [result, answer.result], leeway):
                place = found.failed[0].label.removesuffix(": ") or "its output"
                return replace(found, problem="", notes=[*found.notes, f"{place} is allowed its rounding noise"])
        return found

    def _judge_parameters(self, name: str, result: Result, found: Findings) -> tuple[str, Findings]:
        """The first variant that has parameters stands for their gradients."""
        own = Result(None, parameters=result.parameters)
        source, answer = self._parameters = self._parameters or (name, self._as_answer(own))
        other = answer.findings(own, self._leeway(name, source))
        other.notes += [f"its parameters' gradients are not checked, since {self.source} has none"] * (source == name)
        return source, replace(other, unchecked=found.unchecked, notes=found.notes + other.notes)

    def _agreement(self, name: str) -> str:
        if self.source in (REFERENCE, name):
            return "matches the reference" if self.source == REFERENCE else "not checked: there is no reference"
        return "agrees with " + ("the baseline" if self.source == self._job.baseline else self.source)

    def _leeway(self, name: str, source: str = "") -> Leeway:
        """The coarser of the variant's precision and its answer's."""
        both = [each for each in (name, source or self.source) if each in self._job.variants]
        autocast = min(filter(None, map(self._job.autocast_of, both)), default="")
        return Leeway(autocast, self._job.variants[name].tolerance)

    def _side_by_side(self, result: Result) -> Row:
        """For an edge case, what was expected and what came. The gradients are shown if the output was right."""
        if not self._edge:
            return {}
        if not (answer := self.answer):
            return {"expected": getattr(self.raises, "__name__", ""), "actual": trees.describe(result.output)}
        if result.gradients and answer.findings(result).problem.startswith("gradient"):
            answer, result = replace(answer, result=Result(answer.result.gradients)), Result(result.gradients)
        return {"expected": trees.describe(answer.rounded), "actual": trees.describe(result.output)}

    def _misplaced(self, result: Result) -> str:
        """A variant that leaves its output on the host has skipped a transfer."""
        if self._device.is_accelerator and any(map(arrays.is_tensor, trees.leaves(self._arguments))):
            for leaf in filter(arrays.is_tensor, trees.leaves((result.output, result.gradients))):
                if leaf.device.type != self._device.kind:
                    return f"output is on {leaf.device.type}, expected {self._device.kind}"
        return ""

    def _explain(self, name: str, result: Result, call_again: CallAgain) -> str:
        """Only what another call has shown."""
        assert self.answer
        # cuDNN rounds float32 to TF32 by default, which fails a float32 tolerance through no fault of the variant.
        if any((settings := self._device.tf32()).values()):
            self._device.set_tf32(dict.fromkeys(settings, False))
            try:
                if not self.answer.findings(call_again(name, self.seed, None), self._leeway(name)).problem:
                    return _TF32
            finally:
                self._device.set_tf32(settings)
        if callable(self._check):
            return ""
        if self.source == REFERENCE and self._native and not self._native.findings(result, self._leeway(name)).problem:
            return _WIDENING
        with contextlib.suppress(Exception):  # it is wrong already
            own = Answer(self._as_answer(result).result, "scaled")
            if not self._edge and own.findings(call_again(name, self.seed ^ 1, None)).problem:
                return _UNSEEDED if own.findings(call_again(name, self.seed, None)).problem else _RANDOM
        return ""

    def _as_answer(self, result: Result) -> Answer:
        output, inputs, parameters = effects.frozen((result.output, result.gradients, result.parameters))
        unchanged = dict.fromkeys(result.unchanged)  # only their places matter, and they may be a model's weights
        copy = replace(result, output=output, gradients=inputs, parameters=parameters, unchanged=unchanged)
        return Answer(copy, self._check)

    @functools.cached_property
    def _native(self) -> Answer | None:
        """The answer in the inputs' own precision. A reference need not take anything but float64."""
        if self.source != REFERENCE:
            return self.answer
        with contextlib.suppress(Exception):
            return Answer(self._call_reference(lambda leaf: leaf), self._check)
        return None

    @functools.cached_property
    def _reference_is_random(self) -> bool:
        if not self._native or (self._edge and callable(self._check)):
            return False
        other = self._call_reference(lambda leaf: leaf, self.seed ^ 1)
        return bool(replace(self._native, check="scaled").findings(other).problem)

    @functools.cached_property
    def _on_device(self) -> Answer:
        """A seed gives other draws on another device."""
        self._reference = calls.placed(pickle.loads(self._job.reference or b""), self._device)
        try:
            return Answer(self._call_reference(lambda leaf: leaf, device=self._device), self._check)
        finally:
            self._reference = pickle.loads(self._job.reference or b"")

    def _call_reference(self, change: Change, seed: int | None = None, device: Device | None = None) -> Result:
        """In the variants' mode, with its floats changed. Where a variant works in place, the reference may too."""
        job, reference = self._job, self._reference
        backward = bool(self._edge.backward if self._edge else job.backward)
        arguments = trees.rebuilt(calls.on_device(self._arguments, device) if device else self._arguments, change)
        function = (
            gradients.Backward(reference, self._edge and self._edge.upstream, reference) if backward else reference
        )
        mutates = any(variant.mutates for variant in job.variants.values())
        fresh = (gradients.copied if backward else trees.copied) if mutates else None
        mode = calls.inference_mode if job.in_inference and not backward else contextlib.nullcontext
        call = calls.Call(function, [arguments], fresh, mode, reference, mutates)

        def run(given: tuple) -> Any:
            calls.seed(self.seed if seed is None else seed, self._device)
            return call.run(given)

        with swapped(reference, change):
            result = effects.observe(call, arguments, run)
        return replace(self._as_answer(result).result, mutates=False)
