"""Confidence intervals and verdicts, for many figures at once.

A worker is the unit of evidence, and NaN is a missing value. `timings.py` explains passes and stretches.
"""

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

Columns = dict[str, Any]  # by name, an array with a value for each row, or one value for all rows

# The chance that an interval misses the true value. A run that may add extra workers looks at its results twice, so
# its two looks share the 5%.
_MISS_RATE = 0.05
_MISS_RATE_BEFORE_EXTRA_WORKERS = 0.035
_MISS_RATE_AFTER_EXTRA_WORKERS = 0.015
_LEAST_PASSES_FOR_DRIFT = 6
# Of the variance of the machine's speed within a run, the share that its mean has between runs. Set by calibration.
_DRIFT_BETWEEN_RUNS = 0.5
# The standard deviation of a threaded time between runs, as a host moves its virtual cores. Set by calibration.
_PLACEMENT_BETWEEN_RUNS = 0.06
# In calibration, processes that stream through memory moved the ratios of calls on 8 MB of data by 1.1 to 2.1 times.
_SHARED_CACHE_HARM = 2.1


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. The bounds are NaN if only one worker measured it."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of(cls, row: Any, column: str) -> "Estimate":
        """Read a figure and its bounds from a row of the frame."""
        return cls(getattr(row, column), getattr(row, f"{column}_low"), getattr(row, f"{column}_high"))


@dataclass(frozen=True)
class Estimates:
    """An array of figures with their 95% intervals."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_logs(cls, logs: Any, half_width: Any) -> "Estimates":
        return cls(np.exp(logs), np.exp(logs - half_width), np.exp(logs + half_width))

    @classmethod
    def missing(cls, count: int) -> "Estimates":
        return cls.from_logs(np.full(count, np.nan), np.nan)

    def exactly_one_where(self, condition: np.ndarray) -> "Estimates":
        return Estimates(*(np.where(condition, 1.0, figures) for figures in (self.value, self.low, self.high)))

    def columns(self, name: str) -> Columns:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


@contextlib.contextmanager
def allowing_gaps() -> Iterator[None]:
    """Silence the warning that NumPy gives when too few values yield NaN, which is the answer wanted here."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


@allowing_gaps()
def margin(
    workers: np.ndarray,
    stretches: np.ndarray | None = None,
    drift: Any = 0,
    placement: Any = 0,
    initial_workers: int = 0,
) -> Any:
    """Return half the width of the 95% interval for the mean of the logs `workers[..., worker]`.

    `stretches[..., worker, stretch]` shows the spread within workers. Without it, the interval is Student's t.
    `drift` and `placement` widen the interval for what will differ in the next run, which more passes do not average
    away. `initial_workers` is the number of workers after which the run chose whether to add extra ones, or 0 if it had
    no such choice.
    """
    if stretches is None:
        stretches = workers[..., None]
    worker_count = np.isfinite(workers).sum(-1)
    standard_error, freedom = _standard_error(workers, stretches, worker_count)
    in_this_run = stdtrit(freedom, 1 - _miss_rate(worker_count, initial_workers) / 2) * standard_error
    between_runs = np.hypot(drift * math.sqrt(_DRIFT_BETWEEN_RUNS), placement * _PLACEMENT_BETWEEN_RUNS)
    return np.hypot(in_this_run, 2 * between_runs)


def _standard_error(workers: np.ndarray, stretches: np.ndarray, worker_count: Any) -> tuple[Any, Any]:
    """Return the standard error of the workers' mean, and its degrees of freedom.

    The variance within workers is known far better than the variance between them. So the two are estimated apart and
    added, with Satterthwaite's degrees of freedom.
    """
    within, within_freedom = _variance_within_workers(stretches, worker_count)
    between = np.maximum(0, np.nanvar(workers, -1, ddof=1) / worker_count - within)
    between_freedom = worker_count - 1
    satterthwaite = (within + between) ** 2 / (within**2 / within_freedom + between**2 / between_freedom)
    return np.sqrt(within + between), np.where(within > 0, satterthwaite, between_freedom)


def _variance_within_workers(stretches: np.ndarray, worker_count: Any) -> tuple[Any, Any]:
    """Return the variance that the spread within workers gives to their mean, and its degrees of freedom."""
    stretch_counts = np.isfinite(stretches).sum(-1)
    freedom = (stretch_counts - 1).clip(0).sum(-1)
    pooled_variance = np.nansum(stretch_counts * np.nanvar(stretches, -1), -1) / freedom
    mean_weight = np.nanmean(np.where(stretch_counts > 0, 1 / stretch_counts, np.nan), -1)
    return np.nan_to_num(pooled_variance * mean_weight / worker_count), freedom


def _miss_rate(worker_count: Any, initial_workers: int) -> Any:
    if not initial_workers:
        return _MISS_RATE
    return np.where(worker_count <= initial_workers, _MISS_RATE_BEFORE_EXTRA_WORKERS, _MISS_RATE_AFTER_EXTRA_WORKERS)


@allowing_gaps()
def drift(logs: np.ndarray, paces: np.ndarray) -> np.ndarray:
    """Return, for each row of passes, the standard deviation of the part of a figure that follows the machine's pace.

    It is negative if the figure falls as the machine slows. Ranks are used, so that one stalled pass does not decide.
    """
    correlation = np.nanmean(_standardised_ranks(logs) * _standardised_ranks(paces), 1)
    pass_count = np.isfinite(logs).sum(1)
    explained_beyond_chance = np.maximum(0, 1 - (1 - correlation**2) * (pass_count - 1) / (pass_count - 2))
    deviation = np.copysign(np.sqrt(explained_beyond_chance * np.nanvar(logs, 1, ddof=1)), correlation)
    return np.where(pass_count >= _LEAST_PASSES_FOR_DRIFT, np.nan_to_num(deviation), 0)


def with_shared_caches(drifts: np.ndarray, shares_caches: Any) -> np.ndarray:
    """Add, as drift, what other processes may have done to figures whose data shared a cache with theirs."""
    harm = math.log(_SHARED_CACHE_HARM) / 2 / math.sqrt(_DRIFT_BETWEEN_RUNS)  # `margin` turns it back into that factor
    return np.where(shares_caches, np.hypot(drifts, harm), drifts)


def _standardised_ranks(values: np.ndarray) -> np.ndarray:
    ranks = pd.DataFrame(values).rank(axis=1, method="min").to_numpy()
    return (ranks - np.nanmean(ranks, 1, keepdims=True)) / np.nanstd(ranks, 1, keepdims=True)


def verdicts(low: Any, high: Any) -> np.ndarray:
    """Return the verdict on each speed-up whose interval has these bounds."""
    is_faster = low > BAND
    is_slower = high < 1 / BAND
    is_same = (low >= 1 / BAND) & (high <= BAND)
    return np.select([is_faster, is_slower, is_same], ["faster", "slower", "same"], "unclear")


def interval(values: Iterable[float]) -> pd.Series:
    """Return the geometric mean of one positive value from each worker, as `value`, and its 95% interval.

    The interval runs from `low` to `high`. Use it for a figure that you derive from `Results.readings`.
    All three are NaN if a value is missing or not positive.

    >>> interval([10, 11, 12, 11]).round(1).to_dict()
    {'value': 11.0, 'low': 9.8, 'high': 12.4}
    """
    array = np.asarray(list(values), float)
    logs = np.log(array) if array.size and (array > 0).all() else np.array([np.nan])
    mean = Estimates.from_logs(logs.mean(), margin(logs))
    return pd.Series([mean.value, mean.low, mean.high], ["value", "low", "high"])
