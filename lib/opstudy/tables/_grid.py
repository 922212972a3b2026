"""The rows of a text file or a sheet as a table. It refuses a row that is not a row of data."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables import _numbers, _totals
from opstudy.tables._header import Layout
from opstudy.tables._options import Options
from opstudy.tables._table import TYPED, Cells, Places, Row, Table, as_frame, counted, quoted

_BLOCK_CELLS = 200_000


def to_table(rows: Iterator[Row], layout: Layout, options: Options, usual_decimal: str = "") -> Table:
    lines, columns = _as_columns(_of_full_width(rows, layout, options), layout.width)
    header, width = layout.names, layout.width
    names = [" ".join(name.replace(TYPED, "").split()) for name in [*header, *[""] * width][:width]]
    kept = [at for at, name in enumerate(names) if name or not _is_filler(columns[at], bool(header) and at == 0)]
    if header and not layout.is_sheet and kept[-1] >= len(header):
        row = pc.index(pc.not_equal(columns[kept[-1]], ""), True).as_py()
        raise UsageError(
            f"line {lines[row]} has {width} fields where the header has {len(header)}; name every column, quote "
            "values that hold the separator, or set delimiter"
        )
    places = Places([names[at] or str(position) for position, at in enumerate(kept)], options, lines)
    columns = [columns[at] for at in kept]
    converted, faults = _numbers.convert(columns, places, usual_decimal)
    if not options.keep_totals:
        _totals.refuse(converted, places, lines)
    return Table(as_frame(places.names, converted), places, faults)


def _of_full_width(rows: Iterator[Row], layout: Layout, options: Options) -> Iterator[Row]:
    for line, cells in rows:
        if len(cells) > layout.width or (len(cells) < layout.width and not layout.is_sheet):
            list(itertools.islice(rows, 20))  # it may be the title of a second table, which is the better refusal
            raise UsageError(
                f"line {line} has {counted(len(cells), 'field')} where the table has {layout.width}: "
                f"{quoted(' | '.join(cells))}; mend it, or set {options.adding('skip_lines', line)}"
                + ("" if layout.is_sheet else ", or header_line or delimiter if they were mistaken")
            )
        yield line, cells + [""] * (layout.width - len(cells))


def _as_columns(rows: Iterator[Row], width: int) -> tuple[np.ndarray, list[Cells]]:
    """The line of each row, and the columns. Python's strings are large, so it holds only a block of them at a time."""
    lines, blocks = [], []
    while some_rows := list(itertools.islice(rows, max(_BLOCK_CELLS // width, 100))):
        numbers, texts = zip(*some_rows, strict=True)
        flat = pc.utf8_trim_whitespace(pa.array(texts, pa.list_(pa.string())).flatten())
        lines.append(np.array(numbers))
        blocks.append([flat.take(np.arange(at, len(flat), width)) for at in range(width)])
    return np.concatenate(lines), [pa.chunked_array(chunks) for chunks in zip(*blocks, strict=True)]


def _is_filler(unnamed: Cells, may_count_rows: bool) -> bool:
    """Whether a column is empty, or the row numbers that pandas and R write."""
    if may_count_rows and (first := unnamed[0].as_py()) in ("0", "1"):
        return pc.all(pc.equal(unnamed, pa.array(np.arange(len(unnamed)) + int(first)).cast(pa.string()))).as_py()
    return pc.all(pc.equal(unnamed, "")).as_py()
