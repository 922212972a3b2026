"""Sentences computed from results, so that they are true on any machine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opstudy.analysis import claims, pairs
from opstudy.analysis.experiment import Experiment
from opstudy.analysis.intervals import Estimate
from opstudy.errors import UsageError
from opstudy.show import markup, wording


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
    (row,) = pairs.against(experiment, over, [variant], cases).itertuples()
    place = f"At {wording.case_labels(experiment.times)[row.case]}," if row.case != "{}" else "Here"
    name, other = wording.quoted(variant), wording.quoted(over)
    if row.status != "ok" or row.over_status != "ok":
        culprit, status = (name, row.status) if row.status != "ok" else (other, row.over_status)
        reason = f" ({row.message})" if status == "unsupported" else ""
        sentence = f"{place} {name} cannot be compared with {other}: the status of {culprit} is {status}{reason}."
        return Contrast(Estimate(), None, row.seconds, row.over_seconds, sentence)

    speedup = Estimate(row.speedup, row.speedup_low, row.speedup_high)
    slowdown = Estimate(1 / row.speedup, 1 / row.speedup_high, 1 / row.speedup_low)
    relation = {
        "faster": f"is {wording.ratio(speedup)} as fast as",
        "slower": f"takes {wording.ratio(slowdown)} as long as",
    }.get(row.verdict, f"runs at {wording.ratio(speedup)} the speed of")
    times = f"{wording.seconds(row.seconds)} against {wording.seconds(row.over_seconds)}"
    ending = {"same": " They are within 5% of each other.", "unclear": " This run cannot tell which is faster."}
    withheld = experiment.times[row.case].reason_withheld
    if withheld:
        ending["unclear"] = f" A {'smoke' if experiment.facts['workers'] == 1 else 'disturbed'} run gives no verdict."
    sentence = f"{place} {name} {relation} {other}: {times}.{ending.get(row.verdict, '')}"
    return Contrast(speedup, row.verdict, row.seconds, row.over_seconds, sentence, withheld)


def claim_row(
    claim: str, published: float | str, measured: Contrast | str, holds: bool | None, differs: str
) -> dict[str, str]:
    """A row of "published against measured here". `differs` says why this run cannot be compared with the claim."""
    outcome, note = _outcome(holds, "not measured"), ""
    if isinstance(measured, Contrast) and not isinstance(published, str):
        if not 0 < published < math.inf:
            raise UsageError(f"a published speed-up must be a positive number, not {published!r}")
        outcome, note = _judged(published, measured)
        if measured.verdict is not None:
            times = f"{wording.seconds(measured.seconds)} against {wording.seconds(measured.other_seconds)}"
            measured = f"{wording.ratio(measured.speedup)}: {times}"
        published = f"{wording.number(published)}×"
    if differs and outcome != "not measured":
        outcome, note = "analogue only", differs
    return {"claim": claim, "published": str(published), "measured": str(measured), "outcome": outcome, "note": note}


def _outcome(holds: bool | None, otherwise: str) -> str:
    if holds is None:
        return otherwise
    return "reproduced" if holds else "not reproduced"


def _judged(published: float, measured: Contrast) -> tuple[str, str]:
    """The outcome, and a sentence that explains it."""
    if measured.verdict is None:
        return "not measured", ""
    if measured.reason_withheld:
        return "too uncertain", f"This run gives no verdict ({measured.reason_withheld})."
    speedup = measured.speedup
    holds = claims.judge(published, speedup, measured.verdict)
    bar = f"{wording.number(claims.least_speedup(published))}×, which is half the published effect on a log scale"
    if holds is None:
        note = f"The interval does not clearly reach, or miss, {bar}."
    elif not holds:
        note = f"The whole interval falls short of {bar}."
    elif speedup.low <= published <= speedup.high:
        note = "The interval includes the published figure."
    elif (speedup.value > published) == (published > 1):
        note = "The effect is larger here than published."
    else:
        note = f"The effect is smaller here than published, but beyond {bar}."
    return _outcome(holds, "too uncertain"), note
