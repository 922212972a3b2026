"""The process that runs the `plan` cells of notebooks, side by side, each in a copy of itself.

Its arguments are the file that holds the pickled plans, and the file in which to leave the first refusal.
"""

import contextlib
import importlib
import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from opstudy.errors import UsageError
from opstudy.run import startup
from opstudy.system.progress import say

# Each takes a second or so to import. The key is the word by which a cell shows that it needs the module.
_SLOW_IMPORTS = {"opstudy": "opstudy.study", "torch": "torch", "seaborn": "seaborn.objects", "IPython": "IPython"}


@dataclass(frozen=True)
class PlanCell:
    number: int  # from 1, as its author counts
    source: str
    values: dict[str, Any]  # they replace the defaults that the cell sets


@dataclass(frozen=True)
class Plan:
    path: Path  # of the notebook
    folder: Path  # where it runs
    search_path: list[str]
    cells: list[PlanCell]


def main(plans_file: str, refusal_file: str) -> NoReturn:
    startup.collect_less_often()
    plans: list[Plan] = pickle.loads(Path(plans_file).read_bytes())
    if len(plans) == 1:
        _check_and_exit(plans[0], Path(refusal_file))
    _import_shared_libraries(plans)
    _check_side_by_side(plans, Path(refusal_file))


def _import_shared_libraries(plans: list[Plan]) -> None:
    """Import once what each copy of this process would otherwise import for itself."""
    source = "\n".join(cell.source for plan in plans for cell in plan.cells)
    for word, module in _SLOW_IMPORTS.items():
        if word in source:
            with contextlib.suppress(Exception):  # the cell that needs it will say what is wrong
                importlib.import_module(module)


def _check_side_by_side(plans: list[Plan], refusal_file: Path) -> NoReturn:
    """Stop at the first plan, in their order, that fails. The command then ends the others."""
    children: dict[int, Path] = {}
    for position, plan in enumerate(plans):
        childs_refusal = refusal_file.with_suffix(f".{position}")
        child = os.fork()
        if child == 0:
            _check_and_exit(plan, childs_refusal)
        children[child] = childs_refusal
    for plan, (child, childs_refusal) in zip(plans, children.items(), strict=True):
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != 0:
            childs_refusal.write_text(f"the process that checks the plan of {plan.path.name} exited with code {code}")
        if childs_refusal.exists():
            childs_refusal.rename(refusal_file)
            break
    os._exit(0)


def _check_and_exit(plan: Plan, refusal_file: Path) -> NoReturn:
    """Exit without cleaning up, since a cell may have left threads that would not let Python end."""
    code = 0
    try:
        _run_cells(plan)
    except UsageError as refusal:
        refusal_file.write_text(str(refusal), "utf-8", "backslashreplace")
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stderr.flush()
    os._exit(code)


def _run_cells(plan: Plan) -> None:
    """Run the cells as the notebook's kernel would: in its working folder, and with its import path."""
    if any(_has_ipython_syntax(cell.source) for cell in plan.cells):
        say(f"The plan of {plan.path.stem} has IPython's syntax in it, so it is checked only when the notebook runs.")
        return
    os.chdir(plan.folder)
    sys.path[:] = plan.search_path
    namespace: dict[str, Any] = {"__name__": "__plan__", "display": lambda *_, **__: None}
    for cell in plan.cells:
        try:
            exec(compile(cell.source, plan.path.name, "exec"), namespace)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"cell {cell.number} of {plan.path.name} raises {error!r}") from error
        namespace.update(cell.values)


def _has_ipython_syntax(source: str) -> bool:
    from IPython.core.inputtransformer2 import TransformerManager  # slow to import, and the command does not need it

    return "get_ipython()" in TransformerManager().transform_cell(source)


if __name__ == "__main__":
    main(*sys.argv[1:])
