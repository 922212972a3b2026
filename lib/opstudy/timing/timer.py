"""Inside a measuring process: time variants in short blocks, in shuffled rounds."""

import itertools
import math
import os
import random
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from opstudy.calling.calls import Call
from opstudy.calling.failures import exit_if_device_is_lost, failure
from opstudy.job import Row
from opstudy.spec import Function, Preset
from opstudy.system import clock
from opstudy.system.devices import Device
from opstudy.timing import probes

_MOST_QUEUED_CALLS = 32
_QUEUEING_SECONDS = 50e-6  # for each call, to queue its events and its eviction
_LONGEST_HOLD = 0.02  # seconds. A call that takes longer to launch would overflow the device's queue anyway
SLOW_CALL = 0.01  # seconds. What a neighbour left in the caches is little to a longer call
_LEAD_IN_SHARE = 0.25  # of a block
_MOST_SETTLING_SECONDS = 0.25
_LEAST_LEAK_BYTES = 2**20  # in each block

_forked: list[bool] = []  # not empty in a child that a timed call has forked
os.register_at_fork(after_in_child=lambda: _forked.append(True))


@dataclass
class Timer:
    """Times the variants of one case. Those that raise move from `calls` to `failures`."""

    calls: dict[str, Call]
    preset: Preset
    device: Device
    announce: Callable[[str], None]
    evict: Callable[[], object] | None = None  # empties the cache before each call
    after_block: Callable[[str], None] = lambda _: None
    failures: dict[str, Row] = field(default_factory=dict)
    call_seconds: dict[str, float] = field(default_factory=dict)
    _bytes_kept: dict[str, list[int]] = field(default_factory=dict)  # by each block of the rounds
    _calls_made: int = 0  # shared, so that no variant takes the Pool values that its neighbour has just cached

    def warm_up(self, name: str, first_call_seconds: float, known_seconds: float | None = None) -> None:
        """Find the cost of a call from the fastest of several: one stall must not shrink the blocks."""
        if known_seconds and first_call_seconds < 1.5 * known_seconds + self.preset.block_seconds:
            self.call_seconds[name] = min(known_seconds, first_call_seconds)
            return
        self.call_seconds[name], spent = first_call_seconds, 0.0
        for _ in range(5):
            if not (sample := self._block(name, _LEAD_IN_SHARE)):
                return
            spent += sample["seconds"] * sample["calls"]
            if spent > 5 * self.preset.block_seconds and self.call_seconds[name] > self.preset.block_seconds:
                break

    def settle(self) -> bool:
        """Call until no thread waits for a core. A new or woken one can share its parent's, and stall both.

        False if that does not end, as on a busy machine.
        """
        deadline = clock.now() + _MOST_SETTLING_SECONDS
        while clock.now() < deadline:
            threads = probes.ThreadWatch()
            for name in [name for name in self.calls if self.call_seconds[name] < self.preset.block_seconds]:
                self._block(name, _LEAD_IN_SHARE)
            if not threads.are_stalled():
                return True
        return False

    def run_rounds(self, shuffler: random.Random, after_round: Callable[[], object]) -> tuple[list[Row], int]:
        """The samples, and how many threads besides this one were at work."""
        preset, samples = self.preset, []
        # A slow variant sits out some rounds. The same ranks for all give every pair rounds in common.
        ranks = shuffler.sample(range(preset.rounds), preset.rounds)
        threads, self._bytes_kept = probes.ThreadWatch(), {}
        for round_number, rank in enumerate(ranks):
            for name in shuffler.sample(list(self.calls), len(self.calls)):
                if rank < _rounds(preset, self.call_seconds[name]):
                    held = probes.heap_bytes()
                    sample = self._led_in_block(name)
                    self._bytes_kept.setdefault(name, []).append(probes.heap_bytes() - held)
                    samples += [{"variant": name, "round": round_number, **sample}] if sample else []
                    self.after_block(name)
            after_round()
        return samples, threads.helpers_at_work()

    def leaking(self) -> list[str]:
        """The variants that kept more memory after every block. Their neighbours must then fault in new pages."""
        return [name for name, kept in self._bytes_kept.items() if len(kept) > 1 and min(kept) > _LEAST_LEAK_BYTES]

    def cost(self, name: str, preset: Preset) -> float:
        """The seconds that its rounds would take under another preset."""
        seconds = self.call_seconds[name]
        lead_in = max(seconds, _LEAD_IN_SHARE * preset.block_seconds) if seconds < SLOW_CALL else 0
        return _rounds(preset, seconds) * (lead_in + max(seconds, preset.block_seconds))

    def _led_in_block(self, name: str) -> Row | None:
        """Untimed calls come first, so that the caches and the threads are as this variant leaves them."""
        if self.call_seconds[name] < SLOW_CALL and not self.evict and not self._block(name, _LEAD_IN_SHARE):
            return None
        return self._block(name)

    def _block(self, name: str, share: float = 1) -> Row | None:
        """Time a block, or a share of one that is not kept. It has at least one call."""
        self.announce(name)
        length = share * self.preset.block_seconds
        calls = max(1, round(length / self.call_seconds[name]))
        _forked.clear()
        call = self.calls[name]
        position = self._calls_made % len(call.argument_sets)
        upcoming: Iterator[tuple] = itertools.cycle(call.argument_sets[position:] + call.argument_sets[:position])
        upcoming = map(call.fresh, upcoming) if call.fresh else upcoming
        time_calls = self._time_singly if self.evict or call.fresh else self._time_warm
        try:
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            with call.mode():
                done, seconds = time_calls(call.function, upcoming, calls, length)
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
            self._calls_made += done
            self.call_seconds[name] = min(self.call_seconds[name], seconds / done)
            sample: Row = {"calls": done, "seconds": seconds / done, "page_faults": faults / done}
            if call.fresh:
                sample["page_faults"] = None  # those of the copies cannot be told from its own
            if self.device.has_events and share == 1:
                queued = list(itertools.islice(upcoming, min(done, _MOST_QUEUED_CALLS)))
                self._calls_made += len(queued)
                with call.mode():
                    sample["device_seconds"] = self._time_on_device(call.function, queued, sample["seconds"])
        except BaseException as error:
            self.announce(name)
            exit_if_device_is_lost(self.device.synchronize, error)
            self.failures[name] = failure(error, "on a later call: ")
            del self.calls[name]
            return None
        return sample

    def _time_warm(self, function: Function, upcoming: Iterator[tuple], calls: int, length: float) -> tuple[int, float]:
        """The calls made, and how long their caller waited."""
        synchronize, forked = self.device.synchronize, _forked
        # On a busy machine a 2 µs call can take 8 ms, so look at the clock now and then and cut the block short.
        done, seconds = 0, 0.0
        start = clock.now()
        while done < calls and seconds < length:
            stretch = min(done + 1, calls - done, calls // 8 + 1)
            for arguments in itertools.islice(upcoming, stretch):
                output = function(*arguments)  # a lazy device never computes an output that was dropped
                if forked:
                    os._exit(0)
                synchronize()
                del output
            done += stretch
            seconds = clock.now() - start
        return done, seconds

    def _time_singly(
        self, function: Function, upcoming: Iterator[tuple], calls: int, length: float
    ) -> tuple[int, float]:
        """Evictions and copies of the arguments count toward the block's length, and not toward its time."""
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
        """The device's own time for a call, by events.

        The device is held while the calls are queued, or the events would time its waits for the host.
        None if it started before all were queued, as it does when a call itself waits for the device.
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


def _rounds(preset: Preset, call_seconds: float) -> int:
    seconds = max(preset.rounds * preset.block_seconds, preset.slow_seconds)
    return min(preset.rounds, max(preset.least_rounds, math.ceil(seconds / call_seconds)))
