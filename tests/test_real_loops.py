"""A time is what a call costs in a long loop. The clock here is simulated: a variant says how long it takes."""

import gc
import itertools
import mmap
import random
import sys
import threading

import numpy as np
import pytest
import torch

import opstudy
from opstudy import Pool, Variant
from opstudy.calling.calls import Call
from opstudy.diff import changes
from opstudy.records import Sample
from opstudy.stages import load_warning
from opstudy.system import clock
from opstudy.timing import caches, load, memory, pages, series, sustained

MICROSECOND = 1e-6


class Machine:
    """A clock, and other processes that take the core for 10 ms after every `time_slice` seconds of work."""

    def __init__(self):
        self.wall = self.cpu = 0.0
        self.time_slice = None
        self.last_inputs = []

    def now(self):
        self.work(1e-9)
        return self.wall

    def work(self, seconds):
        if self.time_slice:
            self.wall += 0.01 * ((self.cpu + seconds) // self.time_slice - self.cpu // self.time_slice)
        self.wall += seconds
        self.cpu += seconds


@pytest.fixture
def machine(in_this_process, monkeypatch):
    simulated = Machine()
    monkeypatch.setattr(clock, "machine", simulated, raising=False)  # a pickled variant finds it there
    monkeypatch.setattr(clock, "now", simulated.now)
    monkeypatch.setattr(clock, "thread_seconds", lambda: simulated.cpu)
    monkeypatch.setattr(clock, "has_fine_thread_clock", lambda: True)
    monkeypatch.setattr(load.LoadWatch, "read", lambda *_: (2.0, True) if simulated.time_slice else (0.0, False))
    monkeypatch.setattr(load.ThreadWatch, "threads_at_work", lambda _: 1)
    monkeypatch.setattr(load.ThreadWatch, "are_stalled", lambda _: False)
    return simulated


def taking(microseconds):
    """A variant whose calls take `microseconds(number of the call, x)`, counted from each prepare step."""

    def prepare(*_):
        numbers = itertools.count(1)

        def call(x):
            clock.machine.work(microseconds(next(numbers), x) * MICROSECOND)
            return x + 1

        return call

    return Variant(prepare=prepare)


def steady(microseconds):
    return taking(lambda *_: microseconds)


def compare(variant, setup=lambda: (np.random.rand(4),), baseline=None, **options):
    variants = {"steady": baseline or steady(200), "mine": variant}
    compare.results = opstudy.compare(variants, setup=setup, threads=1, vary=False, **options)
    return compare.results.summary.query("variant == 'mine'")


def one_row(*arguments, **options):
    return compare(*arguments, **options).iloc[0]


def test_a_steady_variant_is_timed_once_in_short_blocks(machine):
    row = one_row(steady(100))
    assert (row.speedup, row.sustained_seconds) == pytest.approx((2, 100e-6), rel=0.01)
    assert row.timing_note == ""
    assert not compare.results.samples.discarded.any()


@pytest.mark.parametrize(("calls", "early"), [(20, 1000), (300, 500), (1500, 130), (100, 30)])
def test_a_late_warm_up_is_waited_for(machine, calls, early):
    row = one_row(taking(lambda number, _: early if number <= calls else 100))
    assert (row.speedup, row.verdict) == (pytest.approx(2, rel=0.01), "faster")
    assert "timed after a longer warm-up" in row.timing_note
    assert compare.results.samples.discarded.any()
    assert "mine: its first" in repr(compare.results)


@pytest.mark.parametrize(("period", "stall"), [(500, 870_000), (500, 20_000), (37, 3000), (2000, 400_000)])
def test_a_rare_stall_is_part_of_the_time(machine, period, stall):
    row = one_row(taking(lambda number, _: 55 + stall * (number % period == 0)))
    assert row.seconds == pytest.approx((55 + stall / period) * MICROSECOND, rel=0.05)
    assert "stalls about once in" in row.timing_note


@pytest.mark.parametrize("collects", [True, False])
def test_the_collector_sees_the_whole_heap_only_for_stalls_with_garbage(machine, monkeypatch, collects):
    openings = []
    monkeypatch.setattr(memory, "collect_whole_heap_from_now_on", lambda: openings.append(True))
    monkeypatch.setattr(sustained, "_collections", lambda: machine.collections)
    machine.collections = 0

    def microseconds(number, _):
        if number % 500:
            return 55
        clock.machine.collections += collects
        return 20_000

    row = one_row(taking(microseconds))
    assert "stalls about once in" in row.timing_note
    assert ("leaves garbage to collect" in row.timing_note, bool(openings)) == (collects, collects)


@pytest.mark.parametrize("stall", [900, 16_000])
def test_a_stall_that_ends_every_short_block_is_counted_at_its_true_rate(machine, stall):
    row = one_row(taking(lambda number, _: 1 + stall * (number % 500 == 0)))
    assert row.seconds == pytest.approx((1 + stall / 500) * MICROSECOND, rel=0.07)
    assert "timed in blocks of" in row.timing_note


def test_stalls_at_random_are_within_the_interval(machine):
    draws = random.Random(0)
    machine.draw = draws.random
    row = one_row(taking(lambda *_: 55 + 30_000 * (clock.machine.draw() < 0.005)))
    assert row.seconds_low < 205e-6 < row.seconds_high


def test_a_stall_that_never_comes_again_is_not_part_of_the_time(machine):
    row = one_row(taking(lambda number, _: 100 + 200_000 * (number == 1000)))
    assert (row.speedup, row.verdict, row.timing_note) == (pytest.approx(2, rel=0.01), "faster", "")


def test_a_stall_that_never_comes_again_stays_out_of_a_rivals_long_blocks(machine):
    stalling = taking(lambda number, _: 100 + 50_000 * (number % 500 == 0))
    row = one_row(taking(lambda number, _: 100 + 50_000 * (number == 100)), baseline=stalling)
    assert row.speedup == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    ("microseconds", "reason"),
    [
        (lambda number, _: 50 + number / 10, "still getting slower"),
        (lambda number, _: 100 + 4e6 * (number % 500 == 0), "stalls too seldom"),
    ],
)
def test_a_time_that_never_settles_gets_no_verdict(machine, microseconds, reason):
    row = one_row(taking(microseconds))
    assert row.verdict == "unclear"
    assert reason in row.reason_withheld
    assert compare.results.answer == "No advice on speed: a variant has no steady time."
    assert " ".join(repr(compare.results).split()).count(reason) == 1


