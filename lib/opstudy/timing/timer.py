"""Time variants in blocks of calls, taking turns in shuffled rounds."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from opstudy.calling.calls import Call
from opstudy.calling.failures import ON_A_LATER_CALL, exit_if_device_is_lost, outcome_of
from opstudy.records import Method, Outcome, Sample
from opstudy.spec import Preset
from opstudy.system import clock
from opstudy.system.devices import Device
from opstudy.timing import blocks, load, memory

SLOW_CALL = 0.01  # seconds. What a neighbour left in the caches matters little to a longer call
_LEAD_IN_SHARE = 0.25  # of a block
_MOST_WARM_UP_BLOCKS = 5
_MOST_SETTLING_SECONDS = 0.25
_LEAST_LEAK_BYTES = 2**20  # in each block
_MOST_QUEUED_CALLS = 32


@dataclass
class Timer:
    """Times the variants of one case. A variant that raises moves from `calls` to `failures`."""

    calls: dict[str, Call]
    preset: Preset
    device: Device
    announce: Callable[[str], None]  # takes the name of the variant that is about to be called
    evict: blocks.Evict = None
    after_block: Callable[[str], None] = lambda _: None
    methods: Mapping[str, Method] = field(default_factory=dict)
    failures: dict[str, Outcome] = field(default_factory=dict)
    call_seconds: dict[str, float] = field(default_factory=dict)  # each variant's fastest call so far
    _long_block_seconds: dict[str, float] = field(default_factory=dict)  # with its warm-up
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

    def run_rounds(self, shuffler: random.Random, after_round: Callable[[], object]) -> list[Sample]:
        samples = []
        self._heap_growth = {}
        # A slow variant sits out some rounds. The same ranks for all give every pair rounds in common.
        ranks = shuffler.sample(range(self.preset.rounds), self.preset.rounds)
        for round_number, rank in enumerate(ranks):
            for name in shuffler.sample(list(self.calls), len(self.calls)):
                if rank >= self._round_count(name, self.preset):
                    continue
                heap_before = memory.heap_bytes()
                sample = self._kept_block(name, shuffler)
                self._heap_growth.setdefault(name, []).append(memory.heap_bytes() - heap_before)
                if sample:
                    samples.append(replace(sample, round=round_number))
                self.after_block(name)
            after_round()
        return samples

    def consecutive_blocks(self, name: str, calls: float = math.inf, *, on_device: bool = False) -> Iterator[Sample]:
        """Yield one block after another of one variant, until it has made this many calls or has raised."""
        while calls > 0 and name in self.calls:
            sample = self._block(name, most_calls=calls, on_device=on_device)
            on_device = False  # that takes more calls, in which a stall would go uncounted
            if sample:
                calls -= sample.calls
                yield sample

    def leaking(self) -> list[str]:
        """Return the variants that kept more memory after every block. Their neighbours must fault in new pages."""
        growth = self._heap_growth
        return [name for name in growth if len(growth[name]) > 1 and min(growth[name]) > _LEAST_LEAK_BYTES]

    def cost(self, name: str, preset: Preset) -> float:
        """Return the seconds that a variant's rounds would take under another preset."""
        if name in self._long_block_seconds:
            return self._long_block_seconds[name]
        seconds = self.call_seconds[name]
        lead_in = max(seconds, _LEAD_IN_SHARE * preset.block_seconds) if seconds < SLOW_CALL else 0
        return self._round_count(name, preset) * (lead_in + max(seconds, preset.block_seconds))

    def _method(self, name: str) -> Method:
        return self.methods.get(name, Method())

    def _round_count(self, name: str, preset: Preset) -> int:
        """Return how many of a pass's rounds a variant takes part in."""
        if self._method(name).block_calls:
            return 1
        seconds = max(preset.rounds * preset.block_seconds, preset.slow_seconds)
        return min(preset.rounds, max(preset.least_rounds, math.ceil(seconds / self.call_seconds[name])))

    def _kept_block(self, name: str, shuffler: random.Random) -> Sample | None:
        """Make untimed calls first, so that the caches and the threads are as this variant leaves them."""
        if self._method(name).block_calls:
            return self._long_block(name, shuffler)
        needs_lead_in = self.call_seconds[name] < SLOW_CALL and not self.evict
        if needs_lead_in and not self._block(name, _LEAD_IN_SHARE):
            return None
        return self._block(name, on_device=True)

    def _long_block(self, name: str, shuffler: random.Random) -> Sample | None:
        method = self._method(name)
        # Without the random part, every worker would start at the same point between two stalls, and all err alike.
        untimed_calls = method.warm_up_calls + shuffler.randint(0, method.block_calls // 2)
        start = clock.now()
        for _ in self.consecutive_blocks(name, untimed_calls):
            pass
        parts = list(self.consecutive_blocks(name, method.block_calls, on_device=True))
        self._long_block_seconds[name] = clock.now() - start
        return blocks.joined(parts) if name in self.calls else None

    def _block(
        self, name: str, share: float = 1, *, most_calls: float = math.inf, on_device: bool = False
    ) -> Sample | None:
        """Time a block, or a share of one. Return None if the variant raises. `on_device` adds the device's time."""
        self.announce(name)
        try:
            sample = self._time_block(name, share * self.preset.block_seconds, most_calls)
            return self._with_device_seconds(sample) if on_device and self.device.has_events else sample
        except BaseException as error:
            self.announce(name)
            exit_if_device_is_lost(self.device.synchronize, error)
            self.failures[name] = outcome_of(error, ON_A_LATER_CALL)
            del self.calls[name]
            return None

    def _time_block(self, name: str, length: float, most_calls: float) -> Sample:
        call = self.calls[name]
        planned_calls = int(min(most_calls, max(1, round(length / self.call_seconds[name]))))
        upcoming = self._upcoming_arguments(call)
        with call.mode():
            before = blocks.Counters.read()
            if self.evict or call.fresh_arguments:
                totals = blocks.time_singly(call.function, upcoming, planned_calls, length, self.device, self.evict)
            else:
                totals = blocks.time_together(call.function, upcoming, planned_calls, length, self.device)
            after = blocks.Counters.read()

        calls = totals.calls
        self._calls_made += calls
        # A device goes on working while its caller waits for a core, so that time cannot be taken off.
        lost = None if self.device.is_accelerator else blocks.lost_seconds(totals, before, after)
        sample = Sample(
            variant=name,
            calls=calls,
            seconds=totals.seconds / calls,
            # The faults of the copies cannot be told from the variant's.
            page_faults=None if call.fresh_arguments else (after.page_faults - before.page_faults) / calls,
            lost_seconds=None if lost is None else lost / calls,
        )
        self.call_seconds[name] = min(self.call_seconds[name], sample.net_seconds)
        return sample

    def _with_device_seconds(self, sample: Sample) -> Sample:
        call = self.calls[sample.variant]
        queued = list(itertools.islice(self._upcoming_arguments(call), min(sample.calls, _MOST_QUEUED_CALLS)))
        self._calls_made += len(queued)
        with call.mode():
            seconds = blocks.time_on_device(call.function, queued, sample.seconds, self.device, self.evict)
        return replace(sample, device_seconds=seconds)

    def _upcoming_arguments(self, call: Call) -> Iterator[tuple]:
        position = self._calls_made % len(call.argument_sets)
        upcoming = itertools.cycle(call.argument_sets[position:] + call.argument_sets[:position])
        return map(call.fresh_arguments, upcoming) if call.fresh_arguments else upcoming
