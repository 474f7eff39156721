"""The primitives of the formulas, in Triton."""

from typing import TypeAlias

import triton
import triton.language as tl

from ..rules import Dialect

# Triton evaluates the annotations in a function's source, and allows only its own types there.
Value: TypeAlias = tl.tensor


@triton.jit
def _where(condition: Value, a: Value, b: Value) -> Value:
    return tl.where(condition, a, b)


@triton.jit
def _sqrt(a: Value) -> Value:
    return tl.sqrt(a)


@triton.jit
def _exp(a: Value) -> Value:
    return tl.exp(a)


@triton.jit
def _load(buffer: Value, index: Value) -> Value:
    return tl.load(buffer + index).to(tl.float64)


@triton.jit
def _store(buffer: Value, index: Value, value: Value) -> None:
    tl.store(buffer + index, value)


@triton.jit
def _cast(a: Value, real: Value) -> Value:
    return a.to(real)


@triton.jit
def _to_int32(a: Value) -> Value:
    return a.to(tl.int32)


@triton.jit
def _to_bits(a: Value) -> Value:
    return a.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(bits: Value) -> Value:
    return bits.to(tl.float32, bitcast=True)


translate = Dialect(
    {
        "where": _where,
        "sqrt": _sqrt,
        "exp": _exp,
        "load": _load,
        "store": _store,
        "cast": _cast,
        "to_int32": _to_int32,
        "to_bits": _to_bits,
        "from_bits": _from_bits,
        **dict.fromkeys(("Any", "Buffer", "Value"), Value),
        "tl": tl,  # the interpreter looks for it among a function's globals
    },
    triton.jit,
    tl.constexpr,
)
