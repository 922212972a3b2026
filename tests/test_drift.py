"""Intervals on a machine whose speed wanders, from made-up passes."""

import itertools

import numpy as np
import pandas as pd
import pytest

from opstudy import store
from opstudy.analysis.intervals import drift
from opstudy.results import Results

WORKERS, PASSES = 4, 8
SWINGS = np.tile([-0.3, -0.1, 0.1, 0.3], (WORKERS, 2))[None, ..., None]


def results_of(**logs):
    """From each variant's log seconds, by case, worker, pass and round. NaN is a round that it sat out."""
    parts = []
    for name, values in logs.items():
        case, worker, number, turn = np.indices(values.shape).reshape(4, -1)
        places = {"case": [f'{{"n": {n}}}' for n in case], "worker": worker, "pass_number": number, "round": turn}
        parts.append(pd.DataFrame(places | {"variant": name, "group": 0, "seconds": np.exp(values.ravel())}).dropna())
    samples = pd.concat(parts, ignore_index=True)
    outcomes = samples[["case", "variant", "worker", "group"]].drop_duplicates().assign(status="ok")
    facts = {"variants": [{"name": name} for name in logs], "cases": list(samples["case"].unique())}
    tables = store.build_tables("study", "experiment", {"outcomes": outcomes.to_dict("records")}, facts)
    samples = samples.assign(study="study", experiment="experiment", discarded=False)
    return Results(tables | {"samples": samples.reindex(columns=tables["samples"].columns)})


def runs_on_wandering_machine(count, sensitivity, gain=0.0):
    """Each case stands for a run. The pace has a part for each pass, and a smaller one that lasts the whole run."""
    generator = np.random.default_rng(0)
    pace = generator.normal(0, 0.2, (count, WORKERS, PASSES, 1)) + generator.normal(0, 0.12, (count, 1, 1, 1))
    base, mine = generator.normal(0, 0.02, (2, count, WORKERS, PASSES, 1))
    return results_of(base=base + pace, mine=mine + sensitivity * pace - gain).select(variants=["mine"])


@pytest.mark.parametrize("sensitivity", [0.5, 1, 1.5])
def test_intervals_hold_the_long_run_figures_when_each_run_has_its_own_pace(sensitivity):
    runs = runs_on_wandering_machine(200, sensitivity)
    assert (runs.speedup_low.le(1) & runs.speedup_high.ge(1)).mean() >= 0.9
    assert (runs.seconds_low.le(1) & runs.seconds_high.ge(1)).mean() >= 0.9


def test_a_ratio_that_does_not_follow_the_pace_stays_narrow():
    runs = runs_on_wandering_machine(50, 1, gain=0.1)
    assert runs.speedup_high.median() < np.exp(0.1 + 0.02)
    assert set(runs.verdict) == {"faster"}


def test_the_advice_names_drift_where_that_took_the_verdict():
    row = results_of(base=SWINGS, mine=0.5 * SWINGS - 0.1).summary.iloc[1]
    assert (row.verdict, "more samples cannot help" in row.advice) == ("unclear", True)


def test_drifts_in_opposite_directions_cancel_in_a_mean():
    results = results_of(base=np.concatenate([SWINGS, SWINGS]), mine=np.concatenate([0.5 * SWINGS, 1.5 * SWINGS]))
    assert list(results.select(variants=["mine"]).speedup_high > 1.1) == [True, True]
    assert results.against("base", mean=True).speedup_high[1] == pytest.approx(1)


@pytest.mark.parametrize(("logs", "paces"), [([1, 2, 3], [1, 2, 3]), ([1] * 8, range(8)), (range(8), [1] * 8)])
def test_few_or_equal_passes_show_no_drift(logs, paces):
    assert drift(np.array([logs], float), np.array([paces], float)) == [0]


def test_rounds_that_a_slow_baseline_sat_out_count_for_its_rival():
    base = np.broadcast_to([3, np.nan, np.nan], (1, WORKERS, PASSES, 3))
    mine = np.broadcast_to([2, 0, 0], (1, WORKERS, PASSES, 3))  # the slow call left its threads asleep
    assert results_of(base=base, mine=mine).summary.speedup[1] == pytest.approx(np.exp(3))


def test_a_variant_that_sat_out_passes_is_timed_at_the_usual_pace():
    slow = np.where(np.arange(PASSES)[:, None] == 3, SWINGS + 1, np.nan)  # it met only the machine's slowest moment
    assert list(results_of(base=SWINGS, slow=slow).summary.seconds) == pytest.approx([1, np.e])


def test_a_measurement_has_one_time_and_one_interval_whatever_it_is_set_against():
    generator = np.random.default_rng(0)
    logs = generator.standard_t(2, (3, 5, WORKERS, PASSES, 3)) / 10
    logs[1:][generator.random(logs[1:].shape) < 0.3] = np.nan
    results, names = results_of(a=logs[0], b=logs[1], c=logs[2]), "abc"
    times, ratio = ["seconds", "seconds_low", "seconds_high"], ["speedup", "speedup_low", "speedup_high"]
    for variant, over in itertools.permutations(names, 2):
        rows, inverse = results.against(over, variants=[variant]), results.against(variant, variants=[over])
        assert rows[times].equals(results.select(variants=[variant])[times])
        assert list(rows.over_seconds / rows.seconds) == pytest.approx(list(rows.speedup))
        assert list(1 / inverse.speedup_low) == pytest.approx(list(rows.speedup_high))
        lone = results.against(over, variants=[variant], where={"n": 0}, mean=True)
        assert list(lone.loc[0, ratio]) == list(rows.loc[0, ratio])
