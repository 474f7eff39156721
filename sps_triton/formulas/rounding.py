"""Stochastic rounding to 16 bits, with noise that depends only on the step and the element.

Replicas, resumed runs and all backends therefore draw the same bits. Only the low 32 bits of an integer
count here, whatever width the backend gives it.
"""

from .primitives import Value, from_bits, magnitude, to_bits, to_int32, where

# How a tensor is stored.
WIDE, BFLOAT16, FLOAT16 = range(3)

SMALLEST_NORMAL_FLOAT16 = 2.0**-14


def scramble(h: Value) -> Value:
    """A 32-bit integer hash: two multiplications, where a Philox draw takes forty."""
    h = (h ^ ((h >> 16) & 0xFFFF)) * 0x21F0AAAD
    h = (h ^ ((h >> 15) & 0x1FFFF)) * 0x735A2D97
    return h ^ ((h >> 15) & 0x1FFFF)


def noise_key(t: Value, seed: Value) -> Value:
    """What to add to an element's index before it is scrambled, for step `t` of one tensor."""
    return scramble(scramble(to_int32(t)) + seed) & 0x7FFFFFFF


def round_stochastically(value: Value, noise: Value, storage: Value) -> Value:
    """The neighbour above or below in the storage type, so that the expected result is `value`."""
    rounded = value
    if storage == BFLOAT16:
        rounded = from_bits((to_bits(value) + (noise & 0xFFFF)) & -0x10000)
    if storage == FLOAT16:
        # Subnormals have the spacing of the first normal binade, so they are rounded there.
        shift = where(value < 0, -SMALLEST_NORMAL_FLOAT16, SMALLEST_NORMAL_FLOAT16)
        shift = where(magnitude(value) < SMALLEST_NORMAL_FLOAT16, shift, 0.0)
        rounded = from_bits((to_bits(value + shift) + (noise & 0x1FFF)) & -0x2000) - shift
    if storage != WIDE:
        # The noise can carry out of a NaN's mantissa.
        rounded = where(value == value, rounded, value)
    return rounded


def narrow(x: Value, d: Value, v: Value, index: Value, x_storage: Value, state_storage: Value) -> Value:
    """A weight and its state as their tensors can hold them. `index` includes the `noise_key`."""
    if x_storage != WIDE or state_storage != WIDE:
        noise = scramble(index)
        x = round_stochastically(x, noise, x_storage)
        d = round_stochastically(d, noise >> 16, state_storage)
        v = round_stochastically(v, noise >> 16, state_storage)
    return x, d, v
