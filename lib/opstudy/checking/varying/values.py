"""Variations with other values, in the same shapes."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opstudy.checking.varying.data import Data, Slot
from opstudy.checking.varying.properties import Properties
from opstudy.checking.varying.variation import Variation

Edit = Callable[[Slot], np.ndarray]

_MOST_ALONE = 4  # slots that are also varied one at a time
_LARGEST_SHIFT = 1000  # in standard deviations
_HALF_PRECISION = 2.0**-11  # an epsilon from here up


class Values:
    """Each method yields the variations of one kind, the most promising first."""

    def __init__(self, base: Data, properties: Properties, seed: int) -> None:
        self._base = base
        self._properties = properties
        self._seed = seed
        slots = [slot for slot in base.slots.values() if not slot.is_mask]
        self._floats = [slot for slot in slots if slot.is_float]
        self._integers = [slot for slot in slots if slot.values.dtype.kind in "iuM" and slot.values.size > 2]
        self._booleans = [slot for slot in base.slots.values() if self._is_free_boolean(slot)]

    def large(self) -> Iterator[Variation]:
        yield from self._each("large", "large values", self._floats, lambda slot: _enlarged(slot, 100))
        yield from self._together("large", "one large row", self._floats[:1], _with_large_row)
        precise = [slot for slot in self._floats[:1] if slot.limits.eps < _HALF_PRECISION]
        yield from self._together("large", "large values", precise, lambda slot: _enlarged(slot, 10_000))

    def tiny(self) -> Iterator[Variation]:
        yield from self._each("tiny", "tiny values", self._floats, _tiny)

    def shifted(self) -> Iterator[Variation]:
        yield from self._each("shifted", "shifted values", self._floats, lambda slot: _shifted(slot, 1))
        yield from self._together("shifted", "shifted values", self._floats[:1], lambda slot: _shifted(slot, -1))

    def signs(self) -> Iterator[Variation]:
        yield from self._each("signs", "negative values", self._floats, lambda slot: -np.abs(slot.values))
        yield from self._together("signs", "positive values", self._floats, lambda slot: np.abs(slot.values))

    def zeros(self) -> Iterator[Variation]:
        yield from self._each("zeros", "a row of zeros", self._floats, _with_zero_row)
        masks = [slot for slot in self._booleans if slot.values.ndim > 1]
        yield from self._together("zeros", "a row of zeros", masks, _with_zero_row)

    def ties(self) -> Iterator[Variation]:
        yield from self._together("ties", "ties", self._floats, _on_few_levels)
        yield from self._each("ties", "ties", self._floats, lambda slot: np.round(2 * slot.values) / 2)

    def integers(self) -> Iterator[Variation]:
        free = [slot for slot in self._integers if not self._properties.has(slot.place, "a permutation")]
        yield from self._each("integers", "repeated integers", free, lambda slot: _repeated(slot, 2))
        yield from self._together("integers", "repeated integers", free, lambda slot: _repeated(slot, 8))

    def booleans(self) -> Iterator[Variation]:
        base = self._base
        for place, leaf in base.leaves.items():
            if type(leaf) is bool:
                yield Variation("booleans", f"{base.name_of(place)}={not leaf}", base.with_leaves({place: not leaf}))
        for slot in self._booleans:
            yield from self._together("booleans", f"flipped booleans in `{slot.name}`", [slot], _flipped)

    def constants(self, *, with_zeros: bool) -> Iterator[Variation]:
        """Vary the arguments that hold one value throughout, as a new weight or bias does."""
        base = self._base
        constant = [slot for slot in base.slots.values() if slot.is_float and slot.is_constant]
        # A constant matrix after the first argument is more likely to be a mask or a state.
        weights = [slot for slot in constant if slot.values.ndim == 1 or slot.place[0] == 0]
        weights = [slot for slot in weights if with_zeros or slot.levels[0] != 0]
        yield from self._together("weights", "other weights", weights, lambda slot: uneven(slot.values, self._seed))
        for place, leaf in base.leaves.items():
            if type(leaf) is float and leaf in (0, 1):
                other = 0.75 if leaf else 0.25
                yield Variation("weights", f"another `{base.name_of(place)}`", base.with_leaves({place: other}))

    def not_finite(self) -> Iterator[Variation]:
        for slot in self._floats[:1]:
            for value in (math.nan, math.inf, -math.inf):
                values = slot.values.copy()
                values.flat[min(1, values.size - 1)] = value
                phrase = f"{'NaN' if math.isnan(value) else value} in `{slot.name}`"
                yield Variation("nan", phrase, self._base.with_values({slot.place: values}), (slot.place,))

    def control(self, slot: Slot) -> Data | None:
        """Return the base with values like the user's in one slot, or None if it has no others."""
        if slot.is_constant:
            return None
        if slot.is_float and not slot.is_mask:
            factors = np.random.default_rng(self._seed).uniform(0.5, 1, slot.values.shape)
            return self._properties.edited(self._base, {slot.place: slot.values * factors})
        return self._properties.edited(self._base, {slot.place: np.roll(slot.values, 1)})

    def _each(self, kind: str, phrase: str, slots: Sequence[Slot], edit: Edit) -> Iterator[Variation]:
        """Edit the slots together, and then one at a time."""
        yield from self._together(kind, phrase, slots, edit)
        if len(slots) > 1:
            for slot in slots[:_MOST_ALONE]:
                yield from self._together(kind, f"{phrase} in `{slot.name}`", [slot], edit)

    def _together(self, kind: str, phrase: str, slots: Sequence[Slot], edit: Edit) -> Iterator[Variation]:
        with np.errstate(all="ignore"):
            new = {slot.place: edit(slot) for slot in slots}
        data = self._properties.edited(self._base, new, without="distinct" if kind == "integers" else "")
        if data:
            yield Variation(kind, phrase, data, tuple(new))

    def _is_free_boolean(self, slot: Slot) -> bool:
        return slot.values.dtype.kind == "b" and not self._properties.has(slot.place, "triangular")


