"""The zendnn study: its proof against a stand-in zentorch, its findings on made-up results, and a real smoke run."""

import json
import math
import os
import pickle
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch

import opstudy
from opstudy import Study, UsageError, environments, store
from opstudy.calling.effects import Result
from opstudy.checking.answers import Answer
from opstudy.results import Results
from opstudy.sending.pickling import pack
from zendnn_support import findings, models, operations, pastes, proof, setting, ways
from zendnn_support.ways import Way

NOTEBOOK = Path(__file__).parents[2] / "notebooks/zendnn.ipynb"
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def code_cells():
    return [cell for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"]


def tagged(tag):
    return "\n\n".join(cell.source for cell in code_cells() if tag in cell.metadata.get("tags", []))


def plan(**parameters):
    """Run the notebook up to its plan, and return its names."""
    first, *rest = (cell.source for cell in code_cells())
    names = {"__name__": "__main__"}
    exec(first, names)
    names |= parameters
    exec("\n".join(rest[: rest.index(tagged("plan")) + 1]), names)
    return names


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """The functions that the notebook defines. They come from a file, so that they have source to paste."""
    path, names = tmp_path_factory.mktemp("cells") / "cells.py", plan()
    path.write_text(tagged("definitions"))
    exec(compile(path.read_text(), path, "exec"), names)
    return types.SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(ways.FOLDER_VARIABLE, str(tmp_path))


@pytest.fixture
def installed(monkeypatch):
    """An environment in which zentorch passes its checks, and every model loads."""
    answers = {models.fetch: {}, proof.version_and_support: ("1", {"AVX-512": True, "bfloat16": True})}
    monkeypatch.setattr(environments, "with_packages", lambda *_: environments.Environment(sys.executable))
    monkeypatch.setattr(environments.Environment, "call", lambda _, function, *rest: answers[function])


def way_of(cells, name):
    """A variant of bmm and attention, as the notebook makes it."""
    library, _, mode = name.partition(" ")
    functions = "stock" if mode == "compile" else library
    return Way(
        name=name,
        bmm=getattr(cells, f"{functions}_bmm"),
        attention=getattr(cells, f"{functions}_attention"),
        compile=getattr(cells, f"{library}_compile") if mode == "compile" else None,
        export=cells.stock_export if mode == "export" else None,
    )


@pytest.fixture(scope="module")
def zentorch_ops():
    """zentorch's two ops, under its names and schemas, computed by ATen."""
    library = torch.library.Library("zentorch", "DEF")
    library.define("zentorch_bmm(Tensor self, Tensor mat2) -> Tensor")
    library.define(
        "zentorch_sdpa(Tensor query, Tensor key, Tensor value, float dropout_p=0., bool is_causal=False, *, "
        "Tensor? attn_mask=None, float? scale=None) -> (Tensor, Tensor)"
    )
    library.impl("zentorch_bmm", torch.bmm, "CPU")
    library.impl("zentorch_sdpa", flash_attention, "CPU")
    yield
    library._destroy()


@pytest.fixture
def cpu(zentorch_ops, monkeypatch):
    """A stand-in zentorch on a CPU that passes its checks, until a test says otherwise."""
    state = types.SimpleNamespace(avx512=True, bfloat16=True)
    module = types.ModuleType("zentorch")
    module._C = types.SimpleNamespace(
        is_avx512_supported=lambda: state.avx512, is_bf16_supported=lambda: state.bfloat16
    )
    monkeypatch.setitem(sys.modules, "zentorch", module)
    with torch.no_grad():  # and put back what `setup` turns off
        yield state


@pytest.mark.slow
@pytest.mark.parametrize("case", operations.cases(["3x5x7x4"], ["2x3x5x8"], varied=True), ids=str)
@pytest.mark.parametrize("library", ["stock", "zentorch"])
def test_each_op_matches_the_reference_and_only_zentorchs_shows_its_op(cpu, cells, library, case):
    op, *tensors = operations.setup(**case)
    assert all(tensor.is_contiguous() == (case["layout"] == "contiguous") for tensor in tensors)
    function = operations.prepare(way_of(cells, library), op, *tensors)
    answer = operations.reference(op, *(tensor.double() for tensor in tensors))
    expected = Answer(Result(answer), "scaled", {id(answer): case["dtype"]})
    assert expected.findings(Result(function(op, *tensors))).problem == ""
    seen = {"zentorch_bmm" if op == "bmm" else "zentorch_sdpa": 1} if library == "zentorch" else {}
    assert operations.probe(function, op, *tensors) == {"zentorch_ops": seen}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dtype", "name", "reason"),
    [
        ("attention", "float32", "zentorch", "silently run ATen"),
        ("attention", "bfloat16", "zentorch export", "silently run ATen"),
        ("bmm", "bfloat16", "zentorch", "no bfloat16 instructions"),
        ("bmm", "float32", "zentorch compile", "rewrite nothing"),
    ],
)
def test_on_another_cpu_stock_code_is_not_timed_under_zentorchs_name(cpu, cells, op, dtype, name, reason):
    cpu.avx512 = cpu.bfloat16 = False
    with pytest.raises(NotImplementedError, match=f"not measured: .*{reason}"):
        operations.prepare(way_of(cells, name), *operations.setup(op, "1x2x4x8", "contiguous", dtype))


