"""The primitives of the formulas, in Triton."""

from typing import Any

import triton
import triton.language as tl

from ..rules import Dialect


@triton.jit
def _where(condition: Any, a: Any, b: Any) -> Any:
    return tl.where(condition, a, b)


@triton.jit
def _sqrt(a: Any) -> Any:
    return tl.sqrt(a)


@triton.jit
def _exp(a: Any) -> Any:
    return tl.exp(a)


@triton.jit
def _load(buffer: Any, index: Any) -> Any:
    return tl.load(buffer + index).to(tl.float64)


@triton.jit
def _store(buffer: Any, index: Any, value: Any) -> None:
    tl.store(buffer + index, value)


@triton.jit
def _cast(a: Any, real: Any) -> Any:
    return a.to(real)


@triton.jit
def _to_int32(a: Any) -> Any:
    return a.to(tl.int32)


@triton.jit
def _to_bits(a: Any) -> Any:
    return a.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(bits: Any) -> Any:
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
        "tl": tl,  # the interpreter looks for it among a function's globals
    },
    triton.jit,
    tl.constexpr,
)
