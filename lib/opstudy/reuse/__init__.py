"""Keep each experiment as it finishes, and find a stored one that would be measured in just the same way."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from opstudy import store
from opstudy.job import Job
from opstudy.stages.usage import Usage
from opstudy.system import changes, observe

Rows = dict[str, list[dict]]
Facts = dict[str, Any]
Parts = Mapping[str, str]  # a digest of each thing that is known to determine an experiment, by its description

# `opstudy report` sets these for a notebook, so that they hold for any call of `compare` in it.
_KEEP_IN = "OPSTUDY_KEEP_IN"
_REUSE_FROM = "OPSTUDY_REUSE_FROM"
_asked_for: set[str] = set()


def environment(run: Path, study: str, earlier_run: Path | None) -> dict[str, str]:
    """The variables under which a notebook resumes its own run, and reuses an earlier one."""
    sources = {str(folder.resolve()): "" for folder in store.finished_experiments(run, study)}
    if earlier_run and earlier_run.resolve() != run.resolve():
        folders = [*store.study_folders(earlier_run), *store.finished_experiments(earlier_run)]
        for folder in sorted(folders, key=lambda folder: study not in (folder.name, folder.parent.name)):
            sources[str(folder.resolve())] = earlier_run.resolve().name
    return {_KEEP_IN: str(store.finished_folder(run, study).resolve()), _REUSE_FROM: json.dumps(sources)}


def describe(parts: Parts, usage: Usage, job: Job) -> Facts:
    """The provenance by which `find` knows an experiment that has just been measured."""
    named = [str(path) for name in job.named if os.path.isfile(path := Path(name).absolute())]  # noqa: PTH113
    needed = [f"import {module.partition('.')[0]}" for variant in job.variants.values() for module in variant.needs]
    used = changes.states([*usage.used, *named, *needed], os.environ)
    changes.used_by_experiments.update(used)
    is_settled = all(observe.stamp(name) == stamp for name, stamp in usage.used.items())
    return {
        "digest": changes.text_digest(parts) if usage.is_complete and is_settled else "",
        "digests": _hints(parts),
        "used": changes.seal(used, json.dumps(parts)),
        "modules": {name: used.get(file, "") for name, file in usage.modules.items()},
    }


def find(experiment: str, parts: Parts) -> tuple[Rows | None, Facts]:
    """The rows and provenance of a stored experiment of which nothing has changed. Or else no rows, and why."""
    digest, stored = changes.text_digest(parts), list(_stored())
    reasons = ["it repeats another experiment"] * (digest in _asked_for)  # whoever repeats one wants a second opinion
    _asked_for.add(digest)
    for run, tables, name, facts in [] if reasons else stored:
        if facts.get("digest") == digest and (used := changes.unseal(facts["used"], json.dumps(parts))):
            if not (changed := changes.since(used, os.environ)):
                changes.used_by_experiments.update(used)
                rows = {table: _records(rows[rows.experiment == name]) for table, rows in tables.items()}
                facts = {key: value for key, value in facts.items() if not (run and key == "measured_again")}
                return rows, ({"reused_from": run} if run else {}) | facts
            reasons.append(changes.sentence(changed))
    reasons += [
        _difference(facts, parts) for *_, name, facts in stored if experiment in (name, name.partition(": ")[2])
    ]
    return None, {"measured_again": [*reasons, "no result of it was stored"][0]} if stored else {}


def keep(tables: store.Tables, facts: Mapping[str, Any], folder: Path | None = None) -> None:
    """Store a finished experiment until its study is, in `folder` or else where `opstudy report` asks."""
    if (place := folder or os.environ.get(_KEEP_IN)) and (digest := facts.get("digest")):
        renamed = {name: table.assign(study=digest) for name, table in tables.items()}
        store.write_study(Path(place), digest, renamed, replace=True)


def _hints(parts: Parts) -> dict[str, str]:
    """Long enough to say which part changed, and too short to confirm a guess at a private one."""
    return {part: changes.text_digest(digest)[:4] for part, digest in parts.items()}


def _difference(facts: Facts, parts: Parts) -> str:
    if "digests" not in facts:
        return "an older opstudy measured it"
    if changed := changes.differing(facts["digests"], _hints(parts)):
        return changes.sentence(changed)
    return "last time a worker ended early, an import failed, or a file changed while it was in use"


def _stored() -> Iterator[tuple[str, store.Tables, str, Facts]]:
    """Each experiment that is on offer, after its run and its study's tables."""
    for folder, run in json.loads(os.environ.get(_REUSE_FROM, "{}")).items():
        tables = _read(folder)
        for name, rows in tables["provenance"].query("experiment != ''").groupby("experiment", sort=False):
            yield run, tables, str(name), dict(zip(rows.key, map(json.loads, rows.value), strict=True))


@functools.cache
def _read(folder: str) -> store.Tables:
    return store.read_study(Path(folder))


def _records(table: pd.DataFrame) -> list[dict]:
    values = table.drop(columns=["study", "experiment"]).astype(object)
    return values.where(values.notna(), None).to_dict("records")
