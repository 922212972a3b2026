"""The program of a timing process. It gets only variants that may be timed, confirms their outputs, and times them."""

import random
import statistics
from collections.abc import Iterator
from dataclasses import replace

from opstudy.calling.case import BuiltCase
from opstudy.calling.failures import CaseFailed, outcome_of
from opstudy.calling.guard import InputGuard
from opstudy.calling.inputs import Context
from opstudy.job import Announce, Step
from opstudy.records import Timing
from opstudy.spec import JUDGED
from opstudy.stages import confirming, in_process
from opstudy.stages.confirming import Confirmed
from opstudy.stages.messages import Assignment, ProcessSummary, Report, TimingPlan, TimingReport
from opstudy.timing import in_turn, readings, schedule
from opstudy.timing.case import time_case
from opstudy.timing.disturbances import DisturbanceWatch

_ONE_OFF_SECONDS = 0.25  # what a first call in a new process may lose to page faults and to loading code


def run(assignment: Assignment, plan: TimingPlan, announce: Announce, data_descriptor: int) -> Iterator[Report]:
    context = in_process.start(assignment, announce, data_descriptor)
    process = TimingProcess(context, assignment, plan)
    for step in process.state.while_unchanged(assignment.steps):
        yield process.time_step(step)
    if _is_very_first_pass(plan, assignment.steps[0]):
        yield ProcessSummary(in_process.describe(assignment, context))


class TimingProcess:
    def __init__(self, context: Context, assignment: Assignment, plan: TimingPlan) -> None:
        self.state = in_process.StateWatch(context, assignment.is_forked)
        self._context = context
        self._job = context.job
        self._plan = plan
        self._failed_baselines = set(assignment.failed_baselines)
        self._disturbances = DisturbanceWatch(context.device, assignment.threads, self._job.preset.retries)
        self._histories = dict(plan.histories)  # by task and variant, as are the next two
        self._failed: set[tuple[int, str]] = set()
        self._called_before: set[tuple[int, str]] = set()

    def time_step(self, step: Step) -> TimingReport:
        """Make one pass over one case."""
        step = replace(step, variants=self._taking_part(step))
        if not step.variants:
            return TimingReport({})
        try:
            report = self._build_and_time(step)
        except CaseFailed as failure:
            self.state.after_failed_case()
            report = TimingReport(dict.fromkeys(step.variants, Timing(failure.outcome)))
        for name, timing in report.timings.items():
            self._called_before.add((step.task, name))
            if _is_very_first_pass(self._plan, step):  # no earlier process could say what the later passes cost
                self._histories[step.task, name] = self._histories[step.task, name].after(timing)
            if not timing.outcome.may_be_timed:
                self._failed.add((step.task, name))
        if (step.task, self._job.baseline) in self._failed:
            self._failed_baselines.add(step.task)
        return report

    def _taking_part(self, step: Step) -> tuple[str, ...]:
        """Leave out the variants that have failed in this process, and those that are too costly for this pass."""
        working = tuple(name for name in step.variants if (step.task, name) not in self._failed)
        costs = {name: self._histories[step.task, name].pass_seconds for name in working}
        return schedule.affordable(self._job.preset, step.pass_number, self._job.baseline, costs)

    def _build_and_time(self, step: Step) -> TimingReport:
        is_very_first = _is_very_first_pass(self._plan, step)
        task = self._job.tasks[step.task]
        input_count = max(self._histories[step.task, name].method.input_count for name in step.variants)
        other_inputs = in_turn.other_inputs(self._context, task, input_count - 1)
        confirmed = confirming.build_and_confirm(
            self._context,
            task,
            {name: self._histories[step.task, name].check for name in step.variants},
            baseline_failed=step.task in self._failed_baselines,
            will_confirm_again=is_very_first,
        )
        case = confirmed.case
        guard = InputGuard(case) if is_very_first else None
        timings = {name: self._before_timing(confirmed, step.task, name) for name in step.variants}
        report = self._time(confirmed, step, timings, other_inputs)

        changed_inputs = guard.outcome_after_later_calls(len(timings)) if guard else None
        if changed_inputs:
            timings = {name: replace(timing, outcome=changed_inputs) for name, timing in report.timings.items()}
        elif step.pass_number == 0:
            timings = _with_readings(confirmed, report.timings, confirms_again=is_very_first)
        else:
            timings = report.timings
        timings = {name: replace(timings[name], compilation=case.compilations.record_of(name)) for name in timings}
        self.state.after_case(case)
        return replace(report, timings=timings, changed_state=in_process.disturbers(self._job, case, step.variants))

    def _before_timing(self, confirmed: Confirmed, task: int, name: str) -> Timing:
        case, check = confirmed.case, confirmed.checks[name]
        outcome = check.outcome
        if outcome.may_be_timed:
            outcome = case.restore_compiled(name) or outcome
        first_call = case.first_calls.get(name)
        return Timing(
            outcome,
            output_varies=check.fingerprint != self._histories[task, name].check.fingerprint,
            input_seconds=in_turn.seconds_for_one(case, name) if outcome.may_be_timed else 0,
            prepare_seconds=case.prepare_seconds.get(name),
            first_call_seconds=first_call.seconds if first_call else None,
        )

    def _time(
        self, confirmed: Confirmed, step: Step, timings: dict[str, Timing], other_inputs: list[tuple]
    ) -> TimingReport:
        names = [name for name, timing in timings.items() if timing.outcome.may_be_timed]
        if not names:
            return TimingReport(timings)
        job, plan = self._job, self._plan
        build_seconds = self._build_seconds(confirmed, step.task, timings)
        preset = job.preset.for_pass(step.pass_number, statistics.fmean(build_seconds.values()))
        known_seconds = {name: self._histories[step.task, name].call_seconds for name in names}
        shuffler = random.Random(f"{job.seed} {plan.worker} {step.pass_number} {step.task}")
        methods = {name: self._histories[step.task, name].method for name in names}
        times = time_case(confirmed.case, methods, other_inputs, preset, known_seconds, shuffler, self._disturbances)

        timings = dict(timings)
        for name in names:
            timings[name] = replace(
                timings[name],
                outcome=times.failures.get(name, timings[name].outcome),
                conditions=times.rounds.conditions,
                threads_used=times.rounds.conditions.threads_at_work if job.runs_alone(name) else None,
                call_seconds=times.call_seconds[name],
                pass_seconds=build_seconds[name] + times.rounds_seconds[name],
            )
        first_round = step.pass_number * job.preset.rounds * job.preset.passes  # so that no two passes share a round
        samples = [replace(sample, round=first_round + sample.round) for sample in times.rounds.samples]
        pools_compete = times.rounds.thread_pools_compete and len(timings) > 1
        return TimingReport(timings, samples, thread_pools_compete=pools_compete)

    def _build_seconds(self, confirmed: Confirmed, task: int, timings: dict[str, Timing]) -> dict[str, float]:
        """Return what one more pass would spend on each variant before its rounds, with its share of the setup."""
        shared = confirmed.case.setup_seconds
        if confirmed.checker:
            shared += confirmed.checker.reference_seconds
        seconds = {}
        for name, timing in timings.items():
            first_call = timing.first_call_seconds or 0
            if (task, name) not in self._called_before and first_call < _ONE_OFF_SECONDS:
                first_call = 0
            loading = confirmed.case.load_seconds.get(name, 0)
            seconds[name] = shared / len(timings) + loading + (timing.prepare_seconds or 0) + first_call
        return seconds


