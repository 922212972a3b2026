"""Measure once, edit freely: digests, `--reuse`, resuming, and runs stored by hand."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import time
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
from opstudy import cli, reuse, store
from opstudy.reuse.digest import digest
from opstudy.run import runs
from opstudy.run.execute import ThisInterpreter
from opstudy.stages import supervisor
from opstudy.system import changes, machine, observe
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
    def setup():
        pathlib.Path("measured." + name).touch()
        return (3,)
    return setup
def by_module(x):
    import helpers
    return helpers.double(x)
"""
FIRST = "study.compare('first', {'add': lambda x: x + x, 'module': by_module}, setup=counted('first'));"
SECOND = "study.compare('second', {'add': lambda x: x + x}, setup=counted('second'));"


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
    Path("helpers.py").write_text("def double(x): return 3 * x")
    capsys.readouterr()
    assert report("--run", "a") == (2, [])
    refusal = capsys.readouterr().err
    assert "the file prose.py, the file helpers.py changed" in refusal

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
    assert "Adding works." in runs.render("lab").read_text()
    with pytest.raises(opstudy.UsageError, match="already stored"):
        opstudy.Study("mine", "data/results/lab").save()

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
import ctypes, glob, os, pathlib, subprocess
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
        int(subprocess.check_output(["cat", "child" + ".txt"])),
        max(map(np.load, glob.glob("shards/*.npy"))),
        3 if pathlib.Path("over" + "ride.json").exists() else 2,
    ]
"""
ROUTES = {
    "../site-packages/installed/__init__.py": "the package installed",
    "../modules/own.py": "the file own.py",
    "../library/libk.so": "the file libk.so",
    "../opened/opened.txt": "the file opened.txt",
    "../loaded/loaded.txt": "the file loaded.txt",
    "../arrow/arrow.parquet": "the file arrow.parquet",
    "deep/er/native.bin": "the file native.bin",
    "../constant/by-constant.bin": "the file by-constant.bin",
    "../variable/by-variable.bin": "the file by-variable.bin",
    "../closure/by-closure.bin": "the file by-closure.bin",
    "../target/target.bin": "the file link.bin",
    "child.txt": "the file child.txt",
    "shards/1.npy": "the file 1.npy",
}
NEW_FILES = {
    "shards/2.npy": "the list of files named *.npy",
    "override.json": "the file override.json",
    "../code/own.py": "the location of the module own",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs inotify and a C compiler")
def test_whatever_a_worker_used_is_noticed_and_named(tmp_path, monkeypatch):
    class MeasuredError(Exception):
        pass

    def compare(**options):
        def mine(x):
            import reader

            return x * max(reader.values(held))

        monkeypatch.setattr(reuse, "_asked_for", set())
        variants = {"base": lambda x: x * 2, "mine": mine}
        return opstudy.compare(variants, setup=lambda: np.arange(3), preset="smoke", threads=1, **options)

    def reason(**options):
        """Why it would be measured again, without measuring it."""
        try:
            return compare(**options).experiments[0].facts.get("measured_again")
        except MeasuredError:
            return found[-1][1]["measured_again"]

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
    assert "by-closure" not in results.provenance.to_csv()

    found, find = [], reuse.find
    for name, value in reuse.environment(tmp_path / "next", "any", results.save(tmp_path / "run")).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(reuse, "find", lambda *arguments: found.append(find(*arguments)) or found[-1])
    monkeypatch.setattr(supervisor, "run", Mock(side_effect=MeasuredError))
    for path in ("unread.txt", "plot.png", "prose.py", "deep/er/notes.md"):
        write_k(Path(path), 3)
    monkeypatch.setenv("SSH_TTY", "another")
    assert reason() is None

    assert reason(seed=1) == "its settings changed"
    assert reason(metrics={"m": max}) == reason(check=False) == "its checks changed"
    assert reason(seed=1, experiment="another") == "no result of it was stored"
    for name, value in {"K": "3", "OPSTUDY_HUGE_PAGES": "0"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert reason() == f"the variable {name} changed"
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "other")
        assert reason() == "the working folder changed"
    for path, named in reversed((ROUTES | NEW_FILES).items()):  # the package is last: putting it back is a change too
        before = Path(path).read_bytes() if path in ROUTES else None
        write_k(Path(path), 3)
        importlib.invalidate_caches()
        changes.package_state.cache_clear()
        assert reason() == f"{named} changed"
        Path(path).unlink() if before is None else Path(path).write_bytes(before)


def test_nothing_is_intercepted_while_blocks_are_timed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("timed.txt", "checked.txt"):
        Path(name).write_text("1")
    originals, observer = (open, os.path.exists), observe.Observer()
    observer.start()
    imported_by_name = os.path.exists
    with observe.paused():
        assert (open, os.path.exists) == originals
        assert pickle.loads(pickle.dumps(imported_by_name)) is os.path.exists
        Path("timed.txt").read_text()
    Path("checked.txt").read_text()
    assert [Path(name).name for name in observer.finish() if name.startswith(str(tmp_path))] == ["checked.txt"]


@pytest.mark.slow
def test_the_compiler_can_be_imported_under_observation():
    variants = {"compiled": lambda x: torch.compile(torch.neg, backend="eager")(x)}
    assert list(opstudy.compare(variants, setup=lambda: torch.rand(3), preset="smoke").summary.status) == ["ok"]


def test_without_inotify_every_file_within_reach_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_k(tmp_path / "deep" / "unread.txt", 2)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        observer = observe.Observer()
    observer.start()
    assert str(tmp_path / "deep" / "unread.txt") in observer.finish()


def test_a_large_file_counts_without_being_read(tmp_path):
    weights = tmp_path / "weights"
    with weights.open("wb") as file:
        file.truncate(2**40)  # it takes no room, and would take an hour to read
    before, times = changes.states([str(weights)], {}), weights.stat()
    time.sleep(0.02)
    with weights.open("r+b") as file:
        file.write(b"1")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert changes.since(before, {}) == ["the file weights"]


@pytest.mark.slow
def test_only_the_same_unfinished_command_resumes_and_a_run_follows_its_files(notebook, monkeypatch, capsys):
    monkeypatch.setattr(runs, "_mention_accelerators", lambda: None)
    names = iter("1234")
    monkeypatch.setattr(runs, "checked_name", lambda run, *_: run or next(names))
    Path("k.txt").write_text("2")
    mine = notebook("mine", STUDY, SECOND, "study.save()", parameters="file = 'k.txt'")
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
    assert "the file k.txt, the variable K changed" in capsys.readouterr().err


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
    assert changes.states(["/" + "x" * 300], {}) == {"/" + "x" * 300: ""}
