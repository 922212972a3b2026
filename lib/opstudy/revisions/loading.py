"""In a worker: take a function, a class or a value from the old tree by its name."""

import ast
import importlib
import importlib.util
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from opstudy.errors import UsageError
from opstudy.revisions import old_tree

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Script:
    """A file that cannot be imported: importing it would run the comparison, or its folder is not on the path."""

    file: Path  # today's
    package: str
    functions: frozenset[str]  # the names of the variants' functions
    arguments: tuple[str, ...]  # the caller's command line

    def statements(self, source: bytes) -> list[ast.stmt]:
        """Return the statements to run.

        A script goes on to call its function, or to compare it. All that the function needs comes before that, or is
        a definition.
        """
        statements = ast.parse(source, self.file).body
        definitions = [statement for statement in statements if isinstance(statement, _DEFINITIONS)]
        callers = _with_their_callers(self.functions, definitions)
        for position, statement in enumerate(statements):
            if statement not in definitions and _names_in(statement) & callers:
                return statements[:position] + [later for later in statements[position:] if later in definitions]
        return statements[: statements.index(definitions[-1]) + 1] if definitions else []


@dataclass(frozen=True)
class Named:
    """Becomes the first of these that there is, when a worker of an old tree unpickles it."""

    places: tuple[tuple[str | Script, str], ...]  # each is a module and a name in it

    def __call__(self) -> None:
        raise TypeError("only a worker has this function")

    def __reduce__(self) -> tuple:
        return _load, (self.places,)


def _load(places: Sequence[tuple[str | Script, str]]) -> Any:
    """Return the value at the first place that has one. Raise if another name for it in that package differed then."""
    (home, name), *others = places
    module = _run(home) if isinstance(home, Script) else importlib.import_module(home)
    if others and not hasattr(module, name.partition(".")[0]):
        return _load(others)
    value = operator.attrgetter(name)(module)
    for other_home, other_name in others:
        is_in_package = isinstance(other_home, str) and other_home.split(".")[0] == module.__name__.split(".")[0]
        if is_in_package and getattr(importlib.import_module(str(other_home)), other_name, value) is not value:
            raise UsageError(
                f"{module.__name__}.{name} and {other_home}.{other_name} are one thing today, but were two at "
                f"{old_tree.entered[-1].revision}. Compare a function that calls the one that you mean by its full name"
            )
    return value


def _run(script: Script) -> ModuleType:
    """Run a script of the old tree as a module, once. One that did not exist then is today's."""
    file = old_tree.entered[-1].layout.old(script.file)
    name = f"{script.package}._opstudy_{script.file.stem}".removeprefix(".")
    if name in sys.modules:
        return sys.modules[name]
    source = file if file.exists() else script.file
    statements = script.statements(source.read_bytes())
    module = importlib.util.module_from_spec(ModuleSpec(name, None))
    module.__file__ = str(file if file.parent.exists() else script.file)
    sys.modules[name] = module
    cloudpickle.register_pickle_by_value(module)  # a result may hold one of its classes
    sys.argv = list(script.arguments)
    try:
        exec(compile(ast.Module(statements, []), source, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _with_their_callers(names: frozenset[str], definitions: Sequence[ast.FunctionDef | ast.ClassDef]) -> set[str]:
    """Return these names, and those of the functions and classes that mention them, however indirectly."""
    mentions = [(definition.name, _names_in(definition)) for definition in definitions]
    callers = set(names)
    while True:
        new_callers = {name for name, mentioned in mentions if mentioned & callers} - callers
        if not new_callers:
            return callers
        callers |= new_callers


def _names_in(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in nodes if isinstance(node, ast.Name)}
