"""Written by `make export` from notebooks/layout.ipynb. Edit the notebook, and not this file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import opstudy
from opstudy import Pool, Variant


def take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return table.take(rows, axis=0)


def fancy_index(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return table[rows]


def index_select(table: np.ndarray, rows: np.ndarray) -> torch.Tensor:
    return torch.index_select(torch.from_numpy(table), 0, torch.from_numpy(rows))


def iloc(frame: Any, rows: np.ndarray) -> Any:
    return frame.iloc[rows]


def opstudy_take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return opstudy.kernels.take_rows(table, rows)


def to_c_order(table: np.ndarray, *rest: Any) -> tuple:
    return np.ascontiguousarray(table), *rest


def to_frame(table: np.ndarray, rows: Any) -> tuple:
    import pandas as pd

    return pd.DataFrame(table, copy=False), rows  # a copy would be in Fortran order, whatever came in


def to_c_order_frame(table: np.ndarray, rows: Any) -> tuple:
    return to_frame(*to_c_order(table, rows))


def in_both_orders(name: str, function: Callable, **options: Any) -> dict[str, Variant]:
    return {
        f"{name}, Fortran": Variant(function, **options),
        f"{name}, C": Variant(function, prepare=to_c_order, advice="Store the table in C order", **options),
    }


def with_pool(table: np.ndarray, batch: int, generator: np.random.Generator) -> tuple[np.ndarray, Pool]:
    """Each call takes the next batch of the pool. Together they reach 128 MiB of rows, more than a cache holds."""
    count = int(np.clip(2**27 // (8 * batch * table.shape[1]), 8, 2048))
    return table, Pool(generator.integers(len(table), size=(count, batch)))


def gather_variants() -> dict[str, Variant]:
    """Add your own here. The first is the baseline."""
    return {
        **in_both_orders("take", take),
        **in_both_orders("table[rows]", fancy_index),
        **in_both_orders("index_select", index_select),
        "iloc, Fortran": Variant(iloc, prepare=to_frame),
        "iloc, C": Variant(iloc, prepare=to_c_order_frame, advice="Store the table in C order"),
        **in_both_orders("opstudy", opstudy_take, needs=["numba"], devices=["cpu"]),
    }
