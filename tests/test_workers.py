"""Forks and passes, variants that disturb their neighbours, and work that a timing would miss."""

import concurrent.futures
import errno
import functools
import os
import pickle
import resource
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import opstudy
from opstudy import Variant, compare, grid, spec
from opstudy.analysis.frame import with_scaling
from opstudy.errors import UsageError
from opstudy.sending import bulk, pickling
from opstudy.timing import schedule

slow = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")
BRIEF = spec.Preset(2, 2, 2, 0.0005, 0, 1, passes=4, allowance=10)


def by_variant(results):
    return results.summary.groupby("variant", sort=False).first()


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setitem(spec.PRESETS, "quick", BRIEF)


@slow
@linux_only
def test_forks_share_a_workers_passes_and_its_interpreter_serves_the_next_comparison(brief, tmp_path):
    log = tmp_path / "log"

    def setup(n):
        with log.open("a") as file:
            print(os.getppid(), os.getpid(), n, file=file)
        return np.ones(n)

    results = [compare({"sum": np.sum}, setup=setup, cases=grid(n=[1, 2]), vary=False) for _ in range(2)]
    seen = pd.read_csv(log, sep=" ", names=["interpreter", "fork", "n"])
    assert list(seen.n) == 2 * ([1, 1, 2, 2] + [1, 2] * BRIEF.workers * BRIEF.passes)  # the checks take two inputs
    assert (seen.interpreter.nunique(), seen.fork.nunique()) == (2, 6)
    assert list(results[0].summary.workers) == [2, 2]
    assert len(results[0].readings) == 4
    kept = results[0].samples.query("variant == 'sum' and not discarded")
    assert kept.groupby(["case", "worker"])["round"].nunique().min() >= BRIEF.passes * BRIEF.rounds


@slow
def test_every_pass_is_checked(brief, tmp_path):
    count = tmp_path / "count"
    count.write_text("")

    def setup():
        count.write_text(count.read_text() + ".")
        return np.arange(3.0)

    def late(answer):
        return lambda x: answer(x) if len(count.read_text()) > 5 else x

    variants = {"same": lambda x: x, "goes wrong": late(np.zeros_like), "rounds": late(lambda x: x * (1 + 2**-50))}
    rows = by_variant(compare(variants, setup=setup, reference=lambda x: x))
    assert list(rows.status) == ["ok", "wrong", "ok"]


