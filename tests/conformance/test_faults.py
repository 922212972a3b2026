"""Each planted fault is caught and has a script that shows it; the stock CPU raises no alarm."""

import base64
import contextlib
import html
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import faulty
import pytest
import torch

import conformance_support as conformance
import opstudy
from conformance_support import calls, page, repro
from opstudy import Variant
from opstudy.system.privacy import scrub
from opstudy.system.processes import inherited_environment

pytestmark = pytest.mark.slow

SETTING = repro.Setting("cpu", "eager", 0, 1, "a test")
SMOKE = conformance.select("smoke", huge=True)
CASES = [case for case in SMOKE if case.name in {fault.witness for fault in faulty.FAULTS.values()}]


@pytest.fixture(scope="module")
def eager():
    """The notebook's own variant."""
    cells = json.loads((Path(__file__).parents[2] / "notebooks/conformance.ipynb").read_text())["cells"]
    (source,) = (text for cell in cells if (text := "".join(cell["source"])).startswith("def eager("))
    namespace = {"__name__": "__main__", "Call": conformance.Call, "Any": object}
    exec(source, namespace)
    return namespace["eager"]


@pytest.fixture(scope="module")
def planted(eager):
    def plant_for(name, call, *_):
        if name and calls.CALLS[faulty.FAULTS[name].call] != call:
            raise NotImplementedError("the fault is in another operation")
        faulty.plant(name)

    variants = {name: Variant(eager, prepare=partial(plant_for, name)) for name in faulty.FAULTS}
    variants["stock"] = Variant(eager, prepare=partial(plant_for, None))
    results = opstudy.compare(variants, **conformance.as_options(CASES), threads=1)
    outcomes = conformance.classify(results, CASES)
    return lambda name: outcomes[outcomes.variant == name]


def script_of(outcomes, *names):
    return repro.script_for(outcomes[outcomes.edge_case.isin(names)], SETTING)


@contextlib.contextmanager
def back_end(fault):
    threads = torch.get_num_threads()
    faulty.plant(fault)
    try:
        yield
    finally:
        faulty.plant(None)
        torch.set_num_threads(threads)


def exit_code(script, fault=None):
    with back_end(fault), pytest.raises(SystemExit) as ending:
        exec(script.replace("faulthandler.enable()", ""), {})  # pytest has its own
    return ending.value.code


@pytest.mark.parametrize("name", faulty.FAULTS)
def test_a_fault_is_caught_and_its_script_fails_only_with_it(planted, name):
    fault, outcomes = faulty.FAULTS[name], planted(name)
    assert outcomes.set_index("edge_case").status[fault.witness] == fault.status
    script = script_of(outcomes, fault.witness)
    assert (exit_code(script, name), exit_code(script)) == (1, 0)


def test_removing_the_faults_removes_the_alarms(planted):
    assert conformance.conclusion(planted("stock")) == f"On cpu, all {len(CASES)} checks are right."


def test_the_stock_cpu_raises_no_alarm_in_the_study_or_in_scripts(eager):
    cases = list(dict.fromkeys(SMOKE + conformance.select("quick")[::11]))
    outcomes = conformance.classify(
        opstudy.compare({"eager": eager}, **conformance.as_options(cases), threads=1), cases
    )
    assert list(outcomes.edge_case) == [case.name for case in cases]
    assert [(row.edge_case, row.message) for row in outcomes.itertuples() if row.status != "right"] == []
    assert "<pre>" not in page.failures(outcomes, SETTING).data
    for operation in calls.OPERATIONS:
        assert exit_code(script_of(outcomes, *(case.name for case in SMOKE if case.operation == operation))) == 0


def test_the_script_on_the_page_runs_without_opstudy(planted, tmp_path):
    shown = scrub(page.failures(planted("strides_are_ignored"), SETTING).data)
    script = base64.b64decode(re.search(r'href="data:[^,]+,([^"]+)', shown)[1]).decode()
    assert html.unescape(re.search(r"<pre>(.*?)</pre>", shown, re.DOTALL)[1]) == script
    (tmp_path / "repro.py").write_text(script)
    program = (
        "import sys, runpy; sys.modules['opstudy'] = sys.modules['conformance_support'] = None;"
        "import faulty; faulty.plant('strides_are_ignored'); runpy.run_path('repro.py')"
    )
    child = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=inherited_environment(), capture_output=True, text=True
    )
    assert child.returncode == 1, child.stderr
    assert f"torch {torch.__version__} on cpu" in child.stdout
    assert "shape (4, 3), strides (1, 4) [[0.0, 4.0, 8.0]," in child.stdout
    assert re.search(r"expected \[0\.000329.*\n +actual +\[0\.0900", child.stdout)


def test_a_dead_worker_costs_one_check_and_its_script_holds_the_signal_and_stderr(eager):
    def dies_on_nan(call, x, dim):
        if x.isnan().any():
            print("<b>kernel</b> fault\nraise SystemExit(7)", file=sys.stderr, flush=True)
            os.abort()
        return eager(call, x, dim)

    cases = conformance.select("smoke", ["cummax"], ["float32"])
    outcomes = conformance.classify(opstudy.compare({"eager": dies_on_nan}, **conformance.as_options(cases)), cases)
    assert f"1 crashed (cummax) and {len(cases) - 1} are right" in conformance.conclusion(outcomes)
    script = script_of(outcomes, "cummax, float32, NaN")
    assert "killed by SIGABRT: <b>kernel</b> fault" in script
    assert exit_code(script) == 0  # what the worker printed stays a comment
    assert "<b>kernel" not in page.failures(outcomes, SETTING).data


def test_a_case_of_your_own_is_checked_where_there_is_no_jupyter():
    program = """
import sys
sys.modules.update(dict.fromkeys(["IPython", "nbformat", "nbconvert", "papermill"]))
import opstudy
from conformance_support import Case, as_options, classify, conclusion, select
mine = Case("softmax", "bfloat16", "mine", "transposed(noise(7, 33, dtype=dtype)), -1", backward=True)
cases = select("smoke", extra=[mine])[:2]
results = opstudy.compare({"plain": lambda call, *arguments: call.function(*arguments)}, **as_options(cases))
print(conclusion(classify(results, cases)))
"""
    child = subprocess.run([sys.executable, "-c", program], env=inherited_environment(), capture_output=True, text=True)
    assert child.stdout == "On cpu, all 2 checks are right.\n", child.stderr
