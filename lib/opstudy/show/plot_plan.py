"""What the plot of an experiment will show: its values, its panels and its words. Nothing is drawn here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from opstudy.analysis import frame
from opstudy.analysis.experiment import Experiment
from opstudy.errors import UsageError, require_choice
from opstudy.show import plot_text, wording
from opstudy.show.faults import Fault, faults

PLAIN_COPY = "(plain copy)"  # drawn like a variant in a plot of throughput
DRAWN_COLUMNS = ["value", "low", "high"]

_MOST_ROWS = 90
_MOST_PANELS = 9
_HEADING_ROWS = 1.5  # the room that a case's heading takes
_QUANTITIES = {
    "speedup": "speed-up",
    "scaling": "speed-up",
    "seconds": "time of one call",
    "peak_bytes": "peak memory of one call",
    "bytes_per_second": "throughput",
}


@dataclass(frozen=True)
class Request:
    """The arguments of `Results.plot`, and what follows from them alone.

    A plot has one of three forms: a row for each case and variant if there is no `x`, a point for each variant if `x`
    measures accuracy, and otherwise a line for each variant.
    """

    experiment: Experiment
    cases: Sequence[str]
    variants: list[str]
    x: str | None
    y: str
    title: str | None
    col: str | None
    uses_callers_axes: bool  # so there is only one panel

    @property
    def is_over_accuracy(self) -> bool:
        return self.x == "max_error" or str(self.x).startswith("metric_")

    @property
    def is_over_threads(self) -> bool:
        return self.x == "threads" and isinstance(self.experiment.provenance.threads, list)

    @property
    def is_ratio(self) -> bool:
        return self.y in ("speedup", "scaling")

    @property
    def higher_is_better(self) -> bool:
        return self.y not in ("seconds", "peak_bytes")

    @property
    def unit(self) -> str:
        """The column whose unit the values have."""
        return "speedup" if self.is_ratio else self.y

    @property
    def panels_share_limits(self) -> bool:
        """It is false where each panel has the times of one input, since many sizes would flatten every line."""
        return self.is_ratio or not (self.is_over_threads or self.is_over_accuracy)


@dataclass(frozen=True)
class Plan:
    request: Request
    title: str
    quantity: str  # what the values are, in words
    rows: pd.DataFrame  # of the frame, with the `value` to draw, its `low`, `high` and `text`, and the case's `label`
    panels: dict[str, list[str]]  # the cases of each, by its title
    labels: dict[str, str]  # by variant
    notes: list[str]
    failures: list[Fault]  # of the variants that the plot depends on

    @property
    def has_lines(self) -> bool:
        return bool(self.request.x) and not self.request.is_over_accuracy and not self.rows.empty

    @property
    def alt_text(self) -> str:
        variant_rows = self.rows[self.rows.variant != PLAIN_COPY]
        leaders = plot_text.leaders(variant_rows, higher_is_better=self.request.higher_is_better)
        return " ".join([f"{self.title}. Plot of {self.quantity}.", leaders, *self.notes])


def plan(request: Request) -> Plan:
    """Work out what to draw. Raise UsageError if the experiment cannot give what is asked for."""
    _validate(request)
    experiment = request.experiment
    requested_rows = experiment.rows[experiment.rows["case"].isin(request.cases)]
    with_baseline = wording.distinct([experiment.baseline, *request.variants])
    sentences = []
    if request.y == "speedup" and request.cases and requested_rows.verdict.isna().all():
        request = replace(request, y="seconds", title=None, variants=with_baseline)
        sentences.append("The baseline gave no right answer, so this shows times, and not speed-ups.")

    panels = _panels(request)
    drawn_cases = [case for cases in panels.values() for case in cases]
    rows = _rows(request, drawn_cases)
    sentences += plot_text.reading_notes(experiment, rows, request.x, request.y)
    if len(drawn_cases) < len(request.cases):
        counts = f"{len(drawn_cases)} of {len(request.cases):,}"
        sentences.append(f"Only {counts} cases are drawn. The table of results has them all.")

    all_faults = faults([experiment])
    involved = with_baseline if request.y == "speedup" else request.variants
    notes = plot_text.failure_notes(all_faults, requested_rows, involved)
    if sentences:
        notes.insert(0, " ".join(sentences))
    return Plan(
        request=request,
        title=request.title or _default_title(request),
        quantity=_quantity(request),
        rows=rows,
        panels=panels,
        labels=plot_text.variant_labels(experiment, rows, mark_left_out=bool(request.x)),
        notes=notes,
        failures=[fault for fault in all_faults if fault.is_failure and fault.variants[0] in involved],
    )


def _validate(request: Request) -> None:
    experiment = request.experiment
    if not experiment.provenance.timed:
        raise UsageError("there is nothing to plot, since opstudy.check times nothing; use opstudy.compare for times")
    if request.col and request.uses_callers_axes:
        raise UsageError("col= needs a figure of its own, so it cannot be used with ax=")
    if request.col:
        require_choice("case key", request.col, experiment.case_keys)
    require_choice("y", request.y, _QUANTITIES)
    if request.y == "scaling" and not isinstance(experiment.provenance.threads, list):
        raise UsageError(f"{experiment.name} does not sweep the number of threads: measure it with threads=[1, 2]")
    if request.is_over_accuracy:
        measures = [column for column in experiment.rows if column.startswith(("max_error", "metric_"))]
        require_choice("x", request.x, measures)


def _quantity(request: Request) -> str:
    quantity = _QUANTITIES[request.y]
    if request.y == "speedup":
        return f"{quantity} over {plot_text.short_name(request.experiment.baseline)}"
    if request.y == "scaling":
        return f"{quantity} over {wording.threads([min(request.experiment.provenance.thread_counts)])}"
    return quantity


def _default_title(request: Request) -> str:
    title = f"{request.experiment.name}: {_quantity(request)}"
    if request.is_over_threads and not request.is_ratio:
        title += ", by number of threads"
    return title


def _panels(request: Request) -> dict[str, list[str]]:
    """Return the cases of each panel, by the panel's title. There is always at least one panel."""
    keys = _panel_keys(request)
    cases = request.cases if request.x else _thinned_cases(request)
    groups: dict[str, list[str]] = {}  # by the settings that the cases share, which are named as a case is
    for case in cases:
        shared_settings = {key: value for key, value in json.loads(case).items() if key in keys}
        groups.setdefault(json.dumps(shared_settings), []).append(case)
    if not groups:
        return {"": []}
    titles = wording.case_labels(groups, brief=False)
    titles[wording.CASE_WITHOUT_KEYS] = ""
    most_panels = 1 if request.uses_callers_axes else _MOST_PANELS
    return {titles[name]: groups[name] for name in list(groups)[:most_panels]}


