"""Tell what kind of file a path holds, and read it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from opstudy.errors import UsageError
from opstudy.system.machine import memory_budget
from opstudy.tables import _dates, _excel, _text, _typed
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table, as_frame

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an xls or encrypted workbook",
    b"ARROW1": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"{": "JSON",
    b"[{": "JSON",
    b"<?xml": "XML",
    b"<html": "a web page",
    b"<!DOCTYPE": "a web page",
    b"version https://git-lfs": "a Git LFS pointer",
    **{bytes([0x80, protocol]): "a pickle, which could run code when loaded" for protocol in range(2, 6)},
}
_FOR_ANY_FILE = ("missing", "date_order", "text_columns")
_FOR_ROWS_OF_CELLS = (*_FOR_ANY_FILE, "header_line", "skip_lines", "keep_totals", "decimal")


def read_table(
    path: str | os.PathLike,
    *,
    sheet: str = "",
    header_line: int | None = None,
    skip_lines: Sequence[int] = (),
    keep_totals: bool = False,
    delimiter: str = "",
    decimal: str = "",
    encoding: str = "",
    date_order: str = "",
    missing: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    memory_gib: float | None = None,
) -> pd.DataFrame:
    """Read CSV, TSV, parquet, xlsx or npy. Where the file is ambiguous, a ValueError names the option to give.

    docs/tables.md describes each option.

    >>> read_table("mine.csv", decimal=",", skip_lines=[2]).dtypes
    """
    options = Options(
        sheet, header_line, skip_lines, keep_totals, delimiter, decimal, encoding, date_order, missing, text_columns
    )
    budget = Budget(memory_budget("full", memory_gib))
    with opening(path) as file:
        table = read(file, options, budget)
        if table.faults:
            raise table.faults[min(table.faults)]
        dates = {position: _dates.convert(table, position) for position in range(table.frame.shape[1])}
    return _with_columns(table, {at: column for at, column in dates.items() if column is not None}).frame


@contextlib.contextmanager
def opening(path: str | os.PathLike) -> Iterator[Path]:
    """The file at `path`. Every refusal inside the block starts with the path."""
    try:
        yield _existing(path)
    except UsageError as error:
        raise UsageError(f"{os.fspath(path)}: {error}") from error.__cause__


def _existing(path: str | os.PathLike) -> Path:
    try:
        found = Path(path).expanduser()
        if found.is_file():
            return found
    except (OSError, RuntimeError) as error:
        raise UsageError(f"it cannot be opened ({error})") from None
    raise UsageError("it is a folder or a pipe; name one file" if found.exists() else "there is no such file")


def read(path: Path, options: Options, budget: Budget) -> Table:
    """Dates that were written as text are still text."""
    try:
        table = _read_by_content(path, options, budget)
    except (UsageError, ImportError):
        raise
    except PermissionError:
        raise UsageError("you have no permission to read it") from None
    except Exception as error:  # each reader has its own errors for a damaged file
        raise UsageError(f"it cannot be read, and may be damaged ({type(error).__name__}: {error})") from error
    if table.frame.empty:
        raise UsageError("it has no rows of data")
    marks = pd.to_numeric(pd.Series(options.missing, dtype=object), errors="coerce").dropna()
    text, changed = table.places.text_columns(), {}
    for position, (_, column) in enumerate(table.frame.items()):
        if position in text:
            changed[position] = column.astype("string")
        elif len(marks) and column.dtype.kind in "iuf":
            is_float = column.dtype.kind == "f"  # a mark is rounded as the column was; whole numbers stay exact
            if (gaps := column.isin(marks.astype(column.dtype) if is_float else marks)).any():
                changed[position] = (column if is_float else column.convert_dtypes()).mask(gaps)
    return _with_columns(table, changed)


def _read_by_content(path: Path, options: Options, budget: Budget) -> Table:
    with path.open("rb") as file:
        start = file.read(32)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UsageError(f"it is {kind}; save the table as CSV, TSV, parquet, xlsx or npy")
    suffix = path.suffix.lower()
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        options.refuse_except("npy", *_FOR_ANY_FILE)
        return _typed.read_npy(path, options, budget)
    if start.startswith(b"PAR1\x15") or suffix == ".parquet":
        options.refuse_except("parquet", *_FOR_ANY_FILE)
        return _typed.read_parquet(path, options, budget)
    if start.startswith(b"PK\x03\x04"):
        options.refuse_except("xlsx", *_FOR_ROWS_OF_CELLS, "sheet")
        return _excel.read(path, options, budget)
    options.refuse_except("a text file", *_FOR_ROWS_OF_CELLS, "delimiter", "encoding")
    return _text.read(path, options, budget)


def _with_columns(table: Table, changed: dict[int, pd.Series]) -> Table:
    if not changed:
        return table
    columns = [changed.get(at, table.frame.iloc[:, at]) for at in range(table.frame.shape[1])]
    return replace(table, frame=as_frame(table.places.names, columns))
