"""From timed blocks to one time for each case and variant. Every speed-up is the ratio of two such times."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis.intervals import allowing_gaps, columns, drift, margin

_STRETCH = 4  # passes that give one value. Shorter stretches are too alike, and made intervals that were too narrow
_PROCESS = ["case", "worker", "group"]


class Timings:
    """Log seconds, in arrays whose axes are a row of the frame, a worker, and then a pass or a stretch of passes.

    Variants that ran side by side met the same changes in the machine's speed. That common pace is taken out of each
    round and each pass before any median is taken. So a ratio of two times is as precise as a ratio within rounds.
    """

    @allowing_gaps()
    def __init__(self, samples: pd.DataFrame, count: int, first_stage: int, clock: str = "seconds") -> None:
        """Each sample has the `row` that it belongs to, of `count` rows."""
        self._margin = functools.partial(margin, first_stage=first_stage)
        kept = (samples[clock] > 0).to_numpy() & ~samples.discarded.to_numpy(bool)
        keys = {key: samples[key].to_numpy()[kept] for key in ("row", "worker", "group", "round")}
        keys["case"] = pd.factorize(samples["case"])[0][kept]
        keys["number"] = np.nan_to_num(samples.pass_number.to_numpy(float))[kept].astype(int)
        blocks = pd.DataFrame(keys | {"log": np.log(samples[clock].to_numpy(float)[kept])})
        # A slow call sits out rounds. The few that it joins are those that it disturbs, so their pace is not its own.
        pace, took_every_turn = _pace(blocks, [*_PROCESS, "number"], "round")
        blocks["log"] -= pace * took_every_turn
        passes = blocks.groupby([*_PROCESS, "row", "number"], as_index=False).log.median()
        pace, took_every_turn = _pace(passes, _PROCESS, "number")
        passes = passes.assign(pace=pace.where(took_every_turn), stretch=passes.number // _STRETCH)
        # Each pass is brought to the process's usual pace, which is the mean of its stretches' medians.
        passes["usual"] = passes.groupby([*_PROCESS, "stretch"]).pace.transform("median").where(took_every_turn)
        passes["paced"] = passes.log - pace + passes.groupby(_PROCESS).usual.transform("mean").fillna(0)
        stretches = passes.groupby(["row", "worker", "stretch"], as_index=False)[["log", "paced", "group"]].median()
        self._passes = spread(passes, count, ["worker", "number"], "log")
        self._stretches, self._paced, self._groups = (
            spread(stretches, count, ["worker", "stretch"], column) for column in ("log", "paced", "group")
        )
        self.workers = np.nanmean(self._paced, -1)
        self._logs = np.nanmean(self.workers, -1)

    def seconds(self, depends_on_placement: Any) -> dict[str, np.ndarray]:
        """All of a time's spread between passes counts as drift."""
        passes = _side_by_side(self._passes)
        half_width = self._margin(self.workers, self._stretches, drift(passes, passes), depends_on_placement)
        return columns("seconds", self._logs, half_width)

    def speedups(self, rivals: np.ndarray, depends_on_placement: Any) -> dict[str, Any]:
        """Each row's speed-up over the row that `rivals` gives for it, with the terms that a mean over cases needs."""
        log, workers = self._logs[rivals] - self._logs, self.workers[rivals] - self.workers
        # Passes in two processes did not run side by side, so there each worker gives only one value.
        together = np.where((self._groups[rivals] == self._groups).any(-1, keepdims=True), 1, np.nan)
        stretches = (self._paced[rivals] - self._paced) * together
        own, others = _side_by_side(self._passes * together), _side_by_side(self._passes[rivals])
        drifts = drift(others - own, paces=others + own)
        # Placement moves what the slower of the two takes beyond the faster. The rest may be common work.
        placement = depends_on_placement * (1 - np.exp(-np.abs(log)))
        found = columns("speedup", log, self._margin(workers, stretches, drifts, placement))
        found |= columns("in_run", log, self._margin(workers, stretches))  # without the allowances for the next run
        return found | {"worker_speedups": list(workers), "drift": drifts, "placement": placement}


def spread(table: pd.DataFrame, count: int, axes: list[str], column: str) -> np.ndarray:
    """A column as an array of `count` rows, with NaN wherever the table has nothing."""
    places = [table[key].to_numpy(int) for key in ["row", *axes]]
    array = np.full([count, *(each.max(initial=0) + 1 for each in places[1:])], np.nan)
    array[tuple(places)] = table[column].to_numpy(float)
    return array


def _pace(rows: pd.DataFrame, within: list[str], turn: str) -> tuple[pd.Series, pd.Series]:
    """How much slower than usual each row's turn was: the median among the variants that took every turn."""
    own = rows.groupby([*within, "row"]).log
    took_every_turn = own.transform("size") == rows.groupby(within)[turn].transform("nunique")
    lags = rows.assign(lag=(rows.log - own.transform("median")).where(took_every_turn))
    return lags.groupby([*within, turn]).lag.transform("median").fillna(0), took_every_turn


def _side_by_side(passes: np.ndarray) -> np.ndarray:
    """With all the workers' passes on one axis."""
    return passes.reshape(len(passes), passes.shape[1] * passes.shape[2])
