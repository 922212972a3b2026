"""Find work that a timing would miss: skipped on a repeat, put off until the output is read, or still running."""

import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.calling.calls import Call
from opstudy.checking.perturbing import made_up
from opstudy.system import clock
from opstudy.system.devices import Device

_PROMISES = ("__next__", "__await__", "add_done_callback", "collect", "compute")
_MOST_TRIES = 7
_LEAST_TRIES = 3
_NOISE_SECONDS = 10e-6
_NEW_VALUES = 2.0**-7  # a step of bfloat16, so that they are as valid and as much work
_SETTLING_SECONDS = 0.05
# A repeat may be this many times faster than a call on new values. Weights may be packed once; an input may not.
_MOST_GAIN = {"first argument": 4, "all arguments": 20}


class Search:
    """Extra calls of a variant that has passed its check. Each method says what it found, or nothing."""

    def __init__(self, call: Call, device: Device, announce: Callable[[], None], memory_budget: float) -> None:
        self._call, self._device, self._announce, self._budget = call, device, announce, memory_budget

    def run(self, first_call_seconds: float) -> str:
        if hasattr(self._call.own, "cache_info"):
            return "it remembers its answers, so only a lookup would be timed. Time its __wrapped__ function"
        threads = set(threading.enumerate())
        seconds, output = self._timed(self._call.argument_sets[0])
        found = self._still_running(output, seconds, threads) or self._put_off(output)
        del output
        # A first call does all of the work, unless a neighbour with the same cache has done it.
        if not found and (seconds < 1e-3 or first_call_seconds > _MOST_GAIN["first argument"] * seconds):
            found = self._skipped_on_repeat(seconds)
        return found

    def _timed(self, arguments: tuple) -> tuple[float, Any]:
        self._announce()
        arguments = self._call.fresh(arguments) if self._call.fresh else arguments
        with self._call.mode():
            self._device.synchronize()
            start = clock.now()
            output = self._call.function(*arguments)
            self._device.synchronize()
            return clock.now() - start, output

    def _still_running(self, output: Any, seconds: float, threads_before: set[threading.Thread]) -> str:
        """Only Python's threads are watched, since a library's own keep spinning when they have no work."""
        threads = set(threading.enumerate()) - {threading.current_thread()}
        if not threads:
            return ""
        clocks = [clock.cpu_seconds(thread.native_id or 0 for thread in threads)]
        before = _fingerprint(output)
        for _ in range(2):
            time.sleep(_SETTLING_SECONDS)
            clocks.append(clock.cpu_seconds(thread.native_id or 0 for thread in threads))
        after_return, later = np.diff(clocks)
        # A thread that works as hard later on is no part of this call.
        kept_working = after_return > max(seconds, 50 * _NOISE_SECONDS) and after_return > 2 * later
        has_ended_since = any(not thread.is_alive() for thread in threads - threads_before)
        if has_ended_since or kept_working or _fingerprint(output) != before:
            return "it returns while its threads are still at work, so only their launch would be timed. Wait for them"
        return ""

    def _put_off(self, output: Any) -> str:
        remedy = "so only its launch would be timed. Return the finished array"
        for leaf in trees.leaves(output, closed=lambda value: not isinstance(value, tuple | list | dict)):
            if not arrays.is_array(leaf) and any(hasattr(type(leaf), name) for name in _PROMISES):
                return f"it returns a {type(leaf).__name__}, which does its work later, {remedy}"
        if not any(map(_may_be_lazy, trees.leaves(output))):
            return ""
        reads, others = [], []
        for _ in range(_LEAST_TRIES):
            seconds, output = self._timed(self._call.argument_sets[0])
            start = clock.now()
            values = [arrays.to_numpy(leaf) for leaf in trees.leaves(output) if _may_be_lazy(leaf)]
            read = clock.now()
            values = [array.copy() for array in values]  # what reading may fairly cost
            reads.append(read - start)
            others.append(seconds + clock.now() - read)
        if min(reads) > 2 * statistics.median(others) + 10 * _NOISE_SECONDS:
            return f"it puts off its work until the output is read, {remedy}"
        return ""

    def _skipped_on_repeat(self, seconds: float) -> str:
        first, *others = self._call.argument_sets
        # Of a Pool's call, only the Pool's value is new.
        places = [i for i, each in enumerate(first) if not others or each is not others[0][i]]
        places = [
            i for i in places if any(arrays.is_array(x) or type(x) is list for x in trees.leaves(first[i], callable))
        ]
        choices = {"first argument": places[:1], "all arguments": places if len(places) > 1 else []}
        for choice, renewed in choices.items():
            if renewed and (gain := self._gain_on_repeat(renewed, _MOST_GAIN[choice], seconds)):
                return (
                    f"a repeated call is {gain:,.0f} times as fast as one on new inputs, "
                    "so it skips work that it has done before. Time it without its cache"
                )
        return ""

    def _gain_on_repeat(self, places: list[int], most: float, seconds: float) -> float | None:
        """Both calls follow a pass over their inputs, so that the CPU's caches favour neither."""
        original = self._call.argument_sets[0]
        size = trees.byte_count([original[place] for place in places])
        tries = min(_LEAST_TRIES if seconds > 0.1 else _MOST_TRIES, int(self._budget / 2 / max(size, 1)) - 1)
        if tries < _LEAST_TRIES:
            return None
        new: list[float] = []
        repeated: list[float] = []

        def time_call(arguments: tuple, after: tuple) -> float:
            self._timed(after)
            trees.fingerprint([arguments[place] for place in places])
            return self._timed(arguments)[0]

        def is_cleared() -> bool:
            return min(new) < most * min([*repeated, seconds]) + _NOISE_SECONDS

        for arguments in _new_arguments(original, places, tries):
            new.append(time_call(arguments, after=original))
            if is_cleared():
                return None
            repeated.append(time_call(arguments, after=arguments))
            if is_cleared():
                return None
        gain = min(new) / statistics.median(repeated)
        return gain if gain > most else None


def _fingerprint(output: Any) -> int:
    return trees.fingerprint([leaf for leaf in trees.leaves(output) if not _may_be_lazy(leaf)])


def _may_be_lazy(leaf: Any) -> bool:
    if (
        not arrays.is_array(leaf)
        or arrays.is_sparse(leaf)
        or arrays.is_pandas(leaf)
        or arrays.pieces(leaf)
        or arrays.is_arrow(leaf)
    ):
        return False
    if arrays.is_tensor(leaf):
        return leaf.is_cpu and type(leaf) is not sys.modules["torch"].Tensor and not arrays.is_parameter(leaf)
    return not isinstance(leaf, np.ndarray | np.generic) and not hasattr(leaf, "block_until_ready")


def _new_arguments(original: tuple, places: list[int], count: int) -> Iterator[tuple]:
    """Most variants need only the first, so it comes alone, and the rest are made together.

    A copy made before each call would push that call's output onto untouched pages, whose faults look like work.
    """
    held = [original]  # so that no address comes twice
    for attempt in range(count):
        held.append(
            tuple(made_up(each, _NEW_VALUES, attempt + 1) if i in places else each for i, each in enumerate(held[-1]))
        )
        if attempt == 0:
            yield held[1]
    yield from held[2:]
