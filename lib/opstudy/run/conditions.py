"""Several runs side by side: their names, and the conditions that they were made under."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy.analysis.experiment import Experiment
from opstudy.results import Results
from opstudy.run import notebooks
from opstudy.run.runs import REPORTS
from opstudy.system.machine import pool_name

_MACHINE = {"cpu": "CPU", "cpu_flags": "CPU flags", "cpus": "logical cores", "memory_gib": "memory (GiB)"}
_MACHINE |= {"system": "system", "huge_pages": "huge pages"}
_SOURCE = {"notebook_digest": "notebook", "library_digest": "opstudy’s source", "private_digest": "private inputs"}
_AS_USED = ("preset", "device", "threads", "seed")  # parameters that are read from the experiments
PLATFORM = ("machine", "software", "variable")  # the kinds that can move every variant at once


@dataclass(frozen=True)
class Condition:
    kind: str  # machine, software, variable, parameter or source
    name: str
    values: tuple[str | None, ...]  # one for each run
    where: list[str]  # the studies that it holds for; empty for all

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1

    @property
    def label(self) -> str:
        return self.name + (f" ({', '.join(self.where)})" if self.where else "")


def names(folders: Sequence[Path]) -> list[str]:
    """Paths stay out of pages, so folders of one name are told apart by their places in the list."""
    given = [folder.resolve().name for folder in folders]
    return [f"{name} ({place})" if given.count(name) > 1 else name for place, name in enumerate(given, 1)]


def page_path(kind: str, run_names: Sequence[str]) -> Path:
    ends = (re.sub(r"[^\w.+-]+", "-", run_names[end]).strip("-") for end in (0, -1))
    first, last = (name.encode()[-100:].decode(errors="ignore") for name in ends)  # a file's name has 255 bytes
    return REPORTS / f"{kind}-{first}-to-{last}.html"


def side_by_side(runs: Sequence[Results]) -> list[Condition]:
    """Of the studies that all the runs hold. If there is none, of each run's first."""
    if not runs or not all(run.studies for run in runs):
        return []
    shared = [study for study in runs[0].studies if all(study in run.studies for run in runs)]
    matched = {study: [study] * len(runs) for study in shared} or {"": [next(iter(run.studies)) for run in runs]}
    found: dict[tuple[str, str, tuple[str | None, ...]], list[str]] = {}
    for study, studies in matched.items():
        described = _of_studies(runs, studies)
        for key in dict.fromkeys(key for each in described for key in each):
            found.setdefault((*key, tuple(each.get(key) for each in described)), []).append(study)
    conditions = [Condition(*key, [] if where == list(matched) else where) for key, where in found.items()]
    return sorted(conditions, key=lambda condition: [*PLATFORM, "parameter", "source"].index(condition.kind))


def _of_studies(runs: Sequence[Results], studies: list[str]) -> list[dict[tuple[str, str], str]]:
    experiments = [{e.name: e for e in run.experiments if e.study == s} for run, s in zip(runs, studies, strict=True)]
    values: list[dict[tuple[str, str], dict[str, None]]] = [{} for _ in runs]
    for run, study, own, found in zip(runs, studies, experiments, values, strict=True):
        # An experiment or a variant that only one run has is not a change of conditions.
        common = [each for name, each in own.items() if all(name in others for others in experiments)]
        facts = list(_of_notebook(run.studies[study].facts))
        for experiment in common or own.values():
            twins = [others.get(experiment.name, experiment) for others in experiments]
            facts += _of_experiment(experiment, twins)
        for kind, name, value in facts:
            found.setdefault((kind, name), {})[str(value)] = None
    return [{key: "; ".join(sorted(texts)) for key, texts in found.items()} for found in values]


def _of_notebook(facts: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for name, value in facts.get("parameters", {}).items():
        if value not in (None, "", []) and name not in _AS_USED:
            yield "parameter", name, notebooks.as_setting("", value)[1:]
    yield from (("source", name, facts[key]) for key, name in _SOURCE.items() if facts.get(key))


def _of_experiment(experiment: Experiment, twins: list[Experiment]) -> Iterator[tuple[str, str, Any]]:
    facts, machine = experiment.facts, experiment.facts["machine"]
    for key, name in _MACHINE.items():
        yield "machine", name, " ".join(machine[key]) if key == "cpu_flags" else machine[key]
    yield from (("machine", key, facts[key]) for key in ("device", "threads"))
    yield from _each("software", machine["versions"].items())
    yield from _each("variable", machine["variables"].items())
    yield from (("parameter", key, facts[key]) for key in ("preset", "seed", "check", "backward") if key in facts)
    if facts["git_commit"]:
        yield "source", "commit", facts["git_commit"]
    for variant in experiment.variants:
        processes = [twin.process(variant) for twin in twins]
        if not all(processes):
            continue
        process = next(each for each, twin in zip(processes, twins, strict=True) if twin is experiment)
        if "device_name" in process:
            yield "machine", "device’s name", process["device_name"]
        if all("versions" in each for each in processes):  # older runs did not record them
            yield from _each("software", process["versions"].items())
        yield from (("software", "BLAS and OpenMP", pool_name(pool)) for pool in process["thread_pools"])
        variables = process["variables"].items()
        yield from _each("variable", ((n, v) for n, v in variables if not _is_thread_count(n, v, facts["threads"])))


def _each(kind: str, pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str, Any]]:
    return ((kind, name, value) for name, value in pairs)


def _is_thread_count(name: str, value: str, threads: int) -> bool:
    return name.endswith("_NUM_THREADS") and value == str(threads)
