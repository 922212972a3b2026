"""Watch what else is using the CPU: other processes, and the other threads of this one."""

import contextlib
import functools
import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from opstudy.system import clock, machine

_TICK_SECONDS = 0.01  # the resolution of the system's CPU counters
_SHORTEST_LOAD_SECONDS = 15 * _TICK_SECONDS  # over less time, those counters say too little
_BUSY_CPU_TIMES = ("user", "nice", "system", "irq", "softirq", "steal")
TOLERATED_CORES = 0.2
_WORKING_SHARE = 0.05  # a thread that runs for more of the time than this is at work
_STALLED_SHARE = 0.2  # threads that together wait for more of the time than this are stalled


@dataclass(frozen=True)
class _LoadMark:
    time: float
    others_seconds: float  # the CPU time that other processes had used by then


class LoadWatch:
    """Watches how much other processes, and a hypervisor, use the CPUs that this process runs on."""

    def __init__(self) -> None:
        self._cpus = machine.usable_cpus()
        self._marks: list[_LoadMark] = []
        self.mark()

    def mark(self) -> None:
        """Start a new period for `read`."""
        self._marks.append(_LoadMark(clock.now(), self._others_seconds()))

    def read(self, threads: int) -> tuple[float, bool]:
        """Return the cores that others used on average, and whether that left too few for `threads`.

        It covers the time since the last mark, or since an earlier one if that is too short for the counters.
        """
        now = clock.now()
        start = self._last_usable_mark(now)
        elapsed = now - start.time
        others_seconds = max(0.0, self._others_seconds() - start.others_seconds)
        spare_cores = max(0, len(self._cpus) - threads) * _cores_per_logical_cpu()
        rounding_error = 1.5 * _TICK_SECONDS * math.sqrt(len(self._cpus))
        is_busy = others_seconds - rounding_error > (spare_cores + TOLERATED_CORES) * elapsed
        return others_seconds / elapsed, is_busy

    def _last_usable_mark(self, now: float) -> _LoadMark:
        for mark in reversed(self._marks):
            if now - mark.time > _SHORTEST_LOAD_SECONDS:
                return mark
        return self._marks[0]

    def _others_seconds(self) -> float:
        """Return the time that these CPUs have spent on anything but this process and its children."""
        times_by_cpu = psutil.cpu_times(percpu=True)
        usable = [times_by_cpu[cpu] for cpu in self._cpus if cpu < len(times_by_cpu)]
        busy_seconds = sum(getattr(times, kind, 0.0) for times in usable for kind in _BUSY_CPU_TIMES)
        this_process = psutil.Process().cpu_times()
        return busy_seconds - time.process_time() - this_process.children_user - this_process.children_system


@functools.cache
def _cores_per_logical_cpu() -> float:
    return (psutil.cpu_count(logical=False) or 1) / (psutil.cpu_count() or 1)


@dataclass(frozen=True)
class _ThreadSeconds:
    running: float = 0.0
    waiting: float = 0.0  # for a core


class ThreadWatch:
    """Watches how long this process's threads run, and wait for a core, from its creation on. Only Linux tells."""

    def __init__(self) -> None:
        self._at_start = _seconds_by_thread()
        self._process_seconds_at_start = time.process_time()
        self._start = clock.now()

    def threads_at_work(self) -> int:
        """Count this thread, and the others that have used the CPU.

        Their share is taken of the time that this one did not wait for a core, so that a busy machine hides none.
        """
        by_thread = self._since_start()
        this_thread = by_thread.pop(threading.get_native_id(), None)
        if this_thread is None:
            return 1
        seconds = clock.now() - self._start
        least_seconds = _WORKING_SHARE * max(this_thread.running, seconds - this_thread.waiting)
        others = sum(other.running > least_seconds for other in by_thread.values())
        # Threads that have ended show only in the process's time.
        cores = (time.process_time() - self._process_seconds_at_start) / seconds
        return max(1 + others, math.ceil(cores - TOLERATED_CORES))

    def are_stalled(self) -> bool:
        """Return whether there are several threads, which have spent much of the time waiting for a core."""
        by_thread = self._since_start()
        waiting = sum(seconds.waiting for seconds in by_thread.values())
        return len(by_thread) > 1 and waiting > _STALLED_SHARE * (clock.now() - self._start)

    def _since_start(self) -> dict[int, _ThreadSeconds]:
        differences = {}
        for thread, now in _seconds_by_thread().items():
            before = self._at_start.get(thread, _ThreadSeconds())
            differences[thread] = _ThreadSeconds(now.running - before.running, now.waiting - before.waiting)
        return differences


def _seconds_by_thread() -> dict[int, _ThreadSeconds]:
    seconds = {}
    for folder in Path("/proc/self/task").glob("*"):
        thread = int(folder.name)
        waiting = 0.0
        with contextlib.suppress(OSError):  # the thread has ended, or the kernel keeps no such count
            waiting = int((folder / "schedstat").read_text().split()[1]) / 1e9
        seconds[thread] = _ThreadSeconds(clock.cpu_seconds([thread]), waiting)
    return seconds


def wait_for_idle_threads() -> None:
    """Wait up to half a second for the other threads to rest. A pool spins for a while after its last work."""
    for _ in range(25):
        threads = ThreadWatch()
        time.sleep(0.02)
        if threads.threads_at_work() == 1:
            return
