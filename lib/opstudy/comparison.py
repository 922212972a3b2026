"""`compare` and `check`. This is the one place where the main path calls on features."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from opstudy.errors import UsageError
from opstudy.job import Job
from opstudy.records import Measurement
from opstudy.request import Options, Request
from opstudy.results import Results
from opstudy.reuse import attempt
from opstudy.revisions import repository
from opstudy.spec import Case, Function, Op, Variant
from opstudy.stages import check_stage, load_warning, packing, rows, storing, timing_stage
from opstudy.stages.runner import Runner
from opstudy.system.progress import progress
from opstudy.validation import validate
from opstudy.workers.process import naming_a_full_disk

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")
_CHECKING_SHARE = 0.15  # of a comparison's progress bar


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Make an interrupt of this function show the user's own line, and not the library's frames."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            with contextlib.suppress(KeyboardInterrupt):
                return function(*arguments, **options)
            raise KeyboardInterrupt
        except KeyboardInterrupt as interrupt:
            interrupt.__traceback__ = None  # from Python 3.11, this drops the present frame too
            raise

    return call


@interruptible
def compare(
    variants: Mapping[str, Function | Variant],
    *,
    setup: Function | None = None,
    cases: Iterable[Case] | None = None,
    op: Op | None = None,
    reference: Function | None = None,
    check: str | Function | Literal[False] | None = None,
    metrics: Mapping[str, Function] | None = None,
    edge_cases: Mapping[str, Any] | None = None,
    vary: bool | str | Sequence[str] = True,
    backward: bool = False,
    inference: bool = False,
    preset: str = "quick",
    device: "str | torch.device" = "cpu",
    hpu_mode: str = "eager",
    threads: int | Sequence[int] | None = None,
    budget: float | None = None,
    seed: int = 0,
    timeout: float = 60,
    memory_gib: float | None = None,
    cache: str = "warm",
    profile: bool = False,
    private: bool = False,
    study: str = "comparison",
    experiment: str | None = None,
) -> Results:
    """Check each variant, then time it against the first, in fresh processes. docs/api.md explains each argument.

    >>> compare({"sort": np.sort, "stable": stable_sort}, setup=lambda n: (np.random.rand(n),), cases=grid(n=[1000]))
    """
    options = Options(
        backward=backward,
        inference=inference,
        device=str(device),
        hpu_mode=hpu_mode,
        threads=threads,
        seed=seed,
        timeout=timeout,
        memory_gib=memory_gib,
        private=private,
        vary=vary,
        study=study,
        experiment=experiment,
        preset=preset,
        budget=budget,
        cache=cache,
        profile=profile,
    )
    request = validate(variants, setup, cases, op, reference, check, metrics, edge_cases, options)
    load_warning.warn_if_busy(max(request.thread_counts), options.device, options.preset)
    stopwatch = _Stopwatch()
    with _packed(request) as (job, runner), progress(request.experiment, timing_stage.least_seconds(job)) as show:
        reuse = attempt.begin(request, job)
        timing_stage.start_interpreters(job, runner)
        checked = check_stage.run(job, runner, _part_of_bar(show, 0, _CHECKING_SHARE), reuse.observer)
        measurement = reuse.stored_measurement(checked)
        if measurement is None:
            timed = timing_stage.run(checked, runner, _part_of_bar(show, _CHECKING_SHARE, 1), stopwatch.start)
            measurement = stopwatch.stamped(timed)
        measurement = reuse.described(measurement)
    tables = storing.tables(request, checked, measurement)
    reuse.keep(tables)
    return Results(tables)


@interruptible
def check(
    variants: Mapping[str, Function | Variant],
    *,
    setup: Function | None = None,
    cases: Iterable[Case] | None = None,
    op: Op | None = None,
    reference: Function | None = None,
    check: str | Function | None = None,
    metrics: Mapping[str, Function] | None = None,
    edge_cases: Mapping[str, Any] | None = None,
    vary: bool | str | Sequence[str] = True,
    backward: bool = False,
    inference: bool = False,
    device: "str | torch.device" = "cpu",
    hpu_mode: str = "eager",
    threads: int | Sequence[int] | None = None,
    seed: int = 0,
    timeout: float = 60,
    memory_gib: float | None = None,
    private: bool = False,
    study: str = "comparison",
    experiment: str | None = None,
) -> Results:
    """Check each variant as `compare` does, and time nothing. The arguments mean what they do there.

    >>> check({"mine": my_softmax}, op=ops.safe_softmax).assert_correct("mine")
    """
    if check is False:
        raise UsageError("check=False would leave opstudy.check nothing to do; for times alone, use compare")
    options = Options(
        backward=backward,
        inference=inference,
        device=str(device),
        hpu_mode=hpu_mode,
        threads=threads,
        seed=seed,
        timeout=timeout,
        memory_gib=memory_gib,
        private=private,
        vary=vary,
        study=study,
        experiment=experiment,
    )
    request = validate(variants, setup, cases, op, reference, check, metrics, edge_cases, options)
    stopwatch = _Stopwatch()
    with _packed(request) as (job, runner), progress(request.experiment) as show:
        checked = check_stage.run(job, runner, show)
    return Results(storing.tables(request, checked, stopwatch.stamped(rows.without_times(checked))))


@contextlib.contextmanager
def _packed(request: Request) -> Iterator[tuple[Job, Runner]]:
    """Yield the job for a request, and the runner of its processes. Leaving removes their temporary files."""
    with naming_a_full_disk(), tempfile.TemporaryFile() as data, repository.checked_out(request.variants) as revisions:
        job = packing.pack(request, revisions, data)
        with Runner(job, data) as runner:
            yield job, runner


def _part_of_bar(show: Callable[[float], None], start: float, end: float) -> Callable[[float], None]:
    return lambda fraction: show(start + fraction * (end - start))


class _Stopwatch:
    def __init__(self) -> None:
        self.start = time.monotonic()
        self._date = datetime.now(timezone.utc).isoformat(timespec="seconds")

    def stamped(self, measurement: Measurement) -> Measurement:
        """Add to a measurement when it started, and how long it took."""
        times = {"started": self._date, "elapsed_seconds": round(time.monotonic() - self.start, 1)}
        return replace(measurement, provenance=measurement.provenance | times)
