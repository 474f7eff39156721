"""A batched matrix product that is known to be symmetric: half of its tiles are computed, and mirrored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"SIDE": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}


@triton.jit
def symmetric_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: float,
    beta: float,
    side: tl.constexpr,
    depth: tl.constexpr,
    a_row: tl.constexpr,
    a_column: tl.constexpr,
    b_row: tl.constexpr,
    b_column: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Sizes and strides are constants so that the loads are vectorised and pipelined. A model has few shapes.
    # The lower triangle's tiles are counted row by row. Within 2²⁰ tiles this square root is exact enough.
    tile, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = ((tl.sqrt(8.0 * tile + 2.0) - 1.0) / 2.0).to(tl.int32)
    column = tile - row * (row + 1) // 2
    i, j, k = row * SIDE + tl.arange(0, SIDE), column * SIDE + tl.arange(0, SIDE), tl.arange(0, DEPTH)
    a_ptr += matrix * side * depth + i[:, None] * a_row + k[None, :] * a_column
    b_ptr += matrix * side * depth + k[:, None] * b_row + j[None, :] * b_column
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(a_ptr, (i[:, None] < side) & (k[None, :] < depth - start), 0.0)
        b = tl.load(b_ptr, (k[:, None] < depth - start) & (j[None, :] < side), 0.0)
        total = tl.dot(a, b, total)
        a_ptr += DEPTH * a_column
        b_ptr += DEPTH * b_row
    first, inside = matrix * side * side, (i[:, None] < side) & (j[None, :] < side)
    total *= alpha
    if c_ptr is not None:
        total += beta * tl.load(c_ptr + first + i[:, None] * side + j[None, :], inside).to(tl.float32)
    result = total.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + first + i[:, None] * side + j[None, :], result, inside)
    if row != column:
        tl.store(out_ptr + first + j[:, None] * side + i[None, :], result.T, inside.T)


def symmetric_product(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """α·a·b + β·c. Each matrix is gapless and has fewer than 2³¹ elements, and `c` is contiguous."""
    count, side, depth = a.shape
    out, tiles = a.new_empty(count, side, side), triton.cdiv(side, TILE["SIDE"])
    with torch.cuda.device(a.get_device()):
        symmetric_kernel[tiles * (tiles + 1) // 2, count](
            a, b, c, out, alpha, beta, side, depth, *a.stride()[1:], *b.stride()[1:], **TILE
        )
    return out
