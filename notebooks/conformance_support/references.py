"""The right answers, none by way of the operation that it checks. Repro scripts carry them, so they use torch alone.

They get float64 or integer tensors on the CPU. Autograd through them gives the right gradients.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Law = tuple[list[int], float, float, list[float], list[float]]


def expected_softmax(x: Tensor, dim: int) -> Tensor:
    if not x.numel():
        return x.clone()
    exp = (x - x.detach().amax(dim, keepdim=True)).exp()
    return exp / exp.sum(dim, keepdim=True)


def expected_safe_softmax(x: Tensor, dim: int) -> Tensor:
    masked = (x == -math.inf).all(dim, keepdim=True)
    return expected_softmax(x.masked_fill(masked, 0), dim).masked_fill(masked, 0)


def expected_log_softmax(x: Tensor, dim: int) -> Tensor:
    if not x.numel():
        return x.clone()
    shifted = x - x.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def picked(x: Tensor, dim: int, choose: Callable[[list], list[int]]) -> tuple[Tensor, Tensor]:
    """The values and indices that `choose` picks, in plain Python, from each line along dim."""
    if x.numel() <= 1:
        return x.clone(), torch.zeros(x.shape, dtype=torch.int64)
    moved = x.movedim(dim, -1)
    lines = moved.reshape(-1, moved.shape[-1])
    indices = torch.tensor([choose(line) for line in lines.tolist()])
    values = lines[torch.arange(len(lines))[:, None], indices]
    shape = (*moved.shape[:-1], -1)
    return values.reshape(shape).movedim(-1, dim), indices.reshape(shape).movedim(-1, dim)


def records(line: list, sign: int) -> list[int]:
    """Where the running maximum of sign * line stands. A tie takes the later index, and a NaN beats any number."""
    best, indices = 0, []
    for index, value in enumerate(line):
        if value != value or sign * value >= sign * line[best]:
            best = index
        indices.append(best)
    return indices


def ranking(line: list, descending: bool) -> list[int]:
    """A stable order, in which NaN is the largest."""
    keys = [(1, 0) if value != value else (0, value) for value in line]
    return sorted(range(len(line)), key=keys.__getitem__, reverse=descending)


def expected_cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return picked(x, dim, lambda line: records(line, 1))


def expected_cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return picked(x, dim, lambda line: records(line, -1))


def expected_cumsum(x: Tensor, dim: int) -> Tensor:
    sums, step = x.clone() if x.is_floating_point() else x.long(), 1
    while x.ndim and step < x.shape[dim]:
        earlier = sums.narrow(dim, 0, x.shape[dim] - step)
        sums, step = sums + torch.cat([torch.zeros_like(sums.narrow(dim, 0, step)), earlier], dim), 2 * step
    return sums


def expected_sort(x: Tensor, dim: int, descending: bool = False, stable: bool = False) -> tuple[Tensor, Tensor]:
    return picked(x, dim, lambda line: ranking(line, descending))


def expected_argsort(x: Tensor, dim: int, descending: bool = False, stable: bool = False) -> Tensor:
    return expected_sort(x, dim, descending)[1]


def expected_topk(x: Tensor, dim: int, k: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    return picked(x, dim, lambda line: ranking(line, largest)[:k])


def expected_index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.movedim(dim, 0)[index].movedim(0, dim)


def expected_bmm(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def expected_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    scores = expected_bmm(q, k.mT) / math.sqrt(q.shape[-1])
    if causal:
        mask = torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None]
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return expected_bmm(expected_safe_softmax(scores, -1), v)


def law(like: Tensor, low: float, high: float, points: list[float], cdf: Callable[[float], float]) -> Law:
    """A draw's shape, its range, and the share of it that lies below each of some points."""
    return list(like.shape), low, high, points, list(map(cdf, points))


def expected_rand(like: Tensor) -> Law:
    return law(like, 0, math.nextafter(1, 0), [i / 16 for i in range(1, 16)], lambda x: x)


def expected_fill_uniform(like: Tensor) -> Law:
    return law(like, 1, 2, [1 + i / 16 for i in range(1, 16)], lambda x: x - 1)


def expected_normal(like: Tensor) -> Law:
    return law(like, -9, 9, [i / 4 for i in range(-10, 11)], lambda x: math.erfc(-x / math.sqrt(2)) / 2)


def expected_fill_bernoulli(like: Tensor) -> Law:
    return law(like, 0, 1, [0.5], lambda x: 0.75)


def expected_randint(like: Tensor) -> Law:
    return law(like, 0, 9, [i + 0.5 for i in range(9)], lambda x: (x + 0.5) / 10)


def check_draws(draws: tuple[Tensor, ...], expected: Law) -> None:
    """Two draws, and two more from the same seed."""

    def require(holds: object, problem: str) -> None:
        if not holds:
            raise AssertionError(problem)

    first, second, first_again, second_again = draws
    shape, low, high, points, shares = expected
    require(list(first.shape) == shape, f"shape is {list(first.shape)}, expected {shape}")
    values = torch.cat([first.flatten(), second.flatten()]).double()
    outside = values[~((values >= low) & (values <= high))].tolist()
    require(not outside, f"got {outside[:3]}, expected values from {low} to {high}")
    require(not first.equal(second), f"two draws in a row are the same: both start {first.flatten()[:3].tolist()}")
    require(first.equal(first_again) and second.equal(second_again), "the same seed gave other numbers")
    # By the Dvoretzky-Kiefer-Wolfowitz bound, a correct generator strays further once in 10^9 tries.
    margin = math.sqrt(math.log(2e9) / (2 * len(values)))
    for point, share in zip(points, shares, strict=True):
        # A value that was rounded onto the point may have come from either side of it.
        least, most = (float(below.double().mean()) for below in (values < point, values <= point))
        problem = f"{least:.3f} of the values are below {point:g}, expected {share:.3f} ± {margin:.3f}"
        require(least - margin <= share <= most + margin, problem)
