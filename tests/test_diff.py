"""`opstudy diff`: its intervals, its gate and its output."""

import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from opstudy import cli, store
from opstudy.analysis import changes
from opstudy.results import Results
from opstudy.run import diff
from opstudy.system import machine

PASSED, REFUSED, REGRESSION, NOISY, BROKEN = 0, 2, 3, 4, 5
GATE = "--fail-on=wrong,slower:10%"
FOUR = {"base": 1, "a": 1, "b": 1, "c": 1}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(made_up, monkeypatch):
    """Results with seeded noise. A variant is a factor on its time or a status, or a list with one for each case."""
    random, identity = np.random.default_rng(0), machine.identity()

    def build(variants, *, cases=2, workers=4, drift=1.0, wobble=0.005, noise=0.005, torch="2.13", **options):
        monkeypatch.setattr(machine, "identity", lambda: identity | {"versions": {"torch": torch}})
        speeds = drift * np.exp(random.normal(0, wobble, workers))  # all of a worker's variants share its speed

        def times(given):
            return given if isinstance(given, str) else list(given * speeds * np.exp(random.normal(0, noise, workers)))

        timings = {
            case: {name: times(given[case] if isinstance(given, list) else given) for name, given in variants.items()}
            for case in range(cases)
        }
        return made_up(timings, **options)

    return build


def judged(before, after, rule="wrong,slower:10%"):
    found = diff.Diff(["A", "B"], diff.Gate.parse(rule))
    diff.fill(found, before, after)
    return found


def slower(found):
    return {ratio.variant for ratio in found.ratios if ratio.verdict == "slower"}


def edge(variant, status, name="empty"):
    return {"edge_case": name, "variant": variant, "status": status, "message": f"<i>{status}</i>"}


def test_intervals_are_welchs():
    before, after = [0.1, 0.0, -0.2, 0.05], [0.5, 0.3, 0.9, 0.2, 0.6, 0.55]
    expected = scipy.stats.ttest_ind(after, before, equal_var=False).confidence_interval()
    estimate = changes.Change.between(before, after).estimate
    assert (estimate.low, estimate.high) == pytest.approx(np.exp(expected))
    assert changes.Change.between([1, 1], [1, 1]).estimate.low == 1
    assert math.isnan(changes.Change.between([1], [1, 2]).estimate.low)


def test_cases_of_one_worker_are_not_independent_evidence(made_up):
    before, after = [1.0, 1.2, 0.9, 1.1], [1.3, 1.0, 1.4, 1.2]
    runs = (made_up({case: {"base": times} for case in range(6)}) for times in (before, after))
    mean, first, *_ = judged(*runs).ratios
    assert mean.case is None
    assert (mean.seconds.low, mean.seconds.high) == pytest.approx((first.seconds.low, first.seconds.high))


def test_drift_shows_in_seconds_and_not_relative_to_the_baseline(run):
    found = judged(run(FOUR), run(FOUR | {"a": 2}, drift=1.3))
    means = {ratio.variant: ratio for ratio in found.ratios if ratio.case is None}
    assert (means["a"].seconds.value, means["a"].relative.value) == pytest.approx((2.6, 2), rel=0.02)
    assert (means["b"].seconds.value, means["b"].relative.value) == pytest.approx((1.3, 1), rel=0.02)
    assert (means["a"].before, means["a"].after) == pytest.approx((1, 2.6), rel=0.02)


