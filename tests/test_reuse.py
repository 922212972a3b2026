"""Measure once, edit freely: digests, `--reuse`, resuming, and runs stored by hand."""

import importlib
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import nbformat
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from nbclient import NotebookClient

import opstudy
from opstudy import cli, store
from opstudy.reuse import attempt, evidence, offers, surroundings
from opstudy.reuse.digest import digest
from opstudy.run import rendering, runs
from opstudy.run.execute import ThisInterpreter
from opstudy.stages import check_stage, timing_stage
from opstudy.system import machine
from opstudy.system.processes import scratch_folder

DEFINITIONS = """
import dataclasses, numpy as np, torch
from opstudy.reuse.digest import digest
weights, table = torch.arange(6.0).reshape(2, 3).T, np.ones((3, 4), order="F")
@dataclasses.dataclass
class Settings:
    scale: int = 2
settings = Settings()
def helper(x):
    return x if x in {"a", "b", "c", "d"} else helper("a")
def variant(x):
    return helper(x), weights, table, settings, torch.softmax
print(digest(variant, []))
"""
STUDY = """
import opstudy, pathlib
study = opstudy.Study("mine", run_dir, preset, threads=1)
def counted(name):
    return opstudy.Variant(lambda x: x + x, probe=lambda *_: pathlib.Path("measured." + name).touch() or {})
def by_module(x):
    import helpers
    return helpers.double(x)
"""
FIRST = "study.compare('first', {'add': counted('first'), 'module': by_module}, setup=lambda: (3,));"
SECOND = "study.compare('second', {'add': counted('second')}, setup=lambda: (3,));"
PRINTS_K = "import child; print(child.K)"
OUTPUTS_CHANGED = "its outputs, the results of its checks changed"


@pytest.fixture(autouse=True)
def _with_a_secret_of_its_own(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def reusing(tmp_path, monkeypatch):
    """`compare` as in a report. The first result is stored, and is on offer to each later call."""

    def offer(earlier_run):
        new_run = tmp_path / ("next" if earlier_run else "unsaved")
        for name, value in offers.variables_for_running(new_run, "any", earlier_run).items():
            monkeypatch.setenv(name, value)

    def compare(variants, setup=lambda: np.arange(3), **options):
        monkeypatch.setattr(attempt, "_asked_for", [])
        results = opstudy.compare(variants, setup=setup, preset="smoke", threads=1, **options)
        if not (tmp_path / "first").exists():
            offer(results.save(tmp_path / "first"))
        return results

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    offer(None)
    return compare


def reason(results):
    """Why the experiment was measured again. None if it was reused."""
    facts = results.experiments[0].facts
    assert ("reused_from" in facts) != ("measured_again" in facts)
    return facts.get("measured_again")


def defined(source, **names):
    exec(source, names := {"__name__": "__main__", **names})
    return digest(names["f"], [])


@pytest.mark.slow
def test_a_digest_is_the_same_in_another_process_and_on_another_line():
    def printed(source, seed):
        return subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"PYTHONHASHSEED": seed})

    assert printed(DEFINITIONS, "1") == printed("# A comment.\n\n" + DEFINITIONS, "2")


def test_a_digest_changes_with_the_code_and_with_what_the_code_uses():
    matrix = torch.arange(4.0).reshape(2, 2)
    values = [1, 1.0, "1", {1}, {2}, np.ones((2, 2)), np.ones((2, 2), order="F"), np.ones((2, 4))[:, ::2], matrix]
    values += [matrix.T, matrix + 1, matrix.double(), matrix.clone().requires_grad_(), lambda: 1, lambda: 2]
    digests = [defined("def f(): return value", value=value) for value in values]
    digests += [defined(f"def f{code}") for code in ["(x): return x + 1", "(x): return x - 1", "(x=2): return x + 1"]]
    assert len(set(digests)) == len(digests)


def test_a_table_in_a_temporary_folder_counts_by_its_contents():
    def of(text):
        with scratch_folder() as folder:
            (folder / "table.npy").write_text(text)
            return digest(folder, [])

    assert of("1") == of("1") != of("2")


