"""A whole run, as it is compared with others."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from opstudy.analysis.experiment import Experiment, StudyRecord


@dataclass(frozen=True)
class Run:
    name: str
    studies: Mapping[str, StudyRecord]
    failures: Mapping[str, str]  # why each study that was asked for is missing

    @property
    def experiments(self) -> dict[tuple[str, str], Experiment]:
        return {(each.study, each.name): each for study in self.studies.values() for each in study.experiments}


def case_key(case: str) -> str:
    """The same for two cases that differ only in the order of their keys."""
    return json.dumps(json.loads(case), sort_keys=True)


def reused(first: Run, second: Run) -> list[tuple[str, str]]:
    """The timed experiments of which both runs hold one measurement, taken from each other or from a third run."""
    earlier = first.experiments
    return [
        key
        for key, later in second.experiments.items()
        if key in earlier and (earlier[key].facts.get("reused_from") or later.facts.get("reused_from"))
        # Runs can be renamed, so the times tell whether it is the same measurement, and `reused_from` cannot.
        if later.rows.seconds.notna().any() and later.rows.seconds.equals(earlier[key].rows.seconds)
    ]
