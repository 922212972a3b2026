"""`opstudy report` and the Makefile: refusals, failures and resuming."""

import json
import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import filelock
import nbformat
import psutil
import pytest

import opstudy
from opstudy import cli, store
from opstudy.run import forecast, notebooks, parameters, runs
from opstudy.system import machine

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)  # it costs seconds; tests/devices covers it


@pytest.fixture
def saving(made_up, tmp_path):
    """A cell that stores results, without the cost of measuring."""
    made_up({1: {"base": [1.0, 1.0], "mine": [0.5, 0.5]}}).save(tmp_path / "canned")
    return f"import shutil; shutil.copytree({str(tmp_path / 'canned')!r}, run_dir);"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report softmx", "did you mean softmax"),
        ("report --preset fast", "smoke, quick, full"),
        ("report --device tpu", "cpu, cuda, hpu, xpu, mps"),
        ("report --run ../up", "not a path"),
        ("report --run /tmp/x", "not a path"),
        ("report -p colz=8", "did you mean cols"),
        ("report -p cols", "name=value"),
        ("report -p cols=wide", "must be a whole number"),
        pytest.param("report -p cols=0", "positive whole numbers", marks=pytest.mark.slow),
        ("report -p compile=maybe", "true or false"),
        ("report -p sizes=[8,x]", "each item a whole number"),
        ("report -p sizes=[]", "a list such as"),
        pytest.param("report -p dtypes=[int3]", "float32, bfloat16", marks=pytest.mark.slow),
        pytest.param("report -p threads=0", "at least 1", marks=pytest.mark.slow),
        ("report -p hpu_mode=idle", "eager, lazy"),
        ("report -p preset=full", "--preset"),
        pytest.param("report -p shapes=[100000x100000]", "over the memory budget of", marks=pytest.mark.slow),
        pytest.param(
            "report -p rows=[90000000]", "over the memory budget of", marks=pytest.mark.slow
        ),  # the last study stops the first
        pytest.param("report -p iterations=0", "at least 1", marks=pytest.mark.slow),
        ("report missing.ipynb", "is missing"),
        ("report --fast", "unrecognized"),
        ("render nothing", "no run is stored"),
        ("new ../up", "not a path"),
        ("new index", "choose another name"),
        ("new mine --from softmx", "did you mean softmax"),
        ("report --reuse nothing", "no run is stored"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_anything_is_written(arguments, message, capsys, tmp_path):
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


def test_parameters_arrive_with_their_types():
    settings = parameters.split_settings("sizes=[8, 16] compile=false shapes=2x3 memory_gib=1 hpu_mode='no way'")
    values = notebooks.assign([notebooks.find("softmax"), notebooks.find("layout")], settings)
    shared = {"memory_gib": 1.0, "hpu_mode": "no way"}
    assert values == {"softmax": {"sizes": [8, 16], "compile": False, "shapes": ["2x3"], **shared}, "layout": shared}


def tag(path, position, name):
    written = nbformat.read(path, 4)
    written.cells[position].metadata["tags"] = [name]
    nbformat.write(written, path)


def test_an_error_in_a_plan_is_reported_before_anything_runs(notebook, capsys):
    tag(notebook("mine", "display(1); print('planning')", "sizes = [siez]"), 2, "plan")
    assert cli.main(["report", "mine.ipynb"]) == 2
    assert capsys.readouterr() == (
        "",
        "opstudy: cell 3 of mine.ipynb raises NameError(\"name 'siez' is not defined\")\n",
    )
    assert not Path("data").exists()


def test_each_plan_has_the_modules_beside_its_own_notebook(notebook, capsys):
    for name in "ab":
        Path(name).mkdir()
        Path(name, "helpers.py").write_text(f"OWNER = {name!r}")
        tag(notebook(name, "import helpers", f"assert helpers.OWNER == {name!r}", f"{name}_was_planned"), 2, "plan")
        if name == "b":
            tag("b.ipynb", 3, "plan")
        Path(f"{name}.ipynb").rename(f"{name}/{name}.ipynb")
    assert cli.main(["report", "a/a.ipynb", "b/b.ipynb"]) == 2
    assert "cell 4 of b.ipynb raises NameError(\"name 'b_was_planned'" in capsys.readouterr().err
    assert "helpers" not in sys.modules


def test_the_process_that_forks_for_each_plan_has_one_thread(notebook, capsys):
    count = "import opstudy, psutil; raise SystemExit(f'threads: {psutil.Process().parent().num_threads()}')"
    tag(notebook("first", count), 1, "plan")
    tag(notebook("second", "1"), 1, "plan")
    assert cli.main(["report", "first.ipynb", "second.ipynb"]) == 2
    assert "SystemExit('threads: 1')" in capsys.readouterr().err


@pytest.mark.parametrize("others", [[], ["fine.ipynb"]])
def test_a_plan_that_ends_its_process_is_refused(notebook, others, capsys):
    tag(notebook("fine", "1"), 1, "plan")
    tag(notebook("mine", "import os; os._exit(3)"), 1, "plan")
    assert cli.main(["report", *others, "mine.ipynb"]) == 2
    assert "the plan of mine.ipynb exited with code 3" in capsys.readouterr().err


@pytest.mark.slow
def test_a_later_cell_of_parameters_is_set_and_planned_without_the_cells_between(notebook, saving):
    cells = ["n = n + 1", "open('between', 'a').write('x')", "m = 1", "assert (n, m) == (6, 7)", saving]
    path = notebook("mine", *cells, parameters="n = 1")
    for position, name in {1: "plan", 3: "more-parameters", 4: "plan"}.items():
        tag(path, position, name)
    assert cli.main(["report", path, "-p", "n=5", "-p", "m=8"]) == 2
    assert cli.main(["report", path, "-p", "n=5", "-p", "m=7"]) == 0
    assert Path("between").read_text() == "x"


@pytest.mark.slow
def test_a_notebook_may_import_early_but_works_only_while_no_other_does(notebook, saving):
    logging = "import os\nlog = lambda text: os.system(f'echo {text} >> log')\nlog('imports')"
    for name in "ab":
        Path(f"module_{name}.py").write_text(logging)
    work = "module_{0}.log('{0}-starts'); import time; time.sleep(0.3); module_{0}.log('{0}-ends')"
    studies = [notebook(name, f"import module_{name}", work.format(name), saving) for name in "ab"]
    assert cli.main(["report", *studies]) == 0
    assert Path("log").read_text().split() == ["imports", "imports", "a-starts", "a-ends", "b-starts", "b-ends"]


@pytest.mark.parametrize("study", notebooks.built_in())
def test_a_copy_of_a_built_in_study_has_its_own_name_and_its_code(study):
    assert cli.main(["new", "mine", "--from", study]) == 0
    code = "".join(cell.source for cell in notebooks.find("mine.ipynb").cells)
    assert 'Study("mine"' in code
    assert Path(f"{study}_support").is_dir() == (f"{study}_support" in code)


@pytest.mark.parametrize("change", [Path.unlink, lambda file: file.write_text("# an older copy")])
def test_support_code_that_differs_is_kept_and_mentioned(change, capsys):
    def contents():
        return {file: file.read_bytes() for file in Path("blas_support").iterdir()}

    assert cli.main(["new", "first", "--from", "blas"]) == cli.main(["new", "second", "--from", "blas"]) == 0
    assert capsys.readouterr().err == ""
    change(Path("blas_support/frames.py"))
    before = contents()
    assert cli.main(["new", "third", "--from", "blas"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "third.ipynb\n"
    assert "blas_support/ already exists and differs" in printed.err
    assert "If third.ipynb cannot import from it" in printed.err
    assert contents() == before


@pytest.mark.slow
def test_failed_studies_are_on_the_index_and_the_others_still_render(notebook, saving, tmp_path, monkeypatch, capsys):
    decoy = tmp_path / "jupyter" / "kernels" / "python3"
    decoy.mkdir(parents=True)
    (decoy / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "another", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    studies = [
        notebook("raises", "raise ValueError('<i>bad</i>')"),
        notebook("exits", saving, "import sys; sys.exit(0)", "1"),
        notebook("dies", "import os; os._exit(0)"),
        notebook("empty", "1"),
        notebook(
            "good",
            f"import sys, warnings; warnings.warn('loud' * 2); assert sys.prefix == {sys.prefix!r}",
            "print(label)",
            saving,
            parameters="label = ''",
        ),
    ]
    assert cli.main(["report", *studies, "--run", "r", "-p", "label=<u>\"{x}'"]) == 1
    assert capsys.readouterr().out == "reports/r/index.html\n"
    assert list(opstudy.load("data/results/r").summary.study.unique()) == ["good"]
    index = Path("reports/r/index.html").read_text()
    for text in ["&lt;i&gt;bad", "ended early, with SystemExit", "kernel died", "saved no results", "2.00×"]:
        assert text in index
    assert index.count("study failed") == 4
    assert ">&lt;u&gt;&#34;{x}&#39;" in index
    assert "loudloud" not in index

    Path("reports/r/index.html").unlink()
    assert cli.main(["render", "r"]) == 0
    assert Path("reports/r/index.html").read_text() == index


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.extras)])
def test_a_stopped_run_leaves_nothing_behind_and_can_be_finished(notebook, saving, stop, wait_until, has_ended):
    measure = """
import opstudy, os, pathlib, time
def stall():
    pathlib.Path("stalling").touch()
    time.sleep(600)
if not os.path.exists("stalling"):
    opstudy.compare({"stall": stall})
"""
    arguments = ["report", notebook("first", saving), notebook("second", measure, saving), "--run", "r"]
    # A shell starts background jobs with SIGINT ignored, and the command would inherit that.
    script = "import signal; signal.signal(2, signal.default_int_handler); import opstudy.__main__"
    temporary = Path("temporary").absolute()
    temporary.mkdir()
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(temporary)}}
    with subprocess.Popen([sys.executable, "-c", script, *arguments], **options) as command:
        wait_until(Path("stalling").exists)
        family = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(stop)
        assert b"Traceback" not in command.communicate()[1]
    assert command.returncode == (130 if stop == signal.SIGINT else -stop)
    wait_until(lambda: all(map(has_ended, family)), 30)
    assert list(temporary.iterdir()) == []
    run = Path("data/results/r")
    assert sorted(path.name for path in run.iterdir() if path.name != store.LOCK) == ["first", "second.failed"]

    written = (run / "first" / "samples.parquet").stat().st_mtime_ns
    assert cli.main(arguments) == 0
    assert sorted(path.name for path in run.iterdir() if path.name != store.LOCK) == ["first", "second"]
    assert (run / "first" / "samples.parquet").stat().st_mtime_ns == written


