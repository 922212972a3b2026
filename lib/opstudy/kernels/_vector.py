"""Explicit SIMD vectors for Numba, with arithmetic and comparisons that follow IEEE 754.

LLVM will not vectorise a float maximum or a scan by itself. These types become LLVM's portable vectors,
which compile for any processor. A scalar operand is converted to the vector's element and repeated.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

# Half-precision floats are held as their bits; a "flag" is the result of a comparison.
ELEMENTS = {
    "flag": I1,
    "bool": I8,
    "uint8": I8,
    "int8": I8,
    "int16": I16,
    "int32": I32,
    "int64": I64,
    "bfloat16": I16,
    "float16": I16,
    "float32": F32,
    "float64": F64,
}


class Vector(types.Type):
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(ELEMENTS[self.element], self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def primitive(define: Callable[..., Any]) -> Any:
    """Make a Numba intrinsic. `define` takes types, and returns the result's type and an `emit(builder, *values)`."""

    def resolve(_context: Any, *arguments: Any) -> Any:
        arguments = tuple(arguments[0]) if isinstance(arguments[0], types.StarArgTuple) else arguments
        result, emit = define(*arguments)

        def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, packed: Any) -> Any:
            return emit(builder, *cgutils.unpack_tuple(builder, packed[0]))

        return result(types.StarArgTuple(arguments)), generate

    resolve.__name__, resolve.__doc__ = define.__name__, define.__doc__
    return intrinsic(prefer_literal=True)(resolve)


def constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


def retyped(value: ir.Value, element: ir.Type) -> ir.VectorType:
    """The type with as many lanes as `value`, of another element."""
    return ir.VectorType(element, value.type.count)


def shuffle(builder: ir.IRBuilder, value: ir.Value, lanes: Iterable[int]) -> ir.Value:
    order = list(lanes)
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(I32, len(order)), order))


def concatenate(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    lanes = 2 * low.type.count
    return builder.shuffle_vector(low, high, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))


def llvm_name(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def as_vector(builder: ir.IRBuilder, value: ir.Value, vector: ir.VectorType) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    element = vector.element
    if isinstance(element, ir.IntType):
        value = builder.trunc(value, element) if value.type.width > element.width else builder.sext(value, element)
    elif value.type != element:
        value = builder.fptrunc(value, element) if element == F32 else builder.fpext(value, element)
    return shuffle(builder, builder.insert_element(ir.Constant(vector, None), value, I32(0)), [0] * vector.count)


def _define_operator(function: Callable[..., Any], emit: Callable[..., ir.Value], compares: bool = False) -> None:
    def result_type(left: Any, right: Any) -> Vector | None:
        if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
            return Vector("flag", left.lanes) if compares else left
        return None

    def lower(_context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        left, right = values
        return emit(builder, signature.args[0].element, left, as_vector(builder, right, left.type))

    type_callable(function)(lambda _context: result_type)
    lower_builtin(function, Vector, Vector)(lower)
    lower_builtin(function, Vector, types.Number)(lower)


def _arithmetic(for_floats: str, for_integers: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, element: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, for_floats if element in ("float32", "float64") else for_integers)(left, right)

    return emit


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, element: str, left: ir.Value, right: ir.Value) -> ir.Value:
        if element in ("float32", "float64"):
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, left, right)
        return (builder.icmp_signed if element.startswith("int") else builder.icmp_unsigned)(symbol, left, right)

    return emit


_define_operator(operator.add, _arithmetic("fadd", "add"))
_define_operator(operator.sub, _arithmetic("fsub", "sub"))
_define_operator(operator.mul, _arithmetic("fmul", "mul"))
_define_operator(operator.truediv, _arithmetic("fdiv", "sdiv"))
_define_operator(operator.or_, _arithmetic("or_", "or_"))
_define_operator(operator.eq, _comparison("=="), compares=True)
_define_operator(operator.ne, _comparison("!="), compares=True)
_define_operator(operator.gt, _comparison(">"), compares=True)
_define_operator(operator.ge, _comparison(">="), compares=True)


