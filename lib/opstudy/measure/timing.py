"""Inside a worker: time variants in short blocks, in shuffled rounds."""

import itertools
import random
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from opstudy.measure import probes
from opstudy.measure.failures import exit_if_device_is_lost, failure
from opstudy.measure.job import Row
from opstudy.measure.trial import Call
from opstudy.spec import Preset


@dataclass
class Timer:
    """Times the variants of one case. Those that raise move from `calls` to `failures`."""

    calls: dict[str, Call]
    preset: Preset
    synchronize: Callable[[], object]
    announce: Callable[[str], None]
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

    def run_rounds(self, shuffler: random.Random) -> tuple[list[Row], int]:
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
        return samples, threads.helpers_at_work() if threads else 0

    def _block(self, name: str, calls: int) -> Row | None:
        self.announce(name)
        call, synchronize = self.calls[name], self.synchronize
        function, position = call.function, self._calls_made % len(call.argument_sets)
        upcoming = itertools.cycle(call.argument_sets[position:] + call.argument_sets[:position])
        # On a busy machine a 2 µs call can take 8 ms, so look at the clock now and then and cut the block short.
        patience = 10 * self.preset.block_seconds
        done, seconds = 0, 0.0
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        try:
            start = time.perf_counter()
            while done < calls and seconds < patience:
                stretch = min(done + 1, calls - done, 256)
                for arguments in itertools.islice(upcoming, stretch):
                    output = function(*arguments)  # a lazy device never computes an output that was dropped
                    synchronize()
                    del output
                done += stretch
                seconds = time.perf_counter() - start
        except BaseException as error:
            exit_if_device_is_lost(synchronize, error)
            self.failures[name] = failure(error, "on a later call: ")
            del self.calls[name]
            return None
        self._calls_made += done
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        return {"calls": done, "seconds": seconds / done, "page_faults": faults / done}
