"""What a formula may call besides operators, here for Python numbers and torch tensors.

A formula branches only on flags that are fixed when it is compiled; for values it uses `where`. Triton
rounds a literal to fp32 unless arithmetic joins it to a float64, so `where` and comparisons take exact
literals only.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

type Value = Any
"""A number, a block of numbers or a tuple of them, in whichever form the backend holds it."""

type Buffer = Any
"""A vector of scalars: a list, a tensor, an array or a pointer."""

type Formula = Callable[..., Value]


def where(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, a, b)
    return a if condition else b


def sqrt(a: Value) -> Value:
    return a.sqrt() if isinstance(a, torch.Tensor) else math.sqrt(a)


def exp(a: Value) -> Value:
    return a.exp() if isinstance(a, torch.Tensor) else math.exp(a)


magnitude: Formula = abs


def load(buffer: Buffer, start: Value, count: Value) -> Value:
    """`count` entries, as a tuple of float64 numbers that a later `store` does not change."""
    values = buffer[start : start + count]
    return values.to(torch.float64, copy=True).unbind() if isinstance(values, torch.Tensor) else values


def store(buffer: Buffer, start: Value, values: Value, condition: Value) -> None:
    """Write a tuple of numbers, if `condition` holds."""
    if isinstance(buffer, torch.Tensor):
        for i, value in enumerate(values, start):
            buffer[i] = where(condition, value, buffer[i])
    elif condition:
        buffer[start : start + len(values)] = values


def cast(a: Value, real: Value) -> Value:
    """`a` in the floating-point type `real`."""
    return a.to(real) if isinstance(a, torch.Tensor) else a


def to_int32(a: Value) -> Value:
    return a.to(torch.int32) if isinstance(a, torch.Tensor) else int(a)


def to_bits(a: Value) -> Value:
    """The bits of `a` as an fp32 number."""
    return a.float().view(torch.int32)


def from_bits(bits: Value) -> Value:
    return bits.view(torch.float32)


def block_max(a: Value) -> Value:
    """The largest integer of each block of 8-bit state, which is a row of `a`."""
    return a.amax(1, keepdim=True)
