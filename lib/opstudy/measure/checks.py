"""Decide whether an output is right. The tolerances and their reasons are in docs/method.md."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.measure import arrays
from opstudy.spec import Function

RULES = ("scaled", "relative", "exact")


@dataclass(frozen=True)
class _Precision:
    relative: float
    scaled: float
    floor: float  # below this a value may be flushed to zero; float16 keeps its subnormals, so one step of those
    largest: float


_PRECISIONS = {
    "float64": _Precision(2.0**-42, 2.0**-40, 2.0**-1022, np.inf),
    "float32": _Precision(2.0**-16, 2.0**-15, 2.0**-126, 2.0**128 - 2.0**103),
    "float16": _Precision(2.0**-9, 2.0**-8, 2.0**-24, 65520.0),
    "bfloat16": _Precision(2.0**-6, 2.0**-5, 2.0**-126, 2.0**128 - 2.0**119),
}
_PRECISIONS |= {"complex128": _PRECISIONS["float64"], "complex64": _PRECISIONS["float32"]}
_CHUNK = 2**15  # elements compared at once, so that the temporaries stay in the cache


class Expected:
    """What a variant must return: `output`, rounded to `dtypes` (one for each leaf), within `check`."""

    def __init__(self, output: Any, check: str | Function, dtypes: list[str] | None = None) -> None:
        self._check = check
        self._output = output
        self._dtypes = dtypes or [arrays.dtype_name(leaf) for leaf in arrays.leaves(output)]
        # With no tolerance to absorb it, the rounding to the output's type must be done here.
        self._values = [arrays.to_numpy(leaf) for leaf in arrays.leaves(self.rounded if check == "exact" else output)]

    @property
    def rounded(self) -> Any:
        dtypes = iter(self._dtypes)

        def round_leaf(leaf: Any) -> Any:
            dtype = next(dtypes)
            return arrays.cast(leaf, dtype) if dtype != arrays.dtype_name(leaf) else leaf

        return arrays.map_leaves(round_leaf, self._output)

    def mismatch(self, output: Any) -> str:
        """Why an output is wrong; empty if it is right."""
        if callable(self._check):
            return self._ask(self._check, output)
        found = list(arrays.leaves(output))
        if len(found) != len(self._values):
            return f"returned {len(found)} outputs, expected {len(self._values)}"
        if isinstance(self._output, dict) and isinstance(output, dict) and set(output) != set(self._output):
            return f"returned the keys {list(output)}, expected {list(self._output)}"
        for position, (leaf, expected, dtype) in enumerate(zip(found, self._values, self._dtypes, strict=True)):
            if problem := _compare(leaf, expected, dtype, self._check):
                return f"output {position + 1} of {len(found)}: {problem}" if len(found) > 1 else problem
        return ""

    def _ask(self, check: Function, output: Any) -> str:
        try:
            answer = check(on_host(output), self.rounded)
        except AssertionError as error:
            return str(error).strip() or "the check failed"
        return "" if answer is None or bool(answer) else "the check returned False"


def on_host(output: Any) -> Any:
    return arrays.map_tensors(lambda tensor: tensor.detach().cpu(), output)


def _compare(leaf: Any, expected: np.ndarray, dtype: str, rule: str) -> str:
    actual = arrays.to_numpy(leaf)
    if actual.shape != expected.shape:
        return f"shape is {actual.shape}, expected {expected.shape}"
    if actual.dtype.kind != "U" and arrays.dtype_name(leaf) != dtype:
        return f"dtype is {arrays.dtype_name(leaf)}, expected {dtype}"
    flat_actual, flat_expected = actual.reshape(-1), expected.reshape(-1)
    scale = _typical_size(flat_expected) if rule == "scaled" and dtype in _PRECISIONS else 0.0
    count, first = 0, 0
    for start in range(0, flat_actual.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        wrong = _wrong_elements(flat_actual[part], flat_expected[part], dtype, rule, scale)
        if wrong.size and not count:
            first = start + int(wrong[0])
        count += wrong.size
    if not count:
        return ""
    where = f" at {[int(i) for i in np.unravel_index(first, actual.shape)]}" if actual.ndim else ""
    got, wanted = (f"{v:.9g}" if dtype in _PRECISIONS else str(v) for v in (flat_actual[first], flat_expected[first]))
    return f"got {got}{where}, expected {wanted} ({count:,} of {actual.size:,} values differ)"


@np.errstate(all="ignore")
def _wrong_elements(actual: np.ndarray, expected: np.ndarray, dtype: str, rule: str, scale: float) -> np.ndarray:
    precision = _PRECISIONS.get(dtype)
    if precision is None or rule == "exact":
        suspects = np.flatnonzero(actual != expected)
    else:
        expected = expected.astype(np.result_type(expected, np.float64), copy=False)
        size = np.abs(expected)
        if rule == "scaled":
            allowed = precision.scaled * (size + scale) + precision.floor
        else:
            allowed = precision.relative * size + precision.floor * (size != 0)  # a true zero must be exact
        suspects = np.flatnonzero(~(np.abs(actual - expected) <= allowed) | (size == np.inf))
    if not suspects.size:
        return suspects
    got, wanted = actual[suspects], expected[suspects]
    if precision and not np.iscomplexobj(wanted):
        wanted = np.where(np.abs(wanted.astype(np.float64)) >= precision.largest, wanted * np.inf, wanted)
    both_nan = (got != got) & (wanted != wanted)
    return suspects[~(both_nan | (got == wanted))]


@np.errstate(all="ignore")
def _typical_size(values: np.ndarray) -> float:
    """The root mean square, without fill values such as -1e9, which would excuse any error in the rest."""
    if values.size > _CHUNK:
        values = values[np.random.default_rng(0).integers(values.size, size=_CHUNK)]
    sizes = np.abs(values).astype(np.float64)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return 0.0
    sizes = sizes[sizes <= 1e6 * np.quantile(sizes, 0.25, method="lower")]
    return float(sizes.max() * np.sqrt(np.mean((sizes / sizes.max()) ** 2)))
