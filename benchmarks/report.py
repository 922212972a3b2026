"""How long do the default report and the README's example take, and how sharp are the report's answers?

With --against, it alternates with another checkout. Fill the caches of both first, with one report each.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import repeats

KEYS = ["study", "experiment", "case", "variant"]
SUMMARY = "import opstudy, sys; opstudy.load(sys.argv[1]).summary.to_csv(sys.stdout)"
EXAMPLE = """
import opstudy, time, torch
for _ in range(4):
    start = time.perf_counter()
    variants = {"pow": lambda x: x.pow(3), "multiply": lambda x: x * x * x}
    str(opstudy.compare(variants, setup=lambda n: (torch.randn(n),), cases=opstudy.grid(n=[1000, 1_000_000])))
    print(time.perf_counter() - start)
"""


def python(checkout, folder, *arguments):
    variables = os.environ | {"PYTHONPATH": str(checkout.resolve() / "lib")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the checkout's source again
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=variables, text=True)


def report(checkout, folder, run):
    """Run a report. Return its ratios, as that checkout works them out, with the seconds that it took."""
    start = time.perf_counter()
    python(checkout, folder, "-m", "opstudy", "report", "--run", run)
    seconds = time.perf_counter() - start
    rows = pd.read_csv(io.StringIO(python(checkout, folder, "-c", SUMMARY, run)))
    return rows[rows.verdict.notna() & (rows.verdict != "baseline")].assign(run=run, elapsed=seconds)


def describe_reports(runs):
    if not runs:
        return {}
    rows = pd.concat(runs, ignore_index=True)
    margins = repeats.margins(rows)
    return {
        "report, seconds": " ".join(f"{seconds:.0f}" for seconds in rows.groupby("run").elapsed.first()),
        "ratios in a run": len(rows) // rows.run.nunique(),
        "median interval": f"±{margins.median():.0%}",
        "90th percentile": f"±{margins.quantile(0.9):.0%}",
        "unclear": f"{rows.verdict.eq('unclear').mean():.1%}",
        "holds the mean of the other runs": repeats.coverage(rows, KEYS),
    }


def describe_examples(runs):
    """Summarise runs of the example. Each is a list of the seconds that its calls took."""
    if not runs:
        return {}
    first_calls = [run[0] for run in runs]
    later_calls = [seconds for run in runs for seconds in run[1:]]
    return {
        "example, first call": f"{statistics.median(first_calls):.1f} s",
        "example, later calls": f"{statistics.median(later_calls):.1f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--reports", type=int, default=2, help="of each checkout")
    parser.add_argument("--examples", type=int, default=3, help="of each checkout, each from a new interpreter")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the runs there")
    arguments = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1]}
    if arguments.against:
        checkouts["other"] = arguments.against
    reports = {name: [] for name in checkouts}
    examples = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or temporary
        for number in range(max(arguments.reports, arguments.examples)):
            for name, checkout in checkouts.items():
                if number < arguments.examples:
                    examples[name].append(list(map(float, python(checkout, folder, "-c", EXAMPLE).split())))
                if number < arguments.reports:
                    reports[name].append(report(checkout, folder, f"{name}-{number}"))
    columns = {name: describe_reports(reports[name]) | describe_examples(examples[name]) for name in checkouts}
    print(pd.DataFrame(columns).to_string())


if __name__ == "__main__":
    main()
