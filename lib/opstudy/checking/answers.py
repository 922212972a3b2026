"""Hold the right result of a call, and find how another result differs from it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opstudy.calling import arrays, opening, trees
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch
from opstudy.checking import aligning, pairing
from opstudy.checking.pairing import Kind, Part, PartMismatch
from opstudy.checking.tolerances import NO_LEEWAY, Difference, Leeway, Pair
from opstudy.spec import Function

_REAL_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class BadCheck(Exception):
    """A check function returned something that is neither a pass nor a failure."""


@dataclass
class Findings:
    """How a result differs from the answer."""

    problem: str = ""  # the first that was found; empty if the result is right
    failed_pairs: list[Pair] = field(default_factory=list)  # all that are wrong; empty if more than values differ
    difference: Difference | None = None  # if the problem lies in a pair of arrays
    reasons_unchecked: list[str] = field(default_factory=list)  # why the result as a whole is not checked
    notes: list[str] = field(default_factory=list)
    problem_kind: Kind | None = None  # of the part with the problem; None if only one of the two has that part

    @property
    def problem_is_in_gradient(self) -> bool:
        """Whether the problem is in a gradient that both results have."""
        return bool(self.problem) and self.problem_kind is not None and self.problem_kind.is_gradient

    def add_problem(self, problem: str, kind: Kind | None) -> None:
        """Record a problem, unless there is an earlier one."""
        if problem and not self.problem:
            self.problem, self.problem_kind = problem, kind


@dataclass(frozen=True)
class Answer:
    """The right result of a call, and the rule or the user's function by which others are checked against it.

    A reference runs in float64, so `dtypes` gives, by the id of each floating leaf of `result`, the dtype that a
    variant should return in its place.
    """

    result: Result
    check: str | Function
    dtypes: Mapping[int, str] = field(default_factory=dict)

    @functools.cached_property
    def rounded(self) -> Any:
        """The output, in the dtypes that a variant should return."""
        return trees.rebuilt(self.result.output, self._rounded_leaf)

    @property
    def is_blank(self) -> bool:
        """Whether it is empty or all NaN, so that any such result would pass."""
        leaves = trees.leaves((self.result.output, self.result.gradients, self.result.changed))
        return all(_is_empty_or_nan(leaf) for leaf in leaves if leaf is not None)

    def findings(self, result: Result, leeway: Leeway = NO_LEEWAY) -> Findings:
        """Compare every part of a result with the answer's. A variant's own tolerance overrides a check function."""
        findings = Findings()
        uses_function = callable(self.check) and not leeway.tolerance
        try:
            if uses_function:
                self._judge_output_by_function(findings, result)
            for part in pairing.parts(result, self.result, findings.notes, with_output=not uses_function):
                self._judge_part(findings, part, leeway, uses_function)
        except Mismatch as mismatch:
            kind = mismatch.kind if isinstance(mismatch, PartMismatch) else None
            findings.add_problem(str(mismatch), kind)
            findings.failed_pairs = []
        return findings

    def pairs(self, result: Result, *, outputs_only: bool = False) -> Iterator[Pair]:
        """Yield the numbers that both results have. `outputs_only` keeps the output and the inputs' gradients."""
        for part in pairing.parts(result, self.result, notes=[]):
            if part.kind.is_output_or_input_gradient or not outputs_only:
                yield from (pair for pair in self._pairs_of(part) if pair.is_numeric)

    def _judge_output_by_function(self, findings: Findings, result: Result) -> None:
        if result.output is None and result.returns_nothing and self.result.returns_nothing:
            return
        problem = self._run_check(trees.on_host(result.output), self.rounded)
        findings.add_problem(problem, Kind.OUTPUT)

    def _judge_part(self, findings: Findings, part: Part, leeway: Leeway, uses_function: bool) -> None:
        unreadable = [leaf for leaf in (part.actual, part.expected) if not opening.is_readable(leaf)]
        if unreadable:
            is_same_function = part.actual is part.expected and callable(part.actual)
            if not is_same_function:
                findings.reasons_unchecked.append(f"{part.label}a {type(unreadable[0]).__name__} cannot be opened")
        elif uses_function and part.kind.is_gradient:
            problem = self._run_check_on(part)
            if problem:
                findings.add_problem(part.label + problem, part.kind)
        else:
            self._judge_by_tolerance(findings, part, leeway, uses_function)

    def _judge_by_tolerance(self, findings: Findings, part: Part, leeway: Leeway, uses_function: bool) -> None:
        differences, failed = [], []
        try:
            for pair in self._pairs_of(part):
                difference = pair.difference(leeway)
                if difference:
                    differences.append(difference)
                    failed.append(pair)
        except Mismatch as mismatch:
            raise PartMismatch(str(mismatch), part.kind) from None
        except (TypeError, ValueError, RuntimeError) as error:
            findings.reasons_unchecked.append(
                f"{part.label}a {type(part.actual).__name__} cannot be compared ({error})"
            )
            return
        if not differences or (uses_function and self._function_accepts(part)):
            return
        if not findings.problem:
            findings.difference = differences[0]
        findings.add_problem(differences[0].text, part.kind)
        findings.failed_pairs += failed

    def _pairs_of(self, part: Part) -> Iterator[Pair]:
        dtype = self.dtypes.get(id(part.expected), "")
        with_attributes = part.kind.is_output_or_input_gradient
        return aligning.pairs(part.label, part.actual, part.expected, dtype, self._rule_for(part.kind), with_attributes)

    def _rule_for(self, kind: Kind) -> str:
        """Return the rule for one kind of part. Gradients are sums, which round even where the outputs are exact."""
        if kind is Kind.OUTPUT and isinstance(self.check, str):
            return self.check
        if kind is Kind.CHANGE and self.check == "exact":
            return "exact"
        return "scaled"

    def _function_accepts(self, part: Part) -> bool:
        """Return whether the check function passes a change. It was written for the output, but may suit that too."""
        try:
            return not self._run_check_on(part)
        except Exception:
            return False

    def _run_check_on(self, part: Part) -> str:
        return self._run_check(trees.on_host(part.actual), self._rounded_leaf(part.expected))

    def _run_check(self, actual: Any, expected: Any) -> str:
        """Call the user's check function. Return why it failed, or an empty text if it passed."""
        assert callable(self.check)
        try:
            outcome = self.check(actual, expected)
        except AssertionError as error:
            return str(error).strip() or "the check failed"
        if outcome is None:
            return ""
        is_one_boolean = arrays.dtype_name(outcome) == "bool" and arrays.to_numpy(outcome).size == 1
        if not is_one_boolean:
            raise BadCheck(f"check must return True, False or None, not a {type(outcome).__name__}")
        return "" if outcome else "the check returned False"

    def _rounded_leaf(self, leaf: Any) -> Any:
        if id(leaf) in self.dtypes:
            return arrays.cast(leaf, self.dtypes[id(leaf)])
        return leaf


