"""The conditions that several runs were made under: machine, software, variables, parameters and source.

Runs differ in what they record. A provenance key that one of them lacks is left out, and is never called a difference.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opstudy.analysis.experiment import Experiment, Run, StudyRecord
from opstudy.analysis.provenance import Machine, Process, Provenance
from opstudy.system.machine import pool_name, replaced_allocator

KINDS = ["machine", "software", "variable", "parameter", "source"]

# The names of the conditions that other modules look for.
CPU = "CPU"
LOGICAL_CORES = "logical cores"
DEVICE = "device"
DEVICE_NAME = "device’s name"
THREADS = "threads"
PRESET = "preset"
COMMIT = "commit"

_READ_FROM_EXPERIMENTS = ("preset", "device", "threads", "seed", "cache")  # and not from the study's parameters
_AMBIGUOUS_TEXT = re.compile(
    r"""
      [][(){},:'"]                                        # punctuation of a list, tuple, set or dict
    | ^\s | \s$                                           # space at either end
    | ^([-+.\de]*|true|false|null|none|nan|-?infinity)$   # nothing, a number or a constant
    """,
    re.IGNORECASE | re.VERBOSE,
)


class _Setting(NamedTuple):
    kind: str  # one of KINDS
    name: str
    value: Any  # "" if there is none


@dataclass(frozen=True)
class Condition:
    """One thing that can affect a measurement, and how it was set in each run."""

    kind: str
    name: str
    settings: tuple[str | None, ...]  # one for each run
    studies: list[str]  # those that it holds for; empty for all

    @property
    def differs(self) -> bool:
        return len(set(self.settings)) > 1


def side_by_side(runs: Sequence[Run]) -> list[Condition]:
    """Return the conditions of the studies that all the runs hold, or if there is none, of each run's first study."""
    if not runs or not all(run.studies for run in runs):
        return []
    matched_studies = _matched_studies(runs)
    studies_by_condition: dict[tuple[str, str, tuple[str | None, ...]], list[str]] = {}
    for study, records in matched_studies.items():
        by_run = [of_study(record, records) for record in records]
        for kind, name in dict.fromkeys(key for described in by_run for key in described):
            settings = tuple(described.get((kind, name)) for described in by_run)
            studies_by_condition.setdefault((kind, name, settings), []).append(study)

    conditions = []
    for (kind, name, settings), studies in studies_by_condition.items():
        holds_for_all = studies == list(matched_studies)
        conditions.append(Condition(kind, name, settings, [] if holds_for_all else studies))
    return sorted(conditions, key=lambda condition: KINDS.index(condition.kind))


def digest_keys_differ(runs: Sequence[Run]) -> bool:
    """Return whether `side_by_side` must leave out notebooks, modules or private inputs, which may then differ unseen.

    Digests that were keyed with different secrets differ even where the contents are the same.
    """
    if not runs or not all(run.studies for run in runs):
        return False
    for studies in _matched_studies(runs).values():
        if not _study_keys_agree(studies):
            return True
        for experiment in _shared_experiments(studies[0], studies):
            in_each_run = [_counterpart(experiment, study) for study in studies]
            if not _module_keys_agree(in_each_run, studies):
                return True
    return False


def _study_keys_agree(studies: list[StudyRecord]) -> bool:
    return len({study.provenance.digest_key for study in studies}) == 1


def _module_keys_agree(in_each_run: list[Experiment], studies: list[StudyRecord]) -> bool:
    digest_keys = {
        experiment.provenance.digest_key or study.provenance.digest_key
        for experiment, study in zip(in_each_run, studies, strict=True)
    }
    return len(digest_keys) == 1


def _matched_studies(runs: Sequence[Run]) -> dict[str, list[StudyRecord]]:
    shared_names = [name for name in runs[0].studies if all(name in run.studies for run in runs)]
    if not shared_names:
        return {"": [next(iter(run.studies.values())) for run in runs]}
    return {name: [run.studies[name] for run in runs] for name in shared_names}


def of_study(record: StudyRecord, in_each_run: list[StudyRecord]) -> dict[tuple[str, str], str]:
    """Return the setting of each of a study's conditions, by kind and name.

    `in_each_run` has the same study in every run that is compared, this one included.
    """
    settings = [*_study_parameters(record), *_study_sources(record, in_each_run)]
    for experiment in _shared_experiments(record, in_each_run):
        settings += _of_experiment(experiment, in_each_run)

    # The experiments of one study may differ, so a condition can have several values.
    values: dict[tuple[str, str], set[str]] = {}
    for kind, name, value in settings:
        if value != "":
            values.setdefault((kind, name), set()).add(str(value))
    return {key: "; ".join(sorted(texts)) for key, texts in values.items()}


def _study_parameters(record: StudyRecord) -> Iterator[_Setting]:
    for name, value in record.provenance.parameters.items():
        if name not in _READ_FROM_EXPERIMENTS and value not in (None, "", []):
            yield _Setting("parameter", name, as_typed(value))


def _study_sources(record: StudyRecord, in_each_run: list[StudyRecord]) -> Iterator[_Setting]:
    keys_agree = _study_keys_agree(in_each_run)
    if keys_agree and _all_record("notebook_digest", in_each_run):
        yield _Setting("source", "notebook", record.provenance.notebook_digest)
    if _all_record("library_digest", in_each_run):
        yield _Setting("source", "opstudy’s source", record.provenance.library_digest)
    if keys_agree and _all_record("private_digest", in_each_run):
        yield _Setting("source", "private inputs", record.provenance.private_digest)


def _all_record(key: str, in_each_run: Sequence[StudyRecord | Experiment]) -> bool:
    return all(key in record.facts for record in in_each_run)


def _shared_experiments(record: StudyRecord, in_each_run: list[StudyRecord]) -> list[Experiment]:
    """Return the study's experiments that every run has, or all of them if the runs share none.

    An experiment, a variant or a module that only one run has is not a change of conditions.
    """
    names_by_run = [{experiment.name for experiment in study.experiments} for study in in_each_run]
    shared_names = set.intersection(*names_by_run)
    if not shared_names:
        return record.experiments
    return [experiment for experiment in record.experiments if experiment.name in shared_names]


def _of_experiment(experiment: Experiment, studies: list[StudyRecord]) -> Iterator[_Setting]:
    provenance = experiment.provenance
    in_each_run = [_counterpart(experiment, study) for study in studies]
    yield from _hardware(provenance)
    yield from _software(provenance.machine)
    yield from _experiment_parameters(provenance, in_each_run)
    if _all_record("git_commit", in_each_run):
        yield _Setting("source", COMMIT, provenance.git_commit)
    yield from _modules(provenance, in_each_run, studies)
    for variant in experiment.variants:
        # A process that died early has recorded nothing.
        processes = [counterpart.process(variant) for counterpart in in_each_run]
        process = experiment.process(variant)
        shared_keys = set(process).intersection(*processes)
        yield from _device(process, shared_keys)
        yield from _libraries(process, shared_keys, provenance)


def _counterpart(experiment: Experiment, study: StudyRecord) -> Experiment:
    """Return the study's experiment of the same name, or else the experiment itself."""
    return next((other for other in study.experiments if other.name == experiment.name), experiment)


def _hardware(provenance: Provenance) -> Iterator[_Setting]:
    machine = provenance.machine
    yield _Setting("machine", CPU, machine["cpu"])
    yield _Setting("machine", "CPU flags", " ".join(machine["cpu_flags"]))
    yield _Setting("machine", LOGICAL_CORES, machine["cpus"])
    yield _Setting("machine", "memory (GiB)", machine["memory_gib"])
    yield _Setting("machine", "system", machine["system"])
    yield _Setting("machine", "huge pages", machine["huge_pages"])
    yield _Setting("machine", DEVICE, provenance.device)
    yield _Setting("machine", THREADS, provenance.threads)


def _software(machine: Machine) -> Iterator[_Setting]:
    for package, version in machine["versions"].items():
        yield _Setting("software", package, version)
    for name, value in machine["variables"].items():
        yield _Setting("variable", name, value)


def _experiment_parameters(provenance: Provenance, in_each_run: list[Experiment]) -> Iterator[_Setting]:
    # `opstudy.check` records a preset and a cache, but uses neither.
    all_are_timed = all(experiment.provenance.timed for experiment in in_each_run)
    if all_are_timed and _all_record("preset", in_each_run):
        yield _Setting("parameter", PRESET, provenance.preset)
    yield _Setting("parameter", "seed", provenance.seed)
    if _all_record("check", in_each_run):
        yield _Setting("parameter", "check", provenance.check)
    # A run that lacks one of these keys had no such option, so the default is what it used.
    yield _Setting("parameter", "backward", provenance.backward)
    if all_are_timed:
        yield _Setting("parameter", "cache", provenance.cache)
    yield _Setting("parameter", "inference", provenance.inference)
    for name, value in provenance.modes.items():
        yield _Setting("parameter", name, value)


def _modules(provenance: Provenance, in_each_run: list[Experiment], studies: list[StudyRecord]) -> Iterator[_Setting]:
    """Yield the digest of each of the user's modules that every run imported, if one secret keyed them all."""
    if not _module_keys_agree(in_each_run, studies):
        return
    for name, digest in provenance.modules.items():
        if all(name in experiment.provenance.modules for experiment in in_each_run):
            yield _Setting("source", f"module {name}", digest)


def _device(process: Process, shared_keys: set[str]) -> Iterator[_Setting]:
    if "device_name" in shared_keys:
        yield _Setting("machine", DEVICE_NAME, process["device_name"])
    if "tf32" in shared_keys:  # only on CUDA
        gpu = process["gpu"]
        memory = f"{gpu['memory_bytes'] / 2**30:.0f} GiB, L2 {gpu['l2_bytes'] // 2**20} MiB"
        yield _Setting("machine", "device’s memory", memory)
        yield _Setting("software", "driver", gpu.get("driver", "unknown, so clocks and other users were not watched"))
        for library, is_on in process["tf32"].items():
            yield _Setting("variable", f"TF32 for {library}", is_on)


def _libraries(process: Process, shared_keys: set[str], provenance: Provenance) -> Iterator[_Setting]:
    if "versions" in shared_keys:
        for package, version in process["versions"].items():
            yield _Setting("software", package, version)
    if "variables" not in shared_keys:
        return
    yield _Setting("software", "allocator", _allocator(provenance.machine["system"], process["variables"]))
    for pool in process["thread_pools"]:
        yield _Setting("software", "BLAS and OpenMP", pool_name(pool))
    thread_counts = [str(count) for count in provenance.thread_counts]
    for name, value in process["variables"].items():
        only_repeats_threads = name.endswith("_NUM_THREADS") and value in thread_counts
        if not only_repeats_threads:
            yield _Setting("variable", name, value)


def _allocator(system: str, variables: dict[str, str]) -> str:
    preloaded = replaced_allocator(variables)
    if preloaded:
        return f"{preloaded} was preloaded"
    if system.startswith("Linux"):
        return "glibc’s, whose thresholds were pinned"
    return "the system’s"


def as_typed(value: Any) -> str:
    """Return a parameter's value as it is written after -p."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_item(key)}:{_as_item(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_item, value)) + "]"
    if isinstance(value, tuple) and len(value) == 1:
        return f"({_as_item(value[0])},)"
    if isinstance(value, tuple):
        return "(" + ",".join(map(_as_item, value)) + ")"
    if isinstance(value, set):
        return "{" + ",".join(sorted(map(_as_item, value))) + "}"
    return json.dumps(value, default=repr)


def _as_item(value: Any) -> str:
    """Return an item of a collection as it is typed. Text is quoted where it would be read as something else."""
    if isinstance(value, str) and _AMBIGUOUS_TEXT.search(value):
        return repr(value)
    return as_typed(value)
