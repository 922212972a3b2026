"""In a checking process of an old tree: fetch the files that it opens, and notice if it reaches today's instead."""

import filecmp
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from opstudy.errors import UsageError
from opstudy.revisions.laying_out import Layout
from opstudy.sending import sources
from opstudy.system import modules

_BUILD_INPUT = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inc|inl|in|cu|cuh|hip|metal|mm|s|asm|pyx|pxd|pxi|rs|f|f90|f95|pyf|go|zig|cmake)"
    r"|setup\.py|CMakeLists\.txt|Makefile|meson\.build|BUILD(\.bazel)?|Cargo\.(toml|lock)",
    re.IGNORECASE,
)


class Watch:
    """Making one adds an audit hook, which cannot be removed. So a process that times calls must not make one."""

    def __init__(self, layout: Layout, repository: Path, revision: str, new_functions: Mapping[str, Path]) -> None:
        self._layout = layout
        self._repository = repository
        self._revision = revision
        self._new_functions = new_functions
        self._problems: list[str] = []
        self._seen: set[Path] = set()
        self._is_comparing_files = False
        self._changed_by_name: dict[str, list[Path]] = {}
        for file in layout.changed:
            self._changed_by_name.setdefault(file.name, []).append(file)
        for imported in sources.imported().values():  # a library that is imported ahead may be the repository itself
            self._note_read(Path(imported))
        sys.addaudithook(self._hear)

    def refusal(self) -> str:
        """Say why what has run so far does not stand for the revision. Return "" if it does."""
        if self._problems:
            return f"revision={self._revision!r} cannot be run as it was: {self._problems[0]}"
        if not self._new_functions:
            return ""
        used = {self._layout.today(file) for file in self._seen if self._is_old(file) and file.exists()}
        for name, file in self._new_functions.items():
            imported_on_the_way = {folder / "__init__.py" for folder in file.parents} - self._layout.changed
            if used <= imported_on_the_way:
                return (
                    f"{name} is in a file that did not exist at {self._revision}, and it uses nothing that did, "
                    "so it would be compared with itself"
                )
        return ""

    def _hear(self, event: str, arguments: tuple) -> None:
        if event in ("open", "sqlite3.connect") and isinstance(arguments[0], str | bytes | os.PathLike):
            is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC)
            if not is_written and not self._is_comparing_files and not _is_for_a_traceback():
                self._note_read(Path(modules.source_of(os.fsdecode(arguments[0]))))
        elif event == "import" and arguments[1]:  # only a compiled extension comes with its file
            self._note_library(Path(arguments[1]), package=arguments[0].partition(".")[0])
        elif event == "ctypes.dlopen" and arguments[0]:
            self._note_library(Path(os.fsdecode(arguments[0])))

    def _note_read(self, path: Path) -> None:
        path = Path(os.path.realpath(path))
        if path in self._seen:
            return
        self._seen.add(path)
        unfetched = self._layout.unfetched.get(self._layout.today(path))
        if unfetched and self._is_old(path):
            try:
                unfetched.fetch_to(path)
            except UsageError as error:
                self._problems.append(f"{self._name(path)} could not be fetched. {error}")
        elif not self._is_old(path) and (problem := self._problem_with(path)):
            self._problems.append(problem)

    def _problem_with(self, path: Path) -> str:
        """Say why a file outside the old tree must not be read, if it must not."""
        for submodule, commit in self._layout.missing_submodules.items():
            if path.is_relative_to(submodule):
                name = self._name(submodule)
                return f"the submodule {name} lacks its commit of that time. In {name}, run: git fetch origin {commit}"
        for changed in self._changed_by_name.get(path.name, ()):
            if path == changed:
                return (
                    f"it reads today's {self._name(changed)}, which has changed since. Open that file by a path that "
                    "is relative to the working folder, or to the __file__ of a module that existed then"
                )
            if modules.is_installed(path) and self._is_copy(path, changed):
                return (
                    f"it reads an installed copy of today's {self._name(changed)}, which has changed since. "
                    "Install the repository with pip install -e"
                )
        return ""

    def _note_library(self, path: Path, package: str = "") -> None:
        """A library that was built from the repository is today's, which will do only if its sources are the same."""
        path = Path(os.path.realpath(path))
        self._note_read(path)
        package_file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_in_repository = path.is_relative_to(self._repository) and not modules.is_installed(path)
        if self._is_old(path) or not (is_in_repository or self._is_old(Path(package_file))):
            return
        for file in sorted(self._layout.changed | self._layout.added):
            if _BUILD_INPUT.fullmatch(file.name):
                self._problems.append(
                    f"it loads today's build of {path.name}, and {self._name(file)} has changed since. Build each "
                    "revision in its own checkout, make a run in each, and compare them with opstudy diff"
                )
                return

    def _is_copy(self, path: Path, original: Path) -> bool:
        self._is_comparing_files = True
        try:
            return path.stat().st_size > 0 and filecmp.cmp(path, original, shallow=False)
        except OSError:
            return False
        finally:
            self._is_comparing_files = False

    def _is_old(self, path: Path) -> bool:
        return path.is_relative_to(self._layout.folder)

    def _name(self, path: Path) -> Path:
        return self._layout.today(path).relative_to(self._repository)


def _is_for_a_traceback() -> bool:
    """Return whether a file is being opened for its lines to be shown, as for a warning. `linecache` does that."""
    return sys._getframe(2).f_globals.get("__name__") == "tokenize"
