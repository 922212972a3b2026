import ast
import json
import pickle
import time
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import psutil
import pytest

from opstudy import store
from opstudy.calling.inputs import Context
from opstudy.results import Results
from opstudy.sending import bulk
from opstudy.stages import check_stage, in_process
from opstudy.stages.messages import Imports, TimingReport
from opstudy.system import machine
from opstudy.system.devices import Device
from opstudy.workers import pool, process

LONGEST_FILES = ("test_studies.py", "test_zendnn.py", "test_triton.py")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that neither of two processes is left to finish alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture
def in_this_process(monkeypatch):
    """The work of a comparison's processes is done in this one."""

    def start(assignment, announce, data_descriptor):
        bulk.reader.descriptor = data_descriptor
        return Context(assignment.job, Device("cpu"), announce)

    def run_here(work, interpreter, data, poll_seconds):
        for report in work.function(lambda *_: None, data.fileno()):
            if isinstance(report, TimingReport):  # this process has thread pools that a worker would not
                report = replace(report, thread_pools_compete=False)
            if not isinstance(report, Imports):
                yield [pickle.loads(pickle.dumps(report))]

    monkeypatch.setattr(pool.InterpreterPool, "start", lambda *_: None)
    monkeypatch.setattr(pool.InterpreterPool, "ready", lambda *_: SimpleNamespace(can_fork=False))
    monkeypatch.setattr(in_process, "start", start)
    monkeypatch.setattr(in_process, "describe", lambda *_: {})
    monkeypatch.setattr(process, "run", run_here)
    monkeypatch.setattr(check_stage, "_process_count", lambda job: 1)


@pytest.fixture
def made_up():
    """Build Results from given timings: {case: {variant: [seconds in each worker] or a status}}."""

    def build(timings, *, busy_workers=(), checks=(), pastes=None, apart=(), study="study", threads=None, **more_facts):
        samples, outcomes = [], []
        first = next(iter(timings.values()))
        workers = max(len(times) for times in first.values() if not isinstance(times, str))
        for case, given in timings.items():
            for variant, times in given.items():
                for worker in range(workers):
                    place = {"case": json.dumps({"n": case}), "variant": variant, "worker": worker}
                    place["group"] = int(variant in apart)
                    status = times if isinstance(times, str) else "ok"
                    if variant != "(control)":
                        outcome = {
                            "status": status,
                            "checked_against": "reference",
                            "other_cpu": 1.0,
                            "threads": threads,
                        }
                        outcomes.append(place | outcome | {"busy": worker in busy_workers})
                    if status == "ok":
                        rounds = times[worker] if isinstance(times[worker], list) else [times[worker]] * 3
                        samples += [place | {"round": i, "calls": 1, "seconds": s} for i, s in enumerate(rounds)]
        facts = {
            "operation": "operation",
            "variants": [{"name": n, "paste": (pastes or {}).get(n, "")} for n in first if n != "(control)"],
            "cases": [json.dumps({"n": case}) for case in timings],
            **{"workers": workers, "device": "cpu", "threads": 1, "seed": 0, "preset": "quick", "backward": False},
            **{"has_reference": True, "isolated_for_thread_pools": False, "processes": {}, "git_commit": ""},
            **{"machine": machine.identity(), "started": "2026-01-01T00:00:00+00:00", "elapsed_seconds": 1},
        }
        rows = {"samples": samples, "outcomes": outcomes, "checks": list(checks)}
        return Results(store.build_tables(study, "experiment", rows, facts | more_facts))

    return build


@pytest.fixture
def edited():
    """Results with other outcomes or provenance for some variants: edited(results, mine={"status": "wrong"})."""

    def edit(results, **changes):
        outcomes, facts = results.tables["outcomes"].copy(), results.tables["provenance"].copy()
        (stored,) = facts.index[facts.key == "variants"]
        variants = json.loads(facts.value[stored])
        for variant in variants:
            for key, value in changes.get(variant["name"], {}).items():
                if key in outcomes:
                    outcomes.loc[outcomes.variant == variant["name"], key] = value
                else:
                    variant[key] = value
        facts.loc[stored, "value"] = json.dumps(variants)
        return Results(results.tables | {"outcomes": outcomes, "provenance": facts})

    return edit


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Write a notebook into an empty working directory."""
    import nbformat  # not at the top, since make test-device runs without Jupyter

    monkeypatch.chdir(tmp_path)

    def write(name, *cells, parameters=""):
        first = nbformat.v4.new_code_cell(f'run_dir = ""\npreset = "quick"\ndevice = "cpu"\n{parameters}')
        first.metadata["tags"] = ["parameters"]
        written = nbformat.v4.new_notebook(cells=[first, *map(nbformat.v4.new_code_cell, cells)])
        nbformat.write(written, tmp_path / f"{name}.ipynb")
        return f"{name}.ipynb"

    return write


@pytest.fixture(scope="session")
def functions_of():
    """The functions that a built-in notebook defines, without running the rest of it."""
    from opstudy.run import notebooks  # make test-device runs without Jupyter

    def define(study, **names):
        module = ModuleType(study)
        vars(module).update(names)
        for cell in notebooks.find(study).cells:
            if cell.cell_type == "code":
                kinds = ast.Import | ast.ImportFrom | ast.FunctionDef
                definitions = [node for node in ast.parse(cell.source).body if isinstance(node, kinds)]
                exec(compile(ast.Module(definitions, []), study, "exec"), vars(module))
        return module

    return define


@pytest.fixture
def wait_until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    return wait


@pytest.fixture
def has_ended():
    def ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return ended
