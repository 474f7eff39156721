"""Small functions of values that are built from the primitives, and so are the same in every dialect."""

from .primitives import Value, where


def minimum(a: Value, b: Value) -> Value:
    return where(b < a, b, a)


def maximum(a: Value, b: Value) -> Value:
    return where(b > a, b, a)


def magnitude(a: Value) -> Value:
    return where(a < 0, -a, a)


def ratio(a: Value, b: Value) -> Value:
    """a / b, and 0 where b is 0."""
    return where(b != 0, a / where(b != 0, b, 1.0), 0.0)


def finite(a: Value) -> Value:
    return a * 0.0 == 0
