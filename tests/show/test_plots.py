"""Plots: the library's own, and a notebook's figures with a caption."""

import base64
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
from opstudy.show import figures, layout

TIMES = pd.DataFrame({"n": [10, 1000], "seconds": [2e-5, 2e-3], "low": [1e-5, 1e-3], "high": [3e-5, 3e-3]})


@pytest.fixture(scope="module")
def cummax(pytestconfig):
    return opstudy.load(pytestconfig.rootpath / "tests/released/example/cummax")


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
    assert "✗ mine: wrong at n 2: got 3, expected 4" in shown
    assert "† big: skipped at n 2: needs 9 GiB" in shown
    assert "✗ native: crashed at n 2: SIGSEGV" in shown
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


def test_a_captioned_figure_has_a_version_that_a_phone_can_read():
    style = dict(mpl.rcParams)
    with sns.plotting_context("paper", font_scale=0.5):
        grid = sns.catplot(TIMES.assign(variant="a long name " * 5), x="seconds", y="variant", col="n", kind="bar")
    data, metadata = figures.captioned(grid, "Time <grows>.")._repr_mimebundle_()
    assert 'alt="Time &lt;grows&gt;."' in figures.picture(data, metadata)
    narrow = base64.b64decode(re.search(r'srcset="[^,]*,([^"]*)', figures.picture(data, metadata))[1]).decode()
    assert f'width="{layout.NARROW * 72:g}pt"' in narrow
    smallest = min(map(float, re.findall(r"font-size: ([\d.]+)px", narrow)))
    assert smallest * (390 - 32) / (layout.NARROW * 72) >= 11  # a page has 16 px on either side
    assert "prefers-color-scheme:dark" in narrow
    assert {**mpl.rcParams, "backend": None} == {**style, "backend": None}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")  # matplotlib only warns when it cannot lay a figure out
@pytest.mark.parametrize("kind", ["heat map", "two of ours"])
def test_other_kinds_of_figure_fit_a_phone(made_up, kind):
    figure = Figure()
    if kind == "heat map":
        sns.heatmap(TIMES, annot=True, ax=figure.subplots())
    else:
        results = made_up({2: {"a_name_too_long_for_one_line": [1.0, 1.0], "mine": "wrong"}})
        for axes in figure.subplots(1, 2):
            results.plot(ax=axes)
    layout.fit(figures.captioned(figure, "").figure, layout.NARROW)
    figure.draw_without_rendering()
    box = figure.get_tightbbox()
    assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= layout.NARROW and box.y1 <= figure.get_figheight()
    assert figure.axes[0].bbox.width / figure.dpi > 1


def test_a_caption_needs_a_figure():
    with pytest.raises(UsageError, match="not a DataFrame"):
        figures.captioned(TIMES, "")