def test_stock_code_under_zentorchs_name_is_not_timed(cpu, cells):
    with pytest.raises(NotImplementedError, match="ran no zentorch op"):
        way = Way(name="zentorch, edited", bmm=cells.stock_bmm)
        operations.prepare(way, *operations.setup("bmm", "1x2x4x8", "contiguous", "float32"))


@pytest.mark.parametrize("name", ["zentorch", "zentorch compile", "zentorch export"])
def test_on_another_cpu_no_bfloat16_model_is_even_loaded_for_zentorch(cpu, cells, name):
    cpu.avx512 = cpu.bfloat16 = False
    with pytest.raises(NotImplementedError, match="zentorch's check finds no"):
        models.prepare(replace(way_of(cells, name), dtype="bfloat16"), models.Limits(), models.Sample("ViT", 1, 197))


def test_limits_spare_only_what_is_slow():
    limits = models.Limits(emulated_bfloat16=True, eager_only=["ViT"])
    cases = models.with_short_cases(models.cases(["distilgpt2", "ViT"], 1, 128))
    long, short, image = (models.Sample(**case) for case in cases)
    limits.require(Way(compile=torch.compile, dtype="float32"), long)
    limits.require(Way(compile=torch.compile, dtype="bfloat16"), short)
    limits.require(Way(dtype="bfloat16"), image)
    with pytest.raises(NotImplementedError, match="emulates bfloat16"):
        limits.require(Way(dtype="bfloat16"), long)
    with pytest.raises(NotImplementedError, match="full preset"):
        limits.require(Way(compile=torch.compile, dtype="float32"), image)


@pytest.mark.slow
@pytest.mark.parametrize("rewrites", [True, False])
def test_a_back_end_counts_only_if_it_rewrote_something(cpu, cells, monkeypatch, rewrites):
    def back_end(graph, _):
        for node in graph.graph.nodes:
            if rewrites and node.target is torch.bmm:
                node.target = torch.ops.zentorch.zentorch_bmm
        graph.recompile()
        return graph.forward

    from torch._dynamo.backends import registry

    monkeypatch.setitem(registry._BACKENDS, "zentorch", None)
    monkeypatch.setitem(registry._COMPILER_FNS, "zentorch", back_end)
    monkeypatch.setenv("CXX", sys.executable)  # this back end needs no compiler
    arguments = operations.setup("bmm", "2x3x4x5", "contiguous", "bfloat16")
    way = pickle.loads(pack(way_of(cells, "zentorch compile"), "the way"))  # as a worker gets it
    if rewrites:
        function = operations.prepare(way, *arguments)
        assert function(*arguments).equal(torch.bmm(*arguments[1:]))
    else:
        with pytest.raises(NotImplementedError, match="ran no zentorch op"):
            operations.prepare(way, *arguments)