def _is_empty_or_nan(leaf: Any) -> bool:
    for values in map(arrays.to_numpy, arrays.dense_parts(leaf)):
        if not values.size:
            continue
        # The first value nearly always settles it, which spares a pass over the rest.
        is_all_nan = values.dtype.kind in "fc" and np.isnan(values.flat[0]) and np.isnan(values).all()
        if not is_all_nan:
            return False
    return True


def from_reference(run: Callable[[trees.Change], Result], input_arrays: list[Any], check: str | Function) -> Answer:
    """Return the answer of a reference that runs in float64, with the dtypes that a variant should return.

    `run` calls the reference with a change applied to its arrays. `input_arrays` are its inputs and weights.
    """
    input_dtypes = list(dict.fromkeys(arrays.dtype_name(leaf) for leaf in input_arrays if arrays.is_floating(leaf)))
    widened = run(_widened)
    dtype_source = widened
    if len(input_dtypes) > 1:  # only the reference knows which of several precisions comes out
        with contextlib.suppress(RuntimeError):  # a module need not take inputs of another precision than its own
            dtype_source = run(lambda leaf: leaf)

    source_leaves = _all_leaves(dtype_source)
    dtypes = {}
    for path, leaf in _all_leaves(widened).items():
        if arrays.is_floating(leaf):
            returned_dtype = arrays.dtype_name(source_leaves.get(path, leaf))
            dtypes[id(leaf)] = _dtype_without_widening(returned_dtype, input_dtypes)
    return Answer(widened, check, dtypes)


def _all_leaves(result: Result) -> dict[trees.Path, Any]:
    return trees.flatten((result.output, result.gradients, result.parameters, result.changed))


def _widened(leaf: Any) -> Any:
    if not arrays.is_floating(leaf):
        return leaf
    is_complex = arrays.dtype_name(leaf).startswith("complex")
    return arrays.cast(leaf, "complex128" if is_complex else "float64")


def _dtype_without_widening(returned_dtype: str, input_dtypes: list[str]) -> str:
    """Return the dtype that the reference would have returned, had its inputs not been widened."""
    is_wide = returned_dtype in ("float64", "complex128")
    if not is_wide or not input_dtypes or returned_dtype in input_dtypes:
        return returned_dtype
    if returned_dtype == "float64":
        return _REAL_DTYPES.get(input_dtypes[0], input_dtypes[0])  # the `abs` of complex64 is float32
    if "float64" in input_dtypes:
        return "complex128"
    if input_dtypes == ["complex32"]:
        return "complex32"
    return "complex64"
