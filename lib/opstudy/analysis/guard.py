"""What a test may conclude from a comparison. A row passes only on evidence, and is inconclusive without it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from opstudy.analysis.experiment import FAULTS, Experiment
from opstudy.analysis.timings import CaseTimes
from opstudy.errors import UsageError, require_choice

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"
_COLUMNS = ["experiment", "case", "edge_case", "variant", "over", "outcome", "reason", "ratio", "low", "high"]

Row = dict[str, Any]


def correctness(experiments: Sequence[Experiment], variants: Sequence[str], where: Mapping[str, Any]) -> pd.DataFrame:
    """An `outcome` for each case and edge case of these variants, or of all if none is named."""
    found = []
    for experiment in _holding(experiments, variants):
        for place, rows in _inputs(experiment, where):
            for name in (name for name in rows if name in variants or not variants):
                # With no reference, the baseline is the standard. That says nothing of the baseline itself.
                witnesses = [] if variants else list(rows)
                found.append(place | {"variant": name} | _judge_output(experiment, rows, name, witnesses))
    return pd.DataFrame(found, columns=_COLUMNS)


def speed(
    experiments: Sequence[Experiment], variant: str, over: str | None, tolerance: float, where: Mapping[str, Any]
) -> pd.DataFrame:
    """An `outcome` for each case, with the `ratio` of the two times, and a row for each edge case that fails."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not -1 < tolerance < 1:
        raise UsageError(f"tolerance is a fraction between -1 and 1, such as 0.05 for 5%, not {tolerance!r}")
    found = []
    for experiment in _holding(experiments, [variant]):
        rival = experiment.variants[0] if over is None else over
        require_choice("variant", rival, experiment.variants)
        if rival == variant:
            raise UsageError(f"{variant!r} would be compared with itself; name its rival with over=")
        for place, rows in _inputs(experiment, where):
            row = place | {"variant": variant, "over": rival} | _judge_output(experiment, rows, variant, [rival])
            if place["edge_case"]:
                found += [row] if row["outcome"] == FAILED else []
            elif row["outcome"] != FAILED and rows[rival].status != "ok":
                found.append(row | _judge_status(rows[rival], f"{rival}: "))
            elif row["outcome"] == PASSED:
                found.append(row | _judge_time(experiment.times[place["case"]], variant, rival, 1 + tolerance))
            else:
                found.append(row)
    return pd.DataFrame(found, columns=_COLUMNS)


def overall(rows: pd.DataFrame) -> str:
    """One failure decides. Otherwise every row must pass, and there must be one."""
    if (rows.outcome == FAILED).any():
        return FAILED
    return PASSED if len(rows) and (rows.outcome == PASSED).all() else INCONCLUSIVE


def _holding(experiments: Sequence[Experiment], variants: Sequence[str]) -> list[Experiment]:
    for name in variants:
        require_choice("variant", name, dict.fromkeys(name for each in experiments for name in each.variants))
    return [each for each in experiments if not variants or set(variants) & set(each.variants)]


def _inputs(experiment: Experiment, where: Mapping[str, Any]) -> list[tuple[Row, dict[str, Any]]]:
    """Each chosen case and every edge case, with its row for each variant."""
    cases = experiment.find(**where) if experiment.times else []
    for key, wanted in where.items() if experiment.times else []:
        for value in wanted if isinstance(wanted, list | tuple) and wanted else [wanted]:
            if not set(cases) & set(experiment.find(**{key: value})):
                raise UsageError(f"no case of {experiment.name} matches {dict(where) | {key: value}}")
    groups = [(case, "", experiment.rows[experiment.rows["case"] == case]) for case in cases]
    groups += [("", name, rows) for name, rows in experiment.checks.groupby("edge_case", sort=False)]
    return [
        ({"experiment": experiment.name, "case": case, "edge_case": edge}, {r.variant: r for r in rows.itertuples()})
        for case, edge, rows in groups
    ]


def _judge_output(experiment: Experiment, rows: Mapping[str, Any], name: str, witnesses: Sequence[str]) -> Row:
    """The baseline counts as checked if one of the `witnesses` was checked against it."""
    row, baseline = rows[name], experiment.variants[0]
    if row.status != "ok":
        return _judge_status(row)
    if name == baseline:
        is_checked = any(rows[other].checked_against == baseline for other in witnesses if other != name)
    else:
        is_checked = row.checked_against == baseline and rows[baseline].status == "ok"
    if is_checked or row.checked_against == "reference":
        return {"outcome": PASSED, "reason": ""}
    return {"outcome": INCONCLUSIVE, "reason": "there was nothing to check it against: give a reference"}


def _judge_status(row: Any, whose: str = "") -> Row:
    reason = whose + ": ".join(filter(None, [row.status, row.message]))
    return {"outcome": FAILED if row.status in FAULTS else INCONCLUSIVE, "reason": reason}


def _judge_time(times: CaseTimes, variant: str, over: str, limit: float) -> Row:
    ratio, control = times.speedup(over, variant), times.control  # the variant's time over its rival's
    # If the baseline clearly differs from itself, the ratio may be off by as much.
    bias = max(control.value, 1 / control.value) if control.low > 1 or control.high < 1 else 1
    if times.reason_withheld or math.isnan(ratio.low):
        outcome, reason = INCONCLUSIVE, times.reason_withheld or "too few workers timed it to give an interval"
    elif ratio.high * bias <= limit:
        outcome, reason = PASSED, ""
    elif ratio.low / bias > limit:
        outcome, reason = FAILED, "the whole interval is over the limit"
    elif ratio.low <= limit < ratio.high:
        outcome, reason = INCONCLUSIVE, "the interval includes the limit: use the full preset, or a quieter machine"
    else:
        outcome, reason = INCONCLUSIVE, f"the baseline differs from itself by {bias - 1:.1%}, which could explain it"
    return {"outcome": outcome, "reason": reason, "ratio": ratio.value, "low": ratio.low, "high": ratio.high}
