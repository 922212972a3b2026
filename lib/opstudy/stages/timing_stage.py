"""The second stage: time the variants that passed, in one worker after another, with nothing else running."""

import itertools
import random
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from opstudy.job import Job, Step
from opstudy.records import Checked, Measurement, Method
from opstudy.stages import check_stage, groups, open_cases, rows
from opstudy.stages.groups import Group
from opstudy.stages.runner import MustIsolate, Runner
from opstudy.stages.sustained_stage import SustainedRuns
from opstudy.stages.timing_log import ProfileLog, TimingLog
from opstudy.system.progress import once_a_second
from opstudy.timing import schedule
from opstudy.workers import idle

_MOST_WORKERS = 100  # that a budget can buy
_OPEN_SHARE = 1 / 3  # about that share of the cases get extra workers


def least_seconds(job: Job) -> float:
    """Return what timing a job takes if its variants are right, their calls short and their inputs free."""
    return job.preset.workers * len(_cases(job)) * (len(job.variants) + 1) * job.preset.seconds * 2


def start_interpreters(job: Job, runner: Runner) -> None:
    """Start the first workers' interpreters, so that they import their libraries beside those of the checks."""
    if _cases(job):
        _start_batch(job, runner, groups.groups_of(job), range(job.preset.workers))


def run(checked: Checked, runner: Runner, show_progress: Callable[[float], None], started: float) -> Measurement:
    """Time a checked job. Its budget counts from `started`, which is a reading of `time.monotonic`."""
    job = checked.job
    if not groups.may_fork(job):
        job = replace(job, preset=job.preset.in_one_pass())
    thread_pools_competed = False
    while True:
        attempt = _Attempt(checked, job, runner, show_progress, started)
        try:
            attempt.time()
        except MustIsolate as reason:
            if reason.thread_pools_compete:
                thread_pools_competed = True
                job = job.isolating(dict.fromkeys(job.variants, ""))
            job = job.isolating(reason.changed_state)
            if job.baseline in reason.changed_state and job.needs_answers_folder and not job.answers_folder:
                # The baseline can no longer be called beside the others, so it has to leave them its answers.
                checked = check_stage.run(job, runner, lambda _: None)
                job = checked.job
            continue
        return rows.measurement(checked, attempt.log, attempt.profiles.operators, thread_pools_competed)


