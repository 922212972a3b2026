"""A diff as text, as JSON and as a page."""

import json
import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opstudy.analysis.frame import FAULTS
from opstudy.analysis.intervals import Estimate
from opstudy.diff import machines_page, rendering
from opstudy.diff.changes import Change
from opstudy.diff.comparing import Diff, Gate, Status
from opstudy.show import wording
from opstudy.show.cards import Bar
from opstudy.show.markup import Cell, Table
from opstudy.system.privacy import scrub

_MOST_PRINTED = 30  # rows of a table; a back end that breaks can have thousands
_MOST_BARS = 14
_MAIN_CONDITIONS = ("CPU", "device", "device’s name", "threads", "torch", "python", "preset")
_CAVEATS = {
    "may have lost": " Noise, drift or a faster rival could explain that.",
    "seconds beyond drift": " No steady rival tells slower code from a slower machine. Repeat both runs.",
    "ratios within drift": " Noise or drift can do that, so it is not counted.",
    "seconds within drift": " Drift can do that, so it is not counted.",
}


class DiffView:
    """Without a `gate`, the default one gives an outcome, which then stands last."""

    def __init__(self, diff: Diff, gate: Gate | None) -> None:
        self.diff, self.is_gated, self.gate = diff, bool(gate), gate or Gate()
        self.outcome, findings = self.gate.apply(diff)
        self.reasons = _sentences(findings)
        self.means = [each for each in diff.times if not each.case]
        self.changed = [row for row in diff.statuses if row.before != row.after]
        worst_first = sorted(self.changed, key=lambda row: (not row.newly_wrong, not all(row.by_run)))
        self.statuses = machines_page.status_table(worst_first, diff.names)
        self.conditions = machines_page.conditions_table(diff.differences, diff.names)
        self.experiments: dict[str, list[Change]] = {}
        for each in diff.times:
            self.experiments.setdefault(f"{each.study}, {each.experiment}", []).append(each)

    @property
    def headline(self) -> str:
        sentence = f"{self.outcome.capitalize()}, by the rule {self.gate}."
        if self.outcome == "passed" and self.gate.slower and any(each.verdict == "drift" for each in self.means):
            sentence += " Some times rose, but by no more than drift can explain."
        return sentence

    @property
    def notes(self) -> list[str]:
        drifted = [each for each in self.means if each.verdict == "drift"]
        names = wording.named(each.variant for each in drifted)
        note = f"{names} slowed by more than the limit.{_CAVEATS['ratios within drift']}"
        return _sentences(self.diff.notes) + [note] * bool(drifted)

    @property
    def summary(self) -> dict[str, str]:
        """The answers to a reader's three questions."""
        diff, (first, second) = self.diff, self.diff.names
        main = [each for each in diff.differences if each.name in _MAIN_CONDITIONS]
        differs = [f"{each.name}: {' → '.join(value or 'none' for value in each.settings)}" for each in main]
        others = list(dict.fromkeys(each.name for each in diff.differences if each not in main))
        differs += [f"{'also ' * bool(main)}{wording.listed(others, 6)}"] * bool(others)
        news = {
            "Newly wrong": [row for row in self.changed if row.newly_wrong and row.before],
            f"Wrong, and not in {first}": [row for row in self.changed if row.newly_wrong and not row.before],
            "Now right": [row for row in self.changed if row.before in FAULTS and row.after == "ok"],
        }
        statuses = [] if news["Newly wrong"] else ["Nothing became wrong."]
        for heading, rows in news.items():
            names, count = wording.named(row.variant for row in rows), wording.counted(len(rows), "input")
            statuses += [f"{heading}: {names}, on {count}."] * bool(rows)
        counts = Counter(each.direction for each in self.means)
        speed = (
            f"Of {wording.counted(len(self.means), 'variant')}, {counts['faster']} ran faster in {second} than in "
            f"{first}, and {counts['slower']} slower. {counts['same'] + counts['unclear']} showed no clear change."
        )
        return {
            "What differs": f"{'; '.join(dict.fromkeys(differs))}." if differs else "Nothing that the runs record.",
            "Correctness": " ".join(statuses),
            "Speed": speed if self.means else "No time can be compared.",
        }

    @property
    def bars(self) -> list[Bar]:
        """The largest changes of each kind, on a log axis whose middle is no change. Clear ones are chosen first."""
        ranked = sorted(
            self.means, key=lambda each: (each.direction not in ("faster", "slower"), -abs(each.seconds.log))
        )
        sides = [[each for each in ranked if (each.seconds.log > 0) == is_slower] for is_slower in (False, True)]
        shown = [
            each for own, other in (sides, sides[::-1]) for each in own[: max(_MOST_BARS // 2, _MOST_BARS - len(other))]
        ]
        reach = max([0.2, *(1.25 * abs(each.seconds.log) for each in shown)])
        bars = []
        for each in sorted(shown, key=lambda each: each.seconds.log):
            change = each.seconds.estimate
            places = (min(max(50 + 50 * math.log(end) / reach, 0), 100) for end in asdict(change).values())
            text = f"{wording.times(math.exp(abs(each.seconds.log)))} as {'long' if change.value > 1 else 'fast'}"
            name = f"{each.variant} ({each.study}, {each.experiment})" if len(self.experiments) > 1 else each.variant
            bars.append(Bar(name, each.direction, text, Estimate(*places), f"{wording.span(change)} as long", 50))
        return bars

    def times(self, changes: list[Change]) -> Table:
        return Table(
            [
                {
                    "variant": each.variant,
                    "case": wording.case_label(each.case) if each.case else f"mean of {each.case_count}",
                    "before": wording.seconds(each.before),
                    "after": wording.seconds(each.after),
                    "in seconds": wording.ratio(each.seconds.estimate),
                    "relative to the baseline": "" if each.variant == each.baseline else wording.ratio(each.relative),
                    "verdict": Cell(verdict, "status", each.step) if verdict else "",
                }
                for each in changes
                for verdict in ["not evidence" if each.reason_withheld else each.verdict]
            ]
        )

    def as_page(self) -> str:
        return rendering.render("diff.html", title=f"opstudy: from {' to '.join(self.diff.names)}", view=self)

    def as_text(self) -> str:
        outcome = "\n  ".join([self.headline, *self.reasons, *(f"Note: {note}" for note in self.notes)])
        parts = ["\n".join(f"{question}: {answer}" for question, answer in self.summary.items())]
        parts += [table.text(most=_MOST_PRINTED) for table in (self.conditions, self.statuses) if table.rows]
        for title, changes in self.experiments.items():  # the page has every case
            parts.append(f"{title}\n{self.times([each for each in changes if each.is_news]).text(120)}")
        return scrub("\n\n".join([*parts, outcome]))

    def as_json(self, page: Path) -> str:
        conditions = [
            {"kind": each.kind, "name": each.name, "studies": each.studies or None}
            | dict(zip(["before", "after"], each.settings, strict=True))
            for each in self.diff.differences
        ]
        statuses = [
            _fields(row, "edge_case before after") | {"message": row.message, "newly_wrong": row.newly_wrong}
            for row in self.changed
        ]
        ratios = [
            _fields(each, "baseline before after verdict step rival")
            | {"seconds": asdict(each.seconds.estimate), "relative": asdict(each.relative)}
            | {"note": _explanation(each) if each.step else each.reason_withheld}
            for each in self.diff.times
        ]
        found = {"conditions": conditions, "statuses": statuses, "ratios": ratios, "page": str(page)}
        document = dict(runs=self.diff.names, outcome=self.outcome, reasons=self.reasons, notes=self.notes, **found)
        return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1)  # NaN as null


def _sentences(findings: list[Any]) -> list[str]:
    sentences = [each for each in findings if isinstance(each, str)]
    for row, inputs in machines_page.by_variant(each for each in findings if isinstance(each, Status)):
        sentences.append(f"{_subject(row)} now has the status {row.after}, at {inputs}.")
    for change in (each for each in findings if isinstance(each, Change)):
        where = change.case and f" at {wording.case_label(change.case)}"
        sentences.append(f"{_subject(change)}{where} {_explanation(change)}")
    return [scrub(sentence) for sentence in sentences]  # one may name a damaged file


def _subject(row: Change | Status) -> str:
    return f"{row.study}, {row.experiment}: {wording.quoted(row.variant)}"


def _explanation(change: Change) -> str:
    """The figures behind a verdict, to follow the variant's name."""
    figures = f"takes {wording.ratio(change.seconds.estimate)} as long in seconds"
    if change.rival:
        ratio, _ = change.rivals[change.rival]
        figures += f", and {wording.ratio(ratio.estimate)} relative to {wording.quoted(change.rival)}"
    return f"{figures}.{_CAVEATS.get(change.step, '')}"


def _fields(row: Change | Status, names: str) -> dict[str, Any]:
    fields = {name: getattr(row, name) or None for name in ["study", "experiment", "variant", *names.split()]}
    return fields | {"case": json.loads(row.case) if row.case else None}
