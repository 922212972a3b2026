"""Gather a minibatch of rows from a table, in C or in Fortran order."""

import numpy as np
import torch

from opstudy.errors import require_whole_number
from opstudy.ops._from_layout import gather_variants, with_pool
from opstudy.spec import Op, Pool, grid


def reference(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the rows. It takes one at a time, so that it shares no fault with a library's gather."""
    gathered = [table[row] for row in rows.tolist()]
    return np.array(gathered, table.dtype).reshape(len(rows), table.shape[1])


def setup(rows: int, cols: int = 50, batch: int = 1000) -> tuple[np.ndarray, Pool]:
    """Return a float64 table in Fortran order, as pandas hands it over, and batches drawn with replacement."""
    generator = np.random.default_rng(torch.initial_seed())
    return with_pool(generator.random((cols, rows)).T, batch, generator)


def footprint(rows: int, cols: int = 50, batch: int = 1000) -> float:
    """Return the bytes that a case needs, or raise if its sizes are not positive whole numbers."""
    require_whole_number("rows", rows)
    require_whole_number("cols", cols)
    require_whole_number("batch", batch)
    table_bytes = 8 * cols * rows
    batch_bytes = 8 * cols * batch
    # A worker holds the table, two copies in C order, and the copy that `take` makes.
    return 4 * table_bytes + 6 * batch_bytes + 200 * batch


_SMALL = np.asfortranarray(np.arange(15.0).reshape(5, 3))

OP = Op(
    name="minibatch gather",
    variants=gather_variants(),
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
