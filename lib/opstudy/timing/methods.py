"""Hold a variant's sustained runs against its short blocks, and choose how to time a case where they disagree."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opstudy.records import Method, Series, SustainedRun
from opstudy.timing.series import NOISE, differ, has_settled, has_stalls

_LEAST_COLLECTIONS = 2
_LEAST_EARLY_CALLS = 3  # fewer are over before any block that is kept
_LEAST_BLOCK_SECONDS = 0.1  # of a long block
_MOST_BLOCK_SECONDS = 0.5  # unless that would hold too few stalls
_STALLS_IN_A_BLOCK = range(2, 33)


@dataclass(frozen=True)
class Findings:
    """What is known of one variant on one case."""

    block_seconds: float  # a call's time in the first worker's short blocks
    leaves_pages_unwritten: bool = False
    takes_other_inputs: bool = True
    first_run: SustainedRun | None = None
    second_run: SustainedRun | None = None  # a longer one in a new process, made only if the first was in doubt

    @property
    def last_run(self) -> SustainedRun | None:
        return self.second_run or self.first_run

    @property
    def is_in_doubt(self) -> bool:
        """Whether the first run disagrees with the short blocks.

        Garbage is reason enough, since only a second run lets the collector see the whole heap.
        """
        run = self.first_run
        if not run:
            return False
        return (
            differ(run.cost_of_other_inputs)
            or self._has_warm_up(run)
            or has_stalls(run.series)
            or differ(run.series.trend)
            or run.collections >= _LEAST_COLLECTIONS
        )

    @property
    def depends_on_inputs(self) -> bool:
        if not self.first_run or not self.second_run:
            return False
        return _differ_alike(self.first_run.cost_of_other_inputs, self.second_run.cost_of_other_inputs)

    @property
    def warms_up(self) -> bool:
        """Whether the second run shows a warm-up, of which the first had seen the same start or the end."""
        if not self.first_run or not self.second_run or not self._has_warm_up(self.second_run):
            return False
        first, ratio = self.first_run.series, self.second_run.series.early_ratio
        return _differ_alike(first.early_ratio, ratio) or _differ_alike(1 / first.trend, ratio)

    @property
    def stalls(self) -> bool:
        return self.second_run is not None and self.second_run.series.stall_period is not None

    @property
    def never_settles(self) -> bool:
        """Whether the second run did not settle, in the same way as the first."""
        if not self.first_run or not self.second_run or has_settled(self.second_run.series):
            return False
        first, second = self.first_run.series, self.second_run.series
        stalls_too_rarely = has_stalls(first) and has_stalls(second) and second.stall_period is None
        return stalls_too_rarely or _differ_alike(first.trend, second.trend)

    @property
    def disagrees(self) -> bool:
        return self.depends_on_inputs or self.warms_up or self.stalls or self.never_settles

    def _has_warm_up(self, run: SustainedRun) -> bool:
        """Return whether a run started at another speed, and the short blocks saw that speed and not the later one."""
        series = run.series
        if series.early_calls < _LEAST_EARLY_CALLS:
            return False
        seconds_on_one_input = series.usual_seconds / run.cost_of_other_inputs
        return _differ_alike(series.early_ratio, self.block_seconds / seconds_on_one_input)


def _differ_alike(first: float, second: float) -> bool:
    """Return whether two ratios are beyond noise, on the same side of 1."""
    return min(first, second) > NOISE or max(first, second) < 1 / NOISE


def choose(case: Mapping[str, Findings]) -> dict[str, Method]:
    """Return the method for each variant of a case.

    What one variant needs, all get. Otherwise, of two that are alike, noise could decide which is timed in which way.
    """
    input_count = max((_input_count(findings) for findings in case.values()), default=1)
    reasons_unsettled = {name: _why_unsettled(findings, input_count) for name, findings in case.items()}
    if any(reasons_unsettled.values()):
        return {name: Method(note=reason, is_unsettled=bool(reason)) for name, reason in reasons_unsettled.items()}

    has_long_blocks = any(findings.stalls for findings in case.values())
    warm_ups = [_warm_up_calls(findings) for findings in case.values() if findings.warms_up]
    methods = {}
    for name, findings in case.items():
        method = Method(input_count=input_count, pays_for_pages=findings.leaves_pages_unwritten)
        if warm_ups or has_long_blocks:
            affordable_calls = int(_LEAST_BLOCK_SECONDS / findings.block_seconds)
            shared_calls = min(max(warm_ups, default=0), affordable_calls)
            method = replace(method, warm_up_calls=max(_warm_up_calls(findings), shared_calls))
        if has_long_blocks:
            method = replace(method, block_calls=_block_calls(findings))
        methods[name] = replace(method, note=_note(findings, method))
    return methods


def _input_count(findings: Findings) -> int:
    return findings.second_run.input_count if findings.second_run and findings.depends_on_inputs else 1


def _warm_up_calls(findings: Findings) -> int:
    return 2 * findings.last_run.series.warm_up_calls if findings.last_run else 0


def _block_calls(findings: Findings) -> int:
    """Return the calls in a long block. It holds a whole number of periods, so that regular stalls count exactly."""
    series = findings.last_run.series if findings.last_run else None
    if not series or not series.stall_period or not findings.stalls:
        return math.ceil(_LEAST_BLOCK_SECONDS / (series.mean_seconds if series else findings.block_seconds))
    period_seconds = series.stall_period * series.mean_seconds
    periods = min(int(_MOST_BLOCK_SECONDS / period_seconds), _STALLS_IN_A_BLOCK[-1])
    periods = max(periods, _STALLS_IN_A_BLOCK[0], math.ceil(_LEAST_BLOCK_SECONDS / period_seconds))
    return round(periods * series.stall_period)


def _why_unsettled(findings: Findings, input_count: int) -> str:
    if input_count > 1 and not findings.takes_other_inputs:
        return "it cannot be given other inputs, though this case's times depend on them: have setup return a Pool"
    if not findings.second_run or not findings.never_settles:
        return ""
    series = findings.second_run.series
    if differ(series.trend):
        direction = "slower" if series.trend > 1 else "faster"
        return f"it was still getting {direction} after {series.calls:,} calls: reset its state in each call"
    return f"it stalls too seldom to count in {series.calls:,} calls: time many calls as one, or use the full preset"


def _note(findings: Findings, method: Method) -> str:
    """Return why a variant needed its method, as a clause for each reason."""
    clauses = []
    if findings.leaves_pages_unwritten:
        clauses.append("the pages of its output are paid for at the first write, so its time includes them")
    run = findings.second_run
    if run and findings.depends_on_inputs:
        clauses.append(
            f"it takes {_times(run.cost_of_other_inputs)} as long on {run.input_count} inputs in turn as on one input "
            "repeated, so every variant was timed on those inputs"
        )
    if run and findings.warms_up:
        clauses.append(
            f"its first {_about(run.series.early_calls)} calls take {_times(run.series.early_ratio)} as long as later "
            "ones, so it was timed after a longer warm-up"
        )
    if run and findings.stalls:
        clauses.append(_note_on_stalls(run.series, run.collections, method))
    return "; ".join(clauses)


def _note_on_stalls(series: Series, collections: int, method: Method) -> str:
    assert series.stall_period
    garbage = "it leaves garbage to collect, and " if collections >= _LEAST_COLLECTIONS else "it "
    return (
        f"{garbage}stalls about once in {_about(series.stall_period)} calls, which makes its mean "
        f"{_times(series.mean_seconds / series.usual_seconds)} its usual time, so it was timed in blocks of "
        f"{_about(method.block_calls)} calls"
    )


def _about(value: float) -> str:
    """Write a number to two significant digits."""
    return f"{float(f'{value:.2g}'):,.10g}"


def _times(ratio: float) -> str:
    return f"{_about(ratio)}×"
