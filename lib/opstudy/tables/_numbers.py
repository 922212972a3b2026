"""Columns of text to numbers, with one decimal mark for the whole file."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opstudy.errors import UsageError
from opstudy.tables._options import Options
from opstudy.tables._table import TYPED, Cells, Places

_ERRORS = "#n/a #na #div/0! #value! #ref! #name? #num! #null! #nv #wert!"
_GAPS = ["", TYPED, "n/a", "na", "n.a.", "nan", "-nan", "null", "<na>", "nat", r"\n", *_ERRORS.split()]
GAPS_AMONG_VALUES = [*_GAPS, "none", "-", "--", "–", "—", ".", "..", "?"]  # among text, these may mean something
_GROUPING = " '’\u00a0\u202f\u2009"
_CURRENCY = "[$€£¥₹]"


def _pattern(decimal: str, thousands: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{thousands}{_GROUPING}][0-9]{{3}})+"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if thousands == "," else ""
    digits = f"(?:(?:[0-9]+|{grouped}{lakhs})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"(?i)^(?:{TYPED}.*|[-+]?(?:{digits}(?:e[-+]?[0-9]+|%)?|inf|infinity))$"


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_RESPELLINGS = {
    "[−–]": "-",
    rf"^([-+(]?){_CURRENCY}[\s\pZ]*": r"\1",
    rf"[\s\pZ]*{_CURRENCY}(\)?)$": r"\1",
    r"[\s\pZ]+%$": "%",
    r"^\((.+)\)$": r"-\1",
    "^(.+)-$": r"-\1",
}


def convert(columns: list[Cells], places: Places, usual_decimal: str) -> tuple[list[pd.Series], dict[int, UsageError]]:
    """Each column as numbers, booleans or text; and why some stayed text. It empties `columns`, to spare memory.

    `usual_decimal` is the decimal mark to assume where a cell such as 1.234 is the only evidence.
    """
    options, text = places.options, places.text_columns()
    numeric = {}  # the columns that are mostly numbers, and which of their cells fit each decimal mark
    for position, written in enumerate(columns):
        fits = _fits(cells := without_gaps(written, options))
        if not any(pc.all(fitting).as_py() for fitting in fits.values()):
            fits = _fits(cells := _without_symbols(cells))
        if position not in text and is_mostly(cells, pc.or_(*fits.values())):
            numeric[position] = cells, fits
    decimal = options.decimal or _decimal_mark(numeric, places, usual_decimal)
    converted, faults = [], {}
    for position in range(len(columns)):
        written, numbers = columns.pop(0), None
        if position in numeric:
            cells, fits = numeric.pop(position)
            if (row := _first(pc.invert(fits[decimal]))) is None:
                numbers = _parse(_respell_plainly(cells, decimal))
            else:
                faults[position] = places.stray(row, position, written[row].as_py(), "a number like the others")
        converted.append(_as_text(written, options, position in text) if numbers is None else numbers)
    return converted, faults


def without_gaps(cells: Cells, options: Options, gaps: Sequence[str] = GAPS_AMONG_VALUES) -> Cells:
    marks = pa.array([*gaps, *(mark.strip().lower() for mark in options.missing)], cells.type)
    is_gap = pc.is_in(pc.utf8_lower(cells), marks)
    return pc.if_else(is_gap, None, cells) if pc.any(is_gap).as_py() else cells


def is_mostly(cells: Cells, fitting: Cells) -> bool:
    """By cells or by distinct values: neither a few strays nor one frequent word for a gap makes a column text."""
    if 2 * (pc.sum(fitting).as_py() or 0) >= len(cells) - cells.null_count:
        return True
    distinct = pc.count_distinct(cells.filter(fitting)).as_py()
    return 2 * distinct > pc.count_distinct(cells).as_py()


def _without_symbols(cells: Cells) -> Cells:
    """Without a currency, and with a plain sign and plain digits."""
    symbols = pc.struct_field(pc.extract_regex(cells, f"(?P<symbol>{_CURRENCY})"), "symbol")
    if pc.count_distinct(symbols).as_py() > 1:  # amounts in two currencies are not one scale
        return cells
    cells = pc.if_else(pc.match_substring_regex(cells, "[\uff10-\uff19]"), pc.utf8_normalize(cells, "NFKC"), cells)
    for pattern, replacement in _RESPELLINGS.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _fits(cells: Cells) -> dict[str, Cells]:
    return {mark: pc.match_substring_regex(cells, pattern) for mark, pattern in PATTERNS.items()}


def _first(mask: Cells) -> int | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else row


def _decimal_mark(columns: dict[int, tuple[Cells, dict[str, Cells]]], places: Places, usual: str) -> str:
    proofs: dict[str, str] = {}  # for each mark, a cell that only it can explain
    doubts: dict[str, str] = {}  # for each mark, a cell that holds it and can be read both ways
    for position, (cells, fits) in columns.items():
        both = pc.and_not(pc.and_(*fits.values()), pc.starts_with(cells, TYPED))
        for mark, other in (".,", ",."):
            if (row := _first(pc.and_not(fits[mark], fits[other]))) is not None:
                proofs.setdefault(mark, places.cell(row, position, cells[row].as_py()))
            if (row := _first(pc.and_(both, pc.match_substring(cells, mark)))) is not None:
                doubts.setdefault(mark, places.cell(row, position, cells[row].as_py()))
    remedy = "set decimal='.' or decimal=','"
    if len(proofs) > 1:
        raise UsageError(f"{proofs['.']} needs a decimal point, but {proofs[',']} needs a decimal comma; {remedy}")
    doubts.pop(usual, None)
    if doubts and not proofs:
        raise UsageError(f"{next(iter(doubts.values()))} may have decimals or thousands; {remedy}")
    return next(iter(proofs), ".")


def _respell_plainly(cells: Cells, decimal: str) -> Cells:
    thousands = "," if decimal == "." else "."
    plain = pc.replace_substring(pc.replace_substring_regex(cells, f"[{thousands}{_GROUPING}]", ""), ",", ".")
    return pc.if_else(
        pc.starts_with(cells, TYPED), pc.utf8_ltrim(cells, TYPED), pc.replace_substring(plain, "%", "e-2")
    )


def _parse(cells: Cells) -> pd.Series | None:
    """None for whole numbers past 64 bits, which a float would round."""
    is_whole = pc.all(pc.match_substring_regex(cells, "^[-+]?[0-9]+$")).as_py()
    for kind in (pa.int64(), pa.uint64()) if is_whole else [pa.float64()]:
        with contextlib.suppress(pa.ArrowInvalid):
            return as_series(pc.utf8_ltrim(cells, "+").cast(kind))
    return None


def as_series(values: pa.ChunkedArray) -> pd.Series:
    """Whole numbers with gaps become floats, as in pandas, unless that would round them."""
    numbers = np.require(values.to_numpy(), requirements="W")
    if pa.types.is_integer(values.type) and values.null_count and np.nanmax(np.abs(numbers), initial=0) >= 2**53:
        exact = values.fill_null(0).to_numpy().copy()
        return pd.Series(pd.arrays.IntegerArray(exact, values.is_null().to_numpy().copy()))
    return pd.Series(numbers, copy=False)


def _as_text(cells: Cells, options: Options, as_written: bool) -> pd.Series:
    cells = without_gaps(pc.utf8_ltrim(cells, TYPED), options, [""] if as_written else _GAPS)
    lower = pc.ascii_lower(cells)
    if not as_written and pc.all(pc.is_in(lower.drop_null(), pa.array(["true", "false"]))).as_py():
        return pc.equal(lower, "true").to_pandas().astype("boolean" if cells.null_count else bool)
    return cells.to_pandas()
