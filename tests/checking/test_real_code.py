"""Wrong code that once passed, checks that could not have failed, and right code that was once called wrong."""

import collections
import decimal
import functools
import io
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opstudy
from opstudy import EdgeCase, Pool, UsageError, Variant

pytestmark = pytest.mark.filterwarnings("ignore")
both_ways = pytest.mark.parametrize("has_reference", [False, True])


def statuses(rows):
    return ", ".join(rows.status)


def mutating(**functions):
    return {name: Variant(function, mutates=True) for name, function in functions.items()}


def two():
    return torch.randn(4, 8), torch.randn(4, 8)


# All that a call does


@both_ways
def test_a_changed_argument_counts_beside_the_output(run, has_reference):
    def fused(x, residual):
        residual += x
        return F.normalize(residual)

    variants = mutating(
        fused=fused,
        same=lambda x, residual: F.normalize(residual.add_(x)),
        forgets=lambda x, residual: F.normalize(residual + x),
        other_buffer=lambda x, residual: F.normalize(x.add_(residual)),
        both=lambda x, residual: F.normalize(x.copy_(residual.add_(x))),
    )
    rows = run(variants, two, reference=fused if has_reference else None)
    assert statuses(rows) == "ok, ok, wrong, wrong, wrong"
    assert "`residual`" in rows.message["forgets"] and "it changes `x`" in rows.message["both"]


def test_the_same_output_in_the_wrong_buffer_is_wrong(run):
    variants = mutating(a=lambda a, b: a.add_(b), b=lambda a, b: b.add_(a)) | {"pure": torch.add}
    assert statuses(run(variants, two)) == "ok, wrong, ok"
    assert statuses(run(mutating(pure=torch.add, in_place=lambda a, b: a.add_(b)), two)) == "ok, ok"


def stepped():
    model = nn.Linear(8, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
    return (optimizer,)


@pytest.mark.slow  # an optimizer imports the compiler
@both_ways
def test_an_optimizers_state_counts(run, has_reference):
    def step(optimizer):
        optimizer.step()

    def forgets(optimizer):
        optimizer.step()
        for state in optimizer.state.values():
            state["exp_avg_sq"].zero_()

    rows = run(mutating(a=step, b=step, forgets=forgets), stepped, reference=step if has_reference else None)
    assert statuses(rows) == "ok, ok, wrong"
    assert "`optimizer.state.0.exp_avg_sq`" in rows.message["forgets"]


@pytest.mark.slow
@both_ways
def test_a_training_step_may_close_over_its_model(run, has_reference):
    def training(rate):
        torch.manual_seed(0)
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().sum()).backward()
            optimizer.step()
            return loss.detach()

        return step

    variants = mutating(a=training(0.1), b=training(0.1), faster=training(0.2)) | {"undeclared": training(0.1)}
    rows = run(variants, reference=training(0.1) if has_reference else None)
    assert statuses(rows) == "ok, ok, wrong, wrong"
    assert "`model.weight`" in rows.message["faster"] and "`model.weight`" in rows.message["undeclared"]


def test_gradients_that_a_function_leaves_in_a_module_are_its_result(run):
    variants = {n: lambda layer, x, k=k: (k * layer(x)).sum().backward() for n, k in {"a": 1, "b": 1, "c": 2}.items()}
    rows = run(variants, lambda: (nn.Linear(8, 2), torch.randn(4, 8)))
    assert statuses(rows) == "ok, ok, wrong" and "`layer.weight.grad`" in rows.message["c"]


@both_ways
def test_a_modules_buffers_count_and_need_no_declaring(run, has_reference):
    variants = {"a": nn.BatchNorm1d(8), "b": nn.Sequential(nn.BatchNorm1d(8)), "hasty": nn.BatchNorm1d(8, momentum=0.5)}
    variants["forgets"] = nn.BatchNorm1d(8, track_running_stats=False)
    variants["traced"] = Variant(prepare=lambda x: torch.jit.trace(nn.BatchNorm1d(8), x))
    rows = run(variants, reference=nn.BatchNorm1d(8) if has_reference else None, backward=True)
    assert statuses(rows) == "ok, ok, wrong, wrong, ok"
    assert "`running_mean`" in rows.message["hasty"] and "it does not change" in rows.message["forgets"]


