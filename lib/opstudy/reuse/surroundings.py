"""The present state of what an experiment depends on outside the notebook: files, packages, variables and opstudy."""

import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from opstudy.reuse import digest
from opstudy.reuse.observer import stamp
from opstudy.system import modules
from opstudy.system.processes import SCRATCH_PREFIX
from opstudy.system.variables import is_session_variable

# The parts of opstudy that only ask for a measurement, or store, read or show one. Any other part counts.
_CANNOT_CHANGE_A_MEASUREMENT = {
    *("analysis", "cluster", "diff", "notebooks", "reuse", "run", "show"),
    *("__main__.py", "cli.py", "host.py", "magic.py", "results.py", "store.py", "study.py"),
}
_LARGEST_HASHED = 2**24  # bytes. A larger file, such as a model's weights, counts by its size and times
_NEVER_RUN = {"__pycache__", "include", "tests"}  # these hold most of the files of an installed package
_SET_BY_MAKE = ("STUDY", "PRESET", "DEVICE", "RUN", "REUSE", "PARAMS", "PYTHON")
_QUOTED_WORD = re.compile(r"""["'](\w\w+)["']""")


@functools.cache
def measuring_code() -> str:
    """Return a digest of the modules of opstudy that can change a measurement."""
    paths = sorted(path.relative_to(modules.PACKAGE) for path in modules.PACKAGE.rglob("*.py"))
    measuring = [path for path in paths if path.parts[0] not in _CANNOT_CHANGE_A_MEASUREMENT]
    return digest.digest([(modules.PACKAGE / path).read_bytes() for path in measuring], [])


def installed_packages(other_pythons: Iterable[str]) -> list[str]:
    """Return every package's name and version. Unused ones count too, since a library may use any that it finds."""
    records: list[Path] = []
    for folder in map(Path, sys.path):
        if folder.name != "_vendor":  # setuptools adds that when it is imported
            records += folder.glob("*.*-info")
    for python in other_pythons:
        prefix = Path(python).parents[1]
        records += prefix.glob("conda-meta/*.json")
        records += prefix.glob("lib/python*/site-packages/*.*-info")
    return sorted({record.name for record in records})


def variables(named_by_code: Iterable[str]) -> dict[str, str]:
    """Return the environment's variables that count. Native code reads them unseen, so nearly all do.

    One that describes the terminal or the job counts only if the user's code names it. One that holds a scratch
    folder differs on each run, and never counts.
    """
    named = {name for name in named_by_code if not name.startswith("OPSTUDY_")}  # ours differ on each run
    counted = {}
    for name, value in sorted(os.environ.items()):
        is_from_make = name in _SET_BY_MAKE and "MAKELEVEL" in os.environ
        describes_session = is_session_variable(name) or is_from_make
        if SCRATCH_PREFIX not in value and (name in named or not describes_session):
            counted[name] = value
    return counted


def quoted_words(module_file: str) -> list[str]:
    """Return the words in quotes in a module's source, any of which may name a variable."""
    if not module_file.endswith(".py") or not os.access(module_file, os.R_OK):
        return []
    return _QUOTED_WORD.findall(Path(module_file).read_text("utf-8", "replace"))


def file_state(path: str) -> str:
    """Return a text that changes with a file's contents. It is empty if there is no such file."""
    file_stamp = stamp(path)
    return _file_state(path, file_stamp) if file_stamp else ""


@functools.cache
def _file_state(path: str, file_stamp: tuple[int, int, int]) -> str:
    size = file_stamp[0]
    if size > _LARGEST_HASHED or not os.access(path, os.R_OK):
        return str(file_stamp)
    return digest.of_file(Path(path))


@functools.cache
def package_state(path: str) -> str:
    """Return a text that changes when any file of an installed package does, as by an edit in place.

    It is read once in a process. A command is too short for an edit to be missed, and in a long session an old state
    only makes a later run measure again.
    """
    if not Path(path).is_dir():
        return file_state(path)
    times = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = set(subfolders) - _NEVER_RUN
        times += [os.lstat(f"{folder}/{name}").st_ctime_ns for name in names]
    return digest.digest(tuple(sorted(times)), [])
