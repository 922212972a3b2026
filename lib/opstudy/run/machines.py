"""One page of several machines' runs, side by side. Each figure comes from one run: nothing is pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opstudy import store
from opstudy.analysis import changes
from opstudy.analysis.experiment import Experiment
from opstudy.errors import UsageError
from opstudy.results import Results, load_any
from opstudy.run import conditions
from opstudy.show import pages, recommend, tabulate, wording
from opstudy.system import files

_ALWAYS_SHOWN = ("CPU", "logical cores", "device", "threads", "torch", "preset")


@dataclass(frozen=True)
class _Line:
    """A row of a table, with a cell for each machine; None where its run lacks the row."""

    place: str
    variant: str
    cells: list[dict[str, str] | None]


def render(folders: Sequence[Path]) -> Path:
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UsageError("one of these runs is given twice")
    names = conditions.names(folders)
    loaded = dict(zip(names, map(load_any, folders), strict=True))
    measured = {name: run for name, run in loaded.items() if run.studies}
    runs = list(measured.values())
    held = [{(each.study, each.name): each for each in run.experiments} for run in runs]
    experiments = {", ".join(key): [own.get(key) for own in held] for each in held for key in each}
    failures: dict[tuple[str, str], list[str]] = {}
    for name, folder in zip(names, folders, strict=True):
        for study, reason in store.failures(folder).items():
            failures.setdefault((name, reason), []).append(study)
    text = pages.templates().get_template("machines.html")
    path = conditions.page_path("machines", names)
    files.write_text(
        path,
        text.render(
            title=f"opstudy: {wording.counted(len(names), 'machine')}",
            names=list(measured),
            failures=failures,
            cautions=_cautions(measured),
            conditions=[each for each in conditions.side_by_side(runs) if each.differs or each.name in _ALWAYS_SHOWN],
            answers=_answers(runs),
            disagreements={title: lines for title, each in experiments.items() if (lines := _disagreements(each))},
            times={title: lines for title, each in experiments.items() if (lines := _times(each))},
        ),
    )
    return path


def _cautions(runs: dict[str, Results]) -> dict[str, list[str]]:
    notes: dict[str, list[str]] = {}
    for name, run in runs.items():
        for note in tabulate.cautions(run.experiments):
            notes.setdefault(note, []).append(name)
    return notes


def _answers(runs: list[Results]) -> dict[str, list[list[recommend.Recommendation]]]:
    answers: dict[str, list[list[recommend.Recommendation]]] = {}
    for place, run in enumerate(runs):
        for answer in (each for study in run.studies.values() for each in recommend.recommendations(study)):
            title = ", ".join(dict.fromkeys([answer.study, answer.operation]))
            answers.setdefault(title, [[] for _ in runs])[place].append(answer)
    return answers


def _times(experiments: list[Experiment | None]) -> list[_Line]:
    cases = {changes.case_key(case): case for each in experiments if each for case in each.times}
    labels = wording.case_labels(cases.values(), brief=False)
    found: dict[str, dict[str, list[dict[str, str] | None]]] = {case: {} for case in cases}
    for place, experiment in enumerate(experiments):
        if experiment:
            for case, cell in zip(experiment.rows["case"], tabulate.table(experiment), strict=True):
                found[changes.case_key(case)].setdefault(cell["variant"], [None] * len(experiments))[place] = cell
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
