"""How the search's findings are told, stored and turned off."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import opstudy
from opstudy import UsageError, grid
from opstudy.spec import VARIATIONS


def vector():
    return (torch.randn(1000),)


def by_exp(x):
    return torch.log1p(x.exp())


def softplus(x):
    return F.softplus(x)


SOFTPLUS = {"stock": softplus, "B": by_exp}
FINDING = "wrong for large values: for x = [89.], it gives inf, and 89 is due"


def test_the_input_is_shrunk_until_it_is_small_and_round(search):
    results = search(SOFTPLUS, vector)
    (row,) = results.checks.itertuples()
    assert (row.edge_case, row.input, row.actual, row.expected) == ("large values", "x = [89.]", "inf", "89")
    assert FINDING in results.answer
    assert 'pass vary="not large"' in results.answer


def test_a_square_input_shrinks_along_each_axis_alone(search):
    variants = {"stock": lambda x: x.softmax(-1), "naive": lambda x: x.exp() / x.exp().sum(-1, keepdim=True)}
    assert search(variants, lambda: torch.randn(64, 64)).checks.input.tolist() == ["x = [89.]"]


def test_the_answer_gives_the_gain_and_the_fault_together(made_up):
    failure = {"edge_case": "large values", "variant": "B", "status": "wrong", "variation": "large"}
    failure["message"] = "for x = [89.], it gives inf, and 89 is due"
    results = made_up({1: {"A": [1.4] * 4, "B": [1.0] * 4}}, checks=[failure])
    assert results.answer.startswith("Keep A")
    assert f"B is 1.40× as fast as A on your input, but {FINDING}." in results.answer


def test_a_variant_that_fails_a_variation_is_still_timed(run):
    summary = run(SOFTPLUS, vector)
    assert summary.status["B"] == "ok"
    assert summary.seconds["B"] > 0
    assert run.results.checks.variant.tolist() == ["B"]


def test_a_pass_says_what_was_tried(search):
    results = search({"stock": softplus, "twin": softplus}, vector, vary=["large", "ties"])
    results.assert_correct()
    tried = results.variations.query("variant == 'twin'")["count"].sum()
    assert f"varied, in up to {tried} ways for each variant: large values and ties." in " ".join(str(results).split())


@pytest.mark.parametrize(
    ("vary", "kinds"),
    [(False, set()), ("tiny", {"tiny"}), (["tiny", "ties"], {"tiny", "ties"}), (["tiny", "not tiny"], set())],
)
def test_vary_chooses_the_kinds(vary, kinds, search):
    results = search(SOFTPLUS, vector, vary=vary)
    results.assert_correct()
    assert set(results.variations.kind) == kinds


def test_the_message_names_an_option_that_keeps_what_is_already_left_out(search):
    results = search(SOFTPLUS, vector, vary="not large")
    assert results.checks.variation.tolist() == ["shifted"]
    assert 'pass vary=["not large", "not shifted"]' in results.answer
    search(SOFTPLUS, vector, vary=["not large", "not shifted"]).assert_correct()


@pytest.mark.parametrize("vary", ["huge", "not huge", 1, None, [3]])
def test_an_unknown_kind_is_refused(vary):
    with pytest.raises(UsageError, match=r"vary must be|kind of variation"):
        opstudy.check(SOFTPLUS, setup=vector, vary=vary)


def test_the_manual_lists_every_kind():
    text = (Path(__file__).parents[2] / "docs/variations.md").read_text()
    assert [kind for kind in VARIATIONS if f"| `{kind}` |" not in text] == []


def test_private_withholds_the_values_and_keeps_the_remedy(search, tmp_path):
    results = search(SOFTPLUS, vector, private=True)
    results.to_html(tmp_path / "page.html")
    (row,) = results.checks.itertuples()
    assert (row.status, row.script) == ("wrong", "")
    assert 'vary="not large"' in row.message
    assert "89" not in results.checks.to_csv() + results.variations.message.to_csv(index=False)
    assert "[89.]" not in (tmp_path / "page.html").read_text()


def test_findings_are_stored_and_shown_on_the_page(search, tmp_path):
    results = search(SOFTPLUS, vector)
    results.save(tmp_path)
    loaded = opstudy.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.variations, results.variations)
    assert loaded.answer == results.answer
    loaded.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "x = [89.]" in page
    assert "Code that repeats it" in page


def flat_by_memory(x):
    return x.as_strided([x.numel()], [1]) + 0


def flat(x):
    return x.reshape(-1) + 0


def largest(table):
    return table.value.max()


def largest_from_zero(table):
    return np.maximum(table.value.max(), 0)


def long_sum(x):
    return x[:300].sum()


def total(x):
    return x.sum()


def zeros_between(x):
    return x / np.abs(x)


def make_vector(n):
    return (torch.randn(n),)


SCRIPTED = {
    "values": (SOFTPLUS, {"setup": vector}),
    "strides": ({"stock": flat, "B": flat_by_memory}, {"setup": lambda: (torch.randn(8, 16),)}),
    "NumPy": ({"stock": np.sign, "B": zeros_between}, {"setup": lambda: (np.random.randn(100),)}),
    "pandas": (
        {"stock": largest, "B": largest_from_zero},
        {"setup": lambda: (pd.DataFrame({"value": np.random.randn(100)}),)},
    ),
    "too many values to write": ({"stock": total, "B": long_sum}, {"setup": make_vector, "cases": grid(n=256)}),
}


@pytest.mark.parametrize("name", SCRIPTED)
def test_the_script_repeats_the_failure(name, search):
    variants, options = SCRIPTED[name]
    (script,) = search(variants, **options).checks.script
    with pytest.raises(AssertionError, match="B"):
        exec(script, {})


@pytest.mark.slow
@pytest.mark.extras
def test_a_script_runs_by_itself_and_passes_once_the_fault_is_gone(tmp_path):
    (script,) = opstudy.check(SOFTPLUS, setup=vector).checks.script
    mended = script.replace("torch.log1p(x.exp())", "torch.logaddexp(x, x.new_zeros(()))")
    for text, exit_code in [(script, 1), (mended, 0)]:
        (tmp_path / "repeat.py").write_text(text)
        child = subprocess.run([sys.executable, "repeat.py"], cwd=tmp_path, capture_output=True, text=True)
        assert child.returncode == exit_code, child.stderr
        assert ("AssertionError" in child.stderr) == bool(exit_code)


@pytest.mark.slow
def test_a_crash_or_a_hang_is_a_finding_and_costs_no_other_result():
    def crashes(x):
        if not x.is_contiguous():
            os.kill(os.getpid(), signal.SIGSEGV)
        return softplus(x)

    def hangs(x):
        time.sleep(60 * bool((x < 0).all()))
        return softplus(x)

    variants = {"stock": softplus, "crashes": crashes, "hangs": hangs, "B": by_exp, "twin": softplus}
    results = opstudy.compare(variants, setup=vector, preset="smoke", timeout=2)
    assert results.checks.set_index("variant")[["status", "variation"]].T.to_dict("list") == {
        "crashes": ["crashed", "strides"],
        "hangs": ["timeout", "signs"],
        "B": ["wrong", "large"],
    }
    assert results.summary.seconds.notna().all()
    tried = results.variations.groupby("variant")["count"].sum()
    assert tried["twin"] == tried["stock"]


@pytest.mark.slow
def test_a_baseline_that_crashes_on_a_variation_only_loses_that_kind():
    def reference(x):
        if x.abs().max() < 0.01 and x.numel() > 2 and x.all():
            os.abort()
        return softplus(x)

    results = opstudy.check({"mine": softplus}, setup=vector, reference=reference)
    results.assert_correct()
    assert results.variations.query("status == 'left out'").kind.tolist() == ["tiny"]
