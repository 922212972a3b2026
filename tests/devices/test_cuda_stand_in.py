"""The real timer, workers and reading of NVML, against a STAND-IN for a card: no figure here is a measurement."""

import math
import random
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

import opstudy
from opstudy.calling.calls import Call
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.run import notebooks
from opstudy.spec import PRESETS
from opstudy.system import devices, machine, nvml
from opstudy.system.processes import inherited_environment
from opstudy.timing import caches, load
from opstudy.timing import timer as timing

STAND_IN = Path(__file__).parent / "stand_in_cuda"
card = SimpleNamespace(**runpy.run_path(str(STAND_IN / "stand_in_card.py")))


@pytest.fixture
def cuda(monkeypatch):
    stand_in = card.StandInCuda()
    monkeypatch.setattr("opstudy.system.clock.now", lambda: stand_in.host_time)
    return stand_in


def time_calls(cuda, function, evict=None):
    timer = timing.Timer({"it": Call(function, [()])}, PRESETS["smoke"], devices.Device("cuda", cuda), str, evict)
    timer.warm_up("it", 1e-3)
    samples = timer.run_rounds(random.Random(0), int)
    return samples[-1].seconds, samples[-1].device_seconds


def test_the_wait_includes_the_launch_and_the_device_time_does_not(cuda):
    assert time_calls(cuda, cuda.kernel) == pytest.approx((card.LAUNCH + card.WARM + card.WAIT, card.WARM))


def test_a_cold_call_misses_the_cache_and_is_not_charged_for_the_eviction(cuda):
    assert time_calls(cuda, cuda.kernel, cuda.evict) == pytest.approx((card.LAUNCH + card.COLD + card.WAIT, card.COLD))


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_a_call_that_waits_for_the_device_has_no_device_time(cuda, cache):
    def waits():
        cuda.kernel()
        cuda.synchronize()

    assert time_calls(cuda, waits, cuda.evict if cache == "cold" else None)[1] is None


def watch(library):
    watching = nvml.CardWatch(nvml.Card(library, handle=None))
    watching.sample()
    return watching.read()


@pytest.mark.parametrize(
    ("state", "limits", "is_throttled"),
    [
        ({"mhz": 1700, "limits": 0x4}, "power cap", False),
        ({"mhz": 1100, "limits": 0x24}, "power cap, temperature", True),
        ({"mhz": 1100, "limits": 0x2}, "", False),  # its owner chose that clock
    ],
)
def test_only_a_limit_that_costs_a_quarter_of_the_clock_is_throttling(state, limits, is_throttled):
    row = watch(card.StandInNvml(**state))
    assert (row["gpu_mhz"], row["gpu_limits"], row["gpu_throttled"]) == (state["mhz"], limits, is_throttled)


