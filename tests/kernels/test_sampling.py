import itertools
from math import inf, nan

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from opstudy.kernels import _sampling, sample, truncated_softmax

pytestmark = pytest.mark.slow

# Each dtype takes seconds to compile.
FLOATS = [
    torch.float32,
    *(pytest.param(getattr(torch, name), marks=pytest.mark.extras) for name in ("float16", "float64")),
]
OPTIONS = [
    {},
    *({"top_p": p} for p in (0, 0.03, 0.5, 0.9, 0.999, 1)),
    *({"top_k": k} for k in (0, 1, 3, 50, 700, 10**30)),
    *({"min_p": p} for p in (0, 0.05, 1)),
    {"temperature": 0.7, "top_k": 40, "top_p": 0.8},
    {"temperature": 3.0, "top_p": 0.6, "min_p": 0.5},
    {"temperature": 1.3, "top_k": 900, "top_p": 0.95, "min_p": 0.01},
]


@pytest.fixture(params=["kernel", "stock"])
def route(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "stock":
        monkeypatch.setattr(_sampling, "_suits_kernel", lambda _: False)


def rows_of_every_kind(length, dtype=torch.float32):
    """Flat, peaked, nearly equal, equal, tied, sorted, far from zero, and masked in three ways."""
    noise, few = torch.randn(length), torch.full((length,), -inf)
    few[torch.randint(length, (3,))] = torch.randn(3)
    is_masked = (torch.rand(length) < 0.5) & (noise < noise.max())
    rows = [noise, 5 * noise, noise / 1e9, 0 * noise, noise.round(), noise.sort().values, 3 * noise - 90, few]
    masked = [noise.to(dtype).masked_fill(is_masked, low) for low in (-inf, torch.finfo(dtype).min)]
    return torch.stack([*(row.to(dtype) for row in rows), *masked])


def kept_by_definition(x, leeway, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """In float64, with each limit on probability moved by a factor of `leeway`. Above 1, fewer are kept."""
    x, order = x.double().sort(stable=True)
    weights = ((x - x[:, -1:]) / temperature).exp()
    if top_k:
        weights = weights * (x >= x[:, -min(top_k, x.shape[1]), None])
    kept = weights.cumsum(1) > (1 - (1 if top_p is None else top_p)) * leeway * weights.sum(1, keepdim=True)
    kept &= weights >= (min_p or 0) * leeway
    kept[:, -1] = True
    return kept.scatter(1, order, kept)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_kept_tokens_and_their_probabilities(dtype, route):
    for length, options in itertools.product([1, 2, 5, 63, 64, 65, 1025, 3001], OPTIONS):
        x = rows_of_every_kind(length, dtype)
        out = truncated_softmax(x, **options)
        surely, maybe = (kept_by_definition(x, leeway, **options) for leeway in (1 + 2e-5, 1 - 2e-5))
        kept = surely | (maybe & (out > 0))
        expected = (x.double() / options.get("temperature", 1)).masked_fill(~kept, -inf).softmax(1)
        assert_close(out, expected.to(dtype), rtol=2e-5 + torch.finfo(dtype).eps, atol=torch.finfo(dtype).tiny)
        assert maybe.gather(1, sample(x, **options)[:, None]).all()


@pytest.mark.parametrize(
    ("probabilities", "options", "kept"),
    [
        ([0.1] * 10, {"top_p": 0.3}, [7, 8, 9]),
        ([0.1] * 10, {"top_p": 0.31}, [6, 7, 8, 9]),
        ([0.1] * 10, {"top_p": 0}, [9]),
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0.7}, [0, 1]),
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0.9}, [0, 1, 2]),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.55}, [0]),  # top-p sees what top-k left
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0.55, "min_p": 0.6}, [0, 1]),  # and min-p comes last
        ([0.4, 0.3, 0.2, 0.1], {"temperature": 0.1, "top_p": 0.9}, [0]),
        ([0.4, 0.3, 0.2, 0.1], {"min_p": 0.5}, [0, 1, 2]),
        ([0.2, 0.4, 0.2, 0.1, 0.1], {"top_k": 2}, [0, 1, 2]),
        ([0.4, 0.2, 0.4], {"min_p": 1}, [0, 2]),
        ([0, 0.5, 0, 0.5], {"top_k": 3, "top_p": 1}, [1, 3]),
        ([0.5, 0.3, 0.2], {"temperature": 1e-300}, [0]),
        ([0.5, 0, 0.2, 0.3], {"temperature": 1e300, "top_p": 0.5}, [0, 3]),
    ],
)
def test_known_rows(probabilities, options, kept, route):
    x = torch.tensor(probabilities).log()
    assert truncated_softmax(x, **options).nonzero().flatten().tolist() == kept
    assert sample(x.expand(500, -1), **options).unique().tolist() == kept


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_distribution(options):
    torch.manual_seed(0)
    for x in (torch.randn(5), (2 * torch.randn(1100)).round(decimals=1), torch.zeros(70)):
        expected = 20_000 * truncated_softmax(x, **options).double()
        counts = sample(x.expand(20_000, -1), **options).bincount(minlength=len(x)).double()
        assert not counts[expected == 0].any()
        order = expected.argsort()
        group = (expected[order].cumsum(0) / 50).long().unique(return_inverse=True)[1]  # rare tokens are pooled
        counts, expected = (group.bincount(each[order]) for each in (counts, expected))
        counts, expected = counts[expected > 0], expected[expected > 0] * 20_000 / expected.sum()
        assert len(counts) == 1 or chisquare(counts, expected).pvalue > 1e-4


