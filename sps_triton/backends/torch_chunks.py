"""Walks tensors of any strides in chunks, and reads and writes 8-bit state there."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formulas import packing
from ..formulas.packing import BLOCK

# A chunk's temporaries fit in a CPU's cache; on an accelerator a chunk has to outweigh its launches.
CPU_CHUNK = 1 << 16
DEVICE_CHUNK = 1 << 22


def blocks(size: int) -> int:
    """How many rows of scales a shard of 8-bit state has."""
    return -(-size // BLOCK)


def chunks(
    arrays: list[Tensor], scales: Tensor | None = None
) -> Iterator[tuple[list[Tensor], Tensor | None]]:
    """Matching views, in the order of the last array's memory. With `scales`, of whole blocks, and theirs."""
    last = arrays[-1]
    order = sorted(range(last.ndim), key=last.stride, reverse=True)
    arrays = [array.permute(order) for array in arrays]
    if all(array.is_contiguous() for array in arrays):
        arrays = [array.view(-1) for array in arrays]
    inner = last.numel() // len(arrays[0])
    rows = (CPU_CHUNK if last.is_cpu else DEVICE_CHUNK) // inner
    if scales is None and not rows:
        for row in zip(*arrays, strict=True):
            yield from chunks(list(row))
        return
    rows = rows if scales is None else BLOCK * max(rows // BLOCK, 1)
    for first in range(0, len(arrays[0]), rows):
        own = None if scales is None else scales[blocks(first * inner) : blocks((first + rows) * inner)]
        yield [array[first : first + rows] for array in arrays], own


def _in_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values.reshape(-1), (0, -values.numel() % BLOCK)).view(-1, BLOCK)


def _shaped(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1)[: like.numel()].view(like.shape)


def unpacked(codes: Tensor, scales: Tensor, slot: int) -> Tensor:
    """The values of a chunk of tensor `slot` of a state, in fp32."""
    return _shaped(packing.unpack(_in_blocks(codes).int(), scales[:, slot, None].int(), slot), codes)


def packed(values: Tensor, noise: Tensor | int, slot: int) -> tuple[Tensor, Tensor]:
    """A chunk's codes, and its column of the scales."""
    codes, scales = packing.pack(
        _in_blocks(values), noise if isinstance(noise, int) else _in_blocks(noise), slot
    )
    return _shaped(codes.to(torch.int8), values), scales.view(-1).to(torch.uint8)
