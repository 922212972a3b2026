"""The ADVI study's tables and sentences."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from opstudy.analysis.intervals import Estimate
from opstudy.environments import Environment
from opstudy.results import Results
from opstudy.show import markup, plots, wording
from opstudy.studies.advi import model
from opstudy.system.progress import progress

_FIT = "from opstudy.studies.advi import model; model.print_posteriors(*{!r})"


def rate(iterations: int) -> Any:
    return plots.Rate("iterations a second", lambda **_: iterations)


def posteriors(environment: Environment, rows: int, iterations: int, seed: int) -> list[str]:
    if environment.missing:
        return [f"Not measured: {environment.missing}"]

    def fit(back_end: str) -> str:
        found = json.loads(environment.run(_FIT.format((back_end, rows, iterations, seed))).splitlines()[-1])
        return f"{back_end}, {iterations:,} iterations on {rows:,} rows: {compare_posteriors(**found)}"

    with progress("whole fits"), ThreadPoolExecutor() as pool:  # nothing is timed here
        return list(pool.map(fit, model.BACK_ENDS))


def compare_posteriors(fits: list, truth: list[float]) -> str:
    if not fits:
        return "not measured, since there is no C++ compiler."
    one, other = np.array(fits)
    gap = np.max(np.abs(one - other) / other[1])
    verdict = "the same posterior" if gap < 1e-3 else "different posteriors"
    detail = f"means and deviations differ by at most {gap:.1e} deviations" if gap else "bit for bit"
    correlation = np.corrcoef(other[0], truth)[0, 1]
    return f"both orders give {verdict} ({detail}). Its means correlate with the true weights at {correlation:.3f}."


def table(results: Results, iterations: int) -> markup.Shown:
    (experiment,) = results.experiments
    rows = []
    for row in rate(iterations).added_to(experiment.rows).itertuples():
        readings = experiment.readings(row.case, row.variant)
        shares = sorted(reading["indexing_share"] for reading in readings if "indexing_share" in reading)
        share = f"{np.median(shares):.0%} ({shares[0]:.0%}–{shares[-1]:.0%})" if shares else wording.MISSING
        speed = wording.estimate(Estimate(row.rate, row.rate_low, row.rate_high))
        rows.append(
            {
                "rows": f"{json.loads(row.case)['rows']:,}",
                "variant": row.variant,
                "iterations a second": speed if row.status == "ok" else row.status,
                "indexing's share of the profile": share,
                "building and compiling, not counted": wording.seconds(row.prepare_seconds if readings else math.nan),
            }
        )
    caption = "Rates have 95% intervals; shares are the median and range over workers. Numba compiles the whole step "
    return markup.table(caption + "into one function, so PyTensor has no profile of it.", rows)


def cost_of_the_fix(results: Results, iterations: int) -> list[str]:
    (experiment,) = results.experiments
    slow, fast = (f"C back end, {order}" for order in model.ORDERS)
    sentences = []
    for case, times in experiment.times.items():
        if (readings := experiment.readings(case, fast)) and times.verdict(fast, slow) == "faster":
            cost = float(np.median([reading["converting_seconds"] for reading in readings]))
            saving = (times.seconds(slow).value - times.seconds(fast).value) / iterations
            sentences.append(
                f"At {json.loads(case)['rows']:,} rows np.ascontiguousarray takes {wording.seconds(cost)}, which the C "
                f"back end earns back in about {wording.counted(math.ceil(cost / saving), 'iteration')}."
            )
    return sentences


def software(results: Results) -> str:
    (experiment,) = results.experiments
    versions = experiment.process(experiment.variants[-1]).get("versions", {})
    if "pymc" not in versions:
        return experiment.rows.message.iloc[-1]
    linked = all(reading["values"]["blas_linked"] for reading in experiment.facts["readings"])
    named = ", ".join(f"{name} {versions[name]}" for name in ("pymc", "pytensor", "numba", "numpy") if name in versions)
    return f"Measured with {named}." + ("" if linked else " As usual from pip, PyTensor's C code links no BLAS.")
