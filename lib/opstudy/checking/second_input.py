"""Check each variant on other values of the same shapes, which no constant and no cache by shape can follow."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from opstudy.calling import arrays, calls, trees
from opstudy.calling.case import Inputs
from opstudy.calling.effects import Result
from opstudy.checking.checker import Checker
from opstudy.checking.judge import Judge, not_checked
from opstudy.checking.perturbing import made_up, with_halved_integers
from opstudy.checking.tolerances import Leeway
from opstudy.records import Check, Outcome

_STALE = "its output does not follow its input: other values gave the same result"


@dataclass(frozen=True)
class _SecondInput:
    inputs: Inputs
    judge: Judge
    varied: list[int]  # the positions of the arguments that differ from the first input's
    is_from_setup: bool  # made-up values may break what a variant relies on


@dataclass(frozen=True)
class _Attempt:
    """One call of a variant on another input."""

    result: Result
    outcome: Outcome
    max_error: float


def check(checker: Checker, checks: dict[str, Check]) -> dict[str, Check]:
    """Check the variants that are right so far on one more input, whose answer differs from the first's."""
    passed = {name: first for name, first in checks.items() if first.outcome.status == "ok"}
    if not passed:
        return {}
    first_fingerprints = [trees.fingerprint(argument) for argument in checker.first_arguments]
    answer_stayed_the_same = False
    for number, (arguments, is_from_setup) in enumerate(_candidates(checker), 1):
        fingerprints = [trees.fingerprint(argument) for argument in calls.first_arguments(arguments)]
        varied = [position for position, value in enumerate(fingerprints) if value != first_fingerprints[position]]
        judge = checker.judge_for(arguments, number, f"candidate {number}") if varied else None
        if not judge:
            continue
        if not _answers_differ(checker.judge, judge):
            answer_stayed_the_same = True
            continue
        second = _SecondInput(checker.case.place(arguments), judge, varied, is_from_setup)
        return {name: _check_variant(checker, name, first, second) for name, first in passed.items()}
    return _without_second_input(checker, passed, answer_stayed_the_same)


def _candidates(checker: Checker) -> Iterator[tuple[tuple, bool]]:
    """Yield what setup gave under another seed, and then made-up values. Each comes with whether it is setup's."""
    from_setup = checker.other_arguments
    checker.other_arguments = None  # so that it is freed before more are made
    if from_setup is not None and _shapes(calls.first_arguments(from_setup)) == _shapes(checker.first_arguments):
        yield from_setup, True
    del from_setup
    yield _with_pools(checker, made_up(checker.first_arguments, 0.5, seed=1)), False
    yield _with_pools(checker, made_up(checker.first_arguments, 0.5, seed=2, rotate=True)), False
    yield _with_pools(checker, with_halved_integers(checker.first_arguments)), False


def _shapes(arguments: tuple) -> dict[trees.Path, Any]:
    return {path: getattr(leaf, "shape", None) for path, leaf in trees.flatten(arguments).items()}


def _with_pools(checker: Checker, arguments: tuple) -> tuple:
    return calls.with_pools(arguments, like=checker.case.inputs.on_host)


def _answers_differ(first: Judge, second: Judge) -> bool:
    assert first.answer and second.answer
    any_precision = Leeway(tolerance=sys.float_info.min)
    findings = replace(second.answer, check="scaled").findings(first.answer.result, any_precision)
    return bool(findings.problem or findings.reasons_unchecked)


def _without_second_input(checker: Checker, passed: dict[str, Check], answer_stayed_the_same: bool) -> dict[str, Check]:
    source = checker.judge.source
    if answer_stayed_the_same and not any(_holds(checker, source, argument) for argument in checker.first_arguments):
        outcome = not_checked("the answer does not depend on the input")
        return {name: replace(first, outcome=outcome) for name, first in passed.items()}
    if any(map(arrays.is_array, trees.leaves(checker.first_arguments))):
        return {
            name: _with_note(first, "it was checked on one input only, since no second one could be made")
            for name, first in passed.items()
        }
    return {}


