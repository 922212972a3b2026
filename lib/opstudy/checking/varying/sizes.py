"""Variations with other shapes, and the small cuts of the user's input from which the other variations start."""

import itertools
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opstudy.calling import arrays
from opstudy.checking.varying import resizing
from opstudy.checking.varying.data import Data, is_strided, shape_of
from opstudy.checking.varying.properties import Properties
from opstudy.checking.varying.resizing import LEAST_SIZE, Axis
from opstudy.checking.varying.variation import Variation
from opstudy.spec import Case

Lengths = dict[Axis, int]

MOST_VALUES = 2**18  # in a variation, unless its base has more
_ODD_LENGTHS = (37, 13, 7, 5, 3)  # no block divides them, and no two axes are alike
_EVEN_LENGTHS = (32, 16, 8, 4, 2)
_LONG = 259  # longer than the usual blocks, and than a byte can count
_SHORT = 3  # a norm of two values is nearly constant, so its gradient would be all rounding
_MOST_GROUPS = 5
_MOST_SPLITS = 6
_SHAPE_TEXT = re.compile(r"\d+(x\d+)+")


class Sizes:
    def __init__(self, original: Data, properties: Properties) -> None:
        self._original = original
        self._properties = properties
        self._groups = dict(itertools.islice(resizing.groups(original).items(), _MOST_GROUPS))

    def cuts(self) -> Iterator[Data]:
        """Yield smaller inputs, those that cut the most axes first. An axis may have to fit a weight."""
        seen: list[Lengths] = [{}]
        every = list(self._groups)
        choices = [every, *([other for other in every if other != kept] for kept in every), *([one] for one in every)]
        for chosen, targets in itertools.product(choices, (_ODD_LENGTHS, _EVEN_LENGTHS)):
            pairs = [(length, target) for length, target in zip(chosen, targets, strict=False) if target < length]
            lengths = {axis: target for length, target in pairs for axis in self._groups[length]}
            if lengths not in seen:
                seen.append(lengths)
                yield from self._with(lengths)

    def variations(self, base: Data) -> Iterator[Variation]:
        """Change one length at a time, with the others as in the base."""
        base_lengths = resizing.lengths(base)
        most_values = max(MOST_VALUES, 2 * base.size)
        by_group = [self._other_lengths(length, base_lengths, most_values) for length in self._groups]
        changes = [change for changes in itertools.zip_longest(*by_group, self._splits(base)) for change in changes]
        for change in filter(None, changes):
            lengths = base_lengths | change
            if lengths != base_lengths and resizing.size_with(base, lengths) <= most_values:
                for data in self._with(lengths):
                    yield Variation("sizes", "other sizes", data, tuple(data.slots))

    def with_length(self, base: Data, old: int, new: int) -> Data | None:
        """Return the base with another length for the axes that have the length `old` in the user's input."""
        return next(self._with(resizing.lengths(base) | dict.fromkeys(self._groups.get(old, ()), new)), None)

    def _other_lengths(self, length: int, base_lengths: Lengths, most_values: int) -> Iterator[Lengths]:
        group, data = self._groups[length], self._original
        while (
            length > _LONG and resizing.size_with(data, base_lengths | dict.fromkeys(group, length + 1)) > most_values
        ):
            length = 2 ** math.ceil(math.log2(length) - 1)
        for other in dict.fromkeys([length - 1, 1, length + 1, 2 * length, length, _LONG, _SHORT]):
            yield dict.fromkeys(group, other)

    def _splits(self, base: Data) -> Iterator[Lengths]:
        """Shorten only some of the axes that have one length, since they may have it by chance."""
        lengths = resizing.lengths(base)
        parts: list[list[Axis]] = []
        for group in self._groups.values():
            from_end = {(place, axis): axis - len(shape_of(base.arrays[place])) for place, axis in group}
            parts += [[axis for axis in group if from_end[axis] == position] for position in set(from_end.values())]
            parts += [[axis] for axis in group[:_MOST_SPLITS]]
            parts += [[other for other in group if other != axis] for axis in group[:_MOST_SPLITS]]
        whole_groups = [set(group) for group in self._groups.values()]
        distinct = dict.fromkeys(tuple(part) for part in parts if part and set(part) not in whole_groups)
        for part in itertools.islice(distinct, _MOST_SPLITS):
            yield {axis: max(2 * lengths[axis] // 3, 1) for axis in part}

    def _with(self, lengths: Mapping[Axis, int]) -> Iterator[Data]:
        windows = {axis: range(length) for axis, length in lengths.items()}
        data = resizing.resized(self._original, self._properties, windows)
        if data:
            yield data


def with_leading_dim(base: Data, properties: Properties) -> Iterator[Variation]:
    """Stack the base on a second input like it: in the first array alone, and in all that are as long as that."""
    strided = {place: slot for place, slot in base.slots.items() if is_strided(slot.holder) and slot.values.ndim}
    if not strided:
        return
    first = next(iter(strided.values()))
    as_long = [place for place, slot in strided.items() if len(slot.values) == len(first.values)]
    for places in dict.fromkeys([(first.place,), tuple(as_long)]):
        halved = {place: strided[place].values / 2 for place in places if strided[place].is_float}
        second = properties.edited(base, halved) or base
        stacked = {place: _stacked(base.arrays[place], second.arrays[place]) for place in places}
        yield Variation("dims", "one more leading dim", base.with_leaves(stacked), places)


def _stacked(first: Any, second: Any) -> Any:
    if arrays.is_tensor(first):
        return sys.modules["torch"].stack([first, second]).detach()
    return np.stack([first, second])


def sizes_in(value: Any) -> tuple[int, ...]:
    """Return the sizes that a value of a case stands for: 1000, (8, 16) or "8x16". Any other has none."""
    if type(value) is int:
        return (value,) if value >= LEAST_SIZE else ()
    if isinstance(value, tuple) and all(type(item) is int for item in value):
        return tuple(value)
    if isinstance(value, str) and _SHAPE_TEXT.fullmatch(value):
        return tuple(map(int, value.split("x")))
    return ()


def neighbours(case: Case, size: int) -> Iterator[Case]:
    """Yield cases for setup with small odd sizes, and unless the input is large, with each size one off."""
    sizes = {key: sizes_in(value) for key, value in case.items() if sizes_in(value)}
    targets = itertools.cycle(_ODD_LENGTHS)
    small = {key: [min(length, next(targets)) for length in lengths] for key, lengths in sizes.items()}
    changes = [small] if small else []
    if size <= MOST_VALUES:
        for step, (key, lengths) in itertools.product((-1, 1), sizes.items()):
            changes.append({key: [max(length + step, 1) for length in lengths]})
    for change in changes:
        yield case | {key: _written_like(case[key], lengths) for key, lengths in change.items()}


def _written_like(value: Any, sizes: list[int]) -> Any:
    if isinstance(value, str):
        return "x".join(map(str, sizes))
    return tuple(sizes) if isinstance(value, tuple) else sizes[0]
