"""`Results`: the stored tables, and the DataFrames that are derived from them."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from opstudy import store
from opstudy.analysis import frame, guard
from opstudy.analysis.experiment import Experiment, StudyRecord, read_studies
from opstudy.analysis.outcomes import thread_count
from opstudy.errors import Inconclusive, UsageError, require_choice
from opstudy.show import answers, faults, wording
from opstudy.system import files
from opstudy.system.privacy import label, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Where = Mapping[str, Any] | None

# The public columns of `summary`, `against` and `readings`, in order. docs/api.md says what each means.
_SUMMARY = [
    "study",
    "experiment",
    "case",
    "variant",
    "status",
    "message",
    "seconds",
    "speedup",
    "speedup_low",
    "speedup_high",
    "verdict",
    "advice",
    "is_evidence",
    "seconds_low",
    "seconds_high",
    "workers",
    "threads",
    "checked_against",
    "fallback",
    "prepare_seconds",
    "first_call_seconds",
    "peak_bytes",
    "bytes",
    "copy_seconds",
    "other_cpu",
    "page_faults",
    "bytes_per_second",
    "control",
    "busy",
    "device_seconds",
    "device_seconds_low",
    "device_seconds_high",
    "device_speedup",
    "device_speedup_low",
    "device_speedup_high",
    "device_verdict",
    "launch_bound",
    "records_graph",
    "compile_seconds",
    "graph_breaks",
    "graph_break_reasons",
    "recompiles",
    "ran_eagerly",
    "max_error",
    "reason_withheld",
    "sustained_seconds",
    "timing_note",
]
_AGAINST = [
    "case",
    "variant",
    "over",
    "status",
    "over_status",
    "message",
    "seconds",
    "seconds_low",
    "seconds_high",
    "over_seconds",
    "speedup",
    "speedup_low",
    "speedup_high",
    "verdict",
    "advice",
    "is_evidence",
    "reason_withheld",
]
_READINGS = [
    "study",
    "experiment",
    "case",
    "variant",
    "worker",
    "status",
    "prepare_seconds",
    "first_call_seconds",
    "threads",
    "seconds",
    "versions",
]


class Results:
    """What `compare`, `check` and `load` return. The results of `check` have statuses, and no times.

    >>> results = opstudy.load("example")
    >>> results.summary.query("status == 'wrong'")
    """

    def __init__(self, tables: store.Tables, studies: dict[str, StudyRecord] | None = None) -> None:
        # `tables`, `studies` and `experiments` are for opstudy's own modules, and are not public.
        self.tables = tables
        self.studies = read_studies(tables) if studies is None else studies
        self.experiments = [experiment for study in self.studies.values() for experiment in study.experiments]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each case and variant: its status, time, speed-up over the baseline, and verdict.

        >>> results.summary[["case_shape", "variant", "seconds", "verdict"]]
        """
        parts = [_summary(experiment.rows) for experiment in self.experiments if experiment.cases]
        if not parts:
            return _with_case_columns(pd.DataFrame(columns=_SUMMARY))
        return _with_case_columns(pd.concat(parts, ignore_index=True))

    @property
    def answer(self) -> str:
        """What to use, in a sentence for each operation. A study's conclusion takes the place of those.

        >>> study.conclude(results.answer)
        """
        return "\n".join(answers.answer(list(self.studies.values())))

    @cached_property
    def samples(self) -> pd.DataFrame:
        """A row for each timed block.

        >>> results.samples.groupby("variant").calls.sum()
        """
        return _with_case_columns(self.tables["samples"])

    @property
    def readings(self) -> pd.DataFrame:
        """A row for each case, variant and worker: its median time, its one-off costs, and what its probe returned.

        >>> results.readings.groupby("variant").first_call_seconds.median()
        """
        rows = [row for experiment in self.experiments for row in _readings(experiment)]
        if not rows:
            return _with_case_columns(pd.DataFrame([], columns=_READINGS))
        return _with_case_columns(pd.DataFrame(rows))

    @property
    def checks(self) -> pd.DataFrame:
        """A row for each variant and edge case, and one for each failure that varying the input found.

        >>> results.checks.query("status != 'ok'")
        """
        return self.tables["checks"].copy()

    @property
    def variations(self) -> pd.DataFrame:
        """How many variations of the input were tried: a row for each case, variant, kind and status.

        >>> results.variations.query("status != 'ok'")
        """
        return _with_case_columns(self.tables["variations"])

    @property
    def profile(self) -> pd.DataFrame:
        """With `profile=True`, a row for each case, variant and operator: its share of the time, and what it allocates.

        >>> results.profile.query("variant == 'mine'").nlargest(5, "share")
        """
        return _with_case_columns(self.tables["profile"])

    @property
    def provenance(self) -> pd.DataFrame:
        """How and where each experiment ran: a row for each key, with its value in JSON.

        >>> results.provenance.query("key == 'machine'").value.map(json.loads)
        """
        return self.tables["provenance"].copy()

    def select(
        self,
        experiment: str | None = None,
        *,
        where: Where = None,
        variants: Sequence[str] | None = None,
        study: str | None = None,
    ) -> pd.DataFrame:
        """Return the summary's rows for one experiment, with a short `label` for each case.

        >>> results.select("scans", where={"dim": 0}, variants=["torch.cummax", "opstudy"])
        """
        chosen = self._experiment(experiment, study)
        cases = _chosen_cases(chosen, where)
        names = _chosen_variants(chosen, variants)
        rows = chosen.rows[chosen.rows["case"].isin(cases) & chosen.rows.variant.isin(names)]
        return _labelled(_summary(rows), chosen)

    def against(
        self,
        over: str,
        experiment: str | None = None,
        *,
        where: Where = None,
        variants: Sequence[str] | None = None,
        mean: bool = False,
        study: str | None = None,
    ) -> pd.DataFrame:
        """Return each variant's speed-up over the variant `over`, with its interval and verdict, and both times.

        There is a row for each case and variant. With `mean`, there is one for each variant, over all the cases.

        >>> results.against("aten._safe_softmax", "sizes", variants=["opstudy"])
        """
        chosen = self._experiment(experiment, study)
        rows = chosen.against(label(over))
        names = _chosen_variants(chosen, variants)
        rows = rows[rows["case"].isin(_chosen_cases(chosen, where))]
        if mean:
            return _means(rows, names, over)
        rows = pd.concat([rows[rows.variant == name] for name in names])
        # Where only the rival failed, its message explains why the row has no verdict.
        only_rival_failed = rows.status.eq("ok") & rows.over_status.ne("ok")
        rows["message"] = rows.message.mask(only_rival_failed, rows.over_message)
        return _labelled(rows[_AGAINST], chosen)

    def plot(
        self,
        experiment: str | None = None,
        *,
        x: str | None = None,
        y: str = "speedup",
        where: Where = None,
        variants: Sequence[str] | None = None,
        title: str | None = None,
        study: str | None = None,
        col: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Plot `y` for the cases that match `where`: as lines over the case key `x`, or else as a row for each case.

        An `x` of "max_error", or of a `metric_` column, draws speed against accuracy.
        `col` is a case key, and gives a panel for each of its values. `ax` is an axes of your own to draw on.

        >>> results.plot("sizes", x="shape", y="seconds")
        """
        from opstudy.show import plots  # matplotlib is slow to import

        chosen = self._experiment(experiment, study)
        styles = plots.styles(self.studies[chosen.study].experiments)
        cases = _chosen_cases(chosen, where)
        names = _chosen_variants(chosen, variants)
        return plots.plot(chosen, styles, cases, names, x=x, y=y, title=title, col=col, ax=ax)

    def assert_correct(
        self, *variants: str, experiment: str | None = None, where: Where = None, study: str | None = None
    ) -> None:
        """Raise AssertionError if one of these variants, or of all, failed a case or an edge case in any experiment.

        Raise `Inconclusive` if one did not run somewhere, or had nothing to be checked against.

        >>> results.assert_correct("mine")
        """
        __tracebackhide__ = True  # pytest then points at the test's own line
        variants = tuple(map(label, variants))
        judgements = guard.correctness(self._experiments(experiment, study), variants, where or {})
        subject = wording.named(variants) or "every variant"
        verb = "are" if len(variants) > 1 else "is"
        _require_passed(f"{subject} {verb} correct", judgements)

    def assert_not_slower(
        self,
        variant: str,
        *,
        over: str | None = None,
        tolerance: float = 0.05,
        experiment: str | None = None,
        where: Where = None,
        study: str | None = None,
    ) -> None:
        """Pass only if the variant is right, and in every case takes at most 1 + `tolerance` times as long as `over`.

        `over` is the baseline by default. The whole 95% interval must be within the limit to pass, or beyond it to
        raise AssertionError. Anything else raises `Inconclusive`, as a smoke run or a busy machine does, and as do
        the results of `check`, which times nothing.

        >>> results.assert_not_slower("mine", tolerance=0.05)
        """
        __tracebackhide__ = True
        variant, over = label(variant), label(over)
        judgements = list(guard.speed(self._experiments(experiment, study), variant, over, tolerance, where or {}))
        rival = "the baseline" if over is None else wording.quoted(over)
        _require_passed(f"{wording.quoted(variant)} takes at most {1 + tolerance:g}× as long as {rival}", judgements)

    def save(self, folder: str | os.PathLike) -> Path:
        """Store each study in a folder of its name under `folder`. A stored study is never overwritten.

        >>> results.save("data/results/monday")
        """
        for study in self.studies.values():
            study.require_something_to_store()
            store.require_unused(Path(folder) / study.name)
        for name in self.studies:
            store.write_study(Path(folder), name, self.tables)
        return Path(folder)

    def to_html(self, path: str | os.PathLike) -> Path:
        """Write one page that needs no other file.

        >>> results.to_html("results.html")
        """
        from opstudy.show import pages

        files.write_text(Path(path), pages.results_page(list(self.studies.values())))
        return Path(path)

    def to_markdown(self) -> str:
        """Return the answer, the table and a line on the machine, to paste into a pull request.

        >>> print(results.to_markdown())
        """
        return visible(answers.as_markdown(list(self.studies.values())))

    def __repr__(self) -> str:
        return visible(answers.as_text(list(self.studies.values())))

    def _repr_html_(self) -> str:
        from opstudy.show import pages

        return pages.notebook_view(list(self.studies.values()))

    def _experiments(self, name: str | None, study: str | None) -> list[Experiment]:
        """Return the experiments that have this name and are in this study. None stands for any."""
        experiments = self.experiments
        if study is not None:
            require_choice("study", study, self.studies)
            experiments = self.studies[study].experiments
        if name is None:
            return list(experiments)
        name = label(name)
        require_choice("experiment", name, dict.fromkeys(experiment.name for experiment in experiments))
        return [experiment for experiment in experiments if experiment.name == name]

    def _experiment(self, name: str | None, study: str | None) -> Experiment:
        """Return the experiment of this name, or without a name, the first that has cases."""
        experiments = self._experiments(name, study)
        if not experiments:
            raise UsageError("these results hold no experiment")
        first = experiments[0]
        if name is None:
            return next((experiment for experiment in experiments if experiment.cases), first)
        if len(experiments) > 1:
            studies = ", ".join(experiment.study for experiment in experiments)
            message = f"the studies {studies} each have an experiment {label(name)!r}; this is {first.study}'s"
            warnings.warn(f"{message}. Choose with study=", stacklevel=3)
        return first


def load(folder: str | os.PathLike) -> Results:
    """Read a stored run, by its name or its folder, or one study of it.

    >>> opstudy.load("example").summary
    """
    studies = [store.read_study(study_folder) for study_folder in _study_folders(folder)]
    names = [name for tables in studies for name in tables["provenance"].study.unique()]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"two folders of {folder} hold the study {name}; move one, or load each by itself")
    return Results(store.concatenate(sorted(studies, key=_start_time)))


def load_any(folder: Path) -> Results:
    """Read a stored run. If all of its studies failed, the results are empty."""
    if not store.study_folders(folder):
        return Results(store.concatenate([]))
    return load(folder)


def _study_folders(folder: str | os.PathLike) -> list[Path]:
    """Return the folders of the studies that `load` is asked for. A folder comes before a run of the same name."""
    path = Path(folder)
    if isinstance(folder, str) and files.is_name(folder) and not store.study_folders(path):
        path = store.locate(folder)
    if not path.is_dir():
        raise UsageError(f"{folder} is not a folder")
    folders = store.study_folders(path)
    if not folders:
        raise UsageError(f"{folder} holds no stored study")
    return folders


def _start_time(tables: store.Tables) -> str:
    provenance = tables["provenance"]
    return min(provenance.value[provenance.key == "started"], default="")


def _require_passed(claim: str, judgements: list[guard.Judgement]) -> None:
    """Raise AssertionError if any judgement failed, and otherwise Inconclusive unless there are some and all passed."""
    __tracebackhide__ = True
    outcomes = {judgement.outcome for judgement in judgements}
    if outcomes == {guard.PASSED}:
        return
    message = visible(faults.assertion_message(claim, judgements))
    if guard.FAILED in outcomes:
        raise AssertionError(message)
    raise Inconclusive(message)


def _chosen_cases(experiment: Experiment, where: Where) -> list[str]:
    return experiment.find(**(where or {}))


def _chosen_variants(experiment: Experiment, variants: Sequence[str] | None) -> list[str]:
    """Return the stored names of these variants, or of all if none is given."""
    if isinstance(variants, str):
        variants = [variants]
    names = [label(name) for name in variants or []]
    for name in names:
        require_choice("variant", name, experiment.variants)
    return names or experiment.variants


def _summary(rows: pd.DataFrame) -> pd.DataFrame:
    metrics = [column for column in rows if column.startswith("metric_")]
    return rows[_SUMMARY + metrics]


def _means(rows: pd.DataFrame, variants: list[str], over: str) -> pd.DataFrame:
    """Return each variant's mean speed-up over the cases in which it has a verdict."""
    judged = rows[rows.verdict.notna()]
    means = [{"variant": name, "over": over} | frame.mean(judged[judged.variant == name]) for name in variants]
    return pd.DataFrame(means)


def _readings(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """Yield an experiment's rows of `Results.readings`."""
    provenance = experiment.provenance
    probe_values = {
        (reading["case"], reading["variant"], reading["worker"]): reading["values"] for reading in provenance.readings
    }
    logs_by_worker = {
        (row.case, row.variant): dict(enumerate(row.worker_log_seconds)) for row in experiment.rows.itertuples()
    }
    for outcome in experiment.outcomes.to_dict("records"):
        case, variant, worker = outcome["case"], outcome["variant"], outcome["worker"]
        outcome["seconds"] = np.exp(logs_by_worker[case, variant].get(worker, np.nan))
        outcome["threads"] = thread_count(outcome["threads"], outcome["threads_used"])
        outcome["versions"] = provenance.processes.get(str(outcome["group"]), {}).get("versions", {})
        probes = {f"probe_{key}": value for key, value in probe_values.get((case, variant, worker), {}).items()}
        yield {column: outcome[column] for column in _READINGS} | probes


def _labelled(rows: pd.DataFrame, experiment: Experiment) -> pd.DataFrame:
    """Add a short `label` for each row's case, and the case_<key> columns."""
    # The columns come from every case, so that they are there even when no row is selected.
    cases = _with_case_columns(pd.DataFrame({"case": experiment.cases}, dtype=rows["case"].dtype))
    cases.insert(1, "label", cases["case"].map(wording.case_labels(rows["case"].unique())))
    return cases.merge(rows, on="case")


def _with_case_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Add a case_<key> column for each key of the cases, just after the column `case`."""
    cases = rows["case"].unique()
    values = pd.DataFrame([json.loads(case) for case in cases], index=cases, dtype=object).infer_objects()
    case_columns = values.add_prefix("case_").loc[rows["case"]].set_axis(rows.index)
    position = list(rows.columns).index("case") + 1
    return pd.concat([rows.iloc[:, :position], case_columns, rows.iloc[:, position:]], axis=1)
