"""A whole minibatch logistic regression, in which the gather is one step of each iteration."""

import time
from pathlib import Path

import numpy as np
import threadpoolctl

from opstudy.errors import require_whole_number
from opstudy.ops._gather import fancy_index, in_both_orders, take, with_pool
from opstudy.spec import Function, Pool, Variant

_STEP = 0.5
_PUBLISHED_VALUES = 100_000 * 50


def fit(gather: Function, table: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Gradient descent. The last weight is the intercept."""
    weights = np.zeros(table.shape[1] + 1)
    for rows in batches:
        batch = np.ascontiguousarray(gather(table, rows))
        errors = 1 / (1 + np.exp(-(batch @ weights[:-1] + weights[-1]))) - labels[rows]
        weights -= _STEP * np.append(errors @ batch, errors.sum()) / len(rows)
    return weights


def fit_by_take(table: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> np.ndarray:
    return fit(take, table, labels, batches)


def fit_by_fancy_index(table: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> np.ndarray:
    return fit(fancy_index, table, labels, batches)


def with_batches(table: np.ndarray, labels: np.ndarray, iterations: int, batch: int, seed: int) -> tuple:
    return table, labels, np.random.default_rng(seed).integers(len(table), size=(iterations, batch))


def load_for_gather(folder: str, batch: int, seed: int) -> tuple[np.ndarray, Pool]:
    """A user's table, in Fortran order. It is read and not mapped: a file's pages are smaller than an array's."""
    return with_pool(np.load(Path(folder) / "table.npy"), batch, np.random.default_rng(seed))


def load_for_fit(folder: str, iterations: int, batch: int, seed: int) -> tuple:
    table, labels = (np.load(Path(folder) / name) for name in ("table.npy", "labels.npy"))
    return with_batches(table, labels, iterations, batch, seed)


def iterations_for(values: int, usual: int) -> int:
    """In Fortran order each iteration copies the table, so one above the published size gets fewer."""
    return int(np.clip(usual * _PUBLISHED_VALUES // values, 2, usual))


def timeout_for(values: int, iterations: int) -> float:
    return max(60, iterations * values / 2e6)


def require_iterations(iterations: int) -> None:
    require_whole_number("iterations", iterations, most=100_000)  # their row numbers take 0.8 GB


def indexing_shares(table: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> dict[str, list[float]]:
    """For each variant, the share of a fit that its gather takes, in three profiled fits."""
    tables = {"C": np.ascontiguousarray(table), "Fortran": table}
    with threadpoolctl.threadpool_limits(1):
        return {
            f"{name}, {order}": [_share(gather, ordered, labels, batches) for _ in range(3)]
            for name, gather in {"take": take, "table[rows]": fancy_index}.items()
            for order, ordered in tables.items()
        }


def _share(gather: Function, *arguments: np.ndarray) -> float:
    indexing = 0.0

    def timed_gather(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        nonlocal indexing
        start = time.perf_counter()
        batch = gather(table, rows)
        indexing += time.perf_counter() - start
        return batch

    start = time.perf_counter()
    fit(timed_gather, *arguments)
    return indexing / (time.perf_counter() - start)


_BOTH: dict[str, Variant] = {
    **in_both_orders("take", fit_by_take, "batch = table.take(rows, axis=0)"),
    **in_both_orders("table[rows]", fit_by_fancy_index, "batch = table[rows]"),
}
# The baseline is timed twice, as its own control, so the slow variant would be a costly one.
VARIANTS = {"take, C": _BOTH["take, C"], **_BOTH}
