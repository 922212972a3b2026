"""A sustained run: call one variant over and over, as a real loop does, to see what short blocks would miss."""

import gc
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from opstudy.calling.calls import Call
from opstudy.calling.case import BuiltCase
from opstudy.records import Outcome, Sample, SustainedRun
from opstudy.system import clock
from opstudy.timing import blocks, in_turn, load, memory, pages, series
from opstudy.timing.case import evictor
from opstudy.timing.timer import Timer

_GROWTH = 1.3  # of a run that has not settled, before it is looked at again
_TURNS = 5  # that two kinds of input take when they are compared
_BLOCKS_IN_A_TURN = 3
_MEMORY_SHARE = 0.25  # of the budget, which a variant that keeps its outputs may fill before its run is ended


@dataclass(frozen=True)
class Plan:
    """How long a run is, and on how many inputs."""

    least_seconds: float
    most_seconds: float
    calls: int  # it goes on for this many, if they fit in `most_seconds`
    input_count: int
    pays_for_pages: bool
    until_settled: bool = False  # and for as long as it has not settled, within the same limit
    counts_garbage: bool = False  # the collector sees the whole heap, which takes a third of a second to arrange


def run(case: BuiltCase, name: str, plan: Plan, others: list[tuple]) -> SustainedRun | Outcome:
    """Run a variant that has made its first call, on these other inputs too. Return an outcome if it raises."""
    others = others[: plan.input_count - 1]
    call = in_turn.call_on(case, name, others)
    timer = _timer(case, name, pages.paying(call) if plan.pays_for_pages else call)
    collections_before = _collections()
    load_watch, thread_watch = load.LoadWatch(), load.ThreadWatch()
    samples = _run_for(timer, name, plan, case.job.memory_budget)
    if timer.failures:
        return timer.failures[name]
    threads = thread_watch.threads_at_work()
    _, is_busy = load_watch.read(threads)
    is_disturbed = is_busy and (threads > 1 or not blocks.can_tell_lost_time(samples))
    collections = _collections() - collections_before
    found = SustainedRun(series.describe(samples), collections, len(others) + 1, is_disturbed)
    if not others:
        return found
    cost_of_turns, cost_of_other_values = _costs_of_inputs(case, name, call, len(others))
    return replace(found, cost_of_turns=cost_of_turns, cost_of_other_values=cost_of_other_values)


def _timer(case: BuiltCase, name: str, call: Call) -> Timer:
    timer = Timer({name: call}, case.job.preset, case.device, lambda _: case.announce("call", name), evictor(case))
    timer.call_seconds[name] = case.first_calls[name].seconds
    return timer


def _collections() -> int:
    """Count the collections of the older generations, which the timer's own objects are too few to cause."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _run_for(timer: Timer, name: str, plan: Plan, memory_budget: float) -> list[Sample]:
    samples = []
    calls, lost_seconds, next_look = 0, 0.0, plan.least_seconds
    most_bytes = memory.highest_resident_bytes() + _MEMORY_SHARE * memory_budget
    start = clock.now()
    for sample in timer.consecutive_blocks(name):
        samples.append(sample)
        calls += sample.calls
        lost_seconds += sample.calls * (sample.lost_seconds or 0)
        seconds = clock.now() - start - lost_seconds
        if memory.highest_resident_bytes() > most_bytes:
            break
        if seconds >= plan.most_seconds and len(samples) >= series.LEAST_BLOCKS:
            break
        if seconds >= next_look and calls >= plan.calls and len(samples) >= series.LEAST_BLOCKS:
            if not plan.until_settled or series.has_settled(series.describe(samples)):
                break
            next_look = _GROWTH * seconds
    return samples


def _costs_of_inputs(case: BuiltCase, name: str, call: Call, count: int) -> tuple[float, float]:
    """Return how many times as long a call takes on inputs in turn: than on one, and than on copies of one.

    The copies need as much cache, which the user has not asked about. So the second ratio is due to the values alone.
    """
    on_others = _turn_taker(case, name, call)
    cost_of_turns = _ratio(on_others, _turn_taker(case, name, case.calls[name]))
    if cost_of_turns == 1:
        return 1.0, 1.0
    on_copies = in_turn.call_on(case, name, in_turn.copies(case, count))
    return cost_of_turns, _ratio(on_others, _turn_taker(case, name, on_copies))


def _turn_taker(case: BuiltCase, name: str, call: Call) -> Callable[[], float]:
    """Return a function that takes one turn, and gives the seconds of a call in it."""
    timer = _timer(case, name, call)

    def take_turn() -> float:
        samples = list(itertools.islice(timer.consecutive_blocks(name), _BLOCKS_IN_A_TURN))
        if timer.failures:
            raise RuntimeError(timer.failures[name].message)
        return blocks.joined(samples[1:]).net_seconds  # the CPU learns in the first block

    return take_turn


def _ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
    """Return the ratio of two times, if it is beyond noise and on the same side in all turns but one. Otherwise 1."""
    ratios = []
    for _ in range(_TURNS):
        ratios.append(first() / second())
        above = sum(ratio > series.NOISE for ratio in ratios)
        below = sum(ratio < 1 / series.NOISE for ratio in ratios)
        if len(ratios) - max(above, below) > 1:
            return 1.0
    return statistics.median(ratios)
