"""Run a case's rounds while watching the machine, and run them again if something else disturbed them."""

import functools
import random
import sys
from dataclasses import dataclass, replace

from opstudy.records import CardConditions, Conditions, Sample
from opstudy.system import nvml
from opstudy.system.devices import Device
from opstudy.timing import blocks, caches, load
from opstudy.timing.timer import Timer


@dataclass(frozen=True)
class Rounds:
    samples: list[Sample]
    conditions: Conditions
    thread_pools_compete: bool


class DisturbanceWatch:
    """One serves all the cases of a process, since a machine that was busy for one case usually stays so."""

    def __init__(self, device: Device, threads: int, retries: int) -> None:
        self._device = device
        self._threads = threads
        self._retries = retries
        self._retries_left = retries
        self._threads_can_settle = True
        self._was_busy = False
        self._load = load.LoadWatch()
        self._others_empty_the_caches = functools.cache(caches.are_emptied_by_others)

    def run_rounds(self, timer: Timer, shuffler: random.Random) -> Rounds:
        """Return the last attempt, with the samples of earlier ones marked as discarded."""
        discarded: list[Sample] = []
        has_waited_for_pools = False
        while True:
            attempt = self._attempt(timer, shuffler)
            if attempt.thread_pools_compete and not has_waited_for_pools:
                has_waited_for_pools = True
                load.wait_for_idle_threads()  # a pool that only the setup woke will go to sleep
            elif attempt.conditions.are_disturbed and self._retries_left:
                self._retries_left -= 1
                self._load = load.LoadWatch()
            else:
                break
            discarded += [replace(sample, discarded=True) for sample in attempt.samples]
        if not attempt.conditions.are_disturbed:  # while the machine stays busy, retrying only multiplies the wait
            self._retries_left = self._retries
        return replace(attempt, samples=discarded + attempt.samples)

    def _attempt(self, timer: Timer, shuffler: random.Random) -> Rounds:
        torch = sys.modules.get("torch")
        threads = torch.get_num_threads() if torch else self._threads  # setup may have set another count
        if self._threads_can_settle:
            self._threads_can_settle = timer.settle()
        card = nvml.CardWatch(self._device.card) if self._device.card else None
        self._load.mark()
        thread_watch = load.ThreadWatch()
        samples = timer.run_rounds(shuffler, after_round=card.sample if card else lambda: None)
        threads_at_work = thread_watch.threads_at_work()
        threads_waited = thread_watch.are_stalled()
        if threads_at_work > 1:  # the others went on while this one waited for its core, or they lost theirs unseen
            samples = [replace(sample, lost_seconds=None) for sample in samples]
        lost_time_known = _all_know_their_lost_time(samples)
        # An accelerator needs one core, for the thread that launches its work.
        other_cpu, busy = self._load.read(1 if self._device.is_accelerator or lost_time_known else threads)
        # A retry is too short for the system's counters, but threads that still wait for cores show the same load.
        busy = self._was_busy = busy or (self._was_busy and threads_waited)
        conditions = Conditions(
            threads=threads,
            other_cpu=other_cpu,
            busy=busy,
            card=CardConditions(**card.read()) if card else CardConditions(),
            threads_at_work=threads_at_work,
            lost_time_known=lost_time_known,
            caches_emptied=busy and self._others_empty_the_caches(),
        )
        # If more threads are at work than one pool holds, two pools are spinning against each other.
        pools_compete = threads_at_work > max(threads, self._threads) and not self._device.is_accelerator
        return Rounds(samples, conditions, pools_compete)


def _all_know_their_lost_time(samples: list[Sample]) -> bool:
    names = {sample.variant for sample in samples}
    return all(blocks.can_tell_lost_time([sample for sample in samples if sample.variant == name]) for name in names)
