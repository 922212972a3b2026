"""Run the `generate` of a transformers model, with `sample` in place of its last warpers and its draw.

transformers resolves the settings and runs the loop. Only the list of logits processors that it built is changed, so
no setting needs to be known here. Its public hooks do not serve: a logits processor cannot see that list, and
`custom_generate` is not handed the streamer, the tokenizer or the assistant.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._sampling import sample
from ._target import CAN_COMPILE

_BUILDER = "_get_logits_processor"  # the model's method that turns the resolved settings into a list of processors
_OLDEST_VERSION, _FIRST_UNKNOWN_VERSION = (4, 56), (6, 0)


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return `model.generate(*args, **kwargs)`, drawing the tokens with `sample` where that is faster.

    The settings and the distribution are the same, but a seed gives other tokens. A call that the kernel does not suit,
    such as one with beams, an assistant or `output_scores`, or on a GPU, runs unchanged.

    >>> from transformers import AutoModelForCausalLM, GPT2Config
    >>> model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=12, eos_token_id=None))
    >>> generate(model, torch.tensor([[464, 3290]]), do_sample=True, top_p=0.9, max_new_tokens=3).shape
    torch.Size([1, 5])
    """
    # A wrapper, such as that of torch.compile, can hand out the method of the model inside it.
    owner = getattr(model.generate, "__self__", None)
    if not _suits_kernel(owner):
        return model.generate(*args, **kwargs)
    call = inspect.signature(model.generate).bind(*args, **kwargs)
    if call.arguments.get("assistant_model") is not None or call.arguments.get("custom_generate") is not None:
        return model.generate(*args, **kwargs)
    given_processors = list(call.arguments.get("logits_processor") or [])
    call.arguments["logits_processor"] = given_processors
    with _kernel_in_processors(owner, given_processors):
        return model.generate(*call.args, **call.kwargs)


def _suits_kernel(model: Any) -> bool:
    """Return whether the model is on a CPU, and decodes with the stock loop of a known version of transformers."""
    import transformers

    version = tuple(int(number) for number in transformers.__version__.split(".")[:2])
    if not _OLDEST_VERSION <= version < _FIRST_UNKNOWN_VERSION:
        return False
    stock: Any = transformers.GenerationMixin
    if not isinstance(model, stock) or not all(hasattr(stock, name) for name in (_BUILDER, "_sample")):
        return False
    has_stock_loop = type(model).generate is stock.generate and type(model)._sample is stock._sample
    return has_stock_loop and "generate" not in vars(model) and model.device.type == "cpu" and CAN_COMPILE


@contextmanager
def _kernel_in_processors(model: Any, given_processors: list[Any]) -> Iterator[None]:
    """Put the kernel into the list of processors that the model builds around `given_processors`.

    That very object marks our call. Other threads, and continuous batching, build lists that must stay as they are.
    """
    build = getattr(model, _BUILDER)

    def build_and_edit(generation_config: Any, *args: Any, **kwargs: Any) -> list[Any]:
        processors = build(generation_config, *args, **kwargs)
        if kwargs.get("logits_processor") is given_processors:
            restore()  # at once, so that another thread's call can have its turn
            _draw_with_kernel(processors, generation_config)
        return processors

    def restore() -> None:
        if vars(model).get(_BUILDER) is build_and_edit:
            delattr(model, _BUILDER)

    vars(model).setdefault(_BUILDER, build_and_edit)  # if another has replaced the method, this call is not edited
    try:
        yield
    finally:
        restore()


def _draw_with_kernel(processors: list[Any], settings: Any) -> None:
    """Replace the warpers that end the list, as far as `sample` has them in that order, with a draw."""
    import transformers

    returns_scores = settings.return_dict_in_generate and settings.output_scores  # a draw would overwrite them
    if settings.get_generation_mode() != "sample" or returns_scores:
        return
    last_to_first = {
        "min_p": transformers.MinPLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "temperature": transformers.TemperatureLogitsWarper,
    }
    warpers = {}
    for option, kind in last_to_first.items():
        if processors and _is_plain_warper(processors[-1], kind):
            warpers[option] = processors.pop()
    processors.append(_Draw(warpers))
    # The settings are this call's own copy. With one token left, `argmax` finds it much sooner than `multinomial`.
    settings.do_sample = False


def _is_plain_warper(processor: Any, kind: type) -> bool:
    """Return whether `processor` does just what the option of `sample` does. A subclass may do anything."""
    if type(processor) is not kind:
        return False
    drops_tokens = getattr(processor, "filter_value", -math.inf) == -math.inf
    return drops_tokens and getattr(processor, "min_tokens_to_keep", 1) == 1


@dataclass(frozen=True)
class _Draw:
    """A logits processor that draws a token as it would be drawn after `warpers`, and masks all the others."""

    warpers: dict[str, Any]  # by the name of the option of `sample`, which is also that of the warper's attribute

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # They are read at each step, since a user may adjust a warper of their own as the text grows.
        options = {option: getattr(warper, option) for option, warper in self.warpers.items()}
        tokens = sample(scores, **options)
        return torch.full_like(scores, -math.inf).scatter_(-1, tokens.unsqueeze(-1), 0.0)
