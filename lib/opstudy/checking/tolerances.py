"""Compare one array's values with those that are expected. The tolerances and their reasons are in docs/method.md."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np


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

# A variation looks for faults, and not for lost digits, so its tolerance is wider.
_LEAST_TOLERANCE_ON_VARIATION = 2.0**-10
_MARGIN_ON_VARIATION = 4  # on an approximate variant's tolerance, which was chosen for the user's own input
_ROUNDING_OF_USUAL_TERMS = 1 / 32  # of the tolerance: a few steps of the dtype


class RoundingErrors(Protocol):
    """Knows what rounding can do to each element. `rounding.py` measures that."""

    def beyond_own_size(self, pair: "Pair", positions: np.ndarray) -> np.ndarray: ...

    def unexplained(self, pair: "Pair", positions: np.ndarray, excess: np.ndarray, leeway: "Leeway") -> np.ndarray: ...


@dataclass(frozen=True)
class Leeway:
    """What one variant is allowed beyond its comparison's rule."""

    autocast: str = ""  # a dtype that it or its answer computed in
    tolerance: float = 0  # from `Variant(tolerance=...)`
    rounding: RoundingErrors | None = None  # without it, one scale serves for the whole output
    usual_scales: Mapping[str, float] | None = None  # on a variation: each pair's scale on the user's own values
    may_saturate: bool = False  # on a variation: the answer may be tiny, although the terms in it are not

    @property
    def is_approximate(self) -> bool:
        return bool(self.autocast or self.tolerance)

    @property
    def is_variation(self) -> bool:
        return self.usual_scales is not None


