"""Run one measuring process, read its reports, and find whom to blame if it dies or hangs."""

import contextlib
import errno
import json
import os
import pickle
import tempfile
from collections.abc import Generator, Iterator
from typing import IO

from opstudy.job import REFUSED_INDEX, Heartbeat, Job, Row
from opstudy.system.processes import describe_exit
from opstudy.workers.interpreter import START_SECONDS, Interpreter, StartError

_POLL_SECONDS = 0.1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def reports(job: Job, interpreter: Interpreter, data: IO[bytes]) -> Generator[Row, None, None]:
    """If the process dies or hangs, the last report is `unfinished` and holds only those to blame."""
    with contextlib.ExitStack() as stack:
        # Files without names: nothing is left behind, however this process ends.
        job_file, report_file, beat_file, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
        pickle.dump(job, job_file)
        job_file.seek(0)
        beat = Heartbeat(beat_file.fileno(), list(job.variants))
        beat("start")
        descriptors = [file.fileno() for file in (job_file, data, report_file, beat_file, log)]
        wait = stack.enter_context(interpreter.running(descriptors))
        waiting, reader = list(job.todo), _LineReader(report_file)
        while True:
            code = wait(_POLL_SECONDS)
            stage, variant, seconds = beat.read()
            for report in reader.new_reports():
                waiting.remove((report["pass"], report["task"]))
                yield report
                if not waiting or report.get("is_last"):
                    return
            limit = {"call": job.timeout, "start": START_SECONDS}.get(stage, max(5 * job.timeout, 30))
            if code is not None or seconds > limit:
                break

        if code is None:
            row = {"status": "timeout", "message": f"the {stage} took more than {limit:g} s"}
        elif code == REFUSED_INDEX and job.tasks[waiting[0][1]].edge_case:
            message = "refuses the index by a device-side assert"
            row = {"status": "ok", "message": message, "checked_against": "reference"}
        else:
            _require_room()
            row = {"status": "crashed", "message": f"during the {stage}, the worker {describe_exit(code, log)}"}
        if stage == "start":
            raise StartError(row["message"])
        names = job.todo[waiting[0]]
        blamed = [variant] if variant in names else names
        yield {"pass": waiting[0][0], "task": waiting[0][1], "rows": dict.fromkeys(blamed, row), "unfinished": True}


@contextlib.contextmanager
def naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        remedy = "Free some space, or set TMPDIR to a folder on another disk"
        raise OSError(error.errno, f"the disk that holds {tempfile.gettempdir()} is full. {remedy}") from None


def _require_room() -> None:
    """A process that cannot write its report dies through no fault of a variant's."""
    with tempfile.TemporaryFile() as file:
        file.write(bytes(2**20))
        file.flush()


class _LineReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self._offset = file.fileno(), 0

    def new_reports(self) -> Iterator[Row]:
        size = os.fstat(self._descriptor).st_size
        for line in os.pread(self._descriptor, size - self._offset, self._offset).split(b"\n")[:-1]:
            self._offset += len(line) + 1
            yield json.loads(line)
