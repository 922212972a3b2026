"""Read one array, whichever library it comes from, and whatever its layout and dtype.

A worker may lack torch, pandas or SciPy, so none is imported here: a value can only come from a library that is loaded.
"""

import array
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_PACKED_DTYPE = re.compile(r"bits.*|float4_.*|u?int[1-7]")  # torch itself cannot read the values of these
_NUMPY_TYPES = (np.ndarray, np.generic)
_BUFFER_TYPES = (array.array, memoryview)
_MOST_VALUES_SHOWN = 12


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Return whether the value is of one of the module's classes, without importing the module."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(value, getattr(loaded, name)) for name in classes)


def is_tensor(value: object) -> bool:
    """Return whether it is a torch tensor. A lazy module's weight does not count, since it has no values yet."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    return type(value) is torch.Tensor or (isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value))


def is_module(value: object) -> bool:
    """Return whether it is a `torch.nn.Module`."""
    nn = sys.modules.get("torch.nn")
    return nn is not None and isinstance(value, nn.Module)


def is_parameter(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is torch.Tensor:  # the usual leaf, of which `isinstance` is slow to say no
        return False
    return is_tensor(value) and isinstance(value, torch.nn.Parameter)


def is_nested_tensor(value: Any) -> bool:
    return is_tensor(value) and value.is_nested


def is_pandas(value: object) -> bool:
    return is_instance(value, "pandas", "Series", "DataFrame", "Index")


def is_arrow(value: object) -> bool:
    """Return whether it is read through Arrow's interface. pandas offers that too, but is read directly."""
    return _has_arrow_interface(type(value)) and not is_pandas(value)


def is_sparse(value: Any) -> bool:
    if is_tensor(value):
        return "sparse" in str(value.layout)
    return _is_scipy_sparse(value)


def is_dense(value: Any) -> bool:
    """Return whether it is a NumPy array, or a tensor that is neither sparse nor nested."""
    if is_tensor(value):
        return not is_sparse(value) and not value.is_nested
    return isinstance(value, np.ndarray)


def is_native(value: object) -> bool:
    """Return whether it is an array of torch, NumPy or SciPy, which opstudy can convert and write to."""
    return is_tensor(value) or isinstance(value, _NUMPY_TYPES) or _is_scipy_sparse(value)


def is_array(value: object) -> bool:
    """Return whether it is a native array, a buffer, or any object with NumPy's interface or Arrow's."""
    if is_native(value) or isinstance(value, _BUFFER_TYPES):
        return True
    kind = type(value)
    has_interface = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__") or _has_arrow_interface(kind)
    return has_interface and not is_instance(value, "torch", "Tensor")  # a lazy module's, which has no values yet


def is_floating(leaf: Any) -> bool:
    """Return whether it is a native array of real or complex floats whose values can be read."""
    if not is_native(leaf):
        return False
    dtype = dtype_name(leaf)
    return dtype.startswith(("float", "bfloat", "complex")) and not _PACKED_DTYPE.fullmatch(dtype)


def _is_scipy_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def _has_arrow_interface(kind: type) -> bool:
    return hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")


def dtype_name(leaf: Any) -> str:
    """Return a name such as "float32", which is the same for NumPy and torch."""
    dtype = leaf.dtype if is_native(leaf) else to_numpy(leaf).dtype
    return str(dtype).removeprefix("torch.")


@np.errstate(over="ignore")
def cast(leaf: Any, dtype: str) -> Any:
    """Return a native array in another dtype. A NumPy array becomes a tensor if only torch has that dtype."""
    if not is_tensor(leaf) and hasattr(np, dtype):
        return leaf.astype(dtype, copy=False)
    torch = sys.modules["torch"]
    return torch.as_tensor(leaf).to(getattr(torch, dtype))


def fill(leaf: Any, values: np.ndarray) -> None:
    """Overwrite the values of a dense array or a list in place."""
    if is_tensor(leaf):
        leaf.detach().copy_(sys.modules["torch"].as_tensor(values))
    elif isinstance(leaf, list):
        leaf[:] = values.tolist()
    else:
        np.copyto(leaf, values)


