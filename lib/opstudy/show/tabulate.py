"""An experiment's table, and what a reader must know beside it."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pandas as pd

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import CLOSE_CALL
from opstudy.analysis.intervals import Estimate
from opstudy.analysis.provenance import Provenance
from opstudy.show import variations, wording
from opstudy.show.markup import Cell, Row, Table

_MOST_REASONS = 3
UNSTABLE_VERDICT_NOTE = (
    f"With several threads on a virtual machine, a verdict within {CLOSE_CALL}× can change between runs. "
    "Repeat the run, or use threads=1."
)
# Parts of a row's message that `how_it_ran` says once for the whole table. They must match the wording of
# checking/judge.py. Stored runs hold these texts, so if that wording changes, add the new text and keep the old.
_SAID_ELSEWHERE = ("matches the reference", "agrees with the baseline", "not checked: there is no reference")
_MOST_ROWS = 2000
_MOST_BRIEF_ROWS = 120


def table(experiment: Experiment, *, brief: bool = False, with_notes: bool = True) -> Table:
    """Return a table with a row for each case and variant. A long one is cut after as many whole cases as fit.

    A `brief` table leaves out the costs other than time, and the statuses if all are `ok` and there are times to show.
    """
    most_rows = _MOST_BRIEF_ROWS if brief else _MOST_ROWS
    most_cases = max(1, most_rows // len(experiment.variants))
    rows = experiment.rows.iloc[: most_cases * len(experiment.variants)]
    with_statuses = not brief or not experiment.provenance.timed or rows.status.ne("ok").any()
    labels = wording.case_labels(experiment.cases, brief=False)

    table_rows: list[Row] = []
    for row, accuracy in zip(rows.itertuples(), _accuracy_figures(rows), strict=True):
        figures = _speed_figures(experiment, row) | accuracy | _device_figures(row)
        if not brief:
            figures |= _cost_figures(row)
        case = "" if experiment.cases == [wording.CASE_WITHOUT_KEYS] else _as_typed(labels[row.case])
        table_rows.append(
            {
                "case": Cell(case, "strong" if row.variant == row.over else "name"),
                "variant": Cell(row.variant, "name"),
                "status": Cell(row.status, "status") if with_statuses else "",
                # A missing figure is left blank, so that the table drops a column that has none.
                **{heading: "" if text == wording.MISSING else text for heading, text in figures.items()},
                "note": "; ".join(notes(experiment, row)) if with_notes else "",
            }
        )

    caption = ""
    if len(experiment.cases) > most_cases:
        caption = f"The first {most_cases} of {len(experiment.cases):,} cases are shown. Results.summary has them all."
    return Table(table_rows, caption)


def _as_typed(label: str) -> str:
    """Write shapes as they are typed, so that a browser's search for 1024x1024 finds them."""
    return re.sub(r"(?<=\d)×(?=\d)", "x", label)


def _speed_figures(experiment: Experiment, row: Any) -> dict[str, str]:
    time = wording.seconds(row.seconds)
    if len(experiment.provenance.variants) == 1:
        return {"time": time}
    if experiment.provenance.is_smoke:
        return {"time": time, "speed-up": speedup(row)}
    return {"time": time, "speed-up (95% interval)": speedup(row), "verdict": verdict(row)}


def _accuracy_figures(rows: pd.DataFrame) -> list[dict[str, str]]:
    """Return each row's largest error, unless no row has any, and its metrics."""
    columns = {}
    if rows.max_error.gt(0).any():
        columns["max error"] = [wording.error(error) for error in rows.max_error]
    for column in rows:
        if column.startswith("metric_"):
            # The space keeps a metric apart from a heading of ours that has the same name.
            columns[f"{column.removeprefix('metric_')} "] = [wording.metric(value) for value in rows[column]]
    return [{heading: texts[position] for heading, texts in columns.items()} for position in range(len(rows))]


def _device_figures(row: Any) -> dict[str, str]:
    return {"device time": wording.seconds(row.device_seconds), "device speed-up": speedup(row, "device_speedup")}


def _cost_figures(row: Any) -> dict[str, str]:
    return {
        "throughput": wording.rate(row.bytes_per_second),
        "plain copy": wording.rate(row.copy_bytes_per_second) if row.seconds > 0 else "",
        "peak memory": wording.peak(row.peak_bytes),
        "page faults": f"{row.page_faults:,.0f}" if row.page_faults >= 0 else "",
        "first call": wording.seconds(row.first_call_seconds),
        "prepare": wording.seconds(row.prepare_seconds),
    }


def verdict(row: Any) -> str:
    return row.verdict if isinstance(row.verdict, str) else ""


