"""The card of an operation: what to use, a small chart of one case, and what to beware of."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from opstudy.analysis.experiment import StudyRecord
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.recommend import Gain, Loss, Outcome, Place, Recommendation, Scope, recommendations
from opstudy.show import tabulate, wording
from opstudy.show.faults import faults
from opstudy.show.wording import quoted

_BARS = 4  # or more, if the card's sentences name more variants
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
            gain = decision.gains[0]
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
            if decision.standing["lost"]:
                return "No clear winner: it depends on the case"
            if len(close := self._close_rivals()) == 1:
                return f"No clear winner between {self._name} and {quoted(close[0])}"
            return f"No clear winner among {len(close) + 1} variants" if close else "No clear winner"
        return _NO_ADVICE[decision.outcome]

    @property
    def evidence(self) -> str:
        """What the headline rests on."""
        decision = self.decision
        if self.has_ratio:
            row = decision.gains[0].typical
            return f"{self._at(row.case, 'At {}; ')}95% interval {wording.span(Estimate.of(row, 'speedup'))}."
        if decision.outcome is Outcome.NOTHING_CHECKED:
            reasons = [fault.example.message for fault in faults(decision.timed) if fault.status == "not checked"]
            return wording.sentence([*reasons, "give a reference, or a baseline that works in every case"][0])
        if decision.outcome is Outcome.DISTURBED:
            return wording.sentence(decision.reasons_withheld[0])
        return self._mean(decision.gains[0]) if decision.outcome is Outcome.NO_CLEAR_WINNER else ""

    @property
    def answer(self) -> str:
        """The headline as one sentence, which gives a ratio's case and interval."""
        if not self.has_ratio:
            return f"{self.headline}."
        row = self.decision.gains[0].typical
        interval = wording.span(Estimate.of(row, "speedup"))
        return f"{self.headline} ({self._at(row.case, 'at {}; ')}95% interval {interval})."

    @cached_property
    def limits(self) -> list[str]:
        """Where the advice holds and where it does not, the most important first."""
        if not self.has_ratio and self.decision.outcome is not Outcome.NO_CLEAR_WINNER:
            return []
        standing, total = self.decision.standing, len(self.decision.cases)
        subject = "it" if self.decision.outcome is Outcome.WINNER and not self.decision.advice else self._name
        where = f"{len(standing['won'])} of {total} cases" if total > 1 else "the one case"
        wins = [f"{'It' if subject == 'it' else subject} is the fastest right answer in {where}."] * bool(
            standing["won"]
        )
        draws = {
            "tied": f"{subject} is too close to {wording.named(self._close_rivals(), 3, 'or')} to call",
            "unopposed": "no rival gave a right answer",
            "undecided": "there is no verdict",
        }
        others = [f"{self._somewhere(standing[key])} {text}." for key, text in draws.items() if standing[key]]
        return [*wins, *map(self._loss, self.decision.losses), *others]

    @property
    def speeds(self) -> list[str]:
        """The mean speed-up over each rival, with its range."""
        return [f"{self._mean(gain)} {self._range(gain)}".strip() for gain in self.decision.gains]

    @property
    def bars(self) -> list[Bar]:
        decision = self.decision
        if not (rows := decision.shown_rows()):
            return []
        by_speed = sorted((name for name in rows if rows[name].seconds > 0), key=lambda name: rows[name].seconds)
        named = [decision.choice, *(gain.over for gain in decision.gains[:1])]
        named += [
            decision.runner_up,
            *(loss.widest.variant for loss in decision.losses[: 2 - bool(decision.standing["won"])]),
        ]
        named = [name for name in dict.fromkeys(named) if name in rows]
        wanted = dict.fromkeys([*named, decision.baseline, *decision.failed[:1], *by_speed, *decision.failed])
        shown = [rows[name] for name in wanted if name in rows][: max(_BARS, len(named))]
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
        if self.has_ratio:
            caption += (
                f" The ratio’s 95% interval is {wording.span(Estimate.of(self.decision.gains[0].typical, 'speedup'))}."
            )
        return caption

    def code(self, variant: str) -> str:
        record = self.decision.variants[variant]
        return _INSTALL * (record.needs_opstudy and "pip install" not in record.paste) + record.paste.strip()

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
        if row.checked_against != "reference":
            sentences.append("Outputs were checked only against the baseline’s.")
        if self.has_ratio and decision.gains[0].typical.may_move:
            sentences.append(tabulate.MAY_MOVE)
        return sentences

    def _close_rivals(self) -> list[str]:
        return list(dict.fromkeys(row.variant for rows in self.decision.standing["tied"].values() for row in rows))

    def _loss(self, loss: Loss) -> str:
        name, margin = quoted(loss.widest.variant), f"{wording.times(loss.widest.speedup)} as fast"
        if len(loss.rows) == 1:
            return f"{self._somewhere([('', loss.widest.case)])} {name} is {margin}."
        if loss.scope is Scope.SMALL_INPUTS:
            return f"At {self._labels[loss.rows[-1].case]} and smaller, {name} is up to {margin}."
        if loss.scope is Scope.LARGE_INPUTS:
            return f"At {self._labels[loss.rows[0].case]} and larger, {name} is up to {margin}."
        return f"{name} wins {len(loss.rows)} cases, and is up to {margin} (at {self._labels[loss.widest.case]})."

    def _mean(self, gain: Gain) -> str:
        if not gain.rows:
            return f"No speed-up can be given: {quoted(gain.over)} was not right in any case that {self._name} ran."
        mean = f"As a geometric mean of {len(gain.rows)} cases, " if len(gain.rows) > 1 else ""
        warning = "" if gain.mean.is_evidence else " Do not rely on this: no case has a verdict."
        speedup = wording.ratio(Estimate.of(gain.mean, "speedup"))
        return f"{mean}{self._name} runs at {speedup} the speed of {quoted(gain.over)}.{warning}"

    def _range(self, gain: Gain) -> str:
        ends = [
            f"{wording.times(row.speedup)} ({wording.seconds(row.seconds)} against {wording.seconds(row.over_seconds)} "
            f"at {self._labels[row.case]})"
            for row in gain.rows[:1] + gain.rows[-1:]
        ]
        return f"The cases range from {' to '.join(ends)}." if len(gain.rows) > 1 else ""

    def _at(self, case: str, pattern: str) -> str:
        return "" if case == "{}" else pattern.format(self._labels[case])

    def _somewhere(self, places: Collection[Place]) -> str:
        (_, case), *others = places
        return f"In {len(places)} cases" if others else self._at(case, "At {},") or "Here"


def cards(study: StudyRecord) -> list[Card]:
    return [Card(decision) for decision in recommendations(study)]
