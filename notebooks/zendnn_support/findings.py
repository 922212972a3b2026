"""The study's DataFrames, and the words of its claims. zentorch is held against stock in the same mode and dtype."""

from typing import Any

import numpy as np
import pandas as pd

import opstudy
from opstudy import Results
from zendnn_support.operations import DTYPES, KINDS

FUSED, UNFUSED, OURS = "stock, float32", "unfused, float32", "opstudy, float32"
SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
_BAND = 1.05  # opstudy calls no smaller ratio a difference
_NOT_RUN = ["unsupported", "skipped"]


def against_stock(results: Results) -> pd.DataFrame:
    """A row for each case and zentorch variant. `regression` is yes, no, not ruled out, failed or not measured."""
    rows = pd.concat([results.against(_stock_twin(name), variants=[name]) for name in _zentorch_variants(results)])
    rows = rows.reset_index(drop=True)
    rows["input"], rows["mode"] = _inputs(rows), rows.variant.map(_mode)
    rows["dtype"] = rows.case_dtype if "case_dtype" in rows else rows.variant.str.rpartition(", ")[2]
    rows["problem"] = _problems(rows)
    rows["label"] = rows.input + ", " + rows["dtype"]
    if rows["mode"].nunique() > 1:
        rows["label"] += ", " + rows["mode"]

    # If the baseline timed against itself is off by more than the band, that much of a regression could be hidden.
    control = rows["case"].map(results.summary.groupby("case").control.first())
    bias = np.maximum(control, 1 / control)
    is_cleared = rows.is_evidence & (rows.speedup_low >= bias.where(bias > _BAND, 1) / _BAND)
    answers = {
        "failed": ~rows.status.isin(["ok", *_NOT_RUN]),
        "not measured": rows.problem != "",
        "yes": rows.verdict == "slower",
        "no": is_cleared,
    }
    rows["regression"] = np.select(list(answers.values()), list(answers), "not ruled out")
    return rows.sort_values("dtype", kind="stable")


def operation_means(results: Results) -> pd.DataFrame:
    """zentorch's geometric mean speed-up over stock, for each mode, op and dtype that it ran in."""
    means = []
    for name in _zentorch_variants(results):
        for kind, ops in KINDS.items():
            for dtype in DTYPES:
                where = {"op": ops, "dtype": dtype}
                mean = results.against(_stock_twin(name), variants=[name], where=where, mean=True)
                means.append(mean.assign(mode=_mode(name), op=kind, dtype=dtype))
    return pd.concat(means, ignore_index=True).query("cases > 0")[["mode", "op", "dtype", "cases", *SPEEDUP, "verdict"]]


def reasons(rows: pd.DataFrame) -> list[str]:
    """Why some of the rows of `against_stock` have no figure, or no verdict. Each reason is given once."""
    missing = [f"Not measured: {problem}." for problem in rows.problem.unique() if problem]
    return [*missing, *(f"No verdict ({advice})." for advice in _withheld(rows))]


def model_table(results: Results) -> pd.DataFrame:
    """Each variant that ran: its speed-up over stock float32, and its error in the worker where that was largest."""
    rows = results.against(FUSED)
    rows = rows.assign(model=_inputs(rows)).query("status != 'unsupported'")
    probed = ["probe_error", "probe_same_predictions", "probe_predictions", "probe_zentorch_ops"]
    readings = _readings(results, *probed).dropna(subset="probe_error")
    worst = readings.sort_values("probe_error").drop_duplicates(["case", "variant"], keep="last")
    rows = rows.merge(worst, on=["case", "variant"], how="left")
    rows["error"] = rows.probe_error
    rows["same predictions"] = [
        f"{same:.0f} of {total:.0f}" if total > 0 else None
        for same, total in zip(rows.probe_same_predictions, rows.probe_predictions, strict=True)
    ]
    rows["zentorch ops"] = rows.probe_zentorch_ops.map(lambda ops: str(sum(ops.values())), na_action="ignore")
    return rows[["model", "variant", "status", "seconds", *SPEEDUP, "error", "same predictions", "zentorch ops"]]


def softmax_table(results: Results) -> pd.DataFrame:
    """For each model: softmax's share of its time, and our kernel's speed-up over each of stock's two attentions."""
    where = _longest_cases(results)
    rows = pd.concat([results.against(rival, variants=[OURS], where=where) for rival in (FUSED, UNFUSED)])
    readings = _readings(results, "probe_softmax_share", "probe_attention_calls")
    shares = readings[readings.variant == UNFUSED].groupby("case").probe_softmax_share.apply(opstudy.interval).unstack()
    calls = readings[readings.variant == OURS].groupby("case").probe_attention_calls.min()
    return rows.reset_index(drop=True).assign(
        input=_inputs,
        over=lambda rows: rows.over.map({FUSED: "fused", UNFUSED: "unfused"}),
        problem=_problems,
        label=lambda rows: rows.input + ", over " + rows.over,
        softmax_share=lambda rows: rows["case"].map(shares["value"]),
        softmax_share_low=lambda rows: rows["case"].map(shares["low"]),
        softmax_share_high=lambda rows: rows["case"].map(shares["high"]),
        kernel_calls=lambda rows: rows["case"].map(calls).astype("Int64"),
    )


