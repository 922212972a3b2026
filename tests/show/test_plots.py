"""Plots: the library's own, and a notebook's figures with a caption."""

import re

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import seaborn as sns
import seaborn.objects as so
from matplotlib.figure import Figure

import opstudy
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.show import drawing, figures, theme

TIMES = pd.DataFrame({"n": [10, 1000], "seconds": [2e-5, 2e-3], "low": [1e-5, 1e-3], "high": [3e-5, 3e-3]})


@pytest.fixture(scope="module")
def cummax(pytestconfig):
    return opstudy.load(pytestconfig.rootpath / "data/example/cummax")


def words(svg):
    return " ".join(" ".join(re.findall(r"<text[^>]*>([^<]*)", svg)).split())


def points(axes):
    return [list(line.get_ydata()) for line in axes.lines if line.get_marker() != "None"]


def test_plots_show_the_measured_values_and_take_any_name(made_up):
    name = r"_$\bad{$ <b>"
    results = made_up({n: {"base": [1.0, 1.0], name: [1 / n, 1 / n]} for n in (2, 4)})
    lines = results.plot(x="n")
    assert points(lines.axes[0]) == [pytest.approx([1, 1]), pytest.approx([2, 4])]
    for figure in (results.plot(), lines):
        assert r"_$\bad{$ &lt;b&gt;" in figure.svg()
        assert f"{name} at n 4, 4.00×" in figure.alt
    with pytest.raises(UsageError, match="choose from: n"):
        results.plot(where={"m": 1})


def test_bars_are_the_intervals_of_the_library_on_the_axes_given(made_up):
    results = made_up({n: {"base": [n, 1.2 * n, 1.5 * n]} for n in (2, 4)})
    axes = Figure().subplots()
    assert results.plot(x="n", y="seconds", ax=axes) is axes.figure
    bars = np.array([segment[:, 1] for segment in axes.collections[0].get_segments()])
    assert bars == pytest.approx(results.summary[["seconds_low", "seconds_high"]].to_numpy())


def test_a_time_without_an_interval_is_drawn(made_up):
    figure = made_up({n: {"base": [float(n)]} for n in (2, 4)}).plot(x="n", y="seconds")
    assert points(figure.axes[0]) == [pytest.approx([2, 4])]
    assert "smoke run" in figure.alt


@pytest.mark.parametrize("x", [None, "n"])
def test_a_variant_that_was_not_timed_stays_with_its_reason(made_up, x):
    tables = made_up({2: {"base": [1.0, 1.0], "mine": "wrong", "big": "skipped", "native": "crashed"}}).tables
    reasons = {"mine": "got 3, expected 4", "big": "needs 9 GiB", "native": "SIGSEGV"}
    tables["outcomes"]["message"] = tables["outcomes"].variant.map(reasons).fillna("")
    shown = words(Results(tables).plot(x=x).svg())
    assert "✗ mine is wrong at n 2. Got 3, expected 4." in shown
    assert "† big is skipped at n 2. Needs 9 GiB." in shown
    assert "✗ native crashes at n 2. SIGSEGV." in shown
    assert "mine ✗" in shown


@pytest.mark.slow
def test_facets_of_throughput_show_a_plain_copy(cummax):
    figure = cummax.plot("scans", x="shape", y="bytes_per_second", col="dim", where={"dtype": "float32"})
    assert [axes.get_title() for axes in figure.axes] == ["dim 1", "dim 0"]
    rows = cummax.select("scans", where={"dtype": "float32", "dim": 0})
    expected = [*rows.bytes_per_second.dropna(), (rows.bytes / rows.copy_seconds).median()]
    drawn = np.concatenate(points(figure.axes[1]))
    assert list(drawn[~np.isnan(drawn)]) == pytest.approx(expected)
    assert "(plain copy)" in words(figure.svg())


@pytest.mark.slow
def test_many_cases_are_cut_with_a_note(made_up):
    figure = made_up({n: {"base": [1.0], "other": [0.5]} for n in range(1, 41)}).plot()
    assert figure.get_figheight() * 96 < 2400
    assert re.search(r"n 1 .* n 40 .*Only \d+ of 40 cases are drawn", words(figure.svg()))


