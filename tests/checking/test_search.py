"""The search for an input that breaks a variant: what it finds, and what it leaves alone."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from opstudy import Pool, Variant, grid
from opstudy.checking.varying import search as searching


def matrix():
    return (torch.randn(64, 128),)


def logits_and_targets(rows=64):
    return torch.randn(rows, 100), torch.randint(100, (rows,))


def cross_entropy_by_exp(logits, targets):
    return (logits.exp().sum(-1).log() - logits.gather(1, targets[:, None])[:, 0]).mean()


def cross_entropy_of_row_major(logits, targets):
    return F.cross_entropy(logits.as_strided(logits.shape, (logits.shape[1], 1)), targets)


def cross_entropy_of_whole_chunks(logits, targets):
    starts = range(0, max(len(logits) - 31, 1), 32)
    losses = [F.cross_entropy(logits[i : i + 32], targets[i : i + 32], reduction="sum") for i in starts]
    return sum(losses) / len(logits)


def softmax_into(x, out):
    return out.copy_(torch.softmax(x, -1))


def softmax_into_contiguous(x, out):
    out.as_strided(out.shape, (out.shape[1], 1)).copy_(torch.softmax(x, -1))
    return out


def sum_up_to_each_time(times, values):
    return np.cumsum(values)[np.searchsorted(times, times, side="right") - 1]


def rms_norm(x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype)


def rms_norm_of_four_tiles(x):
    squares = x[..., :4096].float().pow(2).sum(-1, keepdim=True)
    return x * torch.rsqrt(squares / x.shape[-1] + 1e-6).to(x.dtype)


def relu_into_new_memory(x):
    out = torch.zeros_like(x) if x.numel() > 8000 else torch.empty_like(x)
    out[x > 0] = x[x > 0]
    return out


def step(weight, count):
    count += 1
    weight -= 0.1 / count


def step_that_goes_stale(weight, count):
    count += 1
    weight -= 0.1 / count.clamp(max=2)


class MeanOverRows(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.shape = x.shape
        return x - x.mean(-1, keepdim=True)

    @staticmethod
    def backward(context, upstream):
        return upstream - upstream.sum(-1, keepdim=True) / context.shape[1]


class DoubledByMemory(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, upstream):
        return 2 * upstream.as_strided(upstream.shape, (upstream.shape[1], 1))


# For each fault: the kind that finds it, the baseline, the faulty variant, setup, and any other options.
FAULTS = {
    "overflow": ("large", F.softplus, lambda x: torch.log1p(x.exp()), matrix),
    "one-pass variance": (
        "shifted",
        lambda x: x.var(-1, correction=0),
        lambda x: (x * x).mean(-1) - x.mean(-1) ** 2,
        matrix,
    ),
    "zero as the start of a maximum": ("signs", lambda x: x.amax(-1), lambda x: x.amax(-1).clamp(min=0), matrix),
    "another epsilon": (
        "tiny",
        lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-12),
        lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-5),
        matrix,
    ),
    "no epsilon": ("zeros", lambda x: F.normalize(x, dim=-1), lambda x: x / x.norm(dim=-1, keepdim=True), matrix),
    "ties": (
        "ties",
        lambda x: F.one_hot(x.argmax(-1), x.shape[-1]).sum(-1) * x.amax(-1),
        lambda x: (x * (x == x.amax(-1, keepdim=True))).sum(-1),
        matrix,
    ),
    "repeated times": (
        "integers",
        sum_up_to_each_time,
        lambda times, values: np.cumsum(values),
        lambda: (np.arange(1000), np.random.rand(1000)),
    ),
    "an ignored flag": (
        "booleans",
        lambda x, descending: x.sort(descending=descending).values,
        lambda x, descending: x.sort().values,
        lambda: (torch.randn(8, 16), False),
    ),
    "an ignored bias": (
        "weights",
        lambda x, bias: x + bias,
        lambda x, bias: x * 1,
        lambda: (torch.randn(8, 16), torch.zeros(16)),
    ),
    "axes that are equal by chance": (
        "sizes",
        lambda x: x.mean(-1),
        lambda x: x.sum(-1) / x.shape[-2],
        lambda: (torch.randn(64, 64),),
    ),
    "four tiles": ("sizes", rms_norm, rms_norm_of_four_tiles, lambda: (torch.randn(1, 4096).bfloat16(),)),
    "memory that is never written": ("memory", torch.relu, relu_into_new_memory, matrix),
    "a strided out": (
        "strides",
        Variant(softmax_into, mutates=True),
        Variant(softmax_into_contiguous, mutates=True),
        lambda: (torch.randn(8, 16), torch.zeros(8, 16)),
    ),
    "a stale scalar": (
        "calls",
        Variant(step, mutates=True),
        Variant(step_that_goes_stale, mutates=True),
        lambda: (torch.randn(16), torch.zeros(())),
    ),
    "a table's negative values": (
        "signs",
        lambda table: table.groupby("key").value.max(),
        lambda table: table.groupby("key").value.max().clip(lower=0),
        lambda: (pd.DataFrame({"key": np.arange(400) % 4, "value": np.random.randn(400)}),),
    ),
    "a pool": ("large", F.softplus, lambda x: torch.log1p(x.exp()), lambda: (Pool([torch.randn(64)] * 2),)),
}

FAULTS_WITH_GRADIENTS = {
    "overflow": ("large", F.cross_entropy, cross_entropy_by_exp, logits_and_targets),
    "row-major": ("strides", F.cross_entropy, cross_entropy_of_row_major, logits_and_targets),
    "a dropped chunk": ("sizes", F.cross_entropy, cross_entropy_of_whole_chunks, logits_and_targets),
    "two dims": ("dims", lambda x: x - x.mean(-1, keepdim=True), lambda x: MeanOverRows.apply(x), matrix),
    "the incoming gradient's strides": ("strides", lambda x: 2 * x, lambda x: DoubledByMemory.apply(x), matrix),
}


@pytest.mark.parametrize(
    ("fault", "backward"),
    [pytest.param(fault, False, id=name) for name, fault in FAULTS.items()]
    + [pytest.param(fault, True, id=f"{name}, backward") for name, fault in FAULTS_WITH_GRADIENTS.items()],
)
def test_a_fault_that_the_authors_input_hides_is_found(fault, backward, search):
    kind, baseline, faulty, setup = fault
    results = search({"stock": baseline, "mine": faulty}, setup, backward=backward)
    assert set(results.summary.status) == {"ok"}
    assert results.checks[["variant", "status", "variation"]].values.tolist() == [["mine", "wrong", kind]]
    with pytest.raises(AssertionError, match="mine"):
        results.assert_correct()


def test_an_rms_norm_is_not_taken_for_a_layer_norm_in_bfloat16(search):
    variants = {
        "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
        "rms": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
    }
    with pytest.raises(AssertionError, match="rms"):
        search(variants, lambda: (torch.randn(8, 4096).bfloat16(),)).assert_correct()


class NormWithoutWeight(torch.nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, None, self.bias)


def test_the_weights_of_a_new_module_change_alike_in_every_variant(search):
    norm = torch.nn.LayerNorm(128)
    results = search({"stock": norm, "twin": copy.deepcopy(norm), "mine": NormWithoutWeight(128)}, matrix)
    assert results.checks[["variant", "variation"]].values.tolist() == [["mine", "weights"]]
    assert statuses(results, "twin", "weights") == {"ok"}
    assert bool((norm.weight == 1).all())


def test_weights_that_were_fused_are_left_as_they_are(search):
    model = torch.nn.Sequential(torch.nn.Linear(128, 8), torch.nn.BatchNorm1d(8)).eval()
    results = search({"stock": model, "fused": torch.nn.utils.fuse_linear_bn_eval(*model)}, matrix)
    results.assert_correct()
    assert statuses(results, "fused", "weights") == {"left out"}


def test_setup_is_called_with_the_neighbours_of_a_size(search):
    def setup(n):
        return (torch.arange(n + 1) * 3, torch.randn(3 * n))  # offsets, which cannot be cut

    def sums(offsets, values):
        return torch.segment_reduce(values, "sum", offsets=offsets)

    def sums_in_pairs(offsets, values):
        return sums(offsets, values) * (torch.arange(len(offsets) - 1) < len(offsets[1:]) // 2 * 2)

    results = search({"stock": sums, "pairs": sums_in_pairs}, setup, cases=grid(n=64), vary="sizes")
    assert results.checks.variant.tolist() == ["pairs"]


def statuses(results, variant, kind):
    return set(results.variations.query("variant == @variant and kind == @kind").status)


def unit_rows():
    return (F.normalize(torch.randn(32, 16), dim=-1),)


def symmetric():
    x = torch.randn(24, 24)
    return (x + x.T,)


# Each of these is right only for inputs like those of its setup.
RELYING = {
    "positive": (lambda x: x.abs().log(), lambda x: x.log(), lambda: (torch.rand(32, 16) + 0.1,)),
    "sorted": (lambda x: x.amax(-1), lambda x: x[..., -1], lambda: (torch.randn(32, 16).sort().values,)),
    "symmetric": (lambda x: x.sum(-1), lambda x: x.sum(-2), symmetric),
    "rows that sum to 1": (
        lambda p: p / p.sum(-1, keepdim=True),
        lambda p: p * 1,
        lambda: (torch.randn(32, 16).softmax(-1),),
    ),
    "rows of norm 1": (lambda x: F.normalize(x, dim=-1) @ F.normalize(x, dim=-1).mT, lambda x: x @ x.mT, unit_rows),
    "a permutation": (
        lambda order: order.argsort(),
        lambda order: torch.zeros_like(order).scatter_(0, order, torch.arange(len(order))),
        lambda: (torch.randperm(100),),
    ),
    "an argument that is derived from another": (
        lambda x, norms: x / x.norm(dim=-1, keepdim=True),
        lambda x, norms: x / norms,
        lambda: (x := torch.randn(32, 16), x.norm(dim=-1, keepdim=True)),
    ),
    "a mask of integers that is all ones": (
        lambda x, mask: (x * mask).sum(-1) / mask.sum(-1).clamp(min=1),
        lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
        lambda: (torch.randn(32, 16), torch.ones(32, 16, dtype=torch.int64)),
    ),
    "a finite answer": (torch.exp, lambda x: (x / 2).exp() ** 2, matrix),
    "rounding that the stock code has too": (
        lambda x: x - x.mean(-1, keepdim=True),
        lambda x: x - (x / x.shape[-1]).sum(-1, keepdim=True),
        matrix,
    ),
}


@pytest.mark.parametrize("name", RELYING)
def test_a_variant_may_rely_on_what_the_users_input_is_like(name, search):
    baseline, relying, setup = RELYING[name]
    results = search({"stock": baseline, "mine": relying}, setup)
    results.assert_correct()
    assert results.variations.query("variant == 'mine' and status == 'ok'")["count"].sum() >= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "stock",
    [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: F.normalize(x, dim=-1)],
    ids=["softmax", "layer norm", "normalize"],
)
def test_a_gradient_that_cancels_is_not_blamed_on_stock_code_by_a_reference_that_widens(stock, dtype, search):
    def reference(x):
        return stock(x.double()).to(x.dtype)

    results = search({"stock": stock}, lambda: torch.randn(6, 6).to(dtype), reference=reference, backward=True)
    results.assert_correct()
    assert statuses(results, "stock", "large") == {"ok"}


def test_a_variant_that_raises_has_refused_the_input(search):
    results = search({"reshape": lambda x: x.reshape(-1) + 1, "view": lambda x: x.view(-1) + 1}, matrix)
    results.assert_correct()
    assert "refused" in statuses(results, "view", "strides")
    assert "view: refused some inputs with other strides, which fails nothing (RuntimeError" in words(results)


def words(results):
    return " ".join(str(results).split())


def test_a_variant_that_was_built_for_one_shape_has_refused_the_others(search):
    def for_this_width(x):
        scale = 1 / x.shape[-1]
        return lambda x: x.sum(-1) * scale

    scale = 1 / 128
    variants = {
        "mean": lambda x: x.mean(-1),
        "held": lambda x: x.sum(-1) * scale,
        "built": Variant(prepare=for_this_width),
    }
    results = search(variants, matrix)
    results.assert_correct()
    assert "refused" in statuses(results, "held", "sizes")


def test_a_difference_on_nan_is_shown_and_fails_nothing(search):
    results = search({"relu": torch.relu, "where": lambda x: torch.where(x > 0, x, 0)}, matrix)
    results.assert_correct()
    assert "for NaN in `x`, it gives 0 (at [0, 1]), and nan is due" in words(results)


def test_another_of_several_equal_values_may_be_picked(search):
    variants = {"first": lambda x: x.argmax(-1), "last": lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1)}
    results = search(variants, matrix)
    results.assert_correct()
    assert "differs" in statuses(results, "last", "ties")
    assert search(variants, matrix, check="exact").checks.variant.tolist() == ["last"]


def test_a_variation_that_the_reference_refuses_does_not_count(search):
    def reference(x):
        if x.abs().max() > 50:
            raise ValueError("out of range")
        return F.softplus(x)

    search({"mine": lambda x: torch.log1p(x.exp())}, matrix, reference=reference).assert_correct()


def test_the_search_tries_the_same_inputs_each_time(search):
    variants = {"stock": F.cross_entropy, "exp": cross_entropy_by_exp, "chunks": cross_entropy_of_whole_chunks}
    first, second = (search(variants, logits_and_targets) for _ in range(2))
    pd.testing.assert_frame_equal(first.checks, second.checks)
    pd.testing.assert_frame_equal(first.variations, second.variations)


def test_a_slow_variant_gets_fewer_variations_and_the_rest_are_named(search, monkeypatch):
    monkeypatch.setattr(searching.Search, "_has_time", lambda self, name: next(calls, None) is not None)
    calls = iter(range(4))
    results = search({"stock": torch.tanh}, matrix, reference=torch.tanh)
    results.assert_correct()
    assert statuses(results, "stock", "memory") == {"ok"}
    assert statuses(results, "stock", "ties") == {"left out"}
    assert (
        "ties, one more leading dim and NaN or infinity in the input were left out, since its calls take too long"
        in words(results)
    )
