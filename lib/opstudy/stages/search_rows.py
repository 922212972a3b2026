"""Turn what the search found into rows of the stored tables. docs/format.md lists the columns."""

import json
from collections import Counter

from opstudy.analysis.frame import FAULTS
from opstudy.records import Checked, Row, Varied
from opstudy.request import Request
from opstudy.show import scripts
from opstudy.spec import VARIATIONS


def failure_rows(request: Request, checked: Checked) -> list[Row]:
    """Return rows of the table `checks`: a failed variation is an edge case that the user did not have to write."""
    rows: dict[tuple[str, str], Row] = {}
    for (task, name), found in checked.varied.items():
        for failure in filter(_is_failure, _final(found)):
            edge_case = failure.phrase + (" (varied)" if failure.phrase in request.edge_cases else "")
            remedy = f"If that cannot occur, pass vary={_vary_without(request, failure.kind)}"
            row = {"edge_case": edge_case, "variant": name, "variation": failure.kind, "status": failure.status}
            row |= {"message": f"{failure.message}. {remedy}", "checked_against": failure.checked_against}
            row |= {"input": failure.input, "expected": failure.expected, "actual": failure.actual}
            row["remedy"] = remedy  # not stored, but kept of a private message
            row["script"] = scripts.for_variation(request, checked.job.tasks[task].case or {}, failure)
            rows.setdefault((edge_case, name), row)
    return list(rows.values())


def variation_rows(checked: Checked) -> list[Row]:
    """Return the rows of the table `variations`: one for each case, variant, kind and status."""
    rows = []
    for (task, name), found in checked.varied.items():
        counts = Counter((varied.kind, varied.status) for varied in _final(found))
        messages = {(varied.kind, varied.status): varied.message for varied in reversed(_final(found))}
        for (kind, status), count in counts.items():
            row = {"case": checked.job.tasks[task].name, "variant": name, "kind": kind, "status": status}
            rows.append(row | {"count": count, "message": messages[kind, status]})
    return rows


def _final(found: list[Varied]) -> list[Varied]:
    """Keep only the last, and so the smallest, form of a failure."""
    failures = list(filter(_is_failure, found))
    return [varied for varied in found if not _is_failure(varied)] + failures[-1:]


def _is_failure(varied: Varied) -> bool:
    return varied.status in FAULTS


def _vary_without(request: Request, kind: str) -> str:
    """Write the value of `vary=` that leaves out this kind, and those that are left out already."""
    kept = [other for other in request.variations if other != kind]
    choices = min([f"not {other}" for other in VARIATIONS if other not in kept], kept, key=len)
    if not choices:
        return "False"
    return json.dumps(choices[0] if len(choices) == 1 else choices)
