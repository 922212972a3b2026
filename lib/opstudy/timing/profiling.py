"""Ask torch's profiler which operators a call runs, and what they allocate."""

from collections.abc import Callable
from typing import Any

from opstudy.calling.calls import Call
from opstudy.job import Row
from opstudy.system import clock
from opstudy.system.devices import Device

OUTSIDE = "(outside operators)"
_LABEL = "opstudy call"
_MOST_CALLS = 20
_LEAST_CALLS = 3
_SECONDS = 0.02
_ALLOCATORS = ("aten::empty", "aten::empty_like", "aten::empty_strided", "aten::resize_")


def operators(call: Call, device: Device, announce: Callable[[], None]) -> list[Row]:
    """A row for each operator, for one call. Time and memory are its own, without those of the operators inside it."""
    import torch

    def run(position: int) -> None:
        announce()
        arguments = call.arguments(position % len(call.argument_sets))
        with call.mode(), torch.profiler.record_function(_LABEL):
            output = call.function(*arguments)
            device.synchronize()
            del output

    run(0)
    count = 0
    with torch.profiler.profile(profile_memory=True) as profiler:
        deadline = clock.now() + _SECONDS
        while count < _LEAST_CALLS or (count < _MOST_CALLS and clock.now() < deadline):
            run(count := count + 1)

    place = "device" if device.is_accelerator else "cpu"
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
    spans = [event.time_range for event in events if event.name == _LABEL]
    rows: dict[str, Row] = {}
    for event in events:
        # By time and not by parent, since a backward pass may run on another thread.
        if any(span.start <= event.time_range.start <= span.end for span in spans):
            owner = _owner(event)
            name = OUTSIDE if owner.name == _LABEL else owner.name
            row = rows.setdefault(name, {"operator": name, "calls": 0.0, "seconds": 0.0, "allocated_bytes": 0.0})
            row["calls"] += (owner is event) / count
            row["seconds"] += getattr(event, f"self_{place}_time_total") / 1e6 / count
            row["allocated_bytes"] += max(0, getattr(event, f"self_{place}_memory_usage")) / count
    total = sum(row["seconds"] for row in rows.values())
    found = [row | {"share": row["seconds"] / total if total else None} for row in rows.values()]
    return sorted(found, key=lambda row: -row["seconds"])


def _owner(event: Any) -> Any:
    """An allocation belongs to the operator that asked for it."""
    while event.name in _ALLOCATORS and event.cpu_parent and event.cpu_parent.name != _LABEL:
        event = event.cpu_parent
    return event
