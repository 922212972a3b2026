"""The status of each case and edge case in two runs, and which of them are newly wrong."""

import pandas as pd

from opstudy.analysis.experiment import FAULTS, Experiment
from opstudy.analysis.runs import Run, case_key

_COLUMNS = ["study", "experiment", "variant", "case", "edge_case", "before", "after", "message", "newly_wrong"]


def between(before: Run, after: Run) -> pd.DataFrame:
    """Every row that either run has. It has a `case` or an `edge_case`, and no status in a run that lacks it."""
    earlier, later, found = before.experiments, after.experiments, []
    for key in later | earlier:
        old, new = _rows(earlier.get(key)), _rows(later.get(key))
        cases = {case_key(case): case for run in (earlier, later) if key in run for case in run[key].times}
        known_faulty = earlier[key].failed_variants if key in earlier else set()
        for row in new | old:
            variant, case, edge_case = row
            (was, old_message), (now, new_message) = old.get(row, ("", "")), new.get(row, ("", ""))
            # One more input that a faulty variant fails is no news, but a wrong answer in place of an error is.
            is_known = was in FAULTS if was else variant in known_faulty
            newly_wrong = now in FAULTS and (not is_known or (now == "wrong" and was not in ("", "wrong")))
            message = old_message if now in ("ok", "") else new_message
            found.append((*key, variant, cases.get(case, ""), edge_case, was, now, message, newly_wrong))
    return pd.DataFrame(found, columns=_COLUMNS).astype({"newly_wrong": bool})


def _rows(experiment: Experiment | None) -> dict[tuple[str, str, str], tuple[str, str]]:
    if experiment is None:
        return {}
    rows = {(row.variant, case_key(row.case), ""): row for row in experiment.rows.itertuples()}
    rows |= {(row.variant, "", row.edge_case): row for row in experiment.checks.itertuples()}
    return {key: (row.status, "" if row.status == "ok" else row.message) for key, row in rows.items()}
