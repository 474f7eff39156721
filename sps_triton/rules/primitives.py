"""What a formula may call besides operators, here for Python numbers and torch tensors.

A formula branches only on flags that are fixed when it is compiled; for values it uses `where`. Triton
rounds a literal to fp32 unless arithmetic joins it to a float64, so `where` and comparisons take exact
literals only.
"""

import math
from typing import Any, TypeAlias

import torch

Value: TypeAlias = Any
"""A number or a block of numbers, in whichever form the backend holds it."""

Buffer: TypeAlias = Any
"""A vector of scalars: a list, a tensor, an array or a pointer."""


def where(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, a, b)
    return a if condition else b


def sqrt(a: Value) -> Value:
    return a.sqrt() if isinstance(a, torch.Tensor) else math.sqrt(a)


def exp(a: Value) -> Value:
    return a.exp() if isinstance(a, torch.Tensor) else math.exp(a)


def load(buffer: Buffer, index: Value) -> Value:
    """One entry, as a float64 that a later `store` does not change."""
    value = buffer[index]
    return value.to(torch.float64, copy=True) if isinstance(value, torch.Tensor) else value


def store(buffer: Buffer, index: Value, value: Value) -> None:
    buffer[index] = value


def cast(a: Value, real: Any) -> Value:
    """`a` in the floating-point type `real`."""
    return a.to(real) if isinstance(a, torch.Tensor) else a


def to_int32(a: Value) -> Value:
    return a.to(torch.int32) if isinstance(a, torch.Tensor) else int(a)


def to_bits(a: Value) -> Value:
    """The bits of `a` as an fp32 number."""
    return a.float().view(torch.int32)


def from_bits(bits: Value) -> Value:
    return bits.view(torch.float32)
