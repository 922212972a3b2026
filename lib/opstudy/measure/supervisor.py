"""Run a job's workers one after another, and carry on when one of them dies."""

import json
import linecache
import os
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from opstudy.measure import interpreters
from opstudy.measure.job import Heartbeat, Job, PackedVariant, Row
from opstudy.system.processes import describe_exit, guarded, inherited_environment, module_command, scratch_folder

# glibc moves both thresholds as a process runs, so one variant's temporary could speed up another for good.
PINNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# Numba is among them because its first parallel call sets torch's count to its own.
_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMBA")
_MOST_FRAMES = 5
_POLL_SECONDS = 0.1
_START_SECONDS = 300.0
_WORKER = "opstudy.measure.worker"


class CrowdedError(Exception):
    """Variants in one worker woke different thread pools, which slow each other."""


@dataclass
class Record:
    """All that the workers reported."""

    outcomes: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
    checks: list[Row] = field(default_factory=list)
    processes: dict[int, Row] = field(default_factory=dict)
    readings: list[Row] = field(default_factory=list)
    failed: dict[int, set[str]] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)  # the user's own that the workers imported, with digests
    modules_complete: bool = True  # a worker that died, or an import that failed, may have needed more

    def add(self, job: Job, group: int, report: Row) -> None:
        task = job.tasks[report["task"]]
        place = {"case": task.name, "worker": job.worker, "group": group}
        self.modules |= report.get("modules", {})
        for variant, row in report["rows"].items():
            if report.get("unfinished") or row.get("import_failed"):
                self.modules_complete = False
            if row.get("frames"):
                row["traceback"] = _traceback(row["frames"])
            if job.private and not task.edge_case and row["status"] in ("error", "crashed"):
                row["message"] = f"{row.get('error_type', 'its worker ended')}; the details are private"
            if "reading" in row:
                self.readings.append({**place, "variant": variant, "values": row.pop("reading")})
            if task.edge_case:
                self.checks.append({"edge_case": task.name, "variant": variant, **row})
            else:
                self.outcomes.append({**place, "variant": variant, **row})
            if row["status"] != "ok":
                self.failed.setdefault(report["task"], set()).add(variant)
        self.samples += [place | sample for sample in report.get("samples", [])]
        if "process" in report:
            self.processes[group] = report["process"]


def _traceback(frames: list[tuple[str, int, str]]) -> str:
    lines = []
    for file, number, function in frames[-_MOST_FRAMES:]:
        place = "a cell" if "ipykernel" in file else Path(file).name
        lines += [f"In {function}, line {number} of {place}:", f"    {linecache.getline(file, number).strip()}"]
    return "\n".join(line for line in lines if line.strip())


def least_seconds(job: Job) -> float:
    """What a job takes if its variants are right, their calls short and their inputs free."""
    cases = sum(not task.edge_case for task in job.tasks)
    return job.preset.workers * (len(_groups(job)) + cases * (len(job.variants) + 1) * job.preset.seconds)


def run(job: Job, show_progress: Callable[[float], None]) -> Record:
    if job.reference or len({variant.process for variant in job.variants.values()}) == 1:
        return _run_workers(job, show_progress)
    with scratch_folder() as answers:
        return _run_workers(replace(job, answers=str(answers)), show_progress)


def _groups(job: Job) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name, variant in job.variants.items():
        groups.setdefault(name if variant.isolated else variant.process, []).append(name)
    return list(groups.values())


