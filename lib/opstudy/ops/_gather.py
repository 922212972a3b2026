"""Gather a minibatch of rows from a table, in C or in Fortran order."""

from typing import Any

import numpy as np
import torch

import opstudy
from opstudy.errors import require_whole_number
from opstudy.ops._common import kernel
from opstudy.spec import Function, Op, Pool, Variant, grid

_POOL_BYTES = 2**27  # the batches of a pool together reach more rows than a cache holds


def take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return table.take(rows, axis=0)


def fancy_index(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return table[rows]


def index_select(table: np.ndarray, rows: np.ndarray) -> torch.Tensor:
    return torch.index_select(torch.from_numpy(table), 0, torch.from_numpy(rows))


def iloc(frame: Any, rows: np.ndarray) -> Any:
    return frame.iloc[rows]


def our_kernel(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return opstudy.kernels.take_rows(table, rows)


def to_c_order(table: np.ndarray, *rest: Any) -> tuple:
    return np.ascontiguousarray(table), *rest


def to_frame(table: np.ndarray, rows: Any) -> tuple:
    import pandas as pd

    return pd.DataFrame(table, copy=False), rows  # a copy would be in Fortran order, whatever came in


def to_c_order_frame(table: np.ndarray, rows: Any) -> tuple:
    return to_frame(*to_c_order(table, rows))


def reference(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """One row at a time, so that it shares no fault with a library's gather."""
    return np.array([table[row] for row in rows.tolist()], table.dtype).reshape(len(rows), table.shape[1])


def setup(rows: int, cols: int = 50, batch: int = 1000) -> tuple[np.ndarray, Pool]:
    """A float64 table in Fortran order, as pandas hands it over, and batches drawn with replacement."""
    generator = np.random.default_rng(torch.initial_seed())
    return with_pool(generator.random((cols, rows)).T, batch, generator)


def with_pool(table: np.ndarray, batch: int, generator: np.random.Generator) -> tuple[np.ndarray, Pool]:
    batches = int(np.clip(_POOL_BYTES // (8 * batch * table.shape[1]), 8, 2048))
    return table, Pool(generator.integers(len(table), size=(batches, batch)))


def footprint(rows: int, cols: int = 50, batch: int = 1000) -> float:
    for name, value in {"rows": rows, "cols": cols, "batch": batch}.items():
        require_whole_number(name, value)
    return 8 * cols * (4 * rows + 6 * batch) + 200 * batch  # the table, two in C order, and take's own copy


def in_both_orders(name: str, function: Function, paste: str) -> dict[str, Variant]:
    return {
        f"{name}, Fortran": Variant(function, paste=paste),
        f"{name}, C": Variant(function, prepare=to_c_order, paste=f"{_CONVERT}\n{paste}"),
    }


_CONVERT = "table = np.ascontiguousarray(table)  # once"
_SMALL = np.asfortranarray(np.arange(15.0).reshape(5, 3))

OP = Op(
    name="minibatch gather",
    variants={
        **in_both_orders("take", take, "table.take(rows, axis=0)"),
        **in_both_orders("table[rows]", fancy_index, "table[rows]"),
        **in_both_orders("index_select", index_select, "torch.index_select(table_tensor, 0, rows_tensor)"),
        "iloc, Fortran": Variant(iloc, prepare=to_frame, paste="frame.iloc[rows]"),
        "iloc, C": Variant(
            iloc,
            prepare=to_c_order_frame,
            paste=f"{_CONVERT}\nframe = pd.DataFrame(table, copy=False)\nframe.iloc[rows]",
        ),
        "opstudy, Fortran": kernel(our_kernel, "take_rows", "take_rows(table, rows)"),
        "opstudy, C": kernel(our_kernel, "take_rows", f"{_CONVERT}\ntake_rows(table, rows)", to_c_order),
    },
    reference=reference,
    check="exact",
    setup=setup,
    cases=grid(rows=[1000, 100_000]),
    footprint=footprint,
    reads_all_input=False,
    edge_cases={
        "Fortran order": (np.asfortranarray([[0.0, 1, 2], [3, 4, 5]]), np.array([1, 0])),
        "row out of range": (_SMALL, np.array([5])),
        "repeated rows": (_SMALL, np.array([4, 4, 0])),
        "no rows": (_SMALL, np.array([], np.int64)),
        "strided table": (np.arange(60.0).reshape(10, 6)[::2, ::2], np.array([3, 1])),
    },
)
