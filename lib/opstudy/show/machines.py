"""One page of several machines' runs, side by side. Each figure comes from one run: nothing is pooled."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from opstudy.analysis import conditions
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.runs import Run, case_key, reused
from opstudy.show import pages, recommend, tabulate, wording

_ALWAYS_SHOWN = ("CPU", "logical cores", "device", "threads", "torch", "preset")


@dataclass(frozen=True)
class _Line:
    """A row of a table, with a cell for each machine; None where its run lacks the row."""

    place: str
    variant: str
    cells: list[dict[str, str] | None]


def page(runs: Sequence[Run]) -> str:
    measured = [run for run in runs if run.studies]
    held = [run.experiments for run in measured]
    experiments = {", ".join(key): [own.get(key) for own in held] for each in held for key in each}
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
        disagreements={title: lines for title, each in experiments.items() if (lines := _disagreements(each))},
        times={title: lines for title, each in experiments.items() if (lines := _times(each))},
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


def _times(experiments: list[Experiment | None]) -> list[_Line]:
    cases = {case_key(case): case for each in experiments if each for case in each.times}
    labels = wording.case_labels(cases.values(), brief=False)
    found: dict[str, dict[str, list[dict[str, str] | None]]] = {case: {} for case in cases}
    for place, experiment in enumerate(experiments):
        if experiment:
            for case, cell in zip(experiment.rows["case"], tabulate.table(experiment), strict=True):
                found[case_key(case)].setdefault(cell["variant"], [None] * len(experiments))[place] = cell
    return [_Line(labels[cases[case]], name, cells) for case, rows in found.items() for name, cells in rows.items()]


def _disagreements(experiments: list[Experiment | None]) -> list[_Line]:
    """The inputs on which a variant's status depends on the machine, gathered by variant and pattern."""
    found: dict[tuple[str, str], list[dict[str, str] | None]] = {}
    for place, experiment in enumerate(experiments):
        for row in experiment.checks.itertuples() if experiment else ():
            cells = found.setdefault((row.edge_case, row.variant), [None] * len(experiments))
            cells[place] = {"status": row.status, "note": row.message}
    patterns: dict[tuple[str | None, ...], list[_Line]] = {}
    for line in [*(_Line(*key, cells) for key, cells in found.items()), *_times(experiments)]:
        statuses = [cell["status"] if cell else None for cell in line.cells]
        if len(set(statuses) - {None}) > 1:
            patterns.setdefault((line.variant, *statuses), []).append(line)
    return [
        _Line(wording.listed([line.place for line in lines]), lines[0].variant, lines[0].cells)
        for lines in patterns.values()
    ]
