"""How times changed between two runs, with Welch's intervals. A worker is the unit of evidence."""

import functools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.runs import case_key

KEYS = ["study", "experiment", "variant", "case"]  # an empty case stands for the mean over the reliable cases
_FALSE_ALARM_RATE = 0.05  # divided among all the means of a diff, and again among all its single cases


def between(pairs: Sequence[tuple[Experiment, Experiment]]) -> pd.DataFrame:
    """A row for each variant, case and rival. Changes are logarithms of the second run over the first.

    `seconds` is the change in the variant's time, `rival_seconds` that in the rival's, and `ratio` that in the one
    over the other. A variant with no rival has one row, without a ratio.
    """
    rows = pd.DataFrame(row for before, after in pairs for row in _worker_logs(before, after))
    if rows.empty:
        return rows
    is_own, is_mean = rows.rival == rows.variant, rows["case"] == ""
    rows["alpha"] = _FALSE_ALARM_RATE / (is_own & rows.is_judged).groupby(is_mean).transform("sum").clip(lower=1)
    seconds = rows[is_own].drop(columns=["rival", "rival_seconds"]).join(_welch(rows[is_own], "seconds"))
    ratios = rows.loc[~is_own, [*KEYS, "rival", "rival_seconds"]].join(_welch(rows[~is_own], "ratio"))
    return seconds.merge(ratios, on=KEYS, how="left")


def _worker_logs(before: Experiment, after: Experiment) -> Iterator[dict[str, Any]]:
    """Each worker's log of a variant's time over a rival's. With itself as the rival, the log of its seconds."""
    earlier = {case_key(case): times for case, times in before.times.items()}
    times = {case: (earlier[case_key(case)], own) for case, own in after.times.items() if case_key(case) in earlier}
    withheld = {case: first.reason_withheld or second.reason_withheld for case, (first, second) in times.items()}
    right = _right_rows(before) & _right_rows(after)
    timed = {name: [case for case in times if (case_key(case), name) in right] for name in after.variants}
    baseline = next((name for name in timed if timed[name]), "")

    @functools.cache
    def logs(case: str, variant: str, rival: str) -> list[dict[int, float]]:
        return [run.worker_logs(variant) if rival == variant else run.log_ratios(rival, variant) for run in times[case]]

    def mean_logs(cases: list[str], variant: str, rival: str) -> list[np.ndarray]:
        return [_mean_in_each_worker([logs(case, variant, rival)[run] for case in cases]) for run in (0, 1)]

    for variant, own_cases in timed.items():
        reliable = [case for case in own_cases if not withheld[case]]
        for case, cases in ({"": reliable} | {case: [case] for case in own_cases}).items():
            facts = {
                **dict(zip(KEYS, (after.study, after.name, variant, case), strict=True)),
                "case_count": len(cases),
                "baseline": baseline,
                "is_stand_in": not before.variants[0] == after.variants[0] == baseline,
                "reason_withheld": withheld.get(case, ""),
                "is_judged": not case or (case in reliable and len(reliable) > 1),  # a lone case is its own mean
            }
            for rival in timed:
                if shared := [each for each in cases if each in timed[rival]]:
                    first, second = mean_logs(shared, variant, rival)
                    was, now = (each.mean() for each in mean_logs(shared, rival, rival))
                    yield facts | {"rival": rival, "rival_seconds": now - was, "first": first, "second": second}


def _right_rows(experiment: Experiment) -> set[tuple[str, str]]:
    return {(case_key(row.case), row.variant) for row in experiment.rows.itertuples() if row.status == "ok"}


def _mean_in_each_worker(cases: list[dict[int, float]]) -> np.ndarray:
    workers = sorted(set.intersection(*map(set, cases)))
    return np.array([statistics.fmean(case[worker] for case in cases) for worker in workers])


def _welch(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """The change, its 95% interval, and a lower bound with Bonferroni's correction. One worker gives NaN bounds."""
    found = pd.DataFrame(np.nan, rows.index, [name, f"{name}_low", f"{name}_high", f"{name}_corrected_low"])
    # A diff makes thousands of tests, and SciPy does a whole batch of one shape in about the time of one.
    for (alpha, *_), batch in rows.groupby(["alpha", rows["first"].map(len), rows["second"].map(len)]):
        first, second = np.stack(batch["first"]), np.stack(batch["second"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # of workers that agree exactly
            test = scipy.stats.ttest_ind(second, first, axis=1, equal_var=False)
            bounds = [*test.confidence_interval(0.95), test.confidence_interval(1 - 2 * alpha).low]
        found.loc[batch.index] = np.transpose([second.mean(axis=1) - first.mean(axis=1), *bounds])
    return found
