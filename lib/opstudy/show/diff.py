"""A diff as text, as JSON and as a page."""

import json
import math
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from opstudy.analysis.changes import Change
from opstudy.analysis.diff import Diff, Gate, Status
from opstudy.analysis.intervals import Estimate
from opstudy.show import machines, markup, wording
from opstudy.show.cards import Bar
from opstudy.show.markup import Cell, Table
from opstudy.system.privacy import scrub

_MOST_PRINTED = 30  # changes of status; a back end that breaks can have thousands
_MOST_BARS = 14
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
        self.outcome, self._reasons = self.gate.apply(diff)
        self.means = [each for each in diff.times if not each.case]
        self.changed = [row for row in diff.statuses if row.before != row.after]
        self.conditions = machines.conditions_table(diff.differences, diff.names)

    @property
    def headline(self) -> str:
        sentence = f"{self.outcome.capitalize()}, by the rule {self.gate}."
        if self.outcome == "passed" and self.gate.slower and any(each.verdict == "drift" for each in self.means):
            sentence += " Some times rose, but by no more than drift can explain."
        return sentence

    @property
    def reasons(self) -> list[str]:
        return self._sentences(self._reasons)

    @property
    def notes(self) -> list[str]:
        drifted = [each for each in self.means if each.verdict == "drift"]
        names = wording.named(each.variant for each in drifted)
        note = f"{names} slowed by more than the limit.{_CAVEATS['ratios within drift']}"
        return self._sentences(self.diff.notes) + [note] * bool(drifted)

    @property
    def summary(self) -> dict[str, str]:
        """The answers to a reader's three questions."""
        diff, (first, second) = self.diff, self.diff.names
        main = [each for each in diff.differences if each.name in diff.main_differences]
        differs = [f"{each.name}: {' → '.join(value or 'none' for value in each.settings)}" for each in main]
        others = list(dict.fromkeys(each.name for each in diff.differences if each not in main))
        differs += [f"{'also ' * bool(main)}{wording.listed(others, 6)}"] * bool(others)
        wrong, fixed = (
            [row.variant for row in self.changed if getattr(row, key)] for key in ("newly_wrong", "is_fixed")
        )
        statuses = f"{wording.named(wrong)} newly failed on {wording.counted(len(wrong), 'input')}."
        counts = Counter(each.direction for each in self.means)
        speed = (
            f"Of {wording.counted(len(self.means), 'variant')}, {counts['faster']} ran faster in {second} than in "
            f"{first}, and {counts['slower']} slower. {counts['same'] + counts['unclear']} showed no clear change."
        )
        return {
            "What differs": f"{'; '.join(dict.fromkeys(differs))}." if differs else "Nothing that the runs record.",
            "Right or wrong": (statuses if wrong else "Nothing became wrong.")
            + f" {wording.named(fixed)} stopped failing on {wording.counted(len(fixed), 'input')}." * bool(fixed),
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

    @cached_property
    def experiments(self) -> dict[str, list[Change]]:
        groups: dict[str, list[Change]] = {}
        for each in self.diff.times:
            groups.setdefault(f"{each.study}, {each.experiment}", []).append(each)
        return groups

    def statuses(self, most: int | None = None) -> Table:
        """A row for each kind of change, the worst first. Variants that changed in the same way share one."""
        changed = sorted(self.changed, key=lambda row: (not row.newly_wrong, not (row.before and row.after)))
        variants: dict[tuple, list[str]] = {}
        for row, inputs in self._by_variant(changed):
            key = f"{row.study}, {row.experiment}", row.before or "absent", row.after or "absent", inputs, row.message
            variants.setdefault(key, []).append(row.variant)
        rows = [
            {"variant": Cell(wording.named(names, len(names)), "strong", f"({place})")}
            | {"before": Cell(before, "status"), "after": Cell(after, "status"), "where": Cell(inputs, detail=message)}
            for (place, before, after, inputs, message), names in variants.items()
        ]
        return Table(rows[:most], f"The page has {len(rows) - most} more." if most and len(rows) > most else "")

    def times(self, changes: list[Change]) -> Table:
        return Table(
            [
                {
                    "variant": each.variant,
                    "case": self._label(each) if each.case else f"mean of {each.case_count}",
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
        return markup.render("diff.html", title=f"opstudy: from {' to '.join(self.diff.names)}", view=self)

    def as_text(self) -> str:
        outcome = "\n  ".join([self.headline, *self.reasons, *(f"Note: {note}" for note in self.notes)])
        parts = ["\n".join(f"{question}: {answer}" for question, answer in self.summary.items())]
        parts += [table.text() for table in (self.conditions, self.statuses(_MOST_PRINTED)) if table.rows]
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

    def _sentences(self, findings: list[Any]) -> list[str]:
        sentences = [each for each in findings if isinstance(each, str)]
        for row, inputs in self._by_variant([each for each in findings if isinstance(each, Status)]):
            sentences.append(f"{_subject(row)} now has the status {row.after}, at {inputs}.")
        for change in (each for each in findings if isinstance(each, Change)):
            sentences.append(
                f"{_subject(change)}{f' at {self._label(change)}' if change.case else ''} {_explanation(change)}"
            )
        return [scrub(sentence) for sentence in sentences]  # one may name a damaged file

    def _by_variant(self, rows: list[Status]) -> list[tuple[Status, str]]:
        """The first row of each variant's kind of change, with all the inputs that it happened on."""
        groups: dict[tuple, list[Status]] = {}
        for row in rows:
            groups.setdefault((row.study, row.experiment, row.variant, row.before, row.after), []).append(row)
        return [(own[0], wording.listed([row.edge_case or self._label(row) for row in own])) for own in groups.values()]

    @cached_property
    def _case_labels(self) -> dict[tuple[str, str], dict[str, str]]:
        cases: dict[tuple[str, str], list[str]] = {}
        for row in filter(lambda row: row.case, self.diff.statuses):
            cases.setdefault((row.study, row.experiment), []).append(row.case)
        return {key: wording.case_labels(names, brief=False) for key, names in cases.items()}

    def _label(self, row: Change | Status) -> str:
        return self._case_labels[row.study, row.experiment][row.case]


def _subject(row: Change | Status) -> str:
    return f"{row.study}, {row.experiment}: {wording.quoted(row.variant)}"


def _explanation(change: Change) -> str:
    """The figures behind a verdict, to follow the variant's name."""
    figures = f"takes {wording.ratio(change.seconds.estimate)} as long in seconds"
    if change.rival:
        figures += (
            f", and {wording.ratio(change.rivals[change.rival][0].estimate)} relative to {wording.quoted(change.rival)}"
        )
    return f"{figures}.{_CAVEATS.get(change.step, '')}"


def _fields(row: Change | Status, names: str) -> dict[str, Any]:
    fields = {name: getattr(row, name) or None for name in ["study", "experiment", "variant", *names.split()]}
    return fields | {"case": json.loads(row.case) if row.case else None}
