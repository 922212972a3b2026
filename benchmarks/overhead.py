"""How much does the size of what a function holds, or is given, add to the time of `compare`?

Every function here only takes a length, so all of the time is opstudy's own. The usual start is the same comparison
with ten items. The ratio is the time beyond that, over the time of pickling the data once and loading it once.

    python benchmarks/overhead.py            # every row
    python benchmarks/overhead.py tensors    # the rows whose names hold a word
"""

import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import torch

import opstudy

Make = Callable[[int], Any]

TINY = 10


@dataclass
class Point:
    x: int
    label: str


def dataclasses(count: int) -> list:
    return [Point(i, f"point {i}") for i in range(count)]


def dicts(count: int) -> list:
    return [{"x": i, "label": f"point {i}"} for i in range(count)]


def tuples(count: int) -> list:
    return [(i, f"point {i}") for i in range(count)]


def tensors(count: int) -> list:
    return [torch.rand(4) for _ in range(count)]


def str_table(count: int) -> pd.DataFrame:
    ids = np.random.permutation(count)
    return pd.DataFrame({"name": [f"name {i}" for i in ids], "city": [f"city {i % 97}" for i in ids], "x": ids / 7})


def object_table(count: int) -> pd.DataFrame:
    return str_table(count).astype({"name": object, "city": object})


def as_closure(make: Make, count: int) -> opstudy.Results:
    data = make(count)
    variants = {"first": lambda x: x + len(data), "second": lambda x: count + x}
    return opstudy.compare(variants, setup=lambda: (np.random.rand(8),))


def as_input(make: Make, count: int) -> opstudy.Results:
    variants = {"first": lambda data, x: x + len(data), "second": lambda data, x: len(data) + x}
    return opstudy.compare(variants, setup=lambda: (make(count), np.random.rand(8)))


ROWS = [
    (as_closure, dataclasses, 100_000),
    (as_closure, dicts, 100_000),
    (as_closure, tuples, 100_000),
    (as_closure, tensors, 10_000),
    (as_input, tensors, 10_000),
    (as_closure, object_table, 300_000),
    (as_input, object_table, 300_000),
    (as_closure, str_table, 300_000),
    (as_input, str_table, 300_000),
]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    returned = function(*arguments)
    return time.perf_counter() - start, returned


def main(words: list[str]) -> None:
    print(f"{'seconds':34}{'compare':>8}{'start':>8}{'making':>8}{'dumps':>8}{'loads':>8}{'ratio':>8}")
    for compare, make, count in ROWS:
        name = f"{count:,} {make.__name__} {compare.__name__}".replace("_", " ")
        if not all(word in name for word in words):
            continue
        compare(make, TINY)  # which starts the interpreters, and has them import what this row needs
        start, _ = timed(compare, make, TINY)
        seconds, results = timed(compare, make, count)
        assert set(results.summary.status) == {"ok"}, results.summary.message
        making, data = timed(make, count)
        dumps, pickled = timed(cloudpickle.dumps, data)
        loads, _ = timed(pickle.loads, pickled)
        ratio = (seconds - start) / (dumps + loads)
        print(f"{name:34}{seconds:8.2f}{start:8.2f}{making:8.3f}{dumps:8.3f}{loads:8.3f}{ratio:8.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
