"""Turn opstudy's checks into this study's five statuses, and sum them up in one sentence."""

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
# Many back ends say that an input is unsupported with a RuntimeError or a TypeError.
_UNSUPPORTED = re.compile(r"not (\w+ )?(implemented|supported)|unsupported|does(n't| not) support", re.IGNORECASE)
# The start of a message such as "got 2048 at [2060], expected 2061", in which both values are finite numbers.
_INACCURATE = re.compile(r"(gradient: )?got -?\d[^,]*(, \d+)*\]?, expected -?\d")


def classify(results: Results, cases: Sequence[Case]) -> pd.DataFrame:
    """Return a row for each variant and case of one experiment.

    Its column `known` holds the address of an upstream report of the fault, or is empty.
    """
    cases_by_name = {case.name: case for case in cases}
    device = json.loads(results.provenance.set_index("key").value["device"])
    rows = []
    for check in results.checks.itertuples():
        case = cases_by_name[check.edge_case]
        status, message = _status_and_message(case, check)
        rows.append(
            {
                "variant": check.variant,
                "device": device,
                "operation": case.operation,
                "dtype": case.dtype,
                "edge_case": case.name,
                "status": status,
                "message": message,
                "known": _upstream_report(case, device, status, message),
                "case": case,
            }
        )
    return pd.DataFrame(rows)


def _status_and_message(case: Case, check: Any) -> tuple[str, str]:
    """Return this study's status and message for a row of `Results.checks`."""
    if check.status == "ok":
        if check.fallback:
            return "fell back", f"right, but ran on the CPU: {check.fallback}"
        return "right", check.message
    if check.status in ("wrong", "unsupported"):
        return check.status, check.message
    # CUDA refuses with a device-side assert. That ends the process, and can be recorded as a crash.
    if check.status in ("error", "crashed") and refuses_index(check.message) and case.is_out_of_range():
        return "right", f"refused the index: {check.message}"
    if check.status == "error" and _UNSUPPORTED.search(check.message):
        return "unsupported", check.message
    return "crashed", check.message


def _upstream_report(case: Case, device: str, status: str, message: str) -> str:
    """Return the address of the report of this fault, or "" if none is known.

    It matches narrowly, since a report of lost precision must not excuse a NaN, a wrong shape or a crash.
    """
    is_inaccurate = status == "wrong" and _INACCURATE.match(message) is not None
    is_half_cumsum = case.call == "cumsum" and case.dtype in ("float16", "bfloat16")
    has_many_terms = case.label.startswith(("length", "long sum"))
    if device.startswith("cuda") and is_half_cumsum and has_many_terms and is_inaccurate:
        return "https://github.com/pytorch/pytorch/issues/180150"  # CUDA adds in 16 bits, and the CPU in 32
    return ""


def conclusion(outcomes: pd.DataFrame) -> str:
    """Return one sentence that sums up the rows that `classify` gave."""
    device, total = outcomes.device.iloc[0], len(outcomes)
    if (outcomes.status == "right").all():
        if total == 1:
            return f"On {device}, the one check is right."
        return f"On {device}, all {total:,} checks are right."

    clauses = []
    for status in STATUSES:
        rows = outcomes[outcomes.status == status]
        if rows.empty:
            continue
        clause = _count_with_status(len(rows), status)
        if status != "right":
            clause += f" ({_affected_operations(rows)})"
        clauses.append(clause)
    return f"Of {wording.counted(total, 'check')} on {device}, {wording.listed(clauses, len(clauses))}."


def _count_with_status(count: int, status: str) -> str:
    """Return words such as "1 is wrong" or "2 crashed"."""
    if status in ("crashed", "fell back"):
        return f"{count:,} {status}"
    verb = "is" if count == 1 else "are"
    return f"{count:,} {verb} {status}"


def _affected_operations(rows: pd.DataFrame) -> str:
    """Name the operations in these rows, and say how many of the faults are known upstream."""
    names = rows.operation.mask(rows.variant == "compiled", rows.operation + " when compiled")
    operations = wording.listed(list(names.unique()))
    known_count = (rows.known != "").sum()
    if known_count == 0:
        return operations
    if known_count == len(rows):
        return f"{operations}; known upstream"
    return f"{operations}; {known_count:,} known upstream"
