"""The sampling study, with its model and without."""

from pathlib import Path

import pytest

import opstudy
from opstudy import cli

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.extras
def test_a_bad_setting_is_refused_before_measuring(capsys):
    assert cli.main(["report", "sampling", "-p", "top_p=0"]) == 2
    assert "top_p must be" in capsys.readouterr().err


@pytest.mark.extras
@pytest.mark.parametrize("has_model", [True, False])
def test_it_finds_the_wrong_ways(has_model, tmp_path):
    model = [] if has_model else ["-p", f"model={tmp_path / 'absent'}"]
    assert cli.main(["report", "sampling", "--preset", "smoke", "--run", "r", *model]) == 0
    results = opstudy.load("data/results/r")
    failed = results.checks.query("status != 'ok'")
    assert set(zip(failed.variant, failed.edge_case, strict=True)) == {
        ("sort, cut early", "four tokens"),
        ("sort, cut early", "one token above top_p"),
        ("top-k first", "a flat row"),
        ("Gumbel", "every token masked"),
        ("Gumbel", "NaN"),
    }
    summary = results.summary
    assert list(summary.query("experiment == 'top-p' and variant in ['sort', 'opstudy']").status) == ["ok"] * 2
    assert list(summary.query("experiment == 'top-k'").status) == ["ok"] * 3
    generated = summary.query("experiment == 'generate'")
    assert list(generated.status) == ["ok"] * (6 if has_model else 0)
    if has_model:
        assert set(generated.case_settings) == {"defaults", "top_p=0.9", "top_p=0.9, top_k=0"}
        assert results.answer.startswith("This is the gain in distilbert/distilgpt2's generate")
    page = Path("reports/r/sampling.html").read_text()
    assert "Code for opstudy" in page or "opstudy_sample" in page
    assert ("writing 2 tokens for each prompt" in page) == has_model
    assert ("absent could not be fetched" in page) != has_model
