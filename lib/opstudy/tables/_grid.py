"""The cells of a text file or a sheet as a table. It refuses a row that is not a row of data."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._header import Layout
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import TYPED, Cells, Places, Row, Table, as_frame, counted, holds_numbers, quoted

Block = tuple[np.ndarray, list[Cells]]  # the lines of some rows, and their columns

_BLOCK_CELLS = 200_000
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|totale|sum|summe|gesamt|average|mean|合计|合計|итого)(:| \(.*\))?$")


def as_blocks(rows: Iterator[Row], layout: Layout, options: Options) -> Iterator[Block]:
    width = layout.width
    while some_rows := list(itertools.islice(rows, max(_BLOCK_CELLS // width, 100))):
        for line, cells in some_rows:
            if len(cells) > width or (len(cells) < width and not layout.is_sheet):
                raise UsageError(
                    f"line {line} has {counted(len(cells), 'field')} where the table has {width}: "
                    f"{quoted(' | '.join(cells))}; mend it, or set {options.adding('skip_lines', line)}"
                    + ("" if layout.is_sheet else ", or header_line or delimiter if they were mistaken")
                )
            cells += [""] * (width - len(cells))
        lines, texts = zip(*some_rows, strict=True)
        flat = pc.utf8_trim_whitespace(pa.array(texts, pa.list_(pa.string())).flatten())
        yield np.array(lines), [pa.chunked_array([flat[at::width]]) for at in range(width)]


def to_table(
    blocks: Iterable[Block], layout: Layout, options: Options, budget: Budget, usual_decimal: str = ""
) -> Table:
    lines, columns = _concatenate(blocks, budget)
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
    if not options.keep_totals:
        _refuse_named_total(columns, places)
    converted, faults = _numbers.convert(columns, places, usual_decimal)
    if not options.keep_totals:
        _refuse_sums(converted, places)
    return Table(as_frame(places.names, converted), places, faults)


def _concatenate(blocks: Iterable[Block], budget: Budget) -> Block:
    found, values, text_bytes = [], 0, 0
    for lines, columns in blocks:
        found.append((lines, columns))
        values += len(lines) * len(columns)
        text_bytes += sum(column.nbytes for column in columns if column.type == pa.string())
        budget.require(values, text_bytes + 8 * values)
    all_lines, all_columns = zip(*found, strict=True)
    chunks = [[chunk for part in parts for chunk in part.chunks] for parts in zip(*all_columns, strict=True)]
    return np.concatenate(all_lines), [pa.chunked_array(each) for each in chunks]


def _is_filler(unnamed: Cells, may_count_rows: bool) -> bool:
    """Whether a column is empty, or the row numbers that pandas and R write."""
    first = unnamed[0].as_py()
    if not isinstance(first, str):
        return False
    if may_count_rows and first in ("0", "1"):
        return pc.all(pc.equal(unnamed, pa.array(np.arange(len(unnamed)) + int(first)).cast(pa.string()))).as_py()
    return pc.all(pc.equal(unnamed, "")).as_py()


def _refuse_named_total(columns: list[Cells], places: Places) -> None:
    count = len(columns[0])
    for row, (position, cells) in itertools.product(range(max(1, count - 3), count), enumerate(columns)):
        if _TOTAL.match(label := str(cells[row].as_py())) and pc.index(cells, label).as_py() == row:
            raise _total(places, row, f"{places.cell(row, position, label)} seems to mark a row of totals")


def _refuse_sums(columns: list[pd.Series], places: Places) -> None:
    last = len(columns[0]) - 1
    sums = []
    for position, column in enumerate(columns):
        if holds_numbers(column) and column.iloc[:last].count() >= 3 and pd.notna(column.iloc[last]):
            values = column.to_numpy(float, na_value=np.nan)
            with np.errstate(all="ignore"):
                if not abs(np.nansum(values[:last]) - values[last]) <= 1e-4 * abs(values[last]):
                    return
            if np.count_nonzero(np.nan_to_num(values[:last])) >= 3:
                sums.append(position)
    has_new_gap = any(column.isna().sum() == 1 and pd.isna(column.iloc[last]) for column in columns)
    if len(sums) + has_new_gap >= 2:  # one sum alone may be chance
        cell = places.cell(last, sums[0], columns[sums[0]].iloc[last])
        raise _total(places, last, f"{cell} is the sum of the rows above, as in a row of totals")


def _total(places: Places, row: int, cause: str) -> UsageError:
    return UsageError(f"{cause}; set {places.how_to_skip(row)[0]}, or keep_totals=True if it is data")
