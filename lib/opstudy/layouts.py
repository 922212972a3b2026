"""`compare_layouts`: the same function on the same values, stored in other orders.

A conversion is a line of Python. The worker runs that very line, so what the answer tells a reader to paste is what
was measured.
"""

import dataclasses
import functools
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from opstudy import comparison, store
from opstudy.analysis.intervals import BAND, Estimate
from opstudy.calling import arrays, calls, trees
from opstudy.calling.arrays import is_module
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.show import wording
from opstudy.spec import Function, Pool, Variant

AS_GIVEN, TOGETHER = "as given", "together"
_LEAST_VALUES = 1024  # fewer lie in the first cache, whatever their order
_seconds: dict[str, float] = {}  # in a worker, what each conversion's code took

Assignment = Callable[[str], str]  # an expression -> the line that stores it in one place


@dataclass(frozen=True)
class Conversion:
    argument: str
    place: str  # the argument, or an expression for something inside it
    order: str
    line: str

    @property
    def name(self) -> str:
        return f"{self.place}, {self.order}"


@comparison.interruptible
def compare_layouts(function: Function | Variant, *arguments: Any, **options: Any) -> Results:
    """Time a function on its arguments as given, and with each large array in its other orders.

    `options` are those of `compare`. docs/your-code.md explains the answer.

    >>> compare_layouts(lambda table, rows: table.take(rows, axis=0), frame.to_numpy(), rows, threads=1)
    """
    return search(comparison.compare, function, arguments, {"experiment": "layouts"} | options)


def search(compare: Callable[..., Results], function: Any, arguments: tuple, options: dict[str, Any]) -> Results:
    """Convert one array at a time. If several gain, measure again with their best orders together."""
    if taken := [name for name in ("setup", "cases", "op") if name in options]:
        raise UsageError(f"compare_layouts takes the arguments themselves, so it cannot take {taken[0]}")
    given = function if isinstance(function, Variant) else Variant(function)
    if given.function is None or given.prepare:
        raise UsageError("compare_layouts takes a function, a module, or a Variant that has no prepare step")
    names = [calls.argument_name(given.function, place).replace(" ", "_") for place in range(len(arguments))]
    if is_module(given.function):
        names, arguments = ["model", *names], (given.function, *arguments)
        given = replace(given, function=_call)
    named = dict(zip(names, arguments, strict=True))
    singles = {each.name: each for each in conversions(named)}
    if not singles:
        raise UsageError(f"no argument holds an array or tensor of {_LEAST_VALUES:,} values in two dims or more")
    plans = {name: [each] for name, each in singles.items()}

    def measure() -> Results:
        variants = {name: converted(given, names, plan) for name, plan in plans.items()}
        return compare({AS_GIVEN: given} | variants, setup=lambda: arguments, **options)

    results = measure()
    winners = {singles[name].place: singles[name] for name in _faster(results).variant}
    if len(winners) > 1:
        plans[TOGETHER] = list(winners.values())
        results = measure()
    answer = store.build_tables(results.summary.study.iloc[0], "", {}, {"conclusion": _answer(results, plans)})
    return Results(store.concatenate([results.tables, answer]))


def conversions(arguments: Mapping[str, Any]) -> list[Conversion]:
    """Each other order of each large array, and of each module's weights, in these named arguments."""
    return [
        Conversion(name, place, order, line)
        for name, argument in arguments.items()
        for place, value, assign in _places(name, argument, f"{name} = {{}}".format, set())
        for order, line in (_module_lines(place, value) if is_module(value) else _array_lines(place, value, assign))
    ]


def converted(given: Variant, names: Sequence[str], plan: Sequence[Conversion]) -> Variant:
    """The variant, with these conversions as its untimed first step."""
    code = "\n".join(each.line for each in plan)
    prepare = functools.partial(_convert, names, [each.argument for each in plan], code)
    probe = functools.partial(_reading, code, given.probe)
    return replace(given, prepare=prepare, probe=probe, paste=code, advice=_advice(plan))


