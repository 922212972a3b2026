"""Refuse to time other code than the caller has.

A worker imports the user's modules again, from their files. Those may have been edited since the caller imported them,
and the caller may have changed its copies in memory.
"""

import ast
import collections
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opstudy.errors import UsageError
from opstudy.system import cells, modules


@dataclass(frozen=True)
class _Snapshot:
    """A module's file as it was when this process first looked at it."""

    spec: ModuleSpec | None  # a reload replaces it
    statements: str


_ABSENT = object()
_snapshots: dict[str, _Snapshot] = {}  # by the module's name


def imported() -> dict[str, str]:
    """Return the file of each of the user's modules that this process has imported. A worker calls it."""
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not modules.is_installed(file):
            files[name] = file
    return files


def require_same(files: Mapping[str, str]) -> None:
    """Raise UsageError if one of the caller's modules differs from a worker's. `files` is the worker's `imported()`."""
    for name, worker_file in files.items():
        module = sys.modules.get(name)
        if module is not None and name != "__main__":
            _require_same_module(name, module, worker_file)


def bound_by(node: ast.AST) -> list[str]:
    """Return the name that this very node binds, if it is a target, an import or a function's definition."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name]
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    return []


def _require_same_module(name: str, module: ModuleType, worker_file: str) -> None:
    caller_file = getattr(module, "__file__", None)
    if not caller_file or not Path(caller_file).is_absolute() or not Path(worker_file).is_file():
        return
    if Path(caller_file).resolve() != Path(worker_file).resolve():
        raise UsageError(
            f"you have imported {name} from {caller_file}, but a worker finds {worker_file}. "
            "Change sys.path so that it leads to the one that you mean"
        )
    if not worker_file.endswith(".py"):
        return
    difference = _first_difference(module, worker_file)
    if difference:
        raise UsageError(
            f"{difference} differs from its source in {worker_file}, so a worker would time other code than you have. "
            f"After an edit, call importlib.reload({name}). Make any other change in setup or prepare"
        )


def _first_difference(module: ModuleType, file: str) -> str:
    """Name a part of the module that differs from its file, or return "" if none does."""
    tree = ast.parse(Path(file).read_bytes(), file)
    is_autoreloaded = _is_autoreloaded(module, file)
    if is_autoreloaded:  # it is patched in place, with code that is compiled piece by piece and so cannot be compared
        _snapshots.pop(module.__name__, None)
    changed = "" if is_autoreloaded else _changed_function(module, tree, file)
    changed = changed or _changed_variable(module, tree, file)
    if changed:
        return f"{module.__name__}.{changed}"
    if _was_edited(module, tree):
        return f"The module {module.__name__}"
    return ""


def _is_autoreloaded(module: ModuleType, file: str) -> bool:
    """Return whether IPython's %autoreload has taken in the module's file as it is now."""
    try:
        reloader = cells.shell().magics_manager.registry["AutoreloadMagics"]._reloader
        has_seen_file = reloader.modules_mtimes[module.__name__] == Path(file).stat().st_mtime
        return bool(reloader.enabled and has_seen_file and file not in reloader.failed)
    except (AttributeError, KeyError):
        return False


def _changed_function(module: ModuleType, tree: ast.Module, file: str) -> str:
    """Name a function or method of the module whose code is not in the file, or return ""."""
    compiled = compile(tree, file, "exec", dont_inherit=True)
    if type(module.__loader__) is not SourceFileLoader:  # another loader may rewrite code, as pytest does asserts
        return ""
    in_file = {_fingerprint(code) for code in _with_nested_code(compiled)}
    for function in _functions(vars(module).values(), module.__name__):
        code = function.__code__
        if code.co_filename == module.__file__ and _fingerprint(code) not in in_file:
            return function.__qualname__
    return ""


def _changed_variable(module: ModuleType, tree: ast.Module, file: str) -> str:
    """Name a constant or function of the module that was set to another value from outside, or return "".

    Only a name that the file binds once can be judged, since the module itself may have changed any other.
    """
    times_bound: collections.Counter[str] = collections.Counter()
    for node in ast.walk(tree):
        times_bound.update(bound_by(node))
    for statement in tree.body:
        for name in _defined_by(statement):
            if times_bound[name] == 1 and not _is_as_written(vars(module).get(name, _ABSENT), statement, file):
                return name
    return ""


def _was_edited(module: ModuleType, tree: ast.Module) -> bool:
    """Return whether the file's statements have changed since this import of the module was first looked at."""
    statements = ast.dump(tree)
    snapshot = _snapshots.get(module.__name__, _Snapshot(None, ""))
    if snapshot.spec is not module.__spec__:
        snapshot = _snapshots[module.__name__] = _Snapshot(module.__spec__, statements)
    return snapshot.statements != statements


def _defined_by(statement: ast.stmt) -> list[str]:
    """Return the names that a plain assignment or a function's definition gives a value."""
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return [target.id for target in statement.targets if isinstance(target, ast.Name)]
    if isinstance(statement, ast.AnnAssign) and statement.value and isinstance(statement.target, ast.Name):
        return [statement.target.id]
    return []


def _is_as_written(value: Any, statement: Any, file: str) -> bool:
    """Return whether a variable's value could be the one that this assignment or definition gave it."""
    if isinstance(statement, ast.FunctionDef):
        if statement.decorator_list:  # a decorator may return anything
            return True
        return isinstance(value, FunctionType) and Path(value.__code__.co_filename).name == Path(file).name
    try:
        literal = ast.literal_eval(statement.value)
        hash(literal)  # a list or a dict may fairly have been filled since
    except (ValueError, TypeError):
        return True
    return type(value) is type(literal) and value == literal


def _functions(values: Iterable[Any], module_name: str) -> Iterator[FunctionType]:
    """Yield the functions among these values, and the methods of the module's classes, without their decorators."""
    for value in values:
        if isinstance(value, type) and value.__module__ == module_name:
            members = [member for member in vars(value).values() if not isinstance(member, type)]
            yield from _functions(members, module_name)
        elif inspect.isroutine(value):
            function = inspect.unwrap(value)
            if isinstance(function, FunctionType):
                yield function


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _fingerprint(code: Any) -> Any:
    """Return a hashable value that says what some code or a constant does, wherever it stands in its file."""
    if isinstance(code, CodeType):
        return code.co_name, code.co_code, code.co_names, tuple(map(_fingerprint, code.co_consts))
    if isinstance(code, frozenset):  # its repr has no fixed order
        return code
    return repr(code)
