"""A variant that goes through torch.compile, and a record of what the compiler did with it."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from opstudy.errors import UsageError, require_choice
from opstudy.records import Compilation
from opstudy.spec import Function, Variant
from opstudy.system import clock, devices

_RECOMPILE_LIMIT = 256  # a Pool's shapes, and the variants of one function, all count toward dynamo's limit of 8
_LIMIT_REACHED = re.compile("(recompile|cache_size).limit", re.IGNORECASE)


def compiled(function: Function | Variant, *, paste: str = "", **options: Any) -> Variant:
    """Return a variant that runs under `torch.compile(**options)`. It is compiled afresh for each case, untimed.

    >>> variants = {"eager": gelu, "compiled": opstudy.compiled(gelu, mode="max-autotune")}
    """
    variant = function if isinstance(function, Variant) else Variant(function)
    if variant.function is None or variant.prepare:
        raise UsageError("compiled takes a function, a module, or a Variant that has no prepare step")
    if options:
        _require_options(options)
    compiler = Compiler(variant.function, {"dynamic": False} | options)
    return replace(variant, function=None, prepare=compiler, paste=paste or variant.paste)


def _require_options(options: dict[str, Any]) -> None:
    import torch

    _, *parameters = inspect.signature(torch.compile).parameters.values()
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):  # a plug-in may have wrapped it
        for name in options:
            require_choice("option of torch.compile", name, [parameter.name for parameter in parameters])
    if options.keys() & {"mode", "options"} and "backend" not in options:  # a back end may exist only in the worker
        try:
            torch.compile(lambda: None, **options)
        except RuntimeError as error:
            raise UsageError(f"torch.compile refuses these options: {str(error)[:300]}") from None


@dataclass(frozen=True)
class Compiler:
    """The prepare step of a compiled variant."""

    compiles: Function
    options: dict[str, Any]

    def __call__(self, *arguments: Any) -> Function:
        ready = self.start_afresh(arguments)
        output = ready(*arguments)  # compile now, under the longer time limit of a prepare step
        del output
        return ready

    def start_afresh(self, values: Iterable[Any]) -> Function:
        """Return the function, to be compiled by its first call for the device that holds `values`."""
        import torch

        torch.compiler.reset()  # or dynamo, after eight shapes, would silently run the function uncompiled
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        device = tensors[0].device if tensors else torch.device(devices.HOST)
        defaults = {} if "backend" in self.options else devices.compile_options(device)
        return torch.compile(self.compiles, **defaults | self.options)


class Compilations:
    """Records what dynamo does with the compiled variants of one case, by reading its counters."""

    def __init__(self) -> None:
        self._compiling_calls: dict[str, Callable[[], object]] = {}
        self._code: dict[str, object] = {}
        self._records: dict[str, Compilation] = {}
        self._latest_variant = ""
        self._is_paused = False
        self._abandoned_code: set[object] = set()  # dynamo gives up on code, and so on every variant that shares it

    def compile(self, name: str, function: Function, call: Callable[[], object]) -> float:
        """Compile a variant, and return the seconds that this took.

        `call` makes every call that will be timed, with its backward pass if there is one.
        """
        from torch._dynamo.utils import counters

        self._latest_variant = name
        self._code[name] = getattr(function, "__code__", type(function))
        graphs_before = _graphs()
        breaks_before = Counter(counters["graph_break"])
        start = clock.now()
        with _higher_limit():
            call()
        seconds = clock.now() - start
        breaks = Counter(counters["graph_break"]) - breaks_before
        reasons = dict.fromkeys(reason.strip().partition("\n")[0] for reason in breaks)
        self._compiling_calls[name] = call
        self._records[name] = Compilation(
            compile_seconds=seconds,
            graph_breaks=breaks.total(),
            graph_break_reasons="; ".join(reasons),
            recompiles=0,
            ran_eagerly=_graphs() == graphs_before,
        )
        return seconds

    def restore(self, name: str) -> None:
        """Compile a variant again, if a later variant's fresh start threw its compiled code away."""
        if name in self._compiling_calls and name != self._latest_variant:
            with _higher_limit():
                self._compiling_calls[name]()

    @contextlib.contextmanager
    def watch(self, name: str) -> Iterator[None]:
        """Record whether the calls made inside compile again, or reach the recompile limit."""
        graphs_before = _graphs()
        limits_before = _limits_reached()
        yield
        new_graphs = _graphs() - graphs_before
        if new_graphs and not self._is_paused:
            record = self._records[name]
            self._records[name] = replace(record, recompiles=record.recompiles + new_graphs)
        if _limits_reached() > limits_before:
            self._abandoned_code.add(self._code[name])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Count no recompiles inside. What is compiled for other inputs costs the timed calls nothing."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def record_of(self, name: str) -> Compilation | None:
        """Return what the compiler has done with a variant so far, or None if it is not a compiled one."""
        if name not in self._records:
            return None
        if self._code[name] in self._abandoned_code:
            return replace(self._records[name], ran_eagerly=True)
        return self._records[name]


def _higher_limit() -> Any:
    from torch._dynamo import config

    return config.patch(cache_size_limit=_RECOMPILE_LIMIT)


def _graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def _limits_reached() -> int:
    from torch._dynamo.utils import counters

    reasons = [*counters["unimplemented"].items(), *counters["graph_break"].items()]
    return sum(count for reason, count in reasons if _LIMIT_REACHED.search(reason))
