"""`compare` with real workers. Each costs seconds to start, so one comparison serves many tests."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import opstudy
from opstudy import Variant, compare, grid, spec
from opstudy.calling import failures
from opstudy.calling.calls import argument_sets
from opstudy.errors import UsageError
from opstudy.system.processes import guarded

pytestmark = pytest.mark.slow


def softmax(x):
    return torch.softmax(x, -1)


def raising(error):
    def variant(*_):
        raise error

    return variant


def right_at_first(afterwards):
    calls = iter(range(sys.maxsize))  # from Python 3.14 on, itertools.count cannot be pickled
    return lambda x: afterwards(x) if next(calls) else softmax(x)


def only_when_small(fault):
    return lambda x: fault() if x.shape == (2, 8) else softmax(x)


@pytest.fixture(scope="module")
def cheats():
    variants = {
        "torch": softmax,
        "abort": only_when_small(os.abort),
        "hang": only_when_small(lambda: ctypes.PyDLL(None).sleep(600)),  # it holds the GIL
        "zeros": torch.zeros_like,
        "half": lambda x: softmax(x.half()).float(),
        "changes input": lambda x: x.copy_(softmax(x)),
        "prepare changes input": Variant(softmax, prepare=lambda x: (x.add_(1),)),
        "raises": raising(ValueError("<b>no</b> /home/someone/secret/model.py")),
        "exits": raising(SystemExit(0)),
        "declines": raising(NotImplementedError("not here")),
        "needs": Variant(softmax, needs=["no_such_module"]),
        "greedy": Variant(softmax, memory=lambda x: 2**50),
        "wrong when warm": right_at_first(torch.zeros_like),
        "raises when warm": right_at_first(raising(RuntimeError("later"))),
        "sets threads": lambda x: (torch.set_num_threads(3), softmax(x))[1],
        "torch.ops": lambda x: (torch.backends.cudnn.enabled, torch.ops.aten._safe_softmax(x, -1))[1],
        "built": Variant(prepare=lambda x: torch.nn.Softmax(-1)),
    }
    return compare(
        variants,
        setup=lambda cols: (torch.randn(2, cols),),
        cases=grid(cols=[8, 50_000]),
        reference=softmax,
        check="relative",
        edge_cases={"masked": (torch.full((2,), -torch.inf),)},
        preset="smoke",
        timeout=3,
    )


@pytest.mark.parametrize(
    ("variant", "statuses", "message"),
    [
        ("torch", "ok ok", "matches the reference"),
        ("torch.ops", "ok ok", "matches the reference"),
        ("built", "ok ok", "matches the reference"),
        ("abort", "crashed ok", "SIGABRT"),
        ("hang", "timeout ok", "more than 3 s"),
        ("zeros", "wrong wrong", "got 0 at [0, 0]"),
        ("half", "wrong wrong", "values differ"),
        ("changes input", "wrong wrong", "changed its input"),
        ("prepare changes input", "wrong wrong", "changed its input"),
        ("raises", "error error", "ValueError: <b>no</b> …/model.py"),
        ("exits", "error error", "SystemExit"),
        ("declines", "unsupported unsupported", "not here"),
        ("needs", "unsupported unsupported", "no_such_module"),
        ("greedy", "skipped skipped", "the budget is"),
        ("wrong when warm", "wrong wrong", "on a second input"),
        ("raises when warm", "error error", "on a later call: RuntimeError"),
        ("sets threads", "ok ok", "it ran apart from the others, since it changes torch's thread count"),
    ],
)
def test_each_variant_gets_its_own_status(cheats, variant, statuses, message):
    rows = cheats.summary[cheats.summary.variant == variant]
    assert list(rows.status) == statuses.split()
    assert message in rows.message.iloc[0]
    assert list(rows.verdict.notna()) == list(rows.status == "ok")
    assert list(rows.seconds > 0) == list((rows.status == "ok") | (variant in ("zeros", "half", "wrong when warm")))


def test_a_failed_edge_case_does_not_stop_timing(cheats):
    check = cheats.checks.set_index("variant").loc["torch.ops"]
    assert (check.status, check.input) == ("wrong", "[-inf, -inf] (float32)")
    assert len(cheats.samples.query("variant == 'torch.ops' and case_cols == 8")) > 0


def test_a_wrong_edge_case_has_what_was_expected_and_what_came(cheats):
    check = cheats.checks.set_index("variant").loc["zeros"]
    assert (check.expected, check.actual) == ("[nan, nan] (float32)", "[0.0, 0.0] (float32)")


def test_an_error_has_the_users_frames_only(cheats):
    (text,) = set(cheats.tables["outcomes"].query("variant == 'raises'").traceback)
    assert re.fullmatch(r"In variant, line \d+ of test_compare.py:\n    raise error", text)


def test_a_wrong_number_of_arguments_is_never_the_expected_error():
    edge_cases = {"lacks dim": (torch.ones(2),), "built later": lambda: (torch.ones(2),), "text": ("text", 0)}
    edge_cases["built later"] = opstudy.EdgeCase(edge_cases["built later"])
    variants = {"torch": lambda *given: torch.cumsum(torch.ones(1) + given[0], given[1]), "short": lambda x: x}

    def reference(*given):
        return (lambda x, dim: torch.cumsum(torch.ones(1) + x, dim))(*given)

    checks = compare(variants, cases=[], reference=reference, edge_cases=edge_cases, preset="smoke").checks
    assert list(checks.status) == ["error"] * 4 + ["ok", "error"]
    assert "required positional argument: 'dim'" in checks.message[0]


def test_a_private_comparison_quotes_no_value_but_in_the_terminal(capsys):
    variants = {"right": lambda x: x, "wrong": lambda x: x + 1, "raises": lambda x: {}[x.item()]}
    options = {"edge_cases": {"one": (np.array([4325.0]),)}, "metrics": {"m": lambda actual, _: {}[actual.item()]}}
    results = compare(variants, setup=lambda: np.array([4321.0]), **options, private=True, preset="smoke")
    assert list(results.summary.status) == list(results.checks.status) == ["ok", "wrong", "error"]
    assert "the metric m raised" in results.summary.message[0]
    texts = [results.tables[name].select_dtypes(exclude="number").to_csv() for name in ("outcomes", "checks")]
    assert not any("432" in text for text in texts)
    assert "expected 4321" in capsys.readouterr().err


def test_smoke_is_not_evidence(cheats):
    row = cheats.summary.query("variant == 'built'").iloc[0]
    assert (row.verdict, np.isnan(row.speedup_low)) == ("unclear", True)
    assert "not evidence" in row.advice
    assert "not evidence" in repr(cheats)


def test_messages_stay_text_in_html(cheats, tmp_path):
    for page in (cheats._repr_html_(), cheats.to_html(tmp_path / "page.html").read_text()):
        assert "&lt;b&gt;no&lt;/b&gt;" in page
        assert "<b>no</b>" not in page


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    """Two workers whose variants write down what they see."""
    log = tmp_path_factory.mktemp("observed") / "log"
    strided = np.arange(40.0).reshape(4, 10)[::-1, ::2]

    def observer(name):
        def variant(table, view, batch):
            seen = (name, os.getpid(), torch.get_num_threads(), table.strides, view.strides, batch, table[0, 0].item())
            with log.open("a") as file:
                print((*seen, os.environ.get("FLAVOUR"), os.environ["MALLOC_MMAP_THRESHOLD_"]), file=file)
            time.sleep(0.002)
            return np.full(2**22, table[0, 0])

        return variant

    variants = {
        "plain": observer("plain"),
        "converted": Variant(observer("converted"), prepare=lambda t, *rest: (np.ascontiguousarray(t), *rest)),
        "apart": Variant(observer("apart"), env={"FLAVOUR": "mint"}),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(spec.PRESETS, "quick", spec.Preset(2, 8, 8, 0.001, 0, 1))
        results = compare(
            variants,
            setup=lambda: (np.asfortranarray(np.random.rand(3, 2)), strided, spec.Pool(range(500))),
            threads=3,
            vary=False,
        )
    return results, [eval(line) for line in log.read_text().splitlines()]


def test_inputs_keep_their_strides_until_prepare_changes_them(observed):
    strides = {(name, table, view) for name, _, _, table, view, *_ in observed[1]}
    assert strides == {("plain", (8, 24), (-80, 16)), ("converted", (16, 8), (-80, 16)), ("apart", (8, 24), (-80, 16))}


def test_workers_have_the_threads_asked_for_one_seed_and_a_pinned_allocator(observed):
    results, calls = observed
    assert {(call[2], call[8]) for call in calls} == {(3, "33554432")}
    assert {call[6] for call in calls if call[5]} == {np.random.RandomState(0).rand()}
    assert set(results.summary.threads) == {3}


def test_an_isolated_variant_has_its_own_workers_and_variables(observed):
    results, calls = observed
    shared, apart = ({call[1] for call in calls if call[0] == name} for name in ("converted", "apart"))
    assert len(shared) == len(apart) == 3  # one process that checks, and two workers
    assert not shared & apart
    assert {call[7] for call in calls if call[0] == "apart"} == {"mint"}
    assert {call[7] for call in calls if call[0] == "converted"} == {None}
    assert list(results.summary.message[1:]) == ["agrees with the baseline"] * 2
    assert (results.summary.speedup_low <= results.summary.speedup_high).all()


def test_rounds_are_shuffled_and_hold_a_control(observed):
    orders = observed[0].samples.query("group == 0").groupby(["worker", "round"]).variant.agg(tuple)
    assert {tuple(sorted(order)) for order in orders} == {("(control)", "converted", "plain")}
    assert orders.nunique() > 2


def test_timed_calls_never_repeat_a_neighbours_batch(observed):
    calls = observed[1]
    worker = [call[1] for call in calls if call[0] == "converted"][-1]
    batches = [call[5] for call in calls if call[1] == worker and call[5]]
    assert batches
    assert batches == list(range(1, len(batches) + 1))


def test_time_memory_and_preparation_are_recorded(observed):
    summary = observed[0].summary
    assert (summary.seconds >= 0.002).all()
    assert list(summary.prepare_seconds.notna()) == [False, True, False]
    assert (summary.copy_seconds > 0).all()
    if sys.platform == "linux":
        assert summary.peak_bytes.between(30 * 2**20, 40 * 2**20).all()


def test_joining_an_op_brings_its_rivals_edge_cases_and_gradients():
    op = opstudy.ops.safe_softmax.only("aten._safe_softmax", "decomposition")
    mine = {
        "no gradient": lambda x, dim: torch.softmax(x.detach(), dim),
        "bad gradient": lambda x, dim: torch.softmax(x.detach(), dim) + (x - x.detach()),
    }
    edge_cases = {"mine": (torch.arange(3.0), -1)}
    results = compare(mine, op=op, cases=grid(shape="4x9"), edge_cases=edge_cases, backward=True, preset="smoke")
    own = results.checks.query("edge_case == 'mine'")
    assert list(own.status) == ["ok", "ok", "unsupported", "wrong"]
    assert own.message.iloc[3].startswith("gradient: ")
    assert list(results.summary.status) == ["ok", "ok", "unsupported", "wrong"]
    assert results.summary.message[3].startswith("gradient: ")
    failed = results.checks.query("variant in @op.variants and status != 'ok'")
    assert list(failed.variant) == ["decomposition"] * 2
    assert list(failed.edge_case) == list(op.gradient_cases)


def test_rows_survive_a_failed_baseline_and_a_failed_setup():
    variants = {"broken": raising(KeyError("k")), "first": lambda x: x + 1, "second": lambda x: 1 + x}
    results = compare(variants, setup=lambda n: 1 // n, cases=grid(n=[0, 1]), preset="smoke")
    summary = results.summary
    assert list(summary.status) == ["error"] * 4 + ["ok"] * 2
    assert summary.message[1].startswith("setup failed: ZeroDivisionError")
    assert list(summary.message[4:]) == ["not checked: there is no reference", "agrees with first"]
    assert summary.verdict.isna().all()
    assert results.experiments[0].unchecked_variants == {"first", "second"}
    assert (summary.seconds[4:] > 0).all()


def test_a_study_whose_reference_cannot_run_fails():
    study = opstudy.Study("study", preset="smoke")
    with pytest.raises(RuntimeError, match=r"sizes: the reference, given float64 inputs, failed: .*dtype"):
        study.compare("sizes", {"a": abs}, setup=lambda: torch.ones(2), reference=lambda x: x @ torch.ones(2))


def test_a_lost_device_ends_the_worker(monkeypatch, capsys):
    monkeypatch.setattr(os, "_exit", sys.exit)
    failures.exit_if_device_is_lost(int, ValueError("harmless"))
    with pytest.raises(SystemExit):
        failures.exit_if_device_is_lost(raising(RuntimeError("still broken")), RuntimeError("device-side assert"))
    assert capsys.readouterr().err == "the device was lost after RuntimeError: device-side assert\n"


@pytest.mark.skipif(sys.platform != "linux", reason="threads are watched on Linux only")
def test_a_spinning_pool_gets_its_variants_moved_apart(monkeypatch):
    def spin():
        while True:
            np.sin(np.ones(100_000))

    def start_pool():
        threading.Thread(target=spin, daemon=True).start()

    monkeypatch.setitem(spec.PRESETS, "smoke", spec.Preset(1, 12, 12, 0.02, 0, 1))
    results = compare({"calm": int, "spins": Variant(int, prepare=start_pool)}, threads=1, preset="smoke")
    assert results.samples.groupby("variant").group.first().to_dict() == {"(control)": 0, "calm": 0, "spins": 1}
    assert results.summary.set_index("variant").threads.to_dict() == {"calm": 1, "spins": 2}
    assert "spins used extra threads" in repr(results)
    assert "spins: it used 2 threads, though it was given 1" in repr(results)


def test_calls_that_wait_on_a_busy_machine_are_retried_then_flagged(monkeypatch):
    monkeypatch.setitem(spec.PRESETS, "smoke", spec.Preset(1, 10, 10, 0.02, 1, 1))
    with guarded([sys.executable, "-c", "while True: pass"]):
        results = compare({"only": lambda: time.sleep(1e-4)}, threads=os.cpu_count(), preset="smoke")
    assert results.summary.busy.all()
    assert results.samples.discarded.value_counts().to_dict() == {True: 20, False: 20}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a thread slept")
def test_calls_on_one_thread_know_the_time_that_a_busy_machine_took_from_them(monkeypatch):
    def on_one_core():
        os.sched_setaffinity(0, [core])
        return ()

    core = min(os.sched_getaffinity(0))
    monkeypatch.setitem(spec.PRESETS, "smoke", spec.Preset(1, 10, 10, 0.02, 1, 1))
    with guarded([sys.executable, "-c", f"import os\nos.sched_setaffinity(0, [{core}])\nwhile True: pass"]):
        results = compare({"only": int}, setup=on_one_core, threads=os.cpu_count(), preset="smoke")
    assert results.tables["outcomes"].lost_time_known.all()
    assert not results.samples.discarded.any()
    assert results.samples.lost_seconds.sum() > 0


def test_a_killed_script_leaves_no_worker(tmp_path, wait_until, has_ended):
    started = tmp_path / "started"
    script = f"""
