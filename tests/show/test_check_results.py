"""How the results of `opstudy.check`, which has no times, are shown."""

import json
import re
from types import SimpleNamespace

import pytest
from bs4 import BeautifulSoup

from opstudy import store
from opstudy.checking.judge import REFERENCE, Judge
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.show import tabulate
from opstudy.system import machine

ABOUT_TIMING = r"speed|faster|verdict|interval|worker|smoke|preset|page faults|measur|\bnan\b"
STATUSES = {"base": ["ok", "ok"], "mine": ["ok", "ok"], "off": ["ok", "wrong"], "blind": ["not checked"] * 2}
ANSWER = "base and mine are right on 2 cases and 1 edge case; off failed; blind was not checked; nothing was timed."


def checked(statuses, edge_case=None, has_reference=True, **more_facts):
    """Build Results from each variant's status in each case, and on the edge case "empty" if that is given."""
    standard = "reference" if has_reference else next(iter(statuses))
    cases = [json.dumps({"n": n}) for n in range(1, len(next(iter(statuses.values()))) + 1)]
    outcomes = []
    for variant, by_case in statuses.items():
        for case, status in zip(cases, by_case, strict=True):
            outcome = {"case": case, "variant": variant, "worker": 0, "group": 0}
            outcome.update(status=status, checked_against=standard)
            if status == "wrong":
                outcome.update(message="got 3, expected 4", max_error=0.25)
            outcomes.append(outcome)
    checks = [
        {"edge_case": "empty", "variant": variant, "status": status, "checked_against": standard}
        for variant, status in (edge_case or {}).items()
    ]
    facts = {
        "operation": "operation",
        "variants": [{"name": variant, "paste": "x = x.copy()"} for variant in statuses],
        "cases": cases,
        "timed": False,
        "workers": 0,
        "more_workers": 0,
        "preset": "quick",
        "has_reference": has_reference,
        "machine": machine.identity(),
        "started": "2026-01-01T00:00:00+00:00",
    }
    return Results(store.build_tables("study", "checks", {"outcomes": outcomes, "checks": checks}, facts | more_facts))


@pytest.fixture
def results():
    return checked(STATUSES, {"base": "ok", "mine": "ok", "off": "ok", "blind": "not checked"})


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("statuses", "edge_case", "answer"),
    [
        ({"a": ["ok"]}, None, "a is right on 1 case"),
        ({"a": [], "b": []}, {"a": "ok", "b": "ok"}, "a and b are right on 1 edge case"),
        ({"a": ["ok"], "b": ["ok"]}, {"a": "ok", "b": "error"}, "a is right on 1 case and 1 edge case; b failed"),
        ({"a": ["wrong"], "b": ["crashed"]}, None, "No variant passed every check on 1 case; a and b failed"),
        ({"a": ["ok"], "b": ["unsupported"]}, None, "a is right on 1 case; b was not checked"),
        ({"a": ["ok", "ok"], "b": ["ok", "skipped"]}, None, "a is right on 2 cases; b was checked on only some inputs"),
    ],
)
def test_the_answer_says_which_variants_are_right(statuses, edge_case, answer):
    results = checked(statuses, edge_case)
    assert results.answer == f"{answer}; nothing was timed."
    assert words(repr(results)).startswith(results.answer)


def test_without_a_reference_no_variant_is_called_right():
    assert checked({"a": ["ok"], "b": ["ok"], "c": ["wrong"]}, has_reference=False).answer == (
        "b agrees with a on 1 case; c failed; nothing was timed."
    )
    assert checked({"a": ["ok"]}, has_reference=False).answer == (
        "There is no reference or other variant to compare with a on 1 case; a was not checked; nothing was timed."
    )


@pytest.mark.parametrize(
    ("statuses", "start"),
    [
        ({"base": ["ok"], "mine": ["wrong"]}, "No variant agrees with base on 1 case; mine failed;"),
        ({"base": ["crashed"], "mine": ["error"]}, "No variant passed every check on 1 case; base and mine failed;"),
        ({"base": ["crashed"]}, "No variant passed every check on 1 case; base failed;"),
    ],
)
def test_without_a_reference_the_answer_says_why_no_variant_agrees(statuses, start):
    assert checked(statuses, has_reference=False).answer.startswith(start)


def test_the_table_knows_the_judges_words_for_agreement():
    def agreement(source, variant):
        judge = SimpleNamespace(source=source, _job=SimpleNamespace(baseline="base"))
        return Judge._agreement(judge, variant)

    messages = {agreement(REFERENCE, "mine"), agreement("base", "mine"), agreement("base", "base")}
    assert messages <= set(tabulate._SAID_ELSEWHERE)


def test_text_and_markdown_have_the_answer_the_statuses_and_the_failures(results):
    assert "case variant status max error n 1 base ok" in words(repr(results))
    assert "| case | variant | status | max error |" in results.to_markdown()
    assert results.to_markdown().splitlines()[-1].startswith("Checked with opstudy: ")
    for text in (words(repr(results)), words(results.to_markdown())):
        assert text.startswith(ANSWER)
        assert "off is wrong at n 2. Got 3, expected 4." in text
        assert not re.search(ABOUT_TIMING, text, re.IGNORECASE)


def test_statuses_are_shown_even_if_all_are_ok():
    assert words(repr(checked({"a": ["ok"]}))).endswith("case variant status n 1 a ok")


def test_the_notebook_view_and_the_page_have_no_times_and_no_chart(results, tmp_path):
    page = BeautifulSoup(results.to_html(tmp_path / "page.html").read_text("utf-8"), "html.parser").body
    in_notebook = BeautifulSoup(results._repr_html_(), "html.parser").div
    assert page.select_one(".headline").text == in_notebook.p.text == ANSWER
    for view in (page, in_notebook):
        assert [heading.text for heading in view.select("th")] == ["case", "variant", "status", "max error", "note"]
        assert "Got 3, expected 4." in view.select_one(".fault").text
        assert not view.select("img, .chart, .paste, .caution")
    for line in page.select(".machine dd")[:2]:  # the names of a CPU's flags and of libraries are not our words
        line.extract()
    assert not re.search(ABOUT_TIMING, page.text + in_notebook.text, re.IGNORECASE)
    assert all(page.find(id=link["href"][1:]) for link in page.select("a"))


def test_a_sweep_of_threads_gets_no_chart_either():
    assert "<img" not in checked({"a": ["ok"]}, threads=[1, 2])._repr_html_()


def test_a_plot_is_refused(results):
    with pytest.raises(UsageError, match=r"opstudy\.check times nothing; use opstudy\.compare"):
        results.plot()
