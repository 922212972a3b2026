"""Stored tables as runs, studies and experiments, which the rest of the library reads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from opstudy.analysis.frame import FAULTS, JUDGED, Comparisons
from opstudy.analysis.provenance import Process, Provenance, StudyProvenance
from opstudy.errors import require_choice
from opstudy.spec import NOT_CHECKED, as_label
from opstudy.system.privacy import label

_INPUT_COLUMNS = ["case", "edge_case", "variant", "status", "message", "checked_against", "fallback", "traceback"]
_INPUT_COLUMNS += ["input", "expected", "actual"]


@dataclass(frozen=True, eq=False)
class Experiment:
    """What one call of `compare` found. A case is named by its JSON."""

    study: str
    name: str
    facts: dict[str, Any]  # its provenance as it is stored
    samples: pd.DataFrame
    outcomes: pd.DataFrame
    checks: pd.DataFrame

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.read(self.facts)

    @property
    def variants(self) -> list[str]:
        return list(self.provenance.variants)

    @property
    def cases(self) -> list[str]:
        return self.provenance.cases

    @property
    def case_keys(self) -> list[str]:
        return list(dict.fromkeys(key for case in self.cases for key in json.loads(case)))

    def against(self, over: str) -> pd.DataFrame:
        """The frame's rows for one rival."""
        require_choice("variant", over, self.variants)
        return self._comparisons.over(over)

    @cached_property
    def _comparisons(self) -> Comparisons:
        return Comparisons(self.samples, self.outcomes, self.provenance, study=self.study, experiment=self.name)

    @property
    def rows(self) -> pd.DataFrame:
        """The frame's rows whose rival is the baseline."""
        return self.against(self.variants[0])

    @cached_property
    def statuses(self) -> pd.DataFrame:
        """A row for each variant and input. Either its `edge_case` or its `case` is empty."""
        parts = (self.checks, self.rows)
        texts = {c: [x for p in parts for x in (p[c].tolist() if c in p else [""] * len(p))] for c in _INPUT_COLUMNS}
        return pd.DataFrame(texts, dtype=object)

    @cached_property
    def failed_variants(self) -> set[str]:
        """The variants that failed on some input. One that declined an input, or was spared it, did not fail."""
        return set(self.statuses.variant[self.statuses.status.isin(FAULTS)])

    @cached_property
    def unchecked_variants(self) -> set[str]:
        """The variants that ran on an input where no check could have failed them."""
        ran = self.rows[self.rows.status.isin(JUDGED)]
        has_standard = ran.checked_against.isin(["reference", self.variants[0]])
        return {*ran.variant[~has_standard], *self.statuses.variant[self.statuses.status == NOT_CHECKED]}

    def find(self, /, **values: Any) -> list[str]:
        """The cases that have these values. A list stands for any of its items."""
        cases = {name: json.loads(name) for name in self.cases}
        for key, wanted in values.items():
            require_choice("case key", key, self.case_keys)
            allowed = wanted if isinstance(wanted, list | tuple) else [wanted]
            allowed = [label(as_label(each)) for each in [wanted, *allowed]]  # a tuple may be one value
            cases = {name: case for name, case in cases.items() if case.get(key) in allowed}
        return list(cases)

    def row(self, case: str, variant: str, over: str | None = None) -> pd.Series:
        require_choice("variant", variant, self.variants)
        rows = self.against(over or self.variants[0])
        return rows.iloc[self.cases.index(case) * len(self.variants) + self.variants.index(variant)]

    def process(self, variant: str) -> Process:
        groups = self.outcomes.group[self.outcomes.variant == variant]
        return self.provenance.processes.get(str(groups.iloc[0]), {}) if len(groups) else {}

    def note(self, case: str, variant: str) -> str:
        """What a variant's probe asks to have shown beside the figure."""
        own = (
            each["values"] for each in self.provenance.readings if (each["case"], each["variant"]) == (case, variant)
        )
        return " or ".join(dict.fromkeys(str(values["note"]) for values in own if values.get("note")))


@dataclass(frozen=True, eq=False)
class StudyRecord:
    """What one study found."""

    name: str
    facts: dict[str, Any]  # its own provenance as it is stored
    experiments: list[Experiment]

    @cached_property
    def provenance(self) -> StudyProvenance:
        return StudyProvenance.read(self.facts)


@dataclass(frozen=True)
class Run:
    name: str
    studies: Mapping[str, StudyRecord]
    failures: Mapping[str, str]  # why each study that was asked for is missing

    @property
    def experiments(self) -> dict[tuple[str, str], Experiment]:
        return {(each.study, each.name): each for study in self.studies.values() for each in study.experiments}

    def shared_with(self, other: "Run") -> list[tuple[str, str]]:
        """The timed experiments of which both runs hold one measurement, taken from each other or from a third run."""
        others = other.experiments
        return [
            key
            for key, own in self.experiments.items()
            if key in others and (own.provenance.reused_from or others[key].provenance.reused_from)
            # Runs can be renamed, so the times tell whether it is the same measurement, and `reused_from` cannot.
            if len(own.samples) and list(own.samples.seconds) == list(others[key].samples.seconds)
        ]


def case_key(case: str) -> str:
    """The same for two cases that differ only in the order of their keys."""
    return case and json.dumps(json.loads(case), sort_keys=True)


def read_studies(tables: Mapping[str, pd.DataFrame]) -> dict[str, StudyRecord]:
    facts: dict[str, dict[str, dict[str, Any]]] = {}
    for row in tables["provenance"].itertuples():
        facts.setdefault(row.study, {}).setdefault(row.experiment, {})[row.key] = json.loads(row.value)

    def experiment(study: str, name: str) -> Experiment:
        parts = (tables[table] for table in ("samples", "outcomes", "checks"))
        own = (rows[(rows.study == study) & (rows.experiment == name)] for rows in parts)
        return Experiment(study, name, facts[study][name], *own)

    return {
        study: StudyRecord(study, own.get("", {}), [experiment(study, name) for name in own if name])
        for study, own in facts.items()
    }
