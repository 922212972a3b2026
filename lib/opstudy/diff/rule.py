"""The rule that tells slower code from a slower machine. docs/diff.md has it in words, with worked examples."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from opstudy.diff.changes import AgainstRival, Change, Welch

_FALSE_ALARM_RATE = 0.05  # divided among all the means of a diff, and again among all its single cases
_DRIFT = math.log(1.5)  # how far an unchanged machine's speed is taken to move between runs
_UNEVEN_DRIFT = 0.25  # variants feel drift unequally, so a ratio moves by up to this share of it

# The steps, by the names that the JSON gives them.
LOST_TO_MOST_RIVALS = "lost to most rivals"
MAY_HAVE_LOST = "may have lost"
SECONDS_BEYOND_DRIFT = "seconds beyond drift"
RATIOS_WITHIN_DRIFT = "ratios within drift"
SECONDS_WITHIN_DRIFT = "seconds within drift"

# The verdict that each step gives. The first step that applies counts.
STEPS = {
    LOST_TO_MOST_RIVALS: "slower",
    MAY_HAVE_LOST: "unclear",
    SECONDS_BEYOND_DRIFT: "unclear",
    RATIOS_WITHIN_DRIFT: "drift",
    SECONDS_WITHIN_DRIFT: "drift",
}


def judge(changes: list[Change], limit: float, same_platform: Mapping[str, bool]) -> list[Change]:
    """Return the changes with their verdicts. `limit` is a logarithm, and `same_platform` is by study."""
    test_counts = Counter(change.is_mean for change in changes if change.is_judged)
    judged = []
    for change in changes:
        if change.is_judged:
            error_rate = _FALSE_ALARM_RATE / test_counts[change.is_mean]
            judged.append(_Rule(change, limit, error_rate, same_platform[change.study]).apply())
        else:
            judged.append(change)
    mean_verdicts = {_variant_key(change): change.verdict for change in judged if change.is_mean}
    return [replace(change, is_worth_reporting=_is_worth_reporting(change, mean_verdicts)) for change in judged]


def _variant_key(change: Change) -> tuple[str, str, str]:
    return change.study, change.experiment, change.variant


def _is_worth_reporting(change: Change, mean_verdicts: Mapping[tuple[str, str, str], str]) -> bool:
    """Return whether a change says anything that the verdict on its variant's mean does not."""
    mean_verdict = mean_verdicts.get(_variant_key(change))
    if change.is_mean or mean_verdict is None:
        return True
    return mean_verdict != "slower" and change.verdict not in ("", mean_verdict)


@dataclass(frozen=True)
class _Rule:
    """The steps of the rule, for one change."""

    change: Change
    limit: float  # a logarithm
    error_rate: float
    same_platform: bool

    def apply(self) -> Change:
        """Return the change with the first step that applies, or as it is if none does."""
        if rivals := self._lost_to_most_rivals():
            return self._with_step(LOST_TO_MOST_RIVALS, rivals)
        if rivals := self._may_have_lost():
            return self._with_step(MAY_HAVE_LOST, rivals)
        if self._seconds_rose_beyond_drift():
            return self._with_step(SECONDS_BEYOND_DRIFT, [])
        if not self.change.is_mean:  # drift is noted only for a mean
            return self.change
        rivals = self._rivals_where(lambda rival: rival.ratio.log > self.limit)
        if self._are_most(rivals):
            return self._with_step(RATIOS_WITHIN_DRIFT, rivals)
        if self.change.seconds.log > self.limit:
            return self._with_step(SECONDS_WITHIN_DRIFT, [])
        return self.change

    def _with_step(self, step: str, rivals: list[str]) -> Change:
        """Record a step, and one of the rivals that show it: the baseline, if that is among them."""
        rival = self.change.baseline if self.change.baseline in rivals else next(iter(rivals), "")
        return replace(self.change, step=step, verdict=STEPS[step], rival=rival)

    def _lost_to_most_rivals(self) -> list[str]:
        """Return the rivals that it surely lost to, if they are most of its rivals."""
        has_lost = self._surely_lost if self._lost_to_all_on_one_platform() else self._lost_by_slowing
        rivals = self._rivals_where(lambda rival: has_lost(rival) and self._is_beyond_noise_of_one_case(rival))
        return rivals if self._are_most(rivals) else []

    def _may_have_lost(self) -> list[str]:
        """Return the rivals that suggest a loss which the seconds do not rule out."""
        seconds = self.change.seconds.estimate
        rivals = self._rivals_where(self._seems_lost)
        if self._are_most(rivals) and seconds.high > math.exp(self.limit):
            return rivals
        if seconds.low > math.exp(self.limit):
            return self._rivals_where(self._lost_by_slowing)
        return []

    def _seconds_rose_beyond_drift(self) -> bool:
        seconds = self.change.seconds
        threshold = max(_DRIFT, self.limit) if self.same_platform else self.limit
        return min(self._rise(seconds), seconds.lower_bound()) > threshold

    def _seems_lost(self, rival: AgainstRival) -> bool:
        """Return whether its time over the rival's rose past the limit, by more than uneven drift explains."""
        return self._rise(rival.ratio) > self.limit + _UNEVEN_DRIFT * abs(rival.rival_log)

    def _surely_lost(self, rival: AgainstRival) -> bool:
        return self._seems_lost(rival) and rival.ratio.lower_bound(self.error_rate) > 0

    def _lost_by_slowing(self, rival: AgainstRival) -> bool:
        """Return whether it slowed by more than the rival sped up. A ratio also rises when the rival gets faster."""
        return self._surely_lost(rival) and rival.rival_log > -rival.ratio.log / 2

    def _lost_to_all_on_one_platform(self) -> bool:
        """Return whether it lost to all of several rivals, none of which gained more than drift can give.

        Rivals that all gain a little have met a faster machine, so a variant that did not gain with them has slowed.
        """
        rivals = self.change.rivals.values()
        lost_to_all = all(self._surely_lost(rival) and rival.rival_log > -_DRIFT for rival in rivals)
        return self.same_platform and len(rivals) > 1 and lost_to_all

    def _is_beyond_noise_of_one_case(self, rival: AgainstRival) -> bool:
        """Return whether a single case's ratio rose by the limit plus the rival's whole change. A mean need not.

        Nothing averages drift out of one case. In repeats, such a ratio moved by about as much as the rival's seconds.
        """
        return self.change.is_mean or self._rise(rival.ratio) > self.limit + abs(rival.rival_log)

    def _rise(self, figure: Welch) -> float:
        """Return the log of a rise. For a single case, which is one among many, it is the lower confidence bound."""
        return figure.log if self.change.is_mean else figure.lower_bound(self.error_rate)

    def _rivals_where(self, condition: Callable[[AgainstRival], bool]) -> list[str]:
        return [name for name, rival in self.change.rivals.items() if condition(rival)]

    def _are_most(self, rivals: list[str]) -> bool:
        return 2 * len(rivals) > len(self.change.rivals)
