"""A back end with one fault at a time, each of a kind that someone has shipped."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Fault:
    kernel: Callable  # takes the stock op, then its arguments
    ops: list[str]  # the aten ops that it replaces
    witness: str  # a case that must show it
    status: str

    @property
    def call(self):
        return self.witness.partition(",")[0]


FAULTS: dict[str, Fault] = {}


def fault(ops, witness, status="wrong"):
    def register(kernel):
        FAULTS[kernel.__name__] = Fault(kernel, ops.split(), witness, status)

    return register


class _Mode(TorchDispatchMode):
    planted = None

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # spares each process the import of dynamo

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.planted and op.overloadpacket.__name__ in self.planted.ops:
            return self.planted.kernel(op, *args, **kwargs or {})
        return op(*args, **kwargs or {})


_mode = _Mode()


def plant(name):
    """For the whole process, backward passes and references included, until the next call. None removes it."""
    if _mode.planted:
        _mode.__exit__(None, None, None)
    _mode.planted = FAULTS.get(name)
    if _mode.planted:
        _mode.__enter__()


@fault("_safe_softmax", "safe_softmax, float32, masked row")
def masked_row_gives_nan(op, x, dim):
    return torch.softmax(x, dim)


@fault("_softmax_backward_data", "safe_softmax, float32, masked row, gradient")
def nan_stays_in_the_gradient(op, gradient, y, dim, dtype):
    return op(gradient, y / y.sum(dim, keepdim=True), dim, dtype)


@fault("_safe_softmax", "safe_softmax, float32, NaN in a masked row")
def nan_is_hidden(op, x, dim):
    return op(x, dim).masked_fill(~(x > -inf).any(dim, keepdim=True), 0)


@fault("_softmax", "softmax, float32, positive infinity")
def infinity_takes_all(op, x, *rest):
    return op(x.clamp(max=torch.finfo(x.dtype).max), *rest)


@fault("_softmax", "softmax, float16, long sum")
def half_sum_stops_growing(op, x, dim, _):
    if not x.numel() or x.element_size() > 2:
        return op(x, dim, False)
    exp = (x.float() - x.amax(dim, keepdim=True)).exp()
    return (exp / exp.sum(dim, keepdim=True).clamp(max=2 / torch.finfo(x.dtype).eps)).to(x.dtype)


@fault("_softmax", "softmax, bfloat16, large values along dim 0")
def one_path_forgets_the_maximum(op, x, dim, _):
    return x.exp() / x.exp().sum(0) if dim == 0 and x.dtype == torch.bfloat16 else op(x, dim, False)


@fault("_softmax", "softmax, float64, odd width")
def odd_widths_lose_a_column(op, x, dim, _):
    y = op(x, dim, False)
    if x.dtype == torch.float64 and x.ndim == 2 and x.shape[1] > 512 and x.shape[1] % 2:
        y[1:] /= y[1:, :-1].sum(1, keepdim=True)
    return y


def _as_if_contiguous(x):
    fits = x.untyped_storage().nbytes() >= x.nbytes
    return x.as_strided(x.shape, x.contiguous().stride()) if fits else x


@fault("_softmax", "softmax, float32, transposed")
def strides_are_ignored(op, x, *rest):
    return op(_as_if_contiguous(x), *rest)


@fault("_softmax", "softmax, float32, exact zeros")
def clamped_exp_leaves_subnormals(op, x, *rest):
    return op(x, *rest).clamp(min=1e-39)


@fault("_softmax", "softmax, float32, empty axis", "crashed")
def empty_axis_raises(op, x, dim, _):
    x.amax(dim)
    return op(x, dim, False)


@fault("_softmax", "softmax, bfloat16, offset past 2^31")
def offsets_wrap(op, x, *rest):
    return op(x.as_strided(x.shape, [stride % 2**31 for stride in x.stride()]), *rest)


@fault("_softmax", "softmax, float16, a vocabulary")
def wide_rows_are_zeros(op, x, *rest):
    return torch.zeros_like(x) if x.numel() >= 50_000 else op(x, *rest)


@fault("cummax", "cummax, float32, NaN")
def nan_is_dropped(op, x, dim):
    return op(x.masked_fill(x.isnan(), -inf) if x.is_floating_point() else x, dim)


@fault("cummax", "cummax, float32, ties")
def ties_take_the_first_index(op, x, dim):
    values, indices = op(x, dim)
    if x.numel() <= 1:
        return values, indices
    return values, op(indices * (values != values.roll(1, dim)), dim)[0]


@fault("cummax", "cummax, int64, large integers")
def integers_pass_through_floats(op, x, dim):
    values, indices = op(x.double(), dim)
    return values.to(x.dtype), indices


@fault("cummax", "cummax, float32, infinities")
def scan_starts_from_zero(op, x, dim):
    return op(x.clamp(min=0), dim)


@fault("scatter_add scatter_add_", "cummax, float32, one value, many times, gradient")
def gradient_is_not_accumulated(op, target, dim, index, source):
    return target.scatter_(dim, index, source)


@fault("sort", "sort, float32, 17 falling")
def sort_stops_at_16(op, x, **options):
    values, indices = op(x, **options)
    if x.ndim == 1 and len(x) > 16:
        indices = torch.cat([op(x[:16], **options)[1], torch.arange(16, len(x))])
        values = x[indices]
    return values, indices


@fault("rand", "rand, float32, length 17, contiguous")
def random_numbers_repeat(op, *args, **options):
    with torch.random.fork_rng(devices=[]):
        return op(*args, **options)


@fault("randn", "randn, float32, length 17, contiguous")
def seed_is_ignored(op, shape, unseeded=torch.Generator(), **options):  # noqa: B008 - it must outlive the call
    return torch.randn(shape, generator=unseeded, **options)


@fault("randn", "randn, float32, distribution")
def normal_is_too_wide(op, *args, **options):
    return 1.1 * op(*args, **options)


@fault("exponential_", "fill_exponential, float32, distribution")
def exponential_gives_zeros(op, x, *rest):
    return x.zero_()


@fault("uniform_", "fill_uniform, float32, transposed")
def fill_skips_strided_tensors(op, x, *rest):
    op(x.contiguous(), *rest)
    return x


@fault("_scaled_dot_product_flash_attention_for_cpu", "attention, float32, permuted")
def attention_ignores_a_permutation(op, q, k, v, *rest, **options):
    return op(_as_if_contiguous(q), k, v, *rest, **options)


@fault("index_select", "index_select, float32, row out of range")
def out_of_range_gives_zeros(op, x, dim, index):
    return op(torch.cat([x, torch.zeros_like(x)], dim), dim, index)


@fault("index_select", "index_select, float32, Fortran order")
def c_order_is_assumed(op, x, *rest):
    return op(_as_if_contiguous(x), *rest)


@fault("cumsum", "cumsum, float32, length 257, contiguous")
def carry_is_lost_between_blocks(op, x, dim):
    return torch.cat([op(block, dim) for block in x.split(256, dim)], dim) if x.numel() > 1 else op(x, dim)


@fault("bmm", "bmm, float32, length 17, contiguous, inner")
def products_use_ten_bits(op, a, b):
    return op(a.half().to(a.dtype), b)
