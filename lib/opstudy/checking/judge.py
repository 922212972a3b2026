"""Hold the right answer for one input, and give each variant's result on it a status."""

import contextlib
import functools
import json
import math
import pickle
from collections.abc import Callable
from dataclasses import replace

from opstudy.calling import arrays, trees
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch, is_wrong_argument_count
from opstudy.calling.snapshots import REMEDY, InputChanged
from opstudy.calling.trees import Change
from opstudy.checking import explanations
from opstudy.checking.answers import Answer, Findings
from opstudy.checking.reference import Reference, frozen_result
from opstudy.checking.rounding import Rounding
from opstudy.checking.tolerances import Leeway
from opstudy.job import Job
from opstudy.records import Outcome
from opstudy.spec import EdgeCase
from opstudy.system.devices import Device

# Calls a variant again on the judge's input. It takes the variant's name, a seed, and a change to all its floats.
CallAgain = Callable[[str, int, Change | None], Result]

REFERENCE = "reference"
_MOST_PARAMETERS_NAMED = 3


def not_checked(reason: str) -> Outcome:
    return Outcome("not checked", f"not checked: {reason}")


def leeway_of(job: Job, name: str, source: str) -> Leeway:
    """Return a variant's tolerance, and the coarser of the autocast dtypes of the variant and of its answer."""
    variants = [variant for variant in (name, source) if variant in job.variants]
    dtypes = [dtype for dtype in map(job.autocast_of, variants) if dtype]
    return Leeway(min(dtypes, default=""), job.variants[name].tolerance)  # bfloat16 sorts before float16


