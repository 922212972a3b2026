"""What the operations share."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from opstudy.errors import UsageError, require_choice
from opstudy.spec import as_label

FLOATS = ("float32", "bfloat16", "float16", "float64")


def parse_shape(shape: str | tuple[int, ...]) -> tuple[int, ...]:
    shape = as_label(shape)
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*)*", str(shape)):
        raise UsageError(f"a shape is positive whole numbers joined by x, such as 64x512, not {shape!r}")
    return tuple(map(int, re.split("[x×]", str(shape))))


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    return getattr(torch, as_label(dtype))


def footprint(bytes_per_element: int, dtypes: tuple[str, ...] = FLOATS, **choices: list[str]) -> Callable[..., float]:
    """For cases with a shape, and perhaps a dtype and a dim. The bytes cover the reference and the temporaries.

    `choices` are the values that other keys may take. A bad case is refused here, before any worker starts.
    """

    def needed(shape: str, dtype: str = "float32", dim: int = -1, **others: Any) -> float:
        sizes = parse_shape(shape)
        require_choice("dtype", as_label(dtype), dtypes)
        for key in choices.keys() & others.keys():
            require_choice(key, others[key], choices[key])
        if not -len(sizes) <= dim < len(sizes):
            raise UsageError(f"shape {shape} has no dim {dim}")
        return math.prod(sizes) * bytes_per_element

    return needed


def awkward(*shape: int) -> torch.Tensor:
    """Ties, infinities and NaN, in bulk: a kernel may hand small inputs to the stock op, and so pass their checks."""
    values = torch.tensor([-math.inf, -2, -1, 0, 1, 2] * 5 + [math.inf, math.nan])
    return values[torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))]
