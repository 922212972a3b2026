"""The card of an operation: what to use, a small chart of one case, and what to beware of."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opstudy.analysis.experiment import StudyRecord, is_check_only
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.recommend import Outcome, Recommendation, Scope, recommendations
from opstudy.show import tabulate, wording
from opstudy.show.faults import Fault, faults
from opstudy.show.markup import Row, Table
from opstudy.show.wording import quoted
from opstudy.spec import NOT_CHECKED

_MOST_BARS = 4
_HOW_TO_INSTALL = "# In opstudy's checkout:\n# pip install ./lib/opstudy/kernels\n"
_SCOPE_PHRASES = {
    Scope.MOST_CASES: "",
    Scope.LARGE_INPUTS: " on large inputs",
    Scope.SMALL_INPUTS: " on small inputs",
    Scope.SOME_CASES: " in some cases",
}
_HEADLINES_WITHOUT_ADVICE = {
    Outcome.NOTHING_RAN: "Not measured: no variant could run",
    Outcome.NOTHING_PASSED: "Use none of these: no variant passed every check",
    Outcome.NOTHING_CHECKED: "No advice: the outputs could not be checked",
    Outcome.SMOKE: "No advice on speed: this was a smoke run",
    Outcome.DISTURBED: "No advice on speed: the run was disturbed",
    Outcome.UNSETTLED: "No advice on speed: a variant has no steady time",
}


@dataclass(frozen=True)
class Bar:
    """A row of a small chart."""

    name: str
    kind: str  # its CSS class
    text: str
    positions: Estimate  # of the bar's end and its whisker, in percent of the chart's width; NaN where there is none
    interval: str = ""
    start: float = 0  # in percent too


class Card:
    """A recommendation in words. Each property is a phrase, or a few sentences, for a page or a terminal."""

    def __init__(self, decision: Recommendation) -> None:
        self.decision = decision
        self.study = decision.timed[0].study
        self.has_ratio = decision.outcome in (Outcome.WINNER, Outcome.SHARED_LEAD)
        self.is_decided = self.has_ratio or decision.outcome is Outcome.ONLY_ONE_PASSED
        self.is_contested = self.has_ratio or decision.outcome is Outcome.NO_CLEAR_WINNER
        self._case_labels = wording.case_labels(case for _, case in decision.cases)
        self._choice = quoted(decision.choice)

    @property
    def operation(self) -> str:
        """The operation and how it was run. Its study comes first, unless the operation's name includes that."""
        experiment = self.decision.timed[0]
        provenance = experiment.provenance
        parts = [provenance.operation]
        if self.study.lower() not in provenance.operation.lower():
            parts.insert(0, self.study)
        if provenance.backward:
            parts.append("forward and backward")
        if provenance.inference:
            parts.append("inference")
        parts.append(tabulate.modes(experiment))
        if provenance.cache == "cold":
            parts.append("cold cache")
        return wording.joined(", ", parts)

    @property
    def title(self) -> str:
        device = self.decision.timed[0].provenance.device
        return self.operation if device == "cpu" else f"{self.operation} on {device}"

    @property
    def headline(self) -> str:
        """What to use, in one line. A ratio in it is that of the case that the chart shows."""
        outcome = self.decision.outcome
        if self.has_ratio:
            return self._headline_with_ratio()
        if outcome is Outcome.ONLY_ONE_PASSED:
            return self._headline_without_rival()
        if outcome is Outcome.NO_CLEAR_WINNER:
            return self._headline_without_winner()
        return _HEADLINES_WITHOUT_ADVICE[outcome]

    def _headline_with_ratio(self) -> str:
        decision, gain = self.decision, self.decision.gain
        ratio = wording.times(gain.typical.speedup)
        scope = _SCOPE_PHRASES[gain.scope]
        if decision.outcome is Outcome.WINNER:
            return f"{self._advice()}{scope}: {ratio} as fast as {quoted(gain.over)}"
        # The close rival shares the gain, so the choice must not get the credit alone.
        if decision.runner_up != gain.over:
            runner_up = decision.shown_rows(gain.over)[decision.runner_up]
            ratio += f" and {quoted(runner_up.variant)} {wording.times(runner_up.speedup)}"
        return f"No clear winner, but {self._choice} is {ratio} as fast as {quoted(gain.over)}{scope}"

    def _headline_without_rival(self) -> str:
        if self.decision.unchecked:
            return f"{self._advice()}: no other variant could be checked"
        if self.decision.failed:
            return f"{self._advice()}: no other variant passed every check"
        return f"{self._advice()}: no other variant ran"

    def _headline_without_winner(self) -> str:
        if self.decision.losses:
            return "No clear winner: it depends on the case"
        rivals = self._close_rivals()
        if not rivals:
            return "No clear winner"
        if len(rivals) == 1:
            return f"No clear winner between {self._choice} and {quoted(rivals[0])}"
        return f"No clear winner among {len(rivals) + 1} variants"

    def _advice(self) -> str:
        if self.decision.advice:
            return self.decision.advice
        verb = "Keep" if self.decision.choice == self.decision.baseline else "Use"
        return f"{verb} {self._choice}"

    @property
    def answer(self) -> str:
        """The headline as a sentence, and the fault of the most tempting variant, if only the search found that."""
        found = [name for name in self.decision.failed if self._fault_of(name).example.variation]
        return wording.joined(" ", [self._headline_as_sentence(), *map(self._gain_and_fault, found[:1])])

    def _headline_as_sentence(self) -> str:
        if not self.has_ratio:
            return f"{self.headline}."
        case = self.decision.gain.typical.case
        if case == wording.CASE_WITHOUT_KEYS:
            return f"{self.headline} (95% interval {self._interval()})."
        return f"{self.headline} (at {self._case_labels[case]}; 95% interval {self._interval()})."

    @cached_property
    def subtitle(self) -> str:
        """The sentences below the headline."""
        sentences = [self.reason]
        if self.is_contested:
            sentences += [self.wins, self.exceptions]
        return wording.joined(" ", sentences)

    @property
    def reason(self) -> str:
        """Why the headline gives no ratio. It is empty if the headline needs no explanation."""
        decision = self.decision
        if decision.outcome is Outcome.NOTHING_CHECKED:
            for fault in faults(decision.timed):
                if fault.status == NOT_CHECKED:
                    return wording.sentence(fault.example.message)
            return "Give a reference, or a baseline that works in every case."
        if decision.outcome is Outcome.NO_CLEAR_WINNER:
            return self.mean
        return ""

    @property
    def wins(self) -> str:
        win_count, case_count = len(self.decision.rivals_by_case("won")), len(self.decision.cases)
        if not win_count or case_count == 1:
            return ""
        return f"{self._choice} is the fastest right answer in {win_count} of {case_count} cases."

    @property
    def exceptions(self) -> str:
        """Where the advice does not hold: the choice's widest loss, or else its ties."""
        if losses := self.decision.losses:
            margin = wording.times(max(row.speedup for row in losses))
            if len(losses) > 1:
                margin = f"up to {margin}"
            return f"{self._where_lost(losses)} {quoted(losses[0].variant)} is {margin} as fast."
        if ties := self.decision.rivals_by_case("tied"):
            where = self._where([rival_rows[0] for rival_rows in ties])
            return f"{where} {self._choice} is too close to {wording.named(self._close_rivals(), 3, 'or')} to call."
        return ""

    def _where_lost(self, losses: list[Any]) -> str:
        """Describe the lost cases by their size, if size tells them from the rest. The smallest comes first."""
        if len(losses) > 1:
            scope = self.decision.scope(losses, self.decision.cases)
            if scope is Scope.SMALL_INPUTS:
                return f"At {self._case_labels[losses[-1].case]} and smaller,"
            if scope is Scope.LARGE_INPUTS:
                return f"At {self._case_labels[losses[0].case]} and larger,"
        return self._where(losses)

    def _where(self, rows: list[Any]) -> str:
        """Return the start of a sentence about the cases of these rows."""
        if len(rows) > 1:
            return f"In {len(rows)} cases"
        if rows[0].case == wording.CASE_WITHOUT_KEYS:
            return "Here"
        return f"At {self._case_labels[rows[0].case]},"

    def _close_rivals(self) -> list[str]:
        return wording.distinct(
            row.variant for rival_rows in self.decision.rivals_by_case("tied") for row in rival_rows
        )

    @property
    def mean(self) -> str:
        """A sentence that gives the choice's speed-up over all the cases."""
        gain = self.decision.gain
        if not gain.rows:
            return f"No speed-up can be given: {quoted(gain.over)} was not right in any case that {self._choice} ran."
        speedup = wording.ratio(Estimate.of(gain.mean, "speedup"))
        sentence = f"{self._choice} runs at {speedup} the speed of {quoted(gain.over)}."
        if len(gain.rows) > 1:
            return f"As a geometric mean of {len(gain.rows)} cases, {sentence}"
        return sentence

    @property
    def all_cases(self) -> Table:
        """A table of the choice's speed-up, and of the fastest variant, in each case."""
        rows: list[Row] = []
        for place, (result, rival_rows) in self.decision.standing.items():
            _, case = place
            gain_row = self.decision.gain.rows.get(place)
            speedup = tabulate.speedup(gain_row) if gain_row else wording.MISSING
            fastest = self._fastest(result, [row.variant for row in rival_rows])
            rows.append({"case": self._case_labels[case], "speed-up": speedup, "fastest": fastest})
        return Table(rows)

    def _fastest(self, result: str, unbeaten_rivals: list[str]) -> str:
        if result == "undecided":
            return "no verdict"
        if result == "unopposed":
            return "no other variant passed"
        if result == "lost":
            return unbeaten_rivals[0]
        return " or ".join([self.decision.choice, *unbeaten_rivals])

    @property
    def bars(self) -> list[Bar]:
        """The chart of one case, with the fastest variant first."""
        rows = self._charted_rows()
        if not rows:
            return []
        longest = max(seconds for row in rows for seconds in (row.seconds, row.seconds_high) if seconds > 0)
        scale = 100 / longest
        return [
            Bar(
                name=row.variant,
                kind=self._bar_kind(row.variant),
                text=wording.seconds(row.seconds) if row.seconds > 0 else row.status,
                positions=Estimate(scale * row.seconds, scale * row.seconds_low, scale * row.seconds_high),
                interval=f"{wording.seconds(row.seconds_low)} to {wording.seconds(row.seconds_high)}",
            )
            for row in rows
        ]

    def _charted_rows(self) -> list[Any]:
        """Choose the chart's rows. The variants that the card's sentences name get a bar before any other."""
        decision = self.decision
        rows = decision.shown_rows()
        if not rows:
            return []
        by_speed = sorted((name for name in rows if rows[name].seconds > 0), key=lambda name: rows[name].seconds)
        mentioned = [decision.choice, decision.gain.over, decision.runner_up, *(row.variant for row in decision.losses)]
        by_priority = [*mentioned, decision.baseline, *decision.failed[:1], *by_speed, *decision.failed]
        charted = [rows[name] for name in wording.distinct(by_priority) if name in rows][:_MOST_BARS]
        return sorted(charted, key=lambda row: row.seconds if row.seconds > 0 else math.inf)

    def _bar_kind(self, variant: str) -> str:
        if self.is_decided and variant == self.decision.choice:
            return "chosen"
        if variant in self.decision.unchecked:
            return "unchecked"
        if variant in self.decision.failed:
            return "failed"
        return "other"

    @property
    def caption(self) -> str:
        """The chart's caption."""
        assert self.decision.shown_case
        _, case = self.decision.shown_case
        where = "" if case == wording.CASE_WITHOUT_KEYS else f" at {self._case_labels[case]}"
        caption = f"Time for one call{where}."
        if self.has_ratio:
            caption += f" The speed-up’s 95% interval is {self._interval()}."
        return caption

    def _interval(self) -> str:
        return wording.span(Estimate.of(self.decision.gain.typical, "speedup"))

    def code(self, variant: str) -> str:
        """Return the variant's code to paste. If it calls opstudy's kernels, it starts with how to install them."""
        record = self.decision.variants[variant]
        code = record.paste.strip()
        if not record.needs_opstudy or "pip install" in code:
            return code
        # Earlier releases stored the bare import, which does not bring the kernels where they are installed alone.
        return _HOW_TO_INSTALL + code.replace("import opstudy\n", "import opstudy.kernels\n")

    @cached_property
    def warning(self) -> str:
        """A sentence about the failed variant that a reader is most likely to reach for."""
        if not self.decision.failed:
            return ""
        variant, *others = self.decision.failed
        warning = self._gain_and_fault(variant)
        if others:
            warning += f" {len(others)} more {'variant fails' if len(others) == 1 else 'variants fail'}."
        return warning

    def _fault_of(self, variant: str) -> Fault:
        return next(fault for fault in self._faults if variant in fault.variants)

    @cached_property
    def _faults(self) -> list[Fault]:
        return faults(self.decision.experiments)

    def _gain_and_fault(self, variant: str) -> str:
        """Say how a variant fails. If that is only on a variation, first say what it would gain."""
        fault = self._fault_of(variant)
        over = self.decision.choice or self.decision.baseline
        typical = self.decision.gain_of(variant, over).typical if fault.example.variation else None
        if not typical or typical.verdict != "faster":
            return f"{quoted(variant)} {fault.finding}"
        where = "on your input" if len(self.decision.cases) == 1 else f"at {self._case_labels[typical.case]}"
        gain = f"{wording.times(typical.speedup)} as fast as {quoted(over)} {where}"
        return f"{quoted(variant)} is {gain}, but {fault.finding.removeprefix('is ')}"

    @property
    def caveats(self) -> list[str]:
        """Sentences on what the times leave unsaid."""
        decision = self.decision
        sentences = []
        if decision.unchecked and decision.passed:
            sentences.append(f"No check could have caught a mistake in {wording.named(decision.unchecked, 3)}.")
        row = decision.shown_rows().get(decision.choice)
        if row is None:
            return sentences
        if tolerance := decision.variants[decision.choice].tolerance:
            sentences.append(
                f"{self._choice} may be off by {100 * tolerance:g}% of the output’s scale. "
                f"Here its largest error is {wording.error(row.max_error)}."
            )
        if row.prepare_seconds > row.seconds:
            preparation = wording.seconds(row.prepare_seconds)
            sentences.append(f"The times leave out {preparation} to prepare {self._choice}, once.")
        if row.threads > row.threads_allowed:
            sentences.append(f"{self._choice} used {row.threads:.0f} threads, and not {row.threads_allowed:.0f}.")
        if row.fallback:
            sentences.append(f"{self._choice} fell back to the CPU for {row.fallback}.")
        return sentences

    @property
    def cautions(self) -> list[str]:
        """Cautions that only a card needs, since an experiment's table has them beside it."""
        sentences = []
        row = self.decision.shown_rows().get(self.decision.choice)
        if row and row.checked_against != "reference":
            sentences.append("Outputs were checked only against the baseline’s.")
        if self.has_ratio and self.decision.gain.typical.may_move:
            sentences.append(tabulate.UNSTABLE_VERDICT_NOTE)
        return sentences


def cards(study: StudyRecord) -> list[Card]:
    """Return a card for each operation that the study timed."""
    if is_check_only(study.experiments):
        return []
    return [Card(decision) for decision in recommendations(study)]
