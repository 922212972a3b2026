"""Machines unlike this one: vendors' images, conda, Windows, Apple silicon and Arm."""

import ast
import contextlib
import errno
import importlib.metadata
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import opstudy
from opstudy.system import devices, machine
from opstudy.system.processes import inherited_environment

tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # pytest brings tomli

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = [Requirement(line) for line in PROJECT["dependencies"]]
REQUIRED = {canonicalize_name(dependency.name): dependency.specifier for dependency in DEPENDENCIES}
CONDA_NAMES = {"matplotlib": "matplotlib-base", "nbconvert": "nbconvert-core", "seaborn": "seaborn-base"}
CONDA_NAMES |= {"torch": "pytorch", "xxhash": "python-xxhash", "jupyter-client": "jupyter_client"}

needs_micromamba = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 cannot tell the modules of every package")
def test_all_that_the_library_imports_is_declared():
    imported = set()
    for file in (ROOT / "lib").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    distributions = importlib.metadata.packages_distributions() | {"pynvml": ["nvidia-ml-py"]}
    optional = {"dask", "distributed", "pymc", "pytensor", "triton"}  # from an extra, a study, or torch for CUDA
    optional.add("transformers")  # whoever calls kernels.generate has it
    optional.add("annotationlib")  # part of Python from 3.14 on
    for module in imported - sys.stdlib_module_names - optional - {"opstudy"}:
        assert set(map(canonicalize_name, distributions[module])) & REQUIRED.keys(), module


@pytest.mark.extras
@needs_micromamba
def test_the_conda_environment_solves_to_versions_that_pip_accepts(tmp_path):
    command = ["micromamba", "create", "--dry-run", "--json", "-y", "-p", tmp_path / "env", "-f", "environment.yml"]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["actions"]["LINK"]
    solved = {package["name"]: package["version"] for package in packages}
    for name in REQUIRED.keys() - {"chardet"}:  # which pip installs
        assert solved[CONDA_NAMES.get(name, name)] in REQUIRED[name], name


@pytest.fixture
def installer():
    return runpy.run_path(str(ROOT / "scripts/install.py"))


@pytest.mark.parametrize(("numpy", "held_back"), [("1.26.4", ["pyarrow<26"]), ("2.1.0", [])])
def test_pyarrow_is_held_back_beside_numpy_1(installer, numpy, held_back, monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/usr")
    monkeypatch.setattr(importlib.metadata, "version", {"torch": "2.5.1", "numpy": numpy}.get)
    assert installer["constraints"]() == ["torch==2.5.1", f"numpy=={numpy}", *held_back]


def test_the_packages_for_an_install_without_numba_are_those_of_the_project(installer, monkeypatch, tmp_path):
    (tmp_path / "opstudy-0.dist-info").mkdir()
    stated = [*PROJECT["dependencies"], "jupyterlab>=4; extra == 'lab'"]
    (tmp_path / "opstudy-0.dist-info/METADATA").write_text("".join(f"Requires-Dist: {line}\n" for line in stated))
    monkeypatch.chdir(tmp_path)
    names = {Requirement(line).name for line in installer["requirements"](["numba", "llvmlite"])}
    assert names == REQUIRED.keys() - {"numba", "llvmlite"}
    with pytest.raises(SystemExit, match="does not need nunba"):
        installer["requirements"](["nunba"])


def test_a_python_without_wheels_gets_a_sentence(installer, monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/new")
    monkeypatch.setattr(sys, "version_info", (3, 99, 0))
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 1))
    with pytest.raises(SystemExit, match=r"no wheels for yet: use Python 3\.\d+ or older"):
        installer["main"]()


def test_windows_is_sent_to_wsl(installer, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="run it in WSL"):
        installer["main"]()


