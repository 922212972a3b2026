"""Carry on with a run: find one that was left unfinished, and refuse one whose studies are out of date."""

import json
import os
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.analysis.experiment import StudyRecord
from opstudy.errors import UsageError
from opstudy.run import notebooks, parameters
from opstudy.run.planned import PlannedStudy
from opstudy.system import changes, files

_UNFINISHED = ".unfinished"  # in a run: a digest of the command that has yet to finish it


def left_unfinished(command: str) -> list[Path]:
    """Return the runs that the command with this digest left unfinished. The latest is last."""
    markers = store.RESULTS.glob(f"*/{_UNFINISHED}")
    return sorted(marker.parent for marker in markers if marker.read_bytes() == command.encode())


def mark_unfinished(run: Path, command: str) -> None:
    files.write_text(run / _UNFINISHED, command)


def mark_finished(run: Path) -> None:
    (run / _UNFINISHED).unlink(missing_ok=True)


def require_same_settings(run: str, stored: StudyRecord, planned: PlannedStudy) -> None:
    """Raise UsageError unless a stored study has the settings of a planned one.

    All the studies of a run share the machine, the preset and the device. Two of one name must share everything.
    """
    is_same_study = stored.name == planned.name
    before, now = _settings(stored.facts, is_same_study), _settings(planned.facts, is_same_study)
    differences = [f"{key} was {before.get(key)}, is now {now.get(key)}" for key in changes.differing(before, now)]
    if is_same_study:
        differences += _changes_in_what_it_used(stored, planned)
    if differences:
        raise UsageError(
            f"run {run} holds {stored.name} with other settings: {'; '.join(differences)}; use a new run name, "
            f"with --reuse {run} (REUSE={run}) to measure only what has changed"
        )


def _settings(facts: dict[str, Any], of_one_study: bool) -> dict[str, Any]:
    """Return what must agree, by the names that a refusal gives."""
    settings = {}
    for name, value in facts.get("parameters", {}).items():
        if of_one_study or name in notebooks.SET_BY_COMMAND:
            settings[f"parameter {name}"] = value
    machine = dict(facts.get("machine", {}))
    settings |= machine.pop("versions", {})
    settings |= machine.pop("variables", {})
    settings |= machine
    settings["the library's source"] = facts.get("library_digest")
    if of_one_study:
        settings["the notebook's source"] = facts.get("notebook_digest")
    return settings


def sealed_usage(planned: PlannedStudy, scratch: Path) -> str:
    """Return the stored form of what a notebook that has just run in `scratch` used."""
    used = json.loads((scratch / notebooks.USED).read_text())
    used |= changes.states((name for name in used if name.startswith("variable ")), os.environ)
    return changes.seal(used, _seal_key(planned))


def _changes_in_what_it_used(stored: StudyRecord, planned: PlannedStudy) -> list[str]:
    used = changes.unseal(stored.facts.get("used", ""), _seal_key(planned))
    if used is None:
        return ["its folder or a private parameter changed"]
    changed = changes.since(used, os.environ, planned.notebook.search_path)
    return [changes.sentence(changed)] if changed else []


def _seal_key(planned: PlannedStudy) -> str:
    return f"{planned.notebook.folder.resolve()} {parameters.as_source(planned.private_values)}"
