"""What to use for each operation, worked out from the results."""

import functools
from dataclasses import dataclass, field

import numpy as np

from opstudy.analysis.experiment import Experiment, StudyRecord
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.timings import CaseTimes, mean_speedup
from opstudy.show import wording


@dataclass(frozen=True)
class Choice:
    variant: str
    paste: str


@dataclass(frozen=True)
class Speed:
    figure: str
    text: str
    detail: str = ""


@dataclass(frozen=True)
class Recommendation:
    study: str
    operation: str
    device: str
    choice: Choice | None
    certainty: str
    exceptions: list[str]  # where another variant wins
    speeds: list[Speed] = field(
        default_factory=list
    )  # against the baseline and `stock`, or else the runner-up and the slowest
    stock: Choice | None = None  # the best way without opstudy, when one of its kernels is chosen


def is_ours(paste: str) -> bool:
    return "opstudy.kernels" in paste


def recommendations(study: StudyRecord) -> list[Recommendation]:
    groups: dict[tuple, list[Experiment]] = {}
    for experiment in study.experiments:
        if experiment.times and experiment.name not in study.facts.get("explanatory", []):
            facts = experiment.facts
            key = (experiment.study, facts["operation"], facts["device"], facts["backward"], experiment.variants[0])
            groups.setdefault(key, []).append(experiment)
    return [_Operation(experiments).recommend() for experiments in groups.values()]


class _Operation:
    """The cases of one operation, which may come from several experiments."""

    def __init__(self, experiments: list[Experiment]) -> None:
        self._first = experiments[0]
        self._baseline = self._first.variants[0]
        self._pastes = {v["name"]: v["paste"] for experiment in experiments for v in experiment.facts["variants"]}
        self._cases = [(case, times) for experiment in experiments for case, times in experiment.times.items()]
        self._labels = wording.case_labels(case for case, _ in self._cases)
        # For each case, the seconds of the variants that were right in it.
        self._seconds = [
            {
                row.variant: row.seconds
                for row in experiment.rows.itertuples()
                if row.case == case and row.status == "ok"
            }
            for experiment in experiments
            for case in experiment.times
        ]
        self._offered = [set(experiment.variants) for experiment in experiments for _ in experiment.times]
        self._failed = barred = set().union(*(experiment.failed_variants for experiment in experiments))
        self._sound = [name for name in self._pastes if name not in barred and any(name in s for s in self._seconds)]

    def recommend(self) -> Recommendation:
        facts = self._first.facts
        title = facts["operation"] + (", forward and backward" if facts["backward"] else "")
        heading = (self._first.study, title, facts["device"])
        if not self._sound:
            reason = "No variant passed every check, so none is recommended."
            return Recommendation(*heading, None, reason if self._failed else "Not measured: nothing could run.", [])
        best, stock = self._best_of(self._sound), None
        if is_ours(self._pastes[best]) and (others := [n for n in self._sound if not is_ours(self._pastes[n])]):
            stock = self._best_of(others)
            # A new dependency must earn its place.
            if facts["workers"] > 1 and self._mean(best, stock).verdict != "faster":
                best, stock = stock, None
        rivals = [name for name in dict.fromkeys([self._baseline, stock]) if name and name != best]
        if not rivals and (others := [name for name in self._sound if name != best]):
            slowest = max(others, key=lambda name: self._mean(best, name).value)
            rivals = list(dict.fromkeys([self._best_of(others), slowest]))
        speeds = [self._speed(best, rival) for rival in rivals]
        choice, without = (Choice(name, self._pastes[name]) if name else None for name in (best, stock))
        return Recommendation(*heading, choice, *self._standing(best), speeds, without)

    def _best_of(self, names: list[str]) -> str:
        """Of two variants, the better runs in more of the cases that both were given, or else is faster in them."""

        def better(one: str, other: str) -> str:
            shared = [s for s, offered in zip(self._seconds, self._offered, strict=True) if {one, other} <= offered]
            lead = sum((one in seconds) - (other in seconds) for seconds in shared)
            margin = sum(np.log(s[other] / s[one]) for s in shared if one in s and other in s)
            return one if (lead, margin) >= (0, 0) else other

        return functools.reduce(better, names)

    def _standing(self, best: str) -> tuple[str, list[str]]:
        """A variant is the fastest in a case only if it beats each sound rival there directly."""
        if self._first.facts["workers"] == 1:
            return "Not evidence: it led in a smoke run, which gives no interval.", []
        if len(self._sound) == 1:
            return "It is the only variant that passed every check.", []
        wins, level, doubted, alone = 0, 0, 0, 0
        contenders: dict[str, None] = {}
        losses: dict[str, list[str]] = {}
        for (case, times), seconds in zip(self._cases, self._seconds, strict=True):
            rivals = sorted((name for name in self._sound if name in seconds and name != best), key=seconds.__getitem__)
            if times.reason_withheld or best not in seconds:
                doubted += 1
            elif not rivals:
                alone += 1
            elif faster := [name for name in rivals if times.verdict(name, best) == "faster"]:
                margin = wording.number(times.speedup(faster[0], best).value)
                losses.setdefault(faster[0], []).append(f"{self._labels[case]} ({margin}×)")
            elif close := [name for name in rivals if times.verdict(best, name) != "faster"]:
                level += 1
                contenders |= dict.fromkeys(map(wording.quoted, close))
            else:
                wins += 1
        parts = [f"The fastest sound variant in {wins} of {wording.counted(len(self._cases), 'case')}."]
        if level:
            parts.append(f"In {level}, not clearly ahead of {wording.listed(list(contenders), joint='or')}.")
        if alone:
            parts.append(f"In {alone}, no sound rival ran.")
        if doubted:
            parts.append(f"No verdict in {doubted}.")
        return " ".join(parts), [
            f"{wording.quoted(name)} is faster at {wording.listed(cases)}." for name, cases in losses.items()
        ]

    def _shared(self, name: str, over: str) -> list[tuple[str, CaseTimes, dict[str, float]]]:
        """The cases in which both were right, by speed-up. Those in doubt count only if there are no others."""
        shared = [
            (case, times, seconds)
            for (case, times), seconds in zip(self._cases, self._seconds, strict=True)
            if name in seconds and over in seconds
        ]
        trusted = [entry for entry in shared if not entry[1].reason_withheld]
        return sorted(trusted or shared, key=lambda entry: entry[1].speedup(name, over).value)

    def _mean(self, name: str, over: str) -> Estimate:
        return mean_speedup([times for _, times, _ in self._shared(name, over)], name, over)

    def _speed(self, name: str, over: str) -> Speed:
        shared, mean = self._shared(name, over), self._mean(name, over)
        if not shared:
            return Speed("", f"No speed-up can be given: {over} was not right in any case that {name} ran.")
        doubted = shared[0][1].reason_withheld and self._first.facts["workers"] > 1
        warning = " Do not rely on this: no case has a verdict." if doubted else ""

        def example(position: int) -> str:
            case, times, seconds = shared[position]
            pair = f"{wording.seconds(seconds[name])} against {wording.seconds(seconds[over])} at {self._labels[case]}"
            return f"{wording.number(times.speedup(name, over).value)}× ({pair})" if len(shared) > 1 else pair

        figure, _, interval = wording.ratio(mean).partition(" ")
        detail = f"Geometric mean of {len(shared)} cases, from {example(0)} to {example(-1)}."
        text = f"{interval} the speed of {wording.quoted(over)}.{warning}"
        return Speed(figure, text, detail if len(shared) > 1 else f"{example(0)}.")
