"""The zendnn study: its proof against a stand-in zentorch, its findings on made-up results, and a real smoke run."""

import json
import math
import subprocess
import sys
import types

import pytest
import torch

import opstudy
from opstudy import Study, environments, store
from opstudy.errors import UsageError
from opstudy.measure.checks import Expected
from opstudy.results import Results
from opstudy.studies.zendnn import attention, findings, models, operations, setting
from opstudy.studies.zendnn.modes import Way

flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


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


@pytest.mark.parametrize("case", operations.cases(["3x5x7x4"], ["2x3x5x8"], varied=True), ids=str)
@pytest.mark.parametrize("library", ["stock", "zentorch"])
def test_each_op_matches_the_reference_and_only_zentorchs_shows_its_op(cpu, tmp_path, library, case):
    op, *tensors = operations.setup(**case)
    assert all(tensor.is_contiguous() == (case["layout"] == "contiguous") for tensor in tensors)
    function = operations.prepare(Way(library), tmp_path, op, *tensors)
    answer = operations.reference(op, *(tensor.double() for tensor in tensors))
    assert Expected(answer, "scaled", [case["dtype"]]).mismatch(function(op, *tensors)) == ""
    seen = {"zentorch_bmm" if op == "bmm" else "zentorch_sdpa": 1} if library == "zentorch" else {}
    assert operations.probe(function, op, *tensors) == {"zentorch_ops": seen}


@pytest.mark.parametrize(
    ("op", "dtype", "mode", "reason"),
    [
        ("attention", "float32", "eager", "silently run ATen"),
        ("attention", "bfloat16", "export", "silently run ATen"),
        ("bmm", "bfloat16", "eager", "no bfloat16 instructions"),
        ("bmm", "float32", "compile", "rewrite nothing"),
    ],
)
def test_on_another_cpu_stock_code_is_not_timed_under_zentorchs_name(cpu, tmp_path, op, dtype, mode, reason):
    cpu.avx512 = cpu.bfloat16 = False
    with pytest.raises(NotImplementedError, match=f"not measured: .*{reason}"):
        operations.prepare(Way("zentorch", mode), tmp_path, *operations.setup(op, "1x2x4x8", "contiguous", dtype))


@pytest.mark.parametrize("mode", ["eager", "compile", "export"])
def test_on_another_cpu_no_bfloat16_model_is_even_loaded_for_zentorch(cpu, tmp_path, mode):
    cpu.avx512 = cpu.bfloat16 = False
    with pytest.raises(NotImplementedError, match="zentorch's check finds no"):
        models.prepare(Way("zentorch", mode, "bfloat16"), models.Limits(), models.Sample(tmp_path, "ViT", 1, 197))


def test_limits_spare_only_what_is_slow(tmp_path):
    limits = models.Limits(emulated_bfloat16=True, eager_only=["ViT"])
    cases = models.with_short_cases(models.cases(["distilgpt2", "ViT"], 1, 128))
    long, short, image = (models.Sample(tmp_path, **case) for case in cases)
    limits.require(Way("stock", "compile", "float32"), long)
    limits.require(Way("stock", "compile", "bfloat16"), short)
    limits.require(Way("stock", "eager", "bfloat16"), image)
    with pytest.raises(NotImplementedError, match="emulates bfloat16"):
        limits.require(Way("stock", "eager", "bfloat16"), long)
    with pytest.raises(NotImplementedError, match="full preset"):
        limits.require(Way("stock", "compile", "float32"), image)


@pytest.mark.parametrize("rewrites", [True, False])
def test_a_back_end_counts_only_if_it_rewrote_something(cpu, tmp_path, monkeypatch, rewrites):
    def back_end(graph, _):
        for node in graph.graph.nodes:
            if rewrites and node.target is torch.bmm:
                node.target = torch.ops.zentorch.zentorch_bmm
        graph.recompile()
        return graph.forward

    from torch._dynamo.backends import registry

    monkeypatch.setitem(registry._BACKENDS, "zentorch", None)
    monkeypatch.setitem(registry._COMPILER_FNS, "zentorch", back_end)
    monkeypatch.setattr("opstudy.system.machine.has_cpp_compiler", lambda: True)
    arguments = operations.setup("bmm", "2x3x4x5", "contiguous", "bfloat16")
    if rewrites:
        function = operations.prepare(Way("zentorch", "compile"), tmp_path, *arguments)
        assert function(*arguments).equal(torch.bmm(*arguments[1:]))
    else:
        with pytest.raises(NotImplementedError, match="ran no zentorch op"):
            operations.prepare(Way("zentorch", "compile"), tmp_path, *arguments)


