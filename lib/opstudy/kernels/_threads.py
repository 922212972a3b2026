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
    """A compiled function of (begin, end, arguments), which does a range of independent items."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self._address = compiled.address
        self._launch = launcher()

    def run(self, items: int, elements: int, arguments: Arguments, timed: bool = False) -> int:
        """Do the items, which hold `elements` elements between them. The GIL is released meanwhile.

        If it is `timed` and PyTorch's pool ran them, it returns the nanoseconds that an item took; otherwise 0.
        """
        most_threads = elements // (_TORCH_GRAIN if _parallel_for else _PYTHON_GRAIN)
        if most_threads < 2:
            return self._launch(self._address, 0, items, arguments, 0, 0, 0)
        if _parallel_for:
            timer, grain = item_timer().address if timed else 0, items // most_threads or 1
            return self._launch(self._address, 0, items, arguments, _parallel_for, timer, grain)
        self._run_on_python_threads(items, min(most_threads, torch.get_num_threads()), arguments)
        return 0

    def _run_on_python_threads(self, items: int, threads: int, arguments: Arguments) -> None:
        bounds = sorted({items * thread // threads for thread in range(threads + 1)})
        others = []
        try:
            for begin, end in itertools.pairwise(bounds[1:]):
                others.append(_pool.submit(self._launch, self._address, begin, end, arguments, 0, 0, 0))
            self.run(bounds[1], 0, arguments)
        finally:
            _wait_for(others)
        for other in others:
            other.result()


class StallGuard:
    """Runs tasks on one thread for a while after the threads were slower than one would have been.

    The pool waits for its slowest thread. One that shares a core with another process can be milliseconds late.
    """

    _SHORTEST_STALL = 0.001  # seconds
    _LONGEST_PAUSE = 1.0

    def __init__(self) -> None:
        self._pause, self._resume_at = 0.0, -math.inf

    def threads(self) -> int:
        return 1 if perf_counter() < self._resume_at else torch.get_num_threads()

    def run(self, task: Task, items: int, elements: int, arguments: Arguments) -> None:
        """As `task.run`, for items that all take about as long."""
        start = perf_counter()
        alone = task.run(items, 0 if start < self._resume_at else elements, arguments, timed=True) * items * 1e-9
        end = perf_counter()
        if alone and (lost := end - start - alone) > max(alone / 2, self._SHORTEST_STALL):
            # A lone stall costs a short pause. One soon after a pause means that the core is still busy.
            is_repeat = start - self._resume_at < 4 * lost
            self._pause = min(lost + 4 * self._pause if is_repeat else lost, self._LONGEST_PAUSE)
            self._resume_at = end + self._pause


stall_guard = StallGuard()  # for the kernels whose stock ops use one thread, and so never wait


def _wait_for(writers: list[Future[int]]) -> None:
    """Even after Ctrl-C, the outputs must outlive the threads that write to them."""
    try:
        wait(writers)
    except BaseException:
        _wait_for(writers)
        raise


def even_tiles(tiles: int, slabs: int, threads: int) -> int:
    """Round a slab's tiles up, so that every thread gets the same number."""
    return tiles + -tiles % (threads // math.gcd(slabs, threads))