@pytest.mark.slow
def test_only_what_changed_is_measured_again(notebook, monkeypatch, capsys):
    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("helpers.py").write_text("def double(x): return 2 * x")
    Path("prose.py").write_text("")

    def report(*arguments):
        """The exit code, and the experiments that were measured."""
        code = cli.main(["report", "mine.ipynb", "--preset", "smoke", *arguments])
        logs = sorted(Path().glob("measured.*"))
        for log in logs:
            log.unlink()
        return code, [log.suffix[1:] for log in logs]

    notebook("mine", STUDY, FIRST, "1 / 0", SECOND, "study.save()")
    assert report("--run", "a") == (1, ["first"])
    notebook("mine", STUDY, FIRST, "import prose", SECOND, "study.save()")
    assert report("--run", "a") == (0, ["second"])
    assert not store.finished_experiments(store.folder_of("a"))
    assert "reused_from" not in set(opstudy.load("a").provenance.key)

    Path("prose.py").write_text("# The notebook imports this, and no worker does.")
    assert report("--run", "a") == (0, [])
    Path("helpers.py").write_text("def double(x): return 3 * x")
    capsys.readouterr()
    assert report("--run", "a") == (2, [])
    refusal = capsys.readouterr().err
    assert "first would be measured again, because the file helpers.py changed" in refusal
    assert "use a new run name, with --reuse a" in refusal

    assert report("--run", "b", "--reuse", "a") == (0, ["first"])
    before, after = opstudy.load("a"), opstudy.load("b")
    assert list(after.select("first").status) == ["ok", "wrong"]
    assert [experiment.facts.get("reused_from") for experiment in after.experiments] == [None, "a"]
    assert after.experiments[0].facts["measured_again"] == "the file helpers.py changed"
    pd.testing.assert_frame_equal(before.select("second"), after.select("second"))


@pytest.mark.slow
def test_a_study_stored_by_hand_can_be_saved_again_rendered_and_reused(notebook, monkeypatch):
    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)
    cells = [STUDY, SECOND, "study.save()", "study.conclude('Adding works.')", "study.save()"]
    by_hand = map(nbformat.v4.new_code_cell, ['run_dir, preset = "data/results/lab", "smoke"', *cells])
    NotebookClient(nbformat.v4.new_notebook(cells=[*by_hand]), kernel_manager_class=ThisInterpreter).execute()
    assert "Adding works." in rendering.render("lab").read_text()
    other = opstudy.Study("mine", "data/results/lab")
    other.conclude("It does not.")
    with pytest.raises(opstudy.UsageError, match="already stored"):
        other.save()

    Path("measured.second").unlink()
    assert cli.main(["report", notebook("mine", *cells), "--preset", "smoke", "--reuse", "lab"]) == 0
    assert not Path("measured.second").exists()


def write_k(path, k):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"k": [k]}), path)
    elif path.suffix == ".so":
        source = f"int k(void) {{ return {k}; }}".encode()
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, check=True)
    elif path.suffix == ".npy":
        np.save(path, k)
    else:
        path.write_text(f"K = {k}" if path.suffix == ".py" else str(k))


