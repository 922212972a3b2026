"""How each variant's time changed between two runs, in seconds and relative to its rivals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from opstudy.analysis import frame
from opstudy.analysis.experiment import Experiment, case_key
from opstudy.analysis.intervals import Estimate, allowing_gaps, verdicts
from opstudy.spec import JUDGED


@dataclass(frozen=True)
class Welch:
    """The log of a figure in the second run over the first, with what Welch's t interval for it needs."""

    log: float
    standard_error: float  # NaN if a run had only one worker
    degrees_of_freedom: float

    @classmethod
    @allowing_gaps()
    def of(cls, before: np.ndarray, after: np.ndarray) -> "Welch":
        """Estimate the change from each worker's log of the figure, in each run."""
        before, after = before[np.isfinite(before)], after[np.isfinite(after)]
        variance_before = before.var(ddof=1) / len(before)
        variance_after = after.var(ddof=1) / len(after)
        variance = variance_before + variance_after
        denominator = variance_before**2 / (len(before) - 1) + variance_after**2 / (len(after) - 1)
        degrees_of_freedom = variance**2 / denominator if denominator else 1
        return cls(after.mean() - before.mean(), math.sqrt(variance), degrees_of_freedom)

    def lower_bound(self, error_rate: float = 0.025) -> float:
        """Return the log that the true change exceeds, but for this chance."""
        return self.log - stdtrit(self.degrees_of_freedom, 1 - error_rate) * self.standard_error

    @property
    def estimate(self) -> Estimate:
        """The change as a ratio, with its 95% interval."""
        low = self.lower_bound()
        return Estimate(*np.exp([self.log, low, 2 * self.log - low]).tolist())


@dataclass(frozen=True)
class AgainstRival:
    """How a variant changed relative to one rival, in the cases that both ran."""

    ratio: Welch  # the change in the variant's time over the rival's
    rival_log: float  # the log of the change in the rival's seconds


@dataclass(frozen=True)
class Change:
    """The change in one variant's time in one case. With an empty `case`, it is the mean of the reliable cases."""

    study: str
    experiment: str
    variant: str
    case: str
    case_count: int
    baseline: str  # or the first variant that both runs timed
    reason_withheld: str
    is_judged: bool  # whether the rule for "slower" applies to it
    before: float
    after: float
    seconds: Welch
    rivals: dict[str, AgainstRival]
    # `rule.judge` fills in the rest.
    step: str = ""
    verdict: str = ""
    rival: str = ""  # one that shows the step
    is_worth_reporting: bool = True  # a case is not, if it adds nothing to the verdict on its mean

    @property
    def is_mean(self) -> bool:
        return not self.case

    @property
    def relative(self) -> Estimate:
        """The change relative to the baseline."""
        if self.baseline not in self.rivals:
            return Estimate()
        return self.rivals[self.baseline].ratio.estimate

    @property
    def margin(self) -> float:
        """Half the log width of the median interval: of its ratios to its rivals, or without any, of its seconds."""
        changes = [rival.ratio for rival in self.rivals.values()] or [self.seconds]
        return float(np.median([change.log - change.lower_bound() for change in changes]))

    @property
    def direction(self) -> str:
        """Whether it is `faster`, `slower`, the `same` or `unclear` in seconds, whatever the cause."""
        if self.reason_withheld:
            return "unclear"
        change = self.seconds.estimate
        return verdicts(1 / change.high, 1 / change.low).item()


@dataclass(frozen=True)
class _RowPair:
    """A variant's rows of the frame for one case, in the two runs."""

    before: Any
    after: Any

    @property
    def reason_withheld(self) -> str:
        reason = self.before.reason_withheld or self.after.reason_withheld
        if not reason and (self.before.shared_a_core or self.after.shared_a_core):
            return "other processes shared its core, so its times cannot be set against those of another run"
        return reason


_PairsByCase = dict[str, _RowPair]


def between(before: Experiment, after: Experiment) -> list[Change]:
    """Return, for each variant that both runs timed, the change in its mean and then in each of its cases."""
    timed = _timed_in_both(before, after)
    return [change for variant in timed for change in _of_variant(after, timed, variant)]


def _timed_in_both(before: Experiment, after: Experiment) -> dict[str, _PairsByCase]:
    """Return the rows that have a time in both runs, by variant and case."""
    rows_before = _timed_rows(before)
    timed: dict[str, _PairsByCase] = {variant: {} for variant in after.variants}
    for key, row in _timed_rows(after).items():
        if key in rows_before:
            timed[row.variant][row.case] = _RowPair(rows_before[key], row)
    return {variant: pairs for variant, pairs in timed.items() if pairs}


def _timed_rows(experiment: Experiment) -> dict[tuple[str, str], Any]:
    rows = (row for row in experiment.rows.itertuples() if row.status in JUDGED and row.seconds > 0)
    return {(case_key(row.case), row.variant): row for row in rows}


def _of_variant(experiment: Experiment, timed: dict[str, _PairsByCase], variant: str) -> Iterator[Change]:
    pairs = timed[variant]

    def change(case: str, cases: list[str], reason_withheld: str, is_judged: bool) -> Change:
        logs_before, logs_after = _worker_logs(pairs, cases)
        return Change(
            study=experiment.study,
            experiment=experiment.name,
            variant=variant,
            case=case,
            case_count=len(cases),
            baseline=next(iter(timed)),
            reason_withheld=reason_withheld,
            is_judged=is_judged,
            before=math.exp(np.nanmean(logs_before)),
            after=math.exp(np.nanmean(logs_after)),
            seconds=Welch.of(logs_before, logs_after),
            rivals=_against_rivals(timed, variant, cases),
        )

    reliable_cases = [case for case, pair in pairs.items() if not pair.reason_withheld]
    if reliable_cases:
        yield change("", reliable_cases, reason_withheld="", is_judged=True)
    for case, pair in pairs.items():
        is_judged = not pair.reason_withheld and len(reliable_cases) > 1  # a lone case is judged as the mean
        yield change(case, [case], pair.reason_withheld, is_judged)


def _against_rivals(timed: dict[str, _PairsByCase], variant: str, cases: list[str]) -> dict[str, AgainstRival]:
    rivals = {}
    for rival, rival_pairs in timed.items():
        shared_cases = [case for case in cases if case in rival_pairs]
        if rival == variant or not shared_cases:
            continue
        variant_before, variant_after = _worker_logs(timed[variant], shared_cases)
        rival_before, rival_after = _worker_logs(rival_pairs, shared_cases)
        rivals[rival] = AgainstRival(
            ratio=Welch.of(variant_before - rival_before, variant_after - rival_after),
            rival_log=Welch.of(rival_before, rival_after).log,
        )
    return rivals


def _worker_logs(pairs: _PairsByCase, cases: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each worker's mean log seconds over these cases, in the first run and in the second."""
    before = frame.mean_by_worker([pairs[case].before.worker_log_seconds for case in cases])
    after = frame.mean_by_worker([pairs[case].after.worker_log_seconds for case in cases])
    return before, after
