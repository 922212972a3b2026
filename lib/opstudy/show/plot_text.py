"""The words of a plot: its variants' labels, the notes below it, and its alt text."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import FAULTS
from opstudy.show import wording
from opstudy.show.faults import faults
from opstudy.system.privacy import scrub

_FAILED, _LEFT_OUT = "✗", "†"
_MOST_NOTES = 10
_MOST_DESCRIBED_CASES = 12


def marked_status(status: str) -> str:
    return f"{_FAILED if status in FAULTS else _LEFT_OUT} {status}"


def variant_labels(experiment: Experiment, rows: pd.DataFrame, *, mark_untimed: bool) -> dict[str, str]:
    """Each variant's name, with its marks and with what a probe noted of its process."""
    labels = {}
    for name, own in rows.groupby("variant", sort=False):
        marks = [_FAILED] * (name in experiment.failed_variants)
        marks += [_LEFT_OUT] * (mark_untimed and not own.status.isin(["ok", *FAULTS]).all())
        noted = " or ".join(dict.fromkeys(filter(None, (experiment.note(case, name) for case in own["case"]))))
        labels[name] = "\n".join([" ".join([short(name, 40), *marks]), *textwrap.wrap(short(noted, 80), 40)])
    return labels


def failure_notes(experiment: Experiment, cases: Sequence[str], variants: Sequence[str]) -> list[str]:
    """Why variants are marked. A failure counts even where the plot does not show that input."""
    shown = experiment.rows[experiment.rows["case"].isin(cases)]
    in_view, notes = set(zip(shown.variant, shown.status, strict=True)), []
    for fault in faults([experiment]):
        names = [name for name in fault.variants if name in variants]
        if names and (fault.is_failure or (names[0], fault.status) in in_view):
            reason = "" if fault.example.edge_case else short(fault.example.message, 80)
            subject = wording.listed([short(name, 40) for name in names], 8)
            notes.append(
                f"{marked_status(fault.status)[0]} {subject} {short(fault.clause, 100)}. {wording.sentence(reason)}"
            )
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES - 1 :] = [f"The table of results has {len(notes) - _MOST_NOTES + 1} more reasons."]
    return [note.strip() for note in notes]


def notes(experiment: Experiment, rows: pd.DataFrame, y: str, x: str | None) -> list[str]:
    """How to read the plot of these rows."""
    made, withheld = experiment.provenance, rows[rows.reason_withheld > ""].drop_duplicates("case").reason_withheld
    cores, over_threads = made.machine["cpus"], x == "threads"
    undrawn = rows.variant[rows.value.notna() & ~np.isfinite(rows[x])] if x in rows and not over_threads else []
    sentences = {
        "This is a smoke run, so it is not evidence.": made.is_smoke,
        "Bars are 95% intervals.": rows.low.lt(rows.high).any(),
        f"Timing was disturbed in {wording.counted(len(withheld), 'case')}: {''.join(withheld[:1])}.": (
            len(withheld) and not made.is_smoke
        ),
        "A cross marks the time of a wrong answer.": rows.value[rows.status == "wrong"].notna().any(),
        f"There is no finite {x} to draw for {wording.named(undrawn)}.": len(undrawn),
        f"A peak below {wording.size(wording.SMALLEST_PEAK)} cannot be measured, and is drawn there.": y
        == "peak_bytes",
        "The plain copy moves as many bytes, and computes nothing.": y == "bytes_per_second",
        "A line parallel to perfect scaling halves its time with twice the threads.": over_threads and y == "seconds",
        "Each variant is compared with itself, so the highest need not be the fastest.": y == "scaling",
        f"With {wording.counted(cores, 'logical core')}, more threads than that must take turns.": (
            over_threads and made.device == "cpu" and max(made.thread_counts) > cores
        ),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def leaders(rows: pd.DataFrame, *, higher_is_better: bool) -> str:
    """For alt text: the best variant in each case."""
    timed = rows[rows.status != "wrong"].dropna(subset="value")
    best = timed.loc[timed.groupby("case", sort=False).value.agg("idxmax" if higher_is_better else "idxmin")]
    described = [f"{row.variant} at {row.label}, {row.text}" for row in best[:_MOST_DESCRIBED_CASES].itertuples()]
    if len(best) > len(described):
        described.append(f"and {wording.counted(len(best) - len(described), 'more case')}")
    return f"The best in each case: {'; '.join(described)}." if described else "Nothing was timed."


def short(text: str, most: int) -> str:
    text = " ".join(scrub(text).split())  # a private path that is cut short would no longer be recognised
    return text if len(text) <= most else f"{text[: most - 1]}…"
