"""Cut a tensor into tiles for a Triton kernel, and launch it.

A line is the run of elements along `dim`. A contiguous tensor has `lines` of them, each of `length` elements that lie
`inner` apart. A program takes LINES neighbouring lines, BLOCK steps at a time. Where that makes too few programs to
fill the card, each line is cut into parts of `blocks` blocks. One launch then summarizes the parts and the next reads
the summaries, so that no program ever waits for another.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

# Offsets into a tensor this large take 64 bits. The margin is for the steps by which a tile overhangs the tensor.
HUGE = 2**30

_WARP = 32
_MOST_WARPS = 32
_MOST_WARPS_FOR_MORE_PARTS = 8
_STRICT_ARITHMETIC = {
    "enable_fp_fusion": False,  # fusing x * scale - peak leaves a rounding error, whose exponential can overflow
    "enable_reflect_ftz": False,  # subnormal probabilities are kept
}


@dataclass(frozen=True, eq=False)
class Tile:
    """How many elements a program, and each of its threads, takes at once."""

    elements: int
    per_thread: int
    columns: int = 1  # the fewest neighbouring lines, where `dim` is not last


@dataclass(frozen=True, eq=False)
class Tuning:
    """What suits one kernel along one kind of axis."""

    longest_whole: int  # the longest line that is held in registers
    whole: Tile  # for such lines; it grows where they need more room
    looped: Tile  # for longer lines
    enough_programs: int  # with fewer, lines are cut into parts
    programs_when_cut: int


@dataclass(frozen=True)
class Tiling:
    """How one tensor is cut up for a launch."""

    lines: int
    tiles: int
    is_whole: bool  # whether a line fits in one block
    parts: int
    blocks: int  # in each part
    arguments: dict[str, Any]  # those that every kernel takes


@functools.lru_cache(maxsize=1024)
def plan(shape: torch.Size, dim: int, for_rows: Tuning, for_columns: Tuning, is_huge: bool) -> Tiling:
    """Return the tiling for a contiguous tensor of this shape."""
    length = shape[dim]
    inner = math.prod(shape[dim % len(shape) + 1 :])
    lines = shape.numel() // length
    tuning = for_rows if inner == 1 else for_columns
    fits_registers = length <= tuning.longest_whole
    tile = tuning.whole if fits_registers else tuning.looped

    fewest_lines = min(power_of_two(inner), tile.columns)
    block = power_of_two(length)
    if not fits_registers:
        block = min(block, tile.elements // fewest_lines)
    tile_lines = max(fewest_lines, tile.elements // block)
    tiles = math.ceil(lines / tile_lines)

    wanted_parts = 1
    if tiles < tuning.enough_programs:
        wanted_parts = math.ceil(tuning.programs_when_cut / tiles)
        # A program reads its lines' summaries as one tile, so a block needs a step for each part.
        longest_block = _MOST_WARPS_FOR_MORE_PARTS * _WARP * tile.per_thread // tile_lines
        block = max(block, min(power_of_two(wanted_parts), power_of_two(length), longest_block))
    all_blocks = math.ceil(length / block)
    blocks = math.ceil(all_blocks / min(wanted_parts, block))
    arguments = {
        "length": length,
        "inner": inner,
        "lines": lines,
        "AXIS": _axis_of_steps(inner),
        "BLOCK": block,
        "LINES": tile_lines,
        "INDEX": tl.int64 if is_huge else tl.int32,
        "num_warps": min(math.ceil(block * tile_lines / (_WARP * tile.per_thread)), _MOST_WARPS),
        **_STRICT_ARITHMETIC,
    }
    parts = math.ceil(all_blocks / blocks)
    return Tiling(lines, tiles, is_whole=all_blocks == 1, parts=parts, blocks=blocks, arguments=arguments)


def _axis_of_steps(inner: int) -> int:
    """Return the axis of a tile along which its lines run. Loads coalesce if neighbouring threads read neighbours."""
    if inner == 1:
        return 1
    # Triton sees which elements are neighbours only if `inner` is a multiple of 16. Otherwise it lays its threads
    # along a tile's last axis, except that version 3.6 takes the first.
    if inner % 16 and triton.__version__.startswith("3.6."):
        return 1
    return 0


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << (least - 1).bit_length()


def launch(kernel: Any, tiling: Tiling, parts: int, *arguments: Any, **options: Any) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, wherever the tensors are
        kernel[tiling.tiles, parts](*arguments, **tiling.arguments, **options)


@triton.jit
def along(COUNT: tl.constexpr, AXIS: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """0, 1, 2, ... along one axis of a tile. Every offset is built from this, and so has its type."""
    return tl.expand_dims(tl.arange(0, COUNT), 1 - AXIS).to(INDEX)


@triton.jit
def program_lines(
    length: tl.tensor, inner: tl.tensor, AXIS: tl.constexpr, LINES: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of this program's lines, and the offset at which each starts."""
    line = tl.program_id(0).to(INDEX) * LINES + along(LINES, 1 - AXIS, INDEX)
    return line, line // inner * length * inner + line % inner


@triton.jit
def program_blocks(
    length: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first block of this program's part, and the block after its last."""
    begin = tl.program_id(1).to(INDEX) * blocks
    return begin, tl.minimum(begin + blocks, (length - 1) // BLOCK + 1)


@triton.jit
def load_widened(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Load as 32 bits or more, with zeros outside the tensor."""
    values = tl.load(pointers, inside, other=0)
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32 if values.dtype.is_floating() else tl.int32)
    return values