def speedup(row: Any, column: str = "speedup") -> str:
    """Return a row's speed-up with its interval, or nothing if it has no speed-up."""
    ratio = Estimate.of(row, column)
    if not ratio.value > 0:  # it is NaN
        return ""
    if row.variant == row.over:
        return "1×"
    text = wording.ratio(ratio) if ratio.low > 0 else wording.times(ratio.value)
    if row.status == "wrong":
        return f"✗ {text}"  # so that nobody takes it for a win
    return text


def notes(experiment: Experiment, row: Any) -> list[str]:
    """Return the remarks to show beside a row."""
    if row.status != "ok":
        return [remark for remark in (row.message, *notes_on_timing(experiment, row)) if remark]
    remarks = []
    if row.variant in experiment.failed_variants:
        remarks.append("✗ fails on another input")
    remarks.append(experiment.note(row.case, row.variant))
    remarks += _notes_on_execution(row)
    remarks.append("; ".join(part for part in row.message.split("; ") if part not in _SAID_ELSEWHERE))
    return [remark for remark in remarks if remark] + notes_on_timing(experiment, row)


def notes_on_timing(experiment: Experiment, row: Any) -> list[str]:
    """Return remarks on how a row was timed. Why a verdict is withheld is said once, among the cautions."""
    remarks = []
    if row.timing_note and not row.unsettled:
        remarks.append(row.timing_note)
    if row.threads > row.threads_allowed:
        remarks.append(
            f"it used {row.threads:.0f} threads, though it was given {row.threads_allowed:.0f}: set the count in its "
            "own library, as with ONNX Runtime’s intra_op_num_threads"
        )
    if not row.reason_withheld:
        remarks.append(row.advice)
        if row.busy and not row.advice and not row.shared_a_core:
            remarks.append("another process disturbed a worker")
    elif row.advice and not experiment.provenance.is_smoke:
        remarks.append("no verdict, for the reason given above")
    return [remark for remark in remarks if remark]


def _notes_on_execution(row: Any) -> list[str]:
    """Return remarks on how the device, autograd and the compiler ran the variant."""
    remarks = []
    if row.fallback:
        remarks.append(f"fell back to the CPU: {row.fallback}")
    if row.launch_bound:
        remarks.append("launch-bound")
    if row.records_graph:
        remarks.append("records a graph for autograd")
    if row.recompiles > 0:
        remarks.append("compiled again while it was measured")
    if row.ran_eagerly:
        remarks.append("ran eagerly, not compiled")
    if row.graph_breaks > 0:
        remarks.append(wording.counted(int(row.graph_breaks), "graph break"))
    return remarks


def cautions(experiments: Sequence[Experiment]) -> list[str]:
    """Return what a reader must know before trusting any time."""
    timed = [experiment for experiment in experiments if experiment.cases and experiment.provenance.timed]
    return [*_smoke_cautions(timed), *_verdict_cautions(timed), *_launch_cautions(timed), *_thread_pool_cautions(timed)]


def _smoke_cautions(timed: list[Experiment]) -> list[str]:
    smoke_runs = [experiment for experiment in timed if experiment.provenance.is_smoke]
    if not smoke_runs:
        return []
    sentences = ["Smoke run: not evidence. One worker gives no interval; use the quick preset before you act."]
    if any(experiment.rows.busy.any() for experiment in smoke_runs):
        sentences.append("Other processes were using the CPU, which can make a threaded call a thousand times slower.")
    return sentences


def _verdict_cautions(timed: list[Experiment]) -> list[str]:
    reason_by_case: list[str] = []  # empty for a case that has a verdict
    for experiment in timed:
        if not experiment.provenance.is_smoke:
            reason_by_case.extend(experiment.rows.drop_duplicates("case").reason_withheld)
    reasons = [reason for reason in reason_by_case if reason]
    counts = dict(Counter(reasons).most_common(_MOST_REASONS))
    all_cases = wording.counted(len(reason_by_case), "case")
    sentences = [f"There is no verdict in {count} of {all_cases}: {reason}." for reason, count in counts.items()]
    if others := len(reasons) - sum(counts.values()):
        sentences.append(f"For {wording.counted(others, 'more case')}, Results.summary has the reasons.")
    return sentences


def _launch_cautions(timed: list[Experiment]) -> list[str]:
    bound_count = sum(experiment.rows["case"][experiment.rows.launch_bound].nunique() for experiment in timed)
    if not bound_count:
        return []
    case_count = sum(len(experiment.cases) for experiment in timed)
    return [
        f"{bound_count} of {case_count} timed cases are launch-bound: for some variant, the device works for less than "
        "half of the time that a caller waits. To compare the kernels themselves, read the device time."
    ]


