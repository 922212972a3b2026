"""Read a parameter's value from the text on a command line, by the type that its notebook declares.

The syntax is looser than Python's, since a shell removes quotes: `[a,b]`, `(a,b)` and `a,b` are all the same list.
Text that does not fit the type raises ValueError.
"""

import ast
import contextlib
import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

_SCALARS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_COLLECTIONS = {"list": "[a,b]", "tuple": "(a,b)", "set": "{a,b}", "dict": "{a:b}"}  # with an example of each
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_KEY_AND_VALUE = re.compile(rf"({_QUOTED}|[^:]+)\s*:(.+)", re.DOTALL)


@dataclass(frozen=True)
class Kind:
    """A parameter's type. If its name is not that of a scalar or a collection, the text decides the type."""

    name: str = "any"
    items: tuple["Kind", ...] = ()  # one for all the items, one for each of a tuple's, or a dict's key and value
    has_fixed_length: bool = False

    def item(self, position: int = 0) -> "Kind":
        """Return the type of the item at a position. In a dict, 0 is the key and 1 is the value."""
        if not self.items:
            return Kind()
        return self.items[position % len(self.items)]

    def __str__(self) -> str:
        """Describe the type so that it can follow "must be" in a message."""
        if self.name not in _COLLECTIONS:
            return _SCALARS.get(self.name, "a value")
        if self.has_fixed_length:
            return f"a tuple of {len(self.items)}: {', '.join(map(str, self.items))}"
        contents = f"each value {self.item(1)}" if self.name == "dict" else f"each item {self.item()}"
        return f"a {self.name} such as {_COLLECTIONS[self.name]}, {contents}"


def parse(kind: Kind, text: str) -> Any:
    """Return the value of this type that the text stands for."""
    if kind.name == "str":
        return text
    if kind.name == "bool":
        return _parse_bool(text)
    if kind.name == "int":
        return int(text)
    if kind.name == "float":
        return _parse_float(text)
    if kind.name in _COLLECTIONS:
        return _parse_collection(kind, text.strip())
    return _parse_untyped(text)


def is_unclosed(text: str) -> bool:
    """Return whether the text starts a collection and leaves a bracket open, as "[1," does."""
    return text[:1] in _BRACKETS and sum(map(_depth_change, _tokens(text))) > 0


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("neither true nor false")
    return text.lower() == "true"


def _parse_float(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError("not a finite number")
    return value


def _parse_collection(kind: Kind, text: str) -> Any:
    """Parse a list, tuple, set or dict. An item that is text needs quotes only if it holds a comma."""
    if not text:
        raise ValueError("no collection")
    contents = _without_brackets(kind, text)
    if kind.name == "dict":
        return _parse_dict(kind, contents)
    holds_only_text = kind.item().name == "str" and not kind.has_fixed_length
    pieces = _split(contents, items_nest=not holds_only_text)  # text may hold a stray bracket
    if kind.has_fixed_length and len(pieces) != len(kind.items):
        raise ValueError("another number of items")
    items = [_parse_item(kind.item(position), piece) for position, piece in enumerate(pieces)]
    return {"list": list, "tuple": tuple, "set": set}[kind.name](items)


def _without_brackets(kind: Kind, text: str) -> str:
    """Remove a collection's outer brackets. Any sort will do, and they may be left out."""
    is_one_text = kind == Kind("list", (Kind("str"),)) and "," not in text  # such as a column named (none)
    if _is_bracketed(text) and not is_one_text:
        return text[1:-1]
    if kind.name == "list" and kind.item().name in _SCALARS:
        return text.removeprefix("[").removesuffix("]")
    return text


def _parse_dict(kind: Kind, contents: str) -> dict:
    parsed = {}
    for piece in _split(contents, items_nest=True):
        pair = _KEY_AND_VALUE.fullmatch(piece)
        if not pair:
            raise ValueError("an item is not key:value")
        key = _parse_item(kind.item(0), pair[1])
        parsed[key] = _parse_item(kind.item(1), pair[2])
    return parsed


def _parse_item(kind: Kind, text: str) -> Any:
    """Parse one item of a collection. Unlike a whole value, it may stand in quotes."""
    text = text.strip()
    if not text:
        raise ValueError("an item is empty")
    is_scalar = kind.name in _SCALARS
    if kind.name not in _COLLECTIONS and re.fullmatch(_QUOTED, text):
        with contextlib.suppress(SyntaxError):
            unquoted = ast.literal_eval(text)
            return parse(kind, unquoted) if is_scalar else unquoted
    if is_scalar:
        text = text.strip("'\"")
    return parse(kind, text)


def _parse_untyped(text: str) -> Any:
    """Read text as JSON, as a Python literal or as a collection of bare words. If it is none of them, it stays text."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    if not _is_bracketed(text) and text not in ("True", "False", "None"):
        return text
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    if "," in text or ":" in text:  # with neither, it may be text such as [a-z]
        with contextlib.suppress(ValueError):
            return _parse_collection(_kind_by_brackets(text), text)
    return text


def _kind_by_brackets(text: str) -> Kind:
    if text.startswith("["):
        return Kind("list")
    if text.startswith("("):
        return Kind("tuple")
    return Kind("dict") if ":" in text else Kind("set")


def _split(text: str, items_nest: bool) -> list[str]:
    """Split text at the commas that are outside quotes and, if the items nest, outside brackets."""
    pieces = [""]
    depth = 0
    for token in _tokens(text):
        if token == "," and depth == 0:
            pieces.append("")
            continue
        pieces[-1] += token
        if items_nest:
            depth += _depth_change(token)
    if depth != 0:
        raise ValueError("the brackets do not match")
    if not pieces[-1].strip():  # after a trailing comma, or in an empty collection
        pieces.pop()
    return pieces


def _tokens(text: str) -> list[str]:
    """Return each quoted string whole, and all else by the character. A quote inside a word is an apostrophe."""
    return re.findall(rf"(?<!\w)(?:{_QUOTED})|.", text, re.DOTALL)


def _depth_change(token: str) -> int:
    if token in _BRACKETS:
        return 1
    if token in _BRACKETS.values():
        return -1
    return 0


def _is_bracketed(text: str) -> bool:
    """Return whether the text's first bracket closes at its very end, as in [1,2] and not in [1],[2]."""
    if text[:1] not in _BRACKETS or text[-1] != _BRACKETS[text[0]]:
        return False
    *inner_depths, last_depth = itertools.accumulate(map(_depth_change, _tokens(text)))
    return last_depth == 0 and 0 not in inner_depths
