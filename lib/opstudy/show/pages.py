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
from opstudy.analysis.experiment import Experiment, StudyRecord, is_check_only
from opstudy.analysis.provenance import Claim
from opstudy.show import answers, cards, cells, faults, figures, findings, markup, tabulate, variations
from opstudy.show.faults import Fault

_CARDS_IN_A_ROW = 3


@dataclass(frozen=True)
class StudyView:
    """What a page shows of one study."""

    name: str
    title: str
    record: StudyRecord
    blocks: list[cells.Block]  # the notebook's text, code and outputs, or plain plots if there is no notebook
    faults: list[Fault]

    @cached_property
    def cards(self) -> list[cards.Card]:
        return cards.cards(self.record)

    @property
    def tabulated(self) -> list[Experiment]:
        """The experiments that get a table of results."""
        return _with_cases(self.record.experiments)

    @property
    def is_check_only(self) -> bool:
        return is_check_only(self.record.experiments)

    @property
    def answer(self) -> list[str]:
        """The lines that answer the question in the study's title."""
        if self.cards and not self.record.provenance.conclusion:
            return [self.cards[0].answer]
        return answers.conclusion(self.record).splitlines()

    @property
    def main_fault(self) -> Fault | None:
        """The fault to show on the index: a wrong output, with its input, of the first variant that cards warn of."""
        wrong_outputs = [fault for fault in self.faults if fault.status == "wrong" and fault.example.input]
        for card in self.cards:
            for variant in card.decision.failed:
                for fault in wrong_outputs:
                    if variant in fault.variants:
                        return fault
        return None

    @property
    def machine(self) -> dict[str, str]:
        """The conditions of the run, as a line of text under each heading."""
        parts: dict[str, list[str]] = {kind: [] for kind in conditions.KINDS}
        for (kind, name), setting in conditions.of_study(self.record, [self.record]).items():
            is_digest = kind == "source" and name != conditions.COMMIT  # it means something only beside another
            if not is_digest:
                parts[kind].append(f"{name}: {setting}")
        if experiments := self.record.experiments:
            elapsed = sum(experiment.provenance.elapsed_seconds for experiment in experiments)
            activity = "checking" if self.is_check_only else "measuring"
            parts["Run"] = [experiments[0].provenance.started, f"{elapsed:.0f} s of {activity}"]
        parts["Repeat it"] = [shlex.join(self.record.provenance.command)]
        return {heading.capitalize(): " · ".join(texts) for heading, texts in parts.items() if any(texts)}


def study_view(record: StudyRecord, notebook: Mapping[str, Any] | None = None) -> StudyView:
    """Gather what a page shows of a study. Without a notebook, each experiment gets a plain plot."""
    experiments = record.experiments
    if notebook is None:
        plots = []
        for experiment in _with_cases(experiments):
            plots += _default_plots(experiment, experiments, with_speedups=True)
        return StudyView(record.name, record.name, record, plots, faults.faults(experiments))

    title, body = record.name, list(notebook["cells"])
    if body and body[0]["cell_type"] == "markdown" and body[0]["source"].startswith("# "):
        title, _, introduction = body[0]["source"].removeprefix("# ").partition("\n")
        body[0] = {**body[0], "source": introduction}
    # A notebook that has only edge cases is about its checks, and shows their failures itself.
    study_faults = faults.faults(experiments) if _with_cases(experiments) else []
    return StudyView(record.name, title, record, cells.blocks(body), study_faults)


