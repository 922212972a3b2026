"""`generate` against the method that it replaces, on tiny models that have settings of their own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from opstudy.kernels import _generation, generate, sample, truncated_softmax

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.extras]

VOCABULARY = 200
PROMPTS = torch.tensor([[5, 9, 5], [7, 3, 8]])
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OWN_SETTINGS = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3, "max_new_tokens": 5}


def decoder(kind=None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=1, initializer_range=0.2)
    model = (kind or transformers.GPT2LMHeadModel)(config).eval()
    model.generation_config = transformers.GenerationConfig(**OWN_SETTINGS, **TOKENS)
    return model


@pytest.fixture
def model():
    return decoder()


@pytest.fixture
def draws(monkeypatch):
    """The options, the distribution and the tokens of each of the kernel's draws."""
    made = []

    def recording_sample(scores, **options):
        tokens = sample(scores, **options)
        made.append((options, truncated_softmax(scores, **options), tokens))
        return tokens

    monkeypatch.setattr(_generation, "sample", recording_sample)
    return made


def assert_same_distributions(model, draws, *args, **kwargs):
    """Make transformers draw the kernel's tokens, and compare the distributions at every step. Return our output."""
    ours = generate(model, *args, **kwargs)
    assert draws, "the kernel was not used"
    remaining = iter(draws)

    def replay(probabilities, num_samples):
        _, our_probabilities, tokens = next(remaining)
        assert_close(our_probabilities, probabilities, rtol=1e-4, atol=1e-12)
        return tokens[:, None]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "multinomial", replay)
        theirs = model.generate(*args, **kwargs)
    assert next(remaining, None) is None
    assert torch.equal(getattr(ours, "sequences", ours), getattr(theirs, "sequences", theirs))
    return ours


def assert_runs_unchanged(model, draws, *args, **kwargs):
    torch.manual_seed(1)
    ours = generate(model, *args, **kwargs)
    torch.manual_seed(1)
    assert torch.equal(ours, model.generate(*args, **kwargs))
    assert not draws


def favour_even_tokens(input_ids, scores):
    return scores + (torch.arange(VOCABULARY) % 2 == 0)


class ShiftedTopK(transformers.TopKLogitsWarper):
    def __call__(self, input_ids, scores):
        return super().__call__(input_ids, scores).roll(1, -1)


ALL_THREE = "temperature top_k top_p"
NO_WARPERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
SYNTH_ID = transformers.SynthIDTextWatermarkingConfig(ngram_len=2, keys=[3, 5, 7])

