"""A notebook's parameters: how a cell declares them, and how the command line gives them."""

import ast
import contextlib
import itertools
import json
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError
from opstudy.system import cells

_SCALARS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_EXAMPLES = {"list": "[a,b]", "tuple": "(a,b)", "set": "{a,b}", "dict": "{a:b}"}
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""


@dataclass(frozen=True)
class Kind:
    """A parameter's type. With any name that is not a scalar's or a collection's, the value decides."""

    name: str = "any"
    items: tuple["Kind", ...] = ()  # one for all the items, one for each of a tuple's, or a dict's key and value
    has_fixed_length: bool = False

    def item(self, position: int = 0) -> "Kind":
        return self.items[position % len(self.items)] if self.items else Kind()

    def __str__(self) -> str:
        if self.name not in _EXAMPLES:
            return _SCALARS.get(self.name, "a value")
        if self.has_fixed_length:
            return f"a tuple of {len(self.items)}: {', '.join(map(str, self.items))}"
        each = f"each value {self.item(1)}" if self.name == "dict" else f"each item {self.item()}"
        return f"a {self.name} such as {_EXAMPLES[self.name]}, {each}"


@dataclass(frozen=True)
class Parameter:
    default: Any
    kind: Kind
    private: bool = False  # its value may be a path, or a name from the user's data

    def parse(self, name: str, text: str) -> Any:
        try:
            value = _parse(self.kind, text)
            if self.kind.name == "list" and not value:  # a study would take it for "not given", and use its default
                raise ValueError
            return value
        except (ValueError, TypeError, RecursionError):  # a list in a set is a TypeError
            raise UsageError(f"parameter {name} must be {self.kind}, not {text!r}") from None


def split_settings(text: str) -> list[str]:
    """Split "a=1 b=[2, 3]" as a shell would, but keep a collection in one piece."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the parameters {text!r}: {error}") from None
    settings: list[str] = []
    for word in words:
        if settings and _is_open(settings[-1].partition("=")[2]) and not re.match(r"\w+=", word):
            settings[-1] += f" {word}"
        else:
            settings.append(word)
    return settings


def declared_in(path: Path, source: str) -> dict[str, Parameter]:
    """The parameters of a cell. papermill.inspect_notebook cannot read `int | None`, or a value with = or # in it."""
    settings = cells.settings(source)
    if settings is None or any(setting.value is ... for setting in settings):
        raise UsageError(f"the parameters cell of {path} may hold only lines such as `name = 1`, with literals")
    return {setting.name: Parameter(setting.value, _declared_kind(setting), setting.is_private) for setting in settings}


def as_source(value: Any) -> str:
    """The Python that gives a value. papermill would write a tuple or a set as a string."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_source(key)}: {as_source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_source, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_source, value))}{',' * (len(value) == 1)})"
    if isinstance(value, set) and value:
        return "{" + ", ".join(sorted(map(as_source, value))) + "}"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def as_json(value: Any) -> Any:
    """A value as JSON gives it back, and the same in every process. A set becomes a sorted list."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [as_json(item) for item in (sorted(value, key=repr) if isinstance(value, set) else value)]
    return value if isinstance(value, str | int | float | None) else repr(value)


def _declared_kind(setting: cells.Setting) -> Kind:
    if setting.annotation is None:
        return _kind_of(setting.value)
    return _annotated_kind(ast.parse(ast.unparse(setting.annotation).removesuffix(" | None"), mode="eval").body)


def _annotated_kind(annotation: ast.expr) -> Kind:
    if not isinstance(annotation, ast.Subscript):
        return Kind(ast.unparse(annotation))
    name = ast.unparse(annotation.value).removeprefix("typing.").lower()
    inside = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
    items = tuple(_annotated_kind(each) for each in inside if ast.unparse(each) != "...")
    return Kind(name, items, has_fixed_length=name == "tuple" and len(items) == len(inside))


