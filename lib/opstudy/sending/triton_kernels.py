"""Pickle Triton's kernels. One holds a lock and compiled code, and is compiled from its source text."""

import ast
import copyreg
import inspect
import linecache
import sys
import textwrap
from typing import Any

import xxhash

_KERNELS = {"JITFunction", "ConstexprFunction", "InterpretedFunction"}
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
# What tuning leaves behind. A worker tunes for itself, so its result does not depend on which cells were run before.
_TUNING_RESULTS = {"best_config", "bench_time", "configs_timings", "do_bench", "nargs", "restore_copies"}


def is_kernel(value: object) -> bool:
    return bool(_triton_classes(value) & _KERNELS)


def is_autotuner(value: object) -> bool:
    return "Autotuner" in _triton_classes(value)


def reduce_kernel(kernel: Any) -> tuple:
    """Its source, with the helpers, constants and modules that the source names."""
    function = kernel.fn
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
    own_names = {definition.name, *function.__code__.co_varnames, *function.__code__.co_cellvars}
    names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)} - own_names
    names |= {name for name, value in scope.items() if value is sys.modules["triton.language"]}  # for the interpreter
    used = {name: scope[name] for name in sorted(names & scope.keys())}
    options = {name: value for name in _JIT_OPTIONS if (value := getattr(kernel, name, None))}
    return _build_kernel, (type(kernel), definition.name, ast.unparse(definition) + "\n", used, options)


def reduce_autotuner(autotuner: Any) -> tuple:
    state = {name: value for name, value in vars(autotuner).items() if name not in _TUNING_RESULTS}
    return copyreg.__newobj__, (type(autotuner),), state | {"cache": {}}  # type: ignore[attr-defined]


def _triton_classes(value: object) -> set[str]:
    """By name, so that nobody imports Triton who has no kernel."""
    return {kind.__name__ for kind in type(value).__mro__ if str(kind.__module__).startswith("triton.")}


def _build_kernel(kind: type, name: str, source: str, used: dict[str, Any], options: dict[str, Any]) -> Any:
    file = f"<kernel {name} {xxhash.xxh3_64_hexdigest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # where Triton will look
    scope = {"__name__": "__main__", **used}
    exec(compile(source, file, "exec"), scope)
    scope[name] = kind(scope[name], **options)
    return scope[name]
