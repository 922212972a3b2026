"""Gather what the timing processes report."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from opstudy.job import Job, Step
from opstudy.records import Checked, OperatorTime, Outcome, Row, Sample, Timing
from opstudy.stages import profiling_process, timing_process
from opstudy.stages.groups import Group
from opstudy.stages.messages import (
    Assignment,
    History,
    ProcessSummary,
    ProfileReport,
    Program,
    Report,
    TimingPlan,
    TimingReport,
)
from opstudy.stages.runner import MustIsolate

POLL_SECONDS = 0.1  # each poll takes a core from the process for a moment


@dataclass(frozen=True)
class Place:
    """Where in a comparison something was measured."""

    task: int
    worker: int
    group: int


@dataclass
class TimingLog:
    job: Job
    histories: dict[tuple[int, str], History]  # by task and variant, as is the next
    failed: set[tuple[int, str]]
    timings: dict[tuple[Place, str], list[Timing]] = field(default_factory=dict)  # one for each pass
    samples: dict[tuple[Place, int], list[Sample]] = field(default_factory=dict)  # by place and pass
    processes: dict[int, Row] = field(default_factory=dict)  # by group
    sustained_seconds: dict[tuple[int, str], float] = field(default_factory=dict)  # by task and variant
    worker: int = 0  # the one that is running
    poll_seconds: float = POLL_SECONDS

    @classmethod
    def after(cls, checked: Checked, job: Job) -> "TimingLog":
        failed = {key for key, check in checked.checks.items() if not check.outcome.may_be_timed}
        return cls(job, {key: History(check) for key, check in checked.checks.items()}, failed)

    def program(self, assignment: Assignment) -> Program:
        keys = {(step.task, name) for step in assignment.steps for name in step.variants}
        plan = TimingPlan(self.worker, {key: self.histories[key] for key in keys})
        return functools.partial(timing_process.run, assignment, plan)

    def add(self, group: Group, step: Step | None, report: Report) -> None:
        if isinstance(report, ProcessSummary):
            self.processes[group.number] = report.description
        elif isinstance(report, TimingReport) and step:
            if report.changed_state or report.thread_pools_compete:
                raise MustIsolate(report.changed_state, report.thread_pools_compete)
            place = Place(step.task, self.worker, group.number)
            self.samples.setdefault((place, step.pass_number), []).extend(report.samples)
            for name, timing in report.timings.items():
                self._add_timing(place, name, timing)

    def add_lost(self, group: Group, step: Step, outcome: Outcome) -> None:
        for name in step.variants:
            self.add_failure(Place(step.task, self.worker, group.number), name, outcome)

    def add_failure(self, place: Place, name: str, outcome: Outcome) -> None:
        self._add_timing(place, name, Timing(outcome))

    def first_passes(self) -> dict[tuple[int, str], Timing]:
        """Return what the first worker's first pass found, by task and variant."""
        return {(place.task, name): passes[0] for (place, name), passes in self.timings.items() if place.worker == 0}

    def discard(self, tasks: Collection[int]) -> None:
        """Set aside what was measured on these cases, so that they can be timed again. Failures stand."""
        for (place, _), samples in self.samples.items():
            if place.task in tasks:
                samples[:] = [replace(sample, discarded=True) for sample in samples]
        for place, name in list(self.timings):
            if place.task in tasks and (place.task, name) not in self.failed:
                del self.timings[place, name]

    def _add_timing(self, place: Place, name: str, timing: Timing) -> None:
        key = place.task, name
        self.timings.setdefault((place, name), []).append(timing)
        self.histories[key] = self.histories[key].after(timing)
        if not timing.outcome.may_be_timed:
            self.failed.add(key)


@dataclass
class ProfileLog:
    """A variant that cannot be profiled keeps its status."""

    job: Job
    failed: set[tuple[int, str]]
    operators: dict[tuple[int, str], list[OperatorTime]] = field(default_factory=dict)
    poll_seconds: float = POLL_SECONDS

    def program(self, assignment: Assignment) -> Program:
        return functools.partial(profiling_process.run, assignment)

    def add(self, group: Group, step: Step | None, report: Report) -> None:
        if isinstance(report, ProfileReport) and step:
            self.operators |= {(step.task, name): times for name, times in report.operators.items()}

    def add_lost(self, group: Group, step: Step, outcome: Outcome) -> None:
        pass
