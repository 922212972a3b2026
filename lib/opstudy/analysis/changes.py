"""How times changed between two runs, and whether code or drift changed them. See docs/diff.md."""

import functools
import json
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import BAND, Estimate

_DRIFT = math.log(1.5)  # how far an unchanged machine's speed is taken to move between runs
_SLIP = 0.25  # variants feel drift unequally, so a ratio moves by up to this share of it
_FALSE_ALARMS = 0.05  # shared among all the variants of a diff, and again among all its rows
_COARSE = 2.5  # a gate that could miss this many times its limit has not done its job


@dataclass(frozen=True)
class Change:
    """The log of a quantity in the second run over the first, with Welch's error. A worker is the unit of evidence."""

    log: float = math.nan
    error: float = math.nan
    freedom: float = math.nan

    @classmethod
    def between(cls, before: Sequence[float], after: Sequence[float]) -> "Change":
        if not before or not after:
            return cls()
        log = statistics.fmean(after) - statistics.fmean(before)
        if min(len(before), len(after)) == 1:
            return cls(log)
        shares = [(float(np.var(logs, ddof=1)) / len(logs), len(logs) - 1) for logs in (before, after)]
        variance = sum(share for share, _ in shares)
        freedom = 1 / sum((share / variance) ** 2 / count for share, count in shares) if variance else 1
        return cls(log, math.sqrt(variance), freedom)

    def margin(self, tail: float = 0.025) -> float:
        return float(stdtrit(self.freedom, 1 - tail)) * self.error

    def least(self, tail: float = 0.025) -> float:
        return self.log - self.margin(tail)

    @property
    def estimate(self) -> Estimate:
        return Estimate(*(float(np.exp(self.log + step)) for step in (0, -self.margin(), self.margin())))


def case_key(case: str) -> str:
    return json.dumps(json.loads(case), sort_keys=True)


class Pair:
    """One experiment, as two runs hold it. Cases are named as in the second."""

    def __init__(self, before: Experiment, after: Experiment) -> None:
        self.before, self.after = before, after
        earlier = {case_key(case): case for case in before.times}
        self.earlier = {case: earlier[case_key(case)] for case in after.times if case_key(case) in earlier}
        was_ok, is_ok = (
            {(r.case, r.variant) for r in e.rows.itertuples() if r.status == "ok"} for e in (before, after)
        )
        timed = {
            name: [case for case, old in self.earlier.items() if (case, name) in is_ok and (old, name) in was_ok]
            for name in after.variants
        }
        self.timed = {name: cases for name, cases in timed.items() if cases}  # where it was right in both runs
        self.baseline = next(iter(self.timed), "")  # a stand-in, if the runs do not share a working baseline
        self._logs = functools.cache(self._worker_logs)

    def doubt(self, case: str) -> str:
        return self.before.times[self.earlier[case]].reason_withheld or self.after.times[case].reason_withheld

    def trusted(self, variant: str) -> list[str]:
        return [case for case in self.timed[variant] if not self.doubt(case)]

    def change(self, variant: str, cases: Iterable[str], over: str | None = None) -> Change:
        """In its seconds, or in its time over another's. Cases are averaged within each worker."""
        shared = [case for case in cases if over is None or case in self.timed[over]]
        means = []
        for side in (0, 1):
            logs = [self._logs(side, case, variant, over) for case in shared]
            workers = set.intersection(*map(set, logs)) if logs else set()
            means.append([statistics.fmean(each[worker] for each in logs) for worker in sorted(workers)])
        return Change.between(*means)

    def _worker_logs(self, side: int, case: str, variant: str, over: str | None) -> dict[int, float]:
        times = self.after.times[case] if side else self.before.times[self.earlier[case]]
        if over is None:
            return times.worker_logs(variant)
        return {worker: -speedup for worker, speedup in times.log_ratios(variant, over).items()}


