"""The reduce and the update, each one launch over a whole table of tensors.

A program takes one chunk of one tensor. It moves the part that is aligned in all of the tensor's arrays
in unmasked blocks of 128-bit accesses, and the few elements before and after it in masked tiles. The same
functions do both: a `VECTOR` of 1 asks them for the second.
Alignment is read off the addresses themselves, so the hint given to the compiler cannot be false.
"""

import triton
import triton.language as tl

from ..formulas import packing, records, rounding
from . import chunks, table
from .triton_dialect import Value, translate

begin, weigh, read_move = translate(chunks.begin), translate(chunks.weigh), translate(records.read_move)
narrow, noise_key = translate(rounding.narrow), translate(rounding.noise_key)
pack, unpack, noise_at = translate(packing.pack), translate(packing.unpack), translate(packing.noise_at)

X_ADDRESS, D_ADDRESS, V_ADDRESS, SCALES_ADDRESS, SIZE, GROUP, COPIES, SEED, ROW_WIDTH = map(
    tl.constexpr, range(table.ROW_WIDTH + 1)
)
PACKED = tl.constexpr(packing.BLOCK)
PARTIAL_WIDTH = tl.constexpr(records.PARTIAL_WIDTH)


@triton.jit
def _locate(
    program: Value, tables: Value, G: tl.constexpr, STATE: tl.constexpr, STATES: tl.constexpr
) -> Value:
    """The program's row and chunk, pointers to g and to the state that the pass reads, and to its scales."""
    work_ptr, rows_ptr, gradients_ptr = tables
    row = tl.load(work_ptr + 2 * program)
    row_ptr = rows_ptr + row * ROW_WIDTH
    arrays = (tl.load(gradients_ptr + row).to(tl.pointer_type(G)),)  # type: Value
    for i in tl.static_range(STATES):
        arrays = arrays + (tl.load(row_ptr + D_ADDRESS + i).to(tl.pointer_type(STATE)),)  # noqa: RUF005
    scales_ptr = tl.load(row_ptr + SCALES_ADDRESS).to(tl.pointer_type(tl.uint8))
    return row_ptr, tl.load(work_ptr + 2 * program + 1).to(tl.int64), arrays, scales_ptr