def _is_very_first_pass(plan: TimingPlan, step: Step) -> bool:
    """The first worker's first pass also reads peak memory, and confirms the inputs and outputs after the timing."""
    return plan.worker == 0 and step.pass_number == 0


def _with_readings(confirmed: Confirmed, timings: dict[str, Timing], *, confirms_again: bool) -> dict[str, Timing]:
    traffic = readings.traffic(confirmed.case)
    updated = {}
    for name, timing in timings.items():
        if confirms_again and timing.outcome.may_be_timed:
            timing = _with_last_call(confirmed, name, timing)
            if timing.outcome.may_be_timed:  # that call may have failed
                timing = _with_look_at_pages(confirmed.case, name, timing)
        if timing.outcome.status in JUDGED:
            timing = _with_probe(confirmed.case, name, timing)
        updated[name] = replace(timing, traffic=traffic)
    return updated


def _with_last_call(confirmed: Confirmed, name: str, timing: Timing) -> Timing:
    """Call a variant once more, to read its peak memory and to see that it is still right now that it is warm."""
    try:
        peak_bytes, result = readings.peak_bytes(confirmed.case, name)
    except BaseException as error:
        return replace(timing, outcome=confirmed.case.outcome_of_later_error(error))
    return replace(timing, outcome=confirmed.outcome_of_later_result(name, result), peak_bytes=peak_bytes)


def _with_look_at_pages(case: BuiltCase, name: str, timing: Timing) -> Timing:
    try:
        return replace(timing, leaves_pages_unwritten=readings.leaves_pages_unwritten(case, name, timing.peak_bytes))
    except BaseException as error:
        return replace(timing, outcome=case.outcome_of_later_error(error))


def _with_probe(case: BuiltCase, name: str, timing: Timing) -> Timing:
    try:
        return replace(timing, reading=readings.probe(case, name))
    except BaseException as error:
        return replace(timing, outcome=outcome_of(error, "in its probe: "))
