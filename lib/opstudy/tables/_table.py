"""A table as it was read, which can still say where in the file each value stood."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables._options import Options
from opstudy.tables._wording import LONGEST_QUOTE, any_of, listed, quoted

_ROWS_THAT_MAY_BE_NAMES = 5  # a stray word this near the top may belong to the real header


@dataclass(frozen=True)
class Locator:
    """Finds a column by its name, and tells the user where a cell is and which option deals with it."""

    names: list[str]
    options: Options
    lines: np.ndarray | None = None  # the line of each row; None for a format that has no lines

    def describe_cell(self, row: int, column: int, value: object) -> str:
        """Return text such as "line 3, column 'price': 'n/k'"."""
        where = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{where}, column {self.names[column]!r}: {quoted(value)}"

    def ways_to_skip(self, row: int) -> list[str]:
        """Return the setting that leaves a row out. The list is empty for a format that has no lines."""
        if self.lines is None:
            return []
        setting = self.options.setting_with("skip_lines", int(self.lines[row]))
        return [f"{setting} to leave the line out"]

    def stray_cell_error(self, row: int, column: int, value: str, expected: str) -> UsageError:
        """Return the error for a cell that is unlike the rest of its column, with each option that could help."""
        as_gap = self.options.setting_with("missing", value[:LONGEST_QUOTE])
        as_text = self.options.setting_with("text_columns", self.names[column])
        remedies = [f"{as_gap} if it marks a gap", *self.ways_to_skip(row)]
        if self.lines is not None and row < _ROWS_THAT_MAY_BE_NAMES:
            remedies.append(f"header_line={self.lines[row]} if it holds the column names")
        remedies.append(f"{as_text} if the column is text")
        return UsageError(f"{self.describe_cell(row, column, value)} is not {expected}; {any_of(remedies)}")

    def text_columns(self) -> set[int]:
        """Return the positions of the columns that the user wants as text."""
        return {self.find_column("text_columns", name) for name in self.options.text_columns}

    def find_column(self, parameter: str, name: str) -> int:
        """Return the position of the column that the user named in `parameter`.

        An exact name wins, then a name in any letter case or spacing, and then a position such as "0" or "-1".
        """
        matches = matching_positions(name, self.names)
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = " or ".join(f"{position} for {self.names[position]!r}" for position in matches)
            raise UsageError(f"{len(matches)} columns match {parameter}={name!r}; give a position instead: {choices}")

        width = len(self.names)
        if re.fullmatch("-?[0-9]+", name) and -width <= int(name) < width:
            return int(name) % width
        message = f"no column matches {parameter}={name!r}; choose from: {listed(self.names)}"
        if self.lines is not None:
            message += "; if those are not the column names, set header_line or encoding"
        raise UsageError(message)


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    locator: Locator
    # Why each column that is mostly numbers stayed text, by position. It matters only if that column is used.
    column_errors: dict[int, UsageError] = field(default_factory=dict)
    # The levels of a parquet file's unnamed index. They are no data, but may show the order of the rows.
    row_labels: list[pd.Series] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return self.locator.names

    def column(self, position: int) -> pd.Series:
        """Return a column, or raise the error that kept it from becoming numbers."""
        if position in self.column_errors:
            raise self.column_errors[position]
        return self.frame.iloc[:, position]


def as_frame(names: list[str], columns: Sequence[object]) -> pd.DataFrame:
    """Return the columns as a DataFrame, without copying them. Names may repeat."""
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    frame.columns = names
    return frame


def holds_numbers(column: pd.Series) -> bool:
    """Return whether a column holds integers, floats or booleans."""
    return column.dtype.kind in "biuf"


def normalised(name: str) -> str:
    """Return a name without the letter case, spaces, underscores and # signs in which its spellings differ."""
    return re.sub(r"[\s_#]", "", unicodedata.normalize("NFKC", name)).casefold()


def matching_positions(wanted: str, names: Sequence[str]) -> list[int]:
    """Return the positions of the names that equal `wanted`, or else of those that do once both are normalised."""
    exact = [position for position, name in enumerate(names) if name == wanted]
    if exact:
        return exact
    return [position for position, name in enumerate(names) if normalised(name) == normalised(wanted)]