@pytest.mark.parametrize(
    ("state", "is_busy"),
    [
        ({"processes": 1, "use": (0, 90)}, False),  # our own work
        ({"processes": 2, "use": (0, 90, 40, 0)}, False),  # a notebook has the card open
        ({"processes": 2, "use": (0, 90)}, True),
        ({"processes": 1, "use": (90,)}, True),  # another container's process, which is not listed
    ],
)
def test_only_another_process_at_work_makes_the_card_busy(state, is_busy, monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(nvml, "time", SimpleNamespace(monotonic=lambda: next(clock) / 10, sleep=float))
    row = watch(card.StandInNvml(**state))
    assert (row["gpu_busy"], row["other_gpu_processes"]) == (is_busy, state["processes"] - 1)


@pytest.mark.parametrize(("cores_of_others", "is_busy"), [(0.25, False), (1.9, True)])
def test_load_on_two_cpus_counts_only_if_it_leaves_none_to_launch_the_work(cores_of_others, is_busy, monkeypatch):
    monkeypatch.setattr(machine, "usable_cpus", lambda: [0, 1])
    monkeypatch.setattr("opstudy.system.clock.now", iter([0, 10]).__next__)
    monkeypatch.setattr(load.LoadWatch, "_others_seconds", iter([0, 10 * cores_of_others]).__next__)
    assert load.LoadWatch().read(threads=1) == (cores_of_others, is_busy)


def test_readings_that_a_card_lacks_are_blank_and_withhold_nothing():
    def unsupported(*_):
        raise OSError

    library = card.StandInNvml()
    vars(library).update(dict.fromkeys(vars(library), unsupported))
    assert not any(watch(library).values())


def returning(value, field="value"):
    """A function of the driver's C library. It writes through its last argument, and returns 0 for success."""
    return lambda *arguments: setattr(arguments[-1]._obj, field, value) or 0


@pytest.mark.parametrize(
    ("names", "other_processes"),
    [(["ClocksEventReasons", "ComputeRunningProcesses_v3"], 1), (["ClocksThrottleReasons"], None)],
    ids=["a new driver", "an old driver"],
)
def test_nvidias_own_bindings_give_every_reading(names, other_processes, monkeypatch):
    def two_processes(_, count, processes):
        count._obj.value = 2
        return pynvml.NVML_SUCCESS if processes else pynvml.NVML_ERROR_INSUFFICIENT_SIZE

    driver = SimpleNamespace(
        nvmlSystemGetDriverVersion=lambda text, _: setattr(text, "value", b"1.2") or 0,
        nvmlDeviceGetName=lambda _, text, __: setattr(text, "value", b"STAND-IN") or 0,
        nvmlDeviceGetHandleByUUID=lambda uuid, _: 0 if uuid.value == b"GPU-abc" else pynvml.NVML_ERROR_NOT_FOUND,
        nvmlDeviceGetEnforcedPowerLimit=returning(300_000),
        nvmlDeviceGetClockInfo=returning(1100),
        nvmlDeviceGetMaxClockInfo=returning(2000),
        nvmlDeviceGetUtilizationRates=returning(5, "gpu"),
    )
    setattr(driver, f"nvmlDeviceGetCurrent{names[0]}", returning(pynvml.nvmlClocksEventReasonSwThermalSlowdown))
    vars(driver).update({f"nvmlDeviceGet{name}": two_processes for name in names[1:]})
    monkeypatch.setattr(pynvml, "nvmlLib", driver)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(nvml, "_library", lambda: pynvml)

    assert nvml.find("another") is None
    found = nvml.find("abc")
    assert found.name() == "STAND-IN"
    assert found.describe() == {"driver": "1.2", "highest_mhz": 2000, "power_limit_watts": 300}
    watching = nvml.CardWatch(found)
    watching.sample()
    clock = {"gpu_mhz": 1100, "gpu_limits": "temperature", "gpu_throttled": True}
    assert watching.read() == clock | {"other_gpu_processes": other_processes, "other_gpu": 0.05, "gpu_busy": False}


def test_without_the_nvml_package_there_is_no_card(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvml._library.__wrapped__() is None


@pytest.fixture
def on_a_card(made_up):
    """Both variants are waited for alike, and one takes a third of the other's time on the device."""

    def build(disturbed_workers=0, **readings):
        tables = made_up({1: {"stock": [10e-6] * 4, "mine": [10e-6] * 4}}).tables
        samples, outcomes = tables["samples"], tables["outcomes"]
        samples["device_seconds"] = samples.variant.map({"stock": 6e-6, "mine": 2e-6})
        for column, value in readings.items():
            outcomes.loc[outcomes.worker < disturbed_workers, column] = value
        return Results(tables)

    return build


def test_the_verdict_is_on_the_wait_and_the_device_has_its_own(on_a_card):
    stock, mine = on_a_card().summary.itertuples()
    assert (mine.speedup, mine.device_speedup, mine.device_seconds) == pytest.approx((1, 3, 2e-6))
    assert (mine.verdict, mine.device_verdict, stock.device_verdict) == ("same", "faster", "baseline")
    assert (stock.launch_bound, mine.launch_bound) == (False, True)


def test_a_table_shows_both_times_and_says_which_the_verdict_uses(on_a_card, made_up):
    text = " ".join(repr(on_a_card()).split())
    assert "1 of 1 timed cases are launch-bound" in text
    assert "Verdicts use the time that a caller waits." in text
    assert "same 2.00 µs 3.00× (3.00–3.00) mine: launch-bound" in text
    assert "evice" not in repr(made_up({1: {"stock": [1.0] * 4}}))


@pytest.mark.parametrize(
    ("readings", "advice"),
    [
        ({"gpu_busy": True, "other_gpu": 0.8}, "other processes kept the card busy 80% of the time"),
        ({"gpu_throttled": True, "gpu_mhz": 900, "gpu_limits": "temperature"}, "throttled to 900 MHz (temperature)"),
    ],
)
def test_two_workers_on_a_disturbed_card_withhold_both_verdicts(on_a_card, readings, advice):
    assert on_a_card(1, **readings).summary.verdict[1] == "same"
    mine = on_a_card(2, **readings).summary.iloc[1]
    assert (mine.verdict, mine.device_verdict) == ("unclear", "unclear")
    assert advice in mine.advice


def test_the_cards_memory_sets_the_budget_as_far_as_the_host_can_follow(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 50 * 2**30)
    assert machine.memory_budget("quick", None) == 2.5 * 2**30
    assert machine.memory_budget("full", None, card_bytes=10 * 2**30) == 6 * 2**30
    assert machine.memory_budget("quick", None, card_bytes=80 * 2**30) == 30 * 2**30
    with pytest.raises(UsageError, match="at most the card's 10, not 20"):
        machine.memory_budget("quick", 20, card_bytes=10 * 2**30)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "cummax"])
