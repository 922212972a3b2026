"""The Triton kernels, through the public functions.

With DEVICE=cuda these tests run on the card. test_triton.py runs them on CPU tensors in Triton's interpreter.
"""

import os
import random
import subprocess
import sys
from math import inf, nan

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from opstudy.kernels import _cummax, _gpu, _softmax, _stock, cummax, cummax_values, safe_softmax

from .cummax_checks import assert_is_cummax, assert_same

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else os.environ.get("DEVICE", "")
if not IS_INTERPRETED and not DEVICE.startswith("cuda"):
    pytest.skip("set DEVICE=cuda to test the Triton kernels on a card", allow_module_level=True)

from opstudy.kernels import _triton_cummax, _triton_softmax  # noqa: E402
from opstudy.kernels._triton_tiles import Tile, Tuning, launch  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # the interpreter warns of NaN
on_card = pytest.mark.skipif(IS_INTERPRETED, reason="needs a card")

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
OPTIONS = [(False, False), (True, False), (False, True), (True, True)]
MOST_ULPS = {torch.float32: 8, torch.float64: 24, torch.bfloat16: 0.51, torch.float16: 0.51}
if IS_INTERPRETED:
    MOST_ULPS[torch.bfloat16] = 1.01  # the interpreter truncates to bfloat16, where a card rounds

# One shape for each way of tiling, all taken along dim 1. The interpreter is slow, so it gets tiny tiles.
TINY_TILES = Tuning(8, Tile(16, 1, 2), Tile(8, 1, 2), enough_programs=6, programs_when_cut=12)
SHAPES = {  # on a card, and in the interpreter
    "whole rows": ((67, 203), (7, 5)),
    "looped rows": ((1100, 33_001), (7, 19)),
    "cut rows": ((5, 200_003), (4, 43)),
    "whole columns": ((1100, 31, 67), (2, 3, 5)),
    "looped columns": ((530, 2100, 65), (3, 10, 5)),
    "cut columns": ((2, 9001, 35), (2, 21, 3)),
}
each_tiling = pytest.mark.parametrize("shape", [pair[IS_INTERPRETED] for pair in SHAPES.values()], ids=list(SHAPES))


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Send every size to Triton, and list the kernels that are launched."""
    torch.manual_seed(0)
    random.seed(0)
    names = []

    def recording_launch(kernel, *arguments, **options):
        names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **options)

    for module in (_triton_softmax, _triton_cummax):
        monkeypatch.setattr(module, "launch", recording_launch)
    monkeypatch.setattr(_gpu, "IS_ENABLED", True)
    if IS_INTERPRETED:
        treat_the_cpu_as_a_card(monkeypatch)
    return names


def treat_the_cpu_as_a_card(monkeypatch):
    monkeypatch.setattr(_gpu, "runs_triton", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "device_of", lambda x: torch.device("cpu"))
    for module in (_softmax, _cummax):
        monkeypatch.setattr(module, "suits_numba", lambda x: False)
        monkeypatch.setattr(module, "ready_address", lambda x: 0)
    for module in (_triton_softmax, _triton_cummax):
        for name, value in vars(module).items():
            if isinstance(value, Tuning):
                monkeypatch.setattr(module, name, TINY_TILES)


def rand(shape):
    return torch.rand(shape, device=DEVICE)


def randn(shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def logits(shape, dim, dtype=torch.float32):
    """Lines that are plain, scattered with -inf, masked but for one end, fully masked, or hold NaN or +inf."""
    x = ((randn(shape) * 256).round() / 64).movedim(dim, -1).contiguous()  # subtracting the peak is then exact
    lines = x.view(-1, x.shape[-1])
    for number in random.sample(range(len(lines)), min(40, len(lines) * 3 // 4)):
        line, kind = lines[number], random.randrange(6)
        if kind == 0:
            line[rand(len(line)) < 0.5] = -inf
        elif kind == 1:
            line[:-1] = -inf
        elif kind == 2:
            line[1:] = -inf
        elif kind in (3, 4):
            line[:] = -inf
        if kind >= 4:
            line[random.choice([0, -1, random.randrange(len(line))])] = random.choice([nan, -nan, inf])
    return x.movedim(-1, dim).contiguous().to(dtype)


def ulps(actual, exact):
    info = torch.finfo(actual.dtype)
    spacing = exact.clamp(min=info.tiny).log2().floor().exp2() * info.eps
    return ((actual.double() - exact).abs() / spacing).nan_to_num(0).max().item()


def exact_softmax(x, dim):
    """From exp and sum, along contiguous rows, where PyTorch's sum is at its most accurate."""
    rows = x.double().movedim(dim, -1).contiguous()
    is_masked = (rows == -inf).all(-1, keepdim=True)
    terms = (rows - rows.amax(-1, keepdim=True)).exp()
    return (terms / terms.sum(-1, keepdim=True)).masked_fill(is_masked, 0).movedim(-1, dim)


