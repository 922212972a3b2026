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

_PROMISE_METHODS = ("__next__", "__await__", "add_done_callback", "collect", "compute")
_MOST_TRIES = 7
_LEAST_TRIES = 3
_NOISE_SECONDS = 10e-6
_SHORT_CALL_SECONDS = 1e-3
_LONG_CALL_SECONDS = 0.1
_SETTLING_SECONDS = 0.05
_CHANGE_OF_VALUES = 2.0**-7  # a step of bfloat16, so that new values are as valid and as much work
# A repeat may be this many times faster than a call on new values. Weights may be packed once; an input may not.
_MOST_GAIN_ON_FIRST_ARGUMENT = 4
_MOST_GAIN_ON_ALL_ARGUMENTS = 20


class Search:
    """Extra calls of a variant that has passed its check, to see whether timing it would miss some of its work.

    `announce` is called before each of them, so that each gets its own time limit.
    """

    def __init__(self, call: Call, device: Device, announce: Callable[[], None], memory_budget: float) -> None:
        self._call = call
        self._device = device
        self._announce = announce
        self._memory_budget = memory_budget

    def run(self, first_call_seconds: float) -> str:
        """Return a message about the shortcut that the variant takes, or an empty text if it takes none."""
        if hasattr(self._call.users_function, "cache_info"):
            return "it remembers its answers, so only a lookup would be timed. Time its __wrapped__ function"
        threads_before = set(threading.enumerate())
        seconds, output = self._timed_call(self._call.argument_sets[0])
        if self._leaves_threads_working(output, seconds, threads_before):
            return "it returns while its threads are still at work, so only their launch would be timed. Wait for them"
        delay = self._find_delayed_work(output)
        if delay:
            return f"{delay}, so only its launch would be timed. Return the finished array"
        del output

        # A first call does all of the work, unless a neighbour with the same cache has done it.
        may_have_cache = seconds < _SHORT_CALL_SECONDS or first_call_seconds > _MOST_GAIN_ON_FIRST_ARGUMENT * seconds
        gain = self._find_gain_from_cache(seconds) if may_have_cache else None
        if gain:
            return (
                f"a repeated call is {gain:,.0f} times as fast as one on new inputs, "
                "so it skips work that it has done before. Time it without its cache"
            )
        return ""

    def _timed_call(self, arguments: tuple) -> tuple[float, Any]:
        """Return the seconds that one call takes, and its output."""
        self._announce()
        if self._call.fresh_arguments:
            arguments = self._call.fresh_arguments(arguments)
        with self._call.mode():
            self._device.synchronize()
            start = clock.now()
            output = self._call.function(*arguments)
            self._device.synchronize()
            return clock.now() - start, output

    def _leaves_threads_working(self, output: Any, call_seconds: float, threads_before: set[threading.Thread]) -> bool:
        """Return whether, just after a call, a thread works, a new thread ends, or the output changes.

        Only Python's threads are watched, since a library's own keep spinning when they have no work.
        """
        threads = set(threading.enumerate()) - {threading.current_thread()}
        if not threads:
            return False
        cpu_readings = [_cpu_seconds(threads)]
        fingerprint_at_return = _fingerprint_without_reading(output)
        for _ in range(2):
            time.sleep(_SETTLING_SECONDS)
            cpu_readings.append(_cpu_seconds(threads))
        work_after_return, work_later = np.diff(cpu_readings)

        # A thread that works as hard later on is no part of this call.
        if work_after_return > max(call_seconds, 50 * _NOISE_SECONDS) and work_after_return > 2 * work_later:
            return True
        if any(not thread.is_alive() for thread in threads - threads_before):
            return True
        return _fingerprint_without_reading(output) != fingerprint_at_return

    def _find_delayed_work(self, output: Any) -> str:
        """Return how the variant puts off its work, or an empty text if it does not."""
        for leaf in trees.leaves(output, closed=lambda value: not isinstance(value, tuple | list | dict)):
            if _is_promise(leaf):
                return f"it returns a {type(leaf).__name__}, which does its work later"
        if any(map(_may_be_lazy, trees.leaves(output))) and self._is_slow_to_read():
            return "it puts off its work until the output is read"
        return ""

    def _is_slow_to_read(self) -> bool:
        """Return whether reading the output takes much longer than the call and a copy of the output together."""
        read_seconds, fair_seconds = [], []
        for _ in range(_LEAST_TRIES):
            call_seconds, output = self._timed_call(self._call.argument_sets[0])
            start = clock.now()
            values = [arrays.to_numpy(leaf) for leaf in trees.leaves(output) if _may_be_lazy(leaf)]
            end_of_read = clock.now()
            values = [array.copy() for array in values]  # what reading may fairly cost
            copy_seconds = clock.now() - end_of_read
            read_seconds.append(end_of_read - start)
            fair_seconds.append(call_seconds + copy_seconds)
        return min(read_seconds) > 2 * statistics.median(fair_seconds) + 10 * _NOISE_SECONDS

    def _find_gain_from_cache(self, call_seconds: float) -> float | None:
        """Return how many times faster a repeat is than a call on new values, or None if that is within the limits."""
        positions = self._positions_to_renew()
        if not positions:
            return None
        gain = self._gain_on_repeat(positions[:1], _MOST_GAIN_ON_FIRST_ARGUMENT, call_seconds)
        if gain is None and len(positions) > 1:
            gain = self._gain_on_repeat(positions, _MOST_GAIN_ON_ALL_ARGUMENTS, call_seconds)
        return gain

    def _positions_to_renew(self) -> list[int]:
        """Return the positions of the arguments that hold data. If there is a Pool, only its value is new in a call."""
        first_set, *other_sets = self._call.argument_sets
        positions = []
        for position, argument in enumerate(first_set):
            is_fixed_beside_pool = bool(other_sets) and argument is other_sets[0][position]
            if not is_fixed_beside_pool and _holds_data(argument):
                positions.append(position)
        return positions

    def _gain_on_repeat(self, positions: list[int], most_gain: float, call_seconds: float) -> float | None:
        """Time calls with new values at these positions, and their repeats. Return the gain if it is over the limit.

        One fast call on new values clears the variant, since a disturbance can only make a call slower.
        """
        original = self._call.argument_sets[0]
        tries = self._count_tries(trees.byte_count([original[position] for position in positions]), call_seconds)
        if tries < _LEAST_TRIES:
            return None
        new_seconds: list[float] = []
        repeat_seconds: list[float] = []

        def time_call(arguments: tuple, after: tuple) -> float:
            self._timed_call(after)
            # Both kinds of call follow a pass over their inputs, so that the CPU's caches favour neither.
            trees.fingerprint([arguments[position] for position in positions])
            return self._timed_call(arguments)[0]

        def is_cleared() -> bool:
            return min(new_seconds) < most_gain * min([*repeat_seconds, call_seconds]) + _NOISE_SECONDS

        for arguments in _new_arguments(original, positions, tries):
            new_seconds.append(time_call(arguments, after=original))
            if is_cleared():
                return None
            repeat_seconds.append(time_call(arguments, after=arguments))
            if is_cleared():
                return None
        gain = min(new_seconds) / statistics.median(repeat_seconds)
        return gain if gain > most_gain else None

    def _count_tries(self, input_bytes: int, call_seconds: float) -> int:
        """Return how many new inputs to try. They and the original may fill half of the memory budget."""
        wanted = _LEAST_TRIES if call_seconds > _LONG_CALL_SECONDS else _MOST_TRIES
        affordable = int(self._memory_budget / 2 / max(input_bytes, 1)) - 1
        return min(wanted, affordable)