# The settings, and the options that the kernel should take over.
SETTINGS = {
    "the model's own": ({}, ALL_THREE),
    "keywords": ({"temperature": 1.4, "top_k": 90, "top_p": 0.7, "min_p": 0.3}, f"{ALL_THREE} min_p"),
    "top_k=0": ({"top_k": 0}, "temperature top_p"),
    "top_k above the vocabulary": ({"top_k": 999}, ALL_THREE),
    "no warpers": (NO_WARPERS, ""),
    "penalties": ({"no_repeat_ngram_size": 1, "bad_words_ids": [[4], [6]], "min_new_tokens": 3}, ALL_THREE),
    "guidance": ({"guidance_scale": 1.5}, ALL_THREE),
    "allowed tokens": ({"prefix_allowed_tokens_fn": lambda row, ids: [10 + row, 20, 30]}, ALL_THREE),
    "several sequences": ({"num_return_sequences": 3}, ALL_THREE),
    "early stops": ({"eos_token_id": list(range(2, 70))}, ALL_THREE),
    "padding": ({"attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]])}, ALL_THREE),
    "no cache": ({"use_cache": False}, ALL_THREE),
    "a user's processor": ({"logits_processor": [favour_even_tokens]}, ALL_THREE),
    "a warper that the kernel lacks": ({"typical_p": 0.5}, ""),
    "a watermark": ({"watermarking_config": transformers.WatermarkingConfig(bias=3.0)}, ""),
    "a SynthID watermark": ({"watermarking_config": SYNTH_ID}, ""),
    "renormalized": ({"renormalize_logits": True}, ""),
    **{
        name: (NO_WARPERS | {"logits_processor": warpers}, options)
        for name, warpers, options in [
            ("another order", [transformers.TopPLogitsWarper(0.5), transformers.TopKLogitsWarper(20)], "top_k"),
            ("one warper twice", [transformers.TopPLogitsWarper(0.5), transformers.TopPLogitsWarper(0.6)], "top_p"),
            ("a subclass", [ShiftedTopK(5)], ""),
            ("a finite filter", [transformers.TopKLogitsWarper(5, filter_value=-1.0)], ""),
            ("several tokens kept", [transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=9)], ""),
        ]
    },
}


@pytest.mark.parametrize(("settings", "options"), SETTINGS.values(), ids=SETTINGS)
def test_each_step_has_the_distribution_of_transformers(settings, options, model, draws):
    assert_same_distributions(model, draws, PROMPTS, **settings)
    assert set(draws[0][0]) == set(options.split())


def test_the_tokens_follow_the_scores_of_transformers(model):
    output = model.generate(PROMPTS[:1], max_new_tokens=1, return_dict_in_generate=True, output_scores=True)
    expected = output.scores[0][0].double().softmax(0) * 5000
    tokens = generate(model, PROMPTS[:1], max_new_tokens=1, num_return_sequences=5000)[:, -1]
    counts = tokens.bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_the_default_top_k_applies(model, draws):
    model.generation_config = transformers.GenerationConfig(**TOKENS)
    assert_same_distributions(model, draws, input_ids=PROMPTS, do_sample=True, max_new_tokens=2)
    assert draws[0][0] == {"top_k": 50}


def test_a_generation_config_applies_and_nothing_is_left_changed(model, draws):
    config = transformers.GenerationConfig(do_sample=True, top_k=7, max_new_tokens=3)
    before = config.to_dict(), model.generation_config.to_dict(), set(vars(model))
    assert_same_distributions(model, draws, PROMPTS, config)
    assert draws[0][0]["top_k"] == 7
    with pytest.raises(ValueError, match="top_q"):
        generate(model, PROMPTS, top_q=0.9)
    assert (config.to_dict(), model.generation_config.to_dict(), set(vars(model))) == before


def test_a_warper_that_its_user_adjusts(model, draws):
    warper = transformers.TemperatureLogitsWarper(1.0)

    def cool_down(input_ids, scores):
        warper.temperature = 3 / input_ids.shape[1]
        return scores

    assert_same_distributions(model, draws, PROMPTS, logits_processor=[cool_down, warper], **NO_WARPERS)
    assert [options["temperature"] for options, _, _ in draws[:2]] == [1, 0.75]


def test_an_encoder_and_decoder(draws):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(**OWN_SETTINGS, **TOKENS, decoder_start_token_id=0)
    written = assert_same_distributions(model, draws, PROMPTS, encoder_repetition_penalty=1.5, num_return_sequences=2)
    assert written.shape == (4, 6)


def test_a_compiled_model(model, draws):
    assert_same_distributions(torch.compile(model, backend="eager"), draws, PROMPTS)


def test_a_streamer_gets_every_token(model, draws):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    streamer = Streamer()
    written = generate(model, PROMPTS, streamer=streamer)
    assert streamer.pop() == "end"
    assert torch.equal(torch.column_stack(streamer), written)
    assert len(draws) == 5


def test_raw_logits_are_returned(model, draws):
    output = assert_same_distributions(model, draws, PROMPTS, return_dict_in_generate=True, output_logits=True)
    assert_close(output.logits[0], model(PROMPTS).logits[:, -1])


def test_scores_and_transition_scores_are_those_of_transformers(model):
    outputs = []
    for write in (model.generate, lambda *args, **kwargs: generate(model, *args, **kwargs)):
        torch.manual_seed(1)
        output = write(PROMPTS, return_dict_in_generate=True, output_scores=True)
        transitions = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
        outputs.append((output.sequences, output.scores, transitions))
    assert_close(*outputs, rtol=0, atol=0)


def test_a_seed_repeats_the_tokens(model):
    written = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        written.append(generate(model, PROMPTS).tolist())
    assert written[0] == written[1] != written[2]


@pytest.mark.parametrize("settings", [{"do_sample": False}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_other_ways_of_decoding_run_unchanged(settings, model, draws):
    assert_runs_unchanged(model, draws, PROMPTS[:1], **settings)
    model.generation_config.update(**settings)
    assert_runs_unchanged(model, draws, PROMPTS[:1])


def test_an_assistant_runs_unchanged(model, draws):
    assistant = decoder()
    assert_runs_unchanged(model, draws, PROMPTS[:1], assistant_model=assistant)
    assert_runs_unchanged(model, draws, PROMPTS[:1], None, None, None, None, None, assistant)


def test_another_loop_runs_unchanged(model, draws):
    def loop(model, input_ids, logits_processor, generation_config, **_):
        return logits_processor(input_ids, model(input_ids).logits[:, -1])

    class WithItsOwnLoop(transformers.GPT2LMHeadModel):
        _sample = loop

    class WithItsOwnGenerate(transformers.GPT2LMHeadModel):
        def generate(self, prompts):
            return super().generate(prompts, custom_generate=loop)

    assert_runs_unchanged(model, draws, PROMPTS, custom_generate=loop)
    assert_runs_unchanged(decoder(WithItsOwnLoop), draws, PROMPTS)
    assert_runs_unchanged(decoder(WithItsOwnGenerate), draws, PROMPTS)


@pytest.mark.parametrize("version", ["4.55.4", "6.0.0.dev0"])
def test_an_unknown_version_runs_unchanged(version, model, draws, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    assert_runs_unchanged(model, draws, PROMPTS)


def test_only_a_model_on_a_cpu_suits_the_kernel(model):
    assert _generation._suits_kernel(model)
    assert not _generation._suits_kernel(model.to("meta"))


def test_a_call_made_meanwhile_is_left_alone(model, draws):
    def call_before_processors_are_built(model_kwargs):
        del model._validate_model_kwargs
        model.generate(PROMPTS)

    model._validate_model_kwargs = call_before_processors_are_built
    generate(model, PROMPTS, top_k=3, max_new_tokens=1)
    assert [options["top_k"] for options, _, _ in draws] == [3]


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="generate has no paged cache yet")
def test_continuous_batching_keeps_its_processors(model):
    built = []

    def generate_batch(generation_config, **_):
        built.extend(model._get_logits_processor(generation_config))
        return {}

    model.generate_batch = generate_batch
    generate(model, PROMPTS, cache_implementation="paged", repetition_penalty=1.0)
    assert type(built[-1]) is transformers.TopPLogitsWarper


def test_threads_that_share_a_model_keep_their_own_settings(model):
    before, both_have_started = set(vars(model)), Barrier(2, timeout=60)

    def write(token):
        def allow_one_token(row, ids):
            both_have_started.wait()
            return [token]

        return generate(model, PROMPTS[:1], prefix_allowed_tokens_fn=allow_one_token)[0, 3:].tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(write, [10, 20])) == [[10] * 5, [20] * 5]
    assert set(vars(model)) == before


def test_importing_the_kernels_does_not_import_transformers():
    code = "import sys, opstudy.kernels; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
