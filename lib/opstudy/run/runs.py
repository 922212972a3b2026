"""A run: execute the studies that it lacks, store them, and render its pages."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from opstudy import reuse, store
from opstudy.analysis.conditions import as_typed
from opstudy.analysis.experiment import StudyRecord
from opstudy.errors import UsageError, require_choice
from opstudy.results import Results, load_any
from opstudy.run import forecast, notebooks, parameters
from opstudy.run import plan as planning
from opstudy.run.launch import Launched, launch
from opstudy.show import pages
from opstudy.spec import PRESETS
from opstudy.system import changes, devices, files, machine, privacy
from opstudy.system.progress import say
from opstudy.workers import handover

REPORTS = Path("reports")
_UNFINISHED = ".unfinished"  # in a run: a digest of the command that has yet to finish it
_STARTED_TOGETHER = 2  # notebooks. More would start sooner, but each holds about 400 MB while it waits


@dataclass(frozen=True)
class _Planned:
    notebook: notebooks.Notebook
    values: dict[str, Any]  # what papermill injects
    facts: dict[str, Any]  # the study's own provenance
    environment: dict[str, str]  # of the command

    @property
    def key(self) -> str:
        """For the sealed list of what the study used. No stored run holds it."""
        private = self.notebook.private(self.notebook.defaults | self.values)
        return f"{self.notebook.folder.resolve()} {parameters.as_source(private)}"


def checked_name(run: str | None, preset: str, device: str) -> str:
    """The name of a new run, once it, the preset and the device are well formed."""
    require_choice("preset", preset, PRESETS)
    devices.parse(device)
    run = run or f"{datetime.now():%Y%m%d-%H%M%S}-{preset}"
    files.require_name("run", run)
    return run


def report(
    studies: list[str], preset: str, device: str, run: str | None, settings: list[str], earlier: str | None = None
) -> tuple[Path, bool]:
    """The index page, and whether every study asked for is in it. `earlier` is a run whose experiments to reuse."""
    command = changes.text_digest([studies, preset, device, settings])
    # A command that names no run gets a new name when it is repeated, so it picks up what it left unfinished.
    unfinished = [] if run else _left_unfinished(command)
    reused = _run_to_reuse(earlier) if earlier else max(unfinished, default=None)
    is_named, run = bool(run), checked_name(run, preset, device)
    folder, plans = store.folder_of(run), _plan(studies, preset, device, settings)
    with _writing(folder):
        held = load_any(folder).studies
        for study, plan in itertools.product(held.values(), plans):
            _require_same(run, study, plan)
        missing = [plan for plan in plans if plan.notebook.name not in held]
        if held:
            say(f"Run {run} already holds {', '.join(held)}.")
        if missing and reused:
            say(f"Experiments that have not changed are taken from the run {reused.name}.")
        elif missing:
            say(forecast.sentence({plan.notebook.name: plan.facts for plan in missing}, store.RESULTS))
        files.clear_staging(folder)
        for plan in missing:  # written first, so that it stands even if this process is killed
            store.mark_failed(folder, plan.notebook.name, f"It did not finish. Run {run} again to complete it.")
        if not is_named:
            files.write_text(folder / _UNFINISHED, command)
        try:
            with handover.between_notebooks() as shared:
                failed = _run_studies(folder, missing, reused, shared)
        except KeyboardInterrupt:
            say(f"Stopped. Finished experiments are kept: repeat the command with --run {run} (RUN={run}).")
            raise
        if failed and store.finished_experiments(folder):
            say("The experiments that finished are kept. Fix the fault, and repeat the command.")
        for finished in [] if failed else [folder, *unfinished]:
            (finished / _UNFINISHED).unlink(missing_ok=True)
        views = _views(folder)
        page = _write_pages(folder, views)
        for headline in pages.headlines(views):
            say(headline)
        return page, not failed


def render(run: str) -> Path:
    """Write a run's pages from what is stored, executing nothing. `run` is a name, or a folder."""
    folder = store.locate(run)
    return _write_pages(folder, _views(folder))


