"""In a worker: import a repository's modules as they stood at a revision, beside today's.

They live in a package of their own, to which each import that they make of the repository is turned.
"""

import ast
import builtins
import functools
import importlib
import importlib.util
import operator
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

checkouts = Path()  # holds a folder for each commit
_PREFIX = "_opstudy_at_"
_import, _import_module = builtins.__import__, importlib.import_module


def load(commit: str, folders: tuple[str, ...], module: str, name: str, script: str) -> Any:
    package = f"{_PREFIX}{commit[:12]}"
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(ModuleSpec(package, None, is_package=True))
        builtins.__import__, importlib.import_module = _turned_import, _turned_import_module
    sys.modules[package].__path__ += [str(checkouts / commit / folder) for folder in folders]
    if script and f"{package}.{module}" not in sys.modules:
        _run_until_used(checkouts / commit / script, f"{package}.{module}", name.partition(".")[0])
    return operator.attrgetter(name)(_import_module(f"{package}.{module}"))


def _run_until_used(file: Path, module: str, name: str) -> None:
    """A script goes on to call its function, or to compare it. All that the function needs comes before that."""
    tree, users = ast.parse(file.read_bytes(), file), {name}
    mentions = [{node.id for node in ast.walk(each) if isinstance(node, ast.Name)} for each in tree.body]
    definitions = {i: each.name for i, each in enumerate(tree.body) if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    for _ in definitions:
        users |= {defined for place, defined in definitions.items() if mentions[place] & users}
    uses = [place for place, names in enumerate(mentions) if names & users and place not in definitions]
    tree.body = tree.body[: min(uses, default=None)]
    made = importlib.util.module_from_spec(ModuleSpec(module, None))
    made.__file__, sys.modules[module] = str(file), made
    exec(compile(tree, file, "exec"), vars(made))


def _package_for(importer: dict[str, Any] | None, name: str) -> str:
    """The package of a revision, if its code is importing one of that repository's modules. Otherwise empty."""
    package = str((importer or {}).get("__name__")).partition(".")[0]
    return package if package.startswith(_PREFIX) and _is_in(package, name.partition(".")[0]) else ""


@functools.cache
def _is_in(package: str, top: str) -> bool:
    spec = PathFinder.find_spec(top, list(sys.modules[package].__path__))
    if not spec or top in sys.stdlib_module_names:
        return False
    # A plain folder is a namespace package, which yields to an installed one of its name.
    return bool(spec.origin) or not getattr(importlib.util.find_spec(top), "origin", None)


def _turned_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if level or not (package := _package_for(globals or sys._getframe(1).f_globals, name)):
        return _import(name, globals, locals, fromlist, level)
    module = _import(f"{package}.{name}", globals, locals, fromlist or ("__name__",))
    return module if fromlist else sys.modules[f"{package}.{name.partition('.')[0]}"]


def _turned_import_module(name: str, package: str | None = None) -> Any:
    if name.startswith(".") and package and (own := _package_for(sys._getframe(1).f_globals, package)):
        return _import_module(name, f"{own}.{package}")
    own = "" if name.startswith(".") else _package_for(sys._getframe(1).f_globals, name)
    return _import_module(f"{own}.{name}" if own else name, package)
