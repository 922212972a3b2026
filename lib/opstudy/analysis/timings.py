"""From timed blocks to one time for each case and variant. Every speed-up is the ratio of two such times.

The samples are reduced in four steps, and are log seconds throughout:

1. A *block* is a timed run of calls. In a *round*, the variants of one process time a block each.
2. A *pass* is one visit of a worker to a case. Its time is the median of its blocks.
3. A *stretch* is `PASSES_PER_STRETCH` consecutive passes. Its time is the median of its passes. Shorter stretches are
   too alike, and made intervals that were too narrow.
4. A worker's time is the mean of its stretches, and the variant's time is the mean of its workers.

Variants that ran side by side met the same changes in the machine's speed. That common *pace* is taken out of each
round and each pass before any median is taken. So a ratio of two times is as precise as a ratio within rounds.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis.intervals import Estimates, allowing_gaps, drift, margin, with_shared_caches
from opstudy.spec import PASSES_PER_STRETCH

_PROCESS = ["case", "worker", "group"]  # the blocks that share these columns ran side by side


@dataclass(frozen=True)
class Speedups:
    """Each row's speed-up over its rival."""

    estimates: Estimates
    in_this_run: Estimates  # without the allowances for what will differ in the next run
    # A mean over cases needs the rest.
    worker_logs: np.ndarray  # [row, worker]
    drift: np.ndarray
    placement: np.ndarray


class Timings:
    """An experiment's times on one clock, in arrays whose first axis is a row of the frame."""

    @allowing_gaps()
    def __init__(self, samples: pd.DataFrame, row_count: int, initial_workers: int, clock: str = "seconds") -> None:
        """Reduce the samples' column `clock`. Each sample has the `row` of the frame that it belongs to."""
        passes = _with_usual_pace(_passes(_blocks(samples, clock)))
        stretches = passes.groupby(["row", "worker", "stretch"], as_index=False)[["log", "paced", "group"]].median()

        self._initial_workers = initial_workers
        self._passes = as_array(passes, "log", row_count, ["worker", "pass_number"])
        self._stretches = as_array(stretches, "log", row_count, ["worker", "stretch"])
        self._paced_stretches = as_array(stretches, "paced", row_count, ["worker", "stretch"])
        self._groups = as_array(stretches, "group", row_count, ["worker", "stretch"])
        self.worker_logs = np.nanmean(self._paced_stretches, -1)  # [row, worker]
        self._logs = np.nanmean(self.worker_logs, -1)

    def seconds(self, depends_on_placement: Any, shares_caches: Any = False) -> Estimates:
        """Return each row's time. All of its spread between passes counts as drift."""
        passes = _join_workers(self._passes)
        drifts = with_shared_caches(drift(passes, paces=passes), shares_caches)
        half_width = margin(self.worker_logs, self._stretches, drifts, depends_on_placement, self._initial_workers)
        return Estimates.from_logs(self._logs, half_width)

    def speedups(self, rivals: np.ndarray, depends_on_placement: Any, shares_caches: Any = False) -> Speedups:
        """Return each row's speed-up over the row that `rivals` gives for it."""
        logs = self._logs[rivals] - self._logs
        worker_logs = self.worker_logs[rivals] - self.worker_logs

        # Passes in two processes did not run side by side, so there each worker gives only one value.
        shared_a_process = (self._groups[rivals] == self._groups).any(-1, keepdims=True)
        stretches = np.where(shared_a_process, self._paced_stretches[rivals] - self._paced_stretches, np.nan)
        variant_passes = _join_workers(np.where(shared_a_process, self._passes, np.nan))
        rival_passes = _join_workers(self._passes[rivals])

        drifts = drift(rival_passes - variant_passes, paces=rival_passes + variant_passes)
        drifts = with_shared_caches(drifts, shares_caches)
        # Placement moves what the slower of the two takes beyond the faster. The rest may be common work.
        placement = np.where(depends_on_placement, 1 - np.exp(-np.abs(logs)), 0)
        half_width = margin(worker_logs, stretches, drifts, placement, self._initial_workers)
        half_width_in_this_run = margin(worker_logs, stretches, 0, 0, self._initial_workers)
        return Speedups(
            estimates=Estimates.from_logs(logs, half_width),
            in_this_run=Estimates.from_logs(logs, half_width_in_this_run),
            worker_logs=worker_logs,
            drift=drifts,
            placement=placement,
        )


