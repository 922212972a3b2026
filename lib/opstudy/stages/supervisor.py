"""Decide which process measures what, run them one after another, and carry on when one of them dies."""

import contextlib
import random
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from opstudy.errors import UsageError
from opstudy.job import Job, Row, Todo
from opstudy.revisions import repository as revisions
from opstudy.sending import sources
from opstudy.stages import schedule
from opstudy.stages.record import Record
from opstudy.system import devices
from opstudy.system.processes import inherited_environment, scratch_folder
from opstudy.workers import forkserver, other_python, process
from opstudy.workers import interpreter as launcher
from opstudy.workers.interpreter import Interpreter, StartError

# glibc moves both thresholds as a process runs, so one variant's temporary could speed up another for good.
PINNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# Numba is among them because its first parallel call sets torch's count to its own.
_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMBA")
_COMPILER = "torch._inductor.compile_fx"
_MOST_WORKERS = 100  # that a budget can buy

StillOpen = Callable[[Record, Job], Collection[str]]  # the names of the cases that more workers would help


class _StartAgain(Exception):
    """Some variants disturb their neighbours, and must run apart."""

    def __init__(self, changes: dict[str, str], crowded: bool) -> None:
        self.changes, self.crowded = changes, crowded


@dataclass(frozen=True)
class _Lane:
    """Variants that take turns in one process, and their tasks at one thread count."""

    group: int
    names: tuple[str, ...]
    tasks: tuple[int, ...]
    threads: int
    python: str
    variables: tuple[tuple[str, str], ...]

    @property
    def kind(self) -> tuple:
        """Lanes of one kind are forks of the same interpreters."""
        return self.python, self.variables


def least_seconds(job: Job) -> float:
    """What a job takes if its variants are right, their calls short and their inputs free."""
    cases = sum(not task.edge_case for task in job.tasks)
    return job.preset.workers * cases * (len(job.variants) + 1) * job.preset.seconds * 2


def run(
    job: Job, data: IO[bytes], show_progress: Callable[[float], None], still_open: StillOpen
) -> tuple[Record, Job, bool]:
    """The record, the job as it ran in the end, and whether competing thread pools moved every variant apart."""
    crowded, start = False, time.monotonic()
    while True:
        commits = {each.revision: each.repository for each in job.variants.values() if each.revision}
        with scratch_folder() if job.needs_answers or commits else contextlib.nullcontext("") as scratch:
            for commit, repository in commits.items():
                revisions.check_out(repository, commit, Path(scratch))
            try:
                attempt = _Run(replace(job, scratch=str(scratch)), data, start)
                return attempt.complete(show_progress, still_open), job, crowded
            except _StartAgain as reason:
                crowded |= reason.crowded
                variants = dict(job.variants)
                for name in variants if reason.crowded else reason.changes:
                    changes = reason.changes.get(name, variants[name].changes)
                    variants[name] = replace(variants[name], isolated=True, changes=changes)
                job = replace(job, variants=variants)