def softmax_sentence(results: Results) -> str:
    """Our kernel against whichever of stock's attentions is the faster."""
    where = _longest_cases(results)
    unfused_is_faster = results.against(FUSED, variants=[UNFUSED], where=where, mean=True).speedup.item() > 1
    rival, name = (UNFUSED, "unfused") if unfused_is_faster else (FUSED, "fused")
    (mean,) = results.against(rival, variants=[OURS], where=where, mean=True).itertuples()
    if not mean.cases:
        return "Our softmax kernel was not measured in a model."
    relation = {"faster": "faster than", "slower": "slower than", "same": "within 5% of"}.get(mean.verdict)
    opening = f"With our softmax kernel the models run at {_ratio(mean)} the speed of stock's best attention"
    return f"{opening}, the {name} one. " + (f"That is {relation} it." if relation else "This run gives no verdict.")


def bfloat16_claims(results: Results) -> tuple[str, str, bool]:
    """What the whole models show of ZenDNN's speed and of regressions in bfloat16, and whether that is evidence."""
    rows = against_stock(results).query("dtype == 'bfloat16'")
    measured = rows[rows.problem == ""]
    if measured.empty:
        return " ".join(reasons(rows)), " ".join(reasons(rows)), False

    speeds = []
    for name in measured.variant.unique():
        (mean,) = results.against(_stock_twin(name), variants=[name], mean=True).itertuples()
        speeds.append(f"{_ratio(mean)} in {_mode(name)} mode, over {mean.cases} of {rows['case'].nunique()} cases")
    best = measured.loc[measured.speedup.idxmax()]
    speed = f"The geometric mean is {'; '.join(speeds)}. The best is {_place(best)}."

    headings = {"yes": "Slower", "failed": "Failed", "not ruled out": "A regression is not ruled out"}
    found = [
        f"{heading}: {'; '.join(_place(row) for _, row in named.iterrows())}."
        for answer, heading in headings.items()
        if len(named := rows[rows.regression == answer])
    ]
    scope = "No model" if len(measured) == len(rows) else "Of those measured, no model"
    regressions = " ".join(found) or f"{scope} is more than 5% slower."
    is_evidence = not _withheld(measured)
    # The count of cases covers a mode's gaps. A mode with no case at all needs its reason.
    explained = rows[(rows.problem == "") | ~rows.variant.isin(measured.variant)]
    return " ".join([speed, *reasons(explained)]), " ".join([regressions, *reasons(rows)]), is_evidence


def _zentorch_variants(results: Results) -> list[str]:
    """Those that have a stock twin. Any other is in the full table, against the baseline."""
    names = list(results.summary.variant.unique())
    return [name for name in names if name.startswith("zentorch") and _stock_twin(name) in names]


def _stock_twin(variant: str) -> str:
    return variant.replace("zentorch", "stock", 1)


def _mode(variant: str) -> str:
    return variant.partition(",")[0].partition(" ")[2] or "eager"


def _inputs(rows: pd.DataFrame) -> pd.Series:
    if "case_model" in rows:
        return rows.case_model + " " + rows.case_batch.astype(str) + "×" + rows.case_tokens.astype(str)
    layouts = np.where(rows.case_layout == "strided", ", strided", "")
    return rows.case_op + " " + rows.case_shape.str.replace("x", "×") + layouts


def _problems(rows: pd.DataFrame) -> list[str]:
    """Why each pair of variants has no ratio. It is empty for a pair that has one."""
    problems = []
    for row in rows.itertuples():
        name, status = (row.variant, row.status) if row.status != "ok" else (row.over, row.over_status)
        if status in _NOT_RUN:
            problems.append(row.message.removeprefix("not measured: ").rstrip("."))
        else:
            problems.append("" if status == "ok" else f"the status of “{name}” is {status}")
    return problems


def _withheld(rows: pd.DataFrame) -> list[str]:
    return list(rows.advice[(rows.problem == "") & ~rows.is_evidence].unique())[:1]


def _readings(results: Results, *probed: str) -> pd.DataFrame:
    """A column that no worker reported is there too, and is empty."""
    return results.readings.reindex(columns=["case", "variant", *probed])


def _longest_cases(results: Results) -> dict[str, list[int]]:
    """Each model's first case. A shorter one after it is there for emulated bfloat16 alone."""
    first = results.summary.drop_duplicates("case_model")
    return {"batch": list(first.case_batch), "tokens": list(first.case_tokens)}


def _ratio(row: Any) -> str:
    interval = f" ({row.speedup_low:.2f} to {row.speedup_high:.2f})" if row.speedup_low > 0 else ""
    return f"{row.speedup:.2f}×{interval}"


def _place(row: pd.Series) -> str:
    return f"{row.status if row.problem else _ratio(row)} at {row.input} in {row['mode']} mode"
