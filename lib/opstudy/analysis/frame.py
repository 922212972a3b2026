"""The one frame of comparisons, which has a row for each case, variant and rival. The rival is in the column `over`."""

import functools
import itertools
import json
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis.intervals import BAND, allowing_gaps, columns, margin, verdicts
from opstudy.analysis.provenance import Provenance
from opstudy.analysis.timings import Timings, spread
from opstudy.spec import CONTROL, NOT_CHECKED

FAULTS = ("wrong", "error", "crashed", "timeout", "flagged")
JUDGED = ("ok", NOT_CHECKED)  # the statuses that get a verdict
CLOSE_CALL = 1.2  # about the most that placement moved a ratio in calibration
HOST_IS_THE_LIMIT = "more samples cannot help, since the machine’s own speed moves this ratio"
_WIDE = 1.5  # an interval that reaches further above its speed-up is worth more workers
_SAMPLING_SHARE = 0.5  # of an interval, below which even endless samples would narrow it by under 14%
_LAUNCH_BOUND_SHARE = 0.5  # of a caller's wait, below which the device is mostly idle
_SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
_MEDIANS = ["threads", "prepare_seconds", "first_call_seconds", "peak_bytes", "bytes", "copy_seconds", "other_cpu"]
# Compiling is given at its slowest, since later workers find the compiler's cache on disk.
_LARGEST = ["max_error", "compile_seconds", "graph_breaks", "recompiles"]
_FLAGS = ["busy", "records_graph", "ran_eagerly"]
_WORST_LAST = {"ok": 0, NOT_CHECKED: 1}

Columns = dict[str, Any]


def machine_is_the_limit(threads: int) -> str:
    """Return the advice for an interval that more samples cannot narrow, with the remedy for this thread count."""
    remedy = "threads=1, or pinned cores" if threads > 1 else "pinned cores, or a quieter machine"
    return f"{HOST_IS_THE_LIMIT}: use {remedy}"


