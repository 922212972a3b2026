"""Each planted fault is caught and has a script that shows it; the stock CPU raises no alarm."""

import base64
import contextlib
import html
import os
import re
import subprocess
import sys
from functools import partial

import faulty
import pytest
import torch

import opstudy
from opstudy import Variant
from opstudy.studies import conformance
from opstudy.studies.conformance import calls
from opstudy.system.privacy import scrub
from opstudy.system.processes import inherited_environment

SMOKE = conformance.select("smoke", huge=True)
CASES = [case for case in SMOKE if case.name in {fault.witness for fault in faulty.FAULTS.values()}]


@pytest.fixture(scope="module")
def planted():
    def plant_for(name, call, *_):
        if name and faulty.FAULTS[name].call != call:
            raise NotImplementedError("the fault is in another operation")
        faulty.plant(name)

    variants = {name: Variant(calls.eager, prepare=partial(plant_for, name)) for name in faulty.FAULTS}
    variants["stock"] = Variant(calls.eager, prepare=partial(plant_for, None))
    results = opstudy.compare(variants, **conformance.as_options(CASES), threads=1)
    return lambda name: conformance.Findings(results, CASES, variant=name)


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
    fault, findings = faulty.FAULTS[name], planted(name)
    statuses = {outcome.case.name: outcome.status for outcome in findings.outcomes}
    assert statuses[fault.witness] == fault.status
    script = findings.script(fault.witness)
    assert (exit_code(script, name), exit_code(script)) == (1, 0)


def test_removing_the_faults_removes_the_alarms(planted):
    assert planted("stock").conclusion == f"On cpu, stock: right in all {len(CASES)} checks."


def test_the_stock_cpu_raises_no_alarm_in_the_study_or_in_scripts():
    cases = list(dict.fromkeys(SMOKE + conformance.select("quick")[::11]))
    results = opstudy.compare(conformance.EAGER, **conformance.as_options(cases), threads=1)
    findings = conformance.Findings(results, cases)
    assert [(o.case.name, o.message) for o in findings.outcomes if o.status != "right"] == []
    assert "<pre>" not in findings.failures().html
    for operation in calls.OPERATIONS:
        assert exit_code(findings.script(*(case.name for case in SMOKE if case.operation == operation))) == 0


def test_the_script_on_the_page_runs_without_opstudy(planted, tmp_path):
    page = scrub(planted("strides_are_ignored").failures().html)
    script = base64.b64decode(re.search(r'href="data:[^,]+,([^"]+)', page)[1]).decode()
    assert html.unescape(re.search(r"<pre>(.*?)</pre>", page, re.DOTALL)[1]) == script
    (tmp_path / "repro.py").write_text(script)
    program = (
        "import sys, runpy; sys.modules['opstudy'] = None; import faulty; faulty.plant('strides_are_ignored');"
        "runpy.run_path('repro.py')"
    )
    child = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=inherited_environment(), capture_output=True, text=True
    )
    assert child.returncode == 1, child.stderr
    assert f"torch {torch.__version__} on cpu" in child.stdout
    assert "shape (4, 3), strides (1, 4) [[0.0, 4.0, 8.0]," in child.stdout
    assert re.search(r"expected \[0\.000329.*\n +actual +\[0\.0900", child.stdout)


def test_a_dead_worker_costs_one_check_and_its_script_holds_the_signal_and_stderr():
    def dies_on_nan(name, x, dim):
        if x.isnan().any():
            print("<b>kernel</b> fault\nraise SystemExit(7)", file=sys.stderr, flush=True)
            os.abort()
        return calls.eager(name, x, dim)

    cases = conformance.select("smoke", ["cummax"], ["float32"])
    findings = conformance.Findings(opstudy.compare({"eager": dies_on_nan}, **conformance.as_options(cases)), cases)
    assert f"1 crashed (cummax); {len(cases) - 1} right" in findings.conclusion
    script = findings.script("cummax, float32, NaN")
    assert "killed by SIGABRT: <b>kernel</b> fault" in script
    assert exit_code(script) == 0  # what the worker printed stays a comment
    assert "<b>kernel" not in findings.failures().html
