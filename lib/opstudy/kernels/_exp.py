"""A vector exponential for softmax: x = n ln 2 + r, then a polynomial in r times a power of two."""

import math
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ._target import FUSES_MULTIPLY_ADD
from ._vector import Vector, call, constant, emit_maximum, llvm_name, primitive, retyped


@dataclass(frozen=True)
class _Format:
    bits: int
    fraction_bits: int
    exponent_bias: int
    ln2_parts: tuple[float, ...]
    polynomial: tuple[float, ...]  # near-minimax for exp on |r| <= ln(2)/2, highest power first


# Unless it is fused, n ln 2 is rounded before it is subtracted. A short first part keeps that product exact.
_LN2 = (math.log(2),) if FUSES_MULTIPLY_ADD else (0.693359375, math.log(2) - 0.693359375)
_FORMATS = {
    "bfloat16": _Format(32, 23, 127, (math.log(2),), (0.041513816, 0.16787498, 0.50003016, 0.9999668, 1.0)),
    "float32": _Format(32, 23, 127, _LN2, (0.008290286, 0.041898027, 0.16667637, 0.49999148, 0.9999997, 1.0)),
    "float64": _Format(
        64,
        52,
        1023,
        (0.6931471803691238, 1.9082149292705877e-10),
        (
            2.4991407062248444e-08,
            2.763106386377637e-07,
            2.755762695686147e-06,
            2.48014905579569e-05,
            0.00019841269436282635,
            0.0013888888946423205,
            0.008333333333550061,
            0.04166666666651758,
            0.16666666666666216,
            0.5000000000000012,
            1.0,
            1.0,
        ),
    ),
}
_HEADROOM_BITS = 64
EXP_SCALE = 2.0**_HEADROOM_BITS


@primitive
def scaled_exp(vector: Vector, out: Any = None) -> Any:
    """exp(x) * 2**64 for x <= 0. NaN stays NaN, and -inf gives an exact zero.

    Softmax cancels the factor. It keeps terms normal until then, so subnormal probabilities come out right.
    If the results go to a pointer `out` of bfloat16, a shorter polynomial is enough.
    """
    form = _FORMATS["bfloat16" if out and out.element == "bfloat16" else vector.element]
    bias = form.exponent_bias + _HEADROOM_BITS

    def emit(builder: ir.IRBuilder, x: ir.Value, *_out: ir.Value) -> ir.Value:
        def number(value: float) -> ir.Value:
            return constant(x.type, value)

        def multiply_add(*operands: ir.Value) -> ir.Value:
            return call(builder, f"llvm.fmuladd.{llvm_name(x.type)}", x.type, *operands)

        # At this bound the exponent field below is zero, so the power of two is 0.0.
        x = emit_maximum(builder, number(-bias * math.log(2)), x)
        # Adding this rounds to a whole number, and leaves n + bias in the lowest bits.
        rounder = number(1.5 * 2.0**form.fraction_bits + bias)
        rounded = multiply_add(x, number(1 / math.log(2)), rounder)
        n = builder.fsub(rounded, rounder)
        words = retyped(x, ir.IntType(form.bits))
        power = builder.shl(builder.bitcast(rounded, words), constant(words, form.fraction_bits))
        r = x
        for part in form.ln2_parts:
            r = multiply_add(n, number(-part), r)
        result = number(form.polynomial[0])
        for coefficient in form.polynomial[1:]:
            result = multiply_add(result, r, number(coefficient))
        return builder.fmul(result, builder.bitcast(power, x.type))

    return vector, emit
