"""The real device code and real workers, against the stand-in for Gaudi's plug-in."""

import dataclasses
import fcntl
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import conformance_support as conformance
import opstudy
from opstudy import cli, ops
from opstudy.errors import UsageError
from opstudy.run import runs
from opstudy.system import devices
from opstudy.system.processes import inherited_environment

pytestmark = pytest.mark.slow

# The stand-in's simulated costs. They dwarf any real time, so the bounds below hold on a busy machine.
WORK, COMPILING = 1e3, 1e6


def time_slow_and_free(hpu_mode):
    results = opstudy.compare(
        {"slow": lambda x: torch.erfc(x), "free": lambda x: 1 - torch.erf(x)},
        setup=lambda: torch.linspace(-1, 1, 8),
        device="hpu",
        hpu_mode=hpu_mode,
        preset="smoke",
    )
    assert set(results.summary.status) == {"ok"}, results.summary.message.tolist()
    return results


@pytest.fixture(scope="module")
def lazy_run(gaudi):
    """A run that finds the card taken, until it has been refused once."""
    gaudi.forget()
    finished = threading.Event()
    with (gaudi.folder / "card0").open("w") as card:
        fcntl.flock(card, fcntl.LOCK_EX)

        def let_go():
            while "refused" not in gaudi.events() and not finished.wait(0.05):
                pass
            fcntl.flock(card, fcntl.LOCK_UN)

        holder = threading.Thread(target=let_go)
        holder.start()
        try:
            return time_slow_and_free("lazy"), gaudi.events()
        finally:
            finished.set()
            holder.join()


def test_deferred_work_is_timed_and_charged_to_its_own_variant(lazy_run):
    seconds = lazy_run[0].samples.groupby("variant").seconds
    assert seconds.min()["slow"] >= WORK, "work was left out"
    assert seconds.max()["free"] < WORK, "work landed on a neighbour"


def test_compiling_a_graph_counts_in_the_first_call_only(lazy_run):
    results, _ = lazy_run
    assert results.summary.first_call_seconds[0] >= COMPILING > results.samples.seconds.max()


def test_a_worker_waits_for_the_card_and_opens_it_in_lazy_mode(lazy_run):
    _, events = lazy_run
    assert events[0] == "refused"
    openings = [event for event in events if event != "refused"]
    assert openings == ["card0 lazy forkserver.py"] * 3  # to check, to search, and to time


def test_the_recipe_cache_is_recorded(lazy_run):
    variables = lazy_run[0].experiments[0].process("slow")["variables"]
    assert variables["PT_HPU_RECIPE_CACHE_CONFIG"].endswith("gaudi-recipes,false,1024")


def test_the_stand_in_would_expose_a_timing_loop_that_skips_a_step(gaudi):
    program = f"""
import time, torch, habana_frameworks.torch.core
x = torch.ones(8).to("hpu")

def is_timed(holds_output, synchronizes):
    torch.hpu.synchronize()
    start = time.perf_counter()
    output = torch.erfc(x)
    if not holds_output:
        del output
    if synchronizes:
        torch.hpu.synchronize()
    return time.perf_counter() - start >= {WORK}

print(is_timed(True, True), is_timed(False, True), is_timed(True, False))
"""
    variables = inherited_environment() | devices.environment("hpu", "lazy")
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=variables).split() == b"True False False".split()
    )


def test_work_on_the_card_is_refused_when_the_device_is_the_cpu(gaudi):
    results = opstudy.compare(
        {"as given": lambda x: x + 1, "moves it": lambda x: x.to("hpu") + 1},
        setup=lambda where: torch.ones(8).to(where),
        cases=opstudy.grid(where=["hpu", "cpu"]),
        preset="smoke",
    )
    assert list(results.summary.status) == ["error", "error", "ok", "error"]
    assert results.summary.message[0].endswith("an input is on hpu, but the device is cpu: give device='hpu'")
    assert results.summary.message[3].endswith("its output is on hpu, but the device is cpu: give device='hpu'")


