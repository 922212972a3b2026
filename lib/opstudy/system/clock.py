"""The clock that times calls. It is saved before any of the user's code runs, which may replace `time.perf_counter`."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterable

_saved_clock = [time.perf_counter]  # in a list, since freezegun replaces every module variable that holds it
thread_seconds = functools.partial(time.thread_time)  # the CPU time that this thread has used


def save() -> None:
    """Save the current `time.perf_counter` as the clock that `now` reads."""
    _saved_clock[0] = time.perf_counter


def now() -> float:
    return _saved_clock[0]()


@functools.cache
def has_fine_thread_clock() -> bool:
    """Return whether a thread's CPU time is exact. Some sandboxes count it only in ticks of 10 ms."""
    readings = [thread_seconds() for _ in range(20)]
    return len(set(readings)) > len(readings) / 2


def cpu_seconds(threads: Iterable[int]) -> float:
    """Return the CPU time that these threads of this process have used so far.

    A thread that has ended counts as 0, and so does every thread on a system other than Linux.
    """
    if sys.platform != "linux":
        return 0.0
    total = 0.0
    for thread in threads:
        clock_id = ~thread << 3 | 6  # how Linux names a thread's clock
        with contextlib.suppress(OSError):
            total += time.clock_gettime(clock_id)
    return total
