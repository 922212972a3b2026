"""Whether a measured speed-up bears out a published one."""

import math
from enum import Enum, auto

from opstudy.analysis.intervals import Estimate


class Support(Enum):
    UNCERTAIN = auto()
    FALLS_SHORT = auto()
    SMALLER = auto()  # than published, but at least half the effect
    INCLUDES = auto()
    LARGER = auto()


def judge(published: float, measured: Estimate, verdict: str) -> tuple[Support, float]:
    """With the bar that the whole interval must pass: half the published effect on a log scale, as 1.41× is of 2×.

    A published ratio below 1 is a slowdown, and is judged in the same way.
    """
    bar = math.sqrt(published)
    if published == 1:
        reaches, falls_short = verdict == "same", verdict in ("faster", "slower")
    elif published > 1:
        reaches, falls_short = verdict == "faster" and measured.low >= bar, measured.high < bar
    else:
        reaches, falls_short = verdict == "slower" and measured.high <= bar, measured.low > bar
    if not reaches:
        return Support.FALLS_SHORT if falls_short else Support.UNCERTAIN, bar
    if measured.low <= published <= measured.high:
        return Support.INCLUDES, bar
    return Support.LARGER if (measured.value > published) == (published > 1) else Support.SMALLER, bar
