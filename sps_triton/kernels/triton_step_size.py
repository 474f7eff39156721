"""The single program between the reduce and the update."""

import triton
import triton.language as tl

from ..formulas import records
from ..rules import stage
from .triton_dialect import Value, translate

add_losses = translate(stage.add_losses)
decide = translate(stage.decide)

PARTIAL_WIDTH = tl.constexpr(records.PARTIAL_WIDTH)
ROWS = tl.constexpr(2048)


@triton.jit(do_not_specialize=["rows", "losses_ptr", "targets_ptr", "count"])
def step_size_kernel(
    partials_ptr: Value,
    rows: Value,
    losses_ptr: Value,
    targets_ptr: Value,
    count: Value,
    sums_ptr: Value,
    settings_ptr: Value,
    tracker_ptr: Value,
    DECIDE: tl.constexpr,
    CHOOSE: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMALISED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Add up this rank's sums, and turn the global ones into a step size.

    One process does both in one launch. Several put their all-reduce between two.
    """
    if partials_ptr is not None:
        columns = tl.arange(0, PARTIAL_WIDTH)
        totals = tl.zeros([ROWS, PARTIAL_WIDTH], tl.float64)
        done = 0
        while done < rows:
            row = done + tl.arange(0, ROWS)[:, None]
            totals += tl.load(partials_ptr + row * PARTIAL_WIDTH + columns, mask=row < rows, other=0.0)
            done += ROWS
        tl.store(sums_ptr + columns, tl.sum(totals, 0))
        add_losses(sums_ptr, losses_ptr, targets_ptr, count, settings_ptr)
        tl.debug_barrier()  # other threads wrote the sums that `decide` reads
    if DECIDE:
        decide(sums_ptr, settings_ptr, tracker_ptr, CHOOSE, WIDTH, NORMALISED)
