"""The one frame of comparisons, which has a row for each case, variant and rival. The rival is in the column `over`.

Where a new column goes:

- one that workers report, such as `peak_bytes`: a list in `outcomes.py`;
- a statistic of the timed blocks: a method of `timings.Timings`, called from one of the next two places;
- one that describes a variant alone, such as `bytes_per_second`: `Comparisons._variant_columns`;
- one that depends on the rival, such as `speedup`: `Comparisons._rival_columns`.

To make it public, name it in `results._SUMMARY` and in docs/api.md.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis.evidence import Control, Evidence
from opstudy.analysis.intervals import Columns, Estimates, allowing_gaps, margin, verdicts
from opstudy.analysis.outcomes import disturbances, reported_columns
from opstudy.analysis.provenance import Provenance
from opstudy.analysis.timings import Timings
from opstudy.spec import CONTROL, JUDGED

FAULTS = ("wrong", "error", "crashed", "timeout", "flagged")
CLOSE_CALL = 1.2  # about the most that placement moved a ratio in calibration
_OWN_CACHE_BYTES = 2**20
_LAUNCH_BOUND_SHARE = 0.5  # of a caller's wait, below which the device is mostly idle


class _Grid:
    """The order of the rows: case by case, with a row for each variant and then one for the control."""

    def __init__(self, cases: Sequence[str], variants: Sequence[str]) -> None:
        self._names = [*variants, CONTROL]
        self._rows = {key: row for row, key in enumerate(itertools.product(cases, self._names))}
        self.row_count = len(self._rows)
        self.cases = np.array([case for case, _ in self._rows], object)
        self.variants = np.array([variant for _, variant in self._rows], object)

    def numbered(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the entries of a stored table that belong to a row, each with the number of that `row`."""
        keys = zip(table["case"].tolist(), table["variant"].tolist(), strict=True)
        rows = np.array([self._rows.get(key, -1) for key in keys], int)
        return table.assign(row=rows)[rows >= 0]

    def rows_of(self, variant: str) -> np.ndarray:
        """Return, for each row, the row of this variant in the same case."""
        case_numbers = np.arange(self.row_count) // len(self._names)
        return case_numbers * len(self._names) + self._names.index(variant)

    def any_in_case(self, flags: np.ndarray) -> np.ndarray:
        """Return, for each row, whether any row of its case has the flag."""
        return flags.reshape(-1, len(self._names)).any(1).repeat(len(self._names))


@dataclass(frozen=True)
class _Clock:
    """The times that a caller waited, or those that the device took."""

    timings: Timings
    control: Control
    depends_on_placement: np.ndarray | bool


