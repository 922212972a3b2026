"""`opstudy diff`: its intervals, its gate and its output."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from opstudy import check, cli, load, store
from opstudy.analysis.experiment import Run
from opstudy.diff.comparing import compare
from opstudy.diff.gate import Gate
from opstudy.diff.rule import STEPS
from opstudy.diff.view import DiffView
from opstudy.results import Results
from opstudy.system import machine

ROOT = Path(__file__).parents[1]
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
    """What `--json` prints."""
    view = DiffView(compare(Run("A", before.studies, {}), Run("B", after.studies, {}), 10), Gate.parse(rule))
    return json.loads(view.as_json(Path()), parse_constant=pytest.fail)


def slower(found):
    return {ratio["variant"] for ratio in found["ratios"] if ratio["verdict"] == "slower"}


def means(found):
    return {ratio["variant"]: ratio for ratio in found["ratios"] if ratio["case"] is None}


def differences(found):
    return [(each["kind"], each["name"], each["before"], each["after"]) for each in found["conditions"]]


def with_facts(results, experiment="experiment", **facts):
    return Results(store.concatenate([results.tables, store.build_tables("study", experiment, {}, facts)]))


def joined(*parts):
    return Results(store.concatenate([part.tables for part in parts]))


def named(results, experiment):
    return Results({name: table.assign(experiment=experiment) for name, table in results.tables.items()})


def edge(variant, status, name="empty"):
    return {"edge_case": name, "variant": variant, "status": status, "message": f"<i>{status}</i>"}


def test_intervals_are_welchs(made_up):
    def seconds(*logs):
        return judged(*(made_up({1: {"base": list(np.exp(each))}}) for each in logs))["ratios"][-1]["seconds"]

    # By hand: the means differ by 0.5, with a standard error of sqrt(0.01 / 3 + 0.08 / 5), and 5.38 degrees of freedom.
    margin = scipy.stats.t.ppf(0.975, 5.3739) * 0.139044
    found = seconds([-0.1, 0, 0.1], [0.1, 0.5, 0.5, 0.5, 0.9])
    assert np.log(list(found.values())) == pytest.approx([0.5, 0.5 - margin, 0.5 + margin], rel=1e-4)
    assert seconds([1, 1], [1, 1]) == {"value": 1, "low": 1, "high": 1}
    assert seconds([1], [1, 2])["low"] is None


def test_cases_of_one_worker_are_not_independent_evidence(made_up):
    before, after = [1.0, 1.2, 0.9, 1.1], [1.3, 1.0, 1.4, 1.2]
    runs = (made_up({case: {"base": times} for case in range(6)}) for times in (before, after))
    mean, first, *_ = judged(*runs)["ratios"]
    assert mean["case"] is None
    assert mean["seconds"] == pytest.approx(first["seconds"])


def test_drift_shows_in_seconds_and_not_relative_to_the_baseline(run):
    _, a, b, _ = means(judged(run(FOUR), run(FOUR | {"a": 2}, drift=1.3))).values()
    assert (a["seconds"]["value"], a["relative"]["value"]) == pytest.approx((2.6, 2), rel=0.02)
    assert (b["seconds"]["value"], b["relative"]["value"]) == pytest.approx((1.3, 1), rel=0.02)
    assert (a["before"], a["after"]) == pytest.approx((1, 2.6), rel=0.02)


@pytest.mark.slow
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
        (FOUR | {"a": 1.3, "b": 1.3, "c": 1.3}, {}, "too noisy", set()),
        (FOUR | {"base": 1.3, "a": 1.3, "b": 1.3}, {"torch": "2.14"}, "too noisy", set()),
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
    assert (found["outcome"], slower(found)) == (outcome, culprits)
    assert bool(found["reasons"]) == (outcome != "passed")


def documented(heading):
    """The rows of the first table under a heading of docs/diff.md."""
    section = (ROOT / "docs/diff.md").read_text().partition(f"# {heading}\n")[2]
    _, _, *rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip(" `") for cell in row.strip("|").split("|")] for row in rows]


def test_the_docs_have_an_example_of_each_step():
    assert {row[-2] for row in documented("Worked examples")} == {"none", *STEPS}


@pytest.mark.parametrize(("mine", "rivals", "platform", "noise", "step", "outcome"), documented("Worked examples"))
def test_a_worked_example_comes_out_as_the_docs_say(made_up, mine, rivals, platform, noise, step, outcome):
    factors = dict(zip(["base", "b", "c"], map(float, rivals.split(",")), strict=False))
    factors["mine"] = float(mine)
    spread = {name: 1.2 if noise in (name, "all") else 1 for name in factors}
    before = made_up({1: dict.fromkeys(factors, [1.0] * 4)})
    after = made_up({1: {name: [factors[name] * spread[name] ** sign for sign in (1, 1, -1, -1)] for name in factors}})
    if platform == "changed":
        after = with_facts(after, machine=machine.identity() | {"versions": {"torch": "new"}})
    found = judged(before, after)
    assert (means(found)["mine"]["step"] or "none", found["outcome"]) == (step, outcome)


@pytest.mark.slow
def test_drifting_repeats_pass_and_a_planted_slowdown_is_named(run):
    noise = {"cases": 3, "wobble": 0.08, "noise": 0.04}
    repeats = [run(FOUR, drift=drift, **noise) for drift in (1, 1.25, 0.9, 1.2)]
    assert {judged(a, b)["outcome"] for a, b in itertools.combinations(repeats, 2)} == {"passed"}
    # Drift and noise can hide some of a 25% slowdown. No other variant is blamed, and this one is always reported.
    planted = run(FOUR | {"b": 1.25}, drift=1.1, **noise)
    found = [judged(before, planted) for before in repeats]
    assert sum(slower(each) == {"b"} for each in found) >= 3
    assert all(slower(each) <= {"b"} and means(each)["b"]["rival"] for each in found)
    planted = run(FOUR | {"b": 1.4}, drift=1.1, **noise)
    assert [slower(judged(before, planted)) for before in repeats] == [{"b"}] * 4


@pytest.mark.parametrize(("drift", "outcome"), [(1, "regression"), (1.2, "too noisy")])
def test_one_case_is_blamed_only_beyond_what_its_rivals_moved(run, drift, outcome):
    after = run(FOUR | {"a": [1.22, 1, 1, 1]}, cases=4, drift=drift, noise=0.001)
    assert judged(run(FOUR, cases=4, noise=0.001), after)["outcome"] == outcome


def test_more_comparisons_need_more_evidence(made_up):
    flat = [1.0] * 4
    runs = [made_up({1: {"base": flat, "a": times}}) for times in (flat, [1.1, 1.15, 1.2, 1.25])]
    others = named(made_up({1: {f"other {number}": flat for number in range(12)}}), "others")
    assert means(judged(*runs))["a"]["verdict"] == "slower"
    assert means(judged(*(joined(each, others) for each in runs)))["a"]["verdict"] == "unclear"


@pytest.mark.slow
def test_a_reused_measurement_is_no_evidence_of_speed(run, capsys):
    def diff(*arguments):
        return cli.main(["diff", *arguments]), capsys.readouterr().out

    kept, edited = named(run(FOUR), "kept"), named(run(FOUR), "edited")
    copy = with_facts(kept, "kept", reused_from="first")
    joined(kept, edited).save("first")
    joined(copy, with_facts(edited, "edited", reused_from="first")).save("unchanged")
    joined(copy, named(run(FOUR), "edited")).save("second")
    joined(named(run(FOUR | {"a": 2}), "kept"), named(run(FOUR), "edited")).save("fresh")

    for pair in [("first", "second"), ("second", "first"), ("unchanged", "second")]:
        code, text = diff(*pair, GATE)
        assert code == PASSED
        assert "the same measurement of kept, so that speed was not compared" in text
        assert "both runs hold the same measurement of kept, so" in Path(text.splitlines()[-1]).read_text()
        assert {ratio["experiment"] for ratio in json.loads(diff(*pair, "--json")[1])["ratios"]} == {"edited"}
    # With nothing else to compare, a gate on speed has checked nothing.
    assert diff("first", "unchanged", GATE)[0] == NOISY
    code, text = diff("first", "unchanged", "--fail-on=wrong")
    assert (code, "the same measurement of kept and edited" in text) == (PASSED, True)
    # Against a run that measured it again, a reused experiment is as good as any.
    code, text = diff("second", "fresh", GATE)
    assert (code, "same measurement" in text) == (REGRESSION, False)

    assert cli.main(["render", "first", "second", "fresh"]) == 0
    page = Path(capsys.readouterr().out.strip()).read_text()
    assert "first and second.</b> They hold the same measurement of study, kept, so" in page


def test_cold_times_are_never_compared_with_warm_ones(run):
    warm, cold = run(FOUR), with_facts(run(FOUR | {"a": 3}), cache="cold")
    found = judged(warm, cold)
    assert (found["outcome"], found["ratios"]) == ("too noisy", [])
    assert differences(found) == [("parameter", "cache", "warm", "cold")]
    assert "the cache was warm in the first run and cold in the second" in found["reasons"][0]
    assert slower(judged(with_facts(warm, cache="cold"), cold)) == {"a"}


def test_a_changed_module_is_listed_and_is_not_a_change_of_platform(run):
    old = run(FOUR)
    before = with_facts(old, modules={"mine": "aa", "same": "cc"}, digest="1")
    after = with_facts(run(FOUR, drift=1.3), modules={"mine": "bb", "same": "cc", "new": "dd"}, digest="2")
    found = judged(before, after)
    assert differences(found) == [("source", "module mine", "aa", "bb")]  # "new" may be a compiler's own
    assert found["outcome"] == "passed"  # on a changed platform, this drift is too noisy
    assert differences(judged(old, after)) == []  # it recorded no modules


@pytest.mark.slow
def test_a_released_run_is_compared_with_one_that_records_more(capsys):
    released = ROOT / "tests/released/a554f1f/layout"
    tables = load(released).tables
    added = [
        store.build_tables("layout", name, {}, {"modules": {"mine": "aa"}, "digest": "1"})
        for name in tables["samples"].experiment.unique()
    ]
    is_slowed = tables["samples"].variant == (name := "table[rows], C")
    samples = tables["samples"].assign(seconds=tables["samples"].seconds * np.where(is_slowed, 3, 1))
    Results(store.concatenate([tables | {"samples": samples}, *added])).save("new")
    assert cli.main(["diff", str(released), "new", "--json", GATE]) == REGRESSION
    found = json.loads(capsys.readouterr().out)
    assert (slower(found), found["conditions"], found["statuses"]) == ({name}, [], [])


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
        (1, "unsupported", "wrong", "broken"),
        (1, "skipped", "wrong", "broken"),
        (1, "not checked", "wrong", "broken"),
        (1, None, "wrong", "broken"),
        ("unsupported", None, "wrong", "passed"),
        (1, 5, "wrong", "passed"),
        (1, "timeout", "slower:10%", "broken"),
    ],
)
def test_wrong_means_newly_wrong(run, before, after, rule, outcome):
    runs = (run({"base": 1} | ({"a": given} if given else {}), cases=1) for given in (before, after))
    assert judged(*runs, rule)["outcome"] == outcome


def test_edge_cases_count_even_in_a_smoke_run(run):
    def with_checks(*checks):
        return run({"base": 1, "a": 1}, cases=1, workers=1, checks=checks)

    before = with_checks(edge("base", "wrong"), edge("a", "ok"))
    known = judged(before, with_checks(edge("base", "wrong"), edge("a", "ok"), edge("base", "wrong", "huge")), "wrong")
    assert known["outcome"] == "passed"
    assert [(row["edge_case"], row["before"], row["after"]) for row in known["statuses"]] == [("huge", None, "wrong")]
    assert judged(before, with_checks(edge("base", "wrong")), "wrong")["outcome"] == "broken"
    assert judged(before, with_checks(edge("base", "wrong"), edge("a", "wrong")), "wrong")["outcome"] == "regression"


def test_runs_with_different_baselines_are_compared_through_one(run):
    found = judged(run({"base": 1, "a": 2, "b": 4}), run({"a": 2, "base": 1, "b": 4}))
    assert means(found)["b"]["relative"]["value"] == pytest.approx(1, rel=0.02)
    assert found["outcome"] == "passed"
    assert "“a” is used as the baseline" in found["notes"][0]


def test_what_differs_is_listed(run):
    before = with_facts(run({"base": 1}), "", parameters={"cols": 8, "rows": 1}, notebook_digest="aa")
    after = with_facts(run({"base": 1}, torch="2.14"), "", parameters={"cols": 9, "rows": 1}, notebook_digest="bb")
    assert differences(judged(before, after)) == [
        ("software", "torch", "2.13", "2.14"),
        ("parameter", "cols", "8", "9"),
        ("source", "notebook", "aa", "bb"),
    ]


def with_digests(results, digest, **facts):
    results = with_facts(results, modules={"mine": digest}, **facts)
    return with_facts(results, "", notebook_digest=digest, private_digest=digest, library_digest=digest, **facts)


def test_a_key_that_one_run_lacks_is_no_difference(run):
    plain, with_all = run({"base": 1}), with_digests(run({"base": 1}), "aa")
    assert differences(judged(plain, with_all)) == differences(judged(with_all, plain)) == []


@pytest.mark.parametrize(
    ("before", "after", "are_comparable"),
    [
        ({}, {}, True),
        ({"digest_key": "one"}, {"digest_key": "one"}, True),
        ({"digest_key": "one"}, {"digest_key": "two"}, False),
        ({}, {"digest_key": "one"}, False),
    ],
)
def test_keyed_digests_are_compared_only_under_one_key(run, before, after, are_comparable):
    found = judged(with_digests(run({"base": 1}), "aa", **before), with_digests(run({"base": 1}), "bb", **after))
    keyed = {"notebook", "private inputs", "module mine"} if are_comparable else set()
    assert {name for _, name, *_ in differences(found)} == {"opstudy’s source", *keyed}
    assert any("could not be compared" in note for note in found["notes"]) == (not are_comparable)


@pytest.mark.parametrize("experiment", ["", "experiment"])  # the key of the study, or of one experiment
@pytest.mark.parametrize("earlier_facts", [{"digest_key": "one"}, {}])  # a release stored no key
@pytest.mark.parametrize("gate", [Gate(), None])
def test_digests_that_cannot_be_compared_are_reported_and_pass_the_gate(run, experiment, earlier_facts, gate):
    before = with_facts(run(FOUR), experiment, modules={"mine": "aa"}, **earlier_facts)
    after = with_facts(run(FOUR), experiment, modules={"mine": "bb"}, digest_key="two")
    view = DiffView(compare(Run("A", before.studies, {}), Run("B", after.studies, {}), 10), gate)
    document = json.loads(view.as_json(Path()))
    (note,) = document["notes"]
    assert note.startswith("A notebook, a module or a private input may differ.")
    assert (document["outcome"], document["reasons"]) == ("passed", [])
    for text in (view.as_text(), view.as_page()):
        assert note in text
        assert "Notebooks, modules and private inputs could not be compared." in text
        assert "Nothing that the runs record" not in text


def test_two_cpus_are_compared_and_neither_is_a_regression(run):
    before, after = run(FOUR), run(FOUR | {"a": 2, "b": 0.5})
    after = with_facts(after, machine=machine.identity() | {"cpu": "Another"})
    for found in (judged(before, after), judged(after, before)):
        assert (found["outcome"], slower(found)) == ("too noisy", set())
        assert "differ in their CPU" in found["reasons"][0]
    view = DiffView(compare(Run("A", before.studies, {}), Run("B", after.studies, {}), 10), None)
    assert [(bar.name, bar.kind) for bar in view.bars if bar.kind != "same"] == [("b", "faster"), ("a", "slower")]
    page = view.as_page()
    assert page.index("→ Another") < page.index("Nothing became wrong") < page.index('class="chart')
    assert "by the rule" not in page
    assert "n 0" not in view.as_text()  # a case that adds nothing to its mean


def test_a_failure_that_only_the_later_run_could_meet_did_not_become_wrong(run):
    before, after = run({"base": 1}), run({"base": 1, "new": "wrong"})
    view = DiffView(compare(Run("A", before.studies, {}), Run("B", after.studies, {}), 10), None)
    assert view.summary["Correctness"] == "Nothing became wrong. Wrong, and not in A: new, on 2 inputs."


@pytest.mark.slow
def test_the_gate_passes_only_on_evidence(capsys):
    def checked(helper, **options):
        variants = {"one": lambda x: helper(x), "two": lambda x: helper(x) * 1}
        return check(variants, setup=lambda: np.random.rand(4), vary=False, threads=1, **options)

    checked(np.sqrt, reference=np.sqrt).save("with reference")
    checked(np.sqrt).save("right")
    checked(lambda x: x * np.nan).save("nan")
    for before, after, reason in [
        ("right", "nan", "two was ok, and is now not checked"),
        ("nan", "nan", "nothing was shown to be right"),
        ("with reference", "right", "one matched the reference, and now has none"),
    ]:
        assert cli.main(["diff", f"./{before}", f"./{after}", "--fail-on", "wrong"]) == BROKEN
        printed = capsys.readouterr().out
        assert reason in printed and "Nothing became wrong" not in printed


@pytest.mark.parametrize(("crashed", "expected"), [(True, "The other study failed in b: Boom."), (False, "b lacks")])
def test_a_missing_study_is_the_first_thing_said(run, capsys, crashed, expected):
    for folder, study in [("a", "study"), ("a", "other"), ("b", "study")]:
        run({"base": 1, "a": 1}, cases=1, study=study).save(folder)
    if crashed:
        store.mark_failed(Path("b"), "other", "Boom")
    cli.main(["diff", "./a", "./b"])
    first, *others, page = capsys.readouterr().out.splitlines()
    assert first.startswith(f"Incomplete: {expected}")
    assert "Correctness: Nothing that both runs checked became wrong." in others
    page = Path(page).read_text()
    assert page.count(expected) == 1 and page.index(expected) < page.index("What differs")


def test_the_command_prints_and_writes_a_page(run, capsys, tmp_path):
    name = "<b>mine</b>"
    run({"base": 1, name: 1}, checks=[edge("base", "ok")]).save("data/results/old")
    run({"base": 1, name: 2}, checks=[edge("base", "wrong")], torch="2.14").save("elsewhere/old")
    arguments = ["diff", "old", str(tmp_path / "elsewhere/old")]
    assert cli.main(arguments) == PASSED
    text = capsys.readouterr().out
    places = [
        text.index(part) for part in ("torch: 2.13 → 2.14", "Newly wrong: base", "1 slower", "in seconds", "Regr")
    ]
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
        | {"newly_unchecked": False}
    ]
    last = document["ratios"][-1]
    assert (last["variant"], last["case"], last["verdict"]) == (name, {"n": 1}, "slower")
    assert last["relative"]["low"] < 2 < last["relative"]["high"] < 2.1


@pytest.mark.slow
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
