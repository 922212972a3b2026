"""What to use for each operation, as data. `show.recommend` puts it into words."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from opstudy.analysis.experiment import Experiment, StudyRecord
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.timings import CaseTimes, mean_speedup


class Outcome(Enum):
    NOTHING_RAN = auto()
    NOTHING_PASSED = auto()
    NOTHING_CHECKED = auto()  # what ran had nothing to be checked against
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


@dataclass(frozen=True, eq=False)
class TimedCase:
    experiment: Experiment
    name: str
    seconds: dict[str, float]  # of the variants that were right in it
    bytes: float  # of its input and output

    @property
    def times(self) -> CaseTimes:
        return self.experiment.times[self.name]


@dataclass(frozen=True)
class Gain:
    """One variant's speed-up over another."""

    over: str
    cases: list[TimedCase]  # in which both were right, from the least speed-up to the greatest
    mean: Estimate
    scope: Scope
    typical: TimedCase | None  # the middle one of the cases that `scope` names


@dataclass(frozen=True)
class Standing:
    """How a variant did in each case, against each rival that passed every check."""

    won: list[TimedCase] = field(default_factory=list)
    lost: dict[TimedCase, str] = field(default_factory=dict)  # to the fastest rival there
    tied: dict[TimedCase, list[str]] = field(default_factory=dict)  # with these rivals
    unopposed: list[TimedCase] = field(default_factory=list)
    undecided: list[TimedCase] = field(default_factory=list)


@dataclass(frozen=True)
class Recommendation:
    experiments: list[Experiment]  # those that were timed for it, and then any that only checked or explained
    cases: list[TimedCase]
    pastes: dict[str, str]
    outcome: Outcome
    failed: list[str]  # the most tempting first: the baseline, and then the fastest
    unchecked: list[str]
    choice: str | None = None
    stock: str | None = None  # the best way without opstudy, when one of its kernels is chosen
    gains: list[Gain] = field(default_factory=list)  # the first is over what a reader would otherwise use
    standing: Standing = field(default_factory=Standing)
    advice: str = ""  # the choice's own words, if there is a rival that does not follow them
    alternatives: list[str] = field(default_factory=list)  # the rivals that passed, less those with the same advice

    @property
    def baseline(self) -> str:
        return self.experiments[0].variants[0]


def is_ours(paste: str) -> bool:
    return "opstudy.kernels" in paste


def recommendations(study: StudyRecord) -> list[Recommendation]:
    """One for each operation, whose cases may come from several experiments."""
    groups: dict[tuple, list[Experiment]] = {}
    aside = []
    for experiment in study.experiments:
        if experiment.times and experiment.name not in study.facts.get("explanatory", []):
            groups.setdefault((_subject(experiment), experiment.cache, experiment.variants[0]), []).append(experiment)
        else:
            aside.append(experiment)
    return [
        _recommend(timed, [each for each in aside if _subject(each) == subject])
        for (subject, *_), timed in groups.items()
    ]


def _subject(experiment: Experiment) -> tuple[str, str, bool, bool]:
    facts = experiment.facts
    return facts["operation"], facts["device"], facts["backward"], facts.get("inference", False)


def _recommend(timed: list[Experiment], aside: list[Experiment]) -> Recommendation:
    """The times of the experiments that are set `aside` do not count, but a failure in them does."""
    experiments, baseline = timed + aside, timed[0].variants[0]
    pastes = {each["name"]: each["paste"] for experiment in timed for each in experiment.facts["variants"]}
    advice = {each["name"]: each.get("advice", "") for experiment in timed for each in experiment.facts["variants"]}
    cases = [case for experiment in timed for case in _timed_cases(experiment)]
    failures = set().union(*(experiment.failed_variants for experiment in experiments))
    failed = _most_tempting_first([name for name in pastes if name in failures], baseline, cases)
    ran = [name for name in pastes if name not in failures and any(name in case.seconds for case in cases)]
    doubtful = set().union(*(experiment.unchecked_variants for experiment in timed))
    unchecked = [name for name in ran if name in doubtful]
    passed = [name for name in ran if name not in doubtful]
    if not passed:
        outcome = Outcome.NOTHING_CHECKED if unchecked else Outcome.NOTHING_PASSED if failed else Outcome.NOTHING_RAN
        return Recommendation(experiments, cases, pastes, outcome, failed, unchecked)

    is_smoke = any(experiment.facts["workers"] == 1 for experiment in timed)
    stock_ways = [name for name in passed if not is_ours(pastes[name])]
    choice, stock = _best_of(passed, cases), None
    if choice not in stock_ways and stock_ways:
        stock = _best_of(stock_ways, cases)
        # A new dependency must earn its place, and advice that the stock way follows too does not need one.
        earns_its_place = is_smoke or _gain(choice, stock, cases).mean.verdict == "faster"
        if not earns_its_place or advice[choice] == advice[stock] != "":
            choice, stock = stock, None

    others = [name for name in passed if name != choice]
    differing = [name for name in others if advice[name] != advice[choice]] if advice[choice] else []
    alternatives = differing or others
    gains = [_gain(choice, rival, cases) for rival in _rivals(choice, stock, baseline, alternatives, cases)]
    standing = _standing(choice, others, cases)
    if is_smoke:
        outcome = Outcome.SMOKE
    elif not others:
        outcome = Outcome.ONLY_ONE_PASSED
    elif 2 * sum(bool(case.times.reason_withheld) for case in cases) > len(cases) or _is_disturbed(gains[0]):
        outcome = Outcome.DISTURBED
    else:
        # A tie with one of our kernels goes to the stock way.
        contenders = [name for name in alternatives if name in stock_ways or choice not in stock_ways]
        wins_somewhere = bool(standing.won or _standing(choice, contenders, cases).won)
        typical = gains[0].typical
        is_ahead = typical and typical.times.verdict(choice, gains[0].over) == gains[0].mean.verdict == "faster"
        outcome = Outcome.NO_CLEAR_WINNER if not is_ahead else Outcome.WINNER if wins_somewhere else Outcome.SHARED_LEAD
    words = advice[choice] if differing else ""
    return Recommendation(
        experiments, cases, pastes, outcome, failed, unchecked, choice, stock, gains, standing, words, alternatives
    )


