"""Try one variation: get the right answer for it, and judge a variant by that."""

import contextlib
import functools
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from opstudy.calling import trees
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch, exit_if_device_is_lost
from opstudy.calling.snapshots import InputChanged
from opstudy.calling.trees import Change
from opstudy.checking import answers, new_memory
from opstudy.checking.answers import Answer, Findings
from opstudy.checking.judge import leeway_of
from opstudy.checking.reference import frozen_result
from opstudy.checking.rounding import Rounding
from opstudy.checking.tolerances import Difference, Leeway, Pair
from opstudy.checking.varying import literals
from opstudy.checking.varying.caller import Caller
from opstudy.checking.varying.data import Data
from opstudy.checking.varying.variation import Variation
from opstudy.records import VariedStatus

# A tolerance or a check that was chosen for the user's values says nothing of values on another scale.
_OTHER_SCALES = ("large", "tiny", "shifted")
_SATURATING = ("large", "shifted")
_KINKS = ("ties", "zeros")  # where more than one gradient is right
_TOLERANCE_FOR_NAN = 2.0**-7
_VANISHING = 2.0**-30  # of the usual scale: what float64 leaves of terms that cancel


@dataclass(frozen=True)
class Standard:
    """How the right answers for one base are got."""

    widens: bool  # whether the reference or the baseline runs in float64
    usual_scales: Mapping[str, float] = field(default_factory=dict)  # of each pair, on the base
    is_usually_finite: bool = False  # the answer for the base has no NaN and no infinity


@dataclass(frozen=True)
class Verdict:
    status: VariedStatus
    problem: str = ""
    difference: Difference | None = None
    severity: float = 0  # the largest error as a share of the value and the scale; infinite if it gave NaN or infinity


