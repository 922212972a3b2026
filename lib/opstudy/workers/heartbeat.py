"""A file that says what a process is doing, so that a crash or a hang is blamed on the right code."""

import functools
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from opstudy.job import Activity

_SIZE = 128  # bytes
_monotonic = functools.partial(time.monotonic)  # out of the reach of a variant that replaces the clocks


@dataclass(frozen=True)
class Beat:
    activity: Activity
    variant: str | None
    seconds: float  # how long this activity has lasted


class Heartbeat:
    """The process writes it, and its parent polls it. A pipe would wake the parent in the middle of timed blocks."""

    def __init__(self, descriptor: int, variants: Sequence[str]) -> None:
        self._descriptor = descriptor
        self._variants = variants
        self._process = os.getpid()

    def announce(self, activity: Activity, variant: str | None = None) -> None:
        if os.getpid() != self._process:  # a child that the user's code forked has returned into ours
            os._exit(0)
        position = None if variant is None else self._variants.index(variant)
        text = json.dumps([activity, position, _monotonic()])
        os.pwrite(self._descriptor, text.ljust(_SIZE).encode(), 0)

    def read(self) -> Beat:
        text = os.pread(self._descriptor, _SIZE, 0)
        while text != os.pread(self._descriptor, _SIZE, 0):  # it was caught in the middle of a write
            text = os.pread(self._descriptor, _SIZE, 0)
        activity, position, since = json.loads(text)
        variant = None if position is None else self._variants[position]
        return Beat(activity, variant, _monotonic() - since)
