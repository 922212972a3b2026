"""What the operations share."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from opstudy.errors import UsageError, require_choice
from opstudy.spec import Function, Variant
from opstudy.system import compiling, devices

FLOATS = ("float32", "bfloat16", "float16", "float64")


def parse_shape(shape: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*)*", str(shape)):
        raise UsageError(f"a shape is positive whole numbers joined by x, such as 64x512, not {shape!r}")
    return tuple(map(int, re.split("[x×]", str(shape))))


def footprint(bytes_per_element: int, dtypes: tuple[str, ...] = FLOATS) -> Callable[..., float]:
    """For cases with a shape, and perhaps a dtype and a dim. The bytes cover the reference and the temporaries."""

    def needed(shape: str, dtype: str = "float32", dim: int = -1, **_: Any) -> float:
        sizes = parse_shape(shape)
        require_choice("dtype", dtype, dtypes)
        if not -len(sizes) <= dim < len(sizes):
            raise UsageError(f"shape {shape} has no dim {dim}")
        return math.prod(sizes) * bytes_per_element

    return needed


def awkward(*shape: int) -> torch.Tensor:
    """Ties, infinities and NaN, in bulk: a kernel may hand small inputs to the stock op, and so pass their checks."""
    values = torch.tensor([-math.inf, -2, -1, 0, 1, 2] * 5 + [math.inf, math.nan])
    return values[torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))]


def pasted_whole(function: Function, memory: Callable[..., float] | None = None) -> Variant:
    """A variant that takes more than a line to paste."""
    return Variant(function, memory=memory, paste=f"from torch import Tensor\n\n{inspect.getsource(function)}")


def kernel(function: Function, name: str, call: str, prepare: Function | None = None) -> Variant:
    """One of opstudy's kernels. Elsewhere than on a CPU they call the stock op, which has its own row."""
    paste = f"from opstudy.kernels import {name}\n{call}"
    return Variant(function, prepare=prepare, needs=["numba"], devices=[devices.HOST], paste=paste)


def compiled(function: Function, paste: str) -> dict[str, Variant]:
    return {"torch.compile": compiling.compiled(function, paste=paste)}
