"""Write a variation's input: in words for a message, and as code that builds it."""

import math
from typing import Any

import numpy as np

from opstudy.calling import arrays, opening
from opstudy.checking.varying.data import Data, is_strided, is_table, shape_of
from opstudy.checking.varying.variation import Variation

_MOST_VALUES_SHOWN = 12
_MOST_ARGUMENTS_SHOWN = 4
_MOST_VALUES_IN_CODE = 200


class _NoLiteralError(Exception):
    pass


def text(data: Data) -> str:
    """Return a text such as "x = [89.], dim = 0". A large array is given by its shape."""
    parts: list[str] = []
    for place, leaf in data.leaves.items():
        if len(parts) > _MOST_ARGUMENTS_SHOWN:
            break
        name = data.name_of(place)
        slots = [slot for slot in data.slots.values() if slot.place[: len(place)] == place]
        if place in data.arrays and (not slots or slots[0].values.size > _MOST_VALUES_SHOWN):
            parts.append(f"{name} of shape {shape_of(leaf)}")
        elif isinstance(leaf, bool | int | float):
            parts.append(f"{name} = {leaf}")
        else:
            parts += [f"{slot.name} = {_values_text(slot.values)}" for slot in slots]
    if len(parts) > _MOST_ARGUMENTS_SHOWN:
        parts[_MOST_ARGUMENTS_SHOWN:] = ["…"]
    return ", ".join(parts)


def _values_text(values: np.ndarray) -> str:
    formatter: Any = {"float_kind": _float_text, "all": str}
    return " ".join(np.array2string(values, separator=", ", formatter=formatter).split())


def _float_text(value: np.floating) -> str:
    """Write the fewest digits that tell this value from its neighbours."""
    return str(value).removesuffix("0") if str(value).endswith(".0") else str(value)


def code(variation: Variation) -> str:
    """Return an expression for the tuple of arguments, or "" if the variation takes more than a few plain values."""
    data = variation.data
    needs_more = variation.other_weights or variation.upstream_layout or variation.calls > 1
    if needs_more or variation.kind == "memory" or data.size > _MOST_VALUES_IN_CODE:
        return ""
    laid_out = data.with_leaves({place: layout(data.leaves[place]) for place, layout in variation.layouts.items()})
    try:
        return _code_of(laid_out.arguments)
    except _NoLiteralError:
        return ""


def _code_of(value: Any) -> str:
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) in opening.SCALARS:
        return repr(value)
    if type(value) is tuple:
        return f"({', '.join(map(_code_of, value))}{',' if len(value) == 1 else ''})"
    if type(value) is list:
        return f"[{', '.join(map(_code_of, value))}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{_code_of(key)}: {_code_of(item)}" for key, item in value.items()) + "}"
    if is_strided(value):
        return _code_of_array(value)
    if is_table(value) and value.columns.is_unique:
        columns = ", ".join(f"{_code_of(key)}: {_code_of_column(column)}" for key, column in value.items())
        return f"pd.DataFrame({{{columns}}})"
    if arrays.is_instance(value, "pandas", "Series"):
        return _code_of_column(value)
    raise _NoLiteralError


def _code_of_column(column: Any) -> str:
    values, index = _code_of(column.tolist()), _code_of(column.index.tolist())
    return f"pd.Series({values}, index={index}, dtype={str(column.dtype)!r}, name={_code_of(column.name)})"


def _code_of_array(leaf: Any) -> str:
    """Write a view as the whole of its memory, with what lies in the gaps, and then its shape and strides."""
    if arrays.is_tensor(leaf):
        if leaf.is_contiguous() and not leaf.storage_offset():
            return f"torch.tensor({_code_of_values(leaf)}, dtype={leaf.dtype})"
        memory = leaf.detach().as_strided([leaf.untyped_storage().nbytes() // leaf.itemsize], [1], 0)
        return f"{_code_of_array(memory)}.as_strided({tuple(leaf.shape)}, {leaf.stride()}, {leaf.storage_offset()})"
    if leaf.flags.forc:
        order = "" if leaf.flags.c_contiguous else ", order='F'"
        return f"np.array({_code_of_values(leaf)}, dtype={str(leaf.dtype)!r}{order})"
    if not isinstance(leaf.base, np.ndarray) or leaf.base.ctypes.data != leaf.ctypes.data:
        raise _NoLiteralError
    return f"np.lib.stride_tricks.as_strided({_code_of_array(leaf.base)}, {leaf.shape}, {leaf.strides})"


def _code_of_values(leaf: Any) -> str:
    values = arrays.to_numpy(leaf)
    if values.size > 4 * _MOST_VALUES_IN_CODE:
        raise _NoLiteralError
    if values.dtype.kind == "f":  # by way of text, or 0.1 in float32 would get 17 digits
        values = values.astype(str).astype(np.float64)
    return _code_of(values.tolist())
