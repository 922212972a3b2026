"""Whether a measured speed-up bears out a published one."""

import math

from opstudy.analysis.intervals import Estimate


def least_speedup(published: float) -> float:
    """Half the published effect, on the log scale that ratios live on: 1.41× for 2×, and 10× for 100×."""
    return math.sqrt(published)


def judge(published: float, measured: Estimate, verdict: str | None) -> bool | None:
    """Whether the whole interval shows at least half the published effect; None if the run cannot tell.

    A published ratio below 1 is a slowdown, and is judged in the same way.
    """
    bar = least_speedup(published)
    if published == 1:
        return {"same": True, "faster": False, "slower": False}.get(str(verdict))
    if published > 1:
        reaches, falls_short = verdict == "faster" and measured.low >= bar, measured.high < bar
    else:
        reaches, falls_short = verdict == "slower" and measured.high <= bar, measured.low > bar
    if reaches:
        return True
    return False if falls_short else None
