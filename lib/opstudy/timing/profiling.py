"""Ask torch's profiler which operators a call runs, and what they allocate."""

from collections.abc import Callable
from typing import Any

from opstudy.calling.calls import Call
from opstudy.records import OperatorTime
from opstudy.system import clock
from opstudy.system.devices import Device

OUTSIDE = "(outside operators)"
_LABEL = "opstudy call"
_MOST_CALLS = 20
_LEAST_CALLS = 3
_SECONDS = 0.02
_ALLOCATORS = ("aten::empty", "aten::empty_like", "aten::empty_strided", "aten::resize_")


def operators(call: Call, device: Device, announce: Callable[[], None]) -> list[OperatorTime]:
    """Return what each operator costs in one call, the costliest first."""
    events, call_count = _record(call, device, announce)
    by_operator: dict[str, list[Any]] = {}
    for event in events:
        name = _owner(event).name
        by_operator.setdefault(OUTSIDE if name == _LABEL else name, []).append(event)

    place = "device" if device.is_accelerator else "cpu"

    def seconds_in(events: list[Any]) -> float:
        return sum(getattr(event, f"self_{place}_time_total") for event in events) / 1e6 / call_count

    def bytes_in(events: list[Any]) -> float:
        return sum(max(0, getattr(event, f"self_{place}_memory_usage")) for event in events) / call_count

    total_seconds = seconds_in(events)
    times = [
        OperatorTime(
            operator=name,
            calls=sum(_owner(event) is event for event in operator_events) / call_count,
            seconds=seconds_in(operator_events),
            allocated_bytes=bytes_in(operator_events),
            share=seconds_in(operator_events) / total_seconds if total_seconds else None,
        )
        for name, operator_events in by_operator.items()
    ]
    return sorted(times, key=lambda time: -time.seconds)


def _record(call: Call, device: Device, announce: Callable[[], None]) -> tuple[list[Any], int]:
    """Call a variant under the profiler. Return the events that fell inside the calls, and the number of calls."""
    import torch

    def run(number: int) -> None:
        announce()
        arguments = call.arguments(number % len(call.argument_sets))
        with call.mode(), torch.profiler.record_function(_LABEL):
            output = call.function(*arguments)
            device.synchronize()
            del output

    run(0)
    count = 0
    with torch.profiler.profile(profile_memory=True) as profiler:
        deadline = clock.now() + _SECONDS
        while count < _LEAST_CALLS or (count < _MOST_CALLS and clock.now() < deadline):
            count += 1
            run(count)

    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
    spans = [event.time_range for event in events if event.name == _LABEL]
    # By time and not by parent, since a backward pass may run on another thread.
    inside = [event for event in events if any(span.start <= event.time_range.start <= span.end for span in spans)]
    return inside, count


def _owner(event: Any) -> Any:
    """Return the event that this one counts toward. An allocation belongs to the operator that asked for it."""
    while event.name in _ALLOCATORS and event.cpu_parent and event.cpu_parent.name != _LABEL:
        event = event.cpu_parent
    return event