def _convert(names: Sequence[str], changed: Sequence[str], code: str, *arguments: Any) -> tuple:
    """The other variants keep their arguments, so a line that reaches inside one runs on a copy."""
    named = dict(zip(names, arguments, strict=True))
    if not all(_is_array(named[name]) for name in changed):
        named = trees.rebuilt(named, lambda leaf: leaf[...] if _is_array(leaf) else leaf)  # on the same memory
    scope = {"np": np, "torch": sys.modules.get("torch"), "dataclasses": dataclasses} | named
    start = time.perf_counter()
    exec(code, scope)
    _seconds[code] = time.perf_counter() - start
    return tuple(scope[name] for name in names)


def _reading(code: str, probe: Function | None, *arguments: Any) -> dict[str, Any]:
    return (probe(*arguments) if probe else {}) | {"converting_seconds": _seconds[code]}


def _places(place: str, value: Any, assign: Assignment, seen: set[int]) -> Iterator[tuple[str, Any, Assignment]]:
    """Each array and module inside a value. Unlike the walk that checks, it must know how to write to each place."""
    if _is_array(value) or is_module(value):
        yield place, value, assign
        return
    if id(value) in seen or callable(value) or inspect.ismodule(value) or isinstance(value, Pool):
        return
    seen.add(id(value))
    is_frozen = dataclasses.is_dataclass(value) and vars(type(value))["__dataclass_params__"].frozen
    children: list[tuple[str, Any, str]]  # its expression, its value, and what rebuilds a parent that cannot change
    if isinstance(value, Mapping | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        children = [(f"{place}[{key!r}]", item, "") for key, item in items if isinstance(key, str | int)]
    elif hasattr(value, "_asdict"):
        children = [(f"{place}.{key}", item, f"{place}._replace({key}=…)") for key, item in value._asdict().items()]
    elif isinstance(value, tuple):
        children = [(f"{place}[{i}]", x, f"(*{place}[:{i}], …, *{place}[{i + 1}:])") for i, x in enumerate(value)]
    else:
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        attributes: dict[str, Any] = getattr(value, "__dict__", {})
        keys = [key for key in fields or attributes if not key.startswith("_")]
        rebuilt = f"dataclasses.replace({place}, %s=…)"
        children = [(f"{place}.{key}", getattr(value, key), rebuilt.replace("%s", key) * is_frozen) for key in keys]
    for inner, item, rebuilt in children:
        yield from _places(inner, item, functools.partial(_assignment, inner, rebuilt, assign), seen)


def _assignment(place: str, rebuilt: str, assign_parent: Assignment, expression: str) -> str:
    return assign_parent(rebuilt.replace("…", expression)) if rebuilt else f"{place} = {expression}"


def _array_lines(x: str, array: Any, assign: Assignment) -> Iterator[tuple[str, str]]:
    if math.prod(array.shape) < _LEAST_VALUES or sum(size > 1 for size in array.shape) < 2:
        return
    dims = list(range(array.ndim))
    reverse = ", ".join(map(str, dims[::-1]))
    channels_last = "torch.channels_last" + "_3d" * (array.ndim == 5)
    orders = {  # the dims from the slowest to the fastest, the conversion of an array, and that of a tensor
        "C order": (dims, f"np.ascontiguousarray({x})", f"{x}.contiguous()"),
        "Fortran order": (
            dims[::-1],
            f"np.asfortranarray({x})",
            f"{x}.T.contiguous().T" if array.ndim == 2 else f"{x}.permute({reverse}).contiguous().permute({reverse})",
        ),
        "last two dims swapped": (
            [*dims[:-2], dims[-1], dims[-2]],
            f"np.ascontiguousarray({x}.swapaxes(-1, -2)).swapaxes(-1, -2)",
            f"{x}.mT.contiguous().mT",
        ),
    }
    if array.ndim in (4, 5):
        orders["channels_last"] = (
            [0, *dims[2:], 1],
            f"np.moveaxis(np.ascontiguousarray(np.moveaxis({x}, 1, -1)), -1, 1)",
            f"{x}.contiguous(memory_format={channels_last})",
        )
    tried = set()
    for order, (permutation, of_array, of_tensor) in orders.items():
        distinct = tuple(dim for dim in permutation if array.shape[dim] > 1)
        if distinct not in tried and not _is_stored_as(array, permutation):
            yield order, assign(of_array if isinstance(array, np.ndarray) else of_tensor)
        tried.add(distinct)


def _module_lines(module: str, value: Any) -> Iterator[tuple[str, str]]:
    """A module's weights change together, since a network has hundreds."""
    weights = [weight for weight in value.parameters() if weight.numel() >= _LEAST_VALUES]
    each = f"for weight in {module}.parameters():\n    weight.data = "
    if not all(weight.is_contiguous() for weight in weights):
        yield "C order", f"{each}weight.data.contiguous()"
    if any(weight.ndim == 2 and not _is_stored_as(weight, [1, 0]) for weight in weights):
        yield "Fortran order", f"{each}weight.data.T.contiguous().T if weight.ndim == 2 else weight.data"
    for ndim, order in {4: "channels_last", 5: "channels_last_3d"}.items():
        if any(weight.ndim == ndim and not _is_stored_as(weight, [0, *range(2, ndim), 1]) for weight in weights):
            yield order, f"{module}.to(memory_format=torch.{order})"


def _is_stored_as(array: Any, dims: list[int]) -> bool:
    if isinstance(array, np.ndarray):
        return array.transpose(dims).flags.c_contiguous
    return array.permute(dims).is_contiguous()


def _faster(results: Results) -> pd.DataFrame:
    """The rows of the conversions that clearly gain and passed every check. The fastest is the last."""
    (experiment,) = results.experiments
    rows, excluded = experiment.rows, experiment.failed_variants | experiment.unchecked_variants
    return rows[(rows.verdict == "faster") & ~rows.variant.isin(excluded)].sort_values("speedup")


def _answer(results: Results, plans: Mapping[str, Sequence[Conversion]]) -> str:
    (experiment,), faster = results.experiments, _faster(results)
    rows, baseline = experiment.rows, experiment.rows.iloc[0]
    if baseline.status != "ok":
        return f"No order can be advised: as given, the status is {baseline.status} ({baseline.message})."
    if faster.empty and (withheld := rows.reason_withheld.max()):
        return f"This run cannot tell whether another order is faster ({withheld})."
    if faster.empty:
        still_open = wording.named(rows.variant[(rows.verdict == "unclear") & (rows.speedup > BAND)])
        doubt = f" It is still open for {still_open}." if still_open else ""
        return f"Keep the arguments as they are: no other order is clearly faster.{doubt}"
    best = faster.iloc[-1]
    plan = plans[best.variant]
    # The whole prepare step has our copy in it too, but only its time waits for an accelerator.
    own = results.readings.query("variant == @best.variant and case == @best.case")
    converting = (
        own.probe_converting_seconds.median() if experiment.provenance.device == "cpu" else best.prepare_seconds
    )
    count = wording.counted(math.ceil(converting / (best.over_seconds - best.seconds)), "call")
    place = "" if best["case"] == "{}" else f" on {wording.threads([int(best.threads)])}"
    return (
        f"{_advice(plan)}: the call is {wording.ratio(Estimate.of(best, 'speedup'))} as fast{place}. "
        f"Converting takes {wording.seconds(converting)}, which pays for itself after {count}."
        + "".join(f"\n    {line}" for each in plan for line in each.line.splitlines())
    )


def _advice(plan: Sequence[Conversion]) -> str:
    parts = [f"{each.place} {'with its' if 'swapped' in each.order else 'in'} {each.order}" for each in plan]
    return f"Store {wording.listed(parts, len(parts))}"


def _call(model: Function, *arguments: Any) -> Any:
    return model(*arguments)


def _is_array(value: Any) -> bool:
    is_dense_tensor = arrays.is_tensor(value) and not (arrays.is_sparse(value) or value.is_nested)
    return is_dense_tensor or type(value) in (np.ndarray, np.memmap)