@pytest.mark.parametrize("masked", [True, False])
def test_zentorchs_attention_for_models_keeps_masks_and_causality(cpu, masked):
    query, key, value = torch.randn(3, 2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < 4).expand(2, 1, 6, 6) if masked else None
    output, _ = attention.with_zentorch(types.SimpleNamespace(is_causal=True), query, key, value, mask, scaling=0.3)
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
    ("refused", "cause"),
    [
        (lambda: Study("z").plan(operations.OP, operations.cases(["8x8"], [], varied=False)), "four sizes"),
        (lambda: Study("z").plan(operations.OP, operations.cases([], ["64x64x9000x64"], varied=False)), "budget"),
        (lambda: Study("z").plan(models.OP, models.cases(["distilgpt2"], 64, 512)), "budget"),
        (lambda: models.cases(["vit"], 1, 8), "unknown model"),
        (lambda: models.cases(["ViT"], 0, 8), "batch"),
        (lambda: models.cases(["MiniLM"], 1, 513), "at most 512"),
        (lambda: setting.require_compiled_modes(["trace"]), "unknown mode"),
    ],
)
def test_bad_parameters_are_refused(refused, cause):
    with pytest.raises(UsageError, match=cause):
        refused()


def test_without_any_install_stock_ops_remain_and_the_rest_says_why(monkeypatch):
    monkeypatch.setattr(environments, "with_packages", lambda *_: environments.Environment(missing="no network"))
    here = setting.Setting()
    assert here.fetch(models.cases(["ViT"], 1, 8)) == []
    assert here.models_missing == {"ViT": "no network"}
    variants = here.operation_variants(["eager"])
    assert variants["stock"].prepare("bmm", torch.ones(1, 1, 2))("bmm", torch.ones(1, 1, 2), torch.ones(1, 2, 1)) == 2
    assert here.zentorch_missing.endswith(": no network")
    with pytest.raises(NotImplementedError, match=r"not measured: zentorch==.* could not be installed"):
        variants["zentorch"].prepare()


def test_zentorchs_rewrites_get_workers_and_a_cache_of_their_own(monkeypatch):
    monkeypatch.setattr(environments, "with_packages", lambda *_: environments.Environment(sys.executable))
    monkeypatch.setattr(environments.Environment, "run", lambda *_: '["1", {"AVX-512": true, "bfloat16": true}]')
    here = setting.Setting()
    assert here.runs_bfloat16
    for variants in here.operation_variants(["compile", "export"]), here.model_variants(["compile"], ["bfloat16"]):
        caches = {name: variant.env["TORCHINDUCTOR_CACHE_DIR"] for name, variant in variants.items()}
        rewriting = {cache for name, cache in caches.items() if name.startswith("zentorch ")}
        assert rewriting and not rewriting & {cache for name, cache in caches.items() if name.startswith("stock")}


def results_of(timings, *, busy=False, noise=(1, 1.001, 0.999, 1)):
    """From [(case, {variant: seconds, or (status, message)})]. `noise` scales all but stock's time in each worker."""
    samples, outcomes, readings = [], [], []
    for case, variants in timings:
        for variant, seconds in variants.items():
            status, message = seconds if isinstance(seconds, tuple) else ("ok", "")
            for worker, factor in enumerate(noise):
                place = {"case": json.dumps(case), "variant": variant, "worker": worker, "group": 0}
                outcomes.append(place | {"status": status, "message": message, "busy": busy, "other_cpu": 1.0})
                if status == "ok":
                    scaled = seconds if variant.startswith("stock") else seconds * factor
                    samples.append(place | {"round": 0, "calls": 1, "seconds": scaled})
                    values = {"error": 0.02 if "bfloat16" in variant else 1e-7, "softmax_share": 0.04}
                    values |= {"kernel_calls": 6, "zentorch_ops": {"zentorch_sdpa": 6} if "zen" in variant else {}}
                    readings.append(place | {"values": values})
    facts = {
        "variants": [{"name": name, "paste": ""} for name in timings[0][1]],
        "cases": [json.dumps(case) for case, _ in timings],
        "readings": readings,
    }
    return Results(store.build_tables("zendnn", "e", {"samples": samples, "outcomes": outcomes}, facts))


def model_results(zentorch_seconds, unfused=4.4, **options):
    stock = {"stock, float32": 4.0, "unfused, float32": unfused, "opstudy, float32": 4.0, "stock, bfloat16": 2.0}
    stock["stock compile, bfloat16"] = 1.0
    cases = models.cases(list(models.MODELS), 1, 128)
    pairs = zip(cases, zentorch_seconds, strict=True)
    return results_of([(case, stock | {"zentorch compile, bfloat16": seconds}) for case, seconds in pairs], **options)


def concluded(whole, missing=None):
    cases = operations.cases(["2x2x2x2"], [], varied=False)
    eager = results_of([(cases[0], {"stock": 3.0, "zentorch": 2.0}), (cases[1], {"stock": 1.0, "zentorch": 1.0})])
    study = Study("zendnn")
    findings.conclude(study, eager, whole, missing or {})
    facts = study.results.studies["zendnn"].facts
    return *facts["claims"], facts["conclusion"]


