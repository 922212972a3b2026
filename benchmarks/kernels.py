"""Time opstudy.kernels against stock operations and optional peers. docs/kernels.md explains the tables.

Run it as `python benchmarks/kernels.py [--preset P] [--nearby] [SECTION ...]`.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from torch import Tensor

import opstudy
from opstudy import Variant
from opstudy.spec import Op, Pool

THREADS = 2
OURS = "opstudy"  # the baseline of every comparison, so that each rival is timed directly against it
SMALL_PAGES = "opstudy, small pages"
BEST_GATHER = "the best of NumPy and torch"


@dataclass(frozen=True)
class Speedup:
    kernel: str
    rival: str
    ratio: float


def shaped(shape: str) -> tuple[int, ...]:
    return tuple(map(int, shape.split("×")))


def padded_logits(shape: str, dim: int, dtype: str = "float32") -> tuple[Tensor, int]:
    x = torch.randn(shaped(shape))
    x.movedim(dim, -1)[..., x.shape[dim] * 3 // 4 :] = -math.inf
    return x.to(getattr(torch, dtype)), dim


def random_walk(shape: str, dim: int, dtype: str = "float32") -> tuple[Tensor, int]:
    return torch.randn(shaped(shape)).cumsum(dim).to(getattr(torch, dtype)), dim


def table_and_batches(shape: str, batch: int, order: str) -> tuple[np.ndarray, Pool]:
    """The batches together reach more rows than a cache holds."""
    generator = np.random.default_rng(0)
    table = generator.random(math.prod(shaped(shape))).reshape(shaped(shape), order=order)
    return table, Pool(generator.integers(len(table), size=(320, batch)))


def stock_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.ops.aten._safe_softmax(x, dim)


def compiled_softmax(_x: Tensor, _dim: int) -> Callable[..., Tensor]:
    return torch.compile(stock_softmax, dynamic=False)


def onnx_softmax(x: Tensor, dim: int) -> Callable[..., np.ndarray]:
    import onnxruntime
    from onnx import TensorProto, helper

    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy")
    graph = helper.make_graph([helper.make_node("Softmax", ["x"], ["y"], axis=dim)], "softmax", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session, inputs = onnxruntime.InferenceSession(model.SerializeToString(), options), {"x": x.numpy()}
    return lambda *_: session.run(None, inputs)[0]


def jax_softmax(x: Tensor, dim: int) -> Callable[..., np.ndarray]:
    import jax

    softmax, placed = jax.jit(lambda x: jax.nn.softmax(x, dim)), jax.numpy.asarray(x.numpy())
    return lambda *_: np.asarray(softmax(placed))  # waits for the result, and does not copy it


def take_transposed(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if not np.isfortran(table):
        raise NotImplementedError("for Fortran order only")
    return table.T.take(rows, axis=1).T


def direct(name: str) -> Variant:
    """A kernel without a wrapper function, whose call would count against it on tiny inputs."""
    return Variant(prepare=lambda *_: getattr(opstudy.kernels, name))


SOFTMAX = {"setup": padded_logits, "reference": stock_softmax, "check": "relative"}
CUMMAX = {"setup": random_walk, "reference": torch.cummax, "check": "exact"}


def measure(title: str, variants: dict[str, Any], preset: str, **options: Any) -> pd.DataFrame:
    """Run one comparison, print its rows, and return them with `ratio`: the rival's time over ours."""
    summary = opstudy.compare(variants, preset=preset, threads=THREADS, **options).summary
    summary = summary.assign(ratio=1 / summary.speedup)
    columns = {
        "variant": summary.variant,
        "µs": (summary.seconds * 1e6).round(1),
        "× ours": summary.ratio.round(2),
        "95% from": (1 / summary.speedup_high).round(2),
        "to": (1 / summary.speedup_low).round(2),
        "× copy": (summary.seconds / summary.copy_seconds).round(2),
        "faults": summary.page_faults.round(),
        "note": summary.message.where(summary.status != "ok", "").mask(summary.busy, "busy machine"),
    }
    shown = summary.filter(like="case_").rename(columns=lambda name: name.removeprefix("case_")).assign(**columns)
    print(f"\n## {title}\n{shown.to_string(index=False, na_rep='')}", flush=True)
    if (failed := summary[(summary.variant == OURS) & (summary.status != "ok")]).size:
        raise SystemExit(f"the kernel failed: {failed.message.iloc[0]}")
    return summary


