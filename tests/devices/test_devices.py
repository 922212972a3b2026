"""What needs no stand-in: names, refusals, and the warnings of mps and xpu."""

import contextlib
import importlib.util
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import opstudy
from opstudy import ops
from opstudy.calling import inputs
from opstudy.errors import UsageError
from opstudy.system import device_survey, devices
from opstudy.system.processes import inherited_environment


@pytest.mark.parametrize(("name", "parsed"), [("cpu", ("cpu", 0)), ("hpu", ("hpu", 0)), ("cuda:12", ("cuda", 12))])
def test_a_name_gives_a_kind_and_an_index(name, parsed):
    assert devices.parse(name) == parsed


@pytest.mark.parametrize("name", ["gpu", "", "cuda:", "cuda:-1", "cuda:x", "cpu:1", "CUDA", None])
def test_a_bad_name_is_refused_with_the_choices(name):
    with pytest.raises(UsageError, match="choose from: cpu, cuda, hpu, xpu, mps"):
        devices.parse(name)


def test_a_bad_cache_is_refused():
    with pytest.raises(UsageError, match="choose from: warm, cold"):
        opstudy.compare({"nothing": lambda: None}, cache="hot")


def test_torchs_warning_of_an_old_driver_is_passed_on(monkeypatch):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(devices, "survey", lambda kinds, **_: {"cuda": device_survey._availability("cuda")})
    with pytest.raises(UsageError, match=r"torch sees none \(The NVIDIA driver on your system is too old"):
        devices.require.__wrapped__("cuda")


@pytest.mark.slow
def test_a_cold_comparison_runs_and_is_shown_and_stored_without_jupyter(tmp_path):
    program = """
import sys

class Absent:
    def find_spec(name, *_):
        if name in "IPython ipykernel mistune nbclient nbconvert nbformat openpyxl papermill".split():
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent)
import numpy as np, opstudy, opstudy.ops, opstudy.run.doctor
study = opstudy.Study("mine", "run", "smoke", cache="cold")
print(study.compare("sums", {"sum": np.sum}, setup=lambda: np.ones(8)))
study.save()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=inherited_environment(), check=True)
    results = opstudy.load(tmp_path / "run")
    assert list(results.summary.status) == ["ok"]
    assert list(results.provenance.query("key == 'cache'").value) == ['"cold"']


def test_a_bad_mode_is_refused():
    with pytest.raises(UsageError, match="choose from: eager, lazy"):
        devices.require("hpu", "graph")


@pytest.mark.slow
@pytest.mark.skipif(bool(importlib.util.find_spec("habana_frameworks")), reason="the plug-in is installed")
def test_an_absent_device_is_refused_with_how_to_get_it():
    with pytest.raises(UsageError, match=r"No module named 'habana_frameworks'.*Intel's installer or container"):
        opstudy.compare({"nothing": lambda: None}, device="hpu")


@pytest.mark.parametrize(
    ("name", "variables", "refusal"),
    [
        ("cuda:2", {}, "choose from: cuda:0, cuda:1"),
        ("hpu:1", {}, "set HABANA_VISIBLE_MODULES"),
        ("hpu:1", {"HABANA_VISIBLE_MODULES": "2,3", "HLS_MODULE_ID": "2"}, "HLS_MODULE_ID already chooses"),
    ],
)
def test_an_index_that_cannot_be_honoured_is_refused(name, variables, refusal, monkeypatch):
    monkeypatch.setattr(devices, "survey", lambda kinds, **_: {kinds[0]: {"count": 2}})
    monkeypatch.setattr(devices.os, "environ", variables)
    with pytest.raises(UsageError, match=refusal):
        devices.require.__wrapped__(name)


def test_lazy_mode_cannot_compile(monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    with pytest.raises(NotImplementedError, match="hpu_mode=eager"):
        devices.compile_options(torch.device("hpu"))


def test_lazy_mode_on_a_stock_torch_is_explained():
    error = AssertionError("Stock PyTorch version 2.7.1 is not supported in Lazy mode.")
    assert device_survey._explain(error).startswith("lazy mode needs Intel's build of torch")


@pytest.mark.parametrize(
    ("kind", "warning", "names"),
    [
        (
            "mps",
            "The operator 'aten::sort.values' is not currently supported on the MPS backend and will fall back to run "
            "on the CPU.",
            ["aten::sort.values"],
        ),
        ("xpu", "The operator 'aten::topkon the XPU backend and will fall back to run on the CPU.", ["aten::topk"]),
        ("xpu", "The operator 'aten::geqrf.a on the XPU backend is falling back to run on the CPU.", ["aten::geqrf.a"]),
        ("xpu", "Aten Op fallback from XPU to CPU happends.", ["an unnamed operation"]),
        ("mps", "Something is deprecated.", []),
    ],
)
def test_a_fallback_warning_is_heard_every_time(kind, warning, names):
    for _ in range(2):
        with devices.Device(kind, backend=object()).watch_fallback() as heard:
            assert torch.is_warn_always_enabled()
            warnings.warn(warning, stacklevel=1)
        assert heard == names
    assert not torch.is_warn_always_enabled()


@pytest.mark.slow
def test_without_numba_our_rows_are_unsupported_and_the_rest_run(tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    op = ops.cummax.only("torch.cummax", "opstudy")
    rows = opstudy.compare({}, op=op, cases=[{"shape": "8x8"}], edge_cases={}, preset="smoke").summary
    assert list(rows.status) == ["ok", "unsupported"]
    assert "needs numba" in rows.message[1]


@pytest.mark.parametrize(("card", "is_refused"), [("cuda:0", False), ("cuda:1", True)])
def test_a_tensor_on_another_card_is_refused(card, is_refused):
    tensor = SimpleNamespace(device=torch.device(card))
    with pytest.raises(UsageError, match="give device='cuda:1'") if is_refused else contextlib.nullcontext():
        inputs.refuse_other_devices([tensor], "its output", devices.Device("cuda", object(), index=0))