def as_array(table: pd.DataFrame, column: str, row_count: int, axes: list[str]) -> np.ndarray:
    """Return a column as an array that is indexed by `row` and then by `axes`. It is NaN where the table has no row."""
    positions = tuple(table[axis].to_numpy(int) for axis in ["row", *axes])
    lengths = [position.max(initial=0) + 1 for position in positions[1:]]
    array = np.full([row_count, *lengths], np.nan)
    array[positions] = table[column].to_numpy(float)
    return array


def _blocks(samples: pd.DataFrame, clock: str) -> pd.DataFrame:
    """Return the blocks that count, each with its `log` seconds. All the columns are numbers, which group faster."""
    counts = (samples[clock] > 0).to_numpy() & ~samples.discarded.to_numpy(bool)
    columns = {name: samples[name].to_numpy()[counts] for name in ("row", "worker", "group", "round")}
    columns["case"] = pd.factorize(samples["case"])[0][counts]
    columns["pass_number"] = np.nan_to_num(samples.pass_number.to_numpy(float))[counts].astype(int)
    seconds = samples[clock].to_numpy(float)[counts]
    lost_seconds = np.nan_to_num(samples.lost_seconds.to_numpy(float))[counts]
    columns["log"] = np.log(seconds - lost_seconds)
    return pd.DataFrame(columns)


def _passes(blocks: pd.DataFrame) -> pd.DataFrame:
    """Return each pass's median block, after the pace of each round has been taken out."""
    pace, took_every_round = _pace(blocks, within=[*_PROCESS, "pass_number"], turn="round")
    # A slow call sits out rounds. The few that it joins are those that it disturbs, so their pace does not apply to it.
    paced_blocks = blocks.assign(log=blocks.log - pace.where(took_every_round, 0))
    return paced_blocks.groupby([*_PROCESS, "row", "pass_number"], as_index=False).log.median()


def _with_usual_pace(passes: pd.DataFrame) -> pd.DataFrame:
    """Add each pass's `stretch`, and as `paced`, its time at the usual pace of its process.

    The usual pace is the mean of the stretches' median paces.
    """
    pace, took_every_pass = _pace(passes, within=_PROCESS, turn="pass_number")
    passes = passes.assign(pace=pace.where(took_every_pass), stretch=passes.pass_number // PASSES_PER_STRETCH)
    passes["stretch_pace"] = passes.groupby([*_PROCESS, "stretch"]).pace.transform("median").where(took_every_pass)
    usual_pace = passes.groupby(_PROCESS).stretch_pace.transform("mean").fillna(0)
    passes["paced"] = passes.log - pace + usual_pace
    return passes


def _pace(table: pd.DataFrame, within: list[str], turn: str) -> tuple[pd.Series, pd.Series]:
    """Return how much slower than usual each entry's turn was, and whether the entry's variant took every turn.

    A turn is a round or a pass. Its pace is the median lag of the variants that took every turn.
    """
    variant_logs = table.groupby([*within, "row"]).log
    took_every_turn = variant_logs.transform("size") == table.groupby(within)[turn].transform("nunique")
    lag = (table.log - variant_logs.transform("median")).where(took_every_turn)
    pace = table.assign(lag=lag).groupby([*within, turn]).lag.transform("median").fillna(0)
    return pace, took_every_turn


def _join_workers(passes: np.ndarray) -> np.ndarray:
    """Put all the workers' passes on one axis."""
    row_count, worker_count, pass_count = passes.shape
    return passes.reshape(row_count, worker_count * pass_count)