def assert_is_softmax(actual, x, dim):
    exact = exact_softmax(x, dim)
    assert actual.shape == x.shape
    assert actual.is_contiguous()
    assert torch.equal(actual.isnan(), exact.isnan())
    assert not actual[exact == 0].any()
    assert ulps(actual, exact) <= MOST_ULPS[actual.dtype]


def assert_is_gradient(actual, output, upstream, dim, keep=True, scale=1):
    """Each element may be off by a few roundings of the terms that it is the difference of."""
    weights, upstream = output.detach().double(), upstream.double()
    exact = weights * (upstream - (weights * upstream).sum(dim, keepdim=True)) * scale
    exact = exact.where(torch.as_tensor(keep, device=DEVICE), 0)
    terms = weights * (upstream.abs() + (weights * upstream.abs()).sum(dim, keepdim=True)) * abs(scale)
    info = torch.finfo(actual.dtype)
    allowed = MOST_ULPS[actual.dtype] * info.eps * (terms.nan_to_num(0) + info.tiny)
    assert torch.equal(actual.isnan(), exact.isnan())
    assert ((actual - exact).abs().nan_to_num(0) <= allowed).all()


def series(shape, dim, dtype=torch.float32):
    """Walks with many ties; integers over their whole range; floats with NaN, infinities and both zeros."""
    x = torch.randint(-2, 3, shape, device=DEVICE).cumsum(dim)
    if dtype == torch.bool:
        return x > 1
    if not dtype.is_floating_point:
        return (x * (torch.iinfo(dtype).max // 5)).to(dtype)
    x = x.to(dtype)
    one_for_each_line = x.narrow(dim, 0, 1).shape
    shares = torch.tensor([0, 0, 0, 0, 0, 0, 2 / x.shape[dim], 0.95], device=DEVICE)
    for special in (nan, -nan, -inf, inf, -0.0):
        x[rand(shape) < shares[torch.randint(len(shares), one_for_each_line)]] = special
    return x


@pytest.mark.parametrize("tiling", SHAPES)
def test_each_shape_is_tiled_as_its_name_says(tiling, launched):
    x = randn(SHAPES[tiling][IS_INTERPRETED], requires_grad=True)
    safe_softmax(x, 1).backward(x.detach())
    cummax(x, 1)
    expected = {
        "whole": "softmax_whole backward_whole scan_whole",
        "looped": "softmax_looped backward_looped scan_looped",
        "cut": "summarize_logits softmax_looped summarize_gradient backward_looped find_winners scan_looped",
    }
    assert launched == expected[tiling.split()[0]].split()


@each_tiling
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_and_its_gradient(shape, dtype):
    for _ in range(1 if IS_INTERPRETED and dtype != torch.float32 else 3):
        x, upstream = logits(shape, 1, dtype).requires_grad_(), randn(shape, dtype=dtype)
        output = safe_softmax(x, 1)
        output.backward(upstream)
        assert output.dtype == dtype
        assert_is_softmax(output.detach(), x.detach(), 1)
        assert_is_gradient(x.grad, output, upstream, 1)


@each_tiling
def test_softmax_and_its_gradient_with_mask_and_scale(shape):
    x, upstream = logits(shape, 1).requires_grad_(), randn(shape)
    keep = rand(shape[1:]) < 0.7
    output = safe_softmax(x, 1, mask=keep, scale=0.25)
    output.backward(upstream)
    assert_is_softmax(output.detach(), (x.detach() * 0.25).where(keep, -inf), 1)
    assert_is_gradient(x.grad, output, upstream, 1, keep, 0.25)


EDGE_LENGTHS = [1, 2, 7, 8, 9, 16, 17, 49] if IS_INTERPRETED else [1, 2, 32, 33, 512, 1024, 1025, 16384, 32768, 32769]


@pytest.mark.parametrize("length", EDGE_LENGTHS)
def test_lengths_at_the_edges_of_a_tile(length):
    for shape in [(1, length), (1, length, 2 if IS_INTERPRETED else 48)]:
        x = logits(shape, 1)
        assert_is_softmax(safe_softmax(x, 1), x, 1)
        assert_is_cummax(series(shape, 1), 1)


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [(torch.float32, torch.bool), (torch.float32, torch.float64), (torch.bfloat16, torch.float32)],
    ids=str,
)
def test_every_way_to_broadcast_a_mask(dtype, mask_dtype, dim):
    x = logits((3, 2, 4, 5), dim, dtype)
    for shape in [x.shape, (3, 1, 1, 5), (4, 5), (2, 1, 5), (3, 1, 4, 5), (3, 1, 4, 1), ()]:
        keep = rand(shape) < 0.7
        added = torch.randint(-3, 3, shape, device=DEVICE).double().where(keep, -inf)
        if mask_dtype == torch.bool:
            mask, expected = keep, (x * 0.5).where(keep, -inf)
        else:
            mask, expected = added.to(mask_dtype), x.double() * 0.5 + added
        assert_is_softmax(safe_softmax(x, dim, mask=mask, scale=0.5), expected, dim)


def test_masks_that_are_views_or_have_many_axes():
    x = logits((2, 3, 2, 3, 5), -1)
    bias = torch.randint(-3, 3, (6, 5), device=DEVICE).float()
    for mask in (bias[::2], bias[3:]._neg_view(), bias.view(5, 6)[:, :3].T, bias[:4].view(2, 1, 2, 1, 5)):
        assert_is_softmax(safe_softmax(x, -1, mask=mask), x + mask, -1)


def test_any_scale():
    x = logits((9, 7), -1)
    for scale in (-2, 0, 1):
        assert_is_softmax(safe_softmax(x, -1, scale=scale), x * scale, -1)
    x = logits((9, 7), -1, torch.float64)
    assert_is_softmax(safe_softmax(x, -1, scale=0.1), x * 0.1, -1)  # 0.1 must not pass through float32


def test_a_scale_does_not_overflow_large_logits():
    x = torch.full((3, 4), 3.3e30, device=DEVICE)
    assert torch.equal(safe_softmax(x, -1, scale=0.3), torch.full_like(x, 0.25))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([-inf, -inf, -inf], [0.0, 0, 0]),
        ([-inf, nan, -inf], [nan, nan, nan]),
        ([nan, nan, nan], [nan, nan, nan]),
        ([inf, 1, 2], [nan, nan, nan]),
        ([1000.0, 1001, -inf], [0.2689414, 0.7310586, 0]),
        ([0, 0, -1e30], [0.5, 0.5, 0]),
        ([-3.4e38, -3.4e38, -inf], [0.5, 0.5, 0]),
        ([3.4e38, -3.4e38, 0], [1.0, 0, 0]),
    ],
)
@pytest.mark.parametrize("length", [3, SHAPES["cut rows"][IS_INTERPRETED][1]])
def test_known_rows(row, expected, length):
    """In the longer row, the three elements fall in different parts."""
    places = [0, length // 2, length - 1]
    x = torch.full((length,), -inf, device=DEVICE)
    x[places] = torch.tensor(row, device=DEVICE)
    assert_close(safe_softmax(x, 0)[places].cpu(), torch.tensor(expected), rtol=2e-6, atol=0, equal_nan=True)


@on_card  # the interpreter has NumPy's exponential
@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -140), (torch.bfloat16, -140), (torch.float64, -760)])
def test_accuracy_down_through_the_subnormals(dtype, lowest):
    x = torch.zeros(200_000, 2, dtype=dtype, device=DEVICE)
    x[:, 1] = torch.linspace(lowest, 0, len(x), dtype=dtype)
    assert ulps(safe_softmax(x, -1), exact_softmax(x, -1)) <= min(6, MOST_ULPS[dtype])


