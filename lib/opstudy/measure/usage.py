"""What the measuring processes used, so that a stored result can be known to be still true."""

import contextlib
import sys
from dataclasses import dataclass, field

from opstudy.measure.job import Job, Row
from opstudy.system import modules

paused = contextlib.nullcontext


class Watch:
    """Inside a measuring process. It starts before any of the user's code runs."""

    def __init__(self, job: Job) -> None:
        self._job, self._modules_seen = job, 0

    def report(self, is_last: bool) -> Row:
        """It is called after each task, outside the timings, and what it returns must suit JSON."""
        if not self._job.is_first or len(sys.modules) == self._modules_seen:
            return {}
        self._modules_seen = len(sys.modules)
        return {"modules": modules.loaded()}


@dataclass
class Usage:
    """In the caller: what all the processes of one comparison used."""

    modules: dict[str, str] = field(default_factory=dict)  # the user's own that were imported, with digests
    is_complete: bool = True  # a process that died, or an import that failed, may have needed more

    def add(self, report: Row) -> None:
        self.modules |= report.get("usage", {}).get("modules", {})
        if report.get("unfinished") or any(row.get("import_failed") for row in report["rows"].values()):
            self.is_complete = False