@pytest.mark.parametrize("masked", [True, False])
def test_zentorchs_attention_for_models_keeps_masks_and_causality(cpu, cells, masked):
    query, key, value = torch.randn(3, 2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < 4).expand(2, 1, 6, 6) if masked else None
    layer = types.SimpleNamespace(is_causal=True)
    output, _ = cells.zentorch_model_attention(layer, query, key, value, mask, scaling=0.3)
    answer = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, is_causal=not masked, scale=0.3)
    torch.testing.assert_close(output, answer.transpose(1, 2))


def test_a_models_check_sees_past_an_offset_and_allows_each_dtype_its_own_error():
    noise = torch.randn(2, 4, 1000, generator=torch.Generator().manual_seed(0))
    logits = 3 * noise[0] - 100
    models.check(logits.bfloat16(), logits)
    for wrong in [logits + noise[1] / 100, (logits + noise[1]).bfloat16(), logits + 1, logits * math.nan, logits[:1]]:
        with pytest.raises(AssertionError):
            models.check(wrong, logits)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"bmm_shapes": ["8x8"]}, "four sizes"),
        ({"attention_shapes": ["64x64x9000x64"]}, "budget"),
        ({"batch": 64, "tokens": 512}, "budget"),
        ({"models": ["vit"]}, "unknown model 'vit'"),
        ({"models": []}, "models is empty"),
        ({"batch": 0}, "batch"),
        ({"tokens": 513}, "at most 512"),
        ({"model_modes": ["trace"]}, "unknown mode 'trace'"),
    ],
)
def test_bad_parameters_are_refused(parameters, cause):
    with pytest.raises(UsageError, match=cause):
        plan(**parameters)


def test_without_any_install_stock_ops_remain_and_the_rest_says_why(cells, monkeypatch):
    monkeypatch.setattr(environments, "with_packages", lambda *_: environments.Environment(missing="no network"))
    here = setting.Setting(models.cases(["ViT"], 1, 8))
    assert (here.zentorch_missing, here.models_missing) == ("no network", {"ViT": "no network"})
    variants = here.operation_variants({name: way_of(cells, name) for name in ("stock", "zentorch")})
    arguments = "bmm", torch.ones(1, 1, 2), torch.ones(1, 2, 1)
    assert variants["stock"].prepare(*arguments)(*arguments) == 2
    with pytest.raises(NotImplementedError, match=r"not measured: zentorch==.* could not be installed"):
        variants["zentorch"].prepare()
    with pytest.raises(NotImplementedError, match="no network"):
        here.model_variants({"stock": Way()}, "float32")["stock, float32"].prepare()


def test_a_models_metrics_are_its_error_and_its_share_of_the_same_predictions():
    answer = torch.tensor([[3.0, -3.0], [-4.0, 4.0]])
    figures = [metric(answer * torch.tensor([[1], [-1]]), answer) for metric in models.METRICS.values()]
    assert figures == pytest.approx([1.6, 0.5])


def test_a_model_that_could_not_be_loaded_declines_with_the_reason(cpu):
    arguments = models.setup("ViT", 1, 197)
    assert models.reference(*arguments).numel() == 0
    with pytest.raises(NotImplementedError, match="ViT could not be loaded: offline"):
        models.prepare(Way(dtype="float32"), models.Limits(missing={"ViT": "offline"}), *arguments)


NAMES = ["stock", "zentorch", "stock compile", "zentorch compile", "stock export", "zentorch export"]


@pytest.mark.slow
def test_zentorchs_rewrites_get_workers_and_a_cache_of_their_own(cpu, cells, installed, monkeypatch):
    here, named = setting.Setting([]), {name: way_of(cells, name) for name in NAMES}
    assert here.runs_bfloat16
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "the user's")
    for variants in here.operation_variants(named), here.model_variants(named, "bfloat16"):
        caches = {}
        for name, variant in variants.items():
            monkeypatch.setenv(ways.CACHE_VARIABLE, variant.env[ways.CACHE_VARIABLE])
            ways.start_case()
            caches[name] = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        rewriting = {cache for name, cache in caches.items() if name.startswith("zentorch ")}
        assert rewriting and not rewriting & {cache for name, cache in caches.items() if name.startswith("stock")}
        assert {cache.parent for cache in caches.values()} == {ways.folder()}


