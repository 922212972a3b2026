"""Pages in a real browser: on a desktop, on a phone, in the dark, on paper and without scripts."""

import os
import re
import shutil
from pathlib import Path

import pytest
from nbformat import v4
from playwright.sync_api import sync_playwright

from opstudy.run import rendering
from opstudy.show import pages

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "data/example"
UNFOLD = "document.querySelectorAll('details').forEach(details => details.open = true)"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("pages"))
        return rendering.render(str(EXAMPLE)).resolve()


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        yield page


def test_the_first_screen_answers_and_the_index_is_short(page, index):
    page.goto(index.as_uri())
    whole = page.locator("article.card").all()
    assert len({card.locator(".onward").get_attribute("href") for card in whole}) == len(whole) == 3
    assert all(box["y"] + box["height"] <= 800 for box in (card.bounding_box() for card in whole))
    assert len(page.inner_text("body").split()) < 2000
    links = "[...document.querySelectorAll('a[href^=\"#\"]')]"
    assert page.evaluate(f"{links}.map(a => a.hash.slice(1)).filter(id => !document.getElementById(id))") == []


@pytest.mark.parametrize(("name", "width"), [("index", 1280), ("index", 390), ("layout", 390)])
def test_a_page_opens_offline_and_fits_the_screen(page, index, name, width):
    address, requests, errors = index.with_stem(name).as_uri(), [], []
    page.set_viewport_size({"width": width, "height": 800})
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(address)
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert errors == []
    images = page.evaluate("[...document.images].map(image => [image.naturalWidth, image.alt.length])")
    assert len(images) >= 2
    assert all(pixels > 0 and alt_length > 30 for pixels, alt_length in images)
    assert page.locator("details[open]").count() == 0
    page.evaluate(UNFOLD)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    times = "[...document.querySelectorAll('.time, [data-label=time]')]"
    assert page.evaluate(f"Math.max(...{times}.map(time => time.getBoundingClientRect().right))") <= width


def test_a_search_matches_whole_numbers_and_shapes(page, index):
    page.goto(index.as_uri())

    def cases(query):
        page.fill("input[type=search]", query)
        return page.locator("#all-results tbody tr:visible [data-label=case]").all_inner_texts()

    assert cases("(1024, 1024) opstudy") == cases("1024×1024 opstudy") != []
    for query, pattern in {"8x512": r"8x512\b", "dim 0": r".*dim 0", "rows=10000": r"rows 10,000\b"}.items():
        matches = cases(query)
        assert matches
        assert all(re.match(pattern, case) for case in matches)


def test_a_link_unfolds_its_study_and_back_returns(page, index):
    page.goto(index.as_uri())
    page.locator('.onward[href="#study-softmax"]').first.click()
    assert page.locator("#faults-softmax").is_visible()
    assert page.evaluate("scrollY") > 500
    page.go_back()
    page.wait_for_function("() => scrollY === 0", timeout=5000)


def test_code_can_be_copied(page, index):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(index.as_uri())
    page.locator(".copy").first.click()
    page.get_by_role("button", name="Copied").wait_for(timeout=5000)
    assert page.evaluate("navigator.clipboard.readText()") == page.locator(".paste").first.text_content()


def test_the_page_is_complete_without_its_script(browser, index):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(index.as_uri())
        assert not page.locator("input[type=search]").is_visible()
        page.locator("#results-cummax summary").first.click()
        assert page.locator("#results-cummax tbody tr").first.is_visible()


def test_the_theme_follows_the_screen_and_paper_is_light_and_unfolded(page, index):
    page.goto(index.as_uri())
    background = "getComputedStyle(document.body).backgroundColor"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) == "rgb(20, 23, 26)"
    page.emulate_media(media="print")
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    assert page.evaluate("document.querySelector('#faults-softmax').checkVisibility()")


def test_the_html_of_a_cell_runs_nothing(page, made_up, tmp_path):
    mark = "document.title = 'ran'"
    html = f'<script>{mark}</script><img src="data:," onerror="{mark}"><a id="link" href="javascript:{mark}">x</a>'
    cell = v4.new_code_cell("pass", outputs=[v4.new_output("display_data", {"text/html": html})])
    view = pages.study_view(made_up({1: {"base": [1.0]}}).studies["study"], {"cells": [cell]})
    (tmp_path / "page.html").write_text(pages.page("title", [view], {}, with_summary=False), encoding="utf-8")
    page.goto((tmp_path / "page.html").as_uri())
    with page.expect_console_message(lambda message: "JavaScript URL" in message.text):
        page.click("#link")
    assert page.title() == "title"
    assert page.locator("input[type=search]").is_visible()  # our own script did run
