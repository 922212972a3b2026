"""Readings taken outside the timed blocks, to explain a time or to distrust it."""

import contextlib
import ctypes
import functools
import math
import operator
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from opstudy.system import clock, machine
from opstudy.system.devices import Device

_TICK = 0.01  # the resolution of the system's CPU counters, in seconds
_TOLERATED_CORES = 0.2
_LARGEST_COPY = 2**28
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905


class LoadWatch:
    """Other processes' use of the CPUs that this one runs on. A hypervisor's counts too."""

    def __init__(self) -> None:
        self._cpus = machine.usable_cpus()
        self._marks: list[tuple[float, float]] = []
        self.mark()

    def mark(self) -> None:
        self._marks.append((clock.now(), self._others_seconds()))

    def read(self, threads: int) -> tuple[float, bool]:
        """The cores that others used on average, and whether that left too few for `threads`.

        It covers the time since the last mark, or since an earlier one if that is too short for the counters.
        """
        now = clock.now()
        start, before = next((each for each in reversed(self._marks) if now - each[0] > 15 * _TICK), self._marks[0])
        others, elapsed = max(0.0, self._others_seconds() - before), now - start
        spare = max(0, len(self._cpus) - threads) * _physical_share()
        rounding = 1.5 * _TICK * math.sqrt(len(self._cpus))
        return others / elapsed, others - rounding > (spare + _TOLERATED_CORES) * elapsed

    def _others_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        kinds = ("user", "nice", "system", "irq", "softirq", "steal")
        busy = sum(getattr(times[cpu], kind, 0.0) for cpu in self._cpus if cpu < len(times) for kind in kinds)
        own = psutil.Process().cpu_times()
        return busy - time.process_time() - own.children_user - own.children_system


@functools.cache
def _physical_share() -> float:
    return (psutil.cpu_count(logical=False) or 1) / (psutil.cpu_count() or 1)


class ThreadWatch:
    """How this process's threads run, and wait for a core, from now on. Only Linux tells."""

    def __init__(self) -> None:
        self._before, self._start = self._seconds(), clock.now()

    def helpers_at_work(self) -> int:
        """The threads besides this one that use the CPU."""
        least, own = 0.05 * (clock.now() - self._start), threading.get_native_id()
        return len([thread for thread, (running, _) in self._since().items() if thread != own and running > least])

    def are_stalled(self) -> bool:
        return sum(waiting for _, waiting in self._since().values()) > 0.2 * (clock.now() - self._start)

    def _since(self) -> dict[int, np.ndarray]:
        return {thread: seconds - self._before.get(thread, 0) for thread, seconds in self._seconds().items()}

    @staticmethod
    def _seconds() -> dict[int, np.ndarray]:
        found = {}
        for folder in Path("/proc/self/task").glob("*"):
            waiting = 0.0
            with contextlib.suppress(OSError):  # the thread has ended, or the kernel keeps no such count
                waiting = int((folder / "schedstat").read_text().split()[1]) / 1e9
            found[int(folder.name)] = np.array([clock.cpu_seconds([int(folder.name)]), waiting])
        return found


def wait_for_idle_threads() -> None:
    """A pool spins for a while after its last work. One that goes on for half a second is left to it."""
    for _ in range(25):
        threads = ThreadWatch()
        time.sleep(0.02)
        if not threads.helpers_at_work():
            return


class _HeapCounts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS]


def heap_bytes() -> int:
    """What glibc's allocator has handed out and not got back; 0 where there is no such count."""
    counts = _mallinfo()() if _mallinfo() else None
    return counts.uordblks + counts.hblkhd if counts else 0


@functools.cache
def _mallinfo() -> Any:
    if function := getattr(ctypes.CDLL(None), "mallinfo2", None):
        function.restype = _HeapCounts
    return function


def peak_bytes(call: Callable[[], object], device: Device) -> int | None:
    """The memory that a call adds at its highest, output included; None where the system cannot tell."""
    if device.is_accelerator:
        return device.peak_bytes(call)
    if machine.replaced_allocator(os.environ):  # it keeps its freed pages, so the call would seem to need none
        call()
        return None
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that are already counted
        Path("/proc/self/clear_refs").write_text("5")
        before = _high_water_mark()
    except (OSError, AttributeError):
        call()
        return None
    call()
    return max(0, _high_water_mark() - before)


@functools.cache
def evictor(device: Device, use_torch: bool) -> Callable[[], object]:
    """A function that pushes all else out of the device's caches, by a pass over twice as much memory as they hold.

    It adds, because a plain fill may bypass the caches. torch's threads each sweep their own core's.
    """
    count = 2 * device.cache_bytes() // 4
    use_torch = use_torch or device.is_accelerator
    memory = device.place(sys.modules["torch"].ones(count)) if use_torch else np.ones(count, np.float32)
    return functools.partial(operator.iadd, memory, 1)


def copy_seconds(moved_bytes: int, device: Device, use_torch: bool, evict: Callable[[], object] | None) -> float | None:
    """How long a plain copy, into memory that is already there, takes to read and write as many bytes."""
    size = min(moved_bytes // 2, _LARGEST_COPY)
    if size < 4:
        return None
    if use_torch:
        torch = sys.modules["torch"]
        source, target = (device.place(torch.ones(size // 4)) for _ in range(2))
        copy = target.copy_
    else:
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        copy = lambda values: np.copyto(target, values)  # noqa: E731
    times: list[float] = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < 0.01 and not evict):
        if evict:
            evict()
            device.synchronize()
        start = clock.now()
        copy(source)
        device.synchronize()
        times.append(clock.now() - start)
    return statistics.median(times) * (moved_bytes // 2) / size


def _high_water_mark() -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    if not match:
        raise OSError("no VmHWM")
    return int(match[1]) * 1024
