"""What a test may conclude from a comparison. A row passes only on evidence, and is inconclusive without it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import FAULTS
from opstudy.analysis.intervals import Estimate
from opstudy.errors import UsageError, require_choice

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"


@dataclass(frozen=True)
class Judgement:
    experiment: str
    row: Any  # of `Experiment.statuses`
    outcome: str
    reason: str = ""
    over: str = ""
    ratio: Estimate = field(default_factory=Estimate)  # the variant's time over its rival's


def correctness(
    experiments: Sequence[Experiment], variants: Sequence[str], where: Mapping[str, Any]
) -> list[Judgement]:
    """Of each case and edge case of these variants, or of all if none is named."""
    return [
        # With no reference, the baseline is the standard. That says nothing of the baseline itself.
        Judgement(experiment.name, row, *_judge_output(experiment, rows, name, [] if variants else list(rows)))
        for experiment in _holding(experiments, variants)
        for rows in _inputs(experiment, where)
        for name, row in rows.items()
        if name in variants or not variants
    ]


def speed(
    experiments: Sequence[Experiment], variant: str, over: str | None, tolerance: float, where: Mapping[str, Any]
) -> Iterator[Judgement]:
    """Of each case, and of each edge case that fails."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not -1 < tolerance < 1:
        raise UsageError(f"tolerance is a fraction between -1 and 1, such as 0.05 for 5%, not {tolerance!r}")
    for experiment in _holding(experiments, [variant]):
        rival = experiment.variants[0] if over is None else over
        require_choice("variant", rival, experiment.variants)
        if rival == variant:
            raise UsageError(f"{variant!r} would be compared with itself; name its rival with over=")
        for rows in _inputs(experiment, where):
            row, (outcome, reason), ratio = rows[variant], _judge_output(experiment, rows, variant, [rival]), Estimate()
            if row.edge_case and outcome != FAILED:
                continue
            if outcome != FAILED and rows[rival].status != "ok":
                outcome, reason = _judge_status(rows[rival], f"{rival}: ")
            elif outcome == PASSED:
                inverse = experiment.row(row.case, rival, over=variant)
                (outcome, reason), ratio = _judge_time(inverse, 1 + tolerance), Estimate.of(inverse, "speedup")
            yield Judgement(experiment.name, row, outcome, reason, rival, ratio)


def _holding(experiments: Sequence[Experiment], variants: Sequence[str]) -> list[Experiment]:
    for name in variants:
        require_choice("variant", name, dict.fromkeys(name for each in experiments for name in each.variants))
    return [each for each in experiments if not variants or set(variants) & set(each.variants)]


def _inputs(experiment: Experiment, where: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each chosen case and every edge case, each variant's row."""
    cases = set(experiment.find(**where)) if experiment.cases else set()
    for key, wanted in where.items() if experiment.cases else []:
        for value in wanted if isinstance(wanted, list | tuple) and wanted else [wanted]:
            if not cases & set(experiment.find(**{key: value})):
                raise UsageError(f"no case of {experiment.name} matches {dict(where) | {key: value}}")
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for row in experiment.statuses.itertuples():
        if row.edge_case or row.case in cases:
            found.setdefault((row.case, row.edge_case), {})[row.variant] = row
    return list(found.values())


def _judge_output(experiment: Experiment, rows: dict[str, Any], name: str, witnesses: list[str]) -> tuple[str, str]:
    """The baseline counts as checked if one of the `witnesses` was checked against it."""
    row, baseline = rows[name], experiment.variants[0]
    if row.status != "ok":
        return _judge_status(row)
    if name == baseline:
        is_checked = any(rows[other].checked_against == baseline for other in witnesses if other != name)
    else:
        is_checked = row.checked_against == baseline and rows[baseline].status == "ok"
    if is_checked or row.checked_against == "reference":
        return PASSED, ""
    return INCONCLUSIVE, "there was nothing to check it against: give a reference"


def _judge_status(row: Any, whose: str = "") -> tuple[str, str]:
    return FAILED if row.status in FAULTS else INCONCLUSIVE, whose + ": ".join(filter(None, [row.status, row.message]))


def _judge_time(inverse: Any, limit: float) -> tuple[str, str]:
    """`inverse` has the rival's speed-up over the variant, which is the variant's time over the rival's."""
    low, high, bias = inverse.speedup_low, inverse.speedup_high, inverse.bias
    if inverse.reason_withheld or math.isnan(low):
        return INCONCLUSIVE, inverse.reason_withheld or "too few workers timed it to give an interval"
    if high * bias <= limit:
        return PASSED, ""
    if low / bias > limit:
        return FAILED, "the whole interval is over the limit"
    if low <= limit < high:
        return INCONCLUSIVE, "the interval includes the limit: use the full preset, or a quieter machine"
    return INCONCLUSIVE, f"the baseline differs from itself by {bias - 1:.1%}, which could explain it"
