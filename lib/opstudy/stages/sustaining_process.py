"""The program of a process that makes sustained runs. They only choose how to time, so no block of theirs is kept."""

from collections.abc import Iterator, Mapping

from opstudy.calling.failures import CaseFailed
from opstudy.calling.inputs import Context
from opstudy.job import Announce, Step
from opstudy.records import Check, Outcome, SustainedRun
from opstudy.stages import confirming, in_process
from opstudy.stages.confirming import Confirmed
from opstudy.stages.messages import Assignment, Report, SustainedReport
from opstudy.timing import in_turn, memory, sustained
from opstudy.timing.sustained import Plan

Key = tuple[int, str]  # a task and a variant


def run(
    assignment: Assignment, plans: Mapping[Key, Plan], checks: Mapping[Key, Check], announce: Announce, descriptor: int
) -> Iterator[Report]:
    context = in_process.start(assignment, announce, descriptor)
    state = in_process.StateWatch(context, assignment.is_forked)
    if any(plan.counts_garbage for plan in plans.values()):
        memory.collect_whole_heap_from_now_on()
    for step in state.while_unchanged(assignment.steps):
        step_plans = {name: plans[step.task, name] for name in step.variants}
        step_checks = {name: checks[step.task, name] for name in step.variants}
        baseline_failed = step.task in assignment.failed_baselines
        try:
            yield _sustain(context, step, step_plans, step_checks, baseline_failed, state)
        except CaseFailed as failure:
            state.after_failed_case()
            yield SustainedReport(dict.fromkeys(step.variants, failure.outcome))


def _sustain(
    context: Context,
    step: Step,
    plans: Mapping[str, Plan],
    checks: Mapping[str, Check],
    baseline_failed: bool,
    state: in_process.StateWatch,
) -> SustainedReport:
    task = context.job.tasks[step.task]
    others = in_turn.other_inputs(context, task, max(plan.input_count for plan in plans.values()) - 1)
    confirmed = confirming.build_and_confirm(
        context, task, checks, baseline_failed=baseline_failed, will_confirm_again=False
    )
    if not in_turn.can_take(confirmed.case, others):
        others = []
    runs = {name: _run_variant(confirmed, name, plan, others) for name, plan in plans.items()}
    state.after_case(confirmed.case)
    return SustainedReport(runs)


def _run_variant(confirmed: Confirmed, name: str, plan: Plan, others: list[tuple]) -> SustainedRun | Outcome:
    case, outcome = confirmed.case, confirmed.checks[name].outcome
    failure = case.restore_compiled(name) if outcome.may_be_timed else outcome
    if failure:
        return failure
    try:
        return sustained.run(case, name, plan, others)
    except BaseException as error:
        return case.outcome_of_later_error(error)
    finally:
        case.record_changed_settings(name)