@pytest.mark.parametrize(
    ("after", "options", "outcome", "culprits"),
    [
        (FOUR | {"a": 1.25}, {}, "regression", {"a"}),
        (FOUR | {"a": 1.25}, {"drift": 1.3}, "regression", {"a"}),
        (FOUR | {"a": 1.25}, {"drift": 0.8}, "regression", {"a"}),
        (FOUR | {"a": 1.06}, {}, "passed", set()),
        (FOUR | {"a": [0.5, 2]}, {}, "regression", {"a"}),  # its mean is unchanged
        (FOUR | {"base": 1.25}, {}, "regression", {"base"}),
        (FOUR | {"base": 0.5}, {}, "passed", set()),
        (FOUR | {"a": 0.5}, {"drift": 1.2}, "passed", set()),
        (FOUR | {"a": 1.3, "b": 1.3, "c": 1.3}, {}, "regression", {"a", "b", "c"}),
        (FOUR | {"base": 1.3, "a": 1.3, "b": 1.3}, {"torch": "2.14"}, "regression", {"base", "a", "b"}),
        (FOUR | {"base": 1.3, "a": 1.3, "b": 1.3}, {}, "too noisy", set()),
        (FOUR | {"base": 0.8, "a": 0.8, "b": 0.8}, {"torch": "2.14"}, "passed", set()),
        (FOUR, {"drift": 1.3}, "passed", set()),
        (FOUR, {"drift": 1.3, "torch": "2.14"}, "too noisy", set()),
        (FOUR, {"drift": 2}, "too noisy", set()),
        (FOUR, {"drift": 0.3, "torch": "2.14"}, "passed", set()),
        ({"base": 1, "a": 1.25}, {}, "regression", {"a"}),
        ({"base": 1.25, "a": 1}, {}, "regression", {"base"}),
        ({"base": 0.7, "a": 1}, {}, "passed", set()),
        ({"base": 0.7, "a": 1}, {"wobble": 0.2}, "too noisy", set()),
        ({"base": 3}, {}, "too noisy", set()),
        (FOUR | {"a": 3}, {"workers": 1}, "too noisy", set()),
        (FOUR | {"a": 3}, {"busy_workers": (0, 1)}, "too noisy", set()),
        (FOUR, {"noise": 0.5}, "too noisy", set()),
    ],
)
def test_the_gate_blames_what_changed(run, after, options, outcome, culprits):
    found = judged(run(dict.fromkeys(after, 1)), run(after, **options))
    assert (found.outcome, slower(found)) == (outcome, culprits)
    assert bool(found.reasons) == (outcome != "passed")


def test_drifting_repeats_pass_and_a_planted_slowdown_is_named(run):
    noise = {"cases": 3, "wobble": 0.08, "noise": 0.04}
    repeats = [run(FOUR, drift=drift, **noise) for drift in (1, 1.25, 0.9, 1.2)]
    planted = run(FOUR | {"b": 1.25}, drift=1.1, **noise)
    assert {judged(a, b).outcome for a, b in itertools.combinations(repeats, 2)} == {"passed"}
    found = [judged(before, planted) for before in repeats]
    # In the third pair, noise hides some of the plant, and the machine slowed by enough to explain the rest.
    assert [slower(each) for each in found] == [{"b"}, {"b"}, set(), {"b"}]
    assert "b takes 1.18×" in found[2].notes[0]


def test_more_comparisons_need_more_evidence(made_up):
    flat = [1.0] * 4
    runs = (made_up({1: {"base": flat, "a": times}}) for times in (flat, [1.1, 1.15, 1.2, 1.25]))
    _, evidence = changes.gather(changes.Pair(*(each.experiments[0] for each in runs)))
    verdicts = [changes.judge(evidence, math.log(1.1), comparisons, True)[0] for comparisons in (2, 100)]
    assert verdicts == ["slower", "drift"]


@pytest.mark.parametrize(
    ("before", "after", "rule", "outcome"),
    [
        (1, "wrong", "wrong", "regression"),
        (1, "crashed", "wrong", "regression"),
        ("unsupported", "wrong", "wrong", "regression"),
        ("error", "wrong", "wrong", "regression"),
        (None, "wrong", "wrong", "regression"),
        ("wrong", "wrong", "wrong", "passed"),
        ("timeout", "crashed", "wrong", "passed"),
        ("wrong", 1, "wrong", "passed"),
        (1, "unsupported", "wrong", "passed"),
        (1, None, "wrong", "passed"),
        (1, 5, "wrong", "passed"),
        (1, "timeout", "slower:10%", "broken"),
    ],
)
def test_wrong_means_newly_wrong(run, before, after, rule, outcome):
    runs = (run({"base": 1} | ({"a": given} if given else {}), cases=1) for given in (before, after))
    assert judged(*runs, rule).outcome == outcome


def test_edge_cases_count_even_in_a_smoke_run(run):
    def with_checks(*checks):
        return run({"base": 1, "a": 1}, cases=1, workers=1, checks=checks)

    before = with_checks(edge("base", "wrong"), edge("a", "ok"))
    known = judged(before, with_checks(edge("base", "wrong"), edge("base", "wrong", "huge")), "wrong")
    assert known.outcome == "passed"
    assert [(row.edge_case, row.before, row.after) for row in known.statuses] == [
        ("huge", None, "wrong"),
        ("empty", "ok", None),
    ]
    assert judged(before, with_checks(edge("base", "wrong"), edge("a", "wrong")), "wrong").outcome == "regression"


