"""Import a repository's modules as they stood at a revision, beside today's. This runs in a worker.

Each revision gets a package of its own. When its code imports one of the repository's modules, the import is redirected
to that package.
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

_PREFIX = "_opstudy_at_"
_real_import = builtins.__import__
_real_import_module = importlib.import_module


def load(checkouts: Path, commit: str, folders: tuple[str, ...], module: str, name: str, script: str) -> Any:
    """Return the object called `name` in `module`, as it stood at `commit`.

    `checkouts` holds a folder for each commit. `folders` are the repository's folders that are on the import path.
    If the module is a script, `script` is its file.
    """
    package = f"{_PREFIX}{commit[:12]}"
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(ModuleSpec(package, None, is_package=True))
        builtins.__import__ = _redirected_import
        importlib.import_module = _redirected_import_module
    sys.modules[package].__path__ += [str(checkouts / commit / folder) for folder in folders]
    full_name = f"{package}.{module}"
    if script and full_name not in sys.modules:
        _import_script(checkouts / commit / script, full_name, name.partition(".")[0])
    return operator.attrgetter(name)(_real_import_module(full_name))


def _import_script(file: Path, module_name: str, function_name: str) -> None:
    """Run a script as a module, up to the first statement that uses the function.

    A script goes on to call its function, or to compare it. All that the function needs comes before that.
    """
    tree = ast.parse(file.read_bytes(), file)
    tree.body = _before_first_use(tree.body, function_name)
    module = importlib.util.module_from_spec(ModuleSpec(module_name, None))
    module.__file__ = str(file)
    sys.modules[module_name] = module
    exec(compile(tree, file, "exec"), vars(module))


def _before_first_use(statements: list[ast.stmt], function_name: str) -> list[ast.stmt]:
    """Return the statements before the first that could call the function, directly or through other definitions."""
    callers = _with_its_callers(function_name, statements)
    for position, statement in enumerate(statements):
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if not is_definition and _names_in(statement) & callers:
            return statements[:position]
    return statements


def _with_its_callers(function_name: str, statements: list[ast.stmt]) -> set[str]:
    """Return the function's name, and those of the functions and classes that mention it, however indirectly."""
    definitions = [statement for statement in statements if isinstance(statement, ast.FunctionDef | ast.ClassDef)]
    mentions = [(definition.name, _names_in(definition)) for definition in definitions]
    callers = {function_name}
    while True:
        new_callers = {name for name, mentioned in mentions if mentioned & callers} - callers
        if not new_callers:
            return callers
        callers |= new_callers


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _revision_package(importer_globals: dict[str, Any], name: str) -> str:
    """Return a revision's package if the importer is in it and `name` is a module of its repository, or else ""."""
    package = str(importer_globals.get("__name__")).partition(".")[0]
    if package.startswith(_PREFIX) and _has_module(package, name.partition(".")[0]):
        return package
    return ""


@functools.cache
def _has_module(package: str, top_level_name: str) -> bool:
    spec = PathFinder.find_spec(top_level_name, list(sys.modules[package].__path__))
    if not spec or top_level_name in sys.stdlib_module_names:
        return False
    if spec.origin:
        return True
    # A plain folder is a namespace package, which yields to an installed one of its name.
    installed = importlib.util.find_spec(top_level_name)
    return installed is None or not installed.origin


def _redirected_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    """Stand in for `__import__`, which every import statement calls."""
    if level:  # a relative import stays in its package by itself
        return _real_import(name, globals, locals, fromlist, level)
    package = _revision_package(globals or sys._getframe(1).f_globals, name)
    if not package:
        return _real_import(name, globals, locals, fromlist, level)
    module = _real_import(f"{package}.{name}", globals, locals, fromlist or ("__name__",))
    if fromlist:
        return module
    return sys.modules[f"{package}.{name.partition('.')[0]}"]  # `import a.b` binds `a`


def _redirected_import_module(name: str, package: str | None = None) -> Any:
    """Stand in for `importlib.import_module`."""
    importer_globals = sys._getframe(1).f_globals
    if not name.startswith("."):
        revision = _revision_package(importer_globals, name)
        if revision:
            name = f"{revision}.{name}"
    elif package:
        revision = _revision_package(importer_globals, package)
        if revision:
            package = f"{revision}.{package}"
    return _real_import_module(name, package)
