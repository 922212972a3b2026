"""Allocate the kernels' outputs."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

# glibc maps a block this large afresh on every call, and faulting it in 4 KiB at a time outlasts the kernel.
# Smaller blocks are recycled, and advice about them would outlive the tensor.
_FRESH_BYTES = 32 << 20
_ASK_FOR_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("OPSTUDY_HUGE_PAGES") != "0"

if _ASK_FOR_HUGE_PAGES:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def new_output(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialised tensor shaped as the contiguous `like`. A large one asks for huge pages, as in NumPy."""
    out = torch.empty_like(like) if dtype is None else torch.empty_like(like, dtype=dtype)
    return _with_huge_pages(out)


@functools.lru_cache(maxsize=1024)
def output_maker(shape: torch.Size, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Return a function that allocates an output of this shape on the CPU.

    It allocates as torch.compile's code does, in under half the time of `new_output`.
    """
    strides = tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
    allocate = functools.partial(_empty_strided_cpu, tuple(shape), strides, dtype)
    if shape.numel() * dtype.itemsize < _FRESH_BYTES:
        return allocate
    return lambda: _with_huge_pages(allocate())


def _with_huge_pages(out: Tensor) -> Tensor:
    if out.nbytes >= _FRESH_BYTES and _ASK_FOR_HUGE_PAGES and out.is_cpu:
        bytes_to_page = -out.data_ptr() % mmap.PAGESIZE  # the advice must start at the edge of a page
        # A refusal is harmless, so the result is ignored.
        _madvise(out.data_ptr() + bytes_to_page, out.nbytes - bytes_to_page, mmap.MADV_HUGEPAGE)
    return out
