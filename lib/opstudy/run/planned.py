"""Turn a command's arguments into the studies to run, and refuse bad values before anything is measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.analysis.conditions import as_typed
from opstudy.run import notebooks, parameters, plan
from opstudy.run.notebooks import Notebook
from opstudy.system import devices, machine, privacy
from opstudy.system.secret import key_name


@dataclass(frozen=True)
class PlannedStudy:
    notebook: Notebook
    values: dict[str, Any]  # they replace the defaults of its parameters
    facts: dict[str, Any]  # the provenance that the study will have, as it is stored

    @property
    def name(self) -> str:
        return self.notebook.name

    @property
    def most_threads(self) -> int:
        threads = (self.notebook.defaults | self.values).get("threads")
        return threads if isinstance(threads, int) else machine.default_threads()

    @property
    def has_private_values(self) -> bool:
        with privacy.after_cells(_code_with_values(self.notebook, self.values)):
            return bool(privacy.private_values() or self.notebook.private(self.notebook.defaults | self.values))


def plan_studies(
    studies: list[str], preset: str, device: str, settings: list[str], variables: Mapping[str, str]
) -> list[PlannedStudy]:
    """Return the studies with their values, or raise UsageError. `variables` are for the cells tagged `plan`."""
    chosen = notebooks.choose(studies)
    assigned = notebooks.assign(list(chosen.values()), settings)
    planned = []
    for argument, notebook in chosen.items():
        values = {"preset": preset, "device": device, **assigned[notebook.name]}
        devices.require(device, values.get("hpu_mode", "eager"))
        command = ["opstudy", "report", Path(argument).name, "--preset", preset, "--device", device]
        for name, value in notebook.shareable(assigned[notebook.name]).items():
            command += ["-p", f"{name}={as_typed(value)}"]
        planned.append(PlannedStudy(notebook, values, _provenance(notebook, values, command)))
    plan.check([(study.notebook, study.values) for study in planned], variables)
    return planned


def _provenance(notebook: Notebook, values: dict[str, Any], command: list[str]) -> dict[str, Any]:
    all_values = notebook.defaults | values
    facts = {
        "parameters": parameters.as_json(notebook.shareable(all_values)),
        "private_digest": notebook.private_digest(all_values),
        "notebook_digest": notebook.digest,
        "digest_key": key_name(),
        "library_digest": notebooks.library_digest(),
        "machine": machine.identity(),
        "command": command,
    }
    with privacy.after_cells(_code_with_values(notebook, values)):
        return store.as_stored(facts)


def _code_with_values(notebook: Notebook, values: dict[str, Any]) -> list[str]:
    """Return the code cells, which say what is private, and one more with the values that the command gave."""
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return [*code, privacy.injected_cell({name: parameters.as_source(value) for name, value in values.items()})]
