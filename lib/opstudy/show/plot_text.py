"""The words of a plot: its variants' labels, the notes below it, and its alt text."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import FAULTS
from opstudy.show import wording
from opstudy.show.faults import Fault
from opstudy.system.privacy import scrub

FAILED_MARK = "✗"
_LEFT_OUT_MARK = "†"
_MOST_NOTES = 10
_MOST_DESCRIBED_CASES = 12
_LONGEST_NAME = 40  # characters


def marked_status(status: str) -> str:
    return f"{_mark(status)} {status}"


def _mark(status: str) -> str:
    return FAILED_MARK if status in FAULTS else _LEFT_OUT_MARK


def variant_labels(experiment: Experiment, rows: pd.DataFrame, *, mark_left_out: bool) -> dict[str, str]:
    """Return each variant's label: its name and marks, and below them what a probe noted of its process."""
    short_names = list(map(short_name, experiment.variants))
    labels = {}
    for variant, variant_rows in rows.groupby("variant", sort=False):
        name = short_name(variant)
        if short_names.count(name) > 1:
            name = textwrap.fill(scrub(variant), _LONGEST_NAME)
        if variant in experiment.failed_variants:
            name += f" {FAILED_MARK}"
        if mark_left_out and not variant_rows.status.isin(["ok", *FAULTS]).all():
            name += f" {_LEFT_OUT_MARK}"
        probe_notes = wording.distinct(experiment.note(case, variant) for case in variant_rows["case"])
        note_lines = textwrap.wrap(short(wording.joined(" or ", probe_notes), 80), _LONGEST_NAME)
        labels[variant] = "\n".join([name, *note_lines])
    return labels


def failure_notes(faults: Sequence[Fault], rows: pd.DataFrame, variants: Sequence[str]) -> list[str]:
    """Return notes that say why these variants are marked.

    A failure counts even on an input that is not among the `rows`. Any other status counts only if it is.
    """
    statuses_in_rows = set(zip(rows.variant, rows.status, strict=True))
    notes = []
    for fault in faults:
        names = [name for name in fault.variants if name in variants]
        if names and (fault.is_failure or (names[0], fault.status) in statuses_in_rows):
            subject = wording.listed([short_name(name) for name in names], 8)
            note = f"{_mark(fault.status)} {subject} {short(fault.clause, 100)}."
            if not fault.example.edge_case:
                note += f" {wording.sentence(short(fault.example.message, 80))}"
            notes.append(note.strip())
    if len(notes) > _MOST_NOTES:
        shown = notes[: _MOST_NOTES - 1]
        return [*shown, f"The table of results has {len(notes) - len(shown)} more reasons."]
    return notes


def reading_notes(experiment: Experiment, rows: pd.DataFrame, x: str | None, y: str) -> list[str]:
    """Return sentences on how to read a plot of these rows."""
    return [*_notes_on_evidence(experiment, rows), *_notes_on_gaps(rows, x), *_notes_on_axes(experiment, x, y)]


def _notes_on_evidence(experiment: Experiment, rows: pd.DataFrame) -> list[str]:
    is_smoke = experiment.provenance.is_smoke
    notes = []
    if is_smoke:
        notes.append("This is a smoke run, so it is not evidence.")
    if rows.low.lt(rows.high).any():
        notes.append("Bars are 95% intervals.")
    reasons = rows[rows.reason_withheld > ""].drop_duplicates("case").reason_withheld
    if len(reasons) and not is_smoke:
        notes.append(f"There is no verdict in {wording.counted(len(reasons), 'case')}: {reasons.iloc[0]}.")
    if rows.value[rows.status == "wrong"].notna().any():
        notes.append("A cross marks the time of a wrong answer.")
    return notes


def _notes_on_gaps(rows: pd.DataFrame, x: str | None) -> list[str]:
    """Name the variants that have a value to draw, and no place for it on the x axis."""
    if x not in rows or x == "threads":
        return []
    undrawn = rows.variant[rows.value.notna() & ~np.isfinite(rows[x])]
    if undrawn.empty:
        return []
    return [f"There is no finite {x} to draw for {wording.named(undrawn)}."]


def _notes_on_axes(experiment: Experiment, x: str | None, y: str) -> list[str]:
    provenance = experiment.provenance
    notes = []
    if y == "peak_bytes":
        notes.append(f"A peak below {wording.size(wording.SMALLEST_PEAK)} cannot be measured, and is drawn there.")
    elif y == "bytes_per_second":
        notes.append("The plain copy moves as many bytes, and computes nothing.")
    elif y == "scaling":
        notes.append("Each variant is compared with itself, so the highest need not be the fastest.")
    elif y == "seconds" and x == "threads":
        notes.append("A line parallel to perfect scaling halves its time with twice the threads.")
    cores = provenance.machine["cpus"]
    if x == "threads" and provenance.device == "cpu" and max(provenance.thread_counts) > cores:
        notes.append(f"With {wording.counted(cores, 'logical core')}, more threads than that must take turns.")
    return notes


def leaders(rows: pd.DataFrame, *, higher_is_better: bool) -> str:
    """Return a sentence for alt text that names the best variant in each case."""
    candidates = rows[rows.status != "wrong"].dropna(subset="value")
    values_by_case = candidates.groupby("case", sort=False).value
    best = candidates.loc[values_by_case.idxmax() if higher_is_better else values_by_case.idxmin()]
    if best.empty:
        return "Nothing was timed."
    phrases = [f"{row.variant} at {row.label}, {row.text}" for row in best.head(_MOST_DESCRIBED_CASES).itertuples()]
    if len(best) > _MOST_DESCRIBED_CASES:
        phrases.append(f"and {wording.counted(len(best) - _MOST_DESCRIBED_CASES, 'more case')}")
    return f"The best in each case: {'; '.join(phrases)}."


def short_name(variant: str) -> str:
    return short(variant, _LONGEST_NAME)


def short(text: str, most: int) -> str:
    """Return the text on one line, cut to at most `most` characters."""
    text = " ".join(scrub(text).split())  # a private path that is cut short would not be recognised
    return text if len(text) <= most else f"{text[: most - 1]}…"
