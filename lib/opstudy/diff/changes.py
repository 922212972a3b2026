"""How times changed between two runs, and the rule that tells slower code from a slower machine."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from opstudy.analysis import frame
from opstudy.analysis.experiment import Experiment, case_key
from opstudy.analysis.intervals import Estimate, allowing_gaps, verdicts

_FALSE_ALARM_RATE = 0.05  # divided among all the means of a diff, and again among all its single cases
_DRIFT = math.log(1.5)  # how far an unchanged machine's speed is taken to move between runs
_UNEVEN_DRIFT = 0.25  # variants feel drift unequally, so a ratio moves by up to this share of it

# The first step that applies gives the verdict.
STEPS = {
    "lost to most rivals": "slower",
    "may have lost": "unclear",
    "seconds beyond drift": "unclear",
    "ratios within drift": "drift",
    "seconds within drift": "drift",
}


@dataclass(frozen=True)
class Welch:
    """The log of a figure in the second run over the first, with its standard error. One worker gives NaN bounds."""

    log: float
    error: float
    freedom: float

    @classmethod
    @allowing_gaps()
    def of(cls, first: np.ndarray, second: np.ndarray) -> "Welch":
        runs = [logs[np.isfinite(logs)] for logs in (first, second)]
        variances = [logs.var(ddof=1) / len(logs) for logs in runs]
        spread = sum(variance**2 / (len(logs) - 1) for variance, logs in zip(variances, runs, strict=True))
        freedom = sum(variances) ** 2 / spread if spread else 1
        return cls(runs[1].mean() - runs[0].mean(), math.sqrt(sum(variances)), freedom)

    def least(self, error_rate: float = 0.025) -> float:
        return self.log - stdtrit(self.freedom, 1 - error_rate) * self.error

    @property
    def estimate(self) -> Estimate:
        return Estimate(*np.exp([self.log, self.least(), 2 * self.log - self.least()]).tolist())


@dataclass
class Change:
    """Of one variant in one case, or with an empty `case`, of its geometric mean over the reliable cases."""

    study: str
    experiment: str
    variant: str
    case: str
    case_count: int
    baseline: str  # or the first variant that both runs timed
    reason_withheld: str
    is_judged: bool
    before: float
    after: float
    seconds: Welch
    rivals: dict[str, tuple[Welch, float]]  # the change in its time over each rival's, and the log of the rival's own
    step: str = ""
    rival: str = ""  # one that shows the step
    is_news: bool = True  # a case is not, if it adds nothing to the verdict on its mean

    @property
    def verdict(self) -> str:
        return STEPS.get(self.step, "")

    @property
    def relative(self) -> Estimate:
        return self.rivals[self.baseline][0].estimate if self.baseline in self.rivals else Estimate()

    @property
    def margin(self) -> float:
        """Half the log width of its median ratio's interval."""
        tests = [ratio for ratio, _ in self.rivals.values()] or [self.seconds]
        return float(np.median([test.log - test.least() for test in tests]))

    @property
    def direction(self) -> str:
        """Whether it is `faster`, `slower`, the `same` or `unclear` in seconds, whatever the cause."""
        change = self.seconds.estimate
        return "unclear" if self.reason_withheld else verdicts(1 / change.high, 1 / change.low).item()


