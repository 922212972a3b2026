"""What to use for each operation, as data. `show.cards` puts it into words.

A "row" here is a row of the frame, as `itertuples` gives it.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple

import pandas as pd

from opstudy.analysis import frame
from opstudy.analysis.experiment import Experiment, StudyRecord
from opstudy.analysis.provenance import VariantRecord
from opstudy.spec import JUDGED

Place = tuple[str, str]  # an experiment and a case


class Outcome(Enum):
    """How much a recommendation can say."""

    NOTHING_RAN = auto()
    NOTHING_PASSED = auto()
    NOTHING_CHECKED = auto()
    SMOKE = auto()
    ONLY_ONE_PASSED = auto()
    DISTURBED = auto()  # most of the cases have no verdict
    UNSETTLED = auto()  # the same, because a variant has no steady time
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
    rows: dict[Place, Any]  # where both were right
    mean: pd.Series
    scope: Scope
    typical: Any  # the middle row of those that `scope` names, or None


class Standing(NamedTuple):
    """How the chosen variant did in one case."""

    result: Literal["won", "lost", "tied", "unopposed", "undecided"]
    rivals: list[Any]  # the rows, over the choice, of the rivals that it lost to or tied with; the fastest is first


class Recommendation:
    """Which variant to use for one operation, and how it compares with the others.

    `supporting` has the experiments that are explanatory, or have only edge cases. Their times do not count, but a
    failure in them does.
    """

    def __init__(self, timed: list[Experiment], supporting: list[Experiment]) -> None:
        self.timed = timed
        self.experiments = timed + supporting
        self.baseline = timed[0].baseline
        self.is_smoke = any(experiment.provenance.is_smoke for experiment in timed)
        self.variants: dict[str, VariantRecord] = {}
        self.cases: dict[Place, list[Any]] = {}  # each one's rows, over the baseline
        for experiment in timed:
            self.variants |= experiment.provenance.variants
            for row in experiment.rows.itertuples():
                self.cases.setdefault(_place(row), []).append(row)

        failed = {name for experiment in self.experiments for name in experiment.failed_variants}
        unchecked = {name for experiment in timed for name in experiment.unchecked_variants}
        never_failed = {row.variant for row in self._all_rows() if row.status in JUDGED} - failed
        self.failed = sorted(self._in_order(failed), key=self._most_tempting_first)
        self.unchecked = self._in_order(never_failed & unchecked)
        self.passed = self._in_order(never_failed - unchecked)

        # If the choice is one of opstudy's kernels, `best_without_opstudy` is the best variant that is not.
        self.choice, self.best_without_opstudy = self._choose()
        # Every other variant that passed.
        self.others = [name for name in self.passed if name != self.choice]
        with_other_advice = [name for name in self.others if not self._give_same_advice(name, self.choice)]
        self.advice = self.variants[self.choice].advice if with_other_advice else ""
        # Those of the others that do not follow the choice's advice, or all of them if they all do.
        self.alternatives = with_other_advice or self.others

    def _all_rows(self) -> list[Any]:
        return [row for rows in self.cases.values() for row in rows]

    def _in_order(self, names: set[str]) -> list[str]:
        return [name for name in self.variants if name in names]

    def _most_tempting_first(self, name: str) -> tuple[bool, float]:
        """Return a key that sorts the baseline first, and then the fastest variants."""
        logs = [math.log(row.speedup) for row in self._all_rows() if row.variant == name and row.speedup > 0]
        slowness = -sum(logs) / len(logs) if logs else math.inf
        return name != self.baseline, slowness

    def _choose(self) -> tuple[str, str]:
        """Return the variant to use, and if that needs opstudy, the best one that does not."""
        best = self._best_of(self.passed)
        without_opstudy = [name for name in self.passed if not self.variants[name].needs_opstudy]
        if not without_opstudy or best in without_opstudy:
            return best, ""
        best_without_opstudy = self._best_of(without_opstudy)
        # A new dependency must earn its place, and advice that can be followed without opstudy does not need one.
        earns_its_place = self.is_smoke or self.gain_of(best, over=best_without_opstudy).mean.verdict == "faster"
        if earns_its_place and not self._give_same_advice(best_without_opstudy, best):
            return best, best_without_opstudy
        return best_without_opstudy, ""

    def _give_same_advice(self, first: str, second: str) -> bool:
        advice = self.variants[first].advice
        return advice != "" and advice == self.variants[second].advice

    def _best_of(self, names: Sequence[str]) -> str:
        if not names:
            return ""
        return functools.reduce(self._better_of, names)

    def _better_of(self, first: str, second: str) -> str:
        """Return the variant that ran in more of the cases that both were given, or else the one that was faster."""
        times = [(case[first], case[second]) for case in self._seconds_by_case if first in case and second in case]
        first_count = sum(first_seconds > 0 for first_seconds, _ in times)
        second_count = sum(second_seconds > 0 for _, second_seconds in times)
        if first_count != second_count:
            return first if first_count > second_count else second
        log_speedup = 0.0
        for first_seconds, second_seconds in times:
            if first_seconds > 0 and second_seconds > 0:
                log_speedup += math.log(second_seconds / first_seconds)
        return first if log_speedup >= 0 else second

    @cached_property
    def _seconds_by_case(self) -> list[dict[str, float]]:
        return [{row.variant: row.seconds for row in rows} for rows in self.cases.values()]

    @cached_property
    def contenders(self) -> list[str]:
        """The alternatives that the choice must beat. A tie with one of opstudy's kernels goes to the other variant."""
        if not self.alternatives or self.variants[self.choice].needs_opstudy:
            return self.alternatives
        return [name for name in self.alternatives if not self.variants[name].needs_opstudy]

    @cached_property
    def outcome(self) -> Outcome:
        if self.passed:
            return self._outcome_on_speed()
        if self.unchecked:
            return Outcome.NOTHING_CHECKED
        if self.failed:
            return Outcome.NOTHING_PASSED
        return Outcome.NOTHING_RAN

    def _outcome_on_speed(self) -> Outcome:
        if self.is_smoke:
            return Outcome.SMOKE
        if not self.others:
            return Outcome.ONLY_ONE_PASSED
        gain = self.gain
        withheld_cases = [case for case, rows in self.cases.items() if rows[0].reason_withheld]
        most_are_withheld = 2 * len(withheld_cases) > len(self.cases)
        if most_are_withheld or any(row.reason_withheld for row in gain.rows.values()):
            is_unsettled = any(row.unsettled for rows in self.cases.values() for row in rows)
            return Outcome.UNSETTLED if is_unsettled else Outcome.DISTURBED
        if not gain.typical or gain.typical.verdict != "faster" or gain.mean.verdict != "faster":
            return Outcome.NO_CLEAR_WINNER
        against_contenders = [standing.result for standing in self._standing_against(self.contenders).values()]
        if self.rivals_by_case("won") or "won" in against_contenders:
            return Outcome.WINNER
        return Outcome.SHARED_LEAD

    @cached_property
    def gain(self) -> Gain:
        """The choice's speed-up over what a reader would otherwise use."""
        return self.gain_of(self.choice, over=self._usual_way())

    def _usual_way(self) -> str:
        """Return the variant that a reader would use without this recommendation, or "" if there is none."""
        if not self.others:
            return ""
        if self.best_without_opstudy:
            return self.best_without_opstudy
        # Advice gets credit only for its own effect, so "take, C" is set against "take, Fortran".
        words = _words(self.choice) if self.advice else set()
        shared_words = {name: len(words & _words(name)) for name in self.alternatives}
        most_shared = max(shared_words.values())
        if most_shared == 0 and self.baseline in self.alternatives:
            return self.baseline
        return self._best_of([name for name, count in shared_words.items() if count == most_shared])

    def gain_of(self, variant: str, over: str) -> Gain:
        """Return one variant's speed-up over another. Withheld verdicts count only if there are no others."""
        table = self._rows_with_verdicts(over)
        table = table[table.variant == variant].sort_values("speedup", kind="stable")
        if table.is_evidence.any():
            table = table[table.is_evidence]
        rows = {_place(row): row for row in table.itertuples()}
        wins = [row for row in rows.values() if row.verdict == "faster"]
        wins_most = 2 * len(wins) > len(rows) and not table.verdict.eq("slower").any()
        scope = Scope.MOST_CASES if wins_most else self.scope(wins, among=rows)
        in_scope = list(rows.values()) if wins_most or not wins else wins
        return Gain(over, rows, pd.Series(frame.mean(table)), scope, _typical(in_scope))

    def _rows_with_verdicts(self, over: str) -> pd.DataFrame:
        tables = [experiment.against(over) for experiment in self.timed if over in experiment.variants]
        if not tables:
            return self.timed[0].rows[:0]
        rows = pd.concat(tables, ignore_index=True)
        return rows[rows.verdict.notna()]

    @cached_property
    def shown_case(self) -> Place | None:
        """The case of the headline's ratio, or else the first in which the choice, or anything, was timed."""
        if self.gain.typical:
            return _place(self.gain.typical)
        timed_rows = [row for row in self._all_rows() if row.seconds > 0]
        candidates = [row for row in timed_rows if row.variant == self.choice] or timed_rows
        return _place(candidates[0]) if candidates else None

    def shown_rows(self, over: str = "") -> dict[str, Any]:
        """Return each variant's row in the shown case, over the baseline or another rival."""
        if self.shown_case is None:
            return {}
        name, case = self.shown_case
        experiment = next(experiment for experiment in self.timed if experiment.name == name)
        rows = experiment.against(over or self.baseline)
        return {row.variant: row for row in rows[rows["case"] == case].itertuples()}

    @cached_property
    def runner_up(self) -> str:
        """The fastest contender in the shown case."""
        rows = [row for row in self.shown_rows().values() if row.seconds > 0 and row.variant in self.contenders]
        return min(rows, key=lambda row: row.seconds).variant if rows else ""

    @cached_property
    def standing(self) -> dict[Place, Standing]:
        """How the choice did in each case, against all the other variants that passed."""
        return self._standing_against(self.others)

    def _standing_against(self, rivals: list[str]) -> dict[Place, Standing]:
        rival_rows: dict[Place, list[Any]] = {}  # only for the cases whose verdicts can be trusted
        for row in sorted(self._rows_with_verdicts(self.choice).itertuples(), key=lambda row: row.seconds):
            if row.is_evidence:
                rows = rival_rows.setdefault(_place(row), [])
                if row.variant in rivals:
                    rows.append(row)
        undecided = {place: Standing("undecided", []) for place in self.cases}
        return undecided | {place: _standing(rows) for place, rows in rival_rows.items()}

    def rivals_by_case(self, result: str) -> list[list[Any]]:
        """Return the rivals' rows for each case in which the choice had this result."""
        return [standing.rivals for standing in self.standing.values() if standing.result == result]

    @cached_property
    def losses(self) -> list[Any]:
        """The rows of the rival that beats the choice by the widest margin, from the smallest input to the largest."""
        winners = sorted((rows[0] for rows in self.rivals_by_case("lost")), key=lambda row: -row.speedup)
        of_widest_winner = [row for row in winners if row.variant == winners[0].variant]
        return sorted(of_widest_winner, key=lambda row: self._bytes(_place(row)))

    def scope(self, rows: Iterable[Any], among: Iterable[Place]) -> Scope:
        """Return whether the cases of these rows are the large ones, the small ones, or neither."""
        places = {_place(row) for row in rows}
        sizes = [self._bytes(place) for place in places]
        other_sizes = [self._bytes(place) for place in set(among) - places]
        if not sizes or not other_sizes or 0 in sizes + other_sizes:
            return Scope.SOME_CASES
        if min(sizes) > max(other_sizes):
            return Scope.LARGE_INPUTS
        if max(sizes) < min(other_sizes):
            return Scope.SMALL_INPUTS
        return Scope.SOME_CASES

    def _bytes(self, place: Place) -> float:
        """Return the size of a case, or 0 if that is not known."""
        return max((row.bytes for row in self.cases[place] if row.bytes > 0), default=0)


