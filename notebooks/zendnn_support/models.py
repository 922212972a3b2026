"""Pretrained models through transformers: their inputs, their float64 answers, and how a worker prepares them."""

import importlib.util
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opstudy import Op, UsageError
from opstudy.errors import require_choice, require_whole_number
from zendnn_support import proof, ways
from zendnn_support.ways import Function, Way

Case = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """A pretrained model on Hugging Face."""

    hub_name: str
    loader: str  # the class of transformers that loads it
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
_PATCH_SIDE = 16  # in pixels
TRAINED_SIDE = 224  # of the images that ViT was trained on, in pixels
_MOST_TOKENS = 512
_attention_calls: Counter[str] = Counter()  # by the way's name, to prove that a model used its attention function


@dataclass(frozen=True)
class Sample:
    """A case's stored inputs. It is the first argument of every call."""

    model: str
    batch: int
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.model} {self.batch}x{self.tokens}"

    @property
    def file(self) -> Path:
        return ways.folder() / f"{self.name}.pt"


@dataclass(frozen=True)
class Limits:
    """What cannot be measured, or would take too long."""

    emulated_bfloat16: bool = False
    eager_only: Sequence[str] = ()
    missing: Mapping[str, str] = field(default_factory=dict)  # why each of these models could not be loaded

    def require(self, way: Way, sample: Sample) -> None:
        """Raise NotImplementedError, with the reason, if this way is not to be measured on this sample."""
        reason = self.missing.get(sample.model)
        if reason:
            raise NotImplementedError(f"not measured: {sample.model} could not be loaded: {reason}")
        most = MODELS[sample.model].emulated_tokens
        if self.emulated_bfloat16 and way.dtype == "bfloat16" and sample.batch * sample.tokens > most:
            raise NotImplementedError(f"not measured: this CPU emulates bfloat16, too slowly for over {most} tokens")
        if way.mode != "eager" and sample.model in self.eager_only:
            raise NotImplementedError(
                f"not measured: {sample.model} is compiled at the full preset, or with model_modes"
            )


class _Network(torch.nn.Module):
    """A model that takes only tensors and returns one tensor, as torch.export wants."""

    def __init__(self, name: str, dtype: torch.dtype, implementation: str, *, download: bool = False) -> None:
        super().__init__()
        transformers = importlib.import_module("transformers")
        transformers.logging.disable_progress_bar()
        loader = getattr(transformers, MODELS[name].loader)
        self.model = loader.from_pretrained(
            MODELS[name].hub_name, dtype=dtype, attn_implementation=implementation, local_files_only=not download
        )
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) == 1:
            (pixels,) = inputs
            return self.model(pixel_values=pixels, interpolate_pos_encoding=pixels.shape[-1] != TRAINED_SIDE)[0]
        ids, mask = inputs
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]


def fetch(cases: list[Case]) -> dict[str, str]:
    """Download the models, and store each case's inputs. Return the reason for each model that failed."""
    failures = {}
    for case in cases:
        sample = Sample(**case)
        try:
            _Network(sample.model, torch.float32, "sdpa", download=True)
            inputs = _photographs(sample) if MODELS[sample.model].sees_images else _prose(sample)
            torch.save(inputs, sample.file)
        except Exception as error:
            message = " ".join(str(error).split())
            failures[sample.model] = f"{type(error).__name__}: {message}"[:300]
    return failures