@primitive
def where(flags: Any, chosen: Any, other: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else other

    def emit(builder: ir.IRBuilder, flags: ir.Value, *options: ir.Value) -> ir.Value:
        return builder.select(flags, *(as_vector(builder, option, vector.llvm) for option in options))

    return vector, emit


@primitive
def full_like(vector: Vector, _scalar: Any) -> Any:
    return vector, lambda builder, like, scalar: as_vector(builder, scalar, like.type)


def emit_maximum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    greater = builder.icmp_signed if isinstance(left.type.element, ir.IntType) else builder.fcmp_ordered
    return builder.select(greater(">", left, right), left, right)


@primitive
def maximum(left: Vector, _right: Vector) -> Any:
    """The greater of each pair, or the right one if either is NaN: one instruction on x86."""
    return left, emit_maximum


@primitive
def any_lane(flags: Vector) -> Any:
    return types.boolean, lambda builder, value: call(builder, f"llvm.vector.reduce.or.v{flags.lanes}i1", I1, value)


@primitive
def lane_bits(flags: Vector) -> Any:
    """Up to 64 flags as an integer, with the first in its lowest bit."""
    return types.int64, lambda builder, value: builder.zext(builder.bitcast(value, ir.IntType(flags.lanes)), I64)


def _fold(builder: ir.IRBuilder, value: ir.Value, lanes: int, combine: Callable[..., ir.Value]) -> ir.Value:
    while (half := value.type.count // 2) >= lanes:
        value = combine(builder, shuffle(builder, value, range(half)), shuffle(builder, value, range(half, 2 * half)))
    return value


def _reduce(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    return builder.extract_element(_fold(builder, value, 1, combine), I32(0))


@primitive
def add_folded(_vector: Vector, sums: Vector) -> Any:
    """`sums` plus each piece of a vector that is as long as it, or longer."""
    add = ir.IRBuilder.fadd
    return sums, lambda builder, value, old: add(builder, _fold(builder, value, sums.lanes, add), old)


@primitive
def maximum_folded(_vector: Vector, peaks: Vector) -> Any:
    """The same for `maximum`. A NaN may hide another piece's lane, but never reaches `peaks`."""
    return peaks, lambda builder, value, old: emit_maximum(
        builder, _fold(builder, value, peaks.lanes, emit_maximum), old
    )


@primitive
def lane_max(vector: Vector) -> Any:
    return getattr(types, vector.element), lambda builder, value: _reduce(builder, value, emit_maximum)


@primitive
def lane_sum(vector: Vector) -> Any:
    return getattr(types, vector.element), lambda builder, value: _reduce(builder, value, ir.IRBuilder.fadd)


@primitive
def lane_numbers(vector: Vector) -> Any:
    """0, 1, 2, ... as int32, with as many lanes as `vector`."""
    numbers = Vector("int32", vector.lanes)
    return numbers, lambda _builder, _value: ir.Constant(numbers.llvm, list(range(vector.lanes)))


@primitive
def positions_like(vector: Vector, _position: Any) -> Any:
    """An int64 `position` in as many lanes as `vector` has."""
    positions = Vector("int64", vector.lanes)
    return positions, lambda builder, _like, position: as_vector(builder, position, positions.llvm)


@primitive
def to_int64(vector: Vector) -> Any:
    return Vector("int64", vector.lanes), lambda builder, value: builder.sext(value, retyped(value, I64))


@primitive
def flip(vector: Vector) -> Any:
    return vector, lambda builder, value: shuffle(builder, value, reversed(range(vector.lanes)))


@primitive
def repeat_last(vector: Vector, lanes: Any) -> Any:
    """The last lane, `lanes` times."""
    order = [vector.lanes - 1] * lanes.literal_value
    return Vector(vector.element, len(order)), lambda builder, value, _lanes: shuffle(builder, value, order)


@primitive
def lower_neighbour(vector: Vector, size: Any) -> Any:
    """One step of a prefix scan: in each pair of `size`-lane groups, the upper gets the last lane of the lower."""
    group = size.literal_value
    order = [lane - lane % group - 1 if lane & group else lane for lane in range(vector.lanes)]
    return vector, lambda builder, value, _size: shuffle(builder, value, order)


@primitive
def join(first: Vector, *_others: Vector) -> Any:
    """Four vectors end to end."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> ir.Value:
        return concatenate(builder, concatenate(builder, a, b), concatenate(builder, c, d))

    return Vector(first.element, 4 * first.lanes), emit


@primitive
def quarter(vector: Vector, which: Any) -> Any:
    """One of the four vectors that were joined."""
    size = vector.lanes // 4
    order = range(which.literal_value * size, (which.literal_value + 1) * size)
    return Vector(vector.element, size), lambda builder, value, _which: shuffle(builder, value, order)


def _reduce_quarters(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    while (half := value.type.count // 8) > 0:
        lower = [lane for lane in range(value.type.count) if not lane & half]
        value = combine(builder, shuffle(builder, value, lower), shuffle(builder, value, (i + half for i in lower)))
    return value


@primitive
def quarter_maxima(vector: Vector) -> Any:
    return Vector(vector.element, 4), lambda builder, value: _reduce_quarters(builder, value, emit_maximum)


@primitive
def quarter_sums(vector: Vector) -> Any:
    return Vector(vector.element, 4), lambda builder, value: _reduce_quarters(builder, value, ir.IRBuilder.fadd)


@primitive
def stretch(vector: Vector, times: Any) -> Any:
    """Each lane repeated `times` times."""
    order = [lane for lane in range(vector.lanes) for _ in range(times.literal_value)]
    return Vector(vector.element, len(order)), lambda builder, value, _times: shuffle(builder, value, order)