def to_numpy(leaf: Any) -> np.ndarray:
    """Return a dense array's values on the CPU, with a mask where some are missing."""
    if (values := plain_values(leaf)) is not None:
        return values
    if is_tensor(leaf):
        return _tensor_to_numpy(leaf)
    if is_pandas(leaf) and leaf.ndim == 1 and not _is_plain_numpy_dtype(leaf.dtype) and leaf.hasnans:
        return _masked(np.asarray(leaf.dropna()), np.asarray(leaf.isna()))
    if is_arrow(leaf) and not pieces(leaf):
        column = _to_arrow(leaf)
        return _masked(column.drop_null().to_numpy(), column.is_null().to_numpy())
    if np.ma.isMaskedArray(leaf):
        return leaf
    return np.asarray(leaf)


def plain_values(leaf: Any) -> np.ndarray | None:
    """Return the values of an ordinary array or tensor on the CPU, and None for any other leaf.

    Most are ordinary, and ruling out every special kind would take ten times as long as reading a small one.
    """
    if type(leaf) is np.ndarray:
        return None if leaf.dtype.kind == "V" else leaf
    torch = sys.modules.get("torch")
    if torch and type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.is_cpu:
        try:
            return (leaf.detach() if leaf.requires_grad else leaf).numpy()
        except (TypeError, RuntimeError):  # NumPy lacks its dtype or its layout
            return None
    return None


def stored_values(leaf: Any) -> list[np.ndarray]:
    """Return arrays that are equal for two dense arrays only if those are. A column's texts are not converted."""
    texts = _arrow_texts(leaf)
    if texts is not None:
        return _buffers_of_texts(texts)
    if is_pandas(leaf) and leaf.ndim == 1 and isinstance(leaf.dtype, np.dtype):
        return [np.asarray(leaf)]  # what is missing is an item like any other
    return [to_numpy(leaf)]


def byte_count(leaf: Any) -> int:
    """Return the size of a dense array's values as NumPy would hold them, where a text is one pointer."""
    if is_tensor(leaf):
        return leaf.nbytes
    if _arrow_texts(leaf) is not None:
        return len(leaf) * np.dtype(object).itemsize
    return sum(values.nbytes for values in stored_values(leaf))


def _arrow_texts(leaf: Any) -> Any:
    """Return a column of texts as Arrow holds it, or None if it is no such column."""
    if is_pandas(leaf) and leaf.ndim == 1 and getattr(leaf.dtype, "storage", None) == "pyarrow":
        column = leaf.array.__arrow_array__()
    elif is_arrow(leaf):
        column = _to_arrow(leaf)
    else:
        return None
    return column if str(column.type) in ("string", "large_string") else None


def _buffers_of_texts(column: Any) -> list[np.ndarray]:
    """Return the texts' bytes, where each starts, and which are missing, however the column is chunked or sliced."""
    if not len(column):
        return [np.empty(0, object)]
    filled = (column.fill_null("") if column.null_count else column).cast("large_string")
    texts = filled.chunk(0) if filled.num_chunks == 1 else filled.combine_chunks()
    _, offsets, data = texts.buffers()
    starts = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    characters = np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]]
    missing = [column.is_null().to_numpy()] if column.null_count else []
    return [characters, starts - starts[0] if starts[0] else starts, *missing]


def _tensor_to_numpy(leaf: Any) -> np.ndarray:
    """Return a tensor's values. A dtype that NumPy lacks is widened without loss, or else read as raw bits."""
    torch = sys.modules["torch"]
    tensor = leaf.detach().cpu()
    dtype = dtype_name(leaf)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif _PACKED_DTYPE.fullmatch(dtype):
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    elif dtype.startswith(("bfloat", "float8", "complex32", "bcomplex")):
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.to_dense().numpy(force=True)


def _is_plain_numpy_dtype(dtype: Any) -> bool:
    """Return whether a pandas column's dtype is one of NumPy's, other than `object`."""
    return getattr(dtype, "char", "O") != "O"


