"""Inside a worker: time variants in short blocks, in shuffled rounds."""

import itertools
import random
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from opstudy.measure import probes
from opstudy.measure.calls import Call
from opstudy.measure.failures import exit_if_device_is_lost, failure
from opstudy.measure.job import Row
from opstudy.spec import Function, Preset
from opstudy.system.devices import Device

_MOST_QUEUED_CALLS = 32
_QUEUEING_SECONDS = 50e-6  # for each call, to queue its events and its eviction
_LONGEST_HOLD = 0.02  # seconds. A call that takes longer to launch would overflow the device's queue anyway


@dataclass
class Timer:
    """Times the variants of one case. Those that raise move from `calls` to `failures`."""

    calls: dict[str, Call]
    preset: Preset
    device: Device
    announce: Callable[[str], None]
    evict: Callable[[], object] | None = None  # empties the cache before each call
    failures: dict[str, Row] = field(default_factory=dict)
    _call_seconds: dict[str, float] = field(default_factory=dict)
    _calls_made: int = 0  # shared, so that no variant takes the Pool values that its neighbour has just cached

    def warm_up(self, name: str, first_call_seconds: float) -> None:
        """Find the cost of a call from the fastest of several: one stall must not shrink the blocks."""
        fastest, spent = first_call_seconds, 0.0
        for _ in range(5):
            sample = self._block(name, max(1, int(self.preset.block_seconds / 4 / fastest)))
            if sample is None:
                return
            fastest = min(fastest, sample["seconds"])
            spent += sample["seconds"] * sample["calls"]
            if spent > self.preset.seconds / 8 and fastest > self.preset.block_seconds:
                break
        self._call_seconds[name] = fastest

    def run_rounds(self, shuffler: random.Random, after_round: Callable[[], object]) -> tuple[list[Row], int]:
        """The samples, and how many threads besides this one were at work."""
        preset, samples = self.preset, []
        # A slow variant sits out some rounds. The same ranks for all give every pair rounds in common.
        ranks = shuffler.sample(range(preset.rounds), preset.rounds)
        threads = None
        for round_number, rank in enumerate(ranks):
            if round_number == preset.rounds // 3:  # by now a pool that only the set-up woke has gone to sleep
                threads = probes.ThreadWatch()
            for name in shuffler.sample(list(self.calls), len(self.calls)):
                seconds = self._call_seconds[name]
                if rank < max(preset.least_rounds, preset.seconds / seconds):
                    sample = self._block(name, max(1, round(preset.block_seconds / seconds)))
                    samples += [{"variant": name, "round": round_number, **sample}] if sample else []
            after_round()
        return samples, threads.helpers_at_work() if threads else 0

    def _block(self, name: str, calls: int) -> Row | None:
        self.announce(name)
        call = self.calls[name]
        position = self._calls_made % len(call.argument_sets)
        upcoming: Iterator[tuple] = itertools.cycle(call.argument_sets[position:] + call.argument_sets[:position])
        upcoming = map(call.fresh, upcoming) if call.fresh else upcoming
        time_calls = self._time_singly if self.evict or call.fresh else self._time_warm
        try:
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            with call.mode():
                done, seconds = time_calls(call.function, upcoming, calls)
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
            self._calls_made += done
            sample: Row = {"calls": done, "seconds": seconds / done, "page_faults": faults / done}
            if call.fresh:
                sample["page_faults"] = None  # those of the copies cannot be told from its own
            if self.device.has_events:
                queued = list(itertools.islice(upcoming, min(done, _MOST_QUEUED_CALLS)))
                self._calls_made += len(queued)
                with call.mode():
                    sample["device_seconds"] = self._time_on_device(call.function, queued, sample["seconds"])
        except BaseException as error:
            exit_if_device_is_lost(self.device.synchronize, error)
            self.failures[name] = failure(error, "on a later call: ")
            del self.calls[name]
            return None
        return sample

    def _time_warm(self, function: Function, upcoming: Iterator[tuple], calls: int) -> tuple[int, float]:
        """The calls made, and how long their caller waited."""
        synchronize = self.device.synchronize
        # On a busy machine a 2 µs call can take 8 ms, so look at the clock now and then and cut the block short.
        patience = 10 * self.preset.block_seconds
        done, seconds = 0, 0.0
        start = time.perf_counter()
        while done < calls and seconds < patience:
            stretch = min(done + 1, calls - done, 256)
            for arguments in itertools.islice(upcoming, stretch):
                output = function(*arguments)  # a lazy device never computes an output that was dropped
                synchronize()
                del output
            done += stretch
            seconds = time.perf_counter() - start
        return done, seconds

    def _time_singly(self, function: Function, upcoming: Iterator[tuple], calls: int) -> tuple[int, float]:
        """Evictions and copies of the arguments count toward the block's length, and not toward its time."""
        synchronize = self.device.synchronize
        deadline = time.perf_counter() + self.preset.block_seconds
        done, seconds = 0, 0.0
        for arguments in itertools.islice(upcoming, calls):
            if self.evict:
                self.evict()
            synchronize()
            start = time.perf_counter()
            output = function(*arguments)
            synchronize()
            del output
            end = time.perf_counter()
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
