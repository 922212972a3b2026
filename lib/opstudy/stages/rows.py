"""Turn what the stages found into the rows of the stored tables. docs/format.md lists the columns."""

import linecache
import statistics
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from opstudy.job import Job
from opstudy.records import Check, Checked, Frame, Measurement, OperatorTime, Outcome, Row, Timing
from opstudy.spec import JUDGED
from opstudy.stages import groups
from opstudy.stages.timing_log import Place, TimingLog
from opstudy.system import machine

_MOST_FRAMES = 5


def edge_case_rows(checked: Checked) -> list[Row]:
    """Return the rows of the table `checks`."""
    job = checked.job
    rows = []
    for index, task in enumerate(job.tasks):
        if not task.edge_case:
            continue
        for name in job.variants:
            check = checked.checks[index, name]
            row = {"edge_case": task.name, "variant": name, "input": check.input, "fallback": check.fallback}
            row |= {"expected": check.outcome.expected, "actual": check.outcome.actual}
            rows.append(row | _outcome_columns(job, name, check.outcome))
    return rows


def without_times(checked: Checked) -> Measurement:
    """Return the cases of a job that was only checked."""
    untimed = measurement(checked, TimingLog.after(checked, checked.job))
    return Measurement(
        untimed.outcomes, provenance=untimed.provenance | {"timed": False, "workers": 0, "more_workers": 0}
    )


def measurement(
    checked: Checked,
    log: TimingLog,
    operators: Mapping[tuple[int, str], list[OperatorTime]] | None = None,
    thread_pools_competed: bool = False,
) -> Measurement:
    job = log.job
    profile = []
    for (task, name), times in (operators or {}).items():
        profile += [{"case": job.tasks[task].name, "variant": name, **asdict(time)} for time in times]
    samples = []
    for (place, pass_number), pass_samples in log.samples.items():
        where = _place_columns(job, place) | {"pass_number": pass_number}
        samples += [where | vars(sample) for sample in pass_samples]
    provenance = {
        "cases": [task.name for task in job.tasks if not task.edge_case],
        "workers": job.preset.workers,
        "more_workers": job.preset.more_workers,
        "device": job.device,
        "virtual_machine": machine.is_virtual(),
        "isolated_for_thread_pools": thread_pools_competed,
        "isolated_for_state": {name: job.variants[name].changed_state for name in _changing_state(job)},
        "processes": _processes(checked, log),
        "readings": _readings(log),
    }
    return Measurement(_outcome_rows(checked, log), samples, profile, provenance)


def _outcome_rows(checked: Checked, log: TimingLog) -> list[Row]:
    """Return a row for each case, variant and worker. A variant that was not timed has one, under the first worker."""
    job = log.job
    group_numbers = _group_numbers(job)
    passes_by_place: dict[tuple[Place, str], list[Timing]] = {}
    for index, task in enumerate(job.tasks):
        if not task.edge_case:
            passes_by_place |= {(Place(index, 0, group_numbers[name]), name): [] for name in job.variants}
    passes_by_place |= log.timings
    return [
        _outcome_row(job, place, name, checked.checks[place.task, name], passes) | _method_columns(log, place, name)
        for (place, name), passes in passes_by_place.items()
    ]


def _outcome_row(job: Job, place: Place, name: str, check: Check, passes: list[Timing]) -> Row:
    worst = max([check.outcome, *(timing.outcome for timing in passes)], key=_severity)
    row = _place_columns(job, place) | {"variant": name} | _outcome_columns(job, name, worst)
    row |= {"fallback": check.fallback, "records_graph": check.records_graph}
    row["checked_against"] = worst.checked_against or check.outcome.checked_against
    if passes:
        row |= _timing_columns(passes)
    if place.worker == 0:
        row |= {"max_error": check.max_error, "metrics": check.metrics}
        if check.compilation:  # the checks compiled it first, and later processes find the compiler's cache on disk
            slowest = max(check.compilation.compile_seconds, row.get("compile_seconds", 0))
            row = asdict(check.compilation) | row | {"compile_seconds": slowest}
    return row


