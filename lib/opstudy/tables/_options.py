"""What the user settles about a file, and how much memory its table may take."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from opstudy.errors import UsageError, require_choice, require_whole_number

_GIB = 2**30


@dataclass(frozen=True)
class Options:
    """The options of `read_table` that settle an ambiguous file. An empty value is worked out from the file.

    >>> prices("prices.csv", "close", "", None, Options(decimal=",", date_order="dmy"), budget=2**30)
    """

    sheet: str = ""
    header_line: int | None = None
    skip_lines: Sequence[int] = ()
    keep_totals: bool = False
    delimiter: str = ""
    decimal: str = ""
    encoding: str = ""
    date_order: str = ""
    missing: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    last_line: int | None = None
    first_year: int | None = None

    def __post_init__(self) -> None:
        self._normalise()
        self._validate_numbers()
        self._validate_text()

    def _normalise(self) -> None:
        object.__setattr__(self, "skip_lines", _as_tuple(self.skip_lines))
        object.__setattr__(self, "missing", tuple(str(mark) for mark in _as_tuple(self.missing)))
        object.__setattr__(self, "text_columns", tuple(str(name) for name in _as_tuple(self.text_columns)))
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")

    def _validate_numbers(self) -> None:
        for line in self.skip_lines:
            require_whole_number("each of skip_lines", line)
        if self.header_line is not None:
            require_whole_number("header_line", self.header_line, least=0)
        if self.last_line is not None:
            require_whole_number("last_line", self.last_line)
        if self.first_year is not None:
            require_whole_number("first_year", self.first_year, least=1700, most=2100)

    def _validate_text(self) -> None:
        if self.delimiter and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"delimiter must be one character, or tab, not {self.delimiter!r}")
        if self.decimal and self.decimal not in (".", ","):
            raise UsageError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.date_order:
            require_choice("date_order", self.date_order, ["dmy", "mdy", "ymd"])
        if self.encoding:
            try:
                "".encode(codecs.lookup(self.encoding).name)  # this also refuses codecs that are not for text, like hex
            except LookupError:
                examples = "utf-8, utf-16, cp1252 or shift_jis"
                raise UsageError(f"unknown encoding {self.encoding!r}; try {examples}") from None

    @property
    def first_line(self) -> int:
        """The first line to read."""
        return self.header_line or 1

    def setting_with(self, name: str, *new_items: int | str) -> str:
        """Return a setting such as "skip_lines=[2,40]", which adds items to one of the lists.

        It keeps the items that the list has, or following a second hint would undo the first.
        """
        items = [*getattr(self, name), *new_items]
        return f"{name}=[{','.join(map(repr, items))}]"

    def require_only(self, allowed: Sequence[str], file_kind: str) -> None:
        """Raise if an option is set that this kind of file would ignore, so that it does not seem to have worked."""
        for option in fields(self):
            is_set = getattr(self, option.name) not in (option.default, None)
            if is_set and option.name not in allowed:
                raise UsageError(f"{option.name} does not apply to {file_kind}; leave it out")


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a list option as a tuple. The user may also give None, or one item alone."""
    if value is None:
        return ()
    if isinstance(value, str | int | float):
        return (value,)
    return tuple(value)


@dataclass(frozen=True)
class Budget:
    """The memory that a table may take."""

    limit: float  # bytes
    bytes_per_value: int = 0  # what the caller will need for each value, once the table is read

    def require(self, values: float = 0, bytes_to_read: float = 0) -> None:
        """Raise if reading the table, or using its values afterwards, would take more than the limit."""
        needed_gib = max(bytes_to_read, values * self.bytes_per_value) / _GIB
        limit_gib = self.limit / _GIB
        if needed_gib > limit_gib:
            raise UsageError(
                f"the table needs at least {needed_gib:,.3g} GiB, over the memory budget of {limit_gib:.3g} GiB; use "
                f"fewer rows, or set memory_gib={math.ceil(1.05 * needed_gib)}"
            )
