"""Rewrites of pandas operations, on tables without missing values."""

import numpy as np
import pandas as pd
from numpy.random import rand, randint, randn

from .inputs import Draw
from .operation import operation

SERIES = {"n": 1000}
TABLE = {"n": 1000, "groups": 10}


def series(n: int) -> tuple:
    return (pd.Series(randn(n)),)


def table(n: int, groups: int) -> tuple:
    return (pd.DataFrame({"key": randint(groups, size=n), "value": randn(n)}),)


def draw_series(draw: Draw) -> tuple:
    return (pd.Series(draw.array(draw.size()), copy=False),)


def draw_table(draw: Draw) -> tuple:
    n = draw.size()
    return (pd.DataFrame({"key": draw.integers(draw.size(), n), "value": draw.array(n)}, copy=False),)


@operation(baseline=lambda frame: frame.groupby("key")["value"].mean(), setup=table, case=TABLE, draw=draw_table)
def group_mean(frame: pd.DataFrame) -> pd.Series:
    keys = frame["key"].to_numpy()
    codes = keys - keys.min()
    counts = np.bincount(codes)
    present = np.flatnonzero(counts > 0)
    means = np.bincount(codes, frame["value"].to_numpy())[present] / counts[present]
    return pd.Series(means, pd.Index(present + keys.min(), name="key"), name="value")


@operation(baseline=lambda x: x.rolling(5, min_periods=1).max(), setup=series, case=SERIES, draw=draw_series)
def rolling_max(x: pd.Series) -> pd.Series:
    values = x.to_numpy()
    out = values.copy()
    for lag in range(1, min(5, len(values))):
        out[lag:] = np.maximum(out[lag:], values[:-lag])
    return pd.Series(out, x.index, name=x.name)


@operation(baseline=lambda x: x.rank(), setup=series, case=SERIES, draw=draw_series)
def rank(x: pd.Series) -> pd.Series:
    values = x.to_numpy()
    order = np.argsort(values)
    ordered = values[order]
    edges = np.flatnonzero(np.concatenate([[True], ordered[1:] > ordered[:-1], [True]]))
    ranks = np.empty(len(values))
    ranks[order] = np.repeat((edges[:-1] + edges[1:] + 1) / 2.0, np.diff(edges))
    return pd.Series(ranks, x.index, name=x.name)


@operation(baseline=lambda x: x.ewm(span=9).mean(), setup=series, case=SERIES, draw=draw_series)
def exponential_mean(x: pd.Series) -> pd.Series:
    decay = 1.0 - 2.0 / (9 + 1)
    values = x.to_numpy()
    out = np.empty(len(values))
    total, weight = 0.0, 0.0
    for i in range(len(values)):
        total = total * decay + values[i]
        weight = weight * decay + 1.0
        out[i] = total / weight
    return pd.Series(out, x.index, name=x.name)


@operation(
    baseline=lambda prices: prices / prices.cummax() - 1,
    setup=lambda n: (pd.Series(1 + rand(n)),),
    case=SERIES,
    draw=lambda draw: (draw_series(draw)[0].abs() + 1e-6,),
)
def drawdown(prices: pd.Series) -> pd.Series:
    values = prices.to_numpy()
    block = 100
    out = np.empty(len(values))
    peak = -np.inf
    for start in range(0, len(values), block):
        part = values[start : start + block]
        peaks = np.maximum(np.maximum.accumulate(part), peak)
        out[start : start + block] = part / peaks - 1.0
        peak = peaks[-1]
    return pd.Series(out, prices.index, name=prices.name)


@operation(baseline=lambda frame: frame.groupby("key").cumcount(), setup=table, case=TABLE, draw=draw_table)
def group_count(frame: pd.DataFrame) -> pd.Series:
    order = np.argsort(frame["key"].to_numpy(), kind="stable")
    keys = frame["key"].to_numpy()[order]
    places = np.arange(len(keys))
    is_first = np.append(True, keys[1:] != keys[:-1])
    out = np.empty_like(places)
    out[order] = places - np.maximum.accumulate(np.where(is_first, places, 0))
    return pd.Series(out, frame.index)


@operation(baseline=lambda x: x.rolling(5, min_periods=1).mean(), setup=series, case=SERIES, draw=draw_series)
def rolling_mean(x: pd.Series) -> pd.Series:
    window = 5
    sums = np.convolve(x.to_numpy(), np.ones(window))[: len(x)]
    return pd.Series(sums / np.minimum(np.arange(len(x)) + 1, window), x.index, name=x.name)


@operation(
    baseline=lambda x: pd.cut(x, [-np.inf, -1, 0, 1, np.inf], labels=False), setup=series, case=SERIES, draw=draw_series
)
def cut(x: pd.Series) -> pd.Series:
    values = x.to_numpy()
    codes = (values > -1.0).astype(np.int64) + (values > 0.0) + (values > 1.0)
    return pd.Series(codes, x.index, name=x.name)
