"""The card of an operation: what to use, a small chart of one case, and what to beware of."""

import math
import re
from dataclasses import dataclass
from typing import Any

from opstudy.analysis.experiment import StudyRecord
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.recommend import Outcome, Recommendation, Scope, recommendations
from opstudy.show import tabulate, wording
from opstudy.show.faults import faults
from opstudy.show.markup import Row, Table
from opstudy.show.wording import quoted

_BARS = 4
_INSTALL = "# In opstudy's checkout:\n# pip install ./lib/opstudy/kernels\n"
_SCOPES = {
    Scope.MOST_CASES: "",
    Scope.LARGE_INPUTS: " on large inputs",
    Scope.SMALL_INPUTS: " on small inputs",
    Scope.SOME_CASES: " in some cases",
}
_NO_ADVICE = {
    Outcome.NOTHING_RAN: "Not measured: no variant could run",
    Outcome.NOTHING_PASSED: "Use none of these: no variant passed every check",
    Outcome.NOTHING_CHECKED: "No advice: the outputs could not be checked",
    Outcome.SMOKE: "No advice on speed: this was a smoke run",
    Outcome.DISTURBED: "No advice on speed: the run was disturbed",
}


@dataclass(frozen=True)
class Bar:
    """A row of a small chart. Its places are percentages of the chart's width, and NaN where there is none."""

    name: str
    kind: str
    text: str
    places: Estimate
    interval: str = ""
    start: float = 0


