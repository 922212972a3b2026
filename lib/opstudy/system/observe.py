"""See which files this process uses: its modules, its shared libraries, and what any code in it reads.

Native readers tell Python nothing, so Linux's inotify reports the reads. It must be told where to look: in the working
folder, and at each path that the code holds or handles. An audit hook would see less, and could not be taken off for
timing.
"""

# pathlib is slow for thousands of paths, and its methods are among those observed.
# ruff: noqa: PTH100, PTH109, PTH110, PTH111, PTH112, PTH113, PTH116, PTH118, PTH120, PTH123
import builtins
import contextlib
import copy
import ctypes
import functools
import glob
import importlib.util
import io
import os
import re
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path, PurePath
from typing import Any

from opstudy.system import modules
from opstudy.system.processes import SCRATCH_PREFIX

# What is made from the code, or for one run alone, and so says nothing of whether anything has changed.
_DERIVED = re.compile(
    r"^/(proc|sys)(/|$)|/(__pycache__|\.triton|\.pytensor|\.finished|[^/]*\.dist-info)(/|$)|\.nb[ic]$"
    rf"|/(torchinductor_|\.partial-|{SCRATCH_PREFIX})"
)
_NOT_DATA = re.compile(r"^\.|\.(py|ipynb)$")  # editors and other notebooks read these; modules are known anyway
_QUOTED = re.compile(r"""(?<=["'])[^"'{}\n]+""")
_MOST_ENTRIES = 20_000  # that are searched for folders below one place
_READS, _NO_READS, _IS_FOLDER, _OVERFLOW = 0x11, 0x400, 0x4000_0000, 0x4000  # from inotify.h
_EVENT = struct.Struct("iIII")

_running: list["Observer"] = []
_busy_threads: set[int] = set()  # what the observer itself opens is no use of a file


