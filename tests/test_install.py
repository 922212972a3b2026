"""Installed outside the checkout."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import opstudy

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.extras
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_command_works_in_an_empty_folder(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv, work = tmp_path / "venv", tmp_path / "my work"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run([*PIP, "--python", venv / "bin/python", "install", "--no-deps", requirement], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    # The dependencies, without the link to this checkout: Python follows no link from a linked folder.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    notebooks = [sorted(path.name for path in root.glob("notebooks/*.ipynb")) for root in (ROOT, packages / "opstudy")]
    assert notebooks[0] == notebooks[1]

    work.mkdir()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    study = "layout" if source == "wheel" else "mine.ipynb"
    for arguments in (["new", "mine"], ["report", study, "--preset", "smoke", "--run", "r"]):
        subprocess.run([venv / "bin/opstudy", *arguments], cwd=work, env=variables, check=True)
    assert sorted(path.name for path in work.iterdir()) == ["data", "mine.ipynb", "reports"]
    results = opstudy.load(work / "data/results/r")
    assert results.summary.seconds.max() > 0
    assert set(results.provenance.query("key == 'git_commit'").value) == {'""'}  # it did not run from the checkout
    assert "<img" in (work / "reports/r/index.html").read_text()


def with_all_they_need(names):
    found, waiting = {}, list(names)
    while waiting:
        distribution = importlib.metadata.distribution(waiting.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or [])
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.mark.extras
def test_the_kernels_install_alone_and_run_with_only_torch_numpy_and_numba(tmp_path):
    subprocess.run([*PIP, "install", "--no-deps", "--target", tmp_path, ROOT / "lib/opstudy/kernels"], check=True)
    (alone,) = importlib.metadata.distributions(path=[str(tmp_path)])
    needs = [Requirement(each).name for each in alone.requires]
    assert needs == ["numba", "numpy", "torch"]
    for distribution in with_all_they_need(needs):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (tmp_path / top).exists():
                (tmp_path / top).symlink_to(distribution.locate_file(top))
    program = """
import importlib.util, numpy, torch
from opstudy import kernels
assert not importlib.util.find_spec("pandas") and not importlib.util.find_spec("opstudy.spec")
x = torch.randn(64, 64)
torch.testing.assert_close(kernels.safe_softmax(x, -1), x.softmax(-1))
"""
    subprocess.run([sys.executable, "-S", "-E", "-c", program], cwd=tmp_path, check=True)  # no site-packages
