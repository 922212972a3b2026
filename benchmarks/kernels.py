"""Time opstudy.kernels against stock operations and optional peers. docs/kernels.md explains the tables.

Run it as `python benchmarks/kernels.py [--preset P] [--nearby] [SECTION ...]`.
"""

import argparse
import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import opstudy
from opstudy import Op, Pool, Results, Variant
from opstudy.system.processes import guarded

THREADS = 2
TOP_P = 0.9
TOP_K = 50  # the default of transformers' `generate`
OURS = "opstudy"  # the baseline of every comparison, so that each rival is timed directly against it
SMALL_PAGES = "opstudy, small pages"


@dataclass(frozen=True)
class Figure:
    """A ratio, with its 95% interval if it has one."""

    work: str
    meaning: str
    ratio: float
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        ratio = "not measured" if math.isnan(self.ratio) else f"{three_digits(self.ratio)}×"
        interval = "" if math.isnan(self.low) else f" ({three_digits(self.low)}–{three_digits(self.high)})"
        return f"| {self.work} | {self.meaning} | {ratio}{interval} |"


def three_digits(ratio: float) -> str:
    if ratio < 10:
        return f"{ratio:.2f}"
    if ratio < 100:
        return f"{ratio:.1f}"
    return f"{ratio:.0f}"


def shaped(shape: str) -> tuple[int, ...]:
    return tuple(map(int, shape.split("×")))