def learning(_, x):
    """The CPU knows an input's branches if it has met the same values in each of the last six calls."""
    recent = clock.machine.last_inputs
    is_known = recent == [x.flat[0]] * 6
    recent[:] = [*recent[-5:], x.flat[0]]
    return 10 if is_known else 100


def test_a_learnt_input_gives_way_to_inputs_in_turn(machine):
    row = one_row(taking(learning))
    assert (row.speedup, row.verdict) == (pytest.approx(2, rel=0.02), "faster")
    assert "10× as long on 512 inputs in turn" in row.timing_note


def test_a_slow_first_setup_does_not_cut_the_number_of_inputs(machine):
    machine.setups = 0

    def setup():
        clock.machine.setups += 1
        if clock.machine.setups < 5:  # the checks make the first few
            clock.machine.work(0.02)
        return (np.random.rand(4),)

    assert "on 512 inputs in turn" in one_row(taking(learning), setup).timing_note


def test_inputs_in_turn_are_prepared_as_the_first_was(machine):
    def on_list(values):
        clock.machine.work(learning(0, np.array(values)) * MICROSECOND)
        return np.array([value + 1 for value in values.copy()])

    row = one_row(Variant(on_list, prepare=lambda x: (x.tolist(),)))
    assert (row.status, row.speedup) == ("ok", pytest.approx(2, rel=0.02))


