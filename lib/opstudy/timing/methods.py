"""Hold a variant's sustained runs against its short blocks, and choose how to time a case where they disagree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opstudy.records import Method, Series, SustainedRun
from opstudy.timing.series import NOISE, differ, has_settled, has_stalls

_LEAST_COLLECTIONS = 2
_LEAST_EARLY_CALLS = 3  # fewer are over before any block that is kept
_BRIEF_WARM_UP_SECONDS = 0.015  # caches fill in this time. The machine's own changes of speed last longer
_CLEARLY_OFF, _FAR_OFF = 1.2, 1.5
_WARM_UP_MARGIN = 1.5  # the next warm-up may last longer than the one that was seen
_MOST_SHARED_SECONDS = 0.1  # of a warm-up or a block that a variant gets only because a rival needs it
_SHORTEST_BLOCK_SECONDS = 0.003
_LONGEST_BLOCK_SECONDS = 0.5  # unless that would hold too few stalls
_FEWEST_STALLS, _ENOUGH_STALLS = 2, 32  # in a block
_JOINED_BLOCKS = 16  # of a run, in one block of a variant whose short blocks are off for no reason that was seen


@dataclass(frozen=True)
class Findings:
    """What is known of one variant on one case."""

    short_blocks: Sequence[float]  # a call's time in each of the first worker's
    calls_per_second: float  # that those blocks made, between any copies and evictions
    leaves_pages_unwritten: bool = False
    takes_other_inputs: bool = True
    first_run: SustainedRun | None = None
    second_run: SustainedRun | None = None  # a longer one, in a new process

    @property
    def block_seconds(self) -> float:
        return float(np.median(self.short_blocks))

    @property
    def last_run(self) -> SustainedRun | None:
        return self.second_run or self.first_run

    @property
    def series(self) -> Series | None:
        return self.last_run.series if self.last_run else None

    @property
    def needs_second_run(self) -> bool:
        """Whether the first run was uneven, or left garbage, whose full cost only a second run can show."""
        if not self.series:
            return False
        is_uneven = has_stalls(self.series) or differ(self.series.trend)
        return is_uneven or self.warm_up_seconds > _BRIEF_WARM_UP_SECONDS or self.leaves_garbage

    @property
    def leaves_garbage(self) -> bool:
        return self.last_run is not None and self.last_run.collections >= _LEAST_COLLECTIONS

    @property
    def cost_of_other_values(self) -> float:
        return self.first_run.cost_of_other_values if self.first_run else 1

    @property
    def gap(self) -> float:
        """The short blocks' time over the run's mean on one input, or 1 if that is within noise.

        Three quarters of the blocks must be off on one side, unless their median is far off.
        """
        if not self.last_run:
            return 1
        mean_seconds = self.last_run.series.mean_seconds / self.last_run.cost_of_turns
        low, median, high = np.quantile(self.short_blocks, [0.25, 0.5, 0.75]) / mean_seconds
        return float(median) if _differ_alike(low, high) or _factor(median) > _FAR_OFF else 1

    @property
    def warm_up_seconds(self) -> float:
        """How long the run kept to another speed at its start, if that explains the short blocks. Otherwise 0."""
        series = self.series
        if not series or series.early_calls < _LEAST_EARLY_CALLS:
            return 0
        gap = self.gap
        if gap == 1 or not _differ_alike(series.early_ratio, gap * series.mean_seconds / series.usual_seconds):
            return 0
        return series.early_calls * series.early_ratio * series.usual_seconds

    @property
    def stall_period(self) -> float | None:
        return self.second_run.series.stall_period if self.second_run else None

    @property
    def has_unexplained_gap(self) -> bool:
        """Whether blocks of several calls were off for another reason, as when a stall ends every one of them."""
        if not self.series or self.series.calls <= self.series.blocks:
            return False
        return _factor(self.gap) > _CLEARLY_OFF and not self.warm_up_seconds and not self.stall_period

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
        """The factor by which the short blocks were off."""
        return max(_factor(self.gap), _factor(self.cost_of_other_values))

    def calls_in(self, seconds: float) -> float:
        calls = seconds * self.calls_per_second
        return min(calls, seconds / self.series.mean_seconds) if self.series else calls


def _differ_alike(first: float, second: float) -> bool:
    """Return whether two ratios are beyond noise, on the same side of 1."""
    return min(first, second) > NOISE or max(first, second) < 1 / NOISE


def _factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def choose(case: Mapping[str, Findings]) -> dict[str, Method]:
    """Return the method for each variant of a case.

    What one variant needs, all get. Otherwise, of two that are alike, noise could decide which is timed in which way.
    """
    input_count = max(map(_input_count, case.values()))
    reasons_unsettled = {name: _why_unsettled(findings, input_count) for name, findings in case.items()}
    if any(reasons_unsettled.values()):
        return {
            name: Method(pays_for_pages=case[name].leaves_pages_unwritten, note=reason, is_unsettled=bool(reason))
            for name, reason in reasons_unsettled.items()
        }

    warm_up_seconds = min(max(findings.warm_up_seconds for findings in case.values()), _MOST_SHARED_SECONDS)
    block_seconds = min(max(map(_block_seconds, case.values())), _MOST_SHARED_SECONDS)
    counts_garbage = any(findings.stall_period and findings.leaves_garbage for findings in case.values())
    methods = {}
    for name, findings in case.items():
        warm_up_calls = _warm_up_calls(findings, warm_up_seconds, has_long_blocks=block_seconds > 0)
        method = Method(
            block_calls=_block_calls(findings, block_seconds) if warm_up_calls or block_seconds else 0,
            warm_up_calls=warm_up_calls,
            counts_garbage=counts_garbage,
            input_count=input_count,
            pays_for_pages=findings.leaves_pages_unwritten,
        )
        methods[name] = replace(method, note=_note(findings, method))
    return methods


def _input_count(findings: Findings) -> int:
    return findings.first_run.input_count if findings.first_run and differ(findings.cost_of_other_values) else 1


def _warm_up_calls(findings: Findings, shared_seconds: float, has_long_blocks: bool) -> int:
    calls = findings.calls_in(shared_seconds)
    if findings.series and findings.warm_up_seconds:
        calls = max(calls, findings.series.early_calls)
    if findings.series and has_long_blocks:  # they must not count a stall that never comes again
        calls = max(calls, findings.series.calls_until_steady)
    return int(_WARM_UP_MARGIN * calls)


def _own_block_calls(findings: Findings) -> int:
    """Return the calls that a variant needs in a block, or 0 if short blocks will do.

    With stalls it is a whole number of periods, so that regular ones are counted exactly.
    """
    series = findings.series
    if series and findings.stall_period:
        period_seconds = findings.stall_period * series.mean_seconds
        periods = min(int(_LONGEST_BLOCK_SECONDS / period_seconds), _ENOUGH_STALLS)
        return round(max(periods, _FEWEST_STALLS) * findings.stall_period)
    if series and findings.has_unexplained_gap:
        return round(_JOINED_BLOCKS * series.calls / series.blocks)
    return 0


def _block_seconds(findings: Findings) -> float:
    return _own_block_calls(findings) * findings.series.mean_seconds if findings.series else 0


def _block_calls(findings: Findings, shared_seconds: float) -> int:
    shared_calls = math.ceil(findings.calls_in(max(shared_seconds, _SHORTEST_BLOCK_SECONDS)))
    return _own_block_calls(findings) or shared_calls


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
    if differ(findings.cost_of_other_values):
        clauses.append(
            f"it takes {_about(findings.cost_of_other_values)}× as long on {_input_count(findings)} inputs in turn as "
            "on one input repeated, so every variant was timed on inputs in turn"
        )
    series = findings.series
    if series and findings.warm_up_seconds:
        clauses.append(
            f"its first {_about(series.early_calls)} calls take {_about(series.early_ratio)}× as long as later ones, "
            "so it was timed after a longer warm-up"
        )
    if series and findings.stall_period:
        garbage = "leaves garbage to collect, and " if findings.leaves_garbage else ""
        clauses.append(
            f"it {garbage}stalls about once in {_about(findings.stall_period)} calls, which makes its mean "
            f"{_about(series.mean_seconds / series.usual_seconds)}× its usual time, so it was timed in blocks of "
            f"{_about(method.block_calls)} calls"
        )
    if findings.has_unexplained_gap:
        clauses.append(
            f"short blocks gave {_about(findings.gap)}× its mean time in a sustained run, so it was timed in blocks of "
            f"{_about(method.block_calls)} calls"
        )
    return "; ".join(clauses)


def _about(value: float) -> str:
    """Write a number to two significant digits."""
    return f"{float(f'{value:.2g}'):,.10g}"
