"""`compare`: refuse bad input, plan the work, and gather what the workers report."""

import contextlib
import functools
import inspect
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from types import FunctionType
from typing import IO, TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

import numpy as np

from opstudy import reuse, store
from opstudy.analysis.frame import HOST_IS_THE_LIMIT
from opstudy.calling import settings
from opstudy.checking.tolerances import RULES
from opstudy.errors import UsageError, require_choice, require_flag, require_whole_number
from opstudy.job import Job, Task
from opstudy.results import Results
from opstudy.reuse import digest
from opstudy.sending import bulk
from opstudy.sending.pickling import pack, pack_variant
from opstudy.show import snippets
from opstudy.spec import (
    CACHES,
    CONTROL,
    PRESETS,
    Case,
    EdgeCase,
    Function,
    Op,
    Variant,
    as_label,
    limited,
    require_within_limit,
)
from opstudy.stages import supervisor
from opstudy.stages.record import Record
from opstudy.system import devices, files, machine, observe, privacy
from opstudy.system.progress import progress, say, say_privately
from opstudy.workers import process

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")
_MOST_FAILURES_TOLD = 10


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """An interrupt then shows the user's own line, and not the library's frames."""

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
@observe.paused()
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
    threads = machine.default_threads() if threads is None else threads
    is_sweep = isinstance(threads, list | tuple | range)
    counts: list[Any] = list(threads) if isinstance(threads, list | tuple | range) else [threads]
    for count in counts:
        check_settings(preset, count, seed, cache)
    if not counts or len(set(counts)) < len(counts):
        raise UsageError(f"threads must be a count, or a list of different counts, not {threads!r}")
    files.require_name("study", study)
    device = str(device)
    for name, flag in {"backward": backward, "inference": inference, "profile": profile, "private": private}.items():
        require_flag(name, flag)
    if backward and inference:
        raise UsageError("inference=True records no graph, so it cannot go with backward=True")
    for name, seconds in {"timeout": timeout, "budget": 1 if budget is None else budget}.items():
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise UsageError(f"{name} must be a positive number of seconds, not {seconds!r}")
    if budget and not PRESETS[preset].more_workers:
        raise UsageError(f"budget= buys more workers, which the {preset} preset does not take: use quick or full")
    if op is not None and not isinstance(op, Op):
        raise UsageError(f"op must be one of opstudy.ops, such as opstudy.ops.safe_softmax, not {op!r}")
    named = _named_variants(variants, op)
    if op:
        cases = op.cases if cases is None and setup is None else cases
        setup, reference = setup or op.setup, reference or op.reference
    if check is None:
        check = op.check if op else "scaled"
    if check is False:
        reference, edge_cases = None, {}
    elif not callable(check):
        require_choice("check", check, RULES)
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in metrics.items()):
        raise UsageError('metrics must be a dict of names and functions of (actual, expected), such as {"cosine": f}')
    for name, function in {"setup": setup, "reference": reference}.items():
        if function is not None and not callable(function):
            raise UsageError(f"{name} must be a function, not {type(function).__name__}")
    setup = setup or _no_arguments
    edges = _edge_cases(edge_cases, op, backward, reference)
    tasks = _case_tasks([{}] if cases is None else limited("cases", cases), setup, counts, is_sweep)
    require_within_limit("variants", len(named))
    require_within_limit("rows", (len(tasks) + len(edges)) * len(named))
    if not tasks and not edges:
        raise UsageError("there is nothing to measure: cases is empty")
    if is_sweep and (fixed := [name for name, variant in named.items() if "OMP_NUM_THREADS" in variant.env]):
        raise UsageError(f"variant {fixed[0]!r} sets OMP_NUM_THREADS, so its thread count cannot be swept")
    device_memory = devices.require(device, hpu_mode)
    memory_budget = machine.memory_budget(preset, memory_gib, device_memory)
    if op and setup is op.setup:
        require_fit(op, [task.case for task in tasks if task.case is not None], memory_budget)

    experiment = privacy.label(str(experiment or (op.name if op else "comparison")))
    private = bool(private or privacy.private_values())  # any data may follow from a private parameter
    with process.naming_a_full_disk(), tempfile.TemporaryFile() as data:
        writer = bulk.Writer(data)
        send = functools.partial(pack, data=writer)
        tasks += [Task(name, max(counts), edge_case=send(edge, f"edge case {name!r}")) for name, edge in edges.items()]
        job = Job(
            variants={name: pack_variant(name, variant, send) for name, variant in named.items()},
            tasks=tasks,
            setup=send(setup, "setup"),
            reference=send(reference, "the reference") if reference else None,
            check=send(check, "the check"),
            metrics={name: send(metric, f"the metric {name!r}") for name, metric in metrics.items()},
            modes=settings.callers_modes(),
            backward=backward,
            reads_all_input=op.reads_all_input if op else True,
            preset=PRESETS[preset],
            device=device,
            environment=devices.environment(device, hpu_mode),
            seed=seed,
            timeout=timeout,
            memory_budget=memory_budget,
            budget=budget,
            cache=cache,
            inference=bool(inference),
            profile=bool(profile),
            shared_data=writer.shared,
        )
        texts: list[str] = []
        options = [counts, device_memory, private]
        parts = _digest(job, named, [setup, edges], [reference, check, metrics], options, texts)
        rows, facts = reuse.find(experiment, parts)
        if rows is None:
            rows, measured = _measure(replace(job, named=digest.paths_among(texts)), data, experiment, parts)
            rows, facts = _withheld(rows) if private else rows, facts | measured
    facts |= {
        "operation": op.name if op else experiment,
        "variants": [
            {
                "name": name,
                "paste": privacy.scrub_code(variant.paste or snippets.paste(variant)),
                "advice": variant.advice,
                "tolerance": variant.tolerance,
                "revision": job.variants[name].revision,
            }
            for name, variant in named.items()
        ],
        "check": check if isinstance(check, str) else "custom" if check else "none",
        "preset": preset,
        "threads": counts if is_sweep else threads,
    }
    tables = store.build_tables(study, experiment, rows, facts)
    reuse.keep(tables, facts)
    return Results(tables)