class Comparisons:
    """One experiment's part of the frame. A rival's rows are worked out when they are first asked for."""

    def __init__(self, samples: pd.DataFrame, outcomes: pd.DataFrame, provenance: Provenance, **labels: str) -> None:
        self._names = [*provenance.variants, CONTROL]
        places = {key: row for row, key in enumerate(itertools.product(provenance.cases, self._names))}
        samples, outcomes = (_numbered(table, places) for table in (samples, outcomes))
        own: Columns = {key: np.array([row[i] for row in places], object) for i, key in enumerate(["case", "variant"])}
        own |= _reports(outcomes, len(places))
        # A variant that is merely wrong keeps its time. The samples of one that failed in another way mean nothing.
        is_timed = np.isin(own["status"], [*JUDGED, "wrong"]) | (own["variant"] == CONTROL)
        timed = samples[is_timed[samples.row]]
        own["first_stage"] = provenance.workers if provenance.more_workers else 0
        timings = functools.partial(Timings, timed, len(places), own["first_stage"])
        self._clock = timings()
        self._device = timings("device_seconds") if samples.device_seconds.notna().any() else None
        # A host can keep virtual cores near each other, or far apart, for a whole run. No sample then shows it.
        is_threaded = (own["threads"] > 1).reshape(-1, len(self._names)).any(1).repeat(len(self._names))
        own["on_virtual_cores"] = is_threaded & (provenance.virtual_machine and provenance.device == "cpu")
        reasons = _disturbances(outcomes)
        self._disturbed = np.array([reasons.get(case, "") for case in own["case"]], object)

        times = self._clock.seconds(own["on_virtual_cores"])
        on_device = self._device.seconds(False) if self._device else dict.fromkeys(times, np.nan)
        self._own: Columns = labels | own | times | {f"device_{name}": values for name, values in on_device.items()}
        self._own |= {
            "worker_seconds": list(self._clock.workers),
            "workers": np.isfinite(self._clock.workers).sum(1),
            "page_faults": samples.groupby("row").page_faults.median().reindex(range(len(places))).to_numpy(),
            "bytes_per_second": own["bytes"] / times["seconds"],
            "bytes_per_second_low": own["bytes"] / times["seconds_high"],
            "bytes_per_second_high": own["bytes"] / times["seconds_low"],
            "copy_bytes_per_second": own["bytes"] / own["copy_seconds"],
            "launch_bound": on_device["seconds"] < _LAUNCH_BOUND_SHARE * times["seconds"],
        }
        self.over = functools.cache(self._over)

    def _over(self, rival: str) -> pd.DataFrame:
        rivals, on_virtual_cores = self._row_of(rival), self._own["on_virtual_cores"]
        found = self._judged(self._clock, rivals, on_virtual_cores)
        on_device = self._judged(self._device, rivals, False) if self._device else {"verdict": None}
        found |= {f"device_{name}": on_device.get(name, np.nan) for name in [*_SPEEDUP, "verdict"]}
        found |= {f"over_{name}": self._own[name][rivals] for name in ("status", "message", "seconds")}
        # The allowance for placement shrinks to nothing near a tie, though two functions that tie can differ in kind.
        is_close = np.abs(np.log(found["speedup"])) < np.log(CLOSE_CALL)
        found["may_move"] = on_virtual_cores & is_close & np.isin(found["verdict"], ["faster", "slower", "same"])
        rows = pd.DataFrame(self._own | found | {"over": rival})
        return rows[self._own["variant"] != CONTROL].reset_index(drop=True)

    def _row_of(self, name: str) -> np.ndarray:
        """For each row, the row of this variant in the same case."""
        return np.arange(len(self._disturbed)) // len(self._names) * len(self._names) + self._names.index(name)

    def _judged(self, clock: Timings, rivals: np.ndarray, on_virtual_cores: Any) -> Columns:
        found = clock.speedups(rivals, on_virtual_cores)
        is_rival = (rivals == np.arange(len(rivals))) & np.isfinite(found["speedup"])
        found |= {name: np.where(is_rival, 1.0, found[name]) for name in _SPEEDUP}
        speedup, low, high = (found[name] for name in _SPEEDUP)

        over_baseline = clock.speedups(self._row_of(self._names[0]), False)
        control, least, most = (over_baseline[f"in_run{end}"][self._row_of(CONTROL)] for end in ("", "_low", "_high"))
        # If the baseline clearly differs from itself, any ratio may be off by as much.
        bias = np.where((least > 1) | (most < 1), np.maximum(control, 1 / control), 1)
        bias_could_explain = (bias > BAND) & (low <= BAND * bias) & (high >= 1 / (BAND * bias))
        warning = np.char.mod("the baseline timed against itself gave %.2f×: run again on a quieter machine", control)
        control_failed = (least > BAND) | (most < 1 / BAND)
        withheld = np.where((self._disturbed == "") & control_failed, warning, self._disturbed)

        is_judged = np.isin(self._own["status"], JUDGED)
        has_verdict = is_judged & is_judged[rivals] & np.isfinite(speedup)
        verdict = np.where((withheld != "") | bias_could_explain, "unclear", verdicts(low, high))
        verdict = np.where(has_verdict, np.where(is_rival, "baseline", verdict), np.array(None))
        # The rest of an interval is what will differ in the next run, which more workers do not average away.
        can_narrow = np.log(found["in_run_high"] / speedup) > _SAMPLING_SHARE * np.log(high / speedup)
        is_near_band = high / low < BAND
        cannot_narrow = np.where(self._own["threads"] > 1, machine_is_the_limit(2), machine_is_the_limit(1))
        remedies: list[tuple[Any, Any]] = [
            (~has_verdict, ""),
            ((withheld != "") | (verdict != "unclear"), withheld),
            (bias_could_explain, warning),
            (is_near_band, "the difference is close to 5%, so either will do"),
            (~can_narrow, cannot_narrow),
        ]
        too_wide = "the interval is too wide to tell: give budget= some seconds, or use the full preset"
        can_narrow &= has_verdict & (withheld == "") & ~is_rival
        return found | {
            "verdict": verdict,
            "advice": np.select([applies for applies, _ in remedies], [text for _, text in remedies], too_wide),
            "is_evidence": has_verdict & (withheld == ""),
            "reason_withheld": withheld,
            "can_narrow": can_narrow,
            "is_open": can_narrow & ((verdict == "unclear") & ~is_near_band | (high / speedup > _WIDE)),
            "control": control,
            "bias": bias,
        }


def _numbered(table: pd.DataFrame, places: dict[tuple[str, str], int]) -> pd.DataFrame:
    """With the `row` of the frame that each of its rows belongs to."""
    rows = np.array(
        [places.get(key, -1) for key in zip(*(table[c].tolist() for c in ("case", "variant")), strict=True)]
    )
    return table.assign(row=rows.astype(int))[rows >= 0]


