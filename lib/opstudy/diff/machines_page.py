"""One page of several machines' runs, side by side. Each figure comes from one run: nothing is pooled."""

import itertools
from collections.abc import Iterable, Sequence

from opstudy.analysis import conditions
from opstudy.analysis.experiment import Experiment, Run, case_key
from opstudy.diff import rendering
from opstudy.diff.comparing import Status, statuses
from opstudy.show import cards, tabulate, wording
from opstudy.show.markup import Cell, Table

_ALWAYS_SHOWN = ("CPU", "logical cores", "device", "threads", "torch", "preset")


def page(runs: Sequence[Run]) -> str:
    measured = [run for run in runs if run.studies]
    names, keys = [run.name for run in measured], dict.fromkeys(key for run in measured for key in run.experiments)
    experiments = {", ".join(key): {f"on {run.name}": run.experiments.get(key) for run in measured} for key in keys}
    failures: dict[tuple[str, str], list[str]] = {}
    for run in runs:
        for study, reason in run.failures.items():
            failures.setdefault((run.name, reason), []).append(study)
    described = [each for each in conditions.side_by_side(measured) if each.differs or each.name in _ALWAYS_SHOWN]
    return rendering.render(
        "machines.html",
        title=f"opstudy: {wording.counted(len(runs), 'machine')}",
        count=len(measured),
        failures=failures,
        cautions=_cautions(measured),
        conditions=conditions_table(described, names),
        answers=_answers(measured),
        disagreements=status_table((row for row in statuses(measured) if len({*row.by_run} - {""}) > 1), names),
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


def status_table(changed: Iterable[Status], names: list[str]) -> Table:
    """Variants whose statuses differ in the same way share a row."""
    variants: dict[tuple, list[str]] = {}
    for row, inputs in by_variant(changed):
        variants.setdefault((row.study, row.experiment, row.by_run, inputs, row.message), []).append(row.variant)
    return Table(
        [
            {"variant": Cell(wording.named(own, len(own)), "strong", f"({study}, {experiment})"), "at": inputs}
            | {f"in {name}": Cell(status or "absent", "status") for name, status in zip(names, by_run, strict=True)}
            | {"why": message}
            for (study, experiment, by_run, inputs, message), own in variants.items()
        ]
    )


def by_variant(rows: Iterable[Status]) -> list[tuple[Status, str]]:
    """The first row of each variant's pattern of statuses, with all the inputs that have that pattern."""
    groups: dict[tuple, list[Status]] = {}
    for row in rows:
        groups.setdefault((row.study, row.experiment, row.variant, row.by_run), []).append(row)
    inputs = ([row.edge_case or wording.case_label(row.case) for row in own] for own in groups.values())
    return [(own[0], wording.listed(labels)) for own, labels in zip(groups.values(), inputs, strict=True)]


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
            key = f"{card.operation} against {card.decision.baseline}"
            rows.setdefault(key, {**blank})[f"on {run.name}"] = Cell(card.answer, "strong", card.lead)
    return Table(list(rows.values()))


def _figures(experiments: dict[str, Experiment | None]) -> Table:
    by_case: dict[str, dict[str, dict[str, Cell | str]]] = {}
    for heading, experiment in experiments.items():
        for row in experiment.rows.itertuples() if experiment else ():
            blank = {"case": wording.case_label(row.case), "variant": row.variant} | dict.fromkeys(
                experiments, "not run"
            )
            figures = Cell(wording.seconds(row.seconds), "strong", f"{tabulate.speedup(row)} {tabulate.verdict(row)}")
            cells = by_case.setdefault(case_key(row.case), {}).setdefault(row.variant, {**blank})
            cells[heading] = (
                figures if row.status == "ok" else Cell(row.status, "status", figures.text * (row.seconds > 0))
            )
    return Table([row for own in by_case.values() for row in own.values()])
