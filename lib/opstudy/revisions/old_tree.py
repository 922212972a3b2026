"""Lead a worker's imports and relative paths to a repository's files as they stood at a commit."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from opstudy.revisions.laying_out import Layout
from opstudy.revisions.watching import Watch
from opstudy.system import modules

entered: list["OldTree"] = []  # the last is the one that this process is in


@dataclass
class OldTree:
    """It is also an import hook: the last resort for a module that did not exist then, which is today's."""

    revision: str  # as the user wrote it
    commit: str
    repository: Path
    layout: Layout
    roots: list[Path]  # the folders of the repository from which modules are imported today
    earlier_roots: list[Path]  # others, in which they may have lain then
    new_functions: dict[str, Path] = field(default_factory=dict)  # variants' functions whose files did not exist then
    _modules: dict[str, ModuleType] = field(default_factory=dict)  # that were imported on earlier visits

    def enter(self) -> None:
        """Use this tree from now on, in this process and in those that it starts."""
        self._redirect()
        os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path, *map(str, self.roots)])
        # A build is known by its name alone, so the two versions would overwrite each other's.
        os.environ["TORCH_EXTENSIONS_DIR"] = f"{self.layout.folder}-extensions"

    @contextlib.contextmanager
    def visiting(self) -> Iterator[None]:
        """Use this tree inside the context, in a process that otherwise uses another."""
        import_path, hooks, folder = list(sys.path), list(sys.meta_path), Path.cwd()
        usual_modules = self._take_modules()
        sys.modules.update(self._modules)
        self._redirect()
        try:
            yield
        finally:
            entered.pop()
            self._modules = self._take_modules()
            sys.modules.update(usual_modules)
            sys.path[:], sys.meta_path[:] = import_path, hooks
            os.chdir(folder)

    def watch(self) -> Callable[[], str]:
        """Watch this process. Return a function that says what it has used that is not as it was, if anything."""
        return Watch(self.layout, self.repository, self.revision, self.new_functions).refusal

    def defines(self, module_name: str) -> bool:
        """Return whether an imported module is one of the repository's, today's or old."""
        module = sys.modules.get(module_name)
        contents = getattr(module, "__dict__", {})  # a lazy module would import on getattr
        place = contents.get("__file__")
        if place is None and type(contents.get("__path__")).__name__ == "_NamespacePath":
            place = next(iter(contents["__path__"]), None)
        if not isinstance(place, str) or not Path(place).is_absolute() or modules.is_installed(place):
            return False
        return self.layout.today(_today(Path(place).resolve())).is_relative_to(self.repository)

    def import_path(self) -> list[str]:
        """Return this process's import path, with the old tree's folders in place of the repository's."""
        folders = [_today(Path(entry).resolve()) for entry in sys.path]
        import_path = []
        for folder in dict.fromkeys([*folders, *self.roots, *self.earlier_roots]):
            if folder in self.layout.folders or folder in self.repository.parents:
                import_path.append(str(self.layout.old(folder)))
            elif modules.is_installed(folder) or not folder.is_relative_to(self.repository):
                import_path.append(str(folder))
        return import_path

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if path is None:
            return PathFinder.find_spec(name, [str(root) for root in self.roots])
        return PathFinder.find_spec(name, [str(self.layout.today(Path(folder))) for folder in path])

    def _redirect(self) -> None:
        folder = _today(Path.cwd())
        if folder.is_relative_to(self.repository) or self.repository.is_relative_to(folder):
            os.chdir(self.layout.old(folder) if self.layout.old(folder).is_dir() else folder)
        sys.path[:] = self.import_path()
        sys.meta_path.append(self)
        entered.append(self)

    def _take_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if self.defines(name)]
        return {name: sys.modules.pop(name) for name in names}


def _today(path: Path) -> Path:
    """Return the path that one in this process's tree stands for."""
    return entered[-1].layout.today(path) if entered else path
