"""Intervals, verdicts and claims, from made-up timings."""

import json

import numpy as np
import pytest
from scipy import stats

from opstudy.analysis.intervals import margin
from opstudy.show import findings, wording

ONE = [1.0] * 5
JITTER = np.array([0.99, 1.0, 1.01, 1.0, 1.0])


def around(seconds):
    return list(seconds * JITTER)


def second_row(results):
    return results.summary.iloc[1]


def test_the_interval_is_students_t_across_workers(made_up):
    times = [0.5, 0.55, 0.45, 0.6, 0.52]
    row = second_row(made_up({1: {"base": ONE, "mine": times}}))
    expected = np.exp(stats.ttest_1samp(-np.log(times), 0).confidence_interval())
    assert [row.speedup_low, row.speedup_high] == pytest.approx(expected)
    assert row.speedup == pytest.approx(1 / stats.gmean(times))


def test_intervals_hold_the_truth_95_times_in_100():
    generator = np.random.default_rng(0)
    logs = generator.normal(0.3, 0.1, (3000, 5))
    assert np.mean(abs(logs.mean(1) - 0.3) <= margin(logs)) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize("between", [0, 0.5, 1, 2, 5])
def test_two_level_intervals_hold_the_truth_however_much_the_workers_differ(between):
    generator = np.random.default_rng(0)
    logs = generator.normal(size=(1000, 4, 2)) + between * generator.normal(size=(1000, 4, 1))
    assert np.mean(abs(logs.mean((1, 2))) <= margin(logs.mean(2), logs)) >= 0.9


def test_passes_that_agree_are_no_more_evidence_than_their_worker():
    logs = np.array([0.1, 0.3, 0.2, 0.5])
    half_width = margin(logs, np.add.outer(logs, [-1e-9, 1e-9]))
    assert logs.mean() + half_width == pytest.approx(stats.ttest_1samp(logs, 0).confidence_interval().high)


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        (around(0.9), "faster"),
        (around(1.1), "slower"),
        (around(1.03), "same"),
        (around(1.05), "unclear"),
        ([0.5, 2, 0.5, 1, 0.5], "unclear"),
    ],
)
def test_verdicts(made_up, times, verdict):
    row = second_row(made_up({1: {"base": ONE, "mine": times}}))
    assert (row.verdict, bool(row.advice)) == (verdict, verdict == "unclear")


def test_the_pace_of_a_round_is_taken_out_unless_the_processes_differ(made_up):
    # The machine slowed after two rounds, and something stalled "mine" in the second.
    timings = {1: {"base": [[1, 1, 1, 8, 8]] * 5, "mine": [[1, 1, 8, 8, 8]] * 5}}
    assert second_row(made_up(timings)).speedup == pytest.approx(1)
    assert second_row(made_up(timings, apart=["mine"])).speedup == pytest.approx(1 / 8)


def test_a_failed_control_voids_the_case(made_up):
    row = second_row(made_up({1: {"base": ONE, "mine": around(0.5), "(control)": around(0.8)}}))
    assert (row.verdict, "against itself gave 1.25×" in row.advice) == ("unclear", True)


@pytest.mark.parametrize(("seconds", "verdict"), [(0.5, "faster"), (0.92, "unclear"), (1.0, "unclear")])
def test_a_leaning_control_takes_only_the_verdicts_that_it_could_explain(made_up, seconds, verdict):
    row = second_row(made_up({1: {"base": ONE, "mine": around(seconds), "(control)": around(0.948)}}))
    assert (row.verdict, "against itself" in row.advice) == (verdict, verdict == "unclear")


@pytest.mark.parametrize(("busy_workers", "verdict"), [([0], "faster"), ([0, 3], "unclear")])
def test_a_busy_machine_voids_the_case(made_up, busy_workers, verdict):
    row = second_row(made_up({1: {"base": ONE, "mine": around(0.5)}}, busy_workers=busy_workers))
    assert (row.verdict, row.busy) == (verdict, True)


