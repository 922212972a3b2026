"""Make an input that breaks a variant small and round, so that a reader can work the answer out by hand."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opstudy.checking.varying import resizing
from opstudy.checking.varying.data import Data, Slot, is_strided
from opstudy.checking.varying.properties import Properties
from opstudy.checking.varying.variation import Variation

StillFails = Callable[[Variation], bool]
Edit = Callable[[Data], Data | None]

_MOST_LEVELS = 16  # distinct values that are rounded one by one


class Shrinker:
    """`base` is where the variation came from, if it has the same shapes. It is cut alike, and must go on passing.

    The fault that is shown is then still one of this kind, and not one of the smaller size.
    """

    def __init__(
        self, variation: Variation, base: Data | None, properties: Properties, still_fails: StillFails
    ) -> None:
        self.variation = variation
        self._base = base
        self._properties = properties
        self._still_fails = still_fails

    def cut(self) -> None:
        """Cut ever smaller pieces off either end of each axis, and then drop leading axes of length one."""
        for group in reversed(resizing.groups(self.variation.data).values()):
            self._cut_along(group)
            if len(group) > 1 and len({place for place, _ in group}) == 1:  # the array may be square by chance
                for axis in reversed(group):
                    self._cut_along((axis,))
        while self.variation.kind != "dims" and self._try(_without_leading_axis):
            pass

    def round(self) -> None:
        """Replace each distinct value by a plainer one. Equal values stay equal, and others stay apart."""
        if self.variation.kind == "large":  # an overflow is easier to follow than an underflow
            self._try(self._without_signs, alike=False)
        for place, slot in self.variation.data.slots.items():
            if slot.is_float and len(slot.levels) <= _MOST_LEVELS:
                for level in sorted(filter(math.isfinite, slot.levels), key=abs):
                    self._round_level(self.variation.data.slots[place], float(level))

    def _cut_along(self, group: resizing.Group) -> None:
        length = resizing.lengths(self.variation.data)[group[0]]
        step = length - 1
        while step:
            windows = (range(length - step), range(step, length))
            if any(self._try(self._cutting(dict.fromkeys(group, window))) for window in windows):
                length -= step
            step = min(math.ceil(step / 2) if step > 1 else 0, length - 1)

    def _round_level(self, slot: Slot, level: float) -> None:
        def try_value(value: float) -> bool:
            values = np.where(slot.values == level, value, slot.values)
            is_new = value not in slot.levels
            return is_new and self._try(lambda data: self._properties.edited(data, {slot.place: values}), alike=False)

        if not level:
            return
        plainest = _first_free_whole_number(level, slot)
        if plainest == level or try_value(plainest):
            return
        if level == round(level) or (abs(level) > 1 and try_value(round(level))):
            _bisect(round(level), try_value)
            return
        for digits in (1, 2, 3, 4):
            if try_value(float(f"{level:.{digits}g}")):
                return

    def _without_signs(self, data: Data) -> Data | None:
        floats = {place: np.abs(slot.values) for place, slot in data.slots.items() if slot.is_float}
        return self._properties.edited(data, floats)

    def _cutting(self, windows: dict[resizing.Axis, range]) -> Edit:
        return lambda data: resizing.resized(data, self._properties, windows)

    def _try(self, edit: Edit, alike: bool = True) -> bool:
        """Keep an edit if the variant still fails. With `alike`, the base gets it too."""
        data = edit(self.variation.data)
        if not data or not self._still_fails(replace(self.variation, data=data)):
            return False
        if alike and self._base:
            base = edit(self._base)
            if not base or self._still_fails(Variation("sizes", "", base)):
                return False
            self._base = base
        self.variation = replace(self.variation, data=data)
        return True


def _first_free_whole_number(level: float, slot: Slot) -> float:
    """Return the whole number of this sign that is nearest to zero, among those that no other value has taken."""
    whole_numbers = (math.copysign(number, level) for number in range(1, _MOST_LEVELS + 2))
    return next(value for value in whole_numbers if value == level or value not in slot.levels)


def _bisect(failing: int, still_fails: Callable[[float], bool]) -> None:
    """Move a whole number towards zero, until it is within a hundredth of where the failure ends."""
    passing = 0
    while abs(failing - passing) > max(1, abs(failing) // 100):
        middle = (passing + failing) // 2
        if still_fails(middle):
            failing = middle
        else:
            passing = middle


def _without_leading_axis(data: Data) -> Data | None:
    leaves = {place: leaf[0] for place, leaf in data.arrays.items() if is_strided(leaf) and leaf.shape[:1] == (1,)}
    leaves = {place: leaf for place, leaf in leaves.items() if data.arrays[place].ndim > 1}
    return data.with_leaves(leaves) if leaves else None
