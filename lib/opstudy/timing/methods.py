"""Hold a variant's sustained runs against its short blocks, and choose how to time a case where they disagree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opstudy.records import Method, Series, SustainedRun
from opstudy.timing.series import NOISE, differ, has_settled, has_stalls

_LEAST_COLLECTIONS = 2
_LEAST_EARLY_CALLS = 3  # fewer are over before any block that is kept
_FAR_OFF = 1.5
_WARM_UP_MARGIN = 1.5  # the next warm-up may last longer than the one that was seen
_MOST_SHARED_SECONDS = 0.1  # of a warm-up or a block that a variant gets only because a rival needs it
_BLOCK_AFTER_WARM_UP_SECONDS = 0.003
_BLOCK_WITH_STALLS_SECONDS = 0.5  # unless that would hold too few of them, or more than are needed
_FEWEST_STALLS, _MOST_STALLS = 2, 32  # in a block


@dataclass(frozen=True)
class Findings:
    """What is known of one variant on one case."""

    short_blocks: Sequence[float]  # a call's time in each of the first worker's
    leaves_pages_unwritten: bool = False
    takes_other_inputs: bool = True
    first_run: SustainedRun | None = None
    second_run: SustainedRun | None = None  # a longer one, in a new process

    @property
    def block_seconds(self) -> float:
        return float(np.median(self.short_blocks))

    @property
    def series(self) -> Series | None:
        """That of the longest run."""
        run = self.second_run or self.first_run
        return run.series if run else None

    @property
    def needs_second_run(self) -> bool:
        """Whether the first run was uneven, or left garbage, whose full cost only a second run can show."""
        run = self.first_run
        if not run:
            return False
        return has_stalls(run.series) or differ(run.series.trend) or run.collections >= _LEAST_COLLECTIONS

    @property
    def cost_of_other_inputs(self) -> float:
        return self.first_run.cost_of_other_inputs if self.first_run else 1

    @property
    def warms_up(self) -> bool:
        """Whether the run started at another speed, and the short blocks were off in the same direction.

        Three quarters of them must be, unless their median is far off.
        """
        series = self.series
        if not series or series.early_calls < _LEAST_EARLY_CALLS:
            return False
        seconds_on_one_input = series.usual_seconds / self.cost_of_other_inputs
        low, median, high = np.quantile(self.short_blocks, [0.25, 0.5, 0.75]) / seconds_on_one_input
        if max(median, 1 / median) > _FAR_OFF:
            return _differ_alike(series.early_ratio, median)
        return _differ_alike(series.early_ratio, low, high)

    @property
    def stall_period(self) -> float | None:
        return self.second_run.series.stall_period if self.second_run else None

    @property
    def never_settles(self) -> bool:
        """Whether the second run did not settle, in the same way as the first."""
        if not self.first_run or not self.second_run or has_settled(self.second_run.series):
            return False
        first, second = self.first_run.series, self.second_run.series
        stalls_too_seldom = has_stalls(first) and has_stalls(second) and second.stall_period is None
        return stalls_too_seldom or _differ_alike(first.trend, second.trend)

    @property
    def disagreement(self) -> float:
        """The factor by which the short blocks were shown to be off, or 1."""
        if not self.series or not (self.warms_up or self.stall_period or self.never_settles):
            ratio = self.cost_of_other_inputs
        else:
            ratio = self.series.mean_seconds / self.block_seconds
        return max(ratio, 1 / ratio)


def _differ_alike(*ratios: float) -> bool:
    """Return whether ratios are all beyond noise, on the same side of 1."""
    return min(ratios) > NOISE or max(ratios) < 1 / NOISE


def choose(case: Mapping[str, Findings]) -> dict[str, Method]:
    """Return the method for each variant of a case.

    What one variant needs, all get. Otherwise, of two that are alike, noise could decide which is timed in which way.
    """
    input_count = max(map(_input_count, case.values()))
    reasons_unsettled = {name: _why_unsettled(findings, input_count) for name, findings in case.items()}
    if any(reasons_unsettled.values()):
        return {name: Method(note=reason, is_unsettled=bool(reason)) for name, reason in reasons_unsettled.items()}

    any_stalls = any(findings.stall_period for findings in case.values())
    warm_up_seconds = max(map(_warm_up_seconds, case.values()))
    methods = {}
    for name, findings in case.items():
        method = Method(input_count=input_count, pays_for_pages=findings.leaves_pages_unwritten)
        warm_up_calls = _warm_up_calls(findings, warm_up_seconds, any_stalls)
        if warm_up_calls or any_stalls:
            block_calls = _block_calls(findings, any_stalls)
            method = replace(method, block_calls=block_calls, warm_up_calls=warm_up_calls, counts_stalls=any_stalls)
        methods[name] = replace(method, note=_note(findings, method))
    return methods


def _input_count(findings: Findings) -> int:
    return findings.first_run.input_count if findings.first_run and differ(findings.cost_of_other_inputs) else 1


def _warm_up_seconds(findings: Findings) -> float:
    series = findings.series
    if not series or not findings.warms_up:
        return 0
    return series.early_calls * series.early_ratio * series.usual_seconds


def _warm_up_calls(findings: Findings, longest_seconds: float, any_stalls: bool) -> int:
    calls = min(longest_seconds, _MOST_SHARED_SECONDS) / findings.block_seconds
    if findings.series and findings.warms_up:
        calls = max(calls, findings.series.early_calls)
    if findings.series and any_stalls:  # a long block must not count a stall that never comes again
        calls = max(calls, findings.series.calls_until_steady)
    return int(_WARM_UP_MARGIN * calls)


def _block_calls(findings: Findings, any_stalls: bool) -> int:
    """Return the calls in a block. With stalls it holds a whole number of periods, so regular ones count exactly."""
    call_seconds = findings.series.mean_seconds if findings.series else findings.block_seconds
    if not findings.stall_period:
        return math.ceil((_MOST_SHARED_SECONDS if any_stalls else _BLOCK_AFTER_WARM_UP_SECONDS) / call_seconds)
    period_seconds = findings.stall_period * call_seconds
    periods = min(int(_BLOCK_WITH_STALLS_SECONDS / period_seconds), _MOST_STALLS)
    periods = max(periods, _FEWEST_STALLS, math.ceil(_MOST_SHARED_SECONDS / period_seconds))
    return round(periods * findings.stall_period)


def _why_unsettled(findings: Findings, input_count: int) -> str:
    if input_count > 1 and not findings.takes_other_inputs:
        return "it cannot be given other inputs, though this case's times depend on them: have setup return a Pool"
    series = findings.series
    if not series or not findings.never_settles:
        return ""
    if differ(series.trend):
        direction = "slower" if series.trend > 1 else "faster"
        return f"it was still getting {direction} after {series.calls:,} calls: reset its state in each call"
    return f"it stalls too seldom to count in {series.calls:,} calls: time many calls as one, or use the full preset"


def _note(findings: Findings, method: Method) -> str:
    """Return why a variant needed its method, as a clause for each reason."""
    clauses = []
    if findings.leaves_pages_unwritten:
        clauses.append("the pages of its output are paid for at the first write, so its time includes them")
    if differ(findings.cost_of_other_inputs):
        clauses.append(
            f"it takes {_about(findings.cost_of_other_inputs)}× as long on {_input_count(findings)} inputs in turn as "
            "on one input repeated, so every variant was timed on inputs in turn"
        )
    series = findings.series
    if series and findings.warms_up:
        clauses.append(
            f"its first {_about(series.early_calls)} calls take {_about(series.early_ratio)}× as long as later ones, "
            "so it was timed after a longer warm-up"
        )
    if series and findings.second_run and findings.stall_period:
        garbage = "leaves garbage to collect, and " if findings.second_run.collections >= _LEAST_COLLECTIONS else ""
        clauses.append(
            f"it {garbage}stalls about once in {_about(findings.stall_period)} calls, which makes its mean "
            f"{_about(series.mean_seconds / series.usual_seconds)}× its usual time, so it was timed in blocks of "
            f"{_about(method.block_calls)} calls"
        )
    return "; ".join(clauses)


def _about(value: float) -> str:
    """Write a number to two significant digits."""
    return f"{float(f'{value:.2g}'):,.10g}"
