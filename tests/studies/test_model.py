"""The model study: finding a model's calls, swapping them, and what it concludes."""

import collections
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import opstudy
from model_support import answers, profiling, steps
from model_support.swapping import Call, rerouted, swapped
from opstudy import cli

ROWS = Call("softmax", "2x3", "float32", -1, False)
X = torch.arange(6.0).reshape(2, 3)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


def profiled(function, step=steps.without_gradients):
    rows = profiling.profile(step, Applies(function), [X])["operators"]
    readings = pd.DataFrame({"worker": [0, 1], "probe_operators": [rows, rows]})
    return profiling.operators_of(SimpleNamespace(summary=pd.DataFrame({"status": ["ok"]}), readings=readings))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: torch.softmax(x, 1),
        lambda x: torch.softmax(input=x, dim=-1),
        lambda x: x.softmax(dim=1),
        lambda x: functional.softmax(x.half(), -1, dtype=torch.float32),
        nn.Softmax(-1),
    ],
)
def test_every_spelling_of_softmax_is_swapped(spelling):
    assert swapped(spelling, {ROWS: torch.cumsum})(X).equal(X.cumsum(-1))
    assert spelling(X).sum().item() == pytest.approx(2)


def test_other_calls_are_left_to_torch_and_a_variant_may_call_it():
    def step(x):
        return x.softmax(0), x.softmax(1), x[0, 0].softmax(0), torch.softmax(x, 1, out=x.clone()), x.cummax(1).values

    swaps = {ROWS: lambda x, dim: 2 * torch.softmax(x, dim)}
    swaps[ROWS._replace(operation="cummax")] = lambda x, dim: (-x, x.long())
    expected = [*step(X)]
    expected[1], expected[4] = 2 * expected[1], -X
    torch.testing.assert_close(swapped(step, swaps)(X), expected)


def test_torch_is_restored_after_an_error():
    before = torch.softmax, torch.Tensor.cummax
    with pytest.raises(IndexError), rerouted({}.get):
        X.softmax(5)
    assert (torch.softmax, torch.Tensor.cummax) == before


@pytest.mark.parametrize("backward", [False, True])
def test_the_profile_finds_each_call_and_its_own_operators(backward):
    def with_backward(*arguments):
        return steps.forward(*arguments).sum().backward()

    step = with_backward if backward else steps.without_gradients
    operators = profiled(lambda x: (x.long().cummax(0).values * x).softmax(1).log_softmax(1), step)
    calls = {Call(*row) for row in profiling.calls_in(operators)[list(Call._fields)].itertuples(index=False)}
    assert calls == {ROWS._replace(backward=backward), Call("cummax", "2x3", "int64", -2, False)}
    parts = operators.groupby("operator").part.agg(set)
    assert (parts["_softmax"], parts["_log_softmax"], parts["mul"]) == ({"softmax"}, *[{profiling.OTHER}] * 2)
    assert parts.get("_softmax_backward_data") == ({"softmax"} if backward else None)
    assert profiling.shares(operators, ["part"]).share.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("function", "part"),
    [
        (torch.relu, profiling.OTHER),
        (lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3), profiling.FUSED),
        (lambda x: functional.scaled_dot_product_attention(x, x, x), profiling.FUSED),
        (lambda x: torch.special.softmax(x, -1), profiling.OUT_OF_REACH),
    ],
)
def test_a_model_with_nothing_to_swap_is_shown_why(function, part):
    operators = profiled(function)
    assert profiling.calls_in(operators).empty
    assert set(operators.part) == {profiling.OTHER, part}


def test_shares_have_the_librarys_interval():
    operators = pd.DataFrame({"part": "a", "worker": [0, 0, 1, 2], "share": [0.1, 0.1, 0.22, 0.25]})
    (row,) = profiling.shares(operators, ["part"]).to_numpy()
    assert list(row[1:]) == pytest.approx(opstudy.interval([0.2, 0.22, 0.25]).tolist())


