import math
import random
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

from opstudy.kernels import _numba_softmax, _softmax, safe_softmax

pytestmark = pytest.mark.slow

stock = torch.ops.aten._safe_softmax
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Every tail of a vector and of a block, on both sides of the switch from short rows to long ones.
LENGTHS = [*range(1, 70), 127, 128, 129, *range(380, 452), 1024, 2048, 2049, 2113, 5001]
MOST_ULPS = {torch.float32: 8, torch.float64: 24, torch.bfloat16: 0.51, torch.float16: 0.51}


@pytest.fixture(autouse=True)
def small_gradients_reach_the_kernels(monkeypatch):
    monkeypatch.setattr(_softmax, "_SMALL_FOR_AUTOGRAD", 0)


def logits(shape, dim, dtype, seed):
    """Rows that are plain, padded, scattered with -inf, fully masked, or hold NaN of either sign or +inf."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = (torch.randn(shape) * 256).round() / 64  # on this grid, subtracting the peak is exact
    x = x.movedim(dim, -1).contiguous()
    rows = x.view(-1, x.shape[-1])
    if rng.random() < 0.5:
        rows[:, rng.randrange(rows.shape[1]) + 1 :] = -inf
    for row in rng.sample(range(len(rows)), min(6, len(rows) // 2)):
        kind = rng.randrange(4)
        if kind == 0:
            rows[row, torch.rand(rows.shape[1]) < 0.5] = -inf
        elif kind in (1, 2):
            rows[row] = -inf
        if kind >= 2:
            rows[row, rng.choice([0, -1, rng.randrange(rows.shape[1])])] = rng.choice([nan, -nan, inf])
    return x.movedim(-1, dim).contiguous().to(dtype)


def ulps(actual, exact):
    info = torch.finfo(actual.dtype)
    spacing = exact.clamp(min=info.tiny).log2().floor().exp2() * info.eps
    return ((actual.double() - exact).abs() / spacing).nan_to_num(0).max().item()


def assert_is_softmax(actual, x, dim):
    exact = stock(x.double(), dim)
    assert actual.shape == x.shape
    assert actual.is_contiguous()
    assert torch.equal(actual.isnan(), exact.isnan())
    assert not actual[exact == 0].any()
    assert ulps(actual, exact) <= MOST_ULPS[actual.dtype]


def checked_gradient(x, dim, mask=None, scale=None, upstream=None):
    """Each element may be off by a few roundings of the terms that it is the difference of."""
    x = x.detach().requires_grad_()
    upstream = torch.randn_like(x) if upstream is None else upstream
    output = safe_softmax(x, dim, mask=mask, scale=scale)
    (actual,) = torch.autograd.grad(output, x, upstream)
    weights, upstream, scale = output.detach().double(), upstream.double(), scale or 1
    exact = weights * (upstream - (weights * upstream).sum(dim, keepdim=True)) * scale
    exact = exact if mask is None else exact.where(mask, 0)
    terms = weights * (upstream.abs() + (weights * upstream.abs()).sum(dim, keepdim=True)) * abs(scale)
    info = torch.finfo(x.dtype)
    allowed = MOST_ULPS[x.dtype] * info.eps * (terms.nan_to_num(0) + info.tiny)
    assert torch.equal(actual.isnan(), exact.isnan())
    assert ((actual - exact).abs().nan_to_num(0) <= allowed).all()
    return actual


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_row_length(dtype):
    for length in LENGTHS:
        for rows in (1, 11):
            x = logits((rows, length), -1, dtype, seed=length * rows)
            out = safe_softmax(x, -1)
            assert out.dtype == dtype
            assert_is_softmax(out, x, -1)
        checked_gradient(x, -1)


def test_half_precision_rows_too_long_to_keep_their_terms(set_threads):
    set_threads(1)
    x = logits((5, _numba_softmax._LONGEST_STORED + 77), -1, torch.bfloat16, seed=1)
    assert_is_softmax(safe_softmax(x, -1), x, -1)


@pytest.mark.parametrize("length", [37, 400])
def test_each_row_has_a_masked_end_of_its_own(length):
    x = logits((length, length), -1, torch.float32, seed=0)
    causal = x.where(torch.ones_like(x, dtype=torch.bool).tril(), -inf)
    for rows in (causal, causal.flip(0), causal[torch.randperm(length)]):
        assert_is_softmax(safe_softmax(rows, -1), rows, -1)


def test_rounding_to_bfloat16_keeps_any_nan():
    bias = torch.tensor([[2**31 - 1], [-1]], dtype=torch.int32).view(torch.float32).expand(2, 37)
    assert safe_softmax(torch.zeros(2, 37, dtype=torch.bfloat16), -1, mask=bias, scale=0.25).isnan().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_column_count(dtype):
    for inner in [*range(2, 20), 63, 64, 65, 100, 1023, 1025, 2100]:
        for outer, length in [(1, 1), (3, 5), (2, 17), (1, 64), (2, 77)]:
            x = logits((outer, length, inner), 1, dtype, seed=inner * length)
            assert_is_softmax(safe_softmax(x, 1), x, 1)
            checked_gradient(x, 1)


@pytest.mark.parametrize(
    ("shape", "dim"), [((1001, 131), 1), ((7, 20011), 1), ((301, 403), 0), ((2, 50, 3001), 1), ((5, 3001, 7), 1)]
)
def test_the_thread_count_changes_no_bit(shape, dim, set_threads):
    x = logits(shape, dim, torch.float32, seed=1)
    set_threads(1)
    serial = safe_softmax(x, dim)
    assert_is_softmax(serial, x, dim)
    upstream = torch.randn(shape)
    serial_gradient = checked_gradient(x, dim, upstream=upstream)
    for threads in (2, 3, 5):
        set_threads(threads)
        assert_close(safe_softmax(x, dim), serial, rtol=0, atol=0, equal_nan=True)
        assert_close(checked_gradient(x, dim, upstream=upstream), serial_gradient, rtol=0, atol=0, equal_nan=True)


def test_any_rank_dim_and_strides():
    rng = random.Random(0)
    for seed in range(150):
        shape = [rng.choice([1, 2, 3, 9, 20]) for _ in range(rng.randint(1, 4))]
        x = logits(shape, -1, torch.float32, seed).permute(rng.sample(range(len(shape)), len(shape)))
        x = rng.choice([x, x[::2], x[len(x) // 2 :], x[:1].expand(x.shape), x._neg_view()])
        dim, before = rng.randrange(-x.ndim, x.ndim), x.clone()
        assert_is_softmax(safe_softmax(x, dim), x, dim)
        assert_close(x, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -140), (torch.float64, -760)], ids=str)
def test_accuracy_down_through_the_subnormals(dtype, lowest):
    x = torch.zeros(200_000, 2, dtype=dtype)
    x[:, 1] = torch.linspace(lowest, 0, len(x), dtype=dtype)
    assert ulps(safe_softmax(x, -1), stock(x.double(), -1)) <= 6


@pytest.mark.parametrize("shape", [(1_000_000,), (200_000, 3), (20_000, 70)])
def test_a_long_sum_does_not_drift(shape):
    x = torch.full(shape, -0.40625)
    x[0] = 0
    assert ulps(safe_softmax(x, 0), stock(x.double(), 0)) <= 12
    checked_gradient(x, 0, upstream=torch.tensor(0.7).expand(shape))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([[-inf, -inf], [0, 1]], [[0, 0], [0.268941, 0.731059]]),
        ([-inf, nan, -inf], [nan, nan, nan]),
        ([inf, 1, 2], [nan, nan, nan]),
        ([0, 0, -1e30, -inf], [0.5, 0.5, 0, 0]),
        ([-3.4e38, -3.4e38], [0.5, 0.5]),
        ([3.4e38, -3.4e38], [1.0, 0]),
        (2.0, 1.0),
        (-inf, 0.0),
    ],
)
def test_known_rows(x, expected):
    assert_close(safe_softmax(torch.tensor(x), -1), torch.tensor(expected), rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "dim", "value"),
    [
        (torch.float16, (1, 4096), 1, 0),
        (torch.bfloat16, (1, 512), 1, 0),
        (torch.bfloat16, (64, 64), 0, 200),
        (torch.float64, (2, 513), 1, 0),
    ],
)
def test_uniform_rows_are_exact(dtype, shape, dim, value):
    out = safe_softmax(torch.full(shape, value, dtype=dtype), dim)
    assert torch.equal(out, torch.full(shape, 1 / shape[dim], dtype=dtype))


def test_a_transposed_input():
    out = safe_softmax(torch.arange(12.0).view(3, 4).T, -1)
    assert_close(out, torch.tensor([0.000329, 0.017980, 0.981690]).expand(4, 3), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dim", [0, 1])
def test_an_empty_input(dim):
    assert safe_softmax(torch.zeros(3, 0), dim).shape == (3, 0)
    assert safe_softmax(torch.zeros(3, 0), dim, mask=torch.zeros(0), scale=2).shape == (3, 0)


def test_dtype_converts_the_input_first():
    x = torch.arange(12).view(3, 4)
    assert_close(safe_softmax(x, 1, torch.float64), stock(x, 1, torch.float64))
    assert safe_softmax(torch.full((2,), 1e30), 0, torch.float16).isnan().all()


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(2, 3), 2),
        (torch.ones(2, 3), -3),
        (torch.ones(2, 0), 2),
        (torch.tensor(1.0), 1),
        (torch.ones(2, 3), 1.0),
        (torch.ones(2, 3), 1, torch.int32),
        (torch.ones(2, 3, dtype=torch.int64), 1),
        (torch.ones(2, 3, dtype=torch.complex64), 1),
        (torch.ones(2, 3).to_sparse(), 1),
        ([1.0], 0),
    ],
)
def test_errors_are_pytorchs(arguments):
    with pytest.raises(Exception) as expected:
        stock(*arguments)
    with pytest.raises(expected.type):
        safe_softmax(*arguments)


@pytest.mark.parametrize(
    ("dtype", "mask_dtype", "scale", "lengths"),
    [
        (torch.float32, torch.bool, 0.25, [1, 5, 37, 1100]),
        (torch.float32, torch.float32, None, [5, 37]),
        (torch.float32, torch.float64, None, [37]),
        (torch.bfloat16, torch.float32, 0.25, [5, 37]),
    ],
    ids=str,
)
def test_mask_and_scale(dtype, mask_dtype, scale, lengths):
    for n in lengths:
        x = logits((3, 2, 7, n), -1, dtype, seed=n)
        for shape in [x.shape, (3, 1, 1, n), (7, n), (2, 1, n), (3, 1, 7, n), (3, 1, 7, 1), (n,), ()]:
            keep = torch.rand(shape) < 0.7
            added = torch.where(keep, torch.randint(-3, 3, shape).double(), -inf)
            scaled = x.double() * (scale or 1)
            mask, expected = (keep, scaled.where(keep, -inf)) if mask_dtype == torch.bool else (added, scaled + added)
            mask = mask.to(mask_dtype)
            for view in (mask, mask.mT.contiguous().mT if mask.ndim > 1 else mask):
                for dim in (-1, 3, 2):
                    out = safe_softmax(x, dim, mask=view, scale=scale)
                    assert out.dtype == dtype
                    assert_is_softmax(out, expected, dim)


@pytest.mark.parametrize("dim", [-1, 2])
def test_the_gradient_with_mask_and_scale(dim):
    for n in (1, 5, 37, 1100):
        x = logits((3, 2, 7, n), dim, torch.float32, seed=n)
        for shape in [x.shape, (3, 1, 1, n), (7, n), (3, 1, 7, 1), ()]:
            checked_gradient(x, dim, torch.rand(shape) < 0.7, -0.25)


@pytest.mark.parametrize("dim", [0, 1])
def test_an_infinite_gradient_spreads_as_in_pytorch(dim):
    upstream = torch.ones(70, 70)
    upstream[3, 5] = inf
    assert checked_gradient(torch.zeros(70, 70), dim, upstream=upstream).isinf().sum() == 69


def test_a_gradient_or_a_saved_output_with_other_strides():
    x = logits((40, 50), -1, torch.float32, seed=0)
    checked_gradient(x, -1, upstream=torch.randn(50, 40).T)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.T.contiguous(), lambda packed: packed.T):
        checked_gradient(x, -1)


def test_it_matches_scaled_dot_product_attention():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 100, 16)
    keep = torch.ones(100, 100, dtype=torch.bool).tril(-1)  # the first query sees nothing
    weights = safe_softmax(q @ k.mT, -1, mask=keep, scale=1 / math.sqrt(16))
    assert_close(weights @ v, torch.nn.functional.scaled_dot_product_attention(q, k, v, keep))


def test_a_scale_alone_or_as_a_tensor():
    x = logits((9, 40), -1, torch.float32, seed=0)
    for scale in (-2, 0, 0.5, torch.tensor(0.5)):
        assert_is_softmax(safe_softmax(x, -1, scale=scale), x * scale, -1)


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        (torch.ones(2), RuntimeError),
        (torch.ones(4, 2, 3), RuntimeError),
        (torch.ones(3, dtype=torch.int64), RuntimeError),
        ([True, True, True], TypeError),
    ],
)
def test_a_bad_mask_is_refused(mask, error):
    with pytest.raises(error, match="mask"):
        safe_softmax(torch.ones(2, 3), -1, mask=mask)
