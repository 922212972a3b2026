"""Send large arrays in one file beside the pickles, once each, however many functions hold them.

A pickle holds only an array's offset in that file. An array that maps a file of its own stays mapped.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from opstudy.errors import UsageError
from opstudy.sending.mapped_files import MappedFiles, digest

_LARGE_BYTES = 2**20
_BYTES_PER_READ = 2**30  # Linux reads under 2 GiB at a time


@dataclass(frozen=True)
class _WrittenArray:
    offset: int
    memory: np.ndarray  # kept alive, so that no other array gets its address
    holders: set[object] = field(default_factory=set)


class Writer:
    """Writes the large arrays that a pickler meets, in the caller's process."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._mapped_files = MappedFiles()
        self._written: dict[tuple[str, int, int], _WrittenArray] = {}  # by library, address and size

    @property
    def shared_offsets(self) -> tuple[int, ...]:
        """The offsets of the arrays that have more than one holder."""
        return tuple(array.offset for array in self._written.values() if len(array.holders) > 1)

    def reduce(self, value: Any, holder: object) -> tuple | None:
        """Return how to pickle a large or mapped array, or a tensor's storage. Return None for any other value.

        `holder` stands for the pickle that refers to the value.
        """
        if issubclass(type(value), np.ndarray):
            return self._reduce_array(value, holder)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.storage.TypedStorage:
            return self._reduce_storage(value._untyped_storage, value.dtype, holder)
        return None

    def _reduce_array(self, array: np.ndarray, holder: object) -> tuple | None:
        if type(array) in (np.ndarray, np.memmap):
            mapped = self._mapped_files.reduce_array(array)
            if mapped:
                return mapped
        if isinstance(array, np.memmap) and array.filename and array.size:
            raise UsageError(
                f"an array maps {array.filename}, and a worker cannot map the same contents. Open the file in setup"
            )
        if type(array) is not np.ndarray or array.nbytes < _LARGE_BYTES:
            return None
        is_contiguous = array.flags.c_contiguous or array.flags.f_contiguous
        if not is_contiguous or array.dtype.hasobject:
            return None
        order = "C" if array.flags.c_contiguous else "F"
        offset = self._write("numpy", array.ravel("K").view(np.uint8), holder)
        return _load_array, (offset, array.nbytes, array.dtype, array.shape, order)

    def _reduce_storage(self, storage: Any, dtype: Any, holder: object) -> tuple | None:
        if storage.device.type != "cpu":
            return None
        mapped = self._mapped_files.reduce_storage(storage, dtype)
        if mapped:
            return mapped
        if storage.nbytes() < _LARGE_BYTES:  # torch's own pickle of it is an archive, which takes 100 µs to read
            return _storage_holding, (ctypes.string_at(storage.data_ptr(), storage.nbytes()), dtype)
        torch = sys.modules["torch"]
        memory = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return _load_storage, (self._write("torch", memory, holder), storage.nbytes(), dtype)

    def _write(self, library: str, memory: np.ndarray, holder: object) -> int:
        """Write these bytes unless they are in the file already, and return their offset."""
        key = (library, memory.ctypes.data, memory.nbytes)
        if key not in self._written:
            self._written[key] = _WrittenArray(self.file.tell(), memory)
            self.file.write(memory.data)
            self.file.flush()
        self._written[key].holders.add(holder)
        return self._written[key].offset


class Reader:
    """Loads arrays from the writer's file, in a worker.

    They are read and not mapped, since a file's pages are smaller than an array's.
    """

    def __init__(self) -> None:
        self.descriptor = -1  # of the writer's file
        self._watched: tuple[int, ...] = ()
        self._loaded: dict[int, Any] = {}  # by offset
        self._digests: dict[int, int] = {}  # of the watched arrays, by offset

    def reset(self, watched: tuple[int, ...]) -> None:
        """Drop the loaded arrays, and from here on watch those at these offsets for changes."""
        self._loaded = {}
        self._digests = {}
        self._watched = watched

    def has_changed(self) -> bool:
        """Return whether a watched array was written to since it was loaded, or since this was last asked."""
        before = self._digests
        self._digests = {offset: digest(self._loaded[offset]) for offset in before}
        return before != self._digests

    def load(self, offset: int, size: int, allocate: Callable[[int], Any]) -> Any:
        """Return the bytes at an offset, in memory from `allocate`. Every holder gets the same memory."""
        if offset not in self._loaded:
            memory = self._loaded[offset] = allocate(size)
            for start in range(0, size, _BYTES_PER_READ):
                chunk = np.asarray(memory)[start : start + _BYTES_PER_READ]
                os.preadv(self.descriptor, [chunk.data], offset + start)
            if offset in self._watched:
                self._digests[offset] = digest(memory)
        return self._loaded[offset]


reader = Reader()


def _load_array(offset: int, size: int, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    memory = reader.load(offset, size, lambda size: np.empty(size, np.uint8))
    return np.ndarray(shape, dtype, memory, order=order)


def _storage_holding(contents: bytes, dtype: Any) -> Any:
    import torch

    storage = torch.UntypedStorage(len(contents), device="cpu")
    ctypes.memmove(storage.data_ptr(), contents, len(contents))
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _load_storage(offset: int, size: int, dtype: Any) -> Any:
    import torch

    memory = reader.load(offset, size, lambda size: torch.empty(size, dtype=torch.uint8, device="cpu"))
    return torch.storage.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)