@pytest.mark.parametrize(
    ("most", "step", "rivals", "is_evidence", "start"),
    [
        (None, None, [], True, "There is nothing to swap"),
        (1.3, {"verdict": "faster"}, ["faster"], True, "Worth it"),
        (1.3, {"verdict": "same"}, ["faster"], True, "Not worth it"),
        (1.3, {"verdict": "unclear"}, ["faster"], True, "This run cannot tell"),
        (1.02, {"verdict": "unclear"}, ["faster"], True, "Not worth it"),
        (1.02, {"verdict": "unclear"}, ["faster"], False, "This run cannot tell"),
        (1.3, {"status": "wrong"}, ["faster"], True, "Do not swap yet"),
        (1.3, None, ["same", "slower"], True, "Not worth it"),
        (1.3, None, ["unclear", "slower"], True, "This run cannot tell"),
        (1.3, None, [], True, "This run cannot tell"),
    ],
)
def test_the_answer_claims_no_more_than_was_measured(most, step, rivals, is_evidence, start):
    ratio = dict.fromkeys(["speedup", "speedup_low", "speedup_high"], most)
    ceiling = pd.DataFrame([ratio | {"share": 0.1}] if most else [])
    gain = pd.DataFrame([ratio | {"status": "ok", "over_status": "ok"} | step]) if step else None
    races = pd.DataFrame({"verdict": rivals})
    assert answers.answer(ceiling, gain, races, is_evidence).startswith(start)


def test_a_builder_gives_its_inputs_in_any_form():
    module = Applies(torch.neg)
    for inputs in (X, (X,), {"x": X}, collections.UserDict(x=X)):
        assert steps.without_gradients(*steps.arguments_from(lambda given=inputs: (module, given))).equal(-X)
    with pytest.raises(opstudy.UsageError, match="must return two things"):
        steps.arguments_from(lambda: module)


@pytest.mark.parametrize("name", ["build", "models.py:build", "a/b:build", "no_such_module:build"])
def test_a_builder_that_names_nothing_is_refused(name):
    with pytest.raises(opstudy.UsageError, match="builder"):
        steps.require_builder(name)


@pytest.mark.extras
@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
def test_the_study_races_the_default_model_at_its_shapes(backward, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "model", "--preset", "smoke", "--run", "r", "-p", f"backward={backward}"]) == 0
    rows = opstudy.load("r").summary
    shapes = rows.dropna(subset="case_shape").groupby("experiment").case_shape.agg(set).to_dict()
    assert shapes == {"softmax with backward" if backward else "softmax": {"1x4x256x256"}, "cummax": {"1x256"}}
    assert set(rows[rows.variant.isin(["as written", "swapped", "opstudy"])].status) == {"ok"}
    ways = rows.query("experiment == 'one step'").set_index("variant")
    assert set(ways.index) >= {"bfloat16 autocast", "model, Fortran order"}
    assert ("inference mode" in ways.index) != backward
    assert ways.seconds.notna().all() and ways.max_error["bfloat16 autocast"] > ways.max_error["model, Fortran order"]
    assert "This run cannot tell" in Path("reports/r/index.html").read_text()


@pytest.mark.extras
@pytest.mark.slow
def test_the_study_takes_a_hugging_face_model_and_goes_on_when_there_is_nothing_to_swap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_models.py").write_text(
        "import torch, transformers\n"
        "def build():\n"
        "    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)\n"
        "    return transformers.GPT2LMHeadModel(config), {'input_ids': torch.randint(64, (2, 16))}\n"
    )
    assert cli.main(["report", "model", "--preset", "smoke", "--run", "r", "-p", "builder=my_models:build"]) == 0
    page = Path("reports/r/index.html").read_text()
    assert "There is nothing to swap" in page
    assert ">fused attention<" in Path("reports/r/model.html").read_text()
    statuses = opstudy.load("r").select("one step").set_index("variant").status
    assert set(statuses[["as written", "inference mode", "model, Fortran order"]]) == {"ok"}
