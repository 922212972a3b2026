"""How often are verdicts right? Compare functions whose true ratio is known, at the quick preset.

Each comparison times a workload done 10 times against an identical twin, and against the same done 11 times.
"""

import argparse
import contextlib
import sys

import numpy as np
import pandas as pd
import torch

import opstudy
from opstudy.system.processes import guarded

WORKLOADS = {
    "softmax": (lambda n: torch.randn(n, 128), lambda x: torch.softmax(x, -1)),
    "cummax": (lambda n: torch.randn(n, 16), lambda x: torch.cummax(x, 1).values),
    "matmul": (lambda n: torch.randn(n, 32), lambda x: x.T @ x),
    "gather": (lambda n: np.random.rand(n, 50), lambda x: x[np.arange(0, len(x), 2)]),
    "python": (lambda n: list(range(n)), lambda x: sum(value * value for value in x)),
}
SIZES = [4, 32, 256, 1024, 4096]


def repeated(times):
    def variant(work, x):
        for _ in range(times - 1):
            work(x)
        return work(x)

    return variant


def setup(workload, size):
    make, work = WORKLOADS[workload]
    return work, make(size)


def measure(calls, threads):
    variants = {"baseline": repeated(10), "identical": repeated(10), "10% more work": repeated(11)}
    cases = opstudy.grid(workload=WORKLOADS, size=SIZES)
    runs = [opstudy.compare(variants, setup=setup, cases=cases, threads=threads, seed=seed) for seed in range(calls)]
    return pd.concat([run.summary for run in runs], ignore_index=True)


def describe(rows):
    for variant, true_speedup in {"identical": 1.0, "10% more work": 1 / 1.1}.items():
        own = rows[rows.variant == variant]
        shares = ", ".join(f"{v} {(own.verdict == v).mean():.0%}" for v in ("faster", "slower", "same", "unclear"))
        covered = ((own.speedup_low <= true_speedup) & (true_speedup <= own.speedup_high)).mean()
        error = (own.speedup / true_speedup - 1).abs()
        print(f"  {variant}, {len(own)} comparisons: {shares}")
        print(f"    the interval holds the true ratio in {covered:.0%}; ", end="")
        print(f"the estimate is off by {error.median():.1%} at the median and {error.max():.1%} at worst")
    print(f"  flagged busy: {rows.busy.mean():.0%}; calls of {rows.seconds.min():.1e} to {rows.seconds.max():.1e} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=4, help="calls of compare, of 25 comparisons each")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", choices=["quiet", "busy"])
    parser.add_argument("--csv", help="also write each comparison's row to this file")
    arguments = parser.parse_args()
    measured = {}
    for condition in [arguments.only] if arguments.only else ["quiet", "busy"]:
        spinner = guarded([sys.executable, "-c", "while True: pass"])
        with spinner if condition == "busy" else contextlib.nullcontext():
            measured[condition] = measure(arguments.calls, arguments.threads)
        print({"quiet": "Quiet machine", "busy": "One core busy"}[condition])
        describe(measured[condition])
    if arguments.csv:
        pd.concat(measured, names=["condition"]).to_csv(arguments.csv)


if __name__ == "__main__":
    main()
