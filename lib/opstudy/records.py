"""What the checking and timing processes report, and what each stage hands on. `job.py` has what they are sent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from opstudy.job import Job
from opstudy.spec import JUDGED

Status = Literal["ok", "not checked", "wrong", "flagged", "unsupported", "error", "crashed", "timeout", "skipped"]
VariedStatus = Literal["ok", "wrong", "crashed", "timeout", "refused", "differs", "left out"]
Row = dict[str, Any]  # a row of a stored table; docs/format.md lists the columns


@dataclass(frozen=True)
class Frame:
    """One line of the user's code in a traceback. The caller adds its text, since only it has a notebook's cells."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Outcome:
    """A variant's status on one input, and the reason for it."""

    status: Status
    message: str = ""
    checked_against: str = ""  # "reference", or the variant that stood in for one
    only_values_differ: bool = False  # it is wrong, but its output is finite and has the right structure
    expected: str = ""  # for an edge case that failed
    actual: str = ""
    error_type: str = ""  # what is left of the message when private data is withheld
    frames: tuple[Frame, ...] = ()

    @property
    def may_be_timed(self) -> bool:
        """Whether the variant goes on to be timed. One that is only inaccurate does, to show what its error buys."""
        return self.status in JUDGED or (self.status == "wrong" and self.only_values_differ)


@dataclass(frozen=True)
class Compilation:
    """What torch.compile did with a variant."""

    compile_seconds: float
    graph_breaks: int
    graph_break_reasons: str
    recompiles: int
    ran_eagerly: bool


@dataclass(frozen=True)
class Check:
    """What the first stage found for one variant on one case or edge case."""

    outcome: Outcome
    fingerprint: int | None = None  # of its result; None if it raised, or if part of the result cannot be read
    needs_observing: bool = False  # it leaves a cache on its input, which must be found and undone in each process
    keeps_input: bool = False  # its prepare step keeps the input, so its function ignores any other
    max_error: float | None = None
    metrics: str = ""  # a JSON object
    fallback: str = ""  # the operations that the device ran on the CPU
    records_graph: bool = False
    compilation: Compilation | None = None
    input: str = ""  # describes the arguments of an edge case
    input_fingerprint: int | None = None  # taken only for an `Observer`
    input_bytes: int | None = None  # of its data, without any module's weights; taken only if there is a revision


@dataclass(frozen=True)
class Trying:
    """The variation that a searching process is about to call a variant on, so that a crash is blamed on both."""

    kind: str
    phrase: str
    variant: str | None  # None for the reference or the baseline, when it gives the answer
    input: str = ""  # in words


@dataclass(frozen=True)
class Varied:
    """What came of one variant on one variation of a case. A failure comes again each time that it has been shrunk."""

    variant: str
    kind: str  # one of `spec.VARIATIONS`
    phrase: str  # the words that follow "wrong for"
    status: VariedStatus
    message: str = ""
    # The rest is for a failure.
    checked_against: str = ""
    was_widened: bool = False  # whether that ran in float64
    input: str = ""
    expected: str = ""  # the first value that is wrong
    actual: str = ""
    code: str = ""  # an expression for its arguments, if they are few and plain


class Observer(Protocol):
    """Watches what a checking process uses. It is made inside that process, before any of the user's code runs."""

    def finish(self) -> object:
        """Return what was seen, as a frozen dataclass."""


@dataclass(frozen=True)
class Checked:
    """The result of the first stage."""

    job: Job  # as it ran in the end: a variant that disturbs its neighbours has become isolated
    checks: Mapping[tuple[int, str], Check]  # by the position of the task, and the variant
    processes: Mapping[int, Row] = field(default_factory=dict)  # by group: libraries, variables and device
    observations: tuple[object, ...] = ()  # what each process's `Observer` returned
    all_processes_finished: bool = True  # one that died has left no observation
    varied: Mapping[tuple[int, str], list[Varied]] = field(default_factory=dict)  # by task and variant


@dataclass(frozen=True)
class Sample:
    """One timed block of calls. The times and the page faults are for one call."""

    variant: str
    calls: int
    seconds: float
    page_faults: float | None
    device_seconds: float | None = None
    round: int = 0
    discarded: bool = False  # the case was timed again: something disturbed it, or it needed another method
    lost_seconds: float | None = None  # the part of `seconds` in which something else had the core, if that is known

    @property
    def net_seconds(self) -> float:
        return self.seconds - (self.lost_seconds or 0)


