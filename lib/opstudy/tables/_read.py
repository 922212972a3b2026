"""Tell what kind of file a path holds, and read it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from opstudy.errors import UsageError
from opstudy.system.machine import memory_budget
from opstudy.tables import _dates, _excel, _text, _typed
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table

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
_FOR_ANY_FILE = ("missing", "date_order", "first_year", "text_columns")
_FOR_ROWS_OF_CELLS = (*_FOR_ANY_FILE, "header_line", "last_line", "skip_lines", "keep_totals", "decimal")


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
    last_line: int | None = None,
    first_year: int | None = None,
    memory_gib: float | None = None,
) -> pd.DataFrame:
    """Read CSV, TSV, parquet, xlsx or npy. Where the file is ambiguous, a ValueError names the option to give.

    docs/tables.md describes each option.

    >>> read_table("mine.csv", decimal=",", skip_lines=[2]).dtypes
    """
    options = Options(**{name: value for name, value in locals().items() if name not in ("path", "memory_gib")})
    budget = Budget(memory_budget("full", memory_gib))
    with opening(path) as file:
        table = read(file, options, budget)
        if table.faults:
            raise table.faults[min(table.faults)]
        for position in range(table.frame.shape[1]):
            if (dates := _dates.convert(table, position)) is not None:
                table.frame.isetitem(position, dates)
    return table.frame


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
    before = path.stat()
    try:
        table = _read_by_content(path, options, budget)
    except (UsageError, ImportError):
        raise
    except UnicodeDecodeError as error:
        nearby = error.object[max(0, error.start - 20) : error.end + 20]
        remedy = "name the encoding, as in encoding='cp1252', 'cp1251', 'gbk' or 'shift_jis'"
        raise UsageError(f"its text cannot be decoded at {nearby!r}; {remedy}") from None
    except PermissionError:
        raise UsageError("you have no permission to read it") from None
    except Exception as error:  # each reader has its own errors for a damaged file
        raise UsageError(f"it cannot be read, and may be damaged ({type(error).__name__}: {error})") from error
    finally:
        if not path.exists() or (path.stat().st_size, path.stat().st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise UsageError("it changed while it was read; try again once the program that writes it has finished")
    if table.frame.empty:
        raise UsageError("it has no rows of data")
    marks = pd.to_numeric(pd.Series(options.missing, dtype=object), errors="coerce").dropna()
    text = table.places.text_columns()
    for position, (_, column) in enumerate(list(table.frame.items())):
        if position in text:
            table.frame.isetitem(position, column.astype("string"))
        elif len(marks) and column.dtype.kind in "iuf":
            is_float = column.dtype.kind == "f"  # a mark is rounded as the column was; whole numbers stay exact
            if (gaps := column.isin(marks.astype(column.dtype) if is_float else marks)).any():
                table.frame.isetitem(position, (column if is_float else column.convert_dtypes()).mask(gaps))
    return table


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
