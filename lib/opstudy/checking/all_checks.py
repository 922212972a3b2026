"""Run every kind of check on one case. A new kind of check is added to `_FURTHER_CHECKS`."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from opstudy.calling import inputs, trees
from opstudy.calling.case import BuiltCase
from opstudy.calling.effects import Result
from opstudy.calling.failures import failing_the_case
from opstudy.calling.inputs import Context
from opstudy.checking import first_call, hidden_work, later_call, second_input
from opstudy.checking.checker import Checker
from opstudy.job import SETUP_FAILED, Task
from opstudy.records import Check
from opstudy.sending import bulk

# Each takes the variants' checks so far, and returns those that it amends. They run in this order, on cases only.
_FURTHER_CHECKS: tuple[Callable[[Checker, dict[str, Check]], dict[str, Check]], ...] = (
    hidden_work.check,  # before the second input, whose addresses a cache would otherwise know
    second_input.check,
    later_call.check,
    later_call.check_inputs,
)


def check_case(
    context: Context, task: Task, names: Sequence[str], *, baseline_failed: bool
) -> tuple[BuiltCase, dict[str, Check]]:
    """Check these variants on a case. Raise CaseFailed if its setup or the reference fails."""
    checker, checks = first_call.check(
        lambda: _new_checker(context, task), names, baseline_failed=baseline_failed, measure=_with_accuracy
    )
    checks |= _restore_compiled(checker.case, checks)
    for further_check in _FURTHER_CHECKS:
        checks |= further_check(checker, checks)
    compilations = checker.case.compilations
    return checker.case, {name: replace(checks[name], compilation=compilations.record_of(name)) for name in checks}


def check_edge_case(
    context: Context, task: Task, names: Sequence[str], *, baseline_failed: bool
) -> tuple[BuiltCase, dict[str, Check]]:
    """Check these variants' first calls on an edge case. Raise CaseFailed as `check_case` does."""
    checker, checks = first_call.check(lambda: _new_checker(context, task), names, baseline_failed=baseline_failed)
    description = trees.describe(checker.first_arguments)
    return checker.case, {name: replace(check, input=description) for name, check in checks.items()}


def _new_checker(context: Context, task: Task) -> Checker:
    job = context.job
    bulk.reader.reset(watched=job.shared_data)
    other_arguments = None
    with failing_the_case(SETUP_FAILED):
        if not task.edge_case:  # the second input comes first, since a setup may reset what it shares with variants
            with contextlib.suppress(Exception):
                other_arguments = inputs.set_up(context, task, None, job.seed ^ 1)
        case = BuiltCase(context, task)
    return Checker(case, saves_answers=job.needs_answers_folder, other_arguments=other_arguments)


def _restore_compiled(case: BuiltCase, checks: dict[str, Check]) -> dict[str, Check]:
    """Have every compiled variant ready, so that no check waits for the compiler. Return the checks that this fails."""
    amended = {}
    for name, check in checks.items():
        failure = case.restore_compiled(name) if check.outcome.may_be_timed else None
        if failure:
            amended[name] = replace(check, outcome=failure)
    return amended


def _with_accuracy(checker: Checker, check: Check, result: Result) -> Check:
    metrics, notes = checker.judge.metrics(result)
    outcome = replace(check.outcome, message=check.outcome.message + notes)
    return replace(check, outcome=outcome, max_error=checker.judge.largest_error(result), metrics=metrics)
