"""`compare_layouts`: time the same function on the same values, stored in other orders.

A conversion is a line of Python. The worker runs that very line, so what the answer tells a reader to paste is what
was measured. `finding.py` writes the lines, `applying.py` makes variants of them, and `answer.py` words the result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opstudy import comparison, store
from opstudy.calling import arrays, calls
from opstudy.errors import UsageError
from opstudy.layouts import answer
from opstudy.layouts.applying import converted
from opstudy.layouts.finding import LEAST_VALUES, Conversion, conversions
from opstudy.results import Results
from opstudy.spec import Function, Variant

__all__ = ["AS_GIVEN", "TOGETHER", "Conversion", "compare_layouts", "conversions", "converted", "search"]

AS_GIVEN = "as given"  # the name of the baseline
TOGETHER = "together"  # the name of the variant that converts every array that gains


@comparison.interruptible
def compare_layouts(function: Function | Variant, *arguments: Any, **options: Any) -> Results:
    """Time a function on its arguments as given, and with each large array in its other orders.

    `options` are those of `compare`. docs/your-code.md explains the answer.

    >>> compare_layouts(lambda table, rows: table.take(rows, axis=0), frame.to_numpy(), rows, threads=1)
    """
    return search(comparison.compare, function, arguments, {"experiment": "layouts"} | options)


def search(compare: Callable[..., Results], function: Any, arguments: tuple, options: dict[str, Any]) -> Results:
    """Measure with one array converted at a time. If several gain, measure again with their best orders together."""
    for option in ("setup", "cases", "op"):
        if option in options:
            raise UsageError(f"compare_layouts takes the arguments themselves, so it cannot take {option}")
    options = {"vary": False} | options  # every variant is the same function, and only these arguments are asked about
    baseline, names, arguments = _baseline_and_arguments(function, arguments)
    candidates = {conversion.name: conversion for conversion in conversions(dict(zip(names, arguments, strict=True)))}
    if not candidates:
        raise UsageError(
            f"no argument holds an array or tensor of at least {LEAST_VALUES:,} values in two dims or more, "
            "so there is no other order to try"
        )

    def measure(plans: Mapping[str, Sequence[Conversion]]) -> Results:
        variants = {name: converted(baseline, names, plan) for name, plan in plans.items()}
        return compare({AS_GIVEN: baseline} | variants, setup=lambda: arguments, **options)

    plans = {name: [conversion] for name, conversion in candidates.items()}  # each variant's conversions
    results = measure(plans)
    gains = [candidates[name] for name in answer.faster_rows(results).variant]
    best_by_place = {conversion.place: conversion for conversion in gains}  # the fastest comes last
    if len(best_by_place) > 1:
        plans[TOGETHER] = list(best_by_place.values())
        results = measure(plans)
    return _with_conclusion(results, answer.conclusion(results, plans))


def _baseline_and_arguments(function: Any, arguments: tuple) -> tuple[Variant, list[str], tuple]:
    """Return the baseline, the names of its arguments, and the arguments.

    A module becomes the first argument, so that its weights can be converted too.
    """
    baseline = function if isinstance(function, Variant) else Variant(function)
    if baseline.function is None or baseline.prepare:
        raise UsageError("compare_layouts takes a function, a module, or a Variant that has no prepare step")
    names = [calls.argument_name(baseline.function, index).replace(" ", "_") for index in range(len(arguments))]
    if arrays.is_module(baseline.function):
        return replace(baseline, function=_call), ["model", *names], (baseline.function, *arguments)
    return baseline, names, arguments


def _call(model: Function, *arguments: Any) -> Any:
    return model(*arguments)


def _with_conclusion(results: Results, conclusion: str) -> Results:
    study = results.summary.study.iloc[0]
    tables = store.build_tables(study, "", {}, {"conclusion": conclusion})
    return Results(store.concatenate([results.tables, tables]))
