"""Read parquet and npy, which state their size and their types."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Locator, Table, as_frame

_UNNAMED_INDEX = "__index_level_"  # how pandas starts the name under which it stores an unnamed index


def read_parquet(path: Path, options: Options, budget: Budget) -> Table:
    names, columns, row_labels = [], [], []
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
        _require_room_for_parquet(file, budget)
        for name in dict.fromkeys(file.schema_arrow.names):  # one name at a time, so that no table is held twice
            for column in file.read([name]).columns:
                if name.startswith(_UNNAMED_INDEX) and not pa.types.is_temporal(column.type):
                    row_labels.append(_as_series(column).rename(name))  # in an unnamed index, only dates are data
                    continue
                names.append(name)
                columns.append(_as_series(column))
    return Table(as_frame(names, columns), Locator(names, options), row_labels=row_labels)


def _require_room_for_parquet(file: pq.ParquetFile, budget: Budget) -> None:
    column_types = file.schema_arrow.types
    rows = file.metadata.num_rows
    values = rows * len(column_types)
    budget.require(values, bytes_to_read=rows * sum(map(_least_bytes_per_value, column_types)))
    if rows and not all(map(pa.types.is_primitive, column_types)):
        sample = next(file.iter_batches(1000))  # text and lists may be any number of times their stored size
        budget.require(values, bytes_to_read=sample.nbytes * rows / len(sample))


def _least_bytes_per_value(column_type: pa.DataType) -> float:
    if pa.types.is_primitive(column_type) and column_type != pa.null():
        return max(1, column_type.bit_width / 8)
    return 8


def _as_series(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # the direct cast can miss the nearest float
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _numbers.as_series(column)
    series = column.to_pandas(date_as_object=False)
    if pa.types.is_boolean(column.type) and column.null_count:
        return series.astype("boolean")
    return series


def read_npy(path: Path, options: Options, budget: Budget) -> Table:
    shape, dtype = _read_npy_header(path)
    if dtype.hasobject:
        raise UsageError("it holds pickled objects, which could run code when loaded; save an array of numbers")
    if not _is_table(shape, dtype):
        raise UsageError(f"its array has shape {shape} and type {dtype}; a table needs rows and columns of scalars")
    items = math.prod(shape)
    values_per_item = len(dtype.names) if dtype.names else 1
    budget.require(items * values_per_item, bytes_to_read=items * dtype.itemsize)

    array = np.load(path, allow_pickle=False)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    frame = pd.DataFrame(array, copy=False)  # a copy would be in Fortran order, whatever the file's
    names = [str(name) for name in frame.columns]
    frame.columns = names
    return Table(frame, Locator(names, options))


def _read_npy_header(path: Path) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the dtype of the array, without loading it."""
    with path.open("rb") as file:
        major_version, _ = np.lib.format.read_magic(file)
        if major_version == 1:
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype


def _is_table(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether an array has one or two dimensions, or else one dimension of records whose fields are scalars."""
    if not dtype.names:
        return len(shape) in (1, 2)
    return len(shape) == 1 and not any(dtype[name].shape for name in dtype.names)
