"""Cut the time that the command's processes spend on starting and ending."""

import atexit
import gc
import sys

_ALLOCATIONS_PER_COLLECTION = 10_000


def skip_imports(*names: str) -> None:
    """Make these optional modules look absent, so that no library loads them. Call it before importing nbformat."""
    for name in ("rfc3987_syntax", *names):  # jsonschema spends over a second on this checker of URIs
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def collect_less_often() -> None:
    """Run the garbage collector less often. By default it takes a fifth of the time to import torch or draw a plot."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or a process that has imported torch takes a second to end
