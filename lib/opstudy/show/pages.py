"""HTML pages from stored results. Each is one file that makes no request, and is complete without its script."""

import base64
import hashlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any

from markupsafe import Markup

from opstudy.analysis import conditions
from opstudy.analysis.experiment import Experiment, StudyRecord
from opstudy.analysis.provenance import Claim
from opstudy.show import answers, cards, cells, faults, figures, findings, markup, tabulate

_CARDS_IN_A_ROW = 3


@dataclass(frozen=True)
class StudyView:
    """What a page shows of one study."""

    name: str
    title: str
    record: StudyRecord
    blocks: list[cells.Block]  # the notebook's text, code and outputs, or plain plots if there is no notebook
    faults: list[faults.Fault]

    @cached_property
    def cards(self) -> list[cards.Card]:
        return cards.cards(self.record)

    @property
    def timed(self) -> list[Experiment]:
        return [each for each in self.record.experiments if each.cases]

    @property
    def answer(self) -> list[str]:
        """To the question in its title."""
        if self.cards and not self.record.provenance.conclusion:
            return [self.cards[0].answer]
        return answers.conclusion(self.record).splitlines()

    @property
    def main_fault(self) -> Any:
        """The wrong output of the variant that the first warning is about."""
        wrong = {each.variants[0]: each for each in self.faults[::-1] if each.status == "wrong" and each.example.input}
        return next((wrong[name] for card in self.cards for name in card.decision.failed if name in wrong), None)

    @property
    def machine(self) -> dict[str, str]:
        lines: dict[str, list[str]] = {kind: [] for kind in conditions.KINDS}
        for (kind, name), setting in conditions.of_study(self.record, [self.record]).items():
            if kind != "source" or name == "commit":  # a digest means something only beside another
                lines[kind].append(f"{name}: {setting}")
        if made := [each.provenance for each in self.record.experiments]:
            lines["Run"] = [made[0].started, f"{sum(each.elapsed_seconds for each in made):.0f} s of measuring"]
        lines["Repeat it"] = [shlex.join(self.record.provenance.command)]
        return {heading.capitalize(): " · ".join(parts) for heading, parts in lines.items() if any(parts)}


def study_view(record: StudyRecord, notebook: Mapping[str, Any] | None = None) -> StudyView:
    name, experiments = record.name, record.experiments
    if notebook is None:
        plotted = [block for each in experiments if each.cases for block in _plots(each, experiments, with_rows=True)]
        return StudyView(name, name, record, plotted, faults.faults(experiments))
    body, title = list(notebook["cells"]), name
    if body and body[0]["cell_type"] == "markdown" and body[0]["source"].startswith("# "):
        title, _, introduction = body[0]["source"][2:].partition("\n")
        body[0] = {**body[0], "source": introduction}
    # A notebook that times nothing is about its checks, and shows them itself.
    found = faults.faults(experiments) if any(each.cases for each in experiments) else []
    return StudyView(name, title, record, cells.blocks(body), found)


def page(
    title: str,
    studies: list[StudyView],
    failures: Mapping[str, str],
    *,
    with_summary: bool,
    published: Mapping[str, Sequence[str]] | None = None,
    is_alone: bool = False,
) -> str:
    """A run's index if `with_summary`, or else the page of one study, which stands beside the index unless `is_alone`.

    `published` has the claim and the published figure of each built-in study, to list those that this run lacks.
    """
    studies = _own_first(studies)
    experiments = [experiment for study in studies for experiment in study.record.experiments]
    claims = [claim for study in studies for claim in study.record.provenance.claims]
    tested = {study.name for study in studies if study.record.provenance.claims}
    for study, (claim, figure) in published.items() if published and tested & published.keys() else ():
        note = f"The {study} study failed." if study in failures else f"To test it, run: opstudy report {study}"
        claims += [] if study in tested else [Claim(claim, figure, note=note)]
    # Each study's first card comes first. The rest are folded down to their headlines, so that all fit on one screen.
    every = [card for study in studies for card in study.cards]
    leading = sorted(every, key=lambda card: not any(card in study.cards[:1] for study in studies))
    whole = [card for card in every if card in leading[:_CARDS_IN_A_ROW] or len(studies) == 1]
    script = (resources.files("opstudy.show") / "templates" / "page.js").read_text("utf-8")
    return markup.render(
        "page.html",
        title=title,
        studies=studies,
        experiments=experiments,
        whole=whole,
        folded=[card for card in every if card not in whole],
        failures=failures,
        is_index=with_summary,
        links_to_index=not with_summary and not is_alone,
        claims=findings.claims_table(claims) if claims else None,
        tabulate=tabulate,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def results_page(records: list[StudyRecord]) -> str:
    title = ", ".join(record.name for record in records)
    return page(title, list(map(study_view, records)), {}, with_summary=len(records) > 1, is_alone=True)


def notebook_view(studies: list[StudyRecord]) -> str:
    experiments = [each for study in studies for each in study.experiments]
    timed = [(each, _plots(each, experiments, with_rows=False)) for each in experiments if each.cases]
    values = {"opening": answers.opening(studies), "timed": timed, "faults": faults.faults(experiments)}
    return markup.render("notebook.html", experiments=experiments, tabulate=tabulate, **values)


def headlines(studies: list[StudyView]) -> list[str]:
    """One plain line for each card."""
    lines = []
    for study in _own_first(studies):
        lines += [f"{card.title}: {card.answer}" for card in study.cards] or [f"{study.name}: {' '.join(study.answer)}"]
    return lines


def _own_first(studies: list[StudyView]) -> list[StudyView]:
    """The command gives a built-in study by its name, and one of the user's by its file."""
    return sorted(studies, key=lambda study: study.name in study.record.provenance.command[2:3])


def _plots(experiment: Experiment, among: list[Experiment], *, with_rows: bool) -> list[Any]:
    """A sweep of threads is always plotted."""
    kinds: list[Any] = [{"x": "threads", "y": "seconds"}] * (len(experiment.provenance.thread_counts) > 1)
    if not (kinds := kinds + [{}] * with_rows):
        return []
    from opstudy.show import plots  # matplotlib is slow to import

    drawn = (
        plots.plot(experiment, plots.styles(among), experiment.cases, experiment.variants, **each) for each in kinds
    )
    return [cells.figure(*figures.bundle(figure)) for figure in drawn]
