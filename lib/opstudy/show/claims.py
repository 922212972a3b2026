"""The index's one table of the five published claims."""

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


def grouped(facts: Mapping[str, Mapping[str, Any]], failures: Mapping[str, str]) -> dict[str, list[dict[str, str]]]:
    """Rows under headings, from each study's provenance. A run of the user's own studies shows only their claims."""
    found = {study: own["claims"] for study, own in facts.items() if own.get("claims")}
    groups: dict[str, list[dict[str, str]]] = {}
    if any(study in found for studies in _PUBLISHED.values() for study in studies):
        for heading, studies in _PUBLISHED.items():
            for study, (claim, published) in studies.items():
                reason = f"The {study} study failed." if study in failures else f"Run it with: opstudy report {study}"
                absent = {"claim": claim, "published": published, "measured": reason, "outcome": "not measured"}
                groups.setdefault(heading, []).extend(found.pop(study, [absent | {"note": ""}]))
    return groups | found
