"""Readings taken outside the timed blocks, to explain a time or to distrust it."""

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

import numpy as np
import psutil

from opstudy.system import machine
from opstudy.system.devices import Device

_TICK = 0.01  # the resolution of the system's CPU counters, in seconds
_TOLERATED_CORES = 0.2
_LARGEST_COPY = 2**28


class LoadWatch:
    """Other processes' use of the CPUs that this one runs on, from now on. A hypervisor's counts too."""

    def __init__(self) -> None:
        self._cpus = machine.usable_cpus()
        self._others, self._start = self._others_seconds(), time.perf_counter()

    def read(self, threads: int) -> tuple[float, bool]:
        """The cores that others used on average, and whether that left too few for `threads`."""
        others, elapsed = max(0.0, self._others_seconds() - self._others), time.perf_counter() - self._start
        physical_share = (psutil.cpu_count(logical=False) or 1) / (psutil.cpu_count() or 1)
        spare = max(0, len(self._cpus) - threads) * physical_share
        rounding = 1.5 * _TICK * math.sqrt(len(self._cpus))
        return others / elapsed, others - rounding > (spare + _TOLERATED_CORES) * elapsed

    def _others_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        kinds = ("user", "nice", "system", "irq", "softirq", "steal")
        busy = sum(getattr(times[cpu], kind, 0.0) for cpu in self._cpus if cpu < len(times) for kind in kinds)
        own = psutil.Process().cpu_times()
        return busy - time.process_time() - own.children_user - own.children_system


class ThreadWatch:
    """Which of this process's other threads use the CPU from now on."""

    def __init__(self) -> None:
        self._before, self._start = self._seconds(), time.perf_counter()

    def helpers_at_work(self) -> int:
        least = max(2.5 * _TICK, 0.05 * (time.perf_counter() - self._start))
        return sum(seconds - self._before.get(thread, 0.0) > least for thread, seconds in self._seconds().items())

    @staticmethod
    def _seconds() -> dict[int, float]:
        if sys.platform != "linux":  # elsewhere psutil's thread ids are not the system's
            return {}
        own = threading.get_native_id()
        return {t.id: t.user_time + t.system_time for t in psutil.Process().threads() if t.id != own}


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
        start = time.perf_counter()
        copy(source)
        device.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * (moved_bytes // 2) / size


def _high_water_mark() -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    if not match:
        raise OSError("no VmHWM")
    return int(match[1]) * 1024
