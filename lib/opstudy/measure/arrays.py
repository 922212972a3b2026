"""Walk nested arguments and outputs, whichever library their arrays come from."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from opstudy.spec import Pool

_SCALARS = (bool, int, float, complex, str, bytes)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_array(value: object) -> bool:
    return is_tensor(value) or hasattr(value, "__array__")


def _is_branch(value: object) -> bool:
    """A list of plain numbers is one leaf, since walking a million of them would take seconds."""
    if isinstance(value, list):
        return not all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, tuple | Mapping)


def leaves(tree: Any) -> Iterator[Any]:
    if not _is_branch(tree):
        yield tree
        return
    for item in [tree[key] for key in sorted(tree, key=str)] if isinstance(tree, Mapping) else tree:
        yield from leaves(item)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if not _is_branch(tree):
        return change(tree)
    if isinstance(tree, Mapping):
        changed = {key: map_leaves(change, tree[key]) for key in sorted(tree, key=str)}  # in the order of `leaves`
        return {key: changed[key] for key in tree}
    items = [map_leaves(change, item) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)


def map_tensors(change: Callable[[Any], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if is_tensor(leaf) else leaf, tree)


def dtype_name(leaf: Any) -> str:
    return str(leaf.dtype if is_tensor(leaf) else np.asarray(leaf).dtype).removeprefix("torch.")


def is_floating(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


@np.errstate(over="ignore")
def cast(leaf: Any, dtype: str) -> Any:
    if not is_tensor(leaf) and hasattr(np, dtype):
        return leaf.astype(dtype, copy=False)
    torch = sys.modules["torch"]
    return torch.as_tensor(leaf).to(getattr(torch, dtype))


def to_numpy(leaf: Any) -> np.ndarray:
    """The same values on the CPU. Types that NumPy lacks widen to float32, which holds them exactly."""
    if not is_tensor(leaf):
        return np.asarray(leaf)
    tensor = leaf.detach().cpu().to_dense()
    return (tensor.float() if dtype_name(tensor).startswith(("bfloat", "float8")) else tensor).numpy(force=True)


def byte_count(tree: Any) -> int:
    return sum((leaf if is_tensor(leaf) else np.asarray(leaf)).nbytes for leaf in leaves(tree) if is_array(leaf))


def fingerprint(tree: Any) -> int:
    """Changes when a value, shape, stride or type does. It spares a second copy of a large table."""
    digest = xxhash.xxh3_64()
    for leaf in leaves(tree):
        if is_array(leaf):
            array = to_numpy(leaf)
            digest.update(repr((array.shape, array.strides, array.dtype)).encode())
            values = array.ravel(order="K")
            digest.update(repr(values.tolist()).encode() if array.dtype.hasobject else values.view(np.uint8).data)
        elif isinstance(leaf, (*_SCALARS, list, set, bytearray)):
            digest.update(repr(leaf).encode())
    return digest.intdigest()


def argument_sets(arguments: tuple) -> list[tuple]:
    """The arguments of successive calls: one set, unless there is a Pool among them."""
    count = max((len(argument) for argument in arguments if isinstance(argument, Pool)), default=1)
    return [tuple(a[call % len(a)] if isinstance(a, Pool) else a for a in arguments) for call in range(count)]


def order_of(array: np.ndarray) -> str:
    return "C" if array.flags.c_contiguous else "Fortran" if array.flags.f_contiguous else "neither"


def describe(arguments: tuple) -> str:
    """Small arrays in full, large ones by shape."""

    def one(leaf: Any) -> str:
        if not is_array(leaf):
            return repr(leaf)[:80]
        array = to_numpy(leaf)
        order = {"C": "", "Fortran": ", Fortran order", "neither": ", strided"}[order_of(array)]
        if 0 < array.size <= 12:
            values = np.array2string(array, separator=", ", formatter={"all": str}).replace("\n", "")
            return f"{values} ({dtype_name(leaf)}{order})"
        return f"shape {array.shape} ({dtype_name(leaf)}{order})"

    return "; ".join(map(one, leaves(arguments)))
