"""Does opstudy give what a plain loop of several seconds gives, on functions that mislead short benchmarks?

The plain loops run in a new interpreter that has imported torch, on a quiet machine, with 64 inputs in turn.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
import pandas as pd
import torch
from calibration import busy_processes

import opstudy

LOOP_SECONDS = 4
INPUT_COUNT = 64
# It goes through more memory than any cache holds, so a process that shares its core comes back to empty caches.
STREAMING = "import numpy\nx = numpy.ones(2**24)\nwhile True: x += 1"


def sines(x, times):
    for _ in range(times):
        result = np.sin(x)
    return result


def plain(times):
    return lambda: lambda x: sines(x, times)


def warming_up():
    count = itertools.count(1)
    return lambda x: sines(x, 100 if next(count) <= 20 else 10)


def stalling():
    count = itertools.count(1)
    return lambda x: sines(x, 16_000 if next(count) % 500 == 0 else 1)


class Node:
    def __init__(self, parent):
        self.parent = parent
        self.children = []


def building_trees(links_to_parent):
    def build(x):
        root = Node(None)
        root.children += [Node(root if links_to_parent else None) for _ in range(300)]
        return x + len(root.children)

    return lambda: build


@numba.njit
def filter_with_branch(x):
    kept, count = np.empty_like(x), 0
    for value in x:
        if value > 0:
            kept[count] = value
            count += 1
    return kept[:count]


@numba.njit
def filter_without_branch(x):
    kept, count = np.empty_like(x), 0
    for value in x:
        kept[count] = value
        count += value > 0
    return kept[:count]


def random_values(count):
    return lambda: (np.random.randn(count),)


class Pair(NamedTuple):
    """Each of the two makes the function to time, with its state as new."""

    baseline: Callable
    variant: Callable
    setup: Callable
    loop_writes_output: bool = False
    busy_processes: int = 0


PAIRS = {
    "a late warm-up": Pair(plain(20), warming_up, random_values(1000)),
    "a rare stall": Pair(plain(4), stalling, random_values(1000)),
    "garbage": Pair(building_trees(False), building_trees(True), random_values(4)),
    "a learnt branch": Pair(lambda: filter_with_branch, lambda: filter_without_branch, random_values(2000)),
    "unwritten pages": Pair(
        lambda: lambda rows: np.full((rows, 4000), 0.0),
        lambda: lambda rows: np.zeros((rows, 4000)),
        lambda: (8000,),
        loop_writes_output=True,
    ),
    "a busy machine, short calls": Pair(plain(20), plain(10), random_values(1000), busy_processes=5),
    "a busy machine, long calls": Pair(plain(4000), plain(2000), random_values(1000), busy_processes=5),
    "a busy machine, data in the shared cache": Pair(
        lambda: lambda x: np.sum(x) + 0 * np.sin(x[:100_000]).sum(),
        lambda: np.sum,
        random_values(1_000_000),
        busy_processes=5,
    ),
}


def loop_seconds(pair, make_function):
    """Return a call's mean time in a plain loop."""
    function = make_function()
    input_count = INPUT_COUNT if np.size(pair.setup()[0]) < 10_000 else 1
    inputs = [pair.setup() for _ in range(input_count)]
    function(*inputs[0])  # Numba compiles here
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < LOOP_SECONDS:
        for arguments in inputs:
            output = function(*arguments)
            if pair.loop_writes_output:
                output.fill(1)
            del output
        calls += input_count
    return (time.perf_counter() - start) / calls


def compare(pair, seed):
    variants = {
        "baseline": opstudy.Variant(prepare=lambda *_: pair.baseline()),
        "variant": opstudy.Variant(prepare=lambda *_: pair.variant()),
    }
    start = time.perf_counter()
    with busy_processes(pair.busy_processes, STREAMING):
        row = opstudy.compare(variants, setup=pair.setup, threads=1, seed=seed).summary.iloc[1].copy()
    row["elapsed"] = time.perf_counter() - start
    return row


def describe(name, runs):
    truths, rows = [], []
    for seed in range(runs):
        truths.append(float(subprocess.check_output([sys.executable, __file__, "--loop", name])))
        rows.append(compare(PAIRS[name], seed))
    rows = pd.DataFrame(rows).sort_values("speedup")
    middle, truth = rows.iloc[len(rows) // 2], statistics.median(truths)
    return {
        "plain loop": f"{truth:.3g}× ({min(truths):.3g}–{max(truths):.3g})",
        "opstudy's middle run": f"{middle.speedup:.3g}× ({middle.speedup_low:.3g}–{middle.speedup_high:.3g})",
        "all its runs": f"{rows.speedup.min():.3g}–{rows.speedup.max():.3g}",
        "verdicts": ", ".join(f"{verdict} {count}" for verdict, count in rows.verdict.value_counts().items()),
        "intervals that hold the loop's": (rows.speedup_low.le(truth) & rows.speedup_high.ge(truth)).sum(),
        "seconds": round(rows.elapsed.median(), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=PAIRS, nargs="+")
    parser.add_argument("--loop", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.loop:
        pair = PAIRS[arguments.loop]
        print(loop_seconds(pair, pair.baseline) / loop_seconds(pair, pair.variant))
        return
    print(pd.DataFrame({name: describe(name, arguments.runs) for name in arguments.only or PAIRS}).T.to_string())


if __name__ == "__main__":
    main()
