"""`compare_layouts`: which conversions it finds, that their lines do what they say, and what it answers."""

import collections
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import opstudy
from opstudy import Variant, layouts

Pair = collections.namedtuple("Pair", "first second")
Frozen = dataclasses.make_dataclass("Frozen", ["table"], frozen=True)
TABLE = np.arange(2048.0).reshape(64, 32)


def prepared(conversion, **arguments):
    return layouts.converted(Variant(print), list(arguments), [conversion]).prepare(*arguments.values())


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("array", "orders"),
    [
        (TABLE, {"Fortran order": (1, 0)}),
        (TABLE.T, {"C order": (0, 1)}),
        (TABLE[:, ::2], {"C order": (0, 1), "Fortran order": (1, 0)}),
        (TABLE.reshape(4, 16, 32), {"Fortran order": (2, 1, 0), "last two dims swapped": (0, 2, 1)}),
        (
            TABLE.reshape(2, 4, 16, 16),
            {"Fortran order": (3, 2, 1, 0), "last two dims swapped": (0, 1, 3, 2), "channels_last": (0, 2, 3, 1)},
        ),
        (TABLE.reshape(1, 1, 64, 32), {"Fortran order": (0, 1, 3, 2)}),
        (TABLE.reshape(-1, 1), {}),
        (TABLE[:4], {}),
    ],
)
def test_each_other_order_is_tried_once_and_keeps_the_values(make, array, orders):
    conversions = layouts.conversions({"x": make(array)})
    assert [conversion.order for conversion in conversions] == list(orders)
    for conversion in conversions:
        (converted,) = prepared(conversion, x=make(array))
        assert type(converted) is type(make(array)) and np.array_equal(converted, array)
        assert np.asarray(converted).transpose(orders[conversion.order]).flags.c_contiguous


@pytest.mark.parametrize(
    ("holder", "place"),
    [
        ({"a": [1, TABLE]}, "x['a'][1]"),
        ((1, (TABLE,), 2), "x[1][0]"),
        (Pair(1, TABLE), "x.second"),
        ([Frozen(TABLE)], "x[0].table"),
        (SimpleNamespace(inner=(TABLE,)), "x.inner[0]"),
    ],
)
def test_a_nested_array_is_converted_in_a_copy(holder, place):
    (conversion,) = layouts.conversions({"x": holder})
    converted, other = prepared(conversion, x=holder, other=TABLE)
    assert conversion.place == place and type(converted) is type(holder) and np.shares_memory(other, TABLE)
    assert eval(place, {"x": converted}).flags.f_contiguous and eval(place, {"x": holder}) is TABLE


def test_a_modules_weights_change_together_and_its_optimizer_follows():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3), nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters())
    fortran, channels_last = layouts.conversions({"model": model, "optimizer": optimizer})[:2]
    assert prepared(fortran, model=model)[0][2].weight.stride() == (1, 64)
    converted, follower = prepared(channels_last, model=model, optimizer=optimizer)
    assert all(layer.weight.is_contiguous(memory_format=torch.channels_last) for layer in converted[:2])
    assert follower.param_groups[0]["params"][0] is converted[0].weight
    assert all(weight.is_contiguous() for weight in model.parameters())


@pytest.fixture
def searched(made_up):
    """Search with made-up times: 1 s for each variant that is not named."""

    def search(seconds, **options):
        def compare(variants, setup, vary):
            assert vary is False
            runs.append(variants)
            times = {name: seconds.get(name, 1) for name in variants}
            times = {name: time if isinstance(time, str) else [time] * 4 for name, time in times.items()}
            reading = {"case": '{"n": 1}', "worker": 0, "values": {"converting_seconds": 2.0}}
            return made_up(
                {1: times}, readings=[reading | {"variant": name} for name in variants], threads=1, **options
            )

        runs = []
        return layouts.search(compare, lambda a, b: a @ b, (TABLE, TABLE.T), {}), runs

    return search


def test_the_answer_names_the_argument_its_order_the_line_and_the_calls_that_pay_for_it(searched):
    results, runs = searched({"b, C order": 0.25})
    assert len(runs) == 1
    for words in ["Store b in C order", "4.00×", "pays for itself after 3 calls", "b = np.ascontiguousarray(b)"]:
        assert words in " ".join(results.studies["study"].facts["conclusion"].split())


def test_winners_are_then_tried_together(searched):
    results, (_, second) = searched({"a, Fortran order": 0.5, "b, C order": 0.5, "together": 0.25})
    assert second["together"].paste == "a = np.asfortranarray(a)\nb = np.ascontiguousarray(b)"
    assert results.studies["study"].facts["conclusion"].startswith("Store a in Fortran order and b in C order")


@pytest.mark.parametrize(
    ("seconds", "options", "start"),
    [
        ({}, {}, "Keep the arguments as they are"),
        ({"b, C order": "wrong"}, {}, "Keep the arguments as they are"),
        ({"b, C order": 0.25}, {"busy_workers": range(4)}, "This run cannot tell"),
        ({"as given": "error"}, {}, "No order can be advised"),
    ],
)
def test_no_order_is_advised_without_evidence(searched, seconds, options, start):
    results, _ = searched(seconds, **options)
    assert results.studies["study"].facts["conclusion"].startswith(start)
    assert "faster" not in set(results.summary.verdict)


@pytest.mark.parametrize(
    ("function", "argument", "options", "cause"),
    [
        (np.tanh, np.ones(5000), {}, "no argument holds an array"),
        (np.tanh, TABLE, {"cases": []}, "cannot take cases"),
        (Variant(np.tanh, prepare=print), TABLE, {}, "no prepare step"),
        ("tanh", TABLE, {}, "must be callable"),
    ],
)
def test_what_cannot_be_searched_is_refused(function, argument, options, cause):
    with pytest.raises(opstudy.UsageError, match=cause):
        opstudy.compare_layouts(function, argument, **options)


@pytest.mark.slow
def test_a_network_is_checked_in_each_order():
    model, images = nn.Conv2d(8, 16, 3), torch.randn(2, 8, 8, 8)
    results = opstudy.compare_layouts(model, images, preset="smoke", threads=1, backward=True)
    rows, converted = results.summary, results.readings[1:]
    assert converted.probe_converting_seconds.gt(0).all()
    assert set(rows.status) == {"ok"}
    assert {"as given", "model, channels_last", "input, channels_last"} < set(rows.variant)
