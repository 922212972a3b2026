"""The cases, the references and the page, without workers."""

import re
from math import inf, nan

import pandas as pd
import pytest
import torch
from torch import tensor
from torch.utils._python_dispatch import TorchDispatchMode

import conformance_support as conformance
from conformance_support import Case, calls, page, references, repro, standalone
from conformance_support.cases import FLOATS, OUT_OF_RANGE
from opstudy import Results, UsageError, store
from opstudy.checking import tolerances
from opstudy.system import machine

SETTING = repro.Setting("cpu", "eager", 0, 1, "a test")
BY_NAME = {case.name: case for case in conformance.select("smoke")}
MY_ROW = Case("index_select", "int32", "mine", "tied(2, dtype=dtype), 0, torch.tensor([9])")
# torch ends every CUDA error with this advice.
CUDA_ADVICE = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
LOST = "during the call, the worker exited with code 1: the device was lost after AcceleratorError: CUDA error: "


def results_of(rows, variant="eager", device="cpu"):
    """Results from given checks: {case: the columns of its row}."""
    checked = [{"edge_case": case.name, "variant": variant, **row} for case, row in rows.items()]
    facts = {"variants": [{"name": variant}], "cases": [], "device": device, "seed": 0, "threads": 1}
    facts |= {"processes": {0: {"device_name": "a card"}}, "machine": machine.identity()}
    return Results(store.build_tables("study", variant, {"checks": checked}, facts))


def outcomes_of(rows, variant="eager", device="cpu"):
    return conformance.classify(results_of(rows, variant, device), list(rows))


def test_quick_has_each_operation_on_both_sides_of_each_edge_strided_and_with_gradients():
    cases = conformance.select("quick")
    assert len({case.name for case in cases}) == len(cases)
    assert len(calls.OPERATIONS) == 13
    for operation in calls.OPERATIONS:
        its_cases = [case for case in cases if case.operation == operation]
        lengths = {int(found[1]) for case in its_cases if (found := re.match(r"length (\d+)", case.label))}
        assert lengths >= {edge + step for edge in (16, 256, 1024, 4096) for step in (-1, 1)}
        assert {case.dtype for case in its_cases} >= {"float32", "bfloat16", "float16", "float64"}
        assert any(not case.build()[1].is_contiguous() for case in its_cases)
        assert any(case.backward for case in its_cases) == (operation not in ("argsort", "random numbers"))
    assert cases[-1] == OUT_OF_RANGE


def test_compiling_covers_each_cell_of_the_matrix():
    def cells(cases):
        return {(case.operation, case.dtype) for case in cases}

    assert cells(conformance.select("full", compiled=True)) == cells(conformance.select("full"))


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"operations": ["cumax"]}, "did you mean cummax"),
        ({"dtypes": ["half"]}, "choose from: float32"),
        ({"operations": ["bmm"], "dtypes": ["int32"]}, "no case of bmm in int32"),
        ({"extra": [Case("sortt", "int32", "mine", "")]}, "did you mean sort"),
        ({"extra": [Case("sort", "int32", "mine", "nois(3), 0")]}, "cannot be used: NameError"),
        ({"extra": [Case("sort", "int32", "mine", "tied(3, dtype=dtype)")]}, "missing a required argument: 'dim'"),
        ({"extra": [Case("sort", "int32", "mine", "torch.ones(3), 0")]}, "give it dtype=dtype"),
        ({"extra": [BY_NAME["cummax, float32, NaN"]]}, "two cases are named"),
    ],
)
def test_a_bad_selection_is_refused(options, refusal):
    with pytest.raises(UsageError, match=refusal):
        conformance.select("quick", **options)


