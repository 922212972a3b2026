"""Send an array that maps a file as a place in that file, so that the worker maps it too."""

import bisect
import ctypes
import functools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from opstudy.system.memory_map import FileMapping, file_mappings

_Mode = Literal["r", "r+", "c"]  # NumPy's names for read-only, shared and copy-on-write


@dataclass(frozen=True)
class _Region:
    """The part of a file that some memory maps."""

    file: str
    mode: _Mode
    offset: int
    size: int

    def map(self) -> np.memmap:
        return np.memmap(self.file, np.uint8, self.mode, self.offset, (self.size,))


class MappedFiles:
    """The files that this process maps."""

    def reduce_array(self, array: np.ndarray) -> tuple | None:
        """Return how to pickle an array that maps a file, or None if it does not."""
        start, end = getattr(np.lib, "array_utils", np).byte_bounds(array)  # NumPy 2 moved it
        region = self._region_at(start, end)
        if region is None:
            return None
        first_item = array.ctypes.data - start
        return _map_array, (region, type(array), array.shape, array.dtype, first_item, array.strides)

    def reduce_storage(self, storage: Any, dtype: Any) -> tuple | None:
        """Return how to pickle a tensor's untyped storage that maps a file, or None if it does not."""
        region = self._region_at(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        if region is None:
            return None
        return _map_storage, (region, dtype)

    def _region_at(self, start: int, end: int) -> _Region | None:
        after = bisect.bisect(self._mappings, start, key=lambda mapping: mapping.start)
        for mapping in self._mappings[after - 1 : after]:
            if mapping.start <= start < end <= mapping.end and Path(mapping.file).is_file():
                offset = mapping.offset + start - mapping.start
                region = _Region(mapping.file, _mode(mapping.permissions), offset, end - start)
                if region.mode == "c" and _differs_from_file(start, region):  # it is private, and was written to
                    return None
                return region
        return None

    @functools.cached_property
    def _mappings(self) -> list[FileMapping]:
        return [mapping for mapping in file_mappings() if not mapping.file.startswith("/dev/shm/")]


def digest(memory: Any) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(memory).data)


def _mode(permissions: str) -> _Mode:
    """Turn Linux's permissions of a mapping, such as "rw-p", into NumPy's mode."""
    if "w" not in permissions:
        return "r"
    return "r+" if "s" in permissions else "c"


def _differs_from_file(address: int, region: _Region) -> bool:
    memory = (ctypes.c_uint8 * region.size).from_address(address)
    return digest(memory) != digest(region.map())


def _map_array(
    region: _Region, array_type: type, shape: tuple, dtype: np.dtype, first_item: int, strides: tuple
) -> np.ndarray:
    memory = region.map()
    array = np.ndarray.__new__(array_type, shape, dtype, memory, first_item, strides)
    if array_type is np.memmap:
        vars(array).update(vars(memory))  # its filename, offset and mode
    return array


def _map_storage(region: _Region, dtype: Any) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the caller has already had torch's warning about read-only memory
        storage = torch.from_numpy(region.map()).untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
