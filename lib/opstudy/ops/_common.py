"""What the operations share: reading a case, estimating its memory, and building awkward inputs."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from opstudy.errors import UsageError, require_choice
from opstudy.spec import as_label

FLOATS = ("float32", "bfloat16", "float16", "float64")


def parse_shape(shape: str | tuple[int, ...]) -> tuple[int, ...]:
    """Return the sizes in a shape such as "64x512"."""
    label = as_label(shape)
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*)*", str(label)):
        raise UsageError(f"a shape is positive whole numbers joined by x, such as 64x512, not {label!r}")
    return tuple(int(size) for size in re.split("[x×]", str(label)))


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    return getattr(torch, as_label(dtype))


def footprint(
    bytes_per_element: int, dtypes: tuple[str, ...] = FLOATS, default_dim: int = -1, **choices: list[str]
) -> Callable[..., float]:
    """Return an `Op.footprint` for cases that have a shape, and perhaps a dtype and a dim.

    `bytes_per_element` covers the reference and the temporaries. `choices` are the values that a case's other keys may
    take. The function also refuses a bad case, so that this happens before any worker starts.
    """

    def bytes_needed(shape: str, dtype: str = "float32", dim: int = default_dim, **other_keys: Any) -> float:
        sizes = parse_shape(shape)
        require_choice("dtype", as_label(dtype), dtypes)
        for key, value in other_keys.items():
            if key in choices:
                require_choice(key, value, choices[key])
        if not -len(sizes) <= dim < len(sizes):
            raise UsageError(f"shape {shape} has no dim {dim}; choose a dim from {-len(sizes)} to {len(sizes) - 1}")
        return math.prod(sizes) * bytes_per_element

    return bytes_needed


def awkward(*shape: int) -> torch.Tensor:
    """Return a tensor full of ties, infinities and NaN.

    It is for large edge cases: a kernel may hand small inputs to the stock op, and so pass the checks on those.
    """
    values = torch.tensor([-math.inf, -2, -1, 0, 1, 2] * 5 + [math.inf, math.nan])
    picks = torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))
    return values[picks]
