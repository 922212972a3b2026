"""The layout study's tables and sentences."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import Estimate
from opstudy.results import Results
from opstudy.show import markup, wording
from opstudy.spec import Case


def growth_of_take(gathers: Results, shortest: Case, longest: Case) -> str:
    (experiment,) = gathers.experiments
    first, last = (experiment.row(experiment.find(**case)[0], "take, Fortran") for case in (shortest, longest))
    if shortest == longest or {first.status, last.status} != {"ok"}:
        return ""
    table, batch = (8 * longest["cols"] * longest[key] for key in ("rows", "batch"))
    memory = (
        f" There one call's memory peaks at {wording.size(last.peak_bytes)}; the table is {wording.size(table)} "
        f"and the batch {wording.size(batch)}."
    )
    return (
        f"In Fortran order, take goes from {wording.seconds(first.seconds)} at {shortest['rows']:,} rows to "
        f"{wording.seconds(last.seconds)} at {longest['rows']:,}." + ("" if math.isnan(last.peak_bytes) else memory)
    )


def break_even(gathers: Results, cases: Sequence[Case]) -> markup.Shown:
    """After how many batches converting to C order has paid, for each way to gather."""
    (experiment,) = gathers.experiments
    methods = [name.removesuffix(", C") for name in experiment.variants if name.endswith(", C")]
    rows = []
    for case in cases:
        (name,) = experiment.find(**case)
        cost = experiment.row(name, "take, C").prepare_seconds
        paybacks = {method: _batches_to_pay(experiment, name, method) for method in methods}
        label = {"rows": f"{case['rows']:,}"} if "rows" in case else case
        rows.append({**label, "converting takes": wording.seconds(cost), **paybacks})
    return markup.table("Batches until converting has paid (95% interval)", rows)


def fit_table(fits: Results, iterations: int, shares: Mapping[str, Mapping[str, Sequence[float]]]) -> markup.Shown:
    rows = []
    for row in fits.summary.itertuples():
        table = json.loads(row.case)["table"]
        rate = Estimate(*(iterations / seconds for seconds in (row.seconds, row.seconds_high, row.seconds_low)))
        share = sorted(shares[table].get(row.variant, []))
        rows.append(
            {
                "table": table,
                "variant": row.variant,
                "iterations a second": wording.estimate(rate),
                "indexing's share": f"{np.median(share):.0%} ({share[0]:.0%}–{share[-1]:.0%})" if share else "",
            }
        )
    return markup.table(
        "Rates have 95% intervals. Shares are the median and range of a few profiled fits in one process.", rows
    )


def same_weights(fits: Results) -> str:
    statuses = {status: ", ".join(rows.variant.unique()) for status, rows in fits.summary.groupby("status")}
    sentences = [
        f"Not the same weights: {names}." if status == "wrong" else f"No weights ({status}): {names}."
        for status, names in statuses.items()
        if status != "ok"
    ]
    return " ".join(sentences) or "Both orders fit exactly the same weights."


def _batches_to_pay(experiment: Experiment, case: str, method: str) -> str:
    in_c, in_fortran, times = f"{method}, C", f"{method}, Fortran", experiment.times[case]
    if any(experiment.row(case, name).status != "ok" for name in (in_c, in_fortran)):
        return wording.MISSING
    verdict = times.verdict(in_c, in_fortran)
    if verdict != "faster":
        return "unclear" if verdict == "unclear" else "never"
    outcomes = experiment.outcomes
    costs = outcomes[(outcomes["case"] == case) & (outcomes.variant == "take, C")].set_index("worker").prepare_seconds
    slow, gain = times.worker_logs(in_fortran), times.log_ratios(in_c, in_fortran)
    savings = {worker: math.exp(slow[worker]) * (1 - math.exp(-gain[worker])) for worker in costs.index}
    if min(savings.values()) <= 0:
        return "unclear"
    batches = Estimate.from_logs([math.log(costs[worker] / saving) for worker, saving in savings.items()])
    return wording.estimate(batches)