def test_inputs_that_only_need_more_cache_leave_the_time_warm(machine):
    def cached(_, x):
        is_cached = clock.machine.last_inputs == [id(x)]
        clock.machine.last_inputs[:] = [id(x)]
        return 100 if is_cached else 400

    row = one_row(taking(cached))
    assert (row.speedup, row.timing_note) == (pytest.approx(2, rel=0.01), "")


@pytest.mark.parametrize(
    "setup", [lambda: (np.random.rand(100_000),), lambda: (Pool([np.random.rand(4)]),), lambda: (np.arange(4.0),)]
)
def test_large_inputs_pools_and_fixed_inputs_are_not_given_in_turn(machine, setup):
    assert one_row(taking(learning), setup).speedup == pytest.approx(20, rel=0.01)


def test_a_rival_that_keeps_its_input_is_not_compared_with_inputs_in_turn(machine):
    def keep(x):
        kept = x.copy()
        return lambda _: clock.machine.work(200 * MICROSECOND) or kept + 1

    row = one_row(taking(learning), baseline=Variant(prepare=keep), reference=lambda x: x + 1)
    assert "have setup return a Pool" in row.reason_withheld


def test_a_variant_that_refuses_other_inputs_is_run_on_its_own(machine):
    def only_for(x):
        known = float(x[0])

        def call(x):
            clock.machine.work(100 * MICROSECOND)
            assert x[0] == known
            return x + 1

        return call

    row = one_row(Variant(prepare=only_for))
    assert (row.status, row.verdict, row.sustained_seconds) == ("ok", "faster", pytest.approx(100e-6, rel=0.01))


def test_a_variant_that_fails_only_in_a_long_loop_is_an_error(machine):
    row = one_row(taking(lambda number, _: 100 if number < 1000 else 1 / 0))
    assert (row.status, row.message) == ("error", "on a later call: ZeroDivisionError: division by zero")


