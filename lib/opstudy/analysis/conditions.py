"""The conditions that several runs were made under: machine, software, variables, parameters and source."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opstudy.analysis.experiment import Experiment, Run, StudyRecord
from opstudy.system.machine import pool_name, replaced_allocator

KINDS = ["machine", "software", "variable", "parameter", "source"]
_MACHINE = {"cpu": "CPU", "cpu_flags": "CPU flags", "cpus": "logical cores", "memory_gib": "memory (GiB)"}
_MACHINE |= {"system": "system", "huge_pages": "huge pages"}
_AS_USED = ("preset", "device", "threads", "seed", "cache")  # parameters that are read from the experiments
_AMBIGUOUS = r"""[][(){},:'"]|^\s|\s$|^([-+.\de]*|true|false|null|none|nan|-?infinity)$"""

Fact = tuple[str, str, Any]  # a kind, a name and a value


@dataclass(frozen=True)
class Condition:
    kind: str
    name: str
    settings: tuple[str | None, ...]  # one for each run
    studies: list[str]  # those that it holds for; empty for all

    @property
    def differs(self) -> bool:
        return len(set(self.settings)) > 1


def side_by_side(runs: Sequence[Run]) -> list[Condition]:
    """It covers the studies that all the runs hold. If there is none, it covers each run's first."""
    if not runs or not all(run.studies for run in runs):
        return []
    shared = [name for name in runs[0].studies if all(name in run.studies for run in runs)]
    matched = {name: [run.studies[name] for run in runs] for name in shared}
    matched = matched or {"": [next(iter(run.studies.values())) for run in runs]}
    found: dict[tuple[str, str, tuple[str | None, ...]], list[str]] = {}
    for study, records in matched.items():
        described = [of_study(record, records) for record in records]
        for key in dict.fromkeys(key for each in described for key in each):
            found.setdefault((*key, tuple(each.get(key) for each in described)), []).append(study)
    conditions = [Condition(*key, [] if where == list(matched) else where) for key, where in found.items()]
    return sorted(conditions, key=lambda condition: KINDS.index(condition.kind))


def as_typed(value: Any) -> str:
    """A parameter's value as it is written after -p."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_item(key)}:{_as_item(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_item, value))}]"
    if isinstance(value, tuple):
        return f"({','.join(map(_as_item, value))}{',' * (len(value) == 1)})"
    if isinstance(value, set):
        return "{" + ",".join(sorted(map(_as_item, value))) + "}"
    return value if isinstance(value, str) else json.dumps(value, default=repr)


def _as_item(value: Any) -> str:
    """Text is quoted where it would be read as something else."""
    is_ambiguous = isinstance(value, str) and re.search(_AMBIGUOUS, value, re.IGNORECASE)
    return repr(value) if is_ambiguous else as_typed(value)


def of_study(record: StudyRecord, in_each_run: list[StudyRecord]) -> dict[tuple[str, str], str]:
    """Each condition's setting, by its kind and name."""
    own, by_name = record.provenance, [{each.name: each for each in study.experiments} for study in in_each_run]
    given = {name: value for name, value in own.parameters.items() if value not in (None, "", [])}
    facts = [("parameter", name, as_typed(value)) for name, value in given.items() if name not in _AS_USED]
    facts += [("source", "notebook", own.notebook_digest), ("source", "opstudy’s source", own.library_digest)]
    facts.append(("source", "private inputs", own.private_digest))
    # An experiment, a variant or a module that only one run has is not a change of conditions.
    shared = [each for each in record.experiments if all(each.name in others for others in by_name)]
    for each in shared or record.experiments:
        facts += _of_experiment(each, [others.get(each.name, each) for others in by_name])
    values: dict[tuple[str, str], set[str]] = {}
    for kind, name, value in facts:
        if value != "":
            values.setdefault((kind, name), set()).add(str(value))
    return {key: "; ".join(sorted(texts)) for key, texts in values.items()}


def _of_experiment(experiment: Experiment, in_each_run: list[Experiment]) -> Iterator[Fact]:
    made = experiment.provenance
    machine = {**made.machine, "cpu_flags": " ".join(made.machine["cpu_flags"])}
    yield from (("machine", name, machine[key]) for key, name in _MACHINE.items())
    yield from [("machine", "device", made.device), ("machine", "threads", made.threads)]
    yield from (("software", *each) for each in made.machine["versions"].items())
    yield from (("variable", *each) for each in made.machine["variables"].items())
    for key in ("preset", "seed", "check", "backward", "cache", "inference"):
        yield "parameter", key, getattr(made, key)
    yield from (("parameter", *each) for each in made.modes.items())
    yield "source", "commit", made.git_commit
    for name, digest in made.modules.items():
        if all(name in each.provenance.modules for each in in_each_run):
            yield "source", f"module {name}", digest
    for variant in experiment.variants:
        process, processes = experiment.process(variant), [each.process(variant) for each in in_each_run]
        known = set(process).intersection(*processes)
        if "device_name" in known:
            yield "machine", "device’s name", process["device_name"]
        if "tf32" in known:  # only on CUDA
            gpu = process["gpu"]
            yield "machine", "device’s memory", f"{gpu['memory_bytes'] / 2**30:.0f} GiB, L2 {gpu['l2_bytes'] >> 20} MiB"
            yield "software", "driver", gpu.get("driver", "unknown, so clocks and other users were not watched")
            yield from (("variable", f"TF32 for {name}", is_on) for name, is_on in process["tf32"].items())
        if "versions" in known:
            yield from (("software", *each) for each in process["versions"].items())
        if "variables" in known:
            yield "software", "allocator", _allocator(made.machine["system"], process["variables"])
            yield from (("software", "BLAS and OpenMP", pool_name(pool)) for pool in process["thread_pools"])
            for name, value in process["variables"].items():
                if not (name.endswith("_NUM_THREADS") and value in map(str, made.thread_counts)):  # `threads` says it
                    yield "variable", name, value


def _allocator(system: str, variables: dict[str, str]) -> str:
    if name := replaced_allocator(variables):
        return f"{name} was preloaded"
    return "glibc’s, whose thresholds were pinned" if system.startswith("Linux") else "the system’s"
