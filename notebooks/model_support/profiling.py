"""Profile a step inside a worker, and turn the workers' readings into shares with intervals."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch.autograd import DeviceType

import opstudy
from model_support.swapping import Call, Function, rerouted
from opstudy import layouts

# The parts of a step, besides the softmax and cummax that can be swapped.
FUSED = "fused attention"
OUT_OF_REACH = "out of reach"
OTHER = "everything else"

_PROFILED_STEPS = 3
_LABEL = "opstudy call "  # the profiler's name for a rerouted call starts so, and ends in its number
_ATTENTION = re.compile(r"attention|transformer_encoder_layer", re.IGNORECASE)
_SOFTMAX_OR_CUMMAX = re.compile(r"aten::_?(safe_|masked_)?(softmax|cummax)")
_BACKWARD = "autograd::engine::evaluate_function"


@dataclass(frozen=True)
class _Operator:
    """What the profiler's events have in common when their times are added up in one row."""

    name: str
    input_shapes: str
    part: str
    call: Call | None  # the swappable call that it belongs to


def profile(step: Function, model: torch.nn.Module, inputs: Any) -> dict[str, Any]:
    """Return each operator's self time, by input shapes and part, and the step's other layouts. It is a probe."""
    events, calls = _record(step, model, inputs)
    on_host = all(weight.is_cpu for weight in model.parameters())

    microseconds_by_operator: dict[_Operator, float] = defaultdict(float)
    for event, call in _with_calls(events, calls):
        microseconds = event.self_cpu_time_total if on_host else event.self_device_time_total
        if microseconds > 0 and not event.name.startswith(_LABEL):
            part = call.operation if call else _part(event)
            microseconds_by_operator[_Operator(_short_name(event), _input_shapes(event), part, call)] += microseconds

    rows = [
        {
            "operator": operator.name,
            "inputs": operator.input_shapes,
            "part": operator.part,
            "seconds": microseconds / 1e6 / _PROFILED_STEPS,
            "call": json.dumps(operator.call) if operator.call else "",
        }
        for operator, microseconds in microseconds_by_operator.items()
    ]
    conversions = layouts.conversions({"model": model, "inputs": inputs})
    return {"operators": rows, "layouts": [vars(conversion) for conversion in conversions]}


def _record(step: Function, model: torch.nn.Module, inputs: Any) -> tuple[list[Any], list[Call]]:
    """Run the step under the profiler. Return its events, and the rerouted calls in the order of their labels."""
    calls: list[Call] = []

    def labelled(call: Call, stock: Function) -> Function:
        def run(x: torch.Tensor, dim: int) -> Any:
            label = f"{_LABEL}{len(calls)}"
            calls.append(call)
            with torch.profiler.record_function(label):
                return stock(x, dim)

        return run

    with rerouted(labelled):
        step(model, inputs)  # to warm up
        with torch.profiler.profile(record_shapes=True) as profiler:
            for _ in range(_PROFILED_STEPS):
                step(model, inputs)
    return [event for event in profiler.events() if event.device_type == DeviceType.CPU], calls


def _with_calls(events: list[Any], calls: list[Call]) -> Iterator[tuple[Any, Call | None]]:
    """Yield each event with the call that it belongs to, or with None."""
    # A backward operator has the sequence number of its forward one.
    calls_by_sequence_number = {}
    for event in events:
        call = _forward_call(event, calls)
        if call and call.backward and event.sequence_nr >= 0:
            calls_by_sequence_number[event.sequence_nr] = call

    for event in events:
        call = _forward_call(event, calls)
        backward_node = _enclosing(event, _BACKWARD)
        if call is None and backward_node is not None:
            call = calls_by_sequence_number.get(backward_node.sequence_nr)
        yield event, call


def _forward_call(event: Any, calls: list[Call]) -> Call | None:
    label = _enclosing(event, _LABEL)
    if label is None:
        return None
    return calls[int(label.name.removeprefix(_LABEL))]


def _enclosing(event: Any, prefix: str) -> Any:
    """Return the event itself or its nearest ancestor whose name has this prefix, or None."""
    for ancestor in _self_and_ancestors(event):
        if ancestor.name.startswith(prefix):
            return ancestor
    return None


def _self_and_ancestors(event: Any) -> Iterator[Any]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _part(event: Any) -> str:
    """Return the part of the step for an event that belongs to no swappable call."""
    # Only operators count, since a model's labels may say "attention" too.
    names = [ancestor.name for ancestor in _self_and_ancestors(event) if "::" in ancestor.name]
    if any(_ATTENTION.search(name) for name in names):
        return FUSED
    if any(_SOFTMAX_OR_CUMMAX.match(name) for name in names):
        return OUT_OF_REACH
    return OTHER


def _short_name(event: Any) -> str:
    return event.name.removeprefix("aten::").removeprefix(f"{_BACKWARD}: ")


def _input_shapes(event: Any) -> str:
    shapes = [shape for shape in event.input_shapes or [] if shape and isinstance(shape[0], int)]
    return ", ".join("×".join(map(str, shape)) for shape in shapes)


# The rest runs in the notebook, on what the workers' probes returned.


def operators_of(results: opstudy.Results) -> pd.DataFrame:
    """Return a row for each worker, operator and shape, with its `share` of all the operators' time in that worker."""
    (step,) = results.summary.itertuples()
    if step.status not in ("ok", "not checked"):
        raise RuntimeError(f"the model's step could not be profiled ({step.status}): {step.message}")
    rows = []
    for reading in results.readings.dropna(subset="probe_operators").itertuples():
        rows += [row | {"worker": reading.worker} for row in reading.probe_operators]
    if not rows:
        raise RuntimeError("the profiler recorded no operator's time on this device")
    operators = pd.DataFrame(rows)
    return operators.assign(share=operators.seconds / operators.groupby("worker").seconds.transform("sum"))


def in_other_layouts(results: opstudy.Results, step: Function) -> dict[str, opstudy.Variant]:
    """Return a variant of the step for each conversion to another layout.

    The conversions come from the profile's worker, since the notebook never builds the model.
    """
    variants = {}
    for fields in results.readings.probe_layouts.dropna().iloc[0]:
        conversion = layouts.Conversion(**fields)
        variants[conversion.name] = layouts.converted(opstudy.Variant(step), ["model", "inputs"], [conversion])
    return variants


def shares(operators: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return each group's `share`, largest first, with its 95% interval across the workers."""
    by_worker = operators.groupby([*by, "worker"]).share.sum().unstack("worker")
    intervals = [opstudy.interval(values).clip(upper=1).tolist() for values in by_worker.to_numpy()]
    table = pd.DataFrame(intervals, by_worker.index, ["share", "share_low", "share_high"], dtype=float)
    return table.sort_values("share", ascending=False).reset_index()


def calls_in(operators: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each kind of swappable call, largest first, with the fields of its `Call` and its share."""
    call_shares = shares(operators[operators.call != ""], ["call"])
    calls = pd.DataFrame(map(json.loads, call_shares.call), columns=list(Call._fields))
    return calls.join(call_shares.drop(columns="call"))
