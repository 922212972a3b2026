"""Read CSV and its relatives: from bytes to lines, and from lines to rows of cells."""

import bz2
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
from opstudy.tables import _delimiter, _grid, _layout
from opstudy.tables._cells import LITERAL, Row
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table

_MIB = 2**20
_LONGEST_LINE = 16 * _MIB
_BYTES_PER_VALUE = 12  # for its offset among the cells, and for the number that it becomes
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {  # by the pattern with which a file starts
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# With more single-byte encodings to choose from, chardet takes many short Western files for one of them.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_EXCEL_SEP_LINE = re.compile('"?sep=(.)"?\n')


def read(path: Path, options: Options, budget: Budget) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))  # a cell may hold a whole document
    data = _read_bytes(path, budget)
    encoding = options.encoding or _detect_encoding(data)
    lines = _lines(io.TextIOWrapper(io.BytesIO(data), encoding), options)
    delimiter, lines = _choose_delimiter(lines, options)
    layout, rows = _layout.split(_rows(lines, delimiter, options), options)

    line_count = max(data.count(b"\n"), data.count(b"\r"))
    if options.last_line:
        line_count = min(line_count, options.last_line)
    values = layout.width * line_count
    budget.require(values, bytes_to_read=2 * len(data) + _BYTES_PER_VALUE * values)  # as bytes, and again as cells

    usual_decimal = "." if delimiter == "," else ""
    return _grid.to_table(rows, layout, options, usual_decimal)


def _read_bytes(path: Path, budget: Budget) -> bytes:
    """Return the file's content, decompressed. Raise as soon as it proves to be beyond a limit."""
    data = io.BytesIO()
    bytes_without_line_break = 0
    with path.open("rb") as file:
        stream = _decompressing(file)
        while chunk := stream.read(_MIB):
            data.write(chunk)
            expected_size = path.stat().st_size * data.tell() / file.tell()
            budget.require(bytes_to_read=2 * expected_size)
            if b"\n" in chunk or b"\r" in chunk:
                bytes_without_line_break = 0
            else:
                bytes_without_line_break += len(chunk)
            if bytes_without_line_break > _LONGEST_LINE:
                raise UsageError(f"the file has a line of over {_LONGEST_LINE // _MIB} MiB, which is the limit")
    return data.getvalue()


def _decompressing(file: io.BufferedReader) -> Any:
    """Return a stream that decompresses the file, or the file itself if it is not compressed."""
    for start_pattern, decompress in _DECOMPRESSORS.items():
        if re.match(start_pattern, file.peek()):
            return decompress(file)
    return file


def _detect_encoding(data: bytes) -> str:
    return chardet.detect(data, max_bytes=2**62, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def _lines(file: Iterable[str], options: Options) -> Iterator[str]:
    """Yield the lines. One that is left out becomes an empty line, so that the others keep their numbers."""
    first_line = options.first_line
    skipped = set(options.skip_lines)
    number = 0
    for number, line in enumerate(itertools.islice(file, options.last_line), 1):
        line = line.replace("\0", "").replace("\ufeff", "")
        if number < first_line or number in skipped or not line.strip():
            yield "\n"
        else:
            yield line
    if max(skipped, default=0) > number and not options.last_line:
        raise UsageError(f"skip_lines names line {max(skipped)}, but the last is {number}")


def _choose_delimiter(lines: Iterator[str], options: Options) -> tuple[str, Iterator[str]]:
    """Return the delimiter, and the lines again from the first. The user's choice wins, then the file's `sep=` line."""
    head = _take_head(lines)
    delimiter = options.delimiter
    if head and not options.header_line:
        declaration = _EXCEL_SEP_LINE.fullmatch(head[0])
        if declaration:
            head[0] = "\n"
            delimiter = delimiter or declaration[1]
    if not delimiter:
        delimiter = _delimiter.detect({number: line for number, line in enumerate(head, 1) if line != "\n"})
    return delimiter, itertools.chain(head, lines)


def _take_head(lines: Iterator[str]) -> list[str]:
    """Return enough of the first lines to tell the delimiter by."""
    head = []
    filled_count = size = 0
    for line in lines:
        head.append(line)
        if line != "\n":
            filled_count += 1
            size += len(line)
        if filled_count >= _layout.SAMPLE_ROWS or size >= _LONGEST_LINE:
            break
    return head


def _rows(lines: Iterable[str], delimiter: str, options: Options) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            elif cells == [""] and delimiter == _delimiter.SINGLE_COLUMN:  # there, "" is a gap
                yield Row(line, [LITERAL])
            line = 1 + reader.line_num
    except csv.Error as error:
        remedy = f"fix its quotes, or set {options.setting_with('skip_lines', line)}"
        raise UsageError(f"line {line} cannot be split into fields ({error}); {remedy}") from None