# Each name is put together as the code runs, and each folder outside the working one is reached by one route alone.
READER = """
import ctypes, glob, os, pathlib
import numpy as np, pyarrow as pa, pyarrow.parquet as pq
import installed, own

def natively(name):
    return int(pa.OSFile(name).read())

def values(held):
    up = chr(46) * 2
    outside = lambda *parts: os.sep.join([up, *parts])
    return [
        installed.K,
        own.K,
        int(os.environ["K"]),
        ctypes.CDLL(outside("library", "libk.so")).k(),
        int(open(outside("opened", "opened.txt")).read()),
        int(np.loadtxt(outside("loaded", "loaded.txt"))),
        pq.read_table(outside("arrow", "arrow.parquet"))["k"][0].as_py(),
        natively("deep/er/" + "native" + ".bin"),
        natively(f"../constant/{'by'}-constant.bin"),
        natively(os.environ["K_FOLDER"] + os.sep + "by-variable.bin"),
        natively(held + os.sep + "by-closure.bin"),
        natively("link" + ".bin"),
        max(map(np.load, glob.glob("shards/*.npy"))),
        3 if pathlib.Path("over" + "ride.json").exists() else 2,
    ]
"""
# What Python opens is named. What native code reads, or what is only looked for, shows in the outputs.
ROUTES = {
    "../site-packages/installed/__init__.py": "the package installed changed",
    "../modules/own.py": "the file own.py changed",
    "../library/libk.so": "the file libk.so changed",
    "../opened/opened.txt": "the file opened.txt changed",
    "../loaded/loaded.txt": "the file loaded.txt changed",
    "../arrow/arrow.parquet": OUTPUTS_CHANGED,
    "deep/er/native.bin": OUTPUTS_CHANGED,
    "../constant/by-constant.bin": OUTPUTS_CHANGED,
    "../variable/by-variable.bin": OUTPUTS_CHANGED,
    "../closure/by-closure.bin": OUTPUTS_CHANGED,
    "../target/target.bin": OUTPUTS_CHANGED,
    "shards/1.npy": "the file 1.npy changed",
}
NEW_FILES = {
    "shards/2.npy": "the file 2.npy changed",
    "override.json": OUTPUTS_CHANGED,
    "../code/own.py": "the file own.py changed",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs /proc and a C compiler")
@pytest.mark.extras
def test_whatever_a_worker_used_is_noticed_and_named(reusing, tmp_path, monkeypatch):
    def compare(**options):
        def mine(x):
            import reader

            return x * max(reader.values(held))

        return reusing({"base": lambda x: x * 2, "mine": mine}, **options)

    for folder in ("work", "code", "other"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    held = str(tmp_path / "closure")
    for path in [*ROUTES, "unread.txt"]:
        write_k(Path(path), 2)
    Path("link.bin").symlink_to("../target/target.bin")
    Path("../code/reader.py").write_text(READER)
    for folder in ("site-packages", "modules", "code"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setenv("K", "2")
    monkeypatch.setenv("K_FOLDER", str(tmp_path / "variable"))
    results = compare()
    assert list(results.summary.status) == ["ok", "ok"]
    assert set(results.experiments[0].facts["modules"]) == {"reader", "own"}
    assert not any(name in results.provenance.to_csv() for name in ("by-closure", "opened.txt", "libk.so"))

    for path in ("unread.txt", "plot.png", "prose.py", "deep/er/notes.md"):
        write_k(Path(path), 3)
    with monkeypatch.context() as patch:
        patch.setenv("SSH_TTY", "another")
        patch.setattr(timing_stage, "run", Mock(side_effect=AssertionError("it was timed")))
        assert reason(compare()) is None

    assert reason(compare(seed=1)) == "its settings changed"
    assert reason(compare(metrics={"m": max})) == reason(compare(check=False)) == "its checks changed"
    assert reason(compare(seed=1, experiment="another")) == "no result of it was stored"
    for name, value in {"K": "3", "OPSTUDY_HUGE_PAGES": "0"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert reason(compare()) == f"the variable {name} changed"
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "other")
        assert reason(compare()) == "the working folder changed"
    for path, expected in reversed((ROUTES | NEW_FILES).items()):  # the package is last: putting it back changes it too
        before = Path(path).read_bytes() if path in ROUTES else None
        write_k(Path(path), 3)
        importlib.invalidate_caches()
        surroundings.package_state.cache_clear()
        results = compare()
        assert (list(results.summary.status), reason(results)) == (["ok", "wrong"], expected), path
        Path(path).unlink() if before is None else Path(path).write_bytes(before)


def write_to_sqlite(k):
    with closing(sqlite3.connect(Path.home() / "k.db")) as database, database:
        database.execute("create table if not exists t (k)")
        database.execute("delete from t")
        database.execute("insert into t values (?)", [k])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "read", "expected"),
    [
        (
            write_to_sqlite,
            lambda: sqlite3.connect(Path.home() / "k.db").execute("select k from t").fetchone()[0],
            "the file k.db changed",
        ),
        (
            lambda k: write_k(Path.home() / "child.py", k),
            lambda: int(subprocess.check_output([sys.executable, "-c", PRINTS_K], cwd=Path.home())),
            "it starts another program, python",
        ),
        (
            lambda k: np.int64(k).tofile(Path.home() / "k.bin"),
            lambda: int(torch.from_file(os.environ["HOME"] + "/k.bin", size=1, dtype=torch.int64)),
            OUTPUTS_CHANGED,
        ),
    ],
    ids=["SQLite", "a child's module", "torch.from_file"],
)
def test_no_status_is_stale(write, read, expected, reusing, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    variants = {"base": lambda x: x * 2, "mine": lambda x: x * read()}
    write(2)
    assert list(reusing(variants).summary.status) == ["ok", "ok"]
    write(3)
    results = reusing(variants)
    assert list(results.summary.status) == ["ok", "wrong"]
    assert reason(results).startswith(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: os.system("true") + x, "it starts another program"),
        (lambda x: importlib.import_module("ctypes").CDLL(None).system(b"true") + x, "it starts another program"),
        (lambda x: os._exit(1), "a process ended early while it was checked"),
        (lambda x: [x, threading.Lock()], "part of the input or the output of mine cannot be compared"),
        (lambda x: importlib.import_module("ctypes.util").find_library("m") and x, None),
        (lambda x: x + int(os.urandom(4).hex(), 16), "its outputs changed"),
        (lambda x: 1 // 0, None),
    ],
    ids=["a program", "one from native code", "a crash", "an opaque output", "a probe", "a random output", "an error"],
)
def test_the_same_code_is_reused_only_if_its_checks_show_that_it_can_be(function, expected, reusing):
    first, again = (reusing({"mine": function}, check=False) for _ in range(2))
    assert reason(again) == expected
    assert list(again.summary.status) == list(first.summary.status)


@pytest.mark.slow
def test_a_file_or_a_named_variable_that_changes_only_the_speed_is_noticed(reusing, monkeypatch):
    def tuned(x):
        os.environ.get("SLURM_CPUS_PER_TASK")
        if Path("tuning.txt").exists():
            Path("tuning.txt").read_text()
        return x + 1

    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    write_k(Path("tuning.txt"), 2)
    reusing({"tuned": tuned})
    write_k(Path("tuning.txt"), 3)
    assert reason(reusing({"tuned": tuned})) == "the file tuning.txt changed"
    Path("tuning.txt").unlink()
    assert reason(reusing({"tuned": tuned})) == "the list of files that it reads changed"
    write_k(Path("tuning.txt"), 2)
    assert reason(reusing({"tuned": tuned})) is None
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert reason(reusing({"tuned": tuned})) == "the variable SLURM_CPUS_PER_TASK changed"


@pytest.mark.slow
def test_what_failed_while_it_was_timed_is_measured_again(reusing):
    variants = {"base": abs, "dies": opstudy.Variant(abs, probe=lambda *_: os._exit(1))}
    assert list(reusing(variants).summary.status) == ["ok", "crashed"]
    assert reason(reusing(variants)) == "last time dies got the status crashed while it was timed"


@pytest.mark.slow
def test_edge_cases_are_always_todays_and_a_repeat_is_measured_again(reusing):
    def mine(x):
        return x if len(x) or not Path("broken").exists() else None

    options = {"edge_cases": {"empty": (np.arange(0),)}, "reference": lambda x: x}
    assert list(reusing({"mine": mine}, **options).checks.status) == ["ok"]
    Path("broken").touch()
    results = reusing({"mine": mine}, **options)
    assert (reason(results), list(results.checks.status)) == (None, ["wrong"])
    repeated = opstudy.compare({"mine": mine}, setup=reusing.__defaults__[0], preset="smoke", threads=1, **options)
    assert reason(repeated) == "it repeats another experiment"


@pytest.mark.slow
def test_a_reused_private_failure_still_reaches_only_the_terminal(reusing, capsys):
    variants = {"base": abs, "fails": lambda x: {}["salary"]}
    first = reusing(variants, private=True)
    capsys.readouterr()
    again = reusing(variants, private=True)
    assert reason(again) is None
    assert "salary" in capsys.readouterr().err
    pd.testing.assert_frame_equal(first.tables["outcomes"], again.tables["outcomes"])


@pytest.mark.slow
def test_the_timings_of_an_older_release_or_another_machine_are_not_reused(reusing, made_up, tmp_path, monkeypatch):
    reusing({"abs": abs})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert reason(reusing({"abs": abs})).startswith("another machine or user measured it")
    older = made_up({1: {"abs": [1.0]}}, digest="1", digests={}, used="00").save(tmp_path / "older")
    for name, value in offers.variables_for_running(tmp_path / "later", "any", older).items():
        monkeypatch.setenv(name, value)
    assert reason(reusing({"abs": abs}, experiment="experiment")) == "an older opstudy measured it"


@pytest.mark.slow
def test_the_compiler_can_be_imported_under_observation(reusing):
    variants = {"compiled": lambda x: torch.compile(torch.neg, backend="eager")(x)}
    assert list(reusing(variants, setup=lambda: torch.rand(3)).summary.status) == ["ok"]


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.skipif(not machine.has_cpp_compiler(), reason="torch.compile needs a C++ compiler")
def test_what_was_compiled_on_a_cold_cache_is_reused_on_a_warm_one(reusing, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    variants = {"compiled": opstudy.compiled(lambda x: x.sin() + 1)}
    first, again = (reusing(variants, setup=lambda: torch.rand(30), timeout=300) for _ in range(2))
    assert list(first.summary.status) == ["ok"]
    assert reason(again) is None


@pytest.mark.slow
def test_a_plain_compare_pays_nothing_for_reuse(monkeypatch, tmp_path):
    def checking(*arguments):
        checked.append(check(*arguments))
        return checked[0]

    checked, check = [], check_stage.run
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(check_stage, "run", checking)
    monkeypatch.setattr(evidence, "digest", Mock(side_effect=AssertionError("it took a digest")))
    results = opstudy.Study("mine", preset="smoke", threads=1).compare("plain", {"abs": abs}, setup=lambda: -1.0)
    assert not set(results.provenance.key) & set(evidence.PROVENANCE_KEYS)
    assert not checked[0].observations
    assert [each.input_fingerprint for each in checked[0].checks.values()] == [None]
    assert not list(tmp_path.iterdir())


def test_a_checking_process_needs_no_pandas_to_be_observed():
    program = "import sys, opstudy.reuse.observer; print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_large_file_counts_without_being_read(tmp_path):
    weights = tmp_path / "weights"
    with weights.open("wb") as file:
        file.truncate(2**40)  # it takes no room, and would take an hour to read
    before, times = surroundings.file_state(str(weights)), weights.stat()
    time.sleep(0.02)
    with weights.open("r+b") as file:
        file.write(b"1")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert surroundings.file_state(str(weights)) != before


def test_the_secret_is_its_owners_alone_and_lasts_only_where_it_can_be_written(tmp_path):
    def key_name(cache):
        program = "from opstudy.system.secret import key_name; print(key_name())"
        return subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"XDG_CACHE_HOME": str(cache)})

    assert key_name(tmp_path / "a") == key_name(tmp_path / "a") != key_name(tmp_path / "b")
    (file,) = (tmp_path / "a/opstudy").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    assert key_name(file) != key_name(file)


