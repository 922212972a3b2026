"""Compare one array with the one that is expected. The tolerances and their reasons are in docs/method.md."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.calling.failures import Mismatch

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
_PRECISIONS |= {"complex32": _PRECISIONS["float16"]}
# One step from the rounded answer. Rounding it first also settles overflow, which each of these treats differently.
_PRECISIONS |= {
    "float8_e4m3fn": _Precision(2.0**-3, 2.0**-3, 2.0**-9, np.inf),
    "float8_e4m3fnuz": _Precision(2.0**-3, 2.0**-3, 2.0**-10, np.inf),
    "float8_e5m2": _Precision(2.0**-2, 2.0**-2, 2.0**-16, np.inf),
    "float8_e5m2fnuz": _Precision(2.0**-2, 2.0**-2, 2.0**-17, np.inf),
}
_AUTOCAST_DTYPES = {"float32", "float16", "bfloat16"}
_CHUNK = 2**15  # elements compared at once, so that the temporaries stay in the cache


@dataclass(frozen=True)
class Leeway:
    """What one variant may have beyond its comparison's rule."""

    autocast: str = ""  # a dtype that it or its answer computed in
    tolerance: float = 0


@dataclass(frozen=True)
class Pair:
    """Two dense arrays of one shape. `dtype` is the one that is due, and `label` says where they lie in a result."""

    label: str
    actual: np.ndarray
    expected: np.ndarray
    own_dtype: str
    dtype: str
    rule: str
    coordinates: np.ndarray | None = None  # of a sparse array's values

    def problem(self, leeway: Leeway) -> str:
        """Why the actual one is wrong; empty if it is right."""
        dtypes, dtype = {self.own_dtype, self.dtype}, self.dtype
        if leeway.autocast and dtypes <= _AUTOCAST_DTYPES and (len(dtypes) == 1 or leeway.autocast in dtypes):
            dtype = leeway.autocast
        elif len(dtypes) > 1 and not (leeway.tolerance and dtypes <= _PRECISIONS.keys()) and not self._is_text:
            return f"{self.label}dtype is {self.own_dtype}, expected {dtype}"
        wrong = [start + self._wrong(got, due, dtype, leeway.tolerance) for start, got, due in self._chunks()]
        if not (count := sum(map(len, wrong))):
            return ""
        first = next(each[0] for each in wrong if each.size)
        place = np.unravel_index(first, self.actual.shape) if self.coordinates is None else self.coordinates[:, first]
        where = f" at {[int(i) for i in place]}" if self.actual.ndim else ""
        values = self.actual.flat[first], self.expected.flat[first]
        got, wanted = (f"{value:.9g}" if dtype in _PRECISIONS else str(value) for value in values)
        return f"{self.label}got {got}{where}, expected {wanted} ({count:,} of {self.actual.size:,} values differ)"

    @property
    def tolerance(self) -> float:
        """Zero for what must match exactly."""
        return getattr(_PRECISIONS.get(self.dtype), self.rule, 0.0)

    def largest_error(self) -> float:
        """It is infinite where only one of the two is finite."""
        return max((float(_errors(got, due).max()) for _, got, due in self._chunks()), default=0.0)

    @np.errstate(all="ignore")
    def excess(self) -> np.ndarray:
        """The largest error and the mean one, as multiples of the tolerance."""
        largest, total = 0.0, 0.0
        for _, got, due in self._chunks():
            errors = _errors(got, due)
            multiples = np.where(errors == 0, 0, errors / self._allowed(due, _PRECISIONS[self.dtype], 0))
            largest, total = np.maximum(largest, multiples.max()), total + multiples.sum()
        return np.array([largest, total / max(self.actual.size, 1)])

    @functools.cached_property
    @np.errstate(all="ignore")
    def scale(self) -> float:
        """The root mean square, without fill values such as -1e9, which would excuse any error in the rest."""
        values = self.expected
        if values.size > _CHUNK:
            values = values.flat[np.random.default_rng(0).integers(values.size, size=_CHUNK)]
        sizes = np.abs(values).astype(np.float64).ravel()
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if not sizes.size:
            return 0.0
        sizes = sizes[sizes <= 1e6 * np.quantile(sizes, 0.25, method="lower")]
        return float(sizes.max() * np.sqrt(np.mean((sizes / sizes.max()) ** 2)))

    @property
    def _is_text(self) -> bool:
        return self.actual.dtype.kind in "US" and self.expected.dtype.kind in "USO"

    def _chunks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        actual, expected = self.actual.reshape(-1), self.expected.reshape(-1)
        for start in range(0, actual.size, _CHUNK):
            yield start, actual[start : start + _CHUNK], expected[start : start + _CHUNK]

    def _allowed(self, expected: np.ndarray, precision: _Precision, tolerance: float) -> np.ndarray:
        size = np.abs(expected).astype(np.float64, copy=False)
        if self.rule == "scaled" or tolerance:
            return max(precision.scaled, tolerance) * (size + self.scale) + precision.floor
        return precision.relative * size + precision.floor * (size != 0)  # a true zero must be exact

    @np.errstate(all="ignore")
    def _wrong(self, actual: np.ndarray, expected: np.ndarray, dtype: str, tolerance: float) -> np.ndarray:
        precision = _PRECISIONS.get(dtype)
        if precision is None or (self.rule == "exact" and not tolerance):
            suspects = np.flatnonzero(actual != expected)
        else:
            expected = expected.astype(np.result_type(expected, np.float64), copy=False)
            is_close = np.abs(actual - expected) <= self._allowed(expected, precision, tolerance)
            suspects = np.flatnonzero(~is_close | np.isinf(expected))
        got, wanted = actual[suspects], expected[suspects]
        if precision and not np.iscomplexobj(wanted):
            wanted = np.where(np.abs(wanted.astype(np.float64)) >= precision.largest, wanted * np.inf, wanted)
        both_nan = (got != got) & (wanted != wanted)
        return suspects[~(both_nan | (got == wanted))]