def _check_variant(checker: Checker, name: str, first: Check, second: _SecondInput) -> Check:
    attempt = _attempt(checker, name, second.judge, second.inputs)
    if not attempt or attempt.outcome.status != "wrong":
        return first
    if _has_prepared_function(checker, name) or _has_prepared_function(checker, checker.judge.source):
        return _check_one_argument_at_a_time(checker, name, first, second, attempt)
    return _failed(first, attempt, second.is_from_setup)


def _check_one_argument_at_a_time(
    checker: Checker, name: str, first: Check, second: _SecondInput, on_all: _Attempt
) -> Check:
    """Find which arguments a prepared function ignores. A prepare step may fairly pack a weight once."""
    second_arguments = calls.first_arguments(second.inputs.on_host)
    ignored = []
    for position in second.varied:
        arguments = list(checker.first_arguments)
        arguments[position] = second_arguments[position]
        mixed = _with_pools(checker, tuple(arguments))
        judge = checker.judge_for(mixed, 0, f"only argument {position} varied")
        attempt = _attempt(checker, name, judge, checker.case.place(mixed)) if judge else None
        can_tell = judge and attempt and _answers_differ(checker.judge, judge)
        if not attempt or not can_tell or attempt.result.fingerprint == first.fingerprint:
            ignored.append(position)
        elif attempt.outcome.status == "wrong":
            return _failed(first, attempt, second.is_from_setup)
    if not ignored:
        return first

    first = replace(first, keeps_input=True)
    function = checker.case.calls[name].users_function
    listed = " and ".join(f"`{calls.argument_name(function, position)}`" for position in ignored)
    main_position = second.varied[0]  # the first argument is usually the data, and the others weights
    main_argument = checker.first_arguments[main_position]
    is_held = _holds(checker, name, main_argument) or _holds(checker, checker.judge.source, main_argument)
    if main_position not in ignored or (is_held and ignored != second.varied):
        return _with_note(first, f"{listed} was not varied, since prepare kept it")
    if ignored == second.varied and not is_held:
        return _failed(first, on_all, second.is_from_setup)
    return replace(first, outcome=not_checked(f"its output does not follow {listed}"))


def _attempt(checker: Checker, name: str, judge: Judge, inputs: Inputs) -> _Attempt | None:
    """Return None if the variant raises. It need not take every input, as when it was built for the first one."""
    try:
        result = checker.observe(name, inputs, judge.seed)
        outcome = judge.outcome(name, result, checker.caller(inputs))
        return _Attempt(result, outcome, judge.largest_error(result) if outcome.status == "wrong" else math.nan)
    except Exception as error:
        checker.case.exit_if_device_is_lost(error)
        return None


def _failed(first: Check, attempt: _Attempt, is_from_setup: bool) -> Check:
    """Amend a check for a wrong result on a second input. On made-up values, only an unchanged output counts."""
    if first.fingerprint and attempt.result.fingerprint == first.fingerprint:
        outcome = replace(attempt.outcome, message=_STALE, only_values_differ=False)
    elif is_from_setup:
        outcome = replace(attempt.outcome, message=f"on a second input: {attempt.outcome.message}")
    else:
        return first
    return replace(first, outcome=outcome, max_error=attempt.max_error)


def _with_note(first: Check, note: str) -> Check:
    return replace(first, outcome=replace(first.outcome, message=f"{first.outcome.message}; {note}"))


def _has_prepared_function(checker: Checker, name: str) -> bool:
    return name in checker.case.calls and checker.case.calls[name].was_prepared


def _holds(checker: Checker, name: str, argument: Any) -> bool:
    """Return whether the function that prepare returned holds a form of this argument, and not just the answer."""
    if not _has_prepared_function(checker, name) or not checker.judge.answer:
        return False
    answer_marks = set(map(trees.leaf_hash, trees.leaves(checker.judge.answer.rounded)))
    held_arrays = trees.arrays_held_by(checker.case.calls[name].users_function).values()
    sizes = {_size(leaf) for leaf in trees.leaves(argument) if arrays.is_native(leaf)}
    return any(_size(leaf) in sizes and trees.leaf_hash(leaf) not in answer_marks for leaf in held_arrays)


def _size(leaf: Any) -> int:
    return leaf.numel() if arrays.is_tensor(leaf) else leaf.size
