"""Variants are checked first, in processes that time nothing, and `opstudy.check` is that stage alone."""

import os
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch

import opstudy
from opstudy import Inconclusive, UsageError, Variant, grid
from opstudy.stages import check_stage, timing_stage
from opstudy.system import machine

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="cases are checked side by side on Linux only")


def logged(log, name, function):
    def call(*arguments, **options):
        with log.open("a") as file:
            print(name, os.getpid(), file=file)
        return function(*arguments, **options)

    return call


def processes_in(log):
    calls = pd.read_csv(log, sep=" ", names=["name", "process"])
    return calls.groupby("name").process.agg(set).to_dict()


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(machine, "default_threads", lambda: 2)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 16 * 2**30)


@pytest.fixture(scope="module")
def checked():
    variants = {"sort": np.sort, "stable": lambda x: np.sort(x, kind="stable"), "reversed": lambda x: np.sort(x)[::-1]}
    options = {"setup": lambda n: np.random.rand(n), "cases": grid(n=[3, 50]), "edge_cases": {"one": (np.ones(1),)}}
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(timing_stage, "run")
        return opstudy.check(variants, reference=np.sort, **options)


def test_check_gives_statuses_and_no_times(checked):
    assert list(checked.summary.status) == ["ok", "ok", "wrong"] * 2
    assert list(checked.checks.status) == ["ok"] * 3
    assert checked.summary.seconds.isna().all()
    assert checked.samples.empty
    assert "nothing was timed" in checked.answer.lower()


def test_a_test_can_assert_correctness_but_not_speed_from_check(checked, tmp_path):
    for results in (checked, opstudy.load(checked.save(tmp_path))):
        results.assert_correct("stable")
        with pytest.raises(AssertionError, match="reversed"):
            results.assert_correct()
        with pytest.raises(Inconclusive):
            results.assert_not_slower("stable")


def test_check_refuses_to_check_nothing():
    with pytest.raises(UsageError, match="use compare"):
        opstudy.check({"it": int}, check=False)


def test_a_worker_neither_runs_the_reference_nor_calls_what_failed(tmp_path):
    log = tmp_path / "log"
    variants = {"right": Variant(np.sort, probe=logged(log, "timing", lambda *_: {})), "short": lambda x: x[1:]}
    variants["short"] = logged(log, "short", variants["short"])
    reference = logged(log, "reference", np.sort)
    results = opstudy.compare(variants, setup=lambda: np.random.rand(9), reference=reference, preset="smoke")
    assert list(results.summary.status) == ["ok", "wrong"]
    processes = processes_in(log)
    assert processes["short"] < processes["reference"]  # the search runs the reference too, but not what failed
    assert not processes["reference"] & processes["timing"]


@pytest.mark.parametrize("reference", [np.sort, None], ids=["with a reference", "without"])
def test_a_variant_that_goes_wrong_only_while_it_is_timed_is_caught(reference):
    calls = iter(range(sys.maxsize))  # from Python 3.14 on, itertools.count cannot be pickled
    variants = {"tires": lambda x: np.sort(x) if next(calls) < 100 else x}
    options = {"setup": lambda: np.random.rand(9), "reference": reference}
    assert list(opstudy.check(variants, **options).summary.status) == ["ok"]
    row = opstudy.compare(variants, preset="smoke", **options).summary.iloc[0]
    assert row.status == "wrong"
    assert row.message.startswith("on a later call: ")


def test_an_output_that_varies_within_the_tolerance_is_checked_again_and_timed():
    def jitters(x):
        return x * (1 + int.from_bytes(os.urandom(1), "big") * 2.0**-52)

    results = opstudy.compare({"jitters": jitters}, setup=lambda: np.random.rand(9), reference=abs, preset="smoke")
    assert list(results.summary.status) == ["ok"]
    assert results.summary.seconds[0] > 0


@linux_only
def test_cases_are_checked_side_by_side(two_cores, tmp_path):
    def setup(n):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:  # alone, this would time out
            time.sleep(0.01)
        return np.random.rand(n)

    results = opstudy.check({"sort": np.sort}, setup=setup, cases=grid(n=[2, 3, 4, 5]), reference=np.sort, timeout=5)
    assert list(results.summary.status) == ["ok"] * 4


