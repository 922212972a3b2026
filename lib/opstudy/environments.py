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

import cloudpickle
import filelock

from opstudy.spec import Function, Variant
from opstudy.system import files
from opstudy.system.privacy import scrub
from opstudy.system.processes import describe_exit, guarded, scratch_folder
from opstudy.system.progress import progress
from opstudy.workers import other_python

_SOLVERS = ("micromamba", "mamba", "conda")
_ALONE = {"PYTHONNOUSERSITE": "1"}  # or a NumPy in ~/.local would stand in for the one under test
_CALL = """import pathlib, pickle, sys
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
        """A `Variant` that runs here. If the environment is missing, it is `unsupported`, with the reason.

        >>> compare({"here": multiply, "MKL": mkl.variant(multiply)}, setup=two_matrices)
        """
        if self.missing:
            return unavailable(self.missing)
        options["env"] = _ALONE | options.get("env", {})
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
            file.write_bytes(cloudpickle.dumps((function, arguments)))
            self.run(_CALL, file)
            return pickle.loads(file.read_bytes())


def unavailable(reason: str) -> Variant:
    """A variant that keeps its place in the results, as `unsupported`, with the reason.

    >>> variants["AVX-512"] = unavailable("this CPU has no AVX-512")
    """

    def decline(*_: object) -> None:
        raise NotImplementedError(f"not measured: {reason}")

    return Variant(prepare=decline)


def with_packages(name: str, requirements: Sequence[str], *, inherit: bool = True) -> Environment:
    """A venv with these pip requirements, built on first use.

    With `inherit` it also sees this interpreter's packages, and keeps their versions of torch and NumPy.

    >>> older = with_packages("numpy-1", ["numpy==1.26.4"], inherit=False)
    """
    kept = [f"{package}=={importlib.metadata.version(package)}" for package in ("torch", "numpy") if inherit]
    shared = [folder for folder in sys.path if folder in _site_folders() and inherit]

    def build(folder: Path) -> None:
        _run("venv", [sys.executable, "-m", "venv", str(folder)])
        python = str(folder / "bin/python")
        own = Path(Environment(python).run("import site; print(site.getsitepackages()[0])").strip())
        (own / "inherited.pth").write_text("\n".join(shared))
        (folder / "kept.txt").write_text("\n".join(kept))
        errors_only = ["--quiet", "--quiet", "--no-color", "--disable-pip-version-check"]
        _run("pip", [python, "-m", "pip", "install", *errors_only, "-c", str(folder / "kept.txt"), *requirements])

    return _cached(name, [sys.base_prefix, *requirements, *kept, *shared], build)


def from_conda(name: str, packages: Sequence[str]) -> Environment:
    """An environment with these packages from conda-forge, built on first use by micromamba, mamba or conda.

    >>> blis = from_conda("numpy-blis", ["numpy", "libblas=*=*_blis"])
    """
    packages = ["python={}.{}".format(*sys.version_info), *packages]

    def build(folder: Path) -> None:
        # Where these are shell functions, only the variables say where the program is.
        solvers = [*map(shutil.which, _SOLVERS), os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE")]
        if not (solver := next(filter(None, solvers), None)):
            raise RuntimeError(f"it needs {', '.join(_SOLVERS[:-1])} or {_SOLVERS[-1]}, and none is installed")
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", str(folder)]
        _run(Path(solver).name, [solver, "create", *options, *packages])

    return _cached(name, packages, build)


def _cached(name: str, recipe: Sequence[str], build: Callable[[Path], None]) -> Environment:
    """Neither kind can be moved once built, so a marker, not a rename, says that one is whole."""
    files.require_name("environment", name)
    root = files.cache_folder()
    folder = root / f"{name}-{hashlib.sha256(repr([sys.version, *recipe]).encode()).hexdigest()[:12]}"
    python, complete = folder / "bin/python", folder / ".complete"
    try:
        with filelock.FileLock(root / f"{folder.name}.lock"):
            if complete.exists() and python.exists():
                return Environment(str(python))
            with progress(f"installing {name}, once"):
                shutil.rmtree(folder, ignore_errors=True)
                build(folder)
                complete.touch()
    except (RuntimeError, OSError) as error:
        return Environment(missing=scrub(f"the {name} environment could not be built: {' '.join(str(error).split())}"))
    return Environment(str(python))


def _site_folders() -> list[str]:
    return [*site.getsitepackages(), site.getusersitepackages()]


def _run(program: str, command: list[str]) -> str:
    variables = other_python.environment() | _ALONE | {"FORCE_COLOR": "", "NO_COLOR": "1"}  # a kernel forces colour
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as log,
        guarded(command, env=variables, stdout=output, stderr=log) as child,
    ):
        if code := child.wait():
            raise RuntimeError(f"{program} {describe_exit(code, log if log.seek(0, os.SEEK_END) else output)}")
        output.seek(0)
        return output.read().decode(errors="replace")
