"""Prepare a user's table for the layout study: its numbers as one standardised array, and a target of two classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables import _read
from opstudy.tables._handover import Prepared, prepare_once
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table, holds_numbers, normalised
from opstudy.tables._wording import counted, listed

_BYTES_PER_VALUE = 32  # a worker holds the table, two copies in C order, and the copy that `take` makes


@dataclass(frozen=True)
class _Filled:
    """How many values were replaced with the mean of their column."""

    gaps: int
    infinities: int

    def sentence(self) -> str:
        counts = counted(self.gaps, "gap")
        if self.infinities:
            counts += f" and {counted(self.infinities, 'infinite value')}"
        return f"{counts} filled with the column's mean."


def features(path: str, target: str, options: Options, budget: float) -> Prepared | None:
    """Save the numbers of a user's table, standardised, for workers to load. Return None if `path` is empty.

    The result's `folder` holds table.npy, in float64 and Fortran order, and labels.npy if `target` names a column.
    `findings` are sentences that are safe to share, and `private` are those that name the file and its columns.
    `budget` is in bytes.

    >>> mine = features("mine.csv", "y", Options(decimal=","), budget=2**30)
    >>> np.load(mine.folder / "table.npy").shape == (mine.rows, mine.cols)
    True
    """
    if not path:
        if target:
            raise UsageError("target names a column of your table, so it needs table=FILE")
        return None

    def prepare(file: Path, folder: Path) -> Prepared:
        table = _read.read(file, options, Budget(budget, _BYTES_PER_VALUE))
        return _prepare(table, target, folder)

    return prepare_once(path, (target, options, budget), "table", prepare)


def _prepare(table: Table, target: str, folder: Path) -> Prepared:
    names = table.names
    columns = {position: table.column(position) for position in range(len(names))}
    used_rows: np.ndarray | slice = slice(None)
    row_count = len(table.frame)
    about_target = []
    private = []
    if target:
        target_position = table.locator.find_column("target", target)
        target_column = columns.pop(target_position)
        used_rows = target_column.notna().to_numpy()
        labels, about_classes = _two_classes(target_column[used_rows], names[target_position])
        np.save(folder / "labels.npy", labels)
        about_target.append(f"{about_classes} Left out: {counted(row_count - len(labels), 'row')} without a target.")
        private.append(f"The target is {names[target_position]!r}.")
        row_count = len(labels)

    usable = [position for position, column in columns.items() if _has_finite_numbers(column, used_rows)]
    if not usable:
        subject = "no column but the target" if target else "no column"
        raise UsageError(f"{subject} holds numbers; the columns are {listed(names)}")
    dropped = [names[position] for position in columns if position not in usable]
    if dropped:
        private.append(f"Dropped: {listed(dropped)}.")

    filled = _save_standardised([columns[position] for position in usable], used_rows, row_count, folder / "table.npy")
    findings = [
        f"Your table gives {counted(row_count, 'row')} of {counted(len(usable), 'column')}, standardised, in float64.",
        f"{counted(len(dropped), 'column')} dropped as text, dates or empty. {filled.sentence()}",
        *about_target,
        _describe_memory_order(table.frame, usable),
    ]
    return Prepared(folder, rows=row_count, cols=len(usable), findings=findings, private=private)


def _two_classes(target: pd.Series, name: str) -> tuple[np.ndarray, str]:
    """Return the target as labels of 0 and 1, and a sentence that says how it was split.

    The fit's speed does not depend on its labels, so any target that varies will do.
    """
    is_ordered = holds_numbers(target) or target.dtype.kind in "mM"
    if not is_ordered:
        target = target.astype(str).astype("category").map(normalised).astype(str)
    codes, classes = pd.factorize(target, sort=True)
    if len(classes) < 2:
        raise UsageError(
            f"the target {name!r} has {counted(len(classes), 'distinct value')}, and a fit needs two; set target to "
            "another column"
        )
    if len(classes) == 2:
        return codes.astype(float), "The target has two classes."
    if is_ordered:
        labels = codes > min(np.median(codes), len(classes) - 2)  # the highest class is above the split in any case
        split = "at its median"
    else:
        labels = codes == np.bincount(codes).argmax()
        split = "into its commonest class and the rest"
    return labels.astype(float), f"The target has {len(classes):,} distinct values, so it is split {split}."


def _has_finite_numbers(column: pd.Series, used_rows: np.ndarray | slice) -> bool:
    return holds_numbers(column) and bool(np.isfinite(_as_floats(column)[used_rows]).any())


def _as_floats(column: pd.Series) -> np.ndarray:
    return np.ascontiguousarray(column.to_numpy(float, na_value=np.nan))


def _save_standardised(columns: list[pd.Series], used_rows: np.ndarray | slice, row_count: int, path: Path) -> _Filled:
    """Write the columns as an npy file in Fortran order. They go one at a time, so that no table is held twice."""
    gaps = infinities = 0
    with path.open("wb") as file:
        header = {"descr": np.dtype(float).str, "fortran_order": True, "shape": (row_count, len(columns))}
        np.lib.format.write_array_header_1_0(file, header)
        for column in columns:
            values = _as_floats(column)[used_rows]
            gaps += int(np.isnan(values).sum())
            infinities += int(np.isinf(values).sum())
            file.write(_standardised(values).data)
    return _Filled(gaps, infinities)


def _standardised(values: np.ndarray) -> np.ndarray:
    """Return the values with mean 0 and standard deviation 1. Gaps and infinities become 0."""
    is_finite = np.isfinite(values)
    finite = values[is_finite]
    largest = max(finite.max(), -finite.min())
    if largest > 0:
        finite /= largest  # or the squares could overflow
    finite -= finite.mean()
    deviation = finite.std()
    if deviation > 0:
        finite /= deviation
    result = np.zeros(len(values))
    result[is_finite] = finite
    return result


def _describe_memory_order(frame: pd.DataFrame, usable: list[int]) -> str:
    """Return a sentence on the order in which pandas hands over this table's array."""
    if len(usable) == 1:
        return "With one column, C and Fortran order are the same."
    # A selection of columns may be a copy in another order, so a frame of one dtype is asked as a whole.
    numbers = frame if frame.dtypes.nunique() == 1 else frame.iloc[:, usable]
    array = numbers.to_numpy() if numbers.dtypes.nunique() == 1 else numbers.to_numpy(float)
    if array.flags.c_contiguous:
        order = "C"
    elif array.flags.f_contiguous:
        order = "Fortran"
    else:
        order = "neither"
    return f"Read into pandas, its array is in {order} order: the variants marked {order} are what you have now."
