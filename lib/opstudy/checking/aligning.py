"""Line up two arrays of any kind, such as tables or sparse matrices, as pairs of dense arrays that can be compared."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays, opening, trees
from opstudy.calling.failures import Mismatch
from opstudy.calling.trees import Path
from opstudy.checking.tolerances import NO_LEEWAY, Pair


def pairs(label: str, actual: Any, expected: Any, dtype: str, rule: str, with_attributes: bool) -> Iterator[Pair]:
    """Yield the values to compare. Raise Mismatch if the two differ in shape, column names, index or mask.

    `dtype` is the one that `actual` should have; if it is empty, that is the dtype of `expected`. `with_attributes`
    adds what two arrays of one class hold besides their values, such as their units.
    """
    actual_pieces, expected_pieces = arrays.pieces(actual), arrays.pieces(expected)
    if actual_pieces is not None and expected_pieces is not None:
        _require_same_columns(label, actual_pieces, expected_pieces)
        noun = "row" if dtype else "column"  # a nested tensor of floats has a dtype, and a table has none
        for (name, actual_piece), (_, expected_piece) in zip(actual_pieces, expected_pieces, strict=True):
            yield from pairs(f"{label}{noun} {name!r}: ", actual_piece, expected_piece, dtype, rule, with_attributes)
    elif arrays.is_nested_tensor(actual) or arrays.is_nested_tensor(expected):
        raise Mismatch(f"{label}only one of the output and the answer is a nested tensor")
    else:
        yield from _pairs_of_arrays(label, actual, expected, dtype, rule, with_attributes)


def _pairs_of_arrays(
    label: str, actual: Any, expected: Any, dtype: str, rule: str, with_attributes: bool
) -> Iterator[Pair]:
    if dtype and (rule == "exact" or dtype.startswith("float8")):  # no tolerance absorbs the rounding to its type
        expected = arrays.cast(expected, dtype)
    actual_values, expected_values = _sparse_or_numpy(actual), _sparse_or_numpy(expected)
    _require_same_shape(label, actual_values, expected_values)

    if arrays.is_pandas(actual) and arrays.is_pandas(expected):
        _require_same_index(label, actual, expected)
    elif with_attributes and type(actual) is type(expected) and _may_have_attributes(actual):
        yield from _pairs_of_attributes(label, actual, expected)

    coordinates = None
    if arrays.is_sparse(actual_values) or arrays.is_sparse(expected_values):
        coordinates, actual_values, expected_values = _where_either_is_not_zero(actual_values, expected_values)
    _require_same_mask(label, actual_values, expected_values, rule)
    actual_values, expected_values = _zero_under_mask(actual_values), _zero_under_mask(expected_values)

    if expected_values.dtype.hasobject and any(map(opening.has_parts, expected_values.flat)):
        yield from _pairs_of_items(label, actual_values.tolist(), expected_values.tolist(), rule, with_attributes)
    else:
        actual_dtype = arrays.dtype_name(actual)
        expected_dtype = dtype or arrays.dtype_name(expected)
        yield Pair(label, actual_values, expected_values, actual_dtype, expected_dtype, rule, coordinates)


def _pairs_of_items(label: str, actual: Any, expected: Any, rule: str, with_attributes: bool) -> Iterator[Pair]:
    """Yield the pairs inside the items of two object arrays, as in a column whose cells are lists."""
    actual_leaves, expected_leaves = trees.flatten([actual]), trees.flatten([expected])
    if actual_leaves.keys() != expected_leaves.keys():
        got, wanted = _parts_only_in(actual_leaves, expected_leaves), _parts_only_in(expected_leaves, actual_leaves)
        raise Mismatch(f"{label}its items have other parts: got {got}, expected {wanted}")
    for path, expected_leaf in expected_leaves.items():
        item_label = f"{label}item {trees.name(path[1:])}: "
        yield from pairs(item_label, actual_leaves[path], expected_leaf, "", rule, with_attributes)


def _parts_only_in(leaves: dict[Path, Any], others: dict[Path, Any]) -> str:
    """Name the first part that the other side lacks, and count the rest. A long column could have thousands."""
    paths = [path for path in leaves if path not in others]
    if not paths:
        return "no such item"
    first = f"item {trees.name(paths[0][1:])}"
    if len(paths) == 1:
        return first
    return f"{first} and {len(paths) - 1:,} more"


def _may_have_attributes(leaf: Any) -> bool:
    """Return whether it is an array of another library's class, such as a quantity with units."""
    return arrays.is_array(leaf) and not arrays.is_native(leaf) and not arrays.is_arrow(leaf)


