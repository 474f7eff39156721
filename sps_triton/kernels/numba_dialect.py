"""The primitives of the formulas in Numba, for numbers and for blocks."""

import math
from functools import partial

import numpy as np
from numba.extending import overload, register_jitable
from numba.np.unsafe.ndarray import to_fixed_tuple

from ..formulas.dialect import Dialect
from ..formulas.primitives import Value, cast, from_bits, load, where
from .numba_lanes import Lanes, as_block, largest, reinterpret, select

# Without error_model each division checks for zero.
_OPTIONS = {"error_model": "numpy", "forceinline": True}
inline = register_jitable(**_OPTIONS)
_overload = partial(overload, jit_options=_OPTIONS, strict=False)


@_overload(load, prefer_literal=True)
def _load(buffer: Value, start: Value, count: Value) -> Value:
    length = count.literal_value  # a tuple's length is part of its type
    return lambda buffer, start, count: to_fixed_tuple(buffer[start:], length)


@_overload(where)
def _where(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, Lanes):
        return lambda condition, a, b: select(condition, a, b)
    return lambda condition, a, b: a if condition else b


@_overload(cast)
def _cast(a: Value, real: Value) -> Value:
    return (lambda a, real: as_block(a, real)) if isinstance(a, Lanes) else lambda a, real: real(a)


@_overload(from_bits)
def _from_bits(bits: Value) -> Value:
    if isinstance(bits, Lanes):
        return lambda bits: reinterpret(bits, np.float32)
    return lambda bits: np.int32(bits).view(np.float32)


translate = Dialect(
    {
        "where": where,
        "sqrt": math.sqrt,
        "exp": math.exp,
        "magnitude": abs,
        "load": load,
        "cast": cast,
        "to_int32": int,
        "to_bits": inline(lambda a: reinterpret(as_block(a, np.float32), np.int32)),
        "from_bits": from_bits,
        "block_max": largest,
    },
    inline,
)
