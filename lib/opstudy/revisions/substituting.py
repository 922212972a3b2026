"""Keep today's code out of what is pickled for the workers of an old tree.

A pickle names a function or a class of an importable module, and the worker then finds the old one. But it holds a
script's functions whole, with today's values of their globals, and it holds the state that today's classes have built.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from opstudy.calling import arrays, opening, trees
from opstudy.errors import UsageError
from opstudy.revisions.loading import Named, Script
from opstudy.revisions.old_tree import OldTree
from opstudy.sending import pickling, sources

_ANY_NAME = "*"  # what `from module import *` binds


class Substitutes:
    """`functions` are those of the tree's variants, as they are today."""

    def __init__(self, tree: OldTree, functions: Collection[FunctionType]) -> None:
        self._tree = tree
        old_roots = [root for root in map(Path, tree.import_path()) if root.is_relative_to(tree.layout.folder)]
        names = [name for name in sources.imported() if tree.defines(name)]
        self._modules = {name: _Module(sys.modules[name], tree, old_roots, functions) for name in names}
        self._names: dict[int, list[tuple[_Module, str]]] = {}  # of the modules' values, by their ids
        for module in self._modules.values():
            for name, value in module.contents.items():
                self._names.setdefault(id(value), []).append((module, name))
        self._copies: dict[FunctionType, FunctionType] = {}
        self._globals: dict[int, dict[str, Any]] = {}  # of the copies, by the id of the originals'

    def of_variant(self, wrapped: Any) -> Any:
        """Return what stands for a variant's function, which may be decorated. Raise UsageError if it did not exist."""
        function, revision = inspect.unwrap(wrapped), self._tree.revision
        module, name = self._modules[function.__module__], function.__qualname__
        if wrapped is not function and id(wrapped) not in self._names and "." not in name:
            self.of_variant(function)  # the caller wrapped it, so pickling the wrapper will reach it
            return wrapped
        if "<" in name:
            if module.has_changed:
                raise UsageError(
                    f"{module.path} has changed since {revision}, so revision= needs a function that is defined by "
                    "name at its top level. For a module or a closure, give the function that builds it as prepare="
                )
            places = []
        else:
            places = self._old_places(wrapped, module, name)
            if module.existed and not places:
                raise UsageError(
                    f"{name} did not exist in {module.path} at {revision}. "
                    "A new benchmark of old code belongs in a new file"
                )
        if not module.existed and not places:
            self._tree.new_functions[name] = self._tree.repository / module.path
        return wrapped if "<" in name else Named(tuple(places) or ((module.home, name),))

    def reduce(self, value: Any) -> tuple | None:
        """Return how to pickle a value, or None for the usual way. Raise UsageError if it can only be today's."""
        if isinstance(value, ModuleType) or (type(value) is FunctionType and value in self._copies.values()):
            return None
        module = self._module_of(value)
        if module and _is_record(value):
            self._require_same_class(type(value), module)
            return None
        places = self._places(value, module) if module else []
        if places:
            return Named(tuple(places)).__reduce__()
        if type(value) is FunctionType and (module or value.__module__ == "__main__"):
            return _same, (self._copy(value),)
        if self._is_built_by_repository(value) and any(each.has_changed for each in self._modules.values()):
            raise UsageError(
                f"a {type(value).__name__} that today's code has built cannot stand for one of {self._tree.revision}. "
                "Build it inside setup or prepare, so that each revision builds its own"
            )
        return None

    def _module_of(self, value: Any) -> "_Module | None":
        """Return the repository's module that defines a function or a class, an object's class, or what it wraps."""
        name = value.__module__ if isinstance(value, FunctionType | type) else _static_module_name(value)
        return self._modules.get(name)

    def _is_built_by_repository(self, value: Any) -> bool:
        return type(value).__module__ in self._modules and not isinstance(value, type) and not _is_record(value)

    def _places(self, value: Any, module: "_Module") -> list[tuple[str | Script, str]]:
        """Return where a worker should look for a value. With no place, it is sent as it is today."""
        name = getattr(value, "__qualname__", "") if callable(value) else ""
        places = self._old_places(value, module, name)
        for holder, its_name in self._names.get(id(value), ()):
            if not holder.existed and holder.offers(its_name):
                places.append((holder.home, its_name))
        return places

    def _old_places(self, value: Any, module: "_Module", name: str) -> list[tuple[str | Script, str]]:
        """Return the names that a value has today and that existed then. It may have moved to a new file since."""
        holders = sorted(self._names.get(id(value), ()), key=lambda held: held[0] is not module)
        if "." in name and "<" not in name:  # a method
            holders.insert(0, (module, name))
        return [
            (holder.home, its_name)
            for holder, its_name in holders
            if holder.existed and holder.offers(its_name, may_be_imported=holder is not module)
        ]

    def _copy(self, function: FunctionType) -> FunctionType:
        """Return a copy, which is pickled whole, and which takes what its file imported from the old modules."""
        if function not in self._copies:
            namespace = self._globals.setdefault(id(function.__globals__), dict(function.__globals__))
            for name in opening.names_in(function.__code__):
                if name in namespace:
                    namespace[name] = self._global(function.__globals__, name)
            copy = FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
            copy.__kwdefaults__ = function.__kwdefaults__
            functools.update_wrapper(copy, function)
            copy.__dict__ = dict(vars(function))
            self._copies[function] = copy
        return self._copies[function]

    def _global(self, namespace: dict[str, Any], name: str) -> Any:
        """Return what stands for a global. Arrays stay as they are, since making them again may give other values."""
        value = namespace[name]
        places = []
        for holder, its_name in self._names.get(id(value), ()):
            is_imported = its_name == name and holder.contents is not namespace and isinstance(holder.home, str)
            if is_imported and holder.existed and holder.offers(name):
                places.append((holder.home, name))
        return Named(tuple(places)) if places and not _holds_arrays(value) else value

    def _require_same_class(self, kind: type, module: "_Module") -> None:
        if module.has_changed and module.definition(kind.__name__) != module.definition(kind.__name__, then=True):
            raise UsageError(
                f"{kind.__name__} has changed since {self._tree.revision}, so one that was made today cannot be used "
                "there. Make it inside setup or prepare, so that each revision makes its own"
            )


