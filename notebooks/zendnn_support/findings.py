"""The study's DataFrames, and the words of its claims. zentorch is held against stock in the same mode and dtype."""

from typing import Any

import numpy as np
import pandas as pd

from opstudy import Results
from zendnn_support.models import MODELS
from zendnn_support.operations import DTYPES, KINDS

SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
_BAND = 1.05  # opstudy calls no smaller ratio a difference


def against_stock(results: Results) -> pd.DataFrame:
    """A row for each case and zentorch variant. `regression` is yes, no, not ruled out, failed or not measured."""
    rows = pd.concat([results.against(stock, variants=[name]) for name, stock in _twins(results)], ignore_index=True)
    rows["dtype"] = rows.case_dtype if "case_dtype" in rows else rows.variant.str.rpartition(", ")[2]
    rows["label"] = inputs(rows) + ", " + rows["dtype"] + ", " + rows.variant.map(_mode)

    # If the baseline timed against itself is off by more than the band, that much of a regression could be hidden.
    control = rows["case"].map(results.summary.groupby("case").control.first())
    bias = np.maximum(control, 1 / control)
    answers = {
        "failed": ~rows.status.isin(["ok", "unsupported", "skipped"]),
        "not measured": rows.verdict.isna(),
        "yes": rows.verdict == "slower",
        "no": rows.is_evidence & (rows.speedup_low >= bias.where(bias > _BAND, 1) / _BAND),
    }
    rows["regression"] = np.select(list(answers.values()), list(answers), "not ruled out")
    return rows.sort_values("dtype", kind="stable")


def operation_means(results: Results) -> pd.DataFrame:
    """zentorch's geometric mean speed-up over stock, for each mode, op and dtype that it ran in."""
    means = []
    for name, stock in _twins(results):
        for kind, ops in KINDS.items():
            for dtype in DTYPES:
                mean = results.against(stock, variants=[name], where={"op": ops, "dtype": dtype}, mean=True)
                means.append(mean.assign(mode=_mode(name), op=kind, dtype=dtype))
    return pd.concat(means, ignore_index=True).query("cases > 0")[["mode", "op", "dtype", "cases", *SPEEDUP, "verdict"]]


def reasons(rows: pd.DataFrame) -> list[str]:
    """Why some of these ratios are missing, or have no verdict. Each reason is given once."""
    missing = rows.message[rows.verdict.isna()].str.removeprefix("not measured: ").str.rstrip(".").unique()
    withheld = rows.advice[rows.verdict.notna() & ~rows.is_evidence].unique()[:1]
    return [*(f"Not measured: {why}." for why in missing), *(f"No verdict ({why})." for why in withheld)]


def model_table(results: Results) -> pd.DataFrame:
    """Each variant that ran: its speed-up over stock float32, and its error."""
    rows = results.select().query("status != 'unsupported'").assign(model=inputs)
    columns = ["model", "variant", "status", "seconds", *SPEEDUP, "error", "same_predictions"]
    table = rows.rename(columns=lambda name: name.removeprefix("metric_")).reindex(columns=columns)
    gives_logits = [MODELS[name].gives_logits for name in rows.case_model]
    return table.assign(same_predictions=table.same_predictions.where(gives_logits))


def ops_seen(results: Results) -> pd.DataFrame:
    """For each zentorch variant, the ops of zentorch's that the profiler saw."""
    readings = results.readings.reindex(columns=["variant", "probe_zentorch_ops"]).dropna()
    seen = readings.groupby("variant").probe_zentorch_ops.agg(lambda each: ", ".join(sorted(set().union(*each))))
    return seen[seen != ""].reset_index(name="zentorch's ops that ran")


def bfloat16_claims(results: Results) -> tuple[str, str, bool]:
    """What the whole models show of ZenDNN's speed and of regressions in bfloat16, and whether that is evidence."""
    rows = against_stock(results).query("dtype == 'bfloat16'")
    measured = rows.dropna(subset="verdict")
    speeds, regressions = [], []
    for name, stock in measured.groupby("variant", sort=False).over.first().items():
        (mean,) = results.against(stock, variants=[name], mean=True).itertuples()
        speeds.append(f"In {_mode(name)} mode, {ratio(mean)} as a geometric mean of {mean.cases} cases.")
    for answer, heading in {"yes": "Slower", "failed": "Failed", "not ruled out": "Perhaps slower"}.items():
        if len(labels := rows.label[rows.regression == answer]):
            regressions.append(f"{heading}: {'; '.join(labels)}.")
    if len(measured) and not regressions:
        regressions = ["No model that was measured is more than 5% slower."]
    is_evidence = not measured.empty and measured.is_evidence.all()
    return " ".join(speeds + reasons(rows)), " ".join(regressions + reasons(rows)), is_evidence


def inputs(rows: pd.DataFrame) -> pd.Series:
    if "case_model" in rows:
        return rows.case_model + " " + rows.case_batch.astype(str) + "×" + rows.case_tokens.astype(str)
    layouts = np.where(rows.case_layout == "strided", ", strided", "")
    return rows.case_op + " " + rows.case_shape.str.replace("x", "×") + layouts


def ratio(row: Any) -> str:
    interval = f" ({row.speedup_low:.2f} to {row.speedup_high:.2f})" if row.speedup_low > 0 else ""
    return f"{row.speedup:.2f}×{interval}"


def _twins(results: Results) -> list[tuple[str, str]]:
    """Each zentorch variant and its stock twin. One that has none is in the full table, against the baseline."""
    names = list(results.summary.variant.unique())
    pairs = [(name, name.replace("zentorch", "stock", 1)) for name in names if name.startswith("zentorch")]
    return [(name, stock) for name, stock in pairs if stock in names]


def _mode(variant: str) -> str:
    return variant.partition(",")[0].partition(" ")[2] or "eager"
