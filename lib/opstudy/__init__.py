"""Which way to compute a tensor operation is right, which is fastest, and how sure is that?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opstudy import ops
    from opstudy.measure.compare import compare
    from opstudy.measure.spec import Variant, grid
    from opstudy.results import Results, load
    from opstudy.study import Study

__all__ = ["Results", "Study", "Variant", "compare", "grid", "load", "ops"]

# Imported on first use, so that workers and users of opstudy.kernels do not pay for pandas and matplotlib.
_HOMES = {
    "Results": "results",
    "Study": "study",
    "Variant": "measure.spec",
    "compare": "measure.compare",
    "grid": "measure.spec",
    "load": "results",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"opstudy.{_HOMES[name]}"), name)
    if name in ("kernels", "ops", "tables"):
        return import_module(f"opstudy.{name}")
    raise AttributeError(f"module 'opstudy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
