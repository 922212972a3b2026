"""What the releases documented keeps working. The files in released/ were written by them."""

import inspect
import json
import operator
import shutil
import subprocess
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pytest

import opstudy
from opstudy import cli
from opstudy.run import notebooks

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"

SIGNATURES = {
    "compare": "variants, *, setup=None, cases=None, op=None, reference=None, check=None, edge_cases=None, "
    "backward=False, preset='quick', device='cpu', hpu_mode='eager', threads=None, seed=0, timeout=60, "
    "memory_gib=None, study='comparison', experiment=None",
    "grid": "**axes",
    "load": "folder",
    "Variant": "function=None, *, prepare=None, needs=(), devices=(), memory=None, isolated=False, env=..., "
    "python=None, probe=None, paste=''",
    "Results.plot": "self, experiment=None, *, x=None, y='speedup', where=None, variants=None, title=None",
    "Results.save": "self, folder",
    "Results.to_html": "self, path",
    "Study": "name, run_dir='', preset='quick', device='cpu', threads=None, seed=0, *, hpu_mode='eager', "
    "memory_gib=None",
    "Study.compare": "self, experiment, variants, **options",
    "Study.plot": "self, experiment, **options",
    "Study.contrast": "self, experiment, variant, over, /, **case",
    "Study.say": "self, *sentences",
    "Study.source": "self, *shown",
    "Study.claim": "self, claim, published, measured, *, holds=None, differs=''",
    "Study.conclude": "self, sentence",
    "Study.pick": "self, *, smoke, quick, full",
    "Study.plan": "self, op, cases",
    "Study.save": "self",
    "ops.cummax.only": "*names",
    "tables.read_table": "path, *, sheet='', header_line=None, skip_lines=(), keep_totals=False, delimiter='', "
    "decimal='', encoding='', date_order='', missing=(), text_columns=(), memory_gib=None",
    "kernels.cummax": "x, dim, *, reverse=False, skip_nan=False",
    "kernels.cummax_values": "x, dim, *, reverse=False, skip_nan=False",
    "kernels.safe_softmax": "x, dim, dtype=None, *, mask=None, scale=None",
    "kernels.take_rows": "table, indices",
}


@pytest.mark.parametrize(("name", "released"), SIGNATURES.items(), ids=SIGNATURES)
def test_a_documented_signature_still_takes_the_same_calls(name, released):
    before = inspect.signature(eval(f"lambda {released}: None")).parameters
    now = inspect.signature(operator.attrgetter(name)(opstudy)).parameters
    for position, old in enumerate(before.values()):
        assert now[old.name].kind == old.kind
        if old.kind < old.KEYWORD_ONLY:
            assert list(now).index(old.name) == position
        if old.default not in (old.empty, ...):
            assert now[old.name].default == old.default
    added = [new for new in now.values() if new.name not in before]
    assert all(new.default is not new.empty or new.kind == new.VAR_POSITIONAL for new in added)


@pytest.mark.parametrize(
    "command",
    [
        "report softmax a.ipynb --preset smoke --device cuda:1 --run r -p a=1 -p b=2 --params c=3 --cluster h:1",
        "render a b",
        "diff a b --json --fail-on wrong,slower:10%",
        "new mine",
        "doctor",
    ],
)
def test_a_documented_command_is_still_accepted(command, monkeypatch):
    monkeypatch.setattr(cli, f"_{command.split()[0]}", lambda arguments: 42)
    assert cli.main(command.split()) == 42


def test_the_entry_points_stay_where_installers_and_clusters_look():
    assert resolve_name("opstudy.cli:main") is cli.main
    assert 'opstudy = "opstudy.cli:main"' in (ROOT / "pyproject.toml").read_text()
    pytest.importorskip("distributed")
    assert list(inspect.signature(resolve_name("opstudy.host:report")).parameters) == ["arguments", "notebooks"]


@pytest.mark.parametrize(
    ("target", "runs"),
    {
        "report": "opstudy report",
        "render": "opstudy render",
        "doctor": "opstudy doctor",
        "lab": "jupyterlab",
        "test": "pytest",
        "test-extras": "-m extras",
        "lint": "mypy",
        "bench": "benchmarks/kernels.py",
        "calibrate": "benchmarks/calibration.py",
    }.items(),
)
def test_a_documented_make_target_still_exists(target, runs):
    assert runs in subprocess.check_output(["make", "--dry-run", "-C", ROOT, target], text=True)


@pytest.mark.parametrize(("study", "released"), json.loads((RELEASED / "parameters.json").read_text()).items())
def test_a_study_keeps_its_parameters(study, released):
    def annotation(kind):
        return kind.name + "".join(f"[{annotation(item)}]" for item in kind.items)

    now = notebooks.find(study).parameters
    assert {name: [now[name].default, annotation(now[name].kind), now[name].private] for name in released} == released


@pytest.mark.slow
@pytest.mark.parametrize("release", ["a554f1f", "d323d49"])
def test_a_released_run_opens_whole_and_renders(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results, studies = opstudy.load(RELEASED / release), list((RELEASED / release).iterdir())
    for table in ("samples", "checks", "provenance"):
        assert len(getattr(results, table)) == sum(len(pd.read_parquet(each / f"{table}.parquet")) for each in studies)
    assert results.summary.query("status == 'ok'").seconds_low.gt(0).all()
    assert cli.main(["render", str(RELEASED / release)]) == 0
    pages = {page.stem for page in Path("reports", release).glob("*.html")}
    assert pages == {"index", *(each.name for each in studies)}


@pytest.mark.slow
def test_a_released_run_can_be_compared_with_todays_example(tmp_path, monkeypatch, capsys):
    """Rows are matched by name, so a renamed one would be absent from the later run."""
    monkeypatch.chdir(tmp_path)
    assert cli.main(["diff", str(RELEASED / "a554f1f/layout"), str(ROOT / "data/example/layout"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [row for row in found["statuses"] if row["after"] is None] == []
    assert found["ratios"]


@pytest.mark.slow
def test_a_notebook_that_the_release_wrote_still_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "mine.ipynb", tmp_path)
    assert cli.main(["report", "mine.ipynb", "--preset", "smoke", "--run", "r"]) == 0
    assert list(opstudy.load("data/results/r").summary.status) == ["ok", "ok", "wrong"] * 3
    assert "<img" in Path("reports/r/mine.html").read_text()
