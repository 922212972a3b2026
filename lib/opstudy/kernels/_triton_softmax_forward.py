"""Safe softmax in Triton. A line's peak is its largest logit, and its total is the sum of exp(logit - peak)."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ._triton_mask import load_mask
from ._triton_tiles import along, load_widened, program_blocks, program_lines

_HAS_LIBDEVICE = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def softmax_whole(
    x: tl.tensor, mask: tl.tensor, layout: tl.tuple, scale: tl.float64, out: tl.tensor,
    length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """For lines that fit in one block, which are read once."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    step = along(BLOCK, AXIS, INDEX)
    offset, inside = start + step * inner, (line < lines) & (step < length)
    logits = _logits(load_widened(x + offset, inside), mask, layout, scale, line, step, inside)
    terms = _exp_below(logits, tl.max(logits, AXIS, keep_dims=True), x.dtype.element_ty)
    tl.store(out + offset, terms * _reciprocal(_sum(terms, inner, AXIS, x.dtype.element_ty)), inside)


@triton.jit(do_not_specialize=["blocks"])
def summarize_logits(
    x: tl.tensor, mask: tl.tensor, layout: tl.tuple, scale: tl.float64, summaries: tl.tensor, blocks: tl.tensor,
    length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Store each part's peak in `summaries[0]` and its total in `summaries[1]`."""
    line, _ = program_lines(length, inner, AXIS, LINES, INDEX)
    peak, total = _summarize(x, mask, layout, scale, blocks, length, inner, lines, AXIS, BLOCK, LINES, INDEX)
    part, parts = tl.program_id(1), tl.num_programs(1)
    tl.store(summaries + part * lines + line, peak, line < lines)
    tl.store(summaries + (parts + part) * lines + line, total, line < lines)


@triton.jit(do_not_specialize=["blocks"])
def softmax_looped(
    x: tl.tensor, mask: tl.tensor, layout: tl.tuple, scale: tl.float64, summaries: tl.tensor, out: tl.tensor,
    blocks: tl.tensor, PARTS: tl.constexpr, length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """For longer lines, which are read twice. `summaries` is None unless they are cut into parts."""
    RESULT: tl.constexpr = x.dtype.element_ty
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    if summaries is None:
        peak, total = _summarize(x, mask, layout, scale, blocks, length, inner, lines, AXIS, BLOCK, LINES, INDEX)
    else:
        part, parts = along(PARTS, AXIS, INDEX), tl.num_programs(1)
        is_part = (line < lines) & (part < parts)
        peaks = _to_working(tl.load(summaries + part * lines + line, is_part, other=-float("inf")), RESULT)
        totals = tl.load(summaries + (parts + part) * lines + line, is_part, other=0)
        peak = tl.max(peaks, AXIS, keep_dims=True)
        total = tl.sum(totals * _exp_below(peaks, peak, RESULT), AXIS, keep_dims=True)
    factor = _reciprocal(_to_working(total, RESULT))

    # Going backwards meets first the blocks that are likeliest to be in the cache still.
    begin, end = program_blocks(length, blocks, BLOCK, INDEX)
    for done in range(end - begin):
        step = (end - 1 - done) * BLOCK + along(BLOCK, AXIS, INDEX)
        offset, inside = start + step * inner, (line < lines) & (step < length)
        logits = _logits(load_widened(x + offset, inside), mask, layout, scale, line, step, inside)
        tl.store(out + offset, _exp_below(logits, peak, RESULT) * factor, inside)


@triton.jit
def _summarize(
    x: tl.tensor, mask: tl.tensor, layout: tl.tuple, scale: tl.tensor, blocks: tl.tensor,
    length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The peak and the total of this program's part of each line."""
    RESULT: tl.constexpr = x.dtype.element_ty
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    begin, end = program_blocks(length, blocks, BLOCK, INDEX)
    peak = _to_working(tl.full(line.shape, -float("inf"), tl.float32), RESULT)
    total = tl.zeros(line.shape, tl.float64)  # a long sum would drift in float32
    for block in range(begin, end):
        step = block * BLOCK + along(BLOCK, AXIS, INDEX)
        inside = (line < lines) & (step < length)
        logits = _logits(load_widened(x + start + step * inner, inside), mask, layout, scale, line, step, inside)
        new_peak = tl.maximum(peak, tl.max(logits, AXIS, keep_dims=True))
        total *= _exp_below(peak, new_peak, RESULT)
        total += _sum(_exp_below(logits, new_peak, RESULT), inner, AXIS, RESULT)
        peak = new_peak
    return peak, total


@triton.jit
def _logits(
    values: tl.tensor, mask: tl.tensor, layout: tl.tuple, scale: tl.tensor,
    line: tl.tensor, step: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """values * scale + mask, with -inf outside the tensor."""
    logits = values * tl.full((), scale, values.dtype)
    if mask is not None:
        entries = load_mask(mask, layout, line, step, inside)
        if entries.dtype.is_floating():
            logits += entries.to(logits.dtype)
        else:
            inside &= entries != 0
    return tl.where(inside, logits, -float("inf"))


@triton.jit
def _exp_below(logits: tl.tensor, peak: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """exp(logits - peak), and zeros for a peak of -inf. A NaN or +inf gives a NaN, which the total then spreads."""
    exponent = logits - tl.where(peak == -float("inf"), 0, peak)
    # In float32, tl.exp loses about an ulp for each unit of its argument, which only half precision hides.
    return libdevice.exp(exponent) if _HAS_LIBDEVICE and RESULT.is_fp32() else tl.exp(exponent)


@triton.jit
def _sum(terms: tl.tensor, inner: tl.tensor, AXIS: tl.constexpr, RESULT: tl.constexpr) -> tl.tensor:
    """Down a column, a thread adds many terms one after another, which in float32 would cost several ulps."""
    if RESULT.is_fp32() and inner > 1:
        total = tl.sum(terms.to(tl.float64), AXIS, keep_dims=True).to(tl.float32)
    else:
        total = tl.sum(terms, AXIS, keep_dims=True)
    return total


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    """A fully masked line has a total of zero, and its terms must stay zero."""
    total = tl.where(total == 0, 1, total)
    return tl.div_rn(1.0, total) if total.dtype.is_fp32() else 1 / total


@triton.jit
def _to_working(values: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """Convert to the precision in which a result of this dtype is computed."""
    return values.to(tl.float64 if RESULT.is_fp64() else tl.float32)
