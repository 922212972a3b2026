"""Digests of what is known to determine a measurement before it starts. What it goes on to read is observed.

A difference that does not matter costs only a new measurement, so whatever is in doubt goes in.
"""

import contextlib
import functools
import os
import pickle
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash

from opstudy.sending.pickling import Pickler
from opstudy.system import modules, processes

_CANNOT_CHANGE_A_MEASUREMENT = {"analysis", "notebooks", "run", "show"}
_CLASS_ID = re.compile("[0-9a-f]{32}")
_LONGEST_PATH = 1024
_PLAIN_TYPES = (str, int, float, bool, type(None))
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_name"),
)


def digest(value: object, texts: list[str]) -> str:
    """The texts and paths that the value holds are added to `texts`."""
    with contextlib.ExitStack() as cleanup:
        sink = _Sink()
        pickler = _RepeatablePickler(sink, cleanup)
        pickler.texts = texts
        pickler.dump(value)
    return sink.hash.hexdigest()


@functools.cache
def library_digest() -> str:
    paths = sorted(path.relative_to(modules.PACKAGE) for path in modules.PACKAGE.rglob("*.py"))
    measuring = [path for path in paths if path.parts[0] not in _CANNOT_CHANGE_A_MEASUREMENT]
    return digest([(modules.PACKAGE / path).read_bytes() for path in measuring], [])


def installed(interpreters: Iterable[str]) -> list[str]:
    """Each package and its version, here and for other interpreters. A library may use a new one that it finds."""
    folders = [Path(entry) for entry in sys.path if Path(entry).name != "_vendor"]  # setuptools adds it when imported
    for prefix in (Path(interpreter).parents[1] for interpreter in interpreters):
        folders += [prefix / "conda-meta", *prefix.glob("lib/python*/site-packages")]
    patterns = {folder: "*.json" if folder.name == "conda-meta" else "*.*-info" for folder in folders}
    return sorted({path.name for folder, pattern in patterns.items() for path in folder.glob(pattern)})


def paths_among(texts: Iterable[str]) -> tuple[str, ...]:
    """Those that may lead to a file. A tokenizer holds 100,000 that do not."""
    here = {*os.listdir(), *os.environ, ".", "..", "~"}  # noqa: PTH208
    near = [text for text in dict.fromkeys(texts) if text.partition("/")[0] in here or text.startswith("/")]
    return tuple(text for text in near if len(text) <= _LONGEST_PATH and "\0" not in text)


class _Sink:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(pickle.PickleBuffer(data).raw())


class _RepeatablePickler(Pickler):
    """It leaves out what differs between processes: addresses, the order of sets, and the places of lines."""

    texts: list[str]

    def persistent_id(self, value: Any) -> int | None:
        # Pickle writes equal values differently if they are one object, which depends on the process's history.
        kind = type(value)
        if kind is bytes:
            return xxhash.xxh3_128_intdigest(value)
        if kind is str or isinstance(value, Path):
            return _number((kind.__name__, self._text(str(value))))
        if kind in (tuple, set, frozenset) and all(type(item) in _PLAIN_TYPES for item in value):
            items = [ascii(self._text(item) if type(item) is str else item) for item in value]
            return _number((kind.__name__, items if kind is tuple else sorted(items)))
        return None

    def _text(self, text: str) -> object:
        """A scratch folder, such as that of a user's table, has a new name on each run, so its contents count."""
        if processes.SCRATCH_PREFIX in text[:_LONGEST_PATH] and os.path.exists(path := Path(text[:_LONGEST_PATH])):  # noqa: PTH110
            files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
            return [(str(file.relative_to(path)), _contents(file)) for file in files]
        self.texts.append(text)
        return text

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) is CodeType:
            return tuple, ([getattr(value, field, None) for field in _CODE_FIELDS],)  # Python 3.10 lacks one
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and _is_plain(value, torch):
            memory = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage().cpu()).numpy()
            view = (value.shape, value.stride(), value.storage_offset(), value.is_conj(), value.is_neg())
            return tuple, ([type(value), value.dtype, value.device, value.requires_grad, view, vars(value), memory],)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple):  # cloudpickle gives each class a random id
            arguments = [each for each in reduced[1] if not (isinstance(each, str) and _CLASS_ID.fullmatch(each))]
            return reduced[0], tuple(arguments), *reduced[2:]
        return reduced


def _is_plain(tensor: Any, torch: Any) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _number(value: object) -> int:
    return xxhash.xxh3_128_intdigest(ascii(value).encode())


def _contents(file: Path) -> str:
    found = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while block := opened.read(2**20):
            found.update(block)
    return found.hexdigest()