def mean_ratio(summary: pd.DataFrame, rival: str) -> float:
    return float(gmean(summary.ratio[summary.variant == rival]))


def softmax(preset: str, nearby: bool) -> list[Speedup]:
    variants = {
        OURS: direct("safe_softmax"),
        "aten._safe_softmax": stock_softmax,
        "torch.softmax": torch.softmax,
        "ONNX Runtime": Variant(prepare=onnx_softmax, needs=("onnx", "onnxruntime"), isolated=True),
    }
    if not nearby:
        variants["torch.compile"] = Variant(prepare=compiled_softmax, isolated=True)
        variants["JAX"] = Variant(prepare=jax_softmax, needs=("jax",), isolated=True)
    shapes = ["1400×140", "5000×500", "100×32000"] if nearby else ["1536×128", "6144×512", "64×50257"]
    inputs = opstudy.grid(shape=shapes, dim=-1)
    summary = measure("safe_softmax, last quarter masked", variants, preset, cases=inputs, **SOFTMAX)
    return [Speedup("safe_softmax", name, mean_ratio(summary, name)) for name in list(variants)[1:]]


def cummax(preset: str, nearby: bool) -> list[Speedup]:
    if nearby:
        leading, matrix, row = ["1000×1100", "3000×450", "1×120×250×250"], "1100×900", "3500001"
    else:
        leading, matrix, row = ["1024×1024", "2520×500", "1×128×256×256"], "1024×1024", "4000000"
    inputs = opstudy.grid(shape=leading, dim=-2) + opstudy.grid(shape=[matrix, row], dim=-1)
    variants = {OURS: direct("cummax"), "torch.cummax": torch.cummax}
    summary = measure("cummax of random walks", variants, preset, cases=inputs, **CUMMAX)
    groups = [
        ("cummax, leading dim", summary.case_dim == -2),
        ("cummax, last dim", (summary.case_dim == -1) & (summary.case_shape == matrix)),
        ("cummax, one row", summary.case_shape == row),
    ]
    return [Speedup(name, "torch.cummax", mean_ratio(summary[rows], "torch.cummax")) for name, rows in groups]


def training(preset: str, nearby: bool) -> list[Speedup]:
    """Forward and backward together."""
    shapes = ["1400×140", "5000×500", "100×32000"] if nearby else ["1536×128", "6144×512", "64×50257"]
    variants = {OURS: direct("safe_softmax"), "aten._safe_softmax": stock_softmax, "torch.softmax": torch.softmax}
    inputs = opstudy.grid(shape=shapes, dim=-1)
    options = {"setup": padded_logits, "reference": stock_softmax, "backward": True}
    summary = measure("safe_softmax, forward and backward", variants, preset, cases=inputs, **options)
    speedups = [Speedup("safe_softmax, training", name, mean_ratio(summary, name)) for name in list(variants)[1:]]

    leading = ["1000×1100", "3000×450"] if nearby else ["1024×1024", "2520×500"]
    inputs = opstudy.grid(shape=leading, dim=-2) + opstudy.grid(shape=leading[0], dim=-1)
    variants = {OURS: direct("cummax"), "torch.cummax": torch.cummax}
    options = {"setup": random_walk, "reference": torch.cummax, "backward": True}
    summary = measure("cummax, forward and backward", variants, preset, cases=inputs, **options)
    for name, dim in [("cummax, training, leading dim", -2), ("cummax, training, last dim", -1)]:
        speedups.append(Speedup(name, "torch.cummax", mean_ratio(summary[summary.case_dim == dim], "torch.cummax")))
    return speedups


