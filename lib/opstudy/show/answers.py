"""Results as they are printed, or pasted into a pull request. Both start with the answer."""

import textwrap
from collections.abc import Iterator, Sequence

from opstudy.analysis.experiment import Experiment, StudyRecord
from opstudy.show import cards, markup, tabulate, wording
from opstudy.show.faults import Fault, faults

_MOST_FAULTS = 10
_CODE = "    "  # a line that starts so is code, in a conclusion as in Markdown


def answer(studies: Sequence[StudyRecord]) -> list[str]:
    """Each study's conclusion, or else a sentence for each operation."""
    found = [(study, [] if study.provenance.conclusion else cards.cards(study)) for study in studies]
    has_several = sum(len(own) or 1 for _, own in found) > 1
    lines = []
    for study, own in found:
        lines += [f"{card.title}: " * has_several + card.answer for card in own]
        lines += [] if own else (f"{study.name}: " * has_several + conclusion(study)).splitlines()
    return lines


def conclusion(study: StudyRecord) -> str:
    """What stands for a study that has no card."""
    statuses = [status for experiment in study.experiments for status in experiment.checks.status]
    passed = f"{statuses.count('ok'):,} of {wording.counted(len(statuses), 'check')} passed."
    return study.provenance.conclusion or (passed if statuses else "This study recommends nothing.")


def opening(studies: Sequence[StudyRecord]) -> list[str]:
    """The answer. A lone card adds where that stops holding, and the code to paste."""
    lines = answer(studies)
    if len(studies) == 1 and not studies[0].provenance.conclusion and len(own := cards.cards(studies[0])) == 1:
        (card,), choice = own, own[0].decision.choice
        lines.append(" ".join([card.lead, *card.conditions]).strip())
        if card.is_decided and choice != card.decision.baseline:
            lines += textwrap.indent(card.code(choice), _CODE, lambda _: True).splitlines()
    return list(filter(None, lines))


def as_text(studies: Sequence[StudyRecord]) -> str:
    def wrapped(lines: list[str]) -> str:
        own = (line if line.startswith(_CODE) else textwrap.fill(line, markup.LINE_WIDTH) for line in lines)
        return "\n".join(line.rstrip() for line in own)

    parts = [part.text() if isinstance(part, markup.Table) else wrapped(part) for part in _parts(studies)]
    return "\n\n".join(filter(None, parts)) or "These results hold no study."


def as_markdown(studies: Sequence[StudyRecord]) -> str:
    def paragraphs(lines: list[str]) -> str:
        own = (f"{line}\n" if line.startswith(_CODE) else f"\n{markup.literal(line)}\n\n" for line in lines)
        return "".join(own).replace("\n\n\n", "\n\n").strip("\n")

    machine = tabulate.conditions([each for study in studies for each in study.experiments])
    parts = [*_parts(studies), [f"Measured with opstudy: {machine}"]]
    texts = [part.markdown() if isinstance(part, markup.Table) else paragraphs(part) for part in parts]
    return "\n\n".join(filter(None, texts)) + "\n"


def _parts(studies: Sequence[StudyRecord]) -> Iterator[list[str] | markup.Table]:
    """Tables, and groups of lines. Notes go below their table, where they have room."""
    experiments = [each for study in studies for each in study.experiments]
    yield opening(studies) if studies else []
    yield tabulate.cautions(experiments)
    for experiment in (each for each in experiments if each.cases):
        yield [f"{experiment.study}, {experiment.name}. " * (len(experiments) > 1) + tabulate.basis(experiment)]
        yield tabulate.table(experiment, brief=True, with_notes=False)
        yield _notes(experiment)
    found = faults(experiments)
    yield from map(_fault, found[:_MOST_FAULTS])
    yield [f"Results.checks and Results.summary have {len(found) - _MOST_FAULTS} more."] * (len(found) > _MOST_FAULTS)


def _notes(experiment: Experiment) -> list[str]:
    labels = wording.case_labels(experiment.cases)
    rows_by_note: dict[str, list] = {}
    for row in experiment.rows[experiment.rows.status == "ok"].itertuples():
        for note in tabulate.notes(experiment, row):
            rows_by_note.setdefault(note, []).append(row)
    lines = []
    for note, rows in rows_by_note.items():
        cases = dict.fromkeys(labels[row.case] for row in rows)
        where = f" (at {wording.listed(list(cases), 3)})" if len(cases) < len(labels) else ""
        lines.append(f"{wording.named(row.variant for row in rows)}{where}: {note}.")
    return lines


def _fault(fault: Fault) -> list[str]:
    lines = [f"{wording.named(fault.variants)} {fault.clause}. {wording.sentence(fault.example.message)}".strip()]
    values = fault.values
    details = [f"{heading}: {cell}" for heading, cell in zip(values.headings, values.rows[0], strict=True)]
    for detail in [*details, *fault.example.traceback.splitlines()]:
        lines += textwrap.wrap(detail, markup.LINE_WIDTH, initial_indent=_CODE, subsequent_indent=2 * _CODE)
    return lines