@pytest.fixture(scope="module")
def eager_run(gaudi):
    def slow(x, dim):
        held = torch.erfc(x.repeat(10, 1))
        return ops.cummax.variants["log-step scan"].function(x, dim), held

    def never_sent_back(x, dim):
        return torch.cummax(x.cpu(), dim)

    variants = {"slow": lambda x, dim: slow(x, dim)[0], "one transfer": never_sent_back}
    variants["torch.compile"] = opstudy.compiled(ops.cummax.variants["log-step scan"].function)
    op = dataclasses.replace(ops.cummax.only("torch.cummax", "CPU round trip", "opstudy"), edge_cases={})
    cases = opstudy.grid(shape="16x64", dtype=["float32", "float64"])
    edge_cases = {"gaps": (torch.arange(12.0)[::2], -1), "64 bits": (torch.tensor([2**53, 2**53 + 1]), -1)}
    results = opstudy.compare(variants, op=op, cases=cases, edge_cases=edge_cases, device="hpu", preset="smoke")
    return results, results.summary.query("case_dtype == 'float32'").set_index("variant")


def test_fallback_is_shown_in_its_own_row_and_on_the_page(eager_run, tmp_path):
    results, rows = eager_run
    assert rows.fallback[rows.fallback != ""].to_dict() == {"torch.cummax": "aten::_cummax_helper"}
    page = results.to_html(tmp_path / "page.html").read_text()
    assert "fell back to the CPU: aten::_cummax_helper" in page
    assert "STAND-IN" in page


def test_a_round_trip_must_make_both_transfers(eager_run):
    _, rows = eager_run
    assert rows.status["CPU round trip"] == "ok"
    assert (rows.status["one transfer"], rows.message["one transfer"]) == ("wrong", "output is on cpu, expected hpu")


def test_eager_work_is_awaited_although_its_output_was_dropped(eager_run):
    _, rows = eager_run
    assert rows.seconds["slow"] >= WORK > rows.seconds["CPU round trip"]


def test_compiled_variants_use_hpu_backend_outside_the_timing(eager_run):
    row = eager_run[1].loc["torch.compile"]
    assert row.status == "ok", row.message
    assert row.prepare_seconds >= COMPILING > row.seconds


def test_peak_memory_is_the_cards(eager_run):
    _, rows = eager_run
    elements = 16 * 64
    assert rows.peak_bytes["torch.cummax"] == elements * (4 + 8)
    assert rows.peak_bytes["slow"] >= 2 * 10 * elements * 4


@pytest.fixture
def card_memory(gaudi, monkeypatch):
    """The stand-in's card in this process, without the plug-in, which would stay in torch."""
    monkeypatch.setitem(sys.modules, "habana_frameworks", SimpleNamespace(IS_LAZY=True))
    monkeypatch.setattr(time, "perf_counter", time.perf_counter)  # the card replaces it
    folder = Path(__file__).parent / "stand_in/habana_frameworks/torch"
    card = runpy.run_path(str(folder / "_card.py"))["card"]
    card.acquire = lambda: None
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch._card", SimpleNamespace(card=card))
    return card, SimpleNamespace(**runpy.run_path(str(folder / "hpu/__init__.py")))


def test_memory_that_earlier_work_lets_go_does_not_hide_a_calls_own(card_memory):
    card, backend = card_memory

    def call():
        card.synchronize()
        card.allocate(100)

    card.allocate(1000)
    card.release_when_done(1000)
    assert devices.Device("hpu", backend).peak_bytes(call) == 100


@pytest.mark.parametrize(("allocated", "peak"), [(0, 0), (100, 100)])
def test_peak_memory_is_not_negative_although_a_reset_sets_the_peak_to_zero(card_memory, allocated, peak):
    card, backend = card_memory
    card.allocate(1000)
    assert devices.Device("hpu", backend).peak_bytes(lambda: allocated and card.allocate(allocated)) == peak


