"""Seeded inputs for the oracle."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

SIZES = [1, 2, 3, 5, 8, 17, 31, 32, 33, 64, 65, 97, 130]  # on both sides of the rewrites' block sizes
SMALL_SIZES = [1, 2, 3, 4, 5, 7]
VALUES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda x: x,
    "scale 1e-4": lambda x: x * 1e-4,
    "scale 1e-2": lambda x: x * 1e-2,
    "scale 30": lambda x: x * 30,
    "scale 1e3": lambda x: x * 1e3,
    "shift 200": lambda x: x + 200,
    "shift -200": lambda x: x - 200,
    "positive": np.abs,
    "negative": lambda x: -np.abs(x),
    "ties": lambda x: np.round(x * 2) / 2,
    "zeros": lambda x: np.where(x > 0.5, x, 0.0) * (np.indices(x.shape)[0] % 3 > 0),
}
KINDS = [*VALUES, "mixed"]  # in a mixed input, each argument has a kind of its own
LAYOUTS = ["contiguous", "transposed", "gaps"]


class Draw:
    """The parts of one input. The same number gives the same parts."""

    def __init__(self, number: int) -> None:
        self.random = np.random.default_rng(number)
        self.kind = KINDS[number % len(KINDS)]
        self.layout = LAYOUTS[number // len(KINDS) % len(LAYOUTS)]

    def choice(self, options: Sequence[Any]) -> Any:
        return options[self.random.integers(len(options))]

    def size(self, least: int = 1) -> int:
        return self.choice([size for size in SIZES if size >= least])

    def small(self, least: int = 1) -> int:
        return self.choice([size for size in SMALL_SIZES if size >= least])

    def batch(self) -> tuple[int, ...]:
        """Leading dims, for an operation that takes any number of them."""
        return self.choice([(self.small(),), (self.size(),), (self.small(), self.small())])

    def array(self, *shape: int, dtype: type = np.float64) -> np.ndarray:
        kind = self.choice(list(VALUES)) if self.kind == "mixed" else self.kind
        return self.arrange(VALUES[kind](self.random.standard_normal(shape)).astype(dtype))

    def integers(self, stop: int, *shape: int) -> np.ndarray:
        return self.arrange(self.random.integers(stop, size=shape))

    def arrange(self, values: np.ndarray) -> np.ndarray:
        if self.layout == "transposed":
            return np.asfortranarray(values)
        if self.layout == "gaps":
            return np.repeat(values, 2, axis=-1)[..., 1::2]
        return values

    def tensor(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        values = torch.from_numpy(self.array(*shape, dtype=np.float32))
        # A plain cast would close the gaps.
        return torch.empty_strided(values.shape, values.stride(), dtype=dtype).copy_(values)

    def tensors(self, count: int, *shape: int, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
        return tuple(self.tensor(*shape, dtype=dtype) for _ in range(count))

    def indices(self, stop: int, *shape: int) -> torch.Tensor:
        return torch.from_numpy(self.integers(stop, *shape))

    def trained(self, module: torch.nn.Module) -> torch.nn.Module:
        """Give the module random weights and buffers, as training would."""
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                values = torch.from_numpy(self.random.standard_normal(tuple(tensor.shape)))
                tensor.copy_(values.abs() if name.endswith("var") else values)
        return module
