"""Time the Triton kernels against stock PyTorch on a CUDA card. docs/kernels.md explains the tables.

Run it as `python benchmarks/gpu_kernels.py [--rounds N] [SECTION ...]`.
"""

import argparse
import functools
import math
import random
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from opstudy import kernels
from opstudy.kernels import _gpu

Call = Callable[[], Any]

OURS = "opstudy"
FLUSH_BYTES = 2 << 30  # far more than any L2, and long enough to write that the next call is queued meanwhile
SCALE = 0.125

SOFTMAX_CASES = [  # shape, dim, dtype, and whether there is a causal mask and a scale
    ("524288×128", -1, "float32", False),
    ("16384×4096", -1, "float32", False),
    ("16384×4096", -1, "bfloat16", False),
    ("65536×1000", -1, "float32", False),
    ("2048×32768", -1, "float32", False),
    ("2048×50257", -1, "float32", False),
    ("8×8388608", -1, "float32", False),
    ("4×16×1024×1024", -1, "float32", True),
    ("4×16×1024×1024", -1, "bfloat16", True),
    ("64×64×128×128", 1, "float32", False),
    ("8192×8192", 0, "float32", False),
    ("2520×5000", 0, "float32", False),
]
TRAINING_CASES = [
    ("16384×4096", -1, "float32", False),
    ("2048×50257", -1, "float32", False),
    ("4×16×1024×1024", -1, "bfloat16", True),
    ("8192×8192", 0, "float32", False),
]
CUMMAX_CASES = [
    ("524288×128", -1, "float32"),
    ("16384×4096", -1, "float32"),
    ("16384×4096", -1, "bfloat16"),
    ("8×8388608", -1, "float32"),
    ("8×128×256×256", -2, "float32"),
    ("8192×8192", 0, "float32"),
    ("262144×256", 0, "float32"),
    ("2520×5000", 0, "float32"),
]


def noise(shape: str, dtype: str = "float32") -> Tensor:
    return torch.randn([int(size) for size in shape.split("×")], device="cuda").to(getattr(torch, dtype))


