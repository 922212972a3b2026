"""Compare one array's values with those that are expected. The tolerances and their reasons are in docs/method.md."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

RULES = ("scaled", "relative", "exact")


@dataclass(frozen=True)
class _Precision:
    relative: float  # the tolerance under the rule of that name
    scaled: float
    floor: float  # below this a value may be flushed to zero; float16 keeps its subnormals, so one step of those
    overflow: float  # from here on a value rounds to infinity


_FLOAT64 = _Precision(2.0**-42, 2.0**-40, 2.0**-1022, np.inf)
_FLOAT32 = _Precision(2.0**-16, 2.0**-15, 2.0**-126, 2.0**128 - 2.0**103)
_FLOAT16 = _Precision(2.0**-9, 2.0**-8, 2.0**-24, 65520.0)
_PRECISIONS = {
    "float64": _FLOAT64,
    "float32": _FLOAT32,
    "float16": _FLOAT16,
    "bfloat16": _Precision(2.0**-6, 2.0**-5, 2.0**-126, 2.0**128 - 2.0**119),
    "complex128": _FLOAT64,
    "complex64": _FLOAT32,
    "complex32": _FLOAT16,
    # One step from the rounded answer. Rounding it first also settles overflow, which each of these treats differently.
    "float8_e4m3fn": _Precision(2.0**-3, 2.0**-3, 2.0**-9, np.inf),
    "float8_e4m3fnuz": _Precision(2.0**-3, 2.0**-3, 2.0**-10, np.inf),
    "float8_e5m2": _Precision(2.0**-2, 2.0**-2, 2.0**-16, np.inf),
    "float8_e5m2fnuz": _Precision(2.0**-2, 2.0**-2, 2.0**-17, np.inf),
}
_AUTOCAST_DTYPES = {"float32", "float16", "bfloat16"}
_CHUNK = 2**15  # elements compared at once, so that the temporaries stay in the cache
_FILL_VALUE_RATIO = 1e6  # a value this many times the lower quartile is taken for a fill value


@dataclass(frozen=True)
class Leeway:
    """What one variant is allowed beyond its comparison's rule."""

    autocast: str = ""  # a dtype that it or its answer computed in
    tolerance: float = 0  # from `Variant(tolerance=...)`


NO_LEEWAY = Leeway()