@on_card
@pytest.mark.parametrize("shape", [(50_000_000,), (200_000, 3), (20_000, 70)])
def test_a_long_sum_does_not_drift(shape):
    x = torch.full(shape, -0.40625, device=DEVICE)
    x[0] = 0
    assert ulps(safe_softmax(x, 0), exact_softmax(x, 0)) <= 12


@pytest.mark.parametrize("dim", [0, -1])
def test_gradcheck(dim):
    x = randn((3, 4), dtype=torch.float64, requires_grad=True)
    bias = randn(4, dtype=torch.float64, requires_grad=True)
    keep = rand((3, 4)) < 0.7
    keep[0] = keep[:, 0] = False
    for function, inputs in [
        (lambda x: safe_softmax(x, dim, mask=keep, scale=0.3), (x,)),
        (lambda x, bias: safe_softmax(x, dim, mask=bias, scale=0.3), (x, bias)),
        (lambda bias: safe_softmax(x.detach(), dim, mask=bias), (bias,)),
        (lambda x: cummax_values(x, dim, reverse=True, skip_nan=True), (x,)),
    ]:
        assert gradcheck(function, inputs, fast_mode=IS_INTERPRETED, check_batched_grad=True, nondet_tol=1e-12)
        assert gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


@each_tiling
@pytest.mark.parametrize(("reverse", "skip_nan"), OPTIONS)
def test_cummax_with_each_option(shape, reverse, skip_nan):
    for _ in range(3):
        assert_is_cummax(series(shape, 1), 1, reverse, skip_nan)


