"""Time variants in short blocks of calls, taking turns in shuffled rounds."""

import itertools
import math
import os
import random
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from opstudy.calling.calls import Call
from opstudy.calling.failures import ON_A_LATER_CALL, exit_if_device_is_lost, outcome_of
from opstudy.records import Outcome, Sample
from opstudy.spec import Function, Preset
from opstudy.system import clock
from opstudy.system.devices import Device
from opstudy.timing import load, memory

SLOW_CALL = 0.01  # seconds. What a neighbour left in the caches matters little to a longer call
_LEAD_IN_SHARE = 0.25  # of a block
_MOST_WARM_UP_BLOCKS = 5
_MOST_SETTLING_SECONDS = 0.25
_LEAST_LEAK_BYTES = 2**20  # in each block
_MOST_QUEUED_CALLS = 32
_QUEUEING_SECONDS = 50e-6  # for each call, to queue its events and its eviction
_LONGEST_HOLD = 0.02  # seconds. A call that takes longer to launch would overflow the device's queue anyway

_forked: list[bool] = []  # not empty in a child that a timed call has forked
os.register_at_fork(after_in_child=lambda: _forked.append(True))


@dataclass
class Timer:
    """Times the variants of one case. A variant that raises moves from `calls` to `failures`."""

    calls: dict[str, Call]
    preset: Preset
    device: Device
    announce: Callable[[str], None]  # takes the name of the variant that is about to be called
    evict: Callable[[], object] | None = None  # empties the cache before each call
    after_block: Callable[[str], None] = lambda _: None
    failures: dict[str, Outcome] = field(default_factory=dict)
    call_seconds: dict[str, float] = field(default_factory=dict)  # each variant's fastest call so far
    _heap_growth: dict[str, list[int]] = field(default_factory=dict)  # the bytes that each block left allocated
    _calls_made: int = 0  # shared, so that no variant takes the Pool values that its neighbour has just cached

    def warm_up(self, name: str, first_call_seconds: float, known_seconds: float | None = None) -> None:
        """Find how long a call takes, from the fastest of several, since one stall must not shrink the blocks.

        No calls are needed if the first one was about as fast as the `known_seconds` of an earlier pass.
        """
        block_seconds = self.preset.block_seconds
        if known_seconds and first_call_seconds < 1.5 * known_seconds + block_seconds:
            self.call_seconds[name] = min(known_seconds, first_call_seconds)
            return
        self.call_seconds[name] = first_call_seconds
        spent = 0.0
        for _ in range(_MOST_WARM_UP_BLOCKS):
            sample = self._block(name, _LEAD_IN_SHARE)
            if not sample:
                return
            spent += sample.seconds * sample.calls
            if spent > _MOST_WARM_UP_BLOCKS * block_seconds and self.call_seconds[name] > block_seconds:
                break

    def settle(self) -> bool:
        """Call the variants until no thread waits for a core. Return False if that never ends, as on a busy machine.

        A thread that is new or has just been woken can share its parent's core, and stall both.
        """
        deadline = clock.now() + _MOST_SETTLING_SECONDS
        while clock.now() < deadline:
            threads = load.ThreadWatch()
            for name in list(self.calls):
                if self.call_seconds[name] < self.preset.block_seconds:
                    self._block(name, _LEAD_IN_SHARE)
            if not threads.are_stalled():
                return True
        return False

    def run_rounds(self, shuffler: random.Random, after_round: Callable[[], object]) -> tuple[list[Sample], int]:
        """Return the samples, and how many threads besides this one were at work."""
        samples = []
        self._heap_growth = {}
        # A slow variant sits out some rounds. The same ranks for all give every pair rounds in common.
        ranks = shuffler.sample(range(self.preset.rounds), self.preset.rounds)
        threads = load.ThreadWatch()
        for round_number, rank in enumerate(ranks):
            for name in shuffler.sample(list(self.calls), len(self.calls)):
                if rank >= _round_count(self.preset, self.call_seconds[name]):
                    continue
                heap_before = memory.heap_bytes()
                sample = self._block_after_lead_in(name)
                self._heap_growth.setdefault(name, []).append(memory.heap_bytes() - heap_before)
                if sample:
                    samples.append(replace(sample, round=round_number))
                self.after_block(name)
            after_round()
        return samples, threads.other_threads_at_work()

    def leaking(self) -> list[str]:
        """Return the variants that kept more memory after every block. Their neighbours must fault in new pages."""
        growth = self._heap_growth
        return [name for name in growth if len(growth[name]) > 1 and min(growth[name]) > _LEAST_LEAK_BYTES]

    def cost(self, name: str, preset: Preset) -> float:
        """Return the seconds that a variant's rounds would take under another preset."""
        seconds = self.call_seconds[name]
        lead_in = max(seconds, _LEAD_IN_SHARE * preset.block_seconds) if seconds < SLOW_CALL else 0
        return _round_count(preset, seconds) * (lead_in + max(seconds, preset.block_seconds))

    def _block_after_lead_in(self, name: str) -> Sample | None:
        """Make untimed calls first, so that the caches and the threads are as this variant leaves them."""
        needs_lead_in = self.call_seconds[name] < SLOW_CALL and not self.evict
        if needs_lead_in and not self._block(name, _LEAD_IN_SHARE):
            return None
        return self._block(name)

    def _block(self, name: str, share: float = 1) -> Sample | None:
        """Time a block, or a share of one that will not be kept. Return None if the variant raises."""
        self.announce(name)
        _forked.clear()
        try:
            return self._time_block(name, share)
        except BaseException as error:
            self.announce(name)
            exit_if_device_is_lost(self.device.synchronize, error)
            self.failures[name] = outcome_of(error, ON_A_LATER_CALL)
            del self.calls[name]
            return None

    def _time_block(self, name: str, share: float) -> Sample:
        call = self.calls[name]
        length = share * self.preset.block_seconds
        planned_calls = max(1, round(length / self.call_seconds[name]))
        upcoming = self._upcoming_arguments(call)
        time_calls = self._time_singly if self.evict or call.fresh_arguments else self._time_warm

        faults_before = _page_faults()
        with call.mode():
            calls, total_seconds = time_calls(call.function, upcoming, planned_calls, length)
        faults = _page_faults() - faults_before
        seconds = total_seconds / calls
        self._calls_made += calls
        self.call_seconds[name] = min(self.call_seconds[name], seconds)

        device_seconds = None
        if self.device.has_events and share == 1:
            queued = list(itertools.islice(upcoming, min(calls, _MOST_QUEUED_CALLS)))
            self._calls_made += len(queued)
            with call.mode():
                device_seconds = self._time_on_device(call.function, queued, seconds)
        page_faults = (
            None if call.fresh_arguments else faults / calls
        )  # those of the copies cannot be told from the variant's
        return Sample(name, calls, seconds, page_faults, device_seconds)

    def _upcoming_arguments(self, call: Call) -> Iterator[tuple]:
        position = self._calls_made % len(call.argument_sets)
        upcoming = itertools.cycle(call.argument_sets[position:] + call.argument_sets[:position])
        return map(call.fresh_arguments, upcoming) if call.fresh_arguments else upcoming

    def _time_warm(self, function: Function, upcoming: Iterator[tuple], calls: int, length: float) -> tuple[int, float]:
        """Return the number of calls made, and how long their caller waited."""
        synchronize, forked = self.device.synchronize, _forked
        # On a busy machine a 2 µs call can take 8 ms, so look at the clock now and then and cut the block short.
        done, seconds = 0, 0.0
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
        return done, seconds

    def _time_singly(
        self, function: Function, upcoming: Iterator[tuple], calls: int, length: float
    ) -> tuple[int, float]:
        """Like `_time_warm`, but evictions and copies of the arguments come between the calls, and are not timed."""
        synchronize, forked = self.device.synchronize, _forked
        deadline = clock.now() + length
        done, seconds = 0, 0.0
        for arguments in itertools.islice(upcoming, calls):
            if self.evict:
                self.evict()
            synchronize()
            start = clock.now()
            output = function(*arguments)
            if forked:
                os._exit(0)
            synchronize()
            del output
            end = clock.now()
            done, seconds = done + 1, seconds + end - start
            if end > deadline:
                break
        return done, seconds

    def _time_on_device(self, function: Function, queued: list[tuple], waited_seconds: float) -> float | None:
        """Return the time that the device itself spends on a call, as its events tell.

        The device is held while the calls are queued, or the events would time its waits for the host.
        Return None if it started before all were queued, as it does when a call itself waits for the device.
        """
        batches = [[arguments] for arguments in queued] if self.evict else [queued]
        events = [(self.device.event(), self.device.event()) for _ in batches]
        self.device.hold(min(len(queued) * (1.5 * waited_seconds + _QUEUEING_SECONDS), _LONGEST_HOLD))
        for batch, (start, end) in zip(batches, events, strict=True):
            if self.evict:
                self.evict()
            start.record()
            for arguments in batch:
                function(*arguments)
            end.record()
        started_early = events[0][0].query()
        self.device.synchronize()
        milliseconds = sum(start.elapsed_time(end) for start, end in events)
        return None if started_early else milliseconds / 1000 / len(queued)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _round_count(preset: Preset, call_seconds: float) -> int:
    """Return how many of a pass's rounds a variant takes part in."""
    seconds = max(preset.rounds * preset.block_seconds, preset.slow_seconds)
    return min(preset.rounds, max(preset.least_rounds, math.ceil(seconds / call_seconds)))
