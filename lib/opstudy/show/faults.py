"""What went wrong, gathered so that a page, a plot, a card and a failed test all count it in the same way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opstudy.analysis import guard
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import FAULTS
from opstudy.show import markup, wording
from opstudy.show.markup import Cell, Row, Table

_VERBS = {
    "wrong": "is wrong",
    "error": "raises an error",
    "crashed": "crashes",
    "timeout": "times out",
    "flagged": "leaves work out of its time",
    "fell back": "falls back to the CPU",
}
_MOST_JUDGEMENTS = 30
_UNWRAPPED_WIDTH = 1000  # pytest does not wrap a message either


@dataclass(frozen=True)
class Fault:
    """The inputs on which variants had one status other than `ok`."""

    operation: str
    variants: list[str]  # several only if they are unsupported for one reason
    status: str
    places: list[str]  # the inputs' labels; the first is that of the example
    example: Any  # a row of `Experiment.statuses`

    @property
    def is_failure(self) -> bool:
        """Whether it counts against the variant. Being unsupported or skipped, or falling back to the CPU, does not."""
        return self.status in FAULTS

    @property
    def clause(self) -> str:
        """The words that follow the variant's name, as in "is wrong for “NaN” and 2 more inputs"."""
        first, *others = self.places
        clause = _VERBS.get(self.status, f"is {self.status}")
        if self.example.variation:
            clause += f" for {first}"
        elif self.example.edge_case:
            clause += f" for “{first}”"
        elif self.example.case != wording.CASE_WITHOUT_KEYS:
            clause += f" at {first}"
        if others:
            clause += f" and {wording.counted(len(others), 'more input')}"
        return clause

    @property
    def finding(self) -> str:
        """The clause, and for an input that the search found, that input and what to do: "is wrong for ties: …"."""
        if not self.example.variation:
            return f"{self.clause}."
        return f"{self.clause}: {self.example.message}."

    @property
    def values(self) -> Table:
        """A table of the example's input, expected output and actual output. It has no column for what is unknown."""
        if not self.is_failure or self.example.variation:  # whose message has them
            return Table([{}])
        texts = {"Input": self.example.input, "Expected": self.example.expected, "It gave": self.example.actual}
        return Table([{heading: Cell(text.replace("; ", ";\n"), "code") for heading, text in texts.items()}])


def faults(experiments: Sequence[Experiment]) -> list[Fault]:
    """Return a fault for each operation, variant and status other than `ok`. Failures come before the rest."""
    merged: dict[tuple[str, ...], Fault] = {}
    for fault in _faults_of_single_variants(experiments):
        if fault.status == "unsupported":  # variants that decline the same inputs for the same reason share a fault
            key = (fault.operation, fault.example.message, *fault.places)
        else:
            key = (fault.operation, *fault.variants, fault.status)
        if key in merged:
            merged[key].variants.extend(fault.variants)
        else:
            merged[key] = fault
    return sorted(merged.values(), key=lambda fault: not fault.is_failure)


def _faults_of_single_variants(experiments: Sequence[Experiment]) -> Iterator[Fault]:
    groups: dict[tuple[str, str, str], dict[str, Any]] = {}
    cases_by_operation: dict[str, list[str]] = {}  # labelled together, since a fault spans an operation's experiments
    for experiment in experiments:
        cases_by_operation.setdefault(experiment.provenance.operation, []).extend(experiment.cases)
    labels_by_operation = {operation: wording.case_labels(cases) for operation, cases in cases_by_operation.items()}
    for experiment in experiments:
        labels = labels_by_operation[experiment.provenance.operation]
        for row in _rows_to_report(experiment):
            rows_by_place = groups.setdefault((experiment.provenance.operation, row.variant, row.status), {})
            rows_by_place[row.edge_case or labels[row.case]] = row

    for (operation, variant, status), rows_by_place in groups.items():
        places = sorted(rows_by_place, key=lambda place: _rank_as_example(rows_by_place[place]))
        yield Fault(operation, [variant], status, places, example=rows_by_place[places[0]])


def _rows_to_report(experiment: Experiment) -> Iterator[Any]:
    """Yield each row of statuses that is not `ok`, and a row with the status "fell back" for each use of the CPU."""
    for row in experiment.statuses.itertuples():
        if row.status != "ok":
            yield row
        if row.fallback:
            yield row._replace(status="fell back", message=f"ran on the CPU: {row.fallback}", traceback="")


def _rank_as_example(row: Any) -> tuple[bool, bool, bool]:
    """Return a key that sorts the best example first, which is one whose values can be read in full."""
    is_the_users_own = not row.variation
    input_is_listed = row.input.startswith("[")
    return not is_the_users_own, not input_is_listed, not row.expected


def as_html(shown_faults: Sequence[Fault]) -> str:
    """Return the faults as HTML for a notebook. A few are in view, and more are folded."""
    return markup.render("failures.html", faults=shown_faults).strip()


def assertion_message(claim: str, judgements: list[guard.Judgement]) -> str:
    """Return the message of an assertion that did not pass: its claim, and a table of the rows, failures first."""
    if not judgements:
        return f"Cannot tell whether {claim}: these results hold nothing to judge that by."
    failed = [judgement for judgement in judgements if judgement.outcome == guard.FAILED]
    inconclusive = [judgement for judgement in judgements if judgement.outcome == guard.INCONCLUSIVE]
    if failed:
        headline = f"Expected that {claim}, but {len(failed)} of {wording.counted(len(judgements), 'check')} failed."
    else:
        headline = f"Cannot tell whether {claim} ({inconclusive[0].reason})."
    has_several_experiments = len({judgement.experiment for judgement in judgements}) > 1
    rows = [_judgement_row(judgement, with_experiment=has_several_experiments) for judgement in failed + inconclusive]
    return f"{headline}\n{Table(rows).text(_UNWRAPPED_WIDTH, _MOST_JUDGEMENTS)}"


def _judgement_row(judgement: guard.Judgement, *, with_experiment: bool) -> Row:
    row = judgement.row
    has_ratio = judgement.ratio.value > 0
    return {
        "experiment": judgement.experiment if with_experiment else "",
        "case": wording.case_label(row.case) if row.case else f"edge case: {row.edge_case}",
        "variant": row.variant,
        "time (95% interval)": f"{wording.ratio(judgement.ratio)} {judgement.over}’s" if has_ratio else "",
        "outcome": judgement.outcome,
        "why": judgement.reason,
    }
