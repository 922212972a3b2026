"""Import libraries in a worker's interpreter, so that the processes forked from it need not."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence

from opstudy.calling import settings

FUNCTION = f"{__name__}:preload"
COMPILER = "torch._inductor.compile_fx"
_STAGES = ("opstudy.stages.checking_process", "opstudy.stages.timing_process", "opstudy.stages.sustaining_process")
# Importing these changes no setting and opens no device, so processes that do not use them lose nothing.
_HARMLESS_PACKAGES = ("llvmlite", "numba", "numpy", "pandas", "scipy", "sympy", "torch")


def is_harmless(module: str) -> bool:
    return module.partition(".")[0] in _HARMLESS_PACKAGES


def preload(modules: Sequence[str]) -> None:
    """Import torch if it is installed, opstudy's part of the work, and these modules."""
    if importlib.util.find_spec("torch"):
        try:
            importlib.import_module("torch")
        except Exception as error:
            sys.exit(f"{type(error).__name__}: {error}")
    for module in _STAGES:
        importlib.import_module(module)
    for module in modules:
        with contextlib.suppress(Exception):  # a process that needs it will say what is wrong
            importlib.import_module(module)
    # Each of these takes most of a second, which every process would otherwise spend on its first call.
    with contextlib.suppress(Exception):
        if "numba" in modules:
            importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
        if COMPILER in modules:
            importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()
    settings.thread_pools.cache_clear()
    settings.thread_pools()
