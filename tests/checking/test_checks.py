import gc
import weakref
from collections import deque
from dataclasses import make_dataclass
from math import inf, nan
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import tensor

from opstudy.calling import trees
from opstudy.calling.effects import Result
from opstudy.checking.judge import Judge
from opstudy.job import Job, PackedVariant
from opstudy.sending.pickling import pack
from opstudy.spec import RULES
from opstudy.system.devices import Device

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def softmax(x):
    return torch.softmax(x, -1)


def judge(arguments, reference, check):
    job = Job({"it": None}, [], b"", pack(reference, ""), pack(check, ""), False, True, None, "cpu", {}, 0, 1, 1)
    job.variants["it"] = PackedVariant(b"")
    return Judge(job, None, Device("cpu"), arguments, 0)


def problem_for(judged, output):
    outcome = judged.outcome("it", Result(output), call_again=lambda *_: Result(judged.answer.result.output))
    assert outcome.status in ("ok", "wrong"), outcome
    if outcome.status == "ok":
        return ""
    return outcome.message.removeprefix("disagrees with first: ").partition(". I")[0]


def problem(output, x, reference=torch.clone, check="scaled"):
    judged = judge(x if type(x) is tuple else (x,), reference, check)
    judged.run_reference()
    return problem_for(judged, output)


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
    x = tensor([0.1], dtype=torch.bfloat16)
    assert problem(("torch.float64", (0.10009765625).hex()), x, lambda x: (str(x.dtype), x.item().hex())) == ""


def test_mixed_precisions_are_due_in_the_references_own():
    a, b = torch.ones(2, dtype=torch.bfloat16), torch.ones(2)
    assert problem(a + b, (a, b), torch.add) == ""
    assert problem(a + a, (a, b), torch.add) == "dtype is bfloat16, expected float32"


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
    judged = judge((), None, "scaled")
    judged.accept("first", Result(buffer))
    assert problem_for(judged, buffer.zero_())


@pytest.mark.parametrize(
    "change", [lambda x: x.t_(), lambda x: x.copy_(x.flip(0)), lambda x: x[0, 0].neg_(), lambda x: x.unsqueeze_(0)]
)
def test_a_fingerprint_sees_any_change(change):
    x = torch.arange(4.0).reshape(2, 2)
    before = trees.fingerprint((x, 1))
    assert trees.fingerprint((x.clone(), 1)) == before
    change(x)
    assert trees.fingerprint((x, 1)) != before


def against(expected, actual, check="scaled"):
    judged = judge((), None, check)
    judged.accept("first", Result(expected))
    return problem_for(judged, actual)


Pair = make_dataclass("Pair", ["values", "indices"], frozen=True, slots=True)


class Registered:
    def __init__(self, values, indices):
        self.held = [values, indices]


torch.utils._pytree.register_pytree_node(Registered, lambda x: (x.held, None), lambda held, _: Registered(*held))


@pytest.mark.parametrize(
    "box", [Pair, Registered, lambda a, b: SimpleNamespace(a=a, b=b), lambda a, b: {"x": deque([a, Pair(b, None)])}]
)
def test_containers_are_compared_field_by_field(box):
    x = torch.rand(3)
    assert problem(box(x * 2, x.long()), x, lambda x: box(x * 2, x.long())) == ""
    assert "output 2 of" in problem(box(x * 2, x.long() + 1), x, lambda x: box(x * 2, x.long()))
    widened = trees.rebuilt(box(x, x), lambda leaf: leaf if leaf is None else leaf.double())
    assert type(widened) is type(box(x, x)) and trees.leaves(widened)[0].dtype == torch.float64


def test_fields_are_matched_by_name_at_any_depth():
    assert against(Pair(1, 2), {"indices": 2, "values": 1}) == against(Pair(1, 2), (1, 2)) == ""
    assert against(Pair(1, 2), Pair(1, 3)).startswith("output 2 of 2 (indices): got 3")
    assert against([{"a": 1}], [{"b": 1}]) == "returned the keys ['b'], expected ['a']"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "scipy"])
