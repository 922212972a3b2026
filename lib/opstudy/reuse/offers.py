"""Which stored experiments a notebook may take timings from, and where it keeps its own as they finish.

`opstudy report` says both through variables, so that they hold for any call of `compare` in the notebook.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.records import Row

_KEEP_IN = "OPSTUDY_KEEP_IN"
_REUSE_FROM = "OPSTUDY_REUSE_FROM"  # JSON: each study's folder, with its run's name unless that run is being resumed
_REUSE_ONLY = "OPSTUDY_REUSE_ONLY"  # forbids timing. It names the file in which to say why timing was needed

_studys_folder: ContextVar[Path | None] = ContextVar("studys_folder", default=None)


@dataclass(frozen=True)
class Offer:
    """A stored experiment."""

    run: str  # empty for the run that is being resumed
    name: str
    facts: dict[str, Any]
    tables: store.Tables  # of its whole study

    def has_name(self, experiment: str) -> bool:
        """Return whether it has this name, perhaps after its study's, as in a notebook that saved several studies."""
        return experiment in (self.name, self.name.partition(": ")[2])

    def rows(self, table: str) -> list[Row]:
        frame = self.tables[table]
        values = frame[frame.experiment == self.name].drop(columns=["study", "experiment"]).astype(object)
        return values.where(values.notna(), None).to_dict("records")


def variables_for_running(run: Path, study: str, earlier_run: Path | None) -> dict[str, str]:
    """Return the variables under which a notebook resumes its own run, and reuses an earlier one."""
    runs_by_folder = {str(folder.resolve()): "" for folder in store.finished_experiments(run, study)}
    if earlier_run and earlier_run.resolve() != run.resolve():
        folders = [*store.study_folders(earlier_run), *store.finished_experiments(earlier_run)]
        folders.sort(key=lambda folder: study not in (folder.name, folder.parent.name))  # its namesake comes first
        for folder in folders:
            runs_by_folder[str(folder.resolve())] = earlier_run.resolve().name
    return {_KEEP_IN: str(store.finished_folder(run, study).resolve()), _REUSE_FROM: json.dumps(runs_by_folder)}


def variables_for_confirming(stored_study: Path, objections: Path) -> dict[str, str]:
    """Return the variables under which a notebook times nothing. It takes a stored study's timings, or objects."""
    return {_REUSE_FROM: json.dumps({str(stored_study.resolve()): ""}), _REUSE_ONLY: str(objections)}


@contextlib.contextmanager
def keeping_in(folder: Path | None) -> Iterator[None]:
    """Make the experiments that are measured inside fit for reuse, and keep them in `folder`. None does neither."""
    token = _studys_folder.set(folder)
    try:
        yield
    finally:
        _studys_folder.reset(token)


def is_reuse_on() -> bool:
    return bool(folder_to_keep_in() or objections_file())


def folder_to_keep_in() -> Path | None:
    if os.environ.get(_KEEP_IN):
        return Path(os.environ[_KEEP_IN])
    return _studys_folder.get()


def objections_file() -> Path | None:
    """Return where to say why an experiment needs timing, if timing is forbidden."""
    return Path(os.environ[_REUSE_ONLY]) if os.environ.get(_REUSE_ONLY) else None


def on_offer() -> list[Offer]:
    runs_by_folder = json.loads(os.environ.get(_REUSE_FROM, "{}"))
    return [offer for folder, run in runs_by_folder.items() for offer in _read(folder, run)]


@functools.cache
def _read(folder: str, run: str) -> list[Offer]:
    tables = store.read_study(Path(folder))
    offers = []
    for name, rows in tables["provenance"].query("experiment != ''").groupby("experiment", sort=False):
        facts = dict(zip(rows.key, map(json.loads, rows.value), strict=True))
        offers.append(Offer(run, str(name), facts, tables))
    return offers
