"""Read how much memory this process holds, and how much a call adds."""

import ctypes
import functools
import gc
import os
import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opstudy.system import machine
from opstudy.system.devices import Device

_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905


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


def highest_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def collect_whole_heap_from_now_on() -> None:
    """Let the garbage collector see the libraries' objects again, as it does in a user's process.

    Workers hide them from it, to start sooner. A full collection then takes 2 ms, where it takes 100 ms with torch.
    """
    if gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()  # the first one copies the pages that a fork shares, which no later one does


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
