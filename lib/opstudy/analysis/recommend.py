"""What to use for each operation, as data. `show.cards` puts it into words."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import pandas as pd

from opstudy.analysis import frame
from opstudy.analysis.experiment import Experiment, StudyRecord

Place = tuple[str, str]  # an experiment and a case


class Outcome(Enum):
    NOTHING_RAN = auto()
    NOTHING_PASSED = auto()
    NOTHING_CHECKED = auto()
    SMOKE = auto()
    ONLY_ONE_PASSED = auto()
    DISTURBED = auto()  # most of the cases have no verdict
    NO_CLEAR_WINNER = auto()
    SHARED_LEAD = auto()  # the choice clearly beats what a reader would otherwise use, but not every other rival
    WINNER = auto()


class Scope(Enum):
    """Where one variant is clearly faster than another."""

    MOST_CASES = auto()  # and it is clearly slower in none
    LARGE_INPUTS = auto()
    SMALL_INPUTS = auto()
    SOME_CASES = auto()


@dataclass(frozen=True)
class Gain:
    """One variant's speed-up over another."""

    over: str
    rows: dict[Place, Any]  # of the frame, where both were right
    mean: pd.Series
    scope: Scope
    typical: Any  # the middle row of those that `scope` names, or None


class Recommendation:
    """The times of the experiments that are set `aside` do not count, but a failure in them does."""

    def __init__(self, timed: list[Experiment], aside: list[Experiment]) -> None:
        self.timed, self.experiments, self.baseline = timed, timed + aside, timed[0].variants[0]
        self.variants = {name: each for experiment in timed for name, each in experiment.provenance.variants.items()}
        self.cases: dict[Place, list[Any]] = {}  # each one's rows
        for row in (row for experiment in timed for row in experiment.rows.itertuples()):
            self.cases.setdefault(_place(row), []).append(row)
        right = {row.variant for rows in self.cases.values() for row in rows if row.status in frame.JUDGED}
        failures = set().union(*(experiment.failed_variants for experiment in self.experiments))
        doubtful = set().union(*(experiment.unchecked_variants for experiment in timed))
        # The most tempting first: the baseline, and then the fastest.
        self.failed = sorted((name for name in self.variants if name in failures), key=self._temptation)
        self.unchecked = [name for name in self.variants if name in (right & doubtful) - failures]
        self.passed = [name for name in self.variants if name in right - doubtful - failures]
        self.is_smoke = any(experiment.provenance.is_smoke for experiment in timed)

        self.choice, self.stock = self._best_of(self.passed), ""  # `stock` is the best way without opstudy's kernel
        stock_ways = [name for name in self.passed if not self.variants[name].needs_opstudy]
        if stock_ways and self.choice not in stock_ways:
            self.stock = self._best_of(stock_ways)
            # A new dependency must earn its place, and advice that the stock way follows too does not need one.
            earns_its_place = self.is_smoke or self._gain_over(self.stock).mean.verdict == "faster"
            if not earns_its_place or self._follows_advice(self.stock):
                self.choice, self.stock = self.stock, ""
        self.others = [name for name in self.passed if name != self.choice]
        differing = [name for name in self.others if not self._follows_advice(name)]
        self.advice = self.variants[self.choice].advice if differing else ""
        self.alternatives = differing or self.others
        # A tie with one of our kernels goes to the stock way.
        self.contenders = [name for name in self.alternatives if name in stock_ways or self.choice not in stock_ways]

    @cached_property
    def outcome(self) -> Outcome:
        if not self.passed and self.unchecked:
            return Outcome.NOTHING_CHECKED
        if not self.passed:
            return Outcome.NOTHING_PASSED if self.failed else Outcome.NOTHING_RAN
        if self.is_smoke or not self.others:
            return Outcome.SMOKE if self.is_smoke else Outcome.ONLY_ONE_PASSED
        gain = self.gain
        if 2 * len(self.reasons_withheld) > len(self.cases) or any(row.reason_withheld for row in gain.rows.values()):
            return Outcome.DISTURBED
        if not gain.typical or not gain.typical.verdict == gain.mean.verdict == "faster":
            return Outcome.NO_CLEAR_WINNER
        results = [result for result, _ in self._standing(self.contenders).values()]
        return Outcome.WINNER if self.where("won") or "won" in results else Outcome.SHARED_LEAD

    @property
    def reasons_withheld(self) -> list[str]:
        return [rows[0].reason_withheld for rows in self.cases.values() if rows[0].reason_withheld]

    @cached_property
    def gain(self) -> Gain:
        """Over what a reader would use without the choice."""
        return self._gain_over(self._usual_way() if self.others else "")

    @cached_property
    def shown_case(self) -> Place | None:
        """The case of the headline's ratio, or else the first in which the choice, or anything, was timed."""
        timed = [row for rows in self.cases.values() for row in rows if row.seconds > 0]
        own = [row for row in timed if row.variant == self.choice]
        return next((_place(row) for row in [self.gain.typical, *own, *timed] if row), None)

    def shown_rows(self, over: str = "") -> dict[str, Any]:
        """Each variant's row in the shown case, over the baseline or another rival."""
        name, case = self.shown_case or ("", "")
        frames = [each.against(over or self.baseline) for each in self.timed if each.name == name]
        return {row.variant: row for rows in frames for row in rows[rows["case"] == case].itertuples()}

    @cached_property
    def runner_up(self) -> str:
        """The fastest contender in the shown case."""
        rows = [row for row in self.shown_rows().values() if row.seconds > 0 and row.variant in self.contenders]
        return min(rows, key=lambda row: row.seconds).variant if rows else ""

    @cached_property
    def standing(self) -> dict[Place, tuple[str, list[Any]]]:
        """Whether the choice `won`, `lost` or `tied` each case, or had it `unopposed` or `undecided`.

        With that go the rows, over the choice, of the rivals that it did not clearly beat. The fastest is first.
        """
        return self._standing(self.others)

    def where(self, result: str) -> list[list[Any]]:
        return [rows for own, rows in self.standing.values() if own == result]

    @cached_property
    def losses(self) -> list[Any]:
        """The cases of the rival that beats the choice by the widest margin, from the smallest input to the largest."""
        rows = sorted((rows[0] for rows in self.where("lost")), key=lambda row: -row.speedup)
        return sorted((row for row in rows if row.variant == rows[0].variant), key=lambda row: self._bytes(_place(row)))

    def scope(self, some: Iterable[Any], among: Iterable[Place]) -> Scope:
        """Whether size tells the cases of some rows from the rest."""
        places = set(map(_place, some))
        sizes, rest = [*map(self._bytes, places)], [*map(self._bytes, set(among) - places)]
        if sizes and rest and all(sizes + rest):
            if min(sizes) > max(rest):
                return Scope.LARGE_INPUTS
            if max(sizes) < min(rest):
                return Scope.SMALL_INPUTS
        return Scope.SOME_CASES

    def _usual_way(self) -> str:
        if self.stock:
            return self.stock
        # Advice gets credit only for its own effect, so "take, C" is set against "take, Fortran".
        words = set(re.findall(r"\w+", self.choice)) if self.advice else set()
        shared = {name: len(words & set(re.findall(r"\w+", name))) for name in self.alternatives}
        if not any(shared.values()) and self.baseline in self.alternatives:
            return self.baseline
        return self._best_of([name for name in shared if shared[name] == max(shared.values())])

    def _follows_advice(self, name: str) -> bool:
        return self.variants[name].advice == self.variants[self.choice].advice != ""

    def _best_of(self, names: Sequence[str]) -> str:
        """Of two variants, the better runs in more of the cases that both were given, or else is faster in them."""
        cases = [{row.variant: row for row in rows} for rows in self.cases.values()]

        def better(one: str, other: str) -> str:
            pairs = [(rows[one], rows[other]) for rows in cases if one in rows and other in rows]
            lead = sum((own.seconds > 0) - (rival.seconds > 0) for own, rival in pairs)
            margin = sum(
                math.log(rival.seconds / own.seconds) for own, rival in pairs if rival.seconds * own.seconds > 0
            )
            return one if (lead, margin) >= (0, 0) else other

        return functools.reduce(better, names) if names else ""

    def _temptation(self, name: str) -> tuple[bool, float]:
        rows = [row for rows in self.cases.values() for row in rows if row.variant == name and row.speedup > 0]
        return name != self.baseline, -sum(math.log(row.speedup) for row in rows) / len(rows) if rows else math.inf

    def _against(self, over: str) -> pd.DataFrame:
        frames = [each.against(over) for each in self.timed if over in each.variants]
        rows = pd.concat(frames, ignore_index=True) if frames else self.timed[0].rows[:0]
        return rows[rows.verdict.notna()]

    def _gain_over(self, over: str) -> Gain:
        """A case that has no verdict counts only if there are no others."""
        shared = self._against(over)
        shared = shared[shared.variant == self.choice].sort_values("speedup", kind="stable")
        shared = shared[shared.is_evidence] if shared.is_evidence.any() else shared
        rows = {_place(row): row for row in shared.itertuples()}
        wins = [row for row in rows.values() if row.verdict == "faster"]
        wins_most = 2 * len(wins) > len(rows) and not shared.verdict.eq("slower").any()
        # The middle case, or the next below it that has a clear verdict. Of two in the middle, the lesser.
        named = list(rows.values()) if wins_most or not wins else wins
        lower_half = named[: (len(named) + 1) // 2]
        typical = next((row for row in reversed(lower_half) if row.verdict == "faster" or not wins), None)
        scope = Scope.MOST_CASES if wins_most else self.scope(wins, rows)
        return Gain(over, rows, pd.Series(frame.mean(shared)), scope, typical)

    def _bytes(self, place: Place) -> float:
        return max((row.bytes for row in self.cases[place] if row.bytes > 0), default=0)

    def _standing(self, rivals: list[str]) -> dict[Place, tuple[str, list[Any]]]:
        """The choice wins a case only if it beats each of the rivals there directly."""
        by_case: dict[Place, list[Any]] = {}
        for row in sorted(self._against(self.choice).itertuples(), key=lambda row: row.seconds):
            if row.is_evidence:
                by_case.setdefault(_place(row), []).extend([row] if row.variant in rivals else [])
        found: dict[Place, tuple[str, list[Any]]] = dict.fromkeys(self.cases, ("undecided", []))
        for place, rows in by_case.items():
            faster = [row for row in rows if row.verdict == "faster"]
            close = [row for row in rows if row.verdict != "slower"]
            found[place] = "lost" if faster else "tied" if close else "won" if rows else "unopposed", faster or close
        return found


def _place(row: Any) -> Place:
    return row.experiment, row.case


def recommendations(study: StudyRecord) -> list[Recommendation]:
    """One for each operation, whose cases may come from several experiments."""
    groups: dict[tuple, list[Experiment]] = {}
    aside = []
    for each in study.experiments:
        if each.cases and each.name not in study.provenance.explanatory:
            groups.setdefault((_subject(each), each.provenance.cache, each.variants[0]), []).append(each)
        else:
            aside.append(each)
    return [
        Recommendation(timed, [each for each in aside if _subject(each) == key[0]]) for key, timed in groups.items()
    ]


def _subject(experiment: Experiment) -> tuple:
    made = experiment.provenance
    return made.operation, made.device, made.backward, made.inference, str(made.modes)
