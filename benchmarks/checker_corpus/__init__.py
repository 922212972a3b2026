"""The operations, faults and oracle of `benchmarks/checker.py`. A model wrote them, without reading the search."""

from . import numpy_operations, pandas_operations, torch_operations
from .operation import Operation

OPERATIONS = [
    value
    for module in (torch_operations, numpy_operations, pandas_operations)
    for value in vars(module).values()
    if isinstance(value, Operation)
]
# Position alone decides the part, so reordering the operations would leak held-out ones into the tuning part.
PARTS = {
    "tuning": [operation for position, operation in enumerate(OPERATIONS, 1) if position % 3],
    "held-out": OPERATIONS[2::3],
}
