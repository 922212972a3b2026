"""Rewrites of NumPy and SciPy operations. Axes are given by keyword, which is how the fault rules know them."""

import numpy as np
import scipy.special
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import rand, randint, randn

from .inputs import Draw
from .operation import operation

VECTOR = {"n": 1024}
MATRIX = {"rows": 64, "cols": 32}


def draw_window(draw: Draw) -> tuple:
    n = draw.size()
    return draw.array(n), min(n, draw.small())


@operation(
    baseline=lambda x, window: sliding_window_view(x, window, axis=-1).mean(-1),
    setup=lambda n, window: (randn(n), window),
    case=VECTOR | {"window": 8},
    draw=draw_window,
)
def moving_average(x: ndarray, window: int) -> ndarray:
    count = x.shape[-1] - window + 1
    total = x[..., :count].copy()
    for offset in range(1, window):
        total += x[..., offset : offset + count]
    return total / window


@operation(
    baseline=lambda x: np.histogram(x, bins=16, range=(-4, 4))[0],
    setup=lambda n: (randn(n),),
    case=VECTOR,
    draw=lambda draw: (draw.array(draw.size() * draw.small()),),
)
def histogram(x: ndarray) -> ndarray:
    inside = x[(x >= -4.0) & (x <= 4.0)]
    bins = np.floor(inside * 2.0).astype(np.int64) + 8
    return np.bincount(np.minimum(bins, 15), minlength=16)


@operation(
    baseline=lambda edges, x: np.searchsorted(edges, x),
    setup=lambda edges, n: (np.sort(randn(edges)), randn(n)),
    case=VECTOR | {"edges": 128},
    draw=lambda draw: (draw.arrange(np.sort(draw.array(draw.size()))), draw.array(draw.size())),
)
def searchsorted(edges: ndarray, x: ndarray) -> ndarray:
    low, high = np.zeros(x.shape, np.int64), np.full(x.shape, len(edges))
    for _ in range(len(edges).bit_length()):
        middle = (low + high) // 2
        above = (low < high) & (edges[np.minimum(middle, len(edges) - 1)] < x)
        low, high = np.where(above, middle + 1, low), np.where(above, high, middle)
    return low


@operation(
    baseline=lambda x: scipy.special.expit(x),
    setup=lambda n: (randn(n).astype(np.float32),),
    case=VECTOR,
    draw=lambda draw: (draw.array(draw.size(), dtype=np.float32),),
)
def sigmoid(x: ndarray) -> ndarray:
    exp = np.exp(-np.abs(x))
    return np.where(x >= 0.0, 1.0 / (1.0 + exp), exp / (1.0 + exp))


@operation(
    baseline=lambda x: np.atleast_2d(np.cov(x, rowvar=False)),
    setup=lambda rows, cols: (randn(rows, cols),),
    case=MATRIX,
    draw=lambda draw: (draw.array(draw.size(least=2), draw.small()),),
)
def covariance(x: ndarray) -> ndarray:
    rows, cols = x.shape
    block = 32
    mean = x.mean(axis=0)
    total = np.zeros((cols, cols))
    for start in range(0, rows, block):
        centred = x[start : start + block] - mean
        total += centred.T @ centred
    return total / (rows - 1)


@operation(
    baseline=lambda x, q: np.quantile(x, q, axis=-1),
    setup=lambda rows, cols: (randn(rows, cols), 0.9),
    case=MATRIX,
    draw=lambda draw: (draw.array(*draw.batch(), draw.size()), draw.choice([0.0, 0.25, 0.5, 0.9, 1.0])),
)
def quantile(x: ndarray, q: float) -> ndarray:
    ordered = np.sort(x, axis=-1)
    position = q * (x.shape[-1] - 1)
    below = int(position)
    above = min(below + 1, x.shape[-1] - 1)
    return ordered[..., below] + (ordered[..., above] - ordered[..., below]) * (position - below)


def draw_interpolation(draw: Draw) -> tuple:
    knots = np.unique(draw.array(draw.size()))
    return draw.array(draw.size()), draw.arrange(knots), draw.array(len(knots))