def padded_logits(shape: str, dim: int, dtype: str = "float32") -> tuple[Tensor, int]:
    x = torch.randn(shaped(shape))
    x.movedim(dim, -1)[..., x.shape[dim] * 3 // 4 :] = -math.inf
    return x.to(getattr(torch, dtype)), dim


def logits(shape: str, dim: int) -> tuple[Tensor, int]:
    return torch.randn(shaped(shape)), dim


def random_walk(shape: str, dim: int, dtype: str = "float32") -> tuple[Tensor, int]:
    return torch.randn(shaped(shape)).cumsum(dim).to(getattr(torch, dtype)), dim


def table_and_batches(shape: str, batch: int, order: str) -> tuple[np.ndarray, Pool]:
    """Return a table and a pool of batches, which together reach more rows than a cache holds."""
    generator = np.random.default_rng(0)
    table = generator.random(math.prod(shaped(shape))).reshape(shaped(shape), order=order)
    return table, Pool(generator.integers(len(table), size=(320, batch)))


def stock_softmax(x: Tensor, dim: int) -> Tensor:
    return torch.ops.aten._safe_softmax(x, dim)


def compiled_softmax(_x: Tensor, _dim: int) -> Callable[..., Tensor]:
    return torch.compile(stock_softmax, dynamic=False)


def onnx_softmax(example: Tensor, dim: int) -> Callable[..., np.ndarray]:
    import onnxruntime
    from onnx import TensorProto, helper

    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, example.shape)] for name in "xy")
    graph = helper.make_graph([helper.make_node("Softmax", ["x"], ["y"], axis=dim)], "softmax", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x, _dim: session.run(None, {"x": x.numpy()})[0]


def openvino_softmax(example: Tensor, dim: int) -> Callable[..., np.ndarray]:
    """Return OpenVINO's softmax, which copies neither input nor output, and writes every result to one buffer."""
    # Without this, importing OpenVINO reports that to Intel. `needs` would import it too early.
    sys.modules["openvino_telemetry"] = None
    try:
        import openvino
        from openvino import opset13
    except ImportError as error:
        raise NotImplementedError("openvino is not installed") from error

    logits = opset13.parameter(list(example.shape), np.float32)
    options = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.Core().compile_model(openvino.Model(opset13.softmax(logits, dim), [logits]), "CPU", options)
    request = model.create_infer_request()
    return lambda x, _dim: request.infer(x.numpy(), share_inputs=True, share_outputs=True)[0]


def jax_softmax(_example: Tensor, dim: int) -> Callable[..., np.ndarray]:
    import jax

    softmax = jax.jit(lambda x: jax.nn.softmax(x, dim))
    return lambda x, _dim: np.asarray(softmax(x.numpy()))  # waits for the result, and copies neither


def take_transposed(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if not np.isfortran(table):
        raise NotImplementedError("for Fortran order only")
    return table.T.take(rows, axis=1).T


def direct(name: str) -> Variant:
    """Return a kernel without a wrapper function, whose call would count against it on tiny inputs."""
    return Variant(prepare=lambda *_: getattr(opstudy.kernels, name))


def softmax_shapes(nearby: bool) -> list[str]:
    return ["1400×140", "5000×500", "100×32000"] if nearby else ["1536×128", "6144×512", "64×50257"]


def gather(variants: dict[str, Any], cases: list[dict[str, Any]]) -> Op:
    options = {"reference": lambda table, rows: table[rows], "check": "exact", "reads_all_input": False}
    return Op("take_rows", setup=table_and_batches, variants=variants, cases=cases, **options)


SOFTMAX = {"setup": padded_logits, "reference": stock_softmax, "check": "relative"}
CUMMAX = {"setup": random_walk, "reference": torch.cummax, "check": "exact"}
TAKE = Variant(lambda table, rows: table.take(rows, axis=0))


def measure(title: str, variants: dict[str, Any], preset: str, **options: Any) -> Results:
    """Run one comparison, and print its rows."""
    results = opstudy.compare(variants, preset=preset, threads=THREADS, **options)
    summary = results.summary
    columns = {
        "variant": summary.variant,
        "µs": (summary.seconds * 1e6).round(1),
        "× ours": (1 / summary.speedup).round(2),
        "95% from": (1 / summary.speedup_high).round(2),
        "to": (1 / summary.speedup_low).round(2),
        "× copy": (summary.seconds / summary.copy_seconds).round(2),
        "faults": summary.page_faults.round(),
        "note": summary.message.where(summary.status != "ok", "").mask(summary.busy, "busy machine"),
    }
    shown = summary.filter(like="case_").rename(columns=lambda name: name.removeprefix("case_")).assign(**columns)
    print(f"\n## {title}\n{shown.to_string(index=False, na_rep='')}", flush=True)
    failed = summary[(summary.variant == OURS) & (summary.status != "ok")]
    if len(failed):
        raise SystemExit(f"the kernel failed: {failed.message.iloc[0]}")
    return results


def speedup(results: Results, work: str, rival: str, ours: str = OURS, **where: Any) -> Figure:
    """Return the geometric mean over the cases that match `where`."""
    mean = results.against(rival, where=where, variants=[ours], mean=True)
    return Figure(
        work, f"speed-up over {rival}", *mean[["speedup", "speedup_low", "speedup_high"]].astype(float).iloc[0]
    )


def take_turns(first: Callable[[], object], second: Callable[[], object], turns: int, seconds: float) -> list[float]:
    """Return the second's mean time over the first's in each turn. Each is called for `seconds`, and at least once."""

    def mean(function: Callable[[], object]) -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not calls:
            function()
            calls += 1
        return elapsed / calls

    torch.set_num_threads(THREADS)
    first(), second()
    return [mean(second) / mean(first) for _ in range(turns)]


def over_turns(work: str, meaning: str, ratios: list[float]) -> Figure:
    return Figure(work, meaning, *opstudy.interval(ratios))


def in_copies(name: str, x: Tensor, *arguments: Any, **options: Any) -> Figure:
    """Time a kernel beside a copy of its input. In turns the copy stays in the cache, and beats that of `compare`."""
    kernel = partial(getattr(opstudy.kernels, name), x, *arguments, **options)
    ratios = take_turns(partial(torch.empty_like(x).copy_, x), kernel, 8, 0.02)
    return over_turns(f"{name} of {'×'.join(map(str, x.shape))}, {x.dtype}", "time, in copies", ratios)


def softmax(preset: str, nearby: bool) -> list[Figure]:
    variants = {OURS: direct("safe_softmax"), "aten._safe_softmax": stock_softmax, "torch.softmax": torch.softmax}
    inputs = opstudy.grid(shape=softmax_shapes(nearby), dim=-1)
    results = measure("safe_softmax, last quarter masked", variants, preset, cases=inputs, **SOFTMAX)
    return [
        *(speedup(results, "safe_softmax", name) for name in list(variants)[1:]),
        *(in_copies("safe_softmax", *padded_logits(**case)) for case in inputs),
    ]


def runtimes(preset: str, nearby: bool) -> list[Figure]:
    private = {"ORT_DISABLE_TELEMETRY": "1"}
    variants = {
        OURS: direct("safe_softmax"),
        "ONNX Runtime": Variant(prepare=onnx_softmax, needs=("onnx", "onnxruntime"), isolated=True, env=private),
        "OpenVINO": Variant(prepare=openvino_softmax, isolated=True),
    }
    inputs = opstudy.grid(shape=softmax_shapes(nearby), mask=["last quarter", "none"])
    options = SOFTMAX | {"setup": lambda shape, mask: (logits if mask == "none" else padded_logits)(shape, -1)}
    results = measure("safe_softmax beside inference runtimes", variants, preset, cases=inputs, **options)
    return [
        speedup(results, f"safe_softmax, mask: {mask}", name, mask=mask)
        for mask in ("last quarter", "none")
        for name in list(variants)[1:]
    ]


def bfloat16(preset: str, nearby: bool) -> list[Figure]:
    work, variants = "safe_softmax, bfloat16", {OURS: direct("safe_softmax"), "torch.softmax": torch.softmax}
    inputs = opstudy.grid(shape=softmax_shapes(nearby), dim=-1, dtype="bfloat16")
    results = measure(work, variants, preset, cases=inputs, **SOFTMAX)
    copies = [in_copies("safe_softmax", *padded_logits(**case)) for case in inputs]
    return [speedup(results, work, "torch.softmax"), *copies]


def compilers(preset: str, nearby: bool) -> list[Figure]:
    variants = {
        OURS: direct("safe_softmax"),
        "torch.compile": Variant(prepare=compiled_softmax, isolated=True),
        "JAX": Variant(prepare=jax_softmax, needs=("jax",), isolated=True),
    }
    inputs = opstudy.grid(shape=softmax_shapes(nearby), dim=-1)
    results = measure("safe_softmax beside compilers", variants, preset, cases=inputs, **SOFTMAX)
    return [speedup(results, "safe_softmax", name) for name in list(variants)[1:]]


def cummax(preset: str, nearby: bool) -> list[Figure]:
    if nearby:
        leading, matrix, row = ["1000×1100", "3000×450", "1×120×250×250"], "1100×900", "3500001"
    else:
        leading, matrix, row = ["1024×1024", "2520×500", "1×128×256×256"], "1024×1024", "4000000"
    inputs = opstudy.grid(shape=leading, dim=-2) + opstudy.grid(shape=[matrix, row], dim=-1)
    variants = {OURS: direct("cummax"), "torch.cummax": torch.cummax}
    results = measure("cummax of random walks", variants, preset, cases=inputs, **CUMMAX)
    return [
        speedup(results, "cummax, leading dim", "torch.cummax", dim=-2),
        speedup(results, "cummax, last dim", "torch.cummax", dim=-1, shape=matrix),
        speedup(results, "cummax, one row", "torch.cummax", shape=row),
    ]


def training(preset: str, nearby: bool) -> list[Figure]:
    """Time forward and backward together."""
    work, scores = "safe_softmax, training", "1×10×280×280" if nearby else "1×12×256×256"
    variants = {OURS: direct("safe_softmax"), "aten._safe_softmax": stock_softmax, "torch.softmax": torch.softmax}
    inputs = opstudy.grid(shape=[*softmax_shapes(nearby), scores], dim=-1)
    results = measure(work, variants, preset, cases=inputs, setup=padded_logits, reference=stock_softmax, backward=True)
    return [speedup(results, work, name) for name in list(variants)[1:]]


def cummax_training(preset: str, nearby: bool) -> list[Figure]:
    work, leading = "cummax, training", ["1000×1100", "3000×450"] if nearby else ["1024×1024", "2520×500"]
    variants = {OURS: direct("cummax"), "torch.cummax": torch.cummax}
    inputs = opstudy.grid(shape=leading, dim=-2) + opstudy.grid(shape=leading[0], dim=-1)
    results = measure(work, variants, preset, cases=inputs, setup=random_walk, reference=torch.cummax, backward=True)
    return [
        speedup(results, f"{work}, leading dim", "torch.cummax", dim=-2),
        speedup(results, f"{work}, last dim", "torch.cummax", dim=-1),
    ]


def huge_pages(preset: str, nearby: bool) -> list[Figure]:
    """Only an output of 32 MiB or more asks for huge pages: among the listed shapes, this one alone."""
    shape = "1×120×250×250" if nearby else "1×128×256×256"
    variants = {
        OURS: direct("cummax"),
        SMALL_PAGES: Variant(prepare=direct("cummax").prepare, env={"OPSTUDY_HUGE_PAGES": "0"}),
        "torch.cummax": torch.cummax,
    }
    results = measure("huge pages", variants, preset, cases=[{"shape": shape, "dim": -2}], **CUMMAX)
    return [
        speedup(results, f"cummax of {shape}", SMALL_PAGES),
        speedup(results, f"cummax of {shape}, small pages", "torch.cummax", ours=SMALL_PAGES),
    ]


def take_rows(preset: str, nearby: bool) -> list[Figure]:
    variants = {
        OURS: direct("take_rows"),
        "ndarray.take": TAKE,
        "table[rows]": Variant(lambda table, rows: table[rows]),
        "table.T.take": Variant(take_transposed),
        "index_select": Variant(lambda table, rows: torch.from_numpy(table).index_select(0, torch.from_numpy(rows))),
        "tensor[rows]": Variant(lambda table, rows: torch.from_numpy(table)[torch.from_numpy(rows)]),
    }
    shape, batch = ("500000×60", 800) if nearby else ("600000×50", 1000)
    orders = opstudy.grid(shape=shape, batch=batch, order=["F", "C"])
    results = measure("take_rows of float64", {}, preset, op=gather(variants, orders))
    figures = [speedup(results, "take_rows, F order", "ndarray.take", order="F")]
    for order in "FC":
        rivals = results.select(where={"order": order}, variants=list(variants)[1:])
        best = rivals.variant[rivals.seconds.idxmin()]
        figures.append(speedup(results, f"take_rows, {order} order, beside its best rival", best, order=order))
    return figures


def small_inputs(preset: str, nearby: bool) -> list[Figure]:
    """Time inputs so small that most of a call is Python."""
    shapes = ["3×4", "10×50", "10×400"] if nearby else ["2×3", "8×64", "8×512"]
    variants = {
        OURS: direct("safe_softmax"),
        "torch.softmax": torch.softmax,
        "aten._safe_softmax": Variant(prepare=lambda *_: torch.ops.aten._safe_softmax.default),
    }
    inputs = opstudy.grid(shape=shapes, dim=-1)
    results = measure("small safe_softmax", variants, preset, cases=inputs, **SOFTMAX | {"setup": logits})
    figures = [speedup(results, "safe_softmax, tiny", name) for name in list(variants)[1:]]

    shapes = ["12×9", "45×55", "90×110"] if nearby else ["10×10", "50×50", "100×100"]
    variants = {OURS: direct("cummax"), "torch.cummax": torch.cummax}
    results = measure("small cummax", variants, preset, cases=opstudy.grid(shape=shapes, dim=[0, -1]), **CUMMAX)
    figures += [speedup(results, f"cummax of {shape}", "torch.cummax", shape=shape) for shape in shapes]

    shape, batches = ("500000×60", [5, 40]) if nearby else ("600000×50", [4, 32])
    op = gather({OURS: direct("take_rows"), "ndarray.take": TAKE}, opstudy.grid(shape=shape, batch=batches, order="C"))
    results = measure("small batches", {}, preset, op=op)
    return figures + [speedup(results, f"take_rows, C order, {n} rows", "ndarray.take", batch=n) for n in batches]


def busy_core(preset: str, nearby: bool) -> list[Figure]:
    """Time while other processes leave one core free. It takes means, since a median would hide the stalls."""
    table, pool = table_and_batches(*(("500000×60", 800) if nearby else ("600000×50", 1000)), "C")
    batches, kernels = itertools.cycle(pool), opstudy.kernels
    pairs = {
        "take_rows, C order": (lambda: kernels.take_rows(table, next(batches)), lambda: table.take(next(batches), 0))
    }
    shapes = ["300×450", "1100×900", "3500001"] if nearby else ["256×512", "1024×1024", "4000000"]
    for shape in shapes:
        arguments = random_walk(shape, -1)
        pairs[f"cummax of {shape}"] = partial(kernels.cummax, *arguments), partial(torch.cummax, *arguments)
    turns, seconds = {"smoke": (2, 0.02), "quick": (5, 0.4), "full": (8, 1)}[preset]
    spin = [sys.executable, "-c", "while True: pass"]
    with contextlib.ExitStack() as spinners:
        for _ in range((os.cpu_count() or 2) - 1):
            spinners.enter_context(guarded(spin))
        ratios_by_work = {work: take_turns(*pair, turns, seconds) for work, pair in pairs.items()}
    meaning = "speed-up over the stock op"
    return [over_turns(f"{work}, busy core", meaning, ratios) for work, ratios in ratios_by_work.items()]


def drop_tail(logits: Tensor, top_p: float = TOP_P) -> Tensor:
    """Return the probabilities, by the steps that Hugging Face takes."""
    ranked, order = logits.sort()
    dropped = ranked.softmax(-1).cumsum(-1) <= 1 - top_p
    return logits.masked_fill(dropped.scatter(-1, order, dropped), -math.inf).softmax(-1)


def keep_top_k(logits: Tensor) -> Tensor:
    """Return the probabilities, by the steps that Hugging Face takes by default."""
    return logits.masked_fill(logits < logits.topk(TOP_K).values[:, -1:], -math.inf).softmax(-1)


def draw_among_top_k(logits: Tensor) -> Tensor:
    ranked, order = logits.topk(TOP_K)
    return order.gather(1, torch.multinomial(ranked.softmax(-1), 1))[:, 0]


def are_possible(tokens: Tensor, probabilities: Tensor) -> bool:
    return bool(probabilities.gather(1, tokens[:, None]).all())


def sampling_shapes(nearby: bool) -> list[str]:
    return ["2×64000", "12×128256"] if nearby else ["1×50257", "16×50257", "1×151936", "16×151936"]


def top_k(preset: str, nearby: bool) -> list[Figure]:
    """Time the draw that `generate` makes by default, beside its own steps and the quickest stock ones."""
    variants = {
        OURS: lambda x: opstudy.kernels.sample(x, top_k=TOP_K),
        "mask and multinomial": lambda x: torch.multinomial(keep_top_k(x), 1)[:, 0],
        "multinomial among the top k": draw_among_top_k,
    }
    inputs = {
        "setup": lambda shape: (torch.randn(shaped(shape)),),
        "cases": opstudy.grid(shape=sampling_shapes(nearby)),
    }
    work = f"sample, top_k={TOP_K}"
    results = measure(work, variants, preset, **inputs, reference=keep_top_k, check=are_possible)
    return [speedup(results, work, rival) for rival in list(variants)[1:]]


def sampling(preset: str, nearby: bool) -> list[Figure]:
    """Time top-p on normal logits, where the nucleus holds most tokens. Rounding may move its edge by a token."""
    shapes = sampling_shapes(nearby)
    variants = {
        OURS: lambda x: opstudy.kernels.sample(x, top_p=TOP_P),
        "sort and multinomial": lambda x: torch.multinomial(drop_tail(x), 1)[:, 0],
    }
    inputs = {"setup": lambda shape: (torch.randn(shaped(shape)),), "cases": opstudy.grid(shape=shapes)}
    in_nucleus = {"reference": lambda x: drop_tail(x, TOP_P + 1e-4), "check": are_possible}
    results = measure("sample", variants, preset, **inputs, **in_nucleus)
    copies = [
        in_copies(name, torch.randn(shaped(shape)), top_p=TOP_P)
        for name in ("sample", "truncated_softmax")
        for shape in shapes
    ]
    return [speedup(results, "sample", "sort and multinomial"), *copies]


def generate(preset: str, nearby: bool) -> list[Figure]:
    """distilgpt2 writes 16 tokens after prompts of 8. Its first run downloads the model."""
    work = "distilgpt2's generate"
    here = Path(__file__).resolve().parent  # transformers imports a package that has this file's name
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != here]
    try:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except (ImportError, OSError) as error:
        return [Figure(work, f"it needs transformers and the model ({error!r:.100})", math.nan)]
    model.generation_config.update(max_new_tokens=16, eos_token_id=None)  # so that every call does the same work
    settings = {
        f"defaults (top_k={TOP_K})": {},
        f"top_p={TOP_P}, default top_k": {"top_p": TOP_P},
        f"top_p={TOP_P}, top_k=0": {"top_p": TOP_P, "top_k": 0},
    }
    turns = {"smoke": 2, "quick": 5, "full": 15}[preset]
    figures = []
    for batch in (2, 12) if nearby else (1, 16):
        prompts = torch.randint(1000, (batch, 8))
        ours = partial(opstudy.kernels.generate, model, prompts, do_sample=True)
        stock = partial(model.generate, prompts, do_sample=True)
        for name, options in settings.items():
            ratios = take_turns(partial(ours, **options), partial(stock, **options), turns, 0)
            figures.append(over_turns(f"{work}, {name}, batch {batch}", "speed-up over model.generate", ratios))
        # Greedy decoding draws nothing, so this shows how much any sampler could still gain.
        ratios = take_turns(ours, partial(model.generate, prompts, do_sample=False), turns, 0)
        figures.append(over_turns(f"{work}, defaults, batch {batch}", "speed-up over greedy decoding", ratios))
    return figures


def other_inputs(preset: str, nearby: bool) -> list[Figure]:
    """Return the lowest speed-up among other dtypes and dims."""
    figures = []
    shape = "900×600" if nearby else "1000×500"
    inputs = [{"shape": shape, "dim": 0, "dtype": "float32"}]
    inputs += opstudy.grid(shape=shape, dim=[-1, 0], dtype=["bfloat16", "float16", "float64"])
    for name, rival, stock, options in [
        ("safe_softmax", "aten._safe_softmax", stock_softmax, SOFTMAX),
        ("cummax", "torch.cummax", torch.cummax, CUMMAX),
    ]:
        results = measure(f"{name}, other inputs", {OURS: direct(name), rival: stock}, preset, cases=inputs, **options)
        speedups = [speedup(results, f"{name}, worst other dtype or dim", rival, **case) for case in inputs]
        figures.append(min(speedups, key=lambda figure: figure.ratio))
    return figures


SECTIONS = {
    section.__name__: section
    for section in (
        softmax,
        runtimes,
        bfloat16,
        compilers,
        cummax,
        training,
        cummax_training,
        huge_pages,
        take_rows,
        small_inputs,
        busy_core,
        other_inputs,
        top_k,
        sampling,
        generate,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--preset", default="quick", choices=["smoke", "quick", "full"])
    parser.add_argument("--nearby", action="store_true", help="use neighbouring shapes instead")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section named {unknown[0]}; choose from {', '.join(SECTIONS)}")
    figures = [
        row for name in arguments.sections or SECTIONS for row in SECTIONS[name](arguments.preset, arguments.nearby)
    ]
    print(f"\n## On {THREADS} threads: geometric means over the shapes, with 95% intervals\n")
    print("| work | measure | ratio |", "| --- | --- | --- |", *figures, sep="\n")


if __name__ == "__main__":
    main()