def page(
    title: str,
    studies: list[StudyView],
    failures: Mapping[str, str],
    *,
    with_summary: bool,
    published: Mapping[str, Sequence[str]] | None = None,
    is_alone: bool = False,
) -> str:
    """Return a run's index if `with_summary`, or else one study's page, which links to the index unless `is_alone`.

    `failures` has the reason for each study that failed. `published` has the claim and the published figure of each
    built-in study, to list those that this run lacks.
    """
    studies = _users_studies_first(studies)
    experiments = [experiment for study in studies for experiment in study.record.experiments]
    claims = [claim for study in studies for claim in study.record.provenance.claims]
    claims += _untested_claims(studies, failures, published or {})
    whole_cards, folded_cards = _arrange_cards(studies)
    script = (resources.files("opstudy.show") / "templates" / "page.js").read_text("utf-8")
    return markup.render(
        "page.html",
        title=title,
        studies=studies,
        experiments=experiments,
        whole_cards=whole_cards,
        folded_cards=folded_cards,
        failures=failures,
        is_index=with_summary,
        is_check_only=is_check_only(experiments),
        links_to_index=not with_summary and not is_alone,
        claims=findings.claims_table(claims) if claims else None,
        tabulate=tabulate,
        variations=variations,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def results_page(records: list[StudyRecord]) -> str:
    """Return the page of `Results.to_html`."""
    title = ", ".join(record.name for record in records)
    views = [study_view(record) for record in records]
    return page(title, views, {}, with_summary=len(records) > 1, is_alone=True)


def notebook_view(studies: list[StudyRecord]) -> str:
    """Return the HTML with which `Results` shows itself in a notebook."""
    experiments = [experiment for study in studies for experiment in study.experiments]
    experiments_with_plots = [
        (experiment, _default_plots(experiment, experiments, with_speedups=False))
        for experiment in _with_cases(experiments)
    ]
    return markup.render(
        "notebook.html",
        opening=answers.opening(studies),
        experiments=experiments,
        experiments_with_plots=experiments_with_plots,
        faults=faults.faults(experiments),
        tabulate=tabulate,
        variations=variations,
    )


def headlines(studies: list[StudyView]) -> list[str]:
    """Return a plain line for each card, and for each study that has none."""
    lines = []
    for study in _users_studies_first(studies):
        if study.cards:
            lines += [f"{card.title}: {card.answer}" for card in study.cards]
        else:
            lines.append(f"{study.name}: {' '.join(study.answer)}")
    return lines


def _with_cases(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Leave out the experiments that have only edge cases."""
    return [experiment for experiment in experiments if experiment.cases]


def _users_studies_first(studies: list[StudyView]) -> list[StudyView]:
    return sorted(studies, key=_is_built_in)


def _is_built_in(study: StudyView) -> bool:
    # The command is "opstudy report <study> ...". It gives a built-in study by its name, and a user's by its file.
    command = study.record.provenance.command
    return len(command) > 2 and command[2] == study.name


def _untested_claims(
    studies: list[StudyView], failures: Mapping[str, str], published: Mapping[str, Sequence[str]]
) -> list[Claim]:
    """Return the published claims that this run did not test. A run that tests none of them lists none."""
    tested = {study.name for study in studies if study.record.provenance.claims}
    if tested.isdisjoint(published):
        return []
    claims = []
    for study, (claim, figure) in published.items():
        if study not in tested:
            note = f"The {study} study failed." if study in failures else f"To test it, run: opstudy report {study}"
            claims.append(Claim(claim, figure, note=note))
    return claims


def _arrange_cards(studies: list[StudyView]) -> tuple[list[cards.Card], list[cards.Card]]:
    """Return the cards to show whole, and those to fold down to their headlines so that all fit on one screen.

    A page of one study folds none. Otherwise one row is shown whole, and each study's first card has priority there.
    """
    all_cards = [card for study in studies for card in study.cards]
    if len(studies) == 1:
        return all_cards, []
    first_cards = [study.cards[0] for study in studies if study.cards]
    later_cards = [card for card in all_cards if card not in first_cards]
    top_row = [*first_cards, *later_cards][:_CARDS_IN_A_ROW]
    return [card for card in all_cards if card in top_row], [card for card in all_cards if card not in top_row]


def _default_plots(experiment: Experiment, neighbours: list[Experiment], *, with_speedups: bool) -> list[Any]:
    """Return blocks that plot a sweep of threads, if there is one, and the speed-ups if they are asked for.

    A variant has the same colour as in the plots of the `neighbours`.
    """
    plot_options: list[dict[str, Any]] = []
    if len(experiment.provenance.thread_counts) > 1:
        plot_options.append({"x": "threads", "y": "seconds"})
    if with_speedups:
        plot_options.append({"y": "speedup"})
    if not plot_options or not experiment.provenance.timed:
        return []
    from opstudy.show import plots  # matplotlib is slow to import

    styles = plots.styles(neighbours)
    blocks = []
    for options in plot_options:
        figure = plots.plot(experiment, styles, experiment.cases, experiment.variants, **options)
        blocks.append(cells.figure(*figures.bundle(figure)))
    return blocks
