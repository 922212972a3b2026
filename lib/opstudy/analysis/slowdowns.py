"""The rule that tells slower code from a slower machine. docs/diff.md has the same steps, with worked examples."""

import math

import numpy as np
import pandas as pd

from opstudy.analysis.changes import KEYS
from opstudy.analysis.intervals import BAND

_DRIFT = math.log(1.5)  # how far an unchanged machine's speed is taken to move between runs
_UNEVEN_DRIFT = 0.25  # variants feel drift unequally, so a ratio moves by up to this share of it
WIDE_MARGIN = 2.5  # times the limit: a gate that could miss so much has not done its job

# The first step that applies gives the verdict.
STEPS = {
    "lost to most rivals": "slower",
    "lost to every rival": "slower",
    "lost to a steady anchor": "slower",
    "probably lost to most rivals": "unclear",
    "lost to some rivals": "unclear",
    "lost to faster rivals": "unclear",
    "seconds beyond drift": "unclear",
    "ratios within drift": "drift",
    "seconds within drift": "drift",
}


def judge(changes: pd.DataFrame, limit: float) -> pd.DataFrame:
    """One row of `changes` for each variant and case, with the `step` that decided it and its `verdict`.

    The row is that of the rival to quote. `rival` is empty if no rival decided. `limit` is a logarithm.
    """
    rows = changes.assign(group=changes.groupby(KEYS, sort=False).ngroup())
    applies = _steps(rows, limit)
    rows["order"] = np.select([applies[step] & rows.is_judged for step in STEPS], range(len(STEPS)), len(STEPS))
    rows = rows[rows.order == rows.groupby("group").order.transform("min")]
    # Of the rivals that show it, quote the baseline, or else the one with the median ratio.
    by_ratio = rows.sort_values("ratio", kind="stable").groupby("group")
    is_median = by_ratio.cumcount() == (by_ratio.order.transform("size") - 1) // 2
    rows = rows.loc[(2 * (rows.rival == rows.baseline) + is_median).groupby(rows.group).idxmax()]

    step = rows.order.map(dict(enumerate(STEPS))).fillna("")
    mean_is_slower = (step.map(STEPS).eq("slower") & rows["case"].eq("")).groupby([rows[key] for key in KEYS[:3]])
    step = step.mask(mean_is_slower.transform("any") & step.map(STEPS).eq("unclear"), "")  # that would add nothing
    rival = rows.rival.mask(step.isin(["", "seconds beyond drift", "seconds within drift"]), "")
    return rows.assign(step=step, verdict=step.map(STEPS).fillna(""), rival=rival).reset_index(drop=True)


def _steps(rows: pd.DataFrame, limit: float) -> dict[str, pd.Series]:
    """For each step, the rows whose rival shows it."""

    def if_most(shows: pd.Series) -> pd.Series:
        return shows & (shows.groupby(rows.group).transform("mean") > 0.5)

    def if_two_or_more_and_all(shows: pd.Series) -> pd.Series:
        return shows.groupby(rows.group).transform("all") & rows.group.duplicated(keep=False)

    is_mean = rows["case"] == ""
    threshold = limit + _UNEVEN_DRIFT * rows.rival_seconds.abs()
    high_threshold = threshold + WIDE_MARGIN * limit
    # A mean must be sure to have risen. One case among many must be sure to have passed the threshold.
    is_sure = rows.ratio_corrected_low > threshold.mask(is_mean, 0)
    lost = is_sure & (rows.ratio > threshold)
    mean_probably_lost = is_mean & ((rows.ratio_low > threshold) | (rows.ratio > high_threshold))
    probably_lost = mean_probably_lost | (rows.ratio_low > high_threshold)
    # A ratio also rises when the rival gets faster. Their seconds tell which of the two moved more.
    is_own = rows.rival_seconds > -rows.ratio / 2
    # Most variants can slow together, which leaves only an anchor to show it.
    is_anchor = (rows.rival == rows.baseline) | ~rows.same_platform
    is_steady = rows.rival_seconds.abs() < math.log(BAND)

    drift = _DRIFT * rows.same_platform
    mean_rose = is_mean & (rows.seconds > limit)
    mean_beyond_drift = mean_rose & ((rows.seconds_corrected_low > drift) | (rows.seconds > drift + _DRIFT))
    return {
        "lost to most rivals": if_most(lost & is_own),
        # On one platform, rivals that all gain a little have met a faster machine, not better code.
        "lost to every rival": if_two_or_more_and_all(lost & (rows.rival_seconds > -_DRIFT)) & rows.same_platform,
        "lost to a steady anchor": lost & is_own & is_anchor & is_steady & (rows.seconds_corrected_low > limit),
        "probably lost to most rivals": if_most(probably_lost & is_own),
        "lost to some rivals": lost & is_own & (is_anchor | (rows.seconds_low > limit)),
        "lost to faster rivals": if_most(lost) & (rows.seconds_high > limit),
        "seconds beyond drift": mean_beyond_drift | (rows.seconds_corrected_low > limit + 2 * _DRIFT),
        "ratios within drift": is_mean & if_most(is_sure & (rows.ratio > limit)),
        "seconds within drift": mean_rose,
    }