def _thread_pool_cautions(timed: list[Experiment]) -> list[str]:
    sentences = []
    for experiment in timed:
        if experiment.provenance.isolated_for_thread_pools:
            rows = experiment.rows
            names = rows.variant[rows.threads > rows.threads_allowed]
            cause = f"{wording.named(names)} used extra threads" if len(names) else "two thread pools competed"
            sentences.append(
                f"In {experiment.name}, {cause}, so each variant ran in separate workers. That widens the intervals."
            )
    return sentences


def how_it_ran(experiment: Experiment) -> str:
    """Return a paragraph on where and how the experiment ran, to stand beside its table."""
    provenance = experiment.provenance
    sentences = [_where_it_ran(experiment), _how_it_was_checked(provenance), variations.tried(experiment)]
    if provenance.inference:
        sentences.append("Calls ran in inference mode.")
    if provenance.modes:
        sentences.append(f"Calls ran with {modes(experiment)}, which the caller had set.")
    if (experiment.rows.shared_a_core & experiment.rows.is_evidence).any():
        sentences.append("The machine was busy, so the times leave out the waits for a core.")
    if provenance.cache == "cold":
        sentences.append("The cache was emptied before each call.")
    if experiment.rows.device_seconds.notna().any():
        sentences.append("Verdicts use the time that a caller waits. Device time leaves out the launch and the wait.")
    if provenance.reused_from:
        sentences.append(f"It was reused from run {provenance.reused_from}.")
    if provenance.measured_again:
        sentences.append(f"It was measured again: {provenance.measured_again}.")
    if experiment.rows.may_move.any():
        sentences.append(UNSTABLE_VERDICT_NOTE)
    return wording.joined(" ", sentences)


def _where_it_ran(experiment: Experiment) -> str:
    provenance = experiment.provenance
    if isinstance(provenance.threads, list):
        threads = wording.threads(provenance.threads)
    else:
        observed_counts = [int(count) for count in experiment.outcomes.threads.dropna()]  # a variant may set another
        threads = wording.threads(observed_counts or [provenance.threads], "or")
    if not provenance.timed:
        return f"On {provenance.device} with {threads}."

    workers = wording.counted(provenance.workers, "worker")
    workers_by_case = experiment.rows.groupby("case").workers.max()
    if extended_cases := workers_by_case.gt(provenance.workers).sum():
        extra_workers = wording.counted(workers_by_case.max() - provenance.workers, "extra worker")
        workers += f", and {extra_workers} for {wording.counted(extended_cases, 'case')} that needed more evidence"
    return f"On {provenance.device} with {threads}, in {workers}."


def _how_it_was_checked(provenance: Provenance) -> str:
    if provenance.check == "none":
        return "Outputs were not checked."
    if provenance.has_reference:
        return "Outputs were checked against a reference."
    return "Outputs were checked only for agreement with the baseline."


def modes(experiment: Experiment) -> str:
    """List the torch modes, such as no_grad, that the caller had set."""
    settings = experiment.provenance.modes.items()
    return wording.listed([name if value is True else f"{name} {value}" for name, value in settings])


def conditions(experiments: Sequence[Experiment]) -> str:
    """Return one line that says where the experiments ran, with what, and when."""
    if not experiments:
        return ""
    provenances = [experiment.provenance for experiment in experiments]
    torch_versions = [provenance.machine["versions"].get("torch") for provenance in provenances]
    start_times = sorted(datetime.fromisoformat(provenance.started) for provenance in provenances)
    topics = [
        _hardware_names(provenances),
        [wording.threads(_thread_counts(provenances))],
        [f"torch {version}" for version in torch_versions if version],
        [f"{provenance.preset} preset" for provenance in provenances if provenance.timed],
        ["cold cache" for provenance in provenances if provenance.cache == "cold"],
        [modes(experiment) for experiment in experiments if experiment.provenance.modes],
        [f"{time.day} {time:%B %Y}" for time in start_times],
    ]
    return " · ".join(" and ".join(wording.distinct(phrases)) for phrases in topics if phrases)


def _hardware_names(provenances: list[Provenance]) -> list[str]:
    """Return the accelerators' names, or the CPUs' if there was no accelerator."""
    processes = [process for provenance in provenances for process in provenance.processes.values()]
    accelerators = [process["device_name"] for process in processes if "device_name" in process]
    return accelerators or [provenance.machine["cpu"] for provenance in provenances]


def _thread_counts(provenances: list[Provenance]) -> list[int]:
    """Return every count of threads that was swept, or the largest in use if none was."""
    sweeps = [provenance.threads for provenance in provenances if isinstance(provenance.threads, list)]
    if sweeps:
        return [count for sweep in sweeps for count in sweep]
    return [max(provenance.thread_counts[0] for provenance in provenances)]
