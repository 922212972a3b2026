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

_UNSUPPORTED_FORMATS = {  # by the bytes with which a file starts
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
_OPTIONS_FOR_ANY_FILE = ("missing", "date_order", "first_year", "text_columns")
_OPTIONS_FOR_CELLS = (*_OPTIONS_FOR_ANY_FILE, "header_line", "last_line", "skip_lines", "keep_totals", "decimal")
_OPTIONS_FOR_XLSX = (*_OPTIONS_FOR_CELLS, "sheet")
_OPTIONS_FOR_TEXT = (*_OPTIONS_FOR_CELLS, "delimiter", "encoding")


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
    options = Options(
        sheet=sheet,
        header_line=header_line,
        skip_lines=skip_lines,
        keep_totals=keep_totals,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        date_order=date_order,
        missing=missing,
        text_columns=text_columns,
        last_line=last_line,
        first_year=first_year,
    )
    budget = Budget(memory_budget("full", memory_gib))
    with naming_errors(path):
        table = read(existing_file(path), options, budget)
        if table.column_errors:
            raise table.column_errors[min(table.column_errors)]
        for position in range(len(table.names)):
            dates = _dates.convert(table, position)
            if dates is not None:
                table.frame.isetitem(position, dates)
    return table.frame


@contextlib.contextmanager
def naming_errors(path: str | os.PathLike) -> Iterator[None]:
    """Start the message of every UsageError inside the block with the path."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{os.fspath(path)}: {error}") from error.__cause__


def existing_file(path: str | os.PathLike) -> Path:
    """Return the path with ~ expanded, or raise if it is not that of a regular file."""
    try:
        file = Path(path).expanduser()
        if file.is_file():
            return file
    except (OSError, RuntimeError) as error:
        raise UsageError(f"it cannot be opened ({error})") from None
    if file.exists():
        raise UsageError("it is a folder or a pipe; name one file")
    raise UsageError("there is no such file")


def read(path: Path, options: Options, budget: Budget) -> Table:
    """Return the table in a file. Dates that were written as text are still text."""
    with _refusing_changes(path), _explaining_failures():
        table = _read_by_format(path, options, budget)
    if table.frame.empty:
        raise UsageError("the file has no rows of data")
    _apply_column_options(table)
    return table


@contextlib.contextmanager
def _refusing_changes(path: Path) -> Iterator[None]:
    """Raise if the file changes during the block. That replaces any other error, which the change may have caused."""
    before = _size_and_time(path)
    try:
        yield
    finally:
        if not path.exists() or _size_and_time(path) != before:
            raise UsageError("it changed while it was read; try again once the program that writes it has finished")


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    """Turn the errors of the libraries that read files into ones that tell the user what is wrong."""
    try:
        yield
    except (UsageError, ImportError):
        raise
    except UnicodeDecodeError as error:
        nearby = error.object[max(0, error.start - 20) : error.end + 20]
        remedy = "name the encoding, as in encoding='cp1252', 'cp1251', 'gbk' or 'shift_jis'"
        raise UsageError(f"its text cannot be decoded at {nearby!r}; {remedy}") from None
    except PermissionError:
        raise UsageError("you have no permission to read it") from None
    except Exception as error:  # each library has different errors for a damaged file
        raise UsageError(f"it cannot be read, and may be damaged ({type(error).__name__}: {error})") from error


def _read_by_format(path: Path, options: Options, budget: Budget) -> Table:
    with path.open("rb") as file:
        start = file.read(32)
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if start.startswith(signature):
            raise UsageError(f"it is {description}; save the table as CSV, TSV, parquet, xlsx or npy")
    suffix = path.suffix.lower()
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        options.require_only(_OPTIONS_FOR_ANY_FILE, "npy")
        return _typed.read_npy(path, options, budget)
    if start.startswith(b"PAR1\x15") or suffix == ".parquet":
        options.require_only(_OPTIONS_FOR_ANY_FILE, "parquet")
        return _typed.read_parquet(path, options, budget)
    if start.startswith(b"PK\x03\x04"):
        options.require_only(_OPTIONS_FOR_XLSX, "xlsx")
        return _excel.read(path, options, budget)
    options.require_only(_OPTIONS_FOR_TEXT, "a text file")
    return _text.read(path, options, budget)


def _apply_column_options(table: Table) -> None:
    """Make the user's `text_columns` text, and turn the numbers among their `missing` marks into gaps."""
    marks = pd.Series(table.locator.options.missing, dtype=object)
    numeric_marks = pd.to_numeric(marks, errors="coerce").dropna()
    text_columns = table.locator.text_columns()
    columns = [column for _, column in table.frame.items()]
    for position, column in enumerate(columns):
        if position in text_columns:
            table.frame.isetitem(position, column.astype("string"))
        elif len(numeric_marks) and column.dtype.kind in "iuf":
            _mark_gaps(table.frame, position, column, numeric_marks)


def _mark_gaps(frame: pd.DataFrame, position: int, column: pd.Series, marks: pd.Series) -> None:
    is_float = column.dtype.kind == "f"
    if is_float:
        marks = marks.astype(column.dtype)  # a mark is rounded as the column was
    is_gap = column.isin(marks)
    if not is_gap.any():
        return
    if not is_float:
        column = column.convert_dtypes()  # to an integer type that has gaps, so that whole numbers stay exact
    frame.isetitem(position, column.mask(is_gap))