@each_tiling
def test_cummax_values_alone(shape):
    x = series(shape, 1)
    assert_same(cummax_values(x, 1), x.cummax(1).values)


@pytest.mark.parametrize("dtype", FLOATS[1:] + INTEGERS, ids=str)
@pytest.mark.parametrize("tiling", ["whole columns", "cut rows"])
def test_cummax_of_each_dtype(dtype, tiling):
    assert_is_cummax(series(SHAPES[tiling][IS_INTERPRETED], 1, dtype), 1)


@pytest.mark.parametrize(
    ("line", "options", "indices"),
    [
        ([1, 3, nan, 5, nan, 4], {}, [0, 1, 2, 2, 4, 4]),
        ([1.0, 1, 1], {}, [0, 1, 2]),
        ([0.0, -0.0, -1], {}, [0, 1, 1]),
        ([2e-45, 0, 1e-44], {}, [0, 0, 2]),
        ([2**53, 2**53 + 1, 2**53], {}, [0, 1, 1]),
        ([-(2**63), -(2**63), -1], {}, [0, 1, 2]),
        ([-inf, -inf, -3, -5], {}, [0, 1, 2, 2]),
        ([1.0, 3, 3, 2], {"reverse": True}, [1, 1, 2, 3]),
        ([nan, nan, -inf, nan, 1, nan, 0], {"skip_nan": True}, [0, 1, 2, 2, 4, 4, 4]),
        ([0, nan, 1, nan], {"reverse": True, "skip_nan": True}, [2, 2, 2, 3]),
    ],
)
def test_known_lines(line, options, indices):
    x = torch.tensor(line, device=DEVICE)
    result = cummax(x, 0, **options)
    assert result.indices.tolist() == indices
    assert_same(result.values, x[indices])
    stretched = x.repeat_interleave(11 if IS_INTERPRETED else 32_000)  # each element now spans parts
    assert_is_cummax(stretched, 0, **options)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_views_give_the_same_and_are_left_unchanged(dim):
    base = logits((3, 4, 6), -1)
    for x in (base.permute(2, 0, 1), base[:, ::2], base[1:], base[:1].expand(base.shape), base._neg_view()):
        before = x.clone()
        assert_is_softmax(safe_softmax(x, dim), x, dim)
        assert_is_cummax(x, dim)
        assert_same(x, before)


def test_a_tensor_that_starts_off_alignment():
    x = logits((4 * 16 + 1,), 0)[1:].view(4, 16)
    assert_is_softmax(safe_softmax(x, 1), x, 1)
    assert_is_cummax(x, 1)


@each_tiling
def test_64_bit_offsets_change_no_result(shape, monkeypatch):
    for module in (_triton_softmax, _triton_cummax):
        monkeypatch.setattr(module, "HUGE", 0)
    test_softmax_and_its_gradient_with_mask_and_scale(shape)
    assert_is_cummax(series(shape, 1), 1, reverse=True)


