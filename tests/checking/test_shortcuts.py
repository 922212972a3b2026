"""The search for skipped work, on a clock that the variant itself moves."""

import types
import weakref

import numpy as np
import pytest

from opstudy.calling import calls, trees
from opstudy.checking import shortcuts


class Machine:
    """A stand-in on which memory that is kept pushes a later call's output onto untouched pages."""

    def __init__(self, calls_until_fault):
        self.now = 0.0
        self.copies = []
        self._kept = []  # at each call, how many copies were alive
        self._delay = calls_until_fault

    def work(self, x):
        self._kept.append(sum(copy() is not None for copy in self.copies))
        before, after = ([0] * (self._delay + 2) + self._kept)[-self._delay - 2 :][:2]
        self.now += 0.010 if after > before else 0.001
        return x + 1

    def search(self, function, monkeypatch):
        copied = trees.copied

        def watched_copy(argument):
            copy = copied(argument)
            self.copies.append(weakref.ref(copy))
            return copy

        monkeypatch.setattr(trees, "copied", watched_copy)
        monkeypatch.setattr(shortcuts.clock, "now", lambda: self.now)
        monkeypatch.setattr(shortcuts, "time", types.SimpleNamespace(sleep=int))
        device = types.SimpleNamespace(synchronize=int)
        x = np.ones(100)
        function(x)  # the check comes before the search
        search = shortcuts.Search(calls.Call(function, [(x,)]), device, int, memory_budget=2**30)
        return search.run(first_call_seconds=1.0)


@pytest.mark.parametrize("calls_until_fault", range(6))
def test_page_faults_that_the_search_causes_are_not_taken_for_a_cache(calls_until_fault, monkeypatch):
    machine = Machine(calls_until_fault)
    assert machine.search(machine.work, monkeypatch) == ""


@pytest.mark.parametrize("entries", [1, 100])
def test_a_cache_is_found_among_such_page_faults(entries, monkeypatch):
    machine, seen = Machine(calls_until_fault=1), []

    def cached(x):
        machine.now += 1e-6
        if x.ctypes.data not in seen[-entries:]:
            seen.append(x.ctypes.data)
            machine.work(x)

    assert "skips work that it has done before" in machine.search(cached, monkeypatch)


def test_an_honest_variant_costs_one_copy_of_its_input(monkeypatch):
    machine = Machine(calls_until_fault=100)
    machine.search(machine.work, monkeypatch)
    assert len(machine.copies) == 1
