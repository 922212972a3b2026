"""In a timing process, confirm that the outputs are those that passed. Only if they are not, call on the checker."""

from collections.abc import Mapping
from dataclasses import dataclass

from opstudy.calling.case import BuiltCase
from opstudy.calling.effects import Result
from opstudy.calling.failures import CaseFailed, failing_the_case
from opstudy.calling.inputs import Context
from opstudy.checking import first_call, later_call
from opstudy.checking.checker import Checker
from opstudy.checking.reference import frozen_result
from opstudy.job import SETUP_FAILED, Task
from opstudy.records import Check, Outcome
from opstudy.sending import bulk


@dataclass
class Confirmed:
    """A case whose variants have made their first calls."""

    case: BuiltCase
    checks: dict[str, Check]  # the first stage's, or new ones if it had to be checked again
    checker: Checker | None = None  # only if it had to be
    first_result: tuple[str, Result] | None = None  # one that passed, to stand in for a missing reference

    def outcome_of_later_result(self, name: str, result: Result) -> Outcome:
        """Return the outcome of a variant that has been timed. Judge it again only if its result has changed."""
        check = self.checks[name]
        if check.outcome.status != "ok" or (check.fingerprint is not None and result.fingerprint == check.fingerprint):
            return check.outcome
        if not self.checker:
            for call in self.case.calls.values():
                call.undo()  # the reference must not start from buffers that the timed calls have moved on
            try:
                self.checker = Checker(self.case)
            except CaseFailed as failure:
                return failure.outcome
            if self.first_result:
                self.checker.judge.accept(*self.first_result)
        return later_call.judge_again(self.checker, name, check.outcome)


def build_and_confirm(
    context: Context, task: Task, checks: Mapping[str, Check], *, baseline_failed: bool, will_confirm_again: bool
) -> Confirmed:
    """Build a case for the variants that have these checks. Raise CaseFailed if its setup or the reference fails.

    `will_confirm_again` prepares for `outcome_of_later_result`, which needs a way back to the state of the first call.
    """
    if all(check.fingerprint is not None and not check.needs_observing for check in checks.values()):
        confirmed = _by_fingerprints(build_case(context, task), checks, will_confirm_again)
        if confirmed:
            return confirmed

    def new_checker() -> Checker:
        return Checker(build_case(context, task, watched_data=context.job.shared_data))

    checker, new_checks = first_call.check(new_checker, list(checks), baseline_failed=baseline_failed)
    return Confirmed(checker.case, new_checks, checker)


def build_case(context: Context, task: Task, watched_data: tuple[int, ...] = ()) -> BuiltCase:
    bulk.reader.reset(watched=watched_data)
    with failing_the_case(SETUP_FAILED):
        return BuiltCase(context, task)


def _by_fingerprints(case: BuiltCase, checks: Mapping[str, Check], will_confirm_again: bool) -> Confirmed | None:
    """Call each variant once. Return None unless every result is, bit for bit, the one that was checked."""
    confirmed = Confirmed(case, dict(checks))
    for name, check in checks.items():
        try:
            case.require_runnable(name)
            case.build(name)
            result = case.first_result(name, observe=will_confirm_again)
        except BaseException as error:  # the checker will meet it again, and say what it is
            case.exit_if_device_is_lost(error)
            return None
        if result.fingerprint != check.fingerprint:
            return None
        is_standard = check.outcome.status == "ok" and not case.job.reference and not confirmed.first_result
        if will_confirm_again and is_standard:
            confirmed.first_result = name, frozen_result(result)
        del result  # before the next variant allocates its own
        case.record_changed_settings(name)
    return confirmed