def skip_without_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(DEVICE)[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free memory on the card")


@on_card
def test_more_than_2_to_the_31_elements():
    """The last lines lie beyond a 32-bit offset, and must come out as they do alone."""
    skip_without_memory(36)
    x = randn(2**31 + 2**24, dtype=torch.float16)
    for shape, dim in [((-1, 128), 1), ((-1, 2**16), 1), ((16, -1), 0), ((2**16, -1), 0)]:
        matrix = x.view(shape).requires_grad_()
        last = (slice(-64, None),) if dim else (slice(None), slice(-64, None))
        upstream = matrix.detach()
        output = safe_softmax(matrix, dim)
        assert_is_softmax(output.detach()[last].contiguous(), upstream[last], dim)
        assert_is_gradient(torch.autograd.grad(output, matrix, upstream)[0][last], output[last], upstream[last], dim)
        del output
        assert_close([result[last] for result in cummax(upstream, dim)], list(upstream[last].cummax(dim)))
    x[-5] = 100
    assert cummax(x, 0).indices[-5:].tolist() == [len(x) - 5] * 5
    assert safe_softmax(x, 0)[-6:].tolist() == [0, 1, 0, 0, 0, 0]


def test_what_triton_does_not_cover_goes_to_stock_ops(launched):
    x = randn((3, 4))
    for other in (x[:0], x[:, :0], x[0, 0]):
        assert_close(safe_softmax(other, -1), torch.ops.aten._safe_softmax(other, -1))
        assert_close(tuple(cummax(other, -1)), tuple(other.cummax(-1)))
    assert_close(safe_softmax(x, 1, scale=torch.tensor(0.5)), (x * 0.5).softmax(1))
    assert_close(torch.vmap(lambda row: safe_softmax(row, 0))(x), x.softmax(1))
    for function in (safe_softmax, cummax):
        with pytest.raises(IndexError):
            function(x, 2)
    assert not launched


def test_without_triton_stock_ops_give_the_results(launched, monkeypatch):
    monkeypatch.setattr(_gpu, "runs_triton", lambda device: False)
    x = randn((3, 4))
    assert_close(safe_softmax(x, 1), x.softmax(1))
    assert_is_cummax(x, 1)
    assert_close(torch.ops.opstudy.cummax(x, 1, False, False), tuple(x.cummax(1)))
    assert not launched


@on_card
@pytest.mark.parametrize(
    ("setting", "obstacle", "warns"), [("1", "sys.modules['triton'] = None", True), ("0", "", False)]
)
def test_a_process_where_triton_is_missing_or_turned_off(setting, obstacle, warns):
    script = f"""
import os, sys, torch
os.environ['OPSTUDY_TRITON'] = {setting!r}
{obstacle}
from opstudy.kernels import cummax, safe_softmax
x = torch.randn(4096, 4096, device={DEVICE!r})
assert torch.equal(safe_softmax(x, 1), x.softmax(1))
assert torch.equal(cummax(x, 1).indices, x.cummax(1).indices)
assert "opstudy.kernels._triton_tiles" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert ("Triton cannot run there" in done.stderr) == warns


@on_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_stock_ops_dtype(dtype):
    x = randn((3, 4), dtype=dtype)
    with torch.autocast("cuda", torch.bfloat16):
        assert_close(safe_softmax(x, 1), torch.ops.aten._safe_softmax(x, 1))
        assert_close(safe_softmax(x, 1, scale=0.5), _stock.safe_softmax(x, 1, scale=0.5))


@on_card
def test_a_cuda_graph_replays_the_kernels():
    x = randn(SHAPES["cut rows"][0])
    safe_softmax(x, 1), cummax(x, 1)  # compiling is not allowed during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, (_, indices) = safe_softmax(x, 1), cummax(x, 1)
    x.copy_(logits(x.shape, 1))
    graph.replay()
    assert_is_softmax(output, x, 1)
    assert_same(indices, x.cummax(1).indices)


@on_card
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile_makes_one_graph(launched):
    def model(x):
        return safe_softmax(x, -1, scale=0.5) * cummax_values(x, 0)

    x = randn((5, 12), requires_grad=True)
    actual = torch.compile(model, fullgraph=True, dynamic=True)(x)
    expected = (x * 0.5).softmax(-1) * x.cummax(0).values
    assert launched == ["scan_whole"]
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))
