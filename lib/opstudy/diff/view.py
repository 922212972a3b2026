"""A diff as text, as JSON and as a page."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opstudy.analysis.conditions import CPU, DEVICE, DEVICE_NAME, PRESET, THREADS, Condition
from opstudy.analysis.frame import FAULTS
from opstudy.diff import chart, rule, tabulate
from opstudy.diff.changes import Change
from opstudy.diff.comparing import Diff
from opstudy.diff.gate import Gate, Ruling
from opstudy.diff.statuses import Status
from opstudy.show import markup, wording
from opstudy.show.cards import Bar
from opstudy.system.privacy import scrub

_MOST_PRINTED_ROWS = 30  # of a table; a back end that breaks can have thousands
_WIDTH_OF_TIMES = 120  # characters
_MAIN_CONDITIONS = (CPU, DEVICE, DEVICE_NAME, THREADS, "torch", "python", PRESET)
_MOST_OTHER_CONDITIONS = 6
_SOURCES_NOT_COMPARED = "Notebooks, modules and private inputs could not be compared."
_CAVEATS = {
    rule.MAY_HAVE_LOST: "Noise, drift or a faster rival could explain that.",
    rule.SECONDS_BEYOND_DRIFT: (
        "No other variant kept its speed, so the machine may have been slower. Repeat both runs."
    ),
    rule.RATIOS_WITHIN_DRIFT: "Noise or drift can do that, so it is not counted.",
    rule.SECONDS_WITHIN_DRIFT: "Drift can do that, so it is not counted.",
}


class DiffView:
    """A diff in words. Without a `gate`, the default one gives the outcome, which the page then leaves out."""

    def __init__(self, diff: Diff, gate: Gate | None) -> None:
        self.diff = diff
        self.is_gated = gate is not None
        self.gate = gate or Gate.default_for(diff)
        ruling = self.gate.apply(diff)
        self.outcome = ruling.outcome
        self.other_reasons = _reasons(ruling)
        self.reasons = [*map(scrub, diff.broken), *self.other_reasons]  # one may name a damaged file
        # It is said before anything else, since the summary leaves out whatever is missing.
        self.incomplete = scrub(" ".join(f"{text.rstrip('.')}." for text in diff.broken))

        self.conditions_table = tabulate.conditions_table(diff.differences, diff.names)
        self.changed_statuses = [row for row in diff.statuses if row.before != row.after or row.newly_unchecked]
        worst_first = sorted(self.changed_statuses, key=_worst_first)
        self.status_table = tabulate.status_table(worst_first, diff.names)

        self.means = [change for change in diff.times if change.is_mean]
        self.changes_by_experiment: dict[str, list[Change]] = {}
        for change in diff.times:
            self.changes_by_experiment.setdefault(f"{change.study}, {change.experiment}", []).append(change)

    @property
    def headline(self) -> str:
        sentence = f"{self.outcome.capitalize()}, by the rule {self.gate}."
        if self.outcome == "passed" and self.gate.slower and self._drifted_variants:
            sentence += " Some times rose, but by no more than drift can explain."
        return sentence

    @property
    def notes(self) -> list[str]:
        notes = [scrub(note) for note in self.diff.notes]
        if self._drifted_variants:
            names = wording.named(self._drifted_variants)
            notes.append(f"{names} slowed by more than the limit. {_CAVEATS[rule.RATIOS_WITHIN_DRIFT]}")
        return notes

    @property
    def _drifted_variants(self) -> list[str]:
        return [change.variant for change in self.means if change.verdict == "drift"]

    @property
    def summary(self) -> dict[str, str]:
        """The answers to a reader's three questions."""
        return {"What differs": self._what_differs(), "Correctness": self._correctness(), "Speed": self._speed()}

    def _what_differs(self) -> str:
        if self.diff.digest_keys_differ and self.diff.differences:
            return f"{self._differences()} {_SOURCES_NOT_COMPARED}"
        if self.diff.digest_keys_differ:
            return f"{_SOURCES_NOT_COMPARED} Nothing else that the runs record differs."
        if self.diff.differences:
            return self._differences()
        return "Nothing else that the runs record." if self.diff.broken else "Nothing that the runs record."

    def _differences(self) -> str:
        """Give the main conditions with their settings, and the others by name."""
        differences = self.diff.differences
        phrases = [_from_and_to(condition) for condition in differences if condition.name in _MAIN_CONDITIONS]
        other_names = [condition.name for condition in differences if condition.name not in _MAIN_CONDITIONS]
        if other_names:
            listed = wording.listed(wording.distinct(other_names), _MOST_OTHER_CONDITIONS)
            phrases.append(f"also {listed}" if phrases else listed)
        return f"{'; '.join(wording.distinct(phrases))}."

    def _correctness(self) -> str:
        changed = self.changed_statuses
        became_wrong = [row for row in changed if row.newly_wrong and row.before]
        rows_by_heading = {
            "Newly wrong": became_wrong,
            f"Wrong, and not in {self.diff.names[0]}": [row for row in changed if row.newly_wrong and not row.before],
            "No longer checked": self.diff.newly_unchecked,
            "Now right": [row for row in changed if row.before in FAULTS and row.after == "ok"],
        }
        sentences = []
        if not became_wrong:
            sentences.append(self._nothing_became_wrong())
        for heading, rows in rows_by_heading.items():
            if rows:
                names = wording.named(row.variant for row in rows)
                sentences.append(f"{heading}: {names}, on {wording.counted(len(rows), 'input')}.")
        return " ".join(sentences)

    def _nothing_became_wrong(self) -> str:
        """Claim no more than the runs show."""
        if not any(row.before and row.after == "ok" for row in self.diff.statuses):
            return "No row was shown to be still right."
        if self.diff.broken or self.diff.newly_unchecked:
            return "Nothing that both runs checked became wrong."
        return "Nothing became wrong."

    def _speed(self) -> str:
        if self.diff.has_only_checks:
            return "Nothing was timed."
        if not self.means:
            return "No time can be compared."
        first, second = self.diff.names
        counts = Counter(change.direction for change in self.means)
        return (
            f"Of {wording.counted(len(self.means), 'variant')}, {counts['faster']} ran faster in {second} than in "
            f"{first}, and {counts['slower']} slower. {counts['same'] + counts['unclear']} showed no clear change."
        )

    @property
    def bars(self) -> list[Bar]:
        return chart.bars(self.means, name_experiments=len(self.changes_by_experiment) > 1)

    def as_page(self) -> str:
        title = f"opstudy: from {' to '.join(self.diff.names)}"
        return markup.render("diff.html", "opstudy.diff", title=title, view=self, times_table=tabulate.times_table)

    def as_text(self) -> str:
        """Return the diff for a terminal. It has only the cases that add to their means; the page has every case."""
        first_lines = [f"{question}: {answer}" for question, answer in self.summary.items()]
        if self.incomplete:
            first_lines.insert(0, f"Incomplete: {self.incomplete}")
        paragraphs = ["\n".join(first_lines)]
        for table in (self.conditions_table, self.status_table):
            if table.rows:
                paragraphs.append(table.text(most=_MOST_PRINTED_ROWS))
        for title, changes in self.changes_by_experiment.items():
            table = tabulate.times_table(change for change in changes if change.is_worth_reporting)
            paragraphs.append(f"{title}\n{table.text(_WIDTH_OF_TIMES)}")
        notes = [f"Note: {note}" for note in self.notes]
        paragraphs.append("\n  ".join([self.headline, *self.other_reasons, *notes]))
        return scrub("\n\n".join(paragraphs))

    def as_json(self, page: Path) -> str:
        """Return the object that docs/diff.md describes under "JSON"."""
        document = {
            "runs": self.diff.names,
            "outcome": self.outcome,
            "reasons": self.reasons,
            "notes": self.notes,
            "conditions": [_condition_object(condition) for condition in self.diff.differences],
            "statuses": [_status_object(row) for row in self.changed_statuses],
            "ratios": [_change_object(change) for change in self.diff.times],
            "page": str(page),
        }
        with_null_for_nan = json.loads(json.dumps(document), parse_constant=lambda _: None)
        return json.dumps(with_null_for_nan, indent=1)


