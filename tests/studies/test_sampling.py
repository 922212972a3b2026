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
    assert list(results.summary.query("variant in ['sort', 'opstudy']").status) == ["ok"] * (4 if has_model else 2)
    page = Path("reports/r/sampling.html").read_text()
    assert "Code for opstudy" in page or "opstudy_sample" in page
    assert ("writing 2 tokens for each prompt" in page) == has_model
    assert ("absent could not be fetched" in page) != has_model
