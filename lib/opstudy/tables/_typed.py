"""Parquet and npy, which state their own size and types."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from opstudy.errors import UsageError
from opstudy.tables import _numbers
from opstudy.tables._options import Budget, Options
from opstudy.tables._table import Places, Table, as_frame


def read_parquet(path: Path, options: Options, budget: Budget) -> Table:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        values = rows * len(schema)
        budget.require(values, rows * sum(_width(field.type) for field in schema))
        if rows and not all(pa.types.is_primitive(field.type) for field in schema):
            sample = next(file.iter_batches(1000))  # text and lists may be any number of times their stored size
            budget.require(values, sample.nbytes * rows / len(sample))
        names, columns = [], []
        for name in dict.fromkeys(schema.names):  # one at a time, so that no table is held twice
            for column in file.read([name]).columns:
                # pandas stores an unnamed index so. Only dates in it are data.
                if not name.startswith("__index_level_") or pa.types.is_temporal(column.type):
                    names.append(name)
                    columns.append(_as_series(column))
    return Table(as_frame(names, columns), Places(names, options))


def read_npy(path: Path, options: Options, budget: Budget) -> Table:
    with path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError("it holds pickled objects, which could run code when loaded; save an array of numbers")
    if len(shape) not in ((1,) if dtype.names else (1, 2)) or any(dtype[name].shape for name in dtype.names or ()):
        raise UsageError(f"its array has shape {shape} and type {dtype}; a table needs rows and columns of scalars")
    budget.require(math.prod(shape) * len(dtype.names or [0]), math.prod(shape) * dtype.itemsize)
    array = np.load(path, allow_pickle=False)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    frame = pd.DataFrame(array, copy=False)  # a copy would be in Fortran order, whatever the file's
    frame.columns = names = [str(name) for name in frame.columns]
    return Table(frame, Places(names, options))


def _width(kind: pa.DataType) -> float:
    return max(1, kind.bit_width / 8) if pa.types.is_primitive(kind) and kind != pa.null() else 8


def _as_series(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # the direct cast can miss the nearest float
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _numbers.as_series(column)
    series = column.to_pandas(date_as_object=False)
    return series.astype("boolean") if pa.types.is_boolean(column.type) and column.null_count else series