def pairs(label: str, leaf: Any, expected: Any, dtype: str, rule: str) -> Iterator[Pair]:
    """The values to compare, once shapes, names, labels and masks are seen to agree. An empty `dtype` is its own."""
    own_pieces, due_pieces = arrays.pieces(leaf), arrays.pieces(expected)
    if own_pieces is not None and due_pieces is not None:
        if (names := [name for name, _ in own_pieces]) != (due := [name for name, _ in due_pieces]):
            raise Mismatch(f"{label}its columns differ: got {names}, expected {due}")
        for (name, piece), (_, wanted) in zip(own_pieces, due_pieces, strict=True):
            yield from pairs(f"{label}{'row' if dtype else 'column'} {name!r}: ", piece, wanted, dtype, rule)
        return
    if any(arrays.is_tensor(each) and each.is_nested for each in (leaf, expected)):
        raise Mismatch(f"{label}only one of the output and the answer is a nested tensor")
    if dtype and (rule == "exact" or dtype.startswith("float8")):  # no tolerance absorbs the rounding to its type
        expected = arrays.cast(expected, dtype)
    coordinates, both = None, [each if arrays.is_sparse(each) else arrays.to_numpy(each) for each in (leaf, expected)]
    if (shape := tuple(both[0].shape)) != (due_shape := tuple(both[1].shape)):
        raise Mismatch(f"{label}shape is {shape}, expected {due_shape}")
    yield from _labels(label, leaf, expected)
    if any(map(arrays.is_sparse, both)):
        coordinates, *both = _where_not_zero(*both)
    if any(map(np.ma.is_masked, both)):
        masks = [np.ma.getmaskarray(each) for each in both]
        if problem := Pair(f"{label}its mask: ", masks[0], masks[1], "bool", "bool", rule).problem(Leeway()):
            raise Mismatch(problem)
    actual, due_values = (np.ma.filled(each, np.zeros(1, each.dtype)[0]) for each in both)
    if due_values.dtype.hasobject and any(map(trees.has_parts, due_values.flat)):
        yield from _nested(label, actual.tolist(), due_values.tolist(), rule)
    else:
        dtypes = arrays.dtype_name(leaf), dtype or arrays.dtype_name(expected)
        yield Pair(label, actual, due_values, *dtypes, rule, coordinates)


def _nested(label: str, actual: Any, expected: Any, rule: str) -> Iterator[Pair]:
    found, due = trees.flatten([actual]), trees.flatten([expected])
    if found.keys() != due.keys():
        raise Mismatch(f"{label}its items have other parts")
    for path in due:
        yield from pairs(f"{label}item {trees.name(path[1:])}: ", found[path], due[path], "", rule)


def _labels(label: str, leaf: Any, expected: Any) -> Iterator[Pair]:
    """An index counts where both have one. So does what two arrays of one class hold besides, such as their units."""
    if arrays.is_pandas(leaf) and arrays.is_pandas(expected):
        index, due = (getattr(each, "index", None) for each in (leaf, expected))
        if index is not None and due is not None and not index.equals(due):
            first = next((i for i in range(len(due)) if not index[i : i + 1].equals(due[i : i + 1])), 0)
            got, wanted = (each[first : first + 1].tolist() for each in (index, due))
            raise Mismatch(f"{label}the labels of its index differ: got {got} at position {first}, expected {wanted}")
    elif type(leaf) is type(expected) and not (arrays.is_native(leaf) or arrays.is_arrow(leaf) or "`" in label):
        states = [{k: v for k, v in (trees.state(x) or {}).items() if isinstance(k, str)} for x in (leaf, expected)]
        found, due = map(trees.flatten, states if arrays.is_array(leaf) else ({}, {}))
        for path in (path for path in due if path in found and trees.is_plain(due[path])):
            yield from pairs(f"{label}`{trees.name(path)}`: ", found[path], due[path], "", "scaled")


def _where_not_zero(leaf: Any, expected: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The coordinates at which either is not zero, and the values of both there."""
    (own_places, own_values), (due_places, due_values) = arrays.nonzeros(leaf), arrays.nonzeros(expected)
    if np.array_equal(own_places, due_places):
        return own_places, own_values, due_values
    coordinates, position = np.unique(np.hstack([own_places, due_places]), axis=1, return_inverse=True)
    actual, due = (np.zeros(coordinates.shape[1], values.dtype) for values in (own_values, due_values))
    actual[position.ravel()[: len(own_values)]] = own_values
    due[position.ravel()[len(own_values) :]] = due_values
    return coordinates, actual, due


@np.errstate(all="ignore")
def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    errors = np.abs(np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float64)))
    if not np.isfinite(errors.max()):
        errors[(actual == expected) | ((actual != actual) & (expected != expected))] = 0
        errors[np.isnan(errors)] = np.inf
    return errors
