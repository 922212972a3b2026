"""Gather rows of a NumPy table in any memory order."""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from ._compile import compile_builtin, compile_task, inlined
from ._pointer import Pointer, advance, pointer_to, prefetch, span, stack_array
from ._target import CAN_COMPILE
from ._threads import Task, stall_guard

_WORDS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}
_USUAL_INDICES = np.empty(0, np.int64)
_RUN = 32  # bytes copied at once
# Below these sizes NumPy has finished before a kernel is under way.
_TINY_BYTES = 1 << 17
_TINY_ELEMENTS = 2048
_COST_OF_A_MISS = 8  # an element of a scattered row takes as long as this many neighbouring ones
_GROUP = 64  # rows gathered together from one column
_AHEAD = 8  # rows

# Where an array object keeps its fields, in words. NumPy's C interface fixes their order.
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = (object.__basicsize__ // 8 + word for word in range(-1, 7))
_PLAIN = 0x101  # the flags for C order and for alignment

_read_pointer = ctypes.c_size_t.from_address


def take_rows(table: np.ndarray, indices: ArrayLike) -> np.ndarray:
    """A new array of the rows `table[indices]`. Unlike `table.take`, it never copies a table that is not in C order.

    Negative indices count from the end; one out of range raises IndexError.

    >>> table = np.asfortranarray([[0, 1], [10, 11], [20, 21]])
    >>> take_rows(table, [-1, 0])
    array([[20, 21],
           [ 0,  1]])
    """
    if _is_small_batch(table, indices, _USUAL_INDICES):
        return table.take(indices, 0)  # type: ignore[arg-type]
    rows = np.asarray(indices)
    if rows.size == 0 and not isinstance(indices, np.ndarray):
        rows = rows.astype(np.intp)  # an empty list would be float64
    if type(table) not in (np.ndarray, np.memmap) or table.ndim == 0 or rows.dtype.kind not in "iu":
        return table[rows]
    flags, row_bytes = table.flags, table.nbytes // (len(table) or 1)
    suits_numba = CAN_COMPILE and table.dtype.kind in "biufcmM"
    if flags.c_contiguous:
        is_large = row_bytes >= _RUN and rows.size * row_bytes >= _TINY_BYTES
        if suits_numba and is_large and stall_guard.threads() > 1:  # on one thread, the kernel gains nothing
            return _gather(_runs_task(), table, rows, (row_bytes, row_bytes, 1), rows.size * row_bytes // 8)
        if flags.aligned and rows.dtype == np.intp:  # `take` is quicker, and has nothing to copy or convert
            return table.take(rows, 0)
    elif suits_numba and table.ndim == 2 and table.itemsize in _WORDS:
        elements = rows.size * table.shape[1]
        if elements >= _TINY_ELEMENTS and len(table):
            layout = table.strides[0], table.shape[1], table.strides[1]
            return _gather(_words_task(_WORDS[table.itemsize]), table, rows, layout, elements * _COST_OF_A_MISS)
    return table[rows]


def _compile_on_first_call(*arguments: Any) -> bool:
    global _is_small_batch
    if not CAN_COMPILE:
        return False
    _is_small_batch = compile_builtin(_fetch_small_batch, types.boolean(*[Pointer("int64")] * 3), nogil=False)
    return _is_small_batch(*arguments)


_is_small_batch: Callable[..., bool] = _compile_on_first_call


def _fetch_small_batch(table: Any, indices: Any, usual: Any) -> bool:
    """Whether `table.take` suits these objects. If so, the rows' starts are on their way to the cache.

    In Python these checks take nearly as long as `take`. Here each argument points at the object's own words.
    """
    if table[_TYPE] != usual[_TYPE] or indices[_TYPE] != usual[_TYPE] or indices[_DTYPE] != usual[_DTYPE]:
        return False
    is_plain = table[_FLAGS] & indices[_FLAGS] & _PLAIN == _PLAIN
    if not is_plain or np.int32(table[_NDIM]) == 0 or np.int32(indices[_NDIM]) != 1:
        return False
    count, size = pointer_to("int64", indices[_SHAPE])[0], pointer_to("int64", table[_STRIDES])[0]
    if count * size >= _TINY_BYTES:
        return False
    for item in range(count):
        prefetch(pointer_to("int8", table[_DATA]), pointer_to("int64", indices[_DATA])[item] * size)
    return True


def _gather(task: Task, table: np.ndarray, rows: np.ndarray, layout: tuple[int, int, int], work: int) -> np.ndarray:
    out = np.empty(rows.shape + table.shape[1:], table.dtype)
    flat_rows, failed = np.ascontiguousarray(rows, np.int64), array("q", [0])
    addresses = _address(table), _address(flat_rows), _address(out), failed.buffer_info()[0]
    stall_guard.run(task, rows.size, work, (*addresses, len(table), *layout))
    return table[rows] if failed[0] else out  # NumPy words the error


def _address(values: np.ndarray) -> int:
    """`values.ctypes.data`, only quicker."""
    return _read_pointer(id(values) + 8 * _DATA).value


@inlined
def _offset(arguments: Any, item: int) -> int:
    """The byte at which an item's row starts. An index out of range sets the flag and gives the first row."""
    row, count = pointer_to("int64", arguments[1])[item], arguments[4]
    if row < 0:
        row += count
    if row < 0 or row >= count:
        pointer_to("int64", arguments[3])[0] = 1
        return 0
    return row * arguments[5]


# Both tasks take table, indices, out, an error flag, the table's length, its row stride in bytes,
# the columns, and their stride in bytes. An item is an index.


@functools.cache
def _runs_task() -> Task:
    """For rows that are runs of at least _RUN bytes. A column is a byte."""

    def take_runs(begin: int, end: int, arguments: Any) -> None:
        table, size = pointer_to("int8", arguments[0]), arguments[6]
        for item in range(begin, end):
            later = _offset(arguments, min(item + _AHEAD, end - 1))
            for byte in range(0, min(size, 1024) + 63, 64):
                prefetch(table, later + min(byte, size - 1))
            row, out = advance(table, _offset(arguments, item)), pointer_to("int8", arguments[2] + item * size)
            for byte in range(0, size - _RUN, _RUN):
                out[span(byte, _RUN)] = row[span(byte, _RUN)]
            out[span(size - _RUN, _RUN)] = row[span(size - _RUN, _RUN)]

    return Task(compile_task(take_runs))


@functools.cache
def _words_task(word: str) -> Task:
    """For any strides. Every element may miss the cache, so the next column is fetched while one is copied."""

    def take_words(begin: int, end: int, arguments: Any) -> None:
        columns, column_stride = arguments[6], arguments[7]
        offsets = stack_array("int64", _GROUP)
        for first in range(begin, end, _GROUP):
            count, out = min(_GROUP, end - first), advance(pointer_to(word, arguments[2]), first * columns)
            for i in range(count):
                offsets[i] = _offset(arguments, first + i)
            for column in range(columns):
                start = arguments[0] + column * column_stride
                for i in range(count):
                    prefetch(pointer_to("int8", start + column_stride), offsets[i])
                    out[i * columns + column] = pointer_to(word, start + offsets[i])[0]

    return Task(compile_task(take_words, word))
