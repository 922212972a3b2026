"""Stored tables as runs, studies and experiments, which the rest of the library reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from opstudy.analysis.frame import FAULTS, Comparisons
from opstudy.analysis.provenance import Process, Provenance, StudyProvenance
from opstudy.errors import UsageError, require_choice
from opstudy.spec import JUDGED, NOT_CHECKED, as_label
from opstudy.system.privacy import is_label_of

Facts = dict[str, Any]  # provenance as it is stored

_STATUS_COLUMNS = [
    "case",
    "edge_case",
    "variant",
    "status",
    "message",
    "checked_against",
    "fallback",
    "traceback",
    "input",
    "expected",
    "actual",
    "variation",
    "script",
]


@dataclass(frozen=True, eq=False)
class Experiment:
    """What one call of `compare` or `check` found. A case is named by its JSON."""

    study: str
    name: str
    facts: Facts
    samples: pd.DataFrame
    outcomes: pd.DataFrame
    checks: pd.DataFrame
    variations: pd.DataFrame

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.read(self.facts)

    @property
    def variants(self) -> list[str]:
        return list(self.provenance.variants)

    @property
    def baseline(self) -> str:
        return self.variants[0]

    @property
    def cases(self) -> list[str]:
        return self.provenance.cases

    @property
    def case_keys(self) -> list[str]:
        return list(dict.fromkeys(key for case in self.cases for key in json.loads(case)))

    def against(self, over: str) -> pd.DataFrame:
        """Return the frame's rows for one rival."""
        require_choice("variant", over, self.variants)
        return self._comparisons.over(over)

    @cached_property
    def _comparisons(self) -> Comparisons:
        return Comparisons(self.samples, self.outcomes, self.provenance, study=self.study, experiment=self.name)

    @property
    def rows(self) -> pd.DataFrame:
        """The frame's rows whose rival is the baseline."""
        return self.against(self.baseline)

    @cached_property
    def statuses(self) -> pd.DataFrame:
        """A row for each variant and input. Either its `edge_case` or its `case` is empty.

        An edge case that the search found has a row only for the variants that failed it.
        """
        columns = {name: _texts(self.checks, name) + _texts(self.rows, name) for name in _STATUS_COLUMNS}
        return pd.DataFrame(columns, dtype=object)

    @cached_property
    def failed_variants(self) -> set[str]:
        """The variants that failed on some input. One that declined an input, or was spared it, did not fail."""
        return set(self.statuses.variant[self.statuses.status.isin(FAULTS)])

    @cached_property
    def unchecked_variants(self) -> set[str]:
        """The variants that ran on an input where no check could have failed them."""
        ran = self.rows[self.rows.status.isin(JUDGED)]
        had_no_standard = ran.variant[~ran.checked_against.isin(["reference", self.baseline])]
        could_not_be_compared = self.statuses.variant[self.statuses.status == NOT_CHECKED]
        return {*had_no_standard, *could_not_be_compared}

    def find(self, /, **values: Any) -> list[str]:
        """Return the cases that have these values. A list stands for any of its items."""
        cases = {name: json.loads(name) for name in self.cases}
        for key, wanted in values.items():
            require_choice("case key", key, self.case_keys)
            cases = {name: case for name, case in cases.items() if _is_chosen(case.get(key), wanted)}
        return list(cases)

    def row(self, case: str, variant: str, over: str | None = None) -> pd.Series:
        require_choice("variant", variant, self.variants)
        rows = self.against(over or self.baseline)
        return rows.iloc[self.cases.index(case) * len(self.variants) + self.variants.index(variant)]

    def process(self, variant: str) -> Process:
        """Return what was read inside the process that ran this variant."""
        groups = self.outcomes.group[self.outcomes.variant == variant]
        if groups.empty:
            return {}
        return self.provenance.processes.get(str(groups.iloc[0]), {})

    def note(self, case: str, variant: str) -> str:
        """Return what a variant's probe asks to have shown beside the figure."""
        return " or ".join(self._probe_notes.get((case, variant), []))

    @cached_property
    def _probe_notes(self) -> dict[tuple[str, str], list[str]]:
        """The different notes that the workers gave, by case and variant."""
        notes_by_row: dict[tuple[str, str], list[str]] = {}
        for reading in self.provenance.readings:
            notes = notes_by_row.setdefault((reading["case"], reading["variant"]), [])
            note = reading["values"].get("note")
            if note and str(note) not in notes:
                notes.append(str(note))
        return notes_by_row