@operation(
    baseline=lambda x, knots, values: np.interp(x, knots, values),
    setup=lambda n, knots: (rand(n), np.linspace(0, 1, knots), randn(knots)),
    case=VECTOR | {"knots": 64},
    draw=draw_interpolation,
)
def interpolate(x: ndarray, knots: ndarray, values: ndarray) -> ndarray:
    x = x.clip(knots[0], knots[-1])
    left = np.searchsorted(knots, x, side="right") - 1
    right = np.minimum(left + 1, len(knots) - 1)
    width = knots[right] - knots[left]
    share = (x - knots[left]) / np.where(width > 0.0, width, 1.0)
    return values[left] + share * (values[right] - values[left])


def draw_centres(draw: Draw) -> tuple:
    width = draw.small()
    return draw.array(draw.size(), width), draw.array(draw.size(), width)


@operation(
    baseline=lambda points, centres: ((points[:, None] - centres) ** 2).sum(-1).argmin(1),
    setup=lambda n, centres, width: (randn(n, width), randn(centres, width)),
    case={"n": 256, "centres": 16, "width": 8},
    draw=draw_centres,
)
def nearest_centre(points: ndarray, centres: ndarray) -> ndarray:
    (count, _), (choices, _) = points.shape, centres.shape
    best, nearest = np.full(count, np.inf), np.zeros(count, np.int64)
    for index in range(choices):
        distance = ((points - centres[index]) ** 2).sum(axis=1)
        nearest[distance < best] = index
        best = np.minimum(best, distance)
    return nearest


@operation(
    baseline=lambda a, b: np.logaddexp(a, b),
    setup=lambda n: (randn(n).astype(np.float32), randn(n).astype(np.float32)),
    case=VECTOR,
    draw=lambda draw: tuple(draw.array(2, draw.size(), dtype=np.float32)),
)
def logaddexp(a: ndarray, b: ndarray) -> ndarray:
    return np.maximum(a, b) + np.log1p(np.exp(-np.abs(a - b)))


@operation(
    baseline=lambda x: np.gradient(x, 0.5, axis=-1),
    setup=lambda rows, cols: (randn(rows, cols),),
    case=MATRIX,
    draw=lambda draw: (draw.array(*draw.batch(), draw.size(least=2)),),
)
def gradient(x: ndarray) -> ndarray:
    spacing = 0.5
    out = np.empty_like(x)
    out[..., 1:-1] = (x[..., 2:] - x[..., :-2]) / (2.0 * spacing)
    out[..., 0] = (x[..., 1] - x[..., 0]) / spacing
    out[..., -1] = (x[..., -1] - x[..., -2]) / spacing
    return out


def stock_iou(a: ndarray, b: ndarray) -> ndarray:
    """Boxes are rows of x, y, width and height."""
    low = np.maximum(a[:, None, :2], b[:, :2])
    high = np.minimum(a[:, None, :2] + a[:, None, 2:], b[:, :2] + b[:, 2:])
    overlap = (high - low).clip(0).prod(-1)
    return overlap / (a[:, None, 2:].prod(-1) + b[:, 2:].prod(-1) - overlap + 1e-9)


@operation(
    baseline=stock_iou,
    setup=lambda n: (rand(n, 4), rand(n, 4)),
    case={"n": 64},
    draw=lambda draw: tuple(draw.arrange(np.abs(draw.array(draw.size(), 4))) for _ in range(2)),
)
def box_overlap(a: ndarray, b: ndarray) -> ndarray:
    ax, ay, a_width, a_height = a.T[..., None]
    bx, by, b_width, b_height = b.T
    width = (np.minimum(ax + a_width, bx + b_width) - np.maximum(ax, bx)).clip(0.0)
    height = (np.minimum(ay + a_height, by + b_height) - np.maximum(ay, by)).clip(0.0)
    overlap = width * height
    return overlap / (a_width * a_height + b_width * b_height - overlap + 1e-9)


def stock_segment_max(values: ndarray, segments: ndarray) -> ndarray:
    out = np.full(segments.max() + 1, -np.inf)
    np.maximum.at(out, segments, values)
    return out[np.unique(segments)]


def draw_segments(draw: Draw) -> tuple:
    n = draw.size()
    return draw.array(n), draw.integers(draw.size(), n)


@operation(
    baseline=stock_segment_max,
    setup=lambda n, segments: (randn(n), randint(segments, size=n)),
    case=VECTOR | {"segments": 32},
    draw=draw_segments,
)
def segment_max(values: ndarray, segments: ndarray) -> ndarray:
    order = np.argsort(segments)
    ordered = segments[order]
    starts = np.flatnonzero(ordered[1:] > ordered[:-1]) + 1
    return np.maximum.reduceat(values[order], np.append(0, starts))
