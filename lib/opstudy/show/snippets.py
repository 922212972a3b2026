"""A variant's code: as it was written, and as a snippet that runs when it is pasted."""

import ast
import copy
import functools
import inspect
import math
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from opstudy.spec import Function, Variant
from opstudy.system.modules import is_installed
from opstudy.system.privacy import scrub, without_marked_values


class _CannotBePastedError(Exception):
    pass


# Besides ours, what inspect and ast raise for a function without source, or for a value that is no literal.
PASTING_ERRORS = (_CannotBePastedError, OSError, TypeError, SyntaxError, ValueError)


def source(*shown: Mapping[str, Variant | Function] | Variant | Function) -> str:
    """Return the source of these functions, variants or dicts of them. Each function appears once."""
    functions = {id(function): function for function in _functions_in(shown)}
    return "\n".join(without_marked_values(_source_of(function)) for function in functions.values())


def paste(variant: Variant) -> str:
    """Return the variant's functions, with the imports, helpers and numbers that they use.

    Return "" if they need anything else.
    """
    builder = SnippetBuilder()
    try:
        if uncompiled := getattr(variant.prepare, "compiles", None):
            builder.add_compiled(uncompiled, getattr(variant.prepare, "options", {}))
        elif variant.function is None:
            return ""
        else:
            if variant.prepare:
                builder.add(variant.prepare, "prepare", comment="# Call this once, before the timed calls.\n")
            builder.add(variant.function, "variant")
    except PASTING_ERRORS:
        return ""
    if variant.autocast:
        builder.end_with(f"# Call it under torch.autocast(device, torch.{variant.autocast}).")
    return builder.code()


def snippet(*functions: Function) -> str:
    """Return code that defines the functions, with the imports, helpers and numbers that they use.

    Return "" if they need anything else.

    >>> Variant(prepare=export_gelu, paste=opstudy.snippet(gelu, export_gelu))
    """
    builder = SnippetBuilder()
    try:
        for function in functions:
            builder.add(function, "variant")
    except PASTING_ERRORS:
        return ""
    return builder.code()


def _functions_in(items: Iterable[Any]) -> Iterator[Function]:
    for item in items:
        if isinstance(item, Mapping):
            yield from _functions_in(item.values())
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


class SnippetBuilder:
    """Gathers functions, and whatever they refer to. Its methods raise one of `PASTING_ERRORS` if they cannot.

    A standalone snippet leaves nothing for its reader to fill in, and imports none of the user's own modules.
    """

    def __init__(self, *, is_standalone: bool = False) -> None:
        self._is_standalone = is_standalone
        self._imports: set[str] = set()
        self._definitions: dict[str, str] = {}  # by the name that each defines, with helpers before their users
        self._ending: list[str] = []
        self._meanings: dict[str, Any] = {}  # what each name stands for

    def add(self, function: Any, default_name: str, comment: str = "") -> str:
        """Add a callable, and return its name in the snippet. That is `default_name` if it has none, as a lambda."""
        if isinstance(function, functools.partial):
            self._add_partial(function, default_name, comment)
            return default_name
        if hasattr(function, "named_modules"):
            self._add_torch_module(function, default_name)
            return default_name
        if not isinstance(function, FunctionType) or _belongs_to_a_library(function):
            if self._is_standalone and (name := _name_in_a_library(function)):
                self._imports.add(f"import {name.partition('.')[0]}")
                return name
            self._import(getattr(function, "__name__", ""), function)
            return function.__name__
        return self._add_definition(function, default_name, comment)

    def add_compiled(self, function: Any, options: Mapping[str, Any]) -> None:
        name = self.add(function, "variant")
        self._imports.add("import torch")
        self.end_with(f"{name} = torch.compile({_argument_list(name, (), options)})")

    def add_imports(self, lines: Iterable[str]) -> None:
        self._imports.update(lines)

    def end_with(self, line: str) -> None:
        self._ending.append(line)

    def code(self) -> str:
        """Return the snippet, or "" if it holds a private value."""
        body = [*self._definitions.values(), *self._ending]
        imports = set(self._imports)
        if "import opstudy" in imports and any("opstudy.kernels" in part for part in body):
            # Where the kernels are installed alone, importing the package does not bring them.
            imports.remove("import opstudy")
            imports.add("import opstudy.kernels")
        code = "\n\n".join(["\n".join(sorted(imports, reverse=True)), *body]).lstrip("\n")
        return code if scrub(code) == code else ""

    def _add_partial(self, partial: functools.partial, name: str, comment: str) -> None:
        arguments = _argument_list(self.add(partial.func, "function"), partial.args, partial.keywords)
        self._imports.add("from functools import partial")
        self._definitions[name] = f"{comment}{name} = partial({arguments})"

    def _add_torch_module(self, module: Any, name: str) -> None:
        """Describe the module in a comment, since its weights cannot be pasted."""
        if self._is_standalone:
            raise _CannotBePastedError
        summary = textwrap.shorten(repr(module), 300, placeholder=" …")
        comment = textwrap.fill(f"`module` is your {summary}", 60, initial_indent="# ", subsequent_indent="# ")
        self._definitions[name] = f"{comment}\n{name} = module"

    def _add_definition(self, function: FunctionType, default_name: str, comment: str) -> str:
        definition = _definition(function, default_name)
        self._claim(definition.name, function)
        visible = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        for name in _free_names(definition):
            if name in visible and self._claim(name, visible[name]):
                self._provide(name, visible[name], function)
        self._definitions[definition.name] = comment + ast.unparse(definition)
        return definition.name

    def _claim(self, name: str, value: Any) -> bool:
        """Return whether a name is new. Raise if it stands for something else, as in two closures of one factory."""
        is_new = name not in self._meanings
        if self._meanings.setdefault(name, value) is not value:
            raise _CannotBePastedError
        return is_new

    def _provide(self, name: str, value: Any, user: FunctionType) -> None:
        """Make `name` stand for `value` in the snippet, since the function `user` refers to it."""
        if isinstance(value, ModuleType):
            self._imports.add(f"import {_aliased(value.__name__, name)}")
        elif isinstance(value, float) and not math.isfinite(value):
            self._definitions[name] = f"{name} = float('{value}')"
        elif type(value) in (bool, int, float):
            self._definitions[name] = f"{name} = {value!r}"
        elif isinstance(value, FunctionType) and self._copies(value, user):
            if value.__name__ not in (name, "<lambda>"):
                raise _CannotBePastedError
            self.add(value, name)
        else:
            self._import(name, value)

    def _copies(self, helper: FunctionType, user: FunctionType) -> bool:
        return helper.__module__ == user.__module__ or (self._is_standalone and not _belongs_to_a_library(helper))

    def _import(self, name: str, value: Any) -> None:
        module = getattr(value, "__module__", None) or ""
        name_in_module = getattr(value, "__name__", "")
        if module == "__main__" or getattr(sys.modules.get(module), name_in_module, None) is not value:
            raise _CannotBePastedError
        self._imports.add(f"from {module} import {_aliased(name_in_module, name)}")


