"""Pretrained models through transformers: their inputs, their float64 answers, and the ways to run them."""

import importlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opstudy.errors import require_choice, require_whole_number
from opstudy.spec import Case, Function, Op
from opstudy.studies.zendnn import attention, modes, proof


@dataclass(frozen=True)
class Model:
    hub_name: str
    loader: str
    # On a CPU without bfloat16 instructions, a call on more tokens than this takes many seconds.
    emulated_tokens: int
    sees_images: bool = False
    gives_logits: bool = True


MODELS = {
    "MiniLM": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 128, gives_logits=False),
    "distilgpt2": Model("distilbert/distilgpt2", "AutoModelForCausalLM", 8),
    "ViT": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", 197, sees_images=True),
}
# Stock bfloat16 is off by up to 5% (distilgpt2), and stock float32 by under 0.001%.
MOST_ERROR = {torch.float32: 1e-4, torch.bfloat16: 0.1}
_PATCH, TRAINED_SIDE = 16, 224  # pixels
_ATTENTION = {"stock": "sdpa", "unfused": "eager"}


@dataclass(frozen=True)
class Sample:
    """A case's stored inputs and answer. It is the first argument of every call."""

    folder: Path
    model: str
    batch: int
    tokens: int

    @property
    def file(self) -> Path:
        return self.folder / f"{self.model} {self.batch}x{self.tokens}.pt"

    def package(self, way: modes.Way) -> Path:
        return self.file.with_suffix(f".{way.name}.pt2")


@dataclass(frozen=True)
class Limits:
    """What would take too long."""

    emulated_bfloat16: bool = False
    eager_only: Sequence[str] = ()

    def require(self, way: modes.Way, sample: Sample) -> None:
        most = MODELS[sample.model].emulated_tokens
        if self.emulated_bfloat16 and way.dtype == "bfloat16" and sample.batch * sample.tokens > most:
            raise NotImplementedError(f"not measured: this CPU emulates bfloat16, too slowly for over {most} tokens")
        if way.mode != "eager" and sample.model in self.eager_only:
            raise NotImplementedError(
                f"not measured: {sample.model} is compiled at the full preset, or with model_modes"
            )


class _Network(torch.nn.Module):
    """Tensors in and one tensor out, as torch.export wants."""

    def __init__(self, name: str, dtype: torch.dtype, implementation: str, *, download: bool = False) -> None:
        super().__init__()
        transformers = importlib.import_module("transformers")
        transformers.logging.disable_progress_bar()
        attention.register()
        self.model = getattr(transformers, MODELS[name].loader).from_pretrained(
            MODELS[name].hub_name, dtype=dtype, attn_implementation=implementation, local_files_only=not download
        )
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) == 1:
            return self.model(pixel_values=inputs[0], interpolate_pos_encoding=inputs[0].shape[-1] != TRAINED_SIDE)[0]
        return self.model(input_ids=inputs[0], attention_mask=inputs[1], use_cache=False)[0]


def fetch(folder: str, cases: str) -> None:
    """Set-up: download the models, store each case's inputs and answer, and print why any model failed."""
    torch.set_grad_enabled(False)
    samples, failures = [Sample(Path(folder), **case) for case in json.loads(cases)], {}
    for name in dict.fromkeys(sample.model for sample in samples):
        try:
            network = _Network(name, torch.float64, "sdpa", download=True)
            for sample in (sample for sample in samples if sample.model == name):
                inputs = _photographs(sample) if MODELS[name].sees_images else _prose(sample)
                torch.save({"inputs": inputs, "answer": network(*inputs).float()}, sample.file)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
    print(json.dumps(failures))