def _panel_keys(request: Request) -> list[str]:
    """Return the case keys whose values decide which panel a case goes to."""
    panel_for_each_input = [key for key in request.experiment.case_keys if key != request.x]
    if request.is_over_accuracy:
        return panel_for_each_input
    if request.col:
        return [request.col]
    if request.is_over_threads and not request.uses_callers_axes:
        return panel_for_each_input
    return []


def _thinned_cases(request: Request) -> list[str]:
    """Return as many of the cases as a reader can take in as rows, evenly spread."""
    cases = request.cases
    rows_per_case = len(request.variants) + _HEADING_ROWS
    if request.y == "bytes_per_second":
        rows_per_case += 1  # the plain copy
    count = min(len(cases), max(1, int(_MOST_ROWS / rows_per_case)))
    return [cases[round(position)] for position in np.linspace(0, len(cases) - 1, count)]


def _rows(request: Request, cases: list[str]) -> pd.DataFrame:
    """Return `Plan.rows` for these cases, in the order of the cases and then of the requested variants."""
    y, rows = request.y, request.experiment.rows
    if y == "scaling":
        rows = frame.with_scaling(rows)
    order = pd.MultiIndex.from_product([cases, request.variants], names=["case", "variant"])
    rows = rows.set_index(["case", "variant"]).reindex(order).reset_index()
    rows = rows.assign(value=rows[y].where(rows.seconds > 0), low=rows.get(f"{y}_low"), high=rows.get(f"{y}_high"))
    if y == "bytes_per_second":
        rows = pd.concat([rows, _plain_copy_rows(rows)], ignore_index=True)
    rows = rows.astype(dict.fromkeys(DRAWN_COLUMNS, float))
    rows = rows.assign(
        text=[_row_text(request, row) for row in rows.itertuples()],
        label=rows["case"].map(wording.case_labels(cases)),
    )
    if y == "peak_bytes":
        rows["value"] = rows.value.clip(lower=wording.SMALLEST_PEAK)
    return rows.assign(value=rows.value.where(rows.value > 0))  # a log axis has no place for the rest


def _plain_copy_rows(rows: pd.DataFrame) -> pd.DataFrame:
    rates = rows.groupby("case", sort=False).copy_bytes_per_second.median().dropna()
    return rates.reset_index(name="value").assign(variant=PLAIN_COPY, status="ok")


def _row_text(request: Request, row: Any) -> str:
    """Return the text that stands beside a point, such as "✗ wrong, 10.0×, 100 ms"."""
    parts = []
    if row.status != "ok":
        parts.append(plot_text.marked_status(row.status))
    if row.value >= 0:
        parts.append(wording.unit(request.unit)(row.value))
    if request.is_ratio:
        parts.append(wording.seconds(row.seconds))
    return ", ".join(part for part in parts if part != wording.MISSING)
