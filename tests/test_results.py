"""What a notebook gets from `Results` and `Study`."""

import time
from functools import partial

import mistune
import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup

import opstudy
from opstudy import Variant, ops
from opstudy.run import rendering
from opstudy.show import findings, snippets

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


def test_each_case_has_the_interval_of_its_own_workers(made_up):
    times = [0.5, 0.6, 0.4, 0.55, 0.9, 0.8, 0.7, 0.85]
    tables = made_up({n: {"base": [1.0] * 8, "mine": times} for n in (1, 2)}, workers=4).tables
    four_workers = {
        name: tables[name].query("""worker < 4 or case != '{"n": 1}'""") for name in ("samples", "outcomes")
    }
    results = opstudy.Results(tables | four_workers)
    rows = results.select(variants=["mine"])
    for row, count in zip(rows.itertuples(), [4, 8], strict=True):
        alone = made_up({1: {"base": [1.0] * count, "mine": times[:count]}}).summary.iloc[1]
        assert [row.workers, row.speedup, row.speedup_low] == pytest.approx([count, alone.speedup, alone.speedup_low])
    assert "in 4 workers, and 4 extra workers for 1 case that needed more evidence" in repr(results)
    mean = results.against("base", variants=["mine"], mean=True).iloc[0]
    assert mean.speedup_low < mean.speedup == pytest.approx(rows.speedup.prod() ** 0.5)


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
    assert "aten._safe_softmax" in rendering.render("copy").read_text()
    assert opstudy.load("copy").summary.equals(original.summary)


def test_the_source_of_anything_callable_can_be_shown():
    callables = [Variant(tripled), torch.softmax, partial(tripled), ops.cummax.variants, opstudy.compiled(tripled)]
    shown = repr(opstudy.Study("mine").source(*callables))
    for text in ["def tripled", "softmax has no Python source", "def mask_as_posted"]:
        assert text in shown


def test_a_snippet_brings_its_imports_and_numbers():
    exec(snippets.paste(Variant(tripled)), pasted := {})
    assert pasted["tripled"]([1, 2]).tolist() == [3, 6]
    data = np.ones(3)
    assert snippets.paste(Variant(lambda: data)) == ""  # no snippet is better than one that raises NameError


def test_a_snippet_imports_the_kernels_by_name():
    imports, _ = snippets.paste(ops.cummax.variants["opstudy"]).split("\n\n")
    assert imports == "import opstudy.kernels"


def test_a_partial_and_a_module_have_code_to_paste():
    exec(snippets.paste(Variant(partial(torch.softmax, dim=0))), pasted := {})
    assert pasted["variant"](torch.zeros(2)).tolist() == [0.5, 0.5]
    layer = torch.nn.Linear(2, 3)
    code = snippets.paste(Variant(layer))
    exec(code, pasted := {"module": layer})
    assert pasted["variant"] is layer and "Linear(in_features=2" in code


def test_a_wrong_or_unchecked_row_keeps_its_time_and_is_never_the_answer(made_up, edited):
    timings = {1: {"base": [1.0] * 3, "off": [0.1] * 3, "blind": [0.2] * 3, "dead": [0.3] * 3}}
    changes = {"off": {"status": "wrong", "metrics": '{"cosine": 0.9}'}, "blind": {"status": "not checked"}}
    results = edited(made_up(timings), **changes, dead={"status": "crashed"})
    rows = results.summary
    assert list(rows.speedup) == pytest.approx([1, 10, 5, np.nan], nan_ok=True)
    assert list(rows.verdict.fillna("")) == ["baseline", "", "faster", ""]
    assert list(rows.metric_cosine.fillna(0)) == [0, 0.9, 0, 0]
    assert results.answer == "Keep base: no other variant could be checked."
    assert "✗ 10.0×" in repr(results)
    assert repr(findings.contrast(results.experiments[0], "blind", "base", {})).endswith("were not checked.")
    for assertion in (results.assert_correct, results.assert_not_slower):
        with pytest.raises(opstudy.Inconclusive, match="not checked"):
            assertion("blind")


def test_a_failure_in_a_later_worker_outranks_not_checked(made_up):
    tables = made_up({1: {"base": [1.0] * 4}}).tables
    outcomes = tables["outcomes"].assign(status=["ok", "not checked", "wrong", "error"])
    assert opstudy.Results(tables | {"outcomes": outcomes}).summary.status.item() == "wrong"


def test_printed_results_start_with_the_answer_and_fit_a_terminal(made_up, edited):
    name = "a variant with a very long name " * 3
    results = made_up({1: {"base": [1.0] * 3, name: [2.0] * 3, "mine": [0.5] * 3}}, modes={"no_grad": True})
    text = repr(edited(results, mine={"advice": "Convert first", "paste": "x = x.copy()"}))
    assert text.startswith("Convert first: 2.00× as fast as base (at n 1; 95% interval 2.00–2.00).\n    x = x.copy()")
    assert max(map(len, text.splitlines())) <= 100
    assert "no_grad" in text
    assert not [heading for heading in ("status", "max error", "note") if heading in text]


def test_printed_results_say_once_that_there_was_no_reference(made_up, edited):
    results = made_up({1: {"base": [1.0] * 3, "mine": [0.5] * 3}}, has_reference=False)
    base = {"checked_against": "base", "message": "not checked: there is no reference"}
    text = repr(edited(results, base=base, mine={"checked_against": "base", "message": "agrees with the baseline"}))
    assert text.startswith("Use mine")
    assert text.count("checked") == 1


def test_markdown_keeps_names_as_text_and_gives_the_machine(made_up):
    names = ["a|b", "*x* <b>_y_</b> `z`", "[link](http://a.b) @ada #1", "1. \\"]
    markdown = made_up({1: {name: [1.0 / number] * 3 for number, name in enumerate(names, 1)}}).to_markdown()
    page = BeautifulSoup(mistune.html(markdown), "html.parser")
    assert [row.select("td")[1].text for row in page.select("tbody tr")] == names
    assert not page.select("a, b, em, ol")
    assert page.p.text.startswith("Use “1. \\”: 4.00× as fast as a|b")
    assert markdown.splitlines()[-1].startswith("Measured with opstudy: ")


@pytest.mark.slow
def test_a_quick_comparison_gives_a_verdict_or_says_what_disturbed_it():
    variants = {"long": lambda: time.sleep(0.02), "short": lambda: time.sleep(0.001)}
    results = opstudy.compare(variants, preset="quick", threads=1)
    short = results.summary.iloc[1]
    assert (short.status, short.workers) == ("not checked", 4)
    assert short.speedup_low < short.speedup < short.speedup_high
    assert short.verdict == ("faster" if results.against("long").is_evidence.all() else "unclear")
