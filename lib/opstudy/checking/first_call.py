"""The basic check: build each variant, call it once, and compare all that it does with the answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opstudy.calling.effects import Result
from opstudy.calling.failures import REFUSED_INDEX, Mismatch, is_wrong_argument_count, outcome_of
from opstudy.calling.snapshots import InputChanged
from opstudy.checking.answers import BadCheck
from opstudy.checking.checker import Checker
from opstudy.checking.judge import REFERENCE
from opstudy.job import Job
from opstudy.records import Check, Outcome
from opstudy.sending import bulk

# Adds figures to the check of a variant's result, while that result is still at hand.
Measure = Callable[[Checker, Check, Result], Check]


def check(
    new_checker: Callable[[], Checker], names: Sequence[str], *, baseline_failed: bool, measure: Measure | None = None
) -> tuple[Checker, dict[str, Check]]:
    """Check these variants on one case. If one changes the shared inputs, start again without it on new ones."""
    changed_their_input: dict[str, Check] = {}
    while True:
        checker = new_checker()
        bulk.reader.has_changed()  # setup and the reference are free to change shared data
        checks = dict(changed_their_input)
        try:
            for name in [*_stand_in_for_reference(checker, names, baseline_failed), *names]:
                if name not in checks:
                    checks[name] = _check_variant(checker, name, measure)
            return checker, {name: checks[name] for name in names}
        except InputChanged as change:
            changed_their_input[name] = Check(Outcome("wrong", str(change)))
            del checker  # before the next inputs are built, since they may be large


def _stand_in_for_reference(checker: Checker, names: Sequence[str], baseline_failed: bool) -> list[str]:
    """See that variants which have neither a reference nor the baseline among them get the baseline's answer.

    Return the baseline's name if it has to be called here for that.
    """
    job = checker.case.job
    if job.reference or job.baseline in names or baseline_failed:
        return []
    if can_call_baseline_beside(job, names[0]):
        return [job.baseline]
    checker.use_saved_answers()
    return []


def can_call_baseline_beside(job: Job, name: str, *, visits_revision: bool = False) -> bool:
    """In another environment the baseline would prove nothing, and one that changes the process would do harm.

    `visits_revision` is for a process that can enter the baseline's revision for each call.
    """
    baseline = job.variants[job.baseline]
    if visits_revision and baseline.revision:
        baseline = replace(baseline, revision=job.variants[name].revision)
    return job.variants[name].environment == baseline.environment and not baseline.changed_state


def _check_variant(checker: Checker, name: str, measure: Measure | None) -> Check:
    case = checker.case
    try:
        checker.build(name)
        result = case.first_result(name, observe=True)
        call = case.calls[name]
        check = Check(
            checker.outcome(name, result),
            fingerprint=None if case.edge_case else result.fingerprint,
            needs_observing=bool(call.fresh_arguments) and not call.mutates,
        )
        if measure:
            check = measure(checker, check, result)
    except (InputChanged, BadCheck):
        raise
    except Mismatch as mismatch:
        check = Check(Outcome("wrong", str(mismatch)))
    except BaseException as error:  # sys.exit() included
        check = Check(_outcome_of_exception(checker, name, error))
        checker.guard.require_intact(case.calls[name].users_function if name in case.calls else None)
    if bulk.reader.has_changed():
        case.changed_state[name] = "data that it closes over"
    case.record_changed_settings(name)
    first_call = case.first_calls.get(name)
    if first_call:
        return replace(check, fallback=first_call.fallback, records_graph=first_call.records_graph)
    return check


def _outcome_of_exception(checker: Checker, name: str, error: BaseException) -> Outcome:
    """An exception is right if the reference raised the same kind on this edge case."""
    case = checker.case
    case.announce("check", name)
    expected = checker.judge.expected_error
    # A kernel cannot raise IndexError, so CUDA refuses an index with an assert.
    refused_index = expected is IndexError and "device-side assert triggered" in str(error)
    case.exit_if_device_is_lost(error, REFUSED_INDEX if refused_index else 1)
    if not expected:
        return outcome_of(error)
    if name in case.calls and isinstance(error, expected) and not is_wrong_argument_count(error):
        return Outcome("ok", f"raises {expected.__name__}", REFERENCE)
    return outcome_of(error, f"expected {expected.__name__}, got ")
