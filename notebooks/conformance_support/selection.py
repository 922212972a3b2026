"""Choose the cases of a run, and hand them to `compare`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from conformance_support import calls
from conformance_support.cases import DTYPES, Case, compiled_cases, eager_cases
from opstudy import EdgeCase, UsageError
from opstudy.errors import require_choice


def select(
    preset: str,
    operations: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    *,
    compiled: bool = False,
    huge: bool = False,
    extra: Sequence[Case] = (),
) -> list[Case]:
    """Return your `extra` cases, and then the preset's, the small ones first.

    Compiling is slow, so `compiled` gives only a few cases, whatever the preset.
    """
    operations = _operation_names(operations or calls.OPERATIONS)
    dtypes = dtypes or DTYPES
    for dtype in dtypes:
        require_choice("dtype", dtype, DTYPES)

    candidates = compiled_cases() if compiled else eager_cases(preset, huge)
    built_in = [case for case in candidates if case.operation in operations and case.dtype in dtypes]
    if not built_in:
        raise UsageError(
            f"there is no case of {', '.join(operations)} in {', '.join(dtypes)}; choose other operations or dtypes"
        )

    selected = [*extra, *built_in]
    names = [case.name for case in selected]
    for case in extra:
        _require_usable(case)
        if names.count(case.name) > 1:
            raise UsageError(f"two cases are named {case.name!r}; give yours another label")
    return selected


def as_options(cases: Sequence[Case]) -> dict[str, Any]:
    """Return the keywords with which `compare` checks these cases and times nothing."""
    edge_cases = {}
    for case in cases:
        edge_cases[case.name] = EdgeCase(case.build, backward=case.backward, check=calls.CALLS[case.call].check)
    return {"cases": [], "edge_cases": edge_cases, "reference": calls.reference, "timeout": 180}


def _operation_names(requested: Sequence[str]) -> list[str]:
    """Return the operations' real names. An underscore may stand for a space, which would end a PARAMS value."""
    by_underscored_name = {name.replace(" ", "_"): name for name in calls.OPERATIONS}
    names = [by_underscored_name.get(name, name) for name in requested]
    for name in names:
        require_choice("operation", name, calls.OPERATIONS)
    return names


def _require_usable(case: Case) -> None:
    """Raise UsageError if a user's case is malformed, so that the mistake does not count against the back end."""
    require_choice("call", case.call, calls.CALLS)
    require_choice("dtype", case.dtype, DTYPES)
    try:
        _, *arguments = case.build()
        inspect.signature(calls.CALLS[case.call].reference).bind(*arguments)
    except Exception as error:
        raise UsageError(f"the arguments of {case.name!r} cannot be used: {type(error).__name__}: {error}") from None
    if getattr(arguments[0], "dtype", None) != getattr(torch, case.dtype):
        raise UsageError(f"the first argument of {case.name!r} must be a {case.dtype} tensor; give it dtype=dtype")
