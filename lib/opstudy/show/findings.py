"""Sentences computed from results, so that they are true on any machine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from opstudy.analysis.claims import judge
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import BAND, Estimate
from opstudy.analysis.provenance import Claim
from opstudy.errors import UsageError
from opstudy.show import markup, wording
from opstudy.show.markup import Cell, Row, Table
from opstudy.show.wording import quoted
from opstudy.spec import JUDGED

_THRESHOLD = "{threshold}, which is half the published effect on a log scale"
# A claim's outcome and its note, for each answer of `judge`.
_OUTCOMES_AND_NOTES = {
    "uncertain": ("too uncertain", f"The interval does not clearly reach, or miss, {_THRESHOLD}."),
    "falls short": ("not reproduced", f"The whole interval falls short of {_THRESHOLD}."),
    "smaller": ("reproduced", f"The effect is smaller here than published, but beyond {_THRESHOLD}."),
    "includes": ("reproduced", "The interval includes the published figure."),
    "larger": ("reproduced", "The effect is larger here than published."),
}
_NOT_COMPARABLE = "analogue only"  # as it is stored
_DEFAULT_NOTES = {
    "reproduced": "This run found the same effect.",
    "not reproduced": "This run contradicts it.",
    "not measured": "This run could not test it.",
}


@dataclass(frozen=True, repr=False)
class Contrast:
    """One variant against another in one case. As text it is a sentence."""

    speedup: Estimate
    verdict: str | None
    seconds: float
    other_seconds: float
    sentence: str
    reason_withheld: str = ""  # why the interval itself cannot be trusted

    def __repr__(self) -> str:
        return self.sentence

    def _repr_html_(self) -> str:
        return markup.bullets([self.sentence]).html


def contrast(experiment: Experiment, variant: str, over: str, where: Mapping[str, Any]) -> Contrast:
    """Compare `variant` with `over` in the one case that matches `where`."""
    cases = experiment.find(**where)
    if not cases:
        settings = ", ".join(wording.setting(key, value) for key, value in where.items())
        return Contrast(Estimate(), None, math.nan, math.nan, f"This run has no case with {settings}.")
    if len(cases) > 1:
        raise UsageError(f"{len(cases)} cases of {experiment.name} match {dict(where)}; give more keys to select one")

    (case,) = cases
    row = experiment.row(case, variant, over)
    place = "Here" if case == wording.CASE_WITHOUT_KEYS else f"At {wording.case_labels(experiment.cases)[case]},"
    if row.status not in JUDGED or row.over_status not in JUDGED:
        sentence = f"{place} {quoted(variant)} cannot be compared with {quoted(over)}: {_why_not_compared(row)}."
        return Contrast(Estimate(), None, row.seconds, row.over_seconds, sentence)

    times = _both_times(row.seconds, row.over_seconds)
    sentences = [
        f"{place} {quoted(variant)} {_relation(experiment, row)} {quoted(over)}: {times}.",
        _remark_on_verdict(experiment, row),
    ]
    if row.status != "ok" or row.over_status != "ok":
        sentences.append("The outputs were not checked.")
    speedup, text = Estimate.of(row, "speedup"), wording.joined(" ", sentences)
    return Contrast(speedup, row.verdict, row.seconds, row.over_seconds, text, row.reason_withheld)


def _why_not_compared(row: Any) -> str:
    if row.status not in JUDGED:
        variant, status, message = row.variant, row.status, row.message
    else:
        variant, status, message = row.over, row.over_status, row.over_message
    reason = f"the status of {quoted(variant)} is {status}"
    return f"{reason} ({message})" if status == "unsupported" else reason


def _relation(experiment: Experiment, row: Any) -> str:
    """Return the words between the two names, as in "is 2.00× (1.98–2.02) as fast as"."""
    if row.verdict == "slower":
        inverse = experiment.row(row.case, row.over, row.variant)
        return f"takes {wording.ratio(Estimate.of(inverse, 'speedup'))} as long as"
    speedup = wording.ratio(Estimate.of(row, "speedup"))
    if row.verdict == "faster":
        return f"is {speedup} as fast as"
    return f"runs at {speedup} the speed of"


def _remark_on_verdict(experiment: Experiment, row: Any) -> str:
    if row.verdict == "same":
        return f"They are within {BAND - 1:.0%} of each other."
    if row.verdict != "unclear":
        return ""
    if row.reason_withheld:
        return f"{'A smoke' if experiment.provenance.is_smoke else 'This'} run gives no verdict."
    return "This run cannot tell which is faster."


def _both_times(seconds: float, other_seconds: float) -> str:
    return f"{wording.seconds(seconds)} against {wording.seconds(other_seconds)}"


def claim_row(
    claim: str, published: float | str, measured: Contrast | str, holds: bool | None, differs: str
) -> dict[str, str]:
    """Return a row of the table of claims, as it is stored.

    A published speed-up is judged against a `Contrast`. For any other claim, `holds` gives the outcome. `differs` says
    why this run cannot be compared with the claim, if it cannot.
    """
    if isinstance(measured, Contrast) and not isinstance(published, str):
        judged = _judged_speedup(claim, published, measured)
    elif holds is None:
        judged = Claim(claim, str(published), str(measured), "not measured")
    else:
        judged = Claim(claim, str(published), str(measured), "reproduced" if holds else "not reproduced")
    if differs and judged.outcome != "not measured":
        judged = replace(judged, outcome=_NOT_COMPARABLE, note=differs)
    return asdict(judged)


def _judged_speedup(claim: str, published: float, measured: Contrast) -> Claim:
    if not 0 < published < math.inf:
        raise UsageError(f"a published speed-up must be a positive number, not {published!r}")
    if measured.verdict is None:
        return Claim(claim, wording.times(published), measured.sentence, "not measured")
    if measured.reason_withheld:
        outcome, note = "too uncertain", f"This run gives no verdict ({measured.reason_withheld})."
    else:
        support, threshold = judge(published, measured.speedup, measured.verdict)
        outcome, note_template = _OUTCOMES_AND_NOTES[support]
        note = note_template.format(threshold=wording.times(threshold))
    figures = f"{wording.ratio(measured.speedup)}: {_both_times(measured.seconds, measured.other_seconds)}"
    return Claim(claim, wording.times(published), figures, outcome, note)


def claims_table(claims: Sequence[Claim]) -> Table:
    """Return the table of claims, in which each outcome has a note that explains it."""
    rows: list[Row] = []
    for claim in claims:
        outcome = "not comparable" if claim.outcome == _NOT_COMPARABLE else claim.outcome
        note = claim.note or _DEFAULT_NOTES.get(claim.outcome, "")
        rows.append(
            {
                "Claim": claim.claim,
                "Published": claim.published,
                "Measured here": markup.unbroken(claim.measured),
                "Outcome": Cell(outcome, "status", note),
            }
        )
    return Table(rows)


def shown_claim(row: Mapping[str, str]) -> markup.Shown:
    return claims_table([Claim(**row)]).shown()
