"""What the measuring processes used, so that a stored result can be known to be still true."""

from dataclasses import dataclass, field

from opstudy.job import Job, Row
from opstudy.system.observe import Observer, paused

__all__ = ["Usage", "Watch", "paused"]


class Watch:
    """Inside a measuring process. It starts before any of the user's code runs. Later passes repeat the first."""

    def __init__(self, job: Job) -> None:
        self._observer = Observer() if job.is_first else None
        if self._observer:
            self._observer.look_at(job.named)
            self._observer.start()

    def report(self, is_last: bool) -> Row:
        """A process that ends without its last report leaves the usage incomplete anyway."""
        return (
            {"used": self._observer.finish(), "modules": self._observer.modules} if self._observer and is_last else {}
        )


@dataclass
class Usage:
    """In the caller: what all the processes of one comparison used, as `Observer` has it."""

    used: dict[str, list[int]] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True  # a process that died, or an import that failed, may have needed more

    def add(self, report: Row) -> None:
        self.used = report.get("usage", {}).get("used", {}) | self.used
        self.modules |= report.get("usage", {}).get("modules", {})
        if report.get("unfinished") or any(row.get("import_failed") for row in report["rows"].values()):
            self.is_complete = False