def test_models_are_held_against_stock_in_the_same_mode_and_every_regression_is_named():
    whole = model_results([0.25, 1.25, 1.6])
    speed, regressions, headline = concluded(whole)
    assert speed["outcome"] == regressions["outcome"] == "analogue only"
    assert "geometric mean 1.26× (1.26–1.26) over 3 cases; best 4.00× (3.99–4.01) at MiniLM" in speed["measured"]
    assert "0.800× (0.799–0.801) at distilgpt2 1×128; 0.625× (0.624–0.626) at ViT" in regressions["measured"]
    assert "1.26×" in headline and "eager bfloat16 ops over stock's: bmm, geometric mean 1.50×" in headline
    row = next(line for line in findings.model_table(whole).text.splitlines() if "zentorch compile" in line)
    assert row.split()[-3:] == ["2%", "–", "6"] and "250 ms" in row


@pytest.mark.parametrize(
    ("seconds", "options", "said"),
    [
        ([0.9, 1.0, 0.8], {}, "No regression of over 5%"),
        ([0.9, 1.0, 0.8], {"noise": (1, 1.1, 0.9, 1)}, "not ruled out: 1.00× (0.880–1.14) at distilgpt2"),
        ([0.9, ("wrong", "off"), 0.8], {}, "Failures: wrong at distilgpt2"),
        ([0.9, ("unsupported", "no op"), 0.8], {}, "Left out: no op"),
    ],
)
def test_no_regression_is_said_only_when_it_is_known(seconds, options, said):
    measured = concluded(model_results(seconds, **options))[1]["measured"]
    assert said in measured
    assert ("No regression of over 5%" in measured) == said.startswith("No regression")


@pytest.mark.parametrize(
    ("whole", "why"),
    [
        (lambda: model_results([("unsupported", "not measured: no AVX-512")] * 3), "no AVX-512"),
        (lambda: model_results([0.5] * 3, busy=True), "other processes"),
        (lambda: model_results([0.5] * 3, noise=[1]), "not evidence"),
        (lambda: None, "offline"),
    ],
)
def test_without_evidence_the_claims_are_not_measured_and_say_why(whole, why):
    *claims, headline = concluded(whole(), {"ViT": "offline"})
    assert [claim["outcome"] for claim in claims] == ["not measured"] * 2
    assert all(why.lower() in text.lower() for text in (headline, *(claim["measured"] for claim in claims)))


@pytest.mark.parametrize(
    ("unfused", "said"),
    [
        (4.4, "is within 5% of stock's best attention, the fused"),
        (3.0, "is slower than stock's best attention, the un"),
    ],
)
def test_our_kernel_is_held_against_stocks_best_attention(unfused, said):
    sentence = findings.softmax_sentence(model_results([1.0] * 3, unfused))
    assert said in sentence and "Softmax takes 4.0% of" in sentence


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

    here = setting.Setting()
    assert here.zentorch_missing == ""
    if here.runs_bfloat16:
        assert set(rows[ours].status) == {"ok"}
    elif not any(here.cpu_support.values()):
        ran = rows[ours & (rows.status != "unsupported")]
        assert set(zip(ran.case_op, ran.case_dtype, ran.status, strict=True)) == {("bmm", "float32", "ok")}
    for row in rows[rows.status == "ok"].itertuples():
        readings = results._experiment(row.experiment, None).readings(row.case, row.variant)
        assert any(reading["zentorch_ops"] for reading in readings) == row.variant.startswith("zentorch")
        assert any(reading.get("kernel_calls") for reading in readings) == row.variant.startswith("opstudy")
    page = (tmp_path / "reports/r/zendnn.html").read_text()
    assert "1.08× on Hugging Face models" in page and "Softmax takes" in page


REWRITE_A_MODEL = """
import json, os, sys
from pathlib import Path
os.environ |= {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_CACHE_DIR": sys.argv[1], "TORCHINDUCTOR_VEC_ISA_OK": "1"}
import zentorch
from opstudy.studies.zendnn import models, modes

zentorch._C.is_avx512_supported = lambda: True
(case,) = models.cases(["MiniLM"], 2, 16)
models.fetch(sys.argv[1], json.dumps([case]))
arguments = models.setup(Path(sys.argv[1]), **case)
ways = [modes.Way("zentorch", mode, "float32") for mode in ("eager", "export", "compile")]
print(json.dumps([models.probe(way, models.prepare(way, models.Limits(), *arguments), *arguments) for way in ways]))
"""


@pytest.mark.extras
def test_the_real_zentorch_rewrites_a_padded_model_in_each_mode(tmp_path):
    """With its Python-side CPU check overridden, zentorch's graph passes run in float32 on any x86 CPU."""
    output = setting.Setting()._last_line(REWRITE_A_MODEL, tmp_path)
    eager, export, compiled = readings = json.loads(output)
    assert max(reading["error"] for reading in readings) < 1e-4
    assert eager["zentorch_ops"] == {"zentorch_sdpa": 6}
    assert compiled["zentorch_ops"]["zentorch_sdpa"] == 6
    assert any("linear" in name for name in export["zentorch_ops"])
