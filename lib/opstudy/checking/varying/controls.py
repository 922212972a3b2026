"""Before a failure counts, try to show that the variation broke something that the user's setup guarantees."""

import math
from collections.abc import Iterable

from opstudy.calling import arrays
from opstudy.checking.varying import resizing
from opstudy.checking.varying.base import Base
from opstudy.checking.varying.caller import Caller
from opstudy.checking.varying.data import Data, Place
from opstudy.checking.varying.trial import Trial, Verdict
from opstudy.checking.varying.variation import Variation

_MOST_SLOTS = 16


class Controls:
    def __init__(self, caller: Caller, base: Base) -> None:
        self._caller = caller
        self._base = base
        self._passes: dict[tuple[str, Place], bool] = {}  # by variant and slot

    def excuse(self, trial: Trial, name: str) -> Verdict | None:
        """Return the verdict that takes the place of "wrong", if there is one."""
        variation = trial.variation
        if trial.is_random:
            return Verdict("left out", "the answer is random")
        if variation.kind in ("sizes", "dims") and self._is_built_for_one_shape(name, variation.data):
            return Verdict("refused", "it was built for one shape")
        slot_name = self.relied_on(name, variation.made_up)
        if slot_name:
            return Verdict("left out", f"it relies on something about `{slot_name}` that a variation cannot keep")
        return None

    def relied_on(self, name: str, places: Iterable[Place]) -> str:
        """Name a slot in which even values like the user's break the variant, though those of setup do not.

        The slot then has a property that is not known here, or another argument is a copy of it in some form.
        """
        slots = [self._base.data.slots[place] for place in places if place in self._base.data.slots]
        for slot in slots[:_MOST_SLOTS]:
            if (name, slot.place) not in self._passes:
                data = self._base.values.control(slot)
                self._passes[name, slot.place] = data is None or self._is_right_on(name, data)
            if not self._passes[name, slot.place]:
                return slot.name
        return ""

    def _is_built_for_one_shape(self, name: str, data: Data) -> bool:
        """Return whether the variant was given one of the lengths that changed, and is wrong at twice that too.

        One that only drops the tail of a block is right there.
        """
        base_lengths = set(resizing.lengths(self._base.data).values())
        kept_lengths = base_lengths & set(resizing.lengths(self._caller.original).values())
        new_lengths = resizing.lengths(data)
        changed = {old for axis, old in resizing.lengths(self._base.data).items() if new_lengths.get(axis) != old}
        for length in sorted(kept_lengths & changed - {1}):
            if name in self._caller.prepared_functions or self._holds(name, length):
                doubled = self._base.sizes.with_length(self._base.data, length, 2 * length)
                if not doubled or not self._is_right_on(name, doubled):
                    return True
        return False

    def _holds(self, name: str, length: int) -> bool:
        """Return whether the variant closes over an array of this length, over the length, or over a scale from it."""
        for leaf in self._caller.held_by(name):
            if arrays.is_native(leaf) and length in leaf.shape:
                return True
            if isinstance(leaf, int | float) and any(math.isclose(leaf, length**power) for power in (1, -1, 0.5, -0.5)):
                return True
        return False

    def _is_right_on(self, name: str, data: Data) -> bool:
        trial = Trial(self._caller, Variation("sizes", "", data), self._base.standard)
        return bool(trial.answer) and trial.verdict(name, fills_memory=False).status != "wrong"
