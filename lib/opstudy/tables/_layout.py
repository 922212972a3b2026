"""Split the rows of a text file or a sheet into the header and the data of one table."""

import collections
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from opstudy.errors import UsageError
from opstudy.tables import _header
from opstudy.tables._cells import GAPS_AMONG_VALUES, Row
from opstudy.tables._options import Options
from opstudy.tables._profiles import is_value
from opstudy.tables._wording import quoted

SAMPLE_ROWS = 200
_SAMPLE_CELLS = 1_000_000
_MOST_COLUMNS = 100_000
_MOST_ROWS_OF_DETAILS = 2  # rows of values that may go with a title, such as the date of an export


@dataclass(frozen=True)
class Layout:
    names: list[str]  # empty if there is no header; an unnamed column has ""
    width: int
    is_sheet: bool


def split(rows: Iterator[Row], options: Options, is_sheet: bool = False) -> tuple[Layout, Iterator[Row]]:
    """Return the layout, which a sample of the first rows decides, and the rows of data."""
    sample = _take_sample(rows)
    _require_first_row(sample, options)
    header = _header.find(sample, options)
    _refuse_table_above(sample[: header.data_start])

    data = sample[header.data_start :]
    if header.names and data and _is_rule(data[0]):
        del data[0]
    if not data:
        raise UsageError("the file has a header, but no rows of data")
    layout = Layout(header.names, _width(header.names, data, is_sheet), is_sheet)
    return layout, _rows_of_one_table(data, rows, header.names, options)


def _take_sample(rows: Iterator[Row]) -> list[Row]:
    sample = []
    for line, cells in rows:
        if len(cells) > _MOST_COLUMNS:
            raise UsageError(f"line {line} has {len(cells):,} fields, and the limit is {_MOST_COLUMNS:,} columns")
        sample.append(Row(line, [cell.strip() for cell in cells]))
        if len(sample) == SAMPLE_ROWS or len(sample) * len(cells) > _SAMPLE_CELLS:
            break
    return sample


def _require_first_row(sample: list[Row], options: Options) -> None:
    if not sample and options.header_line:
        raise UsageError(f"it is empty from line {options.header_line} on; set header_line to an earlier line")
    if not sample:
        raise UsageError("it is empty")
    if options.header_line and sample[0].line != options.header_line:
        raise UsageError(
            f"header_line is {options.header_line}, but no row starts on that line; the next row starts on line "
            f"{sample[0].line}"
        )


def _is_rule(row: Row) -> bool:
    """Return whether a row holds only dashes, as does a rule under the header, or a row of units that has none."""
    return set("".join(row.cells)) <= set("-– ")


def _width(names: list[str], data: list[Row], is_sheet: bool) -> int:
    """Return the number of cells that each row of data should have."""
    lengths = [len(row.cells) for row in data]
    if is_sheet:
        return max(len(names), *lengths)
    # The header or the rows may end in a delimiter that the other lacks. Beyond that, the header decides.
    usual_length = statistics.mode(lengths)
    has_names_left_over = any(names[usual_length:])
    if names and (has_names_left_over or usual_length > len(names) + 1):
        return len(names)
    return usual_length


def _refuse_table_above(rows_to_header: list[Row]) -> None:
    """Raise if there is data above the header, which then belongs to a second table."""
    data_lines = [row.line for row in rows_to_header[:-1] if _is_mostly_values(row)]
    if len(data_lines) > _MOST_ROWS_OF_DETAILS:
        raise UsageError(_second_table_message(rows_to_header[-1], data_lines[-1]))


def _is_mostly_values(row: Row) -> bool:
    value_count = sum(map(is_value, row.cells))
    filled_count = sum(map(bool, row.cells))
    return value_count >= 2 and 2 * value_count > filled_count


def _rows_of_one_table(sample: list[Row], rest: Iterator[Row], names: list[str], options: Options) -> Iterator[Row]:
    """Yield the rows of data, and raise at a second table.

    A second table has the same names again. Or it has other names after an empty line or a title, and then values.
    """
    value_columns = _value_columns(sample)
    if options.text_columns:  # the user expects words among the values, so they are no sign of a second header
        value_columns = set()
    gap_marks = {*GAPS_AMONG_VALUES, *map(str.lower, options.missing)}
    names_differ_from_data = len(names) > 1 and not all(is_value(name) for name in names if name)
    second_header: Row | None = None
    previous_line = last_data_line = 0

    for row in itertools.chain(sample, rest):
        line, cells = row
        if second_header is not None and any(map(is_value, cells)):
            raise UsageError(_second_table_message(second_header, last_data_line))
        if last_data_line and names_differ_from_data and _repeats(cells, names):
            message = _second_table_message(row, last_data_line)
            if last_data_line == previous_line:
                message += f", or {options.setting_with('skip_lines', line)} if it only continues the first"
            raise UsageError(message)

        lines_since_data = line - last_data_line
        follows_break = last_data_line > 0 and lines_since_data > 1
        if follows_break and value_columns and not any(map(is_value, cells)):
            word_columns = {column for column, cell in enumerate(cells) if cell.strip().lower() not in gap_marks}
            if len(word_columns) > 1 and word_columns & value_columns:
                second_header = row
        elif len(cells) - cells.count("") > 1 or any(map(is_value, cells)):  # a lone word may be a title
            last_data_line = line
        previous_line = line
        yield row


def _value_columns(data: list[Row]) -> set[int]:
    """Return the columns in which most rows have a value."""
    value_counts: collections.Counter[int] = collections.Counter()
    for row in data:
        value_counts.update(column for column, cell in enumerate(row.cells) if is_value(cell))
    return {column for column, count in value_counts.items() if 2 * count > len(data)}


def _repeats(cells: list[str], names: list[str]) -> bool:
    if cells[-1].strip() != names[-1]:  # one cell rules out nearly every row
        return False
    return [cell.strip() for cell in cells] == names


def _second_table_message(header: Row, end_of_first: int) -> str:
    return (
        f"line {header.line} has the names of a second table: {quoted(', '.join(header.cells))}; set "
        f"last_line={end_of_first} to read the first, or header_line={header.line} to read the second"
    )
