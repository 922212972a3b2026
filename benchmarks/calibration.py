"""How often are verdicts right? Compare functions whose true ratio is known.

Each comparison times a workload done ten times against an identical twin, and against the same done more often.
"""

import argparse
import contextlib
import sys
from typing import NamedTuple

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
TIMES = 10


class Condition(NamedTuple):
    title: str
    busy_processes: int
    threads: int | None
    times: tuple[int, ...]  # that the variants do the workload
    calls: int  # of compare


CONDITIONS = {
    "quiet": Condition("A quiet machine", 0, None, (10, 11), 4),
    "threaded": Condition("One busy process, every core in use", 1, None, (10, 11), 1),
    "busy": Condition("Five busy processes, threads=1", 5, 1, (10, 12, 20), 4),
}


@contextlib.contextmanager
def busy_processes(count, code="while True: pass"):
    with contextlib.ExitStack() as cleanup:
        for _ in range(count):
            cleanup.enter_context(guarded([sys.executable, "-c", code]))
        yield


def repeated(times):
    def variant(work, x):
        for _ in range(times - 1):
            work(x)
        return work(x)

    return variant


def setup(workload, size):
    make, work = WORKLOADS[workload]
    return work, make(size)


def name_of(times):
    return "identical" if times == TIMES else f"{times / TIMES:g} times the work"


def measure(condition, preset):
    variants = {"baseline": repeated(TIMES)} | {name_of(times): repeated(times) for times in condition.times}
    cases = opstudy.grid(workload=WORKLOADS, size=SIZES)
    options = {"setup": setup, "cases": cases, "threads": condition.threads, "preset": preset}
    with busy_processes(condition.busy_processes):
        runs = [opstudy.compare(variants, seed=seed, **options) for seed in range(condition.calls)]
    return pd.concat([run.summary for run in runs], ignore_index=True)


def describe(rows, condition):
    print(condition.title)
    for times in condition.times:
        variant, true_speedup = name_of(times), TIMES / times
        compared = rows[rows.variant == variant]
        counts = ", ".join(f"{verdict} {(compared.verdict == verdict).sum()}" for verdict in VERDICTS)
        covered = ((compared.speedup_low <= true_speedup) & (true_speedup <= compared.speedup_high)).mean()
        excludes = ((compared.speedup_low > 1) | (compared.speedup_high < 1)).mean()
        error = (compared.speedup / true_speedup - 1).abs()
        print(f"  {variant}, {len(compared)} comparisons: {counts}")
        print(f"    the interval holds the true ratio in {covered:.0%}, and excludes 1 in {excludes:.0%}; ", end="")
        print(f"the estimate is off by {error.median():.1%} at the median and {error.max():.1%} at worst")
    print(f"  withheld: {rows.reason_withheld.ne('').mean():.0%}; timing notes: {rows.timing_note.ne('').sum()}")
    print(f"  calls of {rows.seconds.min():.1e} to {rows.seconds.max():.1e} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, help="calls of compare, of 25 comparisons each")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--only", choices=CONDITIONS)
    parser.add_argument("--csv", help="also write each comparison's row to this file")
    arguments = parser.parse_args()
    measured = {}
    for name in [arguments.only] if arguments.only else CONDITIONS:
        condition = CONDITIONS[name]._replace(calls=arguments.calls or CONDITIONS[name].calls)
        measured[name] = measure(condition, arguments.preset)
        describe(measured[name], condition)
    if arguments.csv:
        pd.concat(measured, names=["condition"]).to_csv(arguments.csv)


if __name__ == "__main__":
    main()