class Card:
    """Each property is a phrase, or a few sentences, for a page or a terminal."""

    def __init__(self, decision: Recommendation) -> None:
        self.decision, self.study = decision, decision.timed[0].study
        self.has_ratio = decision.outcome in (Outcome.WINNER, Outcome.SHARED_LEAD)
        self.is_decided = self.has_ratio or decision.outcome is Outcome.ONLY_ONE_PASSED
        self.is_contested = self.has_ratio or decision.outcome is Outcome.NO_CLEAR_WINNER
        self._labels = wording.case_labels(case for _, case in decision.cases)
        self._name = quoted(decision.choice)

    @property
    def operation(self) -> str:
        """With its study, unless that is plain from the name."""
        made = self.decision.timed[0].provenance
        parts = ["" if self.study.lower() in made.operation.lower() else self.study, made.operation]
        parts += ["forward and backward" * made.backward, "inference" * made.inference]
        parts += [tabulate.modes(self.decision.timed[0]), "cold cache" * (made.cache == "cold")]
        return ", ".join(filter(None, parts))

    @property
    def title(self) -> str:
        device = self.decision.timed[0].provenance.device
        return self.operation + ("" if device == "cpu" else f" on {device}")

    @property
    def headline(self) -> str:
        """A ratio in it is that of the shown case."""
        decision = self.decision
        advice = decision.advice or f"{'Keep' if decision.choice == decision.baseline else 'Use'} {self._name}"
        if self.has_ratio:
            gain = decision.gain
            ratio, rival, scope = wording.times(gain.typical.speedup), quoted(gain.over), _SCOPES[gain.scope]
            if decision.outcome is Outcome.WINNER:
                return f"{advice}{scope}: {ratio} as fast as {rival}"
            # The close rival shares the gain, so the choice must not get the credit alone.
            if decision.runner_up != gain.over:
                close = decision.shown_rows(gain.over)[decision.runner_up]
                ratio += f" and {quoted(close.variant)} {wording.times(close.speedup)}"
            return f"No clear winner, but {self._name} is {ratio} as fast as {rival}{scope}"
        if decision.outcome is Outcome.ONLY_ONE_PASSED:
            reason = "could be checked" if decision.unchecked else "passed every check" if decision.failed else "ran"
            return f"{advice}: no other variant {reason}"
        if decision.outcome is Outcome.NO_CLEAR_WINNER:
            if decision.losses:
                return "No clear winner: it depends on the case"
            if len(close := self._close_rivals()) == 1:
                return f"No clear winner between {self._name} and {quoted(close[0])}"
            return f"No clear winner among {len(close) + 1} variants" if close else "No clear winner"
        return _NO_ADVICE[decision.outcome]

    @property
    def answer(self) -> str:
        """The headline as one sentence, which gives a ratio's case and interval."""
        if not self.has_ratio:
            return f"{self.headline}."
        return f"{self.headline} ({self._at(self.decision.gain.typical.case, 'at {}; ')}{self._interval})."

    @property
    def reason(self) -> str:
        """For a headline that gives no ratio."""
        decision = self.decision
        if decision.outcome is Outcome.NOTHING_CHECKED:
            reasons = [fault.example.message for fault in faults(decision.timed) if fault.status == "not checked"]
            return wording.sentence([*reasons, "give a reference, or a baseline that works in every case"][0])
        if decision.outcome is Outcome.DISTURBED:
            return wording.sentence(decision.reasons_withheld[0])
        return self.mean if decision.outcome is Outcome.NO_CLEAR_WINNER else ""

    @property
    def wins(self) -> str:
        count, total = len(self.decision.where("won")), len(self.decision.cases)
        return f"{self._name} is the fastest right answer in {count} of {total} cases." if count and total > 1 else ""

    @property
    def limit(self) -> str:
        """Where the advice does not hold: its widest loss, or else its ties."""
        decision, ties = self.decision, self.decision.where("tied")
        if rows := decision.losses:
            places = {
                Scope.SMALL_INPUTS: f"At {self._labels[rows[-1].case]} and smaller,",
                Scope.LARGE_INPUTS: f"At {self._labels[rows[0].case]} and larger,",
            }
            where = places.get(decision.scope(rows, decision.cases)) if rows[1:] else None
            margin = "up to " * bool(rows[1:]) + wording.times(max(row.speedup for row in rows))
            return f"{where or self._somewhere(rows)} {quoted(rows[0].variant)} is {margin} as fast."
        if not ties:
            return ""
        close = wording.named(self._close_rivals(), 3, "or")
        return f"{self._somewhere([rows[0] for rows in ties])} {self._name} is too close to {close} to call."

    @property
    def lead(self) -> str:
        """What stands below the headline."""
        return " ".join(filter(None, [self.reason, *[self.wins, self.limit] * self.is_contested]))

    @property
    def mean(self) -> str:
        gain = self.decision.gain
        if not gain.rows:
            return f"No speed-up can be given: {quoted(gain.over)} was not right in any case that {self._name} ran."
        mean = f"As a geometric mean of {len(gain.rows)} cases, " if len(gain.rows) > 1 else ""
        speedup = wording.ratio(Estimate.of(gain.mean, "speedup"))
        return f"{mean}{self._name} runs at {speedup} the speed of {quoted(gain.over)}."

    @property
    def all_cases(self) -> Table:
        decision, rows = self.decision, list[Row]()
        for place, (result, rivals) in decision.standing.items():
            own = decision.gain.rows.get(place)
            names = [rivals[0].variant] if result == "lost" else [decision.choice, *(row.variant for row in rivals)]
            fastest = {"undecided": "no verdict", "unopposed": "no right rival"}.get(result, " or ".join(names))
            speedup = tabulate.speedup(own) if own else wording.MISSING
            rows.append({"case": self._labels[place[1]], "speed-up": speedup, "fastest": fastest})
        return Table(rows)

    @property
    def bars(self) -> list[Bar]:
        decision = self.decision
        if not (rows := decision.shown_rows()):
            return []
        by_speed = sorted((name for name in rows if rows[name].seconds > 0), key=lambda name: rows[name].seconds)
        named = [decision.choice, decision.gain.over, decision.runner_up, *(row.variant for row in decision.losses)]
        wanted = dict.fromkeys([*named, decision.baseline, *decision.failed[:1], *by_speed, *decision.failed])
        shown = [rows[name] for name in wanted if name in rows][:_BARS]
        shown.sort(key=lambda row: row.seconds if row.seconds > 0 else math.inf)
        scale = 100 / max(end for row in shown for end in (row.seconds, row.seconds_high) if end > 0)
        kinds = dict.fromkeys(decision.failed, "failed") | dict.fromkeys(decision.unchecked, "unchecked")
        kinds |= {decision.choice: "chosen"} if self.is_decided else {}
        return [
            Bar(
                row.variant,
                kinds.get(row.variant, "other"),
                wording.seconds(row.seconds) if row.seconds > 0 else row.status,
                Estimate(scale * row.seconds, scale * row.seconds_low, scale * row.seconds_high),
                f"{wording.seconds(row.seconds_low)} to {wording.seconds(row.seconds_high)}",
            )
            for row in shown
        ]

    @property
    def caption(self) -> str:
        assert self.decision.shown_case
        caption = f"Time for one call{self._at(self.decision.shown_case[1], ' at {}')}."
        return f"{caption} The ratio has the {self._interval}." if self.has_ratio else caption

    def code(self, variant: str) -> str:
        record = self.decision.variants[variant]
        if not record.needs_opstudy or "pip install" in record.paste:
            return record.paste.strip()
        # Where the kernels are installed alone, importing the package does not bring them.
        return _INSTALL + re.sub(r"(?m)^import opstudy$", "import opstudy.kernels", record.paste.strip())

    @property
    def warning(self) -> str:
        """About the failed variant that a reader is most likely to reach for."""
        if not self.decision.failed:
            return ""
        name, *others = self.decision.failed
        fault = next(each for each in faults(self.decision.experiments) if name in each.variants)
        more = f" {len(others)} more {'variants fail' if len(others) > 1 else 'variant fails'}." if others else ""
        return f"{quoted(name)} {fault.clause}.{more}"

    @property
    def conditions(self) -> list[str]:
        """What the times leave unsaid."""
        decision, sentences = self.decision, []
        if decision.unchecked and decision.passed:
            sentences.append(f"No check could have failed {wording.named(decision.unchecked, 3)}.")
        if not (row := decision.shown_rows().get(decision.choice)):
            return sentences
        if tolerance := decision.variants[decision.choice].tolerance:
            sentences.append(
                f"{self._name} may be off by {100 * tolerance:g}% of the output’s scale. "
                f"Here its largest error is {wording.error(row.max_error)}."
            )
        if row.prepare_seconds > row.seconds:
            sentences.append(
                f"The times leave out {wording.seconds(row.prepare_seconds)} to prepare {self._name}, once."
            )
        if row.fallback:
            sentences.append(f"{self._name} fell back to the CPU for {row.fallback}.")
        return sentences

    @property
    def doubts(self) -> list[str]:
        """For a card alone, since an experiment's table has them beside it."""
        row = self.decision.shown_rows().get(self.decision.choice)
        sentences = {
            "Outputs were checked only against the baseline’s.": row and row.checked_against != "reference",
            tabulate.MAY_MOVE: self.has_ratio and self.decision.gain.typical.may_move,
        }
        return [sentence for sentence, applies in sentences.items() if applies]

    @property
    def _interval(self) -> str:
        return f"95% interval {wording.span(Estimate.of(self.decision.gain.typical, 'speedup'))}"

    def _close_rivals(self) -> list[str]:
        return list(dict.fromkeys(row.variant for rows in self.decision.where("tied") for row in rows))

    def _at(self, case: str, pattern: str) -> str:
        return "" if case == "{}" else pattern.format(self._labels[case])

    def _somewhere(self, rows: list[Any]) -> str:
        return f"In {len(rows)} cases" if rows[1:] else self._at(rows[0].case, "At {},") or "Here"


def cards(study: StudyRecord) -> list[Card]:
    return [Card(decision) for decision in recommendations(study)]
