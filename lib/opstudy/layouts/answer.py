"""Say which order to store the arguments in, and how many calls pay for converting them."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from opstudy.analysis.intervals import BAND, Estimate
from opstudy.layouts.applying import advice
from opstudy.layouts.finding import Conversion
from opstudy.results import Results
from opstudy.show import wording


def faster_rows(results: Results) -> pd.DataFrame:
    """Return the rows of the conversions that clearly gain and passed every check. The fastest is the last."""
    (experiment,) = results.experiments
    rows = experiment.rows
    excluded = experiment.failed_variants | experiment.unchecked_variants
    return rows[(rows.verdict == "faster") & ~rows.variant.isin(excluded)].sort_values("speedup")


def conclusion(results: Results, plans: Mapping[str, Sequence[Conversion]]) -> str:
    """Return the answer of `compare_layouts`. `plans` has the conversions of each variant, by its name."""
    (experiment,) = results.experiments
    baseline = experiment.rows.iloc[0]
    if baseline.status != "ok":
        return f"No order can be advised: as given, the status is {baseline.status} ({baseline.message})."
    faster = faster_rows(results)
    if faster.empty:
        return _without_a_gain(experiment.rows)
    best = faster.iloc[-1]
    return _with_a_gain(best, plans[best.variant], _converting_seconds(results, best))


def _without_a_gain(rows: pd.DataFrame) -> str:
    reason_withheld = rows.reason_withheld.max()
    if reason_withheld:
        return f"This run cannot tell whether another order is faster ({reason_withheld})."
    keep = "Keep the arguments as they are: no other order is clearly faster."
    may_be_faster = wording.named(rows.variant[(rows.verdict == "unclear") & (rows.speedup > BAND)])
    if may_be_faster:
        return f"{keep} The interval is too wide to tell for {may_be_faster}."
    return keep


def _with_a_gain(best: pd.Series, plan: Sequence[Conversion], converting_seconds: float) -> str:
    speedup = wording.ratio(Estimate.of(best, "speedup"))
    has_thread_cases = best["case"] != "{}"  # the thread count is all that a case can set here
    threads = f" on {wording.threads([int(best.threads)])}" if has_thread_cases else ""
    saved_per_call = best.over_seconds - best.seconds
    calls = wording.counted(math.ceil(converting_seconds / saved_per_call), "call")
    lines = [
        f"{advice(plan)}: the call is {speedup} as fast{threads}. "
        f"Converting takes {wording.seconds(converting_seconds)}, which pays for itself after {calls}."
    ]
    for conversion in plan:
        lines += [f"    {line}" for line in conversion.line.splitlines()]
    return "\n".join(lines)


def _converting_seconds(results: Results, row: pd.Series) -> float:
    """Return how long the conversions of a row's variant took."""
    (experiment,) = results.experiments
    if experiment.provenance.device != "cpu":
        # The whole prepare step includes the copy of the arguments, but only its time waits for an accelerator.
        return row.prepare_seconds
    readings = results.readings
    of_row = readings[(readings.variant == row.variant) & (readings["case"] == row["case"])]
    return of_row.probe_converting_seconds.median()