def _digest(
    job: Job, variants: Mapping[str, Variant], inputs: object, checks: object, settings: object, texts: list[str]
) -> reuse.Parts:
    """A job's functions are hashed as they were given, since their pickles differ from one process to the next."""
    bare = replace(job, variants={}, tasks=[], setup=b"", reference=None, check=b"", metrics={}, shared_data=())
    given = [replace(variant, paste="", advice="", python=None) for variant in variants.values()]
    packed = {
        name: replace(variant, function=b"", prepare=None, memory=None, probe=None)
        for name, variant in job.variants.items()
    }
    parts = {
        "its variants": [given, packed],
        "its inputs": [inputs, [task for task in job.tasks if not task.edge_case]],
        "its checks": checks,
        "its settings": [bare, settings],
    }
    surroundings = {
        "the machine": machine.identity() | {"variables": {}, "versions": sys.version},
        "the installed packages": digest.installed(filter(None, (variant.python for variant in packed.values()))),
        "the working folder": str(Path.cwd()),
        "opstudy’s code": digest.library_digest(),
    }
    digests = {part: digest.digest(value, texts) for part, value in parts.items()}
    return digests | {part: digest.digest(value, []) for part, value in surroundings.items()}


def _measure(job: Job, data: IO[bytes], experiment: str, parts: reuse.Parts) -> tuple[reuse.Rows, reuse.Facts]:
    """The rows of each table, and the provenance."""
    started, clock = datetime.now(timezone.utc), time.monotonic()
    with progress(experiment, supervisor.least_seconds(job)) as show_progress:
        record, job, crowded = supervisor.run(job, data, show_progress, _still_open)
    facts = _design(job) | {
        "has_reference": job.reference is not None,
        "backward": job.backward,
        "inference": job.inference,
        "modes": job.modes,
        "cache": job.cache,
        "seed": privacy.label(job.seed),
        "timeout": job.timeout,
        "budget": job.budget,
        "memory_budget": job.memory_budget,
        "isolated_for_thread_pools": crowded,
        "isolated_for_state": {name: variant.changes for name, variant in job.variants.items() if variant.changes},
        "started": started.isoformat(timespec="seconds"),
        "elapsed_seconds": round(time.monotonic() - clock, 1),
        "git_commit": machine.git_commit(),
        "machine": machine.identity(),
        "processes": record.processes,
        "readings": record.readings,
        **reuse.describe(parts, record.usage, job),
    }
    return {table: getattr(record, table) for table in ("samples", "outcomes", "checks", "profile")}, facts


