"""The reduce and the update for CPUs: vectorised loops over the table, one chunk at a time on each thread."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features

from ..formulas import rounding
from ..formulas.primitives import Formula, Value
from ..formulas.records import PARTIAL_WIDTH
from . import chunks
from .numba_dialect import inline, read, stream, translate, write
from .numba_schedule import claim, new_schedule
from .table import COPIES, D_ADDRESS, GROUP, ROW_WIDTH, SEED, SIZE, V_ADDRESS, X_ADDRESS, Signature, storage

_TYPES: dict[torch.dtype, Value] = {
    torch.bfloat16: np.uint16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}

# The elements of one vector loop. Terms are added in fp32 within a span, and those sums in float64.
SPAN = 8192

before_reduce = translate(chunks.before_reduce)
before_update = translate(chunks.before_update)
weigh = translate(chunks.weigh)
narrow = translate(rounding.narrow)
noise_key = translate(rounding.noise_key)


@inline
def _locate(program: Value, work: Value, rows: Value, chunk: Value) -> Value:
    """A chunk's tensor, that tensor's row, and the chunk's ends."""
    tensor = work[program, 0]
    row = rows[tensor * ROW_WIDTH :]
    start = work[program, 1] * chunk
    return tensor, row, start, min(start + chunk, row[SIZE])


def _compile(loop: Formula, signature: Signature, **options: object) -> Formula:
    # Numba's cache does not notice edits to other files, and processes that compile different variants
    # under one name at the same time can be left with each other's code. So each variant has its own name.
    direction = signature.direction.update.__code__.co_filename
    folders = (Path(file).parent for file in (rounding.__file__, direction, __file__))
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    variant = Path(direction).name, replace(signature, direction=None), options  # type: ignore[arg-type]
    identity = repr((variant, get_host_cpu_features())).encode() + sources
    loop.__qualname__ = f"{loop.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"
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
        work: Value,
        rows: Value,
        chunk: int,
        threads: int,
        gradients: Value,
        settings: Value,
        tracker: Value,
        partials: Value,
    ) -> None:
        schedule = new_schedule(threads)
        for thread in numba.prange(threads):
            while True:
                program = claim(schedule, thread, len(work))
                if program < 0:
                    break
                tensor, row, start, stop = _locate(program, work, rows, chunk)
                factor, group, move, t = before_reduce(settings, tracker, row[GROUP], real)
                coefficients = prepare(group, move, t, real)
                norm = inner = squares = 0.0
                for first in range(start, stop, SPAN):
                    count = min(SPAN, stop - first)
                    gs = stream(gradients[tensor], first, count, g_type)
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
                    partials[program, column] = weighed[column]

    def update(
        work: Value, rows: Value, chunk: int, threads: int, gradients: Value, settings: Value, tracker: Value
    ) -> None:
        schedule = new_schedule(threads)
        for thread in numba.prange(threads):
            while True:
                program = claim(schedule, thread, len(work))
                if program < 0:
                    break
                tensor, row, start, stop = _locate(program, work, rows, chunk)
                factor, group, move, t = before_update(settings, tracker, row[GROUP], real)
                coefficients, key = prepare(group, move, t, real), noise_key(t, row[SEED])
                for first in range(start, stop if move.skip_run == 0 else start, SPAN):
                    count = min(SPAN, stop - first)
                    xs = stream(row[X_ADDRESS], first, count, x_type)
                    gs = stream(gradients[tensor], first, count, g_type)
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