@pytest.mark.slow
@pytest.mark.extras
def test_no_stored_digest_confirms_a_guess_at_a_private_value(notebook, tmp_path, monkeypatch):
    """Someone who has the run, the notebook and the right guess, but not the secret, gets none of its digests."""

    def digests(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        shutil.rmtree("data", ignore_errors=True)
        assert cli.main(["report", mine, fails, "--preset", "smoke", "-p", "salary=85000"]) == 1
        (run,) = store.RESULTS.iterdir()
        provenance = opstudy.load(run).provenance
        keyed = provenance[provenance.key.isin([*evidence.PROVENANCE_KEYS, "notebook_digest", "private_digest"])]
        assert len(set(keyed.key)) == 7
        others = provenance.drop(keyed.index).query("key != 'library_digest'")
        assert not re.findall(r"\b[0-9a-f]{16,}\b", " ".join(others.value))
        return {*re.findall(r"\b[0-9a-f]{8,}\b", " ".join(keyed.value)), (run / ".unfinished").read_text()}

    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)
    Path("helpers.py").write_text("def double(x): return 2 * x")
    experiment = "study.compare('pay', {'module': by_module}, setup=lambda: salary);"
    mine = notebook("mine", STUDY, experiment, "study.save()", parameters="salary = 85000  # private")
    fails = notebook("fails", "1 / 0")
    stored, guessed = digests("owner"), digests("guesser")
    assert len(stored) > 20
    assert not stored & guessed


