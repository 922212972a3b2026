"""A notebook's parameters: how a cell declares them, how the command line gives them, and how they are written down."""

import ast
import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError
from opstudy.run import parameter_text
from opstudy.run.parameter_text import Kind
from opstudy.system import cells


@dataclass(frozen=True)
class Parameter:
    default: Any
    kind: Kind
    private: bool = False  # its value may be a path, or a name from the user's data

    def parse(self, name: str, text: str) -> Any:
        """Return the value that this text from the command line stands for. Raise UsageError if it does not fit."""
        refusal = UsageError(f"parameter {name} must be {self.kind}, not {text!r}")
        try:
            value = parameter_text.parse(self.kind, text)
        except (ValueError, TypeError, RecursionError):  # a list in a set is a TypeError
            raise refusal from None
        if self.kind.name == "list" and not value:  # a study would take it for "not given", and use its default
            raise refusal
        return value


def split_settings(text: str) -> list[str]:
    """Split "a=1 b=[2, 3]" as a shell would, but keep a collection in one piece."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the parameters {text!r}: {error}") from None
    settings: list[str] = []
    for word in words:
        if settings and _continues(settings[-1], word):
            settings[-1] += f" {word}"
        else:
            settings.append(word)
    return settings


def declared_in(path: Path, source: str) -> dict[str, Parameter]:
    """Return the parameters that a cell declares, by name. `path` is its notebook, for the message if it is refused.

    papermill.inspect_notebook would not do: it cannot read `int | None`, or a value with = or # in it.
    """
    settings = cells.settings(source)
    if settings is None or any(setting.value is ... for setting in settings):
        raise UsageError(f"the parameters cell of {path} may hold only lines such as `name = 1`, with literals")
    return {setting.name: Parameter(setting.value, _declared_kind(setting), setting.is_private) for setting in settings}


def as_source(value: Any) -> str:
    """Return the Python code for a value. papermill would write a tuple or a set as a string."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_source(key)}: {as_source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{_items_as_source(value)}]"
    if isinstance(value, tuple) and len(value) == 1:
        return f"({as_source(value[0])},)"
    if isinstance(value, tuple):
        return f"({_items_as_source(value)})"
    if isinstance(value, set) and value:
        return "{" + _items_as_source(sorted(value, key=as_source)) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value)


def as_json(value: Any) -> Any:
    """Return a value as JSON would give it back, and the same in every process. A set becomes a sorted list."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, set):
        return [as_json(item) for item in sorted(value, key=repr)]
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return repr(value)


def _continues(setting: str, word: str) -> bool:
    """Return whether a word is more of a collection that the setting before it has left open."""
    _, _, value = setting.partition("=")
    starts_a_setting = re.match(r"\w+=", word)
    return parameter_text.is_unclosed(value) and not starts_a_setting


def _items_as_source(items: Iterable[Any]) -> str:
    return ", ".join(map(as_source, items))


def _declared_kind(setting: cells.Setting) -> Kind:
    """Return a parameter's type, from its annotation or else from its default."""
    if setting.annotation is None:
        return _kind_of_default(setting.value)
    without_none = ast.unparse(setting.annotation).removesuffix(" | None")
    return _kind_of_annotation(ast.parse(without_none, mode="eval").body)


def _kind_of_annotation(annotation: ast.expr) -> Kind:
    if not isinstance(annotation, ast.Subscript):
        return Kind(ast.unparse(annotation))
    name = ast.unparse(annotation.value).removeprefix("typing.").lower()
    arguments = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
    items = tuple(_kind_of_annotation(argument) for argument in arguments if ast.unparse(argument) != "...")
    has_ellipsis = len(items) < len(arguments)
    return Kind(name, items, has_fixed_length=name == "tuple" and not has_ellipsis)


def _kind_of_default(default: Any) -> Kind:
    """Return the type of a value. Its items have a type only if they all have the same one."""
    name = type(default).__name__
    if isinstance(default, list | tuple | set):
        item_kinds = {_kind_of_default(item) for item in default}
        if len(item_kinds) == 1:
            return Kind(name, tuple(item_kinds))
    return Kind(name)
