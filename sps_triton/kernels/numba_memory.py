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
from .numba_lanes import Lanes, call, convert, vector

TYPES: dict[torch.dtype, Value] = {
    torch.int8: np.uint8,
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}
_BFLOAT16, _FLOAT16 = types.uint16, types.int16
_WORDS, _FLOATS, _HALVES = vector(cgutils.int32_t), vector(ir.FloatType()), vector(ir.HalfType())

LINE, PAGE = 64, 4096
# A CPU fetches ahead only within a page. Asking for each line this far on, and for one line of a page that is
# farther, took a tenth off a step on an AMD EPYC.
NEAR, FAR = 2048, 8 * PAGE


def _held_as(stored: Value) -> Lanes:
    return Lanes({types.uint8: types.int32, types.float64: types.float64}.get(stored, types.float32))


def _place(
    context: Value, builder: Value, stored: Value, address: Value, first: Value, count: Value
) -> Value:
    """A block's type, pointers to it and to a spare one, whether it is cut short, and its bytes.

    A short block passes through the spare one. Few CPUs have masked accesses for narrow elements.
    """
    kind, size = vector(context.get_value_type(stored)), cgutils.intp_t(stored.bitwidth // 8)
    pointer = builder.inttoptr(builder.add(address, builder.mul(first, size)), kind.as_pointer())
    short = builder.icmp_signed("<", count, cgutils.intp_t(BLOCK))
    return kind, pointer, cgutils.alloca_once(builder, kind), short, builder.mul(count, size)


def _prefetch(builder: Value, pointer: Value, length: int) -> None:
    """For a loop that reads `length` bytes at `pointer` and goes on. It cannot fault."""

    def fetch(distance: int, nearness: int) -> None:
        ahead = builder.gep(pointer, [cgutils.int32_t(distance)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, *map(cgutils.int32_t, (0, nearness, 1)))

    for line in range(0, length, LINE):
        fetch(NEAR + line, 3)
    in_page = builder.and_(builder.ptrtoint(pointer, cgutils.intp_t), cgutils.intp_t(PAGE - 1))
    with builder.if_then(builder.icmp_unsigned("<", in_page, cgutils.intp_t(length)), likely=False):
        fetch(FAR, 2)


@intrinsic
def read(context: Value, address: Value, first: Value, count: Value, dtype: Value) -> Value:
    """`count` elements from `first`, and then zeros. Codes come as int32, and 16-bit floats as fp32."""
    stored = dtype.instance_type

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        kind, pointer, spare, short, length = _place(context, builder, stored, *arguments[:3])
        with builder.if_else(short) as (if_short, if_whole):
            with if_short:
                builder.store(kind(None), spare)
                cgutils.raw_memcpy(builder, spare, pointer, length, 1)
            with if_whole:
                _prefetch(builder, builder.bitcast(pointer, cgutils.voidptr_t), BLOCK * stored.bitwidth // 8)
        block = builder.load(builder.select(short, spare, pointer), align=1)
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
        kind, pointer, spare, short, length = _place(context, builder, stored, *arguments[:3])
        block = convert(context, builder, values, _held_as(stored), arguments[4])
        if stored == _FLOAT16:
            block = builder.bitcast(builder.fptrunc(block, _HALVES), kind)
        elif stored == _BFLOAT16:
            block = builder.trunc(builder.lshr(builder.bitcast(block, _WORDS), _WORDS([16] * BLOCK)), kind)
        elif stored == types.uint8:
            block = builder.trunc(block, kind)
        builder.store(block, builder.select(short, spare, pointer), align=1)
        with builder.if_then(short):
            cgutils.raw_memcpy(builder, pointer, spare, length, 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, dtype, values), build


@intrinsic
def bytes_at(context: Value, address: Value) -> Value:
    kind = types.CPointer(types.uint8)
    return kind(types.int64), lambda _, builder, __, values: builder.inttoptr(values[0], cgutils.voidptr_t)