def test_a_seed_repeats_the_draws_on_any_number_of_threads(set_threads):
    x = torch.randn(7, 20_000)
    draws = []
    for threads in (1, 2, 3):
        set_threads(threads)
        torch.manual_seed(5)
        draws += [sample(x, top_p=0.5), sample(x, top_p=0.5, generator=torch.Generator().manual_seed(5))]
    assert all(torch.equal(each, draws[0]) for each in draws)
    assert not torch.equal(sample(x, top_p=0.5), draws[0])


def test_any_shape_and_strides(route):
    x = torch.randn(4, 6, 70)
    for view in (x, x[0, 0], x[:, -1], x[..., ::3], x.mT, x[:1].expand(3, 6, 70), x._neg_view(), x[:0]):
        before = view.clone()
        assert_close(truncated_softmax(view, top_p=0.8), truncated_softmax(before.contiguous(), top_p=0.8))
        assert torch.equal(sample(view, top_k=1), view.argmax(-1))
        assert torch.equal(view, before)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.1}], ids=str)
def test_a_row_that_has_no_distribution(options, route):
    for length, bad in itertools.product([3, 1100], [nan, -nan, inf, -inf]):
        for place in (0, length - 1):
            x = torch.randn(3, length)
            x[1, slice(None) if bad == -inf else place] = bad
            with pytest.raises(ValueError, match="row 1"):
                sample(x, **options)
            out = truncated_softmax(x, **options)
            assert_close(out[1], torch.full((length,), 0.0 if bad == -inf else nan), equal_nan=True)
            assert_close(out[::2].sum(1), torch.ones(2))


@pytest.mark.parametrize("function", [sample, truncated_softmax])
def test_bad_arguments(function):
    bad = {
        "temperature": [0, -1, inf, nan, None, "1"],
        "top_k": [-1, 2.5, True, False],
        "top_p": [-0.1, 1.1, nan],
        "min_p": [2],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                function(torch.ones(3), **{name: value})
    for logits in ([1.0], torch.ones(3, dtype=torch.int64), torch.tensor(1.0), torch.ones(2, 0)):
        with pytest.raises((TypeError, ValueError), match="logits"):
            function(logits)


def test_gradients_other_devices_and_the_compiler():
    x = torch.randn(3, 9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: truncated_softmax(x, temperature=0.7, top_k=6, top_p=0.9), x)
    assert sample(torch.ones(2, 3, 5, device="meta"), top_p=0.5).shape == (2, 3)
    compiled = torch.compile(lambda x: sample(x, top_p=0.0), fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), x.argmax(1))


@pytest.mark.extras
def test_it_keeps_what_hugging_face_keeps():
    transformers = pytest.importorskip("transformers")
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    torch.manual_seed(0)
    for length, settings in [(5, OPTIONS), (5003, OPTIONS), (256_000, OPTIONS[-3:])]:
        for options in settings:
            x = scores = rows_of_every_kind(length)[[0, 1, 4, 5, 6, 7, 8, 9]]  # among equals, rounding sets the limit
            for name, value in options.items():
                if (name, value) != ("top_k", 0):  # for which `generate` builds no warper
                    scores = warpers[name](value)(None, scores)
            # Its sort is not stable, so it may keep other tokens of a tie.
            ours, theirs = (
                x.where(p > 0, -inf).sort().values for p in (truncated_softmax(x, **options), scores.softmax(1))
            )
            assert (ours != theirs).sum(1).max() <= length // 100_000, (length, options)
