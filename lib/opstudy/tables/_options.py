"""What the caller settles about a file, and how much memory its table may take."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opstudy.errors import UsageError, require_choice, require_whole_number


@dataclass(frozen=True)
class Options:
    """What settles an ambiguous file, as for `read_table`. An empty value is worked out from the file.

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
        for name, item in {"skip_lines": lambda line: line, "missing": str, "text_columns": str}.items():
            given = getattr(self, name)
            items = [] if given is None else [given] if isinstance(given, str | int | float) else given
            object.__setattr__(self, name, tuple(map(item, items)))
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        for line in self.skip_lines:
            require_whole_number("each of skip_lines", line)
        for name, bounds in {"header_line": [0], "last_line": [1], "first_year": [1700, 2100]}.items():
            if getattr(self, name) is not None:
                require_whole_number(name, getattr(self, name), *bounds)
        if self.delimiter and (len(self.delimiter) > 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"delimiter must be one character, or tab, not {self.delimiter!r}")
        if self.decimal and self.decimal not in (".", ","):
            raise UsageError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.date_order:
            require_choice("date_order", self.date_order, ["dmy", "mdy", "ymd"])
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UsageError(f"unknown encoding {self.encoding!r}; try utf-8, utf-16, cp1252 or shift_jis") from None

    def adding(self, name: str, *items: int | str) -> str:
        """The setting that adds to a list. It keeps what the list has, or following two hints would undo the first."""
        return f"{name}=[{','.join(map(repr, (*getattr(self, name), *items)))}]"

    def refuse_except(self, kind: str, *allowed: str) -> None:
        """An option that this kind of file would ignore must not look as if it had worked."""
        for name, default in vars(Options()).items():
            if name not in allowed and getattr(self, name) not in (default, None):
                raise UsageError(f"{name} does not apply to {kind}")


@dataclass(frozen=True)
class Budget:
    """The bytes that a table may take."""

    limit: float
    bytes_per_value: int = 0  # what the caller will need for each, once the table is read

    def require(self, values: float, bytes_to_read: float) -> None:
        needed = max(bytes_to_read, values * self.bytes_per_value) / 2**30
        if needed > self.limit / 2**30:
            raise UsageError(
                f"it needs at least {needed:,.3g} GiB, over the memory budget of {self.limit / 2**30:.3g} GiB; use "
                f"fewer rows, or set memory_gib={math.ceil(1.05 * needed)}"
            )
