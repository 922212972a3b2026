"""Call a compiled task from Python. Through ctypes, the call would take longer than the work on a small input."""

import functools
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ._compile import compile_builtin, compile_task, inlined
from ._pointer import malloc, pointer_to
from ._vector import I32, I64, call, primitive

Arguments = tuple[int, int, int, int, int, int, int, int]  # a task that needs fewer ignores the rest

# A launch puts three more words after the arguments. These are their positions.
_OUT_OF_MEMORY = 8  # set by a task that could not allocate
_TASK = 9  # the task's address, for `_timed`
_ITEM_TIME = 10  # the nanoseconds that an item took, set by `_timed`


@primitive
def _address_of(_values: Any) -> Any:
    """Copy a tuple to the stack, and return its address."""
    return types.int64, lambda builder, values: builder.ptrtoint(cgutils.alloca_once_value(builder, values), I64)


@primitive
def _call(_address: Any, *_words: Any) -> Any:
    """Call a C function of integers and pointers. If it returns nothing, the result means nothing."""

    def emit(builder: ir.IRBuilder, address: ir.Value, *words: ir.Value) -> ir.Value:
        signature = ir.FunctionType(I32, [word.type for word in words])
        return builder.call(builder.inttoptr(address, signature.as_pointer()), words)

    return types.int32, emit


@primitive
def _nanoseconds(_clock: Any) -> Any:
    """Read a POSIX clock."""

    def emit(builder: ir.IRBuilder, clock: ir.Value) -> ir.Value:
        now = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        call(builder, "clock_gettime", I32, builder.trunc(clock, I32), now)
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(now), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), rest)

    return types.int64, emit


def _timed(begin: int, end: int, arguments: Any) -> None:
    """Run one thread's share of a task. The first share also records the CPU time that an item took."""
    if begin != 0:
        _call(arguments[_TASK], begin, end, arguments)
        return
    start = _nanoseconds(time.CLOCK_THREAD_CPUTIME_ID)
    _call(arguments[_TASK], begin, end, arguments)
    arguments[_ITEM_TIME] = (_nanoseconds(time.CLOCK_THREAD_CPUTIME_ID) - start) // end


def _launch(task: int, begin: int, end: int, arguments: Arguments, parallel_for: int, timer: int, grain: int) -> int:
    """Run the task at the address `task` on the items from `begin` to `end`.

    `parallel_for` is the address of PyTorch's function for its thread pool, or 0 to use this thread alone. A thread
    gets at least `grain` items. If `timer` is the address of `_timed`, this returns the nanoseconds that an item took.
    """
    address = _address_of(arguments + (0, task, 0))  # noqa: RUF005 (Numba cannot unpack into a tuple)
    if not parallel_for:
        _call(task, begin, end, address)
    else:
        entry_point = timer if timer != 0 else task
        if _call(parallel_for, begin, end, grain, entry_point, address) != 0:
            raise RuntimeError("PyTorch's thread pool could not run the kernel")
    if pointer_to("int64", address)[_OUT_OF_MEMORY]:
        raise MemoryError("a kernel could not allocate its working memory")
    return pointer_to("int64", address)[_ITEM_TIME]


@inlined
def allocate(arguments: Any, size: int) -> int:
    """Return the address of `size` bytes, and of room to align them, which the task must `free`.

    If there is no memory, it returns 0. The task must then return, and its launch raises MemoryError.
    """
    memory = malloc(size + 64)
    if memory == 0:
        arguments[_OUT_OF_MEMORY] = 1
    return memory


@functools.cache
def launcher() -> Callable[[int, int, int, Arguments, int, int, int], int]:
    """Return `_launch`, compiled."""
    word = types.int64
    return compile_builtin(_launch, word(word, word, word, types.UniTuple(word, 8), word, word, word), nogil=True)


@functools.cache
def item_timer() -> Any:
    """Return `_timed`, compiled."""
    return compile_task(_timed)
