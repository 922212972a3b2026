"""The full table of an experiment, and the list of what went wrong, as text cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import Estimate
from opstudy.show import wording

BRIEF_COLUMNS = ["case", "variant", "status", "time", "speed-up (95% interval)", "verdict", "note"]


@dataclass(frozen=True)
class Fault:
    """One kind of failure of one variant: its first failing input, and the names of the others."""

    operation: str
    variant: str
    status: str
    first: str
    input: str
    message: str
    others: list[str]


def table(experiment: Experiment) -> list[dict[str, str]]:
    labels = wording.case_labels(experiment.times, brief=False)
    return [
        {
            "case": labels[row.case],
            "variant": row.variant,
            "status": row.status,
            "time": wording.seconds(row.seconds),
            "speed-up (95% interval)": (
                "1×"
                if row.verdict == "baseline"
                else wording.ratio(Estimate(row.speedup, row.speedup_low, row.speedup_high))
            ),
            "verdict": wording.MISSING if pd.isna(row.verdict) else row.verdict,
            "throughput": wording.rate(row.bytes_per_second),
            "plain copy": wording.rate(row.bytes / row.copy_seconds),
            "peak memory": wording.peak(row.peak_bytes),
            "page faults": wording.MISSING if math.isnan(row.page_faults) else f"{row.page_faults:,.0f}",
            "first call": wording.seconds(row.first_call_seconds),
            "prepare": wording.seconds(row.prepare_seconds),
            "note": _note(row, experiment.note(row.case, row.variant)),
        }
        for row in experiment.rows.itertuples()
    ]


def faults(experiments: Sequence[Experiment]) -> list[Fault]:
    found: dict[tuple[str, str, str], list[tuple[str, str, str]]] = {}
    for experiment in experiments:
        labels = wording.case_labels(experiment.times)
        # Edge cases first: their inputs are small enough to read.
        rows = [(row, row.edge_case, row.input) for row in experiment.checks.itertuples()]
        rows += [(row, labels[row.case], "") for row in experiment.rows.itertuples()]
        for row, place, shown in rows:
            operation = experiment.facts["operation"]
            if row.status != "ok":
                found.setdefault((operation, row.variant, row.status), []).append((place, shown, row.message))
            if row.fallback:
                message = f"ran on the CPU: {row.fallback}"
                found.setdefault((operation, row.variant, "fell back"), []).append((place, shown, message))
    listing: dict[tuple, Fault] = {}
    for key, failures in found.items():
        first = next((failure for failure in failures if failure[1].startswith("[")), failures[0])
        others = list(dict.fromkeys(place for place, _, _ in failures if place != first[0]))
        fault = Fault(*key, *first, others)
        # Variants that are unsupported for one reason share a row.
        row_key = (fault.operation, *first, *others) if fault.status == "unsupported" else key
        if twin := listing.get(row_key):
            fault = replace(fault, variant=f"{twin.variant}; {fault.variant}")
        listing[row_key] = fault
    return sorted(listing.values(), key=lambda fault: fault.status in ("skipped", "unsupported"))


def cautions(experiments: Sequence[Experiment]) -> list[str]:
    """What a reader must know before trusting any figure."""
    timed = [experiment for experiment in experiments if experiment.times]
    notes = []
    if any(experiment.facts["workers"] == 1 for experiment in timed):
        notes.append("Smoke run: not evidence. One worker gives no interval; use the quick preset before you act.")
        if any(experiment.rows.busy.any() for experiment in timed):
            notes.append("Other processes were using the CPU, which can make a threaded call a thousand times slower.")
    cases = [times for experiment in timed if experiment.facts["workers"] > 1 for times in experiment.times.values()]
    if doubts := [times.reason_withheld for times in cases if times.reason_withheld]:
        notes.append(f"{len(doubts)} of {len(cases)} timed cases have no verdict. In the first, {doubts[0]}.")
    if crowded := [experiment.name for experiment in timed if experiment.facts["isolated_for_thread_pools"]]:
        notes.append(
            f"In {wording.listed(crowded)}, two thread pools competed, so each variant ran in workers of its own. "
            "That widens the intervals."
        )
    return notes


def basis(experiment: Experiment) -> str:
    facts = experiment.facts
    checked = "against a reference" if facts["has_reference"] else "only for agreement with the baseline"
    *fewer, most = sorted(map(int, experiment.outcomes.threads.dropna().unique())) or [facts["threads"]]
    threads = " or ".join([*map(str, fewer), wording.counted(most, "thread")])
    return (
        f"On {facts['device']} with {threads}, "
        f"in {wording.counted(facts['workers'], 'worker')}. Outputs were checked {checked}."
    )


def as_text(experiments: Sequence[Experiment]) -> str:
    parts = cautions(experiments)
    for experiment in experiments:
        if experiment.times:
            cells = pd.DataFrame(table(experiment))[BRIEF_COLUMNS]
            parts.append(f"{experiment.study}: {experiment.name}. {basis(experiment)}\n{cells.to_string(index=False)}")
    checks = [check for experiment in experiments for check in experiment.checks.itertuples()]
    failed = [check for check in checks if check.status != "ok"]
    parts += ["\n".join(f"{c.variant}, edge case {c.edge_case}: {c.status}: {c.message}" for c in failed)]
    return "\n\n".join(filter(None, parts)) or f"{len(checks)} checks passed"


def _note(row: Any, probed: str) -> str:
    if row.status != "ok":
        return row.message
    notes = [
        probed,
        f"fell back to the CPU: {row.fallback}" if row.fallback else "",
        "" if row.message == "matches the reference" else row.message,
        "" if row.advice.startswith("not evidence") else row.advice,  # said once, above the table
        "another process disturbed a worker" if row.busy and not row.advice else "",
    ]
    return "; ".join(filter(None, notes))
