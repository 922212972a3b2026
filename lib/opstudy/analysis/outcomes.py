"""From what each worker reported in the table `outcomes` to one value for each case and variant.

To bring a stored column of that table into the frame, name it in one of the lists below.
"""

import json
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis.intervals import Columns, allowing_gaps
from opstudy.analysis.timings import as_array
from opstudy.spec import NOT_CHECKED

_MEDIAN_OF_WORKERS = [
    "threads",
    "threads_used",
    "sustained_seconds",
    "prepare_seconds",
    "first_call_seconds",
    "peak_bytes",
    "bytes",
    "copy_seconds",
    "other_cpu",
]
# Compiling is given at its slowest, since later workers find the compiler's cache on disk.
_LARGEST_OF_WORKERS = ["max_error", "compile_seconds", "graph_breaks", "recompiles"]
_TRUE_IN_ANY_WORKER = ["busy", "records_graph", "ran_eagerly", "unsettled"]
_TEXT_OF_FIRST_FAILURE = ["status", "message", "checked_against", "traceback"]
_TEXT_OF_ANY_WORKER = ["fallback", "graph_break_reasons", "timing_note"]


@allowing_gaps()
def reported_columns(outcomes: pd.DataFrame, row_count: int) -> Columns:
    """Return what the workers reported, as columns of the frame. Each outcome has the `row` that it belongs to."""

    def by_worker(name: str) -> np.ndarray:
        return as_array(outcomes, name, row_count, ["worker"])

    columns = {name: np.nanmedian(by_worker(name), 1) for name in _MEDIAN_OF_WORKERS}
    columns |= {name: np.nanmax(by_worker(name), 1) for name in _LARGEST_OF_WORKERS}
    columns |= {name: (by_worker(name) == 1).any(1) for name in _TRUE_IN_ANY_WORKER}
    columns["shared_a_core"] = (by_worker("busy") == 1).sum(1) > 1
    columns["shared_caches"] = (by_worker("caches_emptied") == 1).sum(1) > 1
    columns["threads_allowed"] = columns["threads"]
    columns["threads"] = thread_count(columns["threads_allowed"], columns.pop("threads_used"))
    reports = _first_failure_last(outcomes)
    return columns | _text_columns(reports, row_count) | _metric_columns(reports, row_count)


def thread_count(allowed: Any, used: Any) -> Any:
    """Return the threads to report: those that a variant was allowed, unless it is known to have used more."""
    return np.fmax(allowed, np.floor(used))  # a median of workers can lie between two counts


def _first_failure_last(outcomes: pd.DataFrame) -> list[Any]:
    """Return the reports in an order in which each may overwrite those before it."""
    reports = outcomes[["row", "metrics", *_TEXT_OF_FIRST_FAILURE, *_TEXT_OF_ANY_WORKER]].itertuples()
    return sorted(reports, key=lambda report: (_severity(report.status), -report.Index))


def _severity(status: str) -> int:
    return {"ok": 0, NOT_CHECKED: 1}.get(status, 2)


def _text_columns(reports: list[Any], row_count: int) -> Columns:
    columns = {name: np.full(row_count, "", object) for name in [*_TEXT_OF_FIRST_FAILURE, *_TEXT_OF_ANY_WORKER]}
    for report in reports:
        for name in _TEXT_OF_FIRST_FAILURE:
            columns[name][report.row] = getattr(report, name)
        for name in _TEXT_OF_ANY_WORKER:
            if getattr(report, name):
                columns[name][report.row] = getattr(report, name)
    return columns


def _metric_columns(reports: list[Any], row_count: int) -> Columns:
    columns: Columns = {}
    for report in reports:
        for name, value in json.loads(report.metrics or "{}").items():
            column = columns.setdefault(f"metric_{name}", np.full(row_count, np.nan))
            column[report.row] = value
    return columns


def disturbances(outcomes: pd.DataFrame, device: str) -> dict[str, str]:
    """Return, by case, the reason why none of its verdicts can be trusted. Of several reasons, the last is given."""
    if outcomes.worker.nunique() == 1:
        return dict.fromkeys(outcomes["case"], "not evidence: one worker gives no interval; use the quick preset")
    reasons = {}
    for row in outcomes[outcomes.unsettled.eq(True)].itertuples():
        reasons[row.case] = f"{row.variant} has no steady time, since {row.timing_note}"
    for case, rows in _flagged_by_several_workers(outcomes, "gpu_throttled").items():
        clock = f"{rows.gpu_mhz.median():.0f} MHz ({rows.gpu_limits.iloc[0]})"
        reasons[case] = f"the card was throttled to {clock}: let it cool, or lock its clock lower"
    for case, rows in _flagged_by_several_workers(outcomes, "gpu_busy").items():
        reasons[case] = f"other processes kept the card busy {rows.other_gpu.mean():.0%} of the time: stop them"
    outcomes = outcomes.assign(load_matters=outcomes.busy.eq(True) & ~outcomes.lost_time_known.eq(True))
    for case, rows in _flagged_by_several_workers(outcomes, "load_matters").items():
        cores = outcomes.other_cpu[outcomes.load_matters].mean()  # of all cases, so that they share one sentence
        reasons[case] = f"other processes used {cores:.1f} cores{_harm_and_remedy(rows, device)}"
    return reasons


def _harm_and_remedy(rows: pd.DataFrame, device: str) -> str:
    """Say why other processes mattered to a case. Calls that keep to one thread can be timed beside them."""
    if device != "cpu":
        return ", which left none to launch the work: stop them"
    if rows.threads.max() > 1:
        return ", which changes the times of threaded calls: stop them, or give threads=1"
    return ", which changes the times of calls that wait, or that have threads of their own: stop them"


def _flagged_by_several_workers(outcomes: pd.DataFrame, flag: str) -> dict[Any, pd.DataFrame]:
    """Return the flagged outcomes by case, for the cases in which more than one worker raised the flag.

    One disturbed worker only widens the interval, but several can agree on a false result.
    """
    if not outcomes[flag].any():
        return {}
    flagged = outcomes[outcomes[flag].eq(True)]
    return {case: rows for case, rows in flagged.groupby("case") if rows.worker.nunique() > 1}
