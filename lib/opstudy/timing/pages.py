"""Charge a call for the pages of its output that the system has only promised, as it does for `np.zeros`."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opstudy.calling import arrays, trees
from opstudy.calling.calls import Call
from opstudy.system import clock, memory_map
from opstudy.timing.blocks import Counters

LEAST_BYTES = 2**20  # an allocator clears a smaller array itself
_MADV_POPULATE_WRITE = 23  # faults pages in as a write would, and changes no value. From Linux 5.14 on
_LEAST_SHARE = 0.05  # of a call's time

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def are_left_unwritten(call: Call) -> bool:
    """Return whether each call returns memory that is paid for only at the first write.

    It takes several calls to tell, since a view of an input has such pages only once.
    """
    return sys.platform == "linux" and all(_leaves_unwritten_pages(call) for _ in range(3))


def paying(call: Call) -> Call:
    """Return the call with the pages of its output paid for before it returns."""

    def call_and_pay(*arguments: Any) -> Any:
        output = call.function(*arguments)
        _populate(list(_spans(output)))
        return output

    return replace(call, function=call_and_pay)


def _leaves_unwritten_pages(call: Call) -> bool:
    arguments = call.arguments()
    start = clock.now()
    output = call.run(arguments)
    call_seconds = clock.now() - start
    spans = list(_spans(output))
    if not spans or any(_is_in_a_file(span.start) for span in spans):  # a user's file must not be marked as written
        return False
    faults_before = Counters.read().page_faults
    start = clock.now()
    _populate(spans)
    paying_seconds = clock.now() - start
    faults = Counters.read().page_faults - faults_before
    return faults > len(spans) and paying_seconds > _LEAST_SHARE * call_seconds


def _spans(output: Any) -> Iterator[range]:
    """Yield the addresses of each large array in an output."""
    for leaf in trees.leaves(output, closed=callable):
        if not (arrays.is_dense(leaf) or arrays.is_pandas(leaf)):
            continue
        for part in arrays.dense_parts(leaf):
            if arrays.is_tensor(part):
                is_contiguous = part.is_cpu and part.is_contiguous()
                address, size = part.data_ptr(), part.nbytes
            else:
                values = arrays.to_numpy(part)
                is_contiguous = values.flags.forc
                address, size = values.ctypes.data, values.nbytes
            if is_contiguous and size >= LEAST_BYTES:
                yield range(address - address % mmap.PAGESIZE, address + size)


def _populate(spans: list[range]) -> None:
    for span in spans:
        _madvise(span.start, len(span), _MADV_POPULATE_WRITE)


def _is_in_a_file(address: int) -> bool:
    return any(mapping.start <= address < mapping.end for mapping in memory_map.file_mappings())