def test_what_a_function_closes_over_is_named_and_a_workspace_is_left_alone(run):
    total, workspace = torch.zeros(4, 8), torch.zeros(4, 8)
    variants = {"adds": lambda x: total.add_(x), "pure": lambda x: x + 0, "out": lambda x: workspace.copy_(x)}
    rows = run(variants | mutating(declared=lambda x: total.add_(x)))
    assert statuses(rows) == "wrong, ok, ok, ok"
    assert rows.message["adds"].startswith("changed `total`") and "mutates=True" in rows.message["adds"]


class Cache:
    def __init__(self, *keys):
        self.keys = list(keys)


@pytest.mark.parametrize("held", [0, 1])
def test_an_object_that_grows_is_named(run, held):
    def decode(x, cache):
        cache.keys.append(x)
        return torch.cat(cache.keys).sum(0)

    def forgets(x, cache):
        return torch.cat([*cache.keys, x]).sum(0)

    variants = mutating(a=decode, b=decode, forgets=forgets) | {"undeclared": decode}
    rows = run(variants, lambda: (torch.randn(4, 8), Cache(*torch.randn(held, 4, 8))))
    assert statuses(rows) == "ok, ok, wrong, wrong"
    assert rows.message["undeclared"] == "changed its input `cache`. If it is meant to, give it mutates=True"


@pytest.mark.parametrize("make", [lambda: (n for n in range(9)), lambda: map(abs, [1, 2]), lambda: io.BytesIO(b"a\n")])
def test_an_input_that_is_used_up_is_named(run, make):
    rows = run({"a": lambda items: len(list(items)), "b": lambda items: len([*items])}, make)
    assert all(message.startswith("used up its input `items`") for message in rows.message)


def with_backward(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient, *context.saved_tensors)

    return lambda *inputs: Custom.apply(*inputs)


def test_a_backward_pass_may_not_change_the_gradient_that_flows_in(run):
    variants = {"relu": torch.relu, "in place": with_backward(torch.relu, lambda gradient, x: gradient.mul_(x > 0))}
    rows = run(variants, backward=True)
    assert statuses(rows) == "ok, wrong" and "the gradient that flows in" in rows.message["in place"]


@both_ways
def test_a_complex_gradient_is_checked(run, has_reference):
    variants = {
        "stock": torch.mul,
        "right": with_backward(torch.mul, lambda g, a, b: (g * b.conj(), g * a.conj())),
        "no conj": with_backward(torch.mul, lambda g, a, b: (g * b, g * a)),
        "real gradient": with_backward(torch.mul, lambda g, a, b: (g.real * b.conj(), g.real * a.conj())),
    }
    options = {"backward": True, "reference": torch.mul if has_reference else None}
    assert statuses(run(variants, lambda: tuple(torch.randn(2, 5, dtype=torch.cfloat)), **options)) == (
        "ok, ok, wrong, wrong"
    )


# One walk


class Slots:
    __slots__ = ("unit", "values")

    def __init__(self, values, unit):
        self.values, self.unit = values, unit


class Quantity(Slots):
    def __array__(self, *_, **__):
        return self.values


def masked(x, fill):
    return np.ma.masked_array(np.where(x < 0, fill, x), x < 0)


def whole(x):
    return (x * 1000).astype(int) + 2**60


