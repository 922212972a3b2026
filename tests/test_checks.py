from math import inf, nan

import numpy as np
import pandas as pd
import pytest
import torch
from torch import tensor

from opstudy.measure import arrays, expect
from opstudy.measure.checks import RULES

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def softmax(x):
    return torch.softmax(x, -1)


def problem(output, x, reference=torch.clone, check="scaled"):
    return expect.from_reference(reference, (x,), check).mismatch(output)


@pytest.mark.parametrize("check", ["relative", "scaled"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("spread", [0, 1, 10])
def test_a_wide_softmax_passes_and_zeros_fail(dtype, check, spread):
    x = (spread * torch.randn(3, 50_000, generator=torch.Generator().manual_seed(0))).to(dtype)
    assert problem(softmax(x), x, softmax, check) == ""
    assert "values differ" in problem(torch.zeros_like(x), x, softmax, check)


@pytest.mark.parametrize("check", RULES)
@pytest.mark.parametrize(("dtype", "lower"), [(torch.float32, torch.float16), (torch.float64, torch.float32)])
def test_lower_precision_fails(dtype, lower, check):
    x = torch.linspace(0.1, 1, 100, dtype=dtype)
    assert problem(x.clone(), x, check=check) == ""
    assert problem(x.to(lower).to(dtype), x, check=check)


@pytest.mark.parametrize("check", RULES)
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("planted", [nan, inf, -inf, 1.0, 3e38])
def test_nan_and_infinity_must_be_in_the_same_places(check, position, planted):
    x = tensor([nan, inf, -inf, 1.0])
    output = x.clone()
    output[position] = planted
    assert bool(problem(output, x, check=check)) == (repr(planted) != repr(x[position].item()))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [lambda x: x * 3, lambda x: x * 0.1 + 1, lambda x: (x / 7).sqrt(), torch.exp])
def test_exact_takes_the_reference_itself_and_not_one_step_from_it(dtype, function):
    x = (20 * torch.rand(1000, generator=torch.Generator().manual_seed(0))).to(dtype)
    assert problem(function(x), x, function, "exact") == ""
    assert problem(function(x.double()).to(dtype), x, function, "exact") == ""
    assert problem(torch.nextafter(function(x), tensor(0.0, dtype=dtype)), x, function, "exact")


def test_exact_rounds_a_reference_that_takes_only_float64():
    x = np.float32([0.1, 0.7])
    assert problem(x * np.float32(3), x, lambda x: x.view(np.float64) * 3, "exact") == ""


def test_shape_dtype_and_number_of_outputs_must_match():
    x = torch.ones(2, 1)
    assert problem(torch.ones(2), x) == "shape is (2,), expected (2, 1)"
    assert problem(x.double(), x) == "dtype is float64, expected float32"
    assert problem((x, x), x) == "returned 2 outputs, expected 1"
    assert problem(None, x)


def test_integers_match_exactly_whatever_the_rule():
    x = tensor([2**53, 2**53 + 1])
    assert problem(tensor([2**53, 2**53]), x).startswith("got 9007199254740992 at [1], expected 9007199254740993")


def test_a_masked_zero_must_be_exact():
    assert "at [2]" in problem(tensor([0.5, 0.5, 1e-44]), tensor([0, 0, -inf]), softmax, "relative")


def test_overflow_of_the_output_type_is_due_as_infinity():
    x = tensor([12.0], dtype=torch.float16)
    assert problem(x.exp(), x, torch.exp) == ""
    assert problem(tensor([100.0], dtype=torch.float16), x, torch.exp)


def test_a_fill_value_does_not_excuse_errors_elsewhere():
    assert problem(tensor([-1e9, -1e9, 0, 0]), tensor([-1e9, -1e9, 1, 2]))


def test_matmul_passes_despite_cancellation():
    x = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    assert problem(x @ x.T, x, lambda x: x @ x.T) == ""


def test_an_error_in_the_last_chunk_is_found():
    x = torch.ones(100, 1001)
    output = x.clone()
    output[99, 1000] = 2
    assert problem(output, x) == "got 2 at [99, 1000], expected 1 (1 of 100,100 values differ)"


def test_the_reference_gets_the_rounded_input_in_float64():
    seen = []
    x = tensor([0.1], dtype=torch.bfloat16)
    assert problem(x, x, lambda x: seen.append(x) or x) == ""
    assert (seen[0].dtype, seen[0].item()) == (torch.float64, 0.10009765625)


def test_mixed_precisions_are_due_in_the_references_own():
    a, b = torch.ones(2, dtype=torch.bfloat16), torch.ones(2)
    answer = expect.from_reference(torch.add, (a, b), "scaled")
    assert answer.mismatch(a + b) == ""
    assert answer.mismatch(a + a) == "dtype is bfloat16, expected float32"


@pytest.mark.parametrize("check", [torch.testing.assert_close, torch.allclose])
def test_a_custom_check_gets_the_expected_value_in_the_outputs_type(check):
    x = torch.ones(3)
    assert problem(x, x, check=check) == ""
    assert problem(2 * x, x, check=check)


def test_a_custom_check_gets_each_value_of_a_dict_in_its_own_type():
    def labelled(x):
        return {"z": x / 4, "a": x.long()}

    assert problem(labelled(torch.ones(2)), torch.ones(2), labelled, torch.testing.assert_close) == ""


def test_outputs_may_come_from_any_array_library():
    x = np.arange(6.0).reshape(2, 3)
    assert problem(pd.DataFrame(x), x, np.copy) == problem(torch.from_numpy(x), x, np.copy) == ""


def test_variants_that_share_an_output_buffer_are_still_compared():
    buffer = torch.ones(3)
    answer = expect.from_variant("first", buffer, "scaled")
    assert answer.mismatch(buffer.zero_())


@pytest.mark.parametrize(
    "change", [lambda x: x.t_(), lambda x: x.copy_(x.flip(0)), lambda x: x[0, 0].neg_(), lambda x: x.unsqueeze_(0)]
)
def test_a_fingerprint_sees_any_change(change):
    x = torch.arange(4.0).reshape(2, 2)
    before = arrays.fingerprint((x, 1))
    assert arrays.fingerprint((x.clone(), 1)) == before
    change(x)
    assert arrays.fingerprint((x, 1)) != before