def test_sparse_arrays_are_compared_without_being_made_dense(layout):
    def sparse(places, values):
        if layout == "scipy":
            return pytest.importorskip("scipy.sparse").csr_array((values, places), (10**6, 10**6))
        return getattr(torch.sparse_coo_tensor(places, values, (10**6, 10**6)), f"to_sparse_{layout}")()

    x = sparse(([5, 999_999], [7, 3]), [1.0, 2.0])
    assert problem(sparse(([999_999, 5, 5, 0], [3, 7, 7, 0]), [2.0, 0.5, 0.5, 0.0]), x, lambda x: x * 1) == ""
    assert against(x, sparse(([5], [7]), [1.0])).startswith("got 0 at [999999, 3], expected 2")
    assert trees.fingerprint(x) != trees.fingerprint(x * 2)
    assert trees.byte_count(x) < 100


@pytest.mark.filterwarnings("ignore")
def test_sparse_dense_and_nested_tensors_are_compared_by_their_values():
    x = tensor([[0.0, 1], [0, 0], [2, 3]])
    assert against(x, x.to_sparse()) == against(x.to_sparse(1), x) == ""
    assert "at [2, 0]" in against(x.to_sparse(1), (x * tensor([2, 1])).to_sparse())
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert problem(ragged * 2, ragged, lambda x: x * 2) == ""
    assert against(ragged, ragged * 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", sorted({each for each in vars(torch).values() if type(each) is torch.dtype}, key=str))
def test_every_dtype_can_be_checked(dtype):
    def filled(byte):
        if "qint" in str(dtype) or "quint" in str(dtype):
            return torch.quantize_per_tensor(torch.full((16,), float(byte > 1)), 1.0, 0, dtype)
        return torch.full((16,), byte, dtype=torch.uint8).view(dtype)

    x, other = filled(0), filled(1 if dtype == torch.bool else 60)
    assert problem(other, other, lambda x: x) == ""
    assert problem(x, other, lambda x: x)
    assert trees.fingerprint(x) != trees.fingerprint(other)
    assert str(dtype).removeprefix("torch.") in trees.describe((x,))


@pytest.mark.parametrize("check", ["relative", "scaled"])
@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_float8_may_be_one_step_off(name, check):
    dtype = getattr(torch, f"float8_{name}")
    x = torch.linspace(0.5, 7, 100).to(dtype)
    right = x.float().exp().to(dtype)  # some overflow
    assert problem(right, x, torch.exp, check) == ""
    assert against(x, (x.view(torch.uint8) + 1).view(dtype), check) == ""
    assert against(x, (x.view(torch.uint8) + 4).view(dtype), check)


def test_the_labels_of_pandas_objects_count():
    series = pd.Series([1.0, 2.0], ["a", "b"])
    assert against(series, series + 1e-14) == against(series, series.to_numpy()) == ""
    assert "its index differ: got ['c'] at position 1, expected ['b']" in against(series, series.set_axis(["a", "c"]))
    assert "its columns differ" in against(series.to_frame("x"), series.to_frame("y"))


def test_each_column_of_a_frame_has_its_own_dtype_and_tolerance():
    counts, names = pd.array([2**53 + 1, None], "Int64"), pd.array(["a", None], "string")
    frame = pd.DataFrame({"x": [0.1, nan], "n": counts, "name": names, "day": pd.to_datetime(["2024-01-02", None])})
    assert against(frame, frame.assign(x=frame.x + 1e-15)) == ""
    assert against(frame, frame.assign(n=counts - 1)).startswith("column 'n'")
    assert against(frame, frame.assign(name=names[::-1])).startswith("column 'name'")
    assert against(frame, frame.astype({"x": "float32"})) == "column 'x': dtype is float32, expected float64"
    assert trees.fingerprint(frame) == trees.fingerprint(frame.copy()) != trees.fingerprint(frame.assign(x=0.0))


def test_a_walk_keeps_nothing_alive():
    """A backward pass walks its output in every timed call, and would seem to leak."""
    gc.disable()
    try:
        output = (torch.ones(3),)
        watched = weakref.ref(output[0])
        trees.leaves(output)
        del output
        assert watched() is None
    finally:
        gc.enable()
