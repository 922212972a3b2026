"""How a variant is called: on which arguments, on which device, and in which mode."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.sending import annotations
from opstudy.spec import Function, Pool
from opstudy.system.devices import Device

Mode = Callable[[], contextlib.AbstractContextManager]


@dataclass
class Call:
    """A variant that is ready to be called on one case."""

    function: Function
    argument_sets: list[tuple]  # of successive calls
    fresh_arguments: Callable[[tuple], tuple] | None = (
        None  # untimed: makes the arguments of a call that changes something
    )
    mode: Mode = contextlib.nullcontext  # untimed: entered around the calls
    users_function: Any = None  # the user's function or module, which `function` wraps
    mutates: bool = False
    was_prepared: bool = False  # the user's function is what a prepare step returned
    # Observing its first call sets these two.
    changed_by_every_call: set[trees.Path] | None = None
    undo: Callable[[], None] = lambda: None  # puts that back as it was

    def arguments(self, position: int = 0) -> tuple:
        arguments = self.argument_sets[position]
        return self.fresh_arguments(arguments) if self.fresh_arguments else arguments

    def run(self, arguments: tuple) -> Any:
        with self.mode():
            return self.function(*arguments)


def argument_sets(arguments: tuple) -> list[tuple]:
    """Return the arguments of successive calls. There is one set, unless a Pool is among the arguments."""
    pool_sizes = [len(argument) for argument in arguments if isinstance(argument, Pool)]
    if not pool_sizes:
        return [arguments]
    streams = [itertools.cycle(argument if isinstance(argument, Pool) else [argument]) for argument in arguments]
    return list(itertools.islice(zip(*streams, strict=False), max(pool_sizes)))


def first_arguments(arguments: tuple) -> tuple:
    """Return the arguments of the first call, with each Pool replaced by its first value."""
    return tuple(argument[0] if isinstance(argument, Pool) else argument for argument in arguments)


def with_pools(arguments: tuple, like: tuple) -> tuple:
    """Return the arguments of one call as setup would give them, with a Pool wherever `like` has one."""
    return tuple(Pool([new]) if isinstance(old, Pool) else new for old, new in zip(like, arguments, strict=True))


def argument_name(function: Any, position: int) -> str:
    with contextlib.suppress(TypeError, ValueError, IndexError):  # a built-in has no signature
        signature = annotations.signature(getattr(function, "forward", function))
        parameter = list(signature.parameters.values())[position]
        if parameter.kind < parameter.VAR_POSITIONAL:
            return parameter.name
    return f"argument {position + 1}"


def seed(value: int, device: Device) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(value)
    np.random.seed(value)
    torch = sys.modules.get("torch")
    if torch and device.is_accelerator:
        torch.manual_seed(value)
    elif torch:  # seeding every kind of device takes 300 times as long as the CPU alone
        torch.default_generator.manual_seed(value)


def move_module(function: Function, device: Device) -> None:
    """If a function is a module, or a module's method, move that module to the device."""
    module: Any = getattr(function, "__self__", function)
    if device.is_accelerator and arrays.is_module(module):
        module.to(device.kind)


def on_device(arguments: tuple, device: Device) -> tuple:
    """Return the arguments on the device. An accelerator gets a copy, since the reference keeps the originals."""
    if not device.is_accelerator:
        return arguments
    # An optimizer counts its steps on the host, unless loading its state moves them.
    steps = {id(leaf) for path, leaf in trees.flatten(arguments).items() if path[-1:] == ("step",) and "state" in path}

    def place(leaf: Any) -> Any:
        if not arrays.is_tensor(leaf) or id(leaf) in steps:
            return leaf
        if arrays.is_sparse(leaf) or leaf.is_nested:
            return leaf.to(device.kind)
        return device.place(leaf)

    moved = trees.rebuilt(arguments, place)
    for node in trees.walk(moved):
        if arrays.is_instance(node.value, "torch.optim", "Optimizer"):
            node.value.load_state_dict(node.value.state_dict())
    return moved


def with_autocast(function: Function, device: str, dtype: str) -> Function:
    """Wrap a function in autocast. Each call enters it anew, or it would keep the weights that it has cast."""
    import torch

    precision = getattr(torch, dtype)

    def under_autocast(*arguments: Any) -> Any:
        with torch.autocast(device, precision):
            return function(*arguments)

    return under_autocast


def inference_mode() -> contextlib.AbstractContextManager:
    torch = sys.modules.get("torch")
    return torch.inference_mode() if torch else contextlib.nullcontext()


def is_asynchronous(output: Any) -> bool:
    """Return whether an output says that its values arrive later, as JAX's arrays do."""
    return any(hasattr(leaf, "block_until_ready") for leaf in trees.leaves(output))


def wait_for(output: Any) -> Any:
    """Wait until an asynchronous output has its values, and return it."""
    for leaf in trees.leaves(output):
        if hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()
    return output


def waiting(function: Function) -> Function:
    """Wrap a function with an asynchronous output, so that each call waits for its values."""
    return lambda *arguments: wait_for(function(*arguments))