def _kind_of(default: Any) -> Kind:
    kinds = set(map(_kind_of, default)) if isinstance(default, list | tuple | set) else set()
    return Kind(type(default).__name__, tuple(kinds) if len(kinds) == 1 else ())


def _parse(kind: Kind, text: str) -> Any:
    if kind.name == "str":
        return text
    if kind.name == "bool":
        return bool(["false", "true"].index(text.lower()))
    if kind.name in ("int", "float"):
        value = int(text) if kind.name == "int" else float(text)
        if value != value or abs(value) == math.inf:
            raise ValueError
        return value
    return _parse_collection(kind, text.strip()) if kind.name in _EXAMPLES else _parse_untyped(text)


def _parse_collection(kind: Kind, text: str) -> Any:
    """Any brackets will do, and the outermost may be left out. Text needs quotes only if it holds a comma."""
    holds_text = kind.item().name == "str"
    is_one_word = kind == Kind("list", (Kind("str"),)) and "," not in text  # as a column named (none) is
    if not text:
        raise ValueError
    if _is_bracketed(text) and not is_one_word:
        text = text[1:-1]
    elif kind.item().name in _SCALARS and kind.name == "list":
        text = text.removeprefix("[").removesuffix("]")
    if kind.name == "dict":
        pairs = [re.fullmatch(rf"({_QUOTED}|[^:]+)\s*:(.+)", each, re.DOTALL) for each in _split(text, nests=True)]
        if not all(pairs):
            raise ValueError
        return {_parse_item(kind.item(0), pair[1]): _parse_item(kind.item(1), pair[2]) for pair in pairs if pair}
    pieces = _split(text, nests=kind.has_fixed_length or not holds_text)
    if kind.has_fixed_length and len(pieces) != len(kind.items):
        raise ValueError
    items = [_parse_item(kind.item(position), piece) for position, piece in enumerate(pieces)]
    return {"list": list, "tuple": tuple, "set": set}[kind.name](items)


def _parse_item(kind: Kind, text: str) -> Any:
    text = text.strip()
    if kind.name not in _EXAMPLES and re.fullmatch(_QUOTED, text):
        with contextlib.suppress(SyntaxError):
            unquoted = ast.literal_eval(text)
            return _parse(kind, unquoted) if kind.name in _SCALARS else unquoted
    if not text:
        raise ValueError
    return _parse(kind, text.strip("'\"") if kind.name in _SCALARS else text)


def _parse_untyped(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    if _is_bracketed(text) or text in ("True", "False", "None"):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
        if "," in text or ":" in text:  # with neither, it may be text such as [a-z]
            name = {"[": "list", "(": "tuple", "{": "dict" if ":" in text else "set"}[text[0]]
            with contextlib.suppress(ValueError):
                return _parse_collection(Kind(name), text)
    return text


def _split(text: str, nests: bool) -> list[str]:
    """The items between the commas that are outside quotes and, if the items nest, outside brackets."""
    pieces, depth = [""], 0
    for token in _tokens(text):
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
            depth += _depth_change(token) * nests
    if depth:
        raise ValueError
    return pieces if pieces[-1].strip() else pieces[:-1]


def _tokens(text: str) -> list[str]:
    """Quoted strings whole, and all else by the character. A quote inside a word is an apostrophe."""
    return re.findall(rf"(?<!\w)(?:{_QUOTED})|.", text, re.DOTALL)


def _depth_change(token: str) -> int:
    return (token in _BRACKETS) - (token in _BRACKETS.values())


def _is_open(text: str) -> bool:
    return text[:1] in _BRACKETS and sum(map(_depth_change, _tokens(text))) > 0


def _is_bracketed(text: str) -> bool:
    """Whether the first bracket closes at the very end, as in [1,2] and not in [1],[2]."""
    depths = list(itertools.accumulate(map(_depth_change, _tokens(text))))
    return text[:1] in _BRACKETS and text[-1] == _BRACKETS[text[0]] and all(depths[:-1]) and not depths[-1]