@pytest.mark.parametrize("scale", ["log", so.Continuous(trans="log2")])
def test_a_band_on_a_log_axis_lies_at_its_interval(scale):
    plot = so.Plot(TIMES, x="n", y="seconds", ymin="low", ymax="high").add(so.Line()).add(so.Band())
    axes = figures.captioned(plot.scale(x="log", y=scale), "").figure.axes[0]
    assert sorted(set(axes.patches[0].get_xy()[:, 1])) == pytest.approx([1e-5, 3e-5, 1e-3, 3e-3])
    assert 1e-6 < axes.get_ylim()[0] < 1e-5 and 3e-3 < axes.get_ylim()[1] < 1e-2
    assert np.ptp(np.diff(axes.yaxis.get_transform().transform(np.array([1e-5, 1e-4, 1e-3])))) < 1e-9


def test_a_captioned_figure_has_the_house_style_and_a_dark_theme():
    style = dict(mpl.rcParams)
    with sns.plotting_context("paper", font_scale=0.5):
        grid = sns.catplot(TIMES.assign(variant="a long name " * 5), x="seconds", y="variant", col="n", kind="bar")
    data, metadata = figures.captioned(grid, "Time <grows>.")._repr_mimebundle_()
    assert 'alt="Time &lt;grows&gt;. Its labels are: seconds;' in figures.picture(data, metadata)
    assert set(re.findall(r"font-size: ([\d.]+)px", data[figures.SVG])) == {"10"}
    assert "prefers-color-scheme:dark" in data[figures.SVG]
    assert {**mpl.rcParams, "backend": None} == {**style, "backend": None}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")  # matplotlib only warns when it cannot lay a figure out
@pytest.mark.parametrize("x", [None, "n", "max_error"])
def test_nothing_is_cut_off(made_up, edited, x):
    timings = {n: {"a name too long for one line " * 3: [1.0, 1.1], "mine": [0.5, 0.6]} for n in (2, 3)}
    figure = edited(made_up(timings), mine={"status": "wrong", "max_error": 1, "message": "why " * 40}).plot(x=x)
    with theme.applied():
        figure.draw_without_rendering()
    box = figure.get_tightbbox()
    assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= drawing.WIDTH and box.y1 <= figure.get_figheight()
    assert figure.axes[0].bbox.width / figure.dpi > 1.5


def test_speed_is_drawn_against_accuracy_with_a_place_for_no_error(made_up, edited):
    changes = {
        "exact": {"max_error": 0, "metrics": '{"cosine": 1.0}'},
        "close": {"max_error": 1e-6, "metrics": '{"cosine": 0.99999}'},
        "rough": {"max_error": 0.2, "metrics": '{"cosine": 0.9}', "status": "wrong"},
    }
    results = edited(made_up({1: {"exact": [1.0, 1.0], "close": [0.5, 0.5], "rough": [0.1, 0.1]}}), **changes)
    for x, places in {"max_error": [0, 1e-6, 0.2], "metric_cosine": [1, 0.99999, 0.9]}.items():
        (axes,) = results.plot(x=x).axes
        assert [label.xy for label in axes.texts] == [
            pytest.approx(point) for point in zip(places, [1, 2, 10], strict=True)
        ]
        assert axes.texts[2].get_text() == "rough: ✗ wrong, 10.0×, 100 ms"
        assert axes.get_xlim()[0] < min(places) and max(places) < axes.get_xlim()[1]
    with pytest.raises(UsageError, match="did you mean metric_cosine"):
        results.plot(x="metric_cosin")


def test_with_a_wrong_baseline_a_plot_shows_times_and_in_a_notebook_the_failure(made_up):
    wrong = {"variant": "base", "edge_case": "empty", "status": "error", "input": "[-3]", "traceback": "line 2, in f"}
    figure = made_up({1: {"mine": [1.0, 1.0], "base": "wrong"}}, checks=[wrong]).plot()
    html = figure._repr_mimebundle_()[0]["text/html"]
    assert "[-3]" in html and "line 2, in f" in html
    figure = made_up({1: {"base": "wrong", "mine": [3.0, 3.0]}}).plot()
    assert "The baseline gave no right answer" in figure.alt and "3.00 s" in words(figure.svg())


def test_a_caption_needs_a_figure():
    with pytest.raises(UsageError, match="not a DataFrame"):
        figures.captioned(TIMES, "")