class Judge:
    """The answer comes from `run_reference`, or else from the first variant whose result is given to `accept`."""

    def __init__(self, job: Job, edge_case: EdgeCase | None, device: Device, arguments: tuple, seed: int) -> None:
        self._job = job
        self._edge_case = edge_case
        self._device = device
        self._arguments = arguments
        self._check = edge_case.check if edge_case and edge_case.check else pickle.loads(job.check)
        self._reference: Reference | None = None
        self._rounding: Rounding | None = None
        # For when the answer has no parameters: the first variant that has some, and their gradients.
        self._parameter_answer: tuple[str, Answer] | None = None
        self.seed = seed
        self.source = ""  # REFERENCE, or the variant that gave the answer
        self.answer: Answer | None = None
        self.expected_error: type[BaseException] | None = None  # if the reference refuses an edge case

    def run_reference(self) -> None:
        self.source = REFERENCE
        self._reference = Reference(self._job, self._edge_case, self._device, self._arguments, self.seed, self._check)
        try:
            self.answer = self._reference.in_float64()
        except (IndexError, ValueError, TypeError) as error:
            if not self._edge_case or is_wrong_argument_count(error):
                raise
            self.expected_error = type(error)
        except InputChanged as change:
            has_other_remedy = change.remedy != REMEDY  # a reference cannot be given mutates=True
            raise RuntimeError(f"it {change if has_other_remedy else change.what}") from None

    def accept(self, name: str, result: Result) -> None:
        """Take a variant's result as the answer."""
        self.source = name
        self.answer = Answer(frozen_result(result), self._check)

    def outcome(self, name: str, result: Result, call_again: CallAgain) -> Outcome:
        """Compare a variant's result with the answer."""
        if self._check is False:
            return not_checked("check=False asks for times alone")
        answer = self.answer
        if not answer:
            error = getattr(self.expected_error, "__name__", "")
            outcome = Outcome("wrong", f"returned a result, expected {error}", self.source)
            return replace(outcome, expected=error, actual=trees.describe(result.output))

        source = self.source
        answer = self._for_variant(answer, name)
        findings = self._compare(answer, result, name, call_again)
        if not findings.problem and result.parameters and not answer.result.parameters:
            source, findings = self._compare_parameters(name, result, findings)
        misplaced = self._misplaced_output(result)
        if misplaced or findings.problem:
            outcome = self._wrong(misplaced or findings.problem, source, answer, result)
            if not misplaced and (findings.failed_pairs or callable(answer.check)):
                explanation = self._explanation(name, answer, result, findings, call_again)
                return self._explained(outcome, explanation, result)
            return outcome
        reason = self._why_nothing_could_fail(answer, findings)
        if reason:
            return not_checked(reason)
        return Outcome("ok", "; ".join(self._notes(name, result, findings)), self.source)

    def largest_error(self, result: Result) -> float:
        """Return the largest error in the output and the inputs' gradients, or else in all that changed.

        It is NaN if there are no numbers to compare.
        """
        with contextlib.suppress(Mismatch, ValueError, TypeError, RuntimeError):
            if self.answer:
                pairs = self.answer.pairs(result, outputs_only=not result.returns_nothing)
                return max((pair.largest_error() for pair in pairs), default=math.nan)
        return math.nan

    def metrics(self, result: Result) -> tuple[str, str]:
        """Return the values of the user's metrics as JSON, and a note on each metric that raised."""
        if not self.answer:
            return "", ""
        values = {}
        notes = ""
        for name, metric in self._job.metrics.items():
            try:
                values[name] = float(pickle.loads(metric)(trees.on_host(result.output), self.answer.rounded))
            except Exception as error:
                notes += f"; the metric {name} raised {type(error).__name__}: {error}"
        return json.dumps(values) if values else "", notes

    def _for_variant(self, answer: Answer, name: str) -> Answer:
        """Return the answer with the variant's own check, if it has one."""
        own_check = self._job.variants[name].check
        return replace(answer, check=pickle.loads(own_check)) if own_check else answer

    def _compare(self, answer: Answer, result: Result, name: str, call_again: CallAgain) -> Findings:
        leeway = self._leeway(name)
        if not callable(answer.check) or leeway.tolerance:
            leeway = replace(leeway, rounding=self._rounding_errors(call_again))
        findings = answer.findings(result, leeway)
        reference = self._reference
        if not findings.problem or not reference or not reference.in_input_precision:
            return findings
        stock = reference.in_input_precision
        if reference.is_random:  # random draws follow the dtype and the device
            leeway = replace(leeway, rounding=Rounding(stock, lambda: stock, reference.call))
            findings = replace(reference.on_device, check=answer.check).findings(result, leeway)
            return replace(findings, notes=[*findings.notes, "under the same seed"])
        if answer.check == "exact":  # x * 0.1 rounds 0.1 first, so no float32 result equals the rounded float64 one
            without_widening = replace(stock, check="exact").findings(result, leeway)
            return findings if without_widening.problem else without_widening
        return findings

    def _rounding_errors(self, call_again: CallAgain) -> Rounding:
        assert self.answer
        if not self._rounding:
            answer, reference = self.answer, self._reference
            if reference:
                self._rounding = Rounding(answer, reference.repeatable_in_input_precision, reference.call)
            else:
                self._rounding = Rounding(answer, lambda: answer, functools.partial(call_again, self.source, self.seed))
        return self._rounding

    def _compare_parameters(self, name: str, result: Result, findings: Findings) -> tuple[str, Findings]:
        """Compare the parameters' gradients with those of the first variant that has any. Return its name too."""
        gradients = Result(None, parameters=result.parameters)
        if not self._parameter_answer:
            self._parameter_answer = name, Answer(frozen_result(gradients), self._check)
        source, answer = self._parameter_answer
        of_parameters = self._for_variant(answer, name).findings(gradients, self._leeway(name, source))
        notes = findings.notes + of_parameters.notes
        if source == name:
            notes.append(f"its parameters' gradients are not checked, since {self.source} has none")
        return source, replace(of_parameters, reasons_unchecked=findings.reasons_unchecked, notes=notes)

    def _leeway(self, name: str, source: str = "") -> Leeway:
        return leeway_of(self._job, name, source or self.source)

    def _misplaced_output(self, result: Result) -> str:
        """Return a message if the output is not on the accelerator, since the variant has then skipped a transfer."""
        if self._device.is_accelerator and any(map(arrays.is_tensor, trees.leaves(self._arguments))):
            for leaf in trees.leaves((result.output, result.gradients)):
                if arrays.is_tensor(leaf) and leaf.device.type != self._device.kind:
                    return f"output is on {leaf.device.type}, expected {self._device.kind}"
        return ""

    def _wrong(self, problem: str, source: str, answer: Answer, result: Result) -> Outcome:
        """Return a `wrong` outcome. That of an edge case also shows what was expected and what came."""
        message = problem if source == REFERENCE else f"disagrees with {source}: {problem}"
        if not self._edge_case:
            return Outcome("wrong", message, source)
        if result.gradients and answer.findings(result).problem_is_in_gradient:
            answer = replace(answer, result=Result(answer.result.gradients))
            result = Result(result.gradients)
        expected, actual = trees.describe(answer.rounded), trees.describe(result.output)
        is_only_shapes = expected.startswith("shape") and actual.startswith("shape")
        if is_only_shapes and (expected == actual or callable(answer.check)):  # they would hide the real reason
            return Outcome("wrong", message, source)
        return Outcome("wrong", message, source, expected=expected, actual=actual)

    def _explained(self, wrong: Outcome, explanation: str, result: Result) -> Outcome:
        """Add an explanation to the outcome of a result whose structure is right, and say whether to time it."""
        message = f"{wrong.message}. {explanation}" if explanation else wrong.message
        is_repeatable = explanation not in (explanations.UNSEEDED, explanations.UNWRITTEN)
        only_values_differ = is_repeatable and math.isfinite(self.largest_error(result))
        return replace(wrong, message=message, only_values_differ=only_values_differ)

    def _explanation(self, name: str, answer: Answer, result: Result, findings: Findings, call_again: CallAgain) -> str:
        leeway = self._leeway(name)
        repeat = functools.partial(call_again, name, self.seed, None)
        if explanations.is_right_without_tf32(self._device, answer, replace(leeway, rounding=self._rounding), repeat):
            return explanations.TF32
        if callable(answer.check) and not leeway.tolerance:
            return ""
        if not self._edge_case:
            if explanations.leaves_memory_unwritten(answer, result, repeat):
                return explanations.UNWRITTEN
            if randomness := explanations.randomness(result, self.seed, lambda seed: call_again(name, seed, None)):
                return randomness
        if leeway.tolerance and findings.failed_pairs:
            return explanations.tolerance_that_passes(findings.failed_pairs)
        return ""

    def _why_nothing_could_fail(self, answer: Answer, findings: Findings) -> str:
        if findings.reasons_unchecked:
            return findings.reasons_unchecked[0]
        if answer.result.output is None and not answer.result.changed:
            return "it returns nothing and changes nothing"
        if not self._edge_case and answer.is_blank:
            return "the answer is empty or NaN"
        return ""

    def _notes(self, name: str, result: Result, findings: Findings) -> list[str]:
        """Return the parts of the message for a result that is right."""
        notes = [self._agreement(name), *findings.notes]
        leeway = self._leeway(name)
        if self._job.variants[name].check:
            notes.append("by its own check")
        elif leeway.tolerance:
            notes.append(f"to its own tolerance of {leeway.tolerance:g}")
        elif leeway.autocast and not callable(self._check):
            notes.append(f"to {leeway.autocast}'s tolerance, for autocast")
        unreached = [f"`{parameter}`" for parameter, gradient in result.parameters.items() if gradient is None]
        if len(unreached) > _MOST_PARAMETERS_NAMED:
            notes.append(f"no gradient reaches {', '.join(unreached[:_MOST_PARAMETERS_NAMED])} and others")
        elif unreached:
            notes.append(f"no gradient reaches {', '.join(unreached)}")
        return notes

    def _agreement(self, name: str) -> str:
        if self.source == REFERENCE:
            return "matches the reference"
        if self.source == name:
            return "not checked: there is no reference"
        if self.source == self._job.baseline:
            return "agrees with the baseline"
        return f"agrees with {self.source}"