@pytest.mark.slow
@pytest.mark.extras
def test_the_same_run_is_refused_if_a_check_now_differs_and_is_never_changed(notebook, monkeypatch, capsys):
    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)
    cell = """
def mine(x):
    return x + pathlib.Path("broken").exists()
study.compare("edges", {"mine": mine}, reference=abs, cases=[], edge_cases={"one": (1.0,)})
assert not pathlib.Path("fails").exists(), "on purpose"
"""
    command = [
        "report",
        notebook("mine", STUDY, SECOND, SECOND.replace("'second',", "'repeat',"), cell, "study.save()"),
    ]
    command += ["--preset", "smoke", "--run", "r"]
    assert cli.main(command) == 0
    stored = {path: path.read_bytes() for path in store.folder_of("r").glob("*/*")}
    Path("measured.second").unlink()
    assert cli.main(command) == 0
    refusals = {"broken": "in edges, the check of mine on one now", "fails": "now fails: AssertionError: on purpose"}
    for file, refusal in refusals.items():
        Path(file).touch()
        capsys.readouterr()
        assert cli.main(command) == 2
        assert refusal in capsys.readouterr().err
    assert not Path("measured.second").exists()
    assert {path: path.read_bytes() for path in store.folder_of("r").glob("*/*")} == stored