def _design(job: Job) -> reuse.Facts:
    """The provenance that intervals depend on."""
    return {
        "cases": [task.name for task in job.tasks if not task.edge_case],
        "workers": job.preset.workers,
        "more_workers": job.preset.more_workers,
        "device": job.device,
        "virtual_machine": machine.is_virtual(),
    }


def _still_open(record: Record, job: Job) -> set[str]:
    """After the first stage. With a budget, every interval that more workers can narrow counts."""
    facts = _design(job) | {"variants": [{"name": name} for name in job.variants]}
    tables = store.build_tables("first", "stage", {"samples": record.samples, "outcomes": record.outcomes}, facts)
    rows = Results(tables).experiments[0].rows
    cases = set(rows.case[rows.can_narrow if job.budget else rows.is_open])
    if job.budget and not cases and rows.speedup_low.lt(rows.speedup_high).any():
        reason = rows.reason_withheld.max() or f"{HOST_IS_THE_LIMIT}: use threads=1, or pinned cores"
        say(f"The budget was not spent: {reason}.")
    return cases


def _withheld(rows: reuse.Rows) -> reuse.Rows:
    """The user still learns why a variant failed, where nothing is stored."""
    failed = [row for row in rows["checks"] + rows["outcomes"] if row["status"] in ("wrong", "error", "crashed")]
    for variant, message in list({row["variant"]: row["message"] for row in failed}.items())[:_MOST_FAILURES_TOLD]:
        say_privately(f"{variant}: {message}")
    return rows | {table: list(map(privacy.withhold_data, rows[table])) for table in ("outcomes", "checks")}


def check_settings(preset: str, threads: int, seed: int, cache: str = "warm") -> None:
    require_choice("preset", preset, PRESETS)
    require_choice("cache", cache, CACHES)
    require_whole_number("threads", threads, most=1024)
    require_whole_number("seed", seed, least=0, most=2**32 - 1)


def require_fit(op: Op, cases: Iterable[Case], budget: float) -> None:
    for case in cases:
        if op.footprint and (needed := op.footprint(**case)) > budget:
            shown = ", ".join(f"{key}={value}" for key, value in case.items())
            raise UsageError(
                f"{op.name} at {shown} needs about {needed / 2**30:,.1f} GiB, over the memory budget of "
                f"{budget / 2**30:.3g} GiB; choose a smaller size or raise memory_gib"
            )


def _no_arguments() -> tuple:
    return ()


def _named_variants(variants: Mapping[str, Function | Variant], op: Op | None) -> dict[str, Variant]:
    if not isinstance(variants, Mapping) or not (variants or op):
        raise UsageError('variants must be a dict of names and functions, such as {"mine": my_function}')
    named = dict(op.variants) if op else {}
    for name, variant in variants.items():
        if not isinstance(name, str) or not name.strip() or name == CONTROL:
            raise UsageError(f"{name!r} cannot name a variant")
        if not callable(variant) and not isinstance(variant, Variant):
            raise UsageError(f"variant {name!r} must be a function or a Variant, not {type(variant).__name__}")
        named[name] = variant if isinstance(variant, Variant) else Variant(variant)
        for kind in named[name].devices:
            require_choice("kind of device", kind, [devices.parse(kind)[0]])
        _warn_if_redefined(name, named[name])
    if not named:
        raise UsageError('there is nothing to compare: give variants, such as {"mine": my_function}')
    return {privacy.label(name): variant for name, variant in named.items()}


