"""The references give the known answers, and the variants that should be right are."""

import runpy
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import tensor

from opstudy import compiled, ops, tables
from opstudy.calling import gradients, trees
from opstudy.calling.effects import Result
from opstudy.checking import answers
from opstudy.ops._from_softmax import aten_safe_softmax, stock_steps
from opstudy.show import snippets

SOFTMAX_ANSWERS = {
    "large values": [0.268941, 0.731059],
    "NaN in a masked row": [nan] * 3,
    "fully masked row": [[0, 0], [0.268941, 0.731059]],
    "positive infinity": [nan] * 3,
    "long float16 sum": [[2**-12] * 4096],
    "long bfloat16 sum": [[2**-9] * 512],
    "large bfloat16 along dim 0": [[1 / 64] * 64] * 64,
    "odd width": [[1 / 513] * 513] * 2,
    "transposed": [[0.000329, 0.017980, 0.981690]] * 4,
    "exact zeros": [0.5, 0.5, 0, 0],
    "empty axis": [[], [], []],
    "0-d": 1.0,
}
CUMMAX_ANSWERS = {
    "NaN": ([1, 3, nan, nan, nan, nan], [0, 1, 2, 2, 4, 4]),
    "ties": ([1, 1, 1], [0, 1, 2]),
    "integers past 2^53": ([2**53, 2**53 + 1, 2**53 + 1], [0, 1, 1]),
    "leading -inf": ([-inf, -inf, -3, -3], [0, 1, 2, 2]),
    "0-d": (2.0, 0),
}


def problem(op, arguments, output):
    answer = answers.from_reference(
        lambda change: Result(op.reference(*trees.rebuilt(arguments, change))), trees.leaves(arguments), op.check
    )
    return answer.findings(Result(output)).problem


def failed_edge_cases(op, variant):
    failed = set()
    for name, arguments in op.edge_cases.items():
        try:
            if problem(op, arguments, op.variants[variant].function(*arguments)):
                failed.add(name)
        except (IndexError, RuntimeError):
            failed.add(name)
    return failed


@pytest.mark.parametrize("name", ops.safe_softmax.edge_cases)
def test_softmax_reference(name):
    x, dim = ops.safe_softmax.edge_cases[name]
    expected = tensor(SOFTMAX_ANSWERS[name], dtype=torch.float64)
    torch.testing.assert_close(ops.safe_softmax.reference(x.double(), dim), expected, atol=1e-6, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "answer"), CUMMAX_ANSWERS.items())
def test_cummax_reference(name, answer):
    for found, expected in zip(ops.cummax.reference(*ops.cummax.edge_cases[name]), answer, strict=True):
        np.testing.assert_array_equal(found.numpy(), expected)


@pytest.mark.parametrize(
    ("op", "gradient"), [(ops.safe_softmax, [[0, 0], [0.25, -0.25]]), (ops.cummax, [2.0, 0, 1, 2, 0])]
)
def test_reference_gradients(op, gradient):
    case = next(iter(op.gradient_cases.values()))
    result = gradients.Backward(op.reference, case.upstream)(*gradients.require_gradients(case.arguments))
    assert result.gradients[0].tolist() == gradient


def test_gather_reference():
    op = ops.take_rows
    assert op.reference(*op.edge_cases["Fortran order"]).tolist() == [[3, 4, 5], [0, 1, 2]]
    with pytest.raises(IndexError):
        op.reference(*op.edge_cases["row out of range"])


@pytest.mark.parametrize(
    ("op", "variant", "failure"),
    [
        (ops.safe_softmax, "naive exp/sum", "large values"),
        (ops.safe_softmax, "nan_to_num", "NaN in a masked row"),
        (ops.safe_softmax, "torch.softmax", "fully masked row"),
        (ops.drawdown, "torch.cummax, gaps ignored", "a gap"),
        *(
            (ops.cummax, "mask as posted", name)
            for name in ["negative values", "ties", "infinity", "integers past 2^24"]
        ),
    ],
)
def test_known_faults_are_caught(op, variant, failure):
    assert failure in failed_edge_cases(op, variant)


def test_the_posted_mask_passes_the_check_it_was_posted_with():
    assert "the forum's check" not in failed_edge_cases(ops.cummax, "mask as posted")


