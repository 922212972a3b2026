"""Intervals and verdicts, for many figures at once. A worker is the unit of evidence, and NaN is a missing value."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

BAND = 1.05  # a smaller ratio is not called a difference

# A run of two stages looks at its results twice, so the two looks share the 5% that an interval may miss.
_MISSES = {"one look": 0.05, "first look": 0.035, "second look": 0.015}
_LEAST_PASSES_FOR_DRIFT = 6
# Of the variance of the machine's speed within a run, the share that its mean has between runs. Set by calibration.
_DRIFT_BETWEEN_RUNS = 0.5
# The standard deviation of a threaded time between runs, as a host moves its virtual cores. Set by calibration.
_PLACEMENT_BETWEEN_RUNS = 0.06


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval, which is NaN from one worker."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of(cls, row: Any, column: str) -> "Estimate":
        return cls(*(getattr(row, column + end) for end in ("", "_low", "_high")))


@contextlib.contextmanager
def allowing_gaps() -> Iterator[None]:
    """NumPy warns whenever too few values give NaN, which is the answer wanted here."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def columns(name: str, log: Any, half_width: Any) -> dict[str, Any]:
    return {name: np.exp(log), f"{name}_low": np.exp(log - half_width), f"{name}_high": np.exp(log + half_width)}


@allowing_gaps()
def margin(
    workers: np.ndarray, stretches: np.ndarray | None = None, drift: Any = 0, placement: Any = 0, first_stage: int = 0
) -> Any:
    """Half the width of the 95% interval for the mean of the logs `workers[..., worker]`.

    `stretches[..., worker, stretch]` shows the spread within workers, which is known far better than what lies between
    them. The variance is the sum of the two, with Satterthwaite's degrees of freedom. Without them it is Student's t.
    `drift` and `placement` widen it for what will differ in the next run, which more passes do not average away.
    `first_stage` is the number of workers after which the run chose whether to go on, if it did.
    """
    stretches = workers[..., None] if stretches is None else stretches
    count, sizes = np.isfinite(workers).sum(-1), np.isfinite(stretches).sum(-1)
    within_freedom = (sizes - 1).clip(0).sum(-1)
    pooled = np.nansum(sizes * np.nanvar(stretches, -1), -1) / within_freedom
    within = np.nan_to_num(pooled * np.nanmean(np.where(sizes > 0, 1 / sizes, np.nan), -1) / count)
    beyond = np.maximum(0, np.nanvar(workers, -1, ddof=1) / count - within)
    freedom = (within + beyond) ** 2 / (within**2 / within_freedom + beyond**2 / (count - 1))
    misses = np.select([not first_stage, count <= first_stage, True], list(_MISSES.values()))
    in_this_run = stdtrit(np.where(within > 0, freedom, count - 1), 1 - misses / 2) * np.sqrt(within + beyond)
    between_runs = np.hypot(drift * math.sqrt(_DRIFT_BETWEEN_RUNS), placement * _PLACEMENT_BETWEEN_RUNS)
    return np.hypot(in_this_run, 2 * between_runs)


@allowing_gaps()
def drift(logs: np.ndarray, paces: np.ndarray) -> np.ndarray:
    """For each row of passes, the standard deviation of the part of a figure that follows the machine's pace.

    It is negative if the figure falls as the machine slows. Ranks are used, so that one stalled pass does not decide.
    """
    ranks = [pd.DataFrame(values).rank(axis=1, method="min").to_numpy() for values in (logs, paces)]
    scores = [(each - np.nanmean(each, 1, keepdims=True)) / np.nanstd(each, 1, keepdims=True) for each in ranks]
    correlation, count = np.nanmean(scores[0] * scores[1], 1), np.isfinite(logs).sum(1)
    beyond_chance = np.maximum(0, 1 - (1 - correlation**2) * (count - 1) / (count - 2))
    deviation = np.copysign(np.sqrt(beyond_chance * np.nanvar(logs, 1, ddof=1)), correlation)
    return np.where(count >= _LEAST_PASSES_FOR_DRIFT, np.nan_to_num(deviation), 0)


def verdicts(low: Any, high: Any) -> np.ndarray:
    """Of speed-ups with these intervals."""
    conditions = [low > BAND, high < 1 / BAND, (low >= 1 / BAND) & (high <= BAND)]
    return np.select(conditions, ["faster", "slower", "same"], "unclear")


def interval(values: Iterable[float]) -> pd.Series:
    """The geometric mean of one positive value from each worker, as `value`, with its 95% interval, `low` to `high`.

    Use it for a figure that you derive from `Results.readings`.
    All three are NaN if a value is missing or not positive.

    >>> interval([10, 11, 12, 11]).round(1).to_dict()
    {'value': 11.0, 'low': 9.8, 'high': 12.4}
    """
    array = np.asarray(list(values), float)
    logs = np.log(array) if array.size and (array > 0).all() else np.array([np.nan])
    return pd.Series(columns("", logs.mean(), margin(logs)).values(), ["value", "low", "high"])
