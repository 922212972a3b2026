"""Variants in another interpreter, and the environments that studies build."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from opstudy import Variant, compare, environments
from opstudy.errors import UsageError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python that has NumPy and one module of its own, but neither opstudy nor torch."""
    folder = tmp_path_factory.mktemp("an env")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    (packages / "upgraded.py").write_text("__version__ = '2.0'")
    return folder / "bin/python"


@pytest.fixture(scope="module")
def across(bare):
    def where(function, x):
        inherited = "torch" in sys.modules or "MPLBACKEND" in os.environ
        return {"prefix": Path(sys.prefix).name, "pid": os.getpid(), "inherited": inherited, "n": len(x)}

    def changed_by_the_upgrade(x):
        return x + ("torch" not in sys.modules)

    def setup(inputs):
        return np.arange(5.0) + (inputs == "differ" and "torch" in sys.modules)

    there = {"python": bare, "probe": where, "needs": ["upgraded"]}
    variants = {
        "here": Variant(changed_by_the_upgrade, probe=where),
        "changed": Variant(changed_by_the_upgrade, **there),
        "same": Variant(lambda x: x + 0, **there),
        "twin": Variant(lambda x: x * 1, **there),
        "bad probe": Variant(lambda x: x * 1, python=bare, probe=lambda *_: {"set": {1}}),
        "needs torch": Variant(lambda x: x, python=bare, needs=["torch"]),
        "no environment": environments.Environment(missing="no installer").variant(lambda x: x),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")  # as in a notebook
        results = compare(variants, setup=setup, cases=[{"inputs": "agree"}, {"inputs": "differ"}], preset="smoke")
    return results._experiment("comparison", None)


def test_another_interpreter_is_checked_against_what_the_baseline_gave_in_its_own(across):
    agree, differ = across.cases
    assert list(across.rows.status[:7]) == ["ok", "wrong", "ok", "ok", "error", "unsupported", "unsupported"]
    assert across.row(agree, "changed").message.startswith("disagrees with here: got 1 at [0], expected 0")
    assert across.row(agree, "same").message == "agrees with the baseline"
    assert across.row(agree, "same").speedup > 0
    assert across.row(agree, "bad probe").message.startswith("in its probe: TypeError")
    assert across.row(agree, "no environment").message == "not measured: no installer"
    assert across.row(differ, "changed").message.startswith("not checked")
    assert "had other inputs" in across.row(differ, "changed").message


def test_variants_of_one_interpreter_share_its_workers_and_only_its_libraries(across, bare):
    probed = {each["variant"]: each["values"] for each in across.provenance.readings if each["case"] == across.cases[0]}
    here, same, twin = probed["here"], probed["same"], probed["twin"]
    assert same == twin == {"prefix": bare.parents[1].name, "pid": same["pid"], "inherited": False, "n": 5}
    assert here["inherited"]
    assert across.process("same")["versions"].keys() == {"python", "numpy", "upgraded"}
    assert "torch" in across.process("here")["versions"]
    assert str(bare.parents[1]) not in json.dumps(across.facts)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "is not a Python"),
        ("exit 1", "is not a Python"),
        ("echo cpython-399 True", "same minor version"),
        (f"echo {sys.implementation.cache_tag} False", "lacks NumPy"),
    ],
)
def test_an_unfit_interpreter_is_refused(tmp_path, script, message):
    if script:
        program(tmp_path / "python", script)
    with pytest.raises(UsageError, match=message):
        compare({"mine": Variant(len, python=tmp_path / "python")})


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def no_installers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("MAMBA_EXE", "CONDA_EXE"):
        monkeypatch.delenv(name, raising=False)


def test_a_conda_environment_says_why_it_is_missing_and_is_built_once(no_installers, tmp_path):
    assert "needs micromamba, mamba or conda" in environments.from_conda("blas", ["numpy"]).missing
    start = f'echo "$@" >> {tmp_path}/calls; /bin/mkdir -p "$8/bin"; : > "$8/bin/python"'
    program(tmp_path / "mamba", f"{start}; echo 'nothing provides numpy' >&2; exit 1")
    assert "nothing provides numpy" in environments.from_conda("blas", ["numpy"]).missing
    program(tmp_path / "mamba", start)
    first, second = (environments.from_conda("blas", ["numpy"]) for _ in range(2))
    assert first == second
    assert Path(first.python).is_relative_to(tmp_path / "cache/opstudy")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == 2  # the half-built one did not count
    assert "--override-channels --channel conda-forge" in calls[1]


@pytest.mark.extras
def test_added_packages_stay_out_of_this_environment(no_installers, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with zipfile.ZipFile(tmp_path / "added-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("added.py", "")
        wheel.writestr("added-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: added\nVersion: 1\n")
        wheel.writestr("added-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("added-1.dist-info/RECORD", "")
    built = environments.with_packages("added", [wheel.filename])
    assert built.run("import added, numpy; print(numpy.__file__)").strip() == np.__file__
    with pytest.raises(ImportError):
        import added  # noqa: F401
    assert "pip exited with code 1" in environments.with_packages("absent", [tmp_path.name + ".whl"]).missing
