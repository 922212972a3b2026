"""What the user's own input is like, such as positive or sorted. A variant may rely on that, so variations keep it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from opstudy.checking.varying.data import Data, Place, Slot

_SAMPLE_SIZE = 2**16  # a property that holds by chance in this corner of an array only makes the search more careful
_LEAST_FOR_AN_ORDER = 6  # fewer values are often sorted by chance
_LEAST_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Property:
    """Values have the property if `restore` leaves them as they are. It raises ValueError where it cannot help."""

    name: str
    restore: Callable[[np.ndarray], np.ndarray]
    is_exact: bool = True
    whole_axis: int | None = None  # an axis that cannot be cut without losing the property

    @np.errstate(all="ignore")
    def holds(self, values: np.ndarray, tolerance: float) -> bool:
        corner = _corner(values, self.whole_axis)
        try:
            restored = self.restore(corner)
        except ValueError:
            return False
        if self.is_exact:
            return bool(np.array_equal(restored, corner, equal_nan=corner.dtype.kind == "f"))
        return bool(np.abs(restored - corner).max() <= tolerance * np.abs(corner).max())


class Properties:
    """Those of each slot of the user's own input."""

    def __init__(self, data: Data) -> None:
        self._by_place = {place: list(_properties_of(slot)) for place, slot in data.slots.items()}

    def has(self, place: Place, name: str) -> bool:
        return any(known.name == name for known in self._by_place.get(place, ()))

    @np.errstate(all="ignore")
    def restored(self, slot: Slot, values: np.ndarray, *, without: str = "") -> np.ndarray | None:
        """Return new values for a slot with its properties restored, or None if they cannot all be."""
        kept = [known for known in self._by_place.get(slot.place, ()) if known.name != without]
        try:
            for known in kept:
                values = known.restore(values)
        except ValueError:
            return None
        return values if all(known.holds(values, _tolerance(slot)) for known in kept) else None

    def edited(self, data: Data, new: Mapping[Place, np.ndarray], *, without: str = "") -> Data | None:
        """Return the data with those of these values that can keep their properties. It is None if nothing changes."""
        accepted = {}
        for place, proposed in new.items():
            slot = data.slots[place]
            values = self.restored(slot, proposed, without=without)
            if values is not None and slot.is_float:
                values = _within_dtype(slot, values)
            if values is not None and not _are_alike(slot, values):
                accepted[place] = values
        return data.with_values(accepted) if accepted else None


def _within_dtype(slot: Slot, values: np.ndarray) -> np.ndarray | None:
    """Keep NaN and infinity where the slot has them. Return None if another value does not fit in its dtype."""
    was_finite = np.isfinite(slot.values)
    fits = np.abs(values) <= slot.limits.max
    return np.where(was_finite, values, slot.values) if fits[was_finite].all() else None


def _are_alike(slot: Slot, values: np.ndarray) -> bool:
    if slot.is_float:
        return bool(np.allclose(values, slot.values, rtol=_LEAST_TOLERANCE, atol=0, equal_nan=True))
    return bool(np.array_equal(values, slot.values))


def _tolerance(slot: Slot) -> float:
    return max(_LEAST_TOLERANCE, 2 * float(slot.limits.eps)) if slot.is_float else 0


def _corner(values: np.ndarray, whole_axis: int | None) -> np.ndarray:
    """Return the first values along each axis. The last two get the same room, so that a square stays square."""
    side = round(_SAMPLE_SIZE ** (1 / min(max(values.ndim, 1), 3)))
    cuts = [slice(side if axis >= values.ndim - 3 else 1) for axis in range(values.ndim)]
    if whole_axis is not None:
        cuts = [slice(min(cut.stop, 8)) for cut in cuts]
        cuts[whole_axis] = slice(None)
    corner = values[tuple(cuts)] if cuts else values
    return corner.astype(np.float64) if corner.dtype.kind == "f" else corner


def _properties_of(slot: Slot) -> Iterator[Property]:
    if not slot.is_constant:  # a constant has nearly all of them, by chance
        yield from (candidate for candidate in _candidates(slot) if candidate.holds(slot.values, _tolerance(slot)))


