"""Run one piece of work in a process, read its reports as they come, and notice if it dies or hangs."""

import contextlib
import errno
import os
import pickle
import resource
import struct
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from opstudy.job import Announce
from opstudy.system.processes import describe_exit
from opstudy.workers.heartbeat import Beat, Heartbeat
from opstudy.workers.interpreter import START_SECONDS, Interpreter, StartError

_LENGTH = struct.Struct("<Q")  # precedes each pickled report
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Work:
    """What a process is to do. `function` takes the descriptor of the data file, and yields the reports."""

    function: Callable[[Announce, int], Iterable[object]]
    variants: Sequence[str]  # the names that it may announce
    timeout: float  # seconds for one call of a variant. Other activities get five times as long

    def time_limit(self, beat: Beat) -> float:
        if beat.activity == "call":
            return self.timeout
        if beat.activity == "start":
            return START_SECONDS
        return max(5 * self.timeout, 30)


class ProcessLost(Exception):
    """A process died or hung before it had finished its work."""

    def __init__(self, message: str, variant: str | None, exit_code: int | None) -> None:
        super().__init__(message)
        self.variant = variant  # the one that it was busy with, if any
        self.exit_code = exit_code  # None if it hung


def run(work: Work, interpreter: Interpreter, data: IO[bytes], poll_seconds: float) -> Generator[list[Any], None, None]:
    """Yield the new reports after each poll, even if there are none. Closing the generator ends the process."""
    with contextlib.ExitStack() as stack:
        # Files without names leave nothing behind, however this process ends.
        work_file, report_file, beat_file, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(4))
        pickle.dump(work, work_file)
        work_file.seek(0)
        heartbeat = Heartbeat(beat_file.fileno(), work.variants)
        heartbeat.announce("start")
        descriptors = [file.fileno() for file in (work_file, data, report_file, beat_file, log)]
        wait = stack.enter_context(interpreter.running(descriptors))
        reader = _ReportReader(report_file)
        while True:
            exit_code = wait(poll_seconds)
            beat = heartbeat.read()
            yield list(reader.new_reports())
            if reader.is_finished:
                return
            if exit_code is not None or beat.seconds > work.time_limit(beat):
                raise _loss(work, beat, exit_code, log)


def serve(work_descriptor: int, data_descriptor: int, report_descriptor: int, beat_descriptor: int) -> None:
    """Do the work that `run` has sent. This is the other end, inside the new process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, the system should end this process and not the user's
        Path("/proc/self/oom_score_adj").write_text("1000")
    with os.fdopen(work_descriptor, "rb") as file:
        work: Work = pickle.load(file)
    heartbeat = Heartbeat(beat_descriptor, work.variants)
    with os.fdopen(report_descriptor, "wb") as reports:
        for report in work.function(heartbeat.announce, data_descriptor):
            heartbeat.announce("report")
            pickled = pickle.dumps(report)
            reports.write(_LENGTH.pack(len(pickled)) + pickled)
            reports.flush()
        reports.write(_LENGTH.pack(0))


@contextlib.contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """Give an error about a full disk the folder's name and a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        remedy = "Free some space, or set TMPDIR to a folder on another disk"
        raise OSError(error.errno, f"the disk that holds {tempfile.gettempdir()} is full. {remedy}") from None


def _loss(work: Work, beat: Beat, exit_code: int | None, log: IO[bytes]) -> Exception:
    if exit_code is None:
        message = f"the {beat.activity} took more than {work.time_limit(beat):g} s"
    else:
        _require_room()
        message = f"during the {beat.activity}, the worker {describe_exit(exit_code, log)}"
    if beat.activity == "start":
        return StartError(message)
    return ProcessLost(message, beat.variant, exit_code)


def _require_room() -> None:
    """Raise OSError if the disk is full. A process that cannot write its report dies through no variant's fault."""
    with tempfile.TemporaryFile() as file:
        file.write(bytes(2**20))
        file.flush()


class _ReportReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        self._offset = 0
        self.is_finished = False

    def new_reports(self) -> Iterator[Any]:
        """Yield the reports that have been written whole since the last time."""
        size = os.fstat(self._descriptor).st_size
        while self._offset + _LENGTH.size <= size:
            (length,) = _LENGTH.unpack(os.pread(self._descriptor, _LENGTH.size, self._offset))
            start = self._offset + _LENGTH.size
            if length == 0:
                self.is_finished = True
                return
            if start + length > size:
                return
            self._offset = start + length
            yield pickle.loads(os.pread(self._descriptor, length, start))
