"""The compiled loops that gather rows.

Both tasks take table, indices, out, an error flag, the table's length, its row stride in bytes, the columns, and their
stride in bytes. An item is an index.
"""

import functools
from typing import Any

from ._compile import compile_task, inlined
from ._pointer import advance, pointer_to, prefetch, span, stack_array
from ._threads import Task

RUN = 32  # bytes copied at once
_GROUP = 64  # rows gathered together from one column
_AHEAD = 8  # rows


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


@functools.cache
def runs_task() -> Task:
    """For rows that are runs of at least RUN bytes. A column is a byte."""

    def take_runs(begin: int, end: int, arguments: Any) -> None:
        table, size = pointer_to("int8", arguments[0]), arguments[6]
        for item in range(begin, end):
            later = _offset(arguments, min(item + _AHEAD, end - 1))
            for byte in range(0, min(size, 1024) + 63, 64):
                prefetch(table, later + min(byte, size - 1))
            row, out = advance(table, _offset(arguments, item)), pointer_to("int8", arguments[2] + item * size)
            for byte in range(0, size - RUN, RUN):
                out[span(byte, RUN)] = row[span(byte, RUN)]
            out[span(size - RUN, RUN)] = row[span(size - RUN, RUN)]

    return Task(compile_task(take_runs))


@functools.cache
def words_task(word: str) -> Task:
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