@slow
@linux_only
def test_an_interpreter_that_has_threads_is_never_forked(brief, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    variant = Variant(int, probe=lambda _: {"parent": os.getppid(), "threads": threading.active_count()})
    readings = compare({"it": variant}, preset="smoke").readings
    assert (readings.probe_parent[0], readings.probe_threads[0]) == (os.getpid(), 2)


def passes_of(costs):
    preset = replace(BRIEF, passes=8, allowance=0.1)
    taking_part = {number: schedule.affordable(preset, number, "base", costs) for number in range(8)}
    return {name: [number for number in taking_part if name in taking_part[number]] for name in costs}


def test_a_costly_variant_takes_part_in_few_passes_that_lie_far_apart():
    found = passes_of({"base": 0.01, "slow": 0.03, "compiled": 3})
    assert found == {"base": list(range(8)), "slow": [0, 2, 4, 6], "compiled": [0]}


@slow
def test_the_first_worker_learns_from_its_first_pass_what_is_too_costly_to_repeat(monkeypatch):
    monkeypatch.setitem(spec.PRESETS, "quick", replace(BRIEF, allowance=0.1))

    def slow_to_prepare(x):
        time.sleep(0.3)

    variants = {"costly": Variant(np.sum, prepare=slow_to_prepare)}
    samples = compare(variants, setup=lambda: np.ones(3), vary=False).tables["samples"]
    assert set(zip(samples.worker, samples.pass_number, strict=True)) == {(0, 0), (1, 0)}


def test_no_variant_outlasts_the_baseline():
    assert passes_of({"base": 0.15, "quick": 0.001}) == {"base": [0, 4], "quick": [0, 4]}


def state():
    denormal = torch.tensor([1e-40], dtype=torch.float32) * 1
    settings = (torch.backends.mkldnn.enabled, torch.is_grad_enabled(), torch.get_num_threads(), bool(denormal))
    return str((*settings, torch.get_default_dtype()))


CHANGES = {
    "torch.backends.mkldnn.enabled": lambda: setattr(torch.backends.mkldnn, "enabled", False),
    "the default dtype": lambda: torch.set_default_dtype(torch.float64),
    "grad mode": lambda: torch.set_grad_enabled(False),
    "the flushing of denormals": lambda: torch.set_flush_denormal(True),
    "torch's thread count": lambda: torch.set_num_threads(1),
}


@slow
@pytest.mark.extras
def test_a_variant_that_changes_the_process_runs_apart_and_is_named():
    usual, hoard, calls = str((True, True, 2, True, torch.float32)), [], iter(range(10**9))
    weights, scratch = np.zeros(2**18), np.zeros(2**18)

    def bystander(x):
        assert state() == usual
        assert not weights[0]
        return x

    variants = {name: lambda x, change=change: (change(), x)[1] for name, change in CHANGES.items()}
    variants |= {
        "bystander": bystander,
        "the memory that is held between calls": lambda x: hoard.append(bytearray(2**21)) or x,
        "data that it closes over": lambda x: (weights.fill(1), x)[1],
        "has its own buffer": lambda x: (scratch.fill(1), x)[1],
        "late": lambda x: (next(calls) > 4 and torch.set_grad_enabled(False), x)[1],
    }
    options = {"setup": lambda n: (bystander(torch.ones(n)),), "cases": grid(n=[1, 2]), "threads": 2}
    summary = compare(variants, preset="smoke", **options).summary
    assert set(summary.status) == {"ok"}
    said = summary.groupby("variant").message.first().str.partition("since it changes ")[2]
    assert said.to_dict() == {name: name for name in variants} | {
        "bystander": "",
        "has its own buffer": "",
        "late": "grad mode",
    }
    assert summary.message[len(CHANGES)] == "agrees with the baseline"
    assert set(summary.query('variant == "torch\'s thread count"').threads) == {1}


@slow
def test_an_isolated_baseline_does_not_change_the_process_that_borrows_its_answer():
    variants = {"base": Variant(lambda: CHANGES["grad mode"]() and True, isolated=True), "it": torch.is_grad_enabled}
    assert compare(variants, preset="smoke").summary.message[1] == "agrees with the baseline"


@slow
def test_a_reference_may_not_change_the_process():
    summary = compare({"it": int}, reference=lambda: CHANGES["grad mode"]() and 0, preset="smoke").summary
    assert "it changed grad mode for the variants too" in summary.message[0]


@slow
def test_a_child_that_a_variant_forks_does_not_carry_on_as_the_worker(tmp_path):
    log = tmp_path / "log"

    def forks():
        with log.open("a") as file:
            print(os.getpid(), file=file)
        if child := os.fork():
            os.waitpid(child, 0)
        return 0

    results = compare({"calm": int, "forks": forks}, preset="smoke")
    assert list(results.summary.status) == ["ok", "ok"]
    assert len(set(log.read_text().split())) == 3  # the processes that check, search and time


@pytest.mark.parametrize("data", [np.random.rand(600, 300).T, torch.rand(600, 600)[::2], torch.rand(2**20).bfloat16()])
def test_data_that_functions_share_is_sent_and_loaded_once(data, tmp_path, monkeypatch):
    with (tmp_path / "data").open("w+b") as file:
        writer = bulk.Writer(file)
        packed = [pickling.pack(function, "it", writer) for function in (lambda: data, lambda: data[:], lambda: data)]
        monkeypatch.setattr(bulk, "reader", bulk.Reader())
        bulk.reader.descriptor = file.fileno()
        first, second, _ = (pickle.loads(each)() for each in packed)
        is_tensor = torch.is_tensor(data)
        assert writer.shared_offsets == (0,)
        assert file.tell() == (data.untyped_storage().nbytes() if is_tensor else data.nbytes)
    assert max(map(len, packed)) < 5000
    assert (first == data).all()
    assert first.stride() == data.stride() if is_tensor else first.strides == data.strides
    first[0] = 7
    assert (second[0] == 7).all()


def work(x):
    time.sleep(0.002)
    return np.sort(x)


def remembered(key):
    answers = {}
    return lambda x: answers[key(x)] if key(x) in answers else answers.setdefault(key(x), work(x))


class Lazy:
    """A stand-in for an array that is computed when it is read."""

    def __init__(self, compute):
        self.get = functools.cache(compute)
        self.shape = (1000,)

    def __array__(self, *_, **__):
        return self.get()


class Asynchronous(Lazy):
    """A stand-in for JAX's array."""

    def block_until_ready(self):
        self.get()


def in_background(x):
    output = np.sort(x)
    threading.Thread(target=time.sleep, args=[0.02]).start()
    return output


@pytest.fixture(scope="module")
def shortcuts():
    def pooled(waits):
        pool = concurrent.futures.ThreadPoolExecutor(1)
        return lambda x: pool.submit(work, x).result() if waits else pool.submit(work, x)

    warm = []
    variants = {
        "honest": work,
        "by address": remembered(lambda x: x.ctypes.data),
        "by contents": remembered(lambda x: x.tobytes()),
        "warms up": lambda x: np.sort(x) if warm else warm.append(1) or work(x),
        "lazy": lambda x: Lazy(lambda: work(x)),
        "wrapped": lambda x: Lazy(lambda done=work(x): done),  # noqa: B008
        "asynchronous": lambda x: Asynchronous(lambda: work(x)),
        "generator": lambda x: (value for value in work(x)),
        "future": Variant(prepare=lambda x: pooled(waits=False)),
        "waits for its thread": Variant(prepare=lambda x: pooled(waits=True)),
        "in the background": in_background,
    }
    return compare(variants, setup=lambda: np.random.rand(1000), check=lambda *_: True, preset="smoke")


@slow
@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("by address", "skips work that it has done before"),
        ("by contents", "skips work that it has done before"),
        ("lazy", "until the output is read"),
        ("generator", "returns a generator"),
        ("future", "only"),
        ("in the background", "still at work"),
    ],
)
def test_work_that_a_timing_would_miss_is_flagged(shortcuts, variant, message):
    row = shortcuts.summary.set_index("variant").loc[variant]
    assert (row.status, np.isnan(row.speedup)) == ("flagged", True)
    assert message in row.message
    assert variant in shortcuts.experiments[0].failed_variants