def test_unnamed_reports_of_one_second_are_separate_runs(notebook, monkeypatch):
    def run_studies(folder, studies, reused, variables):
        started.append((folder.name, reused))
        if len(started) == 1:  # the second command starts while the first is at work
            assert cli.main(command) == 0
        return []

    started, command = [], ["report", notebook("mine", "1")]
    monkeypatch.setattr(runs, "datetime", SimpleNamespace(now=lambda: datetime(2026, 1, 2, 3, 4, 5)))
    monkeypatch.setattr(runs.secrets, "token_hex", Mock(side_effect=["aaaa", "bbbb"]))
    monkeypatch.setattr(runs, "_run_studies", run_studies)
    assert cli.main(command) == 0
    assert started == [("20260102-030405-aaaa-quick", None), ("20260102-030405-bbbb-quick", None)]


@pytest.mark.slow
def test_a_run_refuses_studies_made_in_another_way(notebook, saving, made_up, capsys, monkeypatch):
    made_up({1: {"base": [3.0, 3.0]}}, study="another").save("canned")
    arguments = ["report", notebook("mine", saving, parameters="n = 1"), "--run", "r"]
    assert cli.main(arguments) == 0
    baselines = opstudy.load("data/results/r").summary.query("variant == 'base'").set_index("experiment").seconds
    assert baselines.to_dict() == pytest.approx({"study: experiment": 1, "another: experiment": 3})

    def refusal(*more):
        capsys.readouterr()
        assert cli.main([*arguments, *more]) == 2
        return capsys.readouterr().err

    assert "parameter n was 1, is now 2" in refusal("-p", "n=2")
    assert "parameter preset was quick, is now full" in refusal("--preset", "full")
    with filelock.FileLock(Path("data/results/r", store.LOCK)):
        assert "another command" in refusal()
    notebook("mine", saving, "2", parameters="n = 1")
    assert "the notebook's source" in refusal()
    other_machine = machine.identity() | {"cpu": "abacus"}
    monkeypatch.setattr(machine, "identity", lambda: other_machine)
    assert "is now abacus" in refusal()