@dataclass(frozen=True)
class Pair:
    """Two dense arrays of one shape, to be compared under a rule.

    The dtypes are named apart from the arrays, which may be wider: NumPy has no bfloat16, and a reference runs in
    float64. `expected_dtype` is the one that the actual array should have had, and sets the tolerance.
    """

    label: str  # starts each message, and says where they lie in a result: "output 1 of 2: "
    actual: np.ndarray
    expected: np.ndarray
    actual_dtype: str
    expected_dtype: str
    rule: str
    coordinates: np.ndarray | None = None  # of a sparse array's values

    def problem(self, leeway: Leeway) -> str:
        """Return why the actual array is wrong, or an empty text if it is right."""
        if self._is_explained_by_autocast(leeway.autocast):
            return self._problem_with_values(leeway.autocast, leeway.tolerance)
        if self._has_acceptable_dtype(leeway):
            return self._problem_with_values(self.expected_dtype, leeway.tolerance)
        return f"{self.label}dtype is {self.actual_dtype}, expected {self.expected_dtype}"

    @property
    def tolerance(self) -> float:
        """The tolerance of its rule and dtype. It is zero for what must match exactly."""
        precision = _PRECISIONS.get(self.expected_dtype)
        if precision is None or self.rule == "exact":
            return 0.0
        return precision.relative if self.rule == "relative" else precision.scaled

    @property
    def is_numeric(self) -> bool:
        return self.actual.dtype.kind in "biufc" and self.expected.dtype.kind in "biufc"

    def largest_error(self) -> float:
        """Return the largest absolute difference. It is infinite if only one of two values is finite."""
        return max((float(_errors(actual, expected).max()) for _, actual, expected in self._chunks()), default=0.0)

    @np.errstate(all="ignore")
    def errors_in_tolerances(self) -> np.ndarray:
        """Return the largest error and the mean error, as multiples of what the rule allows."""
        largest, total = 0.0, 0.0
        for _, actual, expected in self._chunks():
            errors = _errors(actual, expected)
            allowed = self._allowed_errors(expected, _PRECISIONS[self.expected_dtype], variant_tolerance=0)
            multiples = np.where(errors == 0, 0, errors / allowed)
            largest = np.maximum(largest, multiples.max())
            total = total + multiples.sum()
        return np.array([largest, total / max(self.actual.size, 1)])

    @functools.cached_property
    @np.errstate(all="ignore")
    def scale(self) -> float:
        """The root mean square of the expected values, or of a sample of them.

        Zeros are left out, and so are fill values such as -1e9, which would excuse any error in the rest.
        """
        values = self.expected
        if values.size > _CHUNK:
            values = values.flat[np.random.default_rng(0).integers(values.size, size=_CHUNK)]
        sizes = np.abs(values).astype(np.float64).ravel()
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if not sizes.size:
            return 0.0
        sizes = sizes[sizes <= _FILL_VALUE_RATIO * np.quantile(sizes, 0.25, method="lower")]
        largest = sizes.max()  # dividing by it keeps the squares from overflowing
        return float(largest * np.sqrt(np.mean((sizes / largest) ** 2)))

    def _is_explained_by_autocast(self, autocast_dtype: str) -> bool:
        """Return whether autocast applies to these dtypes, and accounts for any difference between them."""
        dtypes = {self.actual_dtype, self.expected_dtype}
        if not autocast_dtype or not dtypes <= _AUTOCAST_DTYPES:
            return False
        return len(dtypes) == 1 or autocast_dtype in dtypes

    def _has_acceptable_dtype(self, leeway: Leeway) -> bool:
        if self.actual_dtype == self.expected_dtype:
            return True
        are_floating = self.actual_dtype in _PRECISIONS and self.expected_dtype in _PRECISIONS
        if leeway.tolerance and are_floating:
            return True
        # The dtype of a text only says how long it may be.
        return self.actual.dtype.kind in "US" and self.expected.dtype.kind in "USO"

    def _problem_with_values(self, dtype: str, variant_tolerance: float) -> str:
        """Describe the first value that is wrong at this dtype's precision, and count them all."""
        first, count = None, 0
        for start, actual, expected in self._chunks():
            positions = self._wrong_positions(actual, expected, dtype, variant_tolerance)
            if first is None and positions.size:
                first = start + int(positions[0])
            count += positions.size
        if first is None:
            return ""
        actual_text = _value_text(self.actual.flat[first], dtype)
        expected_text = _value_text(self.expected.flat[first], dtype)
        share = f"{count:,} of {self.actual.size:,} values differ"
        return f"{self.label}got {actual_text}{self._place_text(first)}, expected {expected_text} ({share})"

    def _place_text(self, position: int) -> str:
        if not self.actual.ndim:
            return ""
        if self.coordinates is None:
            indices = [int(index) for index in np.unravel_index(position, self.actual.shape)]
        else:
            indices = [int(index) for index in self.coordinates[:, position]]
        return f" at {indices}"

    def _chunks(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each chunk's starting position, its actual values and its expected ones."""
        actual, expected = self.actual.reshape(-1), self.expected.reshape(-1)
        for start in range(0, actual.size, _CHUNK):
            yield start, actual[start : start + _CHUNK], expected[start : start + _CHUNK]

    def _allowed_errors(self, expected: np.ndarray, precision: _Precision, variant_tolerance: float) -> np.ndarray:
        size = np.abs(expected).astype(np.float64, copy=False)
        if self.rule == "scaled" or variant_tolerance:
            return max(precision.scaled, variant_tolerance) * (size + self.scale) + precision.floor
        allowed = precision.relative * size + precision.floor
        allowed[size == 0] = 0  # a true zero must be exact
        return allowed

    @np.errstate(all="ignore")
    def _wrong_positions(
        self, actual: np.ndarray, expected: np.ndarray, dtype: str, variant_tolerance: float
    ) -> np.ndarray:
        """Return the positions of a chunk's wrong values.

        One quick test clears nearly all values. Only the rest are looked at for NaN and infinity.
        """
        precision = _PRECISIONS.get(dtype)
        if precision is None or (self.rule == "exact" and not variant_tolerance):
            suspects = np.flatnonzero(actual != expected)
        else:
            expected = expected.astype(np.result_type(expected, np.float64), copy=False)
            is_close = np.abs(actual - expected) <= self._allowed_errors(expected, precision, variant_tolerance)
            suspects = np.flatnonzero(~is_close | np.isinf(expected))  # anything is within infinity's tolerance
        actual, expected = actual[suspects], expected[suspects]
        if precision and not np.iscomplexobj(expected):
            overflows = np.abs(expected.astype(np.float64)) >= precision.overflow
            expected = np.where(overflows, expected * np.inf, expected)
        return suspects[~_are_same(actual, expected)]


def _value_text(value: object, dtype: str) -> str:
    return f"{value:.9g}" if dtype in _PRECISIONS else str(value)


def _are_same(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return where the two are equal or both NaN. `np.isnan` would refuse texts and objects."""
    both_nan = (actual != actual) & (expected != expected)
    return both_nan | (actual == expected)


@np.errstate(all="ignore")
def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the absolute differences. Matching NaNs and infinities give zero, and any other gives infinity."""
    errors = np.abs(np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float64)))
    if not np.isfinite(errors.max()):
        errors[_are_same(actual, expected)] = 0
        errors[np.isnan(errors)] = np.inf
    return errors
