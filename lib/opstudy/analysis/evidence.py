"""From speed-ups to verdicts: what the intervals show, once the control and any disturbance are allowed for.

Every array here has a value for each row of the frame.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opstudy.analysis.intervals import BAND, Estimates, verdicts
from opstudy.analysis.timings import Speedups

_WIDE = 1.5  # an interval that reaches further above its speed-up is worth extra workers
_SAMPLING_SHARE = 0.5  # of an interval, below which even endless samples would narrow it by under 14%


@dataclass(frozen=True)
class Control:
    """The baseline timed against itself, in each row's case. On a steady machine the ratio is 1."""

    ratio: Estimates

    @cached_property
    def bias(self) -> np.ndarray:
        """The factor by which the baseline clearly differs from itself. Any other ratio may be off by as much."""
        differs = (self.ratio.low > 1) | (self.ratio.high < 1)
        return np.where(differs, np.maximum(self.ratio.value, 1 / self.ratio.value), 1)

    @cached_property
    def has_failed(self) -> np.ndarray:
        """Whether the baseline would be called faster or slower than itself."""
        return (self.ratio.low > BAND) | (self.ratio.high < 1 / BAND)

    @cached_property
    def warning(self) -> np.ndarray:
        pattern = "the baseline timed against itself gave %.2f×: run again on a quieter machine"
        return np.char.mod(pattern, self.ratio.value)


@dataclass(frozen=True)
class Evidence:
    """What one clock shows about each row's speed-up over one rival."""

    speedups: Speedups
    control: Control
    disturbance: np.ndarray  # why no verdict on the row's case can be trusted, or ""
    statuses_allow_verdict: np.ndarray  # those of both the variant and the rival
    is_rival: np.ndarray  # the row is the rival's, which is set against itself

    @cached_property
    def speedup(self) -> Estimates:
        estimates = self.speedups.estimates
        return estimates.exactly_one_where(self.is_rival & np.isfinite(estimates.value))

    @cached_property
    def has_verdict(self) -> np.ndarray:
        return self.statuses_allow_verdict & np.isfinite(self.speedup.value)

    @cached_property
    def reason_withheld(self) -> np.ndarray:
        """Why the verdict is "unclear" whatever the interval shows, or ""."""
        return np.where((self.disturbance == "") & self.control.has_failed, self.control.warning, self.disturbance)

    @cached_property
    def is_withheld(self) -> np.ndarray:
        return self.reason_withheld != ""

    @cached_property
    def is_trusted(self) -> np.ndarray:
        return self.has_verdict & ~self.is_withheld

    @cached_property
    def bias_could_explain(self) -> np.ndarray:
        """Whether the interval reaches into the band of no difference, once the control's bias has widened that."""
        bias = self.control.bias
        return (bias > BAND) & (self.speedup.low <= BAND * bias) & (self.speedup.high >= 1 / (BAND * bias))

    @cached_property
    def verdict(self) -> np.ndarray:
        """The verdict, which is None where the variant or the rival failed or was not timed."""
        verdict = verdicts(self.speedup.low, self.speedup.high)
        verdict = np.where(self.is_withheld | self.bias_could_explain, "unclear", verdict)
        verdict = np.where(self.is_rival, "baseline", verdict)
        return np.where(self.has_verdict, verdict, np.array(None))

    @cached_property
    def is_narrow(self) -> np.ndarray:
        """Whether the interval is narrower than the band. If it is still unclear, it lies across the band's edge."""
        return self.speedup.high / self.speedup.low < BAND

    @cached_property
    def can_narrow(self) -> np.ndarray:
        """Whether extra workers would narrow the interval.

        They reduce only the sampling error. The rest of an interval is what will differ in the next run.
        """
        sampling_error = np.log(self.speedups.in_this_run.high / self.speedup.value)
        half_width = np.log(self.speedup.high / self.speedup.value)
        return (sampling_error > _SAMPLING_SHARE * half_width) & self.is_trusted & ~self.is_rival

    @cached_property
    def is_open(self) -> np.ndarray:
        """Whether the row is worth extra workers."""
        is_undecided = (self.verdict == "unclear") & ~self.is_narrow
        is_wide = self.speedup.high / self.speedup.value > _WIDE
        return self.can_narrow & (is_undecided | is_wide)
