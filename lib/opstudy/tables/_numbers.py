"""Recognise numbers as people write them, and parse them with one decimal mark for the whole file."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables._cells import LITERAL, Cells, Mask, first_true, mostly_match, with_gaps_as_null
from opstudy.tables._options import Options
from opstudy.tables._table import Locator

_OTHER_MARK = {".": ",", ",": "."}  # where one is the decimal mark, the other may separate thousands
_GROUPING = " '’\u00a0\u202f\u2009"  # these may separate thousands with either decimal mark
_CURRENCY = "[$€£¥₹]"
_FULL_WIDTH_DIGIT = "[\uff10-\uff19]"
_RESPELLINGS = {
    "[−–]": "-",
    rf"^([-+(]?){_CURRENCY}[\s\pZ]*": r"\1",  # $5
    rf"[\s\pZ]*{_CURRENCY}(\)?)$": r"\1",  # 5 €
    r"[\s\pZ]+%$": "%",  # 5 %
    r"^\((.+)\)$": r"-\1",  # (5)
    "^(.+)-$": r"-\1",  # 5-
}


def _pattern(decimal: str) -> str:
    """Return the regular expression for a number that has this decimal mark."""
    thousands = _OTHER_MARK[decimal]
    whole_parts = ["[0-9]+", f"[1-9][0-9]{{0,2}}(?:[{thousands}{_GROUPING}][0-9]{{3}})+"]
    if thousands == ",":
        whole_parts.append("[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")  # India's grouping, as in 1,23,456
    whole_part = "|".join(whole_parts)
    digits = f"(?:(?:{whole_part})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"(?i)^(?:{LITERAL}.*|[-+]?(?:{digits}(?:e[-+]?[0-9]+|%)?|inf|infinity))$"


PATTERNS = {".": _pattern("."), ",": _pattern(",")}


@dataclass(frozen=True)
class NumericColumn:
    """A column of text that is mostly numbers."""

    cells: Cells  # without currencies, and with null for a gap
    fits: dict[str, Mask]  # for each decimal mark, which cells are numbers with that mark


def recognise(written: Cells, options: Options) -> NumericColumn | None:
    """Return the column ready for parsing, or None if it is not mostly numbers."""
    cells = with_gaps_as_null(written, options)
    fits = _fits(cells)
    if not any(pc.all(mask).as_py() for mask in fits.values()):
        cells = _without_symbols(cells)
        fits = _fits(cells)
    if not mostly_match(cells, pc.or_(fits["."], fits[","])):
        return None
    return NumericColumn(cells, fits)


def _fits(cells: Cells) -> dict[str, Mask]:
    return {mark: pc.match_substring_regex(cells, pattern) for mark, pattern in PATTERNS.items()}


def _without_symbols(cells: Cells) -> Cells:
    """Return the cells without a currency, and with a plain sign and plain digits."""
    currencies = pc.struct_field(pc.extract_regex(cells, f"(?P<symbol>{_CURRENCY})"), "symbol")
    if pc.count_distinct(currencies).as_py() > 1:  # amounts in two currencies are not on one scale
        return cells
    has_wide_digits = pc.match_substring_regex(cells, _FULL_WIDTH_DIGIT)
    cells = pc.if_else(has_wide_digits, pc.utf8_normalize(cells, "NFKC"), cells)
    for pattern, replacement in _RESPELLINGS.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def find_decimal_mark(columns: dict[int, NumericColumn], locator: Locator, usual_mark: str) -> str:
    """Return the file's decimal mark, or raise if its cells disagree or leave the question open.

    `usual_mark`, if there is one, is taken as decimal where a cell such as 1.234 is the only evidence.
    """
    proofs: dict[str, str] = {}  # for each mark, the first cell that is a number only with that mark
    ambiguities: dict[str, str] = {}  # for each mark, the first cell that holds it and can be read both ways
    for position, column in columns.items():
        cells, fits = column.cells, column.fits
        fits_both = pc.and_not(pc.and_(fits["."], fits[","]), pc.starts_with(cells, LITERAL))
        for mark, other_mark in _OTHER_MARK.items():
            row = first_true(pc.and_not(fits[mark], fits[other_mark]))
            if row is not None:
                proofs.setdefault(mark, locator.describe_cell(row, position, cells[row].as_py()))
            row = first_true(pc.and_(fits_both, pc.match_substring(cells, mark)))
            if row is not None and mark != usual_mark:
                ambiguities.setdefault(mark, locator.describe_cell(row, position, cells[row].as_py()))

    remedy = "set decimal='.' or decimal=','"
    if len(proofs) > 1:
        raise UsageError(f"{proofs['.']} needs a decimal point, but {proofs[',']} needs a decimal comma; {remedy}")
    if proofs:
        return next(iter(proofs))
    if ambiguities:
        first_ambiguity = next(iter(ambiguities.values()))
        raise UsageError(f"{first_ambiguity} may have decimals or thousands; {remedy}")
    return "."


def parse(cells: Cells, decimal: str) -> pd.Series | None:
    """Return cells that all fit `decimal` as numbers, or None for whole numbers past 64 bits, which floats round."""
    plain = _respell_plainly(cells, decimal)
    is_whole = pc.all(pc.match_substring_regex(plain, "^[-+]?[0-9]+$")).as_py()
    types_to_try = [pa.int64(), pa.uint64()] if is_whole else [pa.float64()]
    for number_type in types_to_try:
        with contextlib.suppress(pa.ArrowInvalid):
            return as_series(pc.utf8_ltrim(plain, "+").cast(number_type))
    return None


def _respell_plainly(cells: Cells, decimal: str) -> Cells:
    """Return the numbers as Arrow can parse them: ungrouped, with a decimal point, and with no percent sign."""
    plain = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[decimal]}{_GROUPING}]", "")
    plain = pc.replace_substring(plain, ",", ".")
    plain = pc.if_else(pc.starts_with(cells, LITERAL), pc.utf8_ltrim(cells, LITERAL), plain)
    return pc.replace_substring(plain, "%", "e-2")


def as_series(values: pa.ChunkedArray) -> pd.Series:
    """Return Arrow's numbers as a Series. As in pandas, integers with gaps become floats, unless that rounds them."""
    numbers = np.require(values.to_numpy(), requirements="W")
    became_floats = pa.types.is_integer(values.type) and values.null_count > 0
    if became_floats and np.nanmax(np.abs(numbers), initial=0) >= 2**53:
        integers = values.fill_null(0).to_numpy().copy()
        is_gap = values.is_null().to_numpy().copy()
        return pd.Series(pd.arrays.IntegerArray(integers, is_gap))
    return pd.Series(numbers, copy=False)
