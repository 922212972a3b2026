"""Refuse rows of totals and subtotals, which would count the data twice."""

import re

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables._table import Locator, holds_numbers

_TOTAL_WORD = r"(?:grand |sub-?)?(?:totals?|totale|sum|summe|gesamt|average|mean|合计|合計|итого)(?::| \(.*\))?"
_TOTAL_LABEL = f"(?i)(?:.+ )?{_TOTAL_WORD}|(?:sub-?)?total .+"  # Total, North Total, or Total North
_TOLERANCE = 1e-4  # of a sum, relative to its size
_MOST_LINES_NAMED = 100


def refuse(columns: list[pd.Series], locator: Locator, lines: np.ndarray) -> None:
    """Raise if some rows seem to hold totals of the others."""
    numeric = {position: column for position, column in enumerate(columns) if holds_numbers(column)}
    _refuse_labelled_totals(columns, numeric, locator, lines)
    _refuse_sums_in_last_row(columns, numeric, locator)


def _refuse_labelled_totals(
    columns: list[pd.Series], numeric: dict[int, pd.Series], locator: Locator, lines: np.ndarray
) -> None:
    label_positions = {}  # for each row of totals, the column that marks it
    for position, column in enumerate(columns):
        if position not in numeric:
            for row in _rows_marked_as_totals(column, list(numeric.values())):
                label_positions[row] = position
    if not label_positions:
        return

    rows = sorted(label_positions)
    position = label_positions[rows[0]]
    cell = locator.describe_cell(rows[0], position, columns[position][rows[0]])
    cause = f"{cell} seems to mark a row of totals"
    if len(rows) > _MOST_LINES_NAMED:
        raise UsageError(f"{cause}, one of {len(rows):,}; remove them, or set keep_totals=True if they are data")
    for row in rows[1:]:
        cause += f", as does line {lines[row]}"
    skip = locator.options.setting_with("skip_lines", *lines[rows].tolist())
    raise UsageError(f"{cause}; set {skip} to leave totals out, or keep_totals=True if they are data")


def _rows_marked_as_totals(labels: pd.Series, numeric: list[pd.Series]) -> list[int]:
    """Return the rows that a column of labels marks as totals.

    A word such as Total, or an empty label, may be data. So the sums or the row's place must confirm it.
    """
    says_total = labels.str.fullmatch(_TOTAL_LABEL, na=False).to_numpy(bool)
    rows_saying_total = np.flatnonzero(says_total).tolist()
    if rows_saying_total and any(_hold_sums(column, says_total) for column in numeric):
        return rows_saying_total
    is_empty = labels.isna().to_numpy()
    if is_empty.any() and numeric and all(_hold_sums(column, is_empty, least=2) for column in numeric):
        return np.flatnonzero(is_empty).tolist()
    return [row for row in rows_saying_total if _is_placed_as_total(labels, row)]


def _is_placed_as_total(labels: pd.Series, row: int) -> bool:
    """Return whether a label ends its group, as "North Total" does after "North", or is a new Total near the end."""
    if row == 0:
        return False
    label = labels[row]
    group_name = re.escape(str(labels[row - 1]))
    if re.fullmatch(f"{group_name} {_TOTAL_WORD}", label, re.IGNORECASE):
        return True
    is_near_end = row >= len(labels) - 3
    if is_near_end and re.fullmatch(_TOTAL_WORD, label, re.IGNORECASE):
        return label not in labels.to_numpy()[:row].tolist()
    return False


def _hold_sums(column: pd.Series, is_marked: np.ndarray, least: int = 1) -> bool:
    """Return whether most marked rows, and `least` or more, hold the sum of the rows above them, or of those below."""
    values = column.to_numpy(float, na_value=np.nan)
    groups = pd.Series(values).mask(is_marked).groupby(np.cumsum(is_marked))  # the runs between the marked rows
    group_sums = groups.sum(min_count=2).reindex(range(is_marked.sum() + 1)).to_numpy()
    sums_above, sums_below = group_sums[:-1], group_sums[1:]
    for sums in (sums_above, sums_below):
        can_tell = np.isfinite(sums) & (sums != 0)
        agrees = np.isclose(values[is_marked], sums, rtol=_TOLERANCE, atol=0) & can_tell
        if agrees.sum() >= least and 2 * agrees.sum() > can_tell.sum():
            return True
    return False


def _refuse_sums_in_last_row(columns: list[pd.Series], numeric: dict[int, pd.Series], locator: Locator) -> None:
    """Raise if the last row is the sum of the others, though no label says so."""
    summed = _columns_that_end_in_their_sum(numeric)
    if not summed:
        return
    has_first_gap = any(column.isna().sum() == 1 and pd.isna(column.iloc[-1]) for column in columns)
    if len(summed) == 1 and not has_first_gap:  # one sum alone may be chance
        return
    cell = locator.describe_cell(-1, summed[0], columns[summed[0]].iloc[-1])
    remedy = f"set {locator.ways_to_skip(-1)[0]}, or keep_totals=True if it is data"
    raise UsageError(f"{cell} is the sum of the rows above, as in a row of totals; {remedy}")


def _columns_that_end_in_their_sum(numeric: dict[int, pd.Series]) -> list[int]:
    """Return the columns whose last value is the sum of three or more others, or none if any column disagrees."""
    summed = []
    for position, column in numeric.items():
        if column.iloc[:-1].count() < 3 or pd.isna(column.iloc[-1]):
            continue
        values = column.to_numpy(float, na_value=np.nan)
        above, last = values[:-1], values[-1]
        with np.errstate(all="ignore"):
            is_sum = abs(np.nansum(above) - last) <= _TOLERANCE * abs(last)
        if not is_sum:
            return []
        if np.count_nonzero(np.nan_to_num(above)) >= 3:
            summed.append(position)
    return summed
