"""Inside a checking process: see which files it reads, and whether it starts another program.

An audit hook cannot be removed, and slows Python a little. That is harmless here, since this process times nothing.
"""

# The hook runs on every open, and pathlib is slow.
# ruff: noqa: PTH100, PTH116, PTH117, PTH119
import os
import re
import resource
import stat
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import psutil

from opstudy.system import memory_map, modules
from opstudy.system.processes import SCRATCH_PREFIX

Stamp = tuple[int, int, int]  # a file's size, and the times at which its contents and its status last changed

_STARTS_A_PROCESS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.exec", "os.fork", "os.forkpty"}
# These run compilers, keep caches and ask the system about itself. What they get follows from the code and from the
# installed versions, which are compared anyway, and what they do depends on whether their caches are warm.
_COMPILERS_AND_PROBES = re.compile(
    r"(torch\._inductor|torch\._dynamo\.convert_frame|numba|triton|pytensor|ctypes\.util|platform)(\.|$)"
)
# What is made from the code, or for one run alone, and so says nothing of whether anything has changed.
_DERIVED = re.compile(
    rf"^/(proc|sys|dev)/|/(__pycache__|\.triton|\.pytensor)/|\.nb[ic]$|/(torchinductor_|\.partial-|{SCRATCH_PREFIX})"
)


@dataclass(frozen=True)
class Observation:
    """What one checking process used. Each file comes with its stamp from when it was first seen."""

    files: dict[str, Stamp]  # the user's modules, and what the user's code read, by itself or through a library
    library_files: dict[str, Stamp]  # mapped files, shared libraries, and what libraries read for themselves
    packages: frozenset[str]  # the folders of the installed packages
    modules: dict[str, str]  # the file of each of the user's modules
    programs: tuple[str, ...]  # that were started for the user's code. What they read is not seen


def stamp(path: str) -> Stamp | None:
    """Return None if there is no such file. No tool can set the time of a change of status, so no edit is missed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Observer:
    """Watches this process from the moment that it is made."""

    def __init__(self) -> None:
        self._files: dict[str, Stamp] = {}
        self._library_files: dict[str, Stamp] = {}
        self._packages: set[str] = set()
        self._written: set[str] = set()
        self._programs: list[str] = []
        self._library_started_a_program = False
        self._children_at_start = _trace_of_children()
        sys.addaudithook(self._hear)

    def finish(self) -> Observation:
        """Return what has been seen."""
        users_modules = self._note_modules()
        for path in {mapping.file for mapping in memory_map.file_mappings()}:
            self._note_file(path, self._library_files)
        # multiprocessing and native code can start a program without an audit event.
        has_unexplained_child = _trace_of_children() != self._children_at_start and not self._library_started_a_program
        if has_unexplained_child and not self._programs:
            self._programs.append("")
        return Observation(
            files=dict(self._files),
            library_files=dict(self._library_files),
            packages=frozenset(self._packages),
            modules=users_modules,
            programs=tuple(self._programs),
        )

    def _hear(self, event: str, arguments: tuple) -> None:
        if event == "open":
            self._note_open(arguments[0], flags=arguments[2])
        elif event == "sqlite3.connect":
            self._note_open(arguments[0], flags=os.O_RDONLY)
        elif event in _STARTS_A_PROCESS:
            self._note_program(arguments[0] if event == "subprocess.Popen" else "")

    def _note_open(self, name: Any, flags: int) -> None:
        try:
            path = os.path.abspath(os.fsdecode(name))
        except (TypeError, OSError):  # it is a descriptor, or the working folder is gone
            return
        if flags & (os.O_TRUNC | os.O_EXCL):  # whatever is read from it later was computed here
            self._written.add(path)
        elif not flags & os.O_WRONLY:
            self._note_file(modules.source_of(path), self._library_files if _is_librarys_business() else self._files)

    def _note_program(self, executable: Any) -> None:
        if _is_librarys_business():
            self._library_started_a_program = True
        else:
            self._programs.append(os.path.basename(str(executable)))

    def _note_modules(self) -> dict[str, str]:
        """Note every imported module's file, and return those of the user's. Some were imported before the hook."""
        users_modules = {}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import on getattr
            if isinstance(file, str) and os.path.isabs(file):
                self._note_file(file, self._files)
                if file in self._files:
                    users_modules[name] = file
        return users_modules

    def _note_file(self, path: str, stamps: dict[str, Stamp]) -> None:
        if path in stamps or path in self._written or _DERIVED.search(path):
            return
        if modules.is_installed(path):
            # An installed package counts as a whole. Python counts by its version, and opstudy by its own digest.
            package = modules.IN_LIBRARY_FOLDER.match(path)
            if package and not package[0].endswith(("-packages", "/opstudy")):
                self._packages.add(package[0])
        elif file_stamp := stamp(path):
            stamps[path] = file_stamp


def _is_librarys_business() -> bool:
    """Return whether what is happening now is a library's own doing, and not something the user's code asked for.

    It is if, since the user's code last had control, an installed module began to be imported or a compiler was called.
    """
    frame: FrameType | None = sys._getframe()
    while frame and _is_installed_code(frame.f_code.co_filename):
        module = str(frame.f_globals.get("__name__"))
        is_being_imported = frame.f_code.co_name == "<module>" and module != "__main__"
        if is_being_imported or _COMPILERS_AND_PROBES.match(module):
            return True
        frame = frame.f_back
    return False


def _is_installed_code(file: str) -> bool:
    return file.startswith("<frozen ") or modules.is_installed(file)


def _trace_of_children() -> tuple[int, set[int]]:
    """Return what changes with every child process: the page faults of those that ended, and the others' ids."""
    running = {child.pid for child in psutil.Process().children()}
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt, running
