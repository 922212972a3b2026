"""The first stage: check every variant on every case and edge case, in processes that time nothing."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opstudy.checking.judge import REFERENCE, not_checked
from opstudy.job import Job, Step
from opstudy.records import Check, Checked, Observer, Outcome, Row
from opstudy.sending import sources
from opstudy.stages import checking_process, groups, search_stage
from opstudy.stages.groups import Group
from opstudy.stages.messages import Assignment, CheckReport, Imports, ProcessSummary, Program, Report
from opstudy.stages.runner import MustIsolate, Runner
from opstudy.system import machine
from opstudy.system.progress import once_a_second

_MOST_PROCESSES = 4
_LEAST_TASKS_FOR_A_PROCESS = 2  # fewer would not repay starting an interpreter
_TRIES_ALONE = 3  # a fault that depends on uninitialised memory, say, need not show every time
# A neighbouring process could cause any status but these, by writing to the same file or by taking memory or time.
_TRUSTED_SIDE_BY_SIDE = ("ok", "unsupported", "skipped")

Plan = Mapping[int, Sequence[str]]  # by task: the variants to check
Checks = dict[tuple[int, str], Check]  # by task and variant


@dataclass
class _CheckLog:
    job: Job
    runner: Runner
    new_observer: Callable[[], Observer] | None
    poll_seconds: float = 0.02
    failed: set[tuple[int, str]] = field(default_factory=set)
    checks: Checks = field(default_factory=dict)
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
        is_meant_to_find_others = variant.python or variant.revision or "PYTHONPATH" in variant.env
        if not is_meant_to_find_others:
            sources.require_same(imports.users_files)


def run(
    job: Job,
    runner: Runner,
    show_progress: Callable[[float], None],
    observer: Callable[[], Observer] | None = None,
) -> Checked:
    """Check a job. Each checking process makes an `observer`, if one is given, which must be picklable by name."""
    show_progress = once_a_second(show_progress)
    process_count = _process_count(job)
    start = time.monotonic()
    while True:
        if job.needs_answers_folder:
            job = replace(job, answers_folder=str(runner.scratch))
        threads = max(group.threads for group in groups.groups_of(job))
        shares_cores = process_count > 1 and process_count * threads > machine.default_threads()
        job_groups = groups.groups_of(job, shares_cores=shares_cores)
        log = _CheckLog(job, runner, observer)
        try:
            if process_count > 1:
                log = _check_side_by_side(log, job_groups, process_count, show_progress)
            else:
                _check(log, _everything(job), job_groups, 1, show_progress)
            break
        except MustIsolate as reason:
            job = job.isolating(reason.changed_state)
    log.checks |= _with_other_sizes(job, log.checks)
    varied = search_stage.run(job, log.checks, runner, job_groups, time.monotonic() - start)
    if shares_cores:  # these interpreters were started for checking alone
        _release(runner, job_groups, process_count)
    return Checked(job, log.checks, log.processes, tuple(log.observations), log.all_processes_finished, varied)


def _with_other_sizes(job: Job, checks: Checks) -> Checks:
    """Amend the checks of variants whose revision's setup gave them other work. Each side may match the reference."""
    amended = {}
    for (task, name), check in checks.items():
        sizes = check.input_bytes, checks[task, job.baseline].input_bytes
        matches_reference = check.outcome.status == "ok" and check.outcome.checked_against == REFERENCE
        if matches_reference and None not in sizes and sizes[0] != sizes[1]:
            reason = f"setup gave it {sizes[0]:,} bytes of input, and gave {job.baseline} {sizes[1]:,}"
            amended[task, name] = replace(check, outcome=not_checked(reason))
    return amended


def _process_count(job: Job) -> int:
    """Return how many tasks to check side by side. An accelerator takes one process."""
    if not groups.may_fork(job):
        return 1
    by_memory = int(machine.MEMORY_SHARE * machine.memory_bytes() / job.memory_budget)
    by_work = len(job.tasks) // _LEAST_TASKS_FOR_A_PROCESS
    return max(1, min(_MOST_PROCESSES, machine.default_threads(), by_memory, by_work))


