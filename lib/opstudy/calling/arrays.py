"""Read one array, whichever library it comes from, and whatever its layout and dtype."""

import array
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_PACKED = re.compile(r"bits.*|float4_.*|u?int[1-7]")  # dtypes whose values torch itself cannot read
_ARROW = ("__arrow_c_stream__", "__arrow_c_array__")


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Without importing the module, which a worker may lack."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(value, getattr(loaded, name)) for name in classes)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_parameter(value: object) -> bool:
    return is_tensor(value) and is_instance(value, "torch.nn", "Parameter")


def is_pandas(value: object) -> bool:
    return is_instance(value, "pandas", "Series", "DataFrame", "Index")


def is_sparse(value: Any) -> bool:
    if is_tensor(value):
        return "sparse" in str(value.layout)
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def is_native(value: object) -> bool:
    """Whether it is one of the arrays that opstudy can convert and write to."""
    return is_tensor(value) or isinstance(value, np.ndarray | np.generic) or is_sparse(value)


def is_array(value: object) -> bool:
    if is_native(value) or isinstance(value, array.array | memoryview):
        return True
    has_interface = any(hasattr(type(value), name) for name in ("__array__", "__array_interface__", *_ARROW))
    return has_interface and not is_instance(value, "torch", "Tensor")  # a lazy module's, which has no values yet


def is_floating(leaf: Any) -> bool:
    dtype = dtype_name(leaf) if is_native(leaf) else ""
    return dtype.startswith(("float", "bfloat", "complex")) and not _PACKED.fullmatch(dtype)


def dtype_name(leaf: Any) -> str:
    return str(leaf.dtype if is_native(leaf) else to_numpy(leaf).dtype).removeprefix("torch.")


@np.errstate(over="ignore")
def cast(leaf: Any, dtype: str) -> Any:
    if not is_tensor(leaf) and hasattr(np, dtype):
        return leaf.astype(dtype, copy=False)
    torch = sys.modules["torch"]
    return torch.as_tensor(leaf).to(getattr(torch, dtype))


def to_numpy(leaf: Any) -> np.ndarray:
    """A dense array's values on the CPU, masked where it has none. A type that NumPy lacks widens without loss."""
    if is_pandas(leaf) and leaf.ndim == 1 and leaf.hasnans and getattr(leaf.dtype, "char", "O") == "O":
        return _with_gaps(np.asarray(leaf.dropna()), np.asarray(leaf.isna()))
    if (column := _arrow(leaf)) is not None and not pieces(leaf):
        return _with_gaps(column.drop_null().to_numpy(), column.is_null().to_numpy())
    if not is_tensor(leaf):
        return leaf if np.ma.isMaskedArray(leaf) else np.asarray(leaf)
    torch, tensor, dtype = sys.modules["torch"], leaf.detach().cpu(), dtype_name(leaf)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif _PACKED.fullmatch(dtype):
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    elif dtype.startswith(("bfloat", "float8", "complex32", "bcomplex")):
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.to_dense().numpy(force=True)


def _with_gaps(present: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """NumPy alone would turn integers with gaps into floats."""
    values = np.zeros(gaps.shape, present.dtype)
    values[~gaps] = present
    return np.ma.masked_array(values, gaps)


def is_arrow(value: object) -> bool:
    return any(hasattr(type(value), name) for name in _ARROW) and not is_pandas(value)


def _arrow(leaf: Any) -> Any:
    if not is_arrow(leaf):
        return None
    import pyarrow

    return pyarrow.chunked_array(leaf)


def pieces(leaf: Any) -> list[tuple[Any, Any]] | None:
    """A table's columns by name, or a nested tensor's rows. None for any other array."""
    if is_tensor(leaf):
        return list(enumerate(leaf.unbind())) if leaf.is_nested else None
    if is_pandas(leaf):
        return list(leaf.items()) if leaf.ndim == 2 else None
    if isinstance(leaf, np.ndarray):
        return [(name, leaf[name]) for name in leaf.dtype.names] if leaf.dtype.names else None
    table = _arrow(leaf)
    if table is None or not sys.modules["pyarrow"].types.is_struct(table.type):
        return None
    return [(field.name, column) for field, column in zip(table.type, table.flatten(), strict=True)]


def nonzeros(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates, a row for each dimension, and the values. A sparse array is never made dense."""
    if not is_sparse(leaf):
        indices, values = np.empty((0, 1), np.int64), to_numpy(leaf)[np.newaxis]
    elif is_tensor(leaf):
        tensor = leaf.detach().cpu().to_sparse_coo().coalesce()
        indices, values = tensor.indices().numpy(), to_numpy(tensor.values())
    else:
        matrix = leaf.tocoo(copy=True)
        matrix.sum_duplicates()
        indices, values = np.array(getattr(matrix, "coords", None) or (matrix.row, matrix.col)), matrix.data
    entry, *dense_indices = np.nonzero(values)
    places = (entry, *dense_indices)
    return np.vstack([indices[:, entry], *dense_indices]), values[places]


def dense_parts(leaf: Any) -> Iterator[Any]:
    """The dense arrays that hold its data."""
    if is_sparse(leaf):
        yield from nonzeros(leaf)
    elif _is_one_block(leaf) or (found := pieces(leaf)) is None:
        yield leaf
    else:
        yield from (part for _, piece in found for part in dense_parts(piece))


def _is_one_block(leaf: Any) -> bool:
    """A table in C order would be slow to read by its columns."""
    dtypes = set(leaf.dtypes) if is_pandas(leaf) and leaf.ndim == 2 else set()
    return len(dtypes) == 1 and getattr(dtypes.pop(), "char", "O") != "O"


def describe(leaf: Any) -> str:
    """A small array in full, and a large one by its shape."""
    if not is_array(leaf):
        return repr(leaf)[:80]
    if is_sparse(leaf):
        return f"shape {tuple(leaf.shape)} ({dtype_name(leaf)}, sparse)"
    if found := pieces(leaf):
        return "; ".join(describe(piece) for _, piece in found)
    values = to_numpy(leaf)
    order = "" if values.flags.c_contiguous else ", Fortran order" if values.flags.f_contiguous else ", strided"
    if not 0 < values.size <= 12:
        return f"shape {values.shape} ({dtype_name(leaf)}{order})"
    shown = np.array2string(values, separator=", ", formatter={"all": str}).replace("\n", "")
    return f"{shown} ({dtype_name(leaf)}{order})"