def uneven(constant: np.ndarray, seed: int) -> np.ndarray:
    """Return values near a constant that differ from it and from each other. In place of zeros they are positive."""
    value = float(constant.flat[0])
    generator = np.random.default_rng([seed, int(value == 0)])
    steps = generator.integers(8, 32, constant.shape) / 64  # these are exact in every dtype
    return value * (1 + steps * generator.choice([-1, 1], constant.shape)) if value else steps


def _finite(slot: Slot) -> np.ndarray:
    values = slot.values[np.isfinite(slot.values)].astype(np.float64)
    return values if values.size else np.ones(1)


def _enlarged(slot: Slot, factor: float) -> np.ndarray:
    """Multiply by the factor, or by more if the values are small to begin with."""
    typical = np.abs(_finite(slot)).mean()
    return slot.values.astype(np.float64) * factor / min(max(2 * typical, 0.01), 1)


def _with_large_row(slot: Slot) -> np.ndarray:
    values = slot.values.astype(np.float64)
    if values.ndim > 1:
        values[0] = _enlarged(slot, 100)[0]
    return values


def _with_zero_row(slot: Slot) -> np.ndarray:
    values = slot.values.copy()
    values[(0,) * (values.ndim - 1)] = 0
    return values


def _tiny(slot: Slot) -> np.ndarray:
    has_narrow_range = slot.limits.tiny > 1e-10  # float16
    return slot.values.astype(np.float64) * (1e-2 if has_narrow_range else 1e-4)


def _shifted(slot: Slot, direction: int) -> np.ndarray:
    """Move the values far from zero, but only so far that the dtype still holds their differences."""
    deviations = min(_LARGEST_SHIFT, 0.35 / math.sqrt(slot.limits.eps))
    return slot.values.astype(np.float64) + direction * deviations * _finite(slot).std()


def _on_few_levels(slot: Slot) -> np.ndarray:
    """Move each value to the nearest of four of them, so that even the largest and the smallest are tied."""
    levels = np.quantile(_finite(slot), [0.125, 0.375, 0.625, 0.875], method="lower")
    return levels[np.abs(slot.values[..., np.newaxis] - levels).argmin(-1)]


def _repeated(slot: Slot, run_length: int) -> np.ndarray:
    """Repeat values in runs. The last stays, since it may be a total, as in a list of offsets."""
    positions = np.arange(slot.values.size) // run_length * run_length
    positions[-1] = slot.values.size - 1
    return slot.values.reshape(-1)[positions].reshape(slot.values.shape)


def _flipped(slot: Slot) -> np.ndarray:
    """Flip every boolean, or the end of each row if they are all alike."""
    if not slot.is_constant:
        return ~slot.values
    values = slot.values.copy()
    values[..., (2 * values.shape[-1] + 2) // 3 :] ^= True
    return values
