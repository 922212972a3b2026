"""A run takes more studies only if they are made as the ones that it holds were."""

from collections.abc import Mapping
from typing import Any

from opstudy.analysis.experiment import StudyRecord
from opstudy.errors import UsageError
from opstudy.run.notebooks import Notebook
from opstudy.system import changes


def require(
    run: str, held: StudyRecord, notebook: Notebook, facts: Mapping[str, Any], key: str, environment: dict[str, str]
) -> None:
    """`facts` is the provenance that the notebook's study would have, and `key` would seal what it used."""
    same_study = held.name == notebook.name
    before, now = _comparable(held.facts, same_study), _comparable(facts, same_study)
    differences = [
        f"{name} was {before.get(name)}, is now {now.get(name)}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if same_study and (used := changes.unseal(held.facts.get("used", ""), key)) is None:
        differences += ["its folder or a private parameter changed"]
    elif same_study and (changed := changes.since(used or {}, environment, notebook.search_path)):
        differences += [changes.sentence(changed)]
    if differences:
        raise UsageError(
            f"run {run} holds {held.name} with other settings: {'; '.join(differences)}; use a new run name, "
            f"with --reuse {run} (REUSE={run}) to measure only what has changed"
        )


def _comparable(facts: Mapping[str, Any], same_study: bool) -> dict[str, Any]:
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
    }
