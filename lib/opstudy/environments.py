"""Environments that a study builds for itself, once, so that the default one does not grow."""

import hashlib
import importlib.metadata
import os
import pickle
import shutil
import site
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from opstudy.sending.pickling import pack
from opstudy.spec import Function, Variant
from opstudy.system import files
from opstudy.system.privacy import scrub
from opstudy.system.processes import describe_exit, guarded, scratch_folder
from opstudy.system.progress import progress
from opstudy.workers import other_python

_SOLVERS = ("micromamba", "mamba", "conda")
_NO_USER_SITE = {"PYTHONNOUSERSITE": "1"}  # or a NumPy in ~/.local would stand in for the one under test
_NO_COLOUR = {"FORCE_COLOR": "", "NO_COLOR": "1"}  # a notebook's kernel forces colour
_CALL_SCRIPT = """import pathlib, pickle, sys
file = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps(function(*arguments)))"""


@dataclass(frozen=True)
class Environment:
    """Another Python for variants to run in, or the reason why there is none.

    >>> mkl = from_conda("numpy-mkl", ["numpy", "libblas=*=*_mkl"])
    >>> print(mkl.missing or mkl.python)
    """

    python: str = ""  # the interpreter's path
    missing: str = ""  # why it could not be built

    def variant(self, function: Function | None = None, **options: Any) -> Variant:
        """Return a `Variant` that runs here. If the environment is missing, it is `unsupported`, with the reason.

        >>> compare({"here": multiply, "MKL": mkl.variant(multiply)}, setup=two_matrices)
        """
        if self.missing:
            return unavailable(self.missing)
        options["env"] = _NO_USER_SITE | options.get("env", {})
        return Variant(function, python=self.python, **options)

    def run(self, code: str, *arguments: object) -> str:
        """Run Python code here, and return what it prints. `arguments` become `sys.argv[1:]`, as text.

        It raises RuntimeError if the code fails or the environment is missing.

        >>> mkl.run("import numpy; print(numpy.__version__)")
        """
        if self.missing:
            raise RuntimeError(self.missing)
        return _run("Python", [*other_python.command(self.python, code), *map(str, arguments)])

    def call(self, function: Function, *arguments: Any) -> Any:
        """Call a function here, and return its value. It raises RuntimeError as `run` does.

        >>> mkl.call(threadpoolctl.threadpool_info)
        """
        with scratch_folder() as folder:
            file = folder / "call"
            file.write_bytes(pack((function, arguments), "the call"))
            self.run(_CALL_SCRIPT, file)
            return pickle.loads(file.read_bytes())


def unavailable(reason: str) -> Variant:
    """Return a variant that keeps its place in the results, as `unsupported`, with the reason.

    >>> variants["AVX-512"] = unavailable("this CPU has no AVX-512")
    """

    def decline(*_: object) -> None:
        raise NotImplementedError(f"not measured: {reason}")

    return Variant(prepare=decline)


def with_packages(name: str, requirements: Sequence[str], *, inherit: bool = True) -> Environment:
    """Return a venv with these pip requirements, built on first use.

    With `inherit` it also sees this interpreter's packages, and keeps their versions of torch and NumPy.

    >>> older = with_packages("numpy-1", ["numpy==1.26.4"], inherit=False)
    """
    pinned_versions: list[str] = []
    inherited_folders: list[str] = []
    if inherit:
        pinned_versions = [f"{package}=={importlib.metadata.version(package)}" for package in ("torch", "numpy")]
        site_folders = [*site.getsitepackages(), site.getusersitepackages()]
        inherited_folders = [folder for folder in sys.path if folder in site_folders]

    def build(folder: Path) -> None:
        _run("venv", [sys.executable, "-m", "venv", str(folder)])
        python = str(folder / "bin/python")
        site_packages = Environment(python).run("import site; print(site.getsitepackages()[0])").strip()
        Path(site_packages, "inherited.pth").write_text("\n".join(inherited_folders))
        constraints = folder / "constraints.txt"
        constraints.write_text("\n".join(pinned_versions))
        errors_only = ["--quiet", "--quiet", "--no-color", "--disable-pip-version-check"]
        _run("pip", [python, "-m", "pip", "install", *errors_only, "-c", str(constraints), *requirements])

    return _build_once(name, [sys.base_prefix, *requirements, *pinned_versions, *inherited_folders], build)


def from_conda(name: str, packages: Sequence[str]) -> Environment:
    """Return an environment with these conda-forge packages, built on first use by micromamba, mamba or conda.

    >>> blis = from_conda("numpy-blis", ["numpy", "libblas=*=*_blis"])
    """
    packages = [f"python={sys.version_info[0]}.{sys.version_info[1]}", *packages]

    def build(folder: Path) -> None:
        solver = _find_solver()
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", str(folder)]
        _run(Path(solver).name, [solver, "create", *options, *packages])

    return _build_once(name, packages, build)


def _find_solver() -> str:
    """Return the path of micromamba, mamba or conda. Raise RuntimeError if none is installed."""
    candidates = [shutil.which(name) for name in _SOLVERS]
    # Where these are shell functions, only the variables say where the program is.
    candidates += [os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")]
    for candidate in candidates:
        if candidate:
            return candidate
    raise RuntimeError(f"it needs {', '.join(_SOLVERS[:-1])} or {_SOLVERS[-1]}, and none is installed")


def _build_once(name: str, recipe: Sequence[str], build: Callable[[Path], None]) -> Environment:
    """Return the cached environment for this name and recipe, and build it first if there is none.

    An environment cannot be moved once it is built, so a marker file, and not a rename, says that it is whole.
    """
    files.require_name("environment", name)
    recipe_digest = hashlib.sha256(repr([sys.version, *recipe]).encode()).hexdigest()[:12]
    folder = files.cache_folder() / f"{name}-{recipe_digest}"
    python = folder / "bin/python"
    marker = folder / ".complete"
    try:
        with filelock.FileLock(f"{folder}.lock"):
            if not (marker.exists() and python.exists()):
                with progress(f"installing {name}, once"):
                    shutil.rmtree(folder, ignore_errors=True)
                    build(folder)
                    marker.touch()
    except (RuntimeError, OSError) as error:
        reason = " ".join(str(error).split())
        return Environment(missing=scrub(f"the {name} environment could not be built: {reason}"))
    return Environment(str(python))


def _run(program: str, command: list[str]) -> str:
    """Return what a command prints. If it fails, raise RuntimeError, which calls it `program` and quotes its error."""
    variables = other_python.environment() | _NO_USER_SITE | _NO_COLOUR
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        guarded(command, env=variables, stdout=stdout, stderr=stderr) as child,
    ):
        exit_code = child.wait()
        if exit_code:
            stderr_bytes = stderr.seek(0, os.SEEK_END)
            log = stderr if stderr_bytes else stdout
            raise RuntimeError(f"{program} {describe_exit(exit_code, log)}")
        stdout.seek(0)
        return stdout.read().decode(errors="replace")
