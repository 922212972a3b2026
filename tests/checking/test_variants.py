"""Modules, compiled functions, and functions that work in place or draw random numbers.

A worker is slow to start, so most of these run its code in this process.
"""

import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opstudy
from opstudy import Pool, UsageError, Variant, grid, ops
from opstudy.calling import calls
from opstudy.calling.case import BuiltCase
from opstudy.calling.inputs import Context
from opstudy.show import snippets
from opstudy.spec import PRESETS
from opstudy.stages import timing_stage
from opstudy.system.devices import Device
from opstudy.timing import timer as timing


def statuses(rows):
    return " ".join(rows.status)


class Norm(nn.Module):
    def __init__(self, use=lambda weight: weight, name="weight"):
        super().__init__()
        self.use, self.name = use, name
        self.register_parameter(name, nn.Parameter(torch.linspace(1, 2, 8)))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.use(getattr(self, self.name))


def seeded(build):
    torch.manual_seed(0)
    return build()


@pytest.mark.parametrize("reference", [None, Norm()])
def test_the_gradients_of_a_modules_parameters_are_checked(run, reference):
    variants = {
        "right": Norm(),
        "renamed": Norm(name="scale"),
        "method": Norm().forward,
        "built": Variant(prepare=lambda x: Norm()),
        "detached": Norm(torch.detach),
        "frozen": Norm().requires_grad_(False),
        "doubled": Norm(lambda weight: 2 * weight - weight.detach()),
    }
    rows = run(variants, backward=True, reference=reference)
    assert statuses(rows) == "ok ok ok ok wrong wrong wrong"
    assert "no gradient for `weight`" in rows.message["detached"]
    assert "gradient for `weight`: got" in rows.message["doubled"]


def test_a_plain_reference_leaves_the_parameters_to_the_first_module(run):
    def reference(x):
        return F.rms_norm(x, (8,), torch.linspace(1, 2, 8).to(x.dtype), 1e-6)

    rows = run({"right": Norm(), "twin": Norm(), "detached": Norm(torch.detach)}, backward=True, reference=reference)
    assert statuses(rows) == "ok ok wrong"
    assert "gradients are not checked" in rows.message["right"]
    assert rows.message["detached"] == "disagrees with right: no gradient for `weight`"


def test_a_baseline_that_detaches_its_weight_says_so(run):
    rows = run({"detached": Norm(torch.detach), "right": Norm()}, backward=True)
    assert "no gradient reaches `weight`" in rows.message["detached"]
    assert "a gradient for `weight`, expected none" in rows.message["right"]


@pytest.mark.parametrize("has_reference", [False, True])
def test_the_gradients_of_a_module_that_a_function_closes_over_are_checked(run, has_reference):
    modules = {"right": Norm(), "twin": Norm(), "doubled": Norm(lambda weight: 2 * weight - weight.detach())}
    variants = {name: lambda x, name=name: modules[name](x) for name in modules} | {"itself": Norm()}
    rows = run(variants, backward=True, reference=variants["right"] if has_reference else None)
    assert statuses(rows) == "ok ok wrong ok"
    assert "gradient for `weight`: got" in rows.message["doubled"]


def test_fused_parameters_are_said_to_be_unchecked(run):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.halves = nn.ParameterList(torch.linspace(1, 2, 8).split(4))

        def forward(self, x):
            return F.rms_norm(x, (8,), torch.cat([*self.halves]), 1e-6)

    rows = run({"whole": Norm(), "halves": Halves()}, backward=True)
    assert statuses(rows) == "ok ok"
    assert "timed and not checked" in rows.message["halves"]


def test_every_timed_call_computes_the_weights_gradient(run):
    def counting(x):
        norm = Norm()
        norm.forwards, norm.gradients = [], []
        norm.register_forward_hook(lambda *_: norm.forwards.append(1))
        norm.weight.register_hook(lambda _: norm.gradients.append(1))
        sys.counted_norm = norm
        return norm

    run({"norm": Variant(prepare=counting)}, backward=True)
    norm = vars(sys).pop("counted_norm")
    assert len(norm.gradients) == len(norm.forwards) > 5
    assert norm.weight.grad is None


