"""Start workers in another Python, which needs NumPy and nothing of opstudy's."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

from opstudy.errors import UsageError
from opstudy.system import machine, modules
from opstudy.system.processes import WITHOUT_WORKING_FOLDER

# What a worker imports besides NumPy. Lending these also keeps the measuring code the same on both sides.
_LENT = ("opstudy", "cloudpickle", "psutil", "threadpoolctl", "xxhash")
_DESCRIBE = "import importlib.util as u; print(sys.implementation.cache_tag, bool(u.find_spec('numpy')))"


def require(python: str | os.PathLike) -> str:
    """Return the absolute path of a Python that can run workers. Links stay, since a venv's Python is one."""
    path = shutil.which(Path(python).expanduser())
    answer = machine.output_of(path, "-c", f"{WITHOUT_WORKING_FOLDER}; {_DESCRIBE}").split() if path else []
    if not path or len(answer) != 2:
        raise UsageError(f"{python} is not a Python that can be run; give one such as venv/bin/python")
    version, has_numpy = answer
    if version != sys.implementation.cache_tag:
        raise UsageError(
            f"{python} is {version} and this is {sys.implementation.cache_tag}: functions travel as bytecode, so "
            "both must be the same minor version. Across versions, make a run with each and use opstudy diff"
        )
    if has_numpy != "True":
        raise UsageError(f"{python} lacks NumPy, which a worker needs: install it there")
    return str(Path(path).absolute())


def command(python: str, code: str) -> list[str]:
    """Return a command like `python -c code`, in which opstudy can be imported."""
    folders = {}
    for name in _LENT:
        origin = Path(importlib.import_module(name).__file__ or "")
        module_or_package = origin.parent if origin.stem == "__init__" else origin
        folders[name] = str(module_or_package.parent)
    launcher = Path(__file__).with_name("external_worker.py")
    return [python, str(launcher), json.dumps(folders), code]


def environment() -> dict[str, str]:
    """Return this process's variables, with the user's folders from its import path, but none of its libraries."""
    folders = [Path(entry).absolute() for entry in sys.path]
    users_folders = [str(folder) for folder in folders if not modules.is_installed(folder)]
    # A notebook's kernel names a matplotlib back end that only its own environment has.
    variables = {name: value for name, value in os.environ.items() if name not in ("MPLBACKEND", "PYTHONHOME")}
    return variables | {"PYTHONPATH": os.pathsep.join(users_folders)}