def _warn_if_redefined(name: str, variant: Variant) -> None:
    """In a notebook, a dict of variants keeps the old function after the cell that defines it is edited and run."""
    for function in (variant.function, getattr(variant.prepare, "compiles", variant.prepare)):
        if isinstance(function, FunctionType):
            latest = inspect.unwrap(function.__globals__.get(function.__qualname__, function))
            if isinstance(latest, FunctionType) and latest.__code__ != inspect.unwrap(function).__code__:
                message = f"variant {name!r} is an earlier {function.__name__} than the one now defined"
                warnings.warn(f"{message}. To measure the new one, build the dict of variants again", stacklevel=6)


def _case_tasks(cases: Iterable[Case], setup: Function, counts: list[Any], is_sweep: bool) -> list[Task]:
    tasks: dict[str, Task] = {}
    for given in cases:
        if not isinstance(given, Mapping):
            raise UsageError(f"cases must be a list of dicts, as opstudy.grid(...) gives; found {given!r}")
        case = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
        labels = {key: as_label(value) for key, value in case.items()}
        for key, value in labels.items():
            if not isinstance(value, bool | int | float | str | None):
                kinds = "a number, string, boolean, dtype or None, or a tuple of those"
                raise UsageError(f"case value {key}={value!r} must be {kinds}")
        _require_call(f"setup cannot take the case {case}", setup, (), case)
        if is_sweep and "threads" in case:
            raise UsageError("a list of thread counts adds the key threads to each case, so no case can have its own")
        labels = {privacy.label(key): privacy.label(value) for key, value in labels.items()}
        for count in counts:
            name = json.dumps(labels | {"threads": count} if is_sweep else labels, ensure_ascii=False)
            if name in tasks:
                raise UsageError(f"the case {case} is given twice")
            tasks[name] = Task(name, count, case)
    return list(tasks.values())


def _edge_cases(
    given: Mapping[str, Any] | None, op: Op | None, backward: bool, reference: Function | None
) -> dict[str, EdgeCase]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError('edge_cases must be a dict of names and arguments, such as {"empty": (torch.ones(0),)}')
    edge_cases: dict[str, EdgeCase] = {}
    if op and (given is None or given):  # {} asks for none
        # An operation says which of its own edge cases have a gradient.
        edge_cases |= _as_edge_cases(op.edge_cases, False) | _as_edge_cases(op.gradient_cases if backward else {}, True)
    edge_cases |= _as_edge_cases(given or {}, backward)
    for name, edge_case in edge_cases.items():
        if edge_case.check is not None and not callable(edge_case.check):
            require_choice("check", edge_case.check, RULES)
        if reference and not callable(arguments := edge_case.arguments):
            arguments = arguments if type(arguments) is tuple else (arguments,)
            _require_call(f"the reference cannot take the edge case {name!r}", reference, arguments, {})
    return {privacy.label(name): edge_case for name, edge_case in edge_cases.items()}


def _as_edge_cases(given: Mapping[str, Any], backward: bool) -> dict[str, EdgeCase]:
    edge_cases = {str(name): each if isinstance(each, EdgeCase) else EdgeCase(each) for name, each in given.items()}
    return {
        name: replace(each, backward=backward) if each.backward is None else each for name, each in edge_cases.items()
    }


def _require_call(complaint: str, function: Function, arguments: tuple, keywords: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UsageError(f"{complaint}: {error}") from None
    except ValueError:  # a built-in without a signature
        pass