@dataclass(frozen=True, eq=False)
class StudyRecord:
    """What one study found."""

    name: str
    facts: Facts  # those of the study as a whole
    experiments: list[Experiment]

    @cached_property
    def provenance(self) -> StudyProvenance:
        return StudyProvenance.read(self.facts)

    def require_something_to_store(self) -> None:
        if not (self.experiments or self.facts.get("claims") or self.facts.get("conclusion")):
            raise UsageError(f"the study {self.name} has no results yet, so nothing was stored")


@dataclass(frozen=True)
class Run:
    """A stored run: the studies that finished, and those that did not."""

    name: str
    studies: Mapping[str, StudyRecord]
    failures: Mapping[str, str]  # why each study that was asked for is missing

    @property
    def experiments(self) -> dict[tuple[str, str], Experiment]:
        """Every experiment, by its study and its name."""
        return {
            (experiment.study, experiment.name): experiment
            for study in self.studies.values()
            for experiment in study.experiments
        }

    def shared_with(self, other: "Run") -> list[tuple[str, str]]:
        """Return the experiments whose timings one run took from the other, or both took from a third."""
        in_other_run = other.experiments
        return [
            key
            for key, experiment in self.experiments.items()
            if key in in_other_run and _is_same_measurement(experiment, in_other_run[key])
        ]


def is_check_only(experiments: Sequence[Experiment]) -> bool:
    """Return whether these are results of `opstudy.check`, which times nothing."""
    return bool(experiments) and not any(experiment.provenance.timed for experiment in experiments)


def case_key(case: str) -> str:
    """Return a key that is the same for two cases that differ only in the order of their keys."""
    if not case:
        return ""
    return json.dumps(json.loads(case), sort_keys=True)


def read_studies(tables: Mapping[str, pd.DataFrame]) -> dict[str, StudyRecord]:
    """Split the stored tables into studies and their experiments."""
    facts_by_study: dict[str, dict[str, Facts]] = {}
    for row in tables["provenance"].itertuples():
        facts = facts_by_study.setdefault(row.study, {}).setdefault(row.experiment, {})
        facts[row.key] = json.loads(row.value)

    studies = {}
    for study, facts_by_experiment in facts_by_study.items():
        study_facts = facts_by_experiment.pop("", {})
        experiments = [_read_experiment(tables, study, name, facts) for name, facts in facts_by_experiment.items()]
        studies[study] = StudyRecord(study, study_facts, experiments)
    return studies


def _read_experiment(tables: Mapping[str, pd.DataFrame], study: str, name: str, facts: Facts) -> Experiment:
    def rows_in(table_name: str) -> pd.DataFrame:
        table = tables[table_name]
        return table[(table.study == study) & (table.experiment == name)]

    return Experiment(study, name, facts, *map(rows_in, ("samples", "outcomes", "checks", "variations")))


def _texts(table: pd.DataFrame, column: str) -> list[str]:
    """Return a column's values, or blanks if the table lacks it."""
    return table[column].tolist() if column in table else [""] * len(table)


def _is_chosen(stored: Any, wanted: Any) -> bool:
    """Return whether a user's choice stands for a stored value. A list or tuple may be one value, or several."""
    values = [wanted]
    if isinstance(wanted, list | tuple):
        values += wanted
    return any(is_label_of(stored, as_label(value)) for value in values)


def _is_same_measurement(first: Experiment, second: Experiment) -> bool:
    if first.samples.empty or not (first.provenance.reused_from or second.provenance.reused_from):
        return False
    # Runs can be renamed, so the times tell whether it is the same measurement, and `reused_from` cannot.
    return list(first.samples.seconds) == list(second.samples.seconds)
