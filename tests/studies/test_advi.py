"""The ADVI study, with PyMC and without."""

import json
from pathlib import Path

import pytest

import opstudy
from advi_support import posteriors
from opstudy import cli, environments


@pytest.mark.parametrize(
    ("other_mean", "verdict", "gap"),
    [(2.0, "the same, bit for bit", 0), (2.00001, "the same", 1e-4), (2.01, "different", 0.1)],
)
def test_posteriors_are_called_the_same_only_if_they_are(other_mean, verdict, gap):
    means, deviations = [1.0, 2.0, 4.0], [0.1] * 3
    row = posteriors.agreement([[[1.0, other_mean, 4.0], deviations], [means, deviations]], means)
    assert list(row.values()) == [verdict, pytest.approx(gap), pytest.approx(1)]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pymc=--pre", "must be a version"),
        ("rows=[10]", "at least 1000"),
        ("rows=[9000000]", "memory budget"),
        ("iterations=0", "iterations must be"),
    ],
)
def test_bad_settings_are_refused_before_installing(setting, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "advi", "-p", setting]) == 2
    assert message in capsys.readouterr().err


USE_THE_PASTE = """
table = c_order(np.ones((2, 3)).T)
with pm.Model():
    pm.Normal("x")
    print(table.flags.c_contiguous, type(fit()).__name__)
"""


@pytest.mark.slow
@pytest.mark.extras
def test_with_the_real_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "advi", "--preset", "smoke", "--run", "r"]) == 0
    results = opstudy.load("data/results/r")
    # The model is built on the table, so the second input is of no use.
    message = "agrees with the baseline; it was checked on one input only, since no second one could be made"
    assert list(results.summary.message[1:]) == [message] * 3
    shares = results.readings.query("variant.str.startswith('C back end')").probe_indexing_share
    assert len(shares) == 2 and shares.between(0, 1, inclusive="neither").all()
    page = Path("reports/r/advi.html").read_text()
    assert page.count("the same, bit for bit") == 2
    assert "Measured with pymc 5." in page

    variants = json.loads(results.provenance.query("key == 'variants'").value.item())
    (paste,) = (variant["paste"] for variant in variants if variant["name"] == "C back end, C order")
    environment = environments.with_packages("pymc", ["pymc==5.28.5"], inherit=False)
    assert environment.run(paste + USE_THE_PASTE).splitlines()[-1] == "True MeanField"


@pytest.mark.slow
@pytest.mark.extras
def test_studies_whose_libraries_cannot_be_installed_say_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").write_text("not a folder")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert cli.main(["report", "advi", "zendnn", "blas", "--preset", "smoke", "--run", "r"]) == 0
    results = opstudy.load("data/results/r")
    for study in ("advi", "zendnn", "blas"):
        claims = results.studies[study].facts["claims"]
        assert {claim["outcome"] for claim in claims} == {"not measured"}
        assert "could not be built" in Path(f"reports/r/{study}.html").read_text()
    assert set(results.summary.query("study == 'blas' and variant == 'torch, 1 thread'").status) == {"ok"}