def _views(folder: Path) -> list[pages.StudyView]:
    results, folders = load_any(folder), store.study_folders(folder)
    views = []
    for study in results.studies:
        path = (folder if folders == [folder] else folder / study) / store.NOTEBOOK
        views.append(pages.study_view(results.studies[study], notebooks.read(path) if path.exists() else None))
    return views


def _write_pages(folder: Path, views: list[pages.StudyView]) -> Path:
    name, failures = folder.resolve().name, store.failures(folder)
    target = REPORTS / name
    files.clear_staging(target)
    for view in views:
        files.require_name("study", view.name)
        files.write_text(target / f"{view.name}.html", pages.page(view.title, [view], {}, with_summary=False))
    for study, reason in failures.items():
        files.write_text(target / f"{study}.html", pages.page(study, [], {study: reason}, with_summary=False))
    index = pages.page(f"opstudy: {name}", views, failures, with_summary=True, published=notebooks.published())
    files.write_text(target / "index.html", index)
    return target / "index.html"


def _run_to_reuse(name: str) -> Path:
    folder = store.locate(name)
    load_any(folder)  # a damaged run is refused now, and not in the middle of a notebook
    return folder


def _left_unfinished(command: str) -> list[Path]:
    """Their names begin with their times."""
    return [path.parent for path in store.RESULTS.glob(f"*/{_UNFINISHED}") if path.read_bytes() == command.encode()]


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        lock = filelock.FileLock(folder / store.LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another command is writing {folder}; wait for it") from None
    with lock:
        yield


def _plan(studies: list[str], preset: str, device: str, settings: list[str]) -> list[_Planned]:
    chosen, environment = notebooks.choose(studies), dict(os.environ)  # before any plan can change it
    assigned, plans = notebooks.assign(list(chosen.values()), settings), []
    for given, notebook in chosen.items():
        values = {"preset": preset, "device": device, **assigned[notebook.name]}
        devices.require(device, values.get("hpu_mode", "eager"))
        planning.check(notebook, values)
        command = ["opstudy", "report", Path(given).name, "--preset", preset, "--device", device]
        shown = notebook.shareable(assigned[notebook.name])
        command += [word for name, value in shown.items() for word in ("-p", f"{name}={as_typed(value)}")]
        facts = {
            "parameters": parameters.as_json(notebook.shareable(notebook.defaults | values)),
            "private_digest": notebook.private_digest(notebook.defaults | values),
            "notebook_digest": notebook.digest,
            "library_digest": notebooks.library_digest(),
            "machine": machine.identity(),
            "command": command,
        }
        given_cell = "\n".join(f"{name} = {parameters.as_source(value)}" for name, value in values.items())
        with privacy.after_cells([*(cell.source for cell in notebook.cells if cell.cell_type == "code"), given_cell]):
            plans.append(_Planned(notebook, values, store.as_stored(facts), environment))
    return plans


def _require_same(run: str, held: StudyRecord, plan: _Planned) -> None:
    """A run's studies share their settings, and a stored one must be what running it now would give."""
    is_same_study = held.name == plan.notebook.name
    before, now = _settings(held.facts, is_same_study), _settings(plan.facts, is_same_study)
    found = [f"{key} was {before.get(key)}, is now {now.get(key)}" for key in changes.differing(before, now)]
    if is_same_study and (used := changes.unseal(held.facts.get("used", ""), plan.key)) is None:
        found.append("its folder or a private parameter changed")
    elif is_same_study and (changed := changes.since(used or {}, plan.environment, plan.notebook.search_path)):
        found.append(changes.sentence(changed))
    if found:
        raise UsageError(
            f"run {run} holds {held.name} with other settings: {'; '.join(found)}; use a new run name, "
            f"with --reuse {run} (REUSE={run}) to measure only what has changed"
        )


def _settings(facts: dict[str, Any], of_one_study: bool) -> dict[str, Any]:
    given, described = facts.get("parameters", {}), dict(facts.get("machine", {}))
    return {
        **{f"parameter {name}": given[name] for name in given if of_one_study or name in notebooks.SET_BY_COMMAND},
        **described.pop("versions", {}),
        **described.pop("variables", {}),
        **described,
        "the library's source": facts.get("library_digest"),
        "the notebook's source": facts.get("notebook_digest") if of_one_study else None,
    }


def _mention_accelerators() -> None:
    for kind, found in devices.survey().items():
        if found["count"]:
            say(f"Measuring the CPU. This machine also has {kind}: add DEVICE={kind} (--device {kind}) to measure it.")


def _run_studies(folder: Path, plans: list[_Planned], reused: Path | None, shared: dict[str, str]) -> list[_Planned]:
    """Returns those that failed. Notebooks import their libraries side by side, and then run one at a time."""
    failed = []
    for first in range(0, len(plans), _STARTED_TOGETHER):
        group = plans[first : first + _STARTED_TOGETHER]
        with contextlib.ExitStack() as stack:
            start, waiting = time.monotonic(), []
            for plan in group:
                own = stack.enter_context(contextlib.ExitStack())  # so that all it started ends before the next runs
                variables = shared | reuse.environment(folder, plan.notebook.name, reused)
                waiting.append((plan, own, own.enter_context(launch(plan.notebook, plan.values, folder, variables))))
            if not first and not reused and not devices.is_accelerator(plans[0].values["device"]):
                _mention_accelerators()
            for _, _, launched in waiting:
                launched.wait_until_idle()
            for plan, own, launched in waiting:
                with own:
                    if not _run_study(folder, plan, launched, reused, start):
                        failed.append(plan)
                start = time.monotonic()
    return failed


def _run_study(folder: Path, plan: _Planned, launched: Launched, reused: Path | None, start: float) -> bool:
    name, scratch, reason = plan.notebook.name, launched.scratch, launched.finish()
    saved = [store.read_study(study) for study in store.study_folders(scratch / "results")]
    if not reason and not saved:
        reason = "The notebook saved no results. End it with study.save(), or results.save(run_dir)."
    if reason:
        say(f"{name}: failed: {reason.splitlines()[0]}")
        if plan.notebook.private(plan.notebook.defaults | plan.values):
            error = re.match(r"\w+(?=: )", reason)
            reason = f"{error[0] if error else 'An error'}. It may quote private data, so only the terminal has it."
        store.mark_failed(folder, name, reason)
        return False
    facts = plan.facts | {"elapsed_seconds": round(time.monotonic() - start, 1)}
    used = json.loads((scratch / notebooks.USED).read_text())
    used |= changes.states((each for each in used if each.startswith("variable ")), plan.environment)
    facts["used"] = changes.seal(used, plan.key)
    if len(saved) > 1:  # they become one study, in which experiments of one name would be pooled
        facts |= _joined_findings(saved)
        saved = [{table: _prefix_experiments(rows) for table, rows in part.items()} for part in saved]
    tables = store.concatenate([*saved, store.build_tables(name, "", {}, facts)])
    tables = {table: rows.assign(study=name) for table, rows in tables.items()}
    store.write_study(folder, name, tables, {store.NOTEBOOK: (scratch / notebooks.EXECUTED).read_text("utf-8")})
    keys = tables["provenance"].key
    reused_count, count = keys.eq("reused_from").sum(), keys.eq("operation").sum()
    ending = f", with {reused_count} of {count} experiments reused" if reused else ""
    say(f"{name}: done in {time.monotonic() - start:.0f} s{ending}")
    for row in tables["provenance"][keys == "measured_again"].itertuples():
        say(f"  {row.experiment} was measured again: {json.loads(row.value)}.")
    return True


def _joined_findings(saved: list[store.Tables]) -> dict[str, Any]:
    studies = Results(store.concatenate(saved)).studies.values()
    return {
        "claims": [claim for study in studies for claim in study.facts.get("claims", [])],
        "conclusion": " ".join(filter(None, (study.facts.get("conclusion") for study in studies))),
        "explanatory": [f"{study.name}: {name}" for study in studies for name in study.facts.get("explanatory", [])],
    }


def _prefix_experiments(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows[rows.experiment != ""]
    return rows.assign(experiment=rows.study + ": " + rows.experiment)
