"""The reduce and the update for CPUs: vectorised loops over the table, one chunk at a time on each thread."""

import hashlib
import math
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, register_jitable

from ..rules import Dialect, elementwise, rounding
from ..rules.slots import PARTIAL_WIDTH
from ..rules.step_size import STEP
from .table import COPIES, D_ADDRESS, GROUP, ROW_WIDTH, SEED, SIZE, V_ADDRESS, X_ADDRESS, Signature, storage

# bf16 has no Numba type, so it is held as its bits.
_TYPES: dict[torch.dtype, Any] = {
    torch.bfloat16: np.uint16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}

# Terms are added in fp32 this many at a time, and those sums in float64.
SPAN = 4096

_SOURCES = [*sorted(Path(elementwise.__file__).parent.glob("*.py")), Path(__file__).with_name("table.py")]


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), build


# Without error_model a division checks for zero, and that branch stops vectorisation.
_inline = register_jitable(error_model="numpy", forceinline=True)


@_inline
def _to_bits(a: Any) -> Any:
    return np.float32(a).view(np.int32)


@_inline
def _from_bits(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


@_inline
def _store(buffer: Any, index: Any, value: Any) -> None:
    buffer[index] = value


translate = Dialect(
    {
        "where": _inline(lambda condition, a, b: a if condition else b),
        "sqrt": math.sqrt,
        "exp": math.exp,
        "load": _inline(lambda buffer, index: buffer[index]),
        "store": _store,
        "cast": _inline(lambda a, real: real(a)),
        "to_int32": np.int32,
        "to_bits": _to_bits,
        "from_bits": _from_bits,
    },
    _inline,
)
gradient_coefficients = translate(elementwise.gradient_coefficients)
update_coefficients = translate(elementwise.update_coefficients)
precondition = translate(elementwise.precondition)
measure = translate(elementwise.measure)
weigh = translate(elementwise.weigh)
advance = translate(elementwise.advance)
narrow = translate(elementwise.narrow)
noise_key = translate(rounding.noise_key)


@_inline
def _read(array: Any, i: Any) -> Any:
    element = array[i]
    if isinstance(element, np.uint16):
        return _from_bits(element << 16)
    return element


@_inline
def _write(array: Any, i: Any, value: Any) -> None:
    """Store a value that is already rounded."""
    if isinstance(array[i], np.uint16):
        array[i] = _to_bits(value) >> 16
    else:
        array[i] = value


@_inline
def _view(address: Any, start: Any, count: Any, dtype: Any) -> Any:
    return numba.carray(_pointer(address), start + count, dtype)[start:]


@cache
def compile_passes(signature: Signature) -> tuple[Any, Any]:
    """The reduce and the update for one signature."""
    x_type, g_type, state_type, real = (
        _TYPES[dtype] for dtype in (signature.x, signature.g, signature.state, signature.real)
    )
    x_storage, state_storage = storage(signature.x), storage(signature.state)
    momentum, adaptive, reads_d = signature.momentum, signature.adaptive, signature.inner

    def reduce(
        work: Any, rows: Any, gradients: Any, settings: Any, tracker: Any, partials: Any, chunk: int
    ) -> None:
        for program in numba.prange(len(work)):
            tensor = work[program, 0]
            row = rows[tensor * ROW_WIDTH :]
            start = work[program, 1] * chunk
            stop = min(start + chunk, row[SIZE])
            coefficients = gradient_coefficients(settings, row[GROUP], tracker[STEP] + 1, real)
            norm = inner = squares = 0.0
            for first in range(start, stop, SPAN):
                count = min(SPAN, stop - first)
                gs = _view(gradients[tensor], first, count, g_type)
                ds = _view(row[D_ADDRESS], first, count, state_type)
                vs = _view(row[V_ADDRESS], first, count, state_type)
                a = b = c = real(0)
                for i in range(count):
                    d = real(_read(ds, i)) if reads_d else real(0)
                    v = real(_read(vs, i)) if adaptive else real(0)
                    terms = measure(real(_read(gs, i)), d, v, coefficients, adaptive)
                    a += terms[0]
                    b += terms[1]
                    c += terms[2]
                norm += a
                inner += b
                squares += c
            weighed = weigh(norm, inner, squares, stop - start, row[COPIES], settings, row[GROUP])
            for column in range(PARTIAL_WIDTH):
                partials[program, column] = weighed[column]

    def update(work: Any, rows: Any, gradients: Any, settings: Any, tracker: Any, chunk: int) -> None:
        t = tracker[STEP]
        for program in numba.prange(len(work)):
            tensor = work[program, 0]
            row = rows[tensor * ROW_WIDTH :]
            start = work[program, 1] * chunk
            count = min(chunk, row[SIZE] - start)
            xs = _view(row[X_ADDRESS], start, count, x_type)
            gs = _view(gradients[tensor], start, count, g_type)
            ds = _view(row[D_ADDRESS], start, count, state_type)
            vs = _view(row[V_ADDRESS], start, count, state_type)
            gradient = gradient_coefficients(settings, row[GROUP], t, real)
            step = update_coefficients(settings, tracker, row[GROUP], t, real)
            key = noise_key(t, row[SEED]) + start
            for i in range(count):
                d = real(_read(ds, i)) if momentum else real(0)
                v = real(_read(vs, i)) if adaptive else real(0)
                _, direction, v = precondition(real(_read(gs, i)), v, gradient, adaptive)
                x, d = advance(real(_read(xs, i)), d, direction, step, momentum)
                results = narrow(x, d, v, key + i, x_storage, state_storage)
                _write(xs, i, results[0])
                if momentum:
                    _write(ds, i, results[1])
                if adaptive:
                    _write(vs, i, results[2])

    # Numba's cache does not notice edits to other files, and processes that compile different variants
    # under one name at the same time can be left with each other's code. So each variant has its own name.
    variant = repr((signature, get_host_cpu_features())).encode() + b"".join(map(Path.read_bytes, _SOURCES))
    for loop in (reduce, update):
        loop.__qualname__ = f"{loop.__name__}_{hashlib.sha256(variant).hexdigest()[:16]}"
    options = {"parallel": True, "nogil": True, "cache": True, "error_model": "numpy"}
    # Only the sums may be reordered; NaN and infinity keep their meaning.
    return numba.njit(reduce, fastmath={"reassoc"}, **options), numba.njit(update, **options)