def test_references_give_known_answers():
    values, indices = references.expected_cummax(tensor([1, 3, nan, 5, nan, 4]), -1)
    assert (values[:2].tolist(), indices.tolist()) == ([1, 3], [0, 1, 2, 2, 4, 4])
    assert references.expected_cummin(tensor([2, 2, 1, 3]), -1)[1].tolist() == [0, 1, 2, 2]
    assert references.expected_cumsum(tensor([1, 2, 3, 4, 5]), 0).tolist() == [1, 3, 6, 10, 15]
    assert references.expected_argsort(tensor([1, nan, 1, inf]), 0, True).tolist() == [1, 3, 0, 2]
    assert references.expected_safe_softmax(tensor([[-inf, -inf], [0, 0]]), -1).tolist() == [[0, 0], [0.5, 0.5]]
    assert references.expected_bmm(tensor([[[1, 2]]]), tensor([[[3], [4]]])).tolist() == [[[11]]]


@pytest.mark.parametrize("name", calls.DRAWS)
def test_each_distribution_passes_as_it_is_and_fails_when_it_is_distorted(name):
    case = next(case for case in BY_NAME.values() if (case.call, case.label) == (name, "distribution"))
    _, *arguments = case.build()
    torch.manual_seed(0)
    first, second = (calls.draw(*arguments) for _ in range(2))
    law = references.expected_draws(*arguments)
    references.check_draws((first, second) * 2, law)
    # The second keeps the range, and gives a tenth of the values the lesser of two draws.
    for distort in (torch.zeros_like, lambda x: torch.cat([x[:26].minimum(x[26:52]), x[26:]])):
        with pytest.raises(AssertionError):
            references.check_draws((distort(first), distort(second)) * 2, law)


def test_every_random_operation_that_torch_documents_is_drawn_from():
    in_place = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
    functions = "bernoulli multinomial normal poisson rand randint randn randperm"
    assert {fixed[0] for fixed in calls.DRAWS.values()} >= {*in_place.split(), *functions.split()}


@pytest.mark.slow
def test_no_reference_calls_an_operation_under_test():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    seen = set()
    for case in {case.call: case for case in conformance.select("smoke")[:-1]}.values():
        arguments = case.build()
        with Recorder():
            calls.reference(*arguments)
    assert "exp" in seen
    assert not [op for op in seen if re.search("softmax|cum|sort|topk|index_select|mm|attention|rand|normal", op)]


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ({"status": "ok"}, "right"),
        ({"status": "ok", "fallback": "aten::sort"}, "fell back"),
        ({"status": "wrong", "fallback": "aten::sort"}, "wrong"),
        ({"status": "unsupported"}, "unsupported"),
        ({"status": "error", "message": "RuntimeError: \"sort\" not implemented for 'Half'"}, "unsupported"),
        ({"status": "error", "message": "RuntimeError: index out of bounds"}, "crashed"),
        ({"status": "timeout"}, "crashed"),
    ],
)
def test_a_check_lands_in_its_cell(row, status):
    outcomes = outcomes_of({BY_NAME["sort, float16, NaN"]: row})
    cells = re.findall(r'<td data-label="(\w+)">\s*<div><a[^>]+>([\w ]+)<', page.matrix(outcomes).data)
    assert cells == [("float16", f"1 {status}")]
    assert ("<pre>" in page.failures(outcomes, SETTING).data) == (status in ("wrong", "crashed"))


@pytest.mark.parametrize(
    ("case", "status", "message", "expected"),
    [
        (OUT_OF_RANGE, "error", "CUDA error: device-side assert triggered", "right"),
        (OUT_OF_RANGE, "crashed", f"{LOST}device-side assert triggered\n{CUDA_ADVICE}", "right"),
        (OUT_OF_RANGE, "crashed", f"{LOST}an illegal memory access was encountered\n{CUDA_ADVICE}", "crashed"),
        (OUT_OF_RANGE, "crashed", "during the call, the worker was killed by SIGSEGV", "crashed"),
        (MY_ROW, "crashed", f"{LOST}device-side assert triggered", "right"),
        (BY_NAME["index_select, float32, no rows"], "crashed", f"{LOST}device-side assert triggered", "crashed"),
    ],
)
def test_a_device_may_refuse_a_row_out_of_range_with_its_own_error(case, status, message, expected):
    assert list(outcomes_of({case: {"status": status, "message": message}}, device="cuda").status) == [expected]