@pytest.mark.parametrize("sparse", [False, True])
def test_a_module_takes_integer_inputs(run, sparse):
    table = nn.Embedding(10, 4, sparse=sparse)
    rows = run({"table": table}, lambda: (torch.tensor([1, 3, 1]),), reference=table, backward=True)
    assert rows.message["table"] == "matches the reference"


def test_a_module_among_the_arguments_has_its_gradients_checked(run):
    variants = {"call": lambda table, rows: table(rows), "halved": lambda t, rows: (t(rows) + t(rows).detach()) / 2}
    rows = run(variants, lambda: (nn.Embedding(9, 4), torch.arange(3)), reference=variants["call"], backward=True)
    assert statuses(rows) == "ok wrong"


def test_a_module_is_moved_to_the_device_as_a_variant_and_as_an_argument(monkeypatch):
    def capture(job, *_):
        raise LookupError(job)

    monkeypatch.setattr(timing_stage, "start_interpreters", capture)
    with pytest.raises(LookupError) as stopped:
        opstudy.compare({"norm": Norm()}, setup=lambda: (Norm(), torch.ones(8)))
    job, device = stopped.value.args[0], Device("meta", backend=torch.cpu)
    case = BuiltCase(Context(job, device, lambda *_: None), job.tasks[0])
    case.build("norm")
    assert case.calls["norm"].function.weight.is_meta and case.inputs.on_device[0].weight.is_meta
    assert case.inputs.on_host[0].weight.is_cpu


def test_a_forward_pass_says_whether_it_records_a_graph(run):
    def says_its_mode(x):
        assert torch.is_inference_mode_enabled()
        return Norm()(x)

    assert list(run({"module": Norm(), "plain": lambda x: Norm()(x).detach()}).records_graph) == [True, False]
    assert "records a graph" in repr(run.results)
    rows = run({"module": Norm(), "asks": says_its_mode}, inference=True, reference=Norm())
    assert statuses(rows) == "ok ok"
    assert not rows.records_graph.any()
    assert "inference mode" in " ".join(repr(run.results).split())


@pytest.mark.parametrize("backward", [False, True])
def test_autocast_is_checked_to_its_own_precision(run, backward):
    layer = seeded(lambda: nn.Linear(8, 8))
    variants = {
        "float32": layer,
        "autocast": Variant(layer, autocast=torch.bfloat16),
        "other weights": Variant(nn.Linear(8, 8), autocast="bfloat16"),
    }
    rows = run(variants, reference=layer, backward=backward)
    assert statuses(rows) == "ok ok wrong"
    assert "bfloat16's tolerance" in rows.message["autocast"]
    assert calls.with_autocast(layer, "cpu", "bfloat16")(torch.ones(8)).dtype == torch.bfloat16


def sort_unsorted(x):
    assert (np.diff(x) < 0).any() and x.strides == (16,)
    x.sort()


@pytest.mark.parametrize("reference", [None, np.sort, np.ndarray.sort])
def test_a_function_that_works_in_place_gets_fresh_input_on_every_call(run, reference):
    variants = {
        "copy": np.sort,
        "in place": Variant(sort_unsorted, mutates=True),
        "does nothing": Variant(lambda x: None, mutates=True),
        "undeclared": lambda values: values.sort(),
    }
    rows = run(variants, lambda: (np.random.rand(200)[::2],), reference=reference)
    assert statuses(rows) == "ok ok wrong wrong"
    assert rows.message["undeclared"] == "changed its input `values`. If it is meant to, give it mutates=True"