class _Run:
    def __init__(self, job: Job, data: IO[bytes], start: float) -> None:
        # macOS's libraries do not survive a fork, and a fork would take seconds to open a device again.
        self._will_fork = sys.platform == "linux" and not devices.is_accelerator(job.device)
        self._job = replace(job, preset=job.preset if self._will_fork else job.preset.in_one_pass())
        self._data, self._start, self._record = data, start, Record()
        self._cases = {task.name for task in job.tasks if not task.edge_case}  # of the present stage
        self._stage = range(job.preset.workers)
        self._lanes = list(_lanes(job))
        self._kinds = {lane.kind: lane for lane in self._lanes}
        self._interpreters: dict[tuple[tuple, int], Interpreter] = {}  # by kind and worker

    def complete(self, show_progress: Callable[[float], None], still_open: StillOpen) -> Record:
        job, preset = self._job, self._job.preset
        expected = preset.workers + preset.more_workers / 3  # about that share of the cases stay open

        def show(workers: float) -> None:
            share = min(workers, preset.workers + (workers - preset.workers) / 3) / expected
            show_progress(min(share, self._elapsed() / job.budget) if job.budget else share)

        try:
            self._run_stage(show)
            self._cases = set(still_open(self._record, job) if preset.more_workers and self._cases else ())
            self._stage = range(preset.workers, _MOST_WORKERS if job.budget else preset.workers + preset.more_workers)
            if self._cases:
                self._run_stage(show)
        except _StartAgain:
            while self._interpreters:
                launcher.keep(self._interpreters.popitem()[1])
            raise
        finally:
            for interpreter in self._interpreters.values():
                interpreter.close()
        show_progress(1.0)
        return self._record

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _run_stage(self, show: Callable[[float], None]) -> None:
        """How many workers a budget buys depends on the clock alone, so the results are still looked at only twice."""
        is_second, begun = self._stage.start > 0, self._elapsed()
        for count, worker in enumerate(self._stage):
            each = (self._elapsed() - begun) / max(count, 1)
            if is_second and self._job.budget and self._elapsed() + each > self._job.budget:
                break
            for done in self._run_worker(worker):
                show(worker + done)
            for key in [key for key in self._interpreters if key[1] == worker]:
                launcher.keep(self._interpreters.pop(key), is_spare=is_second)

    def _run_worker(self, worker: int) -> Iterator[float]:
        """Yields the fraction that is done."""
        job = replace(self._job, worker=worker)
        for passes in schedule.forks(job, worker):
            is_first, lanes = worker == passes.start == 0, list(self._lanes)
            if not is_first:  # at first the baseline leads, so that the others know where it cannot be called
                random.Random(f"{job.seed} {worker} {passes.start}").shuffle(lanes)
            for position, lane in enumerate(lanes):
                todo = self._todo(lane, passes)
                if is_first:  # edge cases come last: their odd shapes and errors must not leave a mark on the timings
                    todo |= {(0, index): list(lane.names) for index in lane.tasks if job.tasks[index].edge_case}
                for done in self._run_lane(job, lane, todo):
                    yield (passes.start + len(passes) * (position + done) / len(lanes)) / job.preset.passes
        if job.profile and worker == job.preset.workers - 1:  # in processes that time nothing afterwards
            for lane in self._lanes:
                yield from (1.0 for _ in self._run_lane(replace(job, only_profiles=True), lane, self._todo(lane, [0])))

    def _todo(self, lane: _Lane, passes: Sequence[int]) -> Todo:
        tasks = self._job.tasks
        cases = [index for index in lane.tasks if tasks[index].name in self._cases and not tasks[index].edge_case]
        return schedule.todo(self._job, passes, cases, lane.names, self._record)

    def _run_lane(self, job: Job, lane: _Lane, todo: Todo) -> Iterator[float]:
        """Run processes until all is done, and yield the fraction that is."""
        record, total = self._record, len(todo)
        while todo := schedule.without_failures(todo, record.failed):
            share = replace(job, threads=lane.threads, todo=dict(todo), failed=record.failed, checked=record.checked)
            shown = time.monotonic()
            with contextlib.closing(self._reports(lane, share)) as reports:
                for report in reports:
                    if not lane.python and "PYTHONPATH" not in job.variants[lane.names[0]].env:
                        sources.require_same(report.get("sources", {}))
                    if refusals := [row["refusal"] for row in report["rows"].values() if "refusal" in row]:
                        raise UsageError(refusals[0])
                    if report.get("crowded") or report.get("changes"):
                        raise _StartAgain(report.get("changes", {}), report.get("crowded", False))
                    record.add(share, lane.group, report)
                    if not report.get("unfinished"):
                        del todo[report["pass"], report["task"]]
                    if time.monotonic() - shown > 1:  # drawing a bar takes a core from the process
                        shown = time.monotonic()
                        yield 1 - len(todo) / total
        yield 1.0

    def _reports(self, lane: _Lane, job: Job) -> Generator[Row, None, None]:
        try:
            interpreter = self._interpreter(lane, job.worker)
            yield from process.reports(replace(job, is_forked=interpreter.can_fork), interpreter, self._data)
        except StartError as error:
            if not lane.python and not job.variants[lane.names[0]].env:
                raise RuntimeError(f"no worker could start: {error}") from None
            if spent := self._interpreters.pop((lane.kind, job.worker), None):
                spent.close()
            for index, names in {index: names for (_, index), names in reversed(job.todo.items())}.items():
                rows = {name: {"status": "crashed", "message": str(error)} for name in names}
                yield {"task": index, "rows": rows, "unfinished": True}

    def _interpreter(self, lane: _Lane, worker: int) -> Interpreter:
        """Later workers' interpreters start beside this one, since nothing may start while another process times."""
        wanted = [(lane.kind, worker)]
        if self._will_fork:
            ahead = max(1, min(launcher.most_kept() // len(self._kinds), self._job.preset.workers))
            workers = range(worker, min(self._stage.stop, worker + ahead - (worker - self._stage.start) % ahead))
            wanted += [(kind, each) for each in workers for kind in self._kinds if self._has_work(kind)]
        loading = {}
        for kind, each in dict.fromkeys(wanted):
            interpreter = self._interpreters.get((kind, each))
            if not interpreter or not interpreter.is_usable:
                if interpreter:
                    interpreter.close()
                if interpreter and (kind, each) != wanted[0]:  # it will start again when its turn comes
                    continue
                interpreter = self._interpreters[kind, each] = launcher.take(
                    kind[0], dict(kind[1]), each, self._will_fork
                )
            interpreter.preload(self._libraries(kind) if self._will_fork else [])
            loading[kind, each] = interpreter
        for key, interpreter in reversed(loading.items()):
            try:
                interpreter.wait_until_ready()
            except StartError:
                interpreter.close()
                if key == wanted[0]:
                    raise
        return loading[wanted[0]]

    def _has_work(self, kind: tuple) -> bool:
        lanes = [lane for lane in self._lanes if lane.kind == kind]
        return any(schedule.without_failures(self._todo(lane, [0]), self._record.failed) for lane in lanes)

    def _libraries(self, kind: tuple) -> list[str]:
        """What the forks are known to import."""
        variants = [self._job.variants[name] for lane in self._lanes if lane.kind == kind for name in lane.names]
        names = [name for variant in variants for name in (*variant.needs, *[_COMPILER] * variant.compiles)]
        learned = self._record.libraries if len(self._kinds) == 1 else {}
        return [name for name in dict.fromkeys([*names, *learned]) if forkserver.is_harmless(name)]


def _lanes(job: Job) -> Iterator[_Lane]:
    groups: dict[object, list[str]] = {}
    for name in job.variants:
        groups.setdefault(job.group_of(name), []).append(name)
    for group, names in enumerate(groups.values()):
        first = job.variants[names[0]]
        for count in dict.fromkeys(task.threads for task in job.tasks):
            own = first.env.get("OMP_NUM_THREADS") or ""
            threads = int(own) if own.isdecimal() else count
            tasks = tuple(index for index, task in enumerate(job.tasks) if task.threads == count)
            variables = tuple(_environment(job, names[0], threads).items())
            yield _Lane(group, tuple(names), tasks, threads, first.python, variables)


def _environment(job: Job, name: str, threads: int) -> dict[str, str]:
    variant = job.variants[name]
    variables = {
        **(other_python.environment() if variant.python else inherited_environment()),
        **PINNED_ALLOCATOR,
        **{f"{library}_NUM_THREADS": str(threads) for library in _THREAD_VARIABLES},
        **({"VECLIB_MAXIMUM_THREADS": str(threads)} if sys.platform == "darwin" else {}),  # Apple's Accelerate
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would still be starting while we time
        "JE_ARROW_MALLOC_CONF": "background_thread:false",  # or importing pandas would rule out a fork
        **job.environment,
        **variant.env,
    }
    return {name: value for name, value in variables.items() if value is not None}
