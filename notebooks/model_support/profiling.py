"""Profile a step inside a worker, and turn the workers' readings into shares with intervals."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch.autograd import DeviceType

import opstudy
from model_support.swapping import Call, Function, rerouted
from opstudy import layouts

FUSED = "fused attention"
OUT_OF_REACH = "out of reach"
OTHER = "everything else"

_STEPS = 3
_LABEL = "opstudy call "
_ATTENTION = re.compile(r"attention|transformer_encoder_layer", re.IGNORECASE)
_SOFTMAX_OR_CUMMAX = re.compile(r"aten::_?(safe_|masked_)?(softmax|cummax)")
_BACKWARD = "autograd::engine::evaluate_function"


def profile(step: Function, model: torch.nn.Module, inputs: Any) -> dict[str, Any]:
    """A probe: each operator's own time, by its input shapes and its part, and the step's other layouts."""
    calls: list[Call] = []

    def labelled(call: Call, stock: Function) -> Function:
        def run(x: torch.Tensor, dim: int) -> Any:
            calls.append(call)
            with torch.profiler.record_function(f"{_LABEL}{len(calls) - 1}"):
                return stock(x, dim)

        return run

    with rerouted(labelled):
        step(model, inputs)
        with torch.profiler.profile(record_shapes=True) as profiler:
            for _ in range(_STEPS):
                step(model, inputs)
    on_host = all(weight.is_cpu for weight in model.parameters())
    events = [event for event in profiler.events() if event.device_type == DeviceType.CPU]

    totals: dict[tuple[str, str, str, Call | None], list[float]] = {}
    for event, call in _with_calls(events, calls):
        microseconds = event.self_cpu_time_total if on_host else event.self_device_time_total
        if microseconds > 0 and not event.name.startswith(_LABEL):
            part = call.operation if call else _part(event)
            totals.setdefault((_operator(event), _inputs(event), part, call), []).append(microseconds)
    rows = [
        {"operator": operator, "inputs": inputs, "part": part, "seconds": sum(times) / 1e6 / _STEPS}
        | {"call": json.dumps(call) if call else ""}
        for (operator, inputs, part, call), times in totals.items()
    ]
    return {"operators": rows, "layouts": [*map(vars, layouts.conversions({"model": model, "inputs": inputs}))]}


def operators_of(results: opstudy.Results) -> pd.DataFrame:
    """A row for each worker, operator and shape, with its `share` of the time that all the operators took there."""
    (step,) = results.summary.itertuples()
    if step.status not in ("ok", "not checked"):
        raise RuntimeError(f"the model's step could not be profiled ({step.status}): {step.message}")
    rows = pd.DataFrame(
        [row | {"worker": each.worker} for each in results.readings.itertuples() for row in each.probe_operators]
    )
    if rows.empty:
        raise RuntimeError("the profiler recorded no operator's time on this device")
    return rows.assign(share=rows.seconds / rows.groupby("worker").seconds.transform("sum"))


def in_other_layouts(results: opstudy.Results, step: Function) -> dict[str, opstudy.Variant]:
    """The step with each conversion that the profile's worker found, since the notebook never builds the model."""
    found = [layouts.Conversion(**each) for each in results.readings.probe_layouts.iloc[0]]
    return {each.name: layouts.converted(opstudy.Variant(step), ["model", "inputs"], [each]) for each in found}


def shares(operators: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each group's `share`, largest first, with its 95% interval across the workers."""
    by_worker = operators.groupby([*by, "worker"]).share.sum().unstack("worker")
    intervals = [opstudy.interval(values).clip(upper=1).tolist() for values in by_worker.to_numpy()]
    found = pd.DataFrame(intervals, by_worker.index, ["share", "share_low", "share_high"], dtype=float)
    return found.sort_values("share", ascending=False).reset_index()


def calls_in(operators: pd.DataFrame) -> pd.DataFrame:
    """A row for each kind of call that can be swapped, with the fields of its `Call` and its share, largest first."""
    found = shares(operators[operators.call != ""], ["call"])
    calls = pd.DataFrame(map(json.loads, found.pop("call")), columns=list(Call._fields))
    return calls.join(found)


def _with_calls(events: list[Any], calls: list[Call]) -> Iterator[tuple[Any, Call | None]]:
    """Each event, and the call that it belongs to. A backward operator has the sequence number of its forward one."""

    def forward_call(event: Any) -> Call | None:
        label = next((each.name for each in _lineage(event) if each.name.startswith(_LABEL)), None)
        return calls[int(label.removeprefix(_LABEL))] if label else None

    differentiated = {
        event.sequence_nr: call
        for event in events
        if event.sequence_nr >= 0 and (call := forward_call(event)) and call.backward
    }
    for event in events:
        node = next((each for each in _lineage(event) if each.name.startswith(_BACKWARD)), None)
        yield event, forward_call(event) or (differentiated.get(node.sequence_nr) if node else None)


def _lineage(event: Any) -> Iterator[Any]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _part(event: Any) -> str:
    # Only operators count: a model's own labels may say "attention" too.
    names = [each.name for each in _lineage(event) if "::" in each.name]
    if any(map(_ATTENTION.search, names)):
        return FUSED
    return OUT_OF_REACH if any(map(_SOFTMAX_OR_CUMMAX.match, names)) else OTHER


def _operator(event: Any) -> str:
    return event.name.removeprefix("aten::").removeprefix(f"{_BACKWARD}: ")


def _inputs(event: Any) -> str:
    shapes = [shape for shape in event.input_shapes or [] if shape and isinstance(shape[0], int)]
    return ", ".join("×".join(map(str, shape)) for shape in shapes)
