"""Compile kernels with Numba, and cache them on disk."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache

from ._target import VECTOR_BITS

# task(begin, end, arguments) processes the items from begin to end. PyTorch's thread pool calls this signature.
_TASK = types.void(types.int64, types.int64, types.CPointer(types.int64))
_HELPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}


def _source_digest() -> str:
    """Return a short hash of all the source files of the kernels."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


_SOURCE_DIGEST = _source_digest()


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a helper that only compiled code calls, and that is copied into each of its callers."""
    return numba.njit(forceinline=True, **_HELPER_OPTIONS)(function)


def shared(function: Callable[..., Any]) -> Any:
    """Mark a helper that is too large to copy into each of its callers."""
    return numba.njit(**_HELPER_OPTIONS)(function)


def compile_task(task: Callable[..., None], *specialisation: object) -> Any:
    """Compile `task`, or load it from disk. `specialisation`, such as a dtype, tells apart a function's closures."""
    compiler = functools.partial(numba.cfunc, _TASK, error_model="numpy")
    return _compile(compiler, task, specialisation)


def compile_builtin(function: Callable[..., Any], signature: Any, nogil: bool) -> Callable[..., Any]:
    """Compile `function` for Python to call, with no dispatch on types."""
    compiler = functools.partial(numba.njit, signature, nogil=nogil)
    return _compile(compiler, function, ()).get_overload(signature)


def _compile(compiler: Callable[..., Any], function: Callable[..., Any], specialisation: tuple[object, ...]) -> Any:
    # Numba names cache files after the function, and watches only the file that defines it. The digest covers the
    # helpers' files. The specialisation keeps two processes that compile different dtypes out of each other's files.
    name_parts = (function.__name__, *specialisation, VECTOR_BITS, _SOURCE_DIGEST)
    function.__qualname__ = "_".join(map(str, name_parts))
    try:
        return _compile_with_cache(compiler(cache=True), function)
    except (RuntimeError, OSError):  # no cache folder can be written
        return compiler()(function)


def _compile_with_cache(compile_cached: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return compile_cached(function)
    except (EOFError, pickle.UnpicklingError):  # a crash or a full disk left a cache file empty or cut short
        FunctionCache(function).flush()
        return compile_cached(function)
