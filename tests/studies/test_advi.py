"""The ADVI study, with PyMC and without."""

from pathlib import Path

import pytest

import opstudy
from opstudy import cli
from opstudy.studies.advi import findings


def test_posteriors_are_called_the_same_only_if_they_are():
    means, deviations = [1.0, 2.0, 4.0], [0.1] * 3
    same, different = (
        findings.compare_posteriors([[fitted, deviations], [means, deviations]], means)
        for fitted in (means, [1.0, 2.01, 4.0])
    )
    assert "the same posterior (bit for bit)" in same
    assert "different posteriors (means and deviations differ by at most 1.0e-01 deviations)" in different


@pytest.mark.parametrize(
    ("setting", "message"),
    [("pymc=--pre", "must be a version"), ("rows=[10]", "at least 1000"), ("rows=[9000000]", "memory budget")],
)
def test_bad_settings_are_refused_before_installing(setting, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "advi", "-p", setting]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.extras
def test_with_the_real_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "advi", "--preset", "smoke", "--run", "r"]) == 0
    (experiment,) = opstudy.load("data/results/r").experiments
    assert list(experiment.rows.message[1:]) == ["agrees with the baseline"] * 3
    (case,) = experiment.times
    for order in ("C", "Fortran"):
        assert 0 < experiment.readings(case, f"C back end, {order} order")[0]["indexing_share"] < 1
    page = Path("reports/r/index.html").read_text()
    assert page.count("both orders give the same posterior") == 2
    assert "Measured with pymc 5." in page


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
