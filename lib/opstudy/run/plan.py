"""Run the cells in which studies refuse the values that they cannot use, before any study measures anything.

They run in other processes, so that no notebook gets the modules of another. `plan_process.py` is the other end.
"""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opstudy.errors import UsageError
from opstudy.run.notebooks import MORE_PARAMETERS, Notebook, tagged
from opstudy.run.plan_process import Plan, PlanCell
from opstudy.system.processes import (
    NO_ALLOCATOR_THREAD,
    describe_exit,
    guarded,
    inherited_environment,
    module_command,
    scratch_folder,
)
from opstudy.system.progress import say
from opstudy.system.variables import TABLE_FOLDER


@contextlib.contextmanager
def sharing_tables() -> Iterator[dict[str, str]]:
    """Yield the variables under which a user's table is read once, by a plan, for all the processes of a command."""
    with scratch_folder() as folder:
        yield {TABLE_FOLDER: str(folder)}


def check(studies: Sequence[tuple[Notebook, Mapping[str, Any]]], variables: Mapping[str, str]) -> None:
    """Raise UsageError if a notebook's plan refuses its values. `variables` are added to the plans' environment."""
    plans = [_plan_of(notebook, values) for notebook, values in studies if _planning_cells(notebook)]
    if plans and sys.platform == "linux":
        _run_in_one_child(plans, variables)
        return
    for plan in plans:  # macOS's libraries do not survive a fork
        _run_in_one_child([plan], variables)


def _plan_of(notebook: Notebook, values: Mapping[str, Any]) -> Plan:
    cells = []
    for position in _planning_cells(notebook):
        cell = notebook.cells[position]
        has_parameters = tagged(cell, "parameters") or tagged(cell, MORE_PARAMETERS)
        cell_values = notebook.given_to(cell, values) if has_parameters else {}
        cells.append(PlanCell(position + 1, cell.source, cell_values))
    return Plan(notebook.path, notebook.folder.resolve(), notebook.search_path, cells)


def _planning_cells(notebook: Notebook) -> list[int]:
    """Return the positions of the cells to run: all those up to the last that is tagged `plan`.

    After a later cell of parameters only the tagged cells run, which skips the experiments that lie between.
    """
    code = {position: cell for position, cell in enumerate(notebook.cells) if cell.cell_type == "code"}
    plans = [position for position, cell in code.items() if tagged(cell, "plan")]
    more_parameters = [position for position, cell in code.items() if tagged(cell, MORE_PARAMETERS)]
    later_section = min(more_parameters, default=len(notebook.cells))
    first_plans = [position for position in plans if position < later_section]
    if not first_plans:
        return []
    opening = [position for position in code if position <= first_plans[-1]]
    return sorted({*opening, *plans, *more_parameters})


def _run_in_one_child(plans: list[Plan], variables: Mapping[str, str]) -> None:
    with scratch_folder() as folder, tempfile.TemporaryFile() as log:
        plans_file, refusal_file = folder / "plans", folder / "refusal"
        plans_file.write_bytes(pickle.dumps(plans))
        command = module_command("opstudy.run.plan_process", plans_file, refusal_file)
        environment = inherited_environment() | dict(variables) | NO_ALLOCATOR_THREAD
        with guarded(command, env=environment, stdout=subprocess.DEVNULL, stderr=log) as child:
            child.wait()
        if child.returncode:
            names = ", ".join(plan.path.name for plan in plans)
            raise UsageError(f"the process that checks the plan of {names} {describe_exit(child.returncode, log)}")
        log.seek(0)
        printed = log.read().decode(errors="replace").rstrip()
        if printed:  # such as what was found in a user's table, which only the terminal may get
            say(printed)
        if refusal_file.exists():
            raise UsageError(refusal_file.read_text("utf-8"))
