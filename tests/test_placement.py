"""A host can move a virtual machine's cores between runs, which no sample of one run shows."""

import math

import pytest

from opstudy.analysis.frame import with_scaling

VIRTUAL = {"virtual_machine": True, "threads": 2}
CAUTION = "a verdict within 1.2× can change between runs"


def timings(speedup):
    return {n: {"base": [1.0] * 4, "mine": [1 / speedup] * 4} for n in (1, 2)}


@pytest.mark.parametrize(("speedup", "margin"), [(1, 0), (2, 0.06), (0.5, 0.06), (10, 0.108)])
def test_a_ratio_allows_for_the_time_that_the_two_do_not_share(made_up, speedup, margin):
    results = made_up(timings(speedup), **VIRTUAL)
    mine, mean = results.summary.iloc[1], results.against("base", mean=True).iloc[1]
    expected = pytest.approx([speedup * math.exp(step) for step in (-margin, 0, margin)])
    assert [mine.speedup_low, mine.speedup, mine.speedup_high] == expected
    assert [mean.speedup_low, mean.speedup, mean.speedup_high] == expected


def test_a_time_and_a_gain_from_threads_allow_for_all_of_it(made_up):
    rows = made_up(timings(2), **VIRTUAL).experiments[0].rows
    assert rows.seconds_high[0] == pytest.approx(math.exp(0.12))
    sweep = with_scaling(rows.assign(case=rows["case"].str.replace('"n"', '"threads"')))
    assert list(sweep.scaling_high) == pytest.approx([1, 1, math.exp(0.12), math.exp(0.12)])


@pytest.mark.parametrize(
    "conditions",
    [VIRTUAL | {"threads": 1}, VIRTUAL | {"device": "cuda"}, VIRTUAL | {"virtual_machine": False}, {"threads": 2}],
    ids=["one thread", "a card", "a real machine", "an older run"],
)
def test_other_runs_get_no_allowance_and_no_caution(made_up, conditions):
    results = made_up(timings(1.1), **conditions)
    assert list(results.summary.speedup_high) == pytest.approx([1, 1.1] * 2)
    assert list(results.summary.seconds_high) == pytest.approx([1, 1 / 1.1] * 2)
    assert CAUTION not in results._repr_html_()


@pytest.mark.parametrize(("speedup", "is_cautioned"), [(0.9, True), (1, True), (1.1, True), (2, False)])
def test_only_a_close_call_gets_a_caution(made_up, speedup, is_cautioned):
    results = made_up(timings(speedup), **VIRTUAL)
    assert (CAUTION in " ".join(repr(results).split())) == (CAUTION in results._repr_html_()) == is_cautioned
