"""What the search for a breaking input tried, and what it saw besides failures."""

from collections.abc import Iterable

from opstudy.analysis.experiment import Experiment
from opstudy.show import wording
from opstudy.spec import VARIATIONS

_MOST_NOTES = 6
_LONGEST_REASON = 160


def count(experiment: Experiment) -> int:
    """Return the most variations that any one variant was judged on."""
    rows = experiment.variations
    return int(max(rows[rows.status != "left out"].groupby("variant")["count"].sum(), default=0))


def tried(experiment: Experiment) -> str:
    """Return a sentence that names the kinds of variation that were tried, or nothing if none was."""
    rows = experiment.variations
    phrases = _phrases(rows.kind[rows.status != "left out"])
    if not phrases:
        return ""
    kinds = wording.listed(phrases, len(phrases))
    return f"The input was also varied, in up to {count(experiment):,} ways for each variant: {kinds}."


def notes(experiment: Experiment) -> list[str]:
    """Return sentences on what variants refused, on how they differ without being wrong, and on what was left out."""
    rows = experiment.variations
    rows = rows[(rows.status != "ok") | (rows.message != "")]
    variants_by_note: dict[str, list[str]] = {}
    for status in ("left out", "ok", "refused", "differs"):
        for variant, of_variant in rows[rows.status == status].groupby("variant", sort=False):
            note = _note(status, _phrases(of_variant.kind), of_variant.message.iloc[0])
            variants_by_note.setdefault(note, []).append(str(variant))
    sentences = [wording.sentence(f"{wording.named(names)}: {note}") for note, names in variants_by_note.items()]
    if len(sentences) > _MOST_NOTES:
        sentences[_MOST_NOTES:] = [f"Results.variations has {len(sentences) - _MOST_NOTES} more such notes."]
    return sentences


def _note(status: str, phrases: list[str], reason: str) -> str:
    kinds = wording.listed(phrases, len(phrases))
    reason = reason.partition("\n")[0]
    if len(reason) > _LONGEST_REASON:
        reason = reason[:_LONGEST_REASON] + "…"
    if status == "ok":
        return reason
    if status == "left out":
        some = "variations" if len(phrases) == len(VARIATIONS) else f"variations with {kinds}"
        return f"{some} were left out" + (f", since {reason}" if reason else "")
    detail = f" ({reason})" if reason else ""
    if status == "refused":
        return f"refused some inputs with {kinds}, which fails nothing{detail}"
    return f"gave another result for {kinds}, which fails nothing{detail}"


def _phrases(kinds: Iterable[str]) -> list[str]:
    present = set(kinds)
    return [phrase for kind, phrase in VARIATIONS.items() if kind in present]
