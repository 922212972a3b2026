"""One page of several machines' runs, side by side. Each figure comes from one run: nothing is pooled."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opstudy.analysis.conditions import CPU, DEVICE, LOGICAL_CORES, PRESET, THREADS, side_by_side
from opstudy.analysis.experiment import Experiment, Run, case_key
from opstudy.diff import stored_runs
from opstudy.diff.statuses import statuses
from opstudy.diff.tabulate import conditions_table, status_table
from opstudy.errors import UsageError
from opstudy.show import cards, markup, tabulate, wording
from opstudy.show.markup import Cell, Table
from opstudy.system import files

_ALWAYS_SHOWN = (CPU, LOGICAL_CORES, DEVICE, THREADS, "torch", PRESET)

_Row = dict[str, Cell | str]


def render(folders: Sequence[Path]) -> Path:
    """Write the page for the runs in these folders, and return its path."""
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UsageError("one of these runs is given twice; name each run once")
    path = stored_runs.page_path("machines", folders)
    files.write_text(path, _page(stored_runs.load(folders)))
    return path


def _page(runs: Sequence[Run]) -> str:
    measured = [run for run in runs if run.studies]
    names = [run.name for run in measured]
    conditions = [
        condition for condition in side_by_side(measured) if condition.differs or condition.name in _ALWAYS_SHOWN
    ]
    disagreements = [status for status in statuses(measured) if len(set(status.by_run) - {""}) > 1]
    return markup.render(
        "machines.html",
        "opstudy.diff",
        title=f"opstudy: {wording.counted(len(runs), 'machine')}",
        run_count=len(measured),
        failures=_failures(runs),
        cautions=_cautions(measured),
        conditions=conditions_table(conditions, names),
        answers=_answers(measured),
        disagreements=status_table(disagreements, names),
        figure_tables=_figure_tables(measured),
    )


def _failures(runs: Sequence[Run]) -> dict[tuple[str, str], list[str]]:
    """Return the studies that failed, by run and reason."""
    studies: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for study, reason in run.failures.items():
            studies.setdefault((run.name, reason), []).append(study)
    return studies


def _cautions(runs: list[Run]) -> dict[str, list[str]]:
    """Return each caution, with the names of the runs that it applies to."""
    run_names: dict[str, list[str]] = {}
    for run in runs:
        for caution in tabulate.cautions(list(run.experiments.values())):
            run_names.setdefault(caution, []).append(run.name)
    for first, second in itertools.combinations(runs, 2):
        shared = [f"{study}, {experiment}" for study, experiment in first.shared_with(second)]
        if shared:
            listed = wording.listed(shared)
            caution = f"They hold the same measurement of {listed}, so their figures do not confirm each other."
            run_names[caution] = wording.distinct([*run_names.get(caution, []), first.name, second.name])
    return run_names


def _answers(runs: list[Run]) -> Table:
    """Return a table of what to use, with a row for each operation and a column for each run."""
    not_run: _Row = {_heading(run): "not run" for run in runs}
    rows: dict[tuple[str, str], _Row] = {}
    for run in runs:
        for study in run.studies.values():
            for card in cards.cards(study):
                key = (card.operation, card.decision.baseline)
                row = rows.setdefault(key, {"Operation": card.operation, **not_run})
                row[_heading(run)] = Cell(card.answer, "strong", card.subtitle)
    return Table(list(rows.values()))


def _figure_tables(runs: list[Run]) -> dict[str, Table]:
    """Return, by title, a table of times for each experiment that has cases."""
    experiments_by_heading = {_heading(run): run.experiments for run in runs}
    tables = {}
    for study, name in wording.distinct(key for run in runs for key in run.experiments):
        columns = {heading: experiments.get((study, name)) for heading, experiments in experiments_by_heading.items()}
        table = _figures(columns)
        if table.rows:
            tables[f"{study}, {name}"] = table
    return tables


def _figures(columns: dict[str, Experiment | None]) -> Table:
    """Return a table with a row for each case and variant, and a column for each run of the experiment."""
    not_run: _Row = dict.fromkeys(columns, "not run")
    rows_by_case: dict[str, dict[str, _Row]] = {}
    for heading, experiment in columns.items():
        if experiment is None:
            continue
        for row in experiment.rows.itertuples():
            rows_by_variant = rows_by_case.setdefault(case_key(row.case), {})
            if row.variant not in rows_by_variant:
                rows_by_variant[row.variant] = {"case": wording.case_label(row.case), "variant": row.variant, **not_run}
            rows_by_variant[row.variant][heading] = _figure(row)
    return Table([row for rows_by_variant in rows_by_case.values() for row in rows_by_variant.values()])


def _figure(row: Any) -> Cell:
    """Return the cell for a row of the frame: its time and speed-up, or else its status."""
    if not row.seconds > 0:
        return Cell(row.status, "status")
    if row.status != "ok":
        return Cell(row.status, "status", wording.seconds(row.seconds))
    return Cell(wording.seconds(row.seconds), "strong", f"{tabulate.speedup(row)} {tabulate.verdict(row)}")


def _heading(run: Run) -> str:
    return f"on {run.name}"
