"""From opstudy's checks to this study's five statuses, and one sentence about them."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from conformance_support.cases import Case
from conformance_support.standalone import refuses_index
from opstudy import Results
from opstudy.show import wording

STATUSES = ("wrong", "crashed", "unsupported", "fell back", "right")  # the worst first
# Many back ends say so with a RuntimeError or a TypeError.
_UNSUPPORTED = re.compile(r"not (\w+ )?(implemented|supported)|unsupported|does(n't| not) support", re.IGNORECASE)


def classify(results: Results, cases: Sequence[Case]) -> pd.DataFrame:
    """A row for each variant and case of one experiment. `known` is the address of an upstream report, or empty."""
    by_name = {case.name: case for case in cases}
    device = json.loads(results.provenance.set_index("key").value["device"])
    rows = []
    for check in results.checks.itertuples():
        case = by_name[check.edge_case]
        status, message = _status(case, check)
        row = {"variant": check.variant, "device": device, "operation": case.operation, "dtype": case.dtype}
        row |= {"edge_case": case.name, "status": status, "message": message}
        rows.append(row | {"known": _upstream_report(case, device, status, message), "case": case})
    return pd.DataFrame(rows)


def conclusion(outcomes: pd.DataFrame) -> str:
    """One sentence for the rows that `classify` gave."""
    device, total = outcomes.device.iloc[0], len(outcomes)
    if (outcomes.status == "right").all():
        return f"On {device}, " + ("the one check is right." if total == 1 else f"all {total:,} checks are right.")
    parts = []
    for status in STATUSES:
        rows = outcomes[outcomes.status == status]
        if len(rows):
            verb = "" if status in ("crashed", "fell back") else "is " if len(rows) == 1 else "are "
            parts.append(f"{len(rows):,} {verb}{status}" + ("" if status == "right" else f" ({_where(rows)})"))
    return f"Of {wording.counted(total, 'check')} on {device}, {wording.listed(parts, len(parts))}."


def _status(case: Case, check: Any) -> tuple[str, str]:
    if check.status == "ok" and check.fallback:
        return "fell back", f"right, but ran on the CPU: {check.fallback}"
    # CUDA refuses with a device-side assert. That ends the worker, and can be recorded as a crash.
    if check.status in ("error", "crashed") and refuses_index(check.message) and case.is_out_of_range():
        return "right", f"refused the index: {check.message}"
    if check.status == "error" and _UNSUPPORTED.search(check.message):
        return "unsupported", check.message
    return {"ok": "right", "wrong": "wrong", "unsupported": "unsupported"}.get(check.status, "crashed"), check.message


def _upstream_report(case: Case, device: str, status: str, message: str) -> str:
    """Match narrowly: a report of lost precision must not excuse a NaN, a wrong shape or a crash."""
    is_inaccurate = status == "wrong" and re.match(r"(gradient: )?got -?\d[^,]*(, \d+)*\]?, expected -?\d", message)
    is_half_cumsum = case.call == "cumsum" and case.dtype in ("float16", "bfloat16")
    is_many_terms = case.label.startswith(("length", "long sum"))
    if device.startswith("cuda") and is_half_cumsum and is_many_terms and is_inaccurate:
        return "https://github.com/pytorch/pytorch/issues/180150"  # CUDA adds in 16 bits, and the CPU in 32
    return ""


def _where(rows: pd.DataFrame) -> str:
    names = rows.operation + (rows.variant == "compiled").map({True: " when compiled", False: ""})
    where = wording.listed(list(names.unique()))
    known = (rows.known != "").sum()
    if not known:
        return where
    return f"{where}; known upstream" if known == len(rows) else f"{where}; {known:,} known upstream"
