"""Time the variants of one built case, together with the control."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opstudy.calling.calls import Call
from opstudy.calling.case import BuiltCase
from opstudy.records import Method, Outcome
from opstudy.spec import CONTROL, Preset
from opstudy.timing import caches, in_turn, memory, pages
from opstudy.timing.disturbances import DisturbanceWatch, Rounds
from opstudy.timing.timer import SLOW_CALL, Timer


@dataclass(frozen=True)
class CaseTimes:
    rounds: Rounds
    failures: dict[str, Outcome]  # the variants that raised
    call_seconds: dict[str, float]  # each variant's fastest call
    rounds_seconds: dict[str, float]  # what each variant's rounds would take in a later pass


def time_case(
    case: BuiltCase,
    methods: Mapping[str, Method],
    other_inputs: list[tuple],
    preset: Preset,
    known_call_seconds: Mapping[str, float],
    shuffler: random.Random,
    disturbances: DisturbanceWatch,
) -> CaseTimes:
    """Time the variants that have these methods, after their first calls. `known_call_seconds` is from earlier."""
    names = list(methods)
    calls = {name: _call(case, name, methods[name], other_inputs) for name in names}
    if any(method.counts_garbage for method in methods.values()):
        memory.collect_whole_heap_from_now_on()
    baseline = case.job.baseline
    variant_of = {name: name for name in names}  # by the name under which it is timed
    is_baseline_slow = known_call_seconds.get(baseline, 0) >= SLOW_CALL
    if baseline in names and (preset.least_rounds > 1 or not is_baseline_slow):  # a slow one has a control in one pass
        variant_of[CONTROL] = baseline
    timer = Timer(
        calls={name: calls[variant] for name, variant in variant_of.items()},
        preset=preset,
        device=case.device,
        announce=lambda name: case.announce("call", variant_of[name]),
        evict=evictor(case),
        after_block=lambda name: case.record_changed_settings(variant_of[name]),
        methods={name: methods[variant] for name, variant in variant_of.items()},
    )
    for name in names:
        timer.warm_up(name, case.first_calls[name].seconds, known_call_seconds.get(name))
    if CONTROL in variant_of:  # it makes the baseline's own call, which is warm by now
        timer.call_seconds[CONTROL] = timer.call_seconds[baseline]
    rounds = disturbances.run_rounds(timer, shuffler)
    for name in timer.leaking():
        case.changed_state.setdefault(variant_of[name], "the memory that is held between calls")
    later_preset = case.job.preset.for_pass(1)
    return CaseTimes(
        rounds=rounds,
        failures={variant_of[name]: outcome for name, outcome in timer.failures.items()},
        call_seconds={name: timer.call_seconds[name] for name in names},
        rounds_seconds={name: timer.cost(name, later_preset) for name in names},
    )


def _call(case: BuiltCase, name: str, method: Method, other_inputs: list[tuple]) -> Call:
    call = in_turn.call_on(case, name, other_inputs)
    return pages.paying(call) if method.pays_for_pages else call


def evictor(case: BuiltCase) -> Callable[[], object] | None:
    """Return the function that empties the caches before each call, if the job asks for cold caches."""
    if case.job.cache == "cold":
        return caches.evictor(case.device, case.has_tensors)
    return None
