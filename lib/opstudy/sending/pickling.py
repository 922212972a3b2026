"""Send functions from a notebook, script or test to a worker."""

import contextlib
import dis
import functools
import io
import os
import pkgutil
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from opstudy.errors import UsageError
from opstudy.job import PackedVariant
from opstudy.revisions import repository as revisions
from opstudy.sending import bulk, triton_kernels
from opstudy.spec import Variant
from opstudy.system.compiling import Compiler
from opstudy.workers import other_python

_MACHINERY = ("__builtins__", "__loader__", "__spec__")


def pack(value: object, what: str, data: bulk.Writer | None = None) -> bytes:
    buffer = io.BytesIO()
    try:
        with contextlib.ExitStack() as cleanup:
            Pickler(buffer, cleanup, data).dump(value)
    except (OSError, UsageError):
        raise
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to a worker ({type(error).__name__}: {error}). For torch.compile, use "
            "opstudy.compiled(fn). Build custom ops and open resources in the worker, with Variant(prepare=...)"
        ) from error
    return buffer.getvalue()


def pack_variant(name: str, variant: Variant, send: Callable[[object, str], bytes]) -> PackedVariant:
    what = f"variant {name!r}"
    variant, earlier = revisions.resolved(variant) if variant.revision else (variant, None)
    changes = "custom operators" if earlier and revisions.defines_operators(earlier.repository) else ""
    return PackedVariant(
        function=send(variant.function, what),
        prepare=send(variant.prepare, what) if variant.prepare else None,
        memory=send(variant.memory, what) if variant.memory else None,
        probe=send(variant.probe, what) if variant.probe else None,
        needs=tuple(variant.needs),
        devices=tuple(variant.devices),
        isolated=variant.isolated or bool(changes),
        env={key: None if value is None else str(value) for key, value in variant.env.items()},
        python=other_python.require(variant.python) if variant.python else "",
        mutates=bool(variant.mutates),
        autocast=variant.autocast or "",
        tolerance=variant.tolerance or 0.0,
        compiles=isinstance(variant.prepare, Compiler),
        changes=changes,
        repository=str(earlier.repository) if earlier else "",
        revision=earlier.commit if earlier else "",
    )


class Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, cleanup: contextlib.ExitStack, data: bulk.Writer | None = None) -> None:
        super().__init__(file)
        self._cleanup, self._data = cleanup, data

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if self._data and (reduced := self._data.reduce(value, holder=self._cleanup)):
            return reduced
        # torch.ops, torch.backends.cudnn and their like are module subclasses, which cloudpickle refuses.
        if isinstance(value, ModuleType) and kind is not ModuleType:
            return pkgutil.resolve_name, (value.__name__,)
        if kind is ModuleType and not _is_found_again(value):
            return ModuleType, (value.__name__,), {k: v for k, v in vars(value).items() if k not in _MACHINERY}
        if kind is FunctionType:
            _require_own_imports(value)
        if kind.__module__ == "torch._ops" and kind.__name__.endswith(("OpOverload", "OpOverloadPacket")):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if kind is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            return strided_array, (value.copy(), value.strides)
        if triton_kernels.is_kernel(value):
            name = _importable_name(value, value.fn)
            return (pkgutil.resolve_name, (name,)) if name else triton_kernels.reduce_kernel(value)
        if triton_kernels.is_autotuner(value):
            name = _importable_name(value, value.base_fn)
            return (pkgutil.resolve_name, (name,)) if name else triton_kernels.reduce_autotuner(value)
        if kind is CodeType:
            _, fields = self.dispatch_table[CodeType](value)
            return _code_in_file, (fields, value.co_filename)
        if isinstance(value, FunctionType | type):
            self._send_by_value_if_needed(value.__module__)
        reduced = super().reducer_override(value)
        if kind is FunctionType and isinstance(reduced, tuple):
            # Its globals are a copy. Under their module's name, dynamo would look for them in a module that lacks them.
            reduced[1][1].pop("__name__", None)
        return reduced

    def _send_by_value_if_needed(self, name: str) -> None:
        module = sys.modules.get(name)
        if module and not _importable(name, _search_path()) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


def _is_found_again(module: ModuleType) -> bool:
    """An earlier copy of a package is no longer what its name imports, so it travels whole."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or module.__name__ == "__main__":
        return True
    return sys.modules.get(module.__name__) is module and _importable(module.__name__, _search_path())


def _require_own_imports(function: FunctionType) -> None:
    """An import inside a function of an earlier copy of a package would find the later copy."""
    name, file = function.__globals__.get("__name__", ""), function.__globals__.get("__file__")
    now = sys.modules.get(name)
    if not file or not now or vars(now) is function.__globals__ or name == "__main__":
        return
    package = name.partition(".")[0]
    for before, _, step in zip(*(list(dis.get_instructions(function))[start:] for start in range(3)), strict=False):
        if step.opname == "IMPORT_NAME" and (before.argval or step.argval.partition(".")[0] == package):
            raise UsageError(
                f"{function.__name__} comes from {file}, but what it imports inside itself would come from beside "
                f"{now.__file__}. Give the two copies different names, or use Variant(revision=...)"
            )


def _search_path() -> tuple[str, ...]:
    return tuple(map(os.path.abspath, sys.path))


@functools.cache
def _importable(module: str, _folders: tuple[str, ...]) -> bool:
    """Whether a new process would find a module. pytest, for one, loads some straight from their files."""
    package = module.partition(".")[0]
    return package == "__main__" or any(finder.find_spec(package, None) for finder in sys.meta_path)


def _importable_name(wrapper: object, function: FunctionType) -> str:
    """Where a new process would find what a decorator made of a function; empty if nowhere."""
    module, name = function.__module__, function.__qualname__
    is_there = getattr(sys.modules.get(module), name, None) is wrapper
    return f"{module}:{name}" if is_there and module != "__main__" and _importable(module, _search_path()) else ""


def _code_in_file(fields: tuple, file: str) -> CodeType:
    """cloudpickle drops the name of a function's file, which a traceback needs."""
    return CodeType(*fields).replace(co_filename=file)


def strided_array(values: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """Pickle closes up a view's gaps, and the gaps may be what is being measured."""
    reaches = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + values.itemsize, np.uint8)
    view = np.ndarray(values.shape, values.dtype, memory, -sum(min(reach, 0) for reach in reaches), strides)
    view[...] = values
    return view
