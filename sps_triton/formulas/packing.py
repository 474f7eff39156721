"""8-bit state: each value is a small float, and each block of them shares one byte of exponent, its scale.

The first tensor of a state has a sign, 2 bits of exponent and 5 of mantissa. The second is a mean of squares,
which can span many orders within a block: it has no sign, 5 bits and 3. Both have subnormals. So every packed
value is a bfloat16 number, and packing the same blocks again changes none: checkpoints rely on both.
"""

from .primitives import Value, block_max, from_bits, to_bits
from .rounding import scramble
from .scalars import maximum, minimum

BLOCK = 32

NEAREST = 0x8000
"""The noise that rounds to the nearest value."""


def _layout(slot: Value) -> Value:
    """The largest code without its sign, and the bits of its mantissa, for tensor 0 or 1 of a state."""
    return 0x7F + 0x80 * slot, 5 - 2 * slot


def noise_at(index: Value) -> Value:
    """16 bits that the rounding of the weight does not use."""
    return (scramble(index) >> 16) & 0xFFFF


def unpack(code: Value, scale: Value, slot: Value) -> Value:
    """The fp32 value of a code. Both are bytes, in wider integers."""
    top, mantissa = _layout(slot)
    lifted = ((code & top) << (23 - mantissa)) + (scale << 23)
    size = minimum(lifted, to_bits(2 * (from_bits(lifted) - from_bits(scale << 23))))
    return from_bits(size | ((code & (0xFF - top)) << 24))


def pack(value: Value, noise: Value, slot: Value) -> Value:
    """The codes of whole blocks, rounded by 16 bits of noise, and each block's scale."""
    top, mantissa = _layout(slot)
    bits = to_bits(value)
    size = bits & 0x7FFFFFFF
    # The largest must fit even if it is rounded up, and the smallest must not be subnormal in fp32.
    exponent = (block_max(size) + (0x7FFFFF >> mantissa)) >> 23
    scale = maximum(exponent - (top >> mantissa), mantissa)
    # Subnormals are lifted into the binade below the normal ones, where the same shift rounds them.
    lifted = maximum(size, to_bits(0.5 * from_bits(size) + from_bits(scale << 23)))
    code = (lifted - (scale << 23) + (noise << (7 - mantissa))) >> (23 - mantissa)
    return code | ((bits >> 24) & (0xFF - top)), scale
