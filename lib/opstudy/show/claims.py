"""The table of published claims, in which each outcome explains itself."""

from collections.abc import Mapping
from typing import Any

# Each claim: the studies that test it, and what was published.
_PUBLISHED = {
    "Safe softmax": {"softmax": ("Optimum Habana: aten._safe_softmax is faster than its decomposition", "9.65×")},
    "cummax on Gaudi": {"cummax": ("Habana's forum: torch.cummax fails, and a mask can stand in", "RuntimeError")},
    "C against Fortran order": {
        "layout": ("PyMC's forum: gathering rows is faster in C order", "146×"),
        "advi": ("PyMC's forum: minibatch ADVI in PyMC is faster in C order", "17.6×"),
    },
    "ZenDNN": {"zendnn": ("PyTorch's ZenDNN proposal: bf16 models are faster, with no regression", "1.08×")},
    "BLAS builds and back ends": {
        "blas": ("Hacker News: MKL is faster than OpenBLAS in some operations", "10×"),
        "conformance": ("Hacker News: a vendor's back end sorted wrongly, and repeated its random numbers", "wrong"),
    },
}

STUDIES = [study for studies in _PUBLISHED.values() for study in studies]

# For a stored row that has no note of its own.
_MEANINGS = {
    "reproduced": "This run found the same effect.",
    "not reproduced": "This run contradicts it.",
    "too uncertain": "This run is not precise enough to tell.",
    "not measured": "This run could not test it.",
    "not comparable": "It was published for other conditions.",
}

Row = dict[str, str]


def own(facts: Mapping[str, Mapping[str, Any]]) -> dict[str, list[Row]]:
    """Each study's rows, from its provenance."""
    return {study: list(map(_explained, each["claims"])) for study, each in facts.items() if each.get("claims")}


def grouped(facts: Mapping[str, Mapping[str, Any]], failures: Mapping[str, str]) -> dict[str, list[Row]]:
    """Rows under headings, with every published claim. A run of the user's own studies shows only their claims."""
    found = own(facts)
    groups: dict[str, list[Row]] = {}
    if any(study in found for study in STUDIES):
        for heading, studies in _PUBLISHED.items():
            for study, (claim, published) in studies.items():
                note = f"The {study} study failed." if study in failures else f"To test it, run: opstudy report {study}"
                absent = {"claim": claim, "published": published, "measured": "", "outcome": "not measured"}
                groups.setdefault(heading, []).extend(found.pop(study, [absent | {"note": note}]))
    return groups | found


def _explained(row: Row) -> Row:
    outcome, note = row["outcome"], row.get("note", "")
    if outcome == "analogue only":
        outcome = "not comparable"
        if note and not note.endswith("."):  # older runs stored a fragment
            note = f"The conditions differ: {note}."
    return row | {"outcome": outcome, "note": note or _MEANINGS.get(outcome, "")}
