"""Which way to compute a tensor operation is right, which is fastest, and how sure is that?"""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opstudy import environments, kernels, ops, tables
    from opstudy.analysis.intervals import interval
    from opstudy.comparison import check, compare
    from opstudy.errors import Inconclusive, UsageError
    from opstudy.layouts import compare_layouts
    from opstudy.magic import load_ipython_extension
    from opstudy.results import Results, load
    from opstudy.show.snippets import snippet
    from opstudy.spec import EdgeCase, Op, Pool, Variant, grid
    from opstudy.study import Study
    from opstudy.system.compiling import compiled
    from opstudy.system.processes import scratch_folder

# Imported on first use, so that workers and users of opstudy.kernels do not pay for pandas and matplotlib.
_HOMES = {
    "EdgeCase": "spec",
    "Inconclusive": "errors",
    "Op": "spec",
    "Pool": "spec",
    "Results": "results",
    "Study": "study",
    "UsageError": "errors",
    "Variant": "spec",
    "check": "comparison",
    "compare": "comparison",
    "compare_layouts": "layouts",
    "compiled": "system.compiling",
    "grid": "spec",
    "interval": "analysis.intervals",
    "load": "results",
    "load_ipython_extension": "magic",
    "scratch_folder": "system.processes",
    "snippet": "show.snippets",
}
_MODULES = ("environments", "kernels", "ops", "tables")

__all__ = [*_HOMES, "ops"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"opstudy.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"opstudy.{name}")
    raise AttributeError(f"module 'opstudy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
