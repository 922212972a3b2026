"""Decide whether swapping a model's softmax and cummax is worth it."""

import pandas as pd

from opstudy.analysis.intervals import BAND


def ahead_of_stock(races: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose speed-up is large enough for opstudy to call it a difference."""
    if races.empty:
        return races
    return races[races.speedup > BAND]


def answer(ceiling: pd.DataFrame, gain: pd.DataFrame | None, races: pd.DataFrame, is_evidence: bool) -> str:
    """Return a sentence that says whether swapping is worth it, and claims no more than was measured.

    `ceiling` has one row with the most that the step could gain, or none if there is no call to swap.
    `gain` has the swapped step's row, and is None if nothing was swapped.
    `races` has the rows of the rivals that passed every check.
    `is_evidence` says whether the profile, from which the ceiling comes, can be trusted.
    """
    if ceiling.empty:
        return "There is nothing to swap: this step makes no call of softmax or cummax that can be rerouted."
    if gain is not None:
        if gain.status.item() != "ok" or gain.over_status.item() != "ok":
            return "Do not swap yet."
        if gain.verdict.item() == "faster":
            return "Worth it."
    if is_evidence and ceiling.speedup_high.item() < BAND:
        return f"Not worth it: the step could gain under {BAND - 1:.0%}."
    if gain is None and _none_can_be_faster(races):
        return "Not worth it: no correct variant is faster."
    if gain is not None and _none_can_be_faster(gain):
        return "Not worth it: the swapped step is not faster."
    return "This run cannot tell."


def _none_can_be_faster(rows: pd.DataFrame) -> bool:
    return not rows.empty and rows.verdict.isin(["same", "slower"]).all()