def _worst_first(row: Status) -> tuple[bool, bool, bool]:
    """Return a key that sorts what can fail a gate first. Among equals, rows that one run lacks come last."""
    is_absent_from_a_run = "" in row.by_run
    return not row.newly_wrong, not row.newly_unchecked, is_absent_from_a_run


def _from_and_to(condition: Condition) -> str:
    settings = " → ".join(setting or "none" for setting in condition.settings)
    return f"{condition.name}: {settings}"


def _reasons(ruling: Ruling) -> list[str]:
    """Return a sentence for each thing that kept the diff from passing."""
    sentences = list(ruling.sentences)
    for row, inputs in tabulate.by_variant(ruling.statuses):
        sentences.append(f"{_subject(row)} {_new_status(row)}, at {inputs}.")
    for change in ruling.changes:
        where = "" if change.is_mean else f" at {wording.case_label(change.case)}"
        sentences.append(f"{_subject(change)}{where} {_explanation(change)}")
    return [scrub(sentence) for sentence in sentences]


def _new_status(row: Status) -> str:
    if not row.newly_unchecked:
        return f"now has the status {row.after}"
    if row.after == "ok":
        return "matched the reference, and now has none"
    return f"was ok, and is now {row.after or 'absent'}"


def _subject(row: Change | Status) -> str:
    return f"{row.study}, {row.experiment}: {wording.quoted(row.variant)}"


def _explanation(change: Change) -> str:
    """Return the figures behind a verdict, as the rest of a sentence that starts with the variant's name."""
    figures = f"takes {wording.ratio(change.seconds.estimate)} as long in seconds"
    if change.rival:
        ratio = change.rivals[change.rival].ratio.estimate
        figures += f", and {wording.ratio(ratio)} relative to {wording.quoted(change.rival)}"
    if change.step in _CAVEATS:
        return f"{figures}. {_CAVEATS[change.step]}"
    return f"{figures}."


def _condition_object(condition: Condition) -> dict[str, Any]:
    before, after = condition.settings
    return {
        "kind": condition.kind,
        "name": condition.name,
        "studies": condition.studies or None,
        "before": before,
        "after": after,
    }


def _status_object(row: Status) -> dict[str, Any]:
    return {
        "study": row.study,
        "experiment": row.experiment,
        "variant": row.variant,
        "edge_case": row.edge_case or None,
        "before": row.before or None,
        "after": row.after or None,
        "case": json.loads(row.case) if row.case else None,
        "message": row.message,
        "newly_wrong": row.newly_wrong,
        "newly_unchecked": row.newly_unchecked,
    }


def _change_object(change: Change) -> dict[str, Any]:
    return {
        "study": change.study,
        "experiment": change.experiment,
        "variant": change.variant,
        "baseline": change.baseline,
        "before": change.before,
        "after": change.after,
        "verdict": change.verdict or None,
        "step": change.step or None,
        "rival": change.rival or None,
        "case": None if change.is_mean else json.loads(change.case),
        "seconds": asdict(change.seconds.estimate),
        "relative": asdict(change.relative),
        "note": _explanation(change) if change.step else change.reason_withheld,
    }
