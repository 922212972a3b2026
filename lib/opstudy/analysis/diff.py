"""Two runs: what differs in their conditions, statuses and times. See docs/diff.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis import changes, conditions, runs, slowdowns, statuses
from opstudy.analysis.changes import KEYS
from opstudy.analysis.runs import Run


class Finding:
    """Its `effect` is broken, wrong, no longer timed, slower, unclear, drift or note. Its `kind` names a sentence."""

    def __init__(self, effect: str, kind: str, **details: Any) -> None:
        self.effect, self.kind, self.details = effect, kind, details


@dataclass(frozen=True)
class Diff:
    names: list[str]
    conditions: pd.DataFrame  # those that differ
    statuses: pd.DataFrame  # of every row
    times: pd.DataFrame  # a row for each variant's mean and for each of its cases; without columns if there is none
    findings: list[Finding]


def compare(before: Run, after: Run, limit_percent: float) -> Diff:
    limit, earlier, reused = math.log1p(limit_percent / 100), before.experiments, runs.reused(before, after)
    differences = conditions.side_by_side([before, after]).query("differs")
    rows = statuses.between(before, after)
    findings = [*_broken(before, after, rows), *_new_faults(rows)]

    # A measurement agrees with itself, which says nothing of speed. So a reused one is left out.
    pairs = [(earlier[key], each) for key, each in after.experiments.items() if key in earlier and key not in reused]
    for first, second in pairs:
        if first.cache != second.cache and second.times:
            place = {"study": second.study, "experiment": second.name}
            findings.append(Finding("unclear", "other cache", **place, before=first.cache, after=second.cache))
    times = changes.between([(first, second) for first, second in pairs if first.cache == second.cache])
    if not times.empty:
        same_platform = {study: conditions.same_platform(differences, study) for study in after.studies}
        times = _judged(times.assign(same_platform=times.study.map(same_platform)), limit)
        findings += [*_slowdowns(times), *_weak_evidence(times, limit)]
    timed_before = dict.fromkeys(rows.study[rows.before.eq("ok") & rows["case"].ne("")])
    for study in (study for study in timed_before if study in after.studies):
        if names := [name for own, name in reused if own == study]:
            findings.append(Finding("unclear" if times.empty else "note", "reused", study=study, experiments=names))
        elif times.empty or study not in set(times.study):
            findings.append(Finding("unclear", "untimed study", study=study))
    return Diff([before.name, after.name], differences, rows, times, findings)


def _judged(rows: pd.DataFrame, limit: float) -> pd.DataFrame:
    """With each variant's seconds in both runs, its change `relative` to the baseline, and its median `margin`."""
    ratios = [rows.ratio, rows.ratio_low, rows.ratio_high]
    by_row = [rows[key] for key in KEYS]
    for name, ratio in zip(["relative", "relative_low", "relative_high"], ratios, strict=True):
        rows[name] = ratio.where(rows.rival == rows.baseline).groupby(by_row).transform("first")
    widths = (rows.ratio_high - rows.ratio_low).where(rows.rival.notna(), rows.seconds_high - rows.seconds_low)
    rows["margin"] = widths.groupby(by_row).transform("median") / 2
    times = slowdowns.judge(rows, limit)
    times["before"], times["after"] = (np.exp(times[run].map(np.mean)) for run in ("first", "second"))
    mean_verdict = times.verdict.where(times["case"] == "").groupby([times[key] for key in KEYS[:3]]).transform("first")
    adds_nothing = times.verdict.eq("") | times.verdict.eq(mean_verdict)
    return times.assign(follows_mean=times["case"].ne("") & mean_verdict.notna() & adds_nothing)


def _broken(before: Run, after: Run, rows: pd.DataFrame) -> Iterator[Finding]:
    for run in (before, after):
        for study, error in run.failures.items():
            yield Finding("broken", "failed study", run=run.name, study=study, error=error.partition("\n")[0])
    for study in before.studies:
        if study not in after.studies and study not in after.failures:
            yield Finding("broken", "missing study", run=after.name, study=study)
    if not (rows.before.ne("") & rows.after.ne("")).any():
        yield Finding("broken", "nothing in common")


def _new_faults(rows: pd.DataFrame) -> Iterator[Finding]:
    wrong = rows[rows.newly_wrong]
    for effect, faults in {"wrong": wrong, "no longer timed": wrong.query("case != '' and before == 'ok'")}.items():
        for _, group in faults.groupby(["study", "experiment", "variant", "after"], sort=False):
            yield Finding(effect, "new fault", rows=list(group.itertuples()))


def _slowdowns(times: pd.DataFrame) -> Iterator[Finding]:
    found = times[times.verdict.ne("") & ~times.follows_mean]
    in_seconds = found["case"].eq("") & found.rival.eq("")
    for row in found[~in_seconds].itertuples():
        yield Finding(row.verdict, "slowdown", row=row)
    for (*_, verdict), group in found[in_seconds].groupby(["study", "experiment", "verdict"], sort=False):
        yield Finding(verdict, "slower in seconds", rows=list(group.itertuples()))


def _weak_evidence(times: pd.DataFrame, limit: float) -> Iterator[Finding]:
    for (study, experiment), rows in times[times["case"] != ""].groupby(["study", "experiment"], sort=False):
        place, cases = {"study": study, "experiment": experiment}, rows.drop_duplicates("case")
        if reasons := list(filter(None, cases.reason_withheld)):
            effect = "unclear" if 2 * len(reasons) > len(cases) else "note"
            yield Finding(effect, "cases left out", **place, count=len(reasons), total=len(cases), reason=reasons[0])
        if rows.is_stand_in.any():
            yield Finding("note", "stand-in baseline", **place, variant=rows.baseline.iloc[0])
    for study, margin in times[times["case"] == ""].groupby("study", sort=False).margin.median().items():
        if margin > slowdowns.WIDE_MARGIN * limit:
            yield Finding("unclear", "wide intervals", study=study, margin=math.expm1(margin))
