"""Raw memory for Numba: `pointer[span(start, LANES)]` loads or stores a vector, `pointer[index]` a scalar.

Nothing is bounds-checked. A missing array is None, which Numba prunes from the code when it compiles.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

from ._halves import HALVES, working_dtype
from ._vector import ELEMENTS, I8, I32, I64, Vector, as_vector, call, llvm_name, primitive

_NONE = ir.Constant(I8.as_pointer(), None)
_START_AND_COUNT = ir.ArrayType(I64, 2)


class Pointer(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"pointer_to_{element}")


class Span(types.Type):
    """As many neighbouring elements as a vector has lanes, or fewer if `partial`."""

    def __init__(self, lanes: int, partial: bool) -> None:
        self.lanes, self.partial = lanes, partial
        kind = "partial_span" if partial else "span"
        super().__init__(f"{kind}_of_{lanes}")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, ELEMENTS[pointer.element].as_pointer())


@unbox(Pointer)
def _point_at_object(pointer: Pointer, python_object: ir.Value, unboxer: Any) -> NativeValue:
    """Make a Python object that is passed for a pointer arrive as the address of that object."""
    return NativeValue(unboxer.builder.bitcast(python_object, ELEMENTS[pointer.element].as_pointer()))


@register_model(Span)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, span: Span) -> None:
        super().__init__(manager, span, _START_AND_COUNT)


@primitive
def pointer_to(element: Any, _address: Any) -> Any:
    """Return a pointer to the dtype that `element` names, or None if it is None."""
    if element == types.none:
        return types.none, lambda *_: _NONE
    target = ELEMENTS[element.literal_value].as_pointer()
    return Pointer(element.literal_value), lambda builder, _element, address: builder.inttoptr(address, target)


@primitive
def advance(pointer: Any, _elements: Any) -> Any:
    if pointer == types.none:
        return types.none, lambda *_: _NONE
    return pointer, lambda builder, start, elements: builder.gep(start, [elements])


@primitive
def stack_array(element: Any, size: Any) -> Any:
    def emit(builder: ir.IRBuilder, *_: ir.Value) -> ir.Value:
        array = cgutils.alloca_once(builder, ELEMENTS[element.literal_value], size=size.literal_value)
        array.align = 64
        return array

    return Pointer(element.literal_value), emit


@primitive
def is_half(pointer: Pointer) -> Any:
    return types.boolean, lambda *_: cgutils.true_bit if pointer.element in HALVES else cgutils.false_bit


@primitive
def malloc(_bytes: Any) -> Any:
    """Return the address of new memory, or 0 if there is none."""
    return types.int64, lambda builder, size: builder.ptrtoint(call(builder, "malloc", _NONE.type, size), I64)


@primitive
def free(_address: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        call(builder, "free", ir.VoidType(), builder.inttoptr(address, _NONE.type))
        return _NONE

    return types.none, emit


@primitive
def prefetch(_pointer: Pointer, _index: Any) -> Any:
    """Ask for an element's cache line. Any address is allowed."""

    def emit(builder: ir.IRBuilder, start: ir.Value, index: ir.Value) -> ir.Value:
        address = builder.bitcast(builder.gep(start, [index]), I8.as_pointer())
        for_reading, every_level, data_cache = I32(0), I32(3), I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, every_level, data_cache)
        return _NONE

    return types.none, emit


@primitive
def filled(pointer: Pointer, lanes: Any, _scalar: Any) -> Any:
    """Return a vector in the precision that `pointer`'s floats are worked in, with `scalar` in every lane."""
    vector = Vector(working_dtype(pointer.element), lanes.literal_value)
    return vector, lambda builder, _pointer, _lanes, scalar: as_vector(builder, scalar, vector.llvm)


@primitive
def span(_start: Any, lanes: Any) -> Any:
    return Span(lanes.literal_value, False), lambda builder, start, count: cgutils.pack_array(builder, [start, count])


