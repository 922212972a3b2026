"""How many injected faults does `opstudy.check` find, and how many right rewrites does it fail?

Fixed rules inject faults into right rewrites of real operations. An oracle that does not use opstudy decides which
faults some input can show. Every third operation is held out: tune the search on the others alone.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from checker_corpus import OPERATIONS, PARTS
from checker_corpus.faults import faults, right_rewrite
from checker_corpus.operation import Operation
from checker_corpus.oracle import Oracle

import opstudy

TARGETS = {"reach": (0.95, 0.05), "aim": (0.99, 0.01)}  # the least share found, and the most false alarms
PASSES = ["ok", "not checked"]
FINDINGS = ["wrong", "crashed", "timeout"]  # to raise on a varied input is only to refuse it
MODES = {True: "search", False: "vary=False"}
HEADINGS = [
    "check",
    "showable faults",
    "found",
    "showable, and missed by vary=False",
    "found of those",
    "right rewrites",
    "false alarms",
    "harmless faults",
    "failed of those",
    *TARGETS,
]


@dataclass(frozen=True)
class Outcome:
    """What became of a right rewrite, or of one fault in it."""

    operation: str
    change: str | None  # None for the right rewrite
    witness: str | None  # the oracle's input that shows the fault
    failures: dict[bool, str | None]  # opstudy's message, by `vary`


def failures_of(operation: Operation, functions: dict[str, Callable[..., Any]], vary: bool) -> dict[str, str]:
    """Return a message for each variant that opstudy fails."""
    results = opstudy.check(
        {name: opstudy.Variant(function, mutates=operation.mutates) for name, function in functions.items()},
        setup=operation.setup,
        cases=[operation.case],
        backward=operation.backward,
        vary=vary,
        threads=1,
        timeout=20,
    )
    summary, checks = results.summary, results.checks
    failed = [checks[checks.status.isin(FINDINGS)], summary[~summary.status.isin(PASSES)]]
    return {row.variant: f"{row.status}: {row.message}" for rows in failed for row in rows.itertuples()}


def measure(operation: Operation, modes: Sequence[bool]) -> list[Outcome]:
    rewrite = right_rewrite(operation)
    oracle = Oracle(operation, rewrite)
    if oracle.doubts:
        count = len(oracle.doubts)
        print(f"<!-- {operation.name}: less accurate than stock on {count} inputs, such as {oracle.doubts[0]} -->")
    injected = {f"fault {number}": fault for number, fault in enumerate(faults(operation))}
    functions = {"baseline": operation.baseline, "rewrite": rewrite}
    functions |= {name: fault.function for name, fault in injected.items()}
    failures = {vary: failures_of(operation, functions, vary) for vary in modes}
    for vary in modes:
        if "baseline" in failures[vary]:
            print(f"<!-- {operation.name}, {MODES[vary]}: the baseline is {failures[vary]['baseline']} -->")
    rows = [("rewrite", None, None)]
    rows += [(name, fault.change, oracle.witness(fault.function)) for name, fault in injected.items()]
    return [
        Outcome(operation.name, change, witness, {vary: failures[vary].get(name) for vary in modes})
        for name, change, witness in rows
    ]


def split(outcomes: Sequence[Outcome]) -> tuple[list[Outcome], list[Outcome], list[Outcome]]:
    """Return the showable faults, the right rewrites and the harmless faults."""
    return (
        [outcome for outcome in outcomes if outcome.witness],
        [outcome for outcome in outcomes if not outcome.change],
        [outcome for outcome in outcomes if outcome.change and not outcome.witness],
    )


def failed(outcomes: Sequence[Outcome], vary: bool) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.failures[vary]]


def table_row(outcomes: Sequence[Outcome], vary: bool) -> str:
    showable, right, harmless = split(outcomes)
    hidden = [outcome for outcome in showable if not outcome.failures[False]]
    cells = [MODES[vary]]
    for group in (showable, hidden, right, harmless):
        count = len(failed(group, vary))
        cells += [str(len(group)), f"{count} ({count / len(group):.1%})" if group else "0"]
    found, alarms = len(failed(showable, vary)), len(failed(right, vary))
    for least, most in TARGETS.values():
        cells.append("met" if found >= least * len(showable) and alarms <= most * len(right) else "not met")
    return f"| {' | '.join(cells)} |"


def print_details(outcomes: Sequence[Outcome], vary: bool) -> None:
    showable, right, harmless = split(outcomes)
    missed = [outcome for outcome in showable if not outcome.failures[vary]]
    lists = {
        "Missed": [f"{each.operation}, {each.change}; shown by {each.witness}" for each in missed],
        "False alarms": [f"{each.operation}, {each.failures[vary]}" for each in failed(right, vary)],
        "Failed, though the oracle found no harm": [
            f"{each.operation}, {each.change}; {each.failures[vary]}" for each in failed(harmless, vary)
        ],
    }
    for title, lines in lists.items():
        print(f"\n{title} ({MODES[vary]}): {len(lines)}", *(f"- {line}" for line in lines), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=[*PARTS, "all"], default="all")
    names = [operation.name for operation in OPERATIONS]
    parser.add_argument("--only", action="append", choices=names, metavar="NAME", help="an operation; may be repeated")
    parser.add_argument("--no-search", action="store_true", help="run only vary=False, which spoils no held-out part")
    parser.add_argument("--verbose", action="store_true", help="list each missed fault and each false alarm")
    arguments = parser.parse_args()
    chosen = {
        part: [operation for operation in operations if operation.name in (arguments.only or names)]
        for part, operations in PARTS.items()
        if arguments.part in (part, "all")
    }
    if not any(chosen.values()):
        parser.error(f"the {arguments.part} part has none of these operations")
    torch.set_num_threads(1)  # the oracle's inputs are too small for threads
    modes = [False] if arguments.no_search else [True, False]
    for part, operations in chosen.items():
        if not operations:
            continue
        outcomes = []
        for operation in operations:
            print(f"{part}: {operation.name}", file=sys.stderr)
            outcomes += measure(operation, modes)
        print(f"\n## The {part} part\n\n| {' | '.join(HEADINGS)} |")
        print("| --- " * len(HEADINGS) + "|", *(table_row(outcomes, vary) for vary in modes), sep="\n")
        if arguments.verbose:
            print_details(outcomes, modes[0])
    print()
    for target, (least, most) in TARGETS.items():
        print(f"The {target} is {least:.0%} of the showable faults found, and at most {most:.0%} false alarms.")
    print("A harmless fault is one that no input of the oracle's shows. It is neither found nor a false alarm.")
    print("The corpus and the oracle were written by a model.")


if __name__ == "__main__":
    main()
