"""Keep each experiment as it finishes, and find a stored one that would be measured in just the same way."""

import functools
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from opstudy import store
from opstudy.system import modules

# `opstudy report` sets these for a notebook, so that they hold for any call of `compare` in it.
_KEEP_IN = "OPSTUDY_KEEP_IN"
_REUSE_FROM = "OPSTUDY_REUSE_FROM"
_asked_for: set[str] = set()


def environment(run: Path, study: str, earlier_run: Path | None) -> dict[str, str]:
    """The variables under which a notebook resumes its own run, and reuses an earlier one."""
    sources = {str(folder.resolve()): "" for folder in store.finished_experiments(run, study)}
    if earlier_run and earlier_run.resolve() != run.resolve():
        for folder in [*store.study_folders(earlier_run), *store.finished_experiments(earlier_run)]:
            sources[str(folder.resolve())] = earlier_run.resolve().name
    return {_KEEP_IN: str(store.finished_folder(run, study).resolve()), _REUSE_FROM: json.dumps(sources)}


def find(digest: str) -> tuple[dict[str, list[dict]], dict[str, Any]] | None:
    """The rows and provenance of a stored experiment with this digest, unless a module that it imported has changed."""
    if digest in _asked_for:  # whoever repeats an experiment wants a second measurement
        return None
    _asked_for.add(digest)
    for folder, run in json.loads(os.environ.get(_REUSE_FROM, "{}")).items():
        tables = _read(folder)
        matches = tables["provenance"].query("key == 'digest'")
        for experiment in matches.experiment[matches.value == json.dumps(digest)]:
            rows = {name: _records(table[table.experiment == experiment]) for name, table in tables.items()}
            facts = {row["key"]: json.loads(row["value"]) for row in rows.pop("provenance")}
            if not modules.changed(facts["modules"], sys.path):
                return rows, ({"reused_from": run} if run else {}) | facts
    return None


def keep(tables: store.Tables, facts: Mapping[str, Any], folder: Path | None = None) -> None:
    """Store a finished experiment until its study is, in `folder` or else where `opstudy report` asks."""
    if (place := folder or os.environ.get(_KEEP_IN)) and (digest := facts.get("digest")):
        renamed = {name: table.assign(study=digest) for name, table in tables.items()}
        store.write_study(Path(place), digest, renamed, replace=True)


@functools.cache
def _read(folder: str) -> store.Tables:
    return store.read_study(Path(folder))


def _records(table: pd.DataFrame) -> list[dict]:
    values = table.drop(columns=["study", "experiment"]).astype(object)
    return values.where(values.notna(), None).to_dict("records")
