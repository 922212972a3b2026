"""Build a model, and run one step of it."""

import importlib.util
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from opstudy import UsageError

Inputs = list[Any] | dict[str, Any]  # positional arguments, or keywords


def require_builder(name: str) -> None:
    """Raise UsageError if a builder's name leads nowhere. Nothing is imported, since that might open a device."""
    if not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+(\.\w+)*", name):
        raise UsageError(f"builder must name a module and a function, such as my_models:build, not {name!r}")
    package = re.split("[.:]", name)[0]
    if not importlib.util.find_spec(package):
        raise UsageError(f"builder: there is no module {package} in this folder or on Python's path")


def arguments_from(builder: Callable[[], Any] | str) -> tuple[nn.Module, Inputs]:
    """Return a step's arguments. The builder is a function that returns a module and its inputs, or is its name."""
    build = pkgutil.resolve_name(builder) if isinstance(builder, str) else builder
    built = build()
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise UsageError("the builder must return two things, an nn.Module and its inputs: `return model, (x, mask)`")
    model, inputs = built
    return model.eval(), _as_inputs(inputs)


def _as_inputs(inputs: Any) -> Inputs:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if type(inputs) is tuple:  # a named tuple, such as a PackedSequence, is one argument
        return list(inputs)
    return [inputs]


def forward(model: nn.Module, inputs: Inputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def without_gradients(model: nn.Module, inputs: Inputs) -> Any:
    with torch.no_grad():
        return forward(model, inputs)
