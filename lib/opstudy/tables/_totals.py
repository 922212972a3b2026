"""Rows of totals and subtotals, which would count the data twice."""

import re

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables._table import Places, holds_numbers

_WORD = r"(?:grand |sub-?)?(?:totals?|totale|sum|summe|gesamt|average|mean|合计|合計|итого)(?::| \(.*\))?"
_LABEL = f"(?i)(?:.+ )?{_WORD}|(?:sub-?)?total .+"
_MOST_NAMED = 100


def refuse(columns: list[pd.Series], places: Places, lines: np.ndarray) -> None:
    numbers = {at: column for at, column in enumerate(columns) if holds_numbers(column)}
    labels = {at: column for at, column in enumerate(columns) if at not in numbers}
    totals = {row: at for at, column in labels.items() for row in _marked_totals(column, list(numbers.values()))}
    if rows := sorted(totals):
        first, position = rows[0], totals[rows[0]]
        cause = f"{places.cell(first, position, columns[position][first])} seems to mark a row of totals"
        if len(rows) > _MOST_NAMED:
            raise UsageError(f"{cause}, one of {len(rows):,}; remove them, or set keep_totals=True if they are data")
        cause += "".join(f", as does line {lines[row]}" for row in rows[1:])
        skip = places.options.adding("skip_lines", *lines[rows].tolist())
        raise UsageError(f"{cause}; set {skip} to leave totals out, or keep_totals=True if they are data")
    if (summed := _unlabelled_total(columns, numbers)) is not None:
        cell = places.cell(-1, summed, columns[summed].iloc[-1])
        remedy = f"set {places.how_to_skip(-1)[0]}, or keep_totals=True if it is data"
        raise UsageError(f"{cell} is the sum of the rows above, as in a row of totals; {remedy}")


def _marked_totals(labels: pd.Series, numbers: list[pd.Series]) -> list[int]:
    """A word such as Total, or an empty label, may be data. So its place or the sums must bear it out."""
    is_empty, is_named = labels.isna().to_numpy(), labels.str.fullmatch(_LABEL, na=False).to_numpy(bool)
    named = np.flatnonzero(is_named).tolist()
    if named and any(_add_up(column, is_named) for column in numbers):
        return named
    if is_empty.any() and numbers and all(_add_up(column, is_empty, least=2) for column in numbers):
        return np.flatnonzero(is_empty).tolist()

    def is_placed_as_total(row: int) -> bool:
        ends_table = row >= len(labels) - 3 and re.fullmatch(_WORD, labels[row], re.IGNORECASE)
        ends_group = re.fullmatch(f"{re.escape(str(labels[row - 1]))} {_WORD}", labels[row], re.IGNORECASE)
        return bool(ends_group or (ends_table and labels[row] not in labels.to_numpy()[:row].tolist()))

    return [row for row in named if row and is_placed_as_total(row)]


def _add_up(column: pd.Series, is_marked: np.ndarray, least: int = 1) -> bool:
    """Whether most marked rows hold the sum of the run of rows above them, or of the run below."""
    values = column.to_numpy(float, na_value=np.nan)
    runs = pd.Series(values).mask(is_marked).groupby(np.cumsum(is_marked))
    sums = runs.sum(min_count=2).reindex(range(is_marked.sum() + 1)).to_numpy()
    for expected in (sums[:-1], sums[1:]):
        can_tell = np.isfinite(expected) & (expected != 0)
        agrees = np.isclose(values[is_marked], expected, rtol=1e-4, atol=0) & can_tell
        if agrees.sum() >= least and 2 * agrees.sum() > can_tell.sum():
            return True
    return False


def _unlabelled_total(columns: list[pd.Series], numbers: dict[int, pd.Series]) -> int | None:
    """A column that shows the last row to be the sum of the others."""
    sums = []
    for position, column in numbers.items():
        if column.iloc[:-1].count() >= 3 and pd.notna(column.iloc[-1]):
            values = column.to_numpy(float, na_value=np.nan)
            with np.errstate(all="ignore"):
                if not abs(np.nansum(values[:-1]) - values[-1]) <= 1e-4 * abs(values[-1]):
                    return None
            if np.count_nonzero(np.nan_to_num(values[:-1])) >= 3:
                sums.append(position)
    has_new_gap = any(column.isna().sum() == 1 and pd.isna(column.iloc[-1]) for column in columns)
    return sums[0] if len(sums) + has_new_gap >= 2 else None  # one sum alone may be chance
