"""A digest of functions and all that they hold, which is the same in every process. Store it only under a key.

A difference that does not matter costs only a new measurement, so whatever is in doubt goes in.
"""

import contextlib
import os
import pickle
import re
import sys
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash

from opstudy.sending.pickling import Pickler
from opstudy.system.processes import SCRATCH_PREFIX

_CLASS_ID = re.compile("[0-9a-f]{32}")
_LONGEST_PATH = 1024
_PLAIN_TYPES = (str, int, float, bool, type(None))
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_name"),
)


def digest(value: object, texts: list[str]) -> str:
    """Return the digest of anything that can be sent to a worker. The texts that it holds are added to `texts`."""
    sink = _HashingSink()
    with contextlib.ExitStack() as cleanup:
        _RepeatablePickler(sink, cleanup, texts).dump(value)
    return sink.hash.hexdigest()


def of_file(file: Path) -> str:
    """Return the digest of a file's contents."""
    contents = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while block := opened.read(2**20):
            contents.update(block)
    return contents.hexdigest()


class _HashingSink:
    """A file that only hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(pickle.PickleBuffer(data).raw())


class _RepeatablePickler(Pickler):
    """Leaves out what differs between processes: addresses, the order of sets, and the places of lines."""

    def __init__(self, sink: _HashingSink, cleanup: contextlib.ExitStack, texts: list[str]) -> None:
        super().__init__(sink, cleanup)
        self._texts = texts

    def persistent_id(self, value: Any) -> int | None:
        """Replace a plain value by its hash.

        Pickle would write equal values differently if they are one object, which depends on the process's history.
        """
        kind = type(value)
        if kind is bytes:
            return xxhash.xxh3_128_intdigest(value)
        if kind is str or isinstance(value, Path):
            return _hash((kind.__name__, self._meaning_of(str(value))))
        if kind in (tuple, set, frozenset) and all(type(item) in _PLAIN_TYPES for item in value):
            items = [ascii(self._meaning_of(item) if type(item) is str else item) for item in value]
            if kind is not tuple:
                items.sort()
            return _hash((kind.__name__, items))
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return tuple, ([getattr(value, field, None) for field in _CODE_FIELDS],)  # Python 3.10 lacks one
        if _is_plain_tensor(value):
            return tuple, (_tensor_parts(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple):
            return _without_id_and_line(reduced)
        return reduced

    def _meaning_of(self, text: str) -> object:
        """Return a text, or the contents of the scratch folder that it names, since that has a new name on each run."""
        start = text[:_LONGEST_PATH]
        if SCRATCH_PREFIX in start and os.path.exists(start):  # noqa: PTH110 - pathlib raises on a name that is too long
            path = Path(start)
            files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
            return [(str(file.relative_to(path)), of_file(file)) for file in files]
        self._texts.append(text)
        return text


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def _tensor_parts(tensor: Any) -> list[Any]:
    """Return all that defines a tensor. Its pickle would hold its address too."""
    torch = sys.modules["torch"]
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu()).numpy()
    view = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg())
    return [type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, view, vars(tensor), memory]


def _without_id_and_line(reduced_class: tuple) -> tuple:
    """Return how to pickle a class, less its random id and the number of its first line."""
    constructor, arguments, *rest = reduced_class
    if rest:  # it is sent whole
        attributes, _ = rest[0]
        attributes.pop("__firstlineno__", None)  # from Python 3.13 on
    return constructor, tuple(argument for argument in arguments if not _is_class_id(argument)), *rest


def _is_class_id(argument: object) -> bool:
    """Return whether this is the random id that cloudpickle gives each class."""
    return isinstance(argument, str) and bool(_CLASS_ID.fullmatch(argument))


def _hash(value: object) -> int:
    return xxhash.xxh3_128_intdigest(ascii(value).encode())
