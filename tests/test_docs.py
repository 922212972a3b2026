"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import opstudy
from opstudy import comparison, magic  # noqa: F401 - the magic reads the real signature of compare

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


def examples(page):
    """Return the blocks of Python code on a page of the manual."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    compare = comparison.compare
    for owner in (opstudy, comparison):
        monkeypatch.setattr(
            owner, "compare", lambda *given, **options: compare(*given, **options, preset="smoke"), False
        )
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), user_ns=(names := {}))
    ran = [shell.run_cell(code) for code in examples("tutorial.md")]
    assert all(cell.success for cell in ran)
    assert list(ran[1].result.summary.status) == ["ok", "ok"]
    assert set(names["results"].summary.status) == {"ok"}
    assert ran[1].result.checks.empty
    assert names["results"].checks[["variant", "variation"]].values.tolist() == [["no epsilon", "tiny"]]
    assert "no epsilon" in Path("rms_norm.html").read_text()


@pytest.mark.slow
def test_the_example_of_a_search_prints_what_it_says(capsys):
    (code,) = examples("variations.md")
    exec(code, {"__name__": "__main__"})
    assert code.partition("  # ")[2].strip() in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_the_example_of_a_correctness_test_passes_and_can_fail():
    (code,) = [code for code in examples("testing.md") if "opstudy.check(" in code]
    names = {"__name__": "__main__"}
    exec(code, names)
    names["test_cube_is_right"]()
    names["cube"] = lambda x: x * x
    with pytest.raises(AssertionError, match="wrong"):
        names["test_cube_is_right"]()


@pytest.mark.slow
def test_the_example_of_checking_without_timing_finds_what_it_says():
    blocks, names = examples("api.md"), {"__name__": "__main__"}
    exec(blocks[0].partition("results = ")[0], names)  # only its imports and my_softmax
    (code,) = [code for code in blocks if "opstudy.check(" in code]
    exec(code, names)
    results = names["results"]
    assert "fully masked row" in set(results.checks.query("status == 'wrong'").edge_case)
    assert results.samples.empty
