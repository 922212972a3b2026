"""A variant that goes through torch.compile, and a record of what the compiler did with it."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from opstudy.errors import UsageError, require_choice
from opstudy.spec import Function, Variant
from opstudy.system import clock, devices

_RECOMPILE_LIMIT = 256  # a Pool's shapes, and the variants of one function, all count toward dynamo's limit of 8
_LIMIT_REACHED = re.compile("(recompile|cache_size).limit", re.IGNORECASE)


def compiled(function: Function | Variant, *, paste: str = "", **options: Any) -> Variant:
    """A function or module under `torch.compile(**options)`, compiled afresh for each case. Compiling is not timed.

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

    _, *known = inspect.signature(torch.compile).parameters.values()
    if all(each.kind != each.VAR_KEYWORD for each in known):  # a vendor's plug-in may have wrapped it
        for name in options:
            require_choice("option of torch.compile", name, [each.name for each in known])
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
        """The function, to be compiled by its first call for the device that holds `values`."""
        import torch

        torch.compiler.reset()  # or dynamo, after eight shapes, would silently run the function uncompiled
        device = next((each.device for each in values if isinstance(each, torch.Tensor)), torch.device(devices.HOST))
        defaults = {} if "backend" in self.options else devices.compile_options(device)
        return torch.compile(self.compiles, **defaults | self.options)


class Compilations:
    """What dynamo does with the compiled variants of one case, read from its own counters."""

    def __init__(self) -> None:
        self._calls: dict[str, Callable[[], object]] = {}
        self._code: dict[str, object] = {}
        self._latest, self._is_paused = "", False
        self._facts: dict[str, dict[str, Any]] = {}
        self._given_up: set[object] = set()  # dynamo gives up on code, and so on every variant that shares it

    def compile(self, name: str, function: Function, call: Callable[[], object]) -> None:
        """`call` makes every call that will be timed, with its backward pass if there is one."""
        from torch._dynamo.utils import counters

        self._latest = name
        self._code[name] = getattr(function, "__code__", type(function))
        graphs, breaks = _graphs(), Counter(counters["graph_break"])
        start = clock.now()
        with _higher_limit():
            call()
        seconds, breaks = clock.now() - start, Counter(counters["graph_break"]) - breaks
        self._calls[name] = call
        self._facts[name] = {
            "compile_seconds": seconds,
            "graph_breaks": breaks.total(),
            "graph_break_reasons": "; ".join(dict.fromkeys(reason.strip().partition("\n")[0] for reason in breaks)),
            "ran_eagerly": _graphs() == graphs,
            "recompiles": 0,
        }

    def restore(self, name: str) -> None:
        """Compile again what a later variant's fresh start threw away."""
        if name in self._calls and name != self._latest:
            with _higher_limit():
                self._calls[name]()

    @contextlib.contextmanager
    def watch(self, name: str) -> Iterator[None]:
        """Notice if the calls made inside compile again, or reach the recompile limit."""
        graphs, limits = _graphs(), _limits_reached()
        yield
        self._facts[name]["recompiles"] += 0 if self._is_paused else _graphs() - graphs
        if _limits_reached() > limits:
            self._given_up.add(self._code[name])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is compiled for other inputs than the timed ones costs the timed calls nothing."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def facts(self, name: str) -> dict[str, Any]:
        if name not in self._facts:
            return {}
        return self._facts[name] | ({"ran_eagerly": True} if self._code[name] in self._given_up else {})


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