import ctypes, pathlib, subprocess, opstudy
def hang():
    subprocess.Popen(["sleep", "600"])
    pathlib.Path({str(started)!r}).touch()
    ctypes.PyDLL(None).sleep(600)
opstudy.compare(dict(hang=hang), preset="smoke")
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        wait_until(started.exists)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal.SIGKILL)
    assert len(family) == 5  # the interpreter and its fork, a guard for each, and the fork's own child
    wait_until(lambda: all(map(has_ended, family)), 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "fast"}, "smoke, quick, full"),
        ({"device": "tpu"}, "cpu, cuda, hpu, xpu, mps"),
        ({"check": "close"}, "scaled, relative, exact"),
        ({"threads": 0}, "at least 1"),
        ({"seed": 1.5}, "whole number"),
        ({"timeout": 0}, "positive number"),
        ({"memory_gib": 1e9}, "this machine's"),
        ({"study": "../up"}, "not a path"),
        ({"cases": []}, "nothing to measure"),
        ({"cases": {"n": [1]}}, "list of dicts"),
        ({"cases": [{"n": [1]}]}, "must be a number"),
        ({"cases": [{"n": 1}], "setup": lambda m: m}, "setup cannot take"),
        ({"cases": [{"n": 1}] * 2, "setup": lambda n: n}, "given twice"),
        ({"op": "softmax"}, "opstudy.ops"),
        ({"op": opstudy.ops.safe_softmax, "cases": grid(shape="100000x100000")}, "over the memory budget"),
        ({"variants": {}}, "dict of names"),
        ({"variants": {"three": 3}}, "'three' must be a function"),
        ({"variants": {}, "op": opstudy.ops.cummax.only()}, "nothing to compare"),
        ({"op": opstudy.ops.cummax, "edge_cases": {"short": (torch.ones(2),)}}, "edge case 'short': missing .*'dim'"),
        ({"reference": lambda x: x, "edge_cases": {"long": (1, 2)}}, "edge case 'long': too many"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        compare(**{"variants": {"a": abs}, **options})


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="there it can be sent, and a worker compiles it")
def test_a_compiled_function_is_refused_with_the_remedy():
    with pytest.raises(UsageError, match=r"variant 'fast'.*opstudy.compiled"):
        compare({"fast": torch.compile(lambda x: x + 1, backend="eager")})