def test_a_label_keeps_the_number_that_tells_a_case_from_its_twin():
    cases = [{"shape": shape, "dim": dim, "dtype": "half"} for shape, dim in [("2x3", 1), ("4x4", 1), ("4x4", 0)]]
    assert list(wording.case_labels(map(json.dumps, cases)).values()) == ["2×3", "4×4, dim 1", "4×4, dim 0"]


def test_converting_pays_when_the_savings_reach_its_cost(made_up, functions_of):
    results = made_up({1: {"take, Fortran": [3.0, 3.0], "take, C": [1.0, 1.0]}})
    results.tables["outcomes"]["prepare_seconds"] = [np.nan, np.nan, 20.0, 22.0]
    results = type(results)(results.tables)
    expected = np.exp(stats.ttest_1samp(np.log([10, 11]), 0).confidence_interval())
    (row,) = functions_of("layout").break_even(results).itertuples()
    assert [row.batches, row.batches_low, row.batches_high] == pytest.approx([110**0.5, *expected])


def test_converting_never_pays_where_c_order_is_no_faster(made_up, functions_of):
    results = made_up({1: {"take, Fortran": [1.0, 1.0], "take, C": [0.99, 0.99]}})
    results.tables["outcomes"]["prepare_seconds"] = [np.nan, np.nan, 20.0, 22.0]
    row = functions_of("layout").break_even(type(results)(results.tables)).iloc[0]
    assert row["C order is"] == "same"
    assert np.isnan(row.batches)


@pytest.mark.parametrize(
    ("times", "differs", "outcome"),
    [
        (around(0.12), "", "reproduced"),
        (around(0.5), "", "not reproduced"),
        (around(10**-0.5), "", "too uncertain"),
        (around(0.1), "other hardware", "analogue only"),
        ("crashed", "other hardware", "not measured"),
    ],
)
def test_a_claim_of_ten_times(made_up, times, differs, outcome):
    experiment = made_up({1: {"base": ONE, "mine": times}}).experiments[0]
    measured = findings.contrast(experiment, "mine", "base", {"n": 1})
    assert findings.claim_row("claim", 10, measured, None, differs)["outcome"] == outcome


@pytest.mark.parametrize(
    ("published", "speedup", "outcome", "note"),
    [
        (2, 1.07, "not reproduced", "falls short of 1.41×"),
        (1.5, 0.8, "not reproduced", "falls short of 1.22×"),
        (2, 1.5, "reproduced", "smaller here than published"),
        (2, 2, "reproduced", "includes the published figure"),
        (2, 3, "reproduced", "larger here"),
        (1.08, 1.045, "too uncertain", "does not clearly reach"),
        (0.25, 0.3, "reproduced", "smaller here than published"),
        (0.25, 0.9, "not reproduced", "falls short of 0.500×"),
        (0.25, 4, "not reproduced", "falls short"),
    ],
)
def test_a_claim_needs_half_its_logarithm(made_up, published, speedup, outcome, note):
    experiment = made_up({1: {"base": ONE, "mine": around(1 / speedup)}}).experiments[0]
    row = findings.claim_row("claim", published, findings.contrast(experiment, "mine", "base", {}), None, "")
    assert (row["outcome"], note in row["note"]) == (outcome, True)


def test_a_busy_run_settles_no_claim(made_up):
    experiment = made_up({1: {"base": ONE, "mine": around(2)}}, busy_workers=range(5)).experiments[0]
    row = findings.claim_row("claim", 10, findings.contrast(experiment, "mine", "base", {}), None, "")
    assert (row["outcome"], "other processes" in row["note"]) == ("too uncertain", True)


def test_figures_have_three_significant_digits():
    assert [wording.number(v) for v in (1, 9.996, 0.012345, 12345)] == ["1.00", "10.0", "0.0123", "12,300"]
    assert [wording.seconds(v) for v in (0.9996e-3, 2.5e-6, float("nan"))] == ["1.00 ms", "2.50 µs", "–"]
