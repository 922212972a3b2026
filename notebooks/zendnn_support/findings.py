"""The study's DataFrames, and the words of its claims. zentorch's rival is stock in the same mode and dtype."""

from typing import Any

import numpy as np
import pandas as pd

from opstudy import Results
from opstudy.analysis.intervals import BAND, Estimate
from opstudy.show import wording
from zendnn_support.models import MODELS
from zendnn_support.operations import DTYPES, KINDS

SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
_REGRESSION_HEADINGS = {"yes": "Slower", "failed": "Failed", "not ruled out": "Perhaps slower"}


def against_stock(results: Results) -> pd.DataFrame:
    """Return a row for each case and zentorch variant, with its speed-up over stock and whether it is a regression."""
    rows = pd.concat([results.against(stock, variants=[name]) for name, stock in _twins(results)], ignore_index=True)
    # An op's dtype is part of its case, and a model's is the end of its variant's name.
    rows["dtype"] = rows.case_dtype if "case_dtype" in rows else rows.variant.str.rpartition(", ")[2]
    rows["label"] = inputs(rows) + ", " + rows["dtype"] + ", " + rows.variant.map(_mode)
    rows["regression"] = _regression(rows, results)
    return rows.sort_values("dtype", kind="stable")


def _regression(rows: pd.DataFrame, results: Results) -> np.ndarray:
    """Return for each row one of: yes, no, not ruled out, failed, not measured."""
    # If the baseline timed against itself is off by more than the band, that much of a regression could be hidden.
    control = rows["case"].map(results.summary.groupby("case").control.first())
    bias = np.maximum(control, 1 / control)
    least_speedup = bias.where(bias > BAND, 1) / BAND
    conditions = {  # the first that holds is the answer
        "failed": ~rows.status.isin(["ok", "unsupported", "skipped"]),
        "not measured": rows.verdict.isna(),
        "yes": rows.verdict == "slower",
        "no": rows.is_evidence & (rows.speedup_low >= least_speedup),
    }
    return np.select(list(conditions.values()), list(conditions), "not ruled out")


def operation_means(results: Results) -> pd.DataFrame:
    """Return zentorch's geometric mean speed-up over stock, for each mode, op and dtype that it ran in."""
    means = []
    for name, stock in _twins(results):
        for kind, ops in KINDS.items():
            for dtype in DTYPES:
                mean = results.against(stock, variants=[name], where={"op": ops, "dtype": dtype}, mean=True)
                means.append(mean.assign(mode=_mode(name), op=kind, dtype=dtype))
    measured = pd.concat(means, ignore_index=True).query("cases > 0")
    return measured[["mode", "op", "dtype", "cases", *SPEEDUP, "verdict"]]


def reasons(rows: pd.DataFrame) -> list[str]:
    """Return sentences on why some of these ratios are missing, or have no verdict. Each reason is given once."""
    unmeasured = rows[rows.verdict.isna()]
    causes = unmeasured.message.str.removeprefix("not measured: ").str.rstrip(".").unique()
    sentences = [f"Not measured: {cause}." for cause in causes]
    untrusted = rows[rows.verdict.notna() & ~rows.is_evidence]
    if len(untrusted):
        sentences.append(f"No verdict ({untrusted.advice.iloc[0]}).")
    return sentences


def model_table(results: Results) -> pd.DataFrame:
    """Return a row for each model and variant that ran, with its speed-up over stock float32 and its error."""
    rows = results.select().query("status != 'unsupported'").assign(model=inputs)
    columns = ["model", "variant", "status", "seconds", *SPEEDUP, "error", "same_predictions"]
    table = rows.rename(columns=lambda name: name.removeprefix("metric_")).reindex(columns=columns)
    gives_logits = [MODELS[name].gives_logits for name in rows.case_model]
    return table.assign(same_predictions=table.same_predictions.where(gives_logits))


def ops_seen(results: Results) -> pd.DataFrame:
    """Return a row for each zentorch variant, with the ops of zentorch's that the profiler saw."""

    def all_names(counts_by_worker: pd.Series) -> str:
        return ", ".join(sorted({name for counts in counts_by_worker for name in counts}))

    readings = results.readings.reindex(columns=["variant", "probe_zentorch_ops"]).dropna()
    names = readings.groupby("variant").probe_zentorch_ops.agg(all_names)
    return names[names != ""].reset_index(name="zentorch's ops that ran")


def bfloat16_claims(results: Results) -> tuple[str, str, bool]:
    """Return what the whole models show in bfloat16: a text on speed, one on regressions, and whether to trust them."""
    rows = against_stock(results).query("dtype == 'bfloat16'")
    measured = rows.dropna(subset="verdict")

    speeds = []
    for name, stock in measured.groupby("variant", sort=False).over.first().items():
        (mean,) = results.against(stock, variants=[name], mean=True).itertuples()
        speeds.append(f"In {_mode(name)} mode, {speedup_text(mean)} as a geometric mean of {mean.cases} cases.")

    regressions = []
    for answer, heading in _REGRESSION_HEADINGS.items():
        labels = rows.label[rows.regression == answer]
        if len(labels):
            regressions.append(f"{heading}: {'; '.join(labels)}.")
    if len(measured) and not regressions:
        regressions.append(f"No model that was measured is more than {BAND - 1:.0%} slower.")

    caveats = reasons(rows)
    is_evidence = not measured.empty and measured.is_evidence.all()
    return " ".join(speeds + caveats), " ".join(regressions + caveats), is_evidence


def inputs(rows: pd.DataFrame) -> pd.Series:
    """Return a label for each row's case, such as "ViT 1×197" or "bmm 4×64×32×64, strided"."""
    if "case_model" in rows:
        return rows.case_model + " " + rows.case_batch.astype(str) + "×" + rows.case_tokens.astype(str)
    layouts = np.where(rows.case_layout == "strided", ", strided", "")
    return rows.case_op + " " + rows.case_shape.str.replace("x", "×") + layouts


def speedup_text(row: Any) -> str:
    """Return a row's speed-up and its interval, written as everywhere else in a report."""
    return wording.ratio(Estimate.of(row, "speedup"))


def _twins(results: Results) -> list[tuple[str, str]]:
    """Pair each zentorch variant with its stock twin. One that has none is in the full table, against the baseline."""
    names = list(results.summary.variant.unique())
    pairs = [(name, name.replace("zentorch", "stock", 1)) for name in names if name.startswith("zentorch")]
    return [(name, stock) for name, stock in pairs if stock in names]


def _mode(variant: str) -> str:
    """Return "compile" for "zentorch compile, bfloat16", and "eager" for a name that has no mode."""
    without_dtype = variant.partition(",")[0]
    return without_dtype.partition(" ")[2] or "eager"
