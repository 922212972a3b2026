"""The end of the first stage: look for an input that breaks each variant that has passed its checks."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opstudy.analysis.frame import FAULTS
from opstudy.checking.first_call import can_call_baseline_beside
from opstudy.checking.varying.sizes import sizes_in
from opstudy.job import Job, Step, Task
from opstudy.records import Check, Outcome, Trying, Varied
from opstudy.spec import VARIATIONS
from opstudy.stages import searching_process
from opstudy.stages.groups import Group
from opstudy.stages.messages import Assignment, Program, Report
from opstudy.stages.runner import Runner

_ENOUGH_VALUES = 2**20  # a larger case takes longer to set up, and its cuts show no more
_LEAST_TIMEOUT = 20  # seconds: a new stride or size may have to be compiled
_TIMEOUT_IN_CHECKS = 10  # times as long as all the checks took
_MOST_KINDS_DROPPED = 3

Checks = Mapping[tuple[int, str], Check]
Found = dict[tuple[int, str], list[Varied]]  # by task and variant


@dataclass
class _SearchLog:
    job: Job
    kinds: tuple[str, ...]
    found: Found
    poll_seconds: float = 0.02
    failed: set[tuple[int, str]] = field(default_factory=set)
    again: list[tuple[Step, tuple[str, ...]]] = field(default_factory=list)  # each step with its kinds
    _steps: list[Step] = field(default_factory=list)  # that the present process has yet to finish
    _trying: Trying | None = None

    def program(self, assignment: Assignment) -> Program:
        self._steps, self._trying = list(assignment.steps), None
        self.found.update({(step.task, name): [] for step in self._steps for name in step.variants})
        return functools.partial(searching_process.run, assignment, self.kinds)

    def add(self, group: Group, step: Step | None, report: Report) -> None:
        if step:
            self._steps.pop(0)
            self._trying = None
        elif isinstance(report, Trying):
            self._trying = report
        elif isinstance(report, Varied):
            self.found[self._steps[0].task, report.variant].append(report)

    def add_lost(self, group: Group, step: Step, outcome: Outcome) -> None:
        """Blame the variant that was running. The runner then starts the step again for the others."""
        whole_step = self._steps[0] if self._steps else step
        trying = self._trying
        if not trying:
            self._leave_out(step, self.kinds, outcome.message)
        elif trying.variant is None:
            self._without_kind(whole_step, trying.kind)
        elif outcome.status == "crashed" and len(whole_step.variants) > 1:  # an earlier one may have damaged the heap
            self._give_up(whole_step)
            self.again += [(replace(whole_step, variants=(name,)), self.kinds) for name in whole_step.variants]
        else:
            self.failed.difference_update((step.task, name) for name in whole_step.variants)
            self.failed.add((step.task, trying.variant))
            self._blame(step.task, trying, outcome)

    def _blame(self, task: int, trying: Trying, outcome: Outcome) -> None:
        assert trying.variant is not None
        found = self.found[task, trying.variant]
        if any(varied.status == "wrong" for varied in found):  # it was lost while its input was being shrunk
            return
        message = f"for {trying.input}, {outcome.message}" if trying.input else outcome.message
        lost = Varied(trying.variant, trying.kind, trying.phrase, "crashed", message, input=trying.input)
        if trying.kind == "nan":
            lost = replace(lost, status="differs", message=f"for {trying.phrase}, {outcome.message}")
        elif outcome.status == "timeout":
            lost = replace(lost, status="timeout")
        found.append(lost)

    def _without_kind(self, step: Step, kind: str) -> None:
        """The reference or the baseline was lost, so such an input is not valid."""
        self._give_up(step)
        kinds = tuple(other for other in self.kinds if other != kind)
        if kinds != self.kinds and len(self.job.vary) - len(kinds) <= _MOST_KINDS_DROPPED:
            self.again.append((step, kinds))

    def _give_up(self, step: Step) -> None:
        self.failed.update((step.task, name) for name in step.variants)

    def _leave_out(self, step: Step, kinds: Sequence[str], reason: str) -> None:
        for name in step.variants:
            self.found[step.task, name] = _left_out(name, kinds, reason)


def run(job: Job, checks: Checks, runner: Runner, job_groups: list[Group], checking_seconds: float) -> Found:
    """Search in one process at a time. What a process does here, even crash, costs no check and no timing."""
    found: Found = {}
    job = replace(job, timeout=min(job.timeout, max(_LEAST_TIMEOUT, round(_TIMEOUT_IN_CHECKS * checking_seconds))))
    chosen = {name: _tasks_for(job, checks, name) for name in job.variants} if job.vary else {}
    for name, tasks in chosen.items():
        reaches_baseline = name == job.baseline or can_call_baseline_beside(job, name, visits_revision=True)
        if not job.reference and not reaches_baseline:
            reason = "the baseline cannot run in its process; give a reference"
            found |= {(task, name): _left_out(name, job.vary, reason) for task in tasks}
            tasks.clear()
    for group in job_groups:
        steps = [Step(task, tuple(n for n in group.variants if task in chosen.get(n, ()))) for task in group.tasks]
        _search(job, runner, group, [step for step in steps if step.variants], job.vary, found)
    return found


def _search(job: Job, runner: Runner, group: Group, steps: list[Step], kinds: tuple[str, ...], found: Found) -> None:
    log = _SearchLog(job, kinds, found)
    for _ in runner.run(log, group, 0, steps):
        pass
    for step, other_kinds in log.again:
        _search(job, runner, group, [step], other_kinds, found)
        dropped = [kind for kind in kinds if kind not in other_kinds]
        for name in step.variants:
            found[step.task, name] += _left_out(name, dropped, "the reference or the baseline crashes or hangs on it")


def _left_out(name: str, kinds: Sequence[str], reason: str) -> list[Varied]:
    return [Varied(name, kind, VARIATIONS[kind], "left out", reason) for kind in kinds]


def _tasks_for(job: Job, checks: Checks, name: str) -> list[int]:
    """Choose one of each set of cases that differ only in size. A variant that failed an edge case needs none."""
    statuses = {index: checks[index, name].outcome.status for index in range(len(job.tasks))}
    if any(task.edge_case and statuses[index] in FAULTS for index, task in enumerate(job.tasks)):
        return []
    alike: dict[str, list[int]] = {}
    for index, task in enumerate(job.tasks):
        has_standard = job.reference or checks[index, job.baseline].outcome.status == "ok"
        if task.case is not None and statuses[index] == "ok" and has_standard:
            other_values = {key: value for key, value in task.case.items() if not _is_size(job, key)}
            alike.setdefault(repr(other_values), []).append(index)
    return [max(indices, key=lambda index: _preference(job.tasks[index])) for indices in alike.values()]


def _is_size(job: Job, key: str) -> bool:
    return any(sizes_in(task.case.get(key)) for task in job.tasks if task.case)


def _preference(task: Task) -> tuple[int, int]:
    """Prefer the largest case that is not too large, and then the most threads."""
    size = math.prod(length for value in (task.case or {}).values() for length in sizes_in(value))
    return size if size <= _ENOUGH_VALUES else -size, task.threads
