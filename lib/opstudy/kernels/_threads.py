"""Run a compiled task on as many threads as PyTorch is set to use.

Numba's own thread layers kill a forked child or abort under Python threads, and would spin beside PyTorch's.
So tasks run on PyTorch's pool, through the C function `torch_parallel_for` (PyTorch 2.10 and later).
Without that function, and after a fork, where OpenMP would hang, they run on Python threads.
"""

import ctypes
import math
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

# The least work, in elements, that repays waking a thread.
_TORCH_GRAIN = 12288
_PYTHON_GRAIN = 262144


def _find_parallel_for() -> Any:
    try:
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function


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
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)(compiled.address)

    def run(self, items: int, elements: int, arguments: bytes) -> None:
        """Do all the items, which hold `elements` elements between them. The GIL is released meanwhile."""
        most_threads = elements // (_TORCH_GRAIN if _parallel_for else _PYTHON_GRAIN)
        if most_threads < 2:
            self._call(0, items, arguments)
        elif not _parallel_for:
            self._run_on_python_threads(items, min(most_threads, items, torch.get_num_threads()), arguments)
        elif _parallel_for(0, items, items // most_threads or 1, self._address, arguments):
            raise RuntimeError("PyTorch's thread pool could not run the kernel")

    def _run_on_python_threads(self, items: int, threads: int, arguments: bytes) -> None:
        bounds = [items * thread // threads for thread in range(threads + 1)]
        others = []
        try:
            for thread in range(1, threads):
                others.append(_pool.submit(self._call, bounds[thread], bounds[thread + 1], arguments))
            self._call(0, bounds[1], arguments)
        finally:
            _wait_for(others)


def _wait_for(writers: list[Future[None]]) -> None:
    """Even after Ctrl-C, the outputs must outlive the threads that write to them."""
    try:
        wait(writers)
    except BaseException:
        _wait_for(writers)
        raise


def even_tiles(tiles: int, slabs: int, threads: int) -> int:
    """Round a slab's tiles up, so that every thread gets the same number."""
    return tiles + -tiles % (threads // math.gcd(slabs, threads))
