"""Measure once, edit freely: digests, `--reuse`, resuming, and runs stored by hand."""

import os
import subprocess
import sys
from importlib.util import spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient

import opstudy
from opstudy import cli, store
from opstudy.measure.digest import digest
from opstudy.run import runs
from opstudy.run.execute import ThisInterpreter
from opstudy.system import modules
from opstudy.system.processes import scratch_folder

DEFINITIONS = """
import dataclasses, numpy as np, torch
from opstudy.measure.digest import digest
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


def test_a_digest_changes_with_a_file_that_is_named(tmp_path):
    def digests(text):
        (tmp_path / "data.txt").write_text(text)
        return {digest(name, []) for name in (tmp_path, tmp_path / "data.txt", str(tmp_path / "data.txt"))}

    assert len(digests("1") | digests("22")) == 6


def test_what_a_compiler_loads_from_its_cache_is_not_a_module_of_the_users(tmp_path, monkeypatch):
    files = {"kernel": ("kernel.so", "binary"), "package": ("__init__.py", ""), "by_path": ("by_path.py", "x = 1")}
    for name, (file, text) in files.items():
        (tmp_path / file).write_text(text)
        spec = spec_from_file_location(f"cached_{name}", tmp_path / file)
        monkeypatch.setitem(sys.modules, spec.name, SimpleNamespace(__spec__=spec))
    assert [name for name in modules.loaded() if name.startswith("cached_")] == ["cached_by_path"]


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
    assert "module prose has changed" in refusal
    assert "module helpers has changed" in refusal

    assert report("--run", "b", "--reuse", "a") == (0, ["first"])
    before, after = opstudy.load("a"), opstudy.load("b")
    assert list(after.select("first").status) == ["ok", "wrong"]
    assert [experiment.facts.get("reused_from") for experiment in after.experiments] == [None, "a"]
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


def test_a_command_without_a_run_name_picks_up_what_the_last_one_left(made_up, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runs._run_to_reuse(None, None) is None
    made_up({1: {"base": [1.0]}}).save(store.finished_folder(store.folder_of("stopped"), "mine"))
    assert runs._run_to_reuse(None, None) == store.folder_of("stopped")
    assert runs._run_to_reuse(None, "another") is None
