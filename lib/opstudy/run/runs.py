"""`opstudy report`: execute the studies that a run lacks, store them, and write its pages."""

import contextlib
import json
import re
import secrets
import time
from datetime import datetime
from pathlib import Path

from opstudy import store
from opstudy.errors import require_choice
from opstudy.results import load_any
from opstudy.reuse import offers
from opstudy.run import forecast, plan, rendering, resuming, saved
from opstudy.run.launch import Launched, launch
from opstudy.run.planned import PlannedStudy, plan_studies
from opstudy.show import pages
from opstudy.spec import PRESETS
from opstudy.stages import load_warning
from opstudy.system import devices, files
from opstudy.system.progress import say
from opstudy.system.secret import keyed_digest
from opstudy.workers import handover

_STARTED_TOGETHER = 2  # notebooks. More would start sooner, but each holds about 400 MB while it waits


def checked_name(run: str | None, preset: str, device: str) -> str:
    """Return the run's name, which by default is a new one. Raise UsageError for a bad name, preset or device."""
    require_choice("preset", preset, PRESETS)
    devices.parse(device)
    if not run:  # the random part tells apart commands that start in the same second, on any machine
        run = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}-{preset}"
    files.require_name("run", run)
    return run


def report(
    studies: list[str], preset: str, device: str, run: str | None, settings: list[str], earlier: str | None = None
) -> tuple[Path, bool]:
    """Run the studies. Return the index page, and whether they all finished. `earlier` names a run to reuse."""
    command = keyed_digest([studies, preset, device, settings])  # the settings may be private
    # A command that names no run gets a new name when it is repeated, so it picks up what it left unfinished.
    unfinished = [] if run else resuming.left_unfinished(command)
    reused = _run_to_reuse(earlier, unfinished)
    folder = store.folder_of(checked_name(run, preset, device))
    with contextlib.ExitStack() as stack:
        variables = stack.enter_context(plan.sharing_tables())
        planned = plan_studies(studies, preset, device, settings, variables)
        # What the notebooks say of this does not reach the terminal.
        load_warning.warn_if_busy(max(study.most_threads for study in planned), device, preset)
        stack.enter_context(resuming.locked(folder))
        files.clear_staging(folder)
        with handover.between_notebooks() as interpreter_variables:
            variables |= interpreter_variables
            missing = _missing_studies(folder, planned, variables)
            if not run:
                resuming.mark_unfinished(folder, command)
            is_complete = _complete(folder, missing, reused, variables)
        if is_complete:
            for finished in [folder, *unfinished]:
                resuming.mark_finished(finished)
        views = rendering.study_views(folder)
        index = rendering.write_pages(folder, views)
        for headline in pages.headlines(views):
            say(headline)
        return index, is_complete


def _run_to_reuse(name: str | None, unfinished: list[Path]) -> Path | None:
    if name:
        folder = store.locate(name)
        load_any(folder)  # a damaged run is refused now, and not in the middle of a notebook
        return folder
    return unfinished[-1] if unfinished else None


def _missing_studies(folder: Path, planned: list[PlannedStudy], variables: dict[str, str]) -> list[PlannedStudy]:
    """Return the studies that the run lacks. Raise UsageError if one that it holds is out of date."""
    stored = load_any(folder).studies
    for record in stored.values():
        for study in planned:
            resuming.require_same_settings(folder.name, record, study)
    if stored:
        say(f"Run {folder.name} already holds {', '.join(stored)}.")
    for study in planned:
        if study.name in stored:
            say(f"{study.name}: checking that its stored results still hold")
            resuming.require_same_results(folder, study, variables)
    return [study for study in planned if study.name not in stored]


def _complete(folder: Path, missing: list[PlannedStudy], reused: Path | None, variables: dict[str, str]) -> bool:
    """Run the missing studies, and say what to expect and how to go on. Return whether they all finished."""
    if not missing:
        return True
    run = folder.name
    if reused:
        say(f"Every check runs again. The timings of what has not changed are taken from the run {reused.name}.")
    else:
        say(forecast.sentence({study.name: study.facts for study in missing}, store.RESULTS))
    for study in missing:  # written first, so that it stands even if this process is killed
        store.mark_failed(folder, study.name, f"It did not finish. Run {run} again to complete it.")
    try:
        failed = _run_studies(folder, missing, reused, variables)
    except KeyboardInterrupt:
        say(f"Stopped. Finished experiments are kept: repeat the command with --run {run} (RUN={run}).")
        raise
    if failed and store.finished_experiments(folder):
        say("The experiments that finished are kept. Fix the fault, and repeat the command.")
    return not failed


def _run_studies(
    folder: Path, studies: list[PlannedStudy], reused: Path | None, variables: dict[str, str]
) -> list[str]:
    """Return the names of those that failed. Notebooks import their libraries side by side, and then take turns."""
    failed = []
    for first in range(0, len(studies), _STARTED_TOGETHER):
        with contextlib.ExitStack() as stack:
            start = time.monotonic()
            waiting = []
            for study in studies[first : first + _STARTED_TOGETHER]:
                environment = variables | offers.variables_for_running(folder, study.name, reused)
                waiting.append((study, stack.enter_context(launch(study.notebook, study.values, folder, environment))))
            if first == 0 and not reused and not devices.is_accelerator(studies[0].values["device"]):
                _mention_accelerators()
            for _, launched in waiting:
                launched.wait_until_idle()
            for study, launched in waiting:
                if not _run_study(folder, study, launched, reused, start):
                    failed.append(study.name)
                launched.close()  # so that all that it started has ended before the next one measures
                start = time.monotonic()
    return failed


def _mention_accelerators() -> None:
    for kind, survey in devices.survey().items():
        if survey["count"]:
            say(f"Measuring the CPU. This machine also has {kind}: add DEVICE={kind} (--device {kind}) to measure it.")


def _run_study(folder: Path, study: PlannedStudy, launched: Launched, reused: Path | None, start: float) -> bool:
    """Let a notebook run to its end, and store its results or why there are none. Return whether it finished."""
    failure = launched.finish()
    if not failure and not store.study_folders(launched.run_dir):
        failure = saved.NOTHING_SAVED
    if failure:
        _record_failure(folder, study, failure)
        return False
    facts = study.facts | {"elapsed_seconds": round(time.monotonic() - start, 1)}
    tables = saved.as_one_study(launched.run_dir, study.name, facts)
    store.write_study(folder, study.name, tables, {store.NOTEBOOK: launched.executed_notebook()})
    _say_done(study.name, tables, time.monotonic() - start, offered_reuse=reused is not None)
    return True


def _record_failure(folder: Path, study: PlannedStudy, failure: str) -> None:
    say(f"{study.name}: failed: {failure.splitlines()[0]}")
    if study.has_private_values:
        error_type = re.match(r"\w+(?=: )", failure)
        what = error_type[0] if error_type else "An error"
        failure = f"{what}. It may quote private data, so only the terminal has it."
    store.mark_failed(folder, study.name, failure)


def _say_done(name: str, tables: store.Tables, seconds: float, offered_reuse: bool) -> None:
    provenance = tables["provenance"]
    line = f"{name}: done in {seconds:.0f} s"
    timed_count = tables["outcomes"].experiment.nunique()  # an experiment of edge cases alone has nothing to reuse
    if offered_reuse and timed_count:
        reused_count = provenance.key.eq("reused_from").sum()
        line += f", with {reused_count} of {timed_count} experiments reused"
    say(line)
    for row in provenance[provenance.key == "measured_again"].itertuples():
        say(f"  {row.experiment} was measured again: {json.loads(row.value)}.")