@linux_only
def test_cases_that_share_a_file_do_not_fail_each_other(two_cores, tmp_path):
    file, arrivals = tmp_path / "input.txt", tmp_path / "arrivals"
    arrivals.mkdir()

    def setup(n):
        file.write_text(str(n))
        (arrivals / str(os.getpid())).touch()
        while len(list(arrivals.iterdir())) < 2:
            time.sleep(0.01)
        time.sleep(0.1)  # so that the other process overwrites the file
        return np.random.rand(n)

    variants = {"reads": lambda x: x * int(file.read_text())}
    results = opstudy.check(variants, setup=setup, cases=grid(n=[2, 3, 4, 5]), reference=lambda x: x * len(x))
    assert list(results.summary.status) == ["ok"] * 4


@linux_only
@pytest.mark.parametrize(
    ("device", "budget_gib", "tasks", "processes"),
    [("cpu", 2.5, 9, 2), ("cpu", 2.5, 3, 1), ("cpu", 5, 9, 1), ("cuda", 2.5, 9, 1)],
)
def test_checks_share_the_machine_only_where_that_is_safe_and_pays(two_cores, device, budget_gib, tasks, processes):
    job = type("Job", (), {"device": device, "memory_budget": budget_gib * 2**30, "tasks": [None] * tasks})
    assert check_stage._process_count(job) == processes


@linux_only
def test_a_fault_that_shows_only_sometimes_is_kept(two_cores, tmp_path):
    log = tmp_path / "calls"

    def flaky(x):
        if len(x) > 1:
            return x
        with log.open("a") as file:
            file.write(".")
        return x + 1 if len(log.read_text()) in (1, 4) else x

    options = {"setup": lambda n: np.random.rand(n), "cases": grid(n=[2, 3, 4]), "edge_cases": {"one": (np.ones(1),)}}
    assert list(opstudy.check({"flaky": flaky}, reference=np.copy, **options).checks.status) == ["wrong"]


@linux_only
def test_a_crash_beside_a_hang_is_told_from_it(two_cores):
    def faulty(x):
        if len(x) == 2:
            time.sleep(600)
        if len(x) == 5:
            os.abort()
        import numpy.polynomial  # noqa: F401 - interpreters are then asked to import it, though one of them is busy

        return x

    options = {"setup": lambda n: np.random.rand(n), "cases": grid(n=[2, 3, 4, 5, 6, 7]), "timeout": 3}
    summary = opstudy.check({"faulty": faulty}, reference=np.copy, vary=False, **options).summary
    assert list(summary.status) == ["timeout", "ok", "ok", "crashed", "ok", "ok"]
    assert summary.message[0] == "the call took more than 3 s"
    assert "SIGABRT" in summary.message[3]


class RunningMean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return x - self.mean.lerp_(x, 0.1)


@pytest.mark.parametrize("is_argument", [False, True], ids=["as the variant", "as an argument"])
def test_an_output_that_follows_a_buffer_is_still_right_after_timing(is_argument):
    function = (lambda module, x: module(x)) if is_argument else RunningMean()

    def setup():
        return (RunningMean(), torch.randn(4)) if is_argument else (torch.randn(4),)

    results = opstudy.compare({"a": function, "b": function}, setup=setup, reference=function, preset="smoke")
    assert list(results.summary.message) == ["matches the reference"] * 2


def test_a_baseline_that_is_isolated_during_timing_still_checks_the_others():
    hoard = []
    variants = {
        "leaks": lambda x: hoard.append(bytearray(2**21)) or x,
        "jitters": lambda x: x * (1 + int.from_bytes(os.urandom(2), "big") * 2.0**-58),
    }
    summary = opstudy.compare(variants, setup=lambda: np.random.rand(99), preset="smoke").summary
    assert "the memory that is held between calls" in summary.message[0]
    assert summary.message[1] == "agrees with the baseline"


def test_no_check_waits_for_the_compiler():
    """Compiling the second variant discards the first one's code, and a call has less time than a compilation takes."""

    def slow_backend(graph, _inputs):
        time.sleep(1.2)
        return graph.forward

    variants = {
        "first": opstudy.compiled(lambda x: x + x, backend=slow_backend),
        "second": opstudy.compiled(lambda x: x * 2, backend="eager"),
    }
    results = opstudy.check(variants, setup=lambda: torch.randn(8), timeout=1)
    assert list(results.summary.status) == ["ok", "ok"], list(results.summary.message)
