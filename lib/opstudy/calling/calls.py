"""How a variant is called: on which arguments, and in which mode."""

import contextlib
import inspect
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.spec import Function, Pool
from opstudy.system.devices import Device


@dataclass
class Call:
    function: Function
    argument_sets: list[tuple]
    fresh: Callable[[tuple], tuple] | None = None  # untimed: gives the arguments of a call that changes something
    mode: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext  # untimed: around the calls
    own: Any = None  # the user's function or module, which `function` wraps
    mutates: bool = False
    was_prepared: bool = False  # `own` is what a prepare step returned
    # From its first call:
    lasting: set[trees.Path] | None = None  # what each call changes further
    undo: Callable[[], None] = lambda: None  # puts that back as it was

    def arguments(self, position: int = 0) -> tuple:
        return self.fresh(self.argument_sets[position]) if self.fresh else self.argument_sets[position]

    def run(self, arguments: tuple) -> Any:
        with self.mode():
            return self.function(*arguments)


def argument_sets(arguments: tuple) -> list[tuple]:
    """The arguments of successive calls: one set, unless there is a Pool among them."""
    count = max((len(argument) for argument in arguments if isinstance(argument, Pool)), default=1)
    return [tuple(a[call % len(a)] if isinstance(a, Pool) else a for a in arguments) for call in range(count)]


def argument_name(function: Any, position: int) -> str:
    with contextlib.suppress(TypeError, ValueError, IndexError):  # a built-in has no signature
        parameter = list(inspect.signature(getattr(function, "forward", function)).parameters.values())[position]
        if parameter.kind < parameter.VAR_POSITIONAL:
            return parameter.name
    return f"argument {position + 1}"


def seed(value: int, device: Device) -> None:
    random.seed(value)
    np.random.seed(value)
    if torch := sys.modules.get("torch"):  # seeding every kind of device takes 300 times as long as the CPU alone
        (torch if device.is_accelerator else torch.default_generator).manual_seed(value)


def placed(function: Function, device: Device) -> Function:
    """Move a module, or the one whose method this is, to the device in place."""
    if device.is_accelerator and arrays.is_module(module := getattr(function, "__self__", function)):
        module.to(device.kind)  # type: ignore[union-attr]
    return function


def on_device(arguments: tuple, device: Device) -> tuple:
    """A copy, since the reference keeps the originals."""
    if not device.is_accelerator:
        return arguments
    # An optimizer counts its steps on the host, unless loading its state moves them.
    steps = {id(leaf) for path, leaf in trees.flatten(arguments).items() if path[-1:] == ("step",) and "state" in path}

    def place(leaf: Any) -> Any:
        if not arrays.is_tensor(leaf) or id(leaf) in steps:
            return leaf
        return leaf.to(device.kind) if arrays.is_sparse(leaf) or leaf.is_nested else device.place(leaf)

    moved = trees.rebuilt(arguments, place)
    for node in trees.walk(moved):
        if arrays.is_instance(node.value, "torch.optim", "Optimizer"):
            node.value.load_state_dict(node.value.state_dict())
    return moved


def with_autocast(function: Function, device: str, dtype: str) -> Function:
    """Each call enters autocast anew, as each step does, or it would keep the weights that it has cast."""
    import torch

    precision = getattr(torch, dtype)

    def under_autocast(*arguments: Any) -> Any:
        with torch.autocast(device, precision):
            return function(*arguments)

    return under_autocast


def inference_mode() -> contextlib.AbstractContextManager:
    torch = sys.modules.get("torch")
    return torch.inference_mode() if torch else contextlib.nullcontext()


def waiting_for(output: Any, function: Function) -> Function | None:
    """The function, made to wait for its results, if they arrive after it returns and say so, as JAX's do."""
    if not any(hasattr(leaf, "block_until_ready") for leaf in trees.leaves(output)):
        return None

    def wait(result: Any) -> Any:
        for leaf in trees.leaves(result):
            getattr(leaf, "block_until_ready", int)()
        return result

    wait(output)
    return lambda *arguments: wait(function(*arguments))
