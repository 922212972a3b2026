"""Whether a measured speed-up bears out a published one."""

import math
from typing import Literal

from opstudy.analysis.intervals import Estimate

Support = Literal["uncertain", "falls short", "smaller", "includes", "larger"]


def judge(published: float, measured: Estimate, verdict: str) -> tuple[Support, float]:
    """Return how far the measurement supports the published ratio, and the bar that its whole interval had to pass.

    The bar is half the published effect on a log scale, as 1.41× is of 2×. A published ratio below 1 is a slowdown,
    and is judged in the same way.
    """
    bar = math.sqrt(published)
    if published == 1:
        passes_bar = verdict == "same"
        falls_short = verdict in ("faster", "slower")
    elif published > 1:
        passes_bar = verdict == "faster" and measured.low >= bar
        falls_short = measured.high < bar
    else:
        passes_bar = verdict == "slower" and measured.high <= bar
        falls_short = measured.low > bar

    if passes_bar:
        return _size_of_effect(published, measured), bar
    if falls_short:
        return "falls short", bar
    return "uncertain", bar


def _size_of_effect(published: float, measured: Estimate) -> Support:
    if measured.low <= published <= measured.high:
        return "includes"
    is_further_from_one = (measured.value > published) == (published > 1)
    return "larger" if is_further_from_one else "smaller"