@pytest.mark.parametrize(
    ("first", "same", "other", "named"),
    [
        (lambda x: masked(x, 0), lambda x: masked(x, 7), lambda x: np.ma.masked_greater(x, 0), "its mask"),
        (lambda x: pa.table({"a": x, "b": x}), lambda x: pd.DataFrame({"a": x, "b": x}), None, "its columns"),
        (
            lambda x: pa.array(whole(x), mask=x < 0),
            lambda x: pd.Series(whole(x), dtype="Int64").mask(x < 0),
            None,
            "got",
        ),
        (lambda x: pa.array([x[:2], x]), lambda x: pa.array([x[:2], x * 1]), lambda x: pa.array([x[:2], -x]), "item 1"),
        (lambda x: np.rec.fromarrays([x], names="a"), None, lambda x: np.rec.fromarrays([x], names="b"), "columns"),
        (lambda x: Cache(x), lambda x: Cache(x + 1e-17), lambda x: Cache(-x), "got"),
        (lambda x: Slots(x, "m"), None, lambda x: Slots(x, "s"), "(unit)"),
        (lambda x: Quantity(x, "m"), lambda x: x + 0, lambda x: Quantity(x, "s"), "`unit`"),
        (lambda x: {*whole(x).tolist()}, lambda x: {*whole(x)[::-1].tolist()}, lambda x: {1}, "got"),
        (
            lambda x: decimal.Decimal(x[0]),
            lambda x: decimal.Decimal(f"{x[0]:.70f}"),
            lambda x: decimal.Decimal(1),
            "got",
        ),
        (
            lambda x: collections.Counter(x.tolist()),
            None,
            lambda x: collections.Counter([*x.tolist(), x[0].item()]),
            "got",
        ),
    ],
)
def test_any_object_is_opened(run, first, same, other, named):
    others = {"its columns": lambda x: pa.table({"b": x, "a": x}), "got": lambda x: pa.array(whole(x) + 1, mask=x < 0)}
    rows = run({"first": first, "same": same or first, "other": other or others[named]}, lambda: np.random.randn(20))
    assert statuses(rows) == "ok, ok, wrong"
    assert named in rows.message["other"] and "random" not in rows.message["other"]


def test_what_cannot_be_opened_is_not_checked(run):
    rows = run({name: lambda x, k=k: (k * x, threading.Lock()) for name, k in {"a": 1, "b": 1, "c": 2}.items()})
    assert statuses(rows) == "not checked, not checked, wrong"
    assert "cannot be opened" in rows.message["b"]


# Rounding noise


class Attention(nn.Module):
    def __init__(self, fused, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.fused, self.scale = fused, scale

    def forward(self, x):
        q, k, v = self.q(x), self.k(x), self.v(x)
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, scale=self.scale / 4)
        return (q @ k.mT / 4).softmax(-1) @ v


@both_ways
def test_a_gradient_that_is_truly_zero_passes(run, has_reference):
    variants = {"by hand": Attention(False), "fused": Attention(True), "1% off": Attention(True, 1.01)}
    variants["autocast"] = Variant(Attention(True), autocast=torch.bfloat16, tolerance=0.1)
    options = {"backward": True, "reference": Attention(False) if has_reference else None}
    rows = run(variants, lambda: torch.randn(2, 2, 12, 16), **options)
    assert statuses(rows) == "ok, ok, wrong, ok"


@both_ways
def test_a_sum_that_cancels_passes(run, has_reference):
    def setup():
        x = torch.randn(10_000)
        return torch.cat([x, -x])[torch.randperm(20_000)]

    variants = {"sum": torch.sum, "backwards": lambda x: x.flip(0).cumsum(0)[-1], "short": lambda x: x[1:].sum()}
    assert statuses(run(variants, setup, reference=torch.sum if has_reference else None)) == "ok, ok, wrong"


@both_ways
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (F.gelu, functools.partial(F.gelu, approximate="tanh")),
        (torch.exp, lambda x: x.half().exp().float()),
        (lambda x: x.softmax(-1), torch.zeros_like),
        (lambda x: (30 * x).bfloat16().softmax(-1), lambda x: torch.zeros_like(x).bfloat16()),
        (lambda x: F.layer_norm(x, (500,)), lambda x: F.layer_norm(x, (500,), eps=1e-3)),
        (lambda x: (1000 * x).round(), lambda x: (1000 * x).floor()),
        (torch.reciprocal, lambda x: torch.where(x.abs() < 0.01, 1, 1.001) / x),
    ],
)
def test_noise_excuses_no_real_error(run, right, wrong, has_reference):
    rows = run({"a": right, "b": wrong}, lambda: torch.randn(200, 500), reference=right if has_reference else None)
    assert rows.status["b"] == "wrong"


