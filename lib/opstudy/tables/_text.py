"""CSV and its kin: from bytes to rows of cells."""

import bz2
import collections
import csv
import gzip
import io
import itertools
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet

from opstudy.errors import UsageError
from opstudy.tables import _grid, _header, _numbers
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import TYPED, Row, Table, quoted

_MIB = 2**20
_LONGEST_LINE = 16 * _MIB
_NO_DELIMITER = "\x1f"
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# With more single-byte encodings to choose from, chardet takes many short Western files for one of them.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def read(path: Path, options: Options, budget: Budget) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))  # a cell may hold a whole document
    data = _unpacked(path, budget)
    encoding = options.encoding or chardet.detect(data, max_bytes=2**62, include_encodings=_ENCODINGS)["encoding"]
    lines = _lines(io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8"), options)
    head, delimiter = _head(lines), options.delimiter
    if head and not options.header_line and (declared := re.fullmatch('"?sep=(.)"?\n', head[0])):  # Excel's
        head[0], delimiter = "\n", delimiter or declared[1]
    delimiter = delimiter or _find_delimiter({number: line for number, line in enumerate(head, 1) if line != "\n"})
    rows = _rows(itertools.chain(head, lines), delimiter, options)
    layout, rows = _header.split(rows, options)
    values = layout.width * min(max(data.count(b"\n"), data.count(b"\r")), options.last_line or len(data))
    budget.require(values, 2 * len(data) + 12 * values)  # the bytes, the cells and their offsets, and the numbers
    return _grid.to_table(rows, layout, options, usual_decimal="." if delimiter == "," else "")


def _unpacked(path: Path, budget: Budget) -> bytes:
    """It stops as soon as the file proves to be beyond a limit."""
    data, unbroken = io.BytesIO(), 0
    with path.open("rb") as raw:
        stream = next((unpack(raw) for magic, unpack in _COMPRESSIONS.items() if re.match(magic, raw.peek())), raw)
        while part := stream.read(_MIB):
            data.write(part)
            budget.require(0, 2 * path.stat().st_size * data.tell() / raw.tell())
            unbroken = 0 if b"\n" in part or b"\r" in part else unbroken + len(part)
            if unbroken > _LONGEST_LINE:
                raise UsageError(f"it has a line of over {_LONGEST_LINE // _MIB} MiB, which is the limit")
    return data.getvalue()


def _lines(file: Iterable[str], options: Options) -> Iterator[str]:
    """A line that is left out becomes an empty one, so that the others keep their numbers."""
    number, skipped = 0, set(options.skip_lines)
    for number, line in enumerate(itertools.islice(file, options.last_line), 1):
        line = line.replace("\0", "").replace("\ufeff", "")
        yield "\n" if number < (options.header_line or 1) or number in skipped or not line.strip() else line
    if max(skipped, default=0) > number and not options.last_line:
        raise UsageError(f"skip_lines names line {max(skipped)}, but the last is {number}")


def _head(lines: Iterator[str]) -> list[str]:
    """Enough of the first lines to tell the delimiter by."""
    head, filled, size = [], 0, 0
    while filled < _header.SAMPLE_ROWS and size < _LONGEST_LINE and (line := next(lines, "")):
        head.append(line)
        if line != "\n":
            filled, size = filled + 1, size + len(line)
    return head


def _rows(lines: Iterable[str], delimiter: str, options: Options) -> Iterator[Row]:
    """The rows that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            elif cells == [""] and delimiter == _NO_DELIMITER:  # in a single column, "" is a gap
                yield line, [TYPED]
            line = 1 + reader.line_num
    except csv.Error as error:
        remedy = f"mend its quotes, or set {options.adding('skip_lines', line)}"
        raise UsageError(f"line {line} cannot be split into fields ({error}); {remedy}") from None


def _find_delimiter(head: dict[int, str]) -> str:
    """The one that gives the most rows the same width. A comma loses a tie, since it also occurs in numbers."""
    scores: dict[str, int] = {}
    for delimiter in "\t;|, ":
        if delimiter == " " and (scores or not _is_mostly_values(head.values())):
            continue
        try:
            widths = list(map(len, csv.reader(head.values(), delimiter=delimiter, skipinitialspace=True)))
        except csv.Error:
            continue
        for width, count in collections.Counter(width for width in widths if width > 1).most_common(1):
            if 3 * count > len(widths):
                scores[delimiter] = count + max(len([*run]) for key, run in itertools.groupby(widths) if key == width)
    best = max(scores, key=scores.__getitem__, default=_NO_DELIMITER)
    if best not in ", ":
        return best
    # In a single column, commas and spaces are part of the numbers.
    filled = {number: line.strip() for number, line in head.items()}
    others = [line for line in filled.values() if not any(re.match(each, line) for each in _numbers.PATTERNS.values())]
    if any(best in line for line in others):
        return best
    if others or any(best not in line for line in filled.values()):
        return _NO_DELIMITER
    number, line = next(iter(filled.items()))
    raise UsageError(
        f"line {number}: {quoted(line)} may be one number or several; set delimiter=';' or delimiter={best!r}"
    )


def _is_mostly_values(lines: Iterable[str]) -> bool:
    """Spaces separate numbers and dates, but not the words of a sentence."""
    rows = csv.reader((line[:10_000] for line in lines), delimiter=" ", skipinitialspace=True)
    is_value = [_header.is_value(cell) for cells in rows for cell in cells]
    return 2 * sum(is_value) >= len(is_value)
