"""The reduce and the update for CPUs: vectorised loops over the table, one chunk at a time on each thread."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

from ..formulas import records, rounding
from ..formulas.primitives import Formula, Value
from ..formulas.records import PARTIAL_WIDTH
from . import chunks
from .numba_dialect import read, stream, translate, write
from .numba_schedule import claim, new_schedule
from .table import COPIES, D_ADDRESS, GROUP, ROW_WIDTH, SEED, SIZE, V_ADDRESS, X_ADDRESS, Signature, storage

_TYPES: dict[torch.dtype, Value] = {
    torch.bfloat16: np.uint16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}

# The elements of one vector loop. Terms are added in fp32 within a span, and those sums in float64.
SPAN = 8192

begin = translate(chunks.begin)
read_move = translate(records.read_move)
weigh = translate(chunks.weigh)
narrow = translate(rounding.narrow)
noise_key = translate(rounding.noise_key)


visit: Formula  # each compiled copy of `_walk` has its own


def _walk(
    work: Value, rows: Value, chunk: int, partials: Value, threads: int, gradients: Value, scalars: Value
) -> None:
    """Hand each chunk to `visit`, on one of the threads."""
    settings, tracker = scalars
    schedule = new_schedule(threads)
    for thread in numba.prange(threads):
        while True:
            program = claim(schedule, thread, len(work))
            if program < 0:
                break
            tensor, start = work[program, 0], work[program, 1] * chunk
            row = rows[tensor * ROW_WIDTH :]
            span = start, min(start + chunk, row[SIZE])
            visit(row, gradients[tensor], span, settings, tracker, partials[program])  # noqa: F821


def _compile(one_chunk: Formula, signature: Signature, **options: object) -> Formula:
    # As a global and not in a closure, which would enter the cache's key and differ in each process.
    jit = register_jitable(error_model="numpy", forceinline=True, fastmath=options.get("fastmath", False))
    loop = FunctionType(_walk.__code__, globals() | {"visit": jit(one_chunk)})
    # Numba's cache does not notice edits to other files, and processes that compile different variants
    # under one name at the same time can be left with each other's code. So each variant has its own name.
    direction = signature.direction.update.__code__.co_filename
    folders = (Path(file).parent for file in (rounding.__file__, direction, __file__))
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    variant = Path(direction).name, replace(signature, direction=None), options  # type: ignore[arg-type]
    identity = repr((variant, get_host_cpu_features())).encode() + sources
    loop.__qualname__ = f"{one_chunk.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"
    compiled = numba.njit(loop, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError):  # no folder can be written, as in a read-only container
        compiled.enable_caching()
    return compiled


@cache
def compile_passes(signature: Signature, *, parallel: bool) -> tuple[Formula, Formula]:
    """The reduce and the update for one signature. Unless `parallel`, they never touch a thread pool."""
    x_type, g_type, state_type, real = (
        _TYPES[dtype] for dtype in (signature.x, signature.g, signature.state, signature.real)
    )
    x_storage, state_storage = storage(signature.x), storage(signature.state)
    direction, (measured, kept) = signature.direction, signature.states
    prepare, terms, advance = map(translate, (direction.prepare, signature.terms, direction.update))

    def reduce(
        row: Value, gradient: int, span: Value, settings: Value, tracker: Value, partial: Value
    ) -> None:
        start, stop = span
        factor, coefficients, _ = begin(settings, tracker, row[GROUP], prepare, real, False)
        norm = inner = squares = 0.0
        for first in range(start, stop, SPAN):
            count = min(SPAN, stop - first)
            gs = stream(gradient, first, count, g_type)
            ds = stream(row[D_ADDRESS], first, count * (measured > 0), state_type)
            vs = stream(row[V_ADDRESS], first, count * (measured > 1), state_type)
            a = b = c = real(0)
            for i in range(count):
                g = real(read(gs, i)) * factor
                d = real(read(ds, i)) if measured > 0 else real(0)
                v = real(read(vs, i)) if measured > 1 else real(0)
                pair = terms(g, d, v, coefficients)
                a += pair[0]
                if measured > 0:
                    b += pair[1]
                c += g * g
            norm += a
            inner += b
            squares += c
        weighed = weigh(norm, inner, squares, stop - start, row[COPIES], settings, row[GROUP])
        for column in range(PARTIAL_WIDTH):
            partial[column] = weighed[column]

    def update(row: Value, gradient: int, span: Value, settings: Value, tracker: Value, _: Value) -> None:
        start, stop = span
        factor, coefficients, t = begin(settings, tracker, row[GROUP], prepare, real, True)
        key = noise_key(t, row[SEED])
        for first in range(start, stop if read_move(tracker).skip_run == 0 else start, SPAN):
            count = min(SPAN, stop - first)
            xs = stream(row[X_ADDRESS], first, count, x_type)
            gs = stream(gradient, first, count, g_type)
            ds = stream(row[D_ADDRESS], first, count * (kept > 0), state_type)
            vs = stream(row[V_ADDRESS], first, count * (kept > 1), state_type)
            for i in range(count):
                d = real(read(ds, i)) if kept > 0 else real(0)
                v = real(read(vs, i)) if kept > 1 else real(0)
                x, d, v = advance(real(read(xs, i)), real(read(gs, i)) * factor, d, v, coefficients)
                results = narrow(x, d, v, key + first + i, x_storage, state_storage)
                write(xs, i, results[0])
                if kept > 0:
                    write(ds, i, results[1])
                if kept > 1:
                    write(vs, i, results[2])

    # Only the sums may be reordered; NaN and infinity keep their meaning.
    return (
        _compile(reduce, signature, parallel=parallel, fastmath={"reassoc"}),
        _compile(update, signature, parallel=parallel),
    )