class Trial:
    """Making one calls the reference, or else the baseline. `answer` is None if the variation does not count."""

    def __init__(self, caller: Caller, variation: Variation, standard: Standard) -> None:
        self.variation = variation
        self._caller = caller
        self.standard = standard
        self._job = caller.job
        self.answer: Answer | None = None
        try:
            answer = self._right_answer()
            if self._counts(answer):
                self.answer = answer
        except BaseException as error:  # the input is not valid
            exit_if_device_is_lost(caller.device.synchronize, error)

    def as_standard(self) -> Standard:
        """Return the standard for the variations of this input."""
        assert self.answer
        pairs = list(self.answer.pairs(self.answer.result))
        scales = {pair.label: pair.scale for pair in pairs}
        return Standard(self.standard.widens, scales, all(pair.is_expected_finite for pair in pairs))

    def verdict(self, name: str, *, fills_memory: bool, is_rough: bool = False) -> Verdict:
        """Call a variant, and judge it. A rough verdict spares the calls that measure rounding errors."""
        assert self.answer
        filling = new_memory.filled_with_nan(self.answer.result.output) if fills_memory else contextlib.nullcontext()
        try:
            with filling:
                result = self._caller.call_variant(name, self.variation)
        except InputChanged as change:
            return Verdict("wrong", f"it {change.what}", severity=1)
        except Mismatch as mismatch:
            return Verdict("wrong", str(mismatch), severity=1)
        except BaseException as error:
            exit_if_device_is_lost(self._caller.device.synchronize, error)
            return Verdict("refused", f"{type(error).__name__}: {error}")
        try:
            return self._judged(name, result, is_rough)
        except Exception as error:
            return Verdict("left out", f"the check raised {type(error).__name__}: {error}")

    @functools.cached_property
    def input_text(self) -> str:
        return literals.text(self.variation.data)

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the standard gives another answer under another seed."""
        if not self._stock:
            return False
        again = self._caller.call_standard(self.variation, seed=self._job.seed ^ 1)
        return bool(replace(self._stock, check="scaled").findings(again).problem)

    def _right_answer(self) -> Answer:
        check = pickle.loads(self._job.check)
        if not self.standard.widens:
            return Answer(self._call_standard(None), check)
        inputs = [*trees.leaves(self.variation.data.arguments), *self._caller.weights_by_dtype]
        return answers.from_reference(self._call_standard, inputs, check)

    def _call_standard(self, change: Change | None) -> Result:
        return frozen_result(self._caller.call_standard(self.variation, change))

    def _counts(self, answer: Answer) -> bool:
        if self.variation.kind == "nan" or not self.standard.is_usually_finite:
            return True
        return all(pair.is_expected_finite for pair in answer.pairs(answer.result))

    @functools.cached_property
    def _stock(self) -> Answer | None:
        """The standard's answer in the input's own precision."""
        assert self.answer
        if not self.standard.widens:
            return self.answer
        with contextlib.suppress(Exception):  # a reference may take nothing but float64
            return Answer(self._call_standard(None), self.answer.check)
        return None

    @functools.cached_property
    def _rounding(self) -> Rounding:
        assert self.answer
        return Rounding(self.answer, lambda: self._stock, self._call_standard)

    def _judged(self, name: str, result: Result, is_rough: bool) -> Verdict:
        assert self.answer
        kind, variant = self.variation.kind, self._job.variants[name]
        check = pickle.loads(variant.check) if variant.check else self.answer.check
        leeway = leeway_of(self._job, name, self._caller.source)
        if kind == "nan":
            leeway = replace(leeway, tolerance=max(leeway.tolerance, _TOLERANCE_FOR_NAN))
            findings = replace(self.answer, check="scaled").findings(result, leeway)
            return _verdict("differs", findings) if findings.problem else Verdict("ok")
        if kind == "calls" and not result.changed:
            return Verdict("left out", "it keeps no state, and the standard does")

        leeway = replace(leeway, usual_scales=self.standard.usual_scales, may_saturate=kind in _SATURATING)
        findings = self._findings(result, check, leeway if is_rough else replace(leeway, rounding=self._rounding))
        if not findings.problem:
            return Verdict("ok")
        wrong = _verdict("wrong", findings)
        is_approximate = leeway.is_approximate or bool(variant.check)
        need_only_be_finite = is_approximate and kind in _OTHER_SCALES
        if findings.problem_is_in_gradient:
            need_only_be_finite |= kind in _KINKS or all(map(self._vanishes, findings.failed_pairs))
        if need_only_be_finite and findings.failed_pairs and math.isfinite(wrong.severity):
            return Verdict("ok")
        if kind == "dims" and not findings.failed_pairs:
            return _verdict("refused", findings)  # it was written for fewer dims, and that shows
        if check != "exact" and _only_breaks_ties_otherwise(findings, self.variation.data):
            return replace(wrong, status="differs", problem="it picks another of several equal values")
        return wrong

    def _vanishes(self, pair: Pair) -> bool:
        """Return whether all that is due is zero, as the gradient of a softmax's sum is. Any rounding then shows."""
        return bool(np.abs(pair.expected).max() <= _VANISHING * self.standard.usual_scales.get(pair.label, 0))

    def _findings(self, result: Result, check: object, leeway: Leeway) -> Findings:
        """Return what the rule finds. A check function can excuse that, and so can the stock code's failing it too."""
        assert self.answer
        rule = check if isinstance(check, str) else "scaled"
        findings = replace(self.answer, check=rule).findings(result, leeway)
        if not findings.problem:
            return findings
        if callable(check) and not leeway.tolerance:
            by_function = replace(self.answer, check=check)
            if not by_function.findings(result).problem or (
                self._stock and by_function.findings(self._stock.result).problem
            ):
                return Findings()
        if rule == "exact" and self._stock and not replace(self._stock, check=rule).findings(result, leeway).problem:
            return Findings()  # x * 0.1 rounds 0.1 first, so no float32 result equals the rounded float64 one
        return findings


def _verdict(status: VariedStatus, findings: Findings) -> Verdict:
    severity = max((pair.tolerance_needed() if pair.is_numeric else 1 for pair in findings.failed_pairs), default=1)
    return Verdict(status, findings.problem, findings.difference, severity)


def _only_breaks_ties_otherwise(findings: Findings, data: Data) -> bool:
    """Return whether all that differs is indices, which point at equal values of an argument."""
    return bool(findings.failed_pairs) and all(
        any(_point_at_equal_values(pair, slot.values) for slot in data.slots.values()) for pair in findings.failed_pairs
    )


def _point_at_equal_values(pair: Pair, values: np.ndarray) -> bool:
    if pair.actual.dtype.kind not in "iu" or pair.actual_dtype != pair.expected_dtype or pair.actual.min() < 0:
        return False
    for axis in (*range(values.ndim), None):
        with contextlib.suppress(IndexError, ValueError):  # they are no indices along this axis
            actual, expected = (_pointed_at(values, indices, axis) for indices in (pair.actual, pair.expected))
            if np.array_equal(actual, expected):
                return True
    return False


def _pointed_at(values: np.ndarray, indices: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return values.reshape(-1)[indices]
    return np.take_along_axis(values, indices if indices.ndim == values.ndim else np.expand_dims(indices, axis), axis)
