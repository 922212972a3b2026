"""The answer of `opstudy.check`: which variants are right, and the first fault that the search found."""

from opstudy.analysis import guard
from opstudy.analysis.experiment import Experiment
from opstudy.show import variations, wording
from opstudy.show.faults import faults

_MOST_NAMES = 10
_NONE_PASSED = "No variant passed every check"


def sentence(experiment: Experiment) -> str:
    """Say which variants passed, which failed and which were not checked, by the rule of `Results.assert_correct`."""
    outcomes: dict[str, set[str]] = {variant: set() for variant in experiment.variants}
    for judgement in guard.correctness([experiment], [], {}):
        outcomes[judgement.row.variant].add(judgement.outcome)

    passed, failed, partly_checked, unchecked = [], [], [], []
    for variant, variant_outcomes in outcomes.items():
        if guard.FAILED in variant_outcomes:
            failed.append(variant)
        elif guard.PASSED not in variant_outcomes:
            unchecked.append(variant)
        elif guard.INCONCLUSIVE in variant_outcomes:
            partly_checked.append(variant)
        else:
            passed.append(variant)

    clauses = [
        f"{_passed_clause(experiment, passed, failed)} on {_inputs(experiment)}",
        _clause(failed, "failed", "failed"),
        _clause(unchecked, "was not checked", "were not checked"),
        _clause(partly_checked, "was checked on only some inputs", "were checked on only some inputs"),
        "nothing was timed.",
    ]
    found = [fault for fault in faults([experiment]) if fault.example.variation]
    findings = [f"{wording.named(fault.variants)} {fault.finding}" for fault in found[:1]]
    return " ".join([wording.joined("; ", clauses), *findings])


def _passed_clause(experiment: Experiment, passed: list[str], failed: list[str]) -> str:
    if experiment.provenance.has_reference:
        return _clause(passed, "is right", "are right") or _NONE_PASSED

    # The baseline is then the standard, and nothing shows that it is right.
    baseline = wording.quoted(experiment.baseline)
    agreeing = [variant for variant in passed if variant != experiment.baseline]
    if agreeing:
        return _clause(agreeing, f"agrees with {baseline}", f"agree with {baseline}")
    if experiment.baseline in failed:
        return _NONE_PASSED
    if len(experiment.variants) == 1:
        return f"There is no reference or other variant to compare with {baseline}"
    return f"No variant agrees with {baseline}"


def _clause(variants: list[str], singular: str, plural: str) -> str:
    """Return the names followed by the verb in its right form, or nothing if there are no names."""
    if not variants:
        return ""
    return f"{wording.named(variants, _MOST_NAMES)} {singular if len(variants) == 1 else plural}"


def _inputs(experiment: Experiment) -> str:
    """Return a phrase such as "3 cases, their variations and 1 edge case"."""
    case_count = len(experiment.cases)
    edge_case_count = experiment.checks.edge_case[experiment.checks.variation == ""].nunique()
    phrases = [wording.counted(case_count, "case")] if case_count else []
    if variations.count(experiment):
        phrases.append("its variations" if case_count == 1 else "their variations")
    if edge_case_count:
        phrases.append(wording.counted(edge_case_count, "edge case"))
    return wording.listed(phrases)
