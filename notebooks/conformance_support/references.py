"""The right answers, none by way of the operation that it checks. Repro scripts carry them, so they use torch alone.

They get float64 or integer tensors on the CPU. Autograd through them gives the right gradients.
"""

import math
from collections.abc import Callable
from itertools import accumulate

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


def expected_draws(like: Tensor, name: str, a: float = 0, b: float = 1) -> Law:
    """A draw's shape, its range, and the share of it that is at most each of some points, given its parameters."""
    inf, floor = math.inf, math.floor

    def normal(x: float) -> float:
        return math.erfc(-(x - a) / b / math.sqrt(2)) / 2

    def summed(probability: Callable[[int], float]) -> Callable[[float], float]:
        return lambda x: sum(map(probability, range(floor(x) + 1)))

    laws: dict[str, tuple[float, float, Callable[[float], float]]] = {
        "rand": (0, math.nextafter(1, 0), lambda x: x),
        "uniform": (a, b, lambda x: (x - a) / (b - a)),
        "normal": (a - 9 * b, a + 9 * b, normal),
        "log_normal": (0, math.exp(a + 9 * b), lambda x: normal(math.log(x)) if x else 0),
        "exponential": (0, 45 / (a or 1), lambda x: 1 - math.exp(-a * x)),
        "cauchy": (-inf, inf, lambda x: 0.5 + math.atan((x - a) / b) / math.pi),
        "standard_gamma": (
            0,
            50,
            lambda x: sum(x ** (a + k) / math.gamma(a + k + 1) for k in range(120)) / math.exp(x),
        ),
        "sample_dirichlet": (0, 1, lambda x: 3 * x**2 - 2 * x**3),
        "randint": (0, a - 1, summed(lambda k: 1 / a)),
        "randperm": (0, 15, summed(lambda k: 1 / 16)),
        "bernoulli": (0, 1, lambda x: 1 - a),
        "dropout": (0, 1 / ((1 - a) or 1), lambda x: a),
        "multinomial": (0, 3, summed(lambda k: (k + 1) / 10)),
        "geometric": (1, inf, lambda x: 1 - (1 - a) ** floor(x)),
        "poisson": (0, inf, summed(lambda k: math.exp(-a) * a**k / math.factorial(k))),
        "binomial": (0, a, summed(lambda k: math.comb(int(a), k) * b**k * (1 - b) ** (a - k))),
    }
    low, high, cdf = laws[{"randn": "normal", "random_": "randint"}.get(name, name.strip("_"))]
    # Every dtype holds these exactly. Those between whole numbers show a count that is not one.
    points = [x for x in [i / 16 for i in range(-64, 64)] + [i / 2 for i in range(8, 64)] if low <= x < high]
    return list(like.shape), low, high, points, list(map(cdf, points))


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
    # A value that was rounded onto a point may have come from either side of it.
    places = (torch.bucketize(values, torch.tensor(points).double(), right=side) for side in (True, False))
    below, up_to = (accumulate((each.bincount(minlength=len(points)) / len(values)).tolist()) for each in places)
    for point, share, least, most in zip(points, shares, below, up_to, strict=False):
        problem = f"{most:.3f} of the values are at most {point:g}, expected {share:.3f} ± {margin:.3f}"
        require(least - margin <= share <= most + margin, problem)