def _place(row: Any) -> Place:
    return row.experiment, row.case


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", name))


def _typical(rows: list[Any]) -> Any:
    """Return the middle one of rows that are sorted by speed-up, or None. Of two in the middle, it is the lesser.

    If any row is a clear win, the one returned is too: the middle row, or else the next win below it.
    """
    lower_half = rows[: (len(rows) + 1) // 2]
    if any(row.verdict == "faster" for row in rows):
        lower_half = [row for row in lower_half if row.verdict == "faster"]
    return lower_half[-1] if lower_half else None


def _standing(rival_rows: list[Any]) -> Standing:
    """Return the standing in one case. The choice wins only if it beats each of the rivals directly."""
    if not rival_rows:
        return Standing("unopposed", [])
    faster = [row for row in rival_rows if row.verdict == "faster"]
    if faster:
        return Standing("lost", faster)
    close = [row for row in rival_rows if row.verdict != "slower"]
    if close:
        return Standing("tied", close)
    return Standing("won", [])


def recommendations(study: StudyRecord) -> list[Recommendation]:
    """Return a recommendation for each operation, whose cases may come from several experiments."""
    groups: dict[tuple, list[Experiment]] = {}
    supporting: dict[tuple, list[Experiment]] = {}
    for experiment in study.experiments:
        subject = _subject(experiment)
        if experiment.cases and experiment.name not in study.provenance.explanatory:
            groups.setdefault((subject, experiment.provenance.cache, experiment.baseline), []).append(experiment)
        else:
            supporting.setdefault(subject, []).append(experiment)
    return [Recommendation(timed, supporting.get(subject, [])) for (subject, _, _), timed in groups.items()]


def _subject(experiment: Experiment) -> tuple:
    """Return a key that is the same for experiments that compute the same thing under the same modes."""
    provenance = experiment.provenance
    return provenance.operation, provenance.device, provenance.backward, provenance.inference, str(provenance.modes)
