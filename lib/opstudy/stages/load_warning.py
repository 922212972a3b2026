"""Say at the start that threaded calls will get no verdict, which the results could tell only minutes later."""

import threading
import time

from opstudy.spec import PRESETS
from opstudy.system import devices
from opstudy.system.progress import say
from opstudy.timing.load import TOLERATED_CORES, LoadWatch

_LOOKS = (0.03, 0.3)  # seconds. A quiet machine needs only the first

_has_warned = threading.Event()


def warn_if_busy(threads: int, device: str, preset: str) -> None:
    """Warn at most once in a process, and only if the load would cost verdicts that `threads=1` would get."""
    gives_verdicts = PRESETS[preset].workers > 1
    if threads == 1 or devices.is_accelerator(device) or not gives_verdicts or _has_warned.is_set():
        return
    watch = LoadWatch()
    for seconds in _LOOKS:
        time.sleep(seconds)
        cores, is_busy = watch.read(threads)
        if cores < TOLERATED_CORES:
            return
    if is_busy:
        _has_warned.set()
        say(
            f"Other processes are using {cores:.1f} cores. While they do, calls that use several threads get no "
            "verdict. Stop them, or give threads=1."
        )
