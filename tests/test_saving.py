"""A notebook never loses or mixes results. The cells run in a real kernel, and are named as JupyterLab names them."""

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
from opstudy import cli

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

    def run(cell, source):
        request = client.session.msg("execute_request", {"code": source, "silent": False, "stop_on_error": False})
        client.shell_channel.send(request | {"metadata": {"cellId": cell}})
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
    assert not run_cell("cell 0", first_cell(tmp_path))
    assert "run_dir is now" in run_cell("save", "study.save()")
    assert not run_cell("cell 1", MAKE) + run_cell("measure", measure("a")) + run_cell("save", "study.save()")
    assert stored(tmp_path) == ["a"]


def test_a_renamed_experiment_or_claim_does_not_linger(run_cell, tmp_path):
    assert not run_cell("first", first_cell(tmp_path)) + run_cell("make", MAKE)
    assert not run_cell("loop", measure("a") + measure("bb"))
    for name in ("old", "newer"):
        assert not run_cell("measure", measure(name)) + run_cell(
            "claim", f"study.claim({name!r}, 'x', 'y', holds=True)"
        )
        assert not run_cell("save", "study.save()")
        assert stored(tmp_path) == ["a", "bb", name]
        assert [claim["claim"] for claim in opstudy.load(tmp_path).studies["mine"].facts["claims"]] == [name]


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
