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
from opstudy.errors import Inconclusive, UsageError, require_choice
from opstudy.show import answers, faults, wording
from opstudy.system import files
from opstudy.system.privacy import label, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Where = Mapping[str, Any] | None

# The public selections from the frame.
_RATIO = ["speedup", "speedup_low", "speedup_high", "verdict", "advice", "is_evidence"]
_SUMMARY = [
    *("study", "experiment", "case", "variant", "status", "message", "seconds", *_RATIO, "seconds_low"),
    *("seconds_high", "workers", "threads", "checked_against", "fallback", "prepare_seconds", "first_call_seconds"),
    *("peak_bytes", "bytes", "copy_seconds", "other_cpu", "page_faults", "bytes_per_second", "control", "busy"),
    *("device_seconds", "device_seconds_low", "device_seconds_high", "device_speedup", "device_speedup_low"),
    *("device_speedup_high", "device_verdict", "launch_bound", "records_graph", "compile_seconds", "graph_breaks"),
    *("graph_break_reasons", "recompiles", "ran_eagerly", "max_error", "reason_withheld"),
]
_AGAINST = ["case", "variant", "over", "status", "over_status", "message", "seconds", "seconds_low", "seconds_high"]
_AGAINST += ["over_seconds", *_RATIO, "reason_withheld"]
_READINGS = ["study", "experiment", "case", "variant", "worker", "status", "prepare_seconds", "first_call_seconds"]
_READINGS += ["threads", "seconds", "versions"]


class Results:
    """What `compare` and `load` return.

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
        return _with_case_columns(pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=_SUMMARY))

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
        return _with_case_columns(pd.DataFrame(rows, columns=None if rows else _READINGS))

    @property
    def checks(self) -> pd.DataFrame:
        """A row for each variant and edge case.

        >>> results.checks.query("status != 'ok'")
        """
        return self.tables["checks"].copy()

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
        """The summary's rows for one experiment, with a short `label` for each case.

        >>> results.select("scans", where={"dim": 0}, variants=["torch.cummax", "opstudy"])
        """
        chosen = self._experiment(experiment, study)
        cases, names = chosen.find(**where or {}), _chosen_variants(chosen, variants)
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
        """Each variant's speed-up over the variant `over`, with its interval and verdict, and both times.

        There is a row for each case and variant. With `mean`, there is one for each variant, over all the cases.

        >>> results.against("aten._safe_softmax", "sizes", variants=["opstudy"])
        """
        chosen = self._experiment(experiment, study)
        rows, names = chosen.against(label(over)), _chosen_variants(chosen, variants)
        rows = rows[rows["case"].isin(chosen.find(**where or {}))]
        if mean:
            judged = rows[rows.verdict.notna()]
            means = [{"variant": name, "over": over} | frame.mean(judged[judged.variant == name]) for name in names]
            return pd.DataFrame(means)
        rows = pd.concat([rows[rows.variant == name] for name in names])
        rows["message"] = rows.message.mask(rows.status.eq("ok") & rows.over_status.ne("ok"), rows.over_message)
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
        cases, names = chosen.find(**where or {}), _chosen_variants(chosen, variants)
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
        rows = guard.correctness(self._experiments(experiment, study), variants, where or {})
        names = wording.named(variants) or "every variant"
        _require_passed(f"{names} {'are' if len(variants) > 1 else 'is'} correct", rows)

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
        raise AssertionError. Anything else raises `Inconclusive`, as a smoke run or a busy machine does.

        >>> results.assert_not_slower("mine", tolerance=0.05)
        """
        __tracebackhide__ = True
        variant, over = label(variant), label(over)
        rows = list(guard.speed(self._experiments(experiment, study), variant, over, tolerance, where or {}))
        rival = "the baseline" if over is None else wording.quoted(over)
        _require_passed(f"{wording.quoted(variant)} takes at most {1 + tolerance:g}× as long as {rival}", rows)

    def save(self, folder: str | os.PathLike) -> Path:
        """Store each study in a folder of its name under `folder`. A stored study is never overwritten.

        >>> results.save("data/results/monday")
        """
        for study in self.studies:
            store.write_study(Path(folder), study, self.tables)
        return Path(folder)

    def to_html(self, path: str | os.PathLike) -> Path:
        """Write one page that needs no other file.

        >>> results.to_html("results.html")
        """
        from opstudy.show import pages

        files.write_text(Path(path), pages.results_page(list(self.studies.values())))
        return Path(path)

    def to_markdown(self) -> str:
        """The answer, the table and a line on the machine, to paste into a pull request.

        >>> print(results.to_markdown())
        """
        return visible(answers.as_markdown(list(self.studies.values())))

    def __repr__(self) -> str:
        return visible(answers.as_text(list(self.studies.values())))

    def _repr_html_(self) -> str:
        from opstudy.show import pages

        return pages.notebook_view(list(self.studies.values()))

    def _experiments(self, name: str | None, study: str | None) -> list[Experiment]:
        if study is not None:
            require_choice("study", study, self.studies)
        experiments = self.experiments if study is None else self.studies[study].experiments
        if (name := label(name)) is not None:
            require_choice("experiment", name, dict.fromkeys(each.name for each in experiments))
        return [each for each in experiments if name in (None, each.name)]

    def _experiment(self, name: str | None, study: str | None) -> Experiment:
        experiments = self._experiments(name, study)
        if not experiments:
            raise UsageError("these results hold no experiment")
        if name is None:
            return next((each for each in experiments if each.cases), experiments[0])
        first, *others = experiments
        if others:
            studies = ", ".join(each.study for each in [first, *others])
            message = f"the studies {studies} each have an experiment {name!r}; this is {first.study}'s"
            warnings.warn(f"{message}. Choose with study=", stacklevel=3)
        return first


