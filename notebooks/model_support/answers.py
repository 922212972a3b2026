"""Whether swapping a model's softmax and cummax is worth it."""

import pandas as pd

WORTHWHILE = 1.05  # the library calls no smaller ratio a difference


def answer(ceiling: pd.DataFrame, gain: pd.DataFrame | None, races: pd.DataFrame, is_evidence: bool) -> str:
    """`ceiling` has one row, or none if there is no call to swap. `gain` is the swapped step's row, if there is one.

    `races` has the rows of the rivals that passed every check. `is_evidence` is about the profile.
    """
    if ceiling.empty:
        return "There is nothing to swap: this step makes no call of softmax or cummax that can be rerouted."
    if gain is not None and not gain.status.item() == gain.over_status.item() == "ok":
        return "Do not swap yet."
    if gain is not None and gain.verdict.item() == "faster":
        return "Worth it."
    if is_evidence and ceiling.speedup_high.item() < WORTHWHILE:
        return "Not worth it: the step could gain under 5%."
    rows = races if gain is None else gain
    if len(rows) and rows.verdict.isin(["same", "slower"]).all():
        return f"Not worth it: {'no correct variant is' if gain is None else 'the swapped step is not'} faster."
    return "This run cannot tell."
