"""Send functions from a notebook, script or test to a worker."""

import contextlib
import dis
import functools
import gc
import io
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from opstudy.errors import UsageError
from opstudy.sending import annotations, bulk, triton_kernels

Reduce = Callable[[Any], tuple | None]  # says how to pickle an object, or None to leave that to the pickler

_MACHINERY = ("__builtins__", "__loader__", "__spec__")
_MOST_YOUNG_OBJECTS = 10_000


def pack(value: object, what: str, data: bulk.Writer | None = None, reduce: Reduce | None = None) -> bytes:
    """Pickle a value for a worker. If that fails, raise UsageError, which calls the value `what`."""
    buffer = io.BytesIO()
    try:
        with contextlib.ExitStack() as cleanup, without_collections():
            Pickler(buffer, cleanup, data, reduce).dump(value)
    except (OSError, UsageError):
        raise
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to a worker ({type(error).__name__}: {error}). For torch.compile, use "
            "opstudy.compiled(fn). Build custom ops and open resources in the worker, with Variant(prepare=...)"
        ) from error
    return buffer.getvalue()


def unpack(pickled: bytes) -> Any:
    with without_collections():
        return pickle.loads(pickled)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector, which takes most of the time of making many small objects that all stay alive."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MOST_YOUNG_OBJECTS:
                gc.collect(1)  # now, or the collections that age them could fall in a timed block
            gc.enable()


class Pickler(cloudpickle.Pickler):
    """cloudpickle's pickler, extended to what it refuses or gets wrong. Large arrays go to `data`, if it is given."""

    def __init__(
        self, file: Any, cleanup: contextlib.ExitStack, data: bulk.Writer | None = None, reduce: Reduce | None = None
    ) -> None:
        super().__init__(file)
        self._reduce = reduce
        self._cleanup = cleanup
        self._data = data
        self._identity = object()  # tells `data` which pickle refers to an array, without keeping the pickler alive
        self._ordinary_classes: set[type] = set()  # whose objects need none of the extensions

    def reducer_override(self, value: Any) -> Any:
        reduced = self._reduce(value) if self._reduce else None
        if not reduced and type(value) in self._ordinary_classes:
            return NotImplemented
        if not reduced and self._data:
            reduced = self._data.reduce(value, holder=self._identity)
        reduced = reduced or _reduce_module(value) or _reduce_library_object(value) or annotations.reduce_to_name(value)
        if reduced:
            return reduced
        if type(value) is CodeType:
            _, fields = self.dispatch_table[CodeType](value)
            return _code_in_file, (fields, value.co_filename)
        if type(value) is FunctionType:
            return self._reduce_function(value)
        if isinstance(value, type):
            self._send_by_value_if_needed(value.__module__)
        elif not _may_differ_from_its_kind(value):
            self._ordinary_classes.add(type(value))
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        _require_imports_from_its_copy(function)
        self._send_by_value_if_needed(function.__module__)
        with annotations.made_readable(function):
            reduced = super().reducer_override(function)
        if isinstance(reduced, tuple):
            # Its globals are a copy. Under their module's name, dynamo would look for them in a module that lacks them.
            function_globals = reduced[1][1]
            function_globals.pop("__name__", None)
        return reduced

    def _send_by_value_if_needed(self, name: str) -> None:
        """Have cloudpickle send a module's functions and classes whole, if a worker could not import it."""
        module = sys.modules.get(name)
        if module and not is_importable(name) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


def _may_differ_from_its_kind(value: Any) -> bool:
    """Return whether an extension that passed over this value may still apply to another of its class."""
    kind = type(value)
    return issubclass(kind, np.ndarray | ModuleType) or kind.__module__ in ("typing", "torch.storage")


def _reduce_module(value: Any) -> tuple | None:
    if not isinstance(value, ModuleType):
        return None
    if type(value) is not ModuleType:  # such as torch.ops and torch.backends.cudnn, which cloudpickle refuses
        return pkgutil.resolve_name, (value.__name__,)
    if not _is_found_again(value):
        contents = {name: item for name, item in vars(value).items() if name not in _MACHINERY}
        return ModuleType, (value.__name__,), contents
    return None


def _reduce_library_object(value: Any) -> tuple | None:
    """Return how to pickle one of torch's operators, an array with gaps, or a Triton kernel."""
    kind = type(value)
    if kind.__module__ == "torch._ops" and kind.__name__.endswith(("OpOverload", "OpOverloadPacket")):
        return pkgutil.resolve_name, (f"torch:ops.{value}",)
    if kind is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
        return strided_array, (value.copy(), value.strides)
    if triton_kernels.is_kernel(value):
        return _reduce_to_name(value, value.fn) or triton_kernels.reduce_kernel(value)
    if triton_kernels.is_autotuner(value):
        return _reduce_to_name(value, value.base_fn) or triton_kernels.reduce_autotuner(value)
    return None


def _is_found_again(module: ModuleType) -> bool:
    """Return whether importing a module's name gives that module. For an earlier copy of a package it does not."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or module.__name__ == "__main__":
        return True
    return sys.modules.get(module.__name__) is module and is_importable(module.__name__)


def _require_imports_from_its_copy(function: FunctionType) -> None:
    """Refuse a function from an earlier copy of a package, if an import inside it would find the later copy."""
    name = function.__globals__.get("__name__", "")
    file = function.__globals__.get("__file__")
    current = sys.modules.get(name)
    if not file or not current or vars(current) is function.__globals__ or name == "__main__":
        return
    package = name.partition(".")[0]
    instructions = list(dis.get_instructions(function))
    # The level of a relative import is loaded two instructions before the import itself.
    for level, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname == "IMPORT_NAME" and (level.argval or instruction.argval.partition(".")[0] == package):
            raise UsageError(
                f"{function.__name__} comes from {file}, but what it imports inside itself would come from beside "
                f"{current.__file__}. Give the two copies different names, or use Variant(revision=...)"
            )


def is_importable(module: str) -> bool:
    """Return whether a new process would find a module. pytest, for one, loads some straight from their files."""
    return _is_importable(module, tuple(map(os.path.abspath, sys.path)))


@functools.cache
def _is_importable(module: str, _folders: tuple[str, ...]) -> bool:
    package = module.partition(".")[0]
    return package == "__main__" or any(finder.find_spec(package, None) for finder in sys.meta_path)


def _reduce_to_name(wrapper: object, function: FunctionType) -> tuple | None:
    """Return how to pickle what a decorator made of a function by its name, if a new process would find it there."""
    module, name = function.__module__, function.__qualname__
    is_there = getattr(sys.modules.get(module), name, None) is wrapper
    if is_there and module != "__main__" and is_importable(module):
        return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def _code_in_file(fields: tuple, file: str) -> CodeType:
    """Rebuild code with the name of its file, which cloudpickle drops and a traceback needs."""
    return CodeType(*fields).replace(co_filename=file)


def strided_array(values: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """Copy values into an array with these strides. Pickle closes a view's gaps, which may be what is measured."""
    reaches = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + values.itemsize, np.uint8)
    view = np.ndarray(values.shape, values.dtype, memory, -sum(min(reach, 0) for reach in reaches), strides)
    view[...] = values
    return view
