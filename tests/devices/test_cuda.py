"""On a real NVIDIA card: `make test-device`. These compare times, so the card must be otherwise idle."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

import opstudy

DEVICE = os.environ.get("DEVICE", "")
if not DEVICE.startswith("cuda"):
    pytest.skip("needs DEVICE=cuda", allow_module_level=True)
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.slow

TINY, LARGE = 2**10, 2**25  # float32 elements


@triton.jit
def add_one_kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places, places < count) + 1, places < count)


def triton_add(x):
    y = torch.empty_like(x)
    add_one_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


VARIANTS = {
    "torch": lambda x: x + 1,
    "triton": triton_add,
    "two kernels": lambda x: (x + 0.5) + 0.5,
    "waits": lambda x: x + x.new_ones(()).item(),
}


def setup(n):
    return torch.randint(1000, (n,)).float()


def fact(results, key):
    return json.loads(results.provenance.set_index("key").value[key])


@pytest.fixture(scope="module")
def card():
    torch.cuda.set_device(torch.device(DEVICE).index or 0)
    return torch.cuda.get_device_properties(torch.cuda.current_device())


@pytest.fixture(scope="module")
def sizes(card):
    """Bound by launches; an input and an output that fit in the L2 together; and beyond it."""
    return [TINY, 2 ** (card.L2_cache_size // 16).bit_length() // 2, LARGE]


@pytest.fixture(scope="module")
def tritons_times(sizes):
    """do_bench empties the L2 before each call, and do_bench_cudagraph does not. This process keeps the card open."""
    times = {}
    for n in sizes:
        x = setup(n).to(DEVICE)
        for name in ("torch", "triton", "two kernels"):
            for cache, bench in {"cold": triton.testing.do_bench, "warm": triton.testing.do_bench_cudagraph}.items():
                times[cache, n, name] = bench(lambda f=VARIANTS[name], x=x: f(x), rep=20, return_mode="median") / 1000
    return pd.Series(times)


@pytest.fixture(scope="module")
def runs(sizes, tritons_times):
    cases = opstudy.grid(n=sizes)
    return {
        cache: opstudy.compare(VARIANTS, setup=setup, cases=cases, check="exact", device=DEVICE, cache=cache)
        for cache in ("warm", "cold")
    }


@pytest.fixture(scope="module")
def rows(runs, tritons_times):
    rows = pd.concat({cache: results.summary.set_index(["case_n", "variant"]) for cache, results in runs.items()})
    assert set(rows.status) == {"ok"}, set(rows.message)
    return rows.assign(triton_seconds=tritons_times)


def test_device_times_agree_with_tritons(rows, runs, capsys):
    shown = rows[["seconds", "device_seconds", "triton_seconds"]].mul(1e6).round(1)
    shown.columns = ["waited µs", "device µs", "triton.testing µs"]
    shown = shown.join(rows[["speedup", "verdict", "device_speedup", "device_verdict", "launch_bound"]].round(2))
    with capsys.disabled():
        print(f"\n\n{fact(runs['warm'], 'processes')['0']['gpu']}\n{shown.to_string()}\n")
    both = rows.dropna(subset="triton_seconds")
    # A graph's kernels follow each other more closely than a stream's, by a microsecond or so.
    allowed = 0.15 * both.triton_seconds + 3e-6
    assert both[~((both.device_seconds - both.triton_seconds).abs() < allowed)].index.tolist() == []


def test_a_tiny_case_is_launch_bound_and_a_large_one_is_not(rows):
    assert rows.launch_bound["warm", TINY, "torch"]
    assert not rows.launch_bound["warm", LARGE, "torch"]


def test_twice_the_kernels_are_slower_on_the_device(rows):
    assert set(rows.loc["warm", :, "two kernels"].device_verdict) == {"slower"}


def test_a_call_that_waits_for_the_device_has_no_device_time(rows):
    waits = rows.loc[:, :, "waits"]
    assert waits.device_seconds.isna().all()
    assert waits.seconds.notna().all()


def test_a_cold_cache_slows_what_fits_in_it_and_nothing_larger(rows, sizes):
    ratios = (rows.device_seconds["cold"] / rows.device_seconds["warm"]).loc[:, "torch"]
    assert ratios[sizes[1]] > 1.3
    assert ratios[LARGE] == pytest.approx(1, abs=0.15)


def test_the_card_is_recorded_and_sets_the_budget(runs, card):
    results = runs["warm"]
    gpu, outcomes = fact(results, "processes")["0"]["gpu"], results.tables["outcomes"]
    assert (gpu["memory_bytes"], gpu["l2_bytes"]) == (card.total_memory, card.L2_cache_size)
    assert gpu.get("driver"), "NVML did not find the card, so nothing watches its clock or its other users"
    assert outcomes.gpu_mhz.between(100, gpu["highest_mhz"]).all()
    host_gib = fact(results, "machine")["memory_gib"]
    assert fact(results, "memory_budget") == pytest.approx(0.6 * min(card.total_memory, host_gib * 2**30), rel=0.1)


def test_a_process_that_only_has_the_card_open_withholds_nothing(runs):
    assert not runs["warm"].tables["outcomes"].gpu_busy.any()
    assert runs["warm"].summary.set_index(["case_n", "variant"]).verdict[LARGE, "two kernels"] == "slower"


def test_a_process_that_works_on_the_card_is_noticed():
    program = (
        f"import torch\nx = torch.eye(4096, device={DEVICE!r})\nprint(flush=True)\nwhile True: (x @ x).sum().item()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            results = opstudy.compare({"add": lambda x: x + 1}, setup=lambda: setup(8), device=DEVICE, preset="smoke")
        finally:
            other.kill()
    assert results.tables["outcomes"].gpu_busy.all()


def test_work_on_the_card_is_refused_when_the_device_is_the_cpu():
    results = opstudy.compare(
        {"as given": lambda x: x + 1, "moves it": lambda x: x.to(DEVICE) + 1},
        setup=lambda where: torch.ones(8, device=where),
        cases=opstudy.grid(where=[DEVICE, "cpu"]),
        preset="smoke",
    )
    assert list(results.summary.status) == ["error", "error", "ok", "error"]
    assert all("give device='cuda'" in message for message in results.summary.query("status != 'ok'").message)
