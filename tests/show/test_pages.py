"""Pages, as a reader opens them."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from opstudy.show import claims

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("name", ["example index", "example layout"])
def test_a_page_opens_offline_and_fits_the_screen(browser, name, width):
    run, study = name.split()
    path = ROOT / "reports" / run / f"{study}.html"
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