@pytest.mark.slow
def test_a_run_whose_secret_is_lost_says_so_and_takes_other_studies(notebook, saving, tmp_path, capsys, monkeypatch):
    arguments = ["report", notebook("mine", saving), "--run", "r"]
    assert cli.main(arguments) == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "fresh"))
    capsys.readouterr()
    assert cli.main(arguments) == 2
    refusal = capsys.readouterr().err
    assert "~/.cache/opstudy, which XDG_CACHE_HOME moves" in refusal
    assert "Use a new run name, or leave mine out" in refusal
    assert "--reuse" not in refusal
    assert cli.main(["report", notebook("other", saving), "--run", "r"]) == 0


@pytest.mark.slow
def test_private_parameters_are_used_and_never_stored(notebook, saving, capsys):
    Path("payroll.csv").write_text("1")
    cell = 'table = ""  # private: a file\nlabel = "# private"\nfolder = "payrolls"  # private'
    studies = [notebook("reads", "open(table).close()", saving, parameters=cell)]
    studies.append(notebook("fails", "raise KeyError(table)", parameters=cell))
    arguments = ["report", *studies, "--run", "r", "-p", "table=payroll.csv", "-p", "label=shown"]
    assert cli.main(arguments) == 1
    assert "KeyError: 'payroll.csv'" in capsys.readouterr().err
    texts = [path.read_text() for kind in ("html", "ipynb", "failed") for path in Path().glob(f"[dr]*/**/*.{kind}")]
    assert not any("payroll" in text for text in [*texts, opstudy.load("data/results/r").provenance.to_csv()])
    assert "table=(private)&#39; -p label=shown" in Path("reports/r/index.html").read_text()
    Path("payroll.csv").write_text("1,2")
    assert cli.main(arguments) == 2
    assert "a private parameter, or a file that one names, changed" in capsys.readouterr().err