def _masked(present_values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return a column with its missing values masked. NumPy alone would turn integers with gaps into floats."""
    values = np.zeros(is_missing.shape, present_values.dtype)
    values[~is_missing] = present_values
    return np.ma.masked_array(values, is_missing)


def _to_arrow(leaf: Any) -> Any:
    import pyarrow

    return pyarrow.chunked_array(leaf)


def pieces(leaf: Any) -> list[tuple[Any, Any]] | None:
    """Return a table's columns with their names, or a nested tensor's rows with their positions. Otherwise None."""
    if is_tensor(leaf):
        return list(enumerate(leaf.unbind())) if leaf.is_nested else None
    if is_pandas(leaf):
        return list(leaf.items()) if leaf.ndim == 2 else None
    if isinstance(leaf, np.ndarray):
        return [(name, leaf[name]) for name in leaf.dtype.names] if leaf.dtype.names else None
    if not is_arrow(leaf):
        return None
    table = _to_arrow(leaf)
    if not sys.modules["pyarrow"].types.is_struct(table.type):
        return None
    return [(field.name, column) for field, column in zip(table.type, table.flatten(), strict=True)]


def nonzeros(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates of the values that are not zero, with a row for each dimension, and those values.

    A sparse array is never made dense.
    """
    indices, entries = _stored_entries(leaf)
    # An entry may be a dense block, and a sparse array may store zeros.
    places = np.nonzero(entries)
    entry_numbers, *indices_in_entry = places
    return np.vstack([indices[:, entry_numbers], *indices_in_entry]), entries[places]


def _stored_entries(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return an array in coordinate form, without duplicates. A dense array is one entry that has no coordinates."""
    if not is_sparse(leaf):
        return np.empty((0, 1), np.int64), to_numpy(leaf)[np.newaxis]
    if is_tensor(leaf):
        tensor = leaf.detach().cpu().to_sparse_coo().coalesce()
        return tensor.indices().numpy(), to_numpy(tensor.values())
    matrix = leaf.tocoo(copy=True)
    matrix.sum_duplicates()
    coordinates = getattr(matrix, "coords", None) or (matrix.row, matrix.col)
    return np.array(coordinates), matrix.data


def dense_parts(leaf: Any) -> Iterator[Any]:
    """Yield the dense arrays that hold an array's data."""
    if is_sparse(leaf):
        yield from nonzeros(leaf)
        return
    if _is_table_of_one_dtype(leaf):  # it may be one block in C order, which would be slow to read by its columns
        yield leaf
        return
    named_pieces = pieces(leaf)
    if named_pieces is None:
        yield leaf
        return
    for _, piece in named_pieces:
        yield from dense_parts(piece)


def _is_table_of_one_dtype(leaf: Any) -> bool:
    if not is_pandas(leaf) or leaf.ndim != 2:
        return False
    dtypes = set(leaf.dtypes)
    return len(dtypes) == 1 and _is_plain_numpy_dtype(dtypes.pop())


def describe(leaf: Any) -> str:
    """Return a text that shows a small array in full, and a large one by its shape."""
    if not is_array(leaf):
        return repr(leaf)[:80]
    if is_sparse(leaf):
        return f"shape {tuple(leaf.shape)} ({dtype_name(leaf)}, sparse)"
    named_pieces = pieces(leaf)
    if named_pieces:
        return "; ".join(describe(piece) for _, piece in named_pieces)
    values = to_numpy(leaf)
    if 0 < values.size <= _MOST_VALUES_SHOWN:
        shown = np.array2string(values, separator=", ", formatter={"all": str}).replace("\n", "")
    else:
        shown = f"shape {values.shape}"
    return f"{shown} ({dtype_name(leaf)}{_layout_note(values)})"


def _layout_note(values: np.ndarray) -> str:
    if values.flags.c_contiguous:
        return ""
    if values.flags.f_contiguous:
        return ", Fortran order"
    return ", strided"