def test_variants_are_the_same_in_each_run_although_the_temporary_folder_is_not(cells, installed):
    def one_run():
        here, named = setting.Setting([]), {name: way_of(cells, name) for name in NAMES}
        return ways.folder(), pack([here.operation_variants(named), here.model_variants(named, "float32")], "")

    (first_folder, first), (second_folder, second) = one_run(), one_run()
    assert first == second and first_folder != second_folder
    assert not first_folder.exists()


def test_a_program_exported_before_an_edit_is_not_loaded_after_it(cells, installed):
    here, way = setting.Setting([]), way_of(cells, "stock export")
    ways.package(way, "inputs").write_text("the earlier function")
    here.operation_variants({way.name: way})
    assert not ways.package(way, "inputs").exists()


@pytest.mark.parametrize("library", ["stock", "zentorch"])
def test_a_paste_of_the_ops_runs_by_itself(cpu, cells, library):
    exec(pastes.paste(way_of(cells, library)), pasted := {})
    x = torch.eye(2)[None]
    assert pasted[f"{library}_bmm"](x, 2 * x).equal(2 * x)
    assert pasted[f"{library}_attention"](x[None], x[None], x[None], causal=True)[0, 0, 0].tolist() == [1, 0]
    assert ("zentorch" in pasted) == (library == "zentorch")


def results_of(timings, *, busy=False, noise=(1, 1.001, 0.999, 1), control=1.0):
    """From [(case, {variant: seconds, or (status, message)})]. `noise` scales all but stock's time in each worker."""
    samples, outcomes, readings = [], [], []
    for case, variants in timings:
        for variant, seconds in variants.items():
            status, message = seconds if isinstance(seconds, tuple) else ("ok", "")
            for worker, factor in enumerate(noise):
                place = {"case": json.dumps(case), "variant": variant, "worker": worker, "group": 0}
                outcome = {"status": status, "message": message, "busy": busy, "other_cpu": 1.0}
                outcome["checked_against"] = "reference"
                outcome["metrics"] = json.dumps({"error": 0.02 if "bfloat16" in variant else 0.0})
                outcomes.append(place | outcome)
                if status == "ok":
                    scaled = seconds if variant.startswith("stock") else seconds * factor
                    samples.append(place | {"round": 0, "calls": 1, "seconds": scaled})
                    if variant == next(iter(variants)):
                        samples.append(samples[-1] | {"variant": "(control)", "seconds": seconds * control**worker})
                    values = {"zentorch_ops": {"zentorch_sdpa": 6} if "zen" in variant else {}}
                    readings.append(place | {"values": values})
    advice = {name: "Use zentorch" if "zen" in name else "" for name in timings[0][1]}
    facts = {
        "variants": [{"name": name, "paste": "", "advice": advice[name]} for name in advice],
        "cases": [json.dumps(case) for case, _ in timings],
        "readings": readings,
        "processes": {},
    }
    return Results(store.build_tables("zendnn", "e", {"samples": samples, "outcomes": outcomes}, facts))


def model_results(zentorch_seconds, **options):
    stock = {"stock, float32": 4.0, "stock, bfloat16": 2.0, "stock compile, bfloat16": 1.0}
    cases = models.cases(list(models.MODELS), 1, 128)
    pairs = zip(cases, zentorch_seconds, strict=True)
    return results_of([(case, stock | {"zentorch compile, bfloat16": seconds}) for case, seconds in pairs], **options)


