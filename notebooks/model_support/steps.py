"""Build a model, and run one step of it."""

import dataclasses
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opstudy import UsageError


def require_builder(name: str) -> None:
    """Refuse a name that leads nowhere. The module is not imported, since that might open a device.

    >>> require_builder("my_models:build")
    """
    if not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+(\.\w+)*", name):
        raise UsageError(f"builder names a module and a function, such as my_models:build, not {name!r}")
    package = re.split("[.:]", name)[0]
    if not importlib.util.find_spec(package):
        raise UsageError(f"builder: there is no module {package} in this folder or on Python's path")


def arguments_from(builder: Callable[[], Any] | str) -> tuple[nn.Module, tuple, dict[str, Any]]:
    """The arguments of a step, from a function that returns a module and its inputs, or from that function's name.

    >>> forward(*arguments_from(lambda: (nn.ReLU(), torch.ones(2))))
    [tensor([1., 1.])]
    """
    built = (pkgutil.resolve_name(builder) if isinstance(builder, str) else builder)()
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise UsageError("the builder must return two things, an nn.Module and its inputs: `return model, (x, mask)`")
    module, inputs = built
    if isinstance(inputs, Mapping):
        return module.eval(), (), dict(inputs)
    return module.eval(), inputs if type(inputs) is tuple else (inputs,), {}


def forward(module: nn.Module, inputs: tuple, keywords: dict[str, Any]) -> list[Tensor]:
    """A step of inference. It returns every tensor in the output, to be checked.

    >>> forward(nn.ReLU(), (torch.ones(2),), {})
    [tensor([1., 1.])]
    """
    with torch.no_grad():
        return _output_tensors(module(*inputs, **keywords))


def forward_and_backward(module: nn.Module, inputs: tuple, keywords: dict[str, Any]) -> list[Tensor]:
    """The same, and then the gradients of the parameters, which are timed but not returned.

    >>> forward_and_backward(nn.PReLU(), (torch.ones(2),), {})
    [tensor([1., 1.])]
    """
    outputs = _output_tensors(module(*inputs, **keywords))
    losses = [output.square().mean() for output in outputs if output.requires_grad]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not losses or not parameters:
        raise UsageError("backward=true needs an output that depends on a trainable parameter")
    torch.autograd.grad(losses, parameters, allow_unused=True)
    return [output.detach() for output in outputs]


def _output_tensors(output: Any) -> list[Tensor]:
    if not (tensors := _tensors(output)):
        raise UsageError(f"the model returned a {type(output).__name__} with no tensor in it to check")
    return tensors


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