def stamp(path: str) -> list[int]:
    """It changes whenever a file does: no tool can set the time of a change of status. Empty if there is no file."""
    if not os.path.isfile(path):
        return []
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Inside, observing costs nothing."""
    with contextlib.ExitStack() as afterwards:
        for observer in list(_running):
            observer.stop()
            afterwards.callback(observer.start)
        yield


@dataclass(frozen=True)
class _Intercepted:
    """A function whose first argument is a path, which `see` is shown before each call."""

    original: Callable[..., Any]
    see: Callable[..., None]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if _running and arguments and threading.get_ident() not in _busy_threads:
            _busy_threads.add(threading.get_ident())
            try:
                with contextlib.suppress(OSError, ValueError, TypeError):  # the original says what is wrong
                    self.see(*arguments, **options)
            finally:
                _busy_threads.discard(threading.get_ident())
        return self.original(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple:
        """A notebook may import it by name, and send it to a worker."""
        return copy.copy, (self.original,)


class Observer:
    def __init__(self) -> None:
        self.modules: dict[str, str] = {}  # the user's own, with their files
        self._used: dict[str, list[int]] = {}
        self._libc = ctypes.CDLL(None)
        self._inotify = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        self._watches: dict[int, set[str]] = {}
        self._watched: set[str] = set()
        self._listed: set[str] = set()
        self._read: set[str] = set()
        self._missing: set[str] = set()
        # Libraries handle these for reasons of their own, and other programs read much in them.
        self._too_wide = {*map(str, Path.cwd().parents), str(Path.home()), tempfile.gettempdir()} - {os.getcwd()}
        importlib.util.find_spec("_nothing")  # so that later imports need not list the folders of the import path
        self._watch_tree(os.getcwd())
        routes: list[tuple[Any, list[str], Callable[..., None]]] = [
            (builtins, ["open"], self._open),
            (io, ["open"], self._open),
            (os.path, ["exists", "isfile"], self._open),  # that a file is there may decide as much as its contents
            (Path, ["exists", "is_file"], self._open),
            (os.path, ["expanduser", "isdir"], self._handle),  # Arrow expands each path before it opens it
            (PurePath, ["__fspath__"], self._handle),
            (SourceFileLoader, ["get_code"], self._import),
        ]
        self._intercepted = [  # made once, since torch.compile remembers built-ins by their addresses
            (owner, name, _Intercepted(getattr(owner, name), see)) for owner, names, see in routes for name in names
        ]

    def start(self) -> None:
        self._watch(self._watched, _READS)
        for owner, name, seeing in self._intercepted:
            setattr(
                owner, name, functools.partialmethod(functools.partial(seeing)) if isinstance(owner, type) else seeing
            )
        _running.append(self)

    def stop(self) -> None:
        _running[:] = [other for other in _running if other is not self]
        for owner, name, seeing in self._intercepted:
            setattr(owner, name, seeing.original)
        self._watch(self._watched, _NO_READS)
        for path, name, is_folder in self._events():
            if is_folder or not _NOT_DATA.search(name):
                (self._listed if is_folder else self._read).add(os.path.join(path, name) if name else path)
        for path in self._read:
            self._use(path)
            for depth, folder in enumerate(PurePath(path).parents, 1):
                if str(folder) in self._listed and not _DERIVED.search(path):  # a new file like it would be read too
                    self._use(glob.escape(str(folder)) + "/*" * depth + PurePath(path).suffix)
        for path in self._missing:
            if not os.path.exists(path):  # or else this process has made it
                self._use(path)
        self._read, self._missing = set(), set()

    def finish(self) -> dict[str, list[int]]:
        """Stop, and give all that was used, by the names of `changes.States`, with each file's first stamp."""
        self.stop()
        for name, module in list(sys.modules.items()):
            file = getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", None)
            if isinstance(file, str) and "/" in file and name.partition(".")[0] not in sys.stdlib_module_names:
                self._used[f"import {name.partition('.')[0]}"] = []
                self._use(file)
                self.modules |= {name: file} if file in self._used and not modules.is_installed(file) else {}
        with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
            for file in filter(os.path.isfile, set(re.findall(r" (/(?!dev/).*)", maps.read()))):
                self._use(file)  # shared libraries are among the files that are mapped
        return self._used

    def look_at(self, names: Iterable[str]) -> None:
        """Texts that the code holds. Each may be a path, the start of one, or a variable, which may hold one."""
        names = set(names)
        self._used |= {f"variable {name}": [] for name in names & os.environ.keys()}
        for text in {text for name in names for text in (name, os.environ.get(name)) if text and "\0" not in text}:
            path = os.path.abspath(os.path.expanduser(text))
            while "/" in text and not os.path.exists(path):
                path = os.path.dirname(path)
            if path.strip("/") and os.path.exists(path):
                self._watch_tree(path)

    def look_at_source(self, source: str) -> None:
        self.look_at(_QUOTED.findall(source))

    def _open(self, given: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if "r" in mode:
            self._handle(given, is_read=True)

    def _handle(self, given: Any, *, is_read: bool = False) -> None:
        path = os.path.abspath(os.path.expanduser(str(given))) if isinstance(given, str | PurePath) else "/"
        if modules.is_installed(path):
            self._use(path)
        elif not os.path.exists(path):  # its absence may have decided something
            self._missing.add(path)
        elif is_read and os.path.isfile(path):
            self._read.add(path)
        elif os.path.isfile(path) or not (path in self._too_wide or "/." in path):
            self._watch_tree(path)

    def _import(self, loader: SourceFileLoader, *_: Any) -> None:
        if not modules.is_installed(loader.path) and not _DERIVED.search(loader.path):
            self._use(loader.path)
            self._watch_tree(os.path.dirname(loader.path))
            self.look_at_source(Path(loader.path).read_text("utf-8", "replace"))

    def _use(self, path: str) -> None:
        """An installed package counts as a whole. opstudy and Python count by their own digests and versions."""
        if modules.is_installed(path):
            package = modules.IN_LIBRARY_FOLDER.match(path)
            path = package[0] if package and not package[0].endswith(("-packages", "/opstudy")) else ""
        if path and path not in self._used and not _DERIVED.search(path):
            self._used[path] = stamp(path)

    def _watch_tree(self, root: str) -> None:
        """It is searched first, since the search itself would count as reading."""
        paths, new, entries = [root], set(), 0
        for path in paths:
            if path in self._watched or modules.is_installed(path) or _DERIVED.search(path):
                continue
            new.add(path)
            inside = _visible_entries(path) if entries < _MOST_ENTRIES and path not in self._too_wide else []
            entries += len(inside)
            if not any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in inside):
                paths += [entry.path for entry in inside if entry.is_symlink() or entry.is_dir()]
        self._watched |= new
        self._watch(new, _READS)

    def _watch(self, paths: Iterable[str], mask: int) -> None:
        for path in list(paths):
            watch = self._libc.inotify_add_watch(self._inotify, os.fsencode(path), mask) if self._inotify >= 0 else -1
            self._watches.setdefault(watch, set()).add(path)

    def _events(self) -> Iterator[tuple[str, str, bool]]:
        """Each read: the place that is watched, the name in it, and whether it is of a folder."""
        unknown = self._watches.pop(-1, set())  # where reads cannot be seen, everything counts as read
        with contextlib.suppress(OSError):  # there are no more
            while data := os.read(self._inotify, 2**20):
                start = 0
                while start < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + length
                    name = os.fsdecode(data[start - length : start].rstrip(b"\0"))
                    unknown |= self._watched if mask & _OVERFLOW else set()
                    places = self._watches.get(watch, ()) if mask & _READS else ()
                    yield from ((path, name, bool(mask & _IS_FOLDER)) for path in places)
        for path in filter(os.path.exists, unknown):
            yield path, "", os.path.isdir(path)
            yield from ((path, entry.name, False) for entry in _visible_entries(path) if entry.is_file())


def _visible_entries(folder: str) -> list[os.DirEntry]:
    try:
        return [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError:
        return []