class _Attempt:
    """Times a job from its first worker to its last, unless a variant turns out to disturb its neighbours."""

    def __init__(
        self, checked: Checked, job: Job, runner: Runner, show_progress: Callable[[float], None], started: float
    ) -> None:
        self.log = TimingLog.after(checked, job)
        self.profiles = ProfileLog(job, set())
        self._checked = checked
        self._job = job
        self._runner = runner
        self._groups = groups.groups_of(job)
        self._show_progress = once_a_second(show_progress)
        self._started = started

    def time(self) -> None:
        job, preset = self._job, self._job.preset
        cases = _cases(job)
        first_workers = range(preset.workers)
        self._run_worker(0, first_workers, cases)
        if preset.sustained_seconds:
            self._choose_methods(first_workers)
        for worker in first_workers[1:]:
            self._run_worker(worker, first_workers, cases)
        if job.profile:
            self._profile(cases)
        if preset.more_workers and cases:
            self._run_extra_workers(open_cases.find(self._checked, self.log))

    def _choose_methods(self, first_workers: range) -> None:
        """Hold sustained runs against the first worker's blocks, once those include any unwritten pages."""
        unpaid = [key for key, timing in self.log.first_passes().items() if timing.leaves_pages_unwritten]
        self._adopt(dict.fromkeys(unpaid, Method(pays_for_pages=True)), first_workers)
        runs = SustainedRuns(self.log, self._runner, self._groups)
        self._adopt(runs.choose_methods(), first_workers)
        self.log.sustained_seconds = runs.mean_seconds()

    def _adopt(self, methods: Mapping[tuple[int, str], Method], first_workers: range) -> None:
        """Have the first worker time again the cases whose methods change."""
        changed_cases = set()
        for (task, name), method in methods.items():
            history = self.log.histories[task, name]
            self.log.histories[task, name] = replace(history, method=method)
            if method != history.method:
                changed_cases.add(task)
        if changed_cases:
            self.log.discard(changed_cases)
            self._run_worker(0, first_workers, changed_cases)

    def _run_extra_workers(self, cases: Collection[int]) -> None:
        """Time the open cases further. The clock alone ends a budget, so the results are not looked at again."""
        preset, budget = self._job.preset, self._job.budget
        if not cases:
            return
        workers = range(preset.workers, _MOST_WORKERS if budget else preset.workers + preset.more_workers)
        elapsed_before = self._elapsed()
        for done, worker in enumerate(workers):
            seconds_per_worker = (self._elapsed() - elapsed_before) / max(done, 1)
            if budget and self._elapsed() + seconds_per_worker > budget:
                break
            self._run_worker(worker, workers, cases)

    def _run_worker(self, worker: int, workers: range, cases: Collection[int]) -> None:
        """Make all of one worker's passes over these cases. `workers` are those that will time the same cases."""
        job = self._job
        self.log.worker = worker
        with_work = [group for group in self._groups if self._steps(group, [0], cases)]
        _start_batch(job, self._runner, with_work, range(worker, workers.stop), first=workers.start)
        for passes in schedule.passes_by_process(job.preset):
            order = list(with_work)
            random.Random(f"{job.seed} {worker} {passes.start}").shuffle(order)
            for position, group in enumerate(order):
                for fraction in self._run_group(group, worker, self._steps(group, passes, cases)):
                    passes_done = passes.start + len(passes) * (position + fraction) / len(order)
                    self._show(worker + passes_done / job.preset.passes)
        for group in self._groups:
            self._runner.pool.release(group.environment, worker, is_spare=worker >= job.preset.workers)

    def _run_group(self, group: Group, worker: int, steps: Sequence[Step]) -> Iterator[float]:
        """Yield the fraction of the steps that is done."""
        for steps_left in self._runner.run(self.log, group, worker, steps):
            yield 1 - steps_left / len(steps)

    def _profile(self, cases: Collection[int]) -> None:
        self.profiles.failed |= self.log.failed
        for group in self._groups:
            for _ in self._runner.run(self.profiles, group, 0, self._steps(group, [0], cases)):
                pass

    def _steps(self, group: Group, passes: Sequence[int], cases: Collection[int]) -> list[Step]:
        steps = []
        for number, task in itertools.product(passes, group.tasks):
            variants = tuple(name for name in group.variants if (task, name) not in self.log.failed)
            if variants and task in cases:
                steps.append(Step(task, variants, number))
        return steps

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _show(self, workers_done: float) -> None:
        preset, budget = self._job.preset, self._job.budget
        extra_done = max(0, workers_done - preset.workers)
        work_done = min(workers_done, preset.workers) + _OPEN_SHARE * extra_done
        fraction = work_done / (preset.workers + _OPEN_SHARE * preset.more_workers)
        self._show_progress(min(fraction, self._elapsed() / budget) if budget else fraction)


def _cases(job: Job) -> set[int]:
    return {index for index, task in enumerate(job.tasks) if not task.edge_case}


def _start_batch(job: Job, runner: Runner, job_groups: Sequence[Group], workers: range, first: int = 0) -> None:
    """Start several workers' interpreters together, since none may start while another process is timing.

    A batch is as large as the memory allows, and batches begin at the worker `first`.
    """
    environments = list(dict.fromkeys(group.environment for group in job_groups))
    if not environments or not groups.may_fork(job):
        return
    size = max(1, min(idle.capacity() // len(environments), job.preset.workers))
    if (workers.start - first) % size == 0:
        for worker in workers[:size]:
            for environment in environments:
                runner.pool.start(environment, worker)