def _run_workers(job: Job, show_progress: Callable[[float], None]) -> Record:
    """The number of workers is fixed beforehand: adding more until a result turns significant would fake one."""
    groups = _groups(job)
    timed = [index for index, task in enumerate(job.tasks) if not task.edge_case]
    edge = [index for index, task in enumerate(job.tasks) if task.edge_case]
    record, done = Record(), 0.0
    total = len(groups) * (job.preset.workers * len(timed) + len(edge) / 10)
    for worker in range(job.preset.workers):
        order = list(enumerate(groups))
        if worker:  # at first the baseline leads, so that the others know where it cannot be called
            random.Random(f"{job.seed} {worker}").shuffle(order)
        for group, names in order:
            own_threads = job.variants[names[0]].env.get("OMP_NUM_THREADS") or ""
            threads = int(own_threads) if own_threads.isdecimal() else job.threads
            # Edge cases come last: their odd shapes and errors must not leave a mark on the timings.
            todo = dict.fromkeys(timed + edge * (worker == 0), names)
            while todo := _without_failures(todo, record.failed):
                share = replace(job, threads=threads, worker=worker, todo=dict(todo), failed=record.failed)
                with closing(_reports(share)) as reports:
                    for report in reports:
                        if report.get("crowded"):
                            raise CrowdedError
                        record.add(share, group, report)
                        if not report.get("unfinished"):
                            del todo[report["task"]]
                            done += 1 if report["task"] in timed else 0.1
                            show_progress(done / total)
    show_progress(1.0)
    return record


def _without_failures(todo: dict[int, list[str]], failed: dict[int, set[str]]) -> dict[int, list[str]]:
    left = {task: [name for name in names if name not in failed.get(task, ())] for task, names in todo.items()}
    return {task: names for task, names in left.items() if names}


def _reports(job: Job) -> Generator[Row, None, None]:
    """Run one process. If it dies or hangs, the last report is `unfinished` and holds only those to blame."""
    with ExitStack() as stack:
        # Files without names: nothing is left behind, however this process ends.
        job_file, report_file, beat_file, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
        pickle.dump(job, job_file)
        job_file.seek(0)
        beat = Heartbeat(beat_file.fileno(), list(job.variants))
        beat("start")
        descriptors = [file.fileno() for file in (job_file, report_file, beat_file)]
        first = job.variants[next(iter(job.todo.values()))[0]]
        entry_point = f"from {_WORKER} import main; main()"
        command = interpreters.command(first.python, entry_point) if first.python else module_command(_WORKER)
        command += map(str, descriptors)
        child = stack.enter_context(
            guarded(command, env=_environment(job, first), pass_fds=descriptors, stdout=log, stderr=log)
        )
        waiting, reader = list(job.todo), _LineReader(report_file)
        while True:
            try:
                code = child.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                code = None
            stage, variant, seconds = beat.read()
            for report in reader.new_reports():
                waiting.remove(report["task"])
                yield report
            if not waiting:
                return
            limit = {"call": job.timeout, "start": _START_SECONDS}.get(stage, max(5 * job.timeout, 30))
            if code is not None or seconds > limit:
                break

        if code is None:
            row = {"status": "timeout", "message": f"the {stage} took more than {limit:g} s"}
        else:
            row = {"status": "crashed", "message": f"during the {stage}, the worker {describe_exit(code, log)}"}
        names = job.todo[waiting[0]]
        if stage == "start" and not first.env and not first.python:
            raise RuntimeError(f"no worker could start: {row['message']}")
        blamed = [variant] if variant in names else names
        yield {"task": waiting[0], "rows": dict.fromkeys(blamed, row), "unfinished": True}


class _LineReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self._offset = file.fileno(), 0

    def new_reports(self) -> Iterator[Row]:
        size = os.fstat(self._descriptor).st_size
        for line in os.pread(self._descriptor, size - self._offset, self._offset).split(b"\n")[:-1]:
            self._offset += len(line) + 1
            yield json.loads(line)


def _environment(job: Job, variant: PackedVariant) -> dict[str, str]:
    variables = {
        **(interpreters.environment() if variant.python else inherited_environment()),
        **PINNED_ALLOCATOR,
        **{f"{library}_NUM_THREADS": str(job.threads) for library in _THREAD_VARIABLES},
        **({"VECLIB_MAXIMUM_THREADS": str(job.threads)} if sys.platform == "darwin" else {}),  # Apple's Accelerate
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would still be starting while we time
        **job.environment,
        **variant.env,
    }
    return {name: value for name, value in variables.items() if value is not None}
