"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import opstudy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compare = opstudy.compare
    monkeypatch.setattr(opstudy, "compare", lambda *given, **options: compare(*given, **options, preset="smoke"))
    names = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        exec(code, names)
    assert set(names["results"].summary.status) == {"ok"}
    assert list(names["results"].checks.status) == ["ok", "ok", "wrong"]
    assert "no epsilon" in Path("rms_norm.html").read_text()
