"""Intervals and verdicts. A worker is the unit of evidence."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

BAND = 1.05  # a smaller ratio is not called a difference


@dataclass(frozen=True)
class Estimate:
    """A geometric mean over workers, with its 95% interval (NaN from one worker)."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def from_logs(cls, logs: Any) -> "Estimate":
        logs = np.asarray(logs, float)
        if not logs.size:
            return cls()
        mean, count = logs.mean(), logs.size
        half_width = stdtrit(count - 1, 0.975) * logs.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
        return cls(*(float(np.exp(mean + step)) for step in (0, -half_width, half_width)))

    @property
    def verdict(self) -> str:
        if self.low > BAND:
            return "faster"
        if self.high < 1 / BAND:
            return "slower"
        return "same" if self.low >= 1 / BAND and self.high <= BAND else "unclear"


def interval(values: Iterable[float]) -> pd.Series:
    """The geometric mean of one positive value from each worker, as `value`, with its 95% interval, `low` to `high`.

    Use it for a figure that you derive from `Results.readings`.
    All three are NaN if a value is missing or not positive.

    >>> interval([10, 11, 12, 11]).round(1).to_dict()
    {'value': 11.0, 'low': 9.8, 'high': 12.4}
    """
    array = np.asarray(list(values), float)
    estimate = Estimate.from_logs(np.log(array)) if (array > 0).all() else Estimate()
    return pd.Series(asdict(estimate))
