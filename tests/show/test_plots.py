"""Plots."""

import pytest

from opstudy.errors import UsageError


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