def _prose(sample: Sample) -> tuple[Tensor, ...]:
    """Python's language reference, since random tokens give untypical errors. A batch's last row is padded."""
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(MODELS[sample.model].hub_name)
    words = importlib.import_module("pydoc_data.topics").topics["objects"].split()
    rows = [" ".join(np.resize(np.roll(words, -row * sample.tokens), sample.tokens)) for row in range(sample.batch)]
    ids = torch.tensor(tokenizer(rows, truncation=True, max_length=sample.tokens)["input_ids"])
    mask = torch.ones_like(ids)
    if sample.batch > 1:
        mask[-1, sample.tokens - sample.tokens // 4 :] = 0
    return ids, mask


def _photographs(sample: Sample) -> tuple[Tensor, ...]:
    """The photograph that comes with matplotlib, shifted a little for each row."""
    from matplotlib import cbook, image

    photograph = image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = torch.tensor(photograph).permute(2, 0, 1)[None] / 127.5 - 1
    side = _PATCH * math.isqrt(sample.tokens - 1)
    pixels = torch.nn.functional.interpolate(pixels, (side, side), mode="bilinear", antialias=True)
    return (torch.cat([pixels.roll(8 * row, -1) for row in range(sample.batch)]).contiguous(),)


def setup(folder: Path, model: str, batch: int, tokens: int) -> tuple:
    modes.start_case()
    sample = Sample(folder, model, batch, tokens)
    return sample, *torch.load(sample.file, mmap=True)["inputs"]


def reference(sample: Sample, *_: Tensor) -> Tensor:
    return torch.load(sample.file, mmap=True)["answer"]


def prepare(way: modes.Way, limits: Limits, sample: Sample, *inputs: Tensor) -> Function:
    dtype, zentorch = getattr(torch, way.dtype), way.library == "zentorch"
    if zentorch:
        fallbacks = {"eager": modes.ATTENTION_FALLBACK, "compile": modes.BACK_END_FALLBACK}
        proof.require_cpu(dtype, fallbacks.get(way.mode, ""))
    limits.require(way, sample)
    implementation = _ATTENTION.get(way.library, way.library) if way.mode == "eager" else "sdpa"
    build = partial(_Network, sample.model, dtype, implementation)
    ready: Function
    if way.mode == "export":
        ready = modes.exported(build, inputs, sample.package(way), zentorch_pass=zentorch)
    else:
        ready = modes.compiled(build(), inputs, way.library) if way.mode == "compile" else build()

    def call(_: Sample, *inputs: Tensor) -> Tensor:
        return ready(*inputs)

    if zentorch:
        proof.require_zentorch_ops(probe(way, call, sample, *inputs))
    if way.library == "opstudy" and not probe(way, call, sample, *inputs)["kernel_calls"]:
        raise NotImplementedError("not measured: the model never called opstudy's kernel")
    return call


def relative_error(output: Tensor, answer: Tensor) -> float:
    """Also taken about each row's mean, since GPT-2's logits share an offset that would hide most errors."""
    error = output.float() - answer
    return float(torch.maximum(error.norm() / answer.norm(), _centred(error).norm() / _centred(answer).norm()))


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def check(output: Tensor, answer: Tensor) -> None:
    if output.shape != answer.shape:
        raise AssertionError(f"shape is {tuple(output.shape)}, expected {tuple(answer.shape)}")
    error, most = relative_error(output, answer), MOST_ERROR[output.dtype]
    if not error <= most:
        raise AssertionError(f"its relative error is {error:.3g}, and may be at most {most:g}")


def probe(way: modes.Way, function: Function, sample: Sample, *inputs: Tensor) -> dict[str, Any]:
    attention.kernel_calls.clear()
    output, seen = proof.profiled(function, sample, *inputs)
    if way.mode == "export":
        seen["zentorch_ops"] |= proof.ops_in_package(sample.package(way))
    answer = reference(sample)
    seen |= {"error": relative_error(output, answer), "kernel_calls": attention.kernel_calls.total()}
    if MODELS[sample.model].gives_logits:
        same = output.argmax(-1) == answer.argmax(-1)
        seen |= {"same_predictions": int(same.sum()), "predictions": same.numel()}
    return seen


def cases(names: list[str], batch: int, tokens: int, side: int = TRAINED_SIDE) -> list[Case]:
    for name in names:
        require_choice("model", name, MODELS)
    require_whole_number("batch", batch)
    require_whole_number("tokens", tokens, least=4, most=512)
    patches = (side // _PATCH) ** 2 + 1  # and the class token
    return [
        {"model": name, "batch": batch, "tokens": patches if MODELS[name].sees_images else tokens} for name in names
    ]


def with_short_cases(given: list[Case]) -> list[Case]:
    """After each case that is too long for emulated bfloat16, one that is not."""
    chosen = []
    for case in given:
        most = MODELS[case["model"]].emulated_tokens
        short = case | {"batch": 1, "tokens": min(most, case["tokens"])}
        chosen += [case, short] if case["batch"] * case["tokens"] > most else [case]
    return chosen


def _footprint(model: str, batch: int, tokens: int) -> float:
    """Outputs, the copies that checking makes, and attention's scores; the weights come on top."""
    width = 50257 if model == "distilgpt2" else 3072
    return batch * tokens * (24 * width + 144 * tokens)


OP = Op("whole models", reference=reference, check=check, setup=setup, footprint=_footprint)
