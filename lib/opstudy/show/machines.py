"""One page of several machines' runs, side by side. Each figure comes from one run: nothing is pooled."""

import itertools
from collections.abc import Sequence

import pandas as pd
from markupsafe import Markup

from opstudy.analysis import conditions
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.runs import Run, case_key, reused
from opstudy.show import markup, pages, recommend, tabulate, wording

_ALWAYS_SHOWN = ("CPU", "logical cores", "device", "threads", "torch", "preset")
_Cell = dict[str, str] | None  # None if that machine's run lacks the row
_Row = tuple[str, str, list[_Cell]]  # the inputs, the variant, and a cell for each machine


def page(runs: Sequence[Run]) -> str:
    measured = [run for run in runs if run.studies]
    held = [run.experiments for run in measured]
    experiments = {", ".join(key): [own.get(key) for own in held] for each in held for key in each}
    timed = {title: _timed_rows(each) for title, each in experiments.items()}
    disagreements = {title: _disagreements(each, timed[title]) for title, each in experiments.items()}
    failures: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for study, reason in run.failures.items():
            failures.setdefault((run.name, reason), []).append(study)
    described = conditions.side_by_side(measured)
    template = pages.templates().get_template("machines.html")
    return template.render(
        title=f"opstudy: {wording.counted(len(runs), 'machine')}",
        names=[run.name for run in measured],
        failures=failures,
        cautions=_cautions(measured),
        conditions=labelled(described[described.differs | described.name.isin(_ALWAYS_SHOWN)]),
        answers=_answers(measured),
        disagreements=[(title, *row) for title, rows in disagreements.items() for row in rows],
        tables={title: _table(rows, measured) for title, rows in timed.items() if rows},
    )


def labelled(described: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Each condition's label, and its setting in each run."""
    return [
        (row.name + (f" ({', '.join(row.studies)})" if row.studies else ""), [each or "none" for each in row.settings])
        for row in described.itertuples()
    ]


def _cautions(runs: list[Run]) -> dict[str, list[str]]:
    notes: dict[str, list[str]] = {}
    for run in runs:
        for note in tabulate.cautions(list(run.experiments.values())):
            notes.setdefault(note, []).append(run.name)
    for first, second in itertools.combinations(runs, 2):
        if names := wording.listed([", ".join(key) for key in reused(first, second)]):
            note = f"They hold the same measurement of {names}, so their figures do not confirm each other."
            notes[note] = list(dict.fromkeys([*notes.get(note, []), first.name, second.name]))
    return notes


def _answers(runs: list[Run]) -> dict[str, list[list[recommend.Recommendation]]]:
    answers: dict[str, list[list[recommend.Recommendation]]] = {}
    for place, run in enumerate(runs):
        for answer in (each for study in run.studies.values() for each in recommend.recommendations(study)):
            title = ", ".join(dict.fromkeys([answer.study, answer.operation]))
            answers.setdefault(title, [[] for _ in runs])[place].append(answer)
    return answers


def _timed_rows(experiments: list[Experiment | None]) -> list[_Row]:
    cases = {case_key(case): case for each in experiments if each for case in each.times}
    labels = wording.case_labels(cases.values(), brief=False)
    found: dict[str, dict[str, list[_Cell]]] = {case: {} for case in cases}
    for place, experiment in enumerate(experiments):
        if experiment:
            for case, cell in zip(experiment.rows["case"], tabulate.table(experiment), strict=True):
                found[case_key(case)].setdefault(cell["variant"], [None] * len(experiments))[place] = cell
    return [(labels[cases[case]], name, cells) for case, rows in found.items() for name, cells in rows.items()]


def _table(rows: list[_Row], runs: list[Run]) -> Markup:
    def figures(cell: _Cell) -> str:
        if cell and cell["status"] == "ok":
            return Markup("<strong>{}</strong> {} {}").format(
                cell["time"], cell["speed-up (95% interval)"], cell["verdict"]
            )
        return markup.status(cell["status"]) if cell else "not run"

    columns = ["case", "variant", *(f"on {run.name}" for run in runs)]
    table = [[case, variant, *map(figures, cells)] for case, variant, cells in rows]
    return markup.html_table(pd.DataFrame(table, columns=columns, dtype=object))


def _disagreements(experiments: list[Experiment | None], timed: list[_Row]) -> list[_Row]:
    """The inputs on which a variant's status depends on the machine, gathered by variant and pattern."""
    checks: dict[tuple[str, str], list[_Cell]] = {}
    for place, experiment in enumerate(experiments):
        for row in experiment.checks.itertuples() if experiment else ():
            cells = checks.setdefault((row.edge_case, row.variant), [None] * len(experiments))
            cells[place] = {"status": row.status, "note": row.message}
    patterns: dict[tuple[str | None, ...], list[_Row]] = {}
    for inputs, variant, cells in [*((*key, cells) for key, cells in checks.items()), *timed]:
        statuses = [cell["status"] if cell else None for cell in cells]
        if len(set(statuses) - {None}) > 1:
            patterns.setdefault((variant, *statuses), []).append((inputs, variant, cells))
    return [(wording.listed([row[0] for row in rows]), rows[0][1], rows[0][2]) for rows in patterns.values()]