def test_a_large_study_runs_a_few_rows_and_follows_up_what_they_show(machine):
    options = {"setup": lambda n: (np.random.rand(n),), "cases": opstudy.grid(n=range(1, 9))}
    compare(steady(100), **options)
    assert compare.results.summary.sustained_seconds.notna().sum() == 10
    rows = compare(taking(lambda number, _: 1000 if number <= 20 else 100), **options)
    assert rows.speedup.tolist() == pytest.approx([2] * 8, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a thread slept")
@pytest.mark.parametrize(("baseline", "mine"), [(200, 100), (120, 100), (60_900, 10), (20_000, 10_000)])
def test_a_busy_machine_gives_a_verdict_on_calls_that_keep_to_one_thread(machine, baseline, mine):
    machine.time_slice = 0.003
    row = one_row(steady(mine), baseline=steady(baseline))
    assert (row.speedup, row.verdict) == (pytest.approx(baseline / mine, rel=0.01), "faster")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a thread slept")
@pytest.mark.parametrize(
    ("size", "baseline", "verdict"), [(4, 120, "faster"), (200_000, 200, "unclear"), (200_000, 250, "faster")]
)
def test_processes_that_empty_the_caches_cost_only_close_verdicts_on_large_data(
    machine, monkeypatch, size, baseline, verdict
):
    machine.time_slice = 0.003
    monkeypatch.setattr(caches, "are_emptied_by_others", lambda: True)
    row = one_row(steady(100), lambda: (np.ones(size),), baseline=steady(baseline))
    assert row.verdict == verdict
    assert ("competed for the cache" in row.advice) == (verdict == "unclear")


def test_a_run_on_a_busy_machine_is_not_set_against_another(machine):
    compare(steady(100))
    (quiet,) = compare.results.experiments
    machine.time_slice = 0.003
    compare(steady(100))
    (busy,) = compare.results.experiments
    assert all(change.reason_withheld for change in changes.between(quiet, busy))
    assert not any(change.reason_withheld for change in changes.between(quiet, quiet))


def test_a_busy_machine_withholds_verdicts_on_threaded_calls_and_says_so_once(machine, monkeypatch):
    machine.time_slice = 0.003
    monkeypatch.setattr(load.ThreadWatch, "threads_at_work", lambda _: torch.get_num_threads() + 1)
    monkeypatch.setattr(load, "wait_for_idle_threads", lambda: None)
    rows = compare(steady(100), setup=lambda n: (np.random.rand(n),), cases=opstudy.grid(n=[1, 2]))
    assert rows.verdict.tolist() == ["unclear", "unclear"]
    assert repr(compare.results).count("other processes used") == 1


@pytest.mark.parametrize(("threads", "remedy"), [(2, "stop them, or give threads=1"), (1, "of their own: stop them")])
def test_the_remedy_for_a_busy_machine_applies(made_up, threads, remedy):
    results = made_up({1: {"a": [2.0] * 4, "b": [1.0] * 4}}, busy_workers=range(4), threads=threads)
    assert results.summary.advice.iloc[1].endswith(remedy)


def test_a_busy_machine_is_named_before_anything_is_measured_and_only_once(machine, monkeypatch, capsys):
    machine.time_slice = 0.003
    monkeypatch.setattr(load_warning, "_has_warned", threading.Event())
    for arguments in [(1, "cpu", "quick"), (2, "cuda", "quick"), (2, "cpu", "smoke")]:
        load_warning.warn_if_busy(*arguments)
    assert capsys.readouterr().err == ""
    load_warning.warn_if_busy(2, "cpu", "quick")
    load_warning.warn_if_busy(2, "cpu", "quick")
    assert capsys.readouterr().err.count("Stop them, or give threads=1") == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_few_percent_of_noise_is_no_warm_up_stall_or_trend(seed):
    noise = np.random.default_rng(seed).lognormal(0, 0.03, 200)
    found = series.describe([Sample("it", 10, 1e-4 * factor, 0) for factor in noise])
    assert series.has_settled(found) and not series.has_stalls(found) and found.early_calls <= 10


def test_long_blocks_let_the_collector_see_the_whole_heap():
    gc.freeze()
    memory.collect_whole_heap_from_now_on()
    assert gc.get_freeze_count() == 0


SIZE = 2**23


def unwritten_zeros():
    """`np.zeros` would do only in a new process. In this one it may clear a large hole in the heap instead."""
    return np.frombuffer(mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE), np.uint8)


@pytest.mark.skipif(sys.platform != "linux", reason="pages are watched on Linux only")
class TestUnwrittenPages:
    @pytest.mark.parametrize(
        ("function", "expected"),
        [
            (lambda _: unwritten_zeros(), True),
            (lambda _: {"mask": torch.from_numpy(unwritten_zeros())}, True),
            (lambda _: np.ones(SIZE, np.uint8), False),
            (lambda x: x.reshape(2, -1), False),
        ],
    )
    def test_they_are_found_only_in_new_memory(self, function, expected):
        assert pages.are_left_unwritten(Call(function, [(unwritten_zeros(),)])) == expected

    def test_a_mapped_file_is_left_alone(self, tmp_path):
        path = tmp_path / "sparse"
        assert not pages.are_left_unwritten(Call(lambda: np.memmap(path, np.uint8, "w+", shape=SIZE), [()]))
        assert path.stat().st_blocks * 512 < SIZE / 2

    def test_paying_for_them_changes_no_value(self):
        def one_hot():
            values = unwritten_zeros()
            values[5 * mmap.PAGESIZE] = 7
            return values

        assert np.array_equal(pages.paying(Call(one_hot, [()])).run(()), one_hot())

    def test_a_comparison_charges_for_them(self):
        variants = {"full": lambda n: np.full(n, 0, np.uint8), "zeros": lambda n: np.zeros(n, np.uint8)}
        results = opstudy.compare(variants, setup=lambda: (2**26,), threads=1, vary=False)
        full, zeros = results.summary.itertuples()
        assert "paid for at the first write" in zeros.timing_note and "paid for" not in full.timing_note
        assert zeros.page_faults > full.page_faults / 2
