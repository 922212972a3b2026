"""Time one block of calls, and tell how much of that time the thread was kept from its core."""

import itertools
import os
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opstudy.records import Sample
from opstudy.spec import Function
from opstudy.system import clock
from opstudy.system.devices import Device

Evict = Callable[[], object] | None  # empties the caches before each call

_QUEUEING_SECONDS = 50e-6  # for each call, to queue its events and its eviction
_LONGEST_HOLD = 0.02  # seconds. A call that takes longer to launch would overflow the device's queue anyway

_forked: list[bool] = []  # not empty in a child that a timed call has forked
os.register_at_fork(after_in_child=lambda: _forked.append(True))


@dataclass(frozen=True)
class Totals:
    """What the calls of a block took together."""

    calls: int
    seconds: float  # that their caller waited
    cpu_seconds: float  # that their thread ran


@dataclass(frozen=True)
class Counters:
    """What the system has counted so far."""

    page_faults: int
    sleeps: int | None  # how often this thread gave up its core of its own accord; None if the system cannot tell

    @classmethod
    def read(cls) -> "Counters":
        sleeps = None
        if sys.platform == "linux" and clock.has_fine_thread_clock():
            sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return cls(resource.getrusage(resource.RUSAGE_SELF).ru_minflt, sleeps)


def lost_seconds(totals: Totals, before: Counters, after: Counters) -> float | None:
    """Return how long a block waited for its core, or None if that cannot be told.

    A thread that never slept was off its core only because something else had it. One that slept may have waited for
    another thread or process, which may have lost a core unseen.
    """
    if after.sleeps is None or after.sleeps != before.sleeps:
        return None
    return max(0.0, totals.seconds - totals.cpu_seconds)


def time_together(function: Function, upcoming: Iterator[tuple], calls: int, length: float, device: Device) -> Totals:
    """Make this many calls, or as many as fit in `length` seconds."""
    synchronize, forked = device.synchronize, _forked
    forked.clear()
    # On a busy machine a 2 µs call can take 8 ms, so look at the clock now and then and cut the block short.
    done, seconds = 0, 0.0
    cpu_start = clock.thread_seconds()
    start = clock.now()
    while done < calls and seconds < length:
        batch = min(done + 1, calls - done, calls // 8 + 1)
        for arguments in itertools.islice(upcoming, batch):
            output = function(*arguments)  # a lazy device never computes an output that was dropped
            if forked:
                os._exit(0)
            synchronize()
            del output
        done += batch
        seconds = clock.now() - start
    return Totals(done, seconds, clock.thread_seconds() - cpu_start)


def time_singly(
    function: Function, upcoming: Iterator[tuple], calls: int, length: float, device: Device, evict: Evict
) -> Totals:
    """Like `time_together`, but evictions and copies of the arguments come between the calls, and are not timed."""
    synchronize, forked = device.synchronize, _forked
    forked.clear()
    deadline = clock.now() + length
    done, seconds, cpu_seconds = 0, 0.0, 0.0
    for arguments in itertools.islice(upcoming, calls):
        if evict:
            evict()
        synchronize()
        cpu_start = clock.thread_seconds()
        start = clock.now()
        output = function(*arguments)
        if forked:
            os._exit(0)
        synchronize()
        del output
        end = clock.now()
        cpu_seconds += clock.thread_seconds() - cpu_start
        done, seconds = done + 1, seconds + end - start
        if end > deadline:
            break
    return Totals(done, seconds, cpu_seconds)


def time_on_device(
    function: Function, queued: list[tuple], waited_seconds: float, device: Device, evict: Evict
) -> float | None:
    """Return the time that the device itself spends on a call, as its events tell.

    The device is held while the calls are queued, or the events would time its waits for the host.
    Return None if it started before all were queued, as it does when a call itself waits for the device.
    """
    batches = [[arguments] for arguments in queued] if evict else [queued]
    events = [(device.event(), device.event()) for _ in batches]
    device.hold(min(len(queued) * (1.5 * waited_seconds + _QUEUEING_SECONDS), _LONGEST_HOLD))
    for batch, (start, end) in zip(batches, events, strict=True):
        if evict:
            evict()
        start.record()
        for arguments in batch:
            function(*arguments)
        end.record()
    started_early = events[0][0].query()
    device.synchronize()
    milliseconds = sum(start.elapsed_time(end) for start, end in events)
    return None if started_early else milliseconds / 1000 / len(queued)


def can_tell_lost_time(samples: Sequence[Sample]) -> bool:
    """Return whether most of these blocks know how long they waited for their core."""
    return 2 * sum(sample.lost_seconds is not None for sample in samples) > len(samples)


def joined(samples: Sequence[Sample]) -> Sample:
    """Return consecutive blocks of one variant as one long block."""
    calls = sum(sample.calls for sample in samples)

    def for_one_call(column: str) -> float:
        return sum(sample.calls * (getattr(sample, column) or 0) for sample in samples) / calls

    return Sample(
        variant=samples[0].variant,
        calls=calls,
        seconds=for_one_call("seconds"),
        page_faults=None if samples[0].page_faults is None else for_one_call("page_faults"),
        device_seconds=samples[0].device_seconds,
        lost_seconds=for_one_call("lost_seconds") if can_tell_lost_time(samples) else None,
    )