def _pairs_of_attributes(label: str, actual: Any, expected: Any) -> Iterator[Pair]:
    """Yield a pair for each readable attribute that both have."""
    actual_leaves = _attribute_leaves(actual)
    for path, expected_leaf in _attribute_leaves(expected).items():
        if path in actual_leaves and opening.is_readable(expected_leaf):
            attribute_label = f"{label}`{trees.name(path)}`: "
            yield from pairs(attribute_label, actual_leaves[path], expected_leaf, "", "scaled", with_attributes=False)


def _attribute_leaves(leaf: Any) -> dict[Path, Any]:
    state = opening.pickled_state(leaf) or {}
    return trees.flatten({key: value for key, value in state.items() if isinstance(key, str)})


def _require_same_columns(label: str, actual: list[tuple[Any, Any]], expected: list[tuple[Any, Any]]) -> None:
    actual_names = [name for name, _ in actual]
    expected_names = [name for name, _ in expected]
    if actual_names != expected_names:
        raise Mismatch(f"{label}its columns differ: got {actual_names}, expected {expected_names}")


def _require_same_shape(label: str, actual: Any, expected: Any) -> None:
    if tuple(actual.shape) != tuple(expected.shape):
        raise Mismatch(f"{label}shape is {tuple(actual.shape)}, expected {tuple(expected.shape)}")


def _require_same_index(label: str, actual: Any, expected: Any) -> None:
    """Raise Mismatch if two pandas objects both have an index, and those differ."""
    actual_index, expected_index = getattr(actual, "index", None), getattr(expected, "index", None)
    if actual_index is None or expected_index is None or actual_index.equals(expected_index):
        return
    position = _first_difference(actual_index, expected_index)
    actual_label = actual_index[position : position + 1].tolist()
    expected_label = expected_index[position : position + 1].tolist()
    difference = f"got {actual_label} at position {position}, expected {expected_label}"
    raise Mismatch(f"{label}the labels of its index differ: {difference}")


def _first_difference(actual_index: Any, expected_index: Any) -> int:
    for position in range(len(expected_index)):
        if not actual_index[position : position + 1].equals(expected_index[position : position + 1]):
            return position
    return 0


def _require_same_mask(label: str, actual: np.ndarray, expected: np.ndarray, rule: str) -> None:
    if not np.ma.is_masked(actual) and not np.ma.is_masked(expected):
        return
    masks = Pair(f"{label}its mask: ", np.ma.getmaskarray(actual), np.ma.getmaskarray(expected), "bool", "bool", rule)
    difference = masks.difference(NO_LEEWAY)
    if difference:
        raise Mismatch(difference.text)


def _sparse_or_numpy(leaf: Any) -> Any:
    return leaf if arrays.is_sparse(leaf) else arrays.to_numpy(leaf)


def _zero_under_mask(values: np.ndarray) -> np.ndarray:
    zero = np.zeros(1, values.dtype)[0]
    return np.ma.filled(values, zero)


def _where_either_is_not_zero(actual: Any, expected: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coordinates at which either array is not zero, and the values of both there."""
    actual_coordinates, actual_values = arrays.nonzeros(actual)
    expected_coordinates, expected_values = arrays.nonzeros(expected)
    if np.array_equal(actual_coordinates, expected_coordinates):
        return actual_coordinates, actual_values, expected_values

    coordinates, places = np.unique(np.hstack([actual_coordinates, expected_coordinates]), axis=1, return_inverse=True)
    actual_places, expected_places = np.split(places.ravel(), [len(actual_values)])

    def spread(values: np.ndarray, value_places: np.ndarray) -> np.ndarray:
        at_all_coordinates = np.zeros(coordinates.shape[1], values.dtype)
        at_all_coordinates[value_places] = values
        return at_all_coordinates

    return coordinates, spread(actual_values, actual_places), spread(expected_values, expected_places)
