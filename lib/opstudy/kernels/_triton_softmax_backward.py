"""Softmax's gradient in Triton: output * (grad - mean) * scale, where a line's mean is its sum of output * grad."""

import triton
import triton.language as tl

from ._triton_mask import load_mask
from ._triton_tiles import along, load_widened, program_blocks, program_lines


@triton.jit
def backward_whole(
    output: tl.tensor, grad: tl.tensor, keep: tl.tensor, layout: tl.tuple, scale: tl.float64, out: tl.tensor,
    length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """For lines that fit in one block, which are read once."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    step = along(BLOCK, AXIS, INDEX)
    offset, inside = start + step * inner, (line < lines) & (step < length)
    weights, upstream = load_widened(output + offset, inside), load_widened(grad + offset, inside)
    logits_grad = weights * (upstream - tl.sum(weights * upstream, AXIS, keep_dims=True))
    tl.store(out + offset, _x_grad(logits_grad, keep, layout, scale, line, step, inside), inside)


@triton.jit(do_not_specialize=["blocks"])
def summarize_gradient(
    output: tl.tensor, grad: tl.tensor, summaries: tl.tensor, blocks: tl.tensor,
    length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Store each part's share of the mean."""
    line, _ = program_lines(length, inner, AXIS, LINES, INDEX)
    share = _sum_of_products(output, grad, blocks, length, inner, lines, AXIS, BLOCK, LINES, INDEX)
    tl.store(summaries + tl.program_id(1) * lines + line, share, line < lines)


@triton.jit(do_not_specialize=["blocks"])
def backward_looped(
    output: tl.tensor, grad: tl.tensor, keep: tl.tensor, layout: tl.tuple, scale: tl.float64,
    summaries: tl.tensor, out: tl.tensor,
    blocks: tl.tensor, PARTS: tl.constexpr, length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """For longer lines, which are read twice. `summaries` is None unless they are cut into parts."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    if summaries is None:
        mean = _sum_of_products(output, grad, blocks, length, inner, lines, AXIS, BLOCK, LINES, INDEX)
    else:
        part = along(PARTS, AXIS, INDEX)
        is_part = (line < lines) & (part < tl.num_programs(1))
        mean = tl.sum(tl.load(summaries + part * lines + line, is_part, other=0), AXIS, keep_dims=True)

    # Going backwards meets first the blocks that are likeliest to be in the cache still.
    begin, end = program_blocks(length, blocks, BLOCK, INDEX)
    for done in range(end - begin):
        step = (end - 1 - done) * BLOCK + along(BLOCK, AXIS, INDEX)
        offset, inside = start + step * inner, (line < lines) & (step < length)
        weights, upstream = load_widened(output + offset, inside), load_widened(grad + offset, inside)
        logits_grad = weights * (upstream - mean.to(weights.dtype))
        tl.store(out + offset, _x_grad(logits_grad, keep, layout, scale, line, step, inside), inside)


@triton.jit
def _sum_of_products(
    output: tl.tensor, grad: tl.tensor, blocks: tl.tensor, length: tl.tensor, inner: tl.tensor, lines: tl.tensor,
    AXIS: tl.constexpr, BLOCK: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of output * grad over this program's part of each line."""
    line, start = program_lines(length, inner, AXIS, LINES, INDEX)
    begin, end = program_blocks(length, blocks, BLOCK, INDEX)
    total = tl.zeros(line.shape, tl.float64)  # a long sum would drift in float32
    for block in range(begin, end):
        step = block * BLOCK + along(BLOCK, AXIS, INDEX)
        offset, inside = start + step * inner, (line < lines) & (step < length)
        products = load_widened(output + offset, inside) * load_widened(grad + offset, inside)
        total += tl.sum(products, AXIS, keep_dims=True)
    return total


@triton.jit
def _x_grad(
    logits_grad: tl.tensor, keep: tl.tensor, layout: tl.tuple, scale: tl.tensor,
    line: tl.tensor, step: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A dropped element has no gradient, even in a line of NaN."""
    if keep is not None:
        logits_grad = tl.where(load_mask(keep, layout, line, step, inside) != 0, logits_grad, 0)
    return logits_grad * tl.full((), scale, logits_grad.dtype)
