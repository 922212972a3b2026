"""Carry on with a run: find one that was left unfinished, and refuse one whose studies are out of date."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import filelock
import pandas as pd

from opstudy import store
from opstudy.analysis.experiment import StudyRecord
from opstudy.errors import UsageError
from opstudy.reuse import offers
from opstudy.reuse.evidence import without_addresses
from opstudy.run import notebooks, saved
from opstudy.run.launch import launch
from opstudy.run.planned import PlannedStudy
from opstudy.system import files

_UNFINISHED = ".unfinished"  # in a run: a digest of the command that has yet to finish it


def left_unfinished(command: str) -> list[Path]:
    """Return the runs that the command with this digest left unfinished. The latest is last."""
    markers = store.RESULTS.glob(f"*/{_UNFINISHED}")
    runs = [marker.parent for marker in markers if marker.read_bytes() == command.encode()]
    return sorted(run for run in runs if not _is_being_written(run))


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Keep other commands from writing a run. Raise UsageError if one is at it."""
    try:
        lock = filelock.FileLock(run / store.LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another command is writing {run}; wait for it") from None
    with lock:
        yield


def _is_being_written(run: Path) -> bool:
    try:
        with locked(run):
            return False
    except UsageError:
        return True


def mark_unfinished(run: Path, command: str) -> None:
    files.write_text(run / _UNFINISHED, command)


def mark_finished(run: Path) -> None:
    (run / _UNFINISHED).unlink(missing_ok=True)


def require_same_settings(run: str, stored: StudyRecord, planned: PlannedStudy) -> None:
    """Raise UsageError unless a stored study has the settings of a planned one.

    All the studies of a run share the machine, the preset and the device. Two of one name must share everything.
    """
    is_same_study = stored.name == planned.name
    if is_same_study:
        _require_same_digest_key(run, stored, planned)
    before, now = _settings(stored.facts, is_same_study), _settings(planned.facts, is_same_study)
    changed = [name for name in now | before if before.get(name) != now.get(name)]
    differences = [f"{name} was {before.get(name)}, is now {now.get(name)}" for name in changed]
    if stored.facts.get("library_digest") != planned.facts["library_digest"]:
        differences.append("the library's source changed")
    if is_same_study:
        differences += _changed_sources(stored.facts, planned.facts)
    if differences:
        _refuse(run, f"{stored.name} with other settings: {'; '.join(differences)}")


def require_same_results(run: Path, study: PlannedStudy, variables: Mapping[str, str]) -> None:
    """Raise UsageError unless running a stored study now would give what is stored.

    Its notebook runs again in a scratch folder, where it must take every timing from the stored study.
    """
    with files.staging(run) as scratch:
        objections = scratch.resolve() / "objections"
        environment = {**variables, **offers.variables_for_confirming(run / study.name, objections)}
        with launch(study.notebook, study.values, run, environment) as launched:
            launched.wait_until_idle()
            failure = launched.finish()
            if objections.exists():
                difference = objections.read_text("utf-8")
            elif failure:
                difference = f"its notebook now fails: {failure.splitlines()[0]}"
            else:
                today = saved.as_one_study(launched.run_dir, study.name, {})
                difference = _changed_result(store.read_study(run / study.name), today)
    if difference:
        _refuse(run.name, f"{study.name}, which is out of date: {difference}")


def _require_same_digest_key(run: str, stored: StudyRecord, planned: PlannedStudy) -> None:
    """Raise UsageError if a study was stored under another secret. Its timings cannot be reused then, either."""
    if stored.facts.get("digest_key") != planned.facts["digest_key"]:
        raise UsageError(
            f"run {run} holds {stored.name}, and opstudy cannot tell whether that is up to date. It needs the secret "
            "that was in its cache folder when the study was stored (~/.cache/opstudy, which XDG_CACHE_HOME moves). "
            "That folder was lost or cannot be written, or another machine, user or release stored the study. "
            f"Use a new run name, or leave {stored.name} out of the command"
        )


def _refuse(run: str, what_it_holds: str) -> NoReturn:
    raise UsageError(
        f"run {run} holds {what_it_holds}; use a new run name, "
        f"with --reuse {run} (REUSE={run}) to measure only what has changed"
    )


def _settings(facts: dict[str, Any], of_one_study: bool) -> dict[str, Any]:
    """Return the parameters and the description of the machine, by the names that a refusal gives them."""
    settings = {}
    for name, value in facts.get("parameters", {}).items():
        if of_one_study or name in notebooks.SET_BY_COMMAND:
            settings[f"parameter {name}"] = value
    machine = dict(facts.get("machine", {}))
    settings |= machine.pop("versions", {})
    settings |= machine.pop("variables", {})
    return settings | machine


def _changed_sources(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    descriptions = {
        "notebook_digest": "the notebook's source changed",
        "private_digest": "a private parameter, or a file that one names, changed",
    }
    return [description for key, description in descriptions.items() if before.get(key) != now[key]]


def _changed_result(stored: store.Tables, today: store.Tables) -> str:
    """Describe the first difference between what was stored and what the notebook gives today, or return ""."""
    for table, place in {"outcomes": "case", "checks": "edge_case"}.items():
        before, now = _findings(stored[table], place), _findings(today[table], place)
        for key in now | before:
            experiment, case, variant = key
            if key not in before or key not in now:
                return f"the variants or the cases of {experiment} changed"
            if before[key] != now[key]:
                return f"in {experiment}, the check of {variant} on {case} now has another result"
    if list(stored["samples"].seconds) != list(today["samples"].seconds):
        return "its notebook now saves other timings"
    return ""


def _findings(rows: pd.DataFrame, place: str) -> dict[tuple[str, str, str], set[tuple[str, str]]]:
    """Return the statuses and messages of each experiment, case and variant. `place` is the column of the cases."""
    findings: dict[tuple[str, str, str], set[tuple[str, str]]] = {}
    for row in rows.to_dict("records"):
        key = (row["experiment"], row[place], row["variant"])
        findings.setdefault(key, set()).add((row["status"], without_addresses(row["message"])))
    return findings
