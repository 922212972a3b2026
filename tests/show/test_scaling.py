"""How a sweep of the number of threads, and each variant's error, are shown."""

import json
import math

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.show import frames, pages, tabulate

NOISE = [0.99, 1.0, 1.01, 1.0]


@pytest.fixture
def swept(made_up):
    """At size n with t threads, "serial" takes n seconds and "parallel" takes 2 n / t."""

    def build(sizes=(1,), counts=(1, 2, 4)):
        cases = [{"n": n, "threads": threads} for n in sizes for threads in counts]
        timings = {
            number: {
                "serial": [case["n"] * noise for noise in NOISE],
                "parallel": [2 * case["n"] / case["threads"] * noise for noise in NOISE],
            }
            for number, case in enumerate(cases)
        }
        names = {json.dumps({"n": number}): json.dumps(case) for number, case in enumerate(cases)}
        tables = made_up(timings).tables
        for table in ("samples", "outcomes"):
            tables[table]["case"] = tables[table]["case"].map(names)
        facts = tables["provenance"]
        facts.loc[facts.key == "cases", "value"] = json.dumps(list(names.values()))
        facts.loc[facts.key == "threads", "value"] = json.dumps(counts)
        return Results(tables)

    return build


def lines(axes):
    return [pytest.approx(list(line.get_ydata()), rel=0.01) for line in axes.lines[:3]]


def test_times_over_threads_have_a_panel_for_each_input_and_a_guide(swept):
    figure = swept(sizes=(1, 8), counts=(1, 2, 999)).plot(x="threads", y="seconds")
    assert [axes.get_title() for axes in figure.axes] == ["n 1", "n 8"]
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["1", "2", "999"]
    assert lines(figure.axes[1]) == [[8, 8, 8], [16, 8, 16 / 999], [8, 4, 8 / 999]]
    assert figure.axes[0].get_ylim()[1] < 8 < figure.axes[1].get_ylim()[1]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["serial", "parallel", "perfect scaling"]
    assert "more threads than that must take turns" in figure.alt


def test_scaling_is_over_the_fewest_threads_even_if_they_are_not_shown(swept, made_up):
    figure = swept(counts=(2, 4, 8)).plot(x="threads", y="scaling", where={"threads": [4, 8]})
    assert lines(figure.axes[0]) == [[1, 1], [2, 4], [2, 4]]
    assert "speed-up over 2 threads" in figure.alt
    with pytest.raises(UsageError, match="does not sweep the number of threads"):
        made_up({1: {"base": NOISE}}).plot(y="scaling")


def test_a_sweep_shows_its_scaling_unasked_and_names_its_counts(swept, made_up):
    results = swept()
    for html in (results._repr_html_(), pages.results_page(list(results.studies.values()))):
        page = BeautifulSoup(html, "html.parser")
        assert "time of one call, by number of threads" in page.img["alt"]
        assert "with 1, 2 and 4 threads" in page.text
        assert "n 1, 1 thread" in page.text
    assert "1, 2 and 4 threads" in page.select_one(".conditions").text
    assert "<img" not in made_up({1: {"base": NOISE}})._repr_html_()


@pytest.mark.parametrize(("errors", "shown"), [([0, 2.384e-7], ["0", "2.4e-7"]), ([0, 0], []), ([math.nan] * 2, [])])
def test_errors_are_in_the_tables_unless_they_say_nothing(made_up, edited, errors, shown):
    changes = {name: {"max_error": error} for name, error in zip(["base", "mine"], errors, strict=True)}
    results = edited(made_up({1: {"base": NOISE, "mine": NOISE}}), **changes)
    for brief in (True, False):
        table = BeautifulSoup(tabulate.table(results.experiments[0], brief=brief).shown().html, "html.parser")
        assert [cell.text for cell in table.select('[data-label="max error"]')] == shown
    assert ("max error" in repr(results)) == bool(shown)


def test_an_error_has_two_significant_digits():
    errors = pd.DataFrame({"max_error": [9.99e-4, 0.03125, 1, 1234, 3e10, 1e-10, math.inf, math.nan]})
    shown = frames.table(errors, "", {}).text.split()
    assert shown == ["max", "error", "0.0010", "0.031", "1.0", "1,200", "3.0e10", "1.0e-10", "∞", "–"]