@slow
def test_work_that_can_be_waited_for_is_timed_in_full(shortcuts):
    rows = by_variant(shortcuts)
    assert (rows.seconds[["honest", "wrapped", "asynchronous", "waits for its thread"]] >= 0.002).all()
    assert rows.status["warms up"] == "ok"


@slow
def test_a_tensors_address_and_a_functions_own_cache_are_no_way_round():
    answers = {}

    def by_address(x):
        return answers.get(x.data_ptr()) or answers.setdefault(x.data_ptr(), [torch.from_numpy(work(x.numpy()))])

    rows = by_variant(compare({"kept": by_address}, setup=lambda: torch.rand(64, 64), preset="smoke"))
    assert rows.status["kept"] == "flagged"
    cached = Variant(prepare=lambda n: functools.cache(abs))
    assert by_variant(compare({"cached": cached}, setup=lambda: 3, preset="smoke")).status["cached"] == "flagged"


@slow
def test_a_sweep_has_a_row_for_each_thread_count():
    def counts(*_):
        return {"torch": torch.get_num_threads(), "blas": int(os.environ["OPENBLAS_NUM_THREADS"])}

    variants = {"it": Variant(torch.exp, probe=counts)}
    results = compare(variants, setup=lambda n: torch.ones(n), cases=grid(n=[4, 8]), threads=[1, 2], preset="smoke")
    assert results.summary[["case_n", "case_threads", "threads"]].to_numpy().tolist() == [
        [n, count, count] for n in (4, 8) for count in (1, 2)
    ]
    readings = results.readings
    assert list(readings.probe_torch) == list(readings.probe_blas) == list(readings.case_threads)
    rows = with_scaling(results.experiments[0].rows)
    assert rows.scaling[3] == pytest.approx(rows.seconds[2] / rows.seconds[3])


