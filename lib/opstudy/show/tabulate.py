"""An experiment's table, and what a reader must know beside it."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from opstudy.analysis.experiment import Experiment
from opstudy.analysis.frame import CLOSE_CALL
from opstudy.analysis.intervals import Estimate
from opstudy.show import wording
from opstudy.show.markup import Cell, Row, Table

MAY_MOVE = (
    f"On a virtual machine’s threads, a verdict within {CLOSE_CALL}× can change between runs. "
    "Repeat those later, or use threads=1."
)
_SAID_ELSEWHERE = ("matches the reference", "agrees with the baseline", "not checked: there is no reference")
_MOST_ROWS = 2000
_MOST_BRIEF_ROWS = 120


def table(experiment: Experiment, *, brief: bool = False, with_notes: bool = True) -> Table:
    """A brief one has only the columns that say something. A long one is cut after as many whole cases as fit."""
    count = max(1, (_MOST_BRIEF_ROWS if brief else _MOST_ROWS) // len(experiment.variants))
    total = len(experiment.cases)
    caption = f"The first {count} of {total:,} cases are shown. Results.summary has them all." if total > count else ""
    rows = _cells(experiment, count, brief=brief)
    return Table([row if with_notes else {**row, "note": ""} for row in rows], caption)


def _cells(experiment: Experiment, case_count: int, *, brief: bool) -> list[Row]:
    rows = experiment.rows.iloc[: case_count * len(experiment.variants)]
    labels = wording.case_labels(experiment.cases, brief=False)
    metrics = {name.removeprefix("metric_"): rows[name].tolist() for name in rows if name.startswith("metric_")}
    has_errors, has_statuses = rows.max_error.gt(0).any(), not brief or rows.status.ne("ok").any()
    has_verdicts = not experiment.provenance.is_smoke and len(experiment.variants) > 1
    found: list[Row] = []
    for place, row in enumerate(rows.itertuples()):
        # A shape is written as it is typed, so that a browser's search for 1024x1024 finds it.
        case = "" if experiment.cases == ["{}"] else re.sub(r"(?<=\d)×(?=\d)", "x", labels[row.case])
        figures = {
            "time": wording.seconds(row.seconds),
            "speed-up" + " (95% interval)" * has_verdicts: speedup(row) if experiment.variants[1:] else "",
            "verdict": verdict(row) if has_verdicts else "",
            "max error": wording.error(row.max_error) if has_errors else "",
            **{f"{name} ": wording.metric(values[place]) for name, values in metrics.items()},
            "device time": wording.seconds(row.device_seconds),
            "device speed-up": speedup(row, "device_speedup"),
        }
        if not brief:
            figures |= {
                "throughput": wording.rate(row.bytes_per_second),
                "plain copy": wording.rate(row.copy_bytes_per_second) if row.seconds > 0 else "",
                "peak memory": wording.peak(row.peak_bytes),
                "page faults": f"{row.page_faults:,.0f}" if row.page_faults >= 0 else "",
                "first call": wording.seconds(row.first_call_seconds),
                "prepare": wording.seconds(row.prepare_seconds),
            }
        found.append(
            {
                "case": Cell(case, "strong" if row.variant == row.over else "name"),
                "variant": Cell(row.variant, "name"),
                "status": Cell(row.status, "status") if has_statuses else "",
                **{heading: "" if text == wording.MISSING else text for heading, text in figures.items()},
                "note": "; ".join(notes(experiment, row)),
            }
        )
    return found


def verdict(row: Any) -> str:
    return row.verdict if isinstance(row.verdict, str) else ""


def speedup(row: Any, column: str = "speedup") -> str:
    ratio = Estimate.of(row, column)
    if not ratio.value > 0 or row.variant == row.over:
        return "1×" if ratio.value > 0 else ""
    text = wording.ratio(ratio) if ratio.low > 0 else wording.times(ratio.value)
    return f"✗ {text}" if row.status == "wrong" else text  # so that nobody takes it for a win


def notes(experiment: Experiment, row: Any) -> list[str]:
    if row.status != "ok":
        return [row.message] if row.message else []
    found = [
        "✗ fails on another input" if row.variant in experiment.failed_variants else "",
        experiment.note(row.case, row.variant),
        f"fell back to the CPU: {row.fallback}" if row.fallback else "",
        "launch-bound" if row.launch_bound else "",
        "records a graph for autograd" if row.records_graph else "",
        "compiled again while it was measured" if row.recompiles > 0 else "",
        "ran eagerly, not compiled" if row.ran_eagerly else "",
        wording.counted(int(row.graph_breaks), "graph break") if row.graph_breaks > 0 else "",
        "; ".join(part for part in row.message.split("; ") if part not in _SAID_ELSEWHERE),
        "" if experiment.provenance.is_smoke else row.advice,  # a smoke run says so once, above the table
        "another process disturbed a worker" if row.busy and not row.advice else "",
    ]
    return list(filter(None, found))


def cautions(experiments: Sequence[Experiment]) -> list[str]:
    """What a reader must know before trusting any figure."""
    timed, found = [each for each in experiments if each.cases], []
    if smoke := [each for each in timed if each.provenance.is_smoke]:
        found.append("Smoke run: not evidence. One worker gives no interval; use the quick preset before you act.")
        if any(each.rows.busy.any() for each in smoke):
            found.append("Other processes were using the CPU, which can make a threaded call a thousand times slower.")
    cases = [text for each in timed if each not in smoke for text in each.rows.reason_withheld[:: len(each.variants)]]
    if reasons := list(filter(None, cases)):
        found.append(f"{len(reasons)} of {len(cases)} timed cases have no verdict. In the first, {reasons[0]}.")
    if bound := sum(each.rows["case"][each.rows.launch_bound].nunique() for each in timed):
        found.append(
            f"{bound} of {sum(len(each.cases) for each in timed)} timed cases are launch-bound: for some variant, the "
            "device works for less than half of the time that a caller waits. To compare the kernels themselves, read "
            "the device time."
        )
    if crowded := [each.name for each in timed if each.provenance.isolated_for_thread_pools]:
        found.append(
            f"In {wording.listed(crowded)}, two thread pools competed, so each variant ran in workers of its own. "
            "That widens the intervals."
        )
    return found


def basis(experiment: Experiment) -> str:
    made = experiment.provenance
    if isinstance(made.threads, list):
        threads = wording.threads(made.threads)
    else:  # a variant may set its own
        threads = wording.threads([*map(int, experiment.outcomes.threads.dropna())] or [made.threads], "or")
    counts = experiment.rows.groupby("case").workers.max()
    workers = wording.counted(made.workers, "worker")
    if extended := counts.gt(made.workers).sum():
        workers += f", and {counts.max()} for the {wording.counted(extended, 'case')} that those left open"
    standard = "against a reference" if made.has_reference else "only for agreement with the baseline"
    clocks = "Verdicts use the time that a caller waits. Device time leaves out the launch and the wait."
    sentences = [
        f"On {made.device} with {threads}, in {workers}.",
        "Outputs were not checked." if made.check == "none" else f"Outputs were checked {standard}.",
        "Calls ran in inference mode." if made.inference else "",
        f"As in the caller, calls ran with {modes(experiment)}." if made.modes else "",
        "The cache was emptied before each call." if made.cache == "cold" else "",
        clocks if experiment.rows.device_seconds.notna().any() else "",
        f"It was reused from run {made.reused_from}." if made.reused_from else "",
        f"It was measured again: {made.measured_again}." if made.measured_again else "",
        MAY_MOVE if experiment.rows.may_move.any() else "",
    ]
    return " ".join(filter(None, sentences))


def modes(experiment: Experiment) -> str:
    found = experiment.provenance.modes.items()
    return wording.listed([name if value is True else f"{name} {value}" for name, value in found])


def conditions(experiments: Sequence[Experiment]) -> str:
    """One line: where, with what, and when."""
    made = [each.provenance for each in experiments]
    devices = [
        process["device_name"] for each in made for process in each.processes.values() if "device_name" in process
    ]
    days = sorted(datetime.fromisoformat(each.started) for each in made)
    swept = [count for each in made if isinstance(each.threads, list) for count in each.threads]
    most_threads = [max(each.threads for each in made if isinstance(each.threads, int))] if made and not swept else []
    phrases = [
        devices or [each.machine["cpu"] for each in made],
        [wording.threads(swept + most_threads)] if made else [],
        [f"torch {version}" for each in made if (version := each.machine["versions"].get("torch"))],
        [f"{each.preset} preset" for each in made],
        ["cold cache" for each in made if each.cache == "cold"],
        list(filter(None, map(modes, experiments))),
        [f"{day.day} {day:%B %Y}" for day in days],
    ]
    return " · ".join(" and ".join(dict.fromkeys(phrase)) for phrase in phrases if phrase)