class Comparisons:
    """One experiment's part of the frame. A rival's rows are worked out when they are first asked for."""

    def __init__(self, samples: pd.DataFrame, outcomes: pd.DataFrame, provenance: Provenance, **labels: str) -> None:
        self._provenance = provenance
        self._grid = _Grid(provenance.cases, list(provenance.variants))
        samples = self._grid.numbered(samples)
        outcomes = self._grid.numbered(outcomes)
        self._reported = reported_columns(outcomes, self._grid.row_count)

        reasons = disturbances(outcomes, provenance.device) if provenance.timed else {}
        self._disturbance = np.array([reasons.get(case, "") for case in self._grid.cases], object)
        self._on_virtual_cores = self._find_virtual_cores()
        self._shares_caches = self._find_shared_caches()
        self._wall_clock = self._read_clock(samples, "seconds", self._on_virtual_cores)
        self._device_clock = None
        if samples.device_seconds.notna().any():
            self._device_clock = self._read_clock(samples, "device_seconds", depends_on_placement=False)

        self._columns = labels | self._variant_columns(samples)
        self._rows_by_rival: dict[str, pd.DataFrame] = {}

    def over(self, rival: str) -> pd.DataFrame:
        """Return a row for each case and variant, set against this rival."""
        if rival not in self._rows_by_rival:
            rows = pd.DataFrame(self._columns | self._rival_columns(rival))
            self._rows_by_rival[rival] = rows[self._grid.variants != CONTROL].reset_index(drop=True)
        return self._rows_by_rival[rival]

    def _find_virtual_cores(self) -> np.ndarray:
        """Return whether each row's case ran on several cores of a virtual machine.

        A host can keep virtual cores near each other, or far apart, for a whole run. No sample then shows it.
        """
        is_virtual_cpu = self._provenance.virtual_machine and self._provenance.device == "cpu"
        return self._grid.any_in_case(self._reported["threads"] > 1) & is_virtual_cpu

    def _find_shared_caches(self) -> np.ndarray:
        """Return whether each row's case has more data than a core's own cache holds, while others used the rest."""
        is_large = np.fmax(self._reported["bytes"], self._reported["peak_bytes"]) > _OWN_CACHE_BYTES
        return self._grid.any_in_case(is_large & self._reported["shared_caches"]) & (self._provenance.device == "cpu")

    def _read_clock(self, samples: pd.DataFrame, column: str, depends_on_placement: np.ndarray | bool) -> _Clock:
        # A variant that is merely wrong keeps its time. The samples of one that failed in another way mean nothing.
        keeps_time = np.isin(self._reported["status"], [*JUDGED, "wrong"]) | (self._grid.variants == CONTROL)
        timings = Timings(samples[keeps_time[samples.row]], self._grid.row_count, self._initial_workers, column)

        baseline_rows = self._grid.rows_of(next(iter(self._provenance.variants)))
        ratios = timings.speedups(baseline_rows, depends_on_placement=False).in_this_run
        control_rows = self._grid.rows_of(CONTROL)
        control = Control(Estimates(ratios.value[control_rows], ratios.low[control_rows], ratios.high[control_rows]))
        return _Clock(timings, control, depends_on_placement)

    @property
    def _initial_workers(self) -> int:
        """The number of workers after which the run chose whether to add extra ones, or 0 if it had no such choice."""
        return self._provenance.workers if self._provenance.more_workers else 0

    def _variant_columns(self, samples: pd.DataFrame) -> Columns:
        """Return the columns that are the same whatever the rival."""
        row_count = self._grid.row_count
        seconds = self._wall_clock.timings.seconds(self._on_virtual_cores, self._shares_caches)
        device_seconds = Estimates.missing(row_count)
        if self._device_clock:
            device_seconds = self._device_clock.timings.seconds(depends_on_placement=False)
        worker_logs = self._wall_clock.timings.worker_logs
        kept = samples[~samples.discarded.to_numpy(bool)]
        bytes_moved = self._reported["bytes"]
        return {
            "case": self._grid.cases,
            "variant": self._grid.variants,
            **self._reported,
            "initial_workers": self._initial_workers,
            "on_virtual_cores": self._on_virtual_cores,
            **seconds.columns("seconds"),
            **device_seconds.columns("device_seconds"),
            "worker_log_seconds": list(worker_logs),
            "workers": np.isfinite(worker_logs).sum(1),
            "page_faults": kept.groupby("row").page_faults.median().reindex(range(row_count)).to_numpy(),
            "bytes_per_second": bytes_moved / seconds.value,
            "bytes_per_second_low": bytes_moved / seconds.high,
            "bytes_per_second_high": bytes_moved / seconds.low,
            "copy_bytes_per_second": bytes_moved / self._reported["copy_seconds"],
            "launch_bound": device_seconds.value < _LAUNCH_BOUND_SHARE * seconds.value,
        }

    def _rival_columns(self, rival: str) -> Columns:
        """Return the columns that set each variant against this rival."""
        rival_rows = self._grid.rows_of(rival)
        evidence = self._evidence(self._wall_clock, rival_rows)
        return {
            **evidence.speedup.columns("speedup"),
            "worker_log_speedups": list(evidence.speedups.worker_logs),
            "drift": evidence.speedups.drift,
            "placement": evidence.speedups.placement,
            "verdict": evidence.verdict,
            "advice": _advice(evidence, self._reported["threads"], self._shares_caches),
            "is_evidence": evidence.is_trusted,
            "reason_withheld": evidence.reason_withheld,
            "can_narrow": evidence.can_narrow,
            "is_open": evidence.is_open,
            "control": evidence.control.ratio.value,
            "bias": evidence.control.bias,
            **self._device_columns(rival_rows),
            "over_status": self._columns["status"][rival_rows],
            "over_message": self._columns["message"][rival_rows],
            "over_seconds": self._columns["seconds"][rival_rows],
            "may_move": self._on_virtual_cores & _is_close_call(evidence),
            "over": rival,
        }

    def _device_columns(self, rival_rows: np.ndarray) -> Columns:
        if not self._device_clock:
            return Estimates.missing(self._grid.row_count).columns("device_speedup") | {"device_verdict": None}
        evidence = self._evidence(self._device_clock, rival_rows)
        return evidence.speedup.columns("device_speedup") | {"device_verdict": evidence.verdict}

    def _evidence(self, clock: _Clock, rival_rows: np.ndarray) -> Evidence:
        is_judged = np.isin(self._reported["status"], JUDGED)
        return Evidence(
            speedups=clock.timings.speedups(rival_rows, clock.depends_on_placement, self._shares_caches),
            control=clock.control,
            disturbance=self._disturbance,
            statuses_allow_verdict=is_judged & is_judged[rival_rows],
            is_rival=rival_rows == np.arange(self._grid.row_count),
        )


