"""Refuse bad arguments before anything is measured, with a message that names the cause."""

import inspect
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any, Literal

import numpy as np

from opstudy.errors import UsageError, require_choice, require_flag, require_whole_number
from opstudy.job import Task
from opstudy.request import Options, Request
from opstudy.sending import annotations
from opstudy.spec import (
    CACHES,
    CONTROL,
    PRESETS,
    RULES,
    VARIATIONS,
    Case,
    EdgeCase,
    Function,
    Op,
    Variant,
    as_label,
    limited,
    require_within_limit,
)
from opstudy.system import devices, files, machine, privacy

CheckRule = str | Function | Literal[False]


def validate(
    variants: Mapping[str, Function | Variant],
    setup: Function | None,
    cases: Iterable[Case] | None,
    op: Op | None,
    reference: Function | None,
    check: CheckRule | None,
    metrics: Mapping[str, Function] | None,
    edge_cases: Mapping[str, Any] | None,
    options: Options,
) -> Request:
    """Return the request that these arguments of `compare` make, or raise UsageError."""
    privacy.require_effective_marks()
    thread_counts = _thread_counts(options)
    _check_options(options)
    if op is not None and not isinstance(op, Op):
        raise UsageError(f"op must be one of opstudy.ops, such as opstudy.ops.safe_softmax, not {op!r}")
    named_variants = _named_variants(variants, op, options)
    if op:
        if cases is None and setup is None:
            cases = op.cases
        setup = setup or op.setup
        reference = reference or op.reference
    check = _check_rule(check, op)
    variations = _variations(options.vary)
    if check is False:
        reference, edge_cases, variations = None, {}, ()
    _require_function("setup", setup)
    _require_function("reference", reference)
    setup = setup or _no_arguments
    metrics = _metrics(metrics)
    named_edge_cases = _edge_cases(edge_cases, op, options.backward, reference)
    tasks = _case_tasks([{}] if cases is None else limited("cases", cases), setup, thread_counts, options)
    _check_amount_of_work(len(named_variants), len(tasks) + len(named_edge_cases))

    card_bytes = devices.require(options.device, options.hpu_mode)
    memory_budget = machine.memory_budget(options.preset, options.memory_gib, card_bytes)
    if op and setup is op.setup:
        require_fit(op, [task.case for task in tasks if task.case is not None], memory_budget)
    default_name = op.name if op else "comparison"
    return Request(
        experiment=privacy.label(str(options.experiment or default_name)),
        variants=named_variants,
        setup=setup,
        cases=tasks,
        edge_cases=named_edge_cases,
        reference=reference,
        check=check,
        metrics=metrics,
        op=op,
        options=options,
        thread_counts=thread_counts,
        memory_budget=memory_budget,
        variations=variations,
        is_private=bool(options.private or privacy.private_values()),  # any data may follow from a private parameter
    )


def check_settings(preset: str, threads: int, seed: int, cache: str = "warm") -> None:
    """Refuse a bad value among the settings that a `Study` shares with its experiments."""
    require_choice("preset", preset, PRESETS)
    require_choice("cache", cache, CACHES)
    require_whole_number("threads", threads, most=1024)
    require_whole_number("seed", seed, least=0, most=2**32 - 1)


def require_fit(op: Op, cases: Iterable[Case], budget: float) -> None:
    """Refuse a case that the operation does not take, or that needs more memory than the budget."""
    if not op.footprint:
        return
    for case in cases:
        needed = op.footprint(**case)
        if needed > budget:
            shown = ", ".join(f"{key}={value}" for key, value in case.items())
            raise UsageError(
                f"{op.name} at {shown} needs about {needed / 2**30:,.1f} GiB, over the memory budget of "
                f"{budget / 2**30:.3g} GiB; choose a smaller size or raise memory_gib"
            )


def _thread_counts(options: Options) -> list[int]:
    threads: Any = machine.default_threads() if options.threads is None else options.threads
    counts = list(threads) if options.sweeps_threads else [threads]
    for count in counts:
        check_settings(options.preset, count, options.seed, options.cache)
    if not counts or len(set(counts)) < len(counts):
        raise UsageError(f"threads must be a count, or a list of different counts, not {threads!r}")
    return counts


