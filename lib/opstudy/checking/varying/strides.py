"""Variations with the same values, laid out in memory in another way."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays
from opstudy.checking.varying.data import Data, is_strided
from opstudy.checking.varying.variation import Variation

_MOST_ALONE = 3  # arrays that are also varied one at a time
_OFFSET = 3  # in values


def variations(base: Data, *, backward: bool) -> Iterator[Variation]:
    of_upstream = _of_upstream(base) if backward else ()
    for variation in itertools.chain(*itertools.zip_longest(_of_arguments(base), of_upstream)):
        if variation:
            yield variation


def _of_arguments(base: Data) -> Iterator[Variation]:
    places = [place for place, leaf in base.arrays.items() if is_strided(leaf) and leaf.ndim]
    matrices = [place for place in places if base.arrays[place].ndim > 1]
    layouts = {
        "transposed strides": (transposed, matrices),
        "gaps between the values": (with_gaps, places),
        "gaps between the rows": (with_gaps_between_rows, matrices),
        "an offset in memory": (with_offset, places),
    }
    for phrase, (layout, chosen) in layouts.items():
        if chosen:
            yield Variation("strides", phrase, base, layouts=dict.fromkeys(chosen, layout))
    if len(places) > 1:  # a kernel may take the strides of one argument for those of another
        for place in places[:_MOST_ALONE]:
            layout = transposed if place in matrices else with_gaps
            yield Variation("strides", f"other strides in `{base.name_of(place)}`", base, layouts={place: layout})


def _of_upstream(base: Data) -> Iterator[Variation]:
    layouts = {"a transposed": transposed, "an expanded": expanded, "a strided": with_gaps}
    for words, layout in layouts.items():
        yield Variation("strides", f"{words} incoming gradient", base, upstream_layout=layout)


def contiguous(leaf: Any) -> Any:
    return leaf.contiguous() if arrays.is_tensor(leaf) else np.ascontiguousarray(leaf)


def transposed(leaf: Any) -> Any:
    """Swap the last two axes in memory. An array that is not contiguous becomes so instead."""
    is_contiguous = leaf.is_contiguous() if arrays.is_tensor(leaf) else leaf.flags.c_contiguous
    if leaf.ndim < 2 or not is_contiguous:
        return contiguous(leaf)
    return contiguous(leaf.swapaxes(-1, -2)).swapaxes(-1, -2)


def with_gaps(leaf: Any) -> Any:
    if not leaf.ndim:
        return leaf
    *rows, width = leaf.shape
    return _holding(_padding(leaf, (*rows, 2 * width))[..., ::2], leaf)


def with_gaps_between_rows(leaf: Any) -> Any:
    *rows, width = leaf.shape
    return _holding(_padding(leaf, (*rows, width + _OFFSET))[..., :width], leaf)


def with_offset(leaf: Any) -> Any:
    size = int(np.prod(leaf.shape))
    return _holding(_padding(leaf, (size + 2 * _OFFSET,))[_OFFSET:-_OFFSET].reshape(leaf.shape), leaf)


def expanded(gradient: Any) -> Any:
    """Return one value with strides of zero, as the backward pass of `sum()` hands on."""
    return gradient.new_ones(()).expand(gradient.shape)


def _padding(leaf: Any, shape: tuple[int, ...]) -> Any:
    """Return an array of NaN. Integers get zeros, with which a stray read is still a valid index."""
    padding = leaf.new_zeros(shape) if arrays.is_tensor(leaf) else np.zeros(shape, leaf.dtype)
    if arrays.is_floating(leaf):
        padding[...] = np.nan
    return padding


def _holding(view: Any, leaf: Any) -> Any:
    view[...] = leaf.detach() if arrays.is_tensor(leaf) else leaf
    return view