def test_a_quick_study_on_a_card_has_an_input_beyond_an_h100s_l2(name, monkeypatch):
    def plan(_, op, cases):
        sizes.extend(4 * math.prod(map(int, case["shape"].split("x"))) for case in cases if "shape" in case)
        return cases

    sizes, names = [], {}
    monkeypatch.setattr(devices, "require", lambda *_: 80 * 2**30)
    monkeypatch.setattr(opstudy.Study, "plan", plan)
    for cell in (cell for cell in notebooks.find(name).cells if cell.cell_type == "code"):
        exec(cell.source, names)
        names["device"] = "cuda"
        if sizes:
            break
    assert max(sizes) > 50 * 2**20


@pytest.mark.slow
def test_tf32_can_be_turned_off_and_on_again_however_it_was_turned_on():
    program = """
import torch
from opstudy.system.devices import Device

device = Device("cuda", torch.cuda)
if hasattr(torch.backends, "fp32_precision"):
    torch.backends.fp32_precision = "tf32"
for is_on in (False, True):
    device.set_tf32({"matmul": is_on, "cudnn": is_on})
    print(*device.tf32().values(), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=inherited_environment(), text=True)
    assert printed.split() == ["False"] * 4 + ["True"] * 4


def test_an_eviction_rewrites_twice_what_the_caches_hold(monkeypatch):
    monkeypatch.setattr(machine, "cache_bytes", lambda: 4096)
    for use_torch in (False, True):
        memory = caches.evictor.__wrapped__(devices.Device("cpu"), use_torch)()
        assert (memory.nbytes, set(memory.tolist())) == (8192, {2})


@pytest.mark.slow
def test_workers_record_the_card(monkeypatch, tmp_path):
    def launches():
        torch.cuda.kernel()
        return 1.0

    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.delenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", raising=False)
    monkeypatch.setattr(devices, "require", devices.require.__wrapped__)  # so that no later test remembers this card
    results = opstudy.compare({"plain": launches}, reference=lambda: 1.0, device="cuda", preset="smoke")

    (plain,) = results.summary.itertuples()
    assert (plain.device_seconds, plain.launch_bound) == (pytest.approx(card.WARM), True)
    assert results.tables["outcomes"].gpu_throttled.all()
    assert results.experiments[0].facts["memory_budget"] == 0.6 * 2**30
    page = results.to_html(tmp_path / "page.html").read_text()
    for condition in ("name: STAND-IN", "1 GiB, L2 1 MiB", "driver: 1.2", "TF32 for matmul: False", "cudnn: True"):
        assert condition in page


@pytest.mark.slow
def test_a_device_side_assert_is_right_only_where_the_reference_refuses_the_index(monkeypatch):
    def pick(index):
        return torch.cuda.fail_an_assert() if index else 1.0

    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(devices, "require", devices.require.__wrapped__)
    edge_cases = {"out of range": (2,), "first": (0,), "second": (1,)}
    options = {"cases": [], "edge_cases": edge_cases, "reference": [1.0, 1.0].__getitem__, "device": "cuda"}
    assert list(opstudy.compare({"pick": pick}, **options).checks.status) == ["ok", "ok", "crashed"]
