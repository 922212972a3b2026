"""Each element is judged by what rounding can do to that element."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opstudy import UsageError, Variant


def statuses(rows):
    return ", ".join(rows.status)


def prices_and_returns():
    return torch.cat([4000 + torch.randn(1000, 4), 0.01 * torch.randn(1000, 1)], dim=1)


def last_column_times(x, factor):
    return x * torch.tensor([1, 1, 1, 1, factor], dtype=x.dtype)


def test_a_small_column_that_is_all_wrong_is_not_excused_by_large_ones(run):
    maxima = {"stock": lambda x: x.cummax(0).values, "zeroed": lambda x: last_column_times(x.cummax(0).values, 0)}
    assert statuses(run(maxima, prices_and_returns)) == "ok, wrong"
    means = {
        "stock": lambda x: x.mean(0),
        "in order": lambda x: x.cumsum(0)[-1] / len(x),
        "flipped": lambda x: last_column_times(x.mean(0), -1),
    }
    assert statuses(run(means, prices_and_returns)) == "ok, ok, wrong"


def test_an_exclusive_cumsum_is_not_the_inclusive_one(run):
    variants = {"inclusive": lambda x: x.cumsum(0), "exclusive": lambda x: x.cumsum(0) - x}
    rows = run(variants, lambda: torch.rand(1_000_000))
    assert statuses(rows) == "ok, wrong"
    assert "got 0 at [0]" in rows.message["exclusive"]


@pytest.mark.parametrize("seed", range(8))
def test_stock_code_is_right_against_itself_in_float64(run, seed):
    def setup():
        return torch.randn(64, 100) * 100, torch.randint(100, (64,))

    rows = run({"stock": F.cross_entropy}, setup, reference=F.cross_entropy, backward=True, seed=seed)
    assert statuses(rows) == "ok"


@pytest.mark.parametrize("function", [np.sum, np.sort, np.bincount, np.max])
def test_an_answer_that_ignores_the_order_of_integers_is_checked(run, function):
    integers = np.random.default_rng(0).integers(100, size=1000)
    assert statuses(run({"first": function, "second": function}, lambda: integers)) == "ok, ok"


def through_int8(x):
    step = x.abs().max() / 127
    return (x / step).round() * step


def test_a_tolerance_that_is_too_tight_names_one_that_passes(run):
    rows = run({"float": torch.clone, "int8": Variant(through_int8, tolerance=0.001)})
    passing = float(rows.message["int8"].removesuffix(" would pass").rpartition(" ")[2])
    assert statuses(run({"float": torch.clone, "int8": Variant(through_int8, tolerance=passing * 1.5)})) == "ok, ok"
    assert statuses(run({"float": torch.clone, "int8": Variant(through_int8, tolerance=passing / 2)})) == "ok, wrong"


def has_close_cosine(actual, expected):
    return F.cosine_similarity(actual.flatten(), expected.flatten(), dim=0) > 0.999


def test_a_variants_own_check_loosens_no_other(run):
    variants = {
        "float": torch.clone,
        "by cosine": Variant(through_int8, check=has_close_cosine),
        "by the rule": through_int8,
        "far off": Variant(torch.sign, check=has_close_cosine),
    }
    rows = run(variants)
    assert statuses(rows) == "ok, ok, wrong, wrong"
    assert "by its own check" in rows.message["by cosine"]


def test_a_variant_takes_a_check_or_a_tolerance():
    with pytest.raises(UsageError, match="not both"):
        Variant(torch.clone, check=has_close_cosine, tolerance=0.1)


def test_a_failed_check_function_shows_its_reason_and_not_two_shapes(run):
    def check(actual, expected):
        raise AssertionError("the draws are too large")

    variants = {"draws": lambda x: x.abs().sum(0)}
    run(variants, reference=torch.abs, check=check, edge_cases={"large": (torch.ones(20, 20),)})
    (row,) = run.results.checks.itertuples()
    assert (row.message, row.expected, row.actual) == ("the draws are too large", "", "")


def test_an_output_that_is_never_written_is_not_called_random(run):
    def half_written(x):
        output = torch.empty_like(x)
        output[:2] = x[:2]
        return output

    rows = run({"copy": torch.clone, "half": half_written})
    assert "random" not in rows.message["half"]