@triton.jit
def _head(ptr: Value, VECTOR: tl.constexpr) -> Value:
    """How many elements come before the first one that starts a vector."""
    return -(ptr.to(tl.int64) // (ptr.dtype.element_ty.primitive_bitwidth // 8)) & (VECTOR - 1)


@triton.jit
def _split(
    arrays: Value, size: Value, part: Value, chunk: Value, BLOCK: tl.constexpr, VECTOR: tl.constexpr
) -> Value:
    """The program's elements: `before` from `start`, then `body` in whole blocks; `loose` are not in one."""
    head = _head(arrays[0], VECTOR)
    if arrays[len(arrays) - 1].dtype.element_ty.is_int():
        head *= 0  # blocks of 8-bit state are counted from the tensor's start, wherever that lies
    # Chunks are shifted by the head, so that all but the first start on a vector.
    start = tl.minimum(tl.where(part == 0, 0, head + part * chunk), size)
    count = tl.minimum(head + (part + 1) * chunk, size) - start
    before = tl.minimum(tl.where(part == 0, head, 0), count)
    body = (count - before) // BLOCK * BLOCK
    for i in tl.static_range(len(arrays)):
        body = tl.where(_head(arrays[i], VECTOR) == head, body, 0)
    return start, before.to(tl.int32), body.to(tl.int32), (count - body).to(tl.int32)


@triton.jit
def _tile(span: Value, done: Value, BLOCK: tl.constexpr, VECTOR: tl.constexpr) -> Value:
    """The next elements of the body or around it: an index, their offsets from that, and their mask.

    Then the same for their blocks of 8-bit state, each of which is a row.
    """
    first, before, body, loose = span
    offsets, mask = tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1)
    rows, row_mask = tl.arange(0, BLOCK // PACKED)[:, None], tl.full([BLOCK // PACKED, 1], True, tl.int1)
    if VECTOR > 1:
        first += before + done
    else:
        offsets += done
        offsets, mask = tl.where(offsets < before, offsets, offsets + body), offsets < loose
        rows, row_mask = rows + (body + done) // PACKED, done + rows * PACKED < loose
    return first, offsets, mask, first // PACKED, rows, row_mask


@triton.jit
def _pointers(ptr: Value, tile: Value, VECTOR: tl.constexpr) -> Value:
    return tl.multiple_of(ptr + tile[0], VECTOR * ptr.dtype.element_ty.primitive_bitwidth // 8) + tile[1]


@triton.jit
def _scales(ptr: Value, tile: Value, SLOT: tl.constexpr, STATES: tl.constexpr) -> Value:
    return ptr + (tile[3] * STATES + SLOT) + tile[4] * STATES


@triton.jit
def _by_rows(values: Value) -> Value:
    return tl.reshape(values, [values.numel // PACKED, PACKED])


@triton.jit
def _read(
    arrays: Value,
    scales_ptr: Value,
    tile: Value,
    REAL: tl.constexpr,
    FIRST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Value:
    """A tile of each array, of which the state starts at `FIRST`, and then two stand-ins for more state."""
    values = ()  # type: Value
    for i in tl.static_range(len(arrays)):
        value = tl.load(_pointers(arrays[i], tile, VECTOR), mask=tile[2], other=0.0)
        if value.dtype.is_int():
            scale = tl.load(_scales(scales_ptr, tile, i - FIRST, len(arrays) - FIRST), mask=tile[5], other=0)
            value = tl.reshape(
                unpack(_by_rows(value).to(tl.int32), scale.to(tl.int32), i - FIRST), value.shape
            )
        values = values + (value.to(REAL),)  # noqa: RUF005
    return values + (values[0], values[0])  # noqa: RUF005


@triton.jit
def _write(ptr: Value, tile: Value, values: Value, VECTOR: tl.constexpr) -> None:
    if ptr.dtype.element_ty.primitive_bitwidth == 16:
        values = values.to(tl.float32)  # they are rounded already, and this cast is exact
    tl.store(_pointers(ptr, tile, VECTOR), values.to(ptr.dtype.element_ty), mask=tile[2])


@triton.jit
def _measure(
    arrays: Value,
    scales_ptr: Value,
    span: Value,
    factor: Value,
    coefficients: Value,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Value:
    """Σ g²/D, Σ g·d and Σ g², in the type of `factor`."""
    norms = tl.zeros([BLOCK // VECTOR], factor.dtype)
    inners, squares, done = norms, norms, 0
    while done < span[2 if VECTOR > 1 else 3]:
        values = _read(arrays, scales_ptr, _tile(span, done, BLOCK, VECTOR), factor.dtype, 1, VECTOR)
        g = values[0] * factor
        norm, inner = TERMS(g, values[1], values[2], coefficients)
        # A vector lies in one thread, so folding it costs no traffic and saves registers.
        norms += tl.sum(tl.reshape(norm, [BLOCK // VECTOR, VECTOR]), 1)
        inners += tl.sum(tl.reshape(inner, [BLOCK // VECTOR, VECTOR]), 1)
        squares += tl.sum(tl.reshape(g * g, [BLOCK // VECTOR, VECTOR]), 1)
        done += BLOCK
    return tl.sum(norms), tl.sum(inners), tl.sum(squares)


@triton.jit(do_not_specialize=["chunk"])
def reduce_kernel(
    work_ptr: Value,
    rows_ptr: Value,
    chunk: Value,
    gradients_ptr: Value,
    settings_ptr: Value,
    tracker_ptr: Value,
    partials_ptr: Value,
    G: tl.constexpr,
    STATE: tl.constexpr,
    STATES: tl.constexpr,
    REAL: tl.constexpr,
    PREPARE: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Write one row of partial sums for each chunk. There are no atomics, so the result is repeatable."""
    row_ptr, part, arrays, scales_ptr = _locate(
        tl.program_id(0), (work_ptr, rows_ptr, gradients_ptr), G, STATE, STATES
    )
    span = _split(arrays, tl.load(row_ptr + SIZE), part, chunk, BLOCK, VECTOR)
    group = tl.load(row_ptr + GROUP)
    factor, coefficients, _ = begin(settings_ptr, tracker_ptr, group, PREPARE, REAL, False)

    norm, inner, squares = _measure(arrays, scales_ptr, span, factor, coefficients, TERMS, BLOCK, VECTOR)
    if span[3] > 0:
        more = _measure(arrays, scales_ptr, span, factor, coefficients, TERMS, TILE, 1)
        norm, inner, squares = norm + more[0], inner + more[1], squares + more[2]
    row = weigh(
        norm.to(tl.float64), inner.to(tl.float64), squares.to(tl.float64), (span[2] + span[3]).to(tl.float64),
        tl.load(row_ptr + COPIES).to(tl.float64), settings_ptr, group,
    )  # fmt: skip
    for column in tl.static_range(PARTIAL_WIDTH):
        tl.store(partials_ptr + tl.program_id(0) * PARTIAL_WIDTH + column, row[column])


@triton.jit
def _update(
    arrays: Value,
    scales_ptr: Value,
    span: Value,
    scalars: Value,
    UPDATE: tl.constexpr,
    X_STORAGE: tl.constexpr,
    STATE_STORAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`arrays` are x, g and the state."""
    factor, coefficients, key = scalars
    done = 0
    while done < span[2 if VECTOR > 1 else 3]:
        tile = _tile(span, done, BLOCK, VECTOR)
        values = _read(arrays, scales_ptr, tile, factor.dtype, 2, VECTOR)
        x, d, v = UPDATE(values[0], values[1] * factor, values[2], values[3], coefficients)
        index = (tile[0] + key).to(tl.int32) + tile[1]
        results = narrow(x, d, v, index, X_STORAGE, STATE_STORAGE)
        _write(arrays[0], tile, results[0], VECTOR)
        for i in tl.static_range(2, len(arrays)):
            if arrays[i].dtype.element_ty.is_int():
                codes, scale = pack(_by_rows(results[i - 1]), _by_rows(noise_at(index)), i - 2)
                tl.store(_scales(scales_ptr, tile, i - 2, len(arrays) - 2), scale, mask=tile[5])
                _write(arrays[i], tile, tl.reshape(codes, [BLOCK]), VECTOR)
            else:
                _write(arrays[i], tile, results[i - 1], VECTOR)
        done += BLOCK


@triton.jit(do_not_specialize=["chunk"])
def update_kernel(
    work_ptr: Value,
    rows_ptr: Value,
    chunk: Value,
    gradients_ptr: Value,
    settings_ptr: Value,
    tracker_ptr: Value,
    G: tl.constexpr,
    STATE: tl.constexpr,
    STATES: tl.constexpr,
    REAL: tl.constexpr,
    X: tl.constexpr,
    X_STORAGE: tl.constexpr,
    STATE_STORAGE: tl.constexpr,
    PREPARE: tl.constexpr,
    UPDATE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Apply the step size in the tracker in place, unless the step was skipped."""
    # Backwards, so that it starts with what the reduce has left in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row_ptr, part, arrays, scales_ptr = _locate(
        program, (work_ptr, rows_ptr, gradients_ptr), G, STATE, STATES
    )
    arrays = (tl.load(row_ptr + X_ADDRESS).to(tl.pointer_type(X)),) + arrays  # noqa: RUF005
    factor, coefficients, t = begin(settings_ptr, tracker_ptr, tl.load(row_ptr + GROUP), PREPARE, REAL, True)
    scalars = (factor, coefficients, noise_key(t, tl.load(row_ptr + SEED).to(tl.int32)))
    size = tl.where(read_move(tracker_ptr).skip_run == 0, tl.load(row_ptr + SIZE), 0)
    span = _split(arrays, size, part, chunk, BLOCK, VECTOR)
    _update(arrays, scales_ptr, span, scalars, UPDATE, X_STORAGE, STATE_STORAGE, BLOCK, VECTOR)
    _update(arrays, scales_ptr, span, scalars, UPDATE, X_STORAGE, STATE_STORAGE, TILE, 1)