@pytest.mark.extras
def test_a_new_notebook_runs_as_it_is_and_its_time_is_remembered(capsys):
    assert cli.main(["new", "mine"]) == 0
    assert capsys.readouterr().out == "mine.ipynb\n"
    assert 'Study("mine"' in "".join(cell.source for cell in notebooks.find("mine.ipynb").cells)
    assert cli.main(["new", "mine.ipynb"]) == cli.main(["report", "mine"]) == 2
    assert "give its file: mine.ipynb" in capsys.readouterr().err
    assert cli.main(["report", "mine.ipynb", "--preset", "smoke", "--run", "r"]) == 0
    assert "No time is known yet for mine" in capsys.readouterr().err
    results = opstudy.load("data/results/r")
    assert list(results.summary.status) == ["ok", "ok", "wrong"] * 3

    facts = results.studies["mine"].facts
    again = forecast.sentence({"mine": facts}, store.RESULTS)
    assert again == f"This should take about {forecast.duration(facts['elapsed_seconds'])}, going by last time here."
    assert forecast.sentence({"mine": facts | {"parameters": {}}}, store.RESULTS).startswith("No time is known")
    mixed = forecast.sentence({"softmax": facts, "mine": facts}, store.RESULTS)
    assert mixed == again.replace("This", "No time is known yet for softmax. The rest")


def test_make_passes_settings_as_text(tmp_path):
    echo = tmp_path / "a python"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    text = f"a=[1, 2] b='x' $(shell touch {tmp_path}/made) `touch {tmp_path}/made`; \"$HOME"
    settings = [f"PYTHON={echo}", "STUDY=softmax *", f"PARAMS={text}", "RUN=my run"]
    clean = {"PATH": os.environ["PATH"]}
    printed = subprocess.check_output(["make", "-s", "-C", ROOT, "report", *settings], text=True, env=clean)
    expected = ["report", "--preset=quick", "--device=cpu", "--run=my run", f"--params={text}", "--", "softmax", "*"]
    assert printed.splitlines()[3:] == expected
    assert not (tmp_path / "made").exists()


def test_installing_into_another_environment_keeps_its_torch(tmp_path):
    for name, version in {"torch": "2.5.1a0+vendor", "numpy": "1.26.4"}.items():
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    script = "import sys, install; sys.prefix = 'elsewhere'; print(*install.constraints())"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT / 'scripts'}"}
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert printed.split() == ["torch==2.5.1a0+vendor", "numpy==1.26.4", "pyarrow<26"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only an interpreter that forks is kept")
def test_the_notebooks_of_a_report_share_interpreters_which_end_with_it(notebook, wait_until):
    variant = "opstudy.Variant(int, probe=lambda _: {'interpreter': os.getppid()})"
    cell = f"import opstudy, os; opstudy.compare({{'it': {variant}}}, preset='smoke').save(run_dir)"
    assert cli.main(["report", notebook("a", cell), notebook("b", cell), "--run", "both"]) == 0
    first, second = opstudy.load("both").readings.probe_interpreter
    assert first == second
    wait_until(lambda: not psutil.pid_exists(first) or psutil.Process(first).status() == psutil.STATUS_ZOMBIE)