def concluded(whole, bmm=1.0, attention=1.0):
    """What the notebook's claims and conclusion make of these results, and of zentorch's seconds for the two ops."""
    cases = operations.cases(["2x2x2x2"], ["2x2x2x2"], varied=False)
    eager = results_of(
        [(case, {"stock": 1.0, "zentorch": bmm if case["op"] == "bmm" else attention}) for case in cases]
    )
    study = Study("zendnn")
    names = {"findings": findings, "study": study, "whole": whole, "eager": eager, "pd": pd, "display": repr}
    exec(f"{tagged('claims')}\n{tagged('conclusion')}", names)
    facts = study.results.studies["zendnn"].facts
    return *facts["claims"], facts["conclusion"]


def test_models_are_held_against_stock_in_the_same_mode_and_every_regression_is_named():
    whole = model_results([0.25, 1.25, 1.6])
    speed, regressions, headline = concluded(whole)
    assert speed["outcome"] == regressions["outcome"] == "analogue only"
    assert speed["measured"] == "In compile mode, 1.26× (1.26–1.26) as a geometric mean of 3 cases."
    assert regressions["measured"] == "Slower: distilgpt2 1×128, bfloat16, compile; ViT 1×197, bfloat16, compile."
    assert "1.26×" in headline
    row = findings.model_table(whole).query("variant == 'zentorch compile, bfloat16'").iloc[0]
    assert (row.seconds, row.error) == (pytest.approx(0.25, rel=0.01), 0.02)
    assert findings.ops_seen(whole).values.tolist() == [["zentorch compile, bfloat16", "zentorch_sdpa"]]


@pytest.mark.parametrize(("bmm", "attention", "verdict"), [(0.5, 0.5, "Yes."), (2, 0.5, "In part."), (1, 1, "No.")])
def test_the_conclusion_answers_the_title_and_keeps_bfloat16s_own_gain_apart(bmm, attention, verdict):
    conclusion = concluded(model_results([0.8] * 3), bmm, attention)[-1]
    assert conclusion.startswith(verdict)
    assert "mode, 1.25×" in conclusion and "Without ZenDNN, bfloat16 runs at 2.00×" in conclusion


def test_the_card_holds_zentorch_against_its_stock_twin():
    assert "1.25×" in (answer := model_results([0.8] * 3).answer) and "stock compile, bfloat16" in answer


def test_ops_are_averaged_by_kind_and_dtype():
    gains = {("bmm", "bfloat16"): [2, 8], ("bmm", "float32"): [1, 1], ("attention", "bfloat16"): [3, 3, 3]}
    timings = []
    for case in operations.cases(["2x2x2x2"], ["2x2x2x2"], varied=True):
        left = gains.get((case["op"].removeprefix("causal "), case["dtype"]))
        timings.append((case, {"stock": 1.0, "zentorch": 1 / left.pop() if left else ("unsupported", "no AVX-512")}))
    results = results_of(timings)
    assert findings.operation_means(results)[["op", "dtype", "cases", "speedup"]].round(3).values.tolist() == [
        ["bmm", "bfloat16", 2, 4],
        ["bmm", "float32", 2, 1],
        ["attention", "bfloat16", 3, 3],
    ]
    assert findings.reasons(findings.against_stock(results)) == ["Not measured: no AVX-512."]


@pytest.mark.parametrize(
    ("seconds", "options", "said"),
    [
        ([0.9, 1.0, 0.8], {}, "No model that was measured is more than 5% slower"),
        ([0.9, 1.0, 0.8], {"noise": (1, 1.1, 0.9, 1)}, "Perhaps slower: distilgpt2"),
        ([0.5, 1.0, 0.5], {"control": 1.06}, "Perhaps slower: distilgpt2"),
        ([0.9, ("wrong", "off"), 0.8], {}, "Failed: distilgpt2"),
        ([0.9, ("unsupported", "no op"), 0.8], {}, "No model that was measured is more than 5% slower. Not measured"),
    ],
)
def test_no_regression_is_said_only_when_it_is_known(seconds, options, said):
    measured = concluded(model_results(seconds, **options))[1]["measured"]
    assert said in measured
    assert ("No model" in measured) == said.startswith("No model")