def huge_pages(preset: str, nearby: bool) -> list[Speedup]:
    """Only an output of 32 MiB or more asks for huge pages: among the listed shapes, this one alone."""
    shape = "1×120×250×250" if nearby else "1×128×256×256"
    variants = {
        OURS: direct("cummax"),
        SMALL_PAGES: Variant(prepare=direct("cummax").prepare, env={"OPSTUDY_HUGE_PAGES": "0"}),
        "torch.cummax": torch.cummax,
    }
    summary = measure("huge pages", variants, preset, cases=[{"shape": shape, "dim": -2}], **CUMMAX)
    gain, stock = mean_ratio(summary, SMALL_PAGES), mean_ratio(summary, "torch.cummax")
    return [
        Speedup(f"cummax {shape}", "itself on small pages", gain),
        Speedup(f"cummax {shape}, small pages", "torch.cummax", stock / gain),
    ]


def take_rows(preset: str, nearby: bool) -> list[Speedup]:
    variants = {
        OURS: direct("take_rows"),
        "ndarray.take": Variant(lambda table, rows: table.take(rows, axis=0)),
        "table[rows]": Variant(lambda table, rows: table[rows]),
        "table.T.take": Variant(take_transposed),
        "index_select": Variant(lambda table, rows: torch.from_numpy(table).index_select(0, torch.from_numpy(rows))),
        "tensor[rows]": Variant(lambda table, rows: torch.from_numpy(table)[torch.from_numpy(rows)]),
    }
    shape, batch = ("500000×60", 800) if nearby else ("600000×50", 1000)
    orders = opstudy.grid(shape=shape, batch=batch, order=["F", "C"])
    gather = Op(
        "take_rows",
        variants,
        lambda table, rows: table[rows],
        "exact",
        table_and_batches,
        orders,
        {},
        reads_all_input=False,
    )
    summary = measure("take_rows of float64", {}, preset, op=gather)
    best = summary[summary.variant != OURS].groupby("case_order").ratio.min()
    return [
        Speedup(
            "take_rows, Fortran order",
            "ndarray.take",
            mean_ratio(summary[summary.case_order == "F"], "ndarray.take"),
        ),
        Speedup("take_rows, Fortran order", BEST_GATHER, best["F"]),
        Speedup("take_rows, C order", BEST_GATHER, best["C"]),
    ]


def other_inputs(preset: str, nearby: bool) -> list[Speedup]:
    """The lowest speed-up among other dtypes and dims, and what a tiny input costs."""
    speedups = []
    shape = "900×600" if nearby else "1000×500"
    inputs = [{"shape": "2×3", "dim": -1, "dtype": "float32"}, {"shape": shape, "dim": 0, "dtype": "float32"}]
    inputs += opstudy.grid(shape=shape, dim=[-1, 0], dtype=["bfloat16", "float16", "float64"])
    for name, stock, options in [
        ("safe_softmax", Variant(prepare=lambda *_: torch.ops.aten._safe_softmax), SOFTMAX),
        ("cummax", torch.cummax, CUMMAX),
    ]:
        variants = {OURS: direct(name), "stock": stock}
        summary = measure(f"{name}, other inputs", variants, preset, cases=inputs, **options)
        is_tiny = summary.case_shape == "2×3"
        ours, theirs = summary.seconds[is_tiny] * 1e6
        print(f"A tiny input takes {ours - theirs:+.1f} µs beside the stock op.")
        worst = summary.ratio[~is_tiny & (summary.variant == "stock")].min()
        speedups.append(Speedup(f"{name}, worst other dtype or dim", "the stock op", worst))
    return speedups


SECTIONS = {section.__name__: section for section in (softmax, cummax, training, huge_pages, take_rows, other_inputs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--preset", default="quick", choices=["smoke", "quick", "full"])
    parser.add_argument("--nearby", action="store_true", help="use neighbouring shapes instead")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section named {unknown[0]}; choose from {', '.join(SECTIONS)}")
    speedups = [
        row for name in arguments.sections or SECTIONS for row in SECTIONS[name](arguments.preset, arguments.nearby)
    ]
    print(f"\n## Speed-ups on {THREADS} threads, geometric means over the shapes\n")
    print("| kernel | against | speed-up |\n| --- | --- | --- |")
    for speedup in speedups:
        figure = "not measured" if math.isnan(speedup.ratio) else f"{speedup.ratio:.3g}×"
        print(f"| {speedup.kernel} | {speedup.rival} | {figure} |")


if __name__ == "__main__":
    main()
