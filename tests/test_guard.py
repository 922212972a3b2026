"""`assert_correct` and `assert_not_slower` pass only on evidence."""

import re

import pytest

from opstudy import Inconclusive, UsageError, store
from opstudy.results import Results

ONE = [1.0] * 4


def around(seconds):
    return [seconds * jitter for jitter in (0.998, 1, 1.002, 1)]


def edge(variant, status):
    return {"variant": variant, "edge_case": "empty", "status": status, "checked_against": "reference"}


def changed(results, table, **columns):
    return Results(results.tables | {table: results.tables[table].assign(**columns)})


def outcome(assertion, *arguments, **options):
    try:
        assertion(*arguments, **options)
    except (AssertionError, Inconclusive) as error:
        return type(error)
    return None


@pytest.mark.parametrize(
    ("timings", "options", "expected"),
    [
        ({"mine": around(0.5)}, {}, None),
        ({"mine": around(1.04)}, {}, None),
        ({"mine": around(1.06)}, {}, AssertionError),
        ({"mine": around(1.06)}, {"tolerance": 0.1}, None),
        ({"mine": around(0.6)}, {"tolerance": -0.5}, AssertionError),
        ({"mine": around(1.05)}, {}, Inconclusive),
        ({"mine": [0.5, 1.5, 0.6, 0.9]}, {}, Inconclusive),
        ({"mine": around(0.9), "other": around(0.5)}, {"over": "other"}, AssertionError),
        ({"mine": around(0.5), "(control)": around(0.8)}, {}, Inconclusive),
        ({"mine": around(1.03), "(control)": around(0.97)}, {}, Inconclusive),
        ({"mine": around(1.07), "(control)": around(0.97)}, {}, Inconclusive),
        ({"mine": around(0.5), "(control)": around(0.97)}, {}, None),
        *(({"mine": status}, {}, AssertionError) for status in ("wrong", "error", "crashed", "timeout")),
        *(({"mine": status}, {}, Inconclusive) for status in ("unsupported", "skipped")),
        ({"base": "error", "mine": ONE}, {}, AssertionError),
        ({"base": "unsupported", "mine": ONE}, {}, Inconclusive),
        ({"base": "unsupported", "mine": "wrong", "other": ONE}, {}, AssertionError),
    ],
)
def test_not_slower(made_up, timings, options, expected):
    results = made_up({1: {"base": ONE} | timings})
    assert outcome(results.assert_not_slower, "mine", **options) is expected


@pytest.mark.parametrize("seconds", [0.5, 2])
def test_a_smoke_run_or_a_busy_machine_shows_correctness_and_not_speed(made_up, seconds):
    smoke = made_up({1: {"base": [1], "mine": [seconds]}})
    busy = made_up({1: {"base": ONE, "mine": around(seconds)}}, busy_workers=[0, 1])
    for results, reason in [(smoke, "one worker"), (busy, "other processes")]:
        results.assert_correct()
        with pytest.raises(Inconclusive, match=reason):
            results.assert_not_slower("mine")


def test_every_case_counts_and_a_failure_comes_first(made_up):
    times = {1: around(0.1), 2: around(1.05), 3: around(1.5)}
    results = made_up({n: {"base": ONE, "mine": mine} for n, mine in times.items()})
    with pytest.raises(AssertionError) as failure:
        results.assert_not_slower("mine")
    headline, _, first, second = str(failure.value).splitlines()
    assert headline == "Expected that mine takes at most 1.05× as long as the baseline, but 1 of 3 checks failed."
    assert re.match(r"n 3 +mine +1.50× \(1.50–1.50\) base’s +failed", first)
    assert "the interval includes the limit" in second
    assert outcome(results.assert_not_slower, "mine", where={"n": [1, 2]}) is Inconclusive
    results.assert_not_slower("mine", where={"n": 1})


def test_every_experiment_counts(made_up):
    good = made_up({1: {"base": ONE, "mine": ONE}}, study="good")
    bad = made_up({1: {"base": ONE, "mine": "wrong"}}, study="bad")
    results = Results(store.concatenate([good.tables, bad.tables]))
    for assertion in (results.assert_correct, results.assert_not_slower):
        assert outcome(assertion, "mine") is outcome(assertion, "mine", experiment="experiment") is AssertionError
        assertion("mine", study="good")


@pytest.mark.parametrize(
    ("status", "correct", "not_slower"),
    [("ok", None, None), ("wrong", AssertionError, AssertionError), ("unsupported", Inconclusive, None)],
)
def test_edge_cases_count_but_not_a_rivals(made_up, status, correct, not_slower):
    results = made_up({1: {"base": ONE, "mine": ONE}}, checks=[edge("base", "wrong"), edge("mine", status)])
    assert outcome(results.assert_correct) is AssertionError
    assert outcome(results.assert_correct, "mine") is correct
    assert outcome(results.assert_not_slower, "mine") is not_slower


def test_without_a_reference_the_baseline_is_the_standard_and_is_itself_unchecked(made_up):
    results = changed(made_up({1: {"base": ONE, "mine": ONE}}), "outcomes", checked_against="base")
    results.assert_correct()
    results.assert_correct("mine")
    results.assert_not_slower("base", over="mine")
    assert outcome(results.assert_correct, "base") is Inconclusive


@pytest.mark.parametrize(
    "timings", [{"mine": ONE}, {"base": "unsupported", "mine": ONE, "other": ONE}, {"base": ONE, "mine": ONE}]
)
def test_a_variant_that_only_agrees_with_itself_or_a_stand_in_is_not_correct(made_up, timings):
    results = changed(made_up({1: timings}), "outcomes", checked_against="mine")
    for names in [[], *([name] for name in timings)]:
        assert outcome(results.assert_correct, *names) is Inconclusive
    if "base" in timings:
        assert outcome(results.assert_not_slower, "mine") is Inconclusive


def test_nothing_checked_or_nothing_timed_is_inconclusive(made_up):
    assert outcome(Results(store.concatenate([])).assert_correct) is Inconclusive
    results = made_up({1: {"base": ONE, "mine": ONE}}, checks=[edge("base", "ok"), edge("mine", "ok")])
    assert outcome(changed(results, "samples", discarded=True).assert_not_slower, "mine") is Inconclusive
    facts = results.tables["provenance"]
    only_edge_cases = changed(results, "provenance", value=facts.value.mask(facts.key == "cases", "[]"))
    only_edge_cases.assert_correct()
    assert outcome(only_edge_cases.assert_not_slower, "mine") is Inconclusive


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("mien", {}, "did you mean mine"),
        ("base", {}, "compared with itself"),
        ("mine", {"over": "bass"}, "unknown variant"),
        ("mine", {"experiment": "other"}, "unknown experiment"),
        *(("mine", {"where": {"n": n}}, "no case") for n in (2, [1, 2], [])),
        *(("mine", {"tolerance": bad}, "is a fraction") for bad in (5, -1, float("nan"), "5%", True)),
    ],
)
def test_a_mistake_in_the_test_is_an_error_and_never_a_skip(made_up, variant, options, message):
    with pytest.raises(UsageError, match=message):
        made_up({1: {"base": ONE, "mine": ONE}}).assert_not_slower(variant, **options)
