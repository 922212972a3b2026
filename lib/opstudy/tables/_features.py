"""A user's table for the layout study: its numbers as one standardised array, and a target of two classes."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opstudy.errors import UsageError
from opstudy.tables import _handover, _read
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Table, counted, holds_numbers, loosely, some

_BYTES_PER_VALUE = 32  # a worker holds the table, two in C order, and take's own copy


def features(path: str, target: str, options: Options, budget: float) -> _handover.Prepared | None:
    """The numbers of a user's table, standardised, for workers to load. It is None if `path` is empty.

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

    def prepare(file: Path, folder: Path) -> dict[str, Any]:
        return _prepare(_read.read(file, options, Budget(budget, _BYTES_PER_VALUE)), target, folder)

    return _handover.once(path, (target, options, budget), "table", prepare)


def _prepare(table: Table, target: str, folder: Path) -> dict[str, Any]:
    names = table.places.names
    columns = {at: table.column(at) for at in range(len(names))}
    kept_rows: Any = slice(None)
    rows, about_target, private = len(table.frame), [], []
    if target:
        at = table.places.find("target", target)
        kept_rows = columns[at].notna().to_numpy()
        labels, rule = _two_classes(columns.pop(at)[kept_rows], names[at])
        np.save(folder / "labels.npy", labels)
        about_target = [f"{rule} Left out: {counted(rows - len(labels), 'row')} without a target."]
        rows, private = len(labels), [f"The target is {names[at]!r}."]
    numeric = [at for at, column in columns.items() if holds_numbers(column)]
    usable = [at for at in numeric if np.isfinite(_floats(columns[at])[kept_rows]).any()]
    if not usable:
        raise UsageError(f"no column{' but the target' * bool(target)} holds numbers; the columns are {some(names)}")
    dropped = [names[at] for at in columns if at not in usable]

    gaps = infinite = 0
    with (folder / "table.npy").open("wb") as file:  # a column at a time, so that the table is not held twice
        header = {"descr": np.dtype(float).str, "fortran_order": True, "shape": (rows, len(usable))}
        np.lib.format.write_array_header_1_0(file, header)
        for at in usable:
            values = _floats(columns[at])[kept_rows]
            gaps, infinite = gaps + int(np.isnan(values).sum()), infinite + int(np.isinf(values).sum())
            file.write(_standardised(values).data)
    findings = [
        f"Your table gives {counted(rows, 'row')} of {counted(len(usable), 'column')}, standardised, in float64.",
        f"{counted(len(dropped), 'column')} dropped as text, dates or empty. {counted(gaps, 'gap')} "
        + (f"and {counted(infinite, 'infinite value')} " if infinite else "")
        + "filled with the column's mean.",
        *about_target,
        _real_order(table.frame, usable),
    ]
    private += [f"Dropped: {some(dropped)}."] if dropped else []
    return {"rows": rows, "cols": len(usable), "findings": findings, "private": private}


def _two_classes(target: pd.Series, name: str) -> tuple[np.ndarray, str]:
    """The fit's speed does not depend on its labels, so any target that varies will do."""
    is_ordered = holds_numbers(target) or target.dtype.kind in "mM"
    if not is_ordered:
        target = target.astype(str).astype("category").map(loosely).astype(str)
    codes, classes = pd.factorize(target, sort=True)
    if len(classes) < 2:
        raise UsageError(f"the target {name!r} has {counted(len(classes), 'distinct value')}, and a fit needs two")
    if len(classes) == 2:
        return codes.astype(float), "The target has two classes."
    if is_ordered:
        labels, rule = codes > min(np.median(codes), len(classes) - 2), "split at its median"
    else:
        labels, rule = codes == np.bincount(codes).argmax(), "split into its commonest class and the rest"
    return labels.astype(float), f"The target has {len(classes):,} distinct values, so it is {rule}."


def _floats(column: pd.Series) -> np.ndarray:
    return np.ascontiguousarray(column.to_numpy(float, na_value=np.nan))


def _standardised(values: np.ndarray) -> np.ndarray:
    given = np.isfinite(values)
    known = values[given]
    known /= max(known.max(), -known.min()) or 1  # or squares could overflow
    known -= known.mean()
    result = np.zeros(len(values))
    result[given] = known / (known.std() or 1)
    return result


def _real_order(frame: pd.DataFrame, usable: list[int]) -> str:
    if len(usable) == 1:
        return "With one column, C and Fortran order are the same."
    # A selection of columns may be a copy in another order, so a frame of one type is asked as a whole.
    numbers = frame if frame.dtypes.nunique() == 1 else frame.iloc[:, usable]
    flags = numbers.to_numpy(None if numbers.dtypes.nunique() == 1 else float).flags
    order = "C" if flags.c_contiguous else "Fortran" if flags.f_contiguous else "neither"
    return f"Read into pandas, its array is in {order} order: the variants marked {order} are what you have now."