def _cpu_seconds(threads: set[threading.Thread]) -> float:
    return clock.cpu_seconds(thread.native_id or 0 for thread in threads)


def _fingerprint_without_reading(output: Any) -> int:
    """Return a hash of the output's leaves, except those that reading might compute."""
    return trees.fingerprint([leaf for leaf in trees.leaves(output) if not _may_be_lazy(leaf)])


def _is_promise(leaf: Any) -> bool:
    """Return whether it stands for later work, as a generator, a future or a lazy query does."""
    return not arrays.is_array(leaf) and any(hasattr(type(leaf), method) for method in _PROMISE_METHODS)


def _may_be_lazy(leaf: Any) -> bool:
    """Return whether it is an array of an unknown class, which could compute its values when they are read."""
    if not arrays.is_array(leaf) or arrays.is_sparse(leaf):
        return False
    if arrays.is_pandas(leaf) or arrays.pieces(leaf) or arrays.is_arrow(leaf):
        return False
    if arrays.is_tensor(leaf):
        is_subclass = type(leaf) is not sys.modules["torch"].Tensor and not arrays.is_parameter(leaf)
        return leaf.is_cpu and is_subclass
    is_waited_for = hasattr(leaf, "block_until_ready")
    return not isinstance(leaf, np.ndarray | np.generic) and not is_waited_for


def _holds_data(argument: Any) -> bool:
    return any(arrays.is_array(leaf) or type(leaf) is list for leaf in trees.leaves(argument, closed=callable))


def _new_arguments(original: tuple, positions: list[int], count: int) -> Iterator[tuple]:
    """Yield sets of arguments with new values at these positions.

    Most variants need only the first, so it comes alone. The rest are made together: a copy made before each call
    would push that call's output onto untouched pages, whose faults look like work.
    """
    argument_sets = [_renewed(original, positions, seed=1)]  # all are kept, so that no address comes twice
    yield argument_sets[0]
    for seed in range(2, count + 1):
        argument_sets.append(_renewed(argument_sets[-1], positions, seed))
    yield from argument_sets[1:]


def _renewed(arguments: tuple, positions: list[int], seed: int) -> tuple:
    renewed = list(arguments)
    for position in positions:
        renewed[position] = made_up(arguments[position], _CHANGE_OF_VALUES, seed)
    return tuple(renewed)
