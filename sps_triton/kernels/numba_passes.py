"""The reduce and the update for CPUs: loops over the table, by chunks for each thread and then by blocks."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FunctionType

import numba
from numba.core.codegen import get_host_cpu_features

from ..formulas import packing, records, rounding
from ..formulas.packing import BLOCK
from ..formulas.primitives import Formula, Value
from ..formulas.records import PARTIAL_WIDTH
from . import chunks
from .numba_dialect import inline, translate
from .numba_lanes import as_block, count_from, total
from .numba_memory import TYPES, bytes_at, read, write
from .numba_schedule import claim, new_schedule
from .table import (
    COPIES,
    D_ADDRESS,
    GROUP,
    ROW_WIDTH,
    SCALES_ADDRESS,
    SEED,
    SIZE,
    V_ADDRESS,
    X_ADDRESS,
    Signature,
    storage,
)

# Terms are added in fp32 over this many elements, and those sums in float64.
SPAN = 8192

begin, weigh, read_move = translate(chunks.begin), translate(chunks.weigh), translate(records.read_move)
narrow, noise_key = translate(rounding.narrow), translate(rounding.noise_key)
pack, unpack, noise_at = translate(packing.pack), translate(packing.unpack), translate(packing.noise_at)

visit: Formula  # each compiled copy of `_walk` has its own


def _walk(
    work: Value, rows: Value, chunk: int, partials: Value, threads: int, gradients: Value, scalars: Value
) -> None:
    """Hand each chunk to `visit`, on one of the threads."""
    schedule = new_schedule(threads)
    for thread in numba.prange(threads):
        while True:
            program = claim(schedule, thread, len(work))
            if program < 0:
                break
            tensor, start = work[program, 0], work[program, 1] * chunk
            row = rows[tensor * ROW_WIDTH :]
            stop = min(start + chunk, row[SIZE])
            arrays = row[X_ADDRESS], row[D_ADDRESS], row[V_ADDRESS], row[SCALES_ADDRESS], gradients[tensor]
            visit(row, arrays, (start, stop - stop % BLOCK, stop), scalars, partials[program])  # noqa: F821


def _compile(one_chunk: Formula, signature: Signature, parallel: bool) -> Formula:
    # As a global and not in a closure, which would enter the cache's key and differ in each process.
    loop = FunctionType(_walk.__code__, globals() | {"visit": inline(one_chunk)})
    # Numba's cache does not notice edits to other files, and processes that compile different variants
    # under one name at the same time can be left with each other's code. So each variant has its own name.
    direction = signature.direction.update.__code__.co_filename
    folders = (Path(file).parent for file in (rounding.__file__, direction, __file__))
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    options = replace(signature, direction=None)  # type: ignore[arg-type]
    variant = Path(direction).name, signature.states, options, parallel
    identity = repr((variant, get_host_cpu_features())).encode() + sources
    loop.__qualname__ = f"{one_chunk.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"
    compiled = numba.njit(loop, nogil=True, error_model="numpy", parallel=parallel)
    with suppress(RuntimeError):  # no folder can be written, as in a read-only container
        compiled.enable_caching()
    return compiled


@cache
def compile_passes(signature: Signature, *, parallel: bool) -> tuple[Formula, Formula]:
    """The reduce and the update for one signature. Unless `parallel`, they never touch a thread pool."""
    x_type, g_type, state_type, real = (
        TYPES[dtype] for dtype in (signature.x, signature.g, signature.state, signature.real)
    )
    x_storage, state_storage, packed = storage(signature.x), storage(signature.state), signature.packed
    direction, (measured, kept) = signature.direction, signature.states
    prepare, terms, advance = map(translate, (direction.prepare, signature.terms, direction.update))

    # `arrays` are the addresses of x, d, v, the scales and g. A block is its first element and its length.
    @inline
    def read_state(arrays: Value, first: int, count: int, slot: int) -> Value:
        values = read(arrays[D_ADDRESS + slot], first, count, state_type)
        if packed:
            scale = bytes_at(arrays[SCALES_ADDRESS])[first // BLOCK * kept + slot]
            return as_block(unpack(values, int(scale), slot), real)
        return as_block(values, real)

    @inline
    def write_state(arrays: Value, first: int, count: int, slot: int, values: Value, index: Value) -> None:
        if packed:
            codes, scale = pack(values, noise_at(index), slot)
            bytes_at(arrays[SCALES_ADDRESS])[first // BLOCK * kept + slot] = scale
            write(arrays[D_ADDRESS + slot], first, count, state_type, codes)
        else:
            write(arrays[D_ADDRESS + slot], first, count, state_type, values)

    @inline
    def measure(
        arrays: Value, first: int, count: int, factor: Value, coefficients: Value, sums: Value
    ) -> Value:
        g = as_block(read(arrays[-1], first, count, g_type), real) * factor
        d = read_state(arrays, first, count, 0) if measured > 0 else g
        v = read_state(arrays, first, count, 1) if measured > 1 else g
        norm, inner = terms(g, d, v, coefficients)
        return sums[0] + norm, sums[1] + inner if measured > 0 else sums[1], sums[2] + g * g

    @inline
    def step(arrays: Value, first: int, count: int, factor: Value, coefficients: Value, key: int) -> None:
        x = as_block(read(arrays[X_ADDRESS], first, count, x_type), real)
        g = as_block(read(arrays[-1], first, count, g_type), real) * factor
        d = read_state(arrays, first, count, 0) if kept > 0 else g
        v = read_state(arrays, first, count, 1) if kept > 1 else g
        x, d, v = advance(x, g, d, v, coefficients)
        index = count_from(key + first)
        x, d, v = narrow(x, d, v, index, x_storage, state_storage)
        write(arrays[X_ADDRESS], first, count, x_type, x)
        if kept > 0:
            write_state(arrays, first, count, 0, d, index)
        if kept > 1:
            write_state(arrays, first, count, 1, v, index)

    # Whole blocks have their own call, in which the handling of a short one folds away.
    def reduce(row: Value, arrays: Value, span: Value, scalars: Value, partial: Value) -> None:
        (start, whole, stop), (settings, tracker) = span, scalars
        factor, coefficients, _ = begin(settings, tracker, row[GROUP], prepare, real, False)
        norm = inner = squares = 0.0
        zero = as_block(0.0, real)
        for lead in range(start, stop, SPAN):
            sums = zero, zero, zero
            for first in range(lead, min(lead + SPAN, whole), BLOCK):
                sums = measure(arrays, first, BLOCK, factor, coefficients, sums)
            if whole < stop <= lead + SPAN:
                sums = measure(arrays, whole, stop - whole, factor, coefficients, sums)
            norm, inner, squares = norm + total(sums[0]), inner + total(sums[1]), squares + total(sums[2])
        weighed = weigh(norm, inner, squares, stop - start, row[COPIES], settings, row[GROUP])
        for column in range(PARTIAL_WIDTH):
            partial[column] = weighed[column]

    def update(row: Value, arrays: Value, span: Value, scalars: Value, _: Value) -> None:
        (start, whole, stop), (settings, tracker) = span, scalars
        if read_move(tracker).skip_run == 0:
            factor, coefficients, t = begin(settings, tracker, row[GROUP], prepare, real, True)
            key = noise_key(t, row[SEED])
            for first in range(start, whole, BLOCK):
                step(arrays, first, BLOCK, factor, coefficients, key)
            if whole < stop:
                step(arrays, whole, stop - whole, factor, coefficients, key)

    return _compile(reduce, signature, parallel), _compile(update, signature, parallel)
