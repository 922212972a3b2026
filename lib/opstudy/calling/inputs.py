"""Build the arguments of one case, and refuse those that the device cannot be trusted with."""

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opstudy.calling import arrays, calls, gradients, trees
from opstudy.errors import UsageError
from opstudy.job import Announce, Job, SourceTree, Task
from opstudy.spec import EdgeCase
from opstudy.system.devices import HOST, Device


@dataclass(frozen=True)
class Context:
    """What holds for every case in one process."""

    job: Job
    device: Device
    announce: Announce
    tree: SourceTree | None = None  # the files of the revision that it runs against, if any


@dataclass(frozen=True)
class Style:
    """How the variants and the reference are called on one case or edge case."""

    backward: bool
    upstream: Any  # the gradient that flows in, if an edge case gives one
    mode: calls.Mode
    # A variation may give other strides to the arguments, once they are on the device, or to the upstream gradient.
    lay_out: Callable[[tuple], tuple] = lambda arguments: arguments
    upstream_layout: trees.Change | None = None

    @classmethod
    def of(cls, job: Job, edge_case: EdgeCase | None) -> "Style":
        backward = bool(edge_case.backward) if edge_case else job.backward
        upstream = edge_case.upstream if edge_case else None
        if job.in_inference and not backward:
            return cls(backward, upstream, calls.inference_mode)
        return cls(backward, upstream, contextlib.nullcontext)

    @property
    def copy_arguments(self) -> Callable[[tuple], tuple]:
        """The function that copies the arguments for a call that changes them."""
        return gradients.copied if self.backward else trees.copied

    def as_arguments(self, returned: Any) -> tuple:
        """Return what a setup or a prepare step returned as a tuple of arguments."""
        arguments = returned if type(returned) is tuple else (returned,)
        return gradients.require_gradients(arguments) if self.backward else arguments


def set_up(context: Context, task: Task, edge_case: EdgeCase | None, seed: int) -> tuple:
    """Return the arguments of a case, from the user's setup, or those of an edge case."""
    context.announce("setup")
    calls.seed(seed, context.device)
    if edge_case is None:
        setup = pickle.loads(context.job.setup)
        returned = setup(**(task.case or {}))
    elif callable(edge_case.arguments):
        returned = edge_case.arguments()
    else:
        returned = edge_case.arguments
    return Style.of(context.job, edge_case).as_arguments(returned)


def tensors_in(values: Any) -> list[Any]:
    """Return the tensors among some arguments or outputs, without those that modules hold."""
    return [leaf for leaf in trees.leaves(values, callable) if arrays.is_tensor(leaf)]


def refuse_other_devices(tensors: list[Any], what: str, device: Device) -> None:
    """Raise UsageError for a tensor on another device. Nothing would wait for it, so only the launch would be timed."""
    for tensor in tensors:
        kind = tensor.device.type
        if kind not in (HOST, "meta", device.kind):
            raise UsageError(f"{what} is on {kind}, but the device is {device.kind}: give device={kind!r}")
        if kind == device.kind and device.index is not None and tensor.device.index not in (None, device.index):
            card = str(tensor.device)
            raise UsageError(f"{what} is on {card}, but the device is {kind}:{device.index}: give device={card!r}")


def narrowing_note(tensors: list[Any], device: Device) -> str:
    """Return a note if the device cuts 64-bit integers to 32 bits, and they survive that.

    Raise NotImplementedError if it would silently change any value.
    """
    note = ""
    for tensor in tensors:
        if device.narrows(tensor.dtype):
            narrowing = f"{device.kind} does not hold {arrays.dtype_name(tensor)} in 64 bits"
            if tensor.is_floating_point() or not tensor.equal(tensor.int().long()):
                raise NotImplementedError(narrowing)
            note = f" ({narrowing}, but these values fit in 32)"
    return note