@slow
def test_threads_that_setup_sets_are_recorded_and_hold_for_that_case_only():
    def setup(own):
        return (torch.set_num_threads(1),) if own else (None,)

    summary = compare(
        {"a": str, "b": str}, setup=setup, cases=grid(own=[True, False]), threads=2, preset="smoke"
    ).summary
    assert set(summary.status) == {"ok"}
    assert list(summary.threads) == [1, 1, 2, 2] or sys.platform != "linux"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": []}, "list of different counts"),
        ({"threads": [2, 2]}, "list of different counts"),
        ({"threads": [1, 0]}, "at least 1"),
        ({"threads": [1], "setup": lambda threads: 0, "cases": grid(threads=[1])}, "no case can have its own"),
        ({"threads": [1, 2], "variants": {"a": Variant(int, env={"OMP_NUM_THREADS": "1"})}}, "cannot be swept"),
        ({"profile": "yes"}, "True or False"),
    ],
)
def test_a_bad_sweep_or_profile_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        compare(**{"variants": {"a": int}, **options})


@slow
def test_a_profile_and_the_largest_error_say_why(tmp_path):
    variants = {"twice": lambda x: x.exp().exp(), "off": lambda x: (x + 0.5).numpy(), "nan": lambda x: x * np.nan}
    options = {"setup": lambda: torch.zeros(1000), "reference": lambda x: x.exp().exp()}
    results = opstudy.load(compare(variants, profile=True, preset="smoke", **options).save(tmp_path))
    assert set(results.profile.variant) == {"twice", "off"}
    profile = results.profile.query("variant == 'twice'").set_index("operator")
    assert set(profile.index) == {"aten::exp", "(outside operators)"}
    assert (profile.calls["aten::exp"], profile.allocated_bytes["aten::exp"]) == pytest.approx((2, 8000))
    assert profile.share.sum() == pytest.approx(1)
    assert list(results.summary.max_error) == pytest.approx([np.e - float(np.float32(np.e)), np.e - 0.5, np.inf])


def test_a_run_without_a_profile_has_an_empty_one(made_up, tmp_path):
    results = opstudy.load(made_up({1: {"base": [1.0]}}).save(tmp_path))
    assert (len(results.profile), "share" in results.profile) == (0, True)


@slow
@pytest.mark.parametrize("size", ["2**21", "1"], ids=["before the worker starts", "in the worker"])
def test_a_full_disk_is_reported_as_that(size):
    """A limit on the size of files stands in for the disk."""
    script = f"""
import numpy as np, opstudy
data = np.ones({size})
def fails(): raise ValueError(data.size * "x" * 2**20)
opstudy.compare(dict(fails=fails), preset="smoke")
"""
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2**19, 2**19))
    child = subprocess.run([sys.executable, "-B", "-c", script], preexec_fn=limit, capture_output=True, text=True)
    assert f"[Errno {errno.EFBIG}] the disk that holds" in child.stderr.splitlines()[-1]


@slow
def test_a_scripts_function_compiles_when_another_module_calls_it():
    script = """
import opstudy, torch
SCALE = 2
def double(x): return torch.mul(x, SCALE)
class Layer(torch.nn.Module):
    def forward(self, x): return double(x)
variants = {"direct": double, "inside": torch.nn.Sequential(Layer())}
variants = {name: opstudy.compiled(each, backend="eager", fullgraph=True) for name, each in variants.items()}
print(*opstudy.compare(variants, setup=lambda: torch.ones(2), preset="smoke").summary.message, sep="|")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == "not checked: there is no reference|agrees with the baseline"
