"""`Study`: a notebook's settings, experiments and findings, kept together until they are saved."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from opstudy import comparison, layouts, store, validation
from opstudy.analysis.experiment import StudyRecord
from opstudy.errors import UsageError, require_choice
from opstudy.job import REFERENCE_FAILED, SETUP_FAILED
from opstudy.results import Results
from opstudy.reuse import offers
from opstudy.show import findings, frames, markup, snippets
from opstudy.spec import Case, Function, Op, Variant
from opstudy.system import cells, devices, files, machine
from opstudy.system.privacy import label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from opstudy.show.figures import Captioned

T = TypeVar("T")
_A_RUN_DIR = store.RESULTS / "NAME"

# By name, the last study that measured something with no run_dir. Its cell may run again, to give it one.
_explored: dict[str, "Study"] = {}


@dataclass(frozen=True)
class _CellRun:
    """One execution of a notebook's cell."""

    cell: str | None  # None if the front end does not name its cells
    number: int  # of the cells that had run by then


class Study:
    """What a notebook talks to. It holds the settings that all its experiments share, and gathers their results.

    >>> study = Study("gelu", run_dir, preset, device)
    """

    def __init__(
        self,
        name: str,
        run_dir: str = "",
        preset: str = "quick",
        device: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
        *,
        hpu_mode: str = "eager",
        memory_gib: float | None = None,
        cache: str = "warm",
    ) -> None:
        settings: dict[str, Any] = {
            "preset": preset,
            "device": device,
            "threads": threads,
            "seed": seed,
            "hpu_mode": hpu_mode,
            "memory_gib": memory_gib,
            "cache": cache,
        }
        executed = cells.executed()
        self._cells_before = len(executed)
        self._from_first_cell = _shared_items(settings | {"run_dir": run_dir}, _first_cell_values(executed))

        if threads is None:
            threads = machine.default_threads()
        files.require_name("study", name)
        validation.check_settings(preset, threads, seed, cache)
        self._name, self._run_dir, self._preset = name, run_dir, preset
        self._budget = machine.memory_budget(preset, memory_gib, devices.require(str(device), hpu_mode))
        self._settings: dict[str, Any] = settings | {"study": name, "device": str(device), "threads": threads}

        # Keyed by name, so that running a cell again replaces what it gave before.
        self._experiments: dict[str, Results] = {}
        self._claims: dict[str, dict[str, str]] = {}
        self._recommends: dict[str, bool] = {}  # of every experiment, in the order in which they were first asked for
        self._origins: dict[str, _CellRun] = {}  # of every experiment and claim, even one that has been dropped
        self._conclusion = ""

        explored = _explored.get(name) if "run_dir" in self._from_first_cell else None
        self._earlier = explored if explored and explored._settings == self._settings else None

    @property
    def results(self) -> Results:
        """Every experiment so far.

        >>> study.results.summary
        """
        facts = {
            "claims": list(self._claims.values()),
            "conclusion": self._conclusion,
            "explanatory": [name for name in self._experiments if not self._recommends[name]],
        }
        parts = [self._experiments[name] for name in self._recommends if name in self._experiments]
        study_tables = store.build_tables(self._name, "", {}, facts)
        tables = store.concatenate([*(part.tables for part in parts), study_tables])
        record = StudyRecord(self._name, store.as_stored(facts), [part.experiments[0] for part in parts])
        return Results(tables, {self._name: record})

    @property
    def memory_budget(self) -> float:
        """The bytes that one worker's data may take.

        >>> rows = int(study.memory_budget // bytes_per_row)
        """
        return self._budget

    @property
    def colors(self) -> dict[str, str]:
        """The colour that each variant has throughout the study, for plots of your own.

        >>> so.Plot(timed, x="case_n", y="seconds", color="variant").add(so.Line()).scale(color=study.colors)
        """
        from opstudy.show import plots  # matplotlib is slow to import

        return plots.colors(self.results.experiments)

    def pick(self, *, smoke: T, quick: T, full: T) -> T:
        """Return the value for this study's preset.

        >>> sizes = study.pick(smoke=[64], quick=[64, 4096], full=[64, 4096, 65536])
        """
        self._require_same_parameters()
        return {"smoke": smoke, "quick": quick, "full": full}[self._preset]

    def plan(self, op: Op, cases: Iterable[Case]) -> list[Case]:
        """Return the distinct cases. Raise UsageError unless the operation takes them and they fit in memory.

        >>> cases = study.plan(ops.cummax, grid(shape=["64x64", "1024x1024"]))
        """
        distinct = list({tuple(sorted(case.items())): case for case in cases}.values())
        validation.require_fit(op, distinct, self._budget)
        return distinct

    @comparison.interruptible
    def compare(self, experiment: str, variants: Mapping[str, Function | Variant], **options: Any) -> Results:
        """Call `opstudy.compare` with the study's settings. `recommend=False` marks an experiment that only explains.

        >>> results = study.compare("GELU", variants, setup=setup, cases=grid(n=sizes))
        """
        self._require_same_parameters()
        experiment = label(str(experiment))
        self._recommends[experiment] = options.pop("recommend", True)
        # With a run_dir, each experiment is kept as it finishes, so that a report can reuse it.
        run_dir = self._current_run_dir()
        finished = store.finished_folder(Path(run_dir), self._name) if run_dir else None
        with offers.keeping_in(finished):
            results = comparison.compare(variants, **self._settings | options, experiment=experiment)
        _require_working_inputs(experiment, results)
        self._note_origin(experiment)
        self._experiments[experiment] = results
        self._earlier = None
        if not run_dir and "run_dir" in self._from_first_cell:
            _explored[self._name] = self
        return results

    @comparison.interruptible
    def compare_layouts(
        self, experiment: str, function: Function | Variant, *arguments: Any, **options: Any
    ) -> Results:
        """Call `opstudy.compare_layouts` with the study's settings.

        >>> study.compare_layouts("my gather", take, table, rows)
        """
        return layouts.search(functools.partial(self.compare, experiment), function, arguments, options)

    def plot(self, experiment: str, **options: Any) -> "Figure":
        """Call `Results.plot`, with each variant in the colour that it has throughout the study.

        >>> study.plot("GELU", x="n")
        """
        return self.results.plot(label(experiment), **options)

    def caption(self, figure: Any, text: str) -> "Captioned":
        """Show a seaborn or matplotlib figure with a caption, which is also its alt text.

        >>> study.caption(so.Plot(timed, x="case_n", y="seconds").add(so.Line()), "Time grows with size.")
        """
        from opstudy.show import figures

        return figures.captioned(figure, str(text))

    def table(
        self, frame: pd.DataFrame, caption: str = "", formats: Mapping[str, str | Callable[[float], str]] | None = None
    ) -> markup.Shown:
        """Show a DataFrame with units and three significant digits. Columns `x_low` and `x_high` join `x`.

        A column's name gives its unit, if it ends in `seconds`, `bytes`, `bytes_per_second`, `speedup`, `max_error`
        or `share`. `formats` gives other columns a format string or a function.

        >>> study.table(results.against("torch")[["label", "variant", "speedup", "speedup_low", "speedup_high"]])
        """
        return frames.table(frame, caption, formats or {})

    def contrast(self, experiment: str, variant: str, over: str, /, **case: Any) -> findings.Contrast:
        """Return a sentence that compares one variant with another in one case.

        >>> study.contrast("GELU", "erf", "built in", n=1000)
        """
        require_choice("experiment", label(experiment), self._experiments)
        results = self._experiments[label(experiment)]
        return findings.contrast(results.experiments[0], label(variant), label(over), case)

    def source(self, *shown: Mapping[str, Variant | Function] | Variant | Function) -> markup.Shown:
        """Show the code of functions, variants, or dicts of them.

        >>> study.source(ops.cummax.reference)
        """
        return markup.source_code(snippets.source(*shown))

    def say(self, *sentences: object) -> markup.Shown:
        """Show findings. Empty ones are left out.

        >>> study.say(f"{len(wrong)} variants are wrong.")
        """
        return markup.bullets(list(dict.fromkeys(str(sentence) for sentence in sentences if sentence)))

    def conclude(self, sentence: object, *more: object) -> markup.Shown:
        """Show the sentences that stand for the study in a run's summary.

        >>> study.conclude(study.contrast("GELU", "erf", "built in", n=1000))
        """
        self._conclusion = " ".join(str(part) for part in (sentence, *more) if part)
        return self.say(sentence, *more)

    def claim(
        self,
        claim: str,
        published: float | str,
        measured: findings.Contrast | str,
        *,
        holds: bool | None = None,
        differs: str = "",
    ) -> markup.Shown:
        """Show and add a row of "published against measured here": a speed-up and a contrast, or two texts and `holds`.

        `differs` is a sentence that says why this run cannot be compared with the published one.

        >>> study.claim("A blog: erf is faster", 2.0, study.contrast("GELU", "erf", "built in", n=1000))
        """
        self._note_origin(claim)
        self._claims[claim] = findings.claim_row(claim, published, measured, holds, differs)
        return findings.shown_claim(self._claims[claim])

    def save(self, run_dir: str | os.PathLike | None = None, *, replace: bool = False) -> None:
        """Store the results in `run_dir`, or else in the study's own. Only what this kernel saved is ever replaced.

        `replace=True` lets it drop experiments that were saved, and that this study does not hold.

        >>> study.save("data/results/monday")
        """
        if not run_dir:  # whoever names a folder wants the results that there are, whatever has changed since
            self._require_same_parameters()
            run_dir = self._current_run_dir()
        if not run_dir:
            if cells.shell():
                print(f'Nothing was stored, since run_dir is empty. To keep the results, call save("{_A_RUN_DIR}").')
            return
        run, results = Path(run_dir).absolute(), self._results_to_save()
        saved = store.experiments_stored_by_this_process(run, self._name)
        held = [experiment.name for experiment in results.experiments]
        lost = [name for name in saved or [] if name not in held]
        if lost and not replace:
            raise UsageError(
                f"saving would remove {', '.join(lost)} from {run / self._name}. Run the cells that measure them "
                "again, choose another run_dir, or call save(replace=True)"
            )
        results.studies[self._name].require_something_to_store()
        store.write_study(run, self._name, results.tables, replace=saved is not None)
        _explored.pop(self._name, None)

    def _results_to_save(self) -> Results:
        """Return the results, or those from before the cell with Study(...) ran again, if it has none of its own."""
        if not self._experiments and self._earlier:
            return self._earlier.results
        return self.results

    def _current_run_dir(self) -> str:
        """Return run_dir. If it came from the first cell, it follows that cell, since no result depends on it."""
        if "run_dir" not in self._from_first_cell:
            return self._run_dir
        return self._later_first_cell_values().get("run_dir", self._run_dir)

    def _later_first_cell_values(self) -> dict[str, Any]:
        """Return what the first cell has set, if it has run again since the study was made."""
        return _first_cell_values(cells.executed()[self._cells_before :])

    def _note_origin(self, name: str) -> None:
        """Record that the running cell gave this experiment or claim, and drop what its earlier executions gave.

        Those may have had other names.
        """
        now = _CellRun(*cells.running())
        self._origins[name] = now
        if not now.cell:
            return
        for earlier_name, origin in self._origins.items():
            if origin.cell == now.cell and origin.number != now.number:
                self._experiments.pop(earlier_name, None)
                self._claims.pop(earlier_name, None)

    def _require_same_parameters(self) -> None:
        """Raise UsageError if the first cell has run again, with another value than the study was made with."""
        latest = self._later_first_cell_values()
        for name, value in self._from_first_cell.items():
            if name != "run_dir" and name in latest and latest[name] != value:
                raise UsageError(
                    f"{name} is now {latest[name]!r}, but the study {self._name} was made with {value!r}. "
                    "Run the cell with Study(...) again, and those after it. To keep the results so far, first call "
                    f'study.save("{_A_RUN_DIR}")'
                )


def _require_working_inputs(experiment: str, results: Results) -> None:
    """Raise if the setup or the reference failed on every case. Unlike a variant's failure, that is no finding."""
    messages = list(results.summary.message)
    if messages and all(message.startswith((SETUP_FAILED, REFERENCE_FAILED)) for message in messages):
        raise RuntimeError(f"{experiment}: {messages[0]}")


def _first_cell_values(sources: list[str]) -> dict[str, Any]:
    """Return the constants that the notebook's first cell set, if it is among these. It sets run_dir or preset."""
    values: dict[str, Any] = {}
    for source in sources:
        settings = cells.settings_if_any(source)
        if any(setting.name in ("run_dir", "preset") for setting in settings):
            values |= {setting.name: setting.value for setting in settings if setting.value is not ...}
    return values


def _shared_items(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in first.items() if name in second and second[name] == value}