def _timed_cases(experiment: Experiment) -> list[TimedCase]:
    seconds: dict[str, dict[str, float]] = {case: {} for case in experiment.times}
    for row in experiment.rows[experiment.rows.status == "ok"].itertuples():
        seconds[row.case][row.variant] = row.seconds
    sizes = experiment.rows.groupby("case").bytes.max()
    return [TimedCase(experiment, case, seconds[case], sizes[case]) for case in experiment.times]


def _best_of(names: list[str], cases: Sequence[TimedCase]) -> str:
    """Of two variants, the better runs in more of the cases that both were given, or else is faster in them."""

    def better(one: str, other: str) -> str:
        shared = [case.seconds for case in cases if {one, other} <= set(case.experiment.variants)]
        lead = sum((one in seconds) - (other in seconds) for seconds in shared)
        margin = sum(math.log(each[other] / each[one]) for each in shared if one in each and other in each)
        return one if (lead, margin) >= (0, 0) else other

    return functools.reduce(better, names)


def _most_tempting_first(failed: list[str], baseline: str, cases: Sequence[TimedCase]) -> list[str]:
    def relative_time(name: str) -> float:
        logs = [math.log(case.seconds[name] / min(case.seconds.values())) for case in cases if name in case.seconds]
        return sum(logs) / len(logs) if logs else math.inf

    return sorted(failed, key=lambda name: (name != baseline, relative_time(name)))


def _rivals(choice: str, stock: str | None, baseline: str, others: list[str], cases: Sequence[TimedCase]) -> list[str]:
    """What to measure the choice against. The first is what a reader would use without it."""
    rivals = []
    if others:
        rivals.append(stock or (baseline if baseline in others else _best_of(others, cases)))
    if choice != baseline:
        rivals.append(baseline)
    elif others and not stock:
        rivals.append(max(others, key=lambda name: _gain(choice, name, cases).mean.value))  # the slowest
    return list(dict.fromkeys(rivals))


def _gain(name: str, over: str, cases: Sequence[TimedCase]) -> Gain:
    """A case that has no verdict counts only if there are no others."""
    shared = [case for case in cases if name in case.seconds and over in case.seconds]
    shared = [case for case in shared if not case.times.reason_withheld] or shared
    shared.sort(key=lambda case: case.times.speedup(name, over).value)
    verdicts = {case: case.times.verdict(name, over) for case in shared}
    scope = _scope(verdicts)
    wins = [case for case in shared if verdicts[case] == "faster"]
    # The middle case, or the next below it that has a clear verdict. Of two in the middle, the lesser.
    named = shared if scope is Scope.MOST_CASES or not wins else wins
    lower_half = named[: (len(named) + 1) // 2]
    typical = next((case for case in reversed(lower_half) if case in wins or not wins), None)
    return Gain(over, shared, mean_speedup([case.times for case in shared], name, over), scope, typical)


def _scope(verdicts: dict[TimedCase, str]) -> Scope:
    won = [case.bytes for case, verdict in verdicts.items() if verdict == "faster"]
    rest = [case.bytes for case, verdict in verdicts.items() if verdict != "faster"]
    if len(won) > len(rest) and "slower" not in verdicts.values():
        return Scope.MOST_CASES
    if won and all(map(math.isfinite, won + rest)):
        if min(won) > max(rest):
            return Scope.LARGE_INPUTS
        if max(won) < min(rest):
            return Scope.SMALL_INPUTS
    return Scope.SOME_CASES


def _is_disturbed(gain: Gain) -> bool:
    return any(case.times.reason_withheld for case in gain.cases)


def _standing(name: str, others: list[str], cases: Sequence[TimedCase]) -> Standing:
    """A variant wins a case only if it beats each of the others there directly."""
    standing = Standing()
    for case in cases:
        rivals = sorted((other for other in others if other in case.seconds), key=case.seconds.__getitem__)
        if case.times.reason_withheld or name not in case.seconds:
            standing.undecided.append(case)
        elif not rivals:
            standing.unopposed.append(case)
        elif faster := [rival for rival in rivals if case.times.verdict(rival, name) == "faster"]:
            standing.lost[case] = faster[0]
        elif close := [rival for rival in rivals if case.times.verdict(name, rival) != "faster"]:
            standing.tied[case] = close
        else:
            standing.won.append(case)
    return standing
