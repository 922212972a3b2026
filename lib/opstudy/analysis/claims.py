"""Whether a measured speed-up bears out a published one."""

import math
from typing import Literal

from opstudy.analysis.intervals import Estimate

Support = Literal["uncertain", "falls short", "smaller", "includes", "larger"]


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
        return "falls short" if falls_short else "uncertain", bar
    if measured.low <= published <= measured.high:
        return "includes", bar
    return "larger" if (measured.value > published) == (published > 1) else "smaller", bar