def test_grid():
    assert grid(a=range(2), b="text", c=3) == [{"a": 0, "b": "text", "c": 3}, {"a": 1, "b": "text", "c": 3}]


@pytest.mark.parametrize(
    ("too_much", "message"),
    [
        (lambda: grid(a=range(1000), b=range(1000)), "1,000,000 cases"),
        (lambda: grid(a=range(10**12)), "1,000,000,000,000 cases"),
        (lambda: opstudy.compare({"a": abs}, cases=({"n": n} for n in range(10**12))), "over 10,000 cases"),
        (lambda: opstudy.compare(dict.fromkeys(map(str, range(1001)), abs)), "1,001 variants"),
        (
            lambda: opstudy.compare(
                dict.fromkeys(map(str, range(200)), abs), setup=lambda n: n, cases=grid(n=range(600))
            ),
            "120,000 rows",
        ),
    ],
)
def test_too_much_work_is_refused_at_once_with_its_count(too_much, message):
    with pytest.raises(UsageError, match=message):
        too_much()


def test_an_empty_pool_is_refused():
    with pytest.raises(UsageError, match="a Pool needs at least one value"):
        spec.Pool([])


def test_a_shorter_pool_starts_again_while_a_longer_one_goes_on():
    arguments = spec.Pool("ab"), "x", spec.Pool(range(3))
    assert argument_sets(arguments) == [("a", "x", 0), ("b", "x", 1), ("a", "x", 2)]
