"""The primitives of the formulas in Numba, and its access to raw memory."""

import math

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable
from numba.np.unsafe.ndarray import to_fixed_tuple

from ..formulas.dialect import Dialect
from ..formulas.primitives import Value, load
from .numba_words import to_float32, to_word

PAGE = 4096

# Without error_model a division checks for zero, and that branch stops vectorisation.
inline = register_jitable(error_model="numpy", forceinline=True)


@inline
def _to_bits(a: Value) -> Value:
    return np.float32(a).view(np.int32)


@overload(load, prefer_literal=True, strict=False)
def _load(buffer: Value, start: Value, count: Value) -> Value:
    length = count.literal_value  # a tuple's length is part of its type
    return lambda buffer, start, count: to_fixed_tuple(buffer[start:], length)


translate = Dialect(
    {
        "where": inline(lambda condition, a, b: a if condition else b),
        "sqrt": math.sqrt,
        "exp": math.exp,
        "magnitude": abs,
        "load": load,
        "cast": inline(lambda a, real: real(a)),
        "to_int32": to_word,
        "to_bits": _to_bits,
        "from_bits": to_float32,
    },
    inline,
)


@intrinsic
def _pointer(context: Value, address: Value) -> Value:
    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), build


@intrinsic
def _prefetch(context: Value, address: Value) -> Value:
    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        # For reading, into the second-level cache, as data.
        operands = [pointer, *map(cgutils.int32_t, (0, 2, 1))]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), operands)
        return context.get_dummy_value()

    return types.void(types.int64), build


@inline
def stream(address: Value, start: Value, count: Value, dtype: Value) -> Value:
    """A view of `count` elements from `start`, for a loop that will go on to as many after them."""
    array = numba.carray(_pointer(address), start + count, dtype)[start:]
    # A CPU fetches ahead only within a page, so each of the next pages is touched. A prefetch cannot fault.
    end = address + (start + count) * array.itemsize
    for page in range(end, end + count * array.itemsize, PAGE):
        _prefetch(page)
    return array


@inline
def read(array: Value, i: Value) -> Value:
    """One element. bf16 has no Numba type, so it is held as uint16."""
    element = array[i]
    if isinstance(element, np.uint16):
        return to_float32(element << 16)
    return element


@inline
def write(array: Value, i: Value, value: Value) -> None:
    """Store a value that is already rounded."""
    if isinstance(array[i], np.uint16):
        array[i] = _to_bits(value) >> 16
    else:
        array[i] = value