def test_the_copying_is_left_out_of_the_time(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        return lambda arguments: clock.append(clock.pop() + seconds) or arguments

    monkeypatch.setattr("opstudy.system.clock.now", lambda: clock[0])
    call = calls.Call(taking(1e-5), [(1,)], fresh_arguments=taking(1e-3))
    timer = timing.Timer({"it": call}, PRESETS["smoke"], Device("cpu"), str)
    timer.warm_up("it", 1e-5)
    assert timer._block("it").seconds == pytest.approx(1e-5)


def test_a_function_that_works_in_place_has_a_gradient(run):
    variants = {"relu": torch.relu, "relu_": Variant(torch.relu_, mutates=True)}
    assert statuses(run(variants, reference=torch.relu, backward=True)) == "ok ok"


def after_one_step():
    model = nn.Linear(8, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    x = torch.randn(4, 8)
    model(x).square().sum().backward()
    optimizer.step()
    return model, optimizer, x


def step(model, optimizer, x):
    assert all(state["step"] == 1 for state in optimizer.state.values())
    optimizer.step()


def train(model, optimizer, x, steps=1):
    optimizer.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    for _ in range(steps):
        optimizer.step()
    return loss.detach()


@pytest.mark.slow  # an optimizer imports the compiler
@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize(("right", "wrong"), [(step, lambda *_: None), (train, lambda *given: train(*given, 2))])
def test_an_optimizers_step_is_checked_by_the_weights_it_leaves(run, right, wrong, has_reference):
    variants = {name: Variant(each, mutates=True) for name, each in {"a": right, "b": right, "wrong": wrong}.items()}
    rows = run(variants | {"undeclared": right}, after_one_step, reference=right if has_reference else None)
    assert statuses(rows) == "ok ok wrong wrong"
    assert "changed its input `model`" in rows.message["undeclared"]


def noisy(x):
    return x + torch.randn_like(x)


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("function", [lambda x: F.dropout(x, 0.5), nn.Dropout(), noisy])
def test_a_random_function_is_checked_under_one_seed(run, function, has_reference):
    variants = {"a": function, "b": function, "other draws": lambda x: function(x.flip(0)).flip(0), "none": torch.clone}
    rows = run(variants, reference=function if has_reference else None)
    assert statuses(rows) == "ok ok wrong wrong"
    assert "random" in rows.message["other draws"] and "check=" in rows.message["other draws"]
    assert "random" not in rows.message["none"]


def test_a_function_that_no_seed_reaches_is_called_random_and_can_be_timed(run):
    variants = {"own generator": lambda x: np.random.default_rng().random(1000)}
    assert "Its output is random" in run(variants).message.iloc[0]
    assert run(variants, check=lambda actual, _: 0.4 < actual.mean() < 0.6).seconds.iloc[0] > 0


def test_the_reference_is_right_though_its_epsilon_follows_the_dtype(run):
    def norm(x):
        return F.rms_norm(x, (8,))

    rows = run({"itself": norm, "zeros": torch.zeros_like}, lambda: (torch.randn(4, 8) / 1000,), reference=norm)
    assert statuses(rows) == "ok wrong"


def test_a_mismatch_that_tf32_explains_says_so(run, monkeypatch):
    monkeypatch.setattr(sys, "uses_tf32", {"matmul": True}, raising=False)
    monkeypatch.setattr(Device, "tf32", lambda _: dict(sys.uses_tf32))
    monkeypatch.setattr(Device, "set_tf32", lambda _, settings: sys.uses_tf32.update(settings))
    rows = run({"it": lambda x: x.half().float() if sys.uses_tf32["matmul"] else x + 0}, reference=torch.clone)
    assert "It is right with TF32 off" in rows.message["it"]


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    scale: float


def test_containers_and_labels_are_inputs_too(run):
    def relabel(batch, series):
        series.index += 1

    variants = {"right": lambda batch, _: batch.x * batch.scale, "changes": lambda batch, _: batch.x.mul_(2)}
    options = {"setup": lambda: (Batch(torch.ones(3), 2.0), pd.Series([1.0])), "reference": variants["right"]}
    rows = run(variants | {"relabels": relabel}, **options)
    assert statuses(rows) == "ok wrong wrong"
    assert "`batch`" in rows.message["changes"] and "`series`" in rows.message["relabels"]
    assert statuses(run({"right": variants["right"]}, **options, backward=True)) == "ok"


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_product_of_sparse_matrices_stays_sparse(run):
    def setup():
        places = torch.randint(300_000, (2, 50)).repeat(1, 2)
        return (torch.sparse_coo_tensor(torch.cat([places, places.flip(0)], 1), torch.rand(200), (300_000,) * 2),)

    variants = {"square": lambda a: torch.sparse.mm(a, a), "twice": lambda a: 2 * torch.sparse.mm(a, a)}
    assert statuses(run(variants, setup, reference=variants["square"], edge_cases={"edge": setup()})) == "ok wrong"
    assert "sparse" in run.results.checks.input[0]
    rows = run({"twice": lambda a: 2 * a}, setup, reference=lambda a: a + a, backward=True)
    assert rows.message["twice"] == "matches the reference"


def test_cases_take_dtypes_and_tuples_and_the_device_may_be_torchs(run):
    def setup(shape, dtype):
        assert type(shape) is tuple
        return torch.ones(shape, dtype=dtype)

    cases = grid(shape=[(2, 3), (4,)], dtype=[torch.float16, torch.int8])
    rows = run({"neg": torch.neg}, setup, cases=cases, device=torch.device("cpu"))
    assert statuses(rows) == "ok ok ok ok"
    assert (list(rows.case_shape), list(rows.case_dtype)) == (["2x3", "2x3", "4", "4"], ["float16", "int8"] * 2)
    assert len(run.results.select(where={"shape": (2, 3), "dtype": torch.int8})) == 1
    opstudy.Study("mine", device=torch.device("cpu")).plan(ops.cummax, [{"shape": (2, 3), "dtype": torch.int32}])
    assert ops.cummax.setup((2, 3), dtype=torch.int32)[0].dtype == torch.int32


def compare_cases(op, **case):
    return opstudy.compare({}, op=op, cases=[{"shape": "4x4", **case}])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: compare_cases(ops.corner_pooling, direction="reverse"), "did you mean reversed"),
        (lambda: compare_cases(ops.safe_softmax, mask="pad"), "unknown mask"),
        (lambda: compare_cases(ops.cummax, values="sign"), "unknown values"),
        (lambda: compare_cases(ops.cummax, shape=(4, [4])), "a tuple of those"),
        (lambda: Variant(abs, paste=abs), "paste must be text"),
        (lambda: Variant(abs, mutates="no"), "True or False"),
        (lambda: Variant(abs, env="A=1"), "env must be a dict"),
        (lambda: Variant(abs, needs=[np]), "list of names"),
        (lambda: Variant(abs, python=3.11), "path of an interpreter"),
        (lambda: Variant(abs, autocast=True), "bfloat16, float16"),
        (lambda: opstudy.compare({"a": nn.ReLU}), "not its class"),
        (lambda: opstudy.compare({"a": Variant(abs, devices=["gpu"])}), "unknown device"),
        (lambda: opstudy.compare({"a": abs}, backward="false"), "True or False"),
        (lambda: opstudy.compare({"a": abs}, backward=True, inference=True), "cannot go with"),
        (lambda: opstudy.compare({"a": abs}, edge_cases={"e": opstudy.EdgeCase((1,), check="exakt")}), "exact"),
        (lambda: opstudy.compiled(abs, fulgraph=True), "did you mean fullgraph"),
        (lambda: opstudy.compiled(Variant(prepare=abs)), "no prepare step"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_measured(monkeypatch, mistake, message):
    monkeypatch.delattr(timing_stage, "start_interpreters")
    with pytest.raises(UsageError, match=message):
        mistake()


def smooth(x):
    return x.sin().cos()


def broken(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def only_compiled(x):
    return smooth(x) + (0 if torch.compiler.is_compiling() else 1)


@pytest.fixture
def low_limit():
    from torch._dynamo import config

    with config.patch(cache_size_limit=3):
        yield


def traced(function, **options):
    """Dynamo's part is what is recorded, and this back end takes no time."""
    return opstudy.compiled(function, backend="eager", **options)


@pytest.mark.slow
def test_compiling_is_recorded_with_its_breaks_and_eager_runs(run, low_limit):
    seen = []

    def recompiles(x):
        seen.append(len(seen))  # dynamo guards on the length
        return smooth(x)

    variants = {
        "eager": smooth,
        "whole": traced(only_compiled),
        "again": traced(only_compiled, fullgraph=True),
        "broken": traced(broken),
        "refused": traced(broken, fullgraph=True),
        "disabled": traced(smooth, disable=True),
        "recompiles": traced(recompiles),
    }
    rows = run(variants)
    assert statuses(rows) == "ok ok ok ok error ok ok"
    assert list(rows.index[rows.ran_eagerly]) == ["disabled", "recompiles"]
    assert list(rows.index[rows.recompiles > 0]) == ["recompiles"]
    assert list(rows.graph_breaks[["whole", "again", "broken"]]) == [0, 0, 1]
    assert "graph_break" in rows.graph_break_reasons["broken"]
    assert rows.compile_seconds["whole"] > 0 and np.isnan(rows.compile_seconds["eager"])
    assert "1 graph break" in repr(run.results) and "ran eagerly" in repr(run.results)


@pytest.mark.slow
def test_no_number_of_shapes_turns_a_compiled_variant_dynamic_or_eager(run, low_limit):
    def static_only(graph, inputs):
        assert all(isinstance(each, torch.Tensor) for each in inputs)
        return graph

    variants = {"eager": smooth, "compiled": opstudy.compiled(only_compiled, backend=static_only)}
    rows = run(variants, lambda n: (torch.ones(n),), cases=grid(n=range(2, 6)))
    assert set(rows.status) == {"ok"} and not rows.ran_eagerly.any()
    rows = run(variants, lambda: (Pool(torch.ones(n) for n in range(2, 6)),))
    assert set(rows.status) == {"ok"} and not rows.ran_eagerly.any()


@pytest.mark.slow
def test_a_compiled_variant_may_be_a_module_under_autocast_or_work_in_place(run):
    variants = {"eager": Norm(), "compiled": traced(Norm()), "detached": traced(Norm(torch.detach))}
    variants["autocast"] = traced(Variant(Norm(), autocast=torch.bfloat16))
    variants["through AOT"] = opstudy.compiled(Norm(), backend="aot_eager")
    assert statuses(run(variants, backward=True)) == "ok ok wrong ok ok"
    in_place = traced(Variant(lambda x: x.relu_(), mutates=True))
    assert statuses(run({"relu": torch.relu, "relu_": in_place}, inference=True)) == "ok ok"
    with pytest.raises(UsageError, match="refuses these options"):
        opstudy.compiled(smooth, mode="fastest")


def test_a_paste_is_true_to_the_options(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic=None, backend=None: (function, dynamic, backend))
    exec(snippets.paste(traced(smooth, dynamic=True)), pasted := {})
    assert pasted["smooth"][1:] == (True, "eager")
    assert snippets.paste(opstudy.compiled(smooth, backend=lambda graph, _: graph)) == ""
    assert "torch.bfloat16" in snippets.paste(Variant(smooth, autocast=torch.bfloat16))


DIGEST = """
import torch, opstudy
from opstudy.reuse.digest import digest

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def forward(self, x):
        return self.layers(x)

torch.manual_seed(0)
block = Block()
variants = [opstudy.Variant(block, **each) for each in ({}, {"mutates": True}, {"autocast": torch.float16})]
variants += [opstudy.Variant(Block()), opstudy.compiled(block), opstudy.compiled(block, fullgraph=True)]
print(*(digest(variant, []) for variant in variants))
"""


@pytest.mark.slow
@pytest.mark.extras
def test_a_modules_digest_is_the_same_in_every_run_and_follows_its_settings():
    first, second = (subprocess.check_output([sys.executable, "-c", DIGEST]).split() for _ in range(2))
    assert first == second
    assert len(set(first)) == 6


@pytest.mark.slow
@pytest.mark.extras
def test_modules_reach_a_real_worker_and_their_compiling_is_stored(tmp_path):
    norm = Norm()
    variants = {"right": norm, "detached": Norm(torch.detach), "compiled": traced(norm)}
    cases = [{"shape": (4, 8), "dtype": torch.float32}]
    options = {"cases": cases, "backward": True, "preset": "smoke", "threads": 1}
    results = opstudy.compare(variants, setup=lambda shape, dtype: torch.randn(shape, dtype=dtype), **options)
    rows = opstudy.load(results.save(tmp_path)).summary
    assert statuses(rows) == "ok wrong ok"
    assert rows.compile_seconds[2] > 0
