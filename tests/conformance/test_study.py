"""The cases, the references and the page, without workers."""

import re
from math import inf, nan

import pytest
from torch import tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opstudy import store
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.studies import conformance
from opstudy.studies.conformance import calls, references
from opstudy.studies.conformance.cases import OUT_OF_RANGE
from opstudy.system import machine


def findings_of(rows, variant="eager"):
    """Findings from given checks: {case: the columns of its row}."""
    checks = [{"edge_case": case.name, "variant": variant, **row} for case, row in rows.items()]
    facts = {"variants": [{"name": variant}], "cases": [], "device": "cpu", "seed": 0, "threads": 1, "processes": {}}
    tables = store.build_tables("study", variant, {"checks": checks}, facts | {"machine": machine.identity()})
    return conformance.Findings(Results(tables), list(rows))


def test_quick_has_each_operation_on_both_sides_of_each_edge_strided_and_with_gradients():
    cases = conformance.select("quick")
    assert len({case.name for case in cases}) == len(cases)
    assert len(calls.OPERATIONS) == 13
    for operation in calls.OPERATIONS:
        own = [case for case in cases if case.operation == operation]
        lengths = {int(found[1]) for case in own if (found := re.match(r"length (\d+)", case.label))}
        assert lengths >= {edge + step for edge in (16, 256, 1024, 4096) for step in (-1, 1)}
        assert {case.dtype for case in own} >= {"float32", "bfloat16", "float16", "float64"}
        assert any(not case.build()[1].is_contiguous() for case in own)
        assert any(case.backward for case in own) == (operation not in ("argsort", "random numbers"))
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
    findings = findings_of({conformance.select("smoke", ["sort"], ["float16"])[0]: row})
    assert re.findall(r'<td data-label="(\w+)">\s*<div><\w+ class="status[^>]+>([\w ]+)<', findings.matrix().html) == [
        ("float16", status)
    ]
    assert ("<pre>" in findings.failures().html) == (status in ("wrong", "crashed"))


def test_a_device_may_refuse_a_row_out_of_range_with_its_own_error():
    refused = findings_of({OUT_OF_RANGE: {"status": "error", "message": "CUDA error: device-side assert triggered"}})
    assert refused.outcomes[0].status == "right"


def test_a_compiled_failures_script_compiles_the_call():
    case = conformance.select("full", compiled=True)[0]
    script = findings_of({case: {"status": "wrong"}}, "compiled").script(case.name)
    compile(script, "repro.py", "exec")
    assert "torch.compile(call, dynamic=False, fullgraph=True, backend='inductor')" in script


def test_the_page_stays_small_and_linked_when_hundreds_of_checks_fail():
    findings = findings_of({case: {"status": "wrong", "message": "x" * 200} for case in conformance.select("smoke")})
    page = findings.failures().html
    assert len(findings.outcomes) > 400
    assert len(page) < 600_000
    assert set(re.findall(r'href="#(\w+)"', findings.matrix().html)) == set(re.findall(r'id="(\w+)"', page))