class _Module:
    """One of the repository's modules that the caller has imported, and what its file held at the revision."""

    def __init__(
        self, module: ModuleType, tree: OldTree, old_roots: list[Path], functions: Collection[FunctionType]
    ) -> None:
        self.contents = vars(module)
        self._file = Path(module.__file__ or "").resolve()
        self.path = self._file.relative_to(tree.repository)
        self._defines_variant = any(function.__module__ == module.__name__ for function in functions)
        self.home: str | Script = module.__name__
        self._old_file = tree.layout.old(self._file)
        if module.__name__ == "__main__" or not pickling.is_importable(module.__name__):
            names = frozenset(function.__qualname__.partition(".")[0] for function in functions)
            package = (module.__package__ or "") if module.__name__ == "__main__" else ""
            self.home = Script(self._file, package, names, tuple(sys.argv))
        else:
            self._old_file = _find(module.__name__, old_roots) or self._old_file
        self.existed = self._old_file.suffix == ".py" and self._old_file.resolve().is_relative_to(tree.layout.folder)
        self.existed &= self._old_file.is_file()
        self.has_changed = self.existed and self._old_file.read_bytes() != self._file.read_bytes()

    def offers(self, name: str, *, may_be_imported: bool = False) -> bool:
        """Return whether a worker can take this name from the module. A script is run only if it has to be."""
        if isinstance(self.home, Script) and not (self._defines_variant or self.has_changed):
            return False
        if not self.existed and isinstance(self.home, str):
            return True
        return set(name.split(".")) <= self._bound or (may_be_imported and _ANY_NAME in self._bound)

    def definition(self, name: str, *, then: bool = False) -> list[str]:
        nodes = ast.walk(ast.parse((self._old_file if then else self._file).read_bytes()))
        return [ast.dump(node) for node in nodes if isinstance(node, ast.ClassDef) and node.name == name]

    @functools.cached_property
    def _bound(self) -> set[str]:
        """The names that the worker's version of the file binds, with those of its classes' methods."""
        source = (self._old_file if self.existed else self._file).read_bytes()
        statements = self.home.statements(source) if isinstance(self.home, Script) else ast.parse(source).body
        return {name for statement in statements for name in _bound_by(statement)}


def _find(module_name: str, old_roots: list[Path]) -> Path | None:
    """Return the file from which the old tree's workers import a module. Its package may have been moved since."""
    for root in old_roots:
        stem = root.joinpath(*module_name.split("."))
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _bound_by(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement binds when its file is imported."""
    yield from [node.name] if isinstance(node, ast.ClassDef) else sources.bound_by(node)
    is_main_block = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    if not is_main_block and not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _static_module_name(value: Any) -> str:
    """Return an object's `__module__` without running its code. A decorator's wrapper has that of its function."""
    name = inspect.getattr_static(value, "__module__", "")
    return name if isinstance(name, str) else ""


def _is_record(value: Any) -> bool:
    """Return whether an object is only data, such as a configuration."""
    is_dataclass = dataclasses.is_dataclass(type(value)) and not callable(value)
    return is_dataclass or isinstance(value, tuple | enum.Enum)


def _holds_arrays(value: Any) -> bool:
    return any(map(arrays.is_array, trees.leaves(value)))


def _same(value: Any) -> Any:
    return value