def test_a_script_accepts_the_same_refusal():
    def asserts(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    arguments = OUT_OF_RANGE.build()[1:]
    assert standalone.problem_with(asserts, references.expected_index_select, None, arguments, False, "cpu") == ""


@pytest.mark.parametrize(
    ("name", "device", "message", "is_known"),
    [
        ("cumsum, float16, long sum", "cuda:1", "got 2048 at [2060], expected 2061 (9 of 4,096 values differ)", True),
        ("cumsum, bfloat16, length 17, contiguous", "cuda", "got -1.5 at [0, 16], expected -1.25 (1 of 51", True),
        ("cumsum, float16, long sum", "cuda", "got nan at [2060], expected 2061 (9 of 4,096 values differ)", False),
        ("cumsum, float16, long sum", "cuda", "dtype is float32, expected float16", False),
        ("cumsum, float16, long sum", "hpu", "got 2048 at [2060], expected 2061", False),
        ("cumsum, float32, long sum", "cuda", "got 2048 at [2060], expected 2061", False),
        ("cumsum, float16, NaN and infinities", "cuda", "got 0 at [0, 0], expected 1", False),
    ],
)
def test_a_fault_that_is_known_upstream_stays_wrong_and_names_its_source(name, device, message, is_known):
    outcomes = outcomes_of({BY_NAME[name]: {"status": "wrong", "message": message}}, device=device)
    assert list(outcomes.status) == ["wrong"]
    assert ("github.com/pytorch/pytorch/issues/180150" in page.failures(outcomes, SETTING).data) == is_known
    assert ("known upstream" in page.matrix(outcomes).data) == is_known
    assert ("known upstream" in conformance.conclusion(outcomes)) == is_known


def test_the_conclusion_is_one_sentence_that_counts_every_check():
    eager = {case: {"status": "ok"} for case in BY_NAME.values() if case.label == "17 falling"}
    eager[BY_NAME["cummax, float32, NaN"]] = {"status": "ok", "fallback": "aten::cummax"}
    compiled = {BY_NAME["rand, bfloat16, distribution"]: {"status": "wrong"}}
    assert conformance.conclusion(pd.concat([outcomes_of(eager), outcomes_of(compiled, "compiled")])) == (
        "Of 14 checks on cpu, 1 is wrong (random numbers when compiled), 1 fell back (cummax) and 12 are right."
    )


def test_a_compiled_failures_script_compiles_the_call_on_the_device_that_failed():
    case = conformance.select("full", compiled=True)[0]
    results = results_of({case: {"status": "wrong"}}, "compiled", "cuda:1")
    script = repro.script_for(conformance.classify(results, [case]), repro.Setting.of(results))
    compile(script, "repro.py", "exec")
    assert "torch.compile(call, dynamic=False, fullgraph=True, backend='inductor')" in script
    assert "torch.cuda.set_device(1)" in script
    assert "# Seen with: a card, " in script


def test_the_page_stays_small_and_linked_when_hundreds_of_checks_fail():
    outcomes = outcomes_of({case: {"status": "wrong", "message": "x" * 200} for case in BY_NAME.values()})
    failures = page.failures(outcomes, SETTING).data
    assert len(outcomes) > 400
    assert len(failures) < 600_000
    assert set(re.findall(r'href="#(\w+)"', page.matrix(outcomes).data)) == set(re.findall(r'id="(\w+)"', failures))


def test_scripts_have_the_tolerances_of_the_study():
    assert set(repro.TOLERANCES) == set(FLOATS)
    for dtype, in_scripts in repro.TOLERANCES.items():
        precision = tolerances._PRECISIONS[dtype]
        assert in_scripts == (precision.relative, precision.scaled, precision.floor)
