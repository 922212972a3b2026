"""The right answers. None calls the operation that it checks. Repro scripts carry them, so they use torch alone.

They get float64 or integer tensors on the CPU. Autograd through them gives the right gradients.
"""

import math
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

# What a draw should be like: its shape, its lowest and highest values, some points, and the share that is at most each.
# It is a plain tuple, since a repro script carries only functions.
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
    """Return the values and indices that `choose` picks, in plain Python, from each line along dim."""
    if x.numel() <= 1:
        return x.clone(), torch.zeros(x.shape, dtype=torch.int64)
    moved = x.movedim(dim, -1)
    lines = moved.reshape(-1, moved.shape[-1])
    indices = torch.tensor([choose(line) for line in lines.tolist()])
    values = lines[torch.arange(len(lines))[:, None], indices]
    shape = (*moved.shape[:-1], -1)
    return values.reshape(shape).movedim(-1, dim), indices.reshape(shape).movedim(-1, dim)


def running_argmax(line: list, sign: int) -> list[int]:
    """Return the index of each running maximum of sign * line. A tie takes the later one, and NaN beats any number."""
    best, indices = 0, []
    for index, value in enumerate(line):
        if math.isnan(value) or sign * value >= sign * line[best]:
            best = index
        indices.append(best)
    return indices


def ranking(line: list, descending: bool) -> list[int]:
    """Return the indices in a stable order, in which NaN is the largest."""
    keys = [(1, 0) if math.isnan(value) else (0, value) for value in line]
    return sorted(range(len(line)), key=keys.__getitem__, reverse=descending)


def expected_cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return picked(x, dim, lambda line: running_argmax(line, 1))


def expected_cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return picked(x, dim, lambda line: running_argmax(line, -1))


def expected_cumsum(x: Tensor, dim: int) -> Tensor:
    """Add to each value the one that lies 1, 2, 4, ... places before it."""
    sums = x.clone() if x.is_floating_point() else x.long()
    if x.ndim == 0:
        return sums
    step = 1
    while step < x.shape[dim]:
        zeros = torch.zeros_like(sums.narrow(dim, 0, step))
        earlier = sums.narrow(dim, 0, x.shape[dim] - step)
        sums = sums + torch.cat([zeros, earlier], dim)
        step *= 2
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
    """Return what the draws of a random operation should be like, given its parameters `a` and `b`."""
    low, high, cdf = distribution(name, a, b)
    # Every dtype holds these exactly. Those between whole numbers show a count that is not a whole number.
    candidates = [i / 16 for i in range(-64, 64)] + [i / 2 for i in range(8, 64)]
    points = [x for x in candidates if low <= x < high]
    return list(like.shape), low, high, points, [cdf(x) for x in points]


def distribution(name: str, a: float, b: float) -> tuple[float, float, Callable[[float], float]]:
    """Return a random operation's lowest value, its highest value, and its cumulative distribution function."""
    inf, floor = math.inf, math.floor

    def normal(x: float) -> float:
        return math.erfc(-(x - a) / b / math.sqrt(2)) / 2

    def gamma(x: float) -> float:
        return sum(x ** (a + k) / math.gamma(a + k + 1) for k in range(120)) / math.exp(x)

    def summed(probability: Callable[[int], float]) -> Callable[[float], float]:
        return lambda x: sum(map(probability, range(floor(x) + 1)))

    # Every entry is built, whatever the operation, so `or 1` keeps another's parameter from dividing by zero.
    laws: dict[str, tuple[float, float, Callable[[float], float]]] = {
        "rand": (0, math.nextafter(1, 0), lambda x: x),
        "uniform": (a, b, lambda x: (x - a) / (b - a)),
        "normal": (a - 9 * b, a + 9 * b, normal),
        "log_normal": (0, math.exp(a + 9 * b), lambda x: normal(math.log(x)) if x else 0),
        "exponential": (0, 45 / (a or 1), lambda x: 1 - math.exp(-a * x)),
        "cauchy": (-inf, inf, lambda x: 0.5 + math.atan((x - a) / b) / math.pi),
        "standard_gamma": (0, 50, gamma),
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
    aliases = {"randn": "normal", "random_": "randint"}
    return laws[aliases.get(name, name.strip("_"))]


def check_draws(draws: tuple[Tensor, ...], expected: Law) -> None:
    """Raise AssertionError unless two draws differ and follow their law, and the same seed gives both again."""
    first, second, first_again, second_again = draws
    shape, low, high, points, shares = expected
    if list(first.shape) != shape:
        raise AssertionError(f"shape is {list(first.shape)}, expected {shape}")
    values = torch.cat([first.flatten(), second.flatten()]).double()
    outside = values[~((values >= low) & (values <= high))].tolist()
    if outside:
        raise AssertionError(f"got {outside[:3]}, expected values from {low} to {high}")
    if first.equal(second):
        raise AssertionError(f"two draws in a row are the same: both start {first.flatten()[:3].tolist()}")
    if not (first.equal(first_again) and second.equal(second_again)):
        raise AssertionError("the same seed gave other numbers")
    check_shares(values, points, shares)


def check_shares(values: Tensor, points: list[float], shares: list[float]) -> None:
    """Raise AssertionError unless about the expected share of the values is at most each point."""
    # By the Dvoretzky-Kiefer-Wolfowitz bound, a correct generator strays further once in 10^9 tries.
    margin = math.sqrt(math.log(2e9) / (2 * len(values)))
    # A value that was rounded onto a point may have come from either side of it.
    below = shares_below(values, points, inclusive=False)
    up_to = shares_below(values, points, inclusive=True)
    for point, share, least, most in zip(points, shares, below, up_to, strict=False):
        if not least - margin <= share <= most + margin:
            raise AssertionError(f"{most:.3f} of the values are at most {point:g}, expected {share:.3f} ± {margin:.3f}")


def shares_below(values: Tensor, points: list[float], inclusive: bool) -> list[float]:
    buckets = torch.bucketize(values, torch.tensor(points).double(), right=not inclusive)
    return list(accumulate((buckets.bincount(minlength=len(points)) / len(values)).tolist()))
