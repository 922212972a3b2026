"""How long a run should take, said before it starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.system.progress import duration

# As measured on two cores. The other presets are scaled roughly as the default run's whole time is.
_QUICK_SECONDS = {
    "softmax": 58,
    "cummax": 31,
    "layout": 52,
    "conformance": 17,
    "model": 46,
    "zendnn": 355,
    "blas": 270,
    "advi": 225,
    "sampling": 114,
}
_SCALES = {"smoke": 0.45, "quick": 1, "full": 4}
_RUNS_SEARCHED = 20


def sentence(studies: Mapping[str, Mapping[str, Any]], earlier_runs: Path) -> str:
    """`studies` maps names to the provenance that they will have."""
    seconds, sources = 0.0, {}
    for study, facts in studies.items():
        if last := _last_time(study, facts, earlier_runs):
            source = "last time here"
        elif study in _QUICK_SECONDS and study in facts["command"]:  # and not a notebook of the same name
            last = _QUICK_SECONDS[study] * _SCALES[facts["parameters"]["preset"]]
            source = "default sizes on two cores"
        else:
            source = ""
        seconds += last
        sources[study] = source
    known = " and ".join(dict.fromkeys(filter(None, sources.values())))
    parts = [f"This should take about {duration(seconds)}, going by {known}."] if known else []
    if new := [study for study, source in sources.items() if not source]:
        parts.append(f"No time is known yet for {', '.join(new)}.")
    return " ".join(parts)


def _last_time(study: str, facts: Mapping[str, Any], runs: Path) -> float:
    def setting(of: Mapping[str, Any]) -> list[Any]:
        machine = of.get("machine", {})
        return [of.get("parameters"), of.get("private_digest"), machine.get("cpu"), machine.get("cpus")]

    folders = [folder for run in runs.glob("[!.]*") if (folder := run / study).is_dir()]
    for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime)[:_RUNS_SEARCHED]:
        try:
            record = Results(store.read_study(folder)).studies[study]
        except (UsageError, KeyError):
            continue
        if setting(record.facts) == setting(facts) and "elapsed_seconds" in record.facts:
            measuring = sum(experiment.facts["elapsed_seconds"] for experiment in record.experiments)
            return max(record.facts["elapsed_seconds"], measuring)  # the experiments may have been reused
    return 0