def between(before: Experiment, after: Experiment) -> list[Change]:
    first, second = (
        {(case_key(row.case), row.variant): row for row in each.rows.itertuples() if row.status in frame.JUDGED}
        for each in (before, after)
    )
    timed: dict[str, dict[str, Any]] = {name: {} for name in after.variants}  # by variant and case, a row of each run
    for key, row in second.items():
        if key in first and row.seconds * first[key].seconds > 0:
            timed[row.variant][row.case] = first[key], row
    baseline = next((name for name in timed if timed[name]), "")

    def logs(variant: str, cases: Sequence[str]) -> list[np.ndarray]:
        return [frame.by_worker([timed[variant][case][run].worker_seconds for case in cases]) for run in (0, 1)]

    found = []
    for variant, own in timed.items():
        withheld = {case: was.reason_withheld or now.reason_withheld for case, (was, now) in own.items()}
        reliable = [case for case in own if not withheld[case]]
        means = {"": reliable} if reliable else {}
        for case, cases in (means | {case: [case] for case in own}).items():
            rivals = {}
            for rival in timed:
                if rival != variant and (shared := [each for each in cases if each in timed[rival]]):
                    mine, theirs = logs(variant, shared), logs(rival, shared)
                    rivals[rival] = Welch.of(mine[0] - theirs[0], mine[1] - theirs[1]), Welch.of(*theirs).log
            is_judged = not case or (case in reliable and len(reliable) > 1)  # a lone case is its own mean
            labels = after.study, after.name, variant, case, len(cases), baseline, withheld.get(case, ""), is_judged
            was, now = (math.exp(np.nanmean(run)) for run in logs(variant, cases))
            found.append(Change(*labels, was, now, Welch.of(*logs(variant, cases)), rivals))
    return found


def judge(changes: list[Change], limit: float, same_platform: Mapping[str, bool]) -> None:
    """Give each change its step. `limit` is a logarithm, and `same_platform` is by study."""
    judged = [change for change in changes if change.is_judged]
    counts = collections.Counter(bool(change.case) for change in judged)
    for change in judged:
        shown_by = _steps(change, limit, _FALSE_ALARM_RATE / counts[bool(change.case)], same_platform[change.study])
        change.step, rivals = next(((s, names) for s, names in zip(STEPS, shown_by, strict=True) if names), ("", [""]))
        change.rival = change.baseline if change.baseline in rivals else rivals[0]
    means = {(each.study, each.experiment, each.variant): each.verdict for each in changes if not each.case}
    for case in (each for each in changes if each.case):
        mean = means.get((case.study, case.experiment, case.variant))
        case.is_news = mean is None or (mean != "slower" and case.verdict not in ("", mean))


def _steps(change: Change, limit: float, error_rate: float, same_platform: bool) -> list[list[str]]:
    """For each step, the rivals that show it, or [""] if the seconds alone do. docs/diff.md has the rule in words."""
    rivals, seconds = change.rivals, change.seconds

    def rise(test: Welch) -> float:
        """One case among many counts only as far as it is sure."""
        return test.least(error_rate) if change.case else test.log

    def if_most(names: list[str]) -> list[str]:
        return names if 2 * len(names) > len(rivals) else []

    lost = [name for name, (ratio, moved) in rivals.items() if rise(ratio) > limit + _UNEVEN_DRIFT * abs(moved)]
    surely = [name for name in lost if rivals[name][0].least(error_rate) > 0]
    # A ratio also rises when the rival gets faster. But rivals that all gain a little have met a faster machine.
    own = [name for name in surely if rivals[name][1] > -rivals[name][0].log / 2]
    within_drift = [name for name in surely if rivals[name][1] > -_DRIFT]
    lost_to_all = same_platform and len(within_drift) == len(rivals) > 1
    # Nothing averages drift out of one case. In repeats, such a ratio moved by about as much as the rival's seconds.
    firmly = [name for name, (ratio, moved) in rivals.items() if not change.case or rise(ratio) > limit + abs(moved)]
    may_have_risen, has_risen = seconds.estimate.high > math.exp(limit), seconds.estimate.low > math.exp(limit)
    beyond_drift = bool(min(rise(seconds), seconds.least()) > (max(_DRIFT, limit) if same_platform else limit))
    return [
        if_most([name for name in (surely if lost_to_all else own) if name in firmly]),
        if_most(lost) * may_have_risen or own * has_risen,
        [""] * beyond_drift,
        [] if change.case else if_most([name for name, (ratio, _) in rivals.items() if ratio.log > limit]),
        [""] * bool(not change.case and seconds.log > limit),
    ]
