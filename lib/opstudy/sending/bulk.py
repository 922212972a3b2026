"""Large arrays travel beside the pickles, once each, however many functions hold them. Mapped files stay mapped."""

import ctypes
import functools
import os
import re
import sys
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from opstudy.errors import UsageError

_MAPS = Path("/proc/self/maps")
_LEAST_BYTES = 2**20
_MOST_READ = 2**30  # Linux reads under 2 GiB at a time


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._written: dict[tuple[str, int, int], tuple[int, object]] = {}
        self._holders: dict[int, set[object]] = {}

    @property
    def shared(self) -> tuple[int, ...]:
        return tuple(place for place, holders in self._holders.items() if len(holders) > 1)

    def reduce(self, value: Any, holder: object) -> tuple | None:
        """How to pickle an array or a tensor's storage as its place in the file; None for anything else."""
        torch = sys.modules.get("torch")
        if type(value) in (np.ndarray, np.memmap) and (mapped := self._mapping_of(*_bounds(value))):
            start = value.ctypes.data - _bounds(value)[0]
            return _map_array, (mapped, type(value), value.shape, value.dtype, start, value.strides)
        if isinstance(value, np.memmap) and value.filename and value.size:
            raise UsageError(f"{value.filename} is mapped here, and a worker cannot map the same. Open it in setup")
        if type(value) is np.ndarray and value.nbytes >= _LEAST_BYTES and value.flags.forc:
            if value.dtype.hasobject:
                return None
            order = "C" if value.flags.c_contiguous else "F"
            place = self._write("numpy", value.ravel("K").view(np.uint8), holder)
            return _load_array, (place, value.nbytes, value.dtype, value.shape, order)
        if torch and type(value) is torch.storage.TypedStorage:
            storage = value._untyped_storage
            if storage.device.type != "cpu":
                return None
            if mapped := self._mapping_of(storage.data_ptr(), storage.data_ptr() + storage.nbytes()):
                return _map_storage, (mapped, value.dtype)
            if storage.nbytes() >= _LEAST_BYTES:
                place = self._write("torch", torch.empty(0, dtype=torch.uint8).set_(storage).numpy(), holder)
                return _load_storage, (place, storage.nbytes(), value.dtype)
        return None

    def _mapping_of(self, start: int, end: int) -> tuple[str, str, int, int] | None:
        """The file that this memory maps, with NumPy's mode, the offset and the size. Only Linux tells."""
        for low, high, flags, offset, file in self._mappings:
            if low <= start < end <= high and Path(file).is_file():
                mode = "r" if flags[1] != "w" else "r+" if flags[3] == "s" else "c"
                mapped = file, mode, offset + start - low, end - start
                own = (ctypes.c_uint8 * (end - start)).from_address(start)
                # A private mapping that was written to is no longer the file.
                return mapped if mode != "c" or _digest(own) == _digest(_map(*mapped)) else None
        return None

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, int, str, int, str]]:
        text = os.fsdecode(_MAPS.read_bytes()) if _MAPS.exists() else ""
        found = re.findall(r"^(\w+)-(\w+) (\S+) (\w+) \S+ \d+ +(/(?!dev/shm/).*)$", text, re.MULTILINE)
        return [(int(low, 16), int(high, 16), flags, int(at, 16), file) for low, high, flags, at, file in found]

    def _write(self, library: str, memory: np.ndarray, holder: object) -> int:
        key = (library, memory.ctypes.data, memory.nbytes)
        if key not in self._written:
            self._written[key] = self.file.tell(), memory  # held, so that no other array gets its address
            self.file.write(memory.data)
            self.file.flush()
        place = self._written[key][0]
        self._holders.setdefault(place, set()).add(holder)
        return place


class Reader:
    """What one task has loaded. It is read and not mapped, since a file's pages are smaller than an array's."""

    def __init__(self) -> None:
        self.descriptor = -1
        self._watched: tuple[int, ...] = ()
        self._loaded: dict[int, Any] = {}
        self._digests: dict[int, int] = {}

    def forget(self, watched: tuple[int, ...]) -> None:
        self._loaded, self._digests, self._watched = {}, {}, watched

    def has_changed(self) -> bool:
        """Whether a watched array was written to since it was loaded, or since this was last asked."""
        before, self._digests = self._digests, {place: _digest(self._loaded[place]) for place in self._digests}
        return before != self._digests

    def load(self, place: int, size: int, allocate: Any) -> Any:
        if place not in self._loaded:
            memory = self._loaded[place] = allocate(size)
            for start in range(0, size, _MOST_READ):
                os.preadv(self.descriptor, [np.asarray(memory)[start : start + _MOST_READ].data], place + start)
            if place in self._watched:
                self._digests[place] = _digest(memory)
        return self._loaded[place]


reader = Reader()


def _digest(memory: Any) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(memory).data)


def _load_array(place: int, size: int, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, reader.load(place, size, lambda size: np.empty(size, np.uint8)), order=order)


def _load_storage(place: int, size: int, dtype: Any) -> Any:
    import torch

    memory = reader.load(place, size, lambda size: torch.empty(size, dtype=torch.uint8, device="cpu"))
    return torch.storage.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)


def _bounds(array: np.ndarray) -> tuple[int, int]:
    return getattr(np.lib, "array_utils", np).byte_bounds(array)  # NumPy 2 moved it


def _map(file: str, mode: Any, offset: int, size: int) -> np.memmap:
    return np.memmap(file, np.uint8, mode, offset, (size,))


def _map_array(mapped: tuple, kind: type, shape: tuple, dtype: np.dtype, start: int, strides: tuple) -> np.ndarray:
    memory = _map(*mapped)
    array = np.ndarray.__new__(kind, shape, dtype, memory, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(memory))
    return array


def _map_storage(mapped: tuple, dtype: Any) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the caller has had torch's warning of memory that is read-only
        storage = torch.from_numpy(_map(*mapped)).untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
