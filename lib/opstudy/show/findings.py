"""Sentences computed from results, so that they are true on any machine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opstudy.analysis.claims import judge
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import JUDGED
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.provenance import Claim
from opstudy.errors import UsageError
from opstudy.show import markup, wording
from opstudy.show.markup import Cell, Table

_BAR = "{bar}, which is half the published effect on a log scale"
_SUPPORT = {
    "uncertain": ("too uncertain", f"The interval does not clearly reach, or miss, {_BAR}."),
    "falls short": ("not reproduced", f"The whole interval falls short of {_BAR}."),
    "smaller": ("reproduced", f"The effect is smaller here than published, but beyond {_BAR}."),
    "includes": ("reproduced", "The interval includes the published figure."),
    "larger": ("reproduced", "The effect is larger here than published."),
}
_NOT_COMPARABLE = "analogue only"  # as it is stored
_MEANINGS = {  # for a row that has no note of its own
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
    cases = experiment.find(**where)
    if not cases:
        settings = ", ".join(wording.setting(key, value) for key, value in where.items())
        return Contrast(Estimate(), None, math.nan, math.nan, f"This run has no case with {settings}.")
    if len(cases) > 1:
        raise UsageError(f"{len(cases)} cases of {experiment.name} match {dict(where)}; name more keys")
    row = experiment.row(cases[0], variant, over)
    place = f"At {wording.case_labels(experiment.cases)[cases[0]]}," if cases[0] != "{}" else "Here"
    name, other = wording.quoted(variant), wording.quoted(over)
    if row.status not in JUDGED or row.over_status not in JUDGED:
        culprit, status, message = (name, row.status, row.message)
        if status in JUDGED:
            culprit, status, message = other, row.over_status, row.over_message
        reason = f" ({message})" if status == "unsupported" else ""
        sentence = f"{place} {name} cannot be compared with {other}: the status of {culprit} is {status}{reason}."
        return Contrast(Estimate(), None, row.seconds, row.over_seconds, sentence)

    speedup, slowdown = Estimate.of(row, "speedup"), Estimate.of(experiment.row(cases[0], over, variant), "speedup")
    relation = {
        "faster": f"is {wording.ratio(speedup)} as fast as",
        "slower": f"takes {wording.ratio(slowdown)} as long as",
    }.get(row.verdict, f"runs at {wording.ratio(speedup)} the speed of")
    times = f"{wording.seconds(row.seconds)} against {wording.seconds(row.over_seconds)}"
    ending = {"same": " They are within 5% of each other.", "unclear": " This run cannot tell which is faster."}
    if row.reason_withheld:
        ending["unclear"] = f" A {'smoke' if experiment.provenance.is_smoke else 'disturbed'} run gives no verdict."
    sentence = f"{place} {name} {relation} {other}: {times}.{ending.get(row.verdict, '')}"
    sentence += "" if row.status == row.over_status == "ok" else " The outputs were not checked."
    return Contrast(speedup, row.verdict, row.seconds, row.over_seconds, sentence, row.reason_withheld)


def claim_row(
    claim: str, published: float | str, measured: Contrast | str, holds: bool | None, differs: str
) -> dict[str, str]:
    """A row of "published against measured here". `differs` says why this run cannot be compared with the claim."""
    outcome, note = "not measured" if holds is None else "reproduced" if holds else "not reproduced", ""
    if isinstance(measured, Contrast) and not isinstance(published, str):
        if not 0 < published < math.inf:
            raise UsageError(f"a published speed-up must be a positive number, not {published!r}")
        outcome = "not measured"
        if measured.verdict is not None:
            support, bar = judge(published, measured.speedup, measured.verdict)
            outcome, note = (text.format(bar=wording.times(bar)) for text in _SUPPORT[support])
            if measured.reason_withheld:
                outcome, note = "too uncertain", f"This run gives no verdict ({measured.reason_withheld})."
            times = f"{wording.seconds(measured.seconds)} against {wording.seconds(measured.other_seconds)}"
            measured = f"{wording.ratio(measured.speedup)}: {times}"
        published = wording.times(published)
    if differs and outcome != "not measured":
        outcome, note = _NOT_COMPARABLE, differs
    return {"claim": claim, "published": str(published), "measured": str(measured), "outcome": outcome, "note": note}


def claims_table(claims: Sequence[Claim]) -> Table:
    """Each outcome explains itself."""
    return Table(
        [
            {
                "Claim": each.claim,
                "Published": each.published,
                "Measured here": markup.unbroken(each.measured),
                "Outcome": Cell(
                    "not comparable" if each.outcome == _NOT_COMPARABLE else each.outcome,
                    "status",
                    each.note or _MEANINGS.get(each.outcome, ""),
                ),
            }
            for each in claims
        ]
    )


def shown_claim(row: Mapping[str, str]) -> markup.Shown:
    return claims_table([Claim(**row)]).shown()
