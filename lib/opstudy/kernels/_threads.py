"""Run a compiled task on as many threads as PyTorch is set to use.

Numba's own thread layers kill a forked child or abort under Python threads, and would spin beside PyTorch's.
So tasks run on PyTorch's pool, through the C function `torch_parallel_for` (PyTorch 2.10 and later).
Without that function, and after a fork, where OpenMP would hang, they run on Python threads.
"""

import ctypes
import itertools
import math
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

import torch

from ._launch import Arguments, item_timer, launcher

# The least work, in elements, that repays waking a thread.
_TORCH_GRAIN = 12288
_PYTHON_GRAIN = 262144


def _find_parallel_for() -> int | None:
    """Return the address of `torch_parallel_for`, or None if this PyTorch lacks it."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="opstudy-kernel")


_parallel_for = _find_parallel_for()
_pool = _new_pool()  # it starts no thread until it is used


def _forget_parent_threads() -> None:
    global _parallel_for, _pool
    _parallel_for, _pool = None, _new_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent_threads)


class Task:
    """A compiled function of (begin, end, arguments), which processes a range of independent items."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self._address = compiled.address
        self._launch = launcher()

    def run(self, items: int, elements: int, arguments: Arguments, timed: bool = False) -> int:
        """Process the items, and release the GIL meanwhile.

        `elements` is how many they hold between them, and decides the number of threads; 0 keeps the work on this one.
        If it is `timed` and PyTorch's pool ran them, it returns the nanoseconds that an item took, and otherwise 0.
        """
        elements_per_thread = _TORCH_GRAIN if _parallel_for else _PYTHON_GRAIN
        most_threads = elements // elements_per_thread
        if most_threads < 2:
            return self._launch(self._address, 0, items, arguments, 0, 0, 0)
        if _parallel_for:
            timer = item_timer().address if timed else 0
            items_per_thread = items // most_threads if items >= most_threads else 1
            return self._launch(self._address, 0, items, arguments, _parallel_for, timer, items_per_thread)
        self._run_on_python_threads(items, min(most_threads, torch.get_num_threads()), arguments)
        return 0

    def _run_on_python_threads(self, items: int, threads: int, arguments: Arguments) -> None:
        """Split the items evenly. This thread takes the first share, and the pool takes the others."""
        bounds = sorted({items * thread // threads for thread in range(threads + 1)})
        others = []
        try:
            for begin, end in itertools.pairwise(bounds[1:]):
                others.append(_pool.submit(self._launch, self._address, begin, end, arguments, 0, 0, 0))
            self.run(bounds[1], 0, arguments)
        finally:
            _wait_for(others)
        for other in others:
            other.result()  # it raises what that thread raised


class StallGuard:
    """Runs tasks on one thread for a while after the threads were slower than one would have been.

    The pool waits for its slowest thread. One that shares a core with another process can be milliseconds late.
    """

    _SHORTEST_STALL = 0.001  # seconds
    _LONGEST_PAUSE = 1.0

    def __init__(self) -> None:
        self._pause = 0.0  # how long the latest pause was, in seconds
        self._resume_at = -math.inf  # when it ends

    def threads(self) -> int:
        """Return how many threads a task would get now."""
        return 1 if perf_counter() < self._resume_at else torch.get_num_threads()

    def run(self, task: Task, items: int, elements: int, arguments: Arguments) -> None:
        """Run a task as `Task.run` does, and pause the threads if they stalled. Its items must be alike in cost."""
        start = perf_counter()
        if start < self._resume_at:
            elements = 0  # which keeps the task on this thread
        item_nanoseconds = task.run(items, elements, arguments, timed=True)
        if not item_nanoseconds:  # PyTorch's pool was not used
            return
        end = perf_counter()
        seconds_on_one_thread = item_nanoseconds * items * 1e-9
        seconds_lost = end - start - seconds_on_one_thread
        if seconds_lost > max(seconds_on_one_thread / 2, self._SHORTEST_STALL):
            self._start_pause(start, end, seconds_lost)

    def _start_pause(self, start: float, end: float, seconds_lost: float) -> None:
        """Pause the threads after a call that stalled.

        A lone stall costs a short pause. One soon after a pause means that the core is still busy, so the pause grows.
        """
        pause = seconds_lost
        if start - self._resume_at < 4 * seconds_lost:
            pause += 4 * self._pause
        self._pause = min(pause, self._LONGEST_PAUSE)
        self._resume_at = end + self._pause


stall_guard = StallGuard()  # for the kernels whose stock ops use one thread, and so never wait


def _wait_for(writers: list[Future[int]]) -> None:
    """Wait until the threads have finished, even after Ctrl-C: the outputs must outlive their writers."""
    try:
        wait(writers)
    except BaseException:
        _wait_for(writers)
        raise


def even_tiles(tiles: int, slabs: int, threads: int) -> int:
    """Round a slab's tiles up, so that every thread gets the same number."""
    multiple = threads // math.gcd(slabs, threads)
    return (tiles + multiple - 1) // multiple * multiple
