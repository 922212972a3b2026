"""A run: execute the studies that it lacks, store them, and render its pages."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import psutil

from opstudy import store
from opstudy.errors import UsageError, require_choice
from opstudy.results import load_any
from opstudy.run import forecast, notebooks
from opstudy.show import pages
from opstudy.spec import PRESETS
from opstudy.system import devices, files, machine, progress
from opstudy.system.processes import describe_exit, guarded, inherited_environment, module_command
from opstudy.system.progress import say

REPORTS = Path("reports")


@dataclass(frozen=True)
class _Planned:
    notebook: notebooks.Notebook
    values: dict[str, Any]  # what papermill injects
    facts: dict[str, Any]  # the study's own provenance


def checked_name(run: str | None, preset: str, device: str) -> str:
    """The name of a new run, once it, the preset and the device are well formed."""
    require_choice("preset", preset, PRESETS)
    devices.parse(device)
    run = run or f"{datetime.now():%Y%m%d-%H%M%S}-{preset}"
    files.require_name("run", run)
    return run


def report(studies: list[str], preset: str, device: str, run: str | None, settings: list[str]) -> tuple[Path, bool]:
    """The index page, and whether every study asked for is in it."""
    run = checked_name(run, preset, device)
    folder, plans = store.folder_of(run), _plan(studies, preset, device, settings)
    with _writing(folder):
        held = _require_same_run(folder, plans)
        missing = [plan for plan in plans if plan.notebook.name not in held]
        if held:
            say(f"Run {run} already holds {', '.join(held)}.")
        if missing:
            say(forecast.sentence({plan.notebook.name: plan.facts for plan in missing}, store.RESULTS))
        if missing and not devices.is_accelerator(device):
            _mention_accelerators()
        files.clear_staging(folder)
        for plan in missing:  # written first, so that it stands even if this process is killed
            store.mark_failed(folder, plan.notebook.name, f"It did not finish. Run {run} again to complete it.")
        try:
            failed = [plan for plan in missing if not _run_study(folder, plan)]
        except KeyboardInterrupt:
            say(f"Stopped. Finished studies are kept: repeat the command with RUN={run} (--run {run}) for the rest.")
            raise
        return render(run), not failed


def render(run: str) -> Path:
    """Write a run's pages from what is stored, executing nothing. `run` is a name, or a folder."""
    folder = store.locate(run)
    failures, folders = store.failures(folder), store.study_folders(folder)
    results = load_any(folder)
    views = []
    for study in results.studies:
        path = (folder if folders == [folder] else folder / study) / store.NOTEBOOK
        views.append(pages.study_view(results.studies[study], notebooks.read(path) if path.exists() else None))
    name = folder.resolve().name
    target = REPORTS / name
    files.clear_staging(target)
    for view in views:
        files.require_name("study", view.name)
        files.write_text(target / f"{view.name}.html", pages.page(view.title, [view], {}, with_summary=False))
    for study, reason in failures.items():
        files.write_text(target / f"{study}.html", pages.page(study, [], {study: reason}, with_summary=False))
    files.write_text(target / "index.html", pages.page(f"opstudy: {name}", views, failures, with_summary=True))
    return target / "index.html"


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        lock = filelock.FileLock(folder / store.LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another command is writing {folder}; wait for it") from None
    with lock:
        yield


def _plan(studies: list[str], preset: str, device: str, settings: list[str]) -> list[_Planned]:
    chosen = notebooks.choose(studies)
    assigned, plans = notebooks.assign(list(chosen.values()), settings), []
    for given, notebook in chosen.items():
        values = {"preset": preset, "device": device, **assigned[notebook.name]}
        devices.require(device, values.get("hpu_mode", "eager"))
        notebook.check_plan(values)
        defaults = {name: parameter.default for name, parameter in notebook.parameters.items() if name != "run_dir"}
        command = ["opstudy", "report", Path(given).name, "--preset", preset, "--device", device]
        shown = notebook.shareable(assigned[notebook.name])
        command += [word for pair in shown.items() for word in ("-p", notebooks.as_setting(*pair))]
        facts = {
            "parameters": defaults | values | shown,
            "private_digest": notebook.private_digest(values),
            "notebook_digest": notebook.digest,
            "library_digest": notebooks.library_digest(),
            "machine": machine.identity(),
            "command": command,
        }
        plans.append(_Planned(notebook, values, facts))
    return plans


def _require_same_run(folder: Path, plans: list[_Planned]) -> list[str]:
    """The studies that the run holds, provided that they were made as these would be."""
    results = load_any(folder)
    for study in results.studies:
        held = results.studies[study].facts
        for plan in plans:
            wanted = store.as_stored(plan.facts)
            before, now = (
                _comparable(held, study == plan.notebook.name),
                _comparable(wanted, study == plan.notebook.name),
            )
            if differences := [
                f"{key} was {before.get(key)}, is now {now.get(key)}"
                for key in before | now
                if before.get(key) != now.get(key)
            ]:
                raise UsageError(
                    f"run {folder.name} holds {study} with other settings: {'; '.join(differences)}; use a new run name"
                )
    return list(results.studies)


def _comparable(facts: dict[str, Any], same_study: bool) -> dict[str, Any]:
    parameters = facts.get("parameters", {})
    if not same_study:
        parameters = {name: parameters.get(name) for name in ("preset", "device")}
    described = dict(facts.get("machine", {}))
    return {
        **{f"parameter {name}": value for name, value in parameters.items()},
        **described.pop("versions", {}),
        **described.pop("variables", {}),
        **described,
        "the library's source": facts.get("library_digest"),
        "the notebook's source": facts.get("notebook_digest") if same_study else None,
        "the digest of the private parameters and their files": facts.get("private_digest") if same_study else None,
    }


def _mention_accelerators() -> None:
    for kind, found in devices.survey().items():
        if found["count"]:
            say(f"Measuring the CPU. This machine also has {kind}: add DEVICE={kind} (--device {kind}) to measure it.")


def _run_study(folder: Path, plan: _Planned) -> bool:
    name, start = plan.notebook.name, time.monotonic()
    with files.staging(folder) as scratch:
        reason = _execute(plan, scratch.resolve())
        saved = [store.read_study(study) for study in store.study_folders(scratch / "results")]
        if not reason and not saved:
            reason = "The notebook saved no results. End it with study.save(), or results.save(run_dir)."
        if reason:
            say(f"{name}: failed: {reason.splitlines()[0]}")
            if plan.notebook.private(plan.values):
                error = re.match(r"\w+(?=: )", reason)
                reason = f"{error[0] if error else 'An error'}. It may quote private data, so only the terminal has it."
            store.mark_failed(folder, name, reason)
            return False
        if len(saved) > 1:  # they become one study, in which experiments of one name would be pooled
            saved = [{table: _prefix_experiments(rows) for table, rows in part.items()} for part in saved]
        facts = plan.facts | {"elapsed_seconds": round(time.monotonic() - start, 1)}
        tables = store.concatenate([*saved, store.build_tables(name, "", {}, facts)])
        tables = {table: rows.assign(study=name) for table, rows in tables.items()}
        store.write_study(folder, name, tables, {store.NOTEBOOK: (scratch / store.NOTEBOOK).read_text("utf-8")})
    say(f"{name}: done in {time.monotonic() - start:.0f} s")
    return True


def _prefix_experiments(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(experiment=rows.experiment.where(rows.experiment == "", rows.study + ": " + rows.experiment))


def _execute(plan: _Planned, scratch: Path) -> str:
    """Run a notebook in a child process, showing its progress. Returns why it failed, if it did."""
    status, name = scratch / "progress", plan.notebook.name
    command = module_command("opstudy.run.execute", plan.notebook.path.resolve(), scratch, json.dumps(plan.values))
    environment = inherited_environment() | {progress.PROGRESS_FILE: str(status)}
    environment["PYTHONPATH"] = os.pathsep.join([str(plan.notebook.path.resolve().parent), environment["PYTHONPATH"]])
    with (
        tempfile.TemporaryFile() as log,
        tempfile.TemporaryFile() as reason,
        guarded(
            command, scratch=scratch, cwd=plan.notebook.folder, env=environment, stdout=reason, stderr=log
        ) as child,
        progress.following(name, status) as show_progress,
    ):
        try:
            while child.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.5)
                show_progress()
        except KeyboardInterrupt:
            # The kernel is in a session of its own, and would take a second to notice that its parent is gone.
            with contextlib.suppress(psutil.Error):
                for kernel in psutil.Process(child.pid).children():
                    kernel.kill()
            raise
        if not child.returncode:
            return ""
        reason.seek(0)
        return reason.read().decode() or f"papermill {describe_exit(child.returncode, log)}"
