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
from opstudy.checking.noise import Noise
from opstudy.checking.reference import Reference, frozen_result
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


class Judge:
    """The answer comes from `run_reference`, or else from the first variant whose result is given to `accept`."""

    def __init__(self, job: Job, edge_case: EdgeCase | None, device: Device, arguments: tuple, seed: int) -> None:
        self._job = job
        self._edge_case = edge_case
        self._device = device
        self._arguments = arguments
        self._check = edge_case.check if edge_case and edge_case.check else pickle.loads(job.check)
        self._reference: Reference | None = None
        self._noise: Noise | None = None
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
        findings = self._compare(answer, result, self._leeway(name), call_again)
        if not findings.problem and result.parameters and not answer.result.parameters:
            source, findings = self._compare_parameters(name, result, findings)
        misplaced = self._misplaced_output(result)
        if misplaced or findings.problem:
            outcome = self._wrong(misplaced or findings.problem, source, answer, result)
            if not misplaced and (findings.failed_pairs or callable(self._check)):
                return self._explained(outcome, name, answer, result, call_again)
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

    @property
    def _answer_in_input_precision(self) -> Answer | None:
        return self._reference.in_input_precision if self._reference else self.answer

    def _compare(self, answer: Answer, result: Result, leeway: Leeway, call_again: CallAgain) -> Findings:
        """Compare by the plain tolerance. Only if that fails, try the costlier reasons why a result may be right."""
        findings = answer.findings(result, leeway)
        if not findings.problem:
            return findings
        in_input_precision = self._answer_in_input_precision
        if not in_input_precision:
            return findings
        if self._reference and self._reference.is_random:  # random draws follow the dtype and the device
            answer = self._reference.on_device
            findings = answer.findings(result, leeway)
            if not findings.problem:
                return replace(findings, notes=[*findings.notes, "under the same seed"])
        elif self._reference and self._check == "exact":
            # x * 0.1 rounds 0.1 first, so no float32 result equals the rounded float64 one.
            answer = in_input_precision
            without_widening = answer.findings(result, leeway)
            if not without_widening.problem:
                return without_widening
        if findings.failed_pairs and not callable(self._check):
            noise = self._rounding_noise(in_input_precision, call_again)
            if noise.explains(findings.failed_pairs, [result, answer.result], leeway):
                place = findings.failed_pairs[0].label.removesuffix(": ") or "its output"
                note = f"{place} misses the usual tolerance, but by no more than rounding can explain"
                return replace(findings, problem="", notes=[*findings.notes, note])
        return findings

    def _rounding_noise(self, answer: Answer, call_again: CallAgain) -> Noise:
        if not self._noise:
            if self._reference:
                self._noise = Noise(answer, self._reference.call)
            else:
                self._noise = Noise(answer, functools.partial(call_again, self.source, self.seed))
        return self._noise

    def _compare_parameters(self, name: str, result: Result, findings: Findings) -> tuple[str, Findings]:
        """Compare the parameters' gradients with those of the first variant that has any. Return its name too."""
        gradients = Result(None, parameters=result.parameters)
        if not self._parameter_answer:
            self._parameter_answer = name, Answer(frozen_result(gradients), self._check)
        source, answer = self._parameter_answer
        of_parameters = answer.findings(gradients, self._leeway(name, source))
        notes = findings.notes + of_parameters.notes
        if source == name:
            notes.append(f"its parameters' gradients are not checked, since {self.source} has none")
        return source, replace(of_parameters, reasons_unchecked=findings.reasons_unchecked, notes=notes)

    def _leeway(self, name: str, source: str = "") -> Leeway:
        """Return a variant's tolerance, and the coarser of the autocast dtypes of the variant and of its answer."""
        variants = [variant for variant in (name, source or self.source) if variant in self._job.variants]
        dtypes = [dtype for dtype in map(self._job.autocast_of, variants) if dtype]
        return Leeway(min(dtypes, default=""), self._job.variants[name].tolerance)  # bfloat16 sorts before float16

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
        return Outcome("wrong", message, source, expected=expected, actual=actual)

    def _explained(self, wrong: Outcome, name: str, answer: Answer, result: Result, call_again: CallAgain) -> Outcome:
        """Add an explanation to the outcome of a result whose structure is right, and say whether to time it."""
        explanation = self._explanation(name, answer, result, call_again)
        message = f"{wrong.message}. {explanation}" if explanation else wrong.message
        only_values_differ = explanation != explanations.UNSEEDED and math.isfinite(self.largest_error(result))
        return replace(wrong, message=message, only_values_differ=only_values_differ)

    def _explanation(self, name: str, answer: Answer, result: Result, call_again: CallAgain) -> str:
        leeway = self._leeway(name)
        if explanations.is_right_without_tf32(self._device, answer, leeway, lambda: call_again(name, self.seed, None)):
            return explanations.TF32
        if callable(self._check):
            return ""
        without_widening = self._reference.in_input_precision if self._reference else None
        if without_widening and not without_widening.findings(result, leeway).problem:
            return explanations.WIDENING
        if self._edge_case:
            return ""
        return explanations.randomness(result, self.seed, lambda seed: call_again(name, seed, None))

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
        if leeway.tolerance:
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
