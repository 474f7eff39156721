"""The reduce and the update, each one launch over a whole table of tensors.

A program takes one chunk of one tensor. It moves the part that is aligned in all of the tensor's arrays
in unmasked blocks of 128-bit accesses, and the few elements before and after it in masked tiles.
Alignment is read off the addresses themselves, so the hint given to the compiler cannot be false.
"""

import triton
import triton.language as tl

from ..formulas import records, rounding
from . import chunks, table
from .triton_dialect import Value, translate

before_reduce = translate(chunks.before_reduce)
before_update = translate(chunks.before_update)
weigh = translate(chunks.weigh)
narrow = translate(rounding.narrow)
noise_key = translate(rounding.noise_key)

X_ADDRESS, D_ADDRESS, V_ADDRESS, SIZE, GROUP, COPIES, SEED, ROW_WIDTH = map(
    tl.constexpr, range(table.ROW_WIDTH + 1)
)
PARTIAL_WIDTH = tl.constexpr(records.PARTIAL_WIDTH)

# Each element of a masked tile has its own 64-bit addresses, so a wider one spills.
TILE = tl.constexpr(256)


@triton.jit
def _head(address: Value, DTYPE: tl.constexpr, VECTOR: tl.constexpr) -> Value:
    """How many elements come before the first one that starts a vector."""
    return -(address // (DTYPE.primitive_bitwidth // 8)) & (VECTOR - 1)


@triton.jit
def _split(size: Value, part: Value, chunk: Value, head: Value, aligned: Value, BLOCK: tl.constexpr) -> Value:
    """The program's elements: `before` from `start`, then `body` in whole blocks; `loose` are not in one."""
    # Chunks are shifted by the head, so that all but the first start on a vector.
    start = tl.minimum(tl.where(part == 0, 0, head + part * chunk), size)
    count = tl.minimum(head + (part + 1) * chunk, size) - start
    before = tl.minimum(tl.where(part == 0, head, 0), count)
    body = tl.where(aligned, (count - before) // BLOCK * BLOCK, 0)
    return start, before.to(tl.int32), body.to(tl.int32), (count - body).to(tl.int32)


@triton.jit
def _loose_tile(done: Value, before: Value, body: Value, loose: Value) -> Value:
    """The offsets and the mask of the next tile of elements around the body."""
    i = done + tl.arange(0, TILE)
    return tl.where(i < before, i, i + body), i < loose


@triton.jit
def _pointers(
    address: Value, start: Value, offsets: Value, DTYPE: tl.constexpr, VECTOR: tl.constexpr
) -> Value:
    base_ptr = (address + start * (DTYPE.primitive_bitwidth // 8)).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(base_ptr, VECTOR * DTYPE.primitive_bitwidth // 8) + offsets


@triton.jit
def _read(ptrs: Value, mask: Value, REAL: tl.constexpr) -> Value:
    if mask is None:  # noqa: SIM108
        values = tl.load(ptrs)
    else:
        values = tl.load(ptrs, mask=mask, other=0.0)
    return values.to(REAL)


@triton.jit
def _write(ptrs: Value, values: Value, mask: Value, DTYPE: tl.constexpr) -> None:
    if DTYPE.primitive_bitwidth == 16:
        values = values.to(tl.float32)  # they are rounded already, and this cast is exact
    tl.store(ptrs, values.to(DTYPE), mask=mask)


@triton.jit
def _measure_tile(
    addresses: Value,
    start: Value,
    offsets: Value,
    mask: Value,
    scalars: Value,
    TERMS: tl.constexpr,
    G: tl.constexpr,
    STATE: tl.constexpr,
    REAL: tl.constexpr,
    STATES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Value:
    g = _read(_pointers(addresses[0], start, offsets, G, VECTOR), mask, REAL)
    d = g
    v = g
    if STATES > 0:
        d = _read(_pointers(addresses[1], start, offsets, STATE, VECTOR), mask, REAL)
    if STATES > 1:
        v = _read(_pointers(addresses[2], start, offsets, STATE, VECTOR), mask, REAL)
    g *= scalars[0]
    norm, inner = TERMS(g, d, v, scalars[1])
    return norm, inner, g * g


@triton.jit
def _locate(
    program: Value,
    work_ptr: Value,
    rows_ptr: Value,
    gradients_ptr: Value,
    G: tl.constexpr,
    STATE: tl.constexpr,
    STATES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Value:
    """The program's row and chunk, the addresses of g, d and v, g's head, and whether d and v share it."""
    row = tl.load(work_ptr + 2 * program)
    part = tl.load(work_ptr + 2 * program + 1).to(tl.int64)
    row_ptr = rows_ptr + row * ROW_WIDTH
    addresses = (tl.load(gradients_ptr + row), tl.load(row_ptr + D_ADDRESS), tl.load(row_ptr + V_ADDRESS))
    head = _head(addresses[0], G, VECTOR)
    aligned = head >= 0
    if STATES > 0:
        aligned &= _head(addresses[1], STATE, VECTOR) == head
    if STATES > 1:
        aligned &= _head(addresses[2], STATE, VECTOR) == head
    return row_ptr, part, addresses, head, aligned


@triton.jit(do_not_specialize=["chunk"])
def reduce_kernel(
    work_ptr: Value,
    rows_ptr: Value,
    gradients_ptr: Value,
    settings_ptr: Value,
    tracker_ptr: Value,
    partials_ptr: Value,
    chunk: Value,
    TERMS: tl.constexpr,
    G: tl.constexpr,
    STATE: tl.constexpr,
    REAL: tl.constexpr,
    STATES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    PREPARE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Write one row of partial sums for each chunk. There are no atomics, so the result is repeatable."""
    row_ptr, part, addresses, head, aligned = _locate(
        tl.program_id(0), work_ptr, rows_ptr, gradients_ptr, G, STATE, STATES, VECTOR
    )
    start, before, body, loose = _split(tl.load(row_ptr + SIZE), part, chunk, head, aligned, BLOCK)
    group = tl.load(row_ptr + GROUP)
    factor, options, move, t = before_reduce(settings_ptr, tracker_ptr, group, REAL)
    scalars = (factor, PREPARE(options, move, t, REAL))

    norms = tl.zeros([BLOCK // VECTOR], REAL)
    inners = tl.zeros([BLOCK // VECTOR], REAL)
    squares = tl.zeros([BLOCK // VECTOR], REAL)
    done = 0
    while done < body:
        a, b, c = _measure_tile(
            addresses, start + before + done, tl.arange(0, BLOCK), None, scalars, TERMS,
            G, STATE, REAL, STATES, VECTOR,
        )  # fmt: skip
        # A vector lies in one thread, so folding it costs no traffic and saves registers.
        norms += tl.sum(tl.reshape(a, [BLOCK // VECTOR, VECTOR]), 1)
        inners += tl.sum(tl.reshape(b, [BLOCK // VECTOR, VECTOR]), 1)
        squares += tl.sum(tl.reshape(c, [BLOCK // VECTOR, VECTOR]), 1)
        done += BLOCK
    norm = tl.sum(norms)
    inner = tl.sum(inners)
    square = tl.sum(squares)

    if loose > 0:
        loose_norms = tl.zeros([TILE], REAL)
        loose_inners = tl.zeros([TILE], REAL)
        loose_squares = tl.zeros([TILE], REAL)
        done = 0
        while done < loose:
            offsets, mask = _loose_tile(done, before, body, loose)
            p, q, r = _measure_tile(
                addresses, start, offsets, mask, scalars, TERMS, G, STATE, REAL, STATES, 1
            )
            loose_norms += p
            loose_inners += q
            loose_squares += r
            done += TILE
        norm += tl.sum(loose_norms)
        inner += tl.sum(loose_inners)
        square += tl.sum(loose_squares)

    row = weigh(
        norm.to(tl.float64), inner.to(tl.float64), square.to(tl.float64), (body + loose).to(tl.float64),
        tl.load(row_ptr + COPIES).to(tl.float64), settings_ptr, group,
    )  # fmt: skip
    for column in tl.static_range(PARTIAL_WIDTH):
        tl.store(partials_ptr + tl.program_id(0) * PARTIAL_WIDTH + column, row[column])


@triton.jit
def _update_tile(
    x_address: Value,
    addresses: Value,
    start: Value,
    offsets: Value,
    mask: Value,
    scalars: Value,
    X: tl.constexpr,
    G: tl.constexpr,
    STATE: tl.constexpr,
    REAL: tl.constexpr,
    X_STORAGE: tl.constexpr,
    STATE_STORAGE: tl.constexpr,
    STATES: tl.constexpr,
    UPDATE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    x_ptrs = _pointers(x_address, start, offsets, X, VECTOR)
    d_ptrs = _pointers(addresses[1], start, offsets, STATE, VECTOR)
    v_ptrs = _pointers(addresses[2], start, offsets, STATE, VECTOR)
    g = _read(_pointers(addresses[0], start, offsets, G, VECTOR), mask, REAL)
    x = _read(x_ptrs, mask, REAL)
    d = g
    v = g
    if STATES > 0:
        d = _read(d_ptrs, mask, REAL)
    if STATES > 1:
        v = _read(v_ptrs, mask, REAL)

    x, d, v = UPDATE(x, g * scalars[0], d, v, scalars[1])
    x, d, v = narrow(x, d, v, (start + scalars[2]).to(tl.int32) + offsets, X_STORAGE, STATE_STORAGE)

    _write(x_ptrs, x, mask, X)
    if STATES > 0:
        _write(d_ptrs, d, mask, STATE)
    if STATES > 1:
        _write(v_ptrs, v, mask, STATE)


@triton.jit(do_not_specialize=["chunk"])
def update_kernel(
    work_ptr: Value,
    rows_ptr: Value,
    gradients_ptr: Value,
    settings_ptr: Value,
    tracker_ptr: Value,
    chunk: Value,
    X: tl.constexpr,
    G: tl.constexpr,
    STATE: tl.constexpr,
    REAL: tl.constexpr,
    X_STORAGE: tl.constexpr,
    STATE_STORAGE: tl.constexpr,
    STATES: tl.constexpr,
    UPDATE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    PREPARE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Apply the step size in the tracker in place, unless the step was skipped."""
    # Backwards, so that it starts with what the reduce has left in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row_ptr, part, addresses, head, aligned = _locate(
        program, work_ptr, rows_ptr, gradients_ptr, G, STATE, STATES, VECTOR
    )
    x_address = tl.load(row_ptr + X_ADDRESS)
    aligned &= _head(x_address, X, VECTOR) == head
    factor, options, move, t = before_update(settings_ptr, tracker_ptr, tl.load(row_ptr + GROUP), REAL)
    scalars = (factor, PREPARE(options, move, t, REAL), noise_key(t, tl.load(row_ptr + SEED).to(tl.int32)))
    size = tl.where(move.skip_run == 0, tl.load(row_ptr + SIZE), 0)
    start, before, body, loose = _split(size, part, chunk, head, aligned, BLOCK)

    done = 0
    while done < body:
        _update_tile(
            x_address, addresses, start + before + done, tl.arange(0, BLOCK), None, scalars,
            X, G, STATE, REAL, X_STORAGE, STATE_STORAGE, STATES, UPDATE, VECTOR,
        )  # fmt: skip
        done += BLOCK
    done = 0
    while done < loose:
        offsets, mask = _loose_tile(done, before, body, loose)
        _update_tile(
            x_address, addresses, start, offsets, mask, scalars,
            X, G, STATE, REAL, X_STORAGE, STATE_STORAGE, STATES, UPDATE, 1,
        )  # fmt: skip
        done += TILE