def _check_side_by_side(
    log: _CheckLog, job_groups: list[Group], process_count: int, show_progress: Callable[[float], None]
) -> _CheckLog:
    """Check everything in several processes, and then see that each failure also happens with nothing else running.

    One may not if, say, setup writes every case to the same file. Then all is checked again, in one process.
    """
    job, runner = log.job, log.runner
    _check(log, _everything(job), job_groups, process_count, show_progress)
    failures = {key: check for key, check in log.checks.items() if check.outcome.status not in _TRUSTED_SIDE_BY_SIDE}
    unconfirmed = _unconfirmed(log, failures, job_groups)
    if unconfirmed:
        log = _CheckLog(job, runner, log.new_observer)
        _check(log, _everything(job), job_groups, 1, show_progress)
        for key, failure in failures.items():
            if log.checks[key].outcome.status == "ok":
                log.checks[key] = _with_warning(log.checks[key]) if key in unconfirmed else failure
    return log


def _release(runner: Runner, job_groups: list[Group], process_count: int) -> None:
    runner.pool.preload()  # they then have the variants' libraries for the next comparison
    for group in job_groups:
        for number in range(process_count):
            runner.pool.release(group.environment, number, is_spare=True)


def _everything(job: Job) -> Plan:
    return dict.fromkeys(range(len(job.tasks)), tuple(job.variants))


def _check(
    log: _CheckLog, plan: Plan, job_groups: list[Group], process_count: int, show_progress: Callable[[float], None]
) -> None:
    """Deal the tasks out to this many processes, and poll those in turn until all have finished."""
    tasks = list(plan)
    total = sum(len(set(variants)) for variants in plan.values())
    with contextlib.ExitStack() as stack:
        shares = []
        for number in range(process_count):
            log.runner.pool.start(job_groups[0].environment, number)
            share = _check_share(log, job_groups, number, {task: plan[task] for task in tasks[number::process_count]})
            shares.append(stack.enter_context(contextlib.closing(share)))
        while shares:
            shares = [share for share in shares if next(share, None) is not None]
            show_progress(len(log.checks) / total)


def _check_share(log: _CheckLog, job_groups: list[Group], number: int, plan: Plan) -> Generator[int, None, None]:
    """Check some tasks with each group in turn. The baseline's comes first, since the others may need its answers."""
    for group in job_groups:
        steps = []
        for task in group.tasks:
            variants = tuple(name for name in group.variants if name in plan.get(task, ()))
            if variants:
                steps.append(Step(task, variants))
        yield from log.runner.run(log, group, number, steps)


def _unconfirmed(log: _CheckLog, failures: Checks, job_groups: list[Group]) -> Checks:
    """Repeat failed checks with no other process running. Return those that never get the same status there."""
    for _ in range(_TRIES_ALONE):
        if not failures:
            break
        plan: dict[int, list[str]] = {}
        for (task, name), check in failures.items():
            plan.setdefault(task, []).extend([name, *_standards_for(log.job, check.outcome)])
        alone = _CheckLog(log.job, log.runner, None)
        _check(alone, plan, job_groups, 1, lambda _: None)
        statuses = {key: check.outcome.status for key, check in alone.checks.items()}
        failures = {key: check for key, check in failures.items() if statuses[key] != check.outcome.status}
    return failures


def _with_warning(check: Check) -> Check:
    message = f"{check.outcome.message}; it failed once while other cases were being checked, but never alone"
    return replace(check, outcome=replace(check.outcome, message=message))


def _standards_for(job: Job, outcome: Outcome) -> list[str]:
    """Return the variants that a failed one was compared with, without which it could not fail in the same way."""
    standards = [] if job.reference else [job.baseline]
    if outcome.checked_against in job.variants:
        standards.append(outcome.checked_against)
    return standards