def _is_close_call(evidence: Evidence) -> np.ndarray:
    """Return whether each verdict is clear, but near enough to a tie that the placement of cores could change it.

    The allowance for placement shrinks to nothing near a tie, though two functions that tie can differ in kind.
    """
    is_close = np.abs(np.log(evidence.speedup.value)) < np.log(CLOSE_CALL)
    return is_close & np.isin(evidence.verdict, ["faster", "slower", "same"])


def _advice(evidence: Evidence, threads: np.ndarray, shares_caches: np.ndarray) -> np.ndarray:
    """Return what to do about each verdict that is withheld or unclear. The first entry that applies is used."""
    entries: list[tuple[np.ndarray, Any]] = [
        (~evidence.has_verdict, ""),
        (evidence.is_withheld, evidence.reason_withheld),
        (evidence.verdict != "unclear", ""),
        (evidence.bias_could_explain, evidence.control.warning),
        (shares_caches, "other processes competed for the cache that this case’s data needs: stop them"),
        (evidence.is_narrow, "the difference is close to 5%, so either will do"),
        (~evidence.can_narrow, np.array([machine_is_the_limit(count) for count in threads], object)),
    ]
    otherwise = "the interval is too wide to tell: give budget= some seconds, or use the full preset"
    return np.select([applies for applies, _ in entries], [advice for _, advice in entries], otherwise)


def machine_is_the_limit(threads: int) -> str:
    """Return the advice for an interval that more samples cannot narrow, with the remedy for this thread count."""
    remedy = "threads=1, or pinned cores" if threads > 1 else "pinned cores, or a quieter machine"
    return f"more samples cannot help, since the machine’s own speed moves this ratio: use {remedy}"


def mean(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the geometric mean of one variant's speed-ups over one rival, with its interval and verdict."""
    if len(rows) == 0:
        no_speedup = {"speedup": np.nan, "speedup_low": np.nan, "speedup_high": np.nan}
        return {"cases": 0, **no_speedup, "verdict": None, "advice": "", "is_evidence": False}
    if len(rows) == 1:
        names = ["speedup", "speedup_low", "speedup_high", "verdict", "advice", "is_evidence"]
        row = rows.iloc[0]
        return {"cases": 1} | {name: row[name] for name in names}

    # The mean is taken within each worker. The machine's pace is common to the cases, so their drifts add up, or
    # cancel, as the ratios do.
    worker_logs = mean_by_worker(rows.worker_log_speedups)
    half_width = margin(worker_logs, None, rows.drift.mean(), rows.placement.mean(), rows.initial_workers.max())
    speedup = Estimates.from_logs(np.log(rows.speedup).mean(), half_width)
    reason_withheld = rows.reason_withheld.max()  # any that is not empty
    if rows.variant.equals(rows.over):
        verdict = "baseline"
    elif reason_withheld:
        verdict = "unclear"
    else:
        verdict = verdicts(speedup.low, speedup.high).item()
    return {
        "cases": len(rows),
        **speedup.columns("speedup"),
        "verdict": verdict,
        "advice": reason_withheld,
        "is_evidence": not reason_withheld,
    }


@allowing_gaps()
def mean_by_worker(logs_by_row: Any) -> np.ndarray:
    """Return each worker's mean over some rows, or NaN for a worker that lacks one of them.

    The means are shifted so that they are centred on the mean of all that was timed, extra workers included.
    """
    worker_count = min(len(logs) for logs in logs_by_row)
    means = np.mean([logs[:worker_count] for logs in logs_by_row], axis=0)
    overall_mean = np.mean([np.nanmean(logs) for logs in logs_by_row])
    return means - np.nanmean(means) + overall_mean


@allowing_gaps()
def with_scaling(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `scaling` to a sweep of thread counts: each variant's speed-up over itself at the fewest threads."""
    fewest = _at_fewest_threads(rows)
    on_virtual_cores = rows.on_virtual_cores.to_numpy() | fewest.on_virtual_cores.to_numpy()
    is_another_row = fewest.index != rows.index
    worker_logs = np.stack(fewest.worker_log_seconds) - np.stack(rows.worker_log_seconds)
    half_width = margin(worker_logs, placement=on_virtual_cores & is_another_row)
    scaling = Estimates.from_logs(np.log(fewest.seconds.to_numpy() / rows.seconds), half_width)
    return rows.assign(**scaling.columns("scaling"))


def _at_fewest_threads(rows: pd.DataFrame) -> pd.DataFrame:
    """Return, for each row, the row of the same variant and input that has the fewest threads."""
    cases = [json.loads(case) for case in rows["case"]]
    threads = pd.Series([case.pop("threads") for case in cases], rows.index)
    inputs = pd.Series([json.dumps(case) for case in cases], rows.index)
    return rows.loc[threads.groupby([inputs, rows.variant]).transform("idxmin")]
