"""Pickle Triton's kernels as their source text.

A kernel holds a lock and compiled code, which cannot be pickled, and Triton compiles it from its source.
"""

import ast
import copyreg
import inspect
import linecache
import sys
import textwrap
from types import FunctionType
from typing import Any

import xxhash

_KERNEL_CLASSES = {"JITFunction", "ConstexprFunction", "InterpretedFunction"}
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
# What tuning leaves behind. A worker tunes for itself, so its result does not depend on which cells were run before.
_TUNING_RESULTS = {"best_config", "bench_time", "configs_timings", "do_bench", "nargs", "restore_copies"}


def is_kernel(value: object) -> bool:
    return bool(_triton_classes(value) & _KERNEL_CLASSES)


def is_autotuner(value: object) -> bool:
    return "Autotuner" in _triton_classes(value)


def reduce_kernel(kernel: Any) -> tuple:
    """Return how to pickle a kernel: as its source, with the helpers, constants and modules that the source names."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kernel.fn))).body
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    source = ast.unparse(definition) + "\n"
    options = {name: getattr(kernel, name) for name in _JIT_OPTIONS if getattr(kernel, name, None)}
    return _build_kernel, (type(kernel), definition.name, source, _outside_values(kernel.fn, definition), options)


def reduce_autotuner(autotuner: Any) -> tuple:
    """Return how to pickle an autotuner, as it was before it tuned anything."""
    state = {name: value for name, value in vars(autotuner).items() if name not in _TUNING_RESULTS}
    state["cache"] = {}
    return copyreg.__newobj__, (type(autotuner),), state  # type: ignore[attr-defined]


def _outside_values(function: FunctionType, definition: ast.FunctionDef) -> dict[str, Any]:
    """Return the globals and closure variables that a kernel's definition uses, by name."""
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    mentioned = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    local_names = {definition.name, *function.__code__.co_varnames, *function.__code__.co_cellvars}
    # Triton's interpreter looks for the language module among the globals, whether or not the kernel mentions it.
    language_names = {name for name, value in scope.items() if value is sys.modules["triton.language"]}
    needed = (mentioned - local_names) | language_names
    return {name: scope[name] for name in sorted(needed & scope.keys())}


def _triton_classes(value: object) -> set[str]:
    """Return the names of Triton's classes that a value is an instance of. Going by names needs no import of Triton."""
    return {base.__name__ for base in type(value).__mro__ if str(base.__module__).startswith("triton.")}


def _build_kernel(
    kernel_class: type, name: str, source: str, outside_values: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Define a kernel from its source, in the process that unpickles it."""
    file = f"<kernel {name} {xxhash.xxh3_64_hexdigest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # where Triton will look
    scope = {"__name__": "__main__", **outside_values}
    exec(compile(source, file, "exec"), scope)
    scope[name] = kernel_class(scope[name], **options)
    return scope[name]