def test_exact_stays_exact_and_an_ordinary_row_needs_no_noise(run):
    variants = {"sum": lambda x: x.sum(-1), "backwards": lambda x: x.flip(-1).cumsum(-1)[:, -1]}
    assert statuses(run(variants, lambda: torch.randn(50, 99), check="exact")) == "ok, wrong"
    assert run(variants, lambda: torch.randn(50, 99)).message["backwards"] == "agrees with the baseline"


# A second input


def sort(x):
    return torch.from_numpy(np.sort(x.numpy(), -1)) + 0


def own_seed():
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@both_ways
@pytest.mark.parametrize("setup", [lambda: torch.randn(4, 8), own_seed, lambda: Pool(torch.randn(3, 4, 8))])
def test_an_output_must_follow_its_input(run, setup, has_reference):
    by_shape = {}
    variants = {
        "sort": sort,
        "traced": Variant(prepare=lambda x: torch.jit.trace(sort, x[0] if isinstance(x, Pool) else x)),
        "constant": Variant(prepare=lambda x: lambda _, y=sort(x[0] if isinstance(x, Pool) else x): y + 0),  # noqa: B008
        "by shape": lambda x: by_shape.setdefault(x.shape, sort(x)),
        "converted, by shape": Variant(lambda x: by_shape.setdefault(x.shape, sort(x)), prepare=lambda x: (x,)),
    }
    rows = run(variants, setup, reference=sort if has_reference else None)
    assert statuses(rows) == "ok, wrong, wrong, wrong, wrong"
    assert all("does not follow its input" in message for message in rows.message[1:])
    assert rows.seconds[1:].isna().all()


