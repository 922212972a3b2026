"""The status of each variant on each input, in several runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opstudy.analysis.experiment import Experiment, Run, case_key
from opstudy.analysis.frame import FAULTS
from opstudy.show import wording


@dataclass(frozen=True)
class Status:
    """A variant's status in one case or edge case, in each of several runs."""

    study: str
    experiment: str
    variant: str
    case: str
    edge_case: str
    by_run: tuple[str, ...]  # empty in a run that lacks the row
    message: str  # from the last run in which the status is not `ok`
    newly_wrong: bool  # in the last run, against the first
    newly_unchecked: bool  # the first run showed it to be right, and the last shows neither that nor a fault

    @property
    def before(self) -> str:
        return self.by_run[0]

    @property
    def after(self) -> str:
        return self.by_run[-1]


def statuses(runs: Sequence[Run]) -> Iterator[Status]:
    """Yield a `Status` for every row that any of the runs has. The last run gives the order."""
    experiments_by_run = [run.experiments for run in runs]
    for study, name in _keys_of_last_first(experiments_by_run):
        yield from _of_experiment(study, name, [experiments.get((study, name)) for experiments in experiments_by_run])


def _of_experiment(study: str, name: str, in_each_run: list[Experiment | None]) -> Iterator[Status]:
    rows_by_run = [_rows_by_input(experiment) for experiment in in_each_run]
    already_failing = in_each_run[0].failed_variants if in_each_run[0] else set()
    for key in _keys_of_last_first(rows_by_run):
        by_run = tuple(rows[key].status if key in rows else "" for rows in rows_by_run)
        latest_first = [rows[key] for rows in reversed(rows_by_run) if key in rows]
        row = next((row for row in latest_first if row.status != "ok"), latest_first[0])
        message = "" if row.status == "ok" else row.message
        newly_wrong = _is_newly_wrong(by_run[0], by_run[-1], row.variant in already_failing)
        newly_unchecked = _is_newly_unchecked(rows_by_run[0].get(key), rows_by_run[-1].get(key))
        yield Status(study, name, row.variant, row.case, row.edge_case, by_run, message, newly_wrong, newly_unchecked)


def _rows_by_input(experiment: Experiment | None) -> dict[tuple[str, str, str], Any]:
    if experiment is None:
        return {}
    return {(case_key(row.case), row.edge_case, row.variant): row for row in experiment.statuses.itertuples()}


def _keys_of_last_first(mappings: Sequence[dict[Any, Any]]) -> list[Any]:
    return wording.distinct(key for mapping in reversed(mappings) for key in mapping)


def _is_newly_wrong(before: str, after: str, variant_failed_before: bool) -> bool:
    if after not in FAULTS:
        return False
    if not before:  # one more input that a faulty variant fails is no news
        return not variant_failed_before
    if before in FAULTS:  # but a wrong answer in place of an error is
        return after == "wrong" and before != "wrong"
    return True


def _is_newly_unchecked(before: Any, after: Any) -> bool:
    if before is None or before.status != "ok":
        return False
    if after is None or after.status not in ("ok", *FAULTS):
        return True
    # Without its reference, the baseline is `ok` by comparison with itself.
    return after.status == "ok" and before.checked_against == "reference" and after.checked_against == after.variant
