"""Does `opstudy diff --fail-on` stay quiet on repeats, and catch a real slowdown?

It runs one study at the quick preset 11 times, and once more for each variant with 25% more work in that variant.
Then it judges every pair. Runs that FOLDER already holds are not measured again.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import nbformat

from opstudy import cli
from opstudy.system.processes import module_command

VARIANTS = ["torch", "by hand", "log-softmax", "logsumexp"]  # the first is the baseline
PARAMETERS = 'run_dir = ""\npreset = "quick"\ndevice = "cpu"\nthreads: int | None = None\nslowed = ""'
STUDY = """
import torch
from opstudy import Study, grid

def by_hand(x):
    exp = (x - x.amax(-1, keepdim=True)).exp()
    return exp / exp.sum(-1, keepdim=True)

def repeated(work, times):
    def variant(x):
        for _ in range(times - 1):
            work(x)
        return work(x)
    return variant

ways = {
    "torch": lambda x: torch.softmax(x, -1),
    "by hand": by_hand,
    "log-softmax": lambda x: torch.log_softmax(x, -1).exp(),
    "logsumexp": lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(),
}
variants = {name: repeated(work, 5 if name == slowed else 4) for name, work in ways.items()}
study = Study("gate", run_dir, preset, device, threads)
study.compare("sizes", variants, setup=lambda rows: (torch.randn(rows, 256),), cases=grid(rows=[4, 32, 256, 2048]))
study.save()
"""
OUTCOMES = ["passed", "regression", "too noisy", "broken"]


def write_notebook() -> str:
    cells = [nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(STUDY)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "gate.ipynb")
    return "gate.ipynb"


def measure(study: str, run: str, settings: list[str]) -> None:
    name = Path(study).stem
    if not Path("data/results", run, name).is_dir():
        options = [word for setting in settings for word in ("-p", setting)]
        subprocess.run(module_command("opstudy", "report", study, "--run", run, *options), check=True)


def judge(pair: Sequence[str], fail_on: str) -> tuple[int, dict]:
    """Return the exit code and JSON of `opstudy diff`. It runs here, to spare two seconds of imports a pair."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = cli.main(["diff", *pair, "--json", "--fail-on", fail_on])
    return code, json.loads(printed.getvalue())


def table_row(title: str, pairs: Sequence[Sequence[str]], fail_on: str) -> str:
    counts: collections.Counter[int] = collections.Counter()
    for pair in pairs:
        code, report = judge(pair, fail_on)
        counts[code] += 1
        if code and "repeat" in pair[1]:
            print(f"<!-- {pair[0]} to {pair[1]}: {report['outcome']}: {report['reasons'][0]} -->")
    return f"| {title} | {len(pairs)} | {' | '.join(str(counts[cli.DIFF_CODES[name]]) for name in OUTCOMES)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the runs are kept")
    parser.add_argument("--study", help="repeat this built-in study, with nothing planted")
    parser.add_argument("--runs", type=int, default=11, help="the first run and its repeats")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--fail-on", default="wrong,slower:10%")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.folder)
    study = arguments.study or write_notebook()
    name = Path(study).stem
    settings = [f"threads={arguments.threads}"] if arguments.threads else []
    repeats = [f"{name}-repeat-{number}" for number in range(arguments.runs)]
    planted = {} if arguments.study else {f"{name}-planted-{i}": slowed for i, slowed in enumerate(VARIANTS)}
    # The planted runs lie among the repeats, so that both meet the same drift.
    for run in filter(None, itertools.chain(*itertools.zip_longest(repeats, planted))):
        if run in planted:
            measure(study, run, [*settings, f"slowed={planted[run]}"])
        else:
            measure(study, run, settings)
    groups = {
        "the first run against each repeat": [(repeats[0], run) for run in repeats[1:]],
        "every ordered pair of repeats": list(itertools.permutations(repeats, 2)),
    }
    for run, slowed in planted.items():
        title = f"25% more work in “{slowed}”"
        if slowed == VARIANTS[0]:
            title += ", the baseline"
        groups[title] = [(before, run) for before in repeats]
    rows = [table_row(title, pairs, arguments.fail_on) for title, pairs in groups.items()]
    headings = " | ".join(f"{cli.DIFF_CODES[outcome]}: {outcome}" for outcome in OUTCOMES)
    print(f"\n| {name} | pairs | {headings} |")
    print("| --- " * (2 + len(OUTCOMES)) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