@primitive
def span_until(_start: Any, lanes: Any, _stop: Any) -> Any:
    """Return a span cut off at `stop`. Lanes beyond it load as zero and are not stored."""

    def emit(builder: ir.IRBuilder, start: ir.Value, _lanes: ir.Value, stop: ir.Value) -> ir.Value:
        return cgutils.pack_array(builder, [start, builder.sub(stop, start)])

    return Span(lanes.literal_value, True), emit


def _is_whole(builder: ir.IRBuilder, place: ir.Value, lanes: int) -> ir.Value:
    return builder.icmp_signed(">=", builder.extract_value(place, 1), I64(lanes))


def _lanes_inside(builder: ir.IRBuilder, place: ir.Value, lanes: int) -> ir.Value:
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, as_vector(builder, builder.extract_value(place, 1), numbers.type))


@primitive
def pad(vector: Vector, place_type: Span, _filler: Any) -> Any:
    """Put `filler` in the lanes that a partial span leaves out."""

    def emit(builder: ir.IRBuilder, value: ir.Value, place: ir.Value, filler: ir.Value) -> ir.Value:
        if not place_type.partial:
            return value
        inside = _lanes_inside(builder, place, vector.lanes)
        return builder.select(inside, value, as_vector(builder, filler, value.type))

    return vector, emit


def _item_type(pointer: Any, place: Any) -> Any:
    if not isinstance(pointer, Pointer):
        return None
    return Vector(pointer.element, place.lanes) if isinstance(place, Span) else getattr(types, pointer.element)


def _assignment_type(pointer: Any, place: Any, value: Any) -> Any:
    item = _item_type(pointer, place)
    if item is not None and (item == value or isinstance(value, types.Number)):
        return types.none(pointer, types.unliteral(place), item if isinstance(item, types.Number) else value)
    return None


type_callable(operator.getitem)(lambda _context: _item_type)
type_callable(operator.setitem)(lambda _context: _assignment_type)


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _load_scalar(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
    start, index = values
    return builder.load(builder.gep(start, [index]), align=1)


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _store_scalar(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
    start, index, value = values
    builder.store(value, builder.gep(start, [index]), align=1)


def _locate(builder: ir.IRBuilder, signature: Any, start: ir.Value, place: ir.Value) -> tuple[ir.VectorType, ir.Value]:
    vector = _item_type(*signature.args[:2]).llvm
    return vector, builder.bitcast(builder.gep(start, [builder.extract_value(place, 0)]), vector.as_pointer())


@lower_builtin(operator.getitem, Pointer, Span)
def _load_vector(_context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    start, place = values
    vector, address = _locate(builder, signature, start, place)
    if not signature.args[1].partial:
        return builder.load(address, align=1)
    result = cgutils.alloca_once(builder, vector)
    with builder.if_else(_is_whole(builder, place, vector.count)) as (whole, partial):
        with whole:
            builder.store(builder.load(address, align=1), result)
        with partial:
            inside, zeros = _lanes_inside(builder, place, vector.count), ir.Constant(vector, None)
            name = f"llvm.masked.load.{llvm_name(vector)}.p0"
            builder.store(call(builder, name, vector, address, I32(1), inside, zeros), result)
    return builder.load(result)


@lower_builtin(operator.setitem, Pointer, Span, Vector)
@lower_builtin(operator.setitem, Pointer, Span, types.Number)
def _store_vector(_context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    start, place, value = values
    vector, address = _locate(builder, signature, start, place)
    value = as_vector(builder, value, vector)
    if not signature.args[1].partial:
        builder.store(value, address, align=1)
        return
    # A masked store is slow on AMD processors even when no lane is masked.
    with builder.if_else(_is_whole(builder, place, vector.count)) as (whole, partial):
        with whole:
            builder.store(value, address, align=1)
        with partial:
            name = f"llvm.masked.store.{llvm_name(vector)}.p0"
            call(builder, name, ir.VoidType(), value, address, I32(1), _lanes_inside(builder, place, vector.count))
