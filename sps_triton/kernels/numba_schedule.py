"""Hands each chunk of a pass to exactly one thread.

A thread starts on its own stretch of the chunks, the same at every step, which keeps them in its cache and
on its memory node. Then it helps the others, whose chunks may be larger or whose cores may be busy.
"""

import numpy as np
from numba import types
from numba.extending import intrinsic

from ..formulas.primitives import Value
from .numba_dialect import inline

# Counters this many int64 apart share no cache line.
_SPACING = 16


@intrinsic
def _count_up(context: Value, counters: Value, index: Value) -> Value:
    """Add one to a counter atomically, and return what it was."""

    def build(context: Value, builder: Value, signature: Value, arguments: Value) -> Value:
        first = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        one = context.get_constant(types.int64, 1)
        return builder.atomic_rmw("add", builder.gep(first, [arguments[1]]), one, "monotonic")

    return types.int64(counters, types.int64), build


@inline
def new_schedule(threads: Value) -> Value:
    """How many chunks of each thread's stretch have been claimed."""
    return np.zeros(threads * _SPACING, np.int64)


@inline
def claim(schedule: Value, thread: Value, programs: Value) -> Value:
    """The next chunk for `thread`, or -1 if all have been claimed."""
    threads = len(schedule) // _SPACING
    for turn in range(threads):
        owner = (np.int64(thread) + turn) % threads
        first, end = programs * owner // threads, programs * (owner + 1) // threads
        program = first + _count_up(schedule, owner * _SPACING)
        if program < end:
            return program
    return -1