@pytest.mark.slow
@pytest.mark.extras
def test_only_the_same_unfinished_command_resumes_and_a_run_follows_its_files(notebook, monkeypatch, capsys):
    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)
    names = iter("1234")
    monkeypatch.setattr(runs, "checked_name", lambda run, *_: run or next(names))
    Path("k.txt").write_text("2")
    reads = "study.compare('reads', {'abs': abs}, setup=lambda: float(pathlib.Path(file).read_text()));"
    mine = notebook("mine", STUDY, reads, "study.save()", parameters="file = 'k.txt'")
    fails = notebook("fails", "1 / 0")
    command = ["report", mine, fails, "--preset", "smoke"]
    assert cli.main(command) == 1
    with monkeypatch.context() as patch:  # no notebook need run to see what a command would take
        offered = []
        patch.setattr(runs, "_run_studies", lambda _, plans, reused, shared: offered.append(reused) or [])
        for arguments in (["report", mine, "--preset", "smoke"], command, command):
            assert cli.main(arguments) == 0
        assert offered == [None, store.folder_of("1"), None]

    same_run = ["report", mine, "--preset", "smoke", "--run", "1"]
    assert cli.main(same_run) == 0
    Path("k.txt").write_text("3")
    monkeypatch.setenv("K", "3")
    capsys.readouterr()
    assert cli.main(same_run) == 2
    assert "reads would be measured again, because the file k.txt, the variable K changed" in capsys.readouterr().err


def test_the_commit_is_that_of_the_users_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert machine.git_commit() == ""
    Path("k.txt").write_text("2")
    subprocess.run(
        "git init -q && git add . && git -c user.name=a -c user.email=a commit -qm a", shell=True, check=True
    )
    commit = machine.output_of("git", "rev-parse", "HEAD")[:12]
    for written in ("data/results/a/samples.parquet", "reports/a/index.html"):
        write_k(Path(written), 1)
    assert machine.git_commit() == commit
    Path("k.txt").write_text("3")
    assert machine.git_commit() == f"{commit} with changes"


def test_a_text_that_can_be_no_path_is_no_file():
    assert surroundings.file_state("/" + "x" * 300) == ""
