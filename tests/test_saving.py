"""A notebook never loses or mixes results. The cells run in a real kernel, and are named as JupyterLab names them."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

import opstudy
from opstudy import cli, store

pytestmark = pytest.mark.slow

MAKE = "import opstudy\nstudy = opstudy.Study('mine', run_dir, preset, threads=1)"


def first_cell(run_dir, preset="smoke"):
    return f"run_dir = {str(run_dir)!r}\npreset = {preset!r}"


def measure(experiment, study="study", options=""):
    return f"{study}.compare({experiment!r}, {{'abs': abs}}, setup=lambda: {len(experiment)}.0, {options});"


def stored(run):
    return [experiment.name for experiment in opstudy.load(run).experiments]


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Run the cell of this name with this source, and return its error."""
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel(cwd=tmp_path_factory.mktemp("kernel"))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)

    def run(cell, source, colab=False):
        metadata = {"colab": {"cell_id": cell}} if colab else {"cellId": cell}
        request = client.session.msg("execute_request", {"code": source, "silent": False, "stop_on_error": False})
        client.shell_channel.send(request | {"metadata": metadata})
        while (reply := client.get_shell_msg(timeout=120))["parent_header"]["msg_id"] != request["msg_id"]:
            pass
        return reply["content"].get("evalue", "")

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_saving_never_replaces_results_with_fewer_unasked(run_cell, tmp_path):
    for cell, source in enumerate([first_cell(tmp_path), MAKE, measure("a"), measure("bb"), "study.save()", MAKE]):
        assert not run_cell(f"cell {cell}", source)
    assert "saving would remove a, bb" in run_cell("save", "study.save()")
    assert not run_cell("cell 2", measure("a"))
    assert "saving would remove bb" in run_cell("save", "study.save()")
    assert stored(tmp_path) == ["a", "bb"]
    assert not run_cell("save", "study.save(replace=True)")
    assert stored(tmp_path) == ["a"]


def test_a_change_to_the_first_cell_is_never_ignored(run_cell, tmp_path):
    for cell, source in enumerate([first_cell(""), MAKE, first_cell("", "quick")]):
        assert not run_cell(f"cell {cell % 2}", source)
    assert "preset is now 'quick', but the study mine was made with 'smoke'" in run_cell("measure", measure("a"))
    assert "preset is now 'quick'" in run_cell("save", "study.save()")
    assert not run_cell("cell 0", first_cell(tmp_path))
    assert "has no results yet" in run_cell("save", "study.save()")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("way", ["name a folder", "set run_dir", "set run_dir and make the study again"])
def test_explored_results_are_kept_without_measuring_again(run_cell, tmp_path, way):
    for cell, source in enumerate([first_cell(""), MAKE, measure("a"), "study.save()"]):
        assert not run_cell(f"cell {cell}", source)
    steps = {
        "name a folder": [f"study.save({str(tmp_path)!r})"],
        "set run_dir": [first_cell(tmp_path), "study.save()"],
        "set run_dir and make the study again": [first_cell(tmp_path), MAKE, "study.save()"],
    }
    for number, source in enumerate(steps[way]):
        assert not run_cell(f"step {number}", source)
    assert stored(tmp_path) == ["a"]


def test_an_experiment_on_disk_is_never_dropped_unasked(run_cell, tmp_path):
    assert not run_cell("first", first_cell(tmp_path)) + run_cell("make", MAKE)
    assert not run_cell("loop", measure("a") + measure("bb")) + run_cell("save", "study.save()")
    assert run_cell("loop", measure("a") + "raise KeyboardInterrupt('in bb')") == "in bb"
    assert not run_cell("other", measure("ccc"))
    assert "saving would remove bb" in run_cell("save", "study.save()")
    assert stored(tmp_path) == ["a", "bb"]


@pytest.mark.parametrize("colab", [False, True])
def test_a_renamed_experiment_or_claim_replaces_the_stored_one_only_when_asked(run_cell, tmp_path, colab):
    run_cell = functools.partial(run_cell, colab=colab)
    assert not run_cell("first", first_cell(tmp_path)) + run_cell("make", MAKE)
    for name in ("old", "newer"):
        assert not run_cell("measure", measure(name))
        assert not run_cell("claim", f"study.claim({name!r}, 'x', 'y', holds=True)")
        assert ("saving would remove old" in run_cell("save", "study.save()")) == (name == "newer")
        assert stored(tmp_path) == ["old"]
    assert not run_cell("save", "study.save(replace=True)")
    assert stored(tmp_path) == ["newer"]
    assert [claim["claim"] for claim in opstudy.load(tmp_path).studies["mine"].facts["claims"]] == ["newer"]