def _check_options(options: Options) -> None:
    files.require_name("study", options.study)
    for flag in ("backward", "inference", "profile", "private"):
        require_flag(flag, getattr(options, flag))
    if options.backward and options.inference:
        raise UsageError("inference=True records no graph, so it cannot go with backward=True")
    _require_seconds("timeout", options.timeout)
    if options.budget is not None:
        _require_seconds("budget", options.budget)
        if not PRESETS[options.preset].more_workers:
            raise UsageError(
                f"budget= buys more workers, which the {options.preset} preset does not take: use quick or full"
            )


def _require_seconds(name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise UsageError(f"{name} must be a positive number of seconds, not {seconds!r}")


def _require_function(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise UsageError(f"{name} must be a function, not {type(function).__name__}")


def _check_rule(check: CheckRule | None, op: Op | None) -> CheckRule:
    if check is None:
        check = op.check if op else "scaled"
    if check is not False and not callable(check):
        require_choice("check", check, RULES)
    return check


def _variations(vary: object) -> tuple[str, ...]:
    """Return the kinds that `vary=` asks for: all, none, those that it names, or all but those that follow "not"."""
    if isinstance(vary, bool):
        return tuple(VARIATIONS) if vary else ()
    choices = [vary] if isinstance(vary, str) else vary
    if not isinstance(choices, list | tuple) or not all(isinstance(choice, str) for choice in choices):
        raise UsageError(f'vary must be True, False, a text such as "not large", or a list of those, not {vary!r}')
    unwanted = [choice.removeprefix("not ") for choice in choices if choice.startswith("not ")]
    wanted = [choice for choice in choices if not choice.startswith("not ")]
    for kind in (*wanted, *unwanted):
        require_choice("kind of variation", kind, VARIATIONS)
    if unwanted and not wanted:
        wanted = list(VARIATIONS)
    return tuple(kind for kind in VARIATIONS if kind in wanted and kind not in unwanted)


def _metrics(metrics: Mapping[str, Function] | None) -> dict[str, Function]:
    if metrics is None:
        return {}
    is_valid = isinstance(metrics, Mapping) and all(
        isinstance(name, str) and callable(metrics[name]) for name in metrics
    )
    if not is_valid:
        raise UsageError('metrics must be a dict of names and functions of (actual, expected), such as {"cosine": f}')
    return dict(metrics)


def _check_amount_of_work(variant_count: int, task_count: int) -> None:
    require_within_limit("variants", variant_count)
    require_within_limit("rows", task_count * variant_count)
    if not task_count:
        raise UsageError("there is nothing to measure: cases is empty")


def _no_arguments() -> tuple:
    return ()


def _named_variants(variants: Mapping[str, Function | Variant], op: Op | None, options: Options) -> dict[str, Variant]:
    """Return the operation's rivals followed by the user's variants, under the names that they are stored by."""
    if not isinstance(variants, Mapping) or not (variants or op):
        raise UsageError('variants must be a dict of names and functions, such as {"mine": my_function}')
    named = dict(op.variants) if op else {}
    for name, variant in variants.items():
        named[name] = _as_variant(name, variant)
        _warn_if_redefined(name, named[name])
    if not named:
        raise UsageError('there is nothing to compare: give variants, such as {"mine": my_function}')
    named = {privacy.label(name): variant for name, variant in named.items()}
    for name, variant in named.items():
        if options.sweeps_threads and "OMP_NUM_THREADS" in variant.env:
            raise UsageError(f"variant {name!r} sets OMP_NUM_THREADS, so its thread count cannot be swept")
    return named


def _as_variant(name: object, given: Function | Variant) -> Variant:
    if not isinstance(name, str) or not name.strip() or name == CONTROL:
        raise UsageError(f"{name!r} cannot name a variant")
    if not callable(given) and not isinstance(given, Variant):
        raise UsageError(f"variant {name!r} must be a function or a Variant, not {type(given).__name__}")
    variant = given if isinstance(given, Variant) else Variant(given)
    for device in variant.devices:
        kind, _ = devices.parse(device)
        require_choice("kind of device", device, [kind])
    return variant


def _warn_if_redefined(name: str, variant: Variant) -> None:
    """Warn if a function is outdated. In a notebook, a dict keeps the old one after its cell is edited and run."""
    for function in (variant.function, getattr(variant.prepare, "compiles", variant.prepare)):
        if isinstance(function, FunctionType):
            latest = inspect.unwrap(function.__globals__.get(function.__qualname__, function))
            if isinstance(latest, FunctionType) and latest.__code__ != inspect.unwrap(function).__code__:
                message = f"variant {name!r} is an earlier {function.__name__} than the one now defined"
                warnings.warn(f"{message}. To measure the new one, build the dict of variants again", stacklevel=6)


def _case_tasks(cases: Iterable[Case], setup: Function, thread_counts: list[int], options: Options) -> list[Task]:
    """Return a task for each case and thread count. A task's name is its case's labels, as JSON."""
    tasks: dict[str, Task] = {}
    for given in cases:
        if not isinstance(given, Mapping):
            raise UsageError(f"cases must be a list of dicts, as opstudy.grid(...) gives; found {given!r}")
        case = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
        labels = _labels(case)
        _require_call(f"setup cannot take the case {case}", setup, (), case)
        if options.sweeps_threads and "threads" in case:
            raise UsageError("a list of thread counts adds the key threads to each case, so no case can have its own")
        for count in thread_counts:
            if options.sweeps_threads:
                labels["threads"] = count
            name = json.dumps(labels, ensure_ascii=False)
            if name in tasks:
                raise UsageError(f"the case {case} is given twice")
            tasks[name] = Task(name, count, case)
    return list(tasks.values())


def _labels(case: Case) -> dict[str, Any]:
    labels = {}
    for key, value in case.items():
        label = as_label(value)
        if not isinstance(label, bool | int | float | str | None):
            kinds = "a number, string, boolean, dtype or None, or a tuple of those"
            raise UsageError(f"case value {key}={label!r} must be {kinds}")
        labels[privacy.label(key)] = privacy.label(label)
    return labels


def _edge_cases(
    given: Mapping[str, Any] | None, op: Op | None, backward: bool, reference: Function | None
) -> dict[str, EdgeCase]:
    """Return the operation's edge cases and the user's. An empty dict asks for none at all."""
    if given is not None and not isinstance(given, Mapping):
        raise UsageError('edge_cases must be a dict of names and arguments, such as {"empty": (torch.ones(0),)}')
    edge_cases: dict[str, EdgeCase] = {}
    if op and (given is None or given):
        edge_cases |= _as_edge_cases(op.edge_cases, backward=False)
        if backward:  # an operation lists apart the edge cases that have a gradient
            edge_cases |= _as_edge_cases(op.gradient_cases, backward=True)
    edge_cases |= _as_edge_cases(given or {}, backward)
    for name, edge_case in edge_cases.items():
        if edge_case.check is not None and not callable(edge_case.check):
            require_choice("check", edge_case.check, RULES)
        arguments = edge_case.arguments
        if reference and not callable(arguments):
            arguments = arguments if type(arguments) is tuple else (arguments,)
            _require_call(f"the reference cannot take the edge case {name!r}", reference, arguments, {})
    return {privacy.label(name): edge_case for name, edge_case in edge_cases.items()}


def _as_edge_cases(given: Mapping[str, Any], backward: bool) -> dict[str, EdgeCase]:
    edge_cases = {}
    for name, value in given.items():
        edge_case = value if isinstance(value, EdgeCase) else EdgeCase(value)
        if edge_case.backward is None:
            edge_case = replace(edge_case, backward=backward)
        edge_cases[str(name)] = edge_case
    return edge_cases


def _require_call(complaint: str, function: Function, arguments: tuple, keywords: Mapping[str, Any]) -> None:
    try:
        annotations.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UsageError(f"{complaint}: {error}") from None
    except ValueError:  # a built-in without a signature
        pass
