"""A digest of all that determines a measurement, so that one which has not changed need not be repeated.

A difference that does not matter costs only a new measurement, so whatever is in doubt goes in.
"""

import contextlib
import functools
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash

from opstudy.measure.pickling import Pickler
from opstudy.system import modules, processes

_CANNOT_CHANGE_A_MEASUREMENT = {"analysis", "notebooks", "run", "show"}
_CLASS_ID = re.compile("[0-9a-f]{32}")
_LONGEST_PATH = 1024
_PLAIN_TYPES = (str, int, float, bool, type(None))
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_name"),
)


def digest(value: object, interpreters: Iterable[str]) -> str:
    """Of a value, of opstudy's own code, and of what is installed for this interpreter and the others."""
    folders = [Path(entry) for entry in sys.path if Path(entry).name != "_vendor"]  # setuptools adds it when imported
    for interpreter in interpreters:
        prefix = Path(interpreter).parents[1]
        folders += [prefix / "conda-meta", *prefix.glob("lib/python*/site-packages")]
    with contextlib.ExitStack() as cleanup:
        sink = _Sink()
        _RepeatablePickler(sink, cleanup).dump((value, _library_source(), _installed(folders)))
    return sink.hash.hexdigest()


@functools.cache
def _library_source() -> list[bytes]:
    paths = sorted(path.relative_to(modules.PACKAGE) for path in modules.PACKAGE.rglob("*.py"))
    measuring = [path for path in paths if path.parts[0] not in _CANNOT_CHANGE_A_MEASUREMENT]
    return [(modules.PACKAGE / path).read_bytes() for path in measuring]


def _installed(folders: list[Path]) -> list[str]:
    """The names of these records give each package and its version."""
    patterns = {folder: "*.json" if folder.name == "conda-meta" else "*.*-info" for folder in folders}
    return sorted({path.name for folder, pattern in patterns.items() for path in folder.glob(pattern)})


class _Sink:
    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(pickle.PickleBuffer(data).raw())


class _RepeatablePickler(Pickler):
    """It leaves out what differs between processes: addresses, the order of sets, and the places of lines."""

    def persistent_id(self, value: Any) -> int | None:
        # Pickle writes equal values differently if they are one object, which depends on the process's history.
        kind = type(value)
        if kind is bytes:
            return xxhash.xxh3_128_intdigest(value)
        if kind is str:
            return _number((value, _stamp(value)))
        if kind in (tuple, set, frozenset) and all(type(item) in _PLAIN_TYPES for item in value):
            items = [ascii((item, type(item) is str and _stamp(item))) for item in value]
            return _number((kind.__name__, items if kind is tuple else sorted(items)))
        if isinstance(value, Path):
            return _number(_path_state(value))
        return None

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


def _stamp(name: str) -> tuple[int, int] | None:
    """A text that names a file stands for that file too, since a setup may read it."""
    if len(name) > _LONGEST_PATH or not os.path.isfile(name):  # noqa: PTH113 (Path raises on a name that is too long)
        return None
    status = Path(name).stat()
    return status.st_size, status.st_mtime_ns


def _path_state(path: Path) -> object:
    files = sorted(file for file in path.glob("*") if file.is_file()) if path.is_dir() else [path]
    scratch = str(Path(tempfile.gettempdir()) / processes.SCRATCH_PREFIX)
    if str(path).startswith(scratch) and path.exists():  # such as a user's table, in a new folder on each run
        return [(file.name, _contents(file)) for file in files]
    return str(path), [(file.name, _stamp(str(file))) for file in files]


def _contents(file: Path) -> str:
    found = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while block := opened.read(2**20):
            found.update(block)
    return found.hexdigest()
