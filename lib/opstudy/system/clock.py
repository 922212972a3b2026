"""The clock that times calls. It is taken before any of the user's code runs, which may replace `time`'s."""

import contextlib
import sys
import time
from collections.abc import Iterable

_taken = [time.perf_counter]  # in a list, since freezegun replaces the names that modules have for it


def take() -> None:
    _taken[0] = time.perf_counter


def now() -> float:
    return _taken[0]()


def cpu_seconds(threads: Iterable[int]) -> float:
    """What these threads of this process have used so far, by their own clocks. Those that have ended count as 0."""
    total = 0.0
    for thread in threads if sys.platform == "linux" else []:
        with contextlib.suppress(OSError):
            total += time.clock_gettime(~thread << 3 | 6)  # how Linux names a thread's clock
    return total