@pytest.mark.parametrize("variant", ["torch.cummax", "CPU round trip", "mask corrected", "log-step scan"])
def test_scans_are_exact_on_random_inputs(variant):
    assert failed_edge_cases(ops.cummax, variant) == set()
    generator = np.random.default_rng(0)
    for _ in range(150):
        shape = generator.integers(1, 10, size=generator.integers(1, 4))
        values = [[-inf, -1, -0.0, 0, 1, 2, inf, nan], [-(2**63), 2**53, 2**53 + 1], [False, True]][
            generator.integers(3)
        ]
        x, dim = torch.from_numpy(generator.choice(values, shape)), int(generator.integers(-len(shape), len(shape)))
        found = ops.cummax.variants[variant].function(x, dim)
        assert problem(ops.cummax, (x, dim), found) == ""


def test_the_published_inputs_are_the_ones_used():
    assert ops.safe_softmax.setup("2x3")[0].tolist() == [[1, 2, -inf], [3, 4, 5]]
    assert ops.cummax.setup("5x11", 1, values="falling")[0].tolist() == [list(range(10, -1, -1))] * 5


def test_padding_masks_whole_rows_and_the_ends_of_the_others():
    masked = ops.safe_softmax.setup("2x8x8", mask="padded")[0].isinf()
    assert masked.sum(-1).tolist() == [[2] * 6 + [8] * 2] * 2


def test_the_sp500_drawdown_has_its_known_answer():
    prices = tables.sp500()
    falls = ops.drawdown.reference(tensor(prices.to_numpy()))
    assert falls.min().item() == pytest.approx(-0.5677538775, abs=1e-10)
    assert (falls.argmin(), str(prices.index[2559].date())) == (2559, "2009-03-09")
    assert tables.oil().isna().sum() == 290


def test_the_rand_fit_learns_and_is_the_same_in_both_orders(functions_of):
    layout = functions_of("layout", seed=0)
    features, spent = tables.rand_health()
    assert (features.shape, spent.sum(), features.isna().any().sum()) == ((20_190, 31), 15_737, 4)
    table, labels, batches = layout.with_batches(tables.standardised(features), spent.to_numpy(float), 100)
    weights = layout.fit_by_take(np.ascontiguousarray(table), labels, batches)
    assert np.array_equal(weights, layout.fit_by_fancy_index(np.asfortranarray(table), labels, batches))
    scores, base_rate = table @ weights[:-1] + weights[-1], labels.mean()
    loss_of_guessing = -(base_rate * np.log(base_rate) + (1 - base_rate) * np.log(1 - base_rate))
    assert np.mean(np.logaddexp(0, scores) - labels * scores) < 0.95 * loss_of_guessing


@pytest.mark.parametrize("study", ["softmax", "cummax", "layout"])
def test_the_rivals_are_those_that_the_notebook_defines(study):
    export = runpy.run_path(Path(__file__).parents[1] / "scripts/export.py")
    assert export["TARGETS"][study].read_text("utf-8") == export["exported"](study), "run make export"


@pytest.mark.slow
@pytest.mark.parametrize("name", ops.__all__)
def test_every_snippet_runs_as_pasted_and_does_what_its_variant_does(name):
    op = getattr(ops, name)
    arguments = next(iter(op.edge_cases.values()))
    for variant in op.variants.values():
        exec(snippets.paste(variant), pasted := {})
        given = pasted[variant.prepare.__name__](*arguments) if variant.prepare else arguments
        expected = variant.function(*variant.prepare(*arguments) if variant.prepare else arguments)
        np.testing.assert_array_equal(pasted[variant.function.__name__](*given), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "function"), [(ops.safe_softmax, aten_safe_softmax), (ops.attention_softmax, stock_steps)]
)
def test_the_snippet_of_a_compiled_rival_runs_as_pasted(op, function):
    arguments = next(iter(op.edge_cases.values()))
    exec(snippets.paste(compiled(function, fullgraph=True)), pasted := {})
    with torch.compiler.set_stance("force_eager"):
        found = pasted[function.__name__](*arguments)
    np.testing.assert_array_equal(found, function(*arguments))
