"""Have processes do a group's steps, and carry on with a new process when one dies. Both stages use this."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol

from opstudy.calling.failures import REFUSED_INDEX
from opstudy.checking.judge import REFERENCE
from opstudy.errors import UsageError
from opstudy.job import Job, Step
from opstudy.records import Outcome
from opstudy.stages import in_process, preloading
from opstudy.stages.groups import Group
from opstudy.stages.messages import Assignment, Program, Refusal, Report, StepReport
from opstudy.system.processes import scratch_folder
from opstudy.workers import process
from opstudy.workers.interpreter import Environment, StartError
from opstudy.workers.pool import InterpreterPool


class MustIsolate(Exception):
    """Some variants disturb their neighbours, so the stage must start again with those in processes of their own."""

    def __init__(self, changed_state: dict[str, str], thread_pools_compete: bool = False) -> None:
        self.changed_state = changed_state
        self.thread_pools_compete = thread_pools_compete


class Log(Protocol):
    """What a stage has learnt so far. It says what the stage's processes run, and takes their reports."""

    job: Job
    failed: set[tuple[int, str]]  # by task and variant: those that must not be called again
    poll_seconds: float

    def program(self, assignment: Assignment) -> Program: ...

    def add(self, group: Group, step: Step | None, report: Report) -> None:
        """Take a report. `step` is the one that it answers, if any."""

    def add_lost(self, group: Group, step: Step, outcome: Outcome) -> None:
        """Take the outcome for the variants of a step that its process died or hung on."""


class Runner:
    """Holds what a comparison's processes need. It is a context manager, which ends them all on an error."""

    def __init__(self, job: Job, data: IO[bytes]) -> None:
        self.pool = InterpreterPool(preloading.FUNCTION, self._modules_for)
        self._data = data  # the large arrays that the pickles refer to
        self._has_one_environment = len({variant.environment for variant in job.variants.values()}) == 1
        self._imported: dict[str, None] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with self._cleanup, contextlib.closing(self.pool):
            if error_type is None:
                self.pool.release_all()

    @functools.cached_property
    def scratch(self) -> Path:
        """A folder that lasts through both stages. It is made only if it is needed."""
        return self._cleanup.enter_context(scratch_folder())

    def note_imports(self, modules: Iterable[str]) -> None:
        """Have the interpreters import these libraries from now on, so that each later process need not."""
        self._imported |= dict.fromkeys(filter(preloading.is_harmless, modules))

    def run(self, log: Log, group: Group, number: int, steps: Sequence[Step]) -> Generator[int, None, None]:
        """Do these steps in the group's interpreter with this number. After each poll, yield how many are left."""
        waiting = _without_failures(steps, log)
        while waiting:
            try:
                yield from self._run_process(log, group, number, waiting)
            except process.ProcessLost as loss:
                if waiting:
                    _blame(log, group, waiting[0], loss)
            except StartError as error:
                _fail_all(log, group, waiting, error)
            waiting = _without_failures(waiting, log)

    def _run_process(self, log: Log, group: Group, number: int, waiting: list[Step]) -> Generator[int, None, None]:
        """Run one process, and take each step that it answers out of `waiting`."""
        job = log.job.seen_by(group.variants[0])
        interpreter = self.pool.ready(group.environment, number)
        failed_baselines = frozenset(task for task, name in log.failed if name == job.baseline)
        assignment = Assignment(job, tuple(waiting), group.threads, failed_baselines, interpreter.can_fork)
        program = functools.partial(in_process.refusing_bad_checks, log.program(assignment))
        work = process.Work(program, list(job.variants), job.timeout)
        with contextlib.closing(process.run(work, interpreter, self._data, log.poll_seconds)) as polls:
            for reports in polls:
                for report in reports:
                    if isinstance(report, Refusal):
                        raise UsageError(report.message)
                    log.add(group, waiting.pop(0) if isinstance(report, StepReport) else None, report)
                yield len(waiting)

    def _modules_for(self, environment: Environment) -> list[str]:
        """Return what the processes of an interpreter are known to import."""
        if not environment.may_fork:
            return []
        if not self._has_one_environment:  # what one environment imported says nothing of another
            return list(environment.modules)
        return list(dict.fromkeys([*environment.modules, *self._imported]))


def _without_failures(steps: Sequence[Step], log: Log) -> list[Step]:
    remaining = []
    for step in steps:
        variants = tuple(name for name in step.variants if (step.task, name) not in log.failed)
        if variants:
            remaining.append(replace(step, variants=variants))
    return remaining


def _blame(log: Log, group: Group, step: Step, loss: process.ProcessLost) -> None:
    """Fail the variant that a lost process was busy with, or all of the step's if it was busy with none of them."""
    if loss.exit_code is None:
        outcome = Outcome("timeout", str(loss))
    elif loss.exit_code == REFUSED_INDEX and log.job.tasks[step.task].edge_case:
        outcome = Outcome("ok", "refuses the index by a device-side assert", REFERENCE)
    else:
        outcome = Outcome("crashed", str(loss))
    if loss.variant in step.variants:
        step = replace(step, variants=(loss.variant,))
    _add_lost(log, group, step, outcome)


def _fail_all(log: Log, group: Group, steps: Sequence[Step], error: StartError) -> None:
    """If a variant's own interpreter or variables keep it from starting, that is a finding about the variant."""
    variant = log.job.variants[group.variants[0]]
    if not variant.python and not variant.env:
        raise RuntimeError(f"no worker could start: {error}") from None
    for step in steps:
        for unfinished in _without_failures([step], log):
            _add_lost(log, group, unfinished, Outcome("crashed", str(error)))


def _add_lost(log: Log, group: Group, step: Step, outcome: Outcome) -> None:
    log.failed.update((step.task, name) for name in step.variants)
    log.add_lost(group, step, outcome)
