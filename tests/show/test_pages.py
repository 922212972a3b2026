"""What pages and notebook outputs say. test_browser.py has how they look."""

import re

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from nbformat import v4

from opstudy import store
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.show import findings, frames, pages, tabulate, wording

ONE = [1.0] * 5
HALF = [0.495, 0.5, 0.505, 0.5, 0.5]
TIMINGS = {1: {"base": ONE, "mine": HALF}}


def index(*runs, cells=()):
    views = [pages.study_view(study, {"cells": cells}) for run in runs for study in run.studies.values()]
    return BeautifulSoup(pages.page("run", views, {}, with_summary=True), "html.parser")


def texts(page, selector):
    return [" ".join(tag.get_text(" ").split()) for tag in page.select(selector)]


def cell_with(*outputs):
    return v4.new_code_cell("pass", outputs=list(outputs))


def test_a_card_has_advice_times_code_a_warning_and_a_link(made_up):
    timings = {1: {"base": ONE, "stock": HALF, "ours": [0.1] * 5, "broken": "crashed"}}
    page = index(made_up(timings, pastes={"ours": "import opstudy\nopstudy.kernels.cummax", "stock": "import torch"}))
    assert texts(page, ".card .headline") == ["Use ours: 5.00× as fast as stock"]
    assert texts(page, ".card .bar") == ["ours 100 ms", "stock 500 ms", "base 1.00 s", "broken ✗ crashed"]
    assert texts(page, ".card .paste") == [
        "# In opstudy's checkout: # pip install ./lib/opstudy/kernels import opstudy.kernels opstudy.kernels.cummax",
        "import torch",
    ]
    assert "Without opstudy, use stock" in texts(page, ".card summary")
    assert texts(page, ".card .warning") == ["✗ broken crashes at n 1."]
    assert all(page.find(id=link["href"][1:]) for link in page.select("a"))


def with_study_facts(results, **facts):
    (study,) = results.studies
    return Results(store.concatenate([results.tables, store.build_tables(study, "", {}, facts)]))


def test_a_users_studies_and_then_the_first_three_lead_in_the_page_and_the_terminal(made_up):
    arguments = {"b": "b", "c": "c", "a": "a", "own": "own.ipynb"}
    runs = [
        with_study_facts(made_up(TIMINGS, study=study), command=["opstudy", "report", argument])
        for study, argument in arguments.items()
    ]
    page = index(*runs)
    assert texts(page, "article.card .operation") == ["own, operation", "b, operation", "c, operation"]
    assert texts(page, "details.card .operation") == ["operation"]
    records = [runs[0].studies["b"], made_up({1: {"base": [1.0]}}).studies["study"]]
    assert pages.headlines([pages.study_view(record, {"cells": []}) for record in records]) == [
        "study, operation: No advice on speed: this was a smoke run.",
        "b, operation: Use mine: 2.00× as fast as base (at n 1; 95% interval 1.98–2.02).",
    ]


def test_a_measurement_has_one_time_on_a_page(made_up):
    # The ratio within rounds is 2, and the ratio of the medians is 4.
    results = made_up({1: {"base": [[1.0, 4.0, 8.0]] * 5, "mine": [[0.5, 1.0, 4.0]] * 5}})
    assert results.summary.speedup[1] == pytest.approx(2)
    base, mine = map(wording.seconds, results.summary.seconds)
    page = index(results)
    assert texts(page, ".headline, .bar") == ["Use mine: 2.00× as fast as base", f"mine {mine}", f"base {base}"]
    assert texts(page, "[data-label=time]") == [base, mine]
    contrast = findings.contrast(results.experiments[0], "mine", "base", {})
    assert repr(contrast) == f"At n 1, mine is 2.00× (2.00–2.00) as fast as base: {mine} against {base}."


def test_every_study_on_the_index_has_an_answer_under_its_title(made_up):
    concluded = with_study_facts(made_up(TIMINGS, study="a"), conclusion="Convert it.\n    x = x.copy()")
    page = index(concluded, made_up(TIMINGS))
    assert texts(page, ".study .answer p") == [
        "Convert it.",
        "Use mine: 2.00× as fast as base (at n 1; 95% interval 1.98–2.02).",
    ]
    assert texts(page, ".study .answer .paste") == ["x = x.copy()"]


def test_a_wrong_output_stands_beside_its_input_and_an_error_has_its_traceback(made_up):
    wrong = {"variant": "mine", "status": "wrong", "input": "[-3, -1]", "expected": "[-3, -1]", "actual": "[0, -1]"}
    error = {"variant": "mine", "status": "error", "message": "KeyError: 1", "traceback": "line 2, in <lambda>"}
    results = made_up(TIMINGS, checks=[wrong | {"edge_case": "negative"}, error | {"edge_case": "empty"}])
    in_notebook = BeautifulSoup(results._repr_html_(), "html.parser")
    for view in (index(results).select_one(".essay"), in_notebook):
        assert texts(view, ".fault th") == ["Input", "Expected", "It gave"]
        assert texts(view, ".fault td") == ["[-3, -1]", "[-3, -1]", "[0, -1]"]
        assert texts(view, ".traceback pre") == ["line 2, in <lambda>"]
    assert "line 2, in <lambda>" in repr(results)
    assert texts(in_notebook, "[data-label=note]") == ["✗ fails on another input"]


