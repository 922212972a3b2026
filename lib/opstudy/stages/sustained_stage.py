"""After the first worker, give variants sustained runs, and choose each case's method from what they show."""

import functools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opstudy.job import Job, Step
from opstudy.records import Check, Method, Outcome, Sample, SustainedRun
from opstudy.spec import JUDGED
from opstudy.stages import sustaining_process
from opstudy.stages.groups import Group
from opstudy.stages.messages import Assignment, Program, Report, SustainedReport
from opstudy.stages.runner import Runner
from opstudy.stages.sustaining_process import Key
from opstudy.stages.timing_log import POLL_SECONDS, Place, TimingLog
from opstudy.system import devices
from opstudy.timing import in_turn, methods, series
from opstudy.timing.methods import Findings
from opstudy.timing.sustained import Plan

# The lengths of runs, as shares of the preset's `sustained_seconds`.
_SHORTEST_RUN = 0.1
_USUAL_RUN = 0.25
_LONGEST_RUN = 0.5  # for calls so slow that a usual run would make too few
_SHORTEST_SECOND_RUN = 0.3
_LONGEST_SECOND_RUN = 6
_MOST_SECOND_RUN_SECONDS = 20

_ENOUGH_CALLS = 1100
_TELLING_CALL_SECONDS = 1e-5  # a run makes many such calls, and their inputs are small but not trivial
_SECONDS_FOR_INPUTS = 0.05
_GROSS_DISAGREEMENT = 2  # a smaller one is usually the caches' warm-up at one size, which says little of other sizes


@dataclass
class _RunLog:
    job: Job
    plans: Mapping[Key, Plan]
    checks: Mapping[Key, Check]
    failed: set[Key]
    runs: dict[Key, SustainedRun | Outcome] = field(default_factory=dict)
    poll_seconds: float = POLL_SECONDS

    def program(self, assignment: Assignment) -> Program:
        return functools.partial(sustaining_process.run, assignment, self.plans, self.checks)

    def add(self, group: Group, step: Step | None, report: Report) -> None:
        if isinstance(report, SustainedReport) and step:
            self.runs |= {(step.task, name): run for name, run in report.runs.items()}

    def add_lost(self, group: Group, step: Step, outcome: Outcome) -> None:
        self.runs |= {(step.task, name): outcome for name in step.variants}


