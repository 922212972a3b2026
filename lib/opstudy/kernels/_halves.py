"""Conversions between float32 vectors and half-precision ones, which Numba has no type for."""

from typing import Any

from llvmlite import ir
from numba.core import types

from ._target import CONVERTS_FLOAT16
from ._vector import F32, I16, I32, Vector, concatenate, constant, primitive, retyped, shuffle

HALVES = ("bfloat16", "float16")


def working_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _widen_bfloat16(builder: ir.IRBuilder, half: ir.Value) -> ir.Value:
    words = retyped(half, I32)
    return builder.bitcast(builder.shl(builder.zext(half, words), constant(words, 16)), retyped(half, F32))


def _drop_bits(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    """Shift right, rounding to nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, constant(bits.type, count)), constant(bits.type, 1))
    rounded = builder.add(builder.add(bits, odd), constant(bits.type, (1 << (count - 1)) - 1))
    return builder.lshr(rounded, constant(bits.type, count))


def _narrow_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    words = retyped(value, I32)
    rounded = _drop_bits(builder, builder.bitcast(value, words), 16)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, constant(words, 0x7FC0), rounded), retyped(value, I16))


def _widen_float16(builder: ir.IRBuilder, half: ir.Value) -> ir.Value:
    words, floats = retyped(half, I32), retyped(half, F32)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(half, retyped(half, ir.HalfType())), floats)
    bits = builder.zext(half, words)
    sign = builder.shl(builder.and_(bits, constant(words, 0x8000)), constant(words, 16))
    magnitude = builder.shl(builder.and_(bits, constant(words, 0x7FFF)), constant(words, 13))
    finite = builder.bitcast(builder.fmul(builder.bitcast(magnitude, floats), constant(floats, 2.0**112)), words)
    is_finite = builder.icmp_unsigned("<", magnitude, constant(words, 0x7C00 << 13))
    magnitude = builder.select(is_finite, finite, builder.or_(magnitude, constant(words, 0x7F800000)))
    return builder.bitcast(builder.or_(sign, magnitude), floats)


def _narrow_float16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    words, floats, halves = retyped(value, I32), value.type, retyped(value, I16)
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, retyped(value, ir.HalfType())), halves)
    sign = builder.and_(builder.lshr(builder.bitcast(value, words), constant(words, 16)), constant(words, 0x8000))
    magnitude = builder.bitcast(builder.and_(builder.bitcast(value, words), constant(words, 0x7FFFFFFF)), floats)
    normal = _drop_bits(builder, builder.sub(builder.bitcast(magnitude, words), constant(words, 112 << 23)), 13)
    # Floats just above 0.5 are spaced as float16's subnormals are, so this sum rounds to one of them.
    subnormal = builder.bitcast(builder.fadd(magnitude, constant(floats, 0.5)), words)
    bits = builder.select(builder.fcmp_ordered("<", magnitude, constant(floats, 2.0**-14)), subnormal, normal)
    overflows = builder.fcmp_ordered(">=", magnitude, constant(floats, 2.0**16))
    bits = builder.or_(builder.select(overflows, constant(words, 0x7C00), bits), sign)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, constant(words, 0x7E00), bits), halves)


@primitive
def widen(vector: Vector) -> Any:
    """A half-precision vector as float32; any other unchanged."""
    if vector.element not in HALVES:
        return vector, lambda _builder, value: value
    return Vector("float32", vector.lanes), _widen_bfloat16 if vector.element == "bfloat16" else _widen_float16


@primitive
def widen_pairs(vector: Vector) -> Any:
    """The even lanes of a bfloat16 vector and then its odd ones, as float32, in half the instructions of `widen`."""

    def emit(builder: ir.IRBuilder, half: ir.Value) -> ir.Value:
        pairs = builder.bitcast(half, ir.VectorType(I32, vector.lanes // 2))
        even, odd = builder.shl(pairs, constant(pairs.type, 16)), builder.and_(pairs, constant(pairs.type, -1 << 16))
        return builder.bitcast(concatenate(builder, even, odd), retyped(half, F32))

    return Vector("float32", vector.lanes), emit


@primitive
def round_for(pointer: Any, vector: Vector) -> Any:
    """A vector rounded to the element that `pointer` holds."""
    if pointer.element not in HALVES:
        return vector, lambda _builder, _pointer, value: value
    narrow = _narrow_bfloat16 if pointer.element == "bfloat16" else _narrow_float16
    return Vector(pointer.element, vector.lanes), lambda builder, _pointer, value: narrow(builder, value)


@primitive
def normalised(pointer: Any, terms: Vector, _factors: Vector, pairs: Any = types.none) -> Any:
    """`round_for` of terms times factors, where neither has a sign, and a factor is NaN if its term is.

    To bfloat16 a tie rounds up, in a third of the instructions. Unless `pairs` is None, it undoes the order of
    `widen_pairs`.
    """

    def emit(builder: ir.IRBuilder, _pointer: ir.Value, terms: ir.Value, factors: ir.Value, *_: ir.Value) -> ir.Value:
        value, words = builder.fmul(terms, factors), retyped(terms, I32)
        if pointer.element != "bfloat16":
            return _narrow_float16(builder, value) if pointer.element == "float16" else value
        is_nan = builder.fcmp_unordered("uno", factors, factors)  # rounding could carry out of a NaN
        half_step = builder.select(is_nan, constant(words, 0), constant(words, 0x8000))
        bits = builder.add(builder.bitcast(value, words), half_step)
        lanes = words.count
        if pairs == types.none:
            return shuffle(builder, builder.bitcast(bits, ir.VectorType(I16, 2 * lanes)), range(1, 2 * lanes, 2))
        even, odd = shuffle(builder, bits, range(lanes // 2)), shuffle(builder, bits, range(lanes // 2, lanes))
        low, high = builder.lshr(even, constant(even.type, 16)), builder.and_(odd, constant(odd.type, -1 << 16))
        return builder.bitcast(builder.or_(low, high), retyped(terms, I16))

    return Vector(pointer.element, terms.lanes), emit
