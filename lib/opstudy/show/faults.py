"""What went wrong, gathered so that a page, a plot, a card and a failed test all count it in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opstudy.analysis import guard
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import FAULTS
from opstudy.show import markup, wording
from opstudy.show.markup import Cell, Table

_VERBS = {"wrong": "is wrong", "error": "raises an error", "crashed": "crashes", "timeout": "times out"}
_VERBS |= {"flagged": "leaves work out of its time", "fell back": "falls back to the CPU"}
_MOST_JUDGEMENTS = 30


@dataclass(frozen=True)
class Fault:
    """The inputs on which variants had one status other than `ok`."""

    operation: str
    variants: list[str]  # several only if they are unsupported for one reason
    status: str
    places: list[str]  # the first is that of the example
    example: Any  # a row of `Experiment.statuses`

    @property
    def is_failure(self) -> bool:
        """A variant that declined an input, was spared it or fell back to the CPU has not failed."""
        return self.status in FAULTS

    @property
    def clause(self) -> str:
        """To follow the variant's name, as in "is wrong for “NaN” and 2 more inputs"."""
        first, *others = self.places
        where = f" for “{first}”" if self.example.edge_case else "" if self.example.case == "{}" else f" at {first}"
        more = f" and {wording.counted(len(others), 'more input')}" if others else ""
        return _VERBS.get(self.status, f"is {self.status}") + where + more

    @property
    def values(self) -> Table:
        """The example's input, with what was due and what came. It has no columns where those are not known."""
        row = self.example
        texts = {"Input": row.input, "Expected": row.expected, "It gave": row.actual} if self.is_failure else {}
        return Table([{heading: Cell(text.replace("; ", ";\n"), "code") for heading, text in texts.items()}])


def faults(experiments: Sequence[Experiment]) -> list[Fault]:
    """What is wrong comes before what was left out."""
    found: dict[tuple[str, str, str], dict[str, Any]] = {}
    for experiment in experiments:
        labels, operation = wording.case_labels(experiment.cases), experiment.provenance.operation
        for row in experiment.statuses.itertuples():
            on_cpu = row._replace(status="fell back", message=f"ran on the CPU: {row.fallback}", traceback="")
            for each in [row] * (row.status != "ok") + [on_cpu] * bool(row.fallback):
                found.setdefault((operation, row.variant, each.status), {})[row.edge_case or labels[row.case]] = each
    listing: dict[tuple, Fault] = {}
    for (operation, variant, status), rows in found.items():
        # The best example is one whose values can be read in full.
        places = sorted(rows, key=lambda place: (not rows[place].input.startswith("["), not rows[place].expected))
        example = rows[places[0]]
        key = (operation, example.message, *places) if status == "unsupported" else (operation, variant, status)
        listing.setdefault(key, Fault(operation, [], status, places, example)).variants.append(variant)
    return sorted(listing.values(), key=lambda fault: not fault.is_failure)


def as_html(found: Sequence[Fault]) -> str:
    """For a notebook, where a few are in view, and more are folded."""
    return markup.render("failures.html", faults=found).strip()


def of_a_test(claim: str, judgements: list[guard.Judgement]) -> str:
    """What was to be shown, and a table of the rows that did not pass, failures first."""
    if not judgements:
        return f"Cannot tell whether {claim}: these results hold nothing to judge that by."
    failed, undecided = ([j for j in judgements if j.outcome == each] for each in (guard.FAILED, guard.INCONCLUSIVE))
    if failed:
        headline = f"Expected that {claim}, but {len(failed)} of {wording.counted(len(judgements), 'check')} failed."
    else:
        headline = f"Cannot tell whether {claim} ({undecided[0].reason})."
    has_several = len({each.experiment for each in judgements}) > 1
    rows = [
        {
            "experiment": each.experiment if has_several else "",
            "case": wording.case_label(each.row.case) if each.row.case else f"edge case: {each.row.edge_case}",
            "variant": each.row.variant,
            "time (95% interval)": f"{wording.ratio(each.ratio)} {each.over}’s" if each.ratio.value > 0 else "",
            "outcome": each.outcome,
            "why": each.reason,
        }
        for each in failed + undecided
    ]
    return f"{headline}\n{Table(rows).text(1000, _MOST_JUDGEMENTS)}"  # pytest does not wrap a message either
