"""Variants are checked first, in processes that time nothing, and `opstudy.check` is that stage alone."""

import itertools
import os
import sys
import time

import numpy as np
import pandas as pd
import pytest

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
    assert processes["reference"] == processes["short"]
    assert not processes["reference"] & processes["timing"]


@pytest.mark.parametrize("reference", [np.sort, None], ids=["with a reference", "without"])
def test_a_variant_that_goes_wrong_only_while_it_is_timed_is_caught(reference):
    calls = itertools.count()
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
