"""A recommendation in words."""

from collections.abc import Iterable
from dataclasses import dataclass

from opstudy.analysis import pairs
from opstudy.analysis import recommend as decided
from opstudy.analysis.experiment import StudyRecord
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.recommend import Gain, Outcome, Scope, TimedCase
from opstudy.show import wording

_SCOPES = {
    Scope.MOST_CASES: "",
    Scope.LARGE_INPUTS: " on large inputs",
    Scope.SMALL_INPUTS: " on small inputs",
    Scope.SOME_CASES: " in some cases",
}
_WITH_RATIO = (Outcome.WINNER, Outcome.SHARED_LEAD)
_INSTALL = "# pip install path/to/opstudy\n"


@dataclass(frozen=True)
class Choice:
    variant: str
    paste: str


@dataclass(frozen=True)
class Speed:
    figure: str
    text: str
    detail: str = ""


class Recommendation:
    """Each property is a phrase, or a few sentences, for a page or a terminal."""

    def __init__(self, decision: decided.Recommendation) -> None:
        self.decision = decision
        self.labels = wording.case_labels(case.name for case in decision.cases)
        first = decision.experiments[0]
        self.study, self.device = first.study, first.facts["device"]
        self.operation = first.facts["operation"] + (", forward and backward" if first.facts["backward"] else "")
        self.operation += ", inference" if first.facts.get("inference") else ""
        self.operation += ", cold cache" if first.cache == "cold" else ""
        self.choice, self.stock = (
            Choice(name, _installable(decision.pastes[name])) if name else None
            for name in (decision.choice, decision.stock)
        )
        self._name = wording.quoted(decision.choice or "")
        self._subject = self._name if decision.advice else ""  # "it" needs a headline that names the variant

    @property
    def headline(self) -> str:
        """A ratio in it is that of the first gain's typical case, which `evidence` names."""
        decision = self.decision
        verb = "Keep" if decision.choice == decision.baseline else "Use"
        if decision.outcome in _WITH_RATIO:
            gain = decision.gains[0]
            ratio = f"{wording.number(self._typical_speedup().value)}× as fast as {wording.quoted(gain.over)}"
            if decision.outcome is Outcome.SHARED_LEAD:
                return f"No clear winner, but {self._name} is {ratio}{_SCOPES[gain.scope]}"
            return f"{decision.advice or f'{verb} {self._name}'}{_SCOPES[gain.scope]}: {ratio}"
        if decision.outcome is Outcome.ONLY_ONE_PASSED:
            reason = "could be checked" if decision.unchecked else "passed every check" if decision.failed else "ran"
            return f"{verb} {self._name}: no other variant {reason}"
        if decision.outcome is Outcome.NO_CLEAR_WINNER:
            if decision.standing.lost:
                return "No clear winner: it depends on the case"
            if len(close := self._close_rivals()) == 1:
                return f"No clear winner between {self._name} and {close[0]}"
            return f"No clear winner among {len(close) + 1} variants" if close else "No clear winner"
        return {
            Outcome.NOTHING_RAN: "Not measured: no variant could run",
            Outcome.NOTHING_PASSED: "Use none of these: no variant passed every check",
            Outcome.NOTHING_CHECKED: "No advice: the outputs could not be checked",
            Outcome.SMOKE: "No advice on speed: this was a smoke run",
            Outcome.DISTURBED: "No advice on speed: the run was disturbed",
        }[decision.outcome]

    @property
    def interval(self) -> str:
        """That of the headline's ratio, if it has one."""
        if self.decision.outcome not in _WITH_RATIO:
            return ""
        speedup = self._typical_speedup()
        return f"{wording.number(speedup.low)}–{wording.number(speedup.high)}"

    @property
    def evidence(self) -> str:
        """What the headline rests on."""
        decision = self.decision
        if self.interval and (typical := decision.gains[0].typical):
            place = "" if typical.name == "{}" else f"At {self.labels[typical.name]}; "
            return f"{place}95% interval {self.interval}."
        if decision.outcome is Outcome.NOTHING_CHECKED:
            return "Give a reference, or make the baseline a variant that works in every case."
        if decision.outcome is Outcome.SMOKE:
            return "Its times are not evidence. Use the quick preset before you act."
        if decision.outcome is Outcome.DISTURBED:
            reasons = [case.times.reason_withheld for case in decision.cases if case.times.reason_withheld]
            return wording.sentence(reasons[0])
        if decision.outcome is Outcome.NO_CLEAR_WINNER:
            speed = self._speed(decision.gains[0])
            count = len(decision.gains[0].cases)
            mean = f"As a geometric mean of {count} cases, " if count > 1 else ""
            return f"{mean}{self._name} runs at {speed.figure} {speed.text}" if count else speed.text
        return ""

    @property
    def certainty(self) -> str:
        """In how many cases the choice won, and what happened in those that it neither won nor lost."""
        if self.decision.outcome is Outcome.SMOKE:
            return f"Not evidence: {self._name} led in a smoke run, which gives no interval."
        if not self.decision.gains:
            return f"{self.headline}."
        return " ".join(self._wins() + self._draws())

    @property
    def exceptions(self) -> list[str]:
        """Where another variant is clearly faster, from the widest margin down."""
        lost: dict[str, dict[TimedCase, float]] = {}
        for case, winner in self.decision.standing.lost.items():
            lost.setdefault(winner, {})[case] = case.times.speedup(winner, str(self.decision.choice)).value
        return [self._exception(*each) for each in sorted(lost.items(), key=lambda each: -max(each[1].values()))]

    @property
    def limits(self) -> list[str]:
        """Where the advice holds and where it does not, the most important first."""
        if self.decision.outcome not in (*_WITH_RATIO, Outcome.NO_CLEAR_WINNER):
            return []
        return self._wins() + self.exceptions + self._draws()

    @property
    def speeds(self) -> list[Speed]:
        """The mean speed-up over each rival, with its range."""
        return [self._speed(gain) for gain in self.decision.gains]

    def _wins(self) -> list[str]:
        won, total = len(self.decision.standing.won), len(self.decision.cases)
        where = f"{won} of {total} cases" if total > 1 else "the one case"
        return [f"{self._subject or 'It'} is the fastest right answer in {where}."] if won else []

    def _draws(self) -> list[str]:
        standing, sentences = self.decision.standing, []
        if standing.tied:
            rivals = wording.listed(self._close_rivals(), 3, "or")
            sentences.append(
                f"{self._somewhere(standing.tied)} {self._subject or 'it'} is too close to {rivals} to call."
            )
        if standing.unopposed:
            sentences.append(f"{self._somewhere(standing.unopposed)} no rival gave a right answer.")
        if standing.undecided:
            sentences.append(f"{self._somewhere(standing.undecided)} there is no verdict.")
        return sentences

    def _close_rivals(self) -> list[str]:
        tied = self.decision.standing.tied.values()
        return list(dict.fromkeys(wording.quoted(name) for names in tied for name in names))

    def _exception(self, winner: str, margins: dict[TimedCase, float]) -> str:
        name, widest = wording.quoted(winner), max(margins, key=margins.__getitem__)
        margin = f"{wording.number(margins[widest])}× as fast"
        if len(margins) == 1:
            return f"{self._somewhere(margins)} {name} is {margin}."
        smallest, *_, largest = sorted(margins, key=lambda case: case.bytes)
        others = [case.bytes for case in self.decision.cases if case not in margins]
        if smallest.bytes < largest.bytes and all(size > largest.bytes for size in others):
            return f"At {self.labels[largest.name]} and smaller, {name} is up to {margin}."
        if smallest.bytes < largest.bytes and all(size < smallest.bytes for size in others):
            return f"At {self.labels[smallest.name]} and larger, {name} is up to {margin}."
        return f"{name} wins {len(margins)} cases, and is up to {margin} (at {self.labels[widest.name]})."

    def _speed(self, gain: Gain) -> Speed:
        over = wording.quoted(gain.over)
        if not gain.cases:
            return Speed("", f"No speed-up can be given: {over} was not right in any case that {self._name} ran.")
        is_disturbed = gain.cases[0].times.reason_withheld and self.decision.outcome is not Outcome.SMOKE
        warning = " Do not rely on this: no case has a verdict." if is_disturbed else ""

        def example(case: TimedCase) -> str:
            (row,) = pairs.against(case.experiment, gain.over, [str(self.decision.choice)], [case.name]).itertuples()
            times = f"{wording.seconds(row.seconds)} against {wording.seconds(row.over_seconds)}"
            times += f" at {self.labels[case.name]}"
            return f"{wording.number(row.speedup)}× ({times})" if len(gain.cases) > 1 else times

        least, greatest = example(gain.cases[0]), example(gain.cases[-1])
        spread = f"That is the geometric mean of {len(gain.cases)} cases, from {least} to {greatest}."
        figure, _, interval = wording.ratio(gain.mean).partition(" ")
        detail = spread if len(gain.cases) > 1 else f"It takes {least}."
        return Speed(figure, f"{interval} the speed of {over}.{warning}", detail)

    def _typical_speedup(self) -> Estimate:
        gain = self.decision.gains[0]
        assert gain.typical and self.decision.choice
        return gain.typical.times.speedup(self.decision.choice, gain.over)

    def _somewhere(self, cases: Iterable[TimedCase]) -> str:
        first, *others = cases
        if others:
            return f"In {len(others) + 1} cases"
        return "Here" if first.name == "{}" else f"At {self.labels[first.name]},"


def _installable(paste: str) -> str:
    return _INSTALL + paste if decided.is_ours(paste) and "pip install" not in paste else paste


def recommendations(study: StudyRecord) -> list[Recommendation]:
    return [Recommendation(decision) for decision in decided.recommendations(study)]
