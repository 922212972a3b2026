"""The built-in studies from notebook to page, and the tracked example."""

import getpass
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup

import opstudy
from opstudy import cli
from opstudy.run import notebooks

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    command = [sys.executable, "-m", "opstudy", "report", "--preset", "smoke", "--run", "r"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "reports/r/index.html\n"), done.stderr
    assert "cummax: No advice on speed" in done.stderr
    return folder


def test_every_study_runs_and_our_kernels_are_right(smoke):
    results = opstudy.load(smoke / "data/results/r")
    assert set(results.provenance.study) == set(notebooks.DEFAULT_STUDIES)
    assert set(results.summary.status) <= {"ok", "wrong", "skipped"}
    for rows in (results.summary, results.checks):
        assert set(rows[rows.variant.str.startswith("opstudy")].status) == {"ok"}
    assert "torch.compile" not in set(results.summary.variant)


def test_the_index_holds_the_findings(smoke):
    text = BeautifulSoup((smoke / "reports/r/index.html").read_text(), "html.parser").get_text()
    for finding in [
        "Smoke run: not evidence",
        "[1000.0, 1001.0]",
        "fails 12 of 14 edge cases: it is wrong on 10, and raises an error on 2",
        "These fail a check: mask as posted.",
        "These fail an edge case: max subtracted, naive exp/sum, nan_to_num, torch.softmax.",
        "zero is above every negative number",
        "-56.77538775%, from 2007-10-09 to 2009-03-09, which is the known answer",
        "pd.read_csv(...).to_numpy()",
        "Both orders fit exactly the same weights",
        "opstudy report softmax --preset smoke --device cpu",
    ]:
        assert finding in text


def test_nothing_stored_or_rendered_says_whose_machine_it_is(smoke):
    results = opstudy.load(smoke / "data/results/r")
    texts = [table.to_csv() for table in (results.summary, results.checks, results.provenance)]
    texts += [path.read_text() for pattern in ("*.html", "*.ipynb") for path in smoke.rglob(pattern)]
    for private in (str(smoke), str(ROOT), sys.prefix, f"/{getpass.getuser()}/"):
        assert not any(private in text for text in texts)


def test_the_example_loads_whole_and_renders(tmp_path, monkeypatch):
    results = opstudy.load(ROOT / "data/example")
    assert set(results.provenance.study) == set(notebooks.built_in()) - {"template"}
    assert set(results.provenance.query("key == 'preset'").value) == {'"quick"'}
    assert results.summary.query("status == 'ok'").seconds_low.gt(0).all()
    monkeypatch.chdir(tmp_path)
    assert cli.main(["render", str(ROOT / "data/example")]) == 0
    pages = [sorted(path.name for path in (root / "reports/example").glob("*.html")) for root in (tmp_path, ROOT)]
    assert pages[0] == pages[1]
    assert sum(path.stat().st_size for path in ROOT.glob("*/example/**/*") if path.is_file()) < 10_000_000


@pytest.mark.parametrize("path", notebooks.built_in().values(), ids=notebooks.built_in())
def test_notebooks_are_committed_without_outputs(path):
    cells = nbformat.read(path, as_version=4).cells
    assert re.match(r"# .*\?", cells[0].source)
    assert any("study.conclude(" in cell.source for cell in cells)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
