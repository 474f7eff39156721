"""A Numba type for one block of elements, on which operators act as they do on Triton's blocks.

Left to itself, Numba widens each integer to 64 bits and each product with a literal to float64, has no 16-bit
float, and vectorises a loop only if it can prove that safe. Here a block is one LLVM vector, which the
compiler cuts to the CPU's registers. A number that meets a block takes the type of its elements.
"""

import math
import operator
from collections.abc import Callable
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

from ..formulas.packing import BLOCK
from ..formulas.primitives import Value


class Lanes(types.Type):
    def __init__(self, element: Value) -> None:
        self.element = element
        super().__init__(f"sps_triton.lanes({element})")

    def unify(self, context: Value, other: Value) -> Value:
        return widest(self, other) if isinstance(other, Lanes) else None


@register_model(Lanes)
def _model(manager: Value, kind: Lanes) -> Value:
    return models.PrimitiveModel(manager, kind, vector(manager[kind.element].get_value_type()))


def vector(element: Value) -> Value:
    return ir.VectorType(element, BLOCK)


def widest(*kinds: Value) -> Lanes | None:
    blocks = [kind for kind in kinds if isinstance(kind, Lanes)]
    return max(blocks, key=lambda kind: getattr(kind.element, "bitwidth", 1), default=None)


def call(builder: Value, name: str, result: Value, *operands: Value) -> Value:
    """One of LLVM's own functions."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def suffix(kind: Value) -> str:
    return f"v{BLOCK}{kind.element.intrinsic_name}"


def spread(builder: Value, number: Value) -> Value:
    one = builder.insert_element(vector(number.type)(None), number, cgutils.int32_t(0))
    return builder.shuffle_vector(one, one, vector(cgutils.int32_t)(None))


@lower_cast(Lanes, Lanes)
def convert(context: Value, builder: Value, source: Value, target: Lanes, value: Value) -> Value:
    """A number, or a block of floats, as a block of type `target`."""
    if not isinstance(source, Lanes):
        return spread(builder, context.cast(builder, value, source, target.element))
    if source == target:
        return value
    change = builder.fpext if target.element == types.float64 else builder.fptrunc
    return change(value, context.get_value_type(target))


def _define(operation: Value, on_floats: Value, on_integers: Value = None, result: Value = None) -> None:
    """Let a function of two operands take blocks. The others are called with a builder and those."""

    def typer(a: Value, b: Value) -> Value:
        return widest(a, b) and (result or widest(a, b))

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        kind: Value = widest(*signature.args)
        pairs = zip(signature.args, arguments, strict=True)
        operands = [convert(context, builder, source, kind, value) for source, value in pairs]
        return (on_floats if isinstance(kind.element, types.Float) else on_integers)(builder, *operands)

    type_callable(operation)(lambda context: typer)
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(operation, *kinds)(build)


def _compare(method: Value, sign: str) -> Value:
    return lambda builder, a, b: method(builder, sign, a, b)


def _define_on_floats(function: Value, build: Callable[[Value, Value], Value]) -> None:
    type_callable(function)(lambda context: lambda a: widest(a))
    lower_builtin(function, Lanes)(lambda context, builder, signature, arguments: build(builder, *arguments))


def _named(name: str) -> Callable[[Value, Value], Value]:
    return lambda builder, a: call(builder, f"llvm.{name}.{suffix(a.type)}", a.type, a)


_B = ir.IRBuilder
_ARITHMETIC = {
    "add": (_B.fadd, _B.add),
    "sub": (_B.fsub, _B.sub),
    "mul": (_B.fmul, _B.mul),
    "truediv": (_B.fdiv, None),
    "and": (None, _B.and_),
    "or": (None, _B.or_),
    "xor": (None, _B.xor),
    "lshift": (None, _B.shl),
    "rshift": (None, _B.ashr),
}
for _name, _form in product(_ARITHMETIC, ("__{}__", "__i{}__")):
    _define(getattr(operator, _form.format(_name)), *_ARITHMETIC[_name])
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _on_floats = _compare(_B.fcmp_unordered if _name == "ne" else _B.fcmp_ordered, _sign)
    _define(getattr(operator, _name), _on_floats, _compare(_B.icmp_signed, _sign), Lanes(types.boolean))
_define_on_floats(operator.neg, _B.fneg)
for _function, _name in ((abs, "fabs"), (math.sqrt, "sqrt"), (math.exp, "exp")):
    _define_on_floats(_function, _named(_name))


@intrinsic
def select(context: Value, condition: Value, a: Value, b: Value) -> Value:
    kind = widest(a, b) or Lanes(types.float32)

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        sides = (convert(context, builder, signature.args[i], kind, arguments[i]) for i in (1, 2))
        return builder.select(arguments[0], *sides)

    return kind(condition, a, b), build


@intrinsic
def as_block(context: Value, a: Value, element: Value) -> Value:
    """A number or a block, as a block of the NumPy type `element`."""
    kind = Lanes(element.instance_type)
    return kind(a, element), lambda context, builder, _, values: convert(context, builder, a, kind, values[0])


@intrinsic
def reinterpret(context: Value, a: Value, element: Value) -> Value:
    """The same bits, as a block of another type that is as wide."""
    kind = Lanes(element.instance_type)
    return kind(a, element), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(kind)
    )


@intrinsic
def count_from(context: Value, first: Value) -> Value:
    """The low 32 bits of `first` and of the numbers after it."""
    kind = Lanes(types.int32)

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        offsets = vector(cgutils.int32_t)(list(range(BLOCK)))
        return builder.add(convert(context, builder, first, kind, arguments[0]), offsets)

    return kind(first), build


@intrinsic
def largest(context: Value, a: Value) -> Value:
    """Of a block of integers."""

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return call(
            builder, f"llvm.vector.reduce.smax.{suffix(arguments[0].type)}", cgutils.int32_t, *arguments
        )

    return types.int32(a), build


@intrinsic
def total(context: Value, a: Value) -> Value:
    """Of a block of floats, by halves, and so in the same order on every CPU."""

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        (sums,) = arguments
        for level in range(1, BLOCK.bit_length()):
            partners = vector(cgutils.int32_t)([i ^ (BLOCK >> level) for i in range(BLOCK)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners))
        return builder.extract_element(sums, cgutils.int32_t(0))

    return a.element(a), build