def test_a_study_that_another_process_stored_is_never_replaced(run_cell, tmp_path, made_up):
    made_up({1: {"base": [1.0]}}, study="mine").save(tmp_path)
    for cell, source in enumerate([first_cell(tmp_path), MAKE, measure("experiment")]):
        assert not run_cell(f"cell {cell}", source)
    assert "already stored" in run_cell("save", "study.save(replace=True)")


def test_a_module_that_autoreload_has_patched_is_measured(run_cell, tmp_path):
    check = "assert opstudy.check({{'it': edited.step}}, reference=lambda: {}).summary.status[0] == 'ok'"
    for value in (1, 2, 3):
        (tmp_path / "edited.py").write_text(f"import math\ndef step(): return math.floor({value}.5)")
        os.utime(tmp_path / "edited.py", (value, value))
        if value == 1:
            start = f"%load_ext autoreload\n%autoreload 2\nimport sys; sys.path.append({str(tmp_path)!r})"
            assert not run_cell("start", start) + run_cell("import", "import opstudy, edited")
        assert not run_cell("check", check.format(value))
    assert not run_cell("stop", "%autoreload 0")
    (tmp_path / "edited.py").write_text("def step(): return 4")
    assert "differs from its source" in run_cell("check", check.format(4))


def test_a_mark_that_cannot_take_effect_is_refused_in_a_kernel(run_cell):
    assert not run_cell("first", first_cell("")) + run_cell("make", MAKE) + run_cell("wage", "w = int(5)  # private")
    assert "cannot make anything private" in run_cell("measure", measure("a"))


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupt_at_any_moment_leaves_the_old_study_or_the_new_one(tmp_path, made_up, monkeypatch, is_killed):
    old, new = (made_up({size: {"base": [1.0]}}).tables for size in (1, 2))
    found = set()

    def interrupted(function, run, steps, stop):
        def call(*arguments, **options):
            if is_killed:  # nothing more would run, so what is on disk now is what stays
                found.add(opstudy.load(run).summary.case_n[0])
            elif next(steps) == stop:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    for stop in itertools.count():
        run, steps = tmp_path / str(stop), itertools.count()
        store.write_study(run, "study", old)
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("mkdir", "rename", "rmdir", "unlink"):
                patch.setattr(os, name, interrupted(getattr(os, name), run, steps, stop))
            store.write_study(run, "study", new, replace=True)
            break
        found.add(opstudy.load(run).summary.case_n[0])
    assert found == {1, 2}


def test_two_studies_in_one_notebook_keep_their_findings(notebook):
    cells = ["import opstudy"]
    for name, options in {"one": "recommend=False", "two": ""}.items():
        cells += [f"{name} = opstudy.Study({name!r}, run_dir, preset, threads=1)", measure("same", name, options)]
        cells += [f"{name}.claim({name!r}, 'x', 'y', holds=True)", f"{name}.conclude('From {name}.')"]
    assert (
        cli.main(["report", notebook("mine", *cells, "one.save(); two.save()"), "--preset", "smoke", "--run", "r"]) == 0
    )
    facts = opstudy.load("r").studies["mine"].facts
    assert stored("r") == ["one: same", "two: same"]
    assert [claim["claim"] for claim in facts["claims"]] == ["one", "two"]
    assert (facts["conclusion"], facts["explanatory"]) == ("From one. From two.", ["one: same"])


def test_an_interrupt_shows_only_the_users_own_line(tmp_path, wait_until):
    script = """
        import pathlib, signal, time, opstudy
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def waits():
            pathlib.Path("started").touch()
            time.sleep(60)
        opstudy.Study("mine", preset="smoke").compare("a", {"waits": waits})
    """
    Path(tmp_path, "mine.py").write_text(textwrap.dedent(script))
    with subprocess.Popen([sys.executable, "mine.py"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as child:
        wait_until((tmp_path / "started").exists)
        os.kill(child.pid, signal.SIGINT)
        printed = child.communicate(timeout=60)[1]
    assert printed.endswith("KeyboardInterrupt\n")
    assert printed.count("  File ") == (1 if sys.version_info >= (3, 11) else 2)
