"""Say how long a run should take, going by the earlier runs on this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.errors import UsageError
from opstudy.results import Results
from opstudy.system.progress import duration

_RUNS_SEARCHED = 20


def sentence(studies: Mapping[str, Mapping[str, Any]], earlier_runs: Path) -> str:
    """Return the forecast for these studies. `studies` maps each name to the provenance that it will have."""
    last_times = {study: _last_time(study, facts, earlier_runs) for study, facts in studies.items()}
    known = {study: seconds for study, seconds in last_times.items() if seconds is not None}
    unknown = [study for study in studies if study not in known]
    no_time = f"No time is known yet for {', '.join(unknown)}."
    if not known:
        return no_time
    estimate = f"should take about {duration(sum(known.values()))}, going by last time here."
    if not unknown:
        return f"This {estimate}"
    return f"{no_time} The rest {estimate}"


def _last_time(study: str, facts: Mapping[str, Any], runs: Path) -> float | None:
    """Return the seconds that the latest run of this study took, with the same parameters and on the same CPU."""
    folders = [run / study for run in runs.glob("[!.]*") if (run / study).is_dir()]
    folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in folders[:_RUNS_SEARCHED]:
        try:
            earlier = Results(store.read_study(folder)).studies[study]
        except (UsageError, KeyError):
            continue
        if _conditions(earlier.facts) == _conditions(facts) and "elapsed_seconds" in earlier.facts:
            measuring = sum(experiment.facts["elapsed_seconds"] for experiment in earlier.experiments)
            return max(earlier.facts["elapsed_seconds"], measuring)  # the experiments may have been reused
    return None


def _conditions(facts: Mapping[str, Any]) -> list[Any]:
    machine = facts.get("machine", {})
    return [facts.get("parameters"), facts.get("private_digest"), machine.get("cpu"), machine.get("cpus")]
