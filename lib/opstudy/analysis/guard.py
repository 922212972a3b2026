"""What a test may conclude from a comparison. A row passes only on evidence, and is inconclusive without it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import FAULTS
from opstudy.analysis.intervals import Estimate
from opstudy.errors import UsageError, require_choice

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"
_NOTHING_WAS_TIMED = "nothing was timed: opstudy.check only checks outputs, so use opstudy.compare"

_RowsOfInput = dict[str, Any]  # each variant's row of `Experiment.statuses`, for one case or edge case


@dataclass(frozen=True)
class Judgement:
    """What a test concludes about one variant on one input."""

    experiment: str
    row: Any  # of `Experiment.statuses`
    outcome: str
    reason: str = ""
    over: str = ""
    ratio: Estimate = field(default_factory=Estimate)  # the variant's time over its rival's


def correctness(
    experiments: Sequence[Experiment], variants: Sequence[str], where: Mapping[str, Any]
) -> list[Judgement]:
    """Judge the output of these variants, or of all if none is named, on each case and edge case."""
    judgements = []
    for experiment in _experiments_with(experiments, variants):
        # With no reference, the baseline is the standard. That says nothing of the baseline itself, so a baseline that
        # is asked about by name has no witnesses.
        witnesses = [] if variants else experiment.variants
        for rows in _inputs(experiment, where):
            names = [name for name in rows if name in variants or not variants]
            judgements += [_judge_output(experiment, rows, name, witnesses) for name in names]
    return judgements


def speed(
    experiments: Sequence[Experiment], variant: str, over: str | None, tolerance: float, where: Mapping[str, Any]
) -> Iterator[Judgement]:
    """Judge whether the variant is right and fast enough in each case. An edge case is reported only if it fails."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not -1 < tolerance < 1:
        raise UsageError(f"tolerance is a fraction between -1 and 1, such as 0.05 for 5%, not {tolerance!r}")
    for experiment in _experiments_with(experiments, [variant]):
        rival = experiment.baseline if over is None else over
        require_choice("variant", rival, experiment.variants)
        if rival == variant:
            raise UsageError(f"{variant!r} would be compared with itself; name its rival with over=")
        for rows in _inputs(experiment, where):
            judgement = _judge_speed(experiment, rows, variant, rival, 1 + tolerance) if variant in rows else None
            if judgement:
                yield replace(judgement, over=rival)


def _experiments_with(experiments: Sequence[Experiment], variants: Sequence[str]) -> list[Experiment]:
    """Return the experiments that have one of these variants, or all if none is named."""
    if not variants:
        return list(experiments)
    known_names = dict.fromkeys(name for experiment in experiments for name in experiment.variants)
    for name in variants:
        require_choice("variant", name, known_names)
    return [experiment for experiment in experiments if set(variants) & set(experiment.variants)]


def _inputs(experiment: Experiment, where: Mapping[str, Any]) -> list[_RowsOfInput]:
    """Return the rows of each chosen case and of every edge case."""
    cases = _chosen_cases(experiment, where)
    inputs: dict[tuple[str, str], _RowsOfInput] = {}
    for row in experiment.statuses.itertuples():
        if row.edge_case or row.case in cases:
            inputs.setdefault((row.case, row.edge_case), {})[row.variant] = row
    return list(inputs.values())


def _chosen_cases(experiment: Experiment, where: Mapping[str, Any]) -> set[str]:
    """Return the cases that match `where`. Raise UsageError if a value matches none, since it would go untested."""
    if not experiment.cases:
        return set()
    cases = set(experiment.find(**where))
    for key, wanted in where.items():
        has_several = isinstance(wanted, list | tuple) and len(wanted) > 0
        values = wanted if has_several else [wanted]
        for value in values:
            if cases.isdisjoint(experiment.find(**{key: value})):
                raise UsageError(f"no case of {experiment.name} matches {dict(where) | {key: value}}")
    return cases


def _judge_output(experiment: Experiment, rows: _RowsOfInput, variant: str, witnesses: list[str]) -> Judgement:
    """Judge one output. The baseline counts as checked if one of the `witnesses` was checked against it."""
    row, baseline = rows[variant], experiment.baseline
    if row.status != "ok":
        return Judgement(experiment.name, row, _outcome_of(row), _describe_status(row))
    if row.checked_against == "reference":
        is_checked = True
    elif variant == baseline:
        others = [other for name, other in rows.items() if name in witnesses and name != baseline]
        is_checked = any(other.checked_against == baseline for other in others)
    else:
        is_checked = row.checked_against == baseline and rows[baseline].status == "ok"
    if not is_checked:
        return Judgement(experiment.name, row, INCONCLUSIVE, "there was nothing to check it against: give a reference")
    return Judgement(experiment.name, row, PASSED)


def _judge_speed(
    experiment: Experiment, rows: _RowsOfInput, variant: str, rival: str, limit: float
) -> Judgement | None:
    """Judge a variant's output on one input, and then its time. Return None if the input has no bearing on speed."""
    row = rows[variant]
    output = _judge_output(experiment, rows, variant, witnesses=[rival])
    if output.outcome == FAILED:
        return output
    was_timed = experiment.provenance.timed
    # Where `check` had only edge cases, they are the only rows that can say that nothing was timed.
    if row.edge_case and (was_timed or experiment.cases):
        return None
    if not was_timed:
        return Judgement(experiment.name, row, INCONCLUSIVE, _NOTHING_WAS_TIMED)
    rival_row = rows[rival]
    if rival_row.status != "ok":
        return Judgement(experiment.name, row, _outcome_of(rival_row), f"{rival}: {_describe_status(rival_row)}")
    if output.outcome == INCONCLUSIVE:
        return output

    # The rival's speed-up over the variant is the variant's time over the rival's.
    inverse = experiment.row(row.case, rival, over=variant)
    ratio = Estimate.of(inverse, "speedup")
    if inverse.reason_withheld:
        return Judgement(experiment.name, row, INCONCLUSIVE, inverse.reason_withheld, ratio=ratio)
    outcome, reason = _judge_ratio(ratio, inverse.bias, limit)
    return Judgement(experiment.name, row, outcome, reason, ratio=ratio)


def _outcome_of(row: Any) -> str:
    """Return the outcome for a row whose status is not `ok`."""
    return FAILED if row.status in FAULTS else INCONCLUSIVE


def _describe_status(row: Any) -> str:
    return ": ".join(filter(None, [row.status, row.message]))


def _judge_ratio(ratio: Estimate, bias: float, limit: float) -> tuple[str, str]:
    """Return the outcome for a ratio of times, and the reason. The control's `bias` widens the interval."""
    if math.isnan(ratio.low):
        return INCONCLUSIVE, "too few workers timed it to give an interval"
    if ratio.high * bias <= limit:
        return PASSED, ""
    if ratio.low / bias > limit:
        return FAILED, "the whole interval is over the limit"
    if ratio.low <= limit < ratio.high:
        return INCONCLUSIVE, "the interval includes the limit: use the full preset, or a quieter machine"
    return INCONCLUSIVE, f"the baseline differs from itself by {bias - 1:.1%}, which could explain it"
