"""What a notebook gets from `Results` and `Study`."""

import time
from functools import partial

import numpy as np
import pytest
import torch

import opstudy
from opstudy import Variant, ops
from opstudy.run import runs
from opstudy.show import snippets

SCALE = 3


def tripled(x):
    return SCALE * np.asarray(x)


@pytest.fixture
def results(made_up):
    return made_up(
        {n: {"base": [4.0 * n] * 3, "half": [2.0 * n] * 3, "best": [1.0] * 3, "bad": "wrong"} for n in (1, 4)}
    )


def test_rows_are_selected_by_case_and_variant(results):
    rows = results.select(where={"n": 4}, variants=["half", "bad"])
    assert rows[["case_n", "variant", "status"]].to_numpy().tolist() == [[4, "half", "ok"], [4, "bad", "wrong"]]
    assert results.select(where={"n": 5}).empty
    with pytest.raises(opstudy.UsageError, match="did you mean half"):
        results.select(variants=["halff"])


def test_any_variant_can_be_set_against_any_other(results):
    rows = results.against("half", variants=["best", "bad"])
    assert list(rows.speedup) == pytest.approx([2, np.nan, 8, np.nan], nan_ok=True)
    assert list(rows.over_seconds / rows.seconds) == pytest.approx(list(rows.speedup), nan_ok=True)
    assert list(rows.verdict.dropna()) == ["faster", "faster"]
    assert list(results.against("half", variants=["best"], mean=True).speedup) == pytest.approx([4])


def test_readings_have_each_workers_time(made_up):
    readings = made_up({1: {"base": [1.0, 4.0]}}).readings
    assert list(readings.seconds) == pytest.approx([1, 4])
    assert opstudy.interval(readings.seconds).value == pytest.approx(2)


def test_experiments_of_one_name_in_two_studies_can_both_be_reached(made_up, tmp_path):
    for study, seconds in {"one": 1.0, "two": 2.0}.items():
        made_up({1: {"base": [seconds] * 2}}, study=study).save(tmp_path)
    both = opstudy.load(tmp_path)
    assert [both.select("experiment", study=study).seconds.item() for study in ("one", "two")] == pytest.approx([1, 2])
    with pytest.warns(UserWarning, match="Choose with study="):
        both.select("experiment")


@pytest.mark.slow
def test_a_saved_copy_of_a_run_renders_and_loads_by_name(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = opstudy.load(request.config.rootpath / "tests/formats/1")
    original.save("data/results/copy")
    assert "aten._safe_softmax" in runs.render("copy").read_text()
    assert opstudy.load("copy").summary.equals(original.summary)


def test_the_source_of_anything_callable_can_be_shown():
    given = [Variant(tripled), torch.softmax, partial(tripled), ops.cummax.variants, opstudy.compiled(tripled)]
    shown = repr(opstudy.Study("mine").source(*given))
    for text in ["def tripled", "softmax has no Python source", "def mask_as_posted"]:
        assert text in shown


def test_a_snippet_brings_its_imports_and_numbers():
    exec(snippets.paste(Variant(tripled)), pasted := {})
    assert pasted["tripled"]([1, 2]).tolist() == [3, 6]
    data = np.ones(3)
    assert snippets.paste(Variant(lambda: data)) == ""  # no snippet is better than one that raises NameError


@pytest.mark.slow
def test_a_quick_comparison_gives_a_verdict_or_says_what_disturbed_it():
    variants = {"long": lambda: time.sleep(0.02), "short": lambda: time.sleep(0.001)}
    results = opstudy.compare(variants, preset="quick", threads=1)
    short = results.summary.iloc[1]
    assert (short.status, short.workers) == ("ok", 4)
    assert short.speedup_low < short.speedup < short.speedup_high
    assert short.verdict == ("faster" if results.against("long").is_evidence.all() else "unclear")
