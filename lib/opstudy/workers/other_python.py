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
    """The interpreter's absolute path. Links stay as they are, since a venv's Python is one."""
    found = shutil.which(Path(python).expanduser())
    answer = machine.output_of(found, "-c", f"{WITHOUT_WORKING_FOLDER}; {_DESCRIBE}").split() if found else []
    if not found or len(answer) != 2:
        raise UsageError(f"{python} is not a Python that can be run; give one such as venv/bin/python")
    if answer[0] != sys.implementation.cache_tag:
        raise UsageError(
            f"{python} is {answer[0]} and this is {sys.implementation.cache_tag}: functions travel as bytecode, so "
            "both must be the same minor version. Across versions, make a run with each and use opstudy diff"
        )
    if answer[1] != "True":
        raise UsageError(f"{python} lacks NumPy, which a worker needs: install it there")
    return str(Path(found).absolute())


def command(python: str, code: str) -> list[str]:
    """Like `python -c code`, with opstudy at hand."""
    folders = {}
    for name in _LENT:
        origin = Path(importlib.import_module(name).__file__ or "")
        folders[name] = str(origin.parents[origin.stem == "__init__"])
    launcher = Path(__file__).with_name("external_worker.py")
    return [python, str(launcher), json.dumps(folders), code]


def environment() -> dict[str, str]:
    """This process's variables, and the user's own folders from its import path, but none of its libraries."""
    own = [str(folder) for entry in sys.path if not modules.is_installed(folder := Path(entry).absolute())]
    # A notebook's kernel names a matplotlib back end that only its own environment has.
    variables = {name: value for name, value in os.environ.items() if name not in ("MPLBACKEND", "PYTHONHOME")}
    return variables | {"PYTHONPATH": os.pathsep.join(own)}