@dataclass(frozen=True)
class Evidence:
    """What is known of one variant, over all its trusted cases or in one."""

    pair: Pair
    variant: str
    case: str | None
    seconds: Change
    against: dict[str, Change]  # its time over each rival's
    rivals_seconds: dict[str, float]  # the log change of each rival's seconds, in the cases that the two share

    def typical(self, rivals: Sequence[str]) -> str:
        """The one to name: the baseline, or else the median one by how much the variant lost to it."""
        if self.pair.baseline in rivals:
            return self.pair.baseline
        return sorted(rivals, key=lambda rival: self.against[rival].log)[(len(rivals) - 1) // 2]


def gather(pair: Pair) -> Iterator[Evidence]:
    for variant in pair.timed:
        trusted = pair.trusted(variant)
        for case in [None] * bool(trusted) + trusted * (len(trusted) > 1):
            cases = [case] if case else trusted
            shared = {name: [each for each in cases if each in timed] for name, timed in pair.timed.items()}
            rivals = [name for name in shared if shared[name] and name != variant]
            yield Evidence(
                pair,
                variant,
                case,
                pair.change(variant, cases),
                {rival: pair.change(variant, cases, rival) for rival in rivals},
                {rival: pair.change(rival, shared[rival]).log for rival in rivals},
            )


def judge(evidence: Evidence, limit: float, comparisons: int, same_platform: bool) -> tuple[str, str]:
    """`slower`, `unclear`, `drift` or nothing, and the rival that shows it, if one does. `limit` is a log ratio."""
    seconds, against, moved = evidence.seconds, evidence.against, evidence.rivals_seconds
    tail, one_row = _FALSE_ALARMS / comparisons, evidence.case is not None
    bar = {rival: limit + _SLIP * abs(moved[rival]) for rival in against}
    # One row among many must clear the bar with its whole interval. A mean need only be sure to have risen.
    risen = [r for r, change in against.items() if change.log > limit and change.least(tail) > one_row * bar[r]]
    lost = [rival for rival in risen if against[rival].log > bar[rival]]
    # A ratio also rises when the rival gets faster. Seconds tell which of the two moved more.
    own = [rival for rival in against if moved[rival] > -against[rival].log / 2]
    blamed = [rival for rival in lost if rival in own]
    # Most variants can slow together, leaving one rival that kept its seconds to show it.
    witnesses = [rival for rival in blamed if rival == evidence.pair.baseline or not same_platform]
    steady = [rival for rival in witnesses if abs(moved[rival]) < math.log(BAND)]
    coarse = _COARSE * limit
    if one_row:
        likely = [rival for rival in own if against[rival].least() > bar[rival] + coarse]
    else:
        likely = [r for r in own if against[r].least() > bar[r] or against[r].log > bar[r] + coarse]

    def most(rivals: list[str]) -> list[str]:
        return rivals if 2 * len(rivals) > len(against) else []

    # On one platform, rivals that all gain a little have met a faster machine, not better code.
    alone = same_platform and 1 < len(lost) == len(against) and min(moved.values()) > -_DRIFT
    findings = [
        ("slower", most(blamed)),
        ("slower", lost if alone else []),
        ("slower", steady if seconds.least(tail) > limit else []),
        ("unclear", most(likely)),
        ("unclear", blamed if seconds.least() > limit else witnesses),
        ("unclear", most(lost) if seconds.log + seconds.margin() > limit else []),
    ]
    for verdict, rivals in findings:
        if rivals:
            return verdict, evidence.typical(rivals)

    # No rival shows a loss, which leaves the seconds.
    if one_row:
        return "unclear" if seconds.least(tail) > limit + 2 * _DRIFT else "", ""
    if same_platform:
        beyond_drift = seconds.least(tail) > _DRIFT or seconds.log > 2 * _DRIFT
    else:
        beyond_drift = seconds.least(tail) > 0 or seconds.log > _DRIFT
    if beyond_drift and seconds.log > limit:
        return "unclear", ""
    if most(risen):
        return "drift", evidence.typical(risen)
    return "drift" if seconds.log > limit else "", ""


def could_hide(evidence: Sequence[Evidence], limit: float) -> float | None:
    """The margin of the median variant, as a log ratio, if that is too wide for this limit."""
    means = [list(each.against.values()) or [each.seconds] for each in evidence if each.case is None]
    margins = [statistics.median(change.margin() for change in changes) for changes in means]
    return margin if margins and (margin := statistics.median(margins)) > _COARSE * limit else None
