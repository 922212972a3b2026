"""Real models, and other libraries' tables, go through `compare` as they are."""

import copy

import numpy as np
import pytest
import torch

from opstudy import Variant, compare

pytestmark = [pytest.mark.slow, pytest.mark.extras, pytest.mark.filterwarnings("ignore")]
SMOKE = {"preset": "smoke", "threads": 1, "timeout": 300}


def rows_of(variants, **options):
    results = compare(variants, **SMOKE | options)
    assert results.checks.message.tolist() == []  # no variation fails a variant that is right
    return results.summary.set_index("variant")


def assert_statuses(rows, expected):
    assert ", ".join(rows.status) == expected, rows.message.to_dict()


@pytest.fixture(scope="module")
def gpt2():
    """distilgpt2 with each kind of attention, and with a fault in one layer's scale."""
    from transformers import AutoModelForCausalLM

    def load(attention):
        options = {"attn_implementation": attention, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)

    models = {"eager": load("eager"), "sdpa": load("sdpa"), "faulty": load("sdpa")}
    models["faulty"].transformer.h[3].attn.scaling *= 1.01
    return models


def tokens(length=16):
    return torch.randint(50_000, (2, length))


def test_a_forward_pass_of_distilgpt2(gpt2):
    rows = rows_of(gpt2, setup=tokens, reference=gpt2["eager"])
    assert_statuses(rows, "ok, ok, wrong")
    assert "random" not in rows.message["faulty"]


def test_a_decoding_step_of_distilgpt2(gpt2):
    def setup():
        with torch.no_grad():
            return tokens(1), gpt2["eager"](tokens()).past_key_values

    def decoding(model):
        return lambda token, cache: model(token, past_key_values=cache).logits

    def forgets(token, cache):
        logits = decoding(gpt2["sdpa"])(token, cache)
        cache.crop(-1)
        return logits

    variants = {name: Variant(decoding(gpt2[name]), mutates=True) for name in ("eager", "sdpa")}
    variants |= {"forgets": Variant(forgets, mutates=True), "undeclared": decoding(gpt2["sdpa"])}
    rows = rows_of(variants, setup=setup, inference=True)
    assert_statuses(rows, "ok, ok, wrong, wrong")
    assert "`cache.layers.0.keys`" in rows.message["forgets"]
    assert rows.message["undeclared"] == "changed its input `cache`. If it is meant to, give it mutates=True"


def test_a_training_step_of_distilgpt2(gpt2):
    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(ids):
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return Variant(step, mutates=True)

    assert_statuses(rows_of({name: training(model) for name, model in gpt2.items()}, setup=tokens), "ok, ok, wrong")


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_resnet_in_training_mode_against_its_channels_last_copy(has_reference):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model = ResNetForImageClassification(config).train()
    faulty = copy.deepcopy(model)
    faulty.resnet.encoder.stages[1].layers[0].layer[0].normalization.eps = 1e-2
    variants = {"as built": model, "channels_last": copy.deepcopy(model).to(memory_format=torch.channels_last)}
    options = {"backward": True, "reference": model if has_reference else None}
    rows = rows_of(variants | {"faulty": faulty}, setup=lambda: torch.randn(2, 3, 96, 96), **options)
    assert_statuses(rows, "ok, ok, wrong")


def test_an_encoder_in_three_precisions_is_plotted_by_speed_and_accuracy():
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    model = BertModel(BertConfig()).eval()
    halved = copy.deepcopy(model).bfloat16()
    faulty = copy.deepcopy(halved)
    del faulty.encoder.layer[-1]

    def int8(_):
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)

    def cosine(actual, expected):
        return torch.cosine_similarity(actual[0].float(), expected[0], -1).min()

    variants = {
        "float32": model,
        "bfloat16": Variant(halved, tolerance=0.1),
        "int8": Variant(prepare=int8, tolerance=0.5),
        "bfloat16, undeclared": halved,
        "a layer short": Variant(faulty, tolerance=0.1),
    }
    options = {"setup": lambda: torch.randint(30_000, (1, 32)), "inference": True, "metrics": {"cosine": cosine}}
    results = compare(variants, **options | SMOKE)
    rows = results.summary.set_index("variant")
    assert_statuses(rows, "ok, ok, ok, wrong, wrong")
    assert results.checks.message.tolist() == []
    assert (rows.seconds > 0).all()
    assert 0 == rows.max_error["float32"] < rows.max_error["bfloat16"] < rows.max_error["a layer short"]
    assert rows.metric_cosine["bfloat16"] > 0.999 > rows.metric_cosine["a layer short"]
    for x in ("max_error", "metric_cosine"):
        assert all(name in results.plot(x=x).svg() for name in variants)


def test_polars_frames_are_compared_by_name_and_exactly(run):
    import polars as pl

    def frame(x, names="ab", later=0):
        return pl.DataFrame({names[0]: (x * 1000).astype(int) + 2**60 + later, names[1]: x})

    variants = {
        "a": frame,
        "b": frame,
        "swapped": lambda x: frame(x, "ba"),
        "later": lambda x: frame(x, later=10**6),
    }
    assert_statuses(run(variants, lambda: np.random.rand(9)), "ok, ok, wrong, wrong")