@pytest.mark.parametrize(
    ("whole", "why"),
    [
        (lambda: model_results([("unsupported", "not measured: no AVX-512")] * 3), "no AVX-512"),
        (lambda: model_results([("wrong", "it is off")] * 3), "it is off"),
        (lambda: model_results([0.5] * 3, busy=True), "other processes"),
        (lambda: model_results([0.5] * 3, noise=[1]), "not evidence"),
    ],
)
def test_without_evidence_the_claims_are_not_measured_and_say_why(whole, why):
    *claims, headline = concluded(whole())
    assert [claim["outcome"] for claim in claims] == ["not measured"] * 2
    assert all(why in text for text in (headline, *(claim["measured"] for claim in claims)))


@pytest.mark.slow
@pytest.mark.extras
def test_smoke_run_with_the_real_libraries(tmp_path):
    command = [sys.executable, "-m", "opstudy", "report", "zendnn", "--preset", "smoke", "--run", "r"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = opstudy.load(tmp_path / "data/results/r")
    rows = results.summary
    ours = rows.variant.str.startswith("zentorch")
    assert set(rows[~ours].status) == {"ok"}
    assert set(rows.case_model.dropna()) == set(models.MODELS)
    assert results.checks.variant.str.startswith("zentorch").all()

    here = setting.Setting([])
    assert here.zentorch_missing == ""
    if here.runs_bfloat16:
        assert set(rows[ours].status) == {"ok"}
    elif not any(here.cpu_support.values()):
        ran = rows[ours & (rows.status != "unsupported")]
        assert set(zip(ran.case_op, ran.case_dtype, ran.status, strict=True)) == {("bmm", "float32", "ok")}
    for row in results.readings.query("status == 'ok'").itertuples():
        shows_ops = isinstance(row.probe_zentorch_ops, dict) and bool(row.probe_zentorch_ops)
        assert shows_ops == row.variant.startswith("zentorch")
        assert (row.probe_attention_calls > 0) == row.variant.startswith(("opstudy,", "zentorch,"))
    page = (tmp_path / "reports/r/zendnn.html").read_text()
    assert "1.08× on Hugging Face models" in page and "share of a profiled call with unfused attention" in page


REWRITE_A_MODEL = """
import json, os, sys
os.environ |= {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1", "OPSTUDY_INDUCTOR_CACHE": "zentorch"}
import zentorch
from zendnn_support import models
from zendnn_support.ways import Way

zentorch._C.is_avx512_supported = lambda: True
(case,) = models.cases(["MiniLM"], 2, 16)
models.fetch([case])
arguments = models.setup(**case)
readings = []
for field, (paste, function) in json.loads(sys.argv[1]).items():
    exec(paste, pasted := {})
    way = Way(name="zentorch", dtype="float32", **{field: pasted[function]})
    function = models.prepare(way, models.Limits(), *arguments)
    error = models.relative_error(function(*arguments), models.reference(*arguments))
    readings.append(models.probe(way, function, *arguments) | {"error": error})
    assert pasted["load"](models.MODELS["MiniLM"].hub_name)(arguments[1])[0].isfinite().all()
print(json.dumps(readings))
"""


@pytest.mark.slow
@pytest.mark.extras
def test_the_pasted_code_has_the_real_zentorch_rewrite_a_padded_model_in_each_mode(cells):
    """With its Python-side CPU check overridden, zentorch's graph passes run in float32 on any x86 CPU."""
    functions = {"attention": "zentorch_model_attention", "export": "zentorch_export", "compile": "zentorch_compile"}
    pasted = {
        field: (pastes.paste(Way(name="zentorch", dtype="float32", **{field: getattr(cells, name)})), name)
        for field, name in functions.items()
    }
    here = setting.Setting([])  # its temporary folder lasts as long as it does
    output = here._environment.run(REWRITE_A_MODEL, json.dumps(pasted))
    eager, export, compiled = readings = json.loads(output.splitlines()[-1])
    assert max(reading["error"] for reading in readings) < 1e-4
    assert eager["zentorch_ops"] == {"zentorch_sdpa": 6}
    assert compiled["zentorch_ops"]["zentorch_sdpa"] == 6
    assert any("linear" in name for name in export["zentorch_ops"])
