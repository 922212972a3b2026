"""A variant's code: as it was written, and as a snippet that runs when it is pasted."""

import ast
import copy
import functools
import inspect
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from opstudy.spec import Function, Variant
from opstudy.system.modules import is_installed
from opstudy.system.privacy import scrub


class _CannotBePastedError(Exception):
    pass


_UNPASTEABLE = (_CannotBePastedError, OSError, TypeError, SyntaxError, ValueError)


def source(*shown: Mapping[str, Variant | Function] | Variant | Function) -> str:
    functions = {id(function): function for function in _functions(shown)}
    return "\n".join(map(_source_of, functions.values()))


def paste(variant: Variant) -> str:
    """Its functions, with the imports, helpers and numbers that they use. Empty if they need anything else."""
    snippet = _Snippet()
    try:
        if compiled := getattr(variant.prepare, "compiles", None):
            name = snippet.add(compiled, "variant")
            snippet.imports.add("import torch")
            given = ", ".join([name, *_keywords(getattr(variant.prepare, "options", {}))])
            snippet.definitions[""] = f"{name} = torch.compile({given})"
        elif variant.function is None:
            return ""
        else:
            if variant.prepare:
                snippet.add(variant.prepare, "prepare", comment="# Call this once, before the timed calls.\n")
            snippet.add(variant.function, "variant")
    except _UNPASTEABLE:
        return ""
    if variant.autocast:
        snippet.definitions["autocast"] = f"# Call it under torch.autocast(device, torch.{variant.autocast})."
    return snippet.code()


def snippet(*functions: Function) -> str:
    """Code that defines the functions, with the imports, helpers and numbers that they use. Empty if they need more.

    >>> Variant(prepare=export_gelu, paste=opstudy.snippet(gelu, export_gelu))
    """
    gathered = _Snippet()
    try:
        for function in functions:
            gathered.add(function, "variant")
    except _UNPASTEABLE:
        return ""
    return gathered.code()


def _literal(value: Any) -> str:
    ast.literal_eval(repr(value))  # anything else, such as a back end of the user's own, cannot be written out
    return repr(value)


def _keywords(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_literal(value)}" for key, value in values.items()]


def _functions(shown: Any) -> Iterator[Function]:
    for item in shown:
        if isinstance(item, Mapping):
            yield from _functions(item.values())
        elif isinstance(item, Variant):
            prepare = getattr(item.prepare, "compiles", item.prepare)
            yield from (function for function in (prepare, item.function) if function is not None)
        else:
            yield item


def _source_of(function: Function) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return f"# {getattr(function, '__name__', type(function).__name__)} has no Python source to show.\n"


class _Snippet:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: dict[str, str] = {}
        self._seen: set[str] = set()

    def add(self, function: Any, name_if_lambda: str, comment: str = "") -> str:
        """Returns the name that the function has in the snippet."""
        if isinstance(function, functools.partial):
            name = self.add(function.func, "function")
            given = [*map(_literal, function.args), *_keywords(function.keywords)]
            self.imports.add("from functools import partial")
            self.definitions[name_if_lambda] = f"{comment}{name_if_lambda} = partial({', '.join([name, *given])})"
            return name_if_lambda
        if hasattr(function, "named_modules"):  # its weights cannot be pasted
            lines = textwrap.shorten(repr(function), 300, placeholder=" …")
            described = textwrap.wrap(f"`module` is your {lines}", 60, initial_indent="# ", subsequent_indent="# ")
            self.definitions[name_if_lambda] = "\n".join([*described, f"{name_if_lambda} = module"])
            return name_if_lambda
        if not isinstance(function, FunctionType) or _belongs_to_a_library(function):
            self._import(getattr(function, "__name__", ""), function)
            return function.__name__
        definition = _definition(function, name_if_lambda)
        self._seen.add(definition.name)
        closure = inspect.getclosurevars(function).nonlocals
        for name in _free_names(definition):
            if name not in self._seen and (name in closure or name in function.__globals__):
                self._seen.add(name)
                self._provide(name, closure[name] if name in closure else function.__globals__[name], function)
        self.definitions[definition.name] = comment + ast.unparse(definition)
        return definition.name

    def code(self) -> str:
        code = "\n\n".join(filter(None, ["\n".join(sorted(self.imports, reverse=True)), *self.definitions.values()]))
        return code if scrub(code) == code else ""

    def _provide(self, name: str, value: Any, user: FunctionType) -> None:
        if isinstance(value, ModuleType):
            self.imports.add(f"import {value.__name__}" + ("" if value.__name__ == name else f" as {name}"))
        elif isinstance(value, float) and not math.isfinite(value):
            self.definitions[name] = f"{name} = float('{value}')"
        elif type(value) in (bool, int, float):
            self.definitions[name] = f"{name} = {value!r}"
        elif isinstance(value, FunctionType) and value.__module__ == user.__module__:
            if value.__name__ not in (name, "<lambda>"):
                raise _CannotBePastedError
            self.add(value, name)
        else:
            self._import(name, value)

    def _import(self, name: str, value: Any) -> None:
        module, own_name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
        if module == "__main__" or getattr(sys.modules.get(module), own_name, None) is not value:
            raise _CannotBePastedError
        self.imports.add(f"from {module} import {own_name}" + ("" if own_name == name else f" as {name}"))


def _belongs_to_a_library(function: FunctionType) -> bool:
    """The variants of `opstudy.ops` are shown whole instead, since their modules are private."""
    return is_installed(function.__code__.co_filename) and not (function.__module__ or "").startswith("opstudy.ops")


def _definition(function: FunctionType, name_if_lambda: str) -> ast.FunctionDef:
    """Without its annotations and docstring, which a card has no room for."""
    code, lines = function.__code__, inspect.findsource(function)[0]
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    nodes = ast.walk(ast.parse("".join(lines)))
    # A decorated function, or one of several lambdas on a line, is not found, and so is not shown.
    (node,) = (copy.deepcopy(node) for node in nodes if isinstance(node, kind) and node.lineno == code.co_firstlineno)
    (definition,) = ast.parse(f"def {name_if_lambda if kind is ast.Lambda else code.co_name}(): pass").body
    assert isinstance(definition, ast.FunctionDef) and isinstance(node, ast.Lambda | ast.FunctionDef)
    definition.args = node.args
    if isinstance(node, ast.Lambda):
        definition.body = [ast.Return(node.body)]
    else:
        definition.body = node.body[1:] if ast.get_docstring(node) and node.body[1:] else node.body
    for part in ast.walk(definition):
        if isinstance(part, ast.arg):
            part.annotation = None
        elif isinstance(part, ast.FunctionDef):
            part.returns = None
    for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
        ast.literal_eval(default)  # a name there may have changed since the function was defined
    return definition


def _free_names(definition: ast.FunctionDef) -> list[str]:
    nodes = list(ast.walk(definition))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return [node.id for node in nodes if isinstance(node, ast.Name) and node.id not in local]
