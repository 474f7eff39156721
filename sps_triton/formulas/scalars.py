"""Small functions of values that are built from the primitives, and so are the same in every dialect."""

from .primitives import Value, where


def minimum(a: Value, b: Value) -> Value:
    return where(b < a, b, a)


def maximum(a: Value, b: Value) -> Value:
    return where(b > a, b, a)


def ratio(a: Value, b: Value) -> Value:
    """a / b, and 0 where b is 0."""
    return where(b != 0, a / where(b != 0, b, 1.0), 0.0)


def finite(a: Value) -> Value:
    return a * 0.0 == 0


def follow(mean: Value, value: Value, t: Value, memory: Value) -> Value:
    """A running mean over about the last `memory` steps, of which `value` is the t-th."""
    return mean + (value - mean) / minimum(t, memory)