def copy_of(moved_bytes: int) -> Call:
    """Return a copy that reads and writes this many bytes in all."""
    source = torch.randn(moved_bytes // 8, device="cuda")
    return functools.partial(torch.empty_like(source).copy_, source)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # or dynamo, after eight shapes, would run the function uncompiled
    return torch.compile(function, dynamic=False, fullgraph=True)


def time_on_card(calls: dict[str, Call], rounds: int) -> pd.DataFrame:
    """Return the microseconds between events around each call, from a cold L2. Each round takes a new order."""
    flush = torch.empty(FLUSH_BYTES // 4, device="cuda")
    events = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name in random.sample(list(calls), len(calls)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            calls[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    times = {name: [start.elapsed_time(end) * 1e3 for start, end in pairs] for name, pairs in events.items()}
    return pd.DataFrame(times).iloc[1:]  # the first round warms up


def time_on_host(calls: dict[str, Call], rounds: int, repeats: int = 10) -> pd.DataFrame:
    """Return the microseconds a call in a loop, by the wall clock, so that the cost of launching counts."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name in random.sample(list(calls), len(calls)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                calls[name]()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / repeats)
    return pd.DataFrame(times).iloc[1:]


def with_spread(ratios: pd.Series) -> str:
    low, median, high = ratios.quantile([0.1, 0.5, 0.9])
    if median < 10:
        digits = 2
    elif median < 100:
        digits = 1
    else:
        digits = 0
    return f"{median:.{digits}f}× ({low:.{digits}f}–{high:.{digits}f})"


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(label: str, calls: dict[str, Call], moved_bytes: int, rounds: int) -> None:
    """Print our time and bandwidth, our time over a copy's, and each rival's time over ours."""
    times = time_on_card(calls | {"copy": copy_of(moved_bytes)}, rounds)
    ours = times[OURS]
    speedups = [with_spread(times[name] / ours) for name in calls if name != OURS]
    bandwidth = moved_bytes / ours.median() / 1e3
    print_row(label, f"{ours.median():.0f}", f"{bandwidth:.0f}", with_spread(ours / times["copy"]), *speedups)


def describe(shape: str, dim: int, dtype: str, is_masked: bool = False) -> str:
    details = [shape]
    if dim != -1:
        details.append(f"dim {dim}")
    if dtype != "float32":
        details.append(dtype)
    if is_masked:
        details.append("mask and scale")
    return ", ".join(details)


def softmax_variants(x: Tensor, dim: int, is_masked: bool) -> dict[str, Callable[[Tensor], Tensor]]:
    keep = torch.ones(x.shape[-2:], dtype=torch.bool, device="cuda").tril() if is_masked else None
    scale = SCALE if is_masked else None

    def logits(x: Tensor) -> Tensor:
        return torch.where(keep, x * SCALE, -math.inf) if is_masked else x

    def aten(x: Tensor) -> Tensor:
        return torch.ops.aten._safe_softmax(logits(x), dim)

    return {
        OURS: lambda x: kernels.safe_softmax(x, dim, mask=keep, scale=scale),
        "aten": aten,
        "torch.softmax": lambda x: torch.softmax(logits(x), dim),
        "torch.compile": compiled(aten),
    }


def check(actual: Tensor, exact: Tensor) -> None:
    error = (actual.double() - exact).norm() / exact.norm()
    if not error <= 8 * torch.finfo(actual.dtype).eps:
        raise SystemExit(f"the kernel is wrong: its relative error is {error:.3g}")


SOFTMAX_COLUMNS = "input", "µs", "GB/s", "time over a copy's", "aten op", "`torch.softmax`", "`torch.compile`"


def softmax(rounds: int) -> None:
    print_header("safe_softmax, forward", *SOFTMAX_COLUMNS)
    for shape, dim, dtype, is_masked in SOFTMAX_CASES:
        x = noise(shape, dtype)
        variants = softmax_variants(x, dim, is_masked)
        check(variants[OURS](x), variants["aten"](x.double()))
        calls = {name: functools.partial(variant, x) for name, variant in variants.items()}
        compare(describe(shape, dim, dtype, is_masked), calls, 2 * x.nbytes, rounds)


def gradient(function: Callable[[Tensor], Tensor], x: Tensor, upstream: Tensor) -> Tensor:
    return torch.autograd.grad(function(x), x, upstream)[0]


def training(rounds: int) -> None:
    print_header("safe_softmax, forward and backward", *SOFTMAX_COLUMNS)
    for shape, dim, dtype, is_masked in TRAINING_CASES:
        x, upstream = noise(shape, dtype).requires_grad_(), noise(shape, dtype)
        variants = softmax_variants(x, dim, is_masked)
        check(gradient(variants[OURS], x, upstream), gradient(variants["aten"], x.double(), upstream.double()))
        calls = {name: functools.partial(gradient, variant, x, upstream) for name, variant in variants.items()}
        compare(describe(shape, dim, dtype, is_masked), calls, 5 * x.nbytes, rounds)


def stock_cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return tuple(torch.cummax(x, dim))


def cummax(rounds: int) -> None:
    print_header("cummax", "input", "µs", "GB/s", "time over a copy's", "`torch.cummax`", "`torch.compile`")
    for shape, dim, dtype in CUMMAX_CASES:
        x = noise(shape).cumsum(dim).to(getattr(torch, dtype))
        if not all(map(torch.equal, kernels.cummax(x, dim), torch.cummax(x, dim))):
            raise SystemExit(f"the kernel is wrong at {shape}")
        variants = {OURS: kernels.cummax, "torch.cummax": torch.cummax, "torch.compile": compiled(stock_cummax)}
        calls = {name: functools.partial(variant, x, dim) for name, variant in variants.items()}
        compare(describe(shape, dim, dtype), calls, 2 * x.nbytes + 8 * x.numel(), rounds)


def crossover(rounds: int) -> None:
    """Show from which size on Triton, which takes longer to launch, is quicker than the stock op."""
    softmaxes = kernels.safe_softmax, torch.ops.aten._safe_softmax.default
    cummaxes = lambda x, dim: kernels.cummax(x, dim).values, lambda x, dim: torch.cummax(x, dim).values
    families = [  # n stands for the size that grows
        ("safe_softmax", softmaxes, "n×1024", -1, "float32", range(10, 16)),
        ("safe_softmax", softmaxes, "n×1024", -1, "bfloat16", range(10, 16)),
        ("safe_softmax", softmaxes, "n×32768", -1, "bfloat16", range(5, 11)),
        ("safe_softmax", softmaxes, "n×1024", 0, "float32", range(10, 16)),
        ("safe_softmax", softmaxes, "16×n", 0, "bfloat16", range(16, 22)),
        ("cummax", cummaxes, "n×1024", -1, "float32", range(10, 16)),
        ("cummax", cummaxes, "n×32", -1, "float32", range(15, 21)),
        ("cummax", cummaxes, "n", -1, "float32", range(13, 19)),
        ("cummax", cummaxes, "n×64", 0, "float32", range(8, 14)),
        ("cummax", cummaxes, "16×n", 0, "float32", range(17, 23)),
        ("cummax", cummaxes, "256×n", 0, "float32", range(13, 19)),
    ]
    print_header("Launches included", "kernel", "input", "µs", "speed-up", "µs with backward", "speed-up")
    for name, functions, pattern, dim, dtype, powers in families:
        variants = dict(zip([OURS, "stock"], (functools.partial(f, dim=dim) for f in functions), strict=True))
        for power in powers:
            shape = pattern.replace("n", str(2**power))
            print_row(name, describe(shape, dim, dtype), *launches_included(variants, noise(shape, dtype), rounds))


def launches_included(variants: dict[str, Callable[[Tensor], Tensor]], x: Tensor, rounds: int) -> list[str]:
    leaf = x.detach().requires_grad_()
    forward = {name: functools.partial(variant, x) for name, variant in variants.items()}
    both_ways = {name: functools.partial(gradient, variant, leaf, x) for name, variant in variants.items()}
    cells = []
    for calls in (forward, both_ways):
        times = time_on_host(calls, rounds)
        cells += [f"{times[OURS].median():.0f}", with_spread(times["stock"] / times[OURS])]
    return cells


SECTIONS = {section.__name__: section for section in (softmax, training, cummax, crossover)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=20, help="timed calls of each variant")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section named {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available() or not _gpu.runs_triton(torch.device("cuda")):
        raise SystemExit("This benchmark needs an NVIDIA card of sm_80 or later, and Triton 3.6 or later.")
    _gpu.IS_ENABLED = True
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {version('triton')}")
    print(
        f"A copy of 1 GiB moves {2**31 / time_on_card({'copy': copy_of(2**31)}, 10)['copy'].median() / 1e3:.0f} GB/s."
    )
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.rounds)


if __name__ == "__main__":
    main()
