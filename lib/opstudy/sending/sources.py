"""Refuse to time other code than the caller has. A worker imports the user's modules again, from their files."""

import ast
import collections
import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opstudy.errors import UsageError
from opstudy.system import modules

_ABSENT = object()
_first_seen: dict[str, tuple[object, str]] = {}  # by module: its spec, which a reload replaces, and its statements


def imported() -> dict[str, str]:
    """In a worker: the file of each of the user's modules."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if isinstance(file, str) and not modules.is_installed(file)}


def require_same(files: Mapping[str, str]) -> None:
    """In the caller, with what `imported` gave."""
    for name, file in files.items():
        module = sys.modules.get(name)
        own = getattr(module, "__file__", None)
        if module is None or name == "__main__" or not own or not Path(own).is_absolute() or not Path(file).is_file():
            continue
        if Path(own).resolve() != Path(file).resolve():
            raise UsageError(f"you have imported {name} from {own}, but a worker finds {file}. Put sys.path right")
        if file.endswith(".py") and (difference := _difference(module, file)):
            raise UsageError(
                f"{difference} is not as {file} has it, so a worker would time other code than you have. "
                f"After an edit, call importlib.reload({name}). Make any other change in setup or prepare"
            )


def _difference(module: ModuleType, file: str) -> str:
    tree, name = ast.parse(Path(file).read_bytes(), file), module.__name__
    written = {_essence(code): code for code in _nested(compile(tree, file, "exec", dont_inherit=True))}
    is_rewritten = type(module.__loader__) is not SourceFileLoader  # as pytest rewrites asserts
    for function in () if is_rewritten else _functions(vars(module).values(), name):
        if function.__code__.co_filename == module.__file__ and _essence(function.__code__) not in written:
            return f"{name}.{function.__qualname__}"
    # What is bound once, to a constant or a function, may have been set to another from outside.
    bound = collections.Counter(each for node in ast.walk(tree) for each in bound_by(node))
    for node in tree.body:
        for variable in (each for each in bound_by(node, whole=True) if bound[each] == 1):
            if not _is_as_written(vars(module).get(variable, _ABSENT), node, file):
                return f"{name}.{variable}"
    spec, statements = _first_seen.get(name, (None, ""))
    _first_seen[name] = (spec, statements) if spec is module.__spec__ else (module.__spec__, ast.dump(tree))
    return "" if _first_seen[name][1] == ast.dump(tree) else f"The module {name}"


def bound_by(node: ast.AST, whole: bool = False) -> list[str]:
    """`whole` asks of a statement, and not of its parts."""
    if whole and isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [target.id for target in targets if isinstance(target, ast.Name) and node.value]
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name]
    return [node.name] if isinstance(node, ast.FunctionDef) else []


def _is_as_written(value: Any, node: Any, file: str) -> bool:
    if isinstance(node, ast.FunctionDef):
        is_own = isinstance(value, FunctionType) and Path(value.__code__.co_filename).name == Path(file).name
        return is_own or bool(node.decorator_list)
    try:
        literal = ast.literal_eval(node.value)
        hash(literal)  # a list or a dict may fairly have been filled since
    except (ValueError, TypeError):
        return True
    return type(value) is type(literal) and value == literal


def _functions(values: Any, module: str) -> Iterator[FunctionType]:
    for value in values:
        if isinstance(value, type) and value.__module__ == module:
            yield from _functions([each for each in vars(value).values() if not isinstance(each, type)], module)
        elif inspect.isroutine(value) and isinstance(function := inspect.unwrap(value), FunctionType):
            yield function


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (each for const in code.co_consts if isinstance(const, CodeType) for each in _nested(const))


def _essence(code: Any) -> Any:
    """What it does, wherever it stands in its file."""
    if not isinstance(code, CodeType):
        return code if isinstance(code, frozenset) else repr(code)
    return code.co_name, code.co_code, code.co_names, tuple(map(_essence, code.co_consts))
