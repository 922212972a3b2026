"""Check that a variant is still right once it has been called several times."""

import functools
from dataclasses import replace

from opstudy.calling.failures import ON_A_LATER_CALL
from opstudy.checking.checker import Checker
from opstudy.records import Check, Outcome


def check(checker: Checker, checks: dict[str, Check]) -> dict[str, Check]:
    """Call each variant once more. Only a result that differs from its first one is judged again."""
    case = checker.case
    amended = {}
    for name, first in checks.items():
        if not first.outcome.may_be_timed:
            continue
        try:
            with case.compilations.paused():
                fingerprint = case.result_of(name, functools.partial(case.call, name)).fingerprint
        except BaseException as error:
            amended[name] = replace(first, outcome=case.outcome_of_later_error(error))
        else:
            if fingerprint is None or fingerprint != first.fingerprint:
                amended[name] = replace(first, outcome=judge_again(checker, name, first.outcome))
        case.record_changed_settings(name)
    return amended


def check_inputs(checker: Checker, checks: dict[str, Check]) -> dict[str, Check]:
    """Fail the variants if the shared inputs have changed since their first calls."""
    outcome = checker.guard.outcome_after_later_calls(len(checks))
    if not outcome:
        return {}
    return {name: replace(first, outcome=outcome) for name, first in checks.items()}


def judge_again(checker: Checker, name: str, earlier: Outcome) -> Outcome:
    """Call a variant that was right, and return its outcome now."""
    if earlier.status != "ok":
        return earlier
    case = checker.case
    try:
        outcome = checker.outcome(name, checker.observe(name, case.inputs, case.job.seed))
    except BaseException as error:
        return case.outcome_of_later_error(error)
    if outcome.status == "wrong":
        return replace(outcome, message=ON_A_LATER_CALL + outcome.message, only_values_differ=False)
    return earlier
