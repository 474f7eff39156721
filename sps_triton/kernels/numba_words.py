"""A Numba integer whose arithmetic wraps at 32 bits, as Triton's and torch's int32 do.

Numba widens the result of every operation on its own integers to 64 bits. The rounding's hash would then
fill half as many lanes, with a multiplication that AVX2 and NEON do not have.
"""

import operator

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from ..formulas.primitives import Value


class _Word(types.Type):
    pass


WORD = _Word("sps_triton.word")
register_model(_Word)(lambda manager, kind: models.PrimitiveModel(manager, kind, ir.IntType(32)))


def _low_bits(context: Value, builder: Value, signature: Value, arguments: Value) -> list[Value]:
    pairs = zip(arguments, signature.args, strict=True)
    return [
        value if kind == WORD else context.cast(builder, value, kind, types.int32) for value, kind in pairs
    ]


@intrinsic
def to_word(context: Value, number: Value) -> Value:
    return WORD(number), lambda *call: _low_bits(*call)[0]


@intrinsic
def to_float32(context: Value, bits: Value) -> Value:
    """The number that has the low 32 of these bits."""

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return builder.bitcast(*_low_bits(context, builder, signature, arguments), ir.FloatType())

    return types.float32(bits), build


def _define(operation: Value, instruction: Value) -> None:
    @intrinsic
    def apply(context: Value, a: Value, b: Value) -> Value:
        def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
            return instruction(builder, *_low_bits(context, builder, signature, arguments))

        return WORD(a, b), build

    @overload(operation, jit_options={"forceinline": True})
    def choose(a: Value, b: Value) -> Value:
        def on_words(a: Value, b: Value) -> Value:
            return apply(a, b)

        return on_words if WORD in (a, b) else None


_define(operator.add, ir.IRBuilder.add)
_define(operator.mul, ir.IRBuilder.mul)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.xor, ir.IRBuilder.xor)
_define(operator.rshift, ir.IRBuilder.ashr)
