"""Cells while they are still text, and the ways in which people write a gap in one."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from opstudy.tables._options import Options

Cells: TypeAlias = pa.ChunkedArray  # a column of text
Mask: TypeAlias = pa.ChunkedArray  # a boolean for each cell of a column; null for a gap

# This prefix marks a number that a spreadsheet stored as a number, so that no decimal mark applies to it. With nothing
# after it, it is a gap that must not be skipped as an empty row.
LITERAL = "\ue000"

_SPREADSHEET_ERRORS = ["#n/a", "#na", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv", "#wert!"]
GAPS_AMONG_TEXT = ["", LITERAL, "n/a", "n.a.", "-nan", "<na>", r"\n", *_SPREADSHEET_ERRORS]
# The further marks are gaps only among numbers, dates or booleans. Among text, any word may be meant: NA is Namibia.
GAPS_AMONG_VALUES = [*GAPS_AMONG_TEXT, "na", "nan", "nat", "null", "none", "-", "--", "–", "—", ".", "..", "?"]


class Row(NamedTuple):
    """A row of a text file or a sheet."""

    line: int  # on which it starts, from 1
    cells: list[str]


def with_gaps_as_null(cells: Cells, options: Options, marks: Sequence[str] = GAPS_AMONG_VALUES) -> Cells:
    """Return the cells with null in place of `marks` and of the user's `missing` marks, in any letter case."""
    user_marks = [mark.strip().lower() for mark in options.missing]
    is_gap = pc.is_in(pc.utf8_lower(cells), pa.array([*marks, *user_marks], cells.type))
    if not pc.any(is_gap).as_py():
        return cells
    return pc.if_else(is_gap, None, cells)


def mostly_match(cells: Cells, matches: Mask) -> bool:
    """Return whether half of the cells match, or else most of the distinct values do.

    So neither a few stray words nor one frequent word for a gap makes a column text.
    """
    match_count = pc.sum(matches).as_py() or 0
    if 2 * match_count >= len(cells) - cells.null_count:
        return True
    distinct_matches = pc.count_distinct(cells.filter(matches)).as_py()
    return 2 * distinct_matches > pc.count_distinct(cells).as_py()


def first_true(mask: Mask) -> int | None:
    """Return the first row in which the mask is true, or None."""
    row = pc.index(mask, True).as_py()
    return None if row < 0 else row