@pytest.mark.parametrize("packed_first", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_weight_may_be_packed_once(run, packed_first, order):
    def pack(*given):
        packed = given[::order][1].T.contiguous()
        return lambda *arguments: arguments[::order][0] @ packed

    variants = {"plain": lambda *given: F.linear(*given[::order]), "packed": Variant(prepare=pack)}
    rows = run(dict(reversed(variants.items())) if packed_first else variants, two)
    assert statuses(rows) == "ok, ok"
    assert f"`argument {2 if order == 1 else 1}` was not varied" in rows.message.iloc[1]


def test_a_branch_that_a_trace_froze_is_caught(run):
    def branch(x, y):
        return x * y if x[0, 0] > 0 else x + y

    def setup():
        return torch.rand(4, 8) * (-1) ** torch.initial_seed(), torch.randn(4, 8)

    rows = run({"eager": branch, "traced": Variant(prepare=lambda *given: torch.jit.trace(branch, given))}, setup)
    assert rows.message["traced"].startswith("on a second input: ")


def test_made_up_values_fail_no_variant_that_relies_on_its_input(run):
    variants = {"lower": np.linalg.eigvalsh, "upper": lambda a: np.linalg.eigvalsh(a, "U")}
    assert statuses(run(variants, lambda: np.eye(5) + 0.1)) == "ok, ok"


class Keys:
    def __init__(self):
        self.values, self.known = np.random.rand(9), None

    def total(self):
        if self.known is None:
            self.known = self.values.sum()
        return self.known


def test_work_that_an_input_caches_is_timed_in_full(run):
    def cached(keys):
        sys.found_it_cached.append(keys.known is not None)
        return keys.total()

    sys.found_it_cached = []
    rows = run({"cached": cached, "sum": lambda keys: keys.values.sum()}, Keys)
    assert statuses(rows) == "ok, ok"
    found = vars(sys).pop("found_it_cached")
    assert len(found) > 30 and not any(found[-20:-1])


@pytest.mark.parametrize("wrap", [lambda index: index, lambda index: pd.DataFrame(index=index)])
def test_what_pandas_caches_is_flagged(run, wrap):
    variants = {"cached": lambda x: getattr(x, "index", x).is_unique}
    assert run(variants, lambda: wrap(pd.Index(np.random.permutation(200_000)))).status["cached"] == "flagged"


# Checks that could not have failed


@pytest.mark.parametrize(
    ("variants", "options", "reason"),
    [
        ([lambda x: x.exp().sum() and None, lambda x: None], {}, "returns nothing"),
        ([lambda x: x @ torch.zeros(8, 8), torch.zeros_like], {}, "does not depend on the input"),
        ([lambda x: x.softmax(-1).sum(-1), lambda x: torch.ones(4)], {}, "does not depend on the input"),
        ([lambda x: x[x > 99], lambda x: torch.ones(0)], {}, "empty"),
        ([lambda x: (-x.abs()).log(), lambda x: x * torch.nan], {"check": torch.testing.assert_close}, None),
        ([lambda x: (-x.abs()).log(), lambda x: x * torch.nan], {"reference": lambda x: x * torch.nan}, "NaN"),
        ([torch.exp, torch.sin], {"check": False}, "check=False"),
    ],
)
def test_a_check_that_could_not_have_failed_is_no_pass(run, variants, options, reason):
    rows = run(dict(zip("ab", variants, strict=True)), **options)
    if reason is None:  # the user's own check refuses NaN
        assert statuses(rows) == "wrong, wrong"
        return
    assert statuses(rows) == "not checked, not checked"
    assert reason in rows.message["b"] and (rows.seconds > 0).all()
    with pytest.raises(opstudy.Inconclusive):
        run.results.assert_correct()


def test_an_edge_case_that_is_meant_to_be_nan_or_empty_counts(run):
    edge_cases = {"NaN": (torch.full((2,), torch.nan),), "empty": EdgeCase((torch.ones(0),))}
    run({"exp": torch.exp}, reference=torch.exp, edge_cases=edge_cases)
    assert statuses(run.results.checks) == "ok, ok"


def test_an_answer_that_agrees_by_chance_or_is_drawn_is_still_checked(run):
    for seed in range(6):
        assert run({"argmax": torch.argmax}, lambda: torch.rand(6), seed=seed).status["argmax"] == "ok"
    assert run({"noise": torch.randn_like}).status["noise"] == "ok"


@pytest.mark.parametrize("check", [lambda a, e: (a - e).abs().max().item(), lambda a, e: a == e, lambda a, e: "no"])
def test_a_check_must_answer_yes_or_no(run, check):
    with pytest.raises(UsageError, match="must return True, False or None"):
        run({"exp": torch.exp}, check=check)


# Speed against accuracy


def test_a_variant_that_is_merely_off_is_timed_with_its_error(run):
    variants = {
        "exact": torch.exp,
        "2% off": lambda x: 1.02 * x.exp(),
        "accepted": Variant(lambda x: 1.02 * x.exp(), tolerance=0.05),
        "bfloat16": Variant(lambda x: x.bfloat16().exp(), tolerance=0.05),
        "too far": Variant(lambda x: 1.2 * x.exp(), tolerance=0.05),
        "other shape": lambda x: x.exp().T,
    }
    metrics = {"ratio": lambda actual, expected: actual.sum() / expected.sum()}
    rows = run(variants, metrics=metrics)
    assert statuses(rows) == "ok, wrong, ok, ok, wrong, wrong"
    assert list(rows.seconds > 0) == [True] * 5 + [False]
    assert list(rows.verdict.notna()) == list(rows.status == "ok")
    assert rows.max_error["too far"] == pytest.approx(10 * rows.max_error["2% off"], rel=1e-3)
    assert list(rows.metric_ratio[:3]) == pytest.approx([1, 1.02, 1.02])
    assert "its own tolerance of 0.05" in rows.message["accepted"]


def test_a_metric_that_raises_says_so(run):
    assert "the metric bad raised ZeroDivisionError" in run({"a": abs}, metrics={"bad": lambda *_: 1 / 0}).message["a"]


def test_noise_does_not_excuse_a_softmax_that_rounds_each_step_to_bfloat16(run):
    def by_hand(x):
        exp = (x - x.amax(-1, keepdim=True)).exp()
        return exp / exp.sum(-1, keepdim=True)

    variants = {"stock": lambda x: x.softmax(-1), "by hand": by_hand}
    rows = run(variants, lambda: (3 * torch.randn(64, 256).bfloat16(),), reference=variants["stock"], check="relative")
    assert list(rows.status) == ["ok", "wrong"]