def load(folder: str | os.PathLike) -> Results:
    """Read a stored run, by its name or its folder, or one study of it.

    >>> opstudy.load("example").summary
    """
    path = Path(folder)
    if isinstance(folder, str) and files.is_name(folder) and not store.study_folders(path):
        path = store.locate(folder)
    folders = store.study_folders(path)
    if not folders:
        raise UsageError(f"{folder} holds no stored study" if path.is_dir() else f"{folder} is not a folder")
    studies = [store.read_study(study) for study in folders]
    names = [name for tables in studies for name in tables["provenance"].study.unique()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two folders of {folder} hold the study {twice[0]}; move one, or load each by itself")
    return Results(store.concatenate(sorted(studies, key=_started)))


def load_any(folder: Path) -> Results:
    """A run, even one whose every study failed."""
    return load(folder) if store.study_folders(folder) else Results(store.concatenate([]))


def _require_passed(claim: str, rows: list[guard.Judgement]) -> None:
    """One failure decides. Otherwise every row must pass, and there must be one."""
    __tracebackhide__ = True
    if (outcomes := {row.outcome for row in rows}) != {guard.PASSED}:
        raise (AssertionError if guard.FAILED in outcomes else Inconclusive)(visible(faults.of_a_test(claim, rows)))


def _started(tables: store.Tables) -> str:
    provenance = tables["provenance"]
    return min(provenance.value[provenance.key == "started"], default="")


def _chosen_variants(experiment: Experiment, variants: Sequence[str] | None) -> list[str]:
    names = [label(name) for name in ([variants] if isinstance(variants, str) else variants or [])]
    for name in names:
        require_choice("variant", name, experiment.variants)
    return names or list(experiment.variants)


def _labelled(rows: pd.DataFrame, experiment: Experiment) -> pd.DataFrame:
    # The columns come from every case, so that they are there even when no row is selected.
    cases = _with_case_columns(pd.DataFrame({"case": experiment.cases}, dtype=rows["case"].dtype))
    cases.insert(1, "label", cases["case"].map(wording.case_labels(rows["case"].unique())))
    return cases.merge(rows, on="case")


def _summary(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[[*_SUMMARY, *(column for column in rows if column.startswith("metric_"))]]


def _readings(experiment: Experiment) -> Iterator[dict[str, Any]]:
    made, rows = experiment.provenance, experiment.rows
    probed = {(each["case"], each["variant"], each["worker"]): each["values"] for each in made.readings}
    logs = {(row.case, row.variant): dict(enumerate(row.worker_seconds)) for row in rows.itertuples()}
    for outcome in experiment.outcomes.to_dict("records"):
        case, variant, worker = outcome["case"], outcome["variant"], outcome["worker"]
        outcome["seconds"] = np.exp(logs[case, variant].get(worker, np.nan))
        outcome["versions"] = made.processes.get(str(outcome["group"]), {}).get("versions", {})
        probes = {f"probe_{key}": value for key, value in probed.get((case, variant, worker), {}).items()}
        yield {column: outcome[column] for column in _READINGS} | probes


def _with_case_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Add a case_<key> column for each key of the cases."""
    names = rows["case"].unique()
    values = pd.DataFrame([json.loads(name) for name in names], index=names, dtype=object).infer_objects()
    columns = values.add_prefix("case_").loc[rows["case"]].set_axis(rows.index)
    after = list(rows.columns).index("case") + 1
    return pd.concat([rows.iloc[:, :after], columns, rows.iloc[:, after:]], axis=1)
