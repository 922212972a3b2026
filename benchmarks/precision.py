"""How narrow are the intervals of different, threaded functions, and do they hold what repeats give?

It compares four ways to compute softmax at the quick preset, several times, each time from a new interpreter.
With --against, it alternates with another checkout of opstudy.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import repeats
import torch

import opstudy

ROWS = [16, 128, 1024, 7000]
COLUMNS = 384
STEADY_SECONDS = 0.1
STEADY_ROUNDS = 5


def by_hand(x):
    exp = (x - x.amax(-1, keepdim=True)).exp()
    return exp / exp.sum(-1, keepdim=True)


VARIANTS = {
    "torch.softmax": lambda x: torch.softmax(x, -1),
    "by hand": by_hand,
    "log-softmax": lambda x: torch.log_softmax(x, -1).exp(),
    "aten._safe_softmax": lambda x: torch.ops.aten._safe_softmax.default(x, -1),
}
BASELINE = next(iter(VARIANTS))


def compare_once(seed, threads):
    start = time.perf_counter()
    cases = opstudy.grid(rows=ROWS)
    results = opstudy.compare(
        VARIANTS, setup=lambda rows: (torch.randn(rows, COLUMNS),), cases=cases, seed=seed, threads=threads
    )
    rows = results.summary.query("variant != @BASELINE").assign(elapsed=time.perf_counter() - start)
    return rows[["case_rows", "variant", "speedup", "speedup_low", "speedup_high", "elapsed"]]


def time_steadily(_, threads):
    """Time each variant by itself in a long loop, without opstudy, and return the speed-ups."""
    torch.set_num_threads(threads)

    def steady_seconds(function, x):
        times, deadline = [], time.perf_counter() + STEADY_SECONDS
        while (start := time.perf_counter()) < deadline:
            function(x)
            times.append(time.perf_counter() - start)
        return statistics.median(times[len(times) // 4 :])

    speedups = []
    for rows in ROWS * STEADY_ROUNDS:
        x = torch.randn(rows, COLUMNS)
        seconds = {name: steady_seconds(function, x) for name, function in VARIANTS.items()}
        speedups += [(rows, name, seconds[BASELINE] / seconds[name]) for name in VARIANTS if name != BASELINE]
    return pd.DataFrame(speedups, columns=["case_rows", "variant", "speedup"])


def in_new_interpreter(function, seed, threads, checkout):
    """Run one of this file's functions on a checkout's opstudy, and return its rows."""
    from opstudy.stages.groups import PINNED_ALLOCATOR  # not at the top: the other checkout may lack it

    variables = os.environ | PINNED_ALLOCATOR | {"PYTHONPATH": str(checkout / "lib")}
    command = [sys.executable, __file__, "--call", function.__name__, "--seed", str(seed), "--threads", str(threads)]
    return pd.read_csv(io.BytesIO(subprocess.check_output(command, env=variables))).assign(seed=seed)


def describe(runs, steady):
    keys = [runs.case_rows, runs.variant]
    logs = np.log(runs.speedup)
    margins = repeats.margins(runs)
    steady_logs = np.log(steady.speedup).groupby([steady.case_rows, steady.variant])
    gaps = (logs.groupby(keys).mean() - steady_logs.mean()).abs()
    noise = np.hypot(logs.groupby(keys).sem(), steady_logs.sem())
    return {
        "seconds": f"{runs.elapsed.median():.1f}",
        "median interval": f"±{margins.median():.1%}",
        "90th percentile": f"±{margins.quantile(0.9):.1%}",
        "holds the mean of the other runs": repeats.coverage(runs, ["case_rows", "variant"]),
        "intervals": len(runs),
        "spread between runs": f"{logs.groupby(keys).std().median():.1%}",
        "from a steady timing, at the median": f"{np.expm1(gaps.median()):.1%}",
        "from a steady timing, at worst": f"{np.expm1(gaps.max()):.1%}",
        "within two standard errors of it": f"{(gaps < 2 * noise).sum()} of {len(gaps)}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        globals()[arguments.call](arguments.seed, arguments.threads).to_csv(sys.stdout, index=False)
        return
    from opstudy.system.machine import default_threads  # not at the top: the other checkout may lack it

    threads = arguments.threads or default_threads()
    here = Path(__file__).parents[1]
    checkouts = {"this checkout": here}
    if arguments.against:
        checkouts["the other"] = arguments.against
    runs = {name: [] for name in checkouts}
    steady = []
    for seed in range(arguments.runs):
        for name, checkout in checkouts.items():
            runs[name].append(in_new_interpreter(compare_once, seed, threads, checkout))
        if seed % 2:
            steady.append(in_new_interpreter(time_steadily, seed, threads, here))
    joined = {name: pd.concat(frames, ignore_index=True) for name, frames in runs.items()}
    print(pd.DataFrame({name: describe(frame, pd.concat(steady)) for name, frame in joined.items()}).to_string())


if __name__ == "__main__":
    main()
