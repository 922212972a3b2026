"""The tables of conditions, statuses and times, for the diff and for the page of several runs."""

from collections.abc import Iterable

from opstudy.analysis.conditions import Condition
from opstudy.diff.changes import Change
from opstudy.diff.statuses import Status
from opstudy.show import wording
from opstudy.show.markup import Cell, Row, Table


def conditions_table(conditions: list[Condition], run_names: list[str]) -> Table:
    rows = []
    for condition in conditions:
        studies = f"({', '.join(condition.studies)})" if condition.studies else ""
        row: dict[str, Cell | str] = {"Condition": Cell(condition.name, "strong", studies)}
        for name, setting in zip(run_names, condition.settings, strict=True):
            row[f"in {name}"] = setting or "none"
        rows.append(row)
    return Table(rows)


def status_table(statuses: Iterable[Status], run_names: list[str]) -> Table:
    """Return a table of statuses in each run. Variants whose statuses differ in the same way share a row."""
    groups: dict[tuple, list[str]] = {}
    for status, inputs in by_variant(statuses):
        key = (status.study, status.experiment, status.by_run, inputs, status.message)
        groups.setdefault(key, []).append(status.variant)

    rows = []
    for (study, experiment, by_run, inputs, message), variants in groups.items():
        all_names = wording.named(variants, len(variants))
        row: dict[str, Cell | str] = {"variant": Cell(all_names, "strong", f"({study}, {experiment})"), "at": inputs}
        for name, status_name in zip(run_names, by_run, strict=True):
            row[f"in {name}"] = Cell(status_name or "absent", "status")
        row["why"] = message
        rows.append(row)
    return Table(rows)


def by_variant(statuses: Iterable[Status]) -> list[tuple[Status, str]]:
    """Return one example of each variant's pattern of statuses, with a list of the inputs that have that pattern."""
    groups: dict[tuple, list[Status]] = {}
    for status in statuses:
        groups.setdefault((status.study, status.experiment, status.variant, status.by_run), []).append(status)
    return [(group[0], _listed_inputs(group)) for group in groups.values()]


def _listed_inputs(statuses: list[Status]) -> str:
    return wording.listed([status.edge_case or wording.case_label(status.case) for status in statuses])


def times_table(changes: Iterable[Change]) -> Table:
    return Table([_times_row(change) for change in changes])


def _times_row(change: Change) -> Row:
    verdict = "not evidence" if change.reason_withheld else change.verdict
    return {
        "variant": change.variant,
        "case": f"mean of {change.case_count}" if change.is_mean else wording.case_label(change.case),
        "before": wording.seconds(change.before),
        "after": wording.seconds(change.after),
        "in seconds": wording.ratio(change.seconds.estimate),
        "relative to the baseline": "" if change.variant == change.baseline else wording.ratio(change.relative),
        "verdict": Cell(verdict, "status", change.step) if verdict else "",
    }