def test_float64_is_refused_and_eager_int64_is_not(eager_run):
    results, rows = eager_run
    narrowed = results.summary.query("case_dtype == 'float64'")
    assert set(zip(narrowed.status, narrowed.message, strict=True)) == {
        ("unsupported", "hpu does not hold float64 in 64 bits")
    }
    assert list(results.checks.query("variant == 'torch.cummax'").status) == ["ok", "ok"]
    assert rows.status["opstudy"] == "unsupported"


@pytest.mark.extras
def test_a_whole_study_runs_and_only_its_worker_takes_the_card(gaudi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gaudi.forget()
    settings = "hpu_mode=lazy operations=[cummax,softmax] dtypes=[float32,float64,int64]"
    assert cli.main(["report", "conformance", "--preset=smoke", "--device=hpu", "--run=r", "--params", settings]) == 0
    assert gaudi.events() == ["card0 lazy forkserver.py"]
    checks = opstudy.load("data/results/r").checks.set_index("edge_case")
    assert set(checks.status) == {"ok", "unsupported"}
    assert checks.message["cummax, int64, large integers"] == "hpu does not hold int64 in 64 bits"
    assert "but these values fit in 32" in checks.message["cummax, int64, ties"]
    page = Path("reports/r/index.html").read_text()
    assert "fell back (cummax)" in page
    assert "right, but ran on the CPU: aten::_cummax_helper" in page
    assert "hpu does not hold int64 in 64 bits: checks that need all 64 count as unsupported" in page


def test_a_card_that_stays_taken_is_explained_and_another_can_be_chosen(gaudi):
    program = """
import torch
from opstudy.system import devices
devices._ACQUIRE_SECONDS = 0.3
try:
    devices.open_device("hpu")
except RuntimeError as error:
    print(error)
device = devices.open_device("hpu:3")
for x in torch.arange(12.0)[1::2], torch.arange(3.0).expand(2, 3), torch.arange(6.0).reshape(2, 3).T:
    placed = device.place(x)
    assert (placed.device.type, placed.stride(), placed.tolist()) == ("hpu", x.stride(), x.tolist())
"""
    gaudi.forget()
    with (gaudi.folder / "card0").open("w") as card:
        fcntl.flock(card, fcntl.LOCK_EX)
        variables = inherited_environment() | {"STAND_IN_CARDS": "8"}
        child = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "another process holds hpu" in child.stdout
    assert gaudi.events()[-1] == "card3 eager -c"


def test_a_plug_in_for_another_torch_is_explained(gaudi, monkeypatch):
    monkeypatch.setenv("STAND_IN_TORCH", "1.0")
    with pytest.raises(UsageError, match=r"built for another torch.*AssertionError: Compile-time PyTorch version 1\.0"):
        devices.require.__wrapped__("hpu")


def test_a_plug_in_without_a_card_is_refused_before_anything_runs(gaudi, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAND_IN_CARDS", "0")
    assert cli.main(["report", "conformance", "--device=hpu:0"]) == 2
    assert "hpu:0 is not available: torch sees none; it needs a Gaudi card" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_run_on_the_cpu_mentions_the_card_and_leaves_it_free(gaudi, notebook, monkeypatch, capsys):
    gaudi.forget()
    monkeypatch.setattr(runs, "_run_study", lambda *_: True)
    assert cli.main(["report", notebook("mine")]) == 0
    assert "This machine also has hpu: add DEVICE=hpu" in capsys.readouterr().err
    assert not gaudi.events()


def test_a_repro_script_sets_the_mode_before_it_imports_torch(gaudi, tmp_path):
    case = next(case for case in conformance.select("smoke") if case.name == "cummax, int64, large integers")
    setting = conformance.repro.Setting("hpu:0", "lazy", 0, 1, "a stand-in")
    (tmp_path / "repro.py").write_text(conformance.repro.script([case], "", setting, compiled=False))
    child = subprocess.run(
        [sys.executable, tmp_path / "repro.py"], env=inherited_environment(), capture_output=True, text=True
    )
    assert child.returncode == 1, child.stderr
    assert "actual   [1, 1, 3, 3]" in child.stdout  # only lazy mode narrows int64
