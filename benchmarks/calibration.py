"""How often are verdicts right? Compare functions whose true ratio is known.

Each comparison times a workload done several times against an identical twin, and against the same done once more.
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
VERDICTS = ["faster", "slower", "same", "unclear"]


def repeated(times):
    def variant(work, x):
        for _ in range(times - 1):
            work(x)
        return work(x)

    return variant


def setup(workload, size):
    make, work = WORKLOADS[workload]
    return work, make(size)


def measure(calls, threads, preset, times):
    variants = {"baseline": repeated(times), "identical": repeated(times), "more work": repeated(times + 1)}
    cases = opstudy.grid(workload=WORKLOADS, size=SIZES)
    options = {"setup": setup, "cases": cases, "threads": threads, "preset": preset}
    runs = [opstudy.compare(variants, seed=seed, **options) for seed in range(calls)]
    return pd.concat([run.summary for run in runs], ignore_index=True)


def describe(rows, times):
    for variant, true_speedup in {"identical": 1.0, "more work": times / (times + 1)}.items():
        compared = rows[rows.variant == variant]
        counts = ", ".join(f"{verdict} {(compared.verdict == verdict).sum()}" for verdict in VERDICTS)
        covered = ((compared.speedup_low <= true_speedup) & (true_speedup <= compared.speedup_high)).mean()
        excludes = ((compared.speedup_low > 1) | (compared.speedup_high < 1)).mean()
        error = (compared.speedup / true_speedup - 1).abs()
        print(f"  {variant}, {len(compared)} comparisons: {counts}")
        print(f"    the interval holds the true ratio in {covered:.0%}, and excludes 1 in {excludes:.0%}; ", end="")
        print(f"the estimate is off by {error.median():.1%} at the median and {error.max():.1%} at worst")
    print(f"  flagged busy: {rows.busy.mean():.0%}; calls of {rows.seconds.min():.1e} to {rows.seconds.max():.1e} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=4, help="calls of compare, of 25 comparisons each")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--times", type=int, default=10, help="10 gives 10%% more work, and 20 gives 5%%")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", choices=["quiet", "busy"])
    parser.add_argument("--csv", help="also write each comparison's row to this file")
    arguments = parser.parse_args()
    measured = {}
    conditions = [arguments.only] if arguments.only else ["quiet", "busy"]
    for condition in conditions:
        with contextlib.ExitStack() as cleanup:
            if condition == "busy":
                cleanup.enter_context(guarded([sys.executable, "-c", "while True: pass"]))
            measured[condition] = measure(arguments.calls, arguments.threads, arguments.preset, arguments.times)
        print({"quiet": "Quiet machine", "busy": "One core busy"}[condition])
        describe(measured[condition], arguments.times)
    if arguments.csv:
        pd.concat(measured, names=["condition"]).to_csv(arguments.csv)


if __name__ == "__main__":
    main()
