"""Results as they are printed, or pasted into a pull request. Both start with the answer."""

import textwrap
from collections.abc import Iterator, Sequence

from opstudy.analysis.experiment import Experiment, StudyRecord, is_check_only
from opstudy.show import cards, correctness, markup, tabulate, variations, wording
from opstudy.show.faults import Fault, faults

_MOST_FAULTS = 10
_CODE_INDENT = "    "  # a line that starts with this is code, in a conclusion as in Markdown


def answer(studies: Sequence[StudyRecord]) -> list[str]:
    """Return the lines of each study's conclusion, or else a sentence for each of its operations."""
    titled_answers = []
    for study in studies:
        if study_cards := _answering_cards(study):
            titled_answers += [(card.title, card.answer) for card in study_cards]
        else:
            titled_answers.append((study.name, conclusion(study)))

    lines = []
    for title, text in titled_answers:
        if len(titled_answers) > 1:
            text = f"{title}: {text}"
        lines += text.splitlines()
    return lines


def conclusion(study: StudyRecord) -> str:
    """Return the text that sums up a study where no card does."""
    if study.provenance.conclusion:
        return study.provenance.conclusion
    if is_check_only(study.experiments):
        return "\n".join(correctness.sentence(experiment) for experiment in study.experiments)
    statuses = [status for experiment in study.experiments for status in experiment.checks.status]
    if statuses:
        return f"{statuses.count('ok'):,} of {wording.counted(len(statuses), 'check')} passed."
    return "This study recommends nothing."


def opening(studies: Sequence[StudyRecord]) -> list[str]:
    """Return the answer's lines. If there is only one card, add where its advice stops holding, and its code."""
    lines = answer(studies)
    if len(studies) == 1:
        study_cards = _answering_cards(studies[0])
        if len(study_cards) == 1:
            lines += _card_details(study_cards[0])
    return [line for line in lines if line]


def as_text(studies: Sequence[StudyRecord]) -> str:
    texts = [part.text() if isinstance(part, markup.Table) else _wrapped(part) for part in _parts(studies)]
    return wording.joined("\n\n", texts) or "These results hold no study."


def as_markdown(studies: Sequence[StudyRecord]) -> str:
    experiments = [experiment for study in studies for experiment in study.experiments]
    verb = "Checked" if is_check_only(experiments) else "Measured"
    parts = [*_parts(studies), [f"{verb} with opstudy: {tabulate.conditions(experiments)}"]]
    texts = [part.markdown() if isinstance(part, markup.Table) else _paragraphs(part) for part in parts]
    return wording.joined("\n\n", texts) + "\n"


def _answering_cards(study: StudyRecord) -> list[cards.Card]:
    """Return the study's cards, or none if it has a conclusion, which takes their place."""
    return [] if study.provenance.conclusion else cards.cards(study)


def _card_details(card: cards.Card) -> list[str]:
    lines = [" ".join([card.subtitle, *card.caveats]).strip()]
    if card.is_decided and card.decision.choice != card.decision.baseline:
        lines += [_CODE_INDENT + line for line in card.code(card.decision.choice).splitlines()]
    return lines


def _wrapped(lines: list[str]) -> str:
    """Fit prose to a terminal, and leave code as it is."""
    wrapped = [line if line.startswith(_CODE_INDENT) else textwrap.fill(line, markup.LINE_WIDTH) for line in lines]
    return "\n".join(line.rstrip() for line in wrapped)


def _paragraphs(lines: list[str]) -> str:
    """Return Markdown in which each line of prose is a paragraph, and lines of code stay together."""
    text = ""
    for line in lines:
        if line.startswith(_CODE_INDENT):
            text += f"{line}\n"
        else:
            text += f"\n{markup.literal(line)}\n\n"
    return text.replace("\n\n\n", "\n\n").strip("\n")


def _parts(studies: Sequence[StudyRecord]) -> Iterator[list[str] | markup.Table]:
    """Yield the tables and the groups of lines to show, in order. Notes go below their table, where they have room."""
    experiments = [experiment for study in studies for experiment in study.experiments]
    yield opening(studies)
    yield tabulate.cautions(experiments)
    for experiment in experiments:
        if not experiment.cases:
            continue
        heading = f"{experiment.study}, {experiment.name}. " if len(experiments) > 1 else ""
        yield [heading + tabulate.how_it_ran(experiment)]
        yield tabulate.table(experiment, brief=True, with_notes=False)
        yield _note_lines(experiment) + variations.notes(experiment)

    all_faults = faults(experiments)
    for fault in all_faults[:_MOST_FAULTS]:
        yield _fault_lines(fault)
    if len(all_faults) > _MOST_FAULTS:
        yield [f"Results.checks and Results.summary have {len(all_faults) - _MOST_FAULTS} more."]


def _note_lines(experiment: Experiment) -> list[str]:
    """Return a line for each distinct note, which names the variants and the cases that it applies to."""
    rows_by_note: dict[str, list] = {}
    for row in experiment.rows.itertuples():
        notes = tabulate.notes if row.status == "ok" else tabulate.notes_on_timing  # faults have their own lines
        for note in notes(experiment, row):
            rows_by_note.setdefault(note, []).append(row)

    labels = wording.case_labels(experiment.cases)
    lines = []
    for note, rows in rows_by_note.items():
        cases = wording.distinct(labels[row.case] for row in rows)
        where = f" (at {wording.listed(cases, 3)})" if len(cases) < len(labels) else ""
        lines.append(f"{wording.named(row.variant for row in rows)}{where}: {note}.")
    return lines


def _fault_lines(fault: Fault) -> list[str]:
    """Return a sentence on the fault, and below it its example's values, traceback and script, set as code."""
    lines = [f"{wording.named(fault.variants)} {fault.clause}. {wording.sentence(fault.example.message)}".strip()]
    values = fault.values
    details = [f"{heading}: {cell}" for heading, cell in zip(values.headings, values.rows[0], strict=True)]
    details += fault.example.traceback.splitlines()
    wrapper = textwrap.TextWrapper(markup.LINE_WIDTH, initial_indent=_CODE_INDENT, subsequent_indent=2 * _CODE_INDENT)
    for detail in details:
        lines += wrapper.wrap(detail)
    lines += [_CODE_INDENT + line for line in fault.example.script.splitlines()]
    return lines
