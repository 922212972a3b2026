"""Get a minibatch onto an accelerator: gather it on the host and send it, or keep the whole table there."""

import numpy as np
import torch
from torch import Tensor

from opstudy.ops import _gather
from opstudy.spec import Op, Pool, Variant, grid


def gather_and_send(table: np.ndarray, rows: np.ndarray, marker: Tensor) -> Tensor:
    return torch.from_numpy(table[rows]).to(marker.device)


def send_table(table: np.ndarray, rows: Pool, marker: Tensor) -> tuple:
    return torch.from_numpy(np.ascontiguousarray(table)).to(marker.device), rows, marker


def gather_there(table: Tensor, rows: np.ndarray, marker: Tensor) -> Tensor:
    return table.index_select(0, torch.from_numpy(rows).to(marker.device))


def reference(table: np.ndarray, rows: np.ndarray, marker: Tensor) -> np.ndarray:
    return _gather.reference(table, rows)


def setup(rows: int, cols: int = 50, batch: int = 1000) -> tuple[np.ndarray, Pool, Tensor]:
    """float32, which every device holds. Arrays stay on the host; the marker is moved, and so names the device."""
    table, batches = _gather.setup(rows, cols, batch)
    return table.astype(np.float32), batches, torch.zeros(1)


OP = Op(
    name="minibatch onto the device",
    variants={
        **_gather.in_both_orders("gather and send", gather_and_send, "torch.from_numpy(table[rows]).to(device)"),
        "table on the device": Variant(
            gather_there,
            prepare=send_table,
            paste="table = torch.from_numpy(np.ascontiguousarray(table)).to(device)  # once\n"
            "table.index_select(0, torch.from_numpy(rows).to(device))",
        ),
    },
    reference=reference,
    check="exact",
    setup=setup,
    cases=grid(rows=[100_000]),
    footprint=_gather.footprint,
    reads_all_input=False,
    edge_cases={},
)
