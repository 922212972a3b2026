"""A run takes more studies only if they are made as the ones that it holds were."""

from collections.abc import Mapping
from typing import Any

from opstudy import store
from opstudy.analysis.experiment import StudyRecord
from opstudy.errors import UsageError
from opstudy.run.notebooks import Notebook
from opstudy.system import modules


def require(run: str, held: StudyRecord, notebook: Notebook, facts: Mapping[str, Any]) -> None:
    """`facts` is the provenance that the notebook's study would have."""
    same_study = held.name == notebook.name
    before, now = _comparable(held.facts, same_study), _comparable(store.as_stored(facts), same_study)
    differences = [
        f"{key} was {before.get(key)}, is now {now.get(key)}" for key in before | now if before.get(key) != now.get(key)
    ]
    if same_study:
        imported = dict(held.facts.get("modules", {}))
        for experiment in held.experiments:
            imported |= experiment.facts.get("modules", {})
        changed = modules.changed(imported, notebook.search_path)
        differences += [f"the module {name} has changed, or cannot be found" for name in changed]
    if differences:
        raise UsageError(
            f"run {run} holds {held.name} with other settings: {'; '.join(differences)}; use a new run name, "
            f"with --reuse {run} (REUSE={run}) to measure only what has changed"
        )


def _comparable(facts: dict[str, Any], same_study: bool) -> dict[str, Any]:
    parameters = facts.get("parameters", {})
    if not same_study:
        parameters = {name: parameters.get(name) for name in ("preset", "device")}
    described = dict(facts.get("machine", {}))
    return {
        **{f"parameter {name}": value for name, value in parameters.items()},
        **described.pop("versions", {}),
        **described.pop("variables", {}),
        **described,
        "the library's source": facts.get("library_digest"),
        "the notebook's source": facts.get("notebook_digest") if same_study else None,
        "the digest of the private parameters and their files": facts.get("private_digest") if same_study else None,
    }
