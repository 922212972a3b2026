"""Extra workers, for the cases that are still open."""

import json
import os

import numpy as np
import pytest
from scipy import stats

from opstudy import Results, UsageError, Variant, compare, grid, spec
from opstudy.analysis.intervals import margin
from opstudy.stages import timing_stage

STAGED = {"workers": 4, "more_workers": 4}
STEADY, SHAKY = [1, 1.001, 0.999, 1], [1, 1.4, 0.7, 1.1]


def times(shape, factor=1.0):
    return [factor * each for each in shape]


def open_cases(results, column="is_open"):
    return {json.loads(case)["n"] for case in results.experiments[0].rows.query(column).case}


def test_only_a_case_that_more_workers_can_help_stays_open(made_up):
    rivals = {
        "clear": times([1, 1.03, 0.97, 1], 0.1),
        "same": STEADY,
        "either will do": times([1, 1.01, 0.99, 1], 1.05),
        "unclear": times([1, 1.05, 0.95, 1], 0.95),
        "wide": times(SHAKY, 0.1),
        "failed": "error",
    }
    results = made_up({case: {"base": [1.0] * 4, "mine": mine} for case, mine in rivals.items()}, **STAGED)
    assert open_cases(results) == {"unclear", "wide"}
    assert open_cases(results, "can_narrow") == set(rivals) - {"failed"}


def test_nothing_is_spent_where_the_host_or_a_busy_machine_is_the_limit(made_up):
    timings = {1: {"base": [1.0] * 4, "mine": times(STEADY, 1 / 1.055)}}
    limited = made_up(timings | {2: timings[1] | {"mine": times(STEADY, 0.1)}}, threads=2, virtual_machine=True)
    assert not open_cases(limited, "can_narrow")
    assert not open_cases(made_up({1: {"base": [1.0] * 4, "mine": SHAKY}}, busy_workers=[0, 1], **STAGED))


def test_intervals_hold_the_truth_though_the_run_looks_twice(made_up):
    """Each case stands for a run. At this spread about half of them go on."""
    logs = np.random.default_rng(0).normal(0, 0.025, (1000, 8))
    timings = {n: {"base": [[1.0]] * 8, "mine": np.exp(row)[:, None].tolist()} for n, row in enumerate(logs)}
    tables = made_up(timings, **STAGED).tables

    def going_on_with(cases):
        parts = {name: tables[name] for name in ("samples", "outcomes")}
        return Results(tables | {name: t[(t.worker < 4) | t["case"].isin(cases)] for name, t in parts.items()})

    rows = going_on_with(going_on_with([]).experiments[0].rows.query("is_open").case).summary.query("variant == 'mine'")
    assert 0.3 < rows.workers.eq(8).mean() < 0.8
    assert (rows.speedup_low.le(1) & rows.speedup_high.ge(1)).mean() >= 0.95
    assert not rows.verdict.isin(["faster", "slower"]).any()


def test_the_two_looks_share_the_chance_of_a_miss():
    def chance(count, initial_workers):
        logs = np.random.default_rng(0).normal(size=count)
        return 2 * stats.t.sf(margin(logs, initial_workers=initial_workers) / stats.sem(logs), count - 1)

    assert chance(4, 4) + chance(8, 4) == pytest.approx(0.05) == chance(4, 0)


@pytest.fixture
def only_the_second_case_is_open(monkeypatch):
    preset = spec.Preset(2, 2, 2, 0.0005, 0, 1, more_workers=1, allowance=10)
    monkeypatch.setitem(spec.PRESETS, "quick", preset)
    real = timing_stage.open_cases.find
    monkeypatch.setattr(timing_stage.open_cases, "find", lambda checked, log: real(checked, log) & set() | {1})
    variant = Variant(np.sum, probe=lambda *_: {"interpreter": os.getppid()})
    return lambda **options: compare({"sum": variant}, setup=lambda n: np.arange(n), cases=grid(n=[5, 6]), **options)


@pytest.mark.slow
def test_an_open_case_gets_new_workers_up_to_the_cap(only_the_second_case_is_open):
    results = only_the_second_case_is_open()
    assert list(results.summary.workers) == [2, 3]
    assert results.readings.probe_interpreter.nunique() == 3


@pytest.mark.slow
def test_a_budget_decides_how_many_workers_follow(only_the_second_case_is_open, monkeypatch):
    assert list(only_the_second_case_is_open(budget=0.001).summary.workers) == [2, 2]
    monkeypatch.setattr(timing_stage, "_MOST_WORKERS", 4)
    assert list(only_the_second_case_is_open(budget=3600).summary.workers) == [2, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"budget": 0}, "positive number"), ({"budget": "9"}, "seconds"), ({"budget": 9, "preset": "smoke"}, "quick")],
)
def test_a_budget_that_can_buy_nothing_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        compare({"it": int}, **options)