def test_a_page_says_which_experiments_were_reused_or_measured_again(made_up):
    assert "reused" not in index(made_up(TIMINGS)).body.text
    runs = made_up(TIMINGS, reused_from="monday"), made_up(TIMINGS, study="b", measured_again="k.txt has changed")
    assert texts(index(*runs), "body > .note") == [
        "These experiments were not measured again, but reused from run monday: experiment (study).",
        "These experiments were measured again, because k.txt has changed: experiment (b).",
    ]


def test_the_index_has_every_published_claim_and_each_outcome_explains_itself(made_up):
    def outcomes(study):
        claims = [{"claim": "measured", "published": "2×", "outcome": "reproduced"}]
        view = pages.study_view(
            with_study_facts(made_up(TIMINGS, study=study), claims=claims).studies[study], {"cells": []}
        )
        published = dict.fromkeys("abc", ("a claim", "9×"))
        page = pages.page("run", [view], {"b": "why"}, with_summary=True, published=published)
        return texts(BeautifulSoup(page, "html.parser"), "[data-label=Outcome]")

    tested = "reproduced This run found the same effect."
    assert outcomes("mine") == [tested]
    assert outcomes("a") == [
        tested,
        "not measured The b study failed.",
        "not measured To test it, run: opstudy report c",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "outputs",
    [
        [v4.new_output("stream", text="x" * 2_000_000)],
        [v4.new_output("stream", text="a line\n" * 1000)] * 300,
        [v4.new_output("display_data", {"text/html": "<b>x</b>" * 250_000})],
        [v4.new_output("display_data", {"text/plain": "x" * 1000})] * 2000,
        [v4.new_output("display_data", {"image/png": "AAAA" * 2_000_000})],
    ],
)
def test_a_huge_output_is_cut_with_a_note(made_up, outputs):
    page = index(made_up(TIMINGS), cells=[cell_with(*outputs)])
    assert len(str(page)) < 100_000
    assert "notebook.ipynb has all of it" in texts(page, ".essay .note")[0]


def test_the_table_of_a_big_run_is_cut_with_a_note(made_up, monkeypatch):
    monkeypatch.setattr(tabulate, "_MOST_ROWS", 7)
    page = index(made_up(dict.fromkeys(range(5), TIMINGS[1])))
    assert len(page.select("#all-results tbody tr")) == 6
    assert texts(page, "caption") == ["The first 3 of 5 cases are shown. Results.summary has them all."]


def test_names_stay_text_and_unclosed_tags_stay_in_their_output(made_up):
    name = "<u>mine</u>"
    unclosed = v4.new_output("display_data", {"text/html": "</div></details><table><tr><td><s>open"})
    results = made_up({1: {"base": ONE, name: HALF}}, pastes={name: name})
    page = index(results, cells=[v4.new_markdown_cell(f"# {name}\n{name}"), cell_with(unclosed)])
    assert not page.select("u")
    assert texts(page, ".essay s") == ["open"]
    assert page.select("body > #how-to-read")


def test_a_picture_pasted_into_the_prose_is_shown(made_up):
    cell = v4.new_markdown_cell("# Title\n![plan](attachment:a.png)", attachments={"a.png": {"image/png": "AAAA"}})
    assert index(made_up(TIMINGS), cells=[cell]).img["src"] == "data:image/png;base64,AAAA"


def test_a_frame_is_shown_with_units_and_each_interval_beside_its_figure():
    frame = pd.DataFrame({"case_n": [4096], "variant": ["<b>"], "seconds": [0.0012345], "speedup": [2.0]})
    shown = frames.table(frame.assign(speedup_low=1.9, speedup_high=2.1, gain=0.5), "A <i>", {"gain": "{:.0%}"})
    table = BeautifulSoup(shown.html, "html.parser")
    assert texts(table, "caption, th") == ["A <i>", "n", "variant", "time", "speed-up", "gain"]
    assert texts(table, "td") == ["4,096", "<b>", "1.23 ms", "2.00× (1.90× to 2.10×)", "50%"]
    assert re.search(r"4,096 +<b> +1.23 ms", repr(shown))


def test_a_frame_keeps_a_named_index_and_may_be_empty_or_long():
    pivot = pd.DataFrame({"a": [1.0, None]}, index=pd.Index(["x", "y"], name="shape"))
    assert repr(frames.table(pivot, "", {})).split() == ["shape", "a", "x", "1.00", "y", "–"]
    assert repr(frames.table(pivot.head(0), "", {})) == "There are no rows."
    assert "The first 200 of 1,000 rows" in frames.table(pd.DataFrame({"n": range(1000)}), "", {}).html
    with pytest.raises(UsageError, match="two columns named 'a'"):
        frames.table(pivot[["a", "a"]], "", {})
