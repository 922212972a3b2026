"""Fill new memory with NaN, so that an output shows where it was never written."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from opstudy.calling import trees

_M_PERTURB = -6  # glibc's option that fills each new block with the complement of a byte
_ALL_BITS_SET = 0x100  # its low byte is zero, and all bits set is NaN in every float
_LARGEST_CACHED_BLOCK = 1024  # NumPy and glibc keep up to seven freed blocks of each size below this
_CACHED_BLOCKS = 14

_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextlib.contextmanager
def filled_with_nan(like: Any) -> Iterator[None]:
    """Fill what torch allocates on any device, and with glibc, what any library does. `like` is the output to come."""
    with contextlib.ExitStack() as stack:
        torch = sys.modules.get("torch")
        if torch and not torch.are_deterministic_algorithms_enabled():
            # In this mode `torch.empty` gives NaN. The public switch takes a second to import the compiler.
            torch._C._set_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch._C._set_deterministic_algorithms, False)
        _mallopt(_M_PERTURB, _ALL_BITS_SET)
        stack.callback(_mallopt, _M_PERTURB, 0)
        _overwrite_cached_blocks(like)
        yield


def _overwrite_cached_blocks(like: Any) -> None:
    """Small blocks are reused as they were left, and may hold the right answer from an earlier call."""
    for leaf in trees.leaves(like):
        if isinstance(leaf, np.ndarray) and leaf.nbytes < _LARGEST_CACHED_BLOCK:
            blocks = [np.full(leaf.nbytes, 255, np.uint8) for _ in range(_CACHED_BLOCKS)]
            del blocks