def _aliased(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"


def _argument_list(function_name: str, values: Iterable[Any], keywords: Mapping[str, Any]) -> str:
    """Write the arguments of a call that wraps a function, as `partial` and `torch.compile` do."""
    keyword_texts = [f"{key}={_literal(value)}" for key, value in keywords.items()]
    return ", ".join([function_name, *map(_literal, values), *keyword_texts])


def _literal(value: Any) -> str:
    """Write a value as code. Raise if it is no literal, as a user's back end for torch.compile is not."""
    ast.literal_eval(repr(value))
    return repr(value)


def _belongs_to_a_library(function: FunctionType) -> bool:
    """Return whether to import the function. Those of `opstudy.ops` are shown whole, as their modules are private."""
    return is_installed(function.__code__.co_filename) and not (function.__module__ or "").startswith("opstudy.ops")


def _name_in_a_library(function: Any) -> str:
    """Return a name such as "torch.softmax". Such a function often does not know the module that it is found in."""
    name = getattr(function, "__name__", "")
    for module in ("torch", "torch.nn.functional", "numpy"):
        if getattr(sys.modules.get(module), name, None) is function:
            return f"{module}.{name}"
    return ""


def _definition(function: FunctionType, default_name: str) -> ast.FunctionDef:
    """Return a function or a lambda as a `def`, without the annotations and docstring that a card has no room for."""
    node = _syntax_tree(function)
    for default in [*node.args.defaults, *node.args.kw_defaults]:
        if default is not None:
            ast.literal_eval(default)  # raises for a name, which may have changed since the function was defined

    name = (
        default_name if isinstance(node, ast.Lambda) or hasattr(function, "syntax_tree") else function.__code__.co_name
    )
    (definition,) = ast.parse(f"def {name}(): pass").body
    assert isinstance(definition, ast.FunctionDef)
    definition.args = node.args
    if isinstance(node, ast.Lambda):
        definition.body = [ast.Return(node.body)]
    elif ast.get_docstring(node) and len(node.body) > 1:
        definition.body = node.body[1:]
    else:
        definition.body = node.body
    _remove_annotations(definition)
    return definition


def _syntax_tree(function: FunctionType) -> ast.Lambda | ast.FunctionDef:
    """Return a copy of the function's node. Raise if it is decorated."""
    if hasattr(function, "syntax_tree"):  # it was made from a line of %%compare
        return copy.deepcopy(function.syntax_tree)
    code = function.__code__
    file_lines, _ = inspect.findsource(function)
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    nodes = ast.walk(ast.parse("".join(file_lines)))
    matches: list[Any] = [node for node in nodes if isinstance(node, kind) and node.lineno == code.co_firstlineno]
    if len(matches) > 1 and hasattr(code, "co_positions"):  # several lambdas on a line; Python 3.10 has no columns
        columns = {end for line, _, _, end in code.co_positions() if line == code.co_firstlineno and end}
        matches = [node for node in matches if node.end_col_offset == max(columns, default=0)]
    if len(matches) != 1:
        raise _CannotBePastedError
    return copy.deepcopy(matches[0])


def _remove_annotations(definition: ast.FunctionDef) -> None:
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None


def _free_names(definition: ast.FunctionDef) -> list[str]:
    """Return the names that the function reads and never binds."""
    nodes = list(ast.walk(definition))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    assigned = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    return [name.id for name in names if name.id not in parameters and name.id not in assigned]