@dataclass(frozen=True)
class Series:
    """What the consecutive blocks of a sustained run showed. Times are for one call, in the last three quarters."""

    blocks: int
    calls: int
    usual_seconds: float  # the median block
    mean_seconds: float
    early_calls: int = 0  # at the start, which had another speed
    early_ratio: float = 1.0  # their time over the usual time
    calls_until_steady: int = 0  # up to the last of those, or to a stall that never came again
    trend: float = 1.0  # the time in the last quarter over that in the second
    stall_period: float | None = None  # the calls from one stall to the next, if there were enough to tell


@dataclass(frozen=True)
class SustainedRun:
    series: Series
    collections: int  # of garbage
    input_count: int
    is_disturbed: bool  # other processes made it stall in a way that cannot be told from its own stalls
    # A call's time on those inputs in turn, over its time on one input, and over that on as many copies of one.
    cost_of_turns: float = 1.0
    cost_of_other_values: float = 1.0  # each is 1 if it is within noise


@dataclass(frozen=True)
class Method:
    """How a variant is timed on one case. The defaults are short blocks on one input."""

    block_calls: int = 0  # if not 0, each pass times just one block, of this many calls
    warm_up_calls: int = 0  # that come right before that block
    counts_garbage: bool = False  # the block is long enough to hold full collections
    input_count: int = 1
    pays_for_pages: bool = False
    # The rest changes no timing.
    note: str = field(default="", compare=False)  # what this variant does that calls for the method
    is_unsettled: bool = field(default=False, compare=False)  # no method gives it a steady time


@dataclass(frozen=True)
class CardConditions:
    """What an NVIDIA card was doing while a case was timed. docs/format.md explains the fields."""

    gpu_mhz: float | None = None
    gpu_limits: str = ""
    gpu_throttled: bool = False
    other_gpu_processes: int | None = None
    other_gpu: float | None = None
    gpu_busy: bool = False


@dataclass(frozen=True)
class Conditions:
    """What else the machine was doing while a case was timed."""

    threads: int
    other_cpu: float  # the cores that other processes used
    busy: bool  # whether that left too few
    card: CardConditions = CardConditions()
    threads_at_work: int = 1
    lost_time_known: bool = False  # the blocks can tell how long they waited for their core
    caches_emptied: bool = False  # by the processes that kept it busy

    @property
    def load_matters(self) -> bool:
        return self.busy and not self.lost_time_known

    @property
    def are_disturbed(self) -> bool:
        return self.load_matters or self.card.gpu_busy or self.card.gpu_throttled


@dataclass(frozen=True)
class Traffic:
    """The bytes that a call moves, and the time that a plain copy takes to move as many."""

    bytes: int
    copy_seconds: float | None


@dataclass(frozen=True)
class Timing:
    """What a timing process found for one variant in one pass over one case, apart from the samples."""

    outcome: Outcome
    output_varies: bool = False  # its fingerprint was not the one that the first stage took
    prepare_seconds: float | None = None
    first_call_seconds: float | None = None
    compilation: Compilation | None = None
    conditions: Conditions | None = None
    call_seconds: float | None = None  # its fastest call, from which the next pass sizes its blocks
    pass_seconds: float = 0.0  # what one more pass would cost
    traffic: Traffic | None = None
    input_seconds: float = 0.0  # what building one more input would cost
    peak_bytes: int | None = None
    leaves_pages_unwritten: bool = False
    threads_used: int | None = None  # known only if it had its process to itself
    reading: Any = None  # what its probe returned


@dataclass(frozen=True)
class OperatorTime:
    """What one of torch's operators costs in one call of a variant, without the operators inside it."""

    operator: str
    calls: float
    seconds: float
    allocated_bytes: float
    share: float | None


@dataclass(frozen=True)
class Measurement:
    """An experiment's cases in the form in which they are stored: fresh from the stages, or from an earlier run."""

    outcomes: list[Row]
    samples: list[Row] = field(default_factory=list)
    profile: list[Row] = field(default_factory=list)
    provenance: Row = field(default_factory=dict)  # when, where and in which processes it was measured
