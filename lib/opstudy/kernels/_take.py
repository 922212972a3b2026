"""Gather rows of a NumPy table in any memory order."""

import ctypes
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy.typing import ArrayLike

from ._compile import compile_builtin
from ._pointer import Pointer, pointer_to, prefetch
from ._take_loops import RUN, runs_task, words_task
from ._target import CAN_COMPILE
from ._threads import Task, stall_guard

_WORDS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}  # the integer that copies an element of each size
_USUAL_INDICES = np.empty(0, np.int64)  # compiled code compares its arguments' type and dtype with this array's
# Below these sizes NumPy has finished before a kernel is under way.
_TINY_BYTES = 1 << 17
_TINY_ELEMENTS = 2048
_COST_OF_A_MISS = 8  # an element of a scattered row takes as long as this many neighbouring ones

# Where an array object keeps its fields, in words. NumPy's C interface fixes their order.
_FIRST_FIELD = object.__basicsize__ // 8
_TYPE = _FIRST_FIELD - 1  # the last word of every Python object's header
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_FIRST_FIELD, _FIRST_FIELD + 7)
_PLAIN = 0x101  # the flags for C order and for alignment

_read_pointer = ctypes.c_size_t.from_address


def take_rows(table: np.ndarray, indices: ArrayLike) -> np.ndarray:
    """Return a new array of the rows `table[indices]`.

    Unlike `table.take`, it never copies a table that is not in C order. Negative indices count from the end; one out
    of range raises IndexError.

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

    flags, row_count = table.flags, len(table)
    suits_numba = CAN_COMPILE and table.dtype.kind in "biufcmM"  # numbers, booleans and times
    if flags.c_contiguous:
        row_bytes = table.nbytes // row_count if row_count else 0
        is_large = row_bytes >= RUN and rows.size * row_bytes >= _TINY_BYTES
        if suits_numba and is_large and stall_guard.threads() > 1:  # on one thread, the kernel gains nothing
            layout = row_bytes, row_bytes, 1  # each byte counts as a column
            return _gather(runs_task(), table, rows, layout, work=rows.size * row_bytes // 8)
        if flags.aligned and rows.dtype == np.intp:  # `take` is quicker, and has nothing to copy or convert
            return table.take(rows, 0)
    elif suits_numba and table.ndim == 2 and table.itemsize in _WORDS:
        elements = rows.size * table.shape[1]
        if elements >= _TINY_ELEMENTS and row_count > 0:
            layout = table.strides[0], table.shape[1], table.strides[1]
            return _gather(words_task(_WORDS[table.itemsize]), table, rows, layout, work=elements * _COST_OF_A_MISS)
    return table[rows]


def _compile_on_first_call(*arguments: Any) -> bool:
    """Stand in for `_is_small_batch`, and replace it with the compiled function, so that later calls go direct."""
    global _is_small_batch
    if not CAN_COMPILE:
        return False
    _is_small_batch = compile_builtin(_fetch_small_batch, types.boolean(*[Pointer("int64")] * 3), nogil=False)
    return _is_small_batch(*arguments)


_is_small_batch: Callable[..., bool] = _compile_on_first_call


def _fetch_small_batch(table: Any, indices: Any, usual: Any) -> bool:
    """Return whether `table.take` suits these objects. If it does, also prefetch the start of each row.

    In Python these checks take nearly as long as `take`. Here each argument points at the words of the object itself.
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
    """Return the rows, as `task` gathers them.

    `layout` is the stride of the rows in bytes, the number of columns, and their stride. `work` is in elements, and
    decides how many threads are used.
    """
    out = np.empty(rows.shape + table.shape[1:], table.dtype)
    flat_rows = np.ascontiguousarray(rows, np.int64)
    is_out_of_range = array("q", [0])
    addresses = _address(table), _address(flat_rows), _address(out), is_out_of_range.buffer_info()[0]
    stall_guard.run(task, rows.size, work, (*addresses, len(table), *layout))
    if is_out_of_range[0]:
        return table[rows]  # so that NumPy raises its usual error
    return out


def _address(values: np.ndarray) -> int:
    """Return `values.ctypes.data`, only quicker."""
    return _read_pointer(id(values) + 8 * _DATA).value