def _prose(sample: Sample) -> tuple[Tensor, ...]:
    """Return token ids and their mask, in which a batch's last row is padded.

    The text is Python's language reference, since random tokens give untypical errors.
    """
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(MODELS[sample.model].hub_name)
    words = importlib.import_module("pydoc_data.topics").topics["objects"].split()
    rows = [" ".join(np.resize(np.roll(words, -row * sample.tokens), sample.tokens)) for row in range(sample.batch)]
    ids = torch.tensor(tokenizer(rows, truncation=True, max_length=sample.tokens)["input_ids"])
    mask = torch.ones_like(ids)
    if sample.batch > 1:
        mask[-1, sample.tokens - sample.tokens // 4 :] = 0
    return ids, mask


def _photographs(sample: Sample) -> tuple[Tensor, ...]:
    """Return the photograph that comes with matplotlib, shifted a little for each row."""
    from matplotlib import cbook, image

    photograph = image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = torch.tensor(photograph).permute(2, 0, 1)[None] / 127.5 - 1
    side = _PATCH_SIDE * math.isqrt(sample.tokens - 1)
    pixels = torch.nn.functional.interpolate(pixels, (side, side), mode="bilinear", antialias=True)
    return (torch.cat([pixels.roll(8 * row, -1) for row in range(sample.batch)]).contiguous(),)


def setup(model: str, batch: int, tokens: int) -> tuple:
    """Return the sample and its tensors. A model that could not be loaded has none, and its variants say why."""
    ways.start_case()
    sample = Sample(model, batch, tokens)
    if not sample.file.exists():
        return (sample,)
    return (sample, *torch.load(sample.file))


def reference(sample: Sample, *inputs: Tensor) -> Tensor:
    """Return the model's output in float64. It is empty if the model cannot be loaded, when every variant declines."""
    if not inputs or not importlib.util.find_spec("transformers"):
        return torch.empty(0)
    return _Network(sample.model, torch.float64, "sdpa")(*inputs).float()


def prepare(way: Way, limits: Limits, sample: Sample, *inputs: Tensor) -> Function:
    """Return the function to time. Decline unless a call runs the code that the variant is named for."""
    dtype = getattr(torch, way.dtype)
    if way.is_zentorch:
        fallbacks = {"eager": proof.ATTENTION_FALLBACK, "compile": proof.BACK_END_FALLBACK, "export": ""}
        proof.require_cpu(dtype, fallbacks[way.mode])
    limits.require(way, sample)
    build = partial(_Network, sample.model, dtype, _registered_attention(way))
    network = ways.made_ready(way, build, inputs, sample.name)

    def call(_: Sample, *inputs: Tensor) -> Tensor:
        return network(*inputs)

    counts_attention_calls = callable(way.attention) and way.mode == "eager"
    if way.is_zentorch or counts_attention_calls:
        reading = probe(way, call, sample, *inputs)
        if way.is_zentorch:
            proof.require_zentorch_ops(reading)
        if counts_attention_calls and not reading["attention_calls"]:
            raise NotImplementedError("not measured: the model never called this attention function")
    return call


def _registered_attention(way: Way) -> str:
    """Register the way's attention function with transformers, and return the name by which that knows it."""
    function = way.attention
    if isinstance(function, str):
        return function

    def counted(*arguments: Any, **options: Any) -> Any:
        _attention_calls[way.name] += 1
        return function(*arguments, **options)

    transformers = importlib.import_module("transformers")
    name = re.sub(r"\W", "_", way.name)
    transformers.AttentionInterface.register(name, counted if way.mode == "eager" else function)
    transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()[way.masks])
    return name


def relative_error(output: Tensor, answer: Tensor) -> float:
    """Return the larger of two relative errors: the plain one, and the one about each row's mean.

    GPT-2's logits share an offset, which would hide most errors from the first.
    """
    error = output.float() - answer
    return float(torch.maximum(error.norm() / answer.norm(), _centred(error).norm() / _centred(answer).norm()))


def same_predictions(output: Tensor, answer: Tensor) -> float:
    """Return the share of rows whose largest logit is the right one."""
    return float((output.argmax(-1) == answer.argmax(-1)).double().mean())


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def check(output: Tensor, answer: Tensor) -> None:
    """Raise AssertionError if the output is further from the answer than its dtype allows."""
    if output.shape != answer.shape:
        raise AssertionError(f"shape is {tuple(output.shape)}, expected {tuple(answer.shape)}")
    error, most = relative_error(output, answer), MOST_ERROR[output.dtype]
    if not error <= most:
        raise AssertionError(f"its relative error is {error:.3g}, and may be at most {most:g}")


def probe(way: Way, function: Function, sample: Sample, *inputs: Tensor) -> dict[str, Any]:
    """Profile one call, and add how often it used the way's attention function."""
    _attention_calls.clear()
    reading = proof.profiled(function, sample, *inputs)
    if way.mode == "export":
        reading["zentorch_ops"] |= proof.ops_in_package(ways.package(way, sample.name))
    return reading | {"attention_calls": _attention_calls[way.name]}


def cases(names: list[str], batch: int, tokens: int, side: int = TRAINED_SIDE) -> list[Case]:
    """Return a case for each model. Text has `tokens` tokens, and an image's count follows from its `side`."""
    for name in names:
        require_choice("model", name, MODELS)
    if not names:
        raise UsageError(f"models is empty; choose from: {', '.join(MODELS)}")
    require_whole_number("batch", batch)
    require_whole_number("tokens", tokens, least=4, most=_MOST_TOKENS)
    patches = (side // _PATCH_SIDE) ** 2 + 1  # and the class token
    return [
        {"model": name, "batch": batch, "tokens": patches if MODELS[name].sees_images else tokens} for name in names
    ]


def with_short_cases(model_cases: list[Case]) -> list[Case]:
    """Add a short case after each one that is too long for emulated bfloat16."""
    extended = []
    for case in model_cases:
        extended.append(case)
        most = MODELS[case["model"]].emulated_tokens
        if case["batch"] * case["tokens"] > most:
            extended.append(case | {"batch": 1, "tokens": min(most, case["tokens"])})
    return extended


def _footprint(model: str, batch: int, tokens: int) -> float:
    """Return the bytes of the outputs, the copies that checking makes, and attention's scores, without the weights."""
    width = 50257 if model == "distilgpt2" else 3072
    return batch * tokens * (24 * width + 144 * tokens)


METRICS = {"error": relative_error, "same_predictions": same_predictions}
OP = Op("whole models", reference=reference, check=check, setup=setup, footprint=_footprint)