def test_runs_with_different_baselines_are_compared_through_one(run):
    found = judged(run({"base": 1, "a": 2, "b": 4}), run({"a": 2, "base": 1, "b": 4}))
    assert [r.relative.value for r in found.ratios if r.variant == "b"] == pytest.approx([1] * 3, rel=0.02)
    assert found.outcome == "passed"
    assert "a stands in" in found.notes[0]


def test_what_differs_is_listed(run):
    def with_facts(results, **facts):
        return Results(store.concatenate([results.tables, store.build_tables("study", "", {}, facts)]))

    before = with_facts(run({"base": 1}), parameters={"cols": 8, "rows": 1}, notebook_digest="aa")
    after = with_facts(run({"base": 1}, torch="2.14"), parameters={"cols": 9, "rows": 1}, notebook_digest="bb")
    assert [(each.kind, each.name, *each.values) for each in judged(before, after).differences] == [
        ("software", "torch", "2.13", "2.14"),
        ("parameter", "cols", "8", "9"),
        ("source", "notebook", "aa", "bb"),
    ]


def test_the_command_prints_and_writes_a_page(run, capsys, tmp_path):
    name = "<b>mine</b>"
    run({"base": 1, name: 1}, checks=[edge("base", "ok")]).save("data/results/old")
    run({"base": 1, name: 2}, checks=[edge("base", "wrong")], torch="2.14").save("elsewhere/old")
    arguments = ["diff", "old", str(tmp_path / "elsewhere/old")]
    assert cli.main(arguments) == PASSED
    text = capsys.readouterr().out
    places = [text.index(part) for part in ("torch: 2.13 → 2.14", "ok → wrong", "in seconds", "Regression")]
    assert places == sorted(places)
    page = Path(text.splitlines()[-1]).read_text()
    assert "&lt;b&gt;mine" in page
    assert "from old (1) to old (2)" in page
    assert not [part for part in (name, "<i>", str(tmp_path), "<script") if part in page]

    assert cli.main([*arguments, "--json", GATE]) == REGRESSION
    document = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert list(document) == ["runs", "outcome", "reasons", "notes", "conditions", "statuses", "ratios", "page"]
    assert document["statuses"] == [
        {"study": "study", "experiment": "experiment", "variant": "base", "case": None, "edge_case": "empty"}
        | {"before": "ok", "after": "wrong", "message": "<i>wrong</i>", "newly_wrong": True}
    ]
    last = document["ratios"][-1]
    assert (last["variant"], last["case"], last["verdict"]) == (name, {"n": 1}, "slower")
    assert last["relative"]["low"] < 2 < last["relative"]["high"] < 2.1


def test_exit_codes_tell_the_outcomes_apart(run, capsys):
    def code(before, after, *options):
        capsys.readouterr()
        return cli.main(["diff", f"./{before}", f"./{after}", *options])

    small = {"variants": {"base": 1, "a": 1}, "cases": 1}
    run(**small).save("good")
    run(**small, workers=1).save("smoke")
    run(**small, study="other").save("other")
    for name in ("damaged", "failed", "more"):
        shutil.copytree("good", name)
    shutil.copytree("other/other", "more/other")
    Path("damaged/study/samples.parquet").write_bytes(b"PAR1")
    store.mark_failed(Path("failed"), "other", "no memory")
    store.mark_failed(Path("empty"), "study", "no memory")

    assert code("good", "more", GATE) == PASSED
    assert code("good", "smoke", GATE) == NOISY
    assert code("good", "smoke", "--fail-on=wrong") == PASSED
    for pair in [("more", "good"), ("good", "other"), ("good", "failed"), ("empty", "good"), ("good", "damaged")]:
        assert code(*pair, GATE, "--json") == BROKEN
        assert json.loads(capsys.readouterr().out)["outcome"] == "broken"
    assert code("good", "failed") == PASSED
    assert "The other study failed in failed: no memory" in capsys.readouterr().out
    assert code("good", "damaged") == code("good", "absent", GATE) == REFUSED


@pytest.mark.parametrize("rule", ["", "slow:10%", "slower", "slower:10", "slower:0%", "wrong,", "slower:1%,slower:2%"])
def test_a_bad_rule_is_refused(rule, capsys):
    assert cli.main(["diff", "a", "b", f"--fail-on={rule}"]) == REFUSED
    assert "--fail-on takes" in capsys.readouterr().err
