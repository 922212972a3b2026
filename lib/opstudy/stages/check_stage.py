"""The first stage: check every variant on every case and edge case, in processes that time nothing."""

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opstudy.job import Job, Step
from opstudy.records import Check, Checked, Observer, Outcome, Row
from opstudy.sending import sources
from opstudy.stages import checking_process, groups
from opstudy.stages.groups import Group
from opstudy.stages.messages import Assignment, CheckReport, Imports, ProcessSummary, Report
from opstudy.stages.runner import MustIsolate, Program, Runner
from opstudy.system import machine
from opstudy.system.progress import once_a_second

_MOST_PROCESSES = 4
_LEAST_TASKS_FOR_A_PROCESS = 2  # fewer would not repay starting an interpreter
_MEMORY_SHARE = 0.6  # of the machine's, for the budgets of all the processes together
# A neighbouring process could cause any status but these, by writing to the same file or by taking memory or time.
_TRUSTED_SIDE_BY_SIDE = ("ok", "unsupported", "skipped")

Plan = Mapping[int, Sequence[str]]  # by task: the variants to check


@dataclass
class _CheckLog:
    job: Job
    runner: Runner
    new_observer: Callable[[], Observer] | None
    poll_seconds: float = 0.02
    failed: set[tuple[int, str]] = field(default_factory=set)
    checks: dict[tuple[int, str], Check] = field(default_factory=dict)
    processes: dict[int, Row] = field(default_factory=dict)
    observations: list[object] = field(default_factory=list)
    all_processes_finished: bool = True

    def program(self, assignment: Assignment) -> Program:
        return functools.partial(checking_process.run, assignment, self.new_observer)

    def add(self, group: Group, step: Step | None, report: Report) -> None:
        if isinstance(report, Imports):
            self._add_imports(group, report)
        elif isinstance(report, ProcessSummary):
            self.processes[group.number] = report.description
            if self.new_observer:
                self.observations.append(report.observation)
        elif isinstance(report, CheckReport) and step:
            if report.changed_state:
                raise MustIsolate(report.changed_state)
            for name, check in report.checks.items():
                self.checks[step.task, name] = check
                if not check.outcome.may_be_timed:
                    self.failed.add((step.task, name))

    def add_lost(self, group: Group, step: Step, outcome: Outcome) -> None:
        self.all_processes_finished = False
        for name in step.variants:
            self.checks[step.task, name] = Check(outcome)

    def _add_imports(self, group: Group, imports: Imports) -> None:
        self.runner.note_imports(imports.libraries)
        variant = self.job.variants[group.variants[0]]
        if not variant.python and "PYTHONPATH" not in variant.env:  # or else it is meant to find other modules
            sources.require_same(imports.users_files)


def run(
    job: Job,
    runner: Runner,
    show_progress: Callable[[float], None],
    observer: Callable[[], Observer] | None = None,
) -> Checked:
    """Check a job. Each checking process makes an `observer`, if one is given, which must be picklable by name."""
    process_count = _process_count(job)
    show_progress = once_a_second(show_progress)
    while True:
        if job.needs_answers_folder:
            job = replace(job, answers_folder=str(runner.scratch))
        log = _CheckLog(job, runner, observer)
        try:
            _check(log, dict.fromkeys(range(len(job.tasks)), tuple(job.variants)), process_count, show_progress)
            if process_count > 1 and not _failures_repeat_alone(log):
                process_count = 1
                continue
        except MustIsolate as reason:
            job = job.isolating(reason.changed_state)
            continue
        return Checked(job, log.checks, log.processes, tuple(log.observations), log.all_processes_finished)


def _process_count(job: Job) -> int:
    """Return how many tasks to check side by side. An accelerator takes one process."""
    if not groups.may_fork(job):
        return 1
    by_memory = int(_MEMORY_SHARE * machine.memory_bytes() / job.memory_budget)
    by_work = len(job.tasks) // _LEAST_TASKS_FOR_A_PROCESS
    return max(1, min(_MOST_PROCESSES, machine.default_threads(), by_memory, by_work))


def _check(log: _CheckLog, plan: Plan, process_count: int, show_progress: Callable[[float], None]) -> None:
    """Deal the tasks out to this many processes, and poll those in turn until all have finished."""
    job_groups = groups.groups_of(log.job, shares_cores=process_count > 1)
    for number in range(process_count):
        log.runner.pool.start(job_groups[0].environment, number)
    tasks = list(plan)
    shares = [{task: plan[task] for task in tasks[number::process_count]} for number in range(process_count)]
    _poll([_check_share(log, job_groups, number, share) for number, share in enumerate(shares)], log, show_progress)


def _poll(runs: list[Generator[int, None, None]], log: _CheckLog, show_progress: Callable[[float], None]) -> None:
    total = len(log.job.tasks) * len(log.job.variants)
    with contextlib.ExitStack() as stack:
        for process in runs:
            stack.callback(process.close)
        while runs:
            runs = [process for process in runs if next(process, None) is not None]
            show_progress(len(log.checks) / total)


def _check_share(log: _CheckLog, job_groups: list[Group], interpreter: int, plan: Plan) -> Generator[int, None, None]:
    """Check some tasks with each group in turn. The baseline's comes first, since the others may need its answers."""
    for group in job_groups:
        steps = []
        for task in group.tasks:
            variants = tuple(name for name in group.variants if name in plan.get(task, ()))
            if variants:
                steps.append(Step(task, variants))
        yield from log.runner.run(log, group, interpreter, steps)


def _failures_repeat_alone(log: _CheckLog) -> bool:
    """Check again, with no other process running, whatever failed. Return whether each status is the same.

    It may not be if, say, setup writes every case to one file. Then nothing that was found side by side is trusted.
    """
    job = log.job
    plan: dict[int, list[str]] = {}
    for (task, name), check in log.checks.items():
        if check.outcome.status not in _TRUSTED_SIDE_BY_SIDE:
            plan.setdefault(task, []).extend([name, *_standards_for(job, check.outcome)])
    alone = _CheckLog(job, log.runner, None)
    _poll([_check_share(alone, groups.groups_of(job, shares_cores=True), 0, plan)], alone, lambda _: None)
    return all(check.outcome.status == log.checks[key].outcome.status for key, check in alone.checks.items())


def _standards_for(job: Job, outcome: Outcome) -> list[str]:
    """Return the variants that a failed one was compared with, without which it could not fail in the same way."""
    standards = [] if job.reference else [job.baseline]
    if outcome.checked_against in job.variants:
        standards.append(outcome.checked_against)
    return standards
