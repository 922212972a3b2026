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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from opstudy.system import clock, machine
from opstudy.system.devices import Device

_TICK_SECONDS = 0.01  # the resolution of the system's CPU counters
_SHORTEST_LOAD_SECONDS = 15 * _TICK_SECONDS  # over less time, those counters say too little
_BUSY_CPU_TIMES = ("user", "nice", "system", "irq", "softirq", "steal")
_TOLERATED_CORES = 0.2
_WORKING_SHARE = 0.05  # a thread that runs for more of the time than this is at work
_STALLED_SHARE = 0.2  # threads that together wait for more of the time than this are stalled
_LARGEST_COPY_BYTES = 2**28
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905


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
        is_busy = others_seconds - rounding_error > (spare_cores + _TOLERATED_CORES) * elapsed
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
        self._start = clock.now()

    def helpers_at_work(self) -> int:
        """Count the threads besides this one that have used the CPU."""
        least_seconds = _WORKING_SHARE * (clock.now() - self._start)
        working = {thread for thread, seconds in self._since_start().items() if seconds.running > least_seconds}
        return len(working - {threading.get_native_id()})

    def are_stalled(self) -> bool:
        """Return whether the threads have spent much of the time waiting for a core."""
        waiting = sum(seconds.waiting for seconds in self._since_start().values())
        return waiting > _STALLED_SHARE * (clock.now() - self._start)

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
        if not threads.helpers_at_work():
            return


class _HeapCounts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS]


def heap_bytes() -> int:
    """Return what glibc's allocator has handed out and not got back, or 0 where there is no such count."""
    mallinfo = _mallinfo()
    if mallinfo is None:
        return 0
    counts = mallinfo()
    return counts.uordblks + counts.hblkhd  # from the heap, and mapped on their own


@functools.cache
def _mallinfo() -> Any:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function is not None:
        function.restype = _HeapCounts
    return function


def peak_bytes(call: Callable[[], object], device: Device) -> int | None:
    """Make the call, and return the most memory that it added, output included. None if the system cannot tell."""
    if device.is_accelerator:
        return device.peak_bytes(call)
    before = _reset_high_water_mark()
    call()
    if before is None:
        return None
    return max(0, _high_water_mark() - before)


def _reset_high_water_mark() -> int | None:
    """Lower this process's peak memory to what it holds at present, and return that. None if it cannot be done."""
    if machine.replaced_allocator(os.environ):  # it keeps its freed pages, so a call would seem to need none
        return None
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or a call would reuse pages that are already counted
        Path("/proc/self/clear_refs").write_text("5")
        return _high_water_mark()
    except (OSError, AttributeError):
        return None


def _high_water_mark() -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    if not match:
        raise OSError("no VmHWM")
    return int(match[1]) * 1024


@functools.cache
def evictor(device: Device, use_torch: bool) -> Callable[[], object]:
    """Return a function that empties the device's caches, by going over twice as much memory as they hold.

    It adds to that memory, because a plain fill may bypass the caches. torch's threads each sweep their own core's.
    """
    count = 2 * device.cache_bytes() // 4  # of float32 values
    if use_torch or device.is_accelerator:
        memory = device.place(sys.modules["torch"].ones(count))
    else:
        memory = np.ones(count, np.float32)
    return functools.partial(operator.iadd, memory, 1)


def copy_seconds(moved_bytes: int, device: Device, use_torch: bool, evict: Callable[[], object] | None) -> float | None:
    """Return how long a plain copy takes to read and write `moved_bytes` in all, into memory that is already there."""
    copied_bytes = moved_bytes // 2  # each is read once and written once
    size = min(copied_bytes, _LARGEST_COPY_BYTES)
    if size < 4:
        return None
    copy, source = _copier(size, device, use_torch)
    times: list[float] = []
    while _needs_another_copy(times, is_cold=evict is not None):
        if evict:
            evict()
            device.synchronize()
        start = clock.now()
        copy(source)
        device.synchronize()
        times.append(clock.now() - start)
    return statistics.median(times) * copied_bytes / size


def _copier(size: int, device: Device, use_torch: bool) -> tuple[Callable[[Any], object], Any]:
    """Return a function that copies its argument into `size` bytes of memory, and an argument for it."""
    if use_torch:
        torch = sys.modules["torch"]
        source = device.place(torch.ones(size // 4))
        target = device.place(torch.ones(size // 4))
        return target.copy_, source
    source = np.ones(size, np.uint8)
    target = np.ones(size, np.uint8)
    return lambda values: np.copyto(target, values), source


def _needs_another_copy(times: list[float], is_cold: bool) -> bool:
    """Ask for three copies, and for up to 50 if they are quick and need no eviction."""
    if len(times) < 3:
        return True
    return not is_cold and len(times) < 50 and sum(times) < 0.01