@dataclass(frozen=True)
class Difference:
    """How two arrays differ. If their values do, it has the first that is wrong."""

    text: str
    place: str = ""  # such as "gradient, at [0, 2]"
    actual: str = ""
    expected: str = ""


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

    def difference(self, leeway: Leeway) -> Difference | None:
        """Return how the actual array is wrong, or None if it is right."""
        if self._is_explained_by_autocast(leeway.autocast):
            return self._difference_in_values(leeway.autocast, leeway)
        if self._has_acceptable_dtype(leeway):
            return self._difference_in_values(self.expected_dtype, leeway)
        return Difference(f"{self.label}dtype is {self.actual_dtype}, expected {self.expected_dtype}")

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

    @property
    def is_expected_finite(self) -> bool:
        """Whether every expected value is finite, also once it is rounded to its dtype."""
        precision = _PRECISIONS.get(self.expected_dtype)
        return not precision or bool((np.abs(self.expected) < np.float64(precision.overflow)).all())

    def largest_error(self) -> float:
        """Return the largest absolute difference. It is infinite if only one of two values is finite."""
        return max((float(_errors(actual, expected).max()) for _, actual, expected in self._chunks()), default=0.0)

    def errors(self) -> np.ndarray:
        """Return each element's absolute difference, as `largest_error` counts it."""
        return _errors(self.actual.reshape(-1), self.expected.reshape(-1))

    @np.errstate(all="ignore")
    def tolerance_needed(self) -> float:
        """Return the least `Variant(tolerance=...)` that would accept these values."""
        errors = self.errors()
        shares = errors / (np.abs(self.expected.reshape(-1).astype(np.complex128)) + self.scale)
        return float(np.where(errors == 0, 0, np.nan_to_num(shares, nan=np.inf)).max(initial=0))

    @np.errstate(all="ignore")
    def excess_at(self, positions: np.ndarray, scale: float, dtype: str = "", leeway: Leeway = NO_LEEWAY) -> np.ndarray:
        """Return by how much these elements miss the tolerance, with this as the output's scale."""
        actual, expected = self.actual.reshape(-1)[positions], self.expected.reshape(-1)[positions]
        errors = _errors(actual, expected)
        precision = self._precision(dtype or self.expected_dtype, leeway)
        if precision is None:
            return errors
        return np.where(np.isinf(errors), np.inf, errors - self._allowed_errors(expected, precision, leeway, scale))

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

    def _difference_in_values(self, dtype: str, leeway: Leeway) -> Difference | None:
        """Describe the first value that is wrong at this dtype's precision, and count them all."""
        positions = self._wrong_positions(dtype, leeway)
        if not positions.size:
            return None
        first = int(positions[0])
        actual, expected, place = self.actual.flat[first], self.expected.flat[first], self._place_text(first)
        share = f"{positions.size:,} of {self.actual.size:,} values differ"
        text = f"{self.label}got {_value_text(actual, dtype)}{place}, expected {_value_text(expected, dtype)} ({share})"
        digits = 9 if _value_text(actual, dtype, 3) == _value_text(expected, dtype, 3) else 4
        places = [*self.label.split(": "), place.strip() if self.actual.size > 1 else ""]
        return Difference(
            text,
            ", ".join(filter(None, places)),
            _value_text(actual, dtype, digits),
            _value_text(expected, dtype, digits),
        )

    def _wrong_positions(self, dtype: str, leeway: Leeway) -> np.ndarray:
        """Hold the errors against the whole output's scale, and if they pass, each against its element's own size."""
        rounding = leeway.rounding
        positions = self._beyond_tolerance(dtype, leeway, whole_scale=True)
        if not rounding or not self.is_numeric:
            return positions
        if positions.size:
            excess = self.excess_at(positions, self.scale, dtype, leeway)
            positions = rounding.unexplained(self, positions, excess, leeway)
        has_own_sizes = self.rule == "scaled" and self.tolerance and not (leeway.is_approximate or leeway.is_variation)
        if positions.size or not has_own_sizes:
            return positions
        positions = self._beyond_tolerance(dtype, leeway, whole_scale=False)
        positions = positions[self.excess_at(positions, self.scale) <= 0]  # rounding has explained the others
        positions = rounding.beyond_own_size(self, positions)
        return rounding.unexplained(self, positions, self.excess_at(positions, scale=0), leeway)

    def _beyond_tolerance(self, dtype: str, leeway: Leeway, *, whole_scale: bool) -> np.ndarray:
        precision = self._precision(dtype, leeway)
        scale = self.scale if whole_scale and precision and self._is_scaled(leeway) else 0.0
        positions = [
            start + self._beyond_in_chunk(actual, expected, dtype, leeway, scale)
            for start, actual, expected in self._chunks()
        ]
        return np.concatenate([np.empty(0, np.intp), *positions])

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

    def _precision(self, dtype: str, leeway: Leeway) -> _Precision | None:
        """Return None if the values must match exactly."""
        return None if self.rule == "exact" and not leeway.tolerance else _PRECISIONS.get(dtype)

    def _is_scaled(self, leeway: Leeway) -> bool:
        return self.rule == "scaled" or bool(leeway.tolerance) or leeway.is_variation

    def _allowed_errors(self, expected: np.ndarray, precision: _Precision, leeway: Leeway, scale: float) -> np.ndarray:
        size = np.abs(expected).astype(np.float64, copy=False)
        if not self._is_scaled(leeway):
            allowed = precision.relative * size + precision.floor
            allowed[size == 0] = 0  # a true zero must be exact
            return allowed
        tolerance = max(precision.scaled, leeway.tolerance)
        floor = precision.floor
        if leeway.usual_scales is not None:
            # An answer may be tiny because terms of the usual size cancel, as they do in `exp(x) - 1`.
            usual_scale = leeway.usual_scales.get(self.label, 0)
            share = 1 if leeway.is_approximate else _ROUNDING_OF_USUAL_TERMS
            floor += share * tolerance * usual_scale
            if leeway.may_saturate:
                scale = max(scale, usual_scale)
            margin = _MARGIN_ON_VARIATION if leeway.is_approximate else 1
            tolerance = max(margin * tolerance, _LEAST_TOLERANCE_ON_VARIATION)
        return tolerance * (size + scale) + floor

    @np.errstate(all="ignore")
    def _beyond_in_chunk(
        self, actual: np.ndarray, expected: np.ndarray, dtype: str, leeway: Leeway, scale: float
    ) -> np.ndarray:
        """Return the positions of a chunk's values that miss the tolerance.

        One quick test clears nearly all values. Only the rest are looked at for NaN and infinity.
        """
        precision = self._precision(dtype, leeway)
        if precision is None:
            suspects = np.flatnonzero(actual != expected)
        else:
            expected = expected.astype(np.result_type(expected, np.float64), copy=False)
            is_close = np.abs(actual - expected) <= self._allowed_errors(expected, precision, leeway, scale)
            suspects = np.flatnonzero(~is_close | np.isinf(expected))  # anything is within infinity's tolerance
        actual, expected = actual[suspects], expected[suspects]
        if dtype in _PRECISIONS and not np.iscomplexobj(expected):
            overflows = np.abs(expected.astype(np.float64)) >= _PRECISIONS[dtype].overflow
            expected = np.where(overflows, expected * np.inf, expected)
        is_wrong = ~_are_same(actual, expected)
        if leeway.is_variation and expected.dtype.kind in "fc":  # it counts only where the answer is finite
            is_wrong &= np.isfinite(expected)
        return suspects[is_wrong]


def _value_text(value: object, dtype: str, digits: int = 9) -> str:
    return f"{value:.{digits}g}" if dtype in _PRECISIONS else str(value)


def _are_same(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return where the two are equal or both NaN. `np.isnan` would refuse texts and objects."""
    both_nan = (actual != actual) & (expected != expected)
    return both_nan | (actual == expected)


@np.errstate(all="ignore")
def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the absolute differences. Matching NaNs and infinities give zero, and any other gives infinity."""
    errors = np.abs(np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float64)))
    if not np.isfinite(errors.max(initial=0)):
        errors[_are_same(actual, expected)] = 0
        errors[np.isnan(errors)] = np.inf
    return errors
