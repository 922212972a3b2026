"""A table as read, which can still say where in the file each value stood."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from opstudy.errors import UsageError
from opstudy.tables._options import Options

Cells: TypeAlias = pa.ChunkedArray  # a column of text
Row = tuple[int, list[str]]  # its line, and its cells

TYPED = "\ue000"  # leads a number that a spreadsheet stored as one, and that no decimal mark can change


@dataclass(frozen=True)
class Places:
    """Finds a column by name, and says where a cell is and which option deals with it."""

    names: list[str]
    options: Options
    lines: np.ndarray | None = None  # of each row; None for a file that has no lines

    def cell(self, row: int, column: int, value: object) -> str:
        where = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{where}, column {self.names[column]!r}: {quoted(value)}"

    def how_to_skip(self, row: int) -> list[str]:
        if self.lines is None:
            return []
        return [f"{self.options.adding('skip_lines', int(self.lines[row]))} to leave the line out"]

    def stray(self, row: int, column: int, value: str, expected: str) -> UsageError:
        remedies = [f"{self.options.adding('missing', value[:60])} if it marks a gap", *self.how_to_skip(row)]
        if self.lines is not None and row < 5:
            remedies.append(f"header_line={self.lines[row]} if it holds the names")
        remedies.append(f"{self.options.adding('text_columns', self.names[column])} if the column is text")
        return UsageError(f"{self.cell(row, column, value)} is not {expected}; set {', or '.join(remedies)}")

    def text_columns(self) -> set[int]:
        return {self.find("text_columns", name) for name in self.options.text_columns}

    def find(self, parameter: str, name: str) -> int:
        """A column by its exact name, else by its name in any letter case or spacing, else by its position."""
        names = self.names
        found = [at for at, each in enumerate(names) if each == name]
        found = found or [at for at, each in enumerate(names) if loosely(each) == loosely(name)]
        if len(found) > 1:
            choices = " or ".join(f"{at} for {names[at]!r}" for at in found)
            raise UsageError(f"{len(found)} columns match {parameter}={name!r}; give a position instead: {choices}")
        if found:
            return found[0]
        if re.fullmatch("-?[0-9]+", name) and -len(names) <= int(name) < len(names):
            return int(name) % len(names)
        hint = "" if self.lines is None else "; if those are not its names, set header_line or encoding"
        raise UsageError(f"no column matches {parameter}={name!r}; choose from: {some(names)}{hint}")


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    places: Places
    # Why a column that is mostly numbers stayed text. It is raised only by those who need the column.
    faults: dict[int, UsageError] = field(default_factory=dict)

    def column(self, position: int) -> pd.Series:
        if position in self.faults:
            raise self.faults[position]
        return self.frame.iloc[:, position]


def as_frame(names: list[str], columns: Sequence[object]) -> pd.DataFrame:
    """Names may repeat, and no column is copied."""
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    frame.columns = names
    return frame


def holds_numbers(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def loosely(name: str) -> str:
    return re.sub(r"[\s_#]", "", unicodedata.normalize("NFKC", name)).casefold()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(value: object) -> str:
    text = "" if pd.isna(value) is True else str(value).replace(TYPED, "")
    return repr(text if len(text) <= 60 else text[:60] + "…")


def some(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:30])) + (f" and {len(names) - 30:,} more" if len(names) > 30 else "")