def _method_columns(log: TimingLog, place: Place, name: str) -> Row:
    method = log.histories[place.task, name].method
    sustained_seconds = log.sustained_seconds.get((place.task, name))
    return {"timing_note": method.note, "unsettled": method.is_unsettled, "sustained_seconds": sustained_seconds}


def _severity(outcome: Outcome) -> tuple[bool, bool, bool]:
    return not outcome.may_be_timed, outcome.status == "wrong", outcome.status != "ok"


def _timing_columns(passes: list[Timing]) -> Row:
    """One-off costs are the first pass's. A worker counts as busy if half of its passes were."""
    first = passes[0]
    columns: Row = {
        "prepare_seconds": first.prepare_seconds,
        "first_call_seconds": first.first_call_seconds,
        "peak_bytes": first.peak_bytes,
    }
    if first.traffic:
        columns |= asdict(first.traffic)
    if first.compilation:
        columns |= asdict(first.compilation)
    threads_used = [timing.threads_used for timing in passes if timing.threads_used]
    if threads_used:
        columns["threads_used"] = statistics.median_low(threads_used)
    conditions = [timing.conditions for timing in passes if timing.conditions]
    if conditions:
        columns |= asdict(conditions[0].card)
        columns["threads"] = conditions[0].threads
        columns["busy"] = _half_or_more([in_pass.busy for in_pass in conditions])
        columns["lost_time_known"] = not _half_or_more([in_pass.load_matters for in_pass in conditions])
        columns["caches_emptied"] = _half_or_more([in_pass.caches_emptied for in_pass in conditions])
        columns["other_cpu"] = statistics.fmean(in_pass.other_cpu for in_pass in conditions)
    return columns


def _half_or_more(flags: list[bool]) -> bool:
    return 2 * sum(flags) >= len(flags)


def _outcome_columns(job: Job, name: str, outcome: Outcome) -> Row:
    message = outcome.message
    changed_state = job.variants[name].changed_state
    if changed_state and outcome.status in JUDGED:
        message += f"; it ran apart from the others, since it changes {changed_state}"
    columns = {"status": outcome.status, "message": message, "checked_against": outcome.checked_against}
    if outcome.error_type:  # not stored, but all that is kept of a private message
        columns["error_type"] = outcome.error_type
    return columns | {"traceback": _traceback(outcome.frames)}


def _place_columns(job: Job, place: Place) -> Row:
    return {"case": job.tasks[place.task].name, "worker": place.worker, "group": place.group}


def _changing_state(job: Job) -> list[str]:
    return [name for name, variant in job.variants.items() if variant.changed_state]


def _processes(checked: Checked, log: TimingLog) -> dict[int, Row]:
    """Describe each group's timing process, or its checking process if it had nothing to time."""
    checking_groups = _group_numbers(checked.job)  # more variants may have been isolated since
    processes = {}
    for name, number in _group_numbers(log.job).items():
        description = log.processes.get(number) or checked.processes.get(checking_groups[name])
        if description:
            processes[number] = description
    return processes


def _readings(log: TimingLog) -> list[Row]:
    return [
        _place_columns(log.job, place) | {"variant": name, "values": passes[0].reading}
        for (place, name), passes in log.timings.items()
        if passes[0].reading is not None
    ]


def _group_numbers(job: Job) -> dict[str, int]:
    return {name: number for number, names in enumerate(groups.variants_by_group(job)) for name in names}


def _traceback(frames: tuple[Frame, ...]) -> str:
    lines = []
    for frame in frames[-_MOST_FRAMES:]:
        place = "a cell" if "ipykernel" in frame.file else Path(frame.file).name
        lines.append(f"In {frame.function}, line {frame.line} of {place}:")
        source = linecache.getline(frame.file, frame.line).strip()
        if source:
            lines.append(f"    {source}")
    return "\n".join(lines)