def _candidates(slot: Slot) -> Iterator[Property]:
    """Yield the properties that such a slot could have, in the order in which they are restored."""
    values = slot.values
    if slot.is_float:
        yield Property("whole", np.round)
        yield Property("not negative", np.abs)
        yield Property("not positive", lambda x: -np.abs(x))
        yield Property("of one strict sign", _without_zeros)
    if values.dtype.kind in "iu" and values.size >= _LEAST_FOR_AN_ORDER:
        yield Property("distinct", _distinct)
        is_shuffled = values.ndim == 1 and (np.diff(values[:_SAMPLE_SIZE].astype(np.int64)) < 0).any()
        if is_shuffled and (values.min(), values.max()) == (0, values.size - 1):
            yield Property("a permutation", _ranks, whole_axis=-1)
    yield from _candidates_along_axes(slot)


def _candidates_along_axes(slot: Slot) -> Iterator[Property]:
    values = slot.values
    last_axes = [axis for axis in (-1, -2) if -axis <= values.ndim and values.shape[axis] > 1]
    if values.size >= _LEAST_FOR_AN_ORDER:
        for axis in last_axes:
            yield Property("sorted", functools.partial(_sorted, axis=axis, descending=False))
            yield Property("sorted", functools.partial(_sorted, axis=axis, descending=True))
    if len(last_axes) == 2 and values.dtype.kind != "M":
        yield Property("symmetric", _symmetric, is_exact=not slot.is_float)
        yield Property("triangular", lambda x: np.tril(_matrices(x)))
        yield Property("triangular", lambda x: np.triu(_matrices(x)))
        yield Property("zero on the diagonal", _without_diagonal)
    if slot.is_float:
        if len(last_axes) == 2:
            yield Property("positive definite", _positive_definite)
        for axis in last_axes:
            for normalise in (_with_unit_sum, _with_unit_norm, _as_log_probabilities):
                yield Property("normalised", _along(normalise, axis), is_exact=False, whole_axis=axis)


def _without_zeros(values: np.ndarray) -> np.ndarray:
    if (values == 0).any() or ((values < 0).any() and (values > 0).any()):
        raise ValueError
    return values


def _distinct(values: np.ndarray) -> np.ndarray:
    return values if np.unique(values).size == values.size else _ranks(values)


def _ranks(values: np.ndarray) -> np.ndarray:
    return values.argsort(axis=None, kind="stable").argsort().reshape(values.shape).astype(values.dtype)


def _sorted(values: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    ascending = np.sort(values, axis)  # NumPy's AxisError is a ValueError
    return np.flip(ascending, axis) if descending else ascending


def _matrices(values: np.ndarray) -> np.ndarray:
    if values.ndim < 2:
        raise ValueError
    return values


def _without_diagonal(values: np.ndarray) -> np.ndarray:
    rows, columns = _matrices(values).shape[-2:]
    return values * ~np.eye(rows, columns, dtype=bool)


def _symmetric(values: np.ndarray) -> np.ndarray:
    if _matrices(values).shape[-1] != values.shape[-2]:
        raise ValueError
    return np.where(np.tri(values.shape[-1], dtype=bool), values, values.swapaxes(-1, -2))


def _positive_definite(values: np.ndarray) -> np.ndarray:
    try:
        np.linalg.cholesky(_symmetric(_corner(values, None)))
    except np.linalg.LinAlgError as error:  # which is no ValueError in NumPy 1.24
        raise ValueError from error
    return values


def _along(normalise: Callable[[np.ndarray, int], np.ndarray], axis: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: normalise(values.astype(np.float64), axis)


def _with_unit_sum(values: np.ndarray, axis: int) -> np.ndarray:
    return values / values.sum(axis, keepdims=True)


def _with_unit_norm(values: np.ndarray, axis: int) -> np.ndarray:
    return values / np.linalg.norm(values, axis=axis, keepdims=True)


def _as_log_probabilities(values: np.ndarray, axis: int) -> np.ndarray:
    shifted = values - values.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
