"""The primitives of the formulas, in Triton."""

import zlib
from typing import TypeAlias

import triton
import triton.language as tl

from ..formulas import records
from ..formulas.dialect import Dialect
from ..rules import rule

# Triton evaluates the annotations in a function's source, and allows only its own types there.
Value: TypeAlias = tl.tensor  # noqa: UP040

# Triton's cache does not notice that a record's fields have moved, so each kernel is given this.
_RECORDS = [
    value._fields
    for module in (records, rule)
    for value in vars(module).values()
    if hasattr(value, "_fields")
]
LAYOUT = zlib.crc32(repr(_RECORDS).encode())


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
def _magnitude(a: Value) -> Value:
    return tl.abs(a)


@triton.jit
def _load(buffer: Value, start: Value, count: tl.constexpr) -> Value:
    values = ()  # type: Value
    for i in tl.static_range(count):
        values = values + (tl.load(buffer + start + i).to(tl.float64),)  # noqa: RUF005
    return values


@triton.jit
def _store(buffer: Value, start: Value, values: Value, condition: Value) -> None:
    for i in tl.static_range(len(values)):
        tl.store(buffer + start + i, values[i], mask=condition)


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


@triton.jit
def _block_max(a: Value) -> Value:
    return tl.max(a, 1, keep_dims=True)


translate = Dialect(
    {
        "where": _where,
        "sqrt": _sqrt,
        "exp": _exp,
        "magnitude": _magnitude,
        "load": _load,
        "store": _store,
        "cast": _cast,
        "to_int32": _to_int32,
        "to_bits": _to_bits,
        "from_bits": _from_bits,
        "block_max": _block_max,
        **dict.fromkeys(("Buffer", "Formula", "Value"), Value),
        "tl": tl,  # the interpreter looks for it among a function's globals
    },
    triton.jit,
    # The interpreter cannot compute with a constexpr on the left of a tensor.
    (lambda number: number) if triton.knobs.runtime.interpret else tl.constexpr,
)
