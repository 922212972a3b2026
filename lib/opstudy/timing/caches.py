"""Empty a device's caches, see whether others do, and time the plain copy against which bandwidth is set."""

import functools
import operator
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from opstudy.system import clock
from opstudy.system.devices import Device

_LARGEST_COPY_BYTES = 2**28
_PROBE_BYTES = 2**18  # they fit in a core's own cache
_EMPTIED = 1.5  # after a pause, a read took 1.0 times as long beside idle loops, and over 1.7 beside streaming ones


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


def are_emptied_by_others() -> bool:
    """Return whether the processes that get this core during a pause push this one's data out of the caches."""
    one_value_a_line = np.ones(_PROBE_BYTES // 8)[::8]

    def seconds_to_read() -> float:
        start = clock.now()
        one_value_a_line.sum()
        return clock.now() - start

    def is_slow_after_pause() -> bool:
        warm_seconds = min(seconds_to_read() for _ in range(3))
        time.sleep(0.003)
        one_value_a_line[:2].sum()  # so that NumPy's own code is warm again
        return seconds_to_read() > _EMPTIED * warm_seconds

    return all(is_slow_after_pause() for _ in range(4))  # one pause may have moved this thread to another core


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