@pytest.mark.slow
def test_on_windows_the_advice_comes_before_any_import_that_would_fail(tmp_path):
    program = """
import asyncio, os, sys, filelock, matplotlib.pyplot, nbformat, pandas, psutil  # as on this machine
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource"]))
del os.register_at_fork, os.fork, os.killpg
import opstudy.cli
for name in ("compare", "Study"):
    try:
        getattr(opstudy, name)
    except opstudy.UsageError as error:
        print(error, file=sys.stderr)
sys.exit(opstudy.cli.main(["report"]))
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, env=inherited_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("run it in WSL")) == (2, 3), done.stderr


@pytest.mark.parametrize(("performance_cores", "threads"), [("8", 8), ("", 12)], ids=["Apple silicon", "Intel"])
def test_a_mac_uses_its_performance_cores(performance_cores, threads, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(machine, "usable_cpus", lambda: list(range(12)))
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setattr(machine, "_read", lambda path: "")
    monkeypatch.setattr(machine, "output_of", lambda *command: performance_cores)
    assert machine.default_threads() == threads


@pytest.fixture
def macos_kernel(monkeypatch):
    """XNU's killpg1 gives EPERM for a group of zombies, and its sendmsg ENOMEM for no descriptors (bpo-24725)."""
    killpg, sendmsg = os.killpg, socket.socket.sendmsg

    def is_alive_in(group, pid):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    def killpg_of_xnu(group, number):
        if not any(is_alive_in(group, pid) for pid in psutil.pids()):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        killpg(group, number)
        os.waitid(os.P_PID, group, os.WEXITED | os.WNOWAIT)  # so that the next call surely meets a zombie

    def sendmsg_of_xnu(self, buffers, ancillary=()):
        if any(not len(descriptors) for *_, descriptors in ancillary):
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return sendmsg(self, buffers, ancillary)

    monkeypatch.setattr(os, "killpg", killpg_of_xnu)
    monkeypatch.setattr(socket.socket, "sendmsg", sendmsg_of_xnu)


@pytest.mark.slow
def test_workers_run_on_a_mac_and_set_accelerates_threads(macos_kernel, monkeypatch):
    compare = opstudy.compare  # imported as on this machine
    monkeypatch.setattr(sys, "platform", "darwin")
    variants = {"reads it": lambda: int(os.environ["VECLIB_MAXIMUM_THREADS"])}
    assert list(compare(variants, reference=lambda: 1, threads=1, preset="smoke").summary.status) == ["ok"]


@pytest.mark.parametrize(("flags", "is_virtual"), [("fpu hypervisor avx2", True), ("fpu vmx avx2", False)])
def test_a_virtual_machine_is_known_by_its_flag(flags, is_virtual, monkeypatch):
    monkeypatch.setattr(machine, "_read", lambda path: f"processor\t: 0\nflags\t\t: {flags}\n")
    assert machine.is_virtual() == is_virtual


def test_an_arm_cpu_is_named_by_its_model(monkeypatch):
    monkeypatch.setattr(machine, "_read", lambda path: "processor : 0\nFeatures : fp asimd\nCPU part : 0xd40\n")
    monkeypatch.setattr(machine, "output_of", lambda *command: "Vendor ID: ARM\n  Model name:   Neoverse-V1\n")
    assert machine.identity()["cpu"] == "Neoverse-V1"


def test_gaudi_keeps_its_recipes_unless_the_user_chose_otherwise(monkeypatch, tmp_path):
    name = "PT_HPU_RECIPE_CACHE_CONFIG"
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    assert (devices.environment("cpu", "eager"), list(tmp_path.iterdir())) == ({}, [])
    assert devices.environment("hpu", "eager")[name] == f"{tmp_path}/opstudy/gaudi-recipes,false,1024"
    os.environ[name] = ""
    assert devices.environment("hpu", "eager")[name] == ""


@pytest.mark.parametrize("folder", ["a file", "a,b"])
def test_gaudi_gets_no_recipe_cache_that_it_could_not_make(folder, monkeypatch, tmp_path):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path / folder)})
    assert devices.environment("hpu", "eager") == {"PT_HPU_LAZY_MODE": "0"}
