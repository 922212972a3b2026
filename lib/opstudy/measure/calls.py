"""How a variant is called: on which arguments, in which mode, and what counts as its result."""

import contextlib
import copy
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.measure import arrays, trees
from opstudy.measure.gradients import WithGradients
from opstudy.measure.pickling import strided_array
from opstudy.spec import Function
from opstudy.system.devices import Device

usual_mode = contextlib.nullcontext


@dataclass(frozen=True)
class Call:
    function: Function
    argument_sets: list[tuple]
    fresh: Callable[[tuple], tuple] | None = None  # untimed: copies the arguments for a variant that changes them
    mode: Callable[[], contextlib.AbstractContextManager] = usual_mode  # untimed: around the calls

    def arguments(self, position: int = 0) -> tuple:
        return self.fresh(self.argument_sets[position]) if self.fresh else self.argument_sets[position]

    def run(self, arguments: tuple) -> Any:
        with self.mode():
            return self.function(*arguments)

    def result(self, output: Any, arguments: tuple) -> Any:
        """What to check, after a call on the first arguments."""
        if not self.fresh or isinstance(output, WithGradients):
            return output
        return _result_in_place(output, self.arguments(), arguments)


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(value)


def module_of(function: Any) -> Any:
    """The module that a function is, or is a method of; None if there is none."""
    return next(filter(arrays.is_module, (function, getattr(function, "__self__", None))), None)


def placed(function: Function, device: Device) -> Function:
    """Move a module to the device, in place."""
    if device.is_accelerator and (module := module_of(function)) is not None:
        module.to(device.kind)
    return function


def converted(arguments: tuple, change_module: Callable[[Any], object], change: Callable[[Any], Any]) -> tuple:
    """The arguments in another dtype or on another device. Modules are copied, and optimizers follow them."""
    found = list(trees.leaves(arguments))
    has_optimizer = any(map(arrays.is_optimizer, found))
    holders = [
        x for x in found if arrays.is_module(x) or arrays.is_optimizer(x) or (has_optimizer and arrays.is_parameter(x))
    ]
    copies = dict(zip(map(id, holders), copied(tuple(holders)), strict=True))
    for module in filter(arrays.is_module, copies.values()):
        change_module(module)
    for optimizer in filter(arrays.is_optimizer, copies.values()):
        for parameter in arrays.parameters(optimizer):
            gradient, parameter.grad = parameter.grad, None
            parameter.data = change(parameter.data)
            parameter.grad = None if gradient is None else change(gradient)
        optimizer.load_state_dict(optimizer.state_dict())  # which casts and moves its state to suit the parameters
    return trees.map_leaves(lambda leaf: copies[id(leaf)] if id(leaf) in copies else change(leaf), arguments)


def with_autocast(function: Function, device: str, dtype: str) -> Function:
    """Each call enters autocast anew, as each step does, or it would keep the weights that it has cast."""
    import torch

    precision = getattr(torch, dtype)

    def under_autocast(*arguments: Any) -> Any:
        with torch.autocast(device, precision):
            return function(*arguments)

    return under_autocast


def copied(arguments: Any) -> Any:
    """A copy that keeps gradients, and what the arguments share, such as a model's parameters with its optimizer."""
    memo: dict[int, Any] = {}
    held = [each for leaf in trees.leaves(arguments) for each in [leaf, *arrays.parameters(leaf)]]
    for tensor in filter(arrays.is_tensor, held):
        if not tensor.is_leaf or arrays.is_sparse(tensor):  # deepcopy refuses these
            memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    for array in held:
        if type(array) is np.ndarray and not (array.flags.forc or array.dtype.hasobject):  # deepcopy closes its gaps
            memo[id(array)] = strided_array(array, array.strides)
    duplicate = copy.deepcopy(arguments, memo)
    for parameter in filter(arrays.is_parameter, held):
        if parameter.grad is not None:  # deepcopy leaves it behind, and an optimizer's step would then do nothing
            memo[id(parameter)].grad = parameter.grad.clone()
    return duplicate


def copied_for_backward(arguments: tuple) -> tuple:
    """Autograd refuses to change in place a tensor that starts the graph."""
    return arrays.map_tensors(lambda x: x.clone() if x.requires_grad else x, copied(arguments))


def _result_in_place(output: Any, before: tuple, after: tuple) -> Any:
    """What to check of a variant that changes its arguments.

    If it returns None, that is the arguments that it changed. Otherwise it is its output, and the parameters that it
    changed, so that a training step cannot pass on its loss alone.
    """
    changed = [
        new for old, new in zip(before, after, strict=True) if arrays.fingerprint(old) != arrays.fingerprint(new)
    ]
    held = [each for leaf in trees.leaves(tuple(changed)) for each in arrays.parameters(leaf) or [leaf]]
    distinct = list({id(each): each for each in held}.values())
    if updated := [each for each in distinct if arrays.is_parameter(each)]:
        return distinct if output is None else (output, updated)
    if output is not None or not after:
        return output
    if len(changed) > 1:
        return tuple(changed)
    result = (changed or after)[0]
    return arrays.parameters(result) or result


def inference_mode() -> contextlib.AbstractContextManager:
    torch = sys.modules.get("torch")
    return torch.inference_mode() if torch else contextlib.nullcontext()
