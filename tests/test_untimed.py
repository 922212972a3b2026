"""The results of `opstudy.check` have statuses and no times. They are read, stored and compared like any others."""

import json
from pathlib import Path

import pandas as pd
import pytest

from opstudy import Inconclusive, UsageError, cli, load, store
from opstudy.results import Results
from opstudy.system import machine

RIGHT = {"base": "ok", "mine": "ok"}
WRONG = {"base": "ok", "mine": "wrong"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(statuses, *, sizes=(1, 2), study="study", **more_facts):
    """Results in which each variant has the same status in every case, and passes one edge case."""
    cases = [json.dumps({"n": size}) for size in sizes]
    passed = {"status": "ok", "checked_against": "reference"}
    figures = {"worker": 0, "max_error": 0.5, "metrics": '{"cosine": 0.9}'}
    outcomes = [
        passed | figures | {"case": case, "variant": variant, "status": status}
        for case in cases
        for variant, status in statuses.items()
    ]
    checks = [passed | {"edge_case": "empty", "variant": variant} for variant in statuses]
    facts = {
        "variants": [{"name": name} for name in statuses],
        "cases": cases,
        "timed": False,
        "workers": 0,
        "more_workers": 0,
        "machine": machine.identity(),
        "started": "2026-01-01T00:00:00+00:00",
    }
    return Results(
        store.build_tables(study, "experiment", {"outcomes": outcomes, "checks": checks}, facts | more_facts)
    )


def diff(capsys, *arguments):
    return cli.main(["diff", *arguments]), capsys.readouterr().out


def test_the_frames_have_statuses_and_no_times():
    results = checked(WRONG)
    summary = results.summary
    assert list(summary.status) == list(results.readings.status) == ["ok", "wrong"] * 2
    assert (set(summary.max_error), set(summary.metric_cosine), set(summary.workers)) == ({0.5}, {0.9}, {0})
    assert summary[["seconds", "speedup", "verdict"]].isna().all(axis=None)
    assert results.readings.seconds.isna().all()
    assert set(summary.advice) == set(summary.reason_withheld) == {""}
    assert list(results.select(where={"n": 2}, variants=["mine"]).status) == ["wrong"]
    assert list(results.against("mine", mean=True).cases) == [0, 0]
    assert results.samples.empty


def test_correctness_can_be_asserted():
    checked(RIGHT).assert_correct()
    checked(WRONG).assert_correct("base")
    with pytest.raises(AssertionError, match="2 of 3 checks failed"):
        checked(WRONG).assert_correct("mine")


@pytest.mark.parametrize("sizes", [(1, 2), ()], ids=["cases", "only edge cases"])
def test_speed_cannot_be_asserted(sizes):
    with pytest.raises(Inconclusive, match="nothing was timed"):
        checked(RIGHT, sizes=sizes).assert_not_slower("mine")


def test_a_wrong_variant_fails_an_assertion_of_speed():
    with pytest.raises(AssertionError, match="wrong"):
        checked(WRONG).assert_not_slower("mine")


def test_they_are_stored_and_come_back_whole():
    results = checked(WRONG)
    loaded = load(results.save("run"))
    for table in ("summary", "readings", "samples", "checks", "provenance"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(results, table))


def test_a_timed_experiment_beside_them_still_needs_its_samples():
    without_samples = checked(RIGHT, timed=True).tables
    renamed = {name: table.assign(experiment="timed") for name, table in without_samples.items()}
    Results(store.concatenate([checked(RIGHT).tables, renamed])).save("run")
    with pytest.raises(UsageError, match=r"samples\.parquet does not hold the timings"):
        load("run")


def test_a_diff_compares_their_statuses(capsys):
    for name, statuses in {"right": RIGHT, "again": RIGHT, "wrong": WRONG}.items():
        checked(statuses).save(name)

    code, text = diff(capsys, "right", "wrong", "--fail-on=wrong")
    assert (code, "Newly wrong: mine, on 2 inputs." in text) == (cli.DIFF_CODES["regression"], True)

    code, text = diff(capsys, "right", "again")
    assert (code, "Speed: Nothing was timed." in text, "Passed, by the rule wrong." in text) == (0, True, True)
    assert "one worker" not in text + Path(text.splitlines()[-1]).read_text()

    # A gate on speed has checked nothing.
    code, text = diff(capsys, "right", "again", "--fail-on=slower:10%")
    assert (code, "nothing was timed in either run" in text) == (cli.DIFF_CODES["too noisy"], True)


def test_a_diff_with_a_timed_run_compares_no_times(made_up, capsys):
    checks = [{"edge_case": "empty", "variant": name, "status": "ok", "checked_against": "reference"} for name in RIGHT]
    made_up({size: {"base": [1.0] * 4, "mine": [1.0] * 4} for size in (1, 2)}, checks=checks).save("timed")
    checked(RIGHT).save("checked")
    for pair in [("timed", "checked"), ("checked", "timed")]:
        document = json.loads(diff(capsys, *pair, "--json", "--fail-on=wrong,slower:10%")[1])
        assert (document["outcome"], document["ratios"], document["conditions"]) == ("too noisy", [], [])
        assert document["reasons"] == [
            "study: the run checked comes from opstudy.check, which times nothing, so only the statuses were compared."
        ]


def test_a_preset_and_a_cache_are_not_conditions_of_a_check(made_up, capsys):
    made_up({size: {"base": [1.0] * 4, "mine": [1.0] * 4} for size in (1, 2)}).save("timed")
    checked(RIGHT, preset="quick").save("quick")
    checked(RIGHT, preset="full", cache="cold").save("full")
    for pair in [("quick", "full"), ("timed", "full"), ("full", "timed")]:
        assert json.loads(diff(capsys, *pair, "--json")[1])["conditions"] == []


def test_a_checked_study_does_not_keep_a_timed_one_from_passing(made_up, capsys):
    for run in ("before", "after"):
        made_up({1: {"base": [1.0] * 4, "mine": [1.0] * 4}}, study="timed").save(run)
        checked(RIGHT).save(run)
    code, text = diff(capsys, "before", "after", "--fail-on=wrong,slower:10%")
    assert (code, "Note: study: nothing was timed in either run" in text) == (0, True)
