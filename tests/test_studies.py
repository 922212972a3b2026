"""The built-in studies from notebook to page, and the tracked example."""

import getpass
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import sync_playwright

import opstudy
from opstudy import cli
from opstudy.errors import UsageError
from opstudy.run import notebooks
from opstudy.show import claims

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    command = [sys.executable, "-m", "opstudy", "report", "--preset", "smoke", "--run", "r"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "reports/r/index.html\n"), done.stderr
    return folder


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def test_every_study_runs_and_our_kernels_are_right(smoke):
    results = opstudy.load(smoke / "data/results/r")
    assert set(results.provenance.study) == set(notebooks.DEFAULT_STUDIES)
    assert set(results.summary.status) <= {"ok", "wrong", "skipped"}
    for rows in (results.summary, results.checks):
        assert set(rows[rows.variant.str.startswith("opstudy")].status) == {"ok"}
    assert "torch.compile" not in set(results.summary.variant)


def test_the_index_holds_the_findings(smoke):
    index = (smoke / "reports/r/index.html").read_text()
    for finding in [
        "Smoke run: not evidence",
        "naive exp/sum is wrong on [1000.0, 1001.0]",
        "nan_to_num is wrong on [-inf, nan, -inf]",
        "The posted mask on [-3.0, -1.0, -2.0]",
        "-56.77538775%, from 2007-10-09 to 2009-03-09, which is the known answer",
        "pd.read_csv(...).to_numpy() is in Fortran order",
        "Both orders fit exactly the same weights",
        "opstudy report softmax --preset smoke --device cpu",
    ]:
        assert finding in index


def test_nothing_stored_or_rendered_says_whose_machine_it_is(smoke):
    results = opstudy.load(smoke / "data/results/r")
    texts = [table.to_csv() for table in (results.summary, results.checks, results.provenance)]
    texts += [path.read_text() for pattern in ("*.html", "*.ipynb") for path in smoke.rglob(pattern)]
    for private in (str(smoke), str(ROOT), sys.prefix, f"/{getpass.getuser()}/"):
        assert not any(private in text for text in texts)


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("name", ["smoke index", "example index", "example layout"])
def test_a_page_opens_offline_and_fits_the_screen(browser, smoke, name, width):
    run, study = name.split()
    path = (smoke / "reports/r" if run == "smoke" else ROOT / "reports/example") / f"{study}.html"
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert errors == []
    images = page.evaluate("[...document.images].map(image => [image.naturalWidth, image.alt.length])")
    assert len(images) >= 5
    assert all(pixels > 0 and alt_length > 30 for pixels, alt_length in images)
    assert page.locator("script, details[open]").count() == 0
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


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
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_plots_show_the_measured_values_and_take_any_name(made_up):
    name = r"_$\bad{$ <b>"
    results = made_up({n: {"base": [1.0, 1.0], name: [1 / n, 1 / n]} for n in (2, 4)})
    lines = results.plot(x="n").axes[0].containers
    assert [list(line[0].get_ydata()) for line in lines] == [pytest.approx([1, 1]), pytest.approx([2, 4])]
    for figure in (results.plot(), results.plot(x="n")):
        assert r"_$\bad{$ &lt;b&gt;" in figure.svg()
        assert f"{name} at n 4, 4.00×" in figure.alt
    with pytest.raises(UsageError, match="choose from: n"):
        results.plot(where={"m": 1})


def test_the_index_has_all_five_claims_whichever_studies_ran():
    row = {"claim": "measured", "outcome": "reproduced"}
    groups = claims.grouped({"layout": {"claims": [row]}, "mine": {"claims": [row]}}, {"blas": "why"})
    assert list(groups) == [
        "Safe softmax",
        "cummax on Gaudi",
        "C against Fortran order",
        "ZenDNN",
        "BLAS builds and back ends",
        "mine",
    ]
    assert [each["outcome"] for each in groups["C against Fortran order"]] == ["reproduced", "not measured"]
    assert groups["BLAS builds and back ends"][0]["measured"] == "The blas study failed."
    assert claims.grouped({"mine": {"claims": [row]}}, {}) == {"mine": [row]}
