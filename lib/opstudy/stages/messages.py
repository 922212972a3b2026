"""What a stage sends to one of its processes, and the reports that come back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from opstudy.job import Announce, Job, SourceTree, Step
from opstudy.records import Check, Method, OperatorTime, Outcome, Row, Sample, SustainedRun, Timing, Trying, Varied


@dataclass(frozen=True)
class Assignment:
    """One process's share of a job."""

    job: Job
    steps: tuple[Step, ...]
    threads: int
    failed_baselines: frozenset[int]  # the tasks on which the baseline must not be called
    is_forked: bool  # whether another process is cheap to start

    @property
    def tree(self) -> SourceTree | None:
        """The files of its variants' revision, if they have one."""
        return self.job.tree_of(self.steps[0].variants[0])


@dataclass(frozen=True)
class History:
    """What the checks and the earlier passes found for one variant on one case."""

    check: Check
    call_seconds: float = 0  # its fastest call
    pass_seconds: float = 0  # what one more pass would take
    method: Method = field(default_factory=Method)

    def after(self, timing: Timing) -> "History":
        check = self.check
        if timing.output_varies:  # later passes then go straight to the checker
            check = replace(check, fingerprint=None)
        return History(check, timing.call_seconds or self.call_seconds, timing.pass_seconds, self.method)


@dataclass(frozen=True)
class TimingPlan:
    """What a timing process needs besides its assignment."""

    worker: int
    histories: Mapping[tuple[int, str], History]  # by task and variant


@dataclass(frozen=True)
class CheckReport:
    """The answer to one step of a checking process."""

    checks: dict[str, Check]
    changed_state: dict[str, str] = field(default_factory=dict)  # the variants that disturbed others, and how


@dataclass(frozen=True)
class SearchReport:
    """The end of one step of a searching process. What it found has come before, in case it would not get this far."""


@dataclass(frozen=True)
class TimingReport:
    """The answer to one step of a timing process."""

    timings: dict[str, Timing]
    samples: list[Sample] = field(default_factory=list)
    changed_state: dict[str, str] = field(default_factory=dict)
    thread_pools_compete: bool = False


@dataclass(frozen=True)
class SustainedReport:
    """The answer to one step of a process that makes sustained runs. A variant that failed has an outcome instead."""

    runs: dict[str, SustainedRun | Outcome]


@dataclass(frozen=True)
class ProfileReport:
    """The answer to one step of a profiling process."""

    operators: dict[str, list[OperatorTime]]


@dataclass(frozen=True)
class Imports:
    """What a checking process has imported so far."""

    libraries: tuple[str, ...]  # since it started
    users_files: dict[str, str]  # by module


@dataclass(frozen=True)
class ProcessSummary:
    """The last report of a process."""

    description: Row  # its libraries, variables and device, as they are stored
    observation: object = None


@dataclass(frozen=True)
class Refusal:
    """The whole comparison is refused: the user's `check` function is faulty, or a revision cannot be had."""

    message: str


StepReport = CheckReport | SearchReport | TimingReport | SustainedReport | ProfileReport
Report = StepReport | Imports | ProcessSummary | Refusal | Trying | Varied
Program = Callable[[Announce, int], Iterable[Report]]  # what a process runs. The number is its data file's descriptor
