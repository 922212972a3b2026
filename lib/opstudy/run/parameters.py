"""A notebook's parameters: how a cell declares them, and how the command line gives them."""

import ast
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError

_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


@dataclass(frozen=True)
class Parameter:
    default: Any
    kind: str  # int, float, bool, str, or list[...] of one of them
    private: bool = False  # its value may be a path, or a name from the user's data

    def parse(self, name: str, text: str) -> Any:
        is_list = self.kind.startswith("list")
        item = self.kind[5:-1] or "any" if is_list else self.kind
        try:
            if not is_list:
                return _parse_scalar(item, text)
            items = text.strip().removeprefix("[").removesuffix("]").split(",")
            return [_parse_scalar(item, each.strip().strip("'\"") or None) for each in items]
        except ValueError:
            wanted = _TYPE_NAMES.get(item, "a value")
            wanted = f"a list such as [a,b], each item {wanted}" if is_list else wanted
            raise UsageError(f"parameter {name} must be {wanted}, not {text!r}") from None


def split_settings(text: str) -> list[str]:
    """Split "a=1 b=[2, 3]" as a shell would, but keep a list in one piece."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the parameters {text!r}: {error}") from None
    settings: list[str] = []
    for word in words:
        if settings and re.fullmatch(r"\w+=\[[^]]*", settings[-1]):
            settings[-1] += word
        else:
            settings.append(word)
    return settings


def as_setting(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{name}=[{','.join(as_setting('', item)[1:] for item in value)}]"
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def declared_in(path: Path, source: str) -> dict[str, Parameter]:
    """The parameters of a cell. papermill.inspect_notebook cannot read `int | None`, or a value with = or # in it."""
    parameters = {}
    try:
        for statement in ast.parse(source).body:
            comment = source.split("\n")[(statement.end_lineno or 1) - 1].encode()[statement.end_col_offset :]
            private = comment.strip().startswith(b"# private")
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                    kind = ast.unparse(annotation).removesuffix(" | None")
                    parameters[name] = Parameter(ast.literal_eval(value), kind, private)
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    default = ast.literal_eval(value)
                    items = isinstance(default, list) and default
                    kind = f"list[{type(items[0]).__name__}]" if items else type(default).__name__
                    parameters[name] = Parameter(default, kind, private)
                case _:
                    raise ValueError
    except (SyntaxError, ValueError):
        raise UsageError(
            f"the parameters cell of {path} may hold only lines such as `name = 1`, with literals"
        ) from None
    return parameters


def _parse_scalar(kind: str, text: str | None) -> Any:
    if text is None:
        raise ValueError
    if kind == "str":
        return text
    if kind == "bool":
        return bool(["false", "true"].index(text.lower()))
    if kind in ("int", "float"):
        value = int(text) if kind == "int" else float(text)
        if value != value or abs(value) == float("inf"):
            raise ValueError
        return value
    try:  # the notebook declares no type
        return json.loads(text)
    except ValueError:
        return text
