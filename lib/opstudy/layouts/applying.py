"""Make a variant that converts its arguments before it is timed."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opstudy.calling import trees
from opstudy.layouts.finding import LAST_DIMS_SWAPPED, Conversion, is_dense_array
from opstudy.show import wording
from opstudy.spec import Function, Variant
from opstudy.system import clock

_converting_seconds: dict[str, float] = {}  # in a worker, how long each piece of converting code took


def converted(given: Variant, names: Sequence[str], plan: Sequence[Conversion]) -> Variant:
    """Return the variant with these conversions as its untimed prepare step. `names` are those of its arguments."""
    code = "\n".join(conversion.line for conversion in plan)
    changed_names = [conversion.argument for conversion in plan]
    prepare = functools.partial(_convert, names, changed_names, code)
    probe = functools.partial(_readings, code, given.probe)
    return dataclasses.replace(given, prepare=prepare, probe=probe, paste=code, advice=advice(plan))


def advice(plan: Sequence[Conversion]) -> str:
    """Word conversions as advice, such as "Store x in C order"."""
    parts = []
    for conversion in plan:
        preposition = "with its" if conversion.order == LAST_DIMS_SWAPPED else "in"
        parts.append(f"{conversion.place} {preposition} {conversion.order}")
    return f"Store {wording.listed(parts, len(parts))}"


def _convert(names: Sequence[str], changed_names: Sequence[str], code: str, *arguments: Any) -> tuple:
    """Run the converting code on the arguments, note how long it took, and return the new arguments."""
    by_name = dict(zip(names, arguments, strict=True))
    if not all(is_dense_array(by_name[name]) for name in changed_names):
        # The code writes inside an argument that the other variants share, so it runs on a copy.
        by_name = trees.rebuilt(by_name, _view_if_array)
    scope = {"np": np, "torch": sys.modules.get("torch"), "dataclasses": dataclasses, **by_name}
    start = clock.now()
    exec(code, scope)
    _converting_seconds[code] = clock.now() - start
    return tuple(scope[name] for name in names)


def _view_if_array(leaf: Any) -> Any:
    return leaf[...] if is_dense_array(leaf) else leaf


def _readings(code: str, probe: Function | None, *arguments: Any) -> dict[str, Any]:
    """Return the readings of the variant's probe, if it has one, with the time that converting took."""
    readings = probe(*arguments) if probe else {}
    return readings | {"converting_seconds": _converting_seconds[code]}
