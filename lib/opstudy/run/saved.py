"""Make one study out of what a notebook saved, which may be several."""

from pathlib import Path
from typing import Any

import pandas as pd

from opstudy import store
from opstudy.results import Results

NOTHING_SAVED = "The notebook saved no results. End it with study.save(), or results.save(run_dir)."


def as_one_study(run_dir: Path, name: str, facts: dict[str, Any]) -> store.Tables:
    """Return the tables of all that was saved in `run_dir`, as the study `name` with the provenance `facts`."""
    parts = [store.read_study(folder) for folder in store.study_folders(run_dir)]
    if len(parts) > 1:
        facts = facts | _joined_findings(parts)
        parts = [{table: _prefix_experiments(rows) for table, rows in part.items()} for part in parts]
    tables = store.concatenate([*parts, store.build_tables(name, "", {}, facts)])
    return {table: rows.assign(study=name) for table, rows in tables.items()}


def _joined_findings(parts: list[store.Tables]) -> dict[str, Any]:
    claims, conclusions, explanatory = [], [], []
    for study in Results(store.concatenate(parts)).studies.values():
        claims += study.facts.get("claims", [])
        explanatory += [f"{study.name}: {experiment}" for experiment in study.facts.get("explanatory", [])]
        if study.facts.get("conclusion"):
            conclusions.append(study.facts["conclusion"])
    return {"claims": claims, "conclusion": " ".join(conclusions), "explanatory": explanatory}


def _prefix_experiments(rows: pd.DataFrame) -> pd.DataFrame:
    """Put its study's name before each experiment's, or two experiments of one name would be pooled."""
    rows = rows[rows.experiment != ""]
    return rows.assign(experiment=rows.study + ": " + rows.experiment)
