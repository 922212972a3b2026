"""Find the large arrays in a function's arguments, and write the line of Python that stores each in another order."""

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstudy.calling import arrays
from opstudy.spec import Pool

LEAST_VALUES = 1024  # fewer lie in the first cache, whatever their order
LAST_DIMS_SWAPPED = "last two dims swapped"
_CHANNELS_LAST_FORMATS = {4: "channels_last", 5: "channels_last_3d"}  # torch's names, by the number of dims
_NEW_VALUE = "…"  # stands for the converted value in an expression that rebuilds its container


@dataclass(frozen=True)
class Conversion:
    """One way to store one array, or one module's weights."""

    argument: str
    place: str  # the argument, or an expression for something inside it
    order: str
    line: str  # the Python that converts it

    @property
    def name(self) -> str:
        return f"{self.place}, {self.order}"


@dataclass(frozen=True)
class _Place:
    """An argument, or a value inside one."""

    expression: str
    value: Any
    container: "_Place | None" = None
    rebuilt_container: str = ""  # if the container is immutable, an expression for a copy that holds `_NEW_VALUE` here

    def assignment(self, new_value: str) -> str:
        """Return the line of Python that puts the value of an expression in this place."""
        if self.container and self.rebuilt_container:
            return self.container.assignment(self.rebuilt_container.replace(_NEW_VALUE, new_value))
        return f"{self.expression} = {new_value}"


@dataclass(frozen=True)
class _Order:
    name: str
    dims: list[int]  # from the slowest to the fastest
    numpy_code: str  # an expression for the array in this order
    torch_code: str


def conversions(arguments: Mapping[str, Any]) -> list[Conversion]:
    """Return a conversion to each other order of each large array, and each module's weights, in named arguments."""
    all_conversions = []
    for name, argument in arguments.items():
        for place in _arrays_and_modules(_Place(name, argument), visited=set()):
            write_lines = _module_lines if arrays.is_module(place.value) else _array_lines
            for order, line in write_lines(place).items():
                all_conversions.append(Conversion(name, place.expression, order, line))
    return all_conversions


def is_dense_array(value: Any) -> bool:
    """Return whether a value is a plain NumPy array or a strided tensor, and so has an order."""
    if arrays.is_tensor(value):
        return not (arrays.is_sparse(value) or value.is_nested)
    return type(value) in (np.ndarray, np.memmap)


def _arrays_and_modules(place: _Place, visited: set[int]) -> Iterator[_Place]:
    """Yield each array and module at or inside a place. The walk in `trees` would not say how to assign to them."""
    value = place.value
    if is_dense_array(value) or arrays.is_module(value):
        yield place
        return
    if id(value) in visited or callable(value) or inspect.ismodule(value) or isinstance(value, Pool):
        return
    visited.add(id(value))
    for child in _children(place):
        yield from _arrays_and_modules(child, visited)


def _children(parent: _Place) -> list[_Place]:
    name, value = parent.expression, parent.value
    if isinstance(value, Mapping):
        return [_Place(f"{name}[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int)]
    if isinstance(value, list):
        return [_Place(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if hasattr(value, "_asdict"):  # a named tuple
        return [
            _Place(f"{name}.{field}", item, parent, f"{name}._replace({field}={_NEW_VALUE})")
            for field, item in value._asdict().items()
        ]
    if isinstance(value, tuple):
        return [
            _Place(f"{name}[{index}]", item, parent, f"(*{name}[:{index}], {_NEW_VALUE}, *{name}[{index + 1}:])")
            for index, item in enumerate(value)
        ]
    return _public_attributes(parent)


def _public_attributes(parent: _Place) -> list[_Place]:
    name, value = parent.expression, parent.value
    fields = []
    is_frozen = False
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        is_frozen = vars(type(value))["__dataclass_params__"].frozen
    attributes = fields or list(getattr(value, "__dict__", {}))
    places = []
    for attribute in attributes:
        if not attribute.startswith("_"):
            rebuilt = f"dataclasses.replace({name}, {attribute}={_NEW_VALUE})" if is_frozen else ""
            places.append(_Place(f"{name}.{attribute}", getattr(value, attribute), parent, rebuilt))
    return places


def _array_lines(place: _Place) -> dict[str, str]:
    """Return the line that converts an array to each order that it is not stored in, by the order's name."""
    array = place.value
    long_dims = [dim for dim, size in enumerate(array.shape) if size > 1]
    if math.prod(array.shape) < LEAST_VALUES or len(long_dims) < 2:
        return {}
    lines = {}
    tried = set()
    for order in _orders(place.expression, array.ndim):
        layout = tuple(dim for dim in order.dims if dim in long_dims)  # a dim of size 1 may stand anywhere
        if layout not in tried and not _is_stored_as(array, order.dims):
            code = order.numpy_code if isinstance(array, np.ndarray) else order.torch_code
            lines[order.name] = place.assignment(code)
        tried.add(layout)
    return lines


def _orders(x: str, ndim: int) -> list[_Order]:
    """Return the orders that are worth trying for an array whose expression is `x`."""
    dims = list(range(ndim))
    if ndim == 2:
        torch_fortran = f"{x}.T.contiguous().T"
    else:
        reverse = f"permute({', '.join(map(str, reversed(dims)))})"
        torch_fortran = f"{x}.{reverse}.contiguous().{reverse}"
    orders = [
        _Order("C order", dims, f"np.ascontiguousarray({x})", f"{x}.contiguous()"),
        _Order("Fortran order", dims[::-1], f"np.asfortranarray({x})", torch_fortran),
        _Order(
            LAST_DIMS_SWAPPED,
            [*dims[:-2], dims[-1], dims[-2]],
            f"np.ascontiguousarray({x}.swapaxes(-1, -2)).swapaxes(-1, -2)",
            f"{x}.mT.contiguous().mT",
        ),
    ]
    if ndim in _CHANNELS_LAST_FORMATS:
        numpy_code = f"np.moveaxis(np.ascontiguousarray(np.moveaxis({x}, 1, -1)), -1, 1)"
        torch_code = f"{x}.contiguous(memory_format=torch.{_CHANNELS_LAST_FORMATS[ndim]})"
        orders.append(_Order("channels_last", _channels_last_dims(ndim), numpy_code, torch_code))
    return orders


def _module_lines(place: _Place) -> dict[str, str]:
    """Return the code that converts all of a module's weights, by the order's name. A network has hundreds."""
    module = place.expression
    weights = [weight for weight in place.value.parameters() if weight.numel() >= LEAST_VALUES]
    for_each_weight = f"for weight in {module}.parameters():\n    weight.data = "
    lines = {}
    if not all(weight.is_contiguous() for weight in weights):
        lines["C order"] = f"{for_each_weight}weight.data.contiguous()"
    if any(weight.ndim == 2 and not _is_stored_as(weight, [1, 0]) for weight in weights):
        lines["Fortran order"] = f"{for_each_weight}weight.data.T.contiguous().T if weight.ndim == 2 else weight.data"
    for ndim, memory_format in _CHANNELS_LAST_FORMATS.items():
        if any(weight.ndim == ndim and not _is_stored_as(weight, _channels_last_dims(ndim)) for weight in weights):
            lines[memory_format] = f"{module}.to(memory_format=torch.{memory_format})"
    return lines


def _channels_last_dims(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def _is_stored_as(array: Any, dims: list[int]) -> bool:
    """Return whether an array lies without gaps, with its dims in this order from the slowest to the fastest."""
    if isinstance(array, np.ndarray):
        return array.transpose(dims).flags.c_contiguous
    return array.permute(dims).is_contiguous()
