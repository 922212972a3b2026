"""One page of several machines' runs, side by side. Each figure comes from one run: nothing is pooled."""

import itertools
from collections.abc import Sequence

from opstudy.analysis import conditions
from opstudy.analysis.diff import rows_by_input
from opstudy.analysis.experiment import Experiment, Run, case_key
from opstudy.show import cards, markup, tabulate, wording
from opstudy.show.markup import Cell, Row, Table

_ALWAYS_SHOWN = ("CPU", "logical cores", "device", "threads", "torch", "preset")


def page(runs: Sequence[Run]) -> str:
    measured = [run for run in runs if run.studies]
    keys = dict.fromkeys(key for run in measured for key in run.experiments)
    experiments = {", ".join(key): {f"on {run.name}": run.experiments.get(key) for run in measured} for key in keys}
    failures: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for study, reason in run.failures.items():
            failures.setdefault((run.name, reason), []).append(study)
    described = [each for each in conditions.side_by_side(measured) if each.differs or each.name in _ALWAYS_SHOWN]
    return markup.render(
        "machines.html",
        title=f"opstudy: {wording.counted(len(runs), 'machine')}",
        count=len(measured),
        failures=failures,
        cautions=_cautions(measured),
        conditions=conditions_table(described, [run.name for run in measured]),
        answers=_answers(measured),
        disagreements=Table([row for title, each in experiments.items() for row in _disagreements(title, each)]),
        tables={title: table for title, each in experiments.items() if (table := _figures(each)).rows},
    )


def conditions_table(described: list[conditions.Condition], names: list[str]) -> Table:
    return Table(
        [
            {"Condition": Cell(each.name, "strong", f"({', '.join(each.studies)})" if each.studies else "")}
            | {f"in {name}": setting or "none" for name, setting in zip(names, each.settings, strict=True)}
            for each in described
        ]
    )


def _cautions(runs: list[Run]) -> dict[str, list[str]]:
    notes: dict[str, list[str]] = {}
    for run in runs:
        for note in tabulate.cautions(list(run.experiments.values())):
            notes.setdefault(note, []).append(run.name)
    for first, second in itertools.combinations(runs, 2):
        if names := wording.listed([", ".join(key) for key in first.shared_with(second)]):
            note = f"They hold the same measurement of {names}, so their figures do not confirm each other."
            notes[note] = list(dict.fromkeys([*notes.get(note, []), first.name, second.name]))
    return notes


def _answers(runs: list[Run]) -> Table:
    rows: dict[str, dict[str, Cell | str]] = {}
    for run in runs:
        for card in (card for study in run.studies.values() for card in cards.cards(study)):
            blank = {"Operation": card.operation} | {f"on {each.name}": "not run" for each in runs}
            detail = " ".join([card.evidence, *card.limits[:2], *card.speeds[: card.has_ratio]])
            key = f"{card.operation} against {card.decision.baseline}"
            rows.setdefault(key, {**blank})[f"on {run.name}"] = Cell(card.headline, "strong", detail)
    return Table(list(rows.values()))


def _figures(experiments: dict[str, Experiment | None]) -> Table:
    cases = {case_key(case): case for each in experiments.values() if each for case in each.cases}
    labels = wording.case_labels(cases.values(), brief=False)
    rows: dict[str, dict[str, dict[str, Cell | str]]] = {case: {} for case in cases}
    for heading, experiment in experiments.items():
        for row in experiment.rows.itertuples() if experiment else ():
            blank = {"case": labels[cases[case_key(row.case)]], "variant": row.variant} | dict.fromkeys(
                experiments, "not run"
            )
            figures = Cell(wording.seconds(row.seconds), "strong", f"{tabulate.speedup(row)} {tabulate.verdict(row)}")
            cell = figures if row.status == "ok" else Cell(row.status, "status")
            rows[case_key(row.case)].setdefault(row.variant, {**blank})[heading] = cell
    return Table([row for own in rows.values() for row in own.values()])


def _disagreements(title: str, experiments: dict[str, Experiment | None]) -> list[Row]:
    """The inputs on which a variant's status depends on the machine, gathered by variant and pattern."""
    runs = {heading: rows_by_input(experiment) for heading, experiment in experiments.items()}
    places = dict.fromkeys(place for rows in runs.values() for place in rows)
    labels = wording.case_labels({case for case, _, _ in places if case}, brief=False)
    patterns: dict[tuple, list[tuple[str, str, str]]] = {}
    for place in places:
        statuses = [rows[place].status if place in rows else None for rows in runs.values()]
        if len(set(statuses) - {None}) > 1:
            patterns.setdefault((place[2], *statuses), []).append(place)
    found: list[Row] = []
    for (variant, *_), group in patterns.items():
        inputs = wording.listed([edge_case or labels[case] for case, edge_case, _ in group])
        cells: dict[str, Cell | str] = {"Variant": Cell(variant, "strong", f"at {inputs} ({title})")}
        for heading, rows in runs.items():
            row = rows.get(group[0])
            cells[heading] = Cell(row.status, "status", row.message * (row.status != "ok")) if row else "not run"
        found.append(cells)
    return found
