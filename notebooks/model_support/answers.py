"""The study's findings as sentences."""

import math

import pandas as pd

from model_support.profiling import FUSED, OUT_OF_REACH

WORTHWHILE = 1.05  # the library calls no smaller ratio a difference


def beyond_reach(parts: pd.DataFrame) -> list[str]:
    """A sentence for each part of the step that may hold a softmax or a cummax which cannot be swapped.

    >>> beyond_reach(shares(operators, ["part"]))
    """
    sentences = {
        FUSED: "PyTorch's own attention operators take {:.1%} of the operators' time. "
        "Their softmax is inside them, where no variant can be swapped in.",
        OUT_OF_REACH: "Calls of softmax or cummax that cannot be rerouted, such as those in TorchScript, "
        "take {:.1%} of the operators' time.",
    }
    return [sentences[row.part].format(row.share) for row in parts.itertuples() if row.part in sentences]


def answer(ceiling: pd.DataFrame, gain: pd.DataFrame | None, races: pd.DataFrame, is_evidence: bool) -> str:
    """Whether swapping is worth it, and the figures that say so.

    `ceiling` has one row, or none if there is no call to swap. `gain` is the swapped step's row, if there is one.
    `races` has the rows of the rivals that passed every check. `is_evidence` is about the profile.

    >>> answer(ceiling, gain, races, is_evidence=True)
    """
    if ceiling.empty:
        return "There is nothing to swap: this step makes no call of softmax or cummax that can be rerouted."
    (most,) = ceiling.itertuples()
    limit = f"If those calls took no time at all, the step would be {_ratio(most)} as fast."
    facts = f"Its calls of softmax and cummax take {most.share:.1%} of the operators' time. {limit}"
    is_too_small = is_evidence and most.speedup_high < WORTHWHILE
    if gain is None:
        if races.empty:
            verdict, outcome = "This run cannot tell", "No rival could be raced at these shapes."
        elif races.is_evidence.all() and races.verdict.isin(["same", "slower"]).all():
            verdict, outcome = "Not worth it", "No correct variant is faster than PyTorch's at the shapes raced."
        else:
            verdict, outcome = "This run cannot tell", "No correct variant was clearly ahead, so none was swapped in."
        return f"{'Not worth it' if is_too_small else verdict}. {outcome} {facts}"
    (step,) = gain.itertuples()
    if step.status != "ok" or step.over_status != "ok":
        culprit, status = ("swapped", step.status) if step.status != "ok" else ("original", step.over_status)
        return f"Do not swap yet: the status of the {culprit} step is {status} ({step.message}). {facts}"
    outcome = f"With the fastest correct variants swapped in, the whole step runs at {_ratio(step)} its former speed."
    if step.verdict == "faster":
        return f"Worth it. {outcome} {facts}"
    if step.verdict in ("same", "slower") or is_too_small:
        return f"Not worth it. {outcome} {facts}"
    return f"This run cannot tell whether it is worth it ({step.advice}). {outcome} {facts}"


def _ratio(row: pd.Series) -> str:
    if math.isnan(row.speedup_low):
        return f"{row.speedup:.2f}× (no interval)"
    high = "no limit" if math.isinf(row.speedup_high) else f"{row.speedup_high:.2f}"
    return f"{row.speedup:.2f}× ({row.speedup_low:.2f} to {high})"