@allowing_gaps()
def _reports(outcomes: pd.DataFrame, count: int) -> Columns:
    """What the workers reported of each row. Its first failure is its status."""
    figures = {name: spread(outcomes, count, ["worker"], name) for name in [*_MEDIANS, *_LARGEST, *_FLAGS]}
    found = {name: np.nanmedian(figures[name], 1) for name in _MEDIANS}
    found |= {name: np.nanmax(figures[name], 1) for name in _LARGEST}
    found |= {name: (figures[name] == 1).any(1) for name in _FLAGS}
    deciding, first = ["status", "message", "checked_against", "traceback"], ["fallback", "graph_break_reasons"]
    found |= {name: np.full(count, "", object) for name in [*deciding, *first]}
    reports = list(outcomes[["row", "metrics", *deciding, *first]].itertuples())
    for report in sorted(reports, key=lambda each: (_WORST_LAST.get(each.status, 2), -each.Index)):
        for name in [*deciding, *(name for name in first if getattr(report, name))]:
            found[name][report.row] = getattr(report, name)
        for name, value in json.loads(report.metrics or "{}").items():
            found.setdefault(f"metric_{name}", np.full(count, np.nan))[report.row] = value
    return found


def _disturbances(outcomes: pd.DataFrame) -> dict[str, str]:
    """Why no verdict on a case can be trusted. One disturbed worker widens the interval; several can agree falsely."""

    def repeatedly(flag: str) -> list[tuple[Any, pd.DataFrame]]:
        by_case = outcomes[outcomes[flag].eq(True)].groupby("case") if outcomes[flag].any() else []
        return [(case, rows) for case, rows in by_case if rows.worker.nunique() > 1]

    if outcomes.worker.nunique() == 1:
        return dict.fromkeys(outcomes["case"], "not evidence: one worker gives no interval; use the quick preset")
    reasons = {}
    for case, rows in repeatedly("gpu_throttled"):
        clock = f"{rows.gpu_mhz.median():.0f} MHz ({rows.gpu_limits.iloc[0]})"
        reasons[case] = f"the card was throttled to {clock}: let it cool, or lock its clock lower"
    for case, rows in repeatedly("gpu_busy"):
        reasons[case] = f"other processes kept the card busy {rows.other_gpu.mean():.0%} of the time: stop them"
    for case, rows in repeatedly("busy"):
        reasons[case] = f"other processes used {rows.other_cpu.mean():.1f} cores: stop them, or ask for fewer threads"
    return reasons


def mean(rows: pd.DataFrame) -> dict[str, Any]:
    """The geometric mean of one variant's speed-ups over one rival. It is taken within each worker."""
    found = {"cases": len(rows)}
    if len(rows) < 2:
        row = rows.iloc[0] if len(rows) else {"verdict": None, "advice": "", "is_evidence": False}
        return found | {name: row.get(name, np.nan) for name in [*_SPEEDUP, "verdict", "advice", "is_evidence"]}
    # The machine's pace is common to the cases, so their drifts add up, or cancel, as the ratios do.
    allowances = rows.drift.mean(), rows.placement.mean()
    half_width = margin(by_worker(rows.worker_speedups), None, *allowances, rows.first_stage.max())
    speedup = columns("speedup", np.log(rows.speedup).mean(), half_width)
    withheld = rows.reason_withheld.max()
    verdict = "unclear" if withheld else verdicts(speedup["speedup_low"], speedup["speedup_high"]).item()
    verdict = "baseline" if rows.variant.equals(rows.over) else verdict
    return found | speedup | {"verdict": verdict, "advice": withheld, "is_evidence": not withheld}


@allowing_gaps()
def by_worker(logs: Any) -> np.ndarray:
    """Each worker's mean over some rows, or NaN if it lacks one. They are centred on the mean of all that was timed."""
    workers = min(map(len, logs))
    shared = np.mean([each[:workers] for each in logs], axis=0)
    return shared - np.nanmean(shared) + np.mean([np.nanmean(each) for each in logs])


@allowing_gaps()
def with_scaling(rows: pd.DataFrame) -> pd.DataFrame:
    """In a sweep of thread counts, add each variant's speed-up over itself on that input at the fewest threads."""
    cases = [json.loads(case) for case in rows["case"]]
    threads = pd.Series([case.pop("threads") for case in cases], rows.index)
    fewest = rows.loc[
        threads.groupby([pd.Series(map(json.dumps, cases), rows.index), rows.variant]).transform("idxmin")
    ]
    placement = (rows.on_virtual_cores.to_numpy() | fewest.on_virtual_cores.to_numpy()) & (fewest.index != rows.index)
    half_width = margin(np.stack(fewest.worker_seconds) - np.stack(rows.worker_seconds), placement=placement)
    return rows.assign(**columns("scaling", np.log(fewest.seconds.to_numpy() / rows.seconds), half_width))
