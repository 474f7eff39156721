"""Reads and writes a block of an array, through its address.

An array's type is given as a NumPy type. Numba has no 16-bit float, so two integers stand for those.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..formulas.packing import BLOCK
from ..formulas.primitives import Value
from .numba_lanes import Lanes, call, convert, counting, spread, suffix, vector

TYPES: dict[torch.dtype, Value] = {
    torch.int8: np.uint8,
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}
_BFLOAT16, _FLOAT16 = types.uint16, types.int16
_WORDS, _FLOATS, _HALVES = vector(cgutils.int32_t), vector(ir.FloatType()), vector(ir.HalfType())

LINE = 64
# A CPU fetches ahead only within a page, so a read asks for the lines that are this far on.
AHEAD = 2048


def _held_as(stored: Value) -> Lanes:
    return Lanes({types.uint8: types.int32, types.float64: types.float64}.get(stored, types.float32))


def _place(
    context: Value, builder: Value, stored: Value, address: Value, first: Value, count: Value
) -> Value:
    """The type of a block in memory, a pointer to it, its alignment, and the mask of the first `count`."""
    element = context.get_value_type(stored)
    pointer = builder.gep(builder.inttoptr(address, element.as_pointer()), [first])
    mask = builder.icmp_signed("<", counting(), spread(builder, builder.trunc(count, cgutils.int32_t)))
    return vector(element), builder.bitcast(pointer, cgutils.voidptr_t), cgutils.int32_t(1), mask


@intrinsic
def read(context: Value, address: Value, first: Value, count: Value, dtype: Value) -> Value:
    """`count` elements from `first`, and then zeros. Codes come as int32, and 16-bit floats as fp32."""
    stored = dtype.instance_type

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        kind, pointer, *how = _place(context, builder, stored, *arguments[:3])
        for line in range(0, BLOCK * stored.bitwidth // 8, LINE):
            # For reading, into the second-level cache, as data. It cannot fault.
            ahead = builder.gep(pointer, [cgutils.int32_t(AHEAD + line)])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, *map(cgutils.int32_t, (0, 2, 1)))
        block = call(builder, f"llvm.masked.load.{suffix(kind)}.p0", kind, pointer, *how, kind(None))
        if stored == _FLOAT16:
            return builder.fpext(builder.bitcast(block, _HALVES), _FLOATS)
        if stored == _BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(block, _WORDS), _WORDS([16] * BLOCK)), _FLOATS)
        return builder.zext(block, _WORDS) if stored == types.uint8 else block

    return _held_as(stored)(types.int64, types.int64, types.int64, dtype), build


@intrinsic
def write(context: Value, address: Value, first: Value, count: Value, dtype: Value, values: Value) -> Value:
    """Store the first `count` of values that are already rounded."""
    stored = dtype.instance_type

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        kind, *how = _place(context, builder, stored, *arguments[:3])
        block = convert(context, builder, values, _held_as(stored), arguments[4])
        if stored == _FLOAT16:
            block = builder.bitcast(builder.fptrunc(block, _HALVES), kind)
        elif stored == _BFLOAT16:
            block = builder.trunc(builder.lshr(builder.bitcast(block, _WORDS), _WORDS([16] * BLOCK)), kind)
        elif stored == types.uint8:
            block = builder.trunc(block, kind)
        call(builder, f"llvm.masked.store.{suffix(kind)}.p0", ir.VoidType(), block, *how)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, dtype, values), build


@intrinsic
def bytes_at(context: Value, address: Value) -> Value:
    kind = types.CPointer(types.uint8)
    return kind(types.int64), lambda _, builder, __, values: builder.inttoptr(values[0], cgutils.voidptr_t)
