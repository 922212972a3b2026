"""Describe the consecutive blocks of a sustained run: how they start, whether they settle, and how often they stall."""

from collections.abc import Sequence

import numpy as np

from opstudy.records import Sample, Series

NOISE = 1.1  # a smaller ratio of two times in one run is put down to the machine
LEAST_BLOCKS = 12
_LEAST_STALLS = 4
_ONE_OFF = 3  # an early stall that is this many times as long as any later one belongs to the warm-up


def differ(ratio: float) -> bool:
    return not 1 / NOISE < ratio < NOISE


def describe(blocks: Sequence[Sample]) -> Series:
    """The first quarter of the calls may be a warm-up. The rest shows what a call costs in a long loop."""
    calls = np.array([block.calls for block in blocks])
    seconds = np.array([block.net_seconds for block in blocks])
    calls_so_far = np.cumsum(calls)
    quarter = 4 * (calls_so_far - calls) // calls_so_far[-1]  # that each block starts in
    is_late = quarter > 0
    if len(blocks) < LEAST_BLOCKS or len(set(quarter)) < 4:
        mean = float(np.average(seconds, weights=calls))
        return Series(len(blocks), int(calls_so_far[-1]), mean, mean)

    usual = float(np.median(seconds[is_late]))
    mean = float(np.average(seconds[is_late], weights=calls[is_late]))
    excess = calls * np.maximum(0, seconds - usual)  # the seconds that each block took beyond the usual
    stall_period = None
    if mean > NOISE * usual:
        stalls = np.flatnonzero(is_late)[_stalls(excess[is_late])]
        if len(stalls) >= _LEAST_STALLS:
            stall_period = float(np.diff(calls_so_far[stalls]).mean())
            whole_periods = slice(stalls[0] + 1, stalls[-1] + 1)
            mean = float(np.average(seconds[whole_periods], weights=calls[whole_periods]))

    early_blocks = _unusual_start(seconds[~is_late] / usual)
    one_offs = np.flatnonzero(excess > _ONE_OFF * excess[is_late].max())
    unsteady_blocks = max(early_blocks, one_offs.max(initial=-1) + 1)
    return Series(
        blocks=len(blocks),
        calls=int(calls_so_far[-1]),
        usual_seconds=usual,
        mean_seconds=mean,
        early_calls=int(calls[:early_blocks].sum()),
        early_ratio=float(np.median(seconds[:early_blocks])) / usual if early_blocks else 1.0,
        calls_until_steady=int(calls[:unsteady_blocks].sum()),
        trend=float(np.median(seconds[quarter == 3]) / np.median(seconds[quarter == 1])),
        stall_period=stall_period,
    )


def has_stalls(series: Series) -> bool:
    return series.mean_seconds > NOISE * series.usual_seconds


def has_settled(series: Series) -> bool:
    """Return whether the calls have stopped changing their speed, and any stalls have come often enough to count."""
    return not differ(series.trend) and (series.stall_period is not None or not has_stalls(series))


def _unusual_start(ratios: np.ndarray) -> int:
    """Return how many blocks at the start are, for the most part, all slower or all faster than usual."""
    best_lead, best_length = 0, 0
    for is_unusual in (ratios > NOISE, ratios < 1 / NOISE):
        lead = np.cumsum(np.where(is_unusual, 1, -1))  # of the unusual blocks over the others
        if lead.max() > best_lead:
            best_lead, best_length = lead.max(), int(lead.argmax()) + 1
    return best_length


def _stalls(excess: np.ndarray) -> np.ndarray:
    """Return the positions at which a stall ends. Stalls are the long delays that hold most of the excess time."""
    ascending = np.sort(excess)
    typical = ascending[np.searchsorted(np.cumsum(ascending), ascending.sum() / 2)]
    is_stalled = excess >= typical / 2
    return np.flatnonzero(is_stalled & ~np.append(is_stalled[1:], False))