class SustainedRuns:
    """Makes the runs of one comparison. A variant that fails in one is marked as failed in the log."""

    def __init__(self, log: TimingLog, runner: Runner, groups: Sequence[Group]) -> None:
        self._log = log
        self._job = log.job
        self._runner = runner
        self._groups = groups
        self._budget = log.job.preset.sustained_seconds
        self._most_seconds = min(_LONGEST_SECOND_RUN * self._budget, _MOST_SECOND_RUN_SECONDS)
        self._first_passes = log.first_passes()
        # A process's first setup also pays for imports and page faults, so the fastest pass is taken.
        self._input_seconds = {
            (place.task, name): min(timing.input_seconds for timing in passes)
            for (place, name), passes in log.timings.items()
        }
        self._findings = {key: self._before_runs(key, samples) for key, samples in _short_blocks(log).items()}

    def choose_methods(self) -> dict[Key, Method]:
        """Run the chosen rows, and then those on which their findings cast doubt."""
        candidates = [key for key in self._findings if self._is_candidate(key)]
        plans = self._first_plans(candidates)
        while plans:
            self._run_and_confirm(plans)
            candidates = [key for key in candidates if key not in plans]
            plans = self._plans_to_follow_up(candidates)

        chosen: dict[Key, Method] = {}
        for task in {task for task, _ in self._findings}:
            chosen |= {(task, name): method for name, method in methods.choose(self._of_case(task)).items()}
        return chosen

    def mean_seconds(self) -> dict[Key, float]:
        """Return a call's mean time in the last run of each row that had one."""
        return {key: findings.series.mean_seconds for key, findings in self._findings.items() if findings.series}

    def _of_case(self, task: int) -> dict[str, Findings]:
        return {name: self._findings[task, name] for name in self._job.variants if (task, name) in self._findings}

    def _before_runs(self, key: Key, samples: Sequence[Sample]) -> Findings:
        seconds = [sample.net_seconds for sample in samples]
        calls_per_block = statistics.median(sample.calls for sample in samples)
        check = self._log.histories[key].check
        is_quick_to_prepare = self._input_seconds[key] < _SECONDS_FOR_INPUTS
        return Findings(
            short_blocks=seconds,
            calls_per_second=min(1 / statistics.median(seconds), calls_per_block / self._job.preset.block_seconds),
            leaves_pages_unwritten=self._log.histories[key].method.pays_for_pages,
            takes_other_inputs=is_quick_to_prepare and not check.keeps_input and not check.needs_observing,
        )

    def _is_candidate(self, key: Key) -> bool:
        """Return whether a row can get a verdict. Threaded calls on a busy machine stall whatever they do."""
        timing = self._first_passes[key]
        is_disturbed = timing.conditions is not None and timing.conditions.are_disturbed
        return timing.outcome.status in JUDGED and not is_disturbed

    def _fits(self, key: Key, seconds: float) -> bool:
        return series.LEAST_BLOCKS * self._findings[key].block_seconds <= seconds

    def _first_plans(self, candidates: Sequence[Key]) -> dict[Key, Plan]:
        """Share the budget among as many rows as it allows, and at least among one row for each variant."""
        rows = [key for key in candidates if self._fits(key, _LONGEST_RUN * self._budget)]
        rows.sort(key=lambda key: abs(math.log(self._findings[key].block_seconds / _TELLING_CALL_SECONDS)))
        most_telling = {name: (task, name) for task, name in reversed(rows)}
        chosen = list(most_telling.values())
        others = sorted((key for key in rows if key not in chosen), key=self._distance_from_answer)
        chosen += others[: max(0, round(1 / _SHORTEST_RUN) - len(chosen))]

        share = min(max(1 / max(len(chosen), 1), _SHORTEST_RUN), _LONGEST_RUN)
        least_seconds, most_seconds = min(share, _USUAL_RUN) * self._budget, share * self._budget
        return {key: self._plan(key, least_seconds, most_seconds, _ENOUGH_CALLS) for key in chosen}

    def _plan(self, key: Key, least_seconds: float, most_seconds: float, calls: int) -> Plan:
        pays_for_pages = self._findings[key].leaves_pages_unwritten
        return Plan(least_seconds, most_seconds, calls, self._input_count(key), pays_for_pages)

    def _distance_from_answer(self, key: Key) -> float:
        """Return how far off a row's time must be to change its case's answer, which rests on two rows."""
        task, name = key
        if name == self._job.baseline:
            return 1
        fastest = min(findings.block_seconds for findings in self._of_case(task).values())
        return self._findings[key].block_seconds / fastest

    def _plans_to_follow_up(self, candidates: Sequence[Key]) -> dict[Key, Plan]:
        """Return runs for the other cases of a variant that was far off, and for the rivals of one that stalls.

        They make enough calls to show what was found, even if their calls are slow.
        """
        calls_by_variant: dict[str, int] = {}
        for (_, name), findings in self._findings.items():
            is_far_off = findings.disagreement >= _GROSS_DISAGREEMENT or findings.stall_period
            if findings.series and is_far_off:
                calls = round(max(5 * findings.series.early_calls, 2.2 * (findings.stall_period or 0)))
                calls_by_variant[name] = max(calls, calls_by_variant.get(name, 0))
        tasks_with_stalls = {task for (task, _), findings in self._findings.items() if findings.stall_period}

        plans = {}
        for key in candidates:
            task, name = key
            if (name in calls_by_variant or task in tasks_with_stalls) and self._fits(key, self._most_seconds):
                calls = calls_by_variant.get(name, 0)
                plans[key] = self._plan(key, _SHORTEST_RUN * self._budget, self._most_seconds, calls)
        return plans

    def _second_plan(self, key: Key) -> Plan:
        """A second run has several inputs only if they mattered, so that any stall is not merely a slow input."""
        first_run = self._findings[key].first_run
        assert first_run
        plan = self._plan(key, _SHORTEST_SECOND_RUN * self._budget, self._most_seconds, 2 * first_run.series.calls)
        input_count = plan.input_count if series.differ(first_run.cost_of_other_values) else 1
        return replace(plan, input_count=input_count, until_settled=True, counts_garbage=first_run.collections > 0)

    def _input_count(self, key: Key) -> int:
        """Return how many inputs can be built in a short time. An accelerator does not learn branches."""
        if devices.is_accelerator(self._job.device) or not self._findings[key].takes_other_inputs:
            return 1
        return min(in_turn.MOST_INPUTS, int(_SECONDS_FOR_INPUTS / self._input_seconds[key]))

    def _run_and_confirm(self, plans: Mapping[Key, Plan]) -> None:
        for key, run in self._run(plans).items():
            self._findings[key] = replace(self._findings[key], first_run=run)
        uneven = [key for key in plans if key in self._findings and self._findings[key].needs_second_run]
        for key, run in self._run({key: self._second_plan(key) for key in uneven}).items():
            self._findings[key] = replace(self._findings[key], second_run=run)

    def _run(self, plans: Mapping[Key, Plan]) -> dict[Key, SustainedRun]:
        """A variant need not take every input, so one that fails on several is run again on its own input alone."""
        runs: dict[Key, SustainedRun] = {}
        on_one_input = {}
        for group in self._groups:
            for key, run in self._run_group(group, plans).items():
                if isinstance(run, SustainedRun):
                    runs[key] = run
                elif plans[key].input_count > 1:
                    on_one_input[key] = replace(plans[key], input_count=1)
                    self._findings[key] = replace(self._findings[key], takes_other_inputs=False)
                else:
                    self._log.add_failure(Place(key[0], 0, group.number), key[1], run)
                    del self._findings[key]
        if on_one_input:
            runs |= self._run(on_one_input)
        return {key: run for key, run in runs.items() if not run.is_disturbed}

    def _run_group(self, group: Group, plans: Mapping[Key, Plan]) -> dict[Key, SustainedRun | Outcome]:
        checks = {key: self._log.histories[key].check for key in plans}
        run_log = _RunLog(self._job, plans, checks, set(self._log.failed))
        for _ in self._runner.run(run_log, group, 1, _steps(group, plans)):  # the next worker's interpreter is ready
            pass
        return run_log.runs


def _steps(group: Group, keys: Collection[Key]) -> list[Step]:
    steps = [Step(task, tuple(name for name in group.variants if (task, name) in keys)) for task in group.tasks]
    return [step for step in steps if step.variants]


def _short_blocks(log: TimingLog) -> dict[Key, list[Sample]]:
    """Return the blocks of each row that is still being timed."""
    blocks: dict[Key, list[Sample]] = {}
    for (place, _), samples in log.samples.items():
        for sample in samples:
            key = place.task, sample.variant
            if key in log.histories and key not in log.failed and not sample.discarded:
                blocks.setdefault(key, []).append(sample)
    return {key: blocks[key] for key in sorted(blocks)}
