"""A sentence for each thing that a diff can find."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opstudy.analysis.diff import Finding
from opstudy.analysis.intervals import Estimate
from opstudy.show import wording

_SENTENCES = {
    "unreadable": "{error}",
    "failed study": "The {study} study failed in {run}: {error}",
    "missing study": "{run} lacks the {study} study.",
    "nothing in common": "The two runs have no row in common.",
    "untimed study": "The {study} study has no case that both runs timed, so its speed was not checked.",
    "cases left out": "{study}, {experiment}: {count} of {total} cases cannot be judged. In the first, {reason}.",
    "stand-in baseline": "{study}, {experiment}: the runs share no working baseline, so “{variant}” stands in.",
    "wide intervals": "{study}: the median variant’s change is known only to within {margin:.0%}, which is too coarse "
    "for the limit. Use the full preset, a quieter machine or a higher limit.",
}


def sentence(finding: Finding, label: Callable[[Any], str]) -> str:
    """`label` names the inputs that a row is about."""
    match finding.kind, finding.details:
        case "new fault", {"rows": [row, *_] as rows}:
            inputs = wording.listed([label(each) for each in rows])
            return f"{place(row)}: {wording.quoted(row.variant)} now has the status {row.after}, at {inputs}."
        case "slowdown", {"row": row}:
            where = f" at {label(row)}" if row.case else ""
            return f"{place(row)}: {wording.quoted(row.variant)}{where} {explanation(row)}"
        case "slower in seconds", {"rows": [row, *_] as rows}:
            names = wording.listed([wording.quoted(each.variant) for each in rows])
            ratios = sorted(estimate(each, "seconds").value for each in rows)
            span = " to ".join(dict.fromkeys(f"{wording.number(ratios[end])}×" for end in (0, -1)))
            meaning = "Drift can do that, so it is not counted."
            if row.verdict == "unclear":
                meaning = "No steady rival tells slower code from a slower machine. Repeat both runs."
            return f"{place(row)}: {names} took {span} as long in seconds. {meaning}"
        case "other cache", {"study": study, "experiment": experiment, "before": before, "after": after}:
            return (
                f"{study}, {experiment}: the cache was {before} in the first run and {after} in the second, "
                "so the times were not compared."
            )
        case "reused", {"study": study, "experiments": names}:
            return (
                f"{study}: both runs hold the same measurement of {wording.listed(list(map(wording.quoted, names)))}, "
                "so that speed was not compared. To compare it, make a run without --reuse."
            )
    return _SENTENCES[finding.kind].format(**finding.details)


def explanation(row: Any) -> str:
    """The figures behind a verdict, to follow the variant's name."""
    seconds = wording.ratio(estimate(row, "seconds"))
    if not row.rival:
        return f"takes {seconds} as long in seconds, with no steady rival to tell that from drift."
    relative = f"{wording.ratio(estimate(row, 'ratio'))} as long relative to {wording.quoted(row.rival)}"
    caveat = "" if row.verdict == "slower" else " Noise, drift or a faster rival could explain that."
    return f"takes {relative}, and {seconds} in seconds.{caveat}"


def place(row: Any) -> str:
    return f"{row.study}, {row.experiment}"


def estimate(row: Any, column: str) -> Estimate:
    """From the logarithms of a change and its interval."""
    return Estimate(*np.exp([getattr(row, column + end) for end in ("", "_low", "_high")]).tolist())
