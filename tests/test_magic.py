"""`%%compare` in an IPython shell."""

import sys

import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from opstudy import comparison


@pytest.fixture(scope="module")
def shell():
    main = sys.modules["__main__"]  # a shell replaces it
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), user_ns={})
    shell.user_ns |= {"np": np, "x": np.arange(4.0), "w": np.ones(4), "count": 2, "exact": np.array_equal}
    shell.run_line_magic("load_ext", "opstudy")
    yield shell
    sys.modules["__main__"] = main


@pytest.fixture
def planned(shell, monkeypatch):
    """What a cell hands to `compare`."""
    monkeypatch.setattr(comparison, "compare", lambda variants, setup, **options: (variants, setup(), options))
    return lambda cell, options="": shell.run_cell_magic("compare", options, cell)


def test_each_line_is_a_function_of_the_arrays_that_the_lines_use(planned, shell):
    lines = ["x * count", "(e := x + 0) + e", "y = x * w; y + y", "sum([x for _ in range(count)])", "count *= x"]
    variants, arguments, _ = planned("\n".join([*lines, "", "# a remark", "(x +\n x)  # two lines", "x * count"]))
    assert list(variants) == [*lines, "(x + x)", "x * count (line 11)"]
    assert [*map(id, arguments)] == [id(shell.user_ns[name]) for name in "xw"]
    for variant in variants.values():
        assert variant.function(np.full(4, 3.0), np.ones(4)).tolist() == [6] * 4
    assert shell.user_ns["count"] == 2 and not {"e", "y", "variant"} & set(shell.user_ns)


def test_an_annotation_is_not_evaluated(planned):
    variants, arguments, _ = planned("y: NotImported = x + x")
    assert variants["y: NotImported = x + x"].function(*arguments).tolist() == [0, 2, 4, 6]


def test_an_array_stays_as_it_is_if_a_function_holds_it_or_only_one_line_has_its_gradient(planned, shell):
    shell.run_cell("def scaled(x):\n    return x * w")
    for cell, options in [("x * w\nscaled(x)", ""), ("x * w\nx", "--backward")]:
        (argument,) = planned(cell, options)[1]
        assert argument is shell.user_ns["x"]


def test_options_are_those_of_compare(planned):
    line = "--threads '[1, count]' --preset=full --backward --check exact --reference np.tanh --memory-gib 2 --mutates"
    variants, _, options = planned("x", line)
    expected = {"threads": [1, 2], "preset": "full", "backward": True, "check": "exact", "reference": np.tanh}
    assert options == expected | {"memory_gib": 2}
    assert variants["x"].mutates


@pytest.mark.parametrize(
    ("options", "cell", "cause"),
    [
        ("", "x + 1\nx +* 2", r"line 3: invalid syntax: x \+\* 2"),
        ("", "x\nreturn x", "line 3: 'return' outside function"),
        ("", "x\n\nx + z", "line 4: name 'z' is not defined"),
        ("", "# nothing", "needs a line for each variant"),
        ("--thread 1", "x", r"did you mean --threads\?"),
        ("-n 10", "x", "unknown option '-n'"),
        ("--threads --backward", "x", "--threads needs a value"),
        ("--reference missing", "x", "--reference missing: NameError"),
        ("--preset slow", "x", "unknown preset 'slow'"),
    ],
)
def test_a_mistake_is_named(shell, options, cell, cause):
    with pytest.raises(UsageError, match=cause):
        shell.run_cell_magic("compare", options, cell)


@pytest.mark.slow
def test_the_cells_value_is_the_checked_results(shell):
    results = shell.run_cell_magic("compare", "--preset smoke --threads 1", "x * 2\nx + x\nx * 3\nx.add(1)\nx *= 2")
    assert list(results.summary.status) == ["ok", "ok", "wrong", "error", "wrong"]
